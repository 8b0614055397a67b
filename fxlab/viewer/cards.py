"""The Timing tab: each measurement as a chart, a table and its notes."""

import functools
from dataclasses import replace
from typing import Any

from fxlab.trace.cost import format_bytes
from fxlab.trace.records import Measurement

_TITLES = {
    "benchmark": "Time per call",
    "sweep": "Speed-up against input size",
    "ablate": "What each pattern is worth",
    "verify": "Results against eager",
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


def cards(measurements: tuple[Measurement, ...]) -> list[dict[str, Any]]:
    """Newest first. Earlier benchmarks are gathered in one table."""
    runs = [measurement for measurement in measurements if measurement.kind == "benchmark"]
    shown = []
    for measurement in reversed(measurements):
        if measurement.kind != "benchmark" or measurement is runs[-1]:
            shown.append(_card(measurement))
        if len(runs) > 1 and measurement is runs[-1]:
            shown.append(_history(runs))
    return shown


@functools.lru_cache(maxsize=16)
def _chart(measurement: Measurement) -> str:
    from fxlab.viewer import plots

    return plots.svg(measurement)


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def _card(measurement: Measurement) -> dict[str, Any]:
    rows = _savings(measurement) if measurement.kind == "savings" else measurement.records()
    available = list(rows[0]) if rows else []
    columns = [name for name in _COLUMNS.get(measurement.kind, available) if name in available]
    drawn = rows and measurement.kind not in ("savings", "verify")
    return {
        "kind": measurement.kind,
        "title": _TITLES.get(measurement.kind, measurement.kind),
        "stale": measurement.stale,
        "wrong": any(row.get("correct") is False or row.get("ok") is False for row in rows),
        "notes": measurement.notes,
        "chart": _chart(replace(measurement, stale=False)) if drawn else "",
        "columns": columns,
        "rows": [[_cell(row[name]) for name in columns] for row in rows[:_MOST_ROWS]],
    }


def _savings(measurement: Measurement) -> list[dict[str, Any]]:
    by_pattern: dict[Any, list[dict[str, Any]]] = {}
    for row in measurement.records():
        by_pattern.setdefault(row["pattern"], []).append(row)

    def change(rows: list[dict[str, Any]], what: str, show: Any) -> str:
        sides = [[row[f"{what}_{side}"] for row in rows] for side in ("before", "after")]
        return "" if None in sides[0] else " → ".join(show(sum(side)) for side in sides)

    shows = {"kernels": str, "bytes": format_bytes, "ms": _cell}
    return [
        {"pattern": name, "sites": len(rows)} | {what: change(rows, what, show) for what, show in shows.items()}
        for name, rows in by_pattern.items()
    ]


def _history(runs: list[Measurement]) -> dict[str, Any]:
    rows = [
        [
            ", ".join(run.off) or "nothing",
            run.target,
            _cell(row["median_ms"]),
            f"{row['speedup']:.2f}× ({row['speedup_low']:.2f}–{row['speedup_high']:.2f})",
            "WRONG OUTPUTS" if not row["correct"] else "stale" if run.stale else "current",
        ]
        for run in reversed(runs)
        for row in run.records()
        if row["variant"] == "fxlab"
    ]
    columns = ["switched off", "target", "median_ms", "over eager", ""]
    return {"kind": "history", "title": "All that you have timed", "notes": [], "columns": columns, "rows": rows}
