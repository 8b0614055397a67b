"""Two traces side by side: which patterns fire differently, and how the graphs that run differ."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fxlab.errors import WrongTypeError
from fxlab.plumbing.files import PathLike
from fxlab.trace.diff import code_diff
from fxlab.trace.records import Snapshot
from fxlab.trace.trace import Trace, load

if TYPE_CHECKING:
    import pandas as pd

_MOST_SWITCHES = 3  # in a side's name


class Lines(str):
    """Text that shows as its lines when it ends a cell, and not as one escaped string."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """How two traces differ. `fxlab.compare` makes one.

    The tables have the columns `first`, `second` and `change`, and only the rows that differ. When they are
    displayed, the first two columns are headed by `names`.

    Attributes:
        patterns: How often each pattern rewrote a graph.
        ops: How often each op occurs in the graphs that run.
        diff: A unified diff of the graphs that run, or an empty string.
        names: What tells the two sides apart: their files, titles, switches or versions.
    """

    patterns: pd.DataFrame
    ops: pd.DataFrame
    diff: str
    names: tuple[str, str] = ("first", "second")

    @property
    def same(self) -> bool:
        """Whether the same patterns fire as often, and the graphs that run are equal."""
        return self.patterns.empty and not self.diff

    def __repr__(self) -> str:
        if self.same:
            return "The same patterns fire, and the final graphs are the same."
        patterns = "The same patterns fire." if self.patterns.empty else f"Rewrites:\n{self._text(self.patterns)}"
        if not self.ops.empty:
            return f"{patterns}\n\nOps in the final graphs:\n{self._text(self.ops)}"
        graphs = "have the same ops, with other arguments, types or order: see .diff" if self.diff else "are the same"
        return f"{patterns}\n\nThe final graphs {graphs}."

    def _text(self, table: pd.DataFrame) -> str:
        return table.to_string(header=[*self.names, "change"])


def compare(trace: Trace | PathLike, other: Trace | PathLike) -> Comparison:
    """Say which patterns fire differently in two traces, and how the graphs that run differ.

    In training, the graphs that run are the forward and backward graphs, and not the joint one.

    Args:
        trace: The first side: a `Trace`, such as `lab.trace`, or the path of a saved one.
        other: The second side, likewise.

    Returns:
        The tables of patterns and ops that differ, and a diff.

    Raises:
        FxlabError: If a side is neither a trace nor a file that holds one.

    Example:
        >>> lab = fxlab.explore(lambda x: torch.nn.functional.silu(x) * x.cos(), torch.ones(4))
        >>> fused = lab.trace
        >>> lab.patterns["silu_mul"] = False
        >>> comparison = fxlab.compare(fused, lab.trace)
        >>> comparison.names
        ('silu_mul on', 'silu_mul off')
        >>> int(comparison.patterns.loc["silu_mul", "change"])
        -1
    """
    first, second = _as_trace(trace), _as_trace(other)
    candidates = zip(_descriptions(trace, first, second), _descriptions(other, second, first), strict=True)
    names = next((pair for pair in candidates if all(pair) and pair[0] != pair[1]), ("first", "second"))
    graphs = first.running_graphs(), second.running_graphs()
    lines = []
    for label in graphs[0] | graphs[1]:
        if diff := code_diff(graphs[0].get(label, Snapshot(())), graphs[1].get(label, Snapshot(()))):
            lines += [f"--- {names[0]}, {label}", f"+++ {names[1]}, {label}", *diff]
    first_ops, second_ops = (sum((graph.op_counts() for graph in side.values()), Counter[str]()) for side in graphs)
    return Comparison(
        patterns=_differing("pattern", first.rewrite_counts(), second.rewrite_counts(), names),
        ops=_differing("op", first_ops, second_ops, names),
        diff=Lines("\n".join(lines)),
        names=names,
    )


def _as_trace(value: object) -> Trace:
    if isinstance(value, str | os.PathLike):
        return load(value)
    if not isinstance(value, Trace):
        raise WrongTypeError(f"compare takes traces or their files, not {type(value).__name__}. Pass lab.trace.")
    return value


def _descriptions(given: Trace | PathLike, trace: Trace, other: Trace) -> list[str]:
    """Ways to name one side, the best first. Those that say nothing are empty."""
    path = "" if isinstance(given, Trace) else os.fspath(given)
    versions = ", ".join(" ".join(version) for version in trace.versions if version not in other.versions)
    return [os.path.basename(path), path, trace.title, _own_switches(trace, other), versions]


def _own_switches(trace: Trace, other: Trace) -> str:
    own, others = ({switch.name: switch.on for switch in side.switches} for side in (trace, other))
    differing = sorted(name for name in own | others if own.get(name, False) != others.get(name, False))
    if len(differing) > _MOST_SWITCHES:
        return ""
    return ", ".join(f"{name} {'on' if own[name] else 'off'}" if name in own else f"no {name}" for name in differing)


def _differing(index: str, first: Counter[str], second: Counter[str], names: tuple[str, str]) -> pd.DataFrame:
    from fxlab.trace.tables import Table

    differing = [name for name in sorted(first | second) if first[name] != second[name]]
    rows = [(name, first[name], second[name], second[name] - first[name]) for name in differing]
    table = Table(rows, columns=[index, "first", "second", "change"]).set_index(index)
    return table.with_headings({"first": names[0], "second": names[1]})
