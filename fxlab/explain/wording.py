"""A site's differences as sentences, and the pattern as nodes to draw beside it."""

from torch import fx

from fxlab._torch import matcher
from fxlab._torch.graphs import OpOverload, is_view
from fxlab.explain import ops
from fxlab.explain.aligner import NOTHING, Fit, is_call
from fxlab.explain.alignment import AGREEING, Alignment
from fxlab.explain.joined import PRIME
from fxlab.explain.subject import Subject
from fxlab.explain.tree import Constant, Items, Op, Tree, Wildcard
from fxlab.graph.describe import argument_text, arguments_text, target_text
from fxlab.trace.explanation import Cause, Difference
from fxlab.trace.records import Node, NodeKind, short_target


def op_name(target: object) -> str:
    return short_target(target_text(target))


def _called(node: fx.Node) -> str:
    """What a node calls, looking inside `getitem` and `auto_functionalized`."""
    if ops.stem(node.target) == "getitem" and is_call(node.args[0]):
        return _called(node.args[0])
    wrapped = bool(node.args) and isinstance(node.args[0], OpOverload)
    return op_name(node.args[0] if wrapped else matcher.extract_target(node))


def _value(value: object) -> str:
    if is_call(value):
        return value.name if value.name.rstrip("0123456789_′") == _called(value) else f"{value.name} ({_called(value)})"
    return "nothing" if value is NOTHING else argument_text(value)


def _sketch(tree: Tree) -> str:
    if isinstance(tree, Op):
        return f"{op_name(tree.target)}(…)"
    if isinstance(tree, Items):
        return f"[{', '.join(map(_sketch, tree.items))}]"
    return argument_text(tree.value) if isinstance(tree, Constant) else getattr(tree, "name", "") or "*"


def _arguments(op: Op) -> str:
    return ", ".join([*map(_sketch, op.args), *(f"{name}={_sketch(tree)}" for name, tree in op.kwargs.items())])


def _signature(op: Op) -> str:
    return f"{op_name(op.target)}({_arguments(op)})"


