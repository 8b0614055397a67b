"""Where in a wrong graph the values first depart from those of the graph before it."""

import logging
from typing import NamedTuple

import torch
from torch import fx

from fxlab.errors import brief
from fxlab.graph.state import GraphState
from fxlab.measure.accuracy import Judge
from fxlab.measure.rerun import Reference
from fxlab.trace.records import Node, Snapshot

log = logging.getLogger(__name__)


class NodeError(NamedTuple):
    node: Node
    error: float  # the largest, relative to the largest value
    wrong: bool


def node_errors(reference: Reference, before: GraphState, after: GraphState, later: Reference) -> list[NodeError]:
    """For each node of `after` that has a counterpart in `before`, in order. `later` has the inputs of `after`."""
    retraced = later is not reference
    counterparts = (_traced_from if retraced else _replacing)(before.snapshot, after.snapshot)
    wanted = set(counterparts.values())

    def values(in_float64: bool) -> dict[str, torch.Tensor]:
        kept: dict[str, torch.Tensor] = {}

        def keep(node: fx.Node, value: object) -> None:
            if node.name in wanted and isinstance(value, torch.Tensor):
                kept[node.name] = value.to("cpu", copy=True)  # the device may have no room for all of them

        reference.run(before, in_float64, keep)
        return kept

    expected, exact, errors = values(False), values(True), list[NodeError]()

    def compare(node: fx.Node, value: object) -> None:
        name = counterparts.get(node.name, "")
        if name not in expected or not isinstance(value, torch.Tensor) or "empty" in str(node.target):
            return
        (finding,) = Judge({name: expected[name]}, lambda: {name: exact[name]}).compare({name: value.cpu()})
        sizes = (expected[name] if expected[name].is_complex() else expected[name].double()).abs().nan_to_num(0, 0, 0)
        scale = float(sizes.max()) if sizes.numel() else 0.0
        errors.append(
            NodeError(after.snapshot.by_name[node.name], finding.max_abs_error / (scale or 1), not finding.ok)
        )

    try:
        later.run(after, on_node=compare)
    except Exception as error:  # a graph that raises has still shown its values up to there
        log.info("Values were compared only until the graph raised %s", brief(error))
    return errors


def _replacing(before: Snapshot, after: Snapshot) -> dict[str, str]:
    """A node that stays is its own counterpart. A new one stands for the node whose place it took in their user."""
    counterparts = {node.name: node.name for node in after.nodes if node.name in before.by_name}
    for user in after.nodes:
        old = before.by_name.get(user.name)
        if old and old.target == user.target and len(old.inputs) == len(user.inputs):
            for name, replaced in zip(user.inputs, old.inputs, strict=True):
                if after.by_name.get(name, old).type == before.by_name[replaced].type:
                    counterparts.setdefault(name, replaced)
    return counterparts


def _traced_from(before: Snapshot, after: Snapshot) -> dict[str, str]:
    """Of the nodes that one op was split into, the last of its type has its value."""
    last = {
        origin: node.name
        for node in after.nodes
        for origin in node.origins
        if origin in before.by_name and node.type == before.by_name[origin].type
    }
    return {name: origin for origin, name in last.items()}
