"""The whole graph at a readable size: modules as boxes, identical layers as one, and pages where neither helps."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from fxlab.trace.records import Node, Snapshot
from fxlab.viewer.picture import SIGNS, Box, Picture, draw_nodes, partition_role

PAGE_NODES = 48
OWN = "(own ops)"  # the last part of a scope that shows only the nodes directly in a module
_FEW = 4


@dataclass
class _Module:
    path: str
    own: list[Node] = field(default_factory=list)
    children: dict[str, _Module] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        return [*self.own, *(node for child in self.children.values() for node in child.nodes)]

    @cached_property
    def signature(self) -> Counter[tuple[str, str, str]]:
        # Views are left out: CSE leaves those that all layers share with the first.
        return Counter((node.label, node.target, node.type) for node in self.nodes if node.kind != "view")

    @cached_property
    def runs(self) -> list[list[_Module]]:
        """The children, with neighbours that differ only by their number together."""

        def likeness(item: tuple[str, _Module]) -> object:
            name, child = item
            return (name.rstrip("0123456789"), child.signature) if name[-1:].isdigit() else name

        return [[child for _, child in run] for _, run in itertools.groupby(self.children.items(), likeness)]

    @cached_property
    def holds_layers(self) -> bool:
        numbered = [child for name, child in self.children.items() if name[-1:].isdigit() and child.children]
        return len(numbered) > 1 or any(len(run) > 1 or run[0].holds_layers for run in self.runs)


@dataclass
class _Folded:
    """A box that stands for many nodes."""

    scopes: list[str]
    title: str
    nodes: list[Node]
    remark: str = ""


class Folding:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._modules = {"": _Module("")}
        self._position = {node.name: index for index, node in enumerate(snapshot.nodes)}
        for node in snapshot.nodes:
            if node.kind in ("compute", "view", "collective"):
                self._module(".".join(filter(None, (node.partition, node.module)))).own.append(node)

    def _module(self, path: str) -> _Module:
        parent = self._modules[""]
        for name in path.split(".")[:32] if path not in self._modules else ():
            child = f"{parent.path}.{name}" if parent.path else name
            parent = parent.children.setdefault(name, self._modules.setdefault(child, _Module(child)))
        return self._modules.get(path, parent)

    def _contents(self, scope: str) -> list[Node | _Folded]:
        module = self._modules.get(scope.removesuffix(OWN).removesuffix("."))
        if module is None:
            return []
        items = list[Node | _Folded](module.own) if scope.endswith(OWN) else list(self._open(module, module))
        return sorted(items, key=lambda item: self._position[(item if isinstance(item, Node) else item.nodes[0]).name])

    def _open(self, module: _Module, scope: _Module) -> Iterator[Node | _Folded]:
        if module.holds_layers and len(module.own) > _FEW:
            name = module.path.rpartition(".")[2]
            yield _Folded([f"{module.path}.{OWN}".lstrip(".")], f"{name} {OWN}".strip(), module.own)
        else:
            yield from module.own
        usual = max(module.runs, key=len, default=[])
        for run in module.runs:
            first, numbered = run[0], run[0].path[-1:].isdigit()
            if len(run) == 1 and len(first.nodes) == 1:
                yield first.nodes[0]
            elif len(run) == 1 and not numbered and (first.holds_layers or first.nodes == scope.nodes):
                yield from self._open(first, scope)
            else:
                title = ".".join(first.path.split(".")[-2 if first.path.rpartition(".")[2].isdigit() else -1 :])
                if len(run) > 1:
                    title += f"–{run[-1].path.rpartition('.')[2]} ×{len(run)}"
                odd = numbered and len(usual) > len(run)
                remark = _difference(first, usual[0]) if odd else ""
                yield _Folded([m.path for m in run], title, [node for m in run for node in m.nodes], remark)

    def pages(self, scope: str) -> int:
        return max(math.ceil(len(self._contents(scope)) / PAGE_NODES), 1)

    def places(self, scope: str = "", standing_for: str | None = None) -> Iterator[tuple[Node, str, int, str]]:
        """Each node, with the scope and the page that show it, and the scope of the first layer that is like it."""
        standing_for = scope if standing_for is None else standing_for
        for index, item in enumerate(self._contents(scope)):
            if isinstance(item, Node):
                yield item, scope, index // PAGE_NODES, standing_for
            else:
                for inner in item.scopes:
                    yield from self.places(inner, standing_for + item.scopes[0].removeprefix(scope))

    def scopes(self, scope: str = "") -> Iterator[str]:
        """Those that clicks lead to."""
        yield scope
        for item in self._contents(scope):
            if isinstance(item, _Folded):
                yield from self.scopes(item.scopes[0])

    def picture(
        self,
        scope: str = "",
        page: int = 0,
        roles: Mapping[str, str] | None = None,
        heat: Mapping[str, float] | None = None,
    ) -> Picture:
        roles, heat, graph = roles or {}, heat or {}, self.snapshot
        items = self._contents(scope)[page * PAGE_NODES : (page + 1) * PAGE_NODES]
        folded = [item for item in items if isinstance(item, _Folded)]
        loose = [item for item in items if isinstance(item, Node)]
        box_of = {node.name: f"[{item.scopes[0]}]" for item in folded for node in item.nodes}
        inside = {*box_of, *(node.name for node in loose)}
        # What comes from outside is a small local stub: long arrows are what makes a layout slow and hard to read.
        read = {name: None for node in loose for name in node.inputs if not folded or self._is_data(name)}
        read |= {name: None for item in folded for node in item.nodes for name in node.inputs if self._is_data(name)}
        stubs = [graph.by_name[name] for name in read if name not in inside and name in graph.by_name][
            : PAGE_NODES // 2
        ]
        ends = [node for node in graph.nodes[-1:] if node.op == "output" and not scope and inside & set(node.inputs)]
        # A view that a folded box reads must end its chain.
        readers = [Node(box_of[n.name], "", "", inputs=n.inputs, kind="compute") for item in folded for n in item.nodes]
        merged = {key: Node(key, "", "", inputs=()) for key in dict.fromkeys(box_of.values())}
        for reader in readers:
            outer = (box_of.get(name, name) for name in reader.inputs)
            known = merged[reader.name]
            merged[reader.name] = known._replace(inputs=tuple(dict.fromkeys((*known.inputs, *outer))))
        rewired = [n._replace(inputs=tuple(box_of.get(name, name) for name in n.inputs)) for n in (*loose, *ends)]
        shown = {name: role for name, role in roles.items() if name in inside}
        context = {node.name for node in (*stubs, *ends)}
        stubs = [stub._replace(inputs=()) for stub in stubs]
        picture = draw_nodes([*stubs, *rewired, *merged.values()], shown, context=context, heat=heat)
        boxes = {f"[{item.scopes[0]}]": _folded_box(item, roles, heat) for item in folded}
        picture.boxes = [boxes.get(box.key, box) for box in picture.boxes]
        return picture

    def _is_data(self, name: str) -> bool:
        """Whether a value is worth a stub in front of a folded module. Its own weights are not."""
        node = self.snapshot.by_name.get(name)
        if node is None or node.kind != "input":
            return node is not None and node.kind in ("compute", "view", "collective")
        users = self.snapshot.users.get(name, ())
        return node.shape is not None and not any(
            u.module and node.model_name.startswith(f"{u.module}.") for u in users
        )


def _difference(module: _Module, usual: _Module) -> str:
    more, fewer = module.signature - usual.signature, usual.signature - module.signature
    parts = [*(f"+{key[0]}" for key in more), *(f"−{key[0]}" for key in fewer)]
    return "≠ " + " ".join(dict.fromkeys(parts)).replace("fxlab.", "") if parts else ""


def _folded_box(item: _Folded, roles: Mapping[str, str], heat: Mapping[str, float]) -> Box:
    layers = len(item.scopes)
    marks = Counter(roles[node.name] for node in item.nodes if node.name in roles)
    detail = f"{len(item.nodes) // layers} nodes{' each' * (layers > 1)}"
    detail += "".join(f"  {SIGNS[role].strip()}{math.ceil(count / layers)}" for role, count in marks.items())
    if collectives := sum(node.kind == "collective" for node in item.nodes):
        detail += f"  ⇄{collectives // layers}"
    partitions = {node.partition for node in item.nodes}
    colour = partition_role(partitions.pop()) if len(partitions) == 1 else ()
    return Box(
        f"[{item.scopes[0]}]",
        f"▸ {item.title}",
        item.remark or detail,
        ("module", *["repeated"] * (layers > 1), *colour, *["odd"] * bool(item.remark)),
        opens=item.scopes[0],
        heat=sum(heat.get(node.name, 0.0) for node in item.nodes),
    )