class Wording:
    def __init__(self, site: Alignment, subject: Subject) -> None:
        self._site, self._subject = site, subject
        self._parent = {id(child): fit for fit in site.fits for child in fit.children}
        self._names = {id(fit): f"p{index}" for index, fit in enumerate(site.fits)}

    def differences(self) -> list[Difference]:
        found = [self._finding(fit) for fit in self._site.findings if not self._is_tail_of_extra(fit)]
        for fit, users in self._site.outside_users:
            names = ", ".join("the graph's output" if user.op == "output" else _value(user) for user in users[:3])
            text = f"{_value(fit.value)} is also used by {names}, so fusing would lose a value that is needed"
            returned = any(user.op == "output" for user in users)
            advice = (
                "Do not return it (with autograd on, it is saved for the backward pass)."
                if returned
                else "Remove that use, or make the value an output of the pattern."
            )
            found.append(self._difference("extra_user", text, advice, fit, users[0] if not returned else fit.value))
        for fit, count in self._site.underused:
            text = f"the pattern wants {count} more user(s) of {_value(fit.value)} than the graph has"
            found.append(self._difference("missing_node", text, "Lower `_users`, or use MULTIPLE.", fit, fit.value))
        return sorted(dict.fromkeys(found), key=lambda difference: difference.cause != "graph_break")

    def _is_tail_of_extra(self, fit: Fit) -> bool:
        return fit.kind == "extra" and ops.stem(fit.value.target) == "getitem" and fit.children[0].kind == "extra"

    def _owner(self, fit: Fit) -> Fit:
        """The nearest fit above this one that stands on an op of the graph."""
        while parent := self._parent.get(id(fit)):
            fit = parent
            if isinstance(fit.tree, Op) and fit.kind in (*AGREEING, "different"):
                break
        return fit

    def _difference(self, cause: Cause, text: str, advice: str, fit: Fit, node: object) -> Difference:
        record = self._subject.record(node if isinstance(node, fx.Node) else self._site.root)
        drawn = self._names[id(fit)] if fit.kind not in ("extra", "passed", "bridge") else ""
        return Difference(cause, text, advice, record.name, drawn, record.where)

    def _finding(self, fit: Fit) -> Difference:
        tree, value, owner = fit.tree, fit.value, self._owner(fit)
        user = _value(owner.value)
        if fit.kind == "extra":
            inner = fit
            while inner.kind in ("extra", "passed"):
                inner = inner.children[0]
            text = f"{_value(value)} stands between {_value(inner.value)} and {user}, where the pattern has nothing"
            return self._difference("extra_node", text, _advice_on_extra(value), fit, value)
        if fit.kind == "bridge":
            source = fit.children[0].value
            earlier, later = self._subject.part_of(source), self._subject.part_of(value)
            reason = earlier.state.describer.origin.graph_break
            text = f"{_value(source)} is in {earlier.label} and {user} is in {later.label}; ".replace(PRIME, "")
            text += f"Dynamo broke at: {reason}" if reason else "Dynamo could not trace the code between them"
            advice = "Move what breaks the graph away from these ops; fullgraph=True shows where it is."
            return self._difference("graph_break", text, advice, fit, fit.children[0].value)
        if isinstance(tree, Wildcard):
            name = f"its input {tree.name}" if tree.name else "one value"
            if fit.kind == "shared":
                text = f"the pattern wants {name} to differ from its other inputs, and {_value(value)} is two of them"
                return self._difference("repeated_input", text, "Drop it from exclusive_arg_names.", fit, value)
            first = _value(self._site.bound[tree.key].value) if tree.key in self._site.bound else "another value"
            text = f"the pattern uses {name} twice, where the graph has {first} and {_value(value)}"
            advice = "Compute the value once (or run CSE first), or give the pattern two inputs."
            return self._difference("repeated_input", text, advice, fit, value)
        if isinstance(tree, Constant):
            text = f"the pattern wants {self._slot(fit)}{_sketch(tree)} in {user}, and the graph has {_value(value)}"
            if isinstance(tree.value, OpOverload):  # the op inside auto_functionalized
                return self._difference("different_op", text, "Call the pattern's op.", owner, owner.value)
            advice = "Use the same value, or let the pattern accept any (a KeywordArg, or `scalars`)."
            if isinstance(tree.value, float) and isinstance(value, fx.Node):
                advice = "That is not a literal. With dynamic shapes a float is one only if specialize_float is set."
            return self._difference("constant", text, advice, owner, owner.value)
        if not isinstance(tree, Op):
            if fit.kind == "swapped":
                text = f"{user} has the two items of its list in the other order"
                return self._difference("operand_order", text, "Swap them.", owner, owner.value)
            text = f"the pattern wants a list of {len(fit.children)} in {user}, and the graph has {_value(value)}"
            return self._difference("arguments", text, "Pass as many items, or match with ListOf.", owner, owner.value)
        return self._finding_at_op(fit, tree, owner)

    def _finding_at_op(self, fit: Fit, op: Op, owner: Fit) -> Difference:
        value, wanted = fit.value, op_name(op.target)
        if fit.kind == "missing":
            after = f" after {_value(value)}" if value is not NOTHING else ""
            before = f" before {_value(owner.value)}" if owner is not fit and owner.kind != "missing" else ""
            text = f"the pattern has {wanted}{after}{' and' * bool(after and before)}{before}, and the graph has none"
            advice = f"Add a variant of the pattern without {wanted}."
            if ops.stem(op.target) in ops.CASTS:
                advice = "Casts to the same dtype vanish in tracing: register the pattern for this dtype too."
            return self._difference("missing_node", text, advice, fit, owner.value if before else value)
        if fit.kind == "different":
            found = "Tensor." * (value.op == "call_method") + target_text(matcher.extract_target(value))
            text = f"the pattern wants {target_text(op.target)}, and the graph has {found} at {value.name}"
            names = (wanted, short_target(found)) if wanted != short_target(found) else (target_text(op.target), found)
            advice = f"Write {names[0]} in the model, or add a variant with {names[1]}."
            if "auto_functionalized" in found and "auto_functionalized" in wanted:
                advice = "Inductor's setting enable_auto_functionalized_v2 chooses between them: set it to match."
            return self._difference("different_op", text, advice, fit, value)
        has = f"{_called(value)}({arguments_text(value.args, value.kwargs)})"
        if fit.kind == "swapped":
            text = f"the pattern wants {_signature(op)}, and the graph has the operands swapped: {has}"
            return self._difference("operand_order", text, "Swap them, or register both orders.", fit, value)
        text = f"the pattern wants {_signature(op)}, and the graph has {has}"
        advice = "Pass the same arguments in the same way, by position or by keyword."
        return self._difference("arguments", text, advice, fit, value)

    def _slot(self, fit: Fit) -> str:
        parent = self._parent[id(fit)]
        if not isinstance(parent.tree, Op):
            return ""
        index = next(i for i, child in enumerate(parent.children) if child is fit) - len(parent.tree.args)
        return f"{list(parent.tree.kwargs)[index]}=" if index >= 0 else ""

    def arguments_wanted(self) -> dict[str, str]:
        """For each node of the site that has the pattern's op, the arguments that the pattern has there."""
        return {
            f.value.name: _arguments(f.tree) for f in self._site.fits if isinstance(f.tree, Op) and f.kind == "same"
        }

    def pattern_nodes(self, retraced: dict[str, str]) -> tuple[Node, ...]:
        """The pattern in the variant that came nearest. A traced one has its literals only in `retraced`."""
        nodes = []
        for fit in self._site.fits:
            name = self._names[id(fit)]
            if (
                isinstance(fit.tree, Wildcard)
                and fit.kind == "wildcard"
                and fit.tree.name
                and isinstance(fit.value, fx.Node)
            ):
                nodes.append(Node(name, "placeholder", fit.tree.name, kind="input", model_name=fit.tree.name))
            elif isinstance(fit.tree, Op) and fit.kind not in ("extra", "bridge"):
                inputs = tuple(name for child in fit.children for name in self._drawn_as(child))
                target = matcher.extract_target(fit.value) if fit.kind in AGREEING else fit.tree.target
                arguments = (fit.kind in AGREEING and retraced.get(fit.value.name)) or _arguments(fit.tree)
                kind: NodeKind = "view" if is_view(target) or ops.stem(target) in ops.RESHAPES else "compute"
                nodes.append(Node(name, fit.tree.expr.op, target_text(target), arguments, inputs, kind=kind))
        return tuple(nodes)

    def _drawn_as(self, fit: Fit) -> list[str]:
        if isinstance(fit.tree, Wildcard) and not fit.children:
            return [self._names.get(id(self._site.bound.get(fit.tree.key, fit)), "")]
        if isinstance(fit.tree, Op) and fit.kind not in ("extra", "bridge"):
            return [self._names[id(fit)]]
        return [name for child in fit.children for name in self._drawn_as(child)]

    def site_nodes(self, also: list[str]) -> tuple[Node, ...]:
        """The site, what it reads, and the nodes named in `also`."""
        fits = self._site.fits
        read = [fit.value for fit in fits if fit.kind in ("wildcard", "conflict", "shared", "missing", "bridge")]
        others = [user for _, users in self._site.outside_users for user in users[:3]]
        named = [self._subject.nodes[name] for name in also if name in self._subject.nodes]
        nodes = dict.fromkeys(n for n in (*read, *self._site.nodes, *others, *named) if isinstance(n, fx.Node))
        sources = {fit.value: fit.children[0].value.name for fit in fits if fit.kind == "bridge"}
        records = [self._subject.record(node) for node in nodes]
        return tuple(
            r._replace(inputs=(sources[n],)) if n in sources else r for n, r in zip(nodes, records, strict=True)
        )

    def links(self) -> tuple[tuple[str, str], ...]:
        agreeing = (f for f in self._site.fits if f.kind in ("same", "wildcard") and isinstance(f.value, fx.Node))
        return tuple((self._names[id(fit)], fit.value.name) for fit in agreeing)


def _advice_on_extra(node: fx.Node) -> str:
    stem = ops.stem(node.target)
    if stem in ops.COPIES and "memory_format" in node.kwargs:
        return "A clone appears where a tensor is not contiguous: make it so earlier, or add the clone to the pattern."
    if "dropout" in _called(node):
        return "Dropout is active: call model.eval()."
    return f"Move or remove {_called(node)}, or add it to the pattern."
