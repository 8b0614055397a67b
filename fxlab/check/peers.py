"""The other ranks that run a model: checking that they are set up alike, and deciding things together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fxlab.errors import RunError, UsageError
from fxlab.graph._torch.distributed import NOT_REAL, group_named, is_simulating
from fxlab.graph.history import GraphState
from fxlab.trace.records import Node, Switch, grouped

Shared = TypeVar("Shared")

_FUSED_OPS = "fxlab_dist."
_SAME_SWITCHES = "Every rank must set the same switches and make the same calls, or their collectives do not pair up."


@dataclass(frozen=True)
class Peers:
    """The ranks in these process groups. With no group, this process is alone and nothing is sent."""

    groups: tuple[str, ...] = ()

    @classmethod
    def of(cls, graphs: Iterable[GraphState]) -> Peers:
        return cls(tuple(dict.fromkeys(node.group for node in _collectives(graphs))))

    def __bool__(self) -> bool:
        return bool(self.groups)

    def require_real(self) -> None:
        if self and is_simulating():
            raise RunError(NOT_REAL)

    def share(self, value: Shared) -> dict[int, Shared]:
        """Every rank's value, by rank. Passing on all that is known, group by group, covers a whole mesh."""
        self.require_real()
        known = {dist.get_rank() if self and dist.is_initialized() else 0: value}
        for name in self.groups:
            if (group := group_named(name)) is None:
                raise RunError(f"The model's process group, {name!r}, has ended. Capture it again on a live one.")
            received: list[Any] = [None] * group.size()
            with torch.inference_mode(False):  # gloo's threads may not write to inference tensors
                dist.all_gather_object(received, known, group=group)
            known = {rank: theirs for part in received for rank, theirs in part.items()}
        return dict(sorted(known.items()))

    def slowest(self, times: list[float]) -> list[float]:
        return [max(column) for column in zip(*self.share(times).values(), strict=True)]

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Raise the same error on every rank if any fact differs. A fact that a rank lacks counts as "off"."""
        _require_same(self.share(dict(facts)), _SAME_SWITCHES)

    def require_same_program(self, call: str, switches: Iterable[Switch], graphs: Iterable[GraphState]) -> None:
        """The same switches, and the same fused collectives: one pairs up with itself, not with what it replaced."""
        fused = [node for node in _collectives(graphs) if node.target.startswith(_FUSED_OPS)]
        by_group = {name: [n.label.removeprefix(_FUSED_OPS) for n in fused if n.group == name] for name in self.groups}
        on = {f"the {switch.kind} {switch.name}": "on" for switch in switches if switch.on}
        shared = self.share(({"the call": call, **on}, by_group))
        _require_same({rank: facts for rank, (facts, _) in shared.items()}, _SAME_SWITCHES)
        lists = ((name, (rank, targets)) for rank, (_, theirs) in shared.items() for name, targets in theirs.items())
        for name, members in grouped(lists).items():
            facts = {rank: {f"the list of fused collectives on group {name}": targets} for rank, targets in members}
            _require_same(facts, "The ranks' graphs differ. Make them alike, or switch that pattern off on all ranks.")


def _collectives(graphs: Iterable[GraphState]) -> Iterator[Node]:
    """From the records, since a copy of the graph is too slow to make at every call."""
    return (node for graph in graphs for node in graph.snapshot.nodes if node.group)


def _require_same(by_rank: Mapping[int, Mapping[str, object]], remedy: str) -> None:
    (first, ours), *others = by_rank.items()
    for rank, theirs in others:
        for fact in (*ours, *theirs):
            if (a := ours.get(fact, "off")) != (b := theirs.get(fact, "off")):
                raise UsageError(f"The ranks disagree: {fact} is {a} for rank {first}, {b} for rank {rank}. {remedy}")
