"""How the cost of `to_html` grows with a graph that has no modules to fold."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from common import report, run, timed
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

import fxlab

SMALL, LARGE = 5_000, 50_000


def _chain(count: int, edited: bool) -> fxlab.Trace:
    graph = torch.fx.Graph()
    node = graph.placeholder("x")
    for _ in range(count):
        node = graph.call_function(torch.ops.aten.sin.default, (node,))
    graph.output(node)
    gm = torch.fx.GraphModule({}, graph)
    with fxlab.record() as trace, GraphTransformObserver(gm, "pass"):
        for node in list(graph.nodes)[1:-1:10] if edited else ():
            node.target = torch.ops.aten.cos.default
    return trace


def _seconds(trace: fxlab.Trace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return timed(lambda: trace.to_html(Path(folder, "page.html")), time.process_time)


def to_html(_: torch.device) -> None:
    _seconds(_chain(10, edited=False))  # imports
    for what, edited in (("no node changes", False), ("every tenth node changes", True)):
        traces = _chain(SMALL, edited), _chain(LARGE, edited)
        turns = [[_seconds(trace) for trace in traces] for _ in range(2)]
        small, large = (statistics.median(times) for times in zip(*turns, strict=True))
        figure = f"{large / small:.1f}× ({small:.2f} s to {large:.2f} s of CPU time)"
        report(f"to_html from {SMALL:,} to {LARGE:,} nodes, {what}", figure, "about 10×", large / small < 13)


if __name__ == "__main__":
    run(to_html)
