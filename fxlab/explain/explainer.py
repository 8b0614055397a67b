"""Explaining a live trace: choose the patterns, find their sites, rank and group them, and diagnose the nearest."""

import contextlib
import itertools
import re
from collections.abc import Iterable
from dataclasses import replace

from fxlab._torch import graphs, inductor, shapes
from fxlab._torch.hooks import unobserved
from fxlab.errors import WrongTypeError, unknown_name
from fxlab.evidence.history import History
from fxlab.evidence.names import selects
from fxlab.explain import circumstances, ops
from fxlab.explain.diagnose import diagnose
from fxlab.explain.scene import Scene
from fxlab.explain.search import MOST_COST, Candidate, Trail, find_candidates
from fxlab.explain.trails import Scenes, Trails, has_gradients
from fxlab.explain.tree import ops_in
from fxlab.explain.wording import Wording, op_name
from fxlab.plumbing.collector import collector_paused
from fxlab.trace.explanation import Difference, Explanation, Miss
from fxlab.trace.paths import without_paths
from fxlab.trace.records import with_inputs_named

_MOST_MISSES = 8
_MOST_DIAGNOSES = 16
_MOST_SAVED = 24


class Explainer:
    """`idle` names patterns that are known, although their pass did not run."""

    def __init__(self, histories: list[History], idle: Iterable[str] = ()) -> None:
        self._histories, self._idle = histories, set(idle)
        self._explained: dict[str | None, Explanation] = {}

    def explain(self, name: str | None) -> Explanation:
        if name is not None and not isinstance(name, str):
            raise WrongTypeError(f"explain takes a pattern's name, not a {type(name).__name__}. Pass a string.")
        return self._explain(name, {})

    def _explain(self, name: str | None, scenes: Scenes) -> Explanation:
        if name not in self._explained:
            with (
                unobserved(),
                collector_paused(),  # what a search makes stays in use until its end
                graphs.unset_fake_temporarily(),
                graphs.quiet_fake_errors(),
                contextlib.ExitStack() as stack,
            ):
                trails = Trails(self._histories, name or None, scenes)
                inquiry = _Inquiry(self._histories, name or None, trails, stack)
                self._explained[name] = inquiry.run() if trails.tried or not name else self._never_tried(name)
        return self._explained[name]

    def worth_saving(self) -> list[Explanation]:
        """The nearest misses of all, the user's patterns, fxlab's that never fired, and what was asked so far."""
        identities = {i.name: i for history in self._histories for sweep in history.sweeps for i, _ in sweep.entries}
        fired = {name for history in self._histories for name in history.rewritten}
        own = [name for name, i in identities.items() if i.is_users or not (i.is_torchs or name in fired)]
        scenes: Scenes = {}  # copying the graphs is most of the work, so these questions share the copies
        nearest = [miss.pattern for miss in self._explain(None, scenes).misses if miss.node]
        for name in list(dict.fromkeys(nearest + own))[:_MOST_SAVED]:
            self._explain(name, scenes)
        return list(self._explained.values())

    def _never_tried(self, name: str) -> Explanation:
        if any(selects(name, {idle}, "") for idle in self._idle):
            reason: Difference | None = Difference("not_run", "the pass that holds it did not run", "Switch that on.")
        else:
            reason = circumstances.never_tried(name)
        if reason is None:
            known = {i.name for history in self._histories for sweep in history.sweeps for i, _ in sweep.entries}
            raise unknown_name("pattern", name, known | self._idle)
        return Explanation(name, (Miss(name, "not_run", (reason,), proof="no trial is possible."),))


