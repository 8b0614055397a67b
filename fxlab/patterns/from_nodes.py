"""A `Pattern` that is written from a graph's nodes."""

import functools
import inspect
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import fx

from fxlab.errors import UsageError
from fxlab.graph._torch import graphs, matcher, shapes
from fxlab.graph.nodes import PERMUTES, RESHAPES, arguments, aten, calls, is_tensor, node_arg, swaps_last_two, tensor_of
from fxlab.graph.region import Region, Values
from fxlab.graph.source import Function, fresh_name, function_from_graph, function_from_text
from fxlab.patterns import tracing
from fxlab.patterns.code import script_of
from fxlab.patterns.fusion import Rule
from fxlab.patterns.tracing import DecompositionsArgument
from fxlab.patterns.user import Pattern, numbered

# From the most readable to the one that is surest to trace to the same nodes again.
Style = Literal["composite", "plain", "exact"]
STYLES: tuple[Style, ...] = ("composite", "plain", "exact")
_FACTS = {  # a symbolic size stands as None
    "shape": "[n if isinstance(n, int) else None for n in x.shape]",
    "strides": "[n if isinstance(n, int) else None for n in x.stride()]",
    "device": "x.device.type",
}


class FreeNumber(NamedTuple):
    """A literal of some nodes that becomes a parameter."""

    value: float
    holders: tuple[fx.Node, ...]


class Use(NamedTuple):
    """How a pattern must be traced for the graph that it was written from."""

    hook: str = ""  # of Inductor's, which sees that graph
    keeps_no_ops: bool = False
    decompositions: DecompositionsArgument = None


class WrittenPattern(Pattern):
    """A pattern that fxlab wrote from a graph. Its name was made up, so it never takes another's place."""

    def written_for(self, use: Use) -> Self:
        (self._hook, self._keeps_no_ops, self._decompositions), self.has_given_name = use, False
        return self

    def apart_from(self, rules: Sequence[Rule]) -> Pattern:
        others = {rule.name for rule in rules if rule.code != script_of(rule.name, self._parts)}
        return self if self.has_given_name else self.renamed(numbered(self.name, others))

    def register_traced_by(self, patterns: matcher.PatternMatcherPass, trace: tracing.Trace) -> None:
        self._register(patterns, trace, self._parts)

    def _needs_own_ops(self) -> bool:
        return "torch.ops.fxlab." in inspect.getsource(self._parts.outside_fxlab.variants[0])


def layout_guard(names: Sequence[str], sites: Iterable[Sequence[torch.Tensor]], facts: Sequence[str]) -> list[str]:
    """Lines for a guard that refuses inputs unless they are like those of one of the sites, in these attributes."""
    reads = [_FACTS.get(fact, f"x.{fact}") for fact in facts]
    read = reads[0] if len(reads) == 1 else f"({', '.join(reads)})"
    describe = function_from_text("describe", f"def describe(x):\n    return {read}\n", {})
    known = ", ".join(dict.fromkeys(repr([describe(tensor) for tensor in site]) for site in sites))
    inputs = f"    inputs = [match.kwargs[name].meta['val'] for name in {list(names)!r}]"
    return [inputs, f"    if [{read} for x in inputs] not in [{known}]:\n        return False"] if facts else []


def guard_from(lines: Sequence[str], own: Function | None = None) -> Function | None:
    """`own` has the last word."""
    text = "\n".join(["def guard(match):", *lines, f"    return {'own_guard(match)' if own else True}\n"])
    return function_from_text("guard", text, {"own_guard": own}) if lines else own


def parameter_names(region: Region, wanted: Mapping[fx.Node, str], taken: Sequence[str] = ()) -> dict[fx.Node, str]:
    """A name for each tensor that the region reads: the one in `wanted`, in that order, or else a new one."""
    names = {node: name for node, name in wanted.items() if node in region.inputs and is_tensor(node)}
    used = {*names.values(), *taken}
    for node in filter(is_tensor, region.inputs):
        if node not in names:
            names[node] = fresh_name("x", used)
    return names


