"""Where to look for a pattern, and the sites there at which it came near.

It is looked for in the graphs that it was tried on, across their breaks, and at the other level of ops.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from torch import fx

from fxlab.explain import aligner
from fxlab.explain.alignment import Alignment, align_at
from fxlab.explain.layers import EqualLayers, equal_layers
from fxlab.explain.subject import MOST_JOINED, MOST_STEPS, PRIME, CutSubject, JoinedSubject, Subject, is_next_piece
from fxlab.explain.tree import Op, Variant, ops_in
from fxlab.graph import ops
from fxlab.graph._torch import config, matcher
from fxlab.graph.history import Event, GraphState, History, Sweep
from fxlab.graph.names import name_of, selects
from fxlab.trace.records import Node

_BUDGETS = (1.1, 2.0, 3.2, 4.6, 6.2)
_ONE_EDIT, _MOST_COST = _BUDGETS[0], _BUDGETS[-1]
_REFUSAL_COST = 0.9 * aligner.SLIP  # an exact site that was refused is a little nearer than one with a slip

Circumstance = Literal["earlier_pass", "later_pass", "wrong_level"]


def repairs_search(name: str) -> str:
    """What the search function of this pattern's repairs is called. It stays if one is renamed or pasted."""
    return re.sub(r"\W+", "_", name).strip("_") + "_here"


@dataclass(eq=False)
class Pairing:
    """A variant and a graph to look for it in. `circumstance` is set if that is not the graph it was tried on."""

    variant: Variant
    subject: Subject
    history: History
    sweep: Sweep
    circumstance: Circumstance | None = None
    only_refused: bool = False  # look only where the structure matched and a guard or the dtype filter said no
    is_of_calls: bool = False  # the subject has the model's own calls, under names that the history does not know

    @cached_property
    def _aligner(self) -> aligner.Aligner:
        return aligner.Aligner(self.subject.bridges)

    def at(self, node: fx.Node, budget: float) -> Candidate | None:
        """The site that ends at `node`, if edits within the budget would make it match."""
        site = align_at(self.variant.trees, node, self._aligner, budget)
        return Candidate(self, site) if site else None

    @property
    def roots(self) -> list[fx.Node]:
        """Nodes with the pattern's last op."""
        first = self.variant.trees[0]
        targets = first.expr.fns_set if isinstance(first, Op) else ()
        return [node for target in targets for node in self.subject.calls.get(target, ())]

    def matches(self) -> Iterator[fx.Node]:
        """The roots at which the real matcher finds the pattern's structure."""
        return filter(self.variant.entry.pattern.match, self.roots)

    @property
    def is_at_wrong_level(self) -> bool:
        return {self.variant.level, self.subject.level} == {"aten", "torch"}

    @property
    def lacks_backward(self) -> bool:
        return self.variant.needs_gradients and matcher.FIRST_GRADIENT not in self.sweep.state.snapshot.by_name

    @cached_property
    def repairs(self) -> list[str]:
        """Those of this pattern that have rewritten something in this graph. For a repair: all of its family."""
        own = {repairs_search(self.variant.identity.name), name_of(self.variant.traced.get("search_fn"))}
        fired = {e.pattern: e.entry for sweep in self.history.sweeps for e in sweep.events if e.outcome == "rewrote"}
        searches = {name: name_of(matcher.replacement_parts(entry).get("search_fn")) for name, entry in fired.items()}
        family = {search for search in own if search.endswith(repairs_search(""))}
        return [name for name, search in searches.items() if family & {search, repairs_search(name)}]

    @cached_property
    def rewritten(self) -> set[str]:
        """The nodes that the pattern or one of its repairs has replaced or made."""
        names = () if self.is_of_calls else (self.variant.identity.name, *self.repairs)
        return set().union(*(self.history.rewritten.get(name, ()) for name in names))

    @property
    def hook(self) -> str:
        """The hook of Inductor's that ran the pattern, if one did."""
        return next((name for name in self.sweep.passes if name in config.GRAPH_HOOKS), "")

    @cached_property
    def events(self) -> dict[str, Event]:
        if self.subject.state is not self.sweep.state or self.subject.is_joined:
            return {}
        return {event.root: event for event in self.sweep.events if event.entry is self.variant.entry}

    @cached_property
    def least_cost(self) -> float:
        """A lower bound: each op that the graph lacks costs an edit. The two bounds halve the time of a search."""
        lacking = sum(not any(fn in self.subject.calls for fn in op.expr.fns) for op in self.variant.ops)
        return 0.0 if self.variant.has_choices else lacking * aligner.RELATED_OP

    def _least_cost_at(self, node: fx.Node) -> float:
        """A lower bound: an op that lies further back than in the pattern is either edited, or behind extra ops."""
        steps = None if self.subject.is_joined else self.subject.steps_back.get(node)
        if steps is None:
            return 0.0
        gaps = [min([steps.get(fn, MOST_STEPS) for fn in op.expr.fns]) - depth for op, depth in self.variant.depths]
        gaps.sort(reverse=True)
        # Editing the ops that lie furthest back leaves the next one to be reached.
        costs = (edited * aligner.RELATED_OP + max(gap, 0) * aligner.EXTRA_OP for edited, gap in enumerate([*gaps, 0]))
        return min(costs)

    @cached_property
    def bounded_starts(self) -> list[tuple[fx.Node, float]]:
        return [(node, self._least_cost_at(node)) for node in self._starts() if node.name not in self.rewritten]

    def _starts(self) -> list[fx.Node]:
        """Nodes that have the pattern's last op or one like it, or that are or read one of the ops before it."""
        root, info = self.variant.trees[0], self.variant.info
        if not isinstance(root, Op):
            return []
        if self.only_refused:
            return [node for node in self.roots if self._was_refused(node)]
        if info.essential and not any(target in self.subject.calls for target in info.essential):
            return []
        if info.is_anchor:  # only exact matches count, users aside
            return [node for node in self.roots if not self.was_no_site(node)]
        starts = dict.fromkeys(self.roots)
        for target, nodes in self.subject.calls.items():
            if ops.kinship(root.target, target) >= 0.5:
                starts.update(dict.fromkeys(nodes))
        for child in root.children:
            for op in ops_in([child])[:1]:
                for node in (node for fn in op.expr.fns_set for node in self.subject.calls.get(fn, ())):
                    starts.update(dict.fromkeys(filter(aligner.is_call, (node, *node.users))))
        return list(starts)

    def _was_refused(self, node: fx.Node) -> bool:
        event = self.events.get(node.name)
        return event.outcome in ("refused", "raised") if event else matcher.skips(node)

    def was_no_site(self, node: fx.Node) -> bool:
        event = self.events.get(node.name)
        return bool(event and event.refusal and not event.refusal.text)


