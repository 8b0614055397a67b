"""A trace as the viewer reads it: its steps graph by graph, and what has been worked out about each."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from fxlab.errors import UsageError
from fxlab.trace.activations import Activation, activations_of
from fxlab.trace.cost import INDUCTORS_STAGES
from fxlab.trace.diff import Change, changes, moved, rewrite_changes
from fxlab.trace.kernels import with_names
from fxlab.trace.records import CAPTURE, Record, Snapshot, Step, current, grouped, number
from fxlab.trace.sites import Site, touched
from fxlab.trace.trace import Trace
from fxlab.viewer.folding import Folding
from fxlab.viewer.kernel_graph import KernelGraph
from fxlab.viewer.payloads import Address, Link, Written
from fxlab.viewer.picture import Roles, with_role
from fxlab.viewer.shading import Shading, by_error, by_saved_bytes, by_time

BEFORE, AFTER = 0, 1  # the sides of a step, and the panes of a change
Event = Literal["removed", "added", "edited"]


@dataclass(frozen=True, eq=False)
class Row:
    """A step as the sidebar lists it. Each graph starts with one for the graph as it was captured."""

    id: str  # the step's index in `trace.steps`; "before-N" for a graph as it entered its first step
    number: int | None
    key: str  # the same for this step under other switches
    step: Step

    @cached_property
    def rewrites(self) -> list[Change]:
        return rewrite_changes(self.step)

    @cached_property
    def changes(self) -> list[Change]:
        return changes(self.step, self.rewrites)

    def sites_of(self, first_changes: list[Change]) -> dict[Address, Site]:
        places = ((number, *place) for number, change in enumerate(first_changes) for place in enumerate(change.sites))
        return {Address("change", self.id, number, index, pattern=site.pattern): site for number, index, site in places}

    @cached_property
    def sites(self) -> dict[Address, Site]:
        return self.sites_of(self.changes)

    def nearest_site(self, address: Address) -> Address | None:
        """Among those of the address's pattern, if it names one."""
        own = [address] if address in self.sites else [a for a in self.sites if address.pattern in ("", a.pattern)]
        return min(own, key=lambda a: (abs(a.number - address.number), abs(a.site - address.site)), default=None)

    @cached_property
    def events(self) -> dict[tuple[Event, str], Address]:
        """The site at which each node, by its name, was removed, added or edited."""
        events: dict[tuple[Event, str], Address] = {}
        for address, site in self.sites.items():
            events.update({("removed", node.name): address for node in site.removed})
            events.update({("added", node.name): address for node in site.added})
            events.update({("edited", node.name): address for node, _ in site.edits})
        return events

    @cached_property
    def change_titles(self) -> list[str]:
        return [f"{change.title} · ×{len(change.sites)}" for change in self.changes]

    @cached_property
    def site_titles(self) -> list[list[str]]:
        """For each change, where each of its sites is: its module, or else its last node."""
        last = {id(site): node.name for site in self.sites.values() for node in site.changed_nodes}
        return [[s.module.removeprefix("model.") or last.get(id(s), "") for s in each.sites] for each in self.changes]

    @cached_property
    def roles(self) -> tuple[Roles, Roles]:
        """How to mark the nodes of the whole graph, before and after."""
        if self.step.retraced:
            return {}, {}
        removed, added, edited = touched(self.step.before, self.step.after)
        both = with_role("edited", edited)
        if not (removed or added or edited):
            both = with_role("moved", moved(self.step.before, self.step.after))
        return both | with_role("removed", removed), both | with_role("added", added)

    @cached_property
    def is_partitioned(self) -> bool:
        return any(node.partition for node in self.step.after.nodes)

    @property
    def has_two_sides(self) -> bool:
        """Whether the whole graph is shown before and after. A partitioned graph says more alone."""
        return self.step.changed and not self.is_partitioned

    @property
    def address(self) -> Address:
        """The view that the step opens on."""
        return Address("change" if self.has_two_sides else "whole", self.id)


def _is_inductors_own(step: Step) -> bool:
    is_in_hook = any("custom" in name for name in (*step.within, step.name))
    has_users_pattern = any(not rewrite.source.startswith("torch/") for rewrite in step.rewrites)
    return step.stage in INDUCTORS_STAGES and not is_in_hook and not has_users_pattern


