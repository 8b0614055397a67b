"""A graph joined to those that ran before it in the same call, to find sites that a graph break cut in two."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import fx

from fxlab._torch import graphs
from fxlab.explain.scene import Scene
from fxlab.trace.records import Node

PRIME = "′"  # a node of an earlier graph has one for each graph that it lies back
MOST_JOINED = 6


class JoinedScene(Scene):
    is_joined = True

    def __init__(self, parts: Sequence[Scene]) -> None:
        super().__init__(parts[-1].label, parts[-1].state)
        self._parts = {PRIME * (len(parts) - 1 - index): part for index, part in enumerate(parts)}

    def _fill(self, graph: fx.Graph) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        for primes, part in self._parts.items():
            attributes |= part.state.attributes()
            copies = part.state.copy_into(graph)
            if primes:
                for node in copies:
                    graphs.rename(node, node.name + primes)
                graph.erase_node(graph.output_node())
        mode = graphs.new_fake_mode()  # each capture has one of its own, and they do not mix
        for node in graph.nodes:
            if isinstance(value := graphs.value_of(node), graphs.FakeTensor):
                node.meta["val"] = graphs.fake_like(value, mode)
        return attributes

    @cached_property
    def bridges(self) -> dict[fx.Node, list[fx.Node]]:
        """For each input, the values of earlier graphs that it can be. Python stands between the graphs."""
        parts, bridges = list(self._parts.items()), {}
        for index, (primes, part) in enumerate(parts):
            for node in part.state.snapshot.nodes if index else ():
                if node.kind == "input" and node.dtype:
                    sources = _sources(node, part, parts[:index][::-1])
                    bridges[self.nodes[node.name + primes]] = [self.nodes[name] for name in sources]
        return bridges

    def part_of(self, node: fx.Node) -> Scene:
        return self._parts[PRIME * node.name.count(PRIME)]

    def record(self, node: fx.Node) -> Node:
        primes = PRIME * node.name.count(PRIME)
        record = self._parts[primes].state.snapshot.by_name.get(node.name.rstrip(PRIME))
        if record is None:
            return self.state.describer(node)
        return record._replace(name=node.name, inputs=tuple(name + primes for name in record.inputs))

    def place(self, node: fx.Node) -> tuple[str, str]:
        return self.part_of(node).label, node.name.rstrip(PRIME)


def _sources(node: Node, part: Scene, earlier: list[tuple[str, Scene]]) -> list[str]:
    """`earlier` starts with the latest graph."""
    origin, named, unnamed = part.state.describer.origin, list[str](), list[str]()
    is_weight = node.note in {origin.inputs[position] for position in origin.weights}
    for primes, old in earlier:
        results, assigned = _results(old)
        resumed = old.state.describer.origin.function == origin.function
        if resumed and not origin.resumes:  # an earlier call's, compiled for other inputs
            break
        if resumed and node.note in assigned:
            return named + [assigned[node.note].name + primes] * _fits(assigned[node.note], node)
        if resumed or is_weight:
            inputs = (n for n in old.state.snapshot.nodes if n.kind == "input" and n.note == node.note)
            named += [n.name + primes for n in inputs if _fits(n, node) and not n.note.startswith("___stack")]
        held = {assigned[name] for name in assigned.keys() & origin.variables} if resumed else set()
        unnamed += [result.name + primes for result in results if result not in held and _fits(result, node)]
    # A name says which value it is. For a temporary, or another function's argument, only the type is left to go by.
    return named if named or is_weight else unnamed


def _results(scene: Scene) -> tuple[list[Node], dict[str, Node]]:
    """What a graph returns, and the same by the variables that hold it."""
    snapshot, outputs = scene.state.snapshot, scene.state.describer.origin.outputs
    results = [snapshot.by_name[name] for name in snapshot.nodes[-1].inputs]
    pairs = zip(outputs, results, strict=False) if len(results) >= len(outputs) else ()  # saved values may follow
    return results, {form: node for name, node in pairs for form in (name, re.sub(r"_\d+$", "", name))}


def _fits(old: Node, new: Node) -> bool:
    """Each graph has symbols of its own, so a symbolic size is compared through the example's bytes."""
    if old.shape is None or new.shape is None or (old.dtype, len(old.shape)) != (new.dtype, len(new.shape)):
        return False
    sizes = zip(old.shape, new.shape, strict=True)
    return old.nbytes == new.nbytes and all(a == b or str in (type(a), type(b)) for a, b in sizes)
