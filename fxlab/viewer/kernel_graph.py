"""One graph's kernels as a graph of their own, folded by layer. Each kernel is an outline round its nodes."""

import re
from functools import cached_property

from fxlab.trace.kernels import Boundary, Schedule, ScheduledKernel
from fxlab.trace.records import Node, Snapshot, grouped
from fxlab.viewer.folding import Folding
from fxlab.viewer.payloads import Address, Link
from fxlab.viewer.picture import Box, Picture
from fxlab.viewer.shading import Shading

_LAYER = re.compile(r"(.*\.)?\d+(?=\.|$)")  # a module's path up to its last index
_MOST_UNFOLDED = 12
_MOST_MEMBERS = 12
_SHORT = {"convert_element_type": "cast", "_to_copy": "cast"}


class KernelGraph:
    """A kernel's key is the first word of its name, such as `k3`. `step` is the id of the graph's last row."""

    def __init__(self, schedule: Schedule, names: list[str], graph: Snapshot, step: str) -> None:
        self.schedule, self.graph, self.step = schedule, graph, step
        self.keys = [name.partition(" ")[0] for name in names]
        self.names = dict(zip(self.keys, names, strict=True))
        self.kernels = dict(zip(self.keys, self.schedule.kernels, strict=True))

    def ends(self, boundary: Boundary) -> tuple[str, str]:
        return self.keys[boundary.first], self.keys[boundary.second]

    def members(self, kernel: ScheduledKernel) -> list[Node]:
        return [self.graph.by_name[name] for name in kernel.nodes if name in self.graph.by_name]

    @cached_property
    def of_node(self) -> dict[str, list[str]]:
        """The keys of the kernels that compute each node."""
        return grouped((name, key) for key, kernel in self.kernels.items() for name in kernel.nodes)

    @cached_property
    def boundaries(self) -> dict[str, list[Boundary]]:
        """Each kernel's, the costliest first."""
        costliest = sorted(self.schedule.boundaries, key=lambda boundary: -boundary.nbytes)
        return {key: [] for key in self.keys} | grouped((key, b) for b in costliest for key in self.ends(b))

    @cached_property
    def folding(self) -> Folding:
        nodes = []
        for place, (key, kernel) in enumerate(self.kernels.items()):
            inputs = tuple(self.keys[b.first] for b in self.boundaries[key] if b.passes_value and b.second == place)
            layer = self._layer(kernel) if len(self.keys) > _MOST_UNFOLDED else ""
            nodes.append(Node(key, "call_function", kernel.title, inputs=inputs, dtype=kernel.loops, module=layer))
        return Folding(Snapshot(tuple(nodes)), "kernels")

    def _layer(self, kernel: ScheduledKernel) -> str:
        """A kernel that reaches across two layers belongs to the one in which it ends."""
        members = sorted(self.members(kernel), key=lambda node: node.kind != "view")
        found = _LAYER.match(members[-1].module) if members else None
        return f"{found[0]}.kernels" if found else ""  # only a module with something inside it counts as a layer

    @cached_property
    def opening(self) -> Address:
        """Inside the layer that repeats most. The first is seldom typical, as it shares kernels with the embedding."""
        runs = [way_in[-1]["layers"] for scope, way_in in self.folding.scopes.items() if scope[-1:].isdigit()]
        return Address("kernels", self.step, scope=max([*runs[1:], runs[0]], key=len)[0] if len(runs) > 1 else "")

    def link(self, text: str, key: str, pick: str = "") -> Link:
        scope, page = self.folding.places[key]
        return Address("kernels", self.step, scope=scope, page=page).link(text, [(0, pick or key)])

    def picture(self, scope: str = "", page: int = 0, shading: Shading | None = None) -> Picture:
        picture = self.folding.picture(scope, page, shading=shading)
        picture.boxes = [self._box(box) if len(box.nodes) == 1 else box for box in picture.boxes]
        kernels = {box.key for box in picture.boxes if len(box.nodes) == 1}
        picture.arrow_names = {ends: arrow_name(*ends) for ends in picture.arrows if kernels.issuperset(ends)}
        return picture

    def _box(self, plain: Box) -> Box:
        kernel, name = self.kernels[plain.key], self.names[plain.key]
        if "context" in plain.styles:
            return Box(plain.key, name, styles=("context",), nodes=plain.nodes)
        working = [node for node in self.members(kernel) if node.kind != "view"]
        style = "kernel" if kernel.kind == "generated" else "library"
        inner = self._inner(kernel, working) if len(working) > 1 else None
        return Box(plain.key, name, "", (style,), plain.nodes, shade=plain.shade, inner=inner)

    def _inner(self, kernel: ScheduledKernel, working: list[Node]) -> Picture:
        """Its nodes without the views, and the rest of a crowd in one box."""
        shown, rest = (working, []) if len(working) <= _MOST_MEMBERS else (working[:8], working[8:])
        boxes = [Box(n.name, _SHORT.get(n.label, n.label.removeprefix("fxlab.")), styles=("small",)) for n in shown]
        boxes += [Box("…", f"… {len(rest)} more", styles=("small",))] if rest else []
        box_of = {node.name: node.name for node in shown} | {node.name: "…" for node in rest}
        arrows: list[tuple[str, str]] = []
        for node in working:
            sources = (self._behind_views(name, kernel) for name in node.inputs)
            arrows += [(box_of[name], box_of[node.name]) for name in sources if name in box_of]
        return Picture(boxes, [(tail, head) for tail, head in dict.fromkeys(arrows) if tail != head], is_inner=True)

    def _behind_views(self, name: str, kernel: ScheduledKernel) -> str:
        while name in kernel.nodes and (node := self.graph.by_name[name]).kind == "view" and node.inputs:
            name = node.inputs[0]
        return name


def arrow_name(first: str, second: str) -> str:
    return f"{first}→{second}"
