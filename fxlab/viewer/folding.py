"""The whole graph at a readable size: modules as boxes, identical layers as one, and pages where neither helps."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypedDict

from fxlab.trace.records import Node, Snapshot
from fxlab.viewer.picture import BOOKKEEPING, SIGNS, Box, Picture, Role, draw_nodes, partition_style
from fxlab.viewer.shading import Shading

PAGE_NODES = 48
REST = "(sizes, checks and unused inputs)"  # the scope of the nodes that no other scope draws
OWN = "(own ops)"  # the last part of a scope that shows only the nodes directly in a module
_FEW = 4
_DEEPEST = 32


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


@dataclass(frozen=True, eq=False)
class Folded:
    """A box that stands for a module, or for a run of identical layers."""

    scopes: list[str]
    nodes: list[Node]
    remark: str = ""
    part: tuple[int, int] = (1, 1)  # which of how many, where other nodes run in between

    @property
    def title(self) -> str:
        title = _scope_title(self.scopes[0])
        if len(self.scopes) == 1:
            return title
        return f"{title}–{self.scopes[-1].rpartition('.')[2]} ×{len(self.scopes)}"


Item = Node | Folded


def _scope_title(scope: str) -> str:
    """The last name of a path, and the one before where that alone says nothing."""
    *outer, last = scope.split(".")
    if outer and last == OWN:
        return f"{outer[-1]} {OWN}"
    return f"{outer[-1]}.{last}" if outer and last.isdigit() else last


class _ModuleTree:
    """A graph's nodes by module, and what each scope shows: nodes, and boxes that stand for many."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._modules = {"": _Module("")}
        self._position = {node.name: index for index, node in enumerate(snapshot.nodes)}
        for node in snapshot.nodes:
            if node.kind in ("compute", "view", "collective"):
                self._module(".".join(filter(None, (node.partition, node.module)))).own.append(node)

    def _module(self, path: str) -> _Module:
        if path in self._modules:
            return self._modules[path]
        module = self._modules[""]
        for name in path.split(".")[:_DEEPEST]:
            inner = f"{module.path}.{name}" if module.path else name
            module = module.children.setdefault(name, self._modules.setdefault(inner, _Module(inner)))
        return module

    def contents(self, scope: str) -> list[Item]:
        """In the order of the graph, and such that no arrow leads back into a box."""
        module = self._modules.get(scope.removesuffix(OWN).removesuffix("."))
        if module is None:
            return []
        if scope.endswith(OWN):
            return list(module.own)
        items = list(self._open(module, module))
        stretches = self._stretches(items)
        # Layers with other nodes between them are no run.
        broken = {index for index, count in Counter(index for index, _ in stretches).items() if count > 2}
        if broken:
            items = [part for i, item in enumerate(items) for part in (self._layers(item) if i in broken else [item])]
            stretches = self._stretches(items)
        return list(_as_items(items, stretches))

    def _layers(self, item: Item) -> list[Item]:
        if isinstance(item, Node) or len(item.scopes) == 1:
            return [item]
        return [Folded([scope], self._modules[scope].nodes, item.remark) for scope in item.scopes]

    def _open(self, module: _Module, scope: _Module) -> Iterator[Item]:
        if module.holds_layers and len(module.own) > _FEW:
            yield Folded([f"{module.path}.{OWN}" if module.path else OWN], module.own)
        else:
            yield from module.own
        usual = max(module.runs, key=len, default=[])
        for run in module.runs:
            first, numbered = run[0], run[0].path[-1:].isdigit()
            is_wrapper = first.holds_layers or len(first.nodes) == len(scope.nodes)
            if len(run) == 1 and len(first.nodes) == 1:
                yield first.nodes[0]
            elif len(run) == 1 and not numbered and is_wrapper:
                yield from self._open(first, scope)
            else:
                remark = _difference(first, usual[0]) if numbered and len(usual) > len(run) else ""
                yield Folded([layer.path for layer in run], [node for layer in run for node in layer.nodes], remark)

    def _stretches(self, items: list[Item]) -> list[tuple[int, list[Node]]]:
        """Each item's index with its nodes, cut wherever one of them needs something that the item itself led to."""
        members = ([item] if isinstance(item, Node) else item.nodes for item in items)
        owned = [(node, index) for index, nodes in enumerate(members) for node in nodes]
        stretches: list[tuple[int, list[Node]]] = []
        successors: list[set[int]] = []
        latest, stretch_of = dict[int, int](), dict[str, int]()
        for node, index in sorted(owned, key=lambda pair: self._position[pair[0].name]):
            sources = {stretch_of[name] for name in node.inputs if name in stretch_of}
            stretch = latest.get(index)
            if stretch is None or _leads_back(stretch, sources, successors):
                stretch = latest[index] = len(stretches)
                stretches.append((index, []))
                successors.append(set())
            stretches[stretch][1].append(node)
            stretch_of[node.name] = stretch
            for source in sources - {stretch}:
                successors[source].add(stretch)
        return stretches


