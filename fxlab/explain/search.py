"""Finding the sites at which patterns came near, across all the graphs that they were tried on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import fx

from fxlab._torch import matcher
from fxlab.evidence.entries import info_of
from fxlab.evidence.history import Event, History, Sweep
from fxlab.evidence.names import Identity
from fxlab.explain import align, ops
from fxlab.explain.scene import Scene
from fxlab.explain.site import Site, site_at
from fxlab.explain.tree import Choice, Hole, Op, Tree, ops_in, outputs_of, walk

_BUDGETS = (1.0, 2.0, 3.2, 4.6, 6.2)
MOST_COST = _BUDGETS[-1]


@dataclass(eq=False)
class Spelling:
    """One entry of a pattern."""

    identity: Identity
    entry: matcher.PatternEntry

    @cached_property
    def trees(self) -> list[Tree]:
        return outputs_of(self.entry.pattern)

    @cached_property
    def ops(self) -> list[Op]:
        return ops_in(self.trees)

    @cached_property
    def level(self) -> str:
        levels = {ops.level(fn) for op in self.ops for fn in op.expr.fns} - {""}
        return levels.pop() if len(levels) == 1 else ""

    @cached_property
    def needs_gradients(self) -> bool:
        return any(isinstance(p, Hole) and p.name.startswith("tangents_") for t in self.trees for p in walk(t))

    @cached_property
    def has_choices(self) -> bool:
        return any(isinstance(part, Choice) for tree in self.trees for part in walk(tree))

    def share_in(self, scene: Scene) -> float:
        """How much of the pattern's ops, by weight, the graph has anywhere."""
        present = sum(op.weight for op in self.ops if any(ops.stem(fn) in scene.stems for fn in op.expr.fns))
        return present / (sum(op.weight for op in self.ops) or 1)

    def roots(self, scene: Scene) -> list[fx.Node]:
        """Nodes with the pattern's last op."""
        first = self.trees[0]
        return [node for fn in first.expr.fns_set for node in scene.calls.get(fn, ())] if isinstance(first, Op) else []

    def matches(self, scene: Scene) -> Iterator[matcher.Match]:
        """Where the real matcher finds the pattern's structure."""
        for node in self.roots(scene):
            if match := self.entry.pattern.match(node):
                yield match


@dataclass(eq=False)
class Trail:
    """A spelling and a graph to look for it in. `cause` says what sets the graph apart from the one it was tried on."""

    spelling: Spelling
    scene: Scene
    history: History
    sweep: Sweep
    cause: str = ""

    @cached_property
    def events(self) -> dict[str, Event]:
        if self.scene.state is not self.sweep.state or self.scene.is_joined:
            return {}
        return {event.root: event for event in self.sweep.events if event.entry is self.spelling.entry}

    @cached_property
    def least_cost(self) -> float:
        """A bound: each op that the graph lacks costs an edit."""
        lacking = sum(not any(fn in self.scene.calls for fn in op.expr.fns) for op in self.spelling.ops)
        return 0.0 if self.spelling.has_choices else lacking * align.RELATED_OP

    @cached_property
    def starts(self) -> list[fx.Node]:
        """Nodes that have the pattern's last op or one like it, or that are or read one of the ops before it."""
        root = self.spelling.trees[0]
        if not isinstance(root, Op):
            return []
        entry = self.spelling.entry
        essential = info_of(entry).essential
        if essential and not any(target in self.scene.calls for target in essential):
            return []
        if info_of(entry).is_anchor:  # only exact matches count, users aside
            return [node for node in self.spelling.roots(self.scene) if not self.was_no_site(node)]
        starts = dict.fromkeys(self.spelling.roots(self.scene))
        for target, nodes in self.scene.calls.items():
            if ops.kinship(root.target, target) >= 0.5:
                starts.update(dict.fromkeys(nodes))
        for child in root.children:
            for op in ops_in([child])[:1]:
                for node in (node for fn in op.expr.fns_set for node in self.scene.calls.get(fn, ())):
                    starts.update(dict.fromkeys(filter(align.is_call, (node, *node.users))))
        return list(starts)

    def was_no_site(self, node: fx.Node) -> bool:
        event = self.events.get(node.name)
        return bool(event and event.refusal and not event.refusal.text)


@dataclass(eq=False)
class Candidate:
    trail: Trail
    site: Site

    @property
    def event(self) -> Event | None:
        return self.trail.events.get(self.site.root.name) if self.site.is_exact else None

    @cached_property
    def places(self) -> set[tuple[str, str]]:
        """The telling nodes of the site. Two accounts that share one are accounts of the same site."""
        telling = [node for node in self.site.nodes if not ops.is_glue(node.target)]
        return {self.trail.scene.place(node) for node in telling or self.site.nodes}

    @cached_property
    def distance(self) -> float:
        """Differences count against a site, and agreement for it: one slip in twenty ops is nearer than in two."""
        return (self.site.cost + align.SLIP * self.site.is_exact * 0.9) / (self.site.credit + 1)


def find_candidates(trails: Iterable[Trail], margin: float, most_cost: float = MOST_COST) -> list[Candidate]:
    """Deepen the search until it has gone `margin` past the nearest site that differs."""
    trails = list(trails)
    found: dict[tuple[Trail, fx.Node], Candidate | None] = {}
    nearest = most_cost
    for step in _BUDGETS:
        budget = min(step, nearest + margin, most_cost)
        for trail in trails:
            rewritten = trail.history.rewritten.get(trail.spelling.identity.name, set())
            exhausted = info_of(trail.spelling.entry).is_anchor and step != _BUDGETS[0]
            for node in trail.starts if trail.least_cost <= budget and not exhausted else ():
                if (trail, node) in found or node.name in rewritten:
                    continue
                if site := site_at(trail.spelling.trees, node, trail.scene.aligner, budget):
                    candidate = found[trail, node] = _if_plausible(Candidate(trail, site), rewritten)
                    if candidate:
                        nearest = min(nearest, site.cost)
        if budget < step or budget == most_cost:
            break
    return [candidate for candidate in found.values() if candidate]


def _if_plausible(candidate: Candidate, rewritten: set[str]) -> Candidate | None:
    site, event = candidate.site, candidate.event
    if not site.is_near or any(name in rewritten for _, name in candidate.places):
        return None
    entry = candidate.trail.spelling.entry
    if info_of(entry).is_anchor and site.findings:
        return None
    if (essential := info_of(entry).essential) and not any(n.target in essential for n in site.nodes):
        return None
    if event and candidate.trail.was_no_site(site.root):
        return None
    scene = candidate.trail.scene
    if scene.is_joined and (scene.place(site.root)[0] != scene.label or all(f.kind != "bridge" for f in site.fits)):
        return None
    return candidate
