"""A picture before layout: boxes and arrows."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fxlab.trace.records import Node, grouped
from fxlab.viewer.shading import Shade, Shading

Role = Literal["removed", "added", "edited", "moved", "differs", "stand-in"]
Roles = dict[str, Role]  # by the name of the node

# Colour is never the only signal.
SIGNS: dict[Role, str] = {"removed": "−", "added": "+", "edited": "~", "moved": "↕", "differs": "≠", "stand-in": "="}
BOOKKEEPING = ("assert", "scalar")  # kinds of node that are drawn only where they are the point
_TITLE_CHARS, _DETAIL_CHARS = 31, 34
_TITLE_WIDTH, _DETAIL_WIDTH = 6.7, 5.8  # of a character in the monospace fonts of graph.css
_MOST_ALIKE_NEIGHBOURS = 6
HEADING = 9  # the room for a box's title, beyond the margin of the picture inside it


def _columns(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _clipped(text: str, most: int) -> str:
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= most else f"{text[: most - 1]}…"


class Drawing(NamedTuple):
    body: str  # SVG
    width: int
    height: int


@dataclass
class Box:
    key: str
    title: str
    detail: str = ""
    styles: tuple[str, ...] = ()  # classes in graph.css, without their prefix
    nodes: tuple[str, ...] = ()  # a click on the box selects the last of these
    opens: str | None = None  # the scope that a click opens
    badge: str = ""
    shade: Shade | None = None
    inner: Picture | None = None  # drawn inside the box, from left to right
    inner_drawing: Drawing | None = None  # known once that is laid out

    def __post_init__(self) -> None:
        self.title, self.detail = _clipped(self.title, _TITLE_CHARS), _clipped(self.detail, _DETAIL_CHARS)

    @property
    def size(self) -> tuple[int, int]:
        scale = _DETAIL_WIDTH if "small" in self.styles else _TITLE_WIDTH
        width = round(max(_columns(self.title) * scale, _columns(self.detail) * _DETAIL_WIDTH) + 14)
        if inner := self.inner_drawing:
            return max(width, inner.width), HEADING + inner.height
        if not self.detail:
            return width, 17
        return width, 38 if "module" in self.styles else 29


@dataclass
class Picture:
    boxes: list[Box] = field(default_factory=list)
    arrows: list[tuple[str, str]] = field(default_factory=list)
    arrow_names: dict[tuple[str, str], str] = field(default_factory=dict)  # of those that a click selects
    is_inner: bool = False

    def numbered_arrows(self) -> tuple[tuple[int, int], ...]:
        index = {box.key: place for place, box in enumerate(self.boxes)}
        return tuple((index[tail], index[head]) for tail, head in self.arrows)


def with_role(role: Role, names: Iterable[str]) -> Roles:
    return dict.fromkeys(names, role)


def partition_style(partition: str) -> str:
    return "in-torch" if partition.startswith("torch") else f"part-{sum(partition.encode()) % 4}"


def draw_nodes(
    nodes: Iterable[Node],
    roles: Mapping[str, Role],
    *,
    context: Collection[str] = (),
    badges: Mapping[str, str] | None = None,
    shading: Shading | None = None,
    bookkeeping: bool = False,
) -> Picture:
    """A box per node, but one for a chain of views and one for the rest of a crowd of `context` nodes."""
    shown = {node.name: node for node in nodes if bookkeeping or node.kind not in BOOKKEEPING or node.name in roles}
    uses = ((used, node.name) for node in shown.values() for used in node.inputs if used in shown)
    edges = [(used, user) for used, user in uses if not (used in context and user in context)]
    crowds = _crowds(edges, context)
    in_a_crowd = {name for crowd in crowds.values() for name in crowd}
    picture, box_of = Picture(), dict[str, str]()
    for chain in _chains(shown, edges, roles, context):
        first = chain[0].name
        if first in crowds:
            crowd, noun = tuple(crowds[first]), "inputs" if any(tail == first for tail, _ in edges) else "users"
            box = Box(first, f"… {len(crowd)} more {noun}", styles=("context", "crowd"), nodes=crowd)
        elif first in in_a_crowd:
            continue
        else:
            box = _box(chain, roles.get(first), first in context)
        box.badge = badges.get(box.key, "") if badges else ""
        box.shade = shading.of(box.nodes) if shading else None
        picture.boxes.append(box)
        box_of.update(dict.fromkeys(box.nodes, box.key))
    arrows = dict.fromkeys((box_of[tail], box_of[head]) for tail, head in edges)
    picture.arrows = [(tail, head) for tail, head in arrows if tail != head]
    return picture


def _chains(
    shown: Mapping[str, Node], edges: list[tuple[str, str]], roles: Mapping[str, Role], context: Collection[str]
) -> list[list[Node]]:
    """Each node alone, but views that only feed each other together."""
    readers = grouped(edges)

    def can_join(name: str) -> bool:
        return shown[name].kind == "view" and name not in context and roles.get(name) != "differs"

    only = {name: user for name, (user, *others) in readers.items() if not others and can_join(name) and can_join(user)}
    following = {a: b for a, b in only.items() if shown[b].inputs[0] == a and roles.get(a) == roles.get(b)}
    inner = set(following.values())
    chains = [[node] for name, node in shown.items() if name not in inner]
    for chain in chains:
        while chain[-1].name in following:
            chain.append(shown[following[chain[-1].name]])
    return chains


def _crowds(edges: list[tuple[str, str]], context: Collection[str]) -> dict[str, list[str]]:
    """Where many context nodes hang on the same nodes, as the inputs of a `cat` do: all but a few, by their first."""
    # No edge joins two context nodes.
    attached = grouped((tail, ("to", head)) if tail in context else (head, ("from", tail)) for tail, head in edges)
    alike = grouped((frozenset(ends), name) for name, ends in attached.items() if name in context)
    rests = [names[_MOST_ALIKE_NEIGHBOURS - 1 :] for names in alike.values() if len(names) > _MOST_ALIKE_NEIGHBOURS]
    return {rest[0]: rest for rest in rests}


def _box(chain: list[Node], role: Role | None, is_context: bool) -> Box:
    last = chain[-1]
    labels = [node.label.removeprefix("fxlab_dist.") for node in chain]
    title = " › ".join(labels) if len(labels) < 3 else f"{labels[0]} › … › {labels[-1]}"
    detail = last.transfer if last.kind == "collective" else last.type
    styles: list[str] = [last.kind]
    if role:
        styles.append(role)
        title = f"{SIGNS[role]} {title}"
    elif last.kind == "collective":
        title = f"⇄ {title}"
    if is_context:
        styles.append("context")
    elif last.kind == "view" or last.kind in BOOKKEEPING:
        styles.append("small")
        detail = ""
    if last.partition:
        styles.append(partition_style(last.partition))
    return Box(last.name, title, detail, tuple(styles), tuple(node.name for node in chain))