class Candidate:
    """A site at which a pattern came near."""

    def __init__(self, pairing: Pairing, site: Alignment) -> None:
        self.pairing, self.site = pairing, site
        self.variant, self.subject = pairing.variant, pairing.subject
        self.rivals: list[Candidate] = []  # other alignments on the same site, nearest first
        self.calls: Candidate | None = None  # the same site, as the model's own calls
        self.lay_on(pairing, sorted(site.nodes))

    def lay_on(self, met: Pairing, nodes: list[fx.Node]) -> None:
        """Say which graph the pattern met, and which of its nodes are this site."""
        self.met, self.met_nodes = met, nodes
        telling = [node for node in nodes if not ops.is_view_or_cast(node.target)] or nodes
        # Two candidates that share one of these are the same site.
        self.places = {(met.subject.part_of(node).label, node.name.rstrip(PRIME)) for node in telling}

    @property
    def record(self) -> Node:
        return self.subject.record(self.site.root)

    @property
    def root(self) -> fx.Node:
        """The site's last node in the graph that the pattern met."""
        return self.met_nodes[-1] if self.pairing.is_of_calls else self.site.root

    @property
    def as_met(self) -> Candidate:
        """If an earlier pass took the site away: what it left for the pattern to meet."""
        if self.pairing.circumstance != "earlier_pass":
            return self
        return next((rival for rival in self.rivals if not rival.pairing.circumstance), self)

    @property
    def event(self) -> Event | None:
        return self.pairing.events.get(self.site.root.name) if self.site.is_exact else None

    @cached_property
    def distance(self) -> float:
        """Differences count against a site, and agreement for it: one slip in twenty ops is nearer than in two."""
        cost = _REFUSAL_COST if self.site.is_exact else self.site.cost
        return cost / (self.site.credit + 1)


