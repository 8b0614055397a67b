"""The first step at which two runs of a compiler part."""

import difflib
import itertools
from collections.abc import Iterator

from fxlab.trace.records import Snapshot, Step
from fxlab.trace.trace import Trace

Pair = tuple[Step | None, Step | None]


def first_parting(first: Trace, second: Trace) -> Pair | None:
    for label in first.final_graphs() | second.final_graphs():
        ours, theirs = ([step for step in trace.steps if step.graph == label] for trace in (first, second))
        if not ours or not theirs or not _same(ours[0].before, theirs[0].before):
            return next(iter(ours), None), next(iter(theirs), None)
        for a, b in aligned(ours, theirs):
            if _part(a, b):
                return a, b
    return None


def _part(a: Step | None, b: Step | None) -> bool:
    if a and b:
        return not _same(a.after, b.after)
    return any(step.changed for step in (a, b) if step)


def aligned(ours: list[Step], theirs: list[Step]) -> Iterator[Pair]:
    """Steps of the same name side by side, and each of the others alone."""
    our_names, their_names = ([(step.stage, step.name) for step in steps] for steps in (ours, theirs))
    for tag, a, a_end, b, b_end in difflib.SequenceMatcher(None, our_names, their_names, autojunk=False).get_opcodes():
        if tag == "equal":
            yield from zip(ours[a:a_end], theirs[b:b_end], strict=True)
        else:
            yield from zip(ours[a:a_end], itertools.repeat(None))
            yield from zip(itertools.repeat(None), theirs[b:b_end])


def _same(a: Snapshot, b: Snapshot) -> bool:
    """Whatever lines of the source they came from."""
    return a is b or a.code == b.code
