"""Pictures of one site: a change before and after, or a pattern beside the place where it missed."""

from collections.abc import Collection
from dataclasses import replace

from fxlab.trace.cost import format_bytes, predicted
from fxlab.trace.explanation import Miss
from fxlab.trace.records import Node, Rewrite, Step, with_inputs_named
from fxlab.viewer.picture import Picture, draw_nodes

_IN_THE_ARGUMENTS = ("constant", "operand_order", "arguments")


def change_pictures(site: Rewrite) -> tuple[Picture, Picture]:
    removed, added = ({node.name for node in nodes} for nodes in (site.removed, site.added))
    after = {node.name: node for node in site.after}
    kept = [node for node in site.before if node.name in after]
    edited = {node.name for node in kept if node.name in site.matched and not node.computes_as(after[node.name])}
    context = {node.name for node in kept} - edited - set(site.matched)
    pictures = []
    for nodes, names, role in ((site.before, removed, "removed"), (site.after, added, "added")):
        # Context that touches nothing on this side would only float about.
        core = [node for node in nodes if node.name not in context]
        near = {name for node in core for name in (node.name, *node.inputs)}
        shown = [node for node in nodes if not core or node.name in near or near.difference(context) & set(node.inputs)]
        roles = dict.fromkeys(edited, "edited") | dict.fromkeys(names, role)
        pictures.append(draw_nodes(shown, roles, context=context if core else ()))
    return pictures[0], pictures[1]


def unfused(site: Rewrite, step: Step) -> Picture:
    """What `step` left where, in another run, the rewrite `site` took place."""
    was, lines = {node.name for node in site.removed}, {(node.module, node.source) for node in site.removed}
    graph, old = step.after, step.before.by_name
    # Other patterns may have taken some of the nodes instead.
    nodes = [
        n for n in graph.nodes if n.name in was or (n.name not in old and n.source and (n.module, n.source) in lines)
    ]
    names = {node.name for node in nodes}
    around = {name for node in nodes for name in node.inputs}
    around |= {user.name for node in nodes for user in graph.users.get(node.name, ())[:2]}
    roles, shown = dict.fromkeys(names - was, "added"), names | around
    return draw_nodes((n for n in graph.nodes if n.name in shown), roles, context=around - names)


def saving(site: Rewrite) -> str:
    before, after = predicted(site)
    if before == after:
        return ""
    moved = f", {format_bytes(before.nbytes)} → {format_bytes(after.nbytes)} moved" if before.nbytes else ""
    return f"{before.kernels} → {after.kernels} kernel{'s' * (after.kernels != 1)}{moved}"


def miss_pictures(miss: Miss) -> tuple[Picture, Picture]:
    """Nodes that agree carry the same number on both sides."""
    kernels = {node.name for node in miss.pattern_nodes if node.kind == "compute"}
    pairs = [pair for pair in miss.links if pair[0] in kernels]
    holes = {node.name for node in miss.pattern_nodes if node.kind == "input"}
    # Where the op agrees, only the arguments can show what differs.
    linked = {name: drawn for drawn, name in miss.links}
    alike = {d.node: d.pattern_node or linked.get(d.node, "") for d in miss.differences if d.cause in _IN_THE_ARGUMENTS}
    wanted = dict.fromkeys(filter(None, (*(d.pattern_node for d in miss.differences), *alike.values())), "differs")
    found = dict.fromkeys((d.node for d in miss.differences), "differs")
    read = {name for hole, name in miss.links if hole in holes} - found.keys()
    left = draw_nodes(
        miss.pattern_nodes, wanted, context=holes, badges={p: str(i) for i, (p, _) in enumerate(pairs, 1)}
    )
    right = draw_nodes(miss.site_nodes, found, context=read, badges={g: str(i) for i, (_, g) in enumerate(pairs, 1)})
    _show_arguments(left, miss.pattern_nodes, alike.values())
    _show_arguments(right, miss.site_nodes, alike)
    return left, right


def _show_arguments(picture: Picture, nodes: tuple[Node, ...], names: Collection[str]) -> None:
    texts = {node.name: f"({with_inputs_named(node.args, nodes)})" for node in nodes if node.name in names}
    picture.boxes = [replace(box, detail=texts.get(box.key, box.detail)) for box in picture.boxes]
