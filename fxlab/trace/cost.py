"""What nodes cost when each runs as its own kernel: launches, and bytes read and written."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fxlab.trace.records import Node, Rewrite


class Cost(NamedTuple):
    kernels: int
    nbytes: int


def cost_of(nodes: Iterable[Node], by_name: Mapping[str, Node]) -> Cost:
    """Views are free. Every other op reads each input once and writes its result once."""
    kernels = [node for node in nodes if node.kind in ("compute", "collective")]
    moved = sum(node.nbytes + sum(by_name[name].nbytes for name in node.inputs if name in by_name) for node in kernels)
    return Cost(len(kernels), moved)


def predicted(rewrite: Rewrite) -> tuple[Cost, Cost]:
    """The cost of the nodes that a rewrite removed, and of those that it added."""
    by_name = {node.name: node for node in rewrite.before + rewrite.after}
    return cost_of(rewrite.removed, by_name), cost_of(rewrite.added, by_name)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
