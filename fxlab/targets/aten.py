"""Running the graph as it stands, op by op."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.node import Target

from fxlab._torch import graphs, inductor
from fxlab.graph.nodes import RESHAPES, aten, calls
from fxlab.ops.kernels import call_kernels_directly, kernel_of
from fxlab.passes.pipeline import Pipeline
from fxlab.targets.base import Build, Program


def runnable(gm: fx.GraphModule) -> fx.GraphModule:
    """A user's replacement may lay its result out otherwise, and a view of that would raise where a reshape copies."""
    for node in gm.graph.nodes:
        if calls(node, *RESHAPES):
            graphs.retarget(node, node.op, aten.reshape.default)
    return fx.GraphModule(gm, gm.graph)


def op_by_op(gm: fx.GraphModule) -> fx.GraphModule:
    """What this target runs. Nothing can trace it any more."""
    graph = copy.deepcopy(runnable(gm).graph)
    call_kernels_directly(graph)
    return fx.GraphModule(gm, graph)


@dataclass(frozen=True)
class Aten:
    name = "aten"

    def adapt(self, pipeline: Pipeline) -> Pipeline:
        return pipeline

    def build(self, gm: fx.GraphModule, build: Build) -> Program:
        devices = {graphs.value_of(node.args[0]).device for node in gm.graph.nodes if kernel_of(node.target)}
        lacking = filter(None, map(inductor.missing_compiler, devices))
        notes = [f"Fused ops ran as their unfused references, as {reason}." for reason in lacking]
        return Program(op_by_op(gm).forward, notes, lambda args: _kernel_code(runnable(gm), args))


def _kernel_code(module: fx.GraphModule, args: Sequence[Any]) -> dict[str, str]:
    code: dict[str, str] = {}

    class Collector(fx.Interpreter):
        def call_function(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = super().call_function(target, args, kwargs)
            if (kernel := kernel_of(target)) and (sources := kernel.compiled_for(args).sources):
                code[f"{str(target).split('.')[1]} {list(args[0].shape)}"] = sources[-1]
            return result

    with torch.no_grad():
        Collector(module).run(*args)
    return code
