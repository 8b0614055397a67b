"""Running the graph as it stands, op by op."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.node import Argument

from fxlab.graph._torch import graphs, inductor
from fxlab.graph.fused_ops import call_kernels_directly, kernel_of
from fxlab.graph.nodes import RESHAPES, aten, calls
from fxlab.patterns.passes.pipeline import Pipeline
from fxlab.targets.base import Build, Program


def views_to_reshapes(graph: fx.Graph) -> None:
    """A user's replacement may lay its result out otherwise, and a view of that would raise where a reshape copies."""
    for node in graph.nodes:
        if calls(node, *RESHAPES):
            graphs.retarget(node, node.op, aten.reshape.default)


def runnable(gm: fx.GraphModule) -> fx.GraphModule:
    views_to_reshapes(gm.graph)
    return fx.GraphModule(gm, gm.graph)


@dataclass(frozen=True)
class Aten:
    name = "aten"

    def adapt(self, pipeline: Pipeline) -> Pipeline:
        return pipeline

    def build(self, gm: fx.GraphModule, build: Build) -> Program:
        devices = {graphs.value_of(node.args[0]).device for node in gm.graph.nodes if kernel_of(node.target)}
        lacking = filter(None, map(inductor.missing_compiler, devices))
        notes = [f"Fused ops ran as their unfused references, as {reason}." for reason in lacking]
        module = runnable(gm)
        graph = copy.deepcopy(module.graph)
        call_kernels_directly(graph)
        if build.mark:
            for node in [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]:
                with graph.inserting_before(node):
                    add_call(graph, "mark", build.mark, "" if node.op == "output" else node.name)
        return Program(
            fx.GraphModule(gm, graph).forward,
            notes,
            lambda args: {title: source for _, title, source in _kernel_code(module, args)},
            node_code=lambda args: {name: source for name, _, source in _kernel_code(module, args)},
        )


def add_call(graph: fx.Graph, name: str, function: Callable[..., object], *args: Argument) -> fx.Node:
    def call(*values: object) -> object:  # FX can only name a plain function
        return function(*values)

    return graph.create_node("call_function", call, args, name=name)


def _kernel_code(module: fx.GraphModule, args: Sequence[Any]) -> list[tuple[str, str, str]]:
    """For each fused op that has a generated kernel: its node's name, a title, and the source."""
    code = []

    class Collector(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            result = super().run_node(node)
            if kernel := kernel_of(node.target):
                args = self.fetch_args_kwargs_from_env(node)[0]
                if sources := kernel.compiled_for(args).sources:
                    code.append((node.name, f"{str(node.target).split('.')[1]} {list(args[0].shape)}", sources[-1]))
            return result

    with torch.no_grad():
        Collector(module).run(*args)
    return code
