"""The Timing tab: each measurement as a chart, a table and its notes."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypedDict

from fxlab.trace.cost import format_bytes
from fxlab.trace.records import Cell, Measurement, Record, benchmark_to_show, grouped, interval, number
from fxlab.viewer.payloads import Address, Link
from fxlab.viewer.tabs import SceneDraft
from fxlab.viewer.timeline import AFTER, Timeline

_TITLES = {
    "benchmark": "Time per call",
    "sweep": "Speed-up against input size",
    "ablate": "What each pattern is worth",
    "verify": "Results against eager",
    "forced_fusion": "Two kernels, apart and as one",
    "profile": "Where the time goes",
    "savings": "What each pattern saved: predicted kernels and bytes, measured time",
}
_COLUMNS = {
    "benchmark": ("variant", "median_ms", "max_abs_error", "compile_s", "peak_mb", "ops", "in_engine"),
    "sweep": ("variant", "size", "median_ms", "speedup", "speedup_low", "speedup_high"),
    "ablate": ("pattern", "rewrites", "speedup", "speedup_low", "speedup_high", "effect"),
    "profile": ("node", "op", "ms", "share", "calls"),
}
_MOST_ROWS = 12


class Card(TypedDict, total=False):
    kind: str
    title: str
    setup: str
    stale: bool
    wrong: bool
    notes: tuple[str, ...]
    links: list[Link]
    chart: str  # SVG
    columns: list[str]
    rows: list[list[str]]
    more_rows: int


class TimingContent(TypedDict):
    cards: list[Card]
    reproducer: tuple[str, str] | None  # its path and its text


def timing(timeline: Timeline, address: Address) -> SceneDraft:
    """Current measurements first, and the newest of those first. All benchmarks are gathered in one table."""
    measurements = timeline.trace.measurements
    runs = [measurement for measurement in measurements if measurement.kind == "benchmark"]
    charted = benchmark_to_show(measurements)
    cards = []
    newest_first = reversed(measurements)
    for measurement in sorted(newest_first, key=lambda measurement: measurement.stale):
        if measurement is charted or measurement.kind not in ("benchmark", "node_errors", "kernels"):
            cards.append(_card(measurement, [] if measurement.stale else list(_links(timeline, measurement))))
        if measurement is charted and len(runs) > 1:
            cards.append(_history(runs))
    return SceneDraft(address, TimingContent(cards=cards, reproducer=timeline.outputs.reproducer))


@functools.lru_cache(maxsize=16)
def _chart(measurement: Measurement) -> str:
    from fxlab.viewer import plots

    return plots.svg(measurement)


def _cell(value: Cell) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, float):
        return f"{value:.3g}"
    return "" if value is None else str(value)


def _card(measurement: Measurement, links: list[Link]) -> Card:
    rows: Sequence[Record] = _savings(measurement) if measurement.kind == "savings" else measurement.records()
    available = list(rows[0]) if rows else []
    columns = [name for name in _COLUMNS.get(measurement.kind, available) if name in available]
    is_drawn = bool(rows) and measurement.kind in _COLUMNS
    return Card(
        kind=measurement.kind,
        title=_TITLES.get(measurement.kind, measurement.kind),
        setup=measurement.setup,
        stale=measurement.stale,
        wrong=not measurement.stale and any(row.get("correct") is False or row.get("ok") is False for row in rows),
        notes=measurement.notes,
        links=links,
        chart=_chart(replace(measurement, stale=False)) if is_drawn else "",
        columns=columns,
        rows=[[_cell(row[name]) for name in columns] for row in rows[:_MOST_ROWS]],
        more_rows=max(len(rows) - _MOST_ROWS, 0),
    )


def _savings(measurement: Measurement) -> list[Record]:
    def change(rows: Sequence[Record], what: str, show: Callable[[float], str]) -> str:
        before, after = (sum(number(row, f"{what}_{side}") for row in rows) for side in ("before", "after"))
        if math.isnan(before):
            return "" if math.isnan(after) else f"now {show(after)}"
        return f"{show(before)} → {show(after)}"

    by_pattern = grouped((row["pattern"], row) for row in measurement.records())
    shows: dict[str, Callable[[float], str]] = {"kernels": "{:.0f}".format, "bytes": format_bytes, "ms": _cell}
    return [
        {"pattern": name, "sites": len(rows), **{what: change(rows, what, show) for what, show in shows.items()}}
        for name, rows in by_pattern.items()
    ]


def _history(runs: list[Measurement]) -> Card:
    rows = []
    for run in reversed(runs):
        if row := run.own_row:
            state = "stale" if run.stale else "current"
            doubt = "outputs unchecked" if row["correct"] is None else "WRONG OUTPUTS"
            verdict = state if row["correct"] else f"{state}, {doubt}"
            speedup = f"{interval(row)} over {run.baseline}"
            rows.append([run.switches, run.target, _cell(row["median_ms"]), speedup, verdict])
    columns = ["switches", "target", "median_ms", "speed-up", ""]
    return Card(kind="history", title="All that you have timed", columns=columns, rows=rows)


def _links(timeline: Timeline, measurement: Measurement) -> Iterator[Link]:
    if measurement.kind == "verify" and (fault := _fault(timeline, measurement.place)):
        yield fault
    for address, shading in timeline.shaded_by({"verify": "error", "profile": "time"}.get(measurement.kind, "")):
        text, focus = f"Shade {shading.label} by {shading.name}", shading.focus
        if focus and (place := timeline.folding(shading.snapshot).places.get(focus)):
            yield replace(address, scope=place[0], page=place[1]).link(f"{text}, from {focus} on", [(-1, focus)])
        else:
            yield address.link(text)


def _fault(timeline: Timeline, place: tuple[str, ...]) -> Link | None:
    """The rewrite that a verification blames, or else its step."""
    text, nodes = "Show it in the graph", set(place[2:])
    rows = [row for row in timeline.rows.values() if (row.step.graph, row.step.name) == place[:2]]
    for address, site in (item for row in rows if nodes for item in row.sites.items()):
        if site.rewrite and set(site.rewrite.matched) == nodes:
            return address.link(text, [(AFTER, node.name) for node in reversed(site.added)])
    changed = max(rows, key=lambda row: row.step.changed, default=None)
    return changed.address.link(text) if changed else None