@dataclass
class LabOutputs:
    """What the workbench had a lab make. None of it is in the trace, and it is dropped when a switch changes."""

    code: dict[str, str] | None = None
    reproducer: tuple[str, str] | None = None  # its path and its text
    repairs: dict[Address, Written] = field(default_factory=dict)  # by miss, where no lab could add them


@dataclass(eq=False)
class Timeline:
    trace: Trace
    outputs: LabOutputs = field(default_factory=LabOutputs)
    backend_code: Callable[[], str] | None = None  # a lab has it, and a trace alone does not
    # What the workbench wrote and added to the lab, by name and source: a cell may add another under that name.
    added: dict[tuple[str, str], Written] = field(default_factory=dict)
    # For a step's key and a pattern, that step as it was under the last switches with which the pattern fired there.
    earlier: dict[tuple[str, str], Row] = field(default_factory=dict)
    _foldings: dict[int, Folding] = field(default_factory=dict)

    @cached_property
    def graphs(self) -> dict[str, list[Row]]:
        """A backward graph follows its forward graph, however much later it was compiled."""
        graphs: dict[str, list[Row]] = {}
        seen = Counter[str]()
        for index, step in enumerate(self.trace.steps):
            rows = graphs.setdefault(step.graph, [])
            if not rows and (step.name != CAPTURE or step.changed):
                start = Step(step.graph, step.stage, CAPTURE, step.before, step.before)
                rows.append(Row(f"before-{index}", None, step.graph, start))
            key = f"{step.graph}/{step.name}"
            seen[key] += 1
            rows.append(Row(str(index), index, f"{key}/{seen[key]}", step))
        families = grouped((self.parents.get(label, label), label) for label in graphs)
        return {label: graphs[label] for family in families.values() for label in family}

    @cached_property
    def parents(self) -> dict[str, str]:
        """For each graph that was cut from another, that one's label."""
        return {graph.label: graph.part_of for graph in self.trace.graphs if graph.part_of}

    @cached_property
    def rows(self) -> dict[str, Row]:
        return {row.id: row for rows in self.graphs.values() for row in rows}

    def row(self, address: Address) -> Row:
        if address.step not in self.rows:
            raise UsageError(f"This trace has no step {address.step}. Choose one on the left.")
        return self.rows[address.step]

    @cached_property
    def alike(self) -> dict[str, Row]:
        """For each row's id, the first row with the same pictures: steps that leave one graph as it is share them."""
        first: dict[tuple[str, int], Row] = {}
        return {
            row.id: row if row.step.changed else first.setdefault((row.step.graph, id(row.step.after)), row)
            for row in self.rows.values()
        }

    def retrace_after(self, row: Row) -> Step | None:
        """The next step that traces the row's graph anew. After it, the row's names mean other nodes."""
        rows = self.graphs[row.step.graph]
        return next((later.step for later in rows[rows.index(row) + 1 :] if later.step.retraced), None)

    def distinct_rows(self) -> list[Row]:
        return list(dict.fromkeys(self.alike.values()))

    @cached_property
    def rewrites(self) -> dict[str, dict[Address, Site]]:
        """For each pattern that fired, its sites."""
        sites = (item for row in self.rows.values() for item in row.sites_of(row.rewrites).items())
        return {name: dict(own) for name, own in grouped((item[1].pattern, item) for item in sites).items()}

    def site_at(self, address: Address) -> tuple[Address, Site, bool] | None:
        """The nearest site, and whether it is from `earlier`, whose names hold only if the step got the same graph."""
        row = self.row(address)
        for source in (row, self.earlier.get((row.key, address.pattern))):
            if source and source.step.before == row.step.before and (found := source.nearest_site(address)):
                return replace(found, step=row.id), source.sites[found], source is not row
        return None

    def link_to(self, text: str, row: Row, name: str, side: int = AFTER) -> Link:
        """To a node in the whole graph."""
        scope, page = self.folding(row.step.after if side else row.step.before).places[name]
        return Address("whole", row.id, scope=scope, page=page).link(text, [(-side, name)])

    def folding(self, snapshot: Snapshot) -> Folding:
        if id(snapshot) not in self._foldings:
            self._foldings[id(snapshot)] = Folding(snapshot)
        return self._foldings[id(snapshot)]

    @cached_property
    def activations(self) -> list[Activation]:
        return activations_of(self.trace.steps, self.trace.graphs)

    @cached_property
    def kernel_graphs(self) -> dict[str, KernelGraph]:
        """For each graph that has kernels."""
        last = {label: self.alike[rows[-1].id] for label, rows in self.graphs.items()}
        shown = ((each, names, last.get(each.graph)) for each, names in with_names(self.trace.schedules) if names)
        return {each.graph: KernelGraph(each, names, row.step.after, row.id) for each, names, row in shown if row}

    @cached_property
    def kernel_times(self) -> dict[str, Record]:
        """By the kernel's name, if they were timed."""
        measured = current(self.trace.measurements, "kernels")
        return {str(row["kernel"]): row for row in measured.records() if number(row, "ms") > 0} if measured else {}

    @cached_property
    def slowest_kernels(self) -> list[Link]:
        links = {name: each.link(name, key) for each in self.kernel_graphs.values() for key, name in each.names.items()}
        ranked = sorted(self.kernel_times.items(), key=lambda item: -number(item[1], "ms"))
        texts = {name: f"{number(row, 'share'):.1%} · {number(row, 'ms'):.3g} ms · {name}" for name, row in ranked}
        return [links[name] | {"text": text} for name, text in texts.items() if name in links]

    def kernels_of(self, row: Row, site: Site) -> list[str] | None:
        """The kernels that hold a change's new nodes. It is None where each op is a kernel."""
        graph = self.kernel_graphs.get(row.step.graph)
        if graph is None or graph.schedule.made_by != "inductor":
            return [] if row.step.stage in INDUCTORS_STAGES else None
        if self.retrace_after(row):
            return []
        new = [*site.added, *(node for _, node in site.edits)]
        keys = (key for node in new if node.kind != "view" for key in graph.of_node.get(node.name, ()))
        return [graph.names[key] for key in dict.fromkeys(keys)]

    def telling_kernels(self) -> KernelGraph | None:
        """The largest graph's, if Inductor made them, nothing failed, and only torch's own code changed a graph."""
        if any(step.error or (step.changed and not _is_inductors_own(step)) for step in self.trace.steps):
            return None
        graphs = [graph for graph in self.kernel_graphs.values() if graph.schedule.made_by == "inductor"]
        forward = [graph for graph in graphs if " backward" not in graph.schedule.graph]
        return max(forward or graphs, key=lambda graph: len(graph.keys), default=None)

    @cached_property
    def _shadings(self) -> list[Shading]:
        """The most urgent first."""
        return [*by_error(self.trace), *by_time(self.trace), *by_saved_bytes(self.activations)]

    def shadings_of(self, row: Row) -> dict[str, Shading]:
        """Each under its name in an address, which is empty for the most urgent."""
        own = [s for s in self._shadings if s.label == row.step.graph and s.snapshot is row.step.after]
        return {shading.name if index else "": shading for index, shading in enumerate(own)}

    def shaded_by(self, name: str) -> Iterator[tuple[Address, Shading]]:
        """The whole graphs that have this shading, each at the step that made it."""
        for row in self.distinct_rows():
            for key, shading in self.shadings_of(row).items():
                if shading.name == name and (row.step.changed or row is self.graphs[row.step.graph][0]):
                    yield Address("whole", row.id, shading=key), shading

    def most_telling(self) -> Row | None:
        """The step to open on: a failure, the largest rewrite, or else the largest change. Inductor's own come last."""

        def interest(row: Row) -> tuple[int, ...]:
            step = row.step
            largest = max((change.weight for change in row.rewrites), default=0)
            size = abs(len(step.after.nodes) - len(step.before.nodes))
            is_users = step.changed and not _is_inductors_own(step)
            first = (bool(step.error), step.changed and row.is_partitioned, is_users)
            return *first, largest, step.changed, not step.retraced, size

        return max(self.rows.values(), key=interest, default=None)
