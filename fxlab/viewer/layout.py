"""Placing boxes with Graphviz's `dot`, in a subprocess with a time limit.

Only sizes and arrows go into the DOT source. No text of the graph does, so none can break it.
"""

import functools
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import graphviz

from fxlab.errors import RunError
from fxlab.viewer.picture import Picture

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


class Layout(NamedTuple):
    size: Point
    centres: tuple[Point, ...]  # in the order of the boxes
    curves: tuple[tuple[int, int, tuple[Point, ...]], ...]  # tail, head, and the points of a cubic spline


def dot_source(picture: Picture) -> str:
    spacing = {"nodesep": "0.12", "ranksep": "0.3" if picture.arrow_names else "0.16"}
    graph = graphviz.Digraph(
        graph_attr={"nslimit": "4"} | (_INNER_SPACING if picture.is_inner else spacing),
        node_attr={"shape": "box", "fixedsize": "true", "label": ""},
        edge_attr={"arrowhead": "none"},
    )
    for place, box in enumerate(picture.boxes):
        width, height = (f"{points / _POINTS:.3f}" for points in box.size)
        graph.node(f"n{place}", width=width, height=height)
    graph.edges((f"n{tail}", f"n{head}") for tail, head in picture.numbered_arrows())
    return str(graph.source)


def lay_out(pictures: Sequence[Picture]) -> list[Layout]:
    sources = [dot_source(picture) for picture in pictures]
    distinct = tuple(dict.fromkeys(sources))
    layouts = dict(zip(distinct, _layouts(distinct), strict=True)) if distinct else {}
    return [layouts[source] for source in sources]


@functools.lru_cache(maxsize=128)
def _layouts(sources: tuple[str, ...]) -> list[Layout]:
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
    return [_parse(result) for result in results]


def _command() -> list[str]:
    if dot := shutil.which("dot"):
        return [dot, "-Tplain"]
    wheel = importlib.util.find_spec("pygraphviz")
    if wheel is None or not wheel.submodule_search_locations:
        raise RunError("Drawing needs Graphviz. Run `pip install pygraphviz`, or put `dot` on PATH.")
    return [sys.executable, "-I", "-S", "-c", _BUNDLED_DOT, wheel.submodule_search_locations[0]]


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
