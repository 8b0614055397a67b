"""A picture as SVG. Colours come from graph.css, so that the viewer can follow the page's theme.

Graphviz's `dot` places the boxes, in a subprocess with a time limit. Only sizes and arrows go into the DOT source. No
text of the graph does, so none can break it.
"""

import functools
import importlib.util
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Hashable, Sequence
from html import escape
from pathlib import Path

import graphviz

from fxlab.errors import RunError
from fxlab.viewer.picture import HEADING, Box, Drawing, Picture

_MARGIN = 10
_SECONDS = 30
_POINTS = 72
_INNER_SPACING = {"rankdir": "LR", "nodesep": "0.05", "ranksep": "0.13"}

# The pygraphviz wheel holds Graphviz as a library, with no `dot` program. Importing the whole package would take
# longer than the layout, so this loads its extension module alone where that works.
_BUNDLED_DOT = """
import os, sys
sys.path += [sys.argv[1], os.path.dirname(sys.argv[1])]
try:
    import _graphviz as gv
except ImportError:
    from pygraphviz import _graphviz as gv
context = gv.gvContextWithBuiltins()
for name in sys.argv[2:]:
    with open(name) as source:
        graph = gv.agread(source, None)
    gv.gvLayout(context, graph, b"dot")
    sys.stdout.buffer.write(gv.gvRenderData(context, graph, b"plain")[1])
"""

Point = tuple[float, float]


def draw(pictures: Sequence[Picture]) -> list[Drawing]:
    """A drawing holds no names of nodes, so identical layers share one.

    What a click can select comes in the picture's order: the named arrows, and then the boxes.
    """
    if not pictures:
        return []
    looks = [_look(picture) for picture in pictures]
    distinct = dict(zip(looks, pictures, strict=True))
    inner = [(box, box.inner) for picture in distinct.values() for box in picture.boxes if box.inner]
    for (box, _), drawing in zip(inner, draw([picture for _, picture in inner]), strict=True):
        box.inner_drawing = drawing
    sources = {look: _dot_source(picture) for look, picture in distinct.items()}
    layouts = _layouts(tuple(dict.fromkeys(sources.values())))
    drawings = {look: _drawing(distinct[look], layouts[source]) for look, source in sources.items()}
    return [drawings[look] for look in looks]


def _look(picture: Picture) -> Hashable:
    boxes = tuple((b.title, b.detail, b.styles, b.badge, b.shade, b.inner and _look(b.inner)) for b in picture.boxes)
    return boxes, picture.numbered_arrows(), tuple(picture.arrow_names)


def _dot_source(picture: Picture) -> str:
    spacing = {"nodesep": "0.12", "ranksep": "0.3" if picture.arrow_names else "0.16"}
    layout = {"nslimit": "4"} | (_INNER_SPACING if picture.is_inner else spacing)
    as_box = {"shape": "box", "fixedsize": "true", "label": ""}
    graph = graphviz.Digraph(graph_attr=layout, node_attr=as_box, edge_attr={"arrowhead": "none"})
    for place, box in enumerate(picture.boxes):
        width, height = (f"{points / _POINTS:.3f}" for points in box.size)
        graph.node(str(place), width=width, height=height)
    graph.edges((str(tail), str(head)) for tail, head in picture.numbered_arrows())
    return str(graph.source)


