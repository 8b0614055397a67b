"""What the viewer shows at each address. The widget and the HTML file both get their scenes from here."""

from collections.abc import Iterator

from fxlab.errors import FxlabError
from fxlab.viewer.address import Address
from fxlab.viewer.lineage import Lineage
from fxlab.viewer.payloads import Pane, Scene
from fxlab.viewer.svg import Drawing, draw
from fxlab.viewer.tabs import TABS
from fxlab.viewer.tabs.base import PaneDraft, SceneDraft
from fxlab.viewer.timeline import Timeline


class Scenes:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._lineage = Lineage(timeline)
        self._views = {view: build for tab in TABS for view, build in tab.views.items()}

    def first_address(self) -> Address:
        if kernels := self.timeline.telling_kernels():
            return kernels.opening
        row = self.timeline.most_telling()
        return row.address if row else Address("timing")

    def every_address(self) -> Iterator[Address]:
        """All that clicks can lead to, except in steps that share another's pictures."""
        return (address for tab in TABS for address in tab.addresses(self.timeline))

    def render(self, *addresses: Address) -> list[Scene]:
        return self.finish(*map(self._draft, addresses))

    def _draft(self, address: Address) -> SceneDraft:
        try:
            return self._views[address.view](self.timeline, address)
        except FxlabError as error:
            return SceneDraft(address, message=str(error))

    def finish(self, *drafts: SceneDraft) -> list[Scene]:
        drawings = iter(draw([pane.picture for draft in drafts for pane in draft.panes]))
        return [
            Scene(
                address=draft.address.to_json(),
                content=draft.content,
                message=draft.message,
                panes=[self._pane(pane, next(drawings)) for pane in draft.panes],
                pairs=draft.pairs,
            )
            for draft in drafts
        ]

    def _pane(self, pane: PaneDraft, drawing: Drawing) -> Pane:
        boxes = pane.picture.boxes
        # The details go with the picture, so that selecting a node needs no kernel.
        names = [name for box in boxes for name in box.nodes if name in pane.nodes]
        arrows = [(name,) for name in pane.picture.arrow_names.values()]
        return Pane(
            title=pane.title,
            body=drawing.body,
            width=drawing.width,
            height=drawing.height,
            boxes=[*arrows, *(box.nodes for box in boxes)],
            opens=[*(None for _ in arrows), *(box.opens for box in boxes)],
            nodes={name: self._lineage.details(pane.nodes[name], pane.row, pane.side) for name in names},
        )
