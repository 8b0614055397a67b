"""A picture before layout: boxes and arrows."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from fxlab.trace.records import Node

# Colour is never the only signal.
SIGNS = {"removed": "− ", "added": "+ ", "edited": "~ ", "moved": "↕ ", "differs": "≠ "}
_TITLE_CHARS, _DETAIL_CHARS = 31, 34
_TITLE_WIDTH, _DETAIL_WIDTH = 6.7, 5.8  # of a character in the monospace fonts of graph.css


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _clipped(text: str, most: int) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= most else f"{text[: most - 1]}…"


@dataclass
class Box:
    key: str
    title: str
    detail: str = ""
    roles: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()  # selecting the box selects the last of these
    opens: str | None = None  # the scope that a click opens
    badge: str = ""
    heat: float = 0.0

    def __post_init__(self) -> None:
        self.title, self.detail = _clipped(self.title, _TITLE_CHARS), _clipped(self.detail, _DETAIL_CHARS)

    @property
    def size(self) -> tuple[int, int]:
        scale = _DETAIL_WIDTH if "small" in self.roles else _TITLE_WIDTH
        width = max(_columns(self.title) * scale, _columns(self.detail) * _DETAIL_WIDTH) + 14
        return round(width), (38 if "module" in self.roles else 29) if self.detail else 17


@dataclass
class Picture:
    boxes: list[Box] = field(default_factory=list)
    arrows: list[tuple[str, str]] = field(default_factory=list)


def partition_role(partition: str) -> tuple[str, ...]:
    if not partition or partition.startswith("torch"):
        return ("in-torch",) if partition else ()
    return (f"part-{sum(partition.encode()) % 4}",)


def draw_nodes(
    nodes: Iterable[Node],
    roles: Mapping[str, str],
    *,
    context: Collection[str] = (),
    badges: Mapping[str, str] | None = None,
    heat: Mapping[str, float] | None = None,
) -> Picture:
    """A box per node, but one for a chain of views. Asserts and size arithmetic show only if they are the point."""
    nodes, badges, heat = list(nodes), badges or {}, heat or {}
    noise = {node.name for node in nodes if node.kind in ("assert", "scalar") and roles.get(node.name) != "differs"}
    if roles and roles.keys() <= noise:
        noise -= roles.keys()
    shown = {node.name: node for node in nodes if node.name not in noise}
    readers: dict[str, list[str]] = {}
    for node in shown.values():
        for name in node.inputs:
            readers.setdefault(name, []).append(node.name)

    def joins(name: str) -> bool:
        return shown[name].kind == "view" and name not in context and roles.get(name) != "differs"

    def next_in_chain(name: str) -> str | None:
        users = readers.get(name, [])
        linked = len(users) == 1 and joins(name) and joins(users[0]) and shown[users[0]].inputs[0] == name
        return users[0] if linked and roles.get(name) == roles.get(users[0]) else None

    following = {name: after for name in shown if (after := next_in_chain(name))}
    picture, box_of = Picture(), dict[str, str]()
    inner = set(following.values())
    for name in (name for name in shown if name not in inner):
        chain = [name]
        while chain[-1] in following:
            chain.append(following[chain[-1]])
        box = _box([shown[link] for link in chain], roles.get(name, ""), name in context)
        box.badge, box.heat = badges.get(chain[-1], ""), sum(heat.get(link, 0.0) for link in chain)
        picture.boxes.append(box)
        box_of.update(dict.fromkeys(chain, box.key))
    pairs = ((box_of.get(used), box_of.get(node.name)) for node in shown.values() for used in node.inputs)
    outside = {box_of.get(name) for name in context}
    picture.arrows = [(a, b) for a, b in dict.fromkeys(pairs) if a and b and a != b and not {a, b} <= outside]
    return picture


def _box(chain: list[Node], role: str, is_context: bool) -> Box:
    last = chain[-1]
    labels = [node.label.removeprefix("fxlab_dist.") for node in chain]
    title = " › ".join(labels) if len(labels) < 3 else f"{labels[0]} › … › {labels[-1]}"
    small = last.kind in ("view", "assert", "scalar") and not is_context
    detail = "" if small else last.transfer if last.kind == "collective" else last.type
    roles = (last.kind, role, "context" * is_context, "small" * small, *partition_role(last.partition))
    sign = SIGNS.get(role, "⇄ " if last.kind == "collective" else "")
    return Box(last.name, sign + title, detail, tuple(filter(None, roles)), tuple(node.name for node in chain))
