"""What a live trace keeps beside its records, so that a miss can be explained later. None of it is saved."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fxlab._torch.matcher import PatternEntry
from fxlab.evidence.entries import Refusal
from fxlab.evidence.names import Identity
from fxlab.graph.state import GraphState
from fxlab.trace.records import Step


class Event(NamedTuple):
    """What happened where a pattern's structure matched."""

    pattern: str
    entry: PatternEntry
    root: str
    nodes: frozenset[str]
    outcome: str  # refused, raised, declined or rewrote
    refusal: Refusal | None = None
    warning: str = ""


class Moment(NamedTuple):
    """A state of a graph, and what brought it about."""

    step: str
    state: GraphState
    events: tuple[Event, ...] = ()


@dataclass
class Sweep:
    """One call of `PatternMatcherPass.apply`."""

    step: str
    stage: str
    state: GraphState
    entries: list[tuple[Identity, PatternEntry]]
    off: set[int] = field(default_factory=set)  # ids of the entries that were switched off
    events: list[Event] = field(default_factory=list)


@dataclass
class History:
    """All that happened to one graph."""

    label: str
    steps: list[Step] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)
    sweeps: list[Sweep] = field(default_factory=list)

    @property
    def state(self) -> GraphState:
        return self.moments[-1].state

    @cached_property
    def rewritten(self) -> dict[str, set[str]]:
        """For each pattern, the nodes that it replaced or made. Ask only once the history is complete.

        Where it replaced what another pattern had made, the nodes which that one replaced count too.
        """
        nodes: dict[str, set[str]] = {}
        made_from: dict[str, set[str]] = {}
        for rewrite in (rewrite for step in self.steps for rewrite in step.rewrites):
            taken = {*rewrite.matched, *(node.name for node in rewrite.removed)}
            taken = taken.union(*(made_from.get(name, ()) for name in taken))
            made = dict.fromkeys((node.name for node in rewrite.added), taken)
            made_from |= made
            nodes.setdefault(rewrite.pattern, set()).update(taken, made)
        return nodes

    def fork(self) -> History:
        return History(self.label, list(self.steps), list(self.moments), list(self.sweeps))
