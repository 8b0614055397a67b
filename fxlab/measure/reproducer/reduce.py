"""Delta debugging: dropping as many ops as can go while the program still fails."""

import time
from collections.abc import Callable, Iterator, Sequence

from torch import fx

Ops = list[fx.Node]


def neighbourhoods(suspects: Ops, ops: Ops) -> Iterator[Ops]:
    """The suspects, then ever more of what surrounds them, and at last all. Small programs compile fastest."""
    allowed, near, steps = set(ops), set(suspects), 1
    while near and len(near) < len(ops) / 2:
        yield sorted(near)
        size = len(near)
        for _ in range(steps):
            near |= {other for node in near for other in (*node.all_input_nodes, *node.users) if other in allowed}
        steps *= 2
        if len(near) == size:
            break
    yield ops


def reduce(ops: Ops, fails: Callable[[Ops], bool], deadline: float) -> Ops:
    """`ops` fail. The result does too, and unless the time ran out, it does not without any one of them."""
    pieces = 2
    while len(ops) > 1:
        for candidate in _smaller(ops, pieces):
            if time.monotonic() > deadline:
                return ops
            if fails(candidate):
                pieces = 2 if len(candidate) <= len(ops) / 2 else max(pieces - 1, 2)
                ops = candidate
                break
        else:
            if pieces >= len(ops):
                break
            pieces *= 2
    return ops


def _smaller(ops: Sequence[fx.Node], pieces: int) -> Iterator[Ops]:
    """Each half alone, or all but one of more pieces. The ends go first, as the middle ties the rest together."""
    pieces = min(pieces, len(ops))
    bounds = [len(ops) * index // pieces for index in range(pieces + 1)]
    for index in sorted(range(pieces), key=lambda index: min(index, pieces - 1 - index)):
        yield [*ops[: bounds[index]], *ops[bounds[index + 1] :]]