class _Inquiry:
    """One question."""

    def __init__(self, histories: list[History], name: str | None, trails: Trails, stack: contextlib.ExitStack) -> None:
        self._histories, self._name, self._trails, self._stack = histories, name, trails, stack
        self._modes: set[int] = set()

    def run(self) -> Explanation:
        trails = list(self._trails)
        for trail in trails:
            self._hold_sizes(trail.scene)
        candidates = self._search(trails)
        first = {(t.spelling, t.history.label): t for t in reversed(trails) if not t.cause and not t.scene.is_joined}
        for trail in first.values():
            rewritten = trail.history.rewritten.get(trail.spelling.identity.name, set())
            others = circumstances.exact_sites_at_other_times(trail, self._trails.scene)
            candidates += [other for other in others if not rewritten & {node.name for node in other.site.nodes}]
            if self._name:
                candidates += circumstances.sites_lost_before_lowering(trail, self._trails.scene)
        misses = self._diagnose(self._grouped(candidates)) or self._trails.notes[:1]
        events = [e for h in self._histories for s in h.sweeps for e in s.events if e.pattern in self._trails.names]
        rewrote = sum(event.outcome == "rewrote" for event in events)
        warnings = tuple(dict.fromkeys(event.warning for event in events if event.warning))
        if not misses and not rewrote and self._name:
            misses = [self._absent()]
        return Explanation(self._name or "", tuple(misses), rewrote, warnings)

    def _search(self, trails: list[Trail]) -> list[Candidate]:
        if self._name:
            return find_candidates(trails, margin=0.7 if len(self._trails.names) > 1 else 2.6)
        # Of the hundreds of built-in patterns, only those that one edit would mend are worth the search.
        by_pattern: dict[str, list[Trail]] = {}
        for trail in trails:
            identity = trail.spelling.identity
            by_pattern.setdefault(identity.name if identity.is_users else "", []).append(trail)
        searches = (find_candidates(same, 1.0, MOST_COST if name else 1.0) for name, same in by_pattern.items())
        return [candidate for found in searches for candidate in found]

    def _hold_sizes(self, scene: Scene) -> None:
        """Questions about symbolic sizes must leave no guard behind."""
        mode = scene.fake_mode
        if id(mode) not in self._modes:
            self._modes.add(id(mode))
            self._stack.enter_context(shapes.noting_assumptions(mode))

    def _grouped(self, candidates: list[Candidate]) -> list[list[Candidate]]:
        """The nearest account of each site, with sites that miss alike together."""
        sweeps = {id(sweep): index for history in self._histories for index, sweep in enumerate(history.sweeps)}

        def rank(candidate: Candidate) -> tuple[object, ...]:
            # Of equal accounts the latest wins: in a later round, or after freezing, less stands in the way.
            trail = candidate.trail
            late = trail.cause == "later_pass"
            return (
                candidate.site.cost + late,
                candidate.distance,
                bool(trail.cause),
                candidate.event is None,
                -sweeps[id(trail.sweep)],
            )

        claimed: dict[str, set[tuple[str, str]]] = {}
        chosen = []
        for candidate in sorted(candidates, key=rank):
            taken = claimed.setdefault(candidate.trail.spelling.identity.name, set())
            if not taken & candidate.places:
                taken |= candidate.places
                chosen.append(candidate)
        groups: dict[object, list[Candidate]] = {}
        for candidate in chosen:
            groups.setdefault(_likeness(candidate), []).append(candidate)
        for group in groups.values():
            group.sort(key=lambda c: (c.trail.scene.label, id(c.trail.scene), c.site.root))
        return sorted(groups.values(), key=lambda group: (group[0].distance, -len(group)))

    def _diagnose(self, groups: list[list[Candidate]]) -> list[Miss]:
        misses: dict[object, tuple[float, Miss]] = {}
        for group in itertools.islice(groups, _MOST_DIAGNOSES):
            if len(misses) == _MOST_MISSES:
                break
            if miss := _miss(group[0], len(group)):
                key = (miss.pattern, *(_without_numbering(difference) for difference in miss.differences))
                # What the trial added counts too: a site whose guard also refuses is further away.
                site = group[0].site
                unseen = max(len(miss.differences) - max(len(site.findings) + len(site.strangers), 1), 0)
                distance = group[0].distance + (unseen + 0.1 * (not miss.verified)) / (site.credit + 1)
                distance, first = misses.get(key, (distance, replace(miss, sites=0)))
                misses[key] = (distance, replace(first, sites=first.sites + miss.sites))
        return [_with_inputs_named(miss) for _, miss in sorted(misses.values(), key=lambda pair: pair[0])]

    def _absent(self) -> Miss:
        assert self._name is not None
        tried = self._trails.tried
        spelling, _, first_sweep = tried[0]
        if all(id(s.entry) in sweep.off for s, _, sweep in tried):
            reason = Difference("not_run", f"the pattern was switched off in {first_sweep.step}", "Switch it on.")
            return Miss(self._name, "not_run", (reason,), proof="no trial is possible, as no site comes near it.")
        stems = set().union(*(self._trails.scene(history, sweep.state).stems for _, history, sweep in tried))
        lacks_backward = all(s.needs_gradients and not has_gradients(sweep) for s, _, sweep in tried)
        if lacks_backward and all(ops.stem(op.target) in stems for op in ops_in(spelling.trees[:1])):
            text = "the pattern was traced together with its backward pass, and the graphs that it met have none"
            reason = Difference("missing_node", text, "Register it with fwd_only too, or apply it to a joint graph.")
            return Miss(self._name, "missing_node", (reason,), proof="no trial is possible without gradients.")
        wanted = list(dict.fromkeys(op_name(op.target) for op in reversed(spelling.ops)))
        lacking = list(dict.fromkeys(op_name(op.target) for op in spelling.ops if ops.stem(op.target) not in stems))
        detail = f"has no {', '.join(lacking[:5])}" if lacking else "has them, but not put together in that way"
        text = f"nothing in the graph is like it: it looks for {', '.join(wanted[:8])}, and the graph {detail}"
        return Miss(self._name, "absent", (Difference("absent", text),))


