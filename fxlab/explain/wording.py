"""The differences that an alignment found, as sentences about the user's program."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import fx

from fxlab.explain.aligner import NOTHING, Fit, is_call
from fxlab.explain.phrases import Phrases, called, op_name, sketch, sketch_arguments
from fxlab.explain.search import Candidate
from fxlab.explain.subject import CutSubject
from fxlab.explain.tree import Constant, Op, Wildcard
from fxlab.explain.wiring import converted, inverse_at, recomputation
from fxlab.graph import ops
from fxlab.graph._torch import autograd, graphs, matcher
from fxlab.graph.describe import target_text
from fxlab.graph.fused_ops import stop_gradient
from fxlab.graph.nodes import is_number, is_tensor, same_layout, tensor_of
from fxlab.trace.explanation import Cause, Difference
from fxlab.trace.records import Switch

# What removing a difference can do to the results. Views and casts are seldom at fault, so they are blamed last.
Risk = Literal["none", "slight", "real", "unknowable"]


@dataclass(frozen=True)
class Mismatch(Difference):
    """A difference, before it is known whether removing it keeps the results. `advice` assumes that it does.

    The advice is the edit that the trial on a copy makes. A lab also tries the `switches`, each by itself.
    """

    risk: Risk = "none"
    lack: str = ""  # what the pattern lacks, as a clause
    switches: tuple[Switch, ...] = ()
    lies_outside: bool = False  # of the site's own ops, so that tracing those again does not show it


class Wording:
    def __init__(self, candidate: Candidate) -> None:
        self._variant, self._site, self._subject = candidate.variant, candidate.site, candidate.subject
        self._say = Phrases(self._subject)
        self._parent = {id(child): fit for fit in self._site.fits for child in fit.children}

    def mismatches(self) -> list[Mismatch]:
        found = [self._at(fit) for fit in self._site.findings if not self._is_told_elsewhere(fit)]
        found += [self._outside_users(fit, users) for fit, users in self._site.outside_users]
        for fit, count in self._site.underused:
            uses = f"{count} more use{'s' if count > 1 else ''}"
            text = f"the pattern expects {uses} of {self._say.value(fit.value)} than your model has"
            advice = self._or_own("Let it accept any number (MULTIPLE).")
            found.append(self._placed(Mismatch("missing_node", text, advice), fit))
        return sorted(found, key=lambda mismatch: mismatch.cause != "graph_break")

    def _at(self, fit: Fit) -> Mismatch:
        tree = fit.tree
        if fit.kind == "extra":
            return self._placed(self._extra(fit), fit)
        if fit.kind == "bridge":
            return self._placed(self._bridge(fit), fit, fit.children[0].value)
        if isinstance(tree, Wildcard):
            return self._placed(self._repeated(fit, tree), fit)
        if isinstance(tree, Constant):
            return self._placed(self._literal(fit, tree), self._owner(fit))
        if not isinstance(tree, Op):
            return self._placed(self._list(fit), self._owner(fit))
        if fit.kind == "missing":
            return self._missing(fit, tree)
        return self._placed((self._other_op if fit.kind == "different" else self._other_arguments)(fit, tree), fit)

    def _is_told_elsewhere(self, fit: Fit) -> bool:
        if fit.kind == "conflict":  # `x * x` against `x.pow(2)` is one difference, of the op
            return self._parent[id(fit)].kind == "different" and not isinstance(fit.value, fx.Node)
        return fit.kind == "extra" and fit.stem == "getitem" and fit.children[0].kind == "extra"

    def _owner(self, fit: Fit) -> Fit:
        """The nearest fit above this one that stands on an op of the graph."""
        while parent := self._parent.get(id(fit)):
            fit = parent
            if fit.op and fit.kind != "missing":
                break
        return fit

    def _next_op(self, fit: Fit) -> str:
        """The op that a value goes to, past views and casts."""
        owner = self._owner(fit)
        while ops.is_view_or_cast(owner.value.target) and (above := self._owner(owner)) is not owner:
            owner = above
        return self._say.landmark(owner.value)

    def _placed(self, mismatch: Mismatch, fit: Fit, node: object = None) -> Mismatch:
        """With its place in the drawing of the pattern, and in the graph: at `node`, or else at the fit's own."""
        node = node or fit.value
        record = self._subject.record(node if isinstance(node, fx.Node) else self._site.root)
        where = record.where or self._subject.record(self._owner(fit).value).where  # an input has no line
        drawn = self._site.drawn_names[id(fit)] if fit.kind not in ("extra", "passed", "bridge") else ""
        return replace(mismatch, node=record.name, pattern_node=drawn, where=where)

    def _or_own(self, advice: str) -> str:
        """Advice on editing the pattern is only for its author."""
        return advice if self._variant.identity.is_users else "This form needs a pattern of its own."

    def _extra(self, fit: Fit) -> Mismatch:
        node, inner = fit.value, fit.children[0]
        if node.target is stop_gradient:
            text = f"your model stops the gradient before {self._next_op(fit)}, as detach does"
            advice = "Fusing across that would change the gradients, so leave this site as it is."
            return Mismatch("extra_node", text, advice, risk="unknowable")
        stem, operation = ops.stem(node.target), self._say.operation(node)
        text = f"your model {self._say.action(node, inner.value)} before {self._next_op(fit)}, and the pattern does not"
        risk: Risk = "real"
        advice, lack = f"Leave out the {operation}.", f"it lacks the {operation}"
        if stem in ops.COPIES:
            risk, advice = "none", self._advice_on_copy(fit)
        elif ops.is_view_or_cast(node.target):
            risk, advice = "slight", f"Move the {operation} before or after these ops."
        if "dropout" in called(node) or ops.stem(matcher.decomposed_from(node)) == "native_dropout":
            lack += ", which is active until model.eval()"
        return Mismatch("extra_node", text, advice, risk=risk, lack=lack)

    def _advice_on_copy(self, fit: Fit) -> str:
        node, source = fit.value, fit.children[0].value
        if is_tensor(node) and is_tensor(source) and not same_layout(tensor_of(source), tensor_of(node)):
            return "Make the inputs contiguous before these ops, and leave out this copy."
        return "Leave out the copy."

    def _bridge(self, fit: Fit) -> Mismatch:
        source = fit.children[0].value
        earlier, later = self._subject.part_of(source), self._subject.part_of(fit.value)
        made, used = self._say.value(source), self._say.value(self._owner(fit).value)
        if isinstance(self._subject, CutSubject):
            text = f"{made} and {used} are in two pieces of a graph that was split before the pass ran"
            advice = "Apply the pass before the graph is split."
        else:
            reason = earlier.state.describer.origin.graph_break
            text = f"{made} is in {earlier.label} and {used} is in {later.label}; "
            text += f"Dynamo broke at: {reason}" if reason else "Dynamo could not trace the code between them"
            advice = "Move what breaks the graph away from these ops; fullgraph=True shows where it is."
        return Mismatch("graph_break", text, advice, lies_outside=True)

    def _repeated(self, fit: Fit, wildcard: Wildcard) -> Mismatch:
        name, found = f"its input {wildcard.name}" if wildcard.name else "one value", self._say.value(fit.value)
        if fit.kind == "shared":
            text = f"the pattern wants {name} to differ from its other inputs, and {found} is two of them"
            return Mismatch("repeated_input", text, self._or_own("Drop it from exclusive_arg_names."))
        first = self._site.bound[wildcard.key].value if wildcard.key in self._site.bound else NOTHING
        if recomputation(first, fit.value):
            text = f"the pattern uses {name} twice, and your model computes {found} anew for each use"
            return Mismatch("repeated_input", text, "Compute it once.")
        other = "another value" if first is NOTHING else self._say.value(first)
        text = f"the pattern uses {name} twice, where the graph has {other} and {found}"
        advice, lack = "Use one of the two in both places.", "it has one input where your model has two"
        return Mismatch("repeated_input", text, advice, risk="real", lack=lack)

    def _literal(self, fit: Fit, literal: Constant) -> Mismatch:
        owner, wanted, found = self._owner(fit), sketch(literal), self._say.value(fit.value)
        value, items = graphs.value_of(fit.value), fit.value if isinstance(fit.value, list | tuple) else []
        risk: Risk = "real"
        advice = f"Write {wanted} in your model."
        cause: Cause = "constant"
        if isinstance(literal.value, graphs.OpOverload):  # the op inside auto_functionalized
            cause = "different_op"
        elif isinstance(value, torch.SymInt) or any(isinstance(item, fx.Node) for item in items):
            risk = "unknowable"
            advice = "Compile with dynamic=False."
        elif isinstance(value, torch.SymFloat) or _is_python_float(fit.value):
            risk, found = "unknowable", "a float that dynamic shapes made an input"
            advice = "Set torch._dynamo.config.specialize_float = True, so that it stays a literal."
        elif isinstance(value, torch.Tensor) and is_number(literal.value):
            risk, found = "unknowable", f"a tensor, {found}"
            advice = f"If it always holds {wanted}, keep it as a Python number in your model."
        user = self._say.value(owner.value)
        text = f"the pattern wants {self._slot(fit)}{wanted} in {user}, and your model has {found}"
        lack = f"it has {wanted} in place of {found}"
        return Mismatch(cause, text, advice, risk=risk, lack=lack)

    def _slot(self, fit: Fit) -> str:
        parent = self._parent[id(fit)]
        if not isinstance(parent.tree, Op):
            return ""
        index = next(i for i, child in enumerate(parent.children) if child is fit) - len(parent.tree.args)
        return f"{list(parent.tree.kwargs)[index]}=" if index >= 0 else ""

    def _list(self, fit: Fit) -> Mismatch:
        user, found = self._say.value(self._owner(fit).value), self._say.value(fit.value)
        if fit.kind == "swapped":
            text = f"{user} has the two items of its list in the other order"
            mismatch = Mismatch("operand_order", text, "Swap them.")
        else:
            text = f"the pattern wants a list of {len(fit.children)} in {user}, and your model has {found}"
            mismatch = Mismatch("arguments", text, "Pass as many items.")
        return replace(mismatch, risk="real", lack=f"it gives {user} another list")

    def _missing(self, fit: Fit, op: Op) -> Mismatch:
        owner, name = self._owner(fit), op_name(op.target).lstrip("_")
        is_cast = ops.stem(op.target) in ops.CASTS
        wanted = ("a cast" if name == "to_copy" else f"a cast ({name})") if is_cast else name
        inputs = [c.tree.name for c in fit.children if isinstance(c.tree, Wildcard) and c.value is fit.value]
        source = f"its input {inputs[0]}" if inputs and inputs[0] else self._say.value(fit.value)
        places = [f"after {source}"] if fit.value is not NOTHING else []
        has_reader = owner is not fit and owner.kind != "missing"
        if has_reader:
            places.append(f"before {self._say.value(owner.value)}")
        text = f"the pattern has {wanted} {' and '.join(places)}".strip() + ", and your model has none"
        advice, lack = f"Add {wanted} there in your model.", f"it also applies {wanted}"
        risk: Risk = "slight" if ops.is_view_or_cast(op.target) else "real"
        mismatch = Mismatch("missing_node", text, advice, risk=risk, lack=lack)
        return self._placed(mismatch, fit, has_reader and owner.value)

    def _other_op(self, fit: Fit, op: Op) -> Mismatch:
        node = fit.value
        prefix = "Tensor." if node.op == "call_method" else ""
        full = target_text(op.target), prefix + target_text(matcher.extract_target(node))
        wanted, found = op_name(op.target).lstrip("_"), self._say.operation(node)
        text = f"the pattern wants {wanted}({sketch_arguments(op)}), and your model has {self._say.call(node)}"
        if wanted == found or (wanted, found) == full or ops.stem(op.target).startswith("auto_functionalized"):
            wanted, found = full
            text = f"the pattern wants {wanted}, and your model has {found}"
        risk: Risk = "slight" if ops.is_view_or_cast(op.target) and ops.is_view_or_cast(node.target) else "real"
        advice = f"Write it with {wanted} in your model."
        inverse, number = inverse_at(fit), node.args[-1] if node.args else None
        if inverse and is_number(number) and number:
            sign = {"mul": "*", "div": "/", "add": "+", "sub": "-"}
            new = f"`{sign[ops.stem(op.target)]} {converted(number, inverse)!r}`"
            old = f"`{sign[ops.stem(node.target)]} {number!r}`"
            advice = f"Write {new} for {old} in your model."
            if isinstance(op.args[-1], Wildcard) and op.args[-1].name:
                risk = "none"  # the pattern takes any number there
        elif all("auto_functionalized" in name for name in full):
            advice = "Inductor's setting enable_auto_functionalized_v2 chooses between them: set it to match."
            risk = "none"
        lack = f"it has {wanted} in place of {found}"
        return Mismatch("different_op", text, advice, risk=risk, lack=lack)

    def _other_arguments(self, fit: Fit, op: Op) -> Mismatch:
        node = fit.value
        wanted, found = f"{op_name(op.target)}({sketch_arguments(op)})", self._say.call(node)
        if fit.kind == "swapped":
            text = f"the pattern wants {wanted}, and your model has the operands swapped: {found}"
            mismatch = Mismatch("operand_order", text, "Swap them.")
            if ops.stem(node.target) in ops.COMMUTATIVE and len(node.args) == 2 and not node.kwargs:
                return mismatch
        else:
            advice = "Pass the same arguments in the same way, by position or by keyword."
            mismatch = Mismatch("arguments", f"the pattern wants {wanted}, and your model has {found}", advice)
        return replace(mismatch, risk="real", lack=f"it computes {wanted}")

    def _outside_users(self, fit: Fit, users: list[fx.Node]) -> Mismatch:
        value, calls = self._say.value(fit.value), [user for user in users if user.op != "output"]
        for_training = matcher.is_for_training(fit.value.graph)
        is_saved = for_training and any(user.op == "output" or ops.stem(user.target) == "detach" for user in users)
        if is_saved or set(calls).difference(autograd.forward_nodes(fit.value.graph)):
            text = f"the backward pass also uses {value}, so fusing would lose a value that it needs"
            advice = "For inference, run the model under torch.no_grad()."
            if self._variant.traced and self._variant.identity.is_users and not self._variant.needs_gradients:
                advice += " Not tried: for training, register it with joint_fwd_bwd, and apply it to the joint graph."
            return self._placed(Mismatch("extra_user", text, advice, lies_outside=True), fit)
        uses = dict.fromkeys(self._say.operation(user) if user in calls else "your model's output" for user in users)
        text = f"{value} is also used by {', '.join(list(uses)[:3])}, so fusing would lose a value that is needed"
        advice = "Compute it a second time for that use."
        return self._placed(Mismatch("extra_user", text, advice), fit, calls[0] if len(calls) == len(users) else None)


def _is_python_float(value: object) -> bool:
    """Under dynamic shapes, Dynamo passes a float as a float64 scalar tensor, which is then cast where it is used."""
    while is_call(value) and ops.stem(value.target) in ops.CASTS:
        value = value.args[0]
    given = tensor_of(value) if is_tensor(value) and value.op == "placeholder" else None
    return given is not None and given.dim() == 0 and given.dtype == torch.float64
