"""Placing boxes with Graphviz's `dot`, in a subprocess with a time limit.

Only sizes and arrows go into the DOT source. No text of the graph does, so none can break it.
"""

import functools
import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import graphviz

from fxlab.errors import RunError
from fxlab.view.picture import Picture

_SECONDS = 30
_POINTS = 72

# The pygraphviz wheel holds Graphviz as a library, with no `dot` program.
_BUNDLED_DOT = """
import sys, pygraphviz
for source in sys.stdin.read().split("digraph")[1:]:
    sys.stdout.buffer.write(pygraphviz.AGraph(string="digraph" + source).draw(format="plain", prog="dot"))
"""

Point = tuple[float, float]


class Layout(NamedTuple):
    size: Point
    centres: tuple[Point, ...]  # in the order of the boxes
    curves: tuple[tuple[int, int, tuple[Point, ...]], ...]  # tail, head, and the points of a cubic spline


def dot_source(picture: Picture) -> str:
    graph = graphviz.Digraph(
        graph_attr={"nodesep": "0.12", "ranksep": "0.16", "nslimit": "4"},
        node_attr={"shape": "box", "fixedsize": "true", "label": ""},
        edge_attr={"arrowhead": "none"},
    )
    index = {box.key: f"n{place}" for place, box in enumerate(picture.boxes)}
    for box in picture.boxes:
        graph.node(index[box.key], width=f"{box.size[0] / _POINTS:.3f}", height=f"{box.size[1] / _POINTS:.3f}")
    graph.edges((index[tail], index[head]) for tail, head in picture.arrows)
    return str(graph.source)


def lay_out(pictures: Sequence[Picture]) -> list[Layout]:
    sources = [dot_source(picture) for picture in pictures]
    distinct = tuple(dict.fromkeys(sources))
    layouts = dict(zip(distinct, _layouts(distinct), strict=True)) if distinct else {}
    return [layouts[source] for source in sources]


@functools.lru_cache(maxsize=128)
def _layouts(sources: tuple[str, ...]) -> list[Layout]:
    try:
        done = subprocess.run(
            _command(), input="".join(sources), capture_output=True, text=True, timeout=_SECONDS + len(sources) / 10
        )
    except subprocess.TimeoutExpired:
        raise RunError(f"Graphviz took over {_SECONDS} s to lay this graph out. Use the Code tab.") from None
    results = done.stdout.split("stop\n")[:-1]
    if len(results) != len(sources):
        raise RunError(f"Graphviz failed: {done.stderr.strip()[-200:]}. Reinstall it, or pygraphviz.")
    return [_parse(result) for result in results]


def _command() -> list[str]:
    if dot := shutil.which("dot"):
        return [dot, "-Tplain"]
    if importlib.util.find_spec("pygraphviz") is None:
        raise RunError("Drawing needs Graphviz. Run `pip install pygraphviz`, or put `dot` on PATH.")
    return [sys.executable, "-P", "-c", _BUNDLED_DOT]


def _parse(plain: str) -> Layout:
    rows = [line.split() for line in plain.replace("\\\n", "").splitlines() if line]
    width, height = (float(number) * _POINTS for number in rows[0][2:4])

    def point(x: str, y: str) -> Point:
        return round(float(x) * _POINTS, 1), round(height - float(y) * _POINTS, 1)

    centres = {int(row[1][1:]): point(*row[2:4]) for row in rows if row[0] == "node"}
    curves = [
        (int(row[1][1:]), int(row[2][1:]), tuple(point(*row[4 + 2 * i : 6 + 2 * i]) for i in range(int(row[3]))))
        for row in rows
        if row[0] == "edge"
    ]
    return Layout((width, height), tuple(centres[place] for place in sorted(centres)), tuple(curves))
