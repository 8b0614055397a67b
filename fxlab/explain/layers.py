"""Equal layers, so that they are searched once. With 32 layers, that makes an answer 2 to 5 times as fast.

Of a run of layers that are equal in every recorded state, and to which the same happened, the search needs three:
the first, the last, and one that stands for all between them. They are wired up as a shallower model would be.
"""

import itertools
import re
from collections import defaultdict
from typing import NamedTuple

from torch import fx

from fxlab.graph.history import GraphState, History

_LAYER = re.compile(r"(?:.*?\.)??\d+(?=\.|$)")  # a module's path up to its first index
_SHORTEST_RUN = 5


class EqualLayers(NamedTuple):
    counts: dict[str, int]  # for a layer that stands for others, how many it stands for
    left_out: dict[str, str]  # for each layer that is left out, a kept one

    def count(self, module: str) -> int:
        """How many sites of the model a site in this module stands for."""
        return self.counts.get(_layer(module), 1)

    def stand_ins(self, state: GraphState) -> dict[str, str]:
        """For each node that is left out, the kept node that its readers get instead."""
        members, nodes = _members(state), state.snapshot.nodes
        pairs = (zip(members[a], members[b], strict=True) for a, b in self.left_out.items())
        stand_ins = dict(itertools.chain.from_iterable(pairs))
        if stand_ins:
            # Their weights go too. No reader is left to care what stands in for those.
            read = {name for node in nodes if node.name not in stand_ins for name in node.inputs}
            kept = next(node.name for node in nodes if node.name in read and node.name not in stand_ins)
            unread = (n for n in nodes if n.kind in ("input", "constant") and n.dtype and n.name not in read)
            stand_ins |= dict.fromkeys((node.name for node in unread), kept)
        return stand_ins


def _layer(module: str) -> str:
    return found[0] if (found := _LAYER.match(module)) else ""


def _members(state: GraphState) -> dict[str, list[str]]:
    """The names of each layer's nodes."""
    members = defaultdict(list)
    for node in state.snapshot.nodes:
        members[_layer(node.module)].append(node.name)
    return members


def equal_layers(history: History) -> EqualLayers:
    states = {id(s.snapshot): s for s in (*(m.state for m in history.moments), *(s.state for s in history.sweeps))}
    layers = [layer for layer in _members(history.moments[0].state) if layer]
    found = EqualLayers({}, {})
    if len(layers) < _SHORTEST_RUN:
        return found
    traits: dict[str, list[object]] = {layer: [] for layer in layers}
    calls: dict[int, object] = {}  # by the id of a node's record, which most states share
    for state in states.values():
        members = _members(state)
        place = {name: (index, at) for index, layer in enumerate(layers) for at, name in enumerate(members[layer])}
        for layer, shape in zip(layers, _shapes(state, place, len(layers), calls), strict=True):
            traits[layer].append(shape)
        for number, sweep in enumerate(history.sweeps):
            for event in sweep.events if sweep.state.snapshot is state.snapshot else ():
                if event.root in place:
                    (index, at), cause = place[event.root], event.refusal and event.refusal.cause
                    traits[layers[index]].append((number, event.pattern, event.outcome, cause, at))
    for _, equal in itertools.groupby(layers, key=traits.__getitem__):
        if len(run := list(equal)) >= _SHORTEST_RUN:
            found.counts[run[1]] = len(run) - 2
            # The last layer reads the one before it. In a backward pass, the second reads the third.
            found.left_out.update(dict.fromkeys(run[3:-1], run[1]) | {run[2]: run[-1]})
    return found


def _shapes(
    state: GraphState, place: dict[str, tuple[int, int]], count: int, calls: dict[int, object]
) -> list[list[object]]:
    """For each layer, all that the matcher can see of it. `place` gives a node's layer, and its position in that."""
    parts: list[list[object]] = [[] for _ in range(count)]
    weights: list[dict[str, int]] = [{} for _ in range(count)]
    for record, args, kwargs in state.calls():
        if record.name not in place:
            for name in record.inputs:
                if name in place:  # any layer may hand the output its KV cache, but no other reader is alike
                    parts[place[name][0]].append((place[name][1], "output" if record.op == "output" else name))
            continue
        layer = place[record.name][0]
        reads: list[object] = []
        for name in record.inputs:
            if name in place and abs(place[name][0] - layer) <= 1:
                reads.append((place[name][0] - layer, place[name][1]))
            elif (source := state.snapshot.by_name[name]).op in ("placeholder", "get_attr"):
                number = weights[layer].setdefault(name, len(weights[layer]))
                reads.append((source.op, source.shape, source.dtype, number))
            else:
                reads.append(name)
                if name in place:
                    parts[place[name][0]].append(name)
        if id(record) not in calls:
            literals = _with_positions((args, kwargs), record.inputs)
            calls[id(record)] = (record.target, record.shape, record.dtype, record.source, literals)
        parts[layer].append((calls[id(record)], reads))
    return parts


def _with_positions(arguments: fx.node.Argument, inputs: tuple[str, ...]) -> str:
    """Arguments with each node given by its position among the inputs. As text, 1 and 1.0 and True differ."""
    positions = {name: index for index, name in enumerate(inputs)}
    return repr(fx.map_arg(arguments, lambda node: (positions.get(node.name),)))
