"""What a lab's measurements return: a pandas table, and a chart of it."""

from __future__ import annotations

import html
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from fxlab.trace.records import Measurement, Rewrite
from fxlab.viewer import wording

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
    measurement: Measurement

    @cached_property
    def table(self) -> pd.DataFrame:
        return frame_of(self.measurement)

    @property
    def device(self) -> str:
        return self.measurement.device

    @property
    def notes(self) -> tuple[str, ...]:
        return self.measurement.notes

    def plot(self) -> Figure:
        from fxlab.viewer import plots

        return plots.figure(self.measurement)

    def _lines(self) -> list[str]:
        return [f"On {self.device}, with {self.measurement.target}; {wording.switches(self.measurement)}.", *self.notes]

    def __repr__(self) -> str:
        return "\n".join([*self._lines(), self.table.to_string(max_rows=20, float_format="{:.3g}".format)])

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        lines = "".join(f"<p>{html.escape(line)}</p>" for line in self._lines())
        table = self.table.to_html(max_rows=20, float_format="{:.3g}".format, border=0, na_rep="")
        return {"text/plain": repr(self), "text/html": lines + table}


@dataclass(frozen=True, repr=False)
class Verification(Result):
    """`culprit` is the first pattern or pass after which the results are wrong, and `site` its rewrite."""

    ok: bool = True
    culprit: str | None = None
    site: Rewrite | None = None

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, repr=False)
class Profile(Result):
    savings: Measurement | None = None

    @cached_property
    def rewrites(self) -> pd.DataFrame:
        """For each rewrite: the kernels and bytes that it should save, and the time that it did."""
        assert self.savings is not None
        return frame_of(self.savings)
