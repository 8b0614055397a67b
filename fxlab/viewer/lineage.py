"""Following a node across steps: what it came from, and what it became. Each link selects the nodes that it names."""

import bisect
from collections.abc import Sequence

from fxlab.trace.activations import Activation
from fxlab.trace.cost import format_bytes
from fxlab.trace.records import Node
from fxlab.trace.sites import is_other_op
from fxlab.viewer.payloads import Address, Link, NodeDetails
from fxlab.viewer.timeline import AFTER, BEFORE, Event, Row, Timeline

_MOST_NAMES = 3


class Lineage:
    """The lives of one graph's nodes. A name means one node only between the steps that made and ended it."""

    def __init__(self, timeline: Timeline, graph: str) -> None:
        self._timeline, self._graph = timeline, graph
        self._rows = [row for row in timeline.graphs[graph] if row.step.changed]
        self._activations = {item.node.name: item for item in reversed(timeline.activations) if item.forward == graph}
        # The last step of the graph that this was cut from. Where no joint graph is kept, the forward one stands in.
        saving = {id(item.partitioned) for item in timeline.activations if item.backward == graph}
        forward = [row for row in timeline.rows.values() if id(row.step.after) in saving][:1]
        self._whole = timeline.graphs.get(timeline.parents.get(graph, ""), forward)[-1:]
        self._parts = [rows[0] for label, rows in timeline.graphs.items() if timeline.parents.get(label) == graph]
        self._details: dict[tuple[Node, int, int], NodeDetails] = {}  # one object for all the scenes of a page

    def details(self, node: Node, row: Row, side: int) -> NodeDetails:
        """Of a node on one side of a step, or made and replaced within it."""
        made, ended = self._life(node.name, row, side)
        if (node, made, ended) not in self._details:
            story = self._story(node.name, made, ended) + self._fate(node, is_final=ended == len(self._rows))
            earlier = self._across_split(node, self._whole, "comes from") if made < 0 else []
            later = self._across_split(node, self._parts, "goes on in") if ended == len(self._rows) else []
            self._details[node, made, ended] = node_details(node, earlier + story + later)
        return self._details[node, made, ended]

    def _life(self, name: str, row: Row, side: int) -> tuple[int, int]:
        """The places in `_rows` of the steps that made and ended a node. They lie outside it where there is none."""
        rows = self._rows
        ended = bisect.bisect_left(rows, row.number or 0, key=lambda other: other.number or 0)
        made = ended - (row not in rows)
        if row in rows and row.step.retraced:  # the node is on one of its sides only
            made, ended = made - (side == BEFORE), ended + (side == AFTER)
        while made >= 0 and not rows[made].step.retraced and name in rows[made].step.before.by_name:
            made -= 1
        while ended < len(rows) and not rows[ended].step.retraced and name in rows[ended].step.after.by_name:
            ended += 1
        return made, ended

    def _story(self, name: str, made: int, ended: int) -> list[Link]:
        events: list[tuple[Row, Event]] = [(self._rows[made], "added")] if made >= 0 else []
        events += [(row, "edited") for row in self._rows[made + 1 : ended] if _edits(row, name)]
        events += [(row, "removed") for row in self._rows[ended : ended + 1]]
        places = [(row, event, row.events.get((event, name))) for row, event in events]
        return [_link(name, row, event, address) for row, event, address in places if address]

    def _fate(self, node: Node, is_final: bool) -> list[Link]:
        """The kernels that a node ends up in, and the backward nodes that need it."""
        kernels, links = self._timeline.kernel_graphs.get(self._graph), []
        if kernels and is_final:
            keys = kernels.of_node.get(node.name, [])[:_MOST_NAMES]
            links += [kernels.link(f"runs in {kernels.names[key]}", key) for key in keys]
        item = self._activations.get(node.name)
        if item and item.needed_by and item.partitioned.by_name.get(node.name) == node:
            links.append(self._need(item))
        return links

    def _across_split(self, node: Node, rows: list[Row], words: str) -> list[Link]:
        """The partitioner keeps a node's name. A value that it saves is an input of the backward graph."""
        twins = [(row, row.step.after.by_name.get(node.name)) for row in rows if node.op != "output"]
        same = [row for row, twin in twins if twin and twin.type == node.type]
        return [self._timeline.link_to(f"{words} {row.step.graph}", row, node.name) for row in same]

    def _need(self, item: Activation) -> Link:
        reader, rows = item.needed_by[0], self._timeline.graphs[item.backward]
        row = next(row for row in rows if row.step.after.by_name.get(reader.name) == reader)
        what = "recomputed" if item.is_recomputed else f"{format_bytes(item.saved_bytes)} saved"
        return self._timeline.link_to(f"{what} for the backward pass's {reader.name}", row, reader.name)


def _edits(row: Row, name: str) -> bool:
    old, new = row.step.before.by_name.get(name), row.step.after.by_name.get(name)
    return old is not None and new is not None and is_other_op(old, new)


def _link(name: str, row: Row, event: Event, address: Address) -> Link:
    site = row.sites[address]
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
    own, opposite = (BEFORE, AFTER) if event == "removed" else (AFTER, BEFORE)
    return address.link(text, [(own, name), *((opposite, other) for other in names[:_MOST_NAMES])])


def node_details(node: Node, story: list[Link]) -> NodeDetails:
    caller = f"called from {node.callers[0]}" if node.callers else ""
    facts = (node.type, node.module, node.partition, node.model_name, node.transfer, node.note, caller)
    call, text = "" if node.op == "placeholder" else f"{node.target}({node.args})", "  ·  ".join(filter(None, facts))
    return NodeDetails(call=call, facts=text, source=node.source, source_text=node.source_text, story=story)
