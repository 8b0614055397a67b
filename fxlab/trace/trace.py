"""The record of a compile, and everything that one can do with it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from fxlab.errors import UnknownNameError, unknown_name
from fxlab.plumbing.files import PathLike, as_path, write_atomically
from fxlab.trace import display, file
from fxlab.trace.explanation import Explanation
from fxlab.trace.records import GraphInfo, Measurement, Snapshot, Step, Switch

if TYPE_CHECKING:
    import pandas as pd


_SAVED_PARTS = {
    "title": str,
    "versions": tuple[tuple[str, str], ...],
    "steps": tuple[Step, ...],
    "switches": tuple[Switch, ...],
    "measurements": tuple[Measurement, ...],
    "explanations": tuple[Explanation, ...],
    "graphs": tuple[GraphInfo, ...],
    "settings": tuple[tuple[str, str], ...],
}


class Explains(Protocol):
    """What a live trace has and a loaded one lacks."""

    def explain(self, name: str | None) -> Explanation: ...

    def worth_saving(self) -> list[Explanation]: ...


@dataclass(repr=False)
class Trace:
    """Every pass of a compile. As the last line of a cell, it shows the viewer."""

    title: str = ""
    versions: tuple[tuple[str, str], ...] = ()
    steps: list[Step] = field(default_factory=list)
    switches: tuple[Switch, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    explanations: tuple[Explanation, ...] = field(default=(), compare=False)
    graphs: tuple[GraphInfo, ...] = ()
    settings: tuple[tuple[str, str], ...] = ()  # Inductor's, where they differed from its defaults
    _explainer: Explains | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        self.steps = list(self.steps)

    def final_graphs(self) -> dict[str, Snapshot]:
        """Each graph as its last step left it."""
        return {step.graph: step.after for step in self.steps}

    def running_graphs(self) -> dict[str, Snapshot]:
        """The final graphs that run: in training the forward and backward graphs, without the joint one."""
        split = {graph.part_of for graph in self.graphs}
        return {label: graph for label, graph in self.final_graphs().items() if label not in split}

    def rewrite_counts(self) -> Counter[str]:
        """How often each pattern changed a graph."""
        return Counter(rewrite.pattern for step in self.steps for rewrite in step.rewrites)

    def to_frame(self) -> pd.DataFrame:
        """One row per step."""
        import pandas as pd

        columns = ["graph", "stage", "name", "changed", "nodes_before", "nodes_after", "rewrites", "seconds"]
        rows = [
            (s.graph, s.stage, s.name, s.changed, len(s.before.nodes), len(s.after.nodes), len(s.rewrites), s.seconds)
            for s in self.steps
        ]
        return pd.DataFrame(rows, columns=columns)

    def matches(self) -> pd.DataFrame:
        """One row per pattern and step: how often the handler ran, and how often that changed the graph."""
        import pandas as pd

        rows = []
        for step in self.steps:
            rewrote = Counter(rewrite.pattern for rewrite in step.rewrites)
            rows += [(name, step.name, count, rewrote[name], step.graph, step.stage) for name, count in step.matched]
        table = pd.DataFrame(rows, columns=["pattern", "step", "matched", "rewrote", "graph", "stage"])
        return table.sort_values(["rewrote", "matched"], ascending=False, kind="stable", ignore_index=True)

    def explain(self, name: str | None = None) -> Explanation:
        """Why a pattern missed. `name` may be a glob; without it, the nearest misses of all patterns."""
        if self._explainer is not None:
            return self._explainer.explain(name)
        saved = {explanation.pattern: explanation for explanation in self.explanations}
        if (name or "") in saved:
            return saved[name or ""]
        if name and (bare := re.split(r"[:/.]", name)[-1]) and bare in saved:  # a file keeps no stages or modules
            return saved[bare]
        for family in self.explanations:  # a glob's explanation, or that of all patterns, may hold this one's misses
            if name and (misses := tuple(miss for miss in family.misses if miss.pattern == name)):
                return Explanation(name, misses, self.rewrite_counts()[name])
        patterns = {switch.name for switch in self.switches if switch.kind == "pattern"}
        if name and name not in patterns and "*" not in name:
            raise unknown_name("pattern", name, patterns)
        raise UnknownNameError(
            f"This trace was saved without an explanation of {name!r}; it has: "
            f"{', '.join(filter(None, saved)) or 'none'}. Save the live trace again with explain=[{name!r}], or "
            f"record again with `fxlab record --explain {name!r}`."
        )

    def _detached(self, explain: Iterable[str] = ()) -> Trace:
        """A copy of plain data alone, with the nearest misses and the patterns in `explain` worked out."""
        named = [self.explain(name) for name in ([explain] if isinstance(explain, str) else explain)]
        usual = self._explainer.worth_saving() if self._explainer else self.explanations
        explanations = {explanation.pattern: explanation for explanation in (*usual, *named)}
        return replace(self, explanations=tuple(explanations.values()), _explainer=None)

    def save(self, path: PathLike, *, explain: Iterable[str] = ()) -> Path:
        """Write one file that `fxlab.load` opens. `explain` names more patterns to explain in it."""
        path, trace = as_path(path), self._detached(explain)
        return file.write(path, {name: getattr(trace, name) for name in _SAVED_PARTS})

    def to_html(self, path: PathLike, *, explain: Iterable[str] = ()) -> Path:
        """Write the viewer as one page that needs no kernel and no network."""
        return write_atomically(as_path(path), display.trace_page(self._detached(explain)).encode())

    def dump(self, folder: PathLike) -> Path:
        """Write each changed step's before and after, as code and as SVG."""
        return display.dump_trace(self, as_path(folder))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self._detached() if self._explainer else self)

    def __repr__(self) -> str:
        changed = sum(step.changed for step in self.steps)
        return (
            f"<Trace: {len(self.final_graphs())} graph(s), {len(self.steps)} steps, {changed} with changes, "
            f"{self.rewrite_counts().total()} rewrites>"
        )

    def _repr_mimebundle_(self, **_: object) -> object:
        return display.trace_bundle(self)

    def _ipython_display_(self) -> None:
        display.display_trace(self)


def load(path: PathLike) -> Trace:
    """Open a file that `Trace.save` wrote. This needs neither the model nor torch."""
    return Trace(**file.read(path, _SAVED_PARTS))
