"""A trace's kernels and their boundaries as DataFrames."""

from collections.abc import Iterable

from fxlab.trace.kernels import Schedule, current_times, with_names
from fxlab.trace.records import Measurement
from fxlab.trace.tables import Table

_KERNEL_COLUMNS = ("kernel", "graph", "kind", "loops", "bytes_read", "bytes_written", "nodes", "function", "code")
_BOUNDARY_COLUMNS = ("first", "second", "bytes", "cause", "reason", "graph", "passes_value", "can_force")
_TIME_COLUMNS = ("ms", "share", "gb_s", "copy_gb_s", "calls")
_KERNEL_DETAILS = ("calls", "nodes", "function", "code")


def kernel_table(schedules: Iterable[Schedule], measurements: Iterable[Measurement] = ()) -> Table:
    rows = [
        (name, schedule.graph, k.kind, k.loops, k.bytes_read, k.bytes_written, k.nodes, k.function, k.code)
        for schedule, names in with_names(schedules)
        for name, k in zip(names, schedule.kernels, strict=True)
    ]
    table = Table(rows, columns=_KERNEL_COLUMNS)
    if timed := current_times(measurements):
        by_kernel = {row["kernel"]: row for row in timed.records()}
        for place, column in enumerate(_TIME_COLUMNS, start=_KERNEL_COLUMNS.index("nodes")):
            table.insert(place, column, [by_kernel.get(name, {}).get(column) for name in table.kernel])
        table = table.astype(dict.fromkeys(_TIME_COLUMNS, float)).with_notes([f"On {timed.device}.", *timed.notes])
    return table.with_details(_KERNEL_DETAILS)


def boundary_table(schedules: Iterable[Schedule]) -> Table:
    rows = [
        (names[b.first], names[b.second], b.nbytes, b.cause, b.reason, schedule.graph, b.passes_value, b.can_force)
        for schedule, names in with_names(schedules)
        for b in schedule.boundaries
    ]
    rows.sort(key=lambda row: -row[2])
    return Table(rows, columns=_BOUNDARY_COLUMNS).with_details(("graph", "passes_value", "can_force"))
