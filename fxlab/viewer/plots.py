"""Charts of measurements. They are plain `Figure`s, so pyplot's state is never touched."""

from __future__ import annotations

import io
from typing import Any

from matplotlib.figure import Figure

from fxlab.trace.records import Measurement

_INK, _GREY, _BLUE, _RED = "#222222", "#9aa0a6", "#2f7ed8", "#d1495b"
_MOST_BARS = 12


class Chart(Figure):
    """Shows as a cell's last line, whether or not matplotlib's inline backend is on."""

    def _repr_png_(self) -> bytes:
        data = io.BytesIO()
        self.savefig(data, format="png", dpi=100)
        return data.getvalue()


def figure(measurement: Measurement) -> Figure:
    rows: list[dict[str, Any]] = measurement.records()
    height = 3.2 if measurement.kind == "sweep" else 1.0 + 0.36 * min(max(len(rows), 1), _MOST_BARS)
    chart = Chart(figsize=(6.6, height), layout="constrained")
    axes = chart.subplots()
    {"benchmark": _times, "ablate": _worth, "sweep": _sweep, "verify": _errors}.get(measurement.kind, _profile)(
        axes, rows
    )
    wrong = " · WRONG OUTPUTS" if any(row.get("correct") is False for row in rows) else ""
    title = f"{measurement.target} on {measurement.device}{wrong}{' · stale' if measurement.stale else ''}"
    axes.set_title(title, loc="left", fontsize=9, color=_RED if wrong else _INK, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.xaxis.label.set_fontsize(9)
    return chart


def svg(measurement: Measurement) -> str:
    """For the viewer: transparent, with text and lines in the page's own colour."""
    import matplotlib

    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fxlab", "font.family": "sans-serif"}):
        figure(measurement).savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )
    drawn = text.getvalue()
    drawn = drawn[drawn.index("<svg") :].replace("*{stroke-linejoin", ".fx-chart *{stroke-linejoin")
    return (
        drawn.replace("#000000", "currentColor")
        .replace(_INK, "currentColor")
        .replace("<svg", '<svg fill="currentColor"', 1)
    )


def _bars(axes: Any, names: list[str], values: list[float], colors: Any, labels: list[str], ends: Any = None) -> None:
    places = range(len(names))
    axes.barh(places, values, color=colors, height=0.62)
    axes.set_yticks(places, names, parse_math=False)
    axes.invert_yaxis()
    for place, end, label in zip(places, ends or values, labels, strict=True):
        axes.annotate(label, (end, place), (5, 0), textcoords="offset points", va="center", fontsize=9, color=_INK)
    axes.set_xlim(0, 1.55 * max([*(ends or values), 1e-12]))


def _interval(row: dict[str, Any]) -> str:
    return f"{row['speedup']:.2f}× ({row['speedup_low']:.2f}–{row['speedup_high']:.2f})"


def _times(axes: Any, rows: list[dict[str, Any]]) -> None:
    colors = [_RED if not row["correct"] else _BLUE if row["variant"] == "fxlab" else _GREY for row in rows]
    labels = [
        f"{row['median_ms']:.3g} ms" + ("" if row["variant"] == "eager" else f" · {_interval(row)}") for row in rows
    ]
    _bars(axes, [row["variant"] for row in rows], [row["median_ms"] for row in rows], colors, labels)
    axes.set_xlabel("median time per call in ms, with the speed-up over eager and its 95% interval")


def _worth(axes: Any, rows: list[dict[str, Any]]) -> None:
    colors = [{"faster": _BLUE, "slower": _RED}.get(row["effect"], _GREY) for row in rows]
    labels = [f"{row['speedup']:.2f}× · {row['effect']}" for row in rows]
    values, highs = [row["speedup"] for row in rows], [row["speedup_high"] for row in rows]
    _bars(axes, [row["pattern"] for row in rows], values, colors, labels, [max(high, 1) for high in highs])
    axes.hlines(range(len(rows)), [row["speedup_low"] for row in rows], highs, color=_INK, linewidth=1.5)
    axes.axvline(1, color=_INK, linewidth=0.8, linestyle=":")
    axes.set_xlabel("speed-up of all patterns on over this one off, with its 95% interval")


def _sweep(axes: Any, rows: list[dict[str, Any]]) -> None:
    for variant in dict.fromkeys(row["variant"] for row in rows if row["variant"] != "eager"):
        sizes, values, lows, highs = zip(
            *((r["size"], r["speedup"], r["speedup_low"], r["speedup_high"]) for r in rows if r["variant"] == variant),
            strict=True,
        )
        (line,) = axes.plot(sizes, values, marker="o", label=variant)
        axes.fill_between(sizes, lows, highs, color=line.get_color(), alpha=0.2, linewidth=0)
    sizes = tuple(dict.fromkeys(row["size"] for row in rows))
    if all(isinstance(size, int | float) and size > 0 for size in sizes):
        axes.set_xscale("log")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.minorticks_off()
    axes.axhline(1, color=_INK, linewidth=0.8, linestyle=":")
    axes.set(xlabel="input size", ylabel="speed-up over eager", ylim=(0, None))
    axes.legend(frameon=False, fontsize=9, labelcolor=_INK)


def _profile(axes: Any, rows: list[dict[str, Any]]) -> None:
    by_op: dict[str, float] = {}
    for row in (row for row in rows if row["ms"] is not None):  # a GPU's profiler may have seen no kernel
        name = row["op"].removesuffix(".default")[:44]
        by_op[name] = by_op.get(name, 0.0) + row["ms"]
    top, total = sorted(by_op.items(), key=lambda item: -item[1])[:_MOST_BARS], sum(by_op.values()) or 1.0
    _bars(axes, [op for op, _ in top], [ms for _, ms in top], _BLUE, [f"{ms / total:.0%}" for _, ms in top])
    axes.set_xlabel("time per call in ms, by op")


def _errors(axes: Any, rows: list[dict[str, Any]]) -> None:
    rows = rows[:_MOST_BARS]
    errors = [error if (error := row["max_abs_error"]) not in (None, float("inf")) else 0.0 for row in rows]
    labels = [row["problem"] or f"{error:.2g}" for row, error in zip(rows, errors, strict=True)]
    _bars(axes, [row["value"][-40:] for row in rows], errors, [_BLUE if row["ok"] else _RED for row in rows], labels)
    axes.set_xlabel("largest absolute error against eager")
