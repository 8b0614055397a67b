"""Following a node across steps: what it came from, and what it became. Each link selects the nodes that it names."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from fxlab.trace.activations import Activation
from fxlab.trace.cost import format_bytes
from fxlab.trace.records import Node
from fxlab.trace.sites import Site, is_other_op
from fxlab.viewer.address import Address
from fxlab.viewer.payloads import Link, NodeDetails
from fxlab.viewer.timeline import Row, Timeline

Side = Literal["before", "after"]
_Event = Literal["removed", "added", "edited"]
_BEFORE, _AFTER = 0, 1  # the panes of a change
_MOST_NAMES = 3


class _Life(NamedTuple):
    """A name means one node only between the step that made it and the one that ended it."""

    made: Row | None
    ended: Row | None


class Lineage:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._around: dict[Row, tuple[list[Row], list[Row]]] = {}
        self._sites: dict[Row, dict[tuple[_Event, str], tuple[Address, Site]]] = {}
        self._details: dict[tuple[str, _Life, Node], NodeDetails] = {}

    def details(self, node: Node, row: Row | None, side: Side) -> NodeDetails:
        """Of a node on one side of a step, or made and replaced within it. Without a step it has no story."""
        if row is None:
            return _details(node, [])
        life = self._life(node.name, row, side)
        key = (row.step.graph, life, node)
        if key not in self._details:
            story = self._story(row.step.graph, node.name, life) + self._fate(row.step.graph, node, life)
            self._details[key] = _details(node, story)
        return self._details[key]

    def _life(self, name: str, row: Row, side: Side) -> _Life:
        if row not in self._around:
            rows = self._timeline.graphs[row.step.graph]
            index = rows.index(row)
            earlier, later = reversed(rows[:index]), rows[index + 1 :]
            self._around[row] = [r for r in earlier if r.step.changed], [r for r in later if r.step.changed]
        earlier_rows, later_rows = self._around[row]
        if side == "after" or not row.step.retraced:
            earlier_rows = [row, *earlier_rows]
        if side == "before" or not row.step.retraced:
            later_rows = [row, *later_rows]
        made = next((r for r in earlier_rows if r.step.retraced or name not in r.step.before.by_name), None)
        ended = next((r for r in later_rows if r.step.retraced or name not in r.step.after.by_name), None)
        return _Life(made, ended)

    def _story(self, graph: str, name: str, life: _Life) -> list[Link]:
        rows = self._timeline.graphs[graph]
        first = rows.index(life.made) + 1 if life.made else 0
        last = rows.index(life.ended) if life.ended else len(rows)
        events: list[tuple[Row | None, _Event]] = [(life.made, "added")]
        events += [(row, "edited") for row in rows[first:last] if _edits(row, name)]
        events.append((life.ended, "removed"))
        found = [(row, event, self._sites_of(row).get((event, name))) for row, event in events if row]
        return [_link(name, row, event, *place) for row, event, place in found if place]

    def _fate(self, graph: str, node: Node, life: _Life) -> list[Link]:
        """The kernels that a node ends up in, and the backward nodes that need it."""
        kernels, links = self._timeline.kernel_graphs.get(graph), []
        if kernels and life.ended is None:
            keys = kernels.of_node.get(node.name, [])[:_MOST_NAMES]
            links += [kernels.link(f"runs in {kernels.names[key]}", key) for key in keys]
        item = self._activations.get((graph, node.name))
        if item and item.needed_by and item.partitioned.by_name.get(node.name) == node:
            links.append(self._need(item))
        return links

    @cached_property
    def _activations(self) -> dict[tuple[str, str], Activation]:
        return {(item.forward, item.node.name): item for item in reversed(self._timeline.activations)}

    def _need(self, item: Activation) -> Link:
        reader, rows = item.needed_by[0], self._timeline.graphs[item.backward]
        row = next(row for row in rows if row.step.after.by_name.get(reader.name) == reader)
        scope, page = self._timeline.folding(row.step.after).places[reader.name]
        what = "recomputed" if item.is_recomputed else f"{format_bytes(item.saved_bytes)} saved"
        address = Address("whole", row.id, scope=scope, page=page)
        text = f"{what} for the backward pass's {reader.name}"
        return Link(text=text, address=address.to_json(), picks=[(-1, reader.name)])

    def _sites_of(self, row: Row) -> dict[tuple[_Event, str], tuple[Address, Site]]:
        if row not in self._sites:
            sites = self._sites[row] = {}
            for number, change in enumerate(row.changes):
                for index, site in enumerate(change.sites):
                    place = (Address("change", row.id, number, index), site)
                    sites.update({("removed", node.name): place for node in site.removed})
                    sites.update({("added", node.name): place for node in site.added})
                    sites.update({("edited", node.name): place for node, _ in site.edits})
        return self._sites[row]


def _edits(row: Row, name: str) -> bool:
    old, new = row.step.before.by_name.get(name), row.step.after.by_name.get(name)
    return old is not None and new is not None and is_other_op(old, new)


def _link(name: str, row: Row, event: _Event, address: Address, site: Site) -> Link:
    by = site.pattern or row.step.name
    # Of a cluster that a plain pass changed, we cannot say which node became which.
    is_paired = site.retraced or site.rewrite is not None
    others: Sequence[Node] = ()
    if event == "edited":
        text = f"edited by {by}"
    elif event == "added":
        others = site.removed if is_paired else ()
        text = f"{'traced' if site.retraced else 'made'} by {by} from" if others else f"added by {by}"
    else:
        others = (site.added or site.stand_ins) if is_paired else ()
        replaced = f"traced by {by} into" if site.retraced else f"replaced by {by} with"
        text = replaced if others else f"removed by {by}"
    if site.retraced and not others:
        text = f"{'first' if event == 'added' else 'last'} seen in {by}"
    names = [node.name for node in others if node.kind != "view"] or [node.name for node in others]
    if names:
        text += f" {', '.join(names[:_MOST_NAMES])}"
    if len(names) > _MOST_NAMES:
        text += f" and {len(names) - _MOST_NAMES} more"
    own, opposite = (_BEFORE, _AFTER) if event == "removed" else (_AFTER, _BEFORE)
    picks = [(own, name), *((opposite, other) for other in names[:_MOST_NAMES])]
    return Link(text=text, address=address.to_json(), picks=picks)


def _details(node: Node, story: list[Link]) -> NodeDetails:
    caller = f"called from {node.callers[0]}" if node.callers else ""
    facts = (node.type, node.module, node.partition, node.model_name, node.transfer, node.note, caller)
    return NodeDetails(
        call="" if node.op == "placeholder" else f"{node.target}({node.args})",
        facts="  ·  ".join(filter(None, facts)),
        source=node.source,
        source_text=node.source_text,
        story=story,
    )