def _leads_back(start: int, sources: set[int], successors: list[set[int]]) -> bool:
    """Whether arrows from `sources` into `start` would close a circle."""
    new = {source for source in sources if source != start and start not in successors[source]}
    seen, stack = {start}, [start]
    while new and stack:
        following = successors[stack.pop()] - seen
        if following & new:
            return True
        seen |= following
        stack += following
    return False


def _as_items(items: list[Item], stretches: list[tuple[int, list[Node]]]) -> Iterator[Item]:
    totals, counted = Counter(index for index, _ in stretches), Counter[int]()
    for index, nodes in stretches:
        item = items[index]
        counted[index] += 1
        if isinstance(item, Node) or totals[index] == 1:
            yield item
        elif len(nodes) <= 2:
            yield from nodes
        else:
            yield replace(item, nodes=nodes, part=(counted[index], totals[index]))


def _difference(module: _Module, usual: _Module) -> str:
    more, fewer = module.signature - usual.signature, usual.signature - module.signature
    parts = [*(f"+{label}" for label, _, _ in more), *(f"−{label}" for label, _, _ in fewer)]
    return "≠ " + " ".join(dict.fromkeys(parts)).replace("fxlab.", "") if parts else ""


class Crumb(TypedDict):
    title: str
    scope: str
    layers: list[str]  # the scopes that one box stands for, this one among them


