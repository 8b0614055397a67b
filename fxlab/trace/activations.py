"""What training keeps in memory: the values that a forward graph saves for its backward graph."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fxlab.trace.records import GraphInfo, Node, Snapshot, Step, grouped

_REPEATS_RANDOM_OP = "higher_order.run_with_rng_state"


class Activation(NamedTuple):
    """A tensor that the forward graph computes and the backward graph needs."""

    forward: str  # the graphs' labels
    backward: str
    node: Node
    needed_by: tuple[Node, ...]
    is_recomputed: bool  # computed again by the backward graph, and so not kept
    partitioned: Snapshot  # the forward graph, before the passes that may rename its nodes

    @property
    def saved_bytes(self) -> int:
        return 0 if self.is_recomputed else self.node.nbytes


def activations_of(steps: Sequence[Step], graphs: Sequence[GraphInfo]) -> list[Activation]:
    """The largest first. Weights and inputs do not count, as they stay in memory anyway."""
    labels, found = {graph.label for graph in graphs}, list[Activation]()
    for graph in graphs:
        if graph.label == f"{graph.part_of} forward" and f"{graph.part_of} backward" in labels:
            found += _between(steps, graph.label, f"{graph.part_of} backward")
    return sorted(found, key=lambda activation: (activation.is_recomputed, -activation.node.nbytes))


def saved_bytes(activations: Iterable[Activation]) -> int:
    return sum(activation.saved_bytes for activation in activations)


def _between(steps: Sequence[Step], forward_label: str, backward_label: str) -> Iterator[Activation]:
    """The partitioner gives a value the same name in both graphs."""
    forward, backward = _as_partitioned(steps, forward_label), _as_partitioned(steps, backward_label)
    if not forward or not backward:
        return
    labels, results = (forward_label, backward_label), set(forward.nodes[-1].inputs)
    saved = [node.name for node in backward.nodes if node.kind == "input" and node.name in results]
    for node, names in grouped((_storage_of(forward.by_name[name], forward), name) for name in saved).items():
        if node.kind not in ("input", "constant", "scalar"):
            yield Activation(*labels, node, _readers(names, backward), False, forward)
    for node in backward.nodes:
        twin = forward.by_name.get(node.name.removesuffix("_recomputed"))
        if node.kind == "compute" and ((twin and twin.target == node.target) or node.target == _REPEATS_RANDOM_OP):
            yield Activation(*labels, twin or node, _readers([node.name], backward), True, forward)


def _as_partitioned(steps: Sequence[Step], label: str) -> Snapshot | None:
    own = [step for step in steps if step.graph == label]
    lowered = [step.after for step in own if step.retraced and not step.switchable]
    return lowered[-1] if lowered else own[0].before if own else None


def _storage_of(node: Node, graph: Snapshot) -> Node:
    """The node that owns a view's memory. An item of an op's tuple owns its own."""
    while node.kind == "view" and node.inputs:
        viewed = graph.by_name[node.inputs[0]]
        if viewed.results and viewed.kind != "view":
            return node._replace(target=viewed.target)
        node = viewed
    return node


def _readers(names: Sequence[str], graph: Snapshot) -> tuple[Node, ...]:
    """Those that compute with these values, or with views of them."""
    readers = [user for name in names for user in graph.users.get(name, ()) if user.kind != "output"]
    for reader in readers:
        if reader.kind == "view":
            readers += graph.users.get(reader.name, ())
    return tuple(dict.fromkeys(reader for reader in readers if reader.kind in ("compute", "collective")))
