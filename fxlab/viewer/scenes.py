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
    "toggled": graph.change,  # `follow` makes this scene at the moment of a switch; later it is the step's change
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
        return self._finish(*drafts)

    def follow(self, address: Address, before: Timeline) -> Scene:
        """What to show in place of `address`, now that a lab's trace is no longer `before`.

        From a change, go to where a pattern's switch had its effect. Otherwise stay as near as can be.
        """
        now = self.timeline
        was_on = {switch.name: switch.on for switch in before.trace.switches if switch.kind == "pattern"}
        flipped = [s for s in now.trace.switches if s.kind == "pattern" and s.on != was_on.get(s.name)]
        for switch in flipped if address.view in ("change", "toggled") else []:
            if switch.on and (fired := now.first_rewrites.get(switch.name)):
                return self.render(fired)[0]
            if not switch.on and (draft := graph.switched_off(switch.name, before, now)):
                return self._finish(draft)[0]
        return self.render(_same_place(address, before, now) or self.first_address())[0]

    def _finish(self, *drafts: SceneDraft) -> list[Scene]:
        drawings = iter(draw([pane.picture for draft in drafts for pane in draft.panes]))
        panes = [[self._pane(pane, next(drawings)) for pane in draft.panes] for draft in drafts]
        return [
            Scene(address=each.address.to_json(), content=each.content, message=each.message, panes=p, pairs=each.pairs)
            for each, p in zip(drafts, panes, strict=True)
        ]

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


def _same_place(address: Address, before: Timeline, now: Timeline) -> Address | None:
    if address.step not in before.rows:
        return None if address.step else address
    was_split, is_split = (any(rows[-1].is_partitioned for rows in each.graphs.values()) for each in (before, now))
    if was_split != is_split:
        return None
    key = before.rows[address.step].key
    return next((replace(address, step=row.id) for row in now.rows.values() if row.key == key), None)
