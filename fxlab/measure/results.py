"""What a lab's measurements return: a pandas table, and a chart of it."""

from __future__ import annotations

import html
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from fxlab.errors import UsageError
from fxlab.files import PathLike
from fxlab.trace.kernels import Schedule
from fxlab.trace.records import Measurement, Node, Rewrite, Step

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def frame_of(measurement: Measurement) -> pd.DataFrame:
    table = pd.DataFrame(list(measurement.rows), columns=list(measurement.columns))
    empty = [name for name in table.columns if len(table) and table[name].isna().all()]
    table = table.astype(dict.fromkeys(empty, float)).set_index(measurement.columns[0])
    table.attrs.update(device=measurement.device, notes=measurement.notes)
    return table


@dataclass(frozen=True, repr=False)
class Result:
    """What a measurement returns: a table, with the device and the notes that a reader of it needs."""

    measurement: Measurement
    schedules: tuple[Schedule, ...] = field(default=(), kw_only=True)  # the kernels that it is about

    @cached_property
    def table(self) -> pd.DataFrame:
        """The figures, as a pandas DataFrame."""
        return frame_of(self.measurement)

    @property
    def measurements(self) -> list[Measurement]:
        """All of this result's tables, as a trace keeps them."""
        return [value for part in fields(self) if isinstance(value := getattr(self, part.name), Measurement)]

    @property
    def device(self) -> str:
        """The name of the processor or card that was measured."""
        return self.measurement.device

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of the table must know, such as that a variant gave wrong results."""
        return self.measurement.notes

    def plot(self) -> Figure:
        """Draw the table as a matplotlib figure."""
        from fxlab.viewer import plots

        return plots.figure(self.measurement)

    def _lines(self) -> list[str]:
        setup = f"On {self.device}, with {self.measurement.target}; {self.measurement.switches}."
        if self.measurement.baseline != "eager":
            setup += f" Speed-ups are over {self.measurement.baseline}."
        return [setup, *self.notes]

    def __repr__(self) -> str:
        return "\n".join([*self._lines(), self.table.to_string(max_rows=20, float_format="{:.3g}".format)])

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        lines = "".join(f"<p>{html.escape(line)}</p>" for line in self._lines())
        table = self.table.to_html(max_rows=20, float_format="{:.3g}".format, border=0, na_rep="")
        return {"text/plain": repr(self), "text/html": lines + table}


@dataclass(frozen=True, repr=False)
class Verification(Result):
    """What `Lab.verify` returns. It is true if the results are right.

    Attributes:
        ok: Whether the results equal eager's, to within rounding, and so does each site that your own patterns and
            passes changed. It is None where fxlab could not tell, and the notes then say why.
        culprit: The first pattern or pass after which a graph is wrong. None if no recorded step is at fault.
        site: The culprit's first wrong `Rewrite`, if it is a pattern.
        step: The `Step` in which that happened.
        node: The first node of the step's `after` whose value departs.
    """

    ok: bool | None = True
    culprit: str | None = None
    site: Rewrite | None = None
    step: Step | None = None
    node: Node | None = None
    node_errors: Measurement | None = None
    _write_reproducer: Callable[[PathLike, float], Path] | None = None

    def __bool__(self) -> bool:
        return bool(self.ok)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_write_reproducer": None}  # which holds the lab

    def reproducer(self, path: PathLike, *, seconds: float = 90.0) -> Path:
        """Write a small script that shows the fault, for a bug report, and return its path.

        The script has the few ops that still fail. It makes its inputs from a seed, holds none of the model's
        weights, and ends in an assertion that fails. It has been run by the time this returns.

        Args:
            path: The file to write. If it exists, it must be an earlier reproducer.
            seconds: When to stop cutting the program down, and write the smallest so far.

        Raises:
            FxlabError: If the results are right, or the fault does not show on inputs that are made from a seed.
        """
        if self.ok is not False:
            verdict = "The results are right" if self.ok else "No fault was found"
            raise UsageError(f"{verdict}, so there is nothing to reproduce.")
        if self._write_reproducer is None:
            remedy = "Call lab.verify() in one process."
            raise UsageError(f"This verification is cut off from its model or its ranks. {remedy}")
        return self._write_reproducer(path, seconds)


@dataclass(frozen=True, repr=False)
class Profile(Result):
    """What `Lab.profile` returns: where the time goes, and in `rewrites` what each rewrite saved."""

    savings: Measurement
    kernel_times: Measurement | None = None

    @cached_property
    def rewrites(self) -> pd.DataFrame:
        """For each rewrite: the kernels and bytes that it should save, and the time that it did."""
        return frame_of(self.savings)
