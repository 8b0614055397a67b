"""A laid-out picture as SVG. Colours come from graph.css, so that the viewer can follow the page's theme."""

import math
from collections.abc import Hashable, Sequence
from html import escape
from typing import NamedTuple

from fxlab.viewer.layout import Layout, Point, lay_out
from fxlab.viewer.picture import Box, Picture
from fxlab.viewer.shading import Shade

_MARGIN = 10


class Drawing(NamedTuple):
    body: str
    width: int
    height: int


def draw(pictures: Sequence[Picture]) -> list[Drawing]:
    """A drawing holds no names of nodes, so identical layers share one. Its boxes are in the picture's order."""
    looks = [_look(picture) for picture in pictures]
    distinct = dict(zip(looks, pictures, strict=True))
    layouts = lay_out(list(distinct.values()))
    drawings = {look: _drawing(distinct[look], layout) for look, layout in zip(distinct, layouts, strict=True)}
    return [drawings[look] for look in looks]


def _look(picture: Picture) -> Hashable:
    boxes = tuple((box.title, box.detail, box.styles, box.badge, box.shade) for box in picture.boxes)
    return boxes, picture.numbered_arrows()


def opacity(shade: Shade) -> float:
    return round(0.04 + 0.56 * shade.strength, 2)


def _drawing(picture: Picture, layout: Layout) -> Drawing:
    parts = [_arrow(points, layout.centres[head]) for _, head, points in layout.curves]
    parts += [_box(box, centre) for box, centre in zip(picture.boxes, layout.centres, strict=True)]
    body = f'<g transform="translate({_MARGIN} {_MARGIN})">{"".join(parts)}</g>'
    return Drawing(body, round(layout.size[0]) + 2 * _MARGIN, round(layout.size[1]) + 2 * _MARGIN)


def _arrow(points: Sequence[Point], head: Point) -> str:
    if math.dist(points[0], head) < math.dist(points[-1], head):
        points = points[::-1]
    x, y = points[-1]
    toward = next((point for point in reversed(points) if math.dist(point, (x, y)) > 2), (x, y - 1))
    angle = math.degrees(math.atan2(y - toward[1], x - toward[0]))
    curve = f"M{points[0][0]} {points[0][1]}C" + " ".join(f"{px} {py}" for px, py in points[1:])
    tip = f'<path class="fx-tip" d="M0 0l-5 2.6v-5.2z" transform="translate({x} {y}) rotate({angle:.0f})"/>'
    return f'<path class="fx-arrow" d="{curve}"/>{tip}'


def _box(box: Box, centre: Point) -> str:
    width, height = box.size
    radius = 8 if "input" in box.styles else 4
    frame = f'x="{-width / 2}" y="{-height / 2}" width="{width}" height="{height}" rx="{radius}"'
    parts = []
    if "repeated" in box.styles:
        parts.append(f'<rect class="fx-stack" {frame} transform="translate(3 3)"/>')
    parts.append(f"<rect {frame}/>")
    if box.shade:
        parts.append(f'<rect class="fx-heat" {frame} fill-opacity="{opacity(box.shade)}"/>')
    parts.append(f'<text y="{-3 if box.detail else 3.4}">{escape(box.title)}</text>')
    if box.detail:
        parts.append(f'<text class="fx-detail" y="10.5">{escape(box.detail)}</text>')
    if badge := box.badge or (box.shade and box.shade.label):
        size = 8 + 5 * len(badge)
        parts.append(
            f'<g class="fx-badge" transform="translate({width / 2 - size / 2 + 5} {-height / 2 - 2})">'
            f'<rect x="{-size / 2}" y="-6" width="{size}" height="12" rx="6"/><text y="3">{escape(badge)}</text></g>'
        )
    classes = " ".join(f"fx-{style}" for style in ("box", *box.styles))
    return f'<g class="{escape(classes)}" transform="translate({centre[0]} {centre[1]})">{"".join(parts)}</g>'
