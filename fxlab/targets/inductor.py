"""Handing the rewritten graph to Inductor."""

import copy
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from fxlab.graph._torch import autograd, graphs, inductor
from fxlab.graph._torch.shapes import AnySize
from fxlab.graph._torch.watching import Watch, watching
from fxlab.graph.fused_ops import inline_references, kernel_of
from fxlab.graph.nodes import CASTS, aten, calls, op_name, tensors_of
from fxlab.patterns.attention_cap import runs_tiled
from fxlab.patterns.passes.base import describe_pass
from fxlab.patterns.passes.pipeline import Pipeline
from fxlab.patterns.passes.tune_linears import gains_from_tuning, tune_linears
from fxlab.targets.aten import Aten, runnable
from fxlab.targets.base import Build, Program, warn_and_note, without_reinplacing

_TUNE_LINEARS = describe_pass(tune_linears)


@dataclass(frozen=True)
class Inductor:
    name = "inductor"

    def adapt(self, pipeline: Pipeline) -> Pipeline:
        return Pipeline([*without_reinplacing(pipeline), _TUNE_LINEARS])

    def build(self, gm: fx.GraphModule, build: Build) -> Program:
        autograd.unwrap_attention_without_dropout(gm.graph)
        autograd.forget_checkpoints(gm.graph)
        if any(map(autograd.repeats_random_op, gm.graph.nodes)):
            program = Aten().build(gm, build)
            reason = "Inductor cannot take a random op that is checkpointed"
            warn_and_note(program.notes, f"{build.label} runs op by op, as {reason}.")
            return program
        keeps_casts = _rounding_shows(gm.graph)
        # As opaque ops they would wall off the fusions that Inductor makes with their neighbours.
        inline_references(gm.graph, keep=lambda node: gains_from_tuning(node) or runs_tiled(node))
        module, devices = runnable(gm), {arg.device for arg in build.args if isinstance(arg, torch.Tensor)}
        if missing := next(filter(None, map(inductor.missing_compiler, devices)), None):
            return Program(module.forward, [f"Inductor did not run, as {missing}: these are unfused reference ops."])
        return _compiled(module, build, keeps_casts)


def _compiled(module: fx.GraphModule, build: Build, keeps_casts: bool) -> Program:
    label, snapshot, sources = build.label, build.snapshot, list[str]()
    program = Program(module.forward, code=lambda args: {f"Inductor, {label}": "\n".join(sources)})
    compile_graph = inductor.compile_for_fakes if build.dynamic else inductor.compile_graph

    def compile_for(inputs: Sequence[object]) -> Callable[..., Sequence[object]]:
        gm, missed = fx.GraphModule(module, copy.deepcopy(module.graph)), dict[str, str]()

        def start(watch: Watch) -> None:
            from fxlab.recording.watchers.scheduler import collect_schedules  # which binds many private names

            collect_schedules(watch, gm, label, snapshot, program.schedules)

        with (
            graphs.real_tensors(),
            inductor.collecting_code(sources),
            inductor.eager_random_numbers(),
            inductor.rounding_at_casts(keeps_casts),
            watching({"Inductor's kernels": start}, missed, threading.get_ident()),
        ):
            run = compile_graph(gm, inputs)
        program.unseen += missed.values()
        return run

    if build.dynamic:
        program.run = AnySize(list(map(graphs.value_of, module.graph.find_nodes(op="placeholder"))), compile_for)
        program.run.compile(build.args)
    else:
        program.run = compile_for(build.args)
    return program


def _rounding_shows(graph: fx.Graph) -> bool:
    """Whether a value that was cast down goes on in another dtype, with no matmul or the like to store it first.

    Elsewhere, as after the norms of a half-precision model, a cast that Inductor skips is one rounding among many.
    """
    rounded: dict[fx.Node, torch.dtype] = {}
    for node in (node for node in graph.nodes if node.op == "call_function"):
        read = {rounded[used] for used in node.all_input_nodes if used in rounded}
        if (kernel := kernel_of(node.target)) and kernel.keeps_casts:
            return True
        if not read and not calls(node, *CASTS, aten.copy.default):
            continue
        if re.search("mm$|convolution|attention|linear", op_name(node)):
            continue
        made = _dtypes_of(node)
        if read and made - read:
            return True
        sources = _dtypes_of(*node.all_input_nodes) - made
        is_down = any(d.is_floating_point and (d.itemsize <= 2 or torch.float64 in sources) for d in made)
        if made and (read or (sources and is_down)):
            rounded[node] = made.pop()
    return False


def _dtypes_of(*nodes: fx.Node) -> set[torch.dtype]:
    return {tensor.dtype for tensor in tensors_of(*nodes)}
