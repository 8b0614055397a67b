"""The whole graph at a readable size: modules as boxes, identical layers as one, and pages where neither helps."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from fxlab.trace.records import Node, Snapshot
from fxlab.viewer.modules import Folded, Item, ModuleTree
from fxlab.viewer.picture import BOOKKEEPING, SIGNS, Box, Picture, Role, draw_nodes, partition_style
from fxlab.viewer.shading import Shading

PAGE_NODES = 48
REST = "(sizes, checks and unused inputs)"  # the scope of the nodes that no other scope draws


class Nesting(NamedTuple):
    parent: str  # the scope with the box that opens this one
    layers: list[str]  # all that this box stands for


class Folding:
    def __init__(self, snapshot: Snapshot, noun: str = "nodes") -> None:
        self.snapshot, self._noun = snapshot, noun
        self._tree = ModuleTree(snapshot)
        self._items: dict[str, list[Item]] = {}

    def _contents(self, scope: str) -> list[Item]:
        if scope not in self._items:
            self._items[scope] = list(self._rest) if scope == REST else self._tree.contents(scope)
            if not scope:
                self._items[scope] += [node for node in self.snapshot.nodes[-1:] if node.op == "output"]
        return self._items[scope]

    def pages(self, scope: str) -> int:
        return max(math.ceil(len(self._contents(scope)) / PAGE_NODES), 1)

    @cached_property
    def _modules(self) -> dict[str, Nesting]:
        nestings = {"": Nesting("", [""])}
        scopes = [""]
        for scope in scopes:
            for item in self._contents(scope):
                if isinstance(item, Folded):
                    new = [inner for inner in item.scopes if inner not in nestings]
                    nestings |= dict.fromkeys(new, Nesting(scope, item.scopes))
                    scopes += new
        return nestings

    @cached_property
    def scopes(self) -> dict[str, Nesting]:
        """All that a click or a search leads to."""
        return self._modules | ({REST: Nesting("", [REST])} if self._rest else {})

    @cached_property
    def _places_in_modules(self) -> dict[str, tuple[str, int]]:
        places: dict[str, tuple[str, int]] = {}
        for scope in self._modules:
            for index, item in enumerate(self._contents(scope)):
                if isinstance(item, Node):
                    place = places[item.name] = (scope, index // PAGE_NODES)
                    for used in self._inputs([item]):
                        if used.kind in ("input", "constant"):
                            places.setdefault(used.name, place)
        return places

    @cached_property
    def _rest(self) -> list[Node]:
        return [node for node in self.snapshot.nodes if node.name not in self._places_in_modules]

    @cached_property
    def places(self) -> dict[str, tuple[str, int]]:
        """For every node, a scope and a page that draw it."""
        return self._places_in_modules | {node.name: (REST, i // PAGE_NODES) for i, node in enumerate(self._rest)}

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