@functools.lru_cache(maxsize=128)
def _layouts(sources: tuple[str, ...]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        names = [str(index) for index in range(len(sources))]
        for name, source in zip(names, sources, strict=True):
            Path(folder, name).write_text(source)
        try:
            limit = _SECONDS + len(sources) / 10
            done = subprocess.run([*_command(), *names], cwd=folder, capture_output=True, text=True, timeout=limit)
        except subprocess.TimeoutExpired:
            raise RunError(f"Graphviz took over {_SECONDS} s to lay this graph out. Use the Code tab.") from None
    results = done.stdout.split("stop\n")[:-1]
    if len(results) != len(sources):
        raise RunError(f"Graphviz failed: {done.stderr.strip()[-200:]}. Reinstall it, or pygraphviz.")
    return dict(zip(sources, results, strict=True))


def _command() -> list[str]:
    if dot := shutil.which("dot"):
        return [dot, "-Tplain"]
    wheel = importlib.util.find_spec("pygraphviz")
    if wheel is None or not wheel.submodule_search_locations:
        raise RunError("Drawing needs Graphviz. Run `pip install pygraphviz`, or put `dot` on PATH.")
    return [sys.executable, "-I", "-S", "-c", _BUNDLED_DOT, wheel.submodule_search_locations[0]]


def _drawing(picture: Picture, layout: str) -> Drawing:
    """`layout` is in Graphviz's plain format, which measures in inches from the lower left corner."""
    rows = [line.split() for line in layout.replace("\\\n", "").splitlines() if line]
    width, height = (float(number) * _POINTS for number in rows[0][2:4])
    keys = {str(place): box.key for place, box in enumerate(picture.boxes)}

    def point(x: str, y: str) -> Point:
        return round(float(x) * _POINTS, 1), round(height - float(y) * _POINTS, 1)

    centres = {keys[row[1]]: point(*row[2:4]) for row in rows if row[0] == "node"}
    edges = {(keys[row[1]], keys[row[2]]): row[4 : 4 + 2 * int(row[3])] for row in rows if row[0] == "edge"}
    splines = {ends: list(map(point, numbers[::2], numbers[1::2])) for ends, numbers in edges.items()}
    parts = [_arrow(points, centres[head]) for (_, head), points in splines.items()]
    parts += [_handle(splines[ends]) for ends in picture.arrow_names]
    parts += [_box(box, centres[box.key], "member" if picture.is_inner else "box") for box in picture.boxes]
    body = f'<g transform="translate({_MARGIN} {_MARGIN})">{"".join(parts)}</g>'
    return Drawing(body, round(width) + 2 * _MARGIN, round(height) + 2 * _MARGIN)


def _arrow(points: Sequence[Point], head: Point) -> str:
    if math.dist(points[0], head) < math.dist(points[-1], head):
        points = points[::-1]
    x, y = points[-1]
    toward = next((point for point in reversed(points) if math.dist(point, (x, y)) > 2), (x, y - 1))
    angle = math.degrees(math.atan2(y - toward[1], x - toward[0]))
    tip = f'<path class="fx-tip" d="M0 0l-5 2.6v-5.2z" transform="translate({x} {y}) rotate({angle:.0f})"/>'
    return f'<path class="fx-arrow" d="{_curve(points)}"/>{tip}'


def _curve(points: Sequence[Point]) -> str:
    return f"M{points[0][0]} {points[0][1]}C" + " ".join(f"{x} {y}" for x, y in points[1:])


def _handle(points: Sequence[Point]) -> str:
    """A wide stroke to click on, and a dot in its middle that says so."""
    start = (len(points) - 1) // 6 * 3
    weights = (1, 3, 3, 1) if len(points) % 6 == 4 else (8, 0, 0, 0)  # half way along a cubic piece, or at a joint
    x, y = (sum(w * point[axis] for w, point in zip(weights, points[start:], strict=False)) / 8 for axis in (0, 1))
    return f'<g class="fx-box fx-boundary"><path d="{_curve(points)}"/><circle cx="{x:.1f}" cy="{y:.1f}" r="3.5"/></g>'


def _box(box: Box, centre: Point, style: str) -> str:
    width, height = box.size
    radius = 8 if "input" in box.styles else 4
    frame = f'x="{-width / 2}" y="{-height / 2}" width="{width}" height="{height}" rx="{radius}"'
    parts = []
    if "repeated" in box.styles:
        parts.append(f'<rect class="fx-stack" {frame} transform="translate(3 3)"/>')
    parts.append(f"<rect {frame}/>")
    if box.shade:
        parts.append(f'<rect class="fx-heat" {frame} fill-opacity="{box.shade.opacity}"/>')
    if inner := box.inner_drawing:
        parts.append(f'<g transform="translate({-inner.width / 2} {HEADING - height / 2})">{inner.body}</g>')
    baseline = 13 - height / 2 if box.inner else -3 if box.detail else 3.4
    parts.append(f'<text y="{baseline}">{escape(box.title)}</text>')
    if box.detail:
        parts.append(f'<text class="fx-detail" y="10.5">{escape(box.detail)}</text>')
    if badge := box.badge or (box.shade and box.shade.label):
        size = 8 + 5 * len(badge)
        parts.append(
            f'<g class="fx-badge" transform="translate({width / 2 - size / 2 + 5} {-height / 2 - 2})">'
            f'<rect x="{-size / 2}" y="-6" width="{size}" height="12" rx="6"/><text y="3">{escape(badge)}</text></g>'
        )
    classes = " ".join(f"fx-{name}" for name in (style, *box.styles))
    return f'<g class="{escape(classes)}" transform="translate({centre[0]} {centre[1]})">{"".join(parts)}</g>'
