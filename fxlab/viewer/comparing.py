"""Two runs side by side, shown as one trace: each of its steps leads from the first run's graph to the second's."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fxlab.trace.compare import Comparison, Pair, aligned
from fxlab.trace.diff import Change, NodePairing
from fxlab.trace.records import CAPTURE, Snapshot, Step, grouped
from fxlab.trace.trace import Trace
from fxlab.viewer.outline import Compared, Headline, Outline, StepRow
from fxlab.viewer.payloads import Address, LabRow
from fxlab.viewer.picture import Roles, with_role
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.tabs import SceneDraft, why
from fxlab.viewer.tabs.timing import Card, TimingContent
from fxlab.viewer.timeline import Row, Timeline

NO_PARTING = "No step leaves the two with different graphs."
_NO_GRAPH = Snapshot(())


@dataclass(frozen=True, eq=False)
class PairedRow(Row):
    steps: Pair  # each run's own step, or None for a run without it
    has_two_sides = True

    @cached_property
    def pairing(self) -> NodePairing:
        return NodePairing(self.step.before, self.step.after)

    @cached_property
    def changes(self) -> list[Change]:
        return self.pairing.changes

    @cached_property
    def roles(self) -> tuple[Roles, Roles]:
        only_first, only_second, edited = self.pairing.touched
        first = with_role("removed", only_first) | with_role("edited", edited)
        return first, with_role("added", only_second) | with_role("edited", edited.values())

    @cached_property
    def differs(self) -> bool:
        first, second = ([(n.line, n.partition) for n in side.nodes] for side in (self.step.before, self.step.after))
        return first != second

    @property
    def address(self) -> Address:
        both_have_it = self.step.before.nodes and self.step.after.nodes
        return Address("change" if self.differs and both_have_it else "whole", self.id)


def _paired_rows(comparison: Comparison) -> Iterator[PairedRow]:
    first, second = (Timeline(trace).graphs for trace in comparison.traces)
    ids = map(str, itertools.count())
    for label in first | second:
        ours, theirs = ([row.step for row in graphs.get(label, [])] for graphs in (first, second))
        left = right = _NO_GRAPH
        for a, b in [(next(iter(ours), None), next(iter(theirs), None)), *aligned(ours[1:], theirs[1:])]:
            left, right = a.after if a else left, b.after if b else right
            own, row_id = next(filter(None, (b, a))), next(ids)
            sides = zip(comparison.names, (a, b), strict=True)
            error = " ".join(f"(in “{name}”) {step.error}" for name, step in sides if step and step.error)
            step = Step(label, own.stage, own.name, left, right, error=error, within=own.within)
            yield PairedRow(row_id, None, row_id, step, (a, b))


class ComparedScenes(Scenes):
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.rows = comparison, {row.id: row for row in _paired_rows(comparison)}
        first, second = comparison.traces
        timeline = Timeline(Trace(" → ".join(comparison.names), graphs=first.graphs + second.graphs))
        timeline.graphs = grouped((row.step.graph, row) for row in self.rows.values())
        super().__init__(timeline)

    @cached_property
    def _parting(self) -> PairedRow | None:
        """The row of `Comparison.first`, or the start of its graph if the two differ there already."""
        first = self.comparison.first
        if first is None:
            return None
        rows = [row for row in self.rows.values() if row.step.graph == first.graph]
        return rows[0] if rows[0].differs else next(row for row in rows if any(s is first for s in row.steps))

    def first_address(self) -> Address:
        return self._parting.address if self._parting else Address("summary")

    def outline(self, lab: LabRow | None = None) -> Outline:
        comparison, outline = self.comparison, super().outline()
        sizes = (sum(len(graph.nodes) for graph in trace.running_graphs().values()) for trace in comparison.traces)
        nodes = "{} → {} nodes in the final graphs".format(*sizes)
        outline["sizes"] = " · ".join(filter(None, (nodes, comparison.kernels_text)))
        if lost := comparison.lost:
            text = f"{len(lost)} {'pattern' if len(lost) == 1 else 'patterns'} rewrote less"
            outline["headline"] = Headline(text=text, tone="slow", setup=", ".join(lost))
        settings, patterns = comparison.settings, comparison.patterns.sort_values("change", kind="stable")
        changed = [(str(name), row["first"], row["second"]) for name, row in settings.iterrows()]
        rewrites = [(str(name), int(row["first"]), int(row["second"])) for name, row in patterns.iterrows()]
        outline["compared"] = Compared(names=comparison.names, settings=changed, rewrites=rewrites)
        for listed in outline["steps"]:
            self._describe(self.rows[listed["id"]], listed)
        return outline

    def _describe(self, row: PairedRow, listed: StepRow) -> None:
        sides = list(zip(self.comparison.names, row.steps, strict=True))
        remarks = ["the two part here"] if row is self._parting else []
        remarks += [f"not in “{name}”" for name, own in sides if own is None]
        remarks += [f"off in “{name}”" for name, own in sides if own and own.skipped]
        listed["summary"], listed["changed"] = ", ".join(remarks), row.address.view == "change"
        figure = "first ≠" if row is self._parting else "≠" if row.differs else "="
        listed["figure"] = "failed" if row.step.error else figure
        listed["notable"] = any(s.changed or s.skipped or s.error or s.name == CAPTURE for s in row.steps if s)

    def draft(self, address: Address) -> SceneDraft:
        views = {"change": self._graph, "whole": self._graph, "code": super().draft, "why": self._why}
        return views.get(address.view, self._summary)(address)

    def _graph(self, address: Address) -> SceneDraft:
        row, names = self.rows[self.timeline.row(address).id], self.comparison.names
        if address.view == "change" and row.address.view == "whole":
            address = row.address
        draft = super().draft(address)
        if not draft.panes:
            message = "The two graphs differ only in the names or the order of their nodes: see the Code tab."
            return replace(draft, message=message)
        key = (
            f"− is only in “{names[0]}”, + is only in “{names[1]}”, and ~ has other arguments. "
            "Nodes are paired by their op, type and module, and not by their names."
        )
        content = {**draft.content, "caption": "" if row.differs else "the same in both", "doc": key}
        # Without a row, the nodes get no links into one of the two runs.
        panes = [replace(pane, title=name, row=None) for pane, name in zip(draft.panes, names, strict=True)]
        shown = {name for box in panes[1].picture.boxes for name in box.nodes}
        pairs = [(first, second) for second, first in row.pairing.partners.items() if second in shown]
        return SceneDraft(draft.address, content, panes, pairs=pairs)

    def _why(self, address: Address) -> SceneDraft:
        changes = self.comparison.patterns.change
        if changes.empty:
            return SceneDraft(address, message="Each pattern rewrote as often in one run as in the other.")
        name = address.pattern if address.pattern in changes else str(changes.idxmin())
        address, side = replace(address, pattern=name), int(changes[name] < 0)
        heading = f"{name} rewrote less in “{self.comparison.names[side]}”."
        if name not in self.comparison.explanations:
            advice = f"It lacks the pattern, or was saved without explain=[{name!r}]."
            return SceneDraft(address, message=f"{heading} That trace holds no explanation of it. {advice}")
        draft = why.why(Timeline(self.comparison.traces[side]), address)
        panes = [replace(pane, row=None) for pane in draft.panes]
        return replace(draft, content={**draft.content, "heading": heading}, panes=panes)

    def _summary(self, _: Address) -> SceneDraft:
        comparison = self.comparison
        final = "The final graphs differ." if comparison.diff else "The final graphs are the same."
        cards = [Card(title=comparison.parting_text or NO_PARTING, notes=(final,))]
        for title, table in (
            ("Switches, settings and versions", comparison.settings),
            ("Rewrites", comparison.patterns),
            ("Ops in the final graphs", comparison.ops),
            *([("Kernels", comparison.kernels)] if comparison.kernels_text else []),
        ):
            shown = table.drop(columns="change", errors="ignore")
            rows = [list(map(str, row)) for row in shown.itertuples()]
            columns = ["", *shown.columns[:-2], *comparison.names]
            cards.append(Card(title=title, columns=columns, rows=rows, notes=() if rows else ("None differ.",)))
        return SceneDraft(Address("summary"), TimingContent(cards=cards, reproducer=None))
