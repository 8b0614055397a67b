"""The trial of a site: remove its differences on a copy, ask the matcher, and go on from wherever that stops."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from fxlab.explain import edits
from fxlab.explain.aligner import NOTHING, Aligner, Fit
from fxlab.explain.alignment import Alignment, align_at
from fxlab.explain.phrases import called, op_name, sketch_arguments
from fxlab.explain.probe import Probe, probe_at
from fxlab.explain.search import Candidate
from fxlab.explain.tree import Constant, Items, Op, Wildcard, outputs_of
from fxlab.explain.wiring import Wiring, converted, inverse_at
from fxlab.explain.wording import Mismatch, Risk, Wording
from fxlab.graph._torch import graphs, inductor, matcher
from fxlab.graph.names import Refusal
from fxlab.graph.nodes import base_of, is_number, is_tensor, module_of, tensor_of
from fxlab.patterns.fusion import dropped_keyword
from fxlab.trace.explanation import Cause, Difference

_MOST_PROBES = 6
_RETRACE_BUDGET = 8.0
_ITS_OWN_REASON = "no trial is possible, as this is the reason that the pattern itself gives."


@dataclass
class Account:
    """What the trials of one site have shown."""

    candidate: Candidate  # whose nodes the differences name
    mismatches: list[Mismatch]
    proof: str = ""
    verified: bool = False
    arguments: dict[str, str] = field(default_factory=dict)  # by node: what the second trace wants there
    keeps_values: bool | None = True
    wrong_replacement: bool = False
    wiring: Wiring | None = None  # of the search function at the site, if that has been looked for


def diagnose(candidate: Candidate) -> Account:
    with inductor.pass_environment(candidate.subject.fake_mode):
        if candidate.site.findings and (lost := edits.lost_call(candidate.variant, candidate.site)):
            proof = "no trial is possible, as the pattern must be written anew."
            return Account(candidate, [_refused(candidate, lost)], proof)
        if candidate.event and candidate.event.refusal:
            return Account(candidate, [_refused(candidate, candidate.event.refusal)], _ITS_OWN_REASON)
        structural = Wording(candidate).mismatches()
        account = _Trial(candidate, list(structural)).run()
    if structural and account.mismatches[-1].cause == "retrace" and not candidate.site.reads_symbolic_sizes:
        # The edits changed the shapes under the second trace, so its complaint may be their doing.
        account.mismatches.pop()
        account.proof = "no trial is possible, as the pattern cannot be traced again on the edited copy."
    return account


def refusal_of(candidate: Candidate, probe: Probe) -> Mismatch:
    """What a guard said, where it stopped a probe."""
    if probe.refusal:
        return _refused(candidate, probe.refusal)
    text = f"the guard {probe.function} {'raised' if probe.raised else 'said no'} {probe.detail}".strip()
    advice = "Fix the guard." if probe.raised else "The pattern is only for sites that meet that condition."
    return Mismatch("extra_check", text, advice, candidate.record.name, "", candidate.record.where)


def _refused(candidate: Candidate, refusal: Refusal | Difference) -> Mismatch:
    record = candidate.subject.record(candidate.subject.nodes.get(refusal.node, candidate.site.root))
    return Mismatch(refusal.cause, refusal.text, refusal.advice, record.name, "", record.where, risk="unknowable")


class _Trial:
    """One copy of the graph, from which differences are removed until the matcher matches or nothing more can be."""

    def __init__(self, candidate: Candidate, mismatches: list[Mismatch]) -> None:
        self._candidate, self._site, self._event = candidate, candidate.site, candidate.event
        self._mismatches, self._account = mismatches, Account(candidate, mismatches)
        self._copy = {node.name: node for node in candidate.subject.copy().nodes}
        fixer = _Fixer(self._site, lambda node: self._copy[node.name], candidate.variant.scalars)
        self._root, self._rebuilt = fixer.fix(), fixer.rebuilt
        self._obey_guard = True

    def run(self) -> Account:
        entry, state = self._candidate.variant.entry, None
        if self._event and self._event.outcome in ("declined", "raised"):
            _give_own_attributes([self._copy[node.name] for node in self._site.nodes])
            state = self._candidate.subject.state
        for _ in range(_MOST_PROBES):
            probe = probe_at(entry, self._root, bool(self._mismatches), obey_guard=self._obey_guard, handler_on=state)
            if proof := getattr(self, f"_{probe.stage}")(probe):
                return replace(self._account, proof=proof)
        return self._account

    def _note(self, cause: Cause, text: str, advice: str, node: fx.Node | None = None, risk: Risk = "none") -> None:
        record = self._candidate.subject.record(node or self._site.root)
        mismatch = Mismatch(cause, text, advice, record.name, "", record.where, risk, lies_outside=cause == "mutation")
        self._mismatches.append(mismatch)

    # One method for each `MatcherStage`. It notes what the matcher stopped at. Then it either returns the `proof` with
    # which the trial ends, or removes the obstacle and returns None for another probe.

    def _matched(self, _: Probe) -> str:
        if self._event and self._event.outcome != "rewrote" and not self._mismatches:
            guard = self._event.outcome != "declined"
            text = f"its {'guard' if guard else 'handler'} said no during the compile, and says yes on a copy now"
            self._note("extra_check" if guard else "declined", text, "It reads state outside the graph: check that.")
            return "no trial is possible, as the refusal does not repeat."
        self._account.verified = True
        these = "this difference" if len(self._mismatches) == 1 else "these differences"
        how = these if self._obey_guard else f"{these} (the guard bypassed)"
        return f"on a copy without {how}, torch's matcher matches."

    def _skipped(self, _: Probe) -> str | None:
        tensors = map(tensor_of, filter(is_tensor, (self._root, *self._root.all_input_nodes)))
        kinds = {"meta" if t.is_meta else "sparse" if t.is_sparse else str(t.dtype) for t in tensors}
        text = f"the matcher skips the {called(self._root)}, whose tensors are {', '.join(sorted(kinds))}"
        advice = "It skips complex, sparse, meta and some fp8 tensors: match on real, dense ones."
        self._note("unsupported_dtype", text, advice)
        for node in self._root.graph.nodes:
            if isinstance(value := graphs.value_of(node), graphs.FakeTensor):
                with value.fake_mode:
                    node.meta["val"] = torch.empty(value.shape)
        return "no trial is possible with another type." if matcher.skips(self._root) else None

    def _structure(self, probe: Probe) -> str:
        calls = [(fit.op.expr, fit.value) for fit in self._site.fits if fit.op and fit.kind in ("same", "swapped")]
        keywords = [(node, key) for expr, node in calls for key in matcher.undeclared_keywords(expr, node)]
        if keywords:  # which the matcher itself refuses from torch 2.15 on
            self._mismatches.append(_refused(self._candidate, dropped_keyword(*keywords[0]).refusal))
            return "no trial is possible, as the replacement would have to take that keyword too."
        if probe.detail == "get_attr_value":
            text = "the pattern holds a constant tensor, and your model has another one there"
            self._note("constant", text, "Make that tensor an input of the pattern.", risk="unknowable")
            return "no trial is possible with another tensor."
        if not self._mismatches:
            text = f"the ops agree, but torch's matcher rejects their form ({probe.detail})"
            self._note("arguments", text, "Compare the pattern's lists and keywords with the graph's.")
        return f"without these differences, torch's matcher still says: {probe.detail}."

    def _barrier(self, probe: Probe) -> str | None:
        node, last, barriers = min(probe.nodes), max(probe.nodes), []
        while node is not last:
            node = node.next
            if matcher.is_mutation_op(node):
                barriers.append(node)
        if not barriers:
            text = "the matched nodes are on different streams or memory pools"
            self._note("mutation", text, "Keep them on one stream.")
            matcher.forget_streams(probe.nodes)
            return None
        culprit = op_name(barriers[0].target)
        text = f"{culprit} counts as a mutation and lies inside the match, and the matcher never crosses one"
        touched = {base_of(near) for node in probe.nodes for near in (node, *node.all_input_nodes)}
        if any(base_of(used) in touched for barrier in barriers for used in barrier.all_input_nodes):
            advice = "It shares a tensor with these ops, so moving it may change the results: write it out of place."
            self._note("mutation", text, advice, barriers[0], "unknowable")
        else:
            self._note("mutation", text, "Move it before or after these ops.", barriers[0])
        if any(barrier in probe.nodes for barrier in barriers):
            return "no trial is possible, as the mutation is part of the pattern."
        for barrier in reversed(barriers):
            barrier.replace_all_uses_with(_new_input(barrier.graph, graphs.value_of(barrier)))
            barrier.graph.erase_node(barrier)
        return None

    def _retrace(self, probe: Probe) -> str | None:
        advice = "Write the search function so that it traces the same for these shapes, strides and dtypes."
        if probe.retraced is None:
            problem = f"raises {probe.detail}" if probe.raised else "is refused: it needs gradients for an integer"
            text = f"traced again with this site's inputs, the search function {problem}"
            self._note("retrace", text, advice, risk="unknowable")
            return "no trial is possible, as the second trace gives no pattern."
        site = align_at(outputs_of(probe.retraced), self._root, Aligner({}), _RETRACE_BUDGET)
        mismatches = Wording(Candidate(self._candidate.pairing, site)).mismatches() if site else []
        if site is None or site.is_exact or any(fit.kind not in ("unequal", "length") for fit in site.findings):
            other = f": {mismatches[0].text}" if mismatches else ""
            text = f"traced again with this site's inputs, the search function gives other ops{other}"
            if self._site.reads_symbolic_sizes:
                text = "traced again with symbolic sizes, the search function gets them in another way than the graph"
                advice = "Compile with dynamic=False."
            self._note("retrace", text, advice, risk="unknowable")
            return "no trial is possible, as the pattern itself changes with the inputs."
        # Literals of a traced pattern are first compared here.
        agreeing = (fit for fit in site.fits if fit.kind == "same")
        self._account.arguments |= {fit.value.name: sketch_arguments(fit.op) for fit in agreeing if fit.op}
        for mismatch in mismatches:
            if all(node.name != mismatch.node for node in self._rebuilt):
                self._mismatches.append(replace(mismatch, pattern_node=""))
        self._root = _Fixer(site, lambda node: node, self._candidate.variant.scalars).fix()
        return None

    def _guard(self, probe: Probe) -> str | None:
        if probe.refusal and probe.refusal.text and self._rebuilt:  # it may be about a node that was made up
            return "without these differences, the pattern's own check still refuses."
        self._mismatches.append(refusal_of(self._candidate, probe))
        if probe.refusal:
            return _ITS_OWN_REASON
        self._obey_guard = False
        return None

    def _handler(self, probe: Probe) -> str:
        verb = "raised" if probe.raised else "returned without changing the graph,"
        text = f"the handler {probe.function} {verb} {probe.detail}".strip(" ,")
        self._note("declined", text, "Meet that condition, or teach the handler this case.")
        return "no trial is possible, as a handler cannot be made to go on. It does the same on a copy."


def _give_own_attributes(site: list[fx.Node]) -> None:
    """A copy shares its weights with the model, and a handler may write to those at its site."""
    near = dict.fromkeys(used for node in site for used in (node, *node.all_input_nodes))
    for node in (node for node in near if node.op in ("get_attr", "call_module")):
        if isinstance(value := graphs.attribute_of(node), torch.Tensor | torch.nn.Module):
            with graphs.real_tensors():
                own = value.clone() if isinstance(value, torch.Tensor) and not value.is_leaf else copy.deepcopy(value)
            graphs.set_attribute(module_of(node.graph), str(node.target), own)


class _Fixer:
    """Makes one edit for each of a site's differences, and no other. `copy_of` gives a site's node in the copy."""

    def __init__(self, site: Alignment, copy_of: Callable[[fx.Node], fx.Node], scalars: dict[str, float]) -> None:
        self._site, self._copy_of, self._scalars = site, copy_of, scalars
        self._bound: dict[object, Any] = {}
        self._root = copy_of(site.root)
        self._graph = self._root.graph
        self._numbers: dict[fx.Node, float] = {}
        self._bypassed: list[fx.Node] = []
        self.rebuilt: set[fx.Node] = set()  # nodes whose literals the graph had no say in

    def fix(self) -> fx.Node:
        """Make the edits, and return the node at which the pattern should now match."""
        extras = {self._copy_of(fit.value) for fit in self._site.fits if fit.kind == "extra"}
        for fit, others in self._site.outside_users:
            for user in map(self._copy_of, others):
                for used in user.all_input_nodes:
                    if used is self._copy_of(fit.value) or used in extras:
                        user.replace_input_with(used, _new_input(self._graph, graphs.value_of(used)))
        for fit, count in self._site.underused:
            node = self._copy_of(fit.value)
            with self._graph.inserting_after(node):
                for _ in range(count):
                    self._graph.call_function(torch.clone, (node,))
        last_users = list(self._root.users)
        roots = [self._visit(output, self._root) for output in self._site.outputs]
        for user in last_users if roots[0] is not self._root else ():
            user.replace_input_with(self._root, roots[0])
        for node in reversed(self._bypassed):
            if not node.users and not graphs.is_erased(node):
                self._graph.erase_node(node)
        return roots[0]

    def _visit(self, fit: Fit, reader: fx.Node) -> Any:
        """The value that the reader should have in this place."""
        tree, value = fit.tree, fx.map_arg(fit.value, self._copy_of)
        if fit.kind in ("extra", "bridge"):
            inner = self._visit(fit.children[0], reader)
            if fit.kind == "extra":
                self._bypassed.append(value)
            return inner
        if fit.kind == "passed":
            value.replace_input_with(self._copy_of(fit.children[0].value), self._visit(fit.children[0], value))
            return value
        if isinstance(tree, Wildcard):
            return self._fill(fit, tree, value, reader)
        if isinstance(tree, Constant):
            return value if fit.kind == "equal" and value is not NOTHING else tree.value
        if not isinstance(tree, Op):
            items = [self._visit(child, reader) for child in fit.children]
            known = value if isinstance(tree, Items) and not tree.repeats and isinstance(value, list | tuple) else ()
            return [known[i] if item is NOTHING and i < len(known) else item for i, item in enumerate(items)]
        node = self._inserted(tree, value, reader) if fit.kind == "missing" else value
        self._bound[id(tree.expr)] = node
        if fit.kind == "different":
            if node.args and is_number(number := node.args[-1]) and number:  # `/ 4` takes the place of `* 0.25`
                self._numbers[node] = converted(number, inverse_at(fit))
            graphs.retarget(node, tree.expr.op, tree.target)
            node.kwargs = {}
        if fit.kind in ("missing", "different"):
            self.rebuilt.add(node)
        if not tree.takes_anything:
            values = [self._visit(child, node) for child in fit.children]
            if node in self._numbers and values and is_number(values[-1]) and isinstance(tree.children[-1], Wildcard):
                values[-1] = self._numbers[node]
            values = [_filler(node, index) if given is NOTHING else given for index, given in enumerate(values)]
            node.args = tuple(values[: len(tree.args)])
            wanted = dict(zip(tree.kwargs, values[len(tree.args) :], strict=True))
            node.kwargs = wanted if fit.kind == "form" else {**node.kwargs, **wanted}
        return node

    def _inserted(self, op: Op, value: object, reader: fx.Node) -> fx.Node:
        with self._graph.inserting_after(reader) if value is reader else self._graph.inserting_before(reader):
            node = self._graph.create_node(op.expr.op, op.target)
        like = value if isinstance(value, fx.Node) else reader
        node.meta.update({key: like.meta[key] for key in ("val", "example_value") if key in like.meta})
        return node

    def _fill(self, fit: Fit, wildcard: Wildcard, value: object, reader: fx.Node) -> Any:
        if fit.kind in ("again", "conflict") and wildcard.key in self._bound:
            return self._bound[wildcard.key]
        if fit.kind == "shared":
            value = _new_input(self._graph, graphs.value_of(value))
        elif value is NOTHING and wildcard.key in self._bound:
            value = self._bound[wildcard.key]
        elif value is NOTHING and wildcard.name:
            scalar = self._scalars.get(wildcard.name)
            value = _new_input(self._graph, graphs.value_of(reader)) if scalar is None else scalar
        self._bound[wildcard.key] = value
        return value


def _new_input(graph: fx.Graph, value: object) -> fx.Node:
    with graph.inserting_before(next(iter(graph.nodes))):
        node = graph.placeholder("stand_in")
    node.meta["val"] = value
    return node


def _filler(node: fx.Node, index: int) -> Any:
    """A harmless value for an argument that the pattern leaves open and the graph does not have."""
    schema, value = graphs.schema_of(node.target), graphs.value_of(node)
    if schema is None or index >= len(schema.arguments) or not isinstance(value, torch.Tensor):
        return None
    kind = str(schema.arguments[index].real_type)
    if "ScalarType" in kind:
        return value.dtype
    if kind.startswith("List"):
        return [size if isinstance(size, int) else -1 for size in value.shape]
    return {"int": -1, "bool": False}.get(kind, 1.0)
