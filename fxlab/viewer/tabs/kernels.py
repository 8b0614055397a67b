"""The Kernels tab: what runs a graph in the end, and why two kernels are not one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

from fxlab.trace.cost import format_bytes
from fxlab.trace.kernels import Boundary, costliest_kinds, count_text
from fxlab.trace.records import number
from fxlab.viewer.folding import Crumb
from fxlab.viewer.kernel_graph import KernelGraph, arrow_name
from fxlab.viewer.payloads import Address, Link
from fxlab.viewer.shading import by_share_of_time
from fxlab.viewer.tabs import PaneDraft, SceneDraft
from fxlab.viewer.tabs.graph import Legend, every_page, legend_of, nearest_page
from fxlab.viewer.timeline import Timeline

_MOST_BOUNDARIES = 8  # in one list


class BoundaryDetails(TypedDict):
    kernels: tuple[str, str]
    cause: str
    reason: str
    size: str
    can_force: bool
    link: Link  # to its arrow, or else to its later kernel


class KernelDetails(TypedDict):
    name: str
    facts: str
    sources: list[tuple[str, str]]  # a place in the model, and its line
    nodes: list[Link]
    code: str
    boundaries: list[BoundaryDetails]


class KernelsContent(TypedDict, total=False):
    graph: str
    caption: str
    crumbs: list[Crumb]
    pages: int
    legend: Legend | None
    kernels: dict[str, KernelDetails]
    arrows: dict[str, BoundaryDetails]
    costliest: list[BoundaryDetails]  # of the kernels on show


def kernels(timeline: Timeline, address: Address) -> SceneDraft:
    graphs = timeline.kernel_graphs
    graph = graphs.get(timeline.row(address).step.graph) if address.step else None
    if graph is None and graphs:
        slowest = (Address.from_json(link["address"]) for link in timeline.slowest_kernels)
        return kernels(timeline, next(slowest, next(iter(graphs.values())).opening))
    if graph is None:
        return SceneDraft(address, message="No code has been generated, so there are no kernels to show.")
    address, crumbs, pages = nearest_page([graph.folding], replace(address, step=graph.step))
    scope, page, times = address.scope, address.page, timeline.kernel_times
    shares = {key: number(times[name], "share") for key, name in graph.names.items() if name in times}
    shading = by_share_of_time(graph.schedule.graph, graph.folding.snapshot, shares) if shares else None
    picture = graph.picture(scope, page, shading)
    keys = [box.key for box in picture.boxes if len(box.nodes) == 1]
    own = [key for key in keys if graph.folding.places[key] == (scope, page)]
    arriving = [b for key in own for b in graph.boundaries[key] if graph.ends(b)[1] == key]
    costliest = costliest_kinds(graph.schedule, arriving if scope else graph.schedule.boundaries)
    content = KernelsContent(
        graph=graph.schedule.graph,
        caption=f"{count_text([graph.schedule])}, by {graph.schedule.made_by}",
        crumbs=crumbs,
        pages=pages,
        legend=legend_of(shading),
        kernels={key: _kernel(timeline, graph, key) for key in keys},
        arrows={arrow_name(*graph.ends(b)): _boundary(graph, b) for b in arriving if b.passes_value},
        costliest=[_boundary(graph, kind[0], len(kind)) for kind in costliest[:_MOST_BOUNDARIES]],
    )
    return SceneDraft(address, content, [PaneDraft("", picture, {})])


def _kernel(timeline: Timeline, graph: KernelGraph, key: str) -> KernelDetails:
    kernel, timed = graph.kernels[key], timeline.kernel_times.get(graph.names[key])
    traffic = f"reads {format_bytes(kernel.bytes_read)}, writes {format_bytes(kernel.bytes_written)}"
    facts = [f"loops {kernel.loops}" if kernel.loops else kernel.kind, traffic]
    if timed:
        facts.append(f"{number(timed, 'ms'):.3g} ms")
    if timed and timed["gb_s"]:
        speed, copy = (number(timed, column) for column in ("gb_s", "copy_gb_s"))
        facts.append(f"{speed:.3g} GB/s, where a copy reaches {copy:.3g}")
    members = graph.members(kernel)
    working = [node for node in members if node.kind != "view"] or members
    return KernelDetails(
        name=graph.names[key],
        facts="  ·  ".join(facts),
        sources=list(dict.fromkeys((node.where, node.source_text) for node in working if node.where)),
        nodes=[timeline.link_to(node.name, timeline.rows[graph.step], node.name) for node in members],
        code=kernel.code,
        boundaries=[_boundary(graph, boundary) for boundary in graph.boundaries[key][:_MOST_BOUNDARIES]],
    )


def _boundary(graph: KernelGraph, boundary: Boundary, times: int = 1) -> BoundaryDetails:
    first, second = graph.ends(boundary)
    places = graph.folding.places
    # A kernel inside a folded layer has no arrow of its own.
    has_arrow = boundary.passes_value and (places[first] == places[second] or not _is_inside(graph, first, second))
    text = f"{graph.names[first]} {'→' if boundary.passes_value else 'and'} {graph.names[second]}"
    return BoundaryDetails(
        kernels=(first, second),
        cause=boundary.cause,
        reason=boundary.reason,
        size=format_bytes(boundary.nbytes) + (f", in each of {times} places" if times > 1 else ""),
        can_force=boundary.can_force,
        link=graph.link(text, second, arrow_name(first, second) if has_arrow else ""),
    )


def _is_inside(graph: KernelGraph, key: str, other: str) -> bool:
    """Whether one kernel lies in a box of the scope that draws the other."""
    inner, outer = (graph.folding.places[each][0] for each in (key, other))
    return outer in ["", *(crumb["scope"] for crumb in graph.folding.scopes[inner])]


def addresses(timeline: Timeline) -> Iterator[Address]:
    if not timeline.kernel_graphs:
        yield Address("kernels")
    for graph in timeline.kernel_graphs.values():
        yield from every_page([graph.folding], Address("kernels", graph.step))