def find_candidates(pairings: list[Pairing], margin: float, most_cost: float = _MOST_COST) -> list[Candidate]:
    """Deepen the search until it has gone `margin` past the nearest site that differs."""
    found: dict[tuple[Pairing, fx.Node], Candidate | None] = {}
    nearest = most_cost
    for step in _BUDGETS:
        budget = min(step, nearest + margin, most_cost)
        for pairing in pairings:
            if pairing.least_cost > budget or (pairing.variant.info.is_anchor and step != _ONE_EDIT):
                continue
            for node, least in pairing.bounded_starts:
                if least <= budget and (pairing, node) not in found and (candidate := pairing.at(node, budget)):
                    found[pairing, node] = candidate if _is_plausible(candidate) else None
                    if found[pairing, node]:
                        nearest = min(nearest, candidate.site.cost)
        if budget < step or budget == most_cost:
            break
    return [candidate for candidate in found.values() if candidate]


def nearest_of_each(pairings: list[Pairing]) -> list[Candidate]:
    """Of the hundreds of built-in patterns, only those that one edit would fix are worth the search."""
    by_pattern: dict[str, list[Pairing]] = {}
    for pairing in pairings:
        identity = pairing.variant.identity
        by_pattern.setdefault(identity.name if identity.is_users else "", []).append(pairing)
    searches = (find_candidates(same, 1.0, _MOST_COST if name else _ONE_EDIT) for name, same in by_pattern.items())
    return [candidate for found in searches for candidate in found]


def _is_plausible(candidate: Candidate) -> bool:
    site, pairing, subject, info = candidate.site, candidate.pairing, candidate.subject, candidate.variant.info
    if not site.is_near or any(name in pairing.rewritten for _, name in candidate.places):
        return False
    if (info.is_anchor and site.findings) or (pairing.only_refused and not site.is_exact):
        return False
    if any(fit.kind == "extra" and "attention" in fit.stem for fit in site.findings):
        return False
    if site.findings and len(candidate.places) > 1 and _is_a_replacement(candidate):
        return False
    if info.essential and not any(node.target in info.essential for node in site.nodes):
        return False
    if site.is_exact and pairing.was_no_site(site.root):
        return False
    if subject.is_joined:
        ends_in_last_part = subject.part_of(site.root).state is subject.state
        if not ends_in_last_part or all(fit.kind != "bridge" for fit in site.fits):
            return False
    return not _loses_main_op(candidate)


def _is_a_replacement(candidate: Candidate) -> bool:
    """Whether one rewrite made the whole site, so that the model has no such ops to write differently."""
    names = {name for _, name in candidate.places}
    rewrites = (rewrite for step in candidate.met.history.steps for rewrite in step.rewrites)
    is_met = not candidate.pairing.is_of_calls
    return is_met and any(names <= {node.name for node in rewrite.added} for rewrite in rewrites)


def _loses_main_op(candidate: Candidate) -> bool:
    """Without its matmul, its attention or all of its custom ops, a pattern is about something else."""
    resumes = candidate.subject.state.describer.origin.resumes
    custom, kept_custom = False, False
    for fit in candidate.site.fits:
        if not fit.op:
            continue
        wanted = (fit.op.target, *fit.op.wrapped)
        found = ops.called_by(fit.value) if fit.kind != "missing" else []
        # After a graph break, the op may be on the other side.
        before_break = resumes and isinstance(fit.value, fx.Node) and fit.value.op == "placeholder"
        replaced = any(ops.is_heavy(target) or ops.is_custom(target) for target in found)
        if any(map(ops.is_heavy, wanted)) and fit.kind in ("missing", "different") and not (replaced or before_break):
            return True
        if any(map(ops.is_custom, wanted)):
            custom, kept_custom = True, kept_custom or fit.kind != "missing"
    return custom and not kept_custom


