"""What the viewer shows at each address. The widget and the HTML file both get their scenes from here."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from fxlab.errors import FxlabError
from fxlab.trace.records import Node
from fxlab.viewer.drawing import draw
from fxlab.viewer.lineage import Lineage, node_details
from fxlab.viewer.outline import Outline, outline
from fxlab.viewer.payloads import Address, LabRow, NodeDetails, Pane, Scene, View
from fxlab.viewer.picture import Drawing
from fxlab.viewer.tabs import PaneDraft, SceneDraft, code, graph, kernels, timing, why
from fxlab.viewer.timeline import Timeline

_VIEWS: dict[View, Callable[[Timeline, Address], SceneDraft]] = {
    "change": graph.change,
    "whole": graph.whole,
    "kernels": kernels.kernels,
    "code": code.diff,
    "generated": code.generated,
    "backend": code.backend,
    "why": why.why,
    "timing": timing.timing,
}


class Scenes:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._lineages = {label: Lineage(timeline, label) for label in timeline.graphs}

    def outline(self, lab: LabRow | None = None) -> Outline:
        return outline(self.timeline, lab)

    def first_address(self) -> Address:
        if kernel_graph := self.timeline.telling_kernels():
            return kernel_graph.opening
        row = self.timeline.most_telling()
        return row.address if row else Address("timing")

    def every_address(self) -> Iterator[Address]:
        """All that clicks can lead to, except in steps that share another's pictures."""
        for addresses in (graph.addresses, kernels.addresses, code.addresses, why.addresses):
            yield from addresses(self.timeline)
        yield Address("timing")

    def draft(self, address: Address) -> SceneDraft:
        return _VIEWS[address.view](self.timeline, address)

    def render(self, *addresses: Address) -> list[Scene]:
        drafts = []
        for address in addresses:
            try:
                drafts.append(self.draft(address))
            except FxlabError as error:
                drafts.append(SceneDraft(address, message=str(error)))
        drawings = iter(draw([pane.picture for draft in drafts for pane in draft.panes]))
        panes = [[self._pane(pane, next(drawings)) for pane in draft.panes] for draft in drafts]
        return [
            Scene(address=each.address.to_json(), content=each.content, message=each.message, panes=p, pairs=each.pairs)
            for each, p in zip(drafts, panes, strict=True)
        ]

    def follow(self, address: Address, before: Timeline) -> Address:
        """What to show in place of `address`, now that a lab's trace is no longer `before`.

        From a change, the switch of another pattern leads to that one's nearest site. Otherwise stay as near as can be.
        """
        now = self.timeline
        was_on = {switch.name: switch.on for switch in before.trace.switches if switch.kind == "pattern"}
        flipped = [s for s in now.trace.switches if s.kind == "pattern" and s.on != was_on.get(s.name)]
        if address.view == "change" and address.pattern not in [switch.name for switch in flipped]:
            for switch in flipped:
                source = now if switch.on else before
                if switch.name in source.rewrites:
                    address, before = _nearest(source, switch.name, before, address), source
                    break
        return _same_place(address, before, now) or self.first_address()

    def _pane(self, pane: PaneDraft, drawing: Drawing) -> Pane:
        boxes = pane.picture.boxes
        # The details go with the picture, so that selecting a node needs no kernel.
        nodes = [pane.nodes[name] for box in boxes for name in box.nodes if name in pane.nodes]
        arrows = [(name,) for name in pane.picture.arrow_names.values()]
        return Pane(
            title=pane.title,
            body=drawing.body,
            width=drawing.width,
            height=drawing.height,
            boxes=[*arrows, *(box.nodes for box in boxes)],
            opens=[*(None for _ in arrows), *(box.opens for box in boxes)],
            nodes={node.name: self._details(node, pane) for node in nodes},
        )

    def _details(self, node: Node, pane: PaneDraft) -> NodeDetails:
        row = pane.row
        return self._lineages[row.step.graph].details(node, row, pane.side) if row else node_details(node, [])


def _nearest(timeline: Timeline, pattern: str, before: Timeline, address: Address) -> Address:
    """The pattern's site in the step of `address`, and in the same layer, as far as it has one."""
    key, found, sites = before.row(address).key, before.site_at(address), timeline.rewrites[pattern]
    here = {part for node in found[1].changed_nodes for part in enumerate(node.module.split("."))} if found else set()
    parts = {at: {p for n in site.changed_nodes for p in enumerate(n.module.split("."))} for at, site in sites.items()}
    return max(sites, key=lambda place: (timeline.row(place).key == key, len(here & parts[place])))


def _same_place(address: Address, before: Timeline, now: Timeline) -> Address | None:
    """If the step is gone: the first run of its pass in that graph, or else the nearest step before it."""
    if address.step not in before.rows:
        return None if address.step else address
    was_split, is_split = (any(rows[-1].is_partitioned for rows in each.graphs.values()) for each in (before, now))
    if was_split != is_split:
        return None
    row, ids = before.row(address), {row.key: row.id for row in now.rows.values()}
    rows = before.graphs[row.step.graph]
    nearest = sorted(rows[rows.index(row) :: -1], key=lambda other: other.step.name != row.step.name)
    return next((replace(address, step=ids[other.key]) for other in nearest if other.key in ids), None)