class GraphWriter:
    """Builds a graph with a placeholder for each of a region's tensors and free numbers."""

    def __init__(self, region: Region, names: Mapping[fx.Node, str], numbers: Mapping[str, FreeNumber]) -> None:
        self.graph, self._numbers = fx.Graph(), numbers
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.values: Values = {node: self._placeholder(name) for node, name in names.items()}
        self.numbers = {name: self._placeholder(name) for name in numbers}
        for node in region.inputs:
            if node not in names:
                self.values[node] = self._size(node, list(names))

    def _placeholder(self, name: str) -> fx.Proxy:
        return fx.Proxy(self.graph.placeholder(name), self._tracer)

    def _size(self, node: fx.Node, tensors: list[fx.Node]) -> Any:
        """A symbolic size is no parameter of a pattern, so it is read from the inputs' shapes."""
        size = graphs.value_of(node)
        if not isinstance(size, torch.SymInt):
            raise UsageError(f"these ops read {node.name}, which is neither a tensor nor a size")
        places = [(tensor, dim) for tensor in reversed(tensors) for dim in range(tensor_of(tensor).dim())]
        dims = {shapes.expr_of(tensor_of(tensor).shape[dim]): (tensor, dim) for tensor, dim in places}
        whole = shapes.expr_of(size)
        factors = []
        for factor in whole.args if whole.is_Mul and whole not in dims else [whole]:
            if factor.is_Integer:
                factors.append(int(factor))
            elif factor in dims:
                factors.append(self.values[dims[factor][0]].shape[dims[factor][1]])
            else:
                raise UsageError("these ops read a symbolic size that their inputs' shapes do not give")
        return functools.reduce(operator.mul, factors)

    def apply(self, function: Function, *args: object, **kwargs: object) -> Any:
        """Record a call, without looking inside it."""
        return self._tracer.create_proxy("call_function", function, args, kwargs)

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Record a node's own call, with parameters for its free numbers."""

        def freed(value: object) -> object:
            for name, number in self._numbers.items():
                if node in number.holders and type(value) is type(number.value) and value == number.value:
                    return self.numbers[name]
            return value

        keywords = {key: freed(value) for key, value in kwargs.items()}
        return self._tracer.create_proxy(node.op, node.target, tuple(map(freed, args)), keywords)

    def function(self, name: str, results: Sequence[object], exact: bool = False) -> Function:
        self.graph.output(self._tracer.create_arg(results[0] if len(results) == 1 else tuple(results)))
        for node in reversed(self.graph.nodes):
            if node.op.startswith("call") and not node.users:
                self.graph.erase_node(node)
        return function_from_graph(name, self.graph, exact)


def search_function(
    name: str, region: Region, names: Mapping[fx.Node, str], numbers: Mapping[str, FreeNumber], style: Style
) -> tuple[Function, bool]:
    """A function that computes the region's outputs, and whether it still has reshapes, which tie it to shapes."""
    writer = GraphWriter(region, names, numbers)
    for node in region.nodes:
        composite = _composite(node, set(region.nodes)) if style == "composite" else None
        if composite:
            function, operands = composite
            writer.values[node] = writer.apply(function, *fx.map_arg(operands, writer.values.__getitem__))
        else:
            region.compute([node], writer.values, writer.call)
    search = writer.function(name, [writer.values[node] for node in region.outputs], exact=style == "exact")
    return search, any(node.target in RESHAPES for node in writer.graph.nodes)


def _composite(node: fx.Node, inside: set[fx.Node]) -> tuple[Function, tuple[fx.node.Argument, ...]] | None:
    """The one call that torch took apart into the nodes that end here, if it is a matmul, a linear or a softmax."""

    def behind(value: object, *targets: object) -> fx.Node | None:
        return node_arg(value) if calls(value, *targets) and value in inside else None

    def batched(operand: fx.Node) -> fx.Node | None:
        source = behind(operand, *RESHAPES)
        source = behind(source, aten.clone.default) or source
        return behind(source, aten.expand.default) or source

    if calls(node, aten._softmax.default) and not arguments(node)["half_to_float"]:
        return torch.softmax, node.args[:2]
    if calls(node, aten.div.Tensor) and calls(total := node.args[1], aten.sum.dim_IntList) and total in inside:
        shifted = behind(node.args[0], aten.exp.default)
        x = behind(shifted, aten.sub.Tensor)
        dims = arguments(total)["dim"]
        if shifted and x and behind(shifted.args[1], aten.amax.default) is x and total.args[0] is node.args[0]:
            return (torch.softmax, (x, dims[0])) if len(dims) == 1 else None
    matmul = behind(node, *RESHAPES)
    if matmul not in inside or matmul is None:
        return None
    if calls(matmul, aten.bmm.default) and all(operands := [batched(node_arg(matmul, index)) for index in (0, 1)]):
        return operator.matmul, tuple(operands)
    if calls(matmul, aten.mm.default) and (x := behind(matmul.args[0], *RESHAPES)):
        return operator.matmul, (x, matmul.args[1])
    if calls(matmul, aten.addmm.default) and (x := behind(matmul.args[1], *RESHAPES)):
        weight = behind(matmul.args[2], *PERMUTES) if swaps_last_two(matmul.args[2]) else None
        return (F.linear, (x, weight, matmul.args[0])) if weight else None
    return None
