"""Some nodes of a graph, seen as a function of what they read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxlab.graph.nodes import function_of

Values = dict[fx.Node, Any]  # tensors and numbers, or FX proxies for them
Evaluate = Callable[[fx.Node, Sequence[Any], Mapping[str, Any]], Any]


def evaluate(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a node's function or method on these arguments."""
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return function_of(node)(*args, **kwargs)


@dataclass(frozen=True)
class Region:
    nodes: tuple[fx.Node, ...]  # in the graph's order
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]

    @classmethod
    def of(cls, nodes: Iterable[fx.Node], results: Iterable[fx.Node] = ()) -> Region:
        """The outputs are `results`, and then the other nodes that have outside users."""
        inside = dict.fromkeys(sorted(set(nodes)))
        inputs = dict.fromkeys(used for node in inside for used in node.all_input_nodes if used not in inside)
        used_outside = [node for node in inside if any(user not in inside for user in node.users)]
        return cls(tuple(inside), tuple(inputs), tuple(dict.fromkeys((*results, *used_outside))))

    def compute(self, wanted: Sequence[fx.Node], values: Values, call: Evaluate = evaluate) -> list[Any]:
        """The values of the `wanted` nodes. `values` has the inputs', and gains those worked out on the way."""
        needed = set(wanted)
        for node in reversed(self.nodes):
            if node in needed and node not in values:
                needed.update(node.all_input_nodes)
        for node in self.nodes:
            if node in needed and node not in values:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = call(node, args, kwargs)
        return [values[node] for node in wanted]
