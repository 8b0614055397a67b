"""`Miss.repair`: a pattern whose search function is the site itself, and whose replacement is the user's, adapted.

It is returned only once torch's matcher has applied it to the recorded graph, with the right values wherever it did.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import fx

from fxlab.check.samples import Samples
from fxlab.errors import RunError, UsageError, attempt, brief, log
from fxlab.explain.aligner import NOTHING
from fxlab.explain.drafts import Draft, with_literals_free
from fxlab.explain.probe import applied, aside
from fxlab.explain.search import Candidate
from fxlab.explain.wiring import Comparer, Wire, Wiring, as_list, wires_of, wirings
from fxlab.graph import ops
from fxlab.graph._torch import config, graphs, matcher, shapes
from fxlab.graph.nodes import as_node, tensor_of
from fxlab.graph.region import Region, Values
from fxlab.graph.source import Function
from fxlab.patterns.from_nodes import STYLES, Style, Use, WrittenPattern
from fxlab.patterns.tracing import Trace
from fxlab.trace.explanation import Cause, Miss

_MOST_ELEMENTS = {False: 2**28, True: 2**22}  # by whether the repair is cautious
_MOST_SOUND_WIRINGS = 3
_NEUTRAL = (None, 0, 1)  # what may stand for an operand that the site lacks: no mask, no bias, no scale
_DECOMPOSITIONS: tuple[list[graphs.OpOverload] | None, ...] = (None, [])  # Inductor's, and none
_OWN_GUARD = "Your guard reads other inputs than these, so a guard on the layouts that were checked takes its place."
_OUTSIDE_THE_PATTERN: frozenset[Cause] = frozenset(
    {"graph_break", "mutation", "unsupported_dtype", "extra_check", "declined", "consumed", "wrong_level"}
)


def why_no_repair(miss: Miss, candidate: Candidate) -> str:
    """What rules a repair out before anything is run, or "" if nothing does."""
    for difference in miss.differences:
        is_only_off = difference.cause == "not_run" and len(miss.differences) == 1
        if difference.cause in _OUTSIDE_THE_PATTERN or is_only_off or candidate.pairing.circumstance:
            return f"{difference.text}, which no other pattern would change. {difference.advice}"
    if not candidate.variant.traced:
        remedy = "Write it as an fxlab.Pattern, or follow the advice."
        return f"it rewrites through a handler or replace_pattern, so fxlab has no replacement function. {remedy}"
    if candidate.variant.needs_gradients:
        return "it was traced with its backward pass. Record the model under torch.no_grad()."
    return ""


def repaired(miss: Miss, candidate: Candidate, name: str, is_cautious: bool = False) -> WrittenPattern:
    """`candidate` is the site in the graph that the pattern met. A cautious repair runs nothing large or unsafe."""
    refusal = f"{miss.pattern} cannot be repaired here:"
    if reason := why_no_repair(miss, candidate):
        raise UsageError(f"{refusal} {reason}")

    def samples_for(region: Region) -> Samples:
        most, real = _MOST_ELEMENTS[is_cautious], candidate.met.subject.real_values
        is_met = not candidate.calls or region.outputs[0].graph is not candidate.calls.subject.graph
        samples = Samples(region, most, runs_custom_ops=not is_cautious, find_real=real if is_met else lambda _: {})
        samples.require_runnable([candidate.variant.replacement] * is_cautious)  # which may call any custom op
        return samples

    comparer, problem = Comparer(samples_for), ""
    with aside(), shapes.noting_assumptions(candidate.subject.fake_mode):
        for site in dict.fromkeys(filter(None, (candidate, candidate.calls))):
            for wiring in itertools.islice(filter(None, map(comparer.sound, _wirings(site))), _MOST_SOUND_WIRINGS):
                proof, free = _Proof(site, miss, samples_for), Draft(site.variant, wiring, name)
                is_general = free.numbers and free.holds_for_other_numbers(comparer.samples(wiring.region))
                if pattern := proof.first_proven([*[free] * bool(is_general), replace(free, frees_numbers=False)]):
                    return pattern
                problem = problem or proof.problem
    if problem:
        raise RunError(f"{refusal} {problem}.")
    if miss.cause == "earlier_pass":
        raise UsageError(f"{refusal} {miss.differences[0].text}. {miss.differences[0].advice}")
    if comparer.differed and miss.keeps_values:
        raise UsageError(f"{refusal} its replacement does not compute what its search function does. Fix that first.")
    text = "; ".join(difference.text for difference in miss.differences[:3])
    sentence = f"{text[:1].upper()}{text[1:]}."
    if comparer.differed or miss.keeps_values is False:
        raise UsageError(f"{refusal} it does not compute what your model does. {sentence}")
    obstacle = comparer.obstacle and f"the site cannot be checked, as {comparer.obstacle}"
    raise RunError(f"{refusal} {obstacle or 'its replacement cannot be run on the inputs of this site'}. {sentence}")


def _wirings(candidate: Candidate) -> Iterator[Wiring]:
    """The ways to call the replacement as it is, and then those with its literals made parameters."""
    variant, site, function = candidate.variant, candidate.site, candidate.variant.replacement
    aligned = wires_of(variant, site)
    lacking = [name for name, wire in aligned.items() if wire.value is NOTHING]
    fillings = itertools.product(_NEUTRAL, repeat=len(lacking)) if 0 < len(lacking) <= 2 else ()
    readings = [aligned, *(aligned | dict(zip(lacking, map(Wire, filling), strict=True)) for filling in fillings)]
    found = (wiring for wires in readings for wiring in wirings(function, site, wires, len(site.outputs)))
    yield from (as_it_is := [replace(each, region=_with_items(each.region, len(site.outputs))) for each in found])
    for wiring in as_it_is:
        if wiring.follows_alignment:
            yield from with_literals_free(variant, wiring)


def _with_items(region: Region, results: int) -> Region:
    """A pattern returns tensors, so where a tuple has outside users, their items become its outputs."""
    tuples = [node for node in region.nodes if isinstance(graphs.value_of(node), list | tuple)]
    items = [user for node in tuples for user in node.users if ops.stem(user.target) == "getitem"]
    return Region.of((*region.nodes, *items), region.outputs[:results])


class _Proof:
    """Applies drafts to the recorded graph. `problem` says why the last one failed."""

    def __init__(self, candidate: Candidate, miss: Miss, samples_for: Callable[[Region], Samples]) -> None:
        self._candidate, self._miss, self._samples_for = candidate, miss, samples_for
        variant, site, info = candidate.met.variant, candidate.site, candidate.met.variant.info
        self._guard = info.users_guard if info.checks_keywords else matcher.own_guard(variant.entry)
        # An `fxlab.Pattern` may be a lab's, which traces it in its own way.
        self._own_trace: Trace | None = variant.traced["trace_fn"] if info.checks_keywords else None
        at_nodes = [fit.value for fit in site.findings if fit.kind in ("extra", "different", "swapped")]
        self._edited_ops = [node.target for node in at_nodes if isinstance(node, fx.Node)]
        self._edited_ops += [fit.op.target for fit in site.findings if fit.op and fit.kind in ("missing", "different")]
        self.problem = "the site cannot be written as a search function that traces to the same ops"
        if site.reads_symbolic_sizes:
            self.problem = "torch's matcher does not trace its symbolic sizes as the graph has them. Use dynamic=False"

    def first_proven(self, drafts: list[Draft]) -> WrittenPattern | None:
        """The most general and most readable form that passes: traced as the pattern was, or else as a user would."""
        ways: list[tuple[Trace | None, Use]] = [(None, Use(decompositions=table)) for table in _DECOMPOSITIONS]
        if hook := self._hook():
            ways = [(None, Use(hook, keeps_no_ops)) for keeps_no_ops in (False, True)]
        elif self._own_trace:
            ways.insert(0, (self._own_trace, Use()))
        for (trace, use), draft, style in itertools.product(ways, drafts, STYLES):
            try:
                if pattern := self._proven(draft, style, trace, use):
                    # It knows how to be registered in a plain pass, even if it was proven for a lab.
                    uses = (use for _, use in ways[1:] if trace and not pattern._needs_own_ops())
                    return pattern.written_for(next((u for u in uses if self._applied(pattern.written_for(u))), use))
            except Exception as error:
                log.debug("One form of the repair of %s fails", self._miss.pattern, exc_info=True)
                self.problem = f"the adapted pattern fails ({brief(error.__cause__ or error)})"
        return None

    def _hook(self) -> str:
        """The hook of Inductor's that sees this site, if there is one."""
        met = self._candidate.met
        if met.hook or met.sweep.stage != "joint":
            return met.hook or config.EARLY_HOOK * (met.sweep.stage == "post-grad")
        at_end = [later for later in met.history.sweeps if later.stage == "joint"][-1].state.snapshot.by_name
        return config.JOINT_HOOK * all(node.name in at_end for node in self._candidate.met_nodes)

    def _proven(self, draft: Draft, style: Style, trace: Trace | None, use: Use) -> WrittenPattern | None:
        search, has_reshapes = draft.search(style)
        right: dict[str, list[torch.Tensor]] = {}  # by the last node of each site with right values: its inputs
        verdicts: dict[object, bool] = {}
        known = self._candidate.met.subject.nodes

        def check(match: matcher.Match) -> bool:
            nonlocal draft
            if any(node.name not in known for node in match.nodes):
                draft = replace(draft, marks_its_ops=True)
                return False
            inputs = [tensor_of(match.kwargs[name]) for name in draft.names.values()]
            key = repr([*map(graphs.layout_of, inputs), *(match.kwargs[name] for name in draft.numbers)])
            if key not in verdicts:
                verdicts[key] = self._is_right(draft, match)
            if verdicts[key]:
                right[as_node(match.output_nodes()[0]).name] = inputs
            return verdicts[key]

        if not self._applied(draft.pattern(search, check, use), trace):
            return None
        needs_shapes = not all(verdicts.values()) or self._depends_on_shapes(draft, has_reshapes)
        for guard in self._guards(draft, list(right.values()), needs_shapes):
            pattern = draft.pattern(search, guard, use)
            if (rewritten := self._applied(pattern, trace)) and rewritten <= right.keys():
                if self._guard and draft.variant.identity.is_users and not draft.passes_tensors_on:
                    pattern.note = f"{pattern.note} {_OWN_GUARD}".strip()
                return pattern
        if self._guard:
            self.problem = "the pattern's guard refuses the site in the form that it has"
        return None

    def _applied(self, pattern: WrittenPattern, trace: Trace | None = None) -> set[str]:
        """Apply the pattern twice to a copy of the graph. If it rewrote this site, give the last node of each site."""
        patterns, graph = matcher.PatternMatcherPass(), self._candidate.met.subject.copy()
        if trace:
            pattern.register_traced_by(patterns, trace)
        else:
            pattern.register(patterns)
        entries = [("", entry) for entry in matcher.entries_of(patterns.patterns)]
        sites = [nodes for _ in range(2) for _, nodes in applied(entries, graph)]
        if sites:
            graph.lint()
        roots, taken = {nodes[-1] for nodes in sites}, set[str]().union(*sites)
        # Of several sites that share a value only one is rewritten, and any will do.
        shared = (n.name for n in self._candidate.met_nodes if len(n.users) > 1 and self._miss.cause == "extra_user")
        return roots if taken.intersection([self._candidate.root.name, *shared]) else set()

    def _is_right(self, draft: Draft, match: matcher.Match) -> bool:
        region = Region.of(match.nodes, filter(None, match.output_nodes()))
        arguments = [match.kwargs[name] for name in (*draft.names.values(), *draft.numbers)]

        def replaced(values: Values) -> list[object]:
            return as_list(draft.computation(*fx.map_arg(arguments, lambda node: region.compute([node], values)[0])))

        # The matcher calls a guard in its fake mode.
        with attempt(f"running the repair of {self._miss.pattern} at another site"), graphs.real_tensors():
            return not self._samples_for(region).disagreement(replaced)
        return False

    def _depends_on_shapes(self, draft: Draft, has_reshapes: bool) -> bool:
        """`sum / 8` is a mean only for rows of 8. Between pointwise ops, what holds for one shape holds for all."""
        if draft.wiring.conversions & {"flatten", "unflatten", "reshape", "permute"}:
            return True
        for target in self._edited_ops:
            harmless = torch.Tag.pointwise in getattr(target, "tags", ()) or ops.stem(target) in ops.CASTS | ops.COPIES
            if not harmless and (has_reshapes or ops.stem(target) not in ops.RESHAPES):
                return True
        return not draft.numbers and any(d.cause in ("constant", "arguments") for d in self._miss.differences)

    def _guards(self, draft: Draft, proven: list[list[torch.Tensor]], needs_shapes: bool) -> Iterator[Function | None]:
        """Guards that keep the pattern to what was proven: with the user's own, or else in its place."""
        casts = any(ops.stem(target) in ops.CASTS for target in self._edited_ops)
        facts = ["shape"] * needs_shapes
        if needs_shapes or casts or "to" in draft.wiring.conversions:
            facts.append("dtype")
        if self._guard is None or (draft.passes_tensors_on and draft.variant.identity.is_users):
            yield draft.guard(proven, facts, self._guard)
        elif self._miss.verified or draft.variant.identity.is_torchs:  # one that refused is among the differences
            # Inductor's guards ask about types and devices. What another one asks is not known.
            layout = ["ndim"] if draft.variant.identity.is_torchs and not needs_shapes else ["shape", "strides"]
            if draft.variant.identity.is_torchs or not draft.numbers:
                yield draft.guard(proven, [*layout, "dtype", "device"], None)
