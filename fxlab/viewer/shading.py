"""A value for each node, laid over a graph: as a tint, as a figure on each box, and with a legend."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxlab.trace.activations import Activation, saved_bytes
from fxlab.trace.cost import format_bytes
from fxlab.trace.records import Snapshot, Step, current, number
from fxlab.trace.trace import Trace

_DECADES = 7  # errors from float32's rounding up to 1 span the scale


class Shade(NamedTuple):
    strength: float  # from 0 to 1
    label: str

    @property
    def opacity(self) -> float:
        return round(0.04 + 0.56 * self.strength, 2)


@dataclass(frozen=True, eq=False)
class Shading:
    name: str  # in an address, and in the menu
    meaning: str
    label: str  # of the graph
    snapshot: Snapshot
    values: Mapping[str, float]
    shade: Callable[[Mapping[str, float]], Shade]  # of one box, from the values of its nodes
    stops: tuple[float, ...]  # the values whose shades the legend shows
    focus: str = ""  # the node to look at first

    def of(self, names: Iterable[str]) -> Shade | None:
        values = {name: self.values[name] for name in names if name in self.values}
        return self.shade(values) if values else None


def by_time(trace: Trace) -> Iterator[Shading]:
    profile = current(trace.measurements, "profile")
    rows = profile.records() if profile and "node" in profile.columns else []
    for label, graph in trace.final_graphs().items():
        if shares := {str(row["node"]): number(row, "share", 0) for row in rows if row["graph"] == label}:
            yield by_share_of_time(label, graph, shares)


def by_share_of_time(label: str, graph: Snapshot, shares: Mapping[str, float]) -> Shading:
    def shade(values: Mapping[str, float]) -> Shade:
        share = sum(values.values())
        return Shade(min(share / 0.5, 1), f"{share:.0%}" if share >= 0.005 else "")

    return Shading("time", "share of the profiled time", label, graph, shares, shade, (0.01, 0.1, 0.25, 0.5))


def by_saved_bytes(activations: Sequence[Activation]) -> Iterator[Shading]:
    """One for each forward graph. A box's strength is its share of all that training saves."""
    total = saved_bytes(activations)

    def shade(values: Mapping[str, float]) -> Shade:
        size = sum(values.values())
        return Shade(min(size / max(total, 1) / 0.5, 1), format_bytes(size) if size else "recomputed")

    stops = tuple(total * share for share in (0.01, 0.1, 0.5) if total)
    for label, graph in {item.forward: item.partitioned for item in activations}.items():
        sizes = {item.node.name: item.saved_bytes for item in reversed(activations) if item.forward == label}
        yield Shading("saved bytes", "saved for the backward pass", label, graph, sizes, shade, stops)


def by_error(trace: Trace) -> Iterator[Shading]:
    measurement = current(trace.measurements, "node_errors")
    if measurement is None or "node" not in measurement.columns:
        return
    rows = measurement.records()
    errors = {str(row["node"]): number(row, "error") for row in rows}
    wrong = {str(row["node"]) for row in rows if row["wrong"]}

    def shade(values: Mapping[str, float]) -> Shade:
        error = max(values.values(), key=lambda value: math.inf if math.isnan(value) else value)
        strength = 1 + math.log10(max(error, 10**-_DECADES)) / _DECADES if error < 1 else 1
        figure = f"{error:.1g}"
        return Shade(strength, f"✗ {figure}" if wrong & values.keys() else figure)

    if len(measurement.place) >= 2 and (step := _measured_step(trace, measurement.place, errors)):
        stops = (1e-6, 1e-4, 1e-2, 1)
        focus = measurement.place[2] if len(measurement.place) > 2 else ""
        yield Shading("error", "relative error; ✗ is wrong", step.graph, step.after, errors, shade, stops, focus)


def _measured_step(trace: Trace, place: tuple[str, ...], nodes: Mapping[str, float]) -> Step | None:
    """A pass may run more than once, so its name alone does not tell."""
    named = [step for step in trace.steps if (step.graph, step.name) == place[:2]]
    fitting = [step for step in named if nodes.keys() <= step.after.by_name.keys()]
    return max(fitting or named, key=lambda step: step.changed, default=None)
