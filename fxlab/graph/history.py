"""What a live trace keeps beside its records, so that a miss can be explained later. None of it is saved.

A graph's states share the entries of nodes that did not change, so a pass that changes nothing costs no copy.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from torch import fx
from torch.fx.node import Argument

from fxlab.graph._torch import graphs, origin
from fxlab.graph._torch.matcher import PatternEntry
from fxlab.graph.describe import Describer
from fxlab.graph.names import Identity, Refusal, selects
from fxlab.graph.nodes import PARTITION, module_of
from fxlab.trace.kernels import Schedule
from fxlab.trace.records import Node, Rewrite, Snapshot, Step

_STALE_META = ("mutation_region_id",)
_SHARE_KEPT_IN_A_COPY = 0.75  # of the calls that have the same name in both graphs, those with the same target
WHAT_IS_RECORDED = (
    "fxlab sees what runs under torch.compile, torch.export, a GraphTransformObserver or a PassManager, and each "
    "PatternMatcherPass, replace_pattern, Transformer, PassBase and CustomGraphPass. Name any other pass with "
    "passes=[my_pass], or with `fxlab record --pass NAME`."
)
Outcome = Literal["refused", "raised", "declined", "rewrote", "found"]  # the last by a search that edits nothing


class _Entry(NamedTuple):
    node: fx.Node  # used only as a key, as passes go on editing the live node
    name: str
    target: Any
    args: Any
    kwargs: Any
    value: Any
    attribute: Any
    record: Node
    example: Any  # Dynamo's fake value, which torch 2.16 takes off the live node after the compile

    def describes(self, node: fx.Node) -> bool:
        return (
            self.args is node.args
            and self.kwargs is node.kwargs
            and self.target is node.target
            and self.value is node.meta.get("val")
            and self.name == node.name
            and self.record.partition == node.meta.get(PARTITION, "")
        )


class GraphState:
    """A graph at one moment: its `snapshot` of plain records, and the live arguments and fake values behind them."""

    def __init__(
        self, graph: fx.Graph, describer: Describer, entries: dict[fx.Node, _Entry], snapshot: Snapshot | None = None
    ) -> None:
        self.describer = describer
        self._entries = entries
        self._fingerprint = graphs.fingerprint(graph)
        self._names = graphs.names_in_use(graph)
        self.snapshot = snapshot or Snapshot(tuple(entry.record for entry in entries.values()))

    @classmethod
    def of(cls, graph: fx.Graph, describer: Describer) -> GraphState:
        return cls(graph, describer, {node: _entry(node, describer(node)) for node in graph.nodes})

    def record_of(self, node: fx.Node) -> Node:
        """The node as it is now, reusing this state's record if that still holds."""
        entry = self._entries.get(node)
        return entry.record if entry and entry.describes(node) else self.describer(node)

    def refreshed(self, graph: fx.Graph) -> GraphState:
        """The state of `graph` now: this very object if nothing has changed."""
        now = graphs.fingerprint(graph)
        if len(now) == len(self._fingerprint) and all(map(operator.is_, now, self._fingerprint)):
            return self
        known = self._entries
        if any(entry.name != node.name for node, entry in known.items()):
            known = {}  # the users of a renamed node read differently too
        entries = {}
        for node in graph.nodes:
            entry = known.get(node)
            if entry is None:
                entry = _entry(node, self.describer(node))
            elif not entry.describes(node):
                entry = _entry(node, self.describer(node)._replace(origins=entry.record.origins))
            entries[node] = entry
        same = tuple(entry.record for entry in entries.values()) == self.snapshot.nodes
        return GraphState(graph, self.describer, entries, self.snapshot if same else None)

    def is_copied_in(self, graph: fx.Graph) -> bool:
        """Whether another graph is a copy of this one, perhaps edited, so that a name means the same in both."""
        by_name = {entry.name: entry for entry in self._entries.values()}
        pairs = [(by_name[n.name], n) for n in graph.nodes if n.name in by_name and n.op.startswith("call")]
        if any(self._origins(node, by_name) for node in graph.nodes):
            return False
        return sum(entry.target == node.target for entry, node in pairs) >= _SHARE_KEPT_IN_A_COPY * len(pairs)

    def retraced_as(self, graph: fx.Graph) -> GraphState:
        """The state of a graph that was traced from this one. Each node knows where it came from, if torch does."""
        by_name = {entry.name: entry for entry in self._entries.values()}
        records = {node: self.describer(node)._replace(origins=self._origins(node, by_name)) for node in graph.nodes}
        return GraphState(graph, self.describer, {node: _entry(node, record) for node, record in records.items()})

    @staticmethod
    def _origins(node: fx.Node, by_name: dict[str, _Entry]) -> tuple[str, ...]:
        if node.name in by_name and by_name[node.name].node.meta.get("from_node") is node.meta.get("from_node"):
            return ()  # copied along with the node, so it tells of an earlier trace
        for name, target in origin.sources_of(node):
            if name in by_name and str(by_name[name].target) == target:
                return (name,)
        return ()

    def module(self, stand_ins: Mapping[str, str] | None = None) -> fx.GraphModule:
        """A private copy of the graph. `stand_ins` is as for `copy_into`."""
        graph = fx.Graph()
        self.copy_into(graph, stand_ins)
        return graphs.lazy_module(self.attributes(), graph)

    def resume(self) -> tuple[fx.GraphModule, GraphState]:
        """A private copy, and the state of that copy."""
        gm = self.module()
        pairs = zip(gm.graph.nodes, self._entries.values(), strict=True)
        entries = {node: _entry(node, entry.record) for node, entry in pairs}
        return gm, GraphState(gm.graph, self.describer, entries, self.snapshot)

    def restore(self, graph: fx.Graph) -> None:
        """Put `graph`, and the attributes of its module that it reads, back as they were in this state."""
        attributes = self.attributes()
        for node in graph.nodes:
            node.args, node.kwargs = (), {}
        for node in reversed(graph.nodes):
            graph.erase_node(node)
        self.copy_into(graph)
        gm = module_of(graph)
        for node in (node for node in graph.nodes if node.op in ("get_attr", "call_module")):
            if graphs.attribute_of(node) is not attributes[node.target]:
                graphs.set_attribute(gm, node.target, attributes[node.target])
        gm.recompile()

    def attributes(self) -> dict[str, Any]:
        return {e.target: e.attribute for e in self._entries.values() if e.record.op in ("get_attr", "call_module")}

    def calls(self) -> Iterator[tuple[Node, tuple[Argument, ...], dict[str, Argument]]]:
        """Each node's record with its arguments, for reading without a copy."""
        return ((entry.record, entry.args, entry.kwargs) for entry in self._entries.values())

    def copy_into(self, graph: fx.Graph, stand_ins: Mapping[str, str] | None = None) -> list[fx.Node]:
        """`stand_ins` names nodes to leave out, each with the node that its readers get instead."""
        copies: dict[fx.Node, fx.Node] = {}
        kept = {old: entry for old, entry in self._entries.items() if entry.name not in (stand_ins or ())}
        for old, entry in kept.items():
            copy = copies[old] = graph.create_node(entry.record.op, entry.target, name=entry.name, type_expr=old.type)
            if copy.name != entry.name:
                graphs.rename(copy, entry.name)
            copy.meta = {key: value for key, value in old.meta.items() if key not in _STALE_META}
            values = {"val": entry.value, "example_value": old.meta.get("example_value", entry.example)}
            copy.meta |= {key: value for key, value in values.items() if value is not None}
        made = list(copies.values())
        if stand_ins:
            by_name = {copy.name: copy for copy in made}
            copies |= {old: by_name[stand_ins[entry.name]] for old, entry in self._entries.items() if old not in kept}
        # In a second sweep, since a pass may leave a node ahead of its inputs until the next sort.
        for copy, entry in zip(made, kept.values(), strict=True):
            if entry.args:
                copy.args = fx.map_arg(entry.args, copies.__getitem__)
            if entry.kwargs:
                copy.kwargs = fx.map_arg(entry.kwargs, copies.__getitem__)
        graphs.reserve_names(graph, self._names)
        return made


def _entry(node: fx.Node, record: Node) -> _Entry:
    attribute = graphs.attribute_of(node) if node.op in ("get_attr", "call_module") else None
    value, example = node.meta.get("val"), node.meta.get("example_value")
    return _Entry(node, node.name, node.target, node.args, node.kwargs, value, attribute, record, example)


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