class Subjects:
    """A cache of the copies of a trace's graphs. Making them is much of the work, so several questions share it."""

    def __init__(self) -> None:
        self._made: dict[object, Subject] = {}
        self._layers: dict[int, EqualLayers] = {}

    def of(self, history: History, state: GraphState) -> Subject:
        if id(history) not in self._layers:
            self._layers[id(history)] = equal_layers(history)
        return self._made.setdefault((id(history), state), Subject(history.label, state, self._layers[id(history)]))

    def joined(self, pairing: Pairing, parts: list[Subject], kind: type[JoinedSubject]) -> Iterator[Pairing]:
        """The pairing on the last few `parts` together, if the pattern has ops on both sides of the last break."""
        parts = parts[-MOST_JOINED:]
        shares = [pairing.variant.share_in(part.stems) for part in parts]
        if any(shares[:-1]) and shares[-1]:
            yield replace(pairing, subject=self._made.setdefault((*parts, kind), kind(parts)))

    def at_patterns_level(self, pairing: Pairing) -> list[Subject]:
        """The same computation in ATen ops or in torch-level calls, where there is a way to get it."""
        if pairing.variant.level == "aten":
            return pairing.subject.lowered
        return list(filter(None, [self.at_torch_level(pairing.history)]))

    def at_torch_level(self, history: History) -> Subject | None:
        states = (self.of(history, moment.state) for moment in reversed(history.moments))
        return next((subject for subject in states if subject.level == "torch"), None)


def tried_on(histories: list[History], name: str | None, subjects: Subjects) -> list[Pairing]:
    """The patterns that `name` selects, or without a name all that were on, each with every graph that it met."""
    sweeps = [(history, sweep) for history in histories for sweep in history.sweeps]
    is_pattern = name and any(selects(name, i.aliases, sweep.stage) for _, sweep in sweeps for i, _ in sweep.entries)
    variants: dict[int, Variant] = {}
    tried = []
    for history, sweep in sweeps:
        whole = name and not is_pattern and history.selects_pass(name, sweep.passes, sweep.stage)
        for identity, entry in sweep.entries:
            if whole or (selects(name, identity.aliases, sweep.stage) if name else id(entry) not in sweep.off):
                if id(entry) not in variants:
                    variants[id(entry)] = Variant(identity, entry)
                tried.append(Pairing(variants[id(entry)], subjects.of(history, sweep.state), history, sweep))
    return tried


def worth_searching(tried: list[Pairing], is_named: bool, subjects: Subjects) -> Iterator[Pairing]:
    captures: dict[tuple[Variant, object], list[Subject]] = {}
    pieces: dict[Variant, list[Subject]] = {}
    seen = set()
    for pairing in tried:
        variant, subject = pairing.variant, pairing.subject
        if (variant, subject) in seen or not variant.ops or pairing.lacks_backward:
            continue
        seen.add((variant, subject))
        is_of_interest = is_named or not variant.identity.is_torchs
        if pairing.is_at_wrong_level:
            for other in subjects.at_patterns_level(pairing) if is_of_interest else ():
                yield replace(pairing, subject=other, circumstance="wrong_level")
        elif not is_of_interest and all(ops.is_view_or_cast(op.target) for op in variant.ops):
            pass  # Inductor's clean-ups look at every view and decline: no one counts that a miss
        elif not is_of_interest and len(variant.ops) == 1:  # any op is near such a pattern
            yield replace(pairing, only_refused=True)
        else:
            yield pairing
            call = subject.state.describer.origin.call
            parts = captures.setdefault((variant, call), [])
            if call and "backward" not in subject.label and all(part.label != subject.label for part in parts):
                parts.append(subject)
                yield from subjects.joined(pairing, parts, JoinedSubject)
            before = pieces.get(variant, [])
            pieces[variant] = [*before, subject] if before and is_next_piece(before, subject) else [subject]
            yield from subjects.joined(pairing, pieces[variant], CutSubject)
