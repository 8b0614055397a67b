"""What a live trace keeps beside its records, so that a miss can be explained later. None of it is saved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from fxlab.graph._torch.matcher import PatternEntry
from fxlab.graph.names import Identity, Refusal, selects
from fxlab.graph.state import GraphState
from fxlab.trace.kernels import Schedule
from fxlab.trace.records import Rewrite, Snapshot, Step, Switch

WHAT_IS_RECORDED = (
    "fxlab sees what runs under torch.compile, torch.export, a GraphTransformObserver or a PassManager, and each "
    "PatternMatcherPass, replace_pattern, Transformer, PassBase and CustomGraphPass. Name any other pass with "
    "passes=[my_pass], or with `fxlab record --pass NAME`."
)

TrySwitch = Callable[[Switch], Counter[str]]  # how many more sites each pattern rewrites in a lab, with that switch set
Outcome = Literal["refused", "raised", "declined", "rewrote", "found"]  # the last by a search that edits nothing


class Event(NamedTuple):
    """What happened where a pattern's structure matched."""

    pattern: str
    entry: PatternEntry
    root: str
    nodes: frozenset[str]
    outcome: Outcome
    refusal: Refusal | None = None
    warning: str = ""


class Moment(NamedTuple):
    """A state of a graph, with the step and the rewrites that produced it."""

    step: str
    state: GraphState
    events: tuple[Event, ...] = ()


@dataclass
class Sweep:
    """One search of a graph for some patterns, such as a call of `PatternMatcherPass.apply`."""

    step: str
    stage: str
    state: GraphState
    entries: list[tuple[Identity, PatternEntry]]
    off: set[int] = field(default_factory=set)  # ids of the entries that were switched off
    events: list[Event] = field(default_factory=list)
    rewrites: list[Rewrite] = field(default_factory=list)
    can_repeat: bool = True  # whether applying its entries makes its rewrites again
    passes: tuple[str, ...] = ()  # the names of the enclosing passes, and the matcher's own


@dataclass
class History:
    """All that happened to one graph."""

    label: str
    steps: list[Step] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)
    sweeps: list[Sweep] = field(default_factory=list)
    part_of: str = ""  # the label of the graph that this one was cut from
    settings: dict[str, str] = field(default_factory=dict)  # Inductor's, where it ran and they were not its defaults
    pass_aliases: dict[str, set[str]] = field(default_factory=dict)  # the other names that select each pass
    schedule: Schedule | None = None  # the kernels of the last state, once code has been generated for it
    unseen: tuple[str, ...] = ()  # what watchers that dropped out have missed, and why

    @property
    def state(self) -> GraphState:
        return self.moments[-1].state

    def state_of(self, snapshot: Snapshot) -> GraphState:
        """The live state behind a step's `before` or `after`."""
        return next(moment.state for moment in reversed(self.moments) if moment.state.snapshot is snapshot)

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

    def selects_pass(self, selector: str, passes: tuple[str, ...], stage: str) -> bool:
        """Whether a selector picks out one of these passes, by its name or by an alias."""
        return selects(selector, set(passes).union(*(self.pass_aliases.get(name, ()) for name in passes)), stage)

    def fork(self) -> History:
        return replace(self, steps=list(self.steps), moments=list(self.moments), sweeps=list(self.sweeps))
