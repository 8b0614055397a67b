"""The steps of two runs side by side, and the lists that the viewer shows of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fxlab.errors import UsageError
from fxlab.trace.compare import Comparison
from fxlab.trace.pairing import NodePairing
from fxlab.trace.parting import Pair, aligned
from fxlab.trace.records import CAPTURE, Snapshot, Step
from fxlab.viewer.address import Address
from fxlab.viewer.outline import graph_rows
from fxlab.viewer.payloads import ComparedOutline, Headline, StepRow
from fxlab.viewer.timeline import Timeline

_NO_GRAPH = Snapshot(())


@dataclass(frozen=True, eq=False)
class PairedRow:
    id: str
    steps: Pair  # None for a run without this step
    graphs: tuple[Snapshot, Snapshot]  # as each run has it after this step

    @property
    def step(self) -> Step:
        return next(step for step in reversed(self.steps) if step)

    @property
    def name(self) -> str:
        return self.step.name

    @cached_property
    def pairing(self) -> NodePairing:
        return NodePairing(*self.graphs)

    @cached_property
    def differs(self) -> bool:
        first, second = ([(node.line, node.partition) for node in graph.nodes] for graph in self.graphs)
        return first != second

    @property
    def lacks_a_graph(self) -> bool:
        return any(graph is _NO_GRAPH for graph in self.graphs)

    @property
    def address(self) -> Address:
        return Address("change" if self.differs and not self.lacks_a_graph else "whole", self.id)


class PairedSteps:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        first, second = comparison.traces
        labels = first.final_graphs() | second.final_graphs()
        paired = (found for label in labels for found in self._paired(label))
        self.rows = {str(index): PairedRow(str(index), *found) for index, found in enumerate(paired)}

    def _paired(self, label: str) -> Iterator[tuple[Pair, tuple[Snapshot, Snapshot]]]:
        ours, theirs = (_from_the_start([s for s in t.steps if s.graph == label]) for t in self._comparison.traces)
        left, right = (steps[0].after if steps else _NO_GRAPH for steps in (ours, theirs))
        yield (next(iter(ours), None), next(iter(theirs), None)), (left, right)
        for a, b in aligned(ours[1:], theirs[1:]):
            left, right = a.after if a else left, b.after if b else right
            yield (a, b), (left, right)

    def row(self, address: Address) -> PairedRow:
        if address.step not in self.rows:
            raise UsageError(f"This comparison has no step {address.step}. Choose one on the left.")
        return self.rows[address.step]

    @cached_property
    def parting(self) -> PairedRow | None:
        """The row of `Comparison.first`, or the start of its graph if the two differ there already."""
        first = self._comparison.first
        if first is None:
            return None
        rows = [row for row in self.rows.values() if row.step.graph == first.graph]
        return rows[0] if rows[0].differs else next(row for row in rows if any(s is first for s in row.steps))

    def outline(self) -> ComparedOutline:
        comparison = self._comparison
        graphs = {row["label"]: row for trace in comparison.traces for row in graph_rows(Timeline(trace))}
        sizes = (sum(len(graph.nodes) for graph in trace.running_graphs().values()) for trace in comparison.traces)
        nodes = "{} → {} nodes in the final graphs".format(*sizes)
        settings, patterns = comparison.settings, comparison.patterns.sort_values("change", kind="stable")
        return ComparedOutline(
            title=" → ".join(comparison.names),
            sizes=" · ".join(filter(None, (nodes, comparison.kernels_text))),
            headline=self._headline(),
            graphs=list(graphs.values()),
            steps=[self._step_row(row) for row in self.rows.values()],
            sides=comparison.names,
            settings=[(str(name), row["first"], row["second"]) for name, row in settings.iterrows()],
            rewrites=[(str(name), int(row["first"]), int(row["second"])) for name, row in patterns.iterrows()],
        )

    def _headline(self) -> Headline | None:
        lost = self._comparison.lost
        text = f"{len(lost)} {'pattern rewrote' if len(lost) == 1 else 'patterns rewrote'} less"
        return Headline(text=text, tone="slow", setup=", ".join(lost)) if lost else None

    def _step_row(self, row: PairedRow) -> StepRow:
        step = row.step
        sides = list(zip(self._comparison.names, row.steps, strict=True))
        remarks = ["the two part here"] if row is self.parting else []
        remarks += [f"not in “{name}”" for name, own in sides if own is None]
        remarks += [f"off in “{name}”" for name, own in sides if own and own.skipped]
        error = " ".join(f"(in “{name}”) {own.error}" for name, own in sides if own and own.error)
        is_eventful = any(own.changed or own.skipped for own in row.steps if own)
        return StepRow(
            id=row.id,
            key=row.id,
            number=None,
            name=step.name,
            graph=step.graph,
            stage=step.stage,
            within=step.within,
            on=None,
            doc="",
            figure="failed" if error else "first ≠" if row is self.parting else "≠" if row.differs else "=",
            notable=is_eventful or step.name == CAPTURE or bool(error),
            changed=row.differs and not row.lacks_a_graph,
            opens="change" if row.address.view == "change" else "whole",
            like=row.id,
            summary=", ".join(remarks),
            error=error,
        )


def _from_the_start(steps: list[Step]) -> list[Step]:
    """The steps of one graph, the first of them being the graph as it was captured."""
    if not steps or (steps[0].name == CAPTURE and not steps[0].changed):
        return steps
    first = steps[0]
    return [Step(first.graph, first.stage, CAPTURE, first.before, first.before), *steps]