def _without_numbering(difference: Difference) -> tuple[str, str]:
    """A difference with the numbers taken off node names, so that it reads the same in every layer."""
    text = re.sub(r"\b(?:arg\d+_1|primals_\d+)\b|(?<=[a-z])_\d+\b| \([\w.]+\)", "", difference.text)
    return difference.cause, text


def _with_inputs_named(miss: Miss) -> Miss:
    """This comes after grouping, since each layer's weights have names of their own."""
    named = (replace(d, text=with_inputs_named(d.text, miss.site_nodes)) for d in miss.differences)
    return replace(miss, differences=tuple(named))


def _likeness(candidate: Candidate) -> object:
    site, scene, event = candidate.site, candidate.trail.scene, candidate.event
    reason = circumstances.circumstance(candidate)
    differences = [*([reason] if reason else []), *Wording(site, scene).differences()]
    # A guard or a second trace may judge sites of one structure differently, by their types and literals.
    records = [scene.record(node) for node in site.nodes]
    inputs = [scene.record(used).type for node in site.nodes for used in node.all_input_nodes]
    literals = [re.sub(r"\b[a-z_][\w′]*\b(?![.=])", "", record.args) for record in records]
    verdict = event and (event.outcome, event.refusal and event.refusal.cause)
    return (candidate.trail.spelling, verdict, *map(_without_numbering, differences), *inputs, *literals)


def _miss(candidate: Candidate, sites: int) -> Miss | None:
    trail, site, scene = candidate.trail, candidate.site, candidate.trail.scene
    with inductor.pass_environment(graphs.fake_mode_of(site.root.graph)):
        diagnosis = diagnose(trail.spelling.entry, site, scene, candidate.event)
    differences, proof = diagnosis.differences, diagnosis.proof
    if reason := circumstances.circumstance(candidate):
        if trail.cause.endswith("_pass") and differences:
            return None  # it would not have matched then either
        if diagnosis.verified and not differences:
            when = {"consumed": "alone on the graph", "wrong_level": "on the graph at its own level"}
            proof = f"tried {when.get(reason.cause, 'on the graph as it was then')}, the pattern matches."
        differences = [reason, *differences]
    if not diagnosis.is_site or not differences:
        return None
    differences = [replace(difference, text=without_paths(difference.text)) for difference in differences]
    wording, record = Wording(site, scene), scene.record(site.root)
    return Miss(
        trail.spelling.identity.name,
        differences[0].cause,
        tuple(differences),
        record.name,
        sites,
        diagnosis.verified,
        without_paths(proof),
        record.where,
        trail.history.label,
        trail.sweep.step,
        wording.pattern_nodes(diagnosis.arguments),
        wording.site_nodes([difference.node for difference in differences]),
        wording.links(),
    )
