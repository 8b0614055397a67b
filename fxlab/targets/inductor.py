"""Handing the rewritten graph to Inductor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxlab._torch import dynamo, inductor
from fxlab.ops.kernels import inline_references
from fxlab.passes.base import describe_pass
from fxlab.passes.pipeline import Pipeline
from fxlab.passes.tune_linears import gains_from_tuning, tune_linears
from fxlab.targets.aten import runnable
from fxlab.targets.base import Build, Program, without_reinplacing

_TUNE_LINEARS = describe_pass(tune_linears)


@dataclass(frozen=True)
class Inductor:
    name = "inductor"

    def adapt(self, pipeline: Pipeline) -> Pipeline:
        return Pipeline([*without_reinplacing(pipeline), _TUNE_LINEARS])

    def build(self, gm: fx.GraphModule, build: Build) -> Program:
        # As opaque ops they would wall off the fusions that Inductor makes with their neighbours.
        inline_references(gm.graph, keep=gains_from_tuning)
        module, sources = runnable(gm), list[str]()
        for device in {arg.device for arg in build.args if isinstance(arg, torch.Tensor)}:
            if missing := inductor.missing_compiler(device):
                return Program(
                    module.forward, [f"Inductor did not run, as {missing}: these are unfused reference ops."]
                )

        def code(_: Sequence[object]) -> dict[str, str]:
            return {f"Inductor, {build.label}": "\n".join(sources)}

        if not build.dynamic:
            with inductor.collecting_code(sources), inductor.eager_random_numbers():
                return Program(inductor.compile_graph(module, build.args), code=code)

        # Inductor adds guards on sizes as it compiles, and only a Dynamo frame of its own will check them.
        def backend(captured: fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
            with inductor.collecting_code(sources), inductor.eager_random_numbers():
                return dynamo.lookup_backend("inductor")(captured, inputs)

        compiled = dynamo.PrivateCompile(module.forward, backend, dynamic=True)

        def run(*args: object) -> Any:
            with compiled.settings(), torch.no_grad():
                return compiled.function(*args)

        return Program(run, code=code)
