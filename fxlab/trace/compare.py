"""Two traces side by side: which patterns fire differently, and how the final graphs differ."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fxlab.errors import WrongTypeError
from fxlab.trace.diff import code_diff
from fxlab.trace.records import Snapshot
from fxlab.trace.trace import Trace, load

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """`patterns` and `ops` hold only the rows that differ. `diff` is a unified diff of the final graphs."""

    patterns: pd.DataFrame
    ops: pd.DataFrame
    diff: str

    @property
    def same(self) -> bool:
        return self.patterns.empty and not self.diff

    def __repr__(self) -> str:
        if self.same:
            return "The same patterns fire, and the final graphs are the same."
        patterns = "The same patterns fire." if self.patterns.empty else f"Rewrites:\n{self.patterns.to_string()}"
        if not self.ops.empty:
            return f"{patterns}\n\nOps in the final graphs:\n{self.ops.to_string()}"
        graphs = "have the same ops, with other arguments, types or order: see .diff" if self.diff else "are the same"
        return f"{patterns}\n\nThe final graphs {graphs}."


def compare(trace: Trace | str | os.PathLike[str], other: Trace | str | os.PathLike[str]) -> Comparison:
    """Compare two traces, or two saved trace files."""
    first, second = _as_trace(trace), _as_trace(other)
    graphs = first.final_graphs(), second.final_graphs()
    lines = []
    for label in {**graphs[0], **graphs[1]}:
        if diff := code_diff(graphs[0].get(label, Snapshot(())), graphs[1].get(label, Snapshot(()))):
            lines += [f"--- first, {label}", f"+++ second, {label}", *diff]
    ops = [sum((graph.op_counts() for graph in side.values()), Counter[str]()) for side in graphs]
    return Comparison(
        _differing("pattern", first.rewrite_counts(), second.rewrite_counts()), _differing("op", *ops), "\n".join(lines)
    )


def _as_trace(value: object) -> Trace:
    if isinstance(value, str | os.PathLike):
        return load(value)
    if not isinstance(value, Trace):
        raise WrongTypeError(f"compare takes traces or their files, not {type(value).__name__}. Pass lab.trace.")
    return value


def _differing(index: str, first: Counter[str], second: Counter[str]) -> pd.DataFrame:
    import pandas as pd

    rows = [(name, first[name], second[name], second[name] - first[name]) for name in sorted(first | second)]
    return pd.DataFrame([row for row in rows if row[3]], columns=[index, "first", "second", "change"]).set_index(index)
