"""The record of a compile, and everything that one can do with it."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast, get_type_hints

import pandas as pd

from fxlab.errors import PathError, UnknownNameError, UsageError, unknown_name
from fxlab.files import GRAPH_CODE, PAGE, PICTURE, PathLike, as_path
from fxlab.trace import file
from fxlab.trace.activations import activations_of
from fxlab.trace.cost import worsening
from fxlab.trace.explanation import Explanation
from fxlab.trace.kernels import Schedule, with_names
from fxlab.trace.records import GraphInfo, Measurement, Snapshot, Step, Switch, current, number, unseen_remark
from fxlab.trace.tables import Table

if TYPE_CHECKING:
    from fxlab.viewer.notebook import CellOutput

TrySwitch = Callable[[Iterable[Switch]], "Trace | None"]  # a lab's trace as it would be with these set, if it compiles


class Explains(Protocol):
    """What a live trace has and a loaded one lacks."""

    try_switch: TrySwitch | None

    def explain(self, name: str | None) -> Explanation: ...

    def worth_saving(self) -> list[Explanation]: ...


class ShownAsWorkbench:
    """For what a notebook shows as the workbench. The viewer is imported only then."""

    def _cell_output(self) -> CellOutput:
        from fxlab.viewer.notebook import CellOutput, Workbench

        return CellOutput(self, Workbench(cast("Trace", self)))

    def _repr_mimebundle_(self, **_: object) -> object:
        return self._cell_output().bundle()

    def _ipython_display_(self) -> None:
        self._cell_output().display()


@dataclass(repr=False)
class Trace(ShownAsWorkbench):
    """Every pass of a compile, as plain data. As the last line of a notebook cell, it shows the viewer.

    Attributes:
        title: The model's or the script's name.
        versions: Those of fxlab, torch and Python.
        steps: A `Step` for each pass on each graph, graph by graph.
        switches: Each pattern and pass, and whether it was on.
        measurements: The tables of a lab's measurements.
        explanations: Those that a saved trace holds.
        graphs: For each graph, its function, and why Dynamo ended it or captured it again.
        settings: Inductor's settings, where they differed from its defaults.
        schedules: The kernels of each graph for which code was generated. `kernels` and `boundaries` list them.
        note: After a toggle on stock Inductor: that the steps are a replay, or why they took a whole compile.
        unseen: What the steps leave out, and why, such as calls past Dynamo's recompile limit. It is usually empty.
    """

    title: str = ""
    versions: tuple[tuple[str, str], ...] = ()
    steps: list[Step] = field(default_factory=list)
    switches: tuple[Switch, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    explanations: tuple[Explanation, ...] = field(default=(), compare=False)
    graphs: tuple[GraphInfo, ...] = ()
    settings: tuple[tuple[str, str], ...] = ()
    schedules: tuple[Schedule, ...] = ()
    note: str = field(default="", compare=False)
    unseen: tuple[str, ...] = ()
    _explainer: Explains | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        self.steps = list(self.steps)

    def final_graphs(self) -> dict[str, Snapshot]:
        """Give each graph as its last step left it: a `Snapshot` for each label."""
        return {step.graph: step.after for step in self.steps}

    def running_graphs(self) -> dict[str, Snapshot]:
        """Like `final_graphs`, but only those that run: in training, not the joint graph."""
        split = {graph.part_of for graph in self.graphs}
        return {label: graph for label, graph in self.final_graphs().items() if label not in split}

    def rewrite_counts(self) -> Counter[str]:
        """Count by name how often each pattern changed a graph. `matches` has the counts for each graph."""
        return Counter(rewrite.pattern for step in self.steps for rewrite in step.rewrites)

    def assert_rewrites(self, expected: Mapping[str, int]) -> None:
        """For a test: check how often each pattern, or the patterns of a glob together, rewrote a graph.

        Raises:
            AssertionError: If a count differs. Where it is too low, the message says why the pattern missed.
            FxlabError: If a name selects no pattern that was seen, since a count of 0 could then never fail.
        """
        if not isinstance(expected, Mapping) or not expected or not all(type(n) is int for n in expected.values()):
            raise UsageError(f"assert_rewrites takes names with counts, such as {{'rms_norm': 4}}, not {expected!r}.")
        counts, failures = self.rewrite_counts(), []
        known = {switch.name for switch in self.switches if switch.kind == "pattern"}
        for name, wanted in expected.items():
            names = known & {name} or fnmatch.filter(known, str(name))
            if not names and not wanted:
                raise unknown_name("pattern", name, known)
            if (found := sum(counts[each] for each in names)) != wanted:
                failures.append(f"{name} rewrote {found}, and not {wanted}.")
                try:
                    failures += [str(self.explain(name))] if found < wanted else []
                except UnknownNameError as error:
                    failures.append(str(error))
        if failures:
            raise AssertionError("\n".join(failures))

    def to_frame(self) -> pd.DataFrame:
        """List the steps as a table, each with its graph, stage, name, sizes, rewrites and seconds."""
        columns = ["graph", "stage", "name", "changed", "nodes_before", "nodes_after", "rewrites", "seconds"]
        rows = [
            (s.graph, s.stage, s.name, s.changed, len(s.before.nodes), len(s.after.nodes), len(s.rewrites), s.seconds)
            for s in self.steps
        ]
        return pd.DataFrame(rows, columns=columns)

    def matches(self) -> pd.DataFrame:
        """List what each pattern did in each step.

        Returns:
            A row for each pattern and step. `matched` counts its handler's runs, and `rewrote` those that changed the
            graph. `worse` counts the rewrites that added kernels or bytes to move, and saved neither.
        """
        rows = []
        for step in self.steps:
            rewrote = Counter(rewrite.pattern for rewrite in step.rewrites)
            worse = Counter(rewrite.pattern for rewrite in step.rewrites if worsening(step, rewrite))
            rows += [
                (name, step.name, n, rewrote[name], step.graph, step.stage, worse[name]) for name, n in step.matched
            ]
        table = pd.DataFrame(rows, columns=["pattern", "step", "matched", "rewrote", "graph", "stage", "worse"])
        return table.sort_values(["rewrote", "matched"], ascending=False, kind="stable", ignore_index=True)

    def saved_activations(self) -> pd.DataFrame:
        """List what training keeps in memory from the forward pass until the backward pass, largest first.

        Returns:
            A row for each tensor: its `node`, `op`, `type` and `bytes`, its `module` and `source` line, the backward
            nodes that it is `needed_by`, and its `graph`. One that is `recomputed` keeps no bytes. Weights and inputs
            are not listed. A trace without a backward graph has no rows.

        Example:
            >>> x = torch.ones(250, requires_grad=True)
            >>> fxlab.explore(lambda x: x.exp().sin(), x, grad=True).trace.saved_activations().bytes.tolist()
            [1000]
        """
        columns = ["node", "op", "type", "bytes", "module", "source", "needed_by", "recomputed", "graph"]
        rows = []
        for item in activations_of(self.steps, self.graphs):
            node, readers = item.node, ", ".join(reader.name for reader in item.needed_by)
            what = (node.name, node.label, node.type, item.saved_bytes)
            rows.append((*what, node.module, node.source, readers, item.is_recomputed, item.forward))
        return Table(rows, columns=columns)

    def kernels(self) -> pd.DataFrame:
        """List the kernels that run the graphs, in launch order. It is empty if no code was generated.

        Returns:
            A row for each `kernel`, with its `graph`, its `kind` ("generated" or "library"), its `loops`,
            `bytes_read` and `bytes_written`, its `nodes` in the graph's last step, its `function` and its `code`.
            After `Lab.kernels`, it has their times too.
        """
        columns = ["kernel", "graph", "kind", "loops", "bytes_read", "bytes_written", "nodes", "function", "code"]
        rows = [
            (name, schedule.graph, k.kind, k.loops, k.bytes_read, k.bytes_written, k.nodes, k.function, k.code)
            for schedule, names in with_names(self.schedules)
            for name, k in zip(names, schedule.kernels, strict=True)
        ]
        table = Table(rows, columns=columns)
        notes = []
        if timed := current(self.measurements, "kernels"):
            by_kernel = {row["kernel"]: row for row in timed.records()}
            for place, column in enumerate(("ms", "share", "gb_s", "copy_gb_s", "calls"), columns.index("nodes")):
                table.insert(place, column, [number(by_kernel.get(name, {}), column) for name in table.kernel])
            notes = [f"On {timed.device}.", *timed.notes]
        return table.with_details(("calls", "nodes", "function", "code"), notes)

    def boundaries(self) -> pd.DataFrame:
        """Say why two kernels are not one, for the pairs that pass a value or read the same one.

        Returns:
            A row for each pair, the costliest first: the kernels `first` and `second`, the `bytes` of memory traffic
            that one kernel would save, the `cause`, and the `reason` as a sentence. `can_force` marks the pairs
            that `Lab.force_fusion` can join.
        """
        columns = ["first", "second", "bytes", "cause", "reason", "graph", "passes_value", "can_force"]
        rows = [
            (names[b.first], names[b.second], b.nbytes, b.cause, b.reason, schedule.graph, b.passes_value, b.can_force)
            for schedule, names in with_names(self.schedules)
            for b in schedule.boundaries
        ]
        return Table(sorted(rows, key=lambda row: -row[2]), columns=columns).with_details(columns[-3:])

    def explain(self, name: str | None = None) -> Explanation:
        """Say why a pattern did not match.

        Args:
            name: A pattern's or a pass's name, or a glob. Without it, the nearest misses of all patterns.

        Returns:
            An `Explanation`, with a `Miss` for each way in which the pattern missed.

        Raises:
            FxlabError: If nothing has that name, or this trace was saved without that explanation.
        """
        caveats = (f"{unseen_remark(self.unseen)}. This answer may be wrong for that reason.",) if self.unseen else ()
        try:
            explanation = self._explainer.explain(name) if self._explainer else self._saved_explanation(name)
        except UnknownNameError as error:
            raise UnknownNameError(" ".join((str(error), *caveats))) from None
        if not caveats:
            return explanation
        return replace(explanation, warnings=tuple(dict.fromkeys((*explanation.warnings, *caveats))))

    def _saved_explanation(self, name: str | None) -> Explanation:
        saved = {explanation.pattern: explanation for explanation in self.explanations}
        if (name or "") in saved:
            return saved[name or ""]
        if name and (bare := re.split(r"[:/.]", name)[-1]) and bare in saved:  # a file keeps no stages or modules
            return saved[bare]
        for family in self.explanations:  # a glob's explanation, or that of all patterns, may hold this one's misses
            if name and (misses := tuple(miss for miss in family.misses if miss.pattern == name)):
                return Explanation(name, misses, self.rewrite_counts()[name])
        patterns = {switch.name for switch in self.switches if switch.kind == "pattern"}
        if name and name not in {switch.name for switch in self.switches} and "*" not in name:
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
        """Write one file that `fxlab.load` opens, and return its path. It holds no tensor data.

        Args:
            path: The file. A trace there is replaced, and stays as it was if writing fails. Any other file is refused.
            explain: More patterns to explain in the file, beyond the nearest misses and your own patterns.

        Raises:
            FxlabError: If the file cannot be written, or a name is unknown.
        """
        path, trace = as_path(path), self._detached(explain)
        return file.write(path, {name: getattr(trace, name) for name in _SAVED_PARTS})

    def to_html(self, path: PathLike, *, explain: Iterable[str] = ()) -> Path:
        """Write the viewer as one page that needs no kernel and no network. It returns and raises as `save` does.

        Args:
            path: The file. A page of fxlab's there is replaced. Any other file is refused.
            explain: More patterns to explain on the page, as in `save`.
        """
        from fxlab.viewer.page import page

        return PAGE.write(path, page(self._detached(explain)).encode())

    def dump(self, folder: PathLike) -> Path:
        """Write each changed step's before and after, as code and as SVG, into a folder that is made if need be."""
        folder = as_path(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PathError(f"Cannot make the folder {folder}: {error.strerror}. Name another.") from None
        draw = functools.lru_cache(1)(Snapshot.to_svg)  # one step's `after` is the next one's `before`
        for index, step in enumerate(self.steps):
            stem = re.sub(r"\W+", "_", f"{index:03} {step.graph} {step.name}").strip("_")[:100]
            for side, snapshot in (("before", step.before), ("after", step.after)) if step.changed else ():
                GRAPH_CODE.write(folder / f"{stem}.{side}.py", snapshot.code.encode())
                PICTURE.write(folder / f"{stem}.{side}.svg", draw(snapshot).encode())
        return folder

    def __getstate__(self) -> dict[str, object]:
        return vars(self._detached() if self._explainer else self)

    def __repr__(self) -> str:
        changed = sum(step.changed for step in self.steps)
        remarks = filter(None, (unseen_remark(self.unseen), self.note))
        return (
            f"<Trace: {len(self.final_graphs())} graph(s), {len(self.steps)} steps, {changed} with changes, "
            f"{self.rewrite_counts().total()} rewrites{''.join(f'. {remark}' for remark in remarks)}>"
        )


_SAVED_PARTS = {name: kind for name, kind in get_type_hints(Trace).items() if not name.startswith("_")}


def load(path: PathLike) -> Trace:
    """Open a trace that any release has saved. This needs neither the model nor torch.

    Raises:
        FxlabError: If the file is missing, damaged, no trace, or from a newer release.

    Example:
        >>> lab = fxlab.explore(lambda x, y: x * 2.0 + y, (torch.ones(4), torch.ones(4)))
        >>> fxlab.load(lab.trace.save("run.fxtrace")).rewrite_counts()
        Counter({'mul_add': 1})
    """
    return Trace(**file.read(path, _SAVED_PARTS))
