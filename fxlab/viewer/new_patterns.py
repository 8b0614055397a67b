"""The two buttons that write a pattern: the repair of a miss, and "make a pattern" of selected nodes."""

from collections.abc import Sequence

from fxlab.errors import UsageError
from fxlab.viewer.address import Address
from fxlab.viewer.controls import LabControls, NewPattern
from fxlab.viewer.timeline import Timeline


def repair_at(timeline: Timeline, address: Address) -> NewPattern:
    misses = timeline.trace.explain(address.pattern or None).misses
    if address.number >= len(misses):
        raise UsageError("That miss is gone, as a switch has changed since. Ask for the pattern again.")
    pattern: NewPattern = misses[address.number].repair()
    return pattern


def pattern_of_nodes(timeline: Timeline, controls: LabControls, address: Address, names: Sequence[str]) -> NewPattern:
    """`address` is where the nodes were selected."""
    row = timeline.row(address)
    rows = timeline.graphs[row.step.graph]
    if retracing := next((later for later in rows[rows.index(row) + 1 :] if later.step.retraced), None):
        raise UsageError(
            f"These nodes cannot be a pattern: {retracing.step.name} traces the graph anew, and their names then mean "
            "other nodes. Select them in a later step."
        )
    return controls.pattern_from(names, row.step.graph)
