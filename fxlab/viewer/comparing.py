"""What the viewer shows of a comparison: the graphs that each step left in the two runs, side by side."""

from dataclasses import replace
from typing import TypedDict

from fxlab.errors import FxlabError
from fxlab.trace.compare import Comparison
from fxlab.trace.diff import code_diff
from fxlab.trace.sites import Site
from fxlab.viewer.address import Address
from fxlab.viewer.paired_steps import PairedRow, PairedSteps
from fxlab.viewer.payloads import Scene
from fxlab.viewer.picture import Role
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.site_pictures import change_pictures
from fxlab.viewer.tabs import code, graph, why
from fxlab.viewer.tabs.base import PaneDraft, SceneDraft, by_name, clamped
from fxlab.viewer.timeline import Timeline, where


class Listing(TypedDict):
    title: str
    columns: list[str]
    rows: list[list[str]]


class SummaryContent(TypedDict):
    sentences: list[str]
    tables: list[Listing]


class ComparedScenes:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.steps = comparison, PairedSteps(comparison)
        self._timelines = [Timeline(trace) for trace in comparison.traces]

    def first_address(self) -> Address:
        return self.steps.parting.address if self.steps.parting else Address("summary")

    def render(self, address: Address) -> Scene:
        # No pane belongs to a step of this timeline, so the nodes get no links into one of the two runs.
        return Scenes(self._timelines[0]).finish(self.draft(address))[0]

    def draft(self, address: Address) -> SceneDraft:
        views = {"change": self._change, "whole": self._whole, "code": self._code, "why": self._why}
        try:
            return views.get(address.view, self._summary)(address)
        except FxlabError as error:
            return SceneDraft(address, message=str(error))

    def _change(self, address: Address) -> SceneDraft:
        row = self.steps.row(address)
        if not row.differs or row.lacks_a_graph:
            return self._whole(Address("whole", row.id))
        changes = row.pairing.changes
        if not changes:
            message = "The two graphs differ only in the names or the order of their nodes: see the Code tab."
            return SceneDraft(Address("change", row.id), message=message)
        number = clamped(address.number, len(changes))
        sites = changes[number].sites
        index = clamped(address.site, len(sites))
        site = sites[index]
        content = graph.GraphContent(
            changes=[f"{change.title} · ×{len(change.sites)}" for change in changes],
            sites=[where(site) for site in sites],
            doc=self._key(),
        )
        sides = zip(self.comparison.names, change_pictures(site), (site.before, site.after), strict=True)
        panes = [PaneDraft(name, picture, by_name(nodes)) for name, picture, nodes in sides]
        return SceneDraft(Address("change", row.id, number, index), content, panes, pairs=_pairs(row, site))

    def _key(self) -> str:
        first, second = self.comparison.names
        return (
            f"− is only in “{first}”, + is only in “{second}”, and ~ has other arguments. "
            "Nodes are paired by their op, type and module, and not by their names."
        )

    def _whole(self, address: Address) -> SceneDraft:
        row = self.steps.row(address)
        foldings = [timeline.folding(snapshot) for timeline, snapshot in zip(self._timelines, row.graphs, strict=True)]
        crumbs = graph.crumbs_to(foldings, address.scope)
        scope = crumbs[-1]["scope"] if crumbs else ""
        pages = max(folding.pages(scope) for folding in foldings)
        page = clamped(address.page, pages)
        panes = [
            PaneDraft(name, folding.picture(scope, page, roles), folding.snapshot.by_name)
            for name, folding, roles in zip(self.comparison.names, foldings, _roles(row), strict=True)
        ]
        shown = {name for box in panes[1].picture.boxes for name in box.nodes}
        pairs = [(first, second) for second, first in row.pairing.partners.items() if second in shown]
        caption = "" if row.differs else "the same in both"
        content = graph.GraphContent(caption=caption, crumbs=crumbs, pages=pages, doc=self._key())
        return SceneDraft(replace(address, scope=scope, page=page), content, panes, pairs=pairs)

    def _code(self, address: Address) -> SceneDraft:
        row = self.steps.row(address)
        diff = code_diff(*row.graphs)
        lines = code.shortened(diff or [f" {node.line}" for node in row.graphs[0].nodes])
        return SceneDraft(address, code.CodeContent(lines=lines, is_diff=bool(diff)))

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
        draft = why.TAB.views["why"](self._timelines[side], address)
        panes = [replace(pane, row=None) for pane in draft.panes]
        return replace(draft, content={**draft.content, "heading": heading}, panes=panes)

    def _summary(self, _: Address) -> SceneDraft:
        comparison = self.comparison
        tables = [
            Listing(
                title=title,
                columns=["", *lead, *comparison.names],
                rows=[list(map(str, row)) for row in table[[*lead, "first", "second"]].itertuples()],
            )
            for title, table, lead in (
                ("Switches, settings and versions", comparison.settings, ["kind"]),
                ("Rewrites", comparison.patterns, []),
                ("Ops in the final graphs", comparison.ops, []),
                *([("Kernels", comparison.kernels, [])] if comparison.kernels_text else []),
            )
        ]
        final = "The final graphs differ." if comparison.diff else "The final graphs are the same."
        parting = comparison.parting_text or "No step leaves the two with different graphs."
        return SceneDraft(Address("summary"), SummaryContent(sentences=[parting, final], tables=tables))


def _pairs(row: PairedRow, site: Site) -> list[tuple[str, str]]:
    partners = row.pairing.partners
    return [(partners[node.name], node.name) for node in site.after if node.name in partners]


def _roles(row: PairedRow) -> tuple[dict[str, Role], dict[str, Role]]:
    only_first, only_second, edited = row.pairing.touched
    first: dict[str, Role] = dict.fromkeys(only_first, "removed")
    second: dict[str, Role] = dict.fromkeys(only_second, "added")
    for ours, theirs in edited.items():
        first[ours] = second[theirs] = "edited"
    return first, second