class Folding:
    def __init__(self, snapshot: Snapshot, noun: str = "nodes") -> None:
        self.snapshot, self._noun = snapshot, noun
        self._tree = _ModuleTree(snapshot)
        self._items: dict[str, list[Item]] = {}

    def _contents(self, scope: str) -> list[Item]:
        if scope == REST and scope not in self._items:
            self._items[scope] = [node for node in self.snapshot.nodes if self.places[node.name][0] == REST]
        elif scope not in self._items:
            output = [node for node in self.snapshot.nodes[-1:] if node.op == "output" and not scope]
            self._items[scope] = self._tree.contents(scope) + output
        return self._items[scope]

    def pages(self, scope: str) -> int:
        return max(math.ceil(len(self._contents(scope)) / PAGE_NODES), 1)

    @cached_property
    def _modules(self) -> dict[str, list[Crumb]]:
        ways_in: dict[str, list[Crumb]] = {"": []}
        scopes = [""]
        for scope in scopes:
            for layers in (item.scopes for item in self._contents(scope) if isinstance(item, Folded)):
                for inner in (inner for inner in layers if inner not in ways_in):
                    ways_in[inner] = [*ways_in[scope], Crumb(title=_scope_title(inner), scope=inner, layers=layers)]
                    scopes.append(inner)
        return ways_in

    @cached_property
    def scopes(self) -> dict[str, list[Crumb]]:
        """All that a click or a search leads to, each with the way in to it."""
        return self._modules | ({REST: [Crumb(title=REST, scope=REST, layers=[REST])]} if self._contents(REST) else {})

    @cached_property
    def places(self) -> dict[str, tuple[str, int]]:
        """For every node, a scope and a page that draw it."""
        places: dict[str, tuple[str, int]] = {}
        for scope in self._modules:
            for index, item in enumerate(self._contents(scope)):
                if isinstance(item, Node):
                    place = places[item.name] = (scope, index // PAGE_NODES)
                    for used in self._inputs([item]):
                        if used.kind in ("input", "constant"):
                            places.setdefault(used.name, place)
        rest = [node.name for node in self.snapshot.nodes if node.name not in places]
        return places | {name: (REST, index // PAGE_NODES) for index, name in enumerate(rest)}

    def _inputs(self, nodes: Iterable[Node]) -> list[Node]:
        known = self.snapshot.by_name
        return [known[name] for name in dict.fromkeys(name for node in nodes for name in node.inputs) if name in known]

    def picture(
        self, scope: str = "", page: int = 0, roles: Mapping[str, Role] | None = None, shading: Shading | None = None
    ) -> Picture:
        roles = roles or {}
        items = self._contents(scope)[page * PAGE_NODES : (page + 1) * PAGE_NODES]
        loose = [item for item in items if isinstance(item, Node)]
        folded = {f"[{index}]": item for index, item in enumerate(items) if isinstance(item, Folded)}
        box_of = {node.name: key for key, item in folded.items() for node in item.nodes}
        inside = {*box_of, *(node.name for node in loose)}

        def read_by(nodes: Iterable[Node]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(box_of.get(name, name) for node in nodes for name in node.inputs))

        # What comes from outside is a small local stub: long arrows are what makes a layout slow and hard to read.
        read = self._inputs(loose)
        read += filter(self._is_data, self._inputs(node for item in folded.values() for node in item.nodes))
        stubs = {node.name: node._replace(inputs=()) for node in read if node.name not in inside}
        nodes = [*stubs.values(), *(node._replace(inputs=read_by([node])) if folded else node for node in loose)]
        nodes += [Node(key, "", "", inputs=read_by(item.nodes)) for key, item in folded.items()]
        own_roles = {node.name: roles[node.name] for node in loose if node.name in roles}
        picture = draw_nodes(nodes, own_roles, context=stubs, shading=shading, bookkeeping=scope == REST)
        boxes = {key: _folded_box(key, item, self._noun, roles, shading) for key, item in folded.items()}
        picture.boxes = [boxes.get(box.key, box) for box in picture.boxes]
        return picture

    def _is_data(self, node: Node) -> bool:
        """Whether a value is worth a stub in front of a folded module. Its own weights are not."""
        if node.kind != "input":
            return node.kind != "constant" and node.kind not in BOOKKEEPING
        users = self.snapshot.users.get(node.name, ())
        is_weight = any(user.module and node.model_name.startswith(f"{user.module}.") for user in users)
        return node.shape is not None and not is_weight


def _folded_box(key: str, item: Folded, noun: str, roles: Mapping[str, Role], shading: Shading | None) -> Box:
    layers, (part, parts) = len(item.scopes), item.part
    facts = [f"{len(item.nodes) // layers} {noun} each" if layers > 1 else f"{len(item.nodes)} {noun}"]
    if parts > 1:
        facts.insert(0, f"part {part}:")
    marks = Counter(roles[node.name] for node in item.nodes if node.name in roles)
    facts += [f" {SIGNS[role]}{math.ceil(count / layers)}" for role, count in marks.items()]
    if collectives := sum(node.kind == "collective" for node in item.nodes):
        facts.append(f" ⇄{collectives // layers}")
    styles = ["module"]
    if layers > 1:
        styles.append("repeated")
    partition, *others = {node.partition for node in item.nodes}
    if partition and not others:
        styles.append(partition_style(partition))
    if item.remark:
        styles.append("odd")
    shade = shading.of(node.name for node in item.nodes) if shading else None
    return Box(key, f"▸ {item.title}", item.remark or " ".join(facts), tuple(styles), opens=item.scopes[0], shade=shade)
