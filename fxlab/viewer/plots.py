"""Charts of measurements. They are plain `Figure`s, so pyplot's state is never touched."""

import functools
import io
import math
import textwrap
from collections.abc import Callable, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fxlab.trace.records import Measurement, Record, grouped, interval, number

_INK, _GREY, _BLUE, _RED = "#222222", "#9aa0a6", "#2f7ed8", "#d1495b"
_MOST_BARS = 12


class Chart(Figure):
    """Shows as a cell's last line, whether or not matplotlib's inline backend is on."""

    def _repr_png_(self) -> bytes:
        data = io.BytesIO()
        self.savefig(data, format="png", dpi=100)
        return data.getvalue()


def figure(measurement: Measurement, titled: bool = True) -> Figure:
    rows = measurement.records()
    height = 3.2 if measurement.kind == "sweep" else 1.0 + 0.36 * min(max(len(rows), 1), _MOST_BARS)
    chart = Chart(figsize=(6.6, height if titled else height - 0.25), layout="constrained")
    axes = chart.subplots()
    plots: dict[str, Callable[[Axes, Sequence[Record]], None]] = {
        "benchmark": functools.partial(_times, measurement.baseline),
        "forced_fusion": functools.partial(_times, "apart"),
        "ablate": _worth,
        "sweep": functools.partial(_sweep, measurement.baseline),
        "verify": _errors,
    }
    plots.get(measurement.kind, _profile)(axes, rows)
    if titled:
        is_wrong = any(row.get("correct") is False for row in rows)
        facts = ["WRONG OUTPUTS" if is_wrong else "", "stale" if measurement.stale else "", measurement.setup]
        title = textwrap.fill(" · ".join(filter(None, facts)), 80)
        axes.set_title(title, loc="left", fontsize=9, color=_RED if is_wrong else _INK, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.xaxis.label.set_fontsize(9)
    return chart


def svg(measurement: Measurement) -> str:
    """For the viewer: transparent, with text and lines in the page's own colour. Its card holds the title."""
    text, no_metadata = io.StringIO(), dict.fromkeys(("Date", "Creator", "Type", "Format"))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fxlab", "font.family": "sans-serif"}):
        figure(measurement, titled=False).savefig(text, format="svg", transparent=True, metadata=no_metadata)
    drawn = '<svg fill="currentColor"' + text.getvalue().partition("<svg")[2]
    drawn = drawn.replace("*{stroke-linejoin", ".fx-chart *{stroke-linejoin")
    return drawn.replace("#000000", "currentColor").replace(_INK, "currentColor")


def _texts(rows: Sequence[Record], column: str) -> list[str]:
    return [str(row[column]) for row in rows]


def _numbers(rows: Sequence[Record], column: str) -> list[float]:
    return [number(row, column) for row in rows]


def _bars(
    axes: Axes, names: list[str], values: list[float], colors: list[str], labels: list[str], ends: Sequence[float] = ()
) -> None:
    """Each label stands after its bar, or after its place in `ends`."""
    places = range(len(names))
    axes.barh(places, values, color=colors, height=0.62)
    axes.set_yticks(places, names, parse_math=False)
    axes.invert_yaxis()
    for place, end, label in zip(places, ends or values, labels, strict=True):
        axes.annotate(label, (end, place), (5, 0), textcoords="offset points", va="center", fontsize=9, color=_INK)
    axes.set_xlim(0, 1.55 * max([*(ends or values), 1e-12]))


def _times(baseline: str, axes: Axes, rows: Sequence[Record]) -> None:
    own = rows[1] if len(rows) > 1 else None  # after eager's, or that of the kernels apart
    colors, labels = [], []
    for row in rows:
        colors.append(_RED if row["correct"] is False else _BLUE if row is own else _GREY)
        time = f"{number(row, 'median_ms'):.3g} ms"
        labels.append(time if row["variant"] == baseline else f"{time} · {interval(row)}")
    _bars(axes, _texts(rows, "variant"), _numbers(rows, "median_ms"), colors, labels)
    axes.set_xlabel(f"median time per call in ms, with the speed-up over {baseline} and its 95% interval")


def _worth(axes: Axes, rows: Sequence[Record]) -> None:
    values, highs, effects = _numbers(rows, "speedup"), _numbers(rows, "speedup_high"), _texts(rows, "effect")
    colors = [{"faster": _BLUE, "slower": _RED}.get(effect, _GREY) for effect in effects]
    labels = [f"{value:.2f}× · {effect}" for value, effect in zip(values, effects, strict=True)]
    _bars(axes, _texts(rows, "pattern"), values, colors, labels, [max(high, 1) for high in highs])
    axes.hlines(range(len(rows)), _numbers(rows, "speedup_low"), highs, color=_INK, linewidth=1.5)
    axes.axvline(1, color=_INK, linewidth=0.8, linestyle=":")
    axes.set_xlabel("speed-up of all patterns on over this one off, with its 95% interval")


def _sweep(baseline: str, axes: Axes, rows: Sequence[Record]) -> None:
    is_numeric = all(number(row, "size") > 0 for row in rows)
    for variant in dict.fromkeys(name for name in _texts(rows, "variant") if name != baseline):
        own = [row for row in rows if row["variant"] == variant]
        sizes = _numbers(own, "size") if is_numeric else _texts(own, "size")
        (line,) = axes.plot(sizes, _numbers(own, "speedup"), marker="o", label=variant)
        lows, highs = _numbers(own, "speedup_low"), _numbers(own, "speedup_high")
        axes.fill_between(sizes, lows, highs, color=line.get_color(), alpha=0.2, linewidth=0)
    if is_numeric:
        ticks = {number(row, "size"): f"{row['size']:,}" for row in rows}
        axes.set_xscale("log")
        axes.set_xticks(list(ticks), list(ticks.values()))
        axes.minorticks_off()
    axes.axhline(1, color=_INK, linewidth=0.8, linestyle=":")
    axes.set(xlabel="input size", ylabel=f"speed-up over {baseline}", ylim=(0, None))
    axes.legend(frameon=False, fontsize=9, labelcolor=_INK)


def _profile(axes: Axes, rows: Sequence[Record]) -> None:
    rows = [row for row in rows if row["ms"] is not None]  # a GPU's profiler may have seen no kernel
    timed = grouped((str(row["op"]).removesuffix(".default")[:44], number(row, "ms")) for row in rows)
    by_op = {op: sum(times) for op, times in timed.items()}
    top, total = sorted(by_op, key=lambda op: -by_op[op])[:_MOST_BARS], sum(by_op.values()) or 1.0
    times = [by_op[op] for op in top]
    _bars(axes, top, times, [_BLUE] * len(top), [f"{ms / total:.0%}" for ms in times])
    axes.set_xlabel("time per call in ms, by op")


def _errors(axes: Axes, rows: Sequence[Record]) -> None:
    rows = rows[:_MOST_BARS]
    errors = _numbers(rows, "max_abs_error")
    labels = [str(row["problem"] or f"{error:.2g}") for row, error in zip(rows, errors, strict=True)]
    lengths = [error if math.isfinite(error) else 0.0 for error in errors]
    names = [name[-40:] for name in _texts(rows, "value")]
    _bars(axes, names, lengths, [_GREY if row["ok"] is None else _BLUE if row["ok"] else _RED for row in rows], labels)
    axes.set_xlabel("largest absolute error against eager")
