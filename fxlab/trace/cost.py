"""What nodes cost when each runs as its own kernel: launches, and bytes read and written."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fxlab.trace.records import Node, Rewrite, Step, by_name, grouped

INDUCTORS_STAGES = ("pre-grad", "joint", "post-grad")


class Cost(NamedTuple):
    kernels: int
    nbytes: int


def cost_of(nodes: Iterable[Node], known: Mapping[str, Node]) -> Cost:
    """Views are free. Every other op reads each input once and writes its result once."""
    kernels = [node for node in nodes if node.kind in ("compute", "collective")]
    moved = sum(node.nbytes + sum(known[name].nbytes for name in node.inputs if name in known) for node in kernels)
    return Cost(len(kernels), moved)


def worsening(step: Step, rewrite: Rewrite) -> str:
    """The figures of a rewrite that adds kernels or bytes, and saves neither. For any other they are empty.

    The count says nothing where Inductor goes on to fuse the ops, or where data crosses a network.
    """
    changed = (*rewrite.removed, *rewrite.added)
    if step.stage in INDUCTORS_STAGES or any(node.kind == "collective" for node in changed):
        return ""
    known = by_name(rewrite.before + rewrite.after)
    before, after = cost_of(rewrite.removed, known), cost_of(rewrite.added, known)
    if after == before or after.kernels < before.kernels or after.nbytes < before.nbytes:
        return ""
    moved = f", {format_bytes(before.nbytes)} → {format_bytes(after.nbytes)} moved" if before.nbytes else ""
    return f"{before.kernels} → {after.kernels} kernels{moved}"


def worsenings(steps: Iterable[Step]) -> list[str]:
    """A sentence for each pattern that made some site worse."""
    rewrites = ((rewrite.pattern, worsening(step, rewrite)) for step in steps for rewrite in step.rewrites)
    found = grouped((pattern, figures) for pattern, figures in rewrites if figures)
    return [
        f"{pattern} made {len(sites)} site{'s' if len(sites) > 1 else ''} worse by count ({sites[0]}). "
        "lab.ablate() measures whether it is slower."
        for pattern, sites in found.items()
    ]


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
