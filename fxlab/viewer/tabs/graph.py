"""The Graph tab: one change at a time, or the whole graph folded by module."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

from fxlab.trace.cost import worsening
from fxlab.trace.diff import moved
from fxlab.trace.records import by_name
from fxlab.trace.sites import Site
from fxlab.viewer.folding import Crumb, Folding
from fxlab.viewer.payloads import Address, Link, Written, file_and_line
from fxlab.viewer.shading import Shading
from fxlab.viewer.site_pictures import change_pictures, figures, unfused
from fxlab.viewer.tabs import PaneDraft, SceneDraft, clamped
from fxlab.viewer.timeline import AFTER, BEFORE, Row, Timeline

NO_SHADING = "none"


class Legend(TypedDict):
    name: str
    meaning: str
    stops: list[tuple[float, str]]  # opacity and label


class GraphContent(TypedDict, total=False):
    caption: str
    legend: Legend | None
    # Of a change:
    changes: list[str]
    sites: list[str]
    doc: str
    written: Written | None
    whole: Link | None  # to the site in the whole graph
    # Of the whole graph:
    crumbs: list[Crumb]
    pages: int
    shadings: list[str]


def legend_of(shading: Shading | None) -> Legend | None:
    if shading is None:
        return None
    shades = (shading.shade({"": value}) for value in shading.stops)
    return Legend(name=shading.name, meaning=shading.meaning, stops=[(each.opacity, each.label) for each in shades])


def change(timeline: Timeline, address: Address) -> SceneDraft:
    row = timeline.row(address)
    found = timeline.site_at(address) or timeline.site_at(replace(address, pattern=""))
    if found is None and row.step.changed:
        return SceneDraft(Address("change", row.id), message=_why_no_changes(row))
    if found is None:  # a switch has emptied the step. The address keeps the site, for when it is set back.
        return whole(timeline, address, caption=f"{row.step.name} changed nothing")
    address, site, is_undone = found
    if is_undone:
        return _undone(timeline, address, site)
    shading = next((shading for shading in timeline.shadings_of(row).values() if shading.name == "error"), None)
    before, after = change_pictures(site, shading)
    switches = (switch for switch in timeline.trace.switches if (switch.kind, switch.name) == ("pattern", site.pattern))
    source = file_and_line(site.rewrite.source) if site.rewrite else ""
    kernels = timeline.kernels_of(row, site)
    is_worse = site.rewrite is not None and worsening(row.step, site.rewrite)
    content = GraphContent(
        changes=row.change_titles,
        sites=row.site_titles[address.number],
        caption=" · ".join(filter(None, ("⚠ worse by count" if is_worse else "", figures(site, kernels), source))),
        doc=next((switch.doc for switch in switches), "") if site.pattern else "",
        legend=legend_of(shading),
        written=timeline.added.get((site.pattern, site.rewrite.source)) if site.rewrite else None,
        whole=_in_the_whole(timeline, row, site),
    )
    panes = [
        PaneDraft("before", before, by_name(site.before), row, BEFORE),
        PaneDraft("after", after, by_name(site.after), row, AFTER),
    ]
    pairs = [(old.name, new.name) for old in site.removed for new in site.added] if site.retraced else None
    return SceneDraft(address, content, panes, pairs=pairs)


def _why_no_changes(row: Row) -> str:
    step = row.step
    if step.retraced:
        return (
            f"{step.name} traced the graph anew, and the trace does not say which node came from which. "
            "The whole graph shows both."
        )
    if count := len(moved(step.before, step.after)):
        return f"{step.name} only moved {count} nodes: see the whole graph, or the Code tab."
    return f"{step.name} changed only the nodes' metadata."


def _undone(timeline: Timeline, address: Address, site: Site) -> SceneDraft:
    """The place where a pattern had fired: as it was with the pattern, and as it is now."""
    row, name = timeline.row(address), site.pattern
    panes = [
        PaneDraft(f"when {name} last fired", change_pictures(site)[1], by_name(site.after)),
        PaneDraft("now, without it", unfused(site, row.step), row.step.after.by_name, row),
    ]
    is_off = any((each.kind, each.name, each.on) == ("pattern", name, False) for each in timeline.trace.switches)
    content = GraphContent(
        sites=timeline.earlier[row.key, name].site_titles[address.number],
        caption=f"{name} is off" if is_off else f"{name} no longer fires here",
        whole=_in_the_whole(timeline, row, site),
    )
    return SceneDraft(address, content, panes, pairs=[])


def _in_the_whole(timeline: Timeline, row: Row, site: Site) -> Link | None:
    nodes = sorted([*site.added, *site.changed_nodes], key=lambda node: node.kind != "compute")
    for node, side in itertools.product(nodes, (AFTER, BEFORE)):
        twin = (row.step.after if side else row.step.before).by_name.get(node.name)
        if twin and (twin.target, twin.module) == (node.target, node.module):
            return timeline.link_to("", row, node.name, side)
    return None


def _foldings(timeline: Timeline, row: Row, shading: Shading | None) -> list[Folding]:
    sides = (row.step.before, row.step.after) if row.has_two_sides and shading is None else (row.step.after,)
    return [timeline.folding(snapshot) for snapshot in sides]


def nearest_page(foldings: list[Folding], address: Address) -> tuple[Address, list[Crumb], int]:
    """The nearest scope and page that these graphs have, the way in to it, and its number of pages."""
    scope = address.scope
    while not (ways_in := [folding.scopes[scope] for folding in reversed(foldings) if scope in folding.scopes]):
        scope = scope.rpartition(".")[0]
    crumbs = max(ways_in, key=lambda way: sum(len(crumb["layers"]) for crumb in way))  # a step may make layers differ
    pages = max(folding.pages(scope) for folding in foldings)
    return replace(address, scope=scope, page=clamped(address.page, pages)), crumbs, pages


def every_page(foldings: list[Folding], address: Address) -> Iterator[Address]:
    for scope in dict.fromkeys(scope for folding in foldings for scope in folding.scopes):
        for page in range(max(folding.pages(scope) for folding in foldings)):
            yield replace(address, scope=scope, page=page)


def whole(timeline: Timeline, address: Address, caption: str = "") -> SceneDraft:
    row = timeline.row(address)
    shadings = timeline.shadings_of(row)
    shading = None if address.shading == NO_SHADING else shadings.get(address.shading, shadings.get(""))
    foldings = _foldings(timeline, row, shading)
    address, crumbs, pages = nearest_page(foldings, address)
    titles = {BEFORE: "before", AFTER: "after"} if len(foldings) == 2 else {AFTER: ""}
    panes = []
    for (side, title), folding in zip(titles.items(), foldings, strict=True):
        picture = folding.picture(address.scope, address.page, row.roles[side] if title else None, shading)
        panes.append(PaneDraft(title, picture, folding.snapshot.by_name, row, side))
    if len(panes) == 2 and row.step.retraced:
        caption = "traced anew: the same name on both sides need not be the same node"
    names = [shading.name for shading in shadings.values()]
    content = GraphContent(caption=caption, crumbs=crumbs, pages=pages, shadings=names, legend=legend_of(shading))
    return SceneDraft(address, content, panes, pairs=[] if row.step.retraced else None)


def addresses(timeline: Timeline) -> Iterator[Address]:
    for row in timeline.distinct_rows():
        if row.step.changed:
            yield from row.sites or [Address("change", row.id)]
        shadings = timeline.shadings_of(row)
        for name in [*shadings, NO_SHADING] if shadings else [""]:
            yield from every_page(_foldings(timeline, row, shadings.get(name)), Address("whole", row.id, shading=name))
