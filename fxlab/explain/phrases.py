"""Nodes and values in the words of the user's program, which knows nothing of `add_6`, `_to_copy` or `arg0_1`."""

import ast
import re
from collections.abc import Iterable, Mapping

import torch
from torch import fx

from fxlab.explain.aligner import NOTHING, is_call
from fxlab.explain.subject import Subject
from fxlab.explain.tree import Constant, Items, Op, Tree
from fxlab.graph import ops
from fxlab.graph._torch import graphs, matcher, origin, shapes
from fxlab.graph.describe import argument_text, target_text
from fxlab.graph.source import fresh_name
from fxlab.trace.records import short_target

_OPERATORS = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "div": ast.Div}
_VERBS = {"add": "adds", "sub": "subtracts", "mul": "multiplies by", "div": "divides by"}
_LONGEST_EXPRESSION = 40


def op_name(target: object) -> str:
    return short_target(target_text(target))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_words(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return argument_text(value)
    strides = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
    return f"{dtype_name(value.dtype)} {list(value.shape)}{strides}"


def sketch(tree: Tree) -> str:
    """A part of a pattern, one level deep."""
    if isinstance(tree, Op):
        return f"{op_name(tree.target)}(…)"
    if isinstance(tree, Items) and not tree.repeats:
        return f"[{', '.join(map(sketch, tree.children))}]"
    return argument_text(tree.value) if isinstance(tree, Constant) else getattr(tree, "name", "") or "*"


def sketch_arguments(op: Op) -> str:
    return ", ".join([*map(sketch, op.args), *(f"{name}={sketch(tree)}" for name, tree in op.kwargs.items())])


def called(node: fx.Node) -> str:
    """What a node calls, looking inside `getitem` and `auto_functionalized`."""
    if ops.stem(node.target) == "getitem" and is_call(node.args[0]):
        return called(node.args[0])
    inner = ops.called_by(node)[1:]
    return op_name(inner[0] if inner else matcher.extract_target(node)).lstrip("_")


class Phrases:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    def value(self, value: object) -> str:
        """A name for an input, a number as it is, and `the mul` for what a node computes."""
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.value, value))}]"
        if not isinstance(value, fx.Node):
            return "nothing" if value is NOTHING else argument_text(value)
        if isinstance(size := graphs.value_of(value), torch.SymInt):
            return self._size(value, size)
        if not is_call(value):
            return self._input(value)
        operation = self.operation(value)
        return operation if "." in operation else f"the {operation}"

    def variable(self, node: fx.Node) -> str:
        """In backticks if the model has a name for it, and otherwise as `value` gives it."""
        record = self._subject.record(node)
        # Dynamo names a call after the variable that it is assigned to.
        name = re.sub(r"_\d+$", "", next(origin.sources_of(node), ("", ""))[0])
        if name and re.match(rf"{re.escape(name)}\s*=[^=]", record.source_text) and self._ends_its_call(node):
            return f"`{name}`"
        return f"`{record.model_name}`" if record.model_name else self.value(node)

    def _ends_its_call(self, node: fx.Node) -> bool:
        return all(next(origin.sources_of(user), None) != next(origin.sources_of(node)) for user in node.users)

    def variables(self, nodes: Iterable[fx.Node], parameters: Mapping[fx.Node, str]) -> tuple[dict[fx.Node, str], str]:
        """Names to write code with: the model's own, or else the pattern's. The clause says what the latter are."""
        told, taken = {node: self.variable(node) for node in nodes}, set[str]()
        own = {node: text[1:-1] for node, text in told.items() if re.fullmatch(r"`\w+`", text)}
        names = {
            node: fresh_name(own.get(node) or parameters.get(node, "x"), taken) for node in (*own, *told.keys() - own)
        }
        others = [f"`{names[node]}` is {text}" for node, text in told.items() if names[node] != own.get(node)]
        return names, f", where {', '.join(others)}" * bool(others)

    def operation(self, node: fx.Node) -> str:
        """Such as `cast to bfloat16`."""
        result = graphs.value_of(node)
        if ops.stem(node.target) in ops.CASTS and isinstance(result, torch.Tensor):
            return f"cast to {dtype_name(result.dtype)}"
        name = called(node)
        return "view" if name == "unsafe_view" else name

    def landmark(self, value: object) -> str:
        """Like `value`, but a piece of a larger op goes by that op: the user wrote a softmax, and no amax."""
        if is_call(value) and (whole := matcher.decomposed_from(value)) and not ops.is_view_or_cast(whole):
            return f"the {ops.stem(whole).lstrip('_').removeprefix('native_')}"
        return self.value(value)

    def action(self, node: fx.Node, operand: object) -> str:
        """What the model does to `operand` at this node, such as: adds `attention_mask`."""
        stem, args = ops.stem(node.target), node.args
        if stem in _VERBS and len(args) == 2 and (args[0] is operand or stem in ops.COMMUTATIVE):
            return f"{_VERBS[stem]} {self._operand(node, 1 if args[0] is operand else 0)}"
        operation = self.operation(node)
        if stem in ops.COPIES:
            return f"has a copy ({operation})"
        return f"has {'an' if operation[0] in 'aeio' else 'a'} {operation}"

    def call(self, node: fx.Node) -> str:
        keywords = (f"{key}={self.value(value)}" for key, value in node.kwargs.items())
        return f"{called(node)}({', '.join([*map(self.value, node.args), *keywords])})"

    def without_node_names(self, text: str) -> str:
        """For sentences that others wrote, such as a guard's. A node named just after its op stays as it is."""

        def reworded(word: re.Match[str]) -> str:
            node = self._subject.nodes.get(word[0])
            if node is None:
                return word[0]
            is_numbered = word[0].rstrip("′")[-1].isdigit()
            is_obscure = is_numbered or not is_call(node) or ops.is_view_or_cast(node.target)
            return self.value(node) if is_obscure and word[0] != op_name(node.target).lstrip("_") else word[0]

        parts = text.split("`")  # what is between backticks is the user's own code
        parts[::2] = [re.sub(r"(?<![\w.])\w*_\w+′*(?![\w(=])", reworded, part) for part in parts[::2]]
        return "`".join(parts)

    def _input(self, node: fx.Node) -> str:
        record = self._subject.record(node) if node.name in self._subject.nodes else None
        if record and (record.model_name or node.op == "get_attr"):
            return record.label if record.model_name else "a constant"
        inputs = [other for other in node.graph.find_nodes(op="placeholder") if other.name in self._subject.nodes]
        name = matcher.parameter_behind(str(node.target))
        return name or (f"input {inputs.index(node)} of the graph" if node in inputs else "an input")

    def _size(self, node: fx.Node, size: torch.SymInt) -> str:
        for source in node.graph.find_nodes(op="placeholder"):
            tensor = graphs.value_of(source)
            for dim, other in enumerate(tensor.shape if isinstance(tensor, torch.Tensor) else ()):
                if isinstance(other, torch.SymInt) and shapes.same_size(other, size):
                    if dim == 0 and tensor.dim() > 1:
                        return "the symbolic batch size"
                    return f"the symbolic size {self._input(source)}.shape[{dim}]"
        return "a symbolic size"

    def _operand(self, node: fx.Node, position: int) -> str:
        """An operand of `a + b` as the source line has it, if the line leaves no doubt."""
        operand, record = node.args[position], self._subject.record(node)
        if not is_call(operand):
            named = isinstance(operand, fx.Node) and self._subject.record(operand).model_name
            return f"`{self.value(operand)}`" if named else self.value(operand)
        try:
            parts = list(ast.walk(ast.parse(record.source_text)))
        except SyntaxError:  # one line of a longer statement
            parts = []
        operator = _OPERATORS[ops.stem(node.target)]
        written = [(p.left, p.right) for p in parts if isinstance(p, ast.BinOp) and isinstance(p.op, operator)]
        written += [(p.target, p.value) for p in parts if isinstance(p, ast.AugAssign) and isinstance(p.op, operator)]
        calls = self._subject.calls.get(node.target, ())
        alike = [other for other in calls if self._subject.record(other).where == record.where]
        if len(written) == len(alike) == 1 and len(text := ast.unparse(written[0][position])) <= _LONGEST_EXPRESSION:
            return f"`{text}`"
        return self.landmark(operand)
