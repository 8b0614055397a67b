"""fxlab's own pipeline as a lab's compiler. It captures once, and each setting is a replay of the passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from fxlab.check.judge import copies_of
from fxlab.check.sandbox import Sandbox, sandbox_for
from fxlab.check.workload import Workload
from fxlab.compiler.backend import Backend
from fxlab.compiler.capture import Capturer
from fxlab.compiler.captured import CapturedGraph
from fxlab.compiler.protocol import MOST_CALLS_KEPT, NO_GRAPH, Compiled, GraphCall, Twin
from fxlab.compiler.replay import Replay
from fxlab.compiler.settings import Settings
from fxlab.errors import RunError
from fxlab.graph._torch import autograd, dynamo
from fxlab.graph.history import History
from fxlab.patterns.attention import has_gpu_dropout, write_out_dropout
from fxlab.patterns.passes.base import Pass
from fxlab.patterns.passes.pipeline import Pipeline
from fxlab.recording.traces import trace_of
from fxlab.targets.base import Program
from fxlab.targets.choice import NAMES
from fxlab.trace.kernels import Schedule
from fxlab.trace.records import Switch
from fxlab.trace.trace import Trace

RunGraph = Callable[[CapturedGraph, Sequence[Any]], Any]

_WRITE_OUT_DROPOUT = Pass("write_out_dropout", lambda gm, context: write_out_dropout(gm), before_autograd=True)
_DROPOUT_NOTE = (
    "A GPU's attention kernel draws other random numbers than eager, so attention with dropout was compared as plain "
    "ops on the kernel's operands. The kernel itself was not compared."
)


class OwnPipeline:
    """It meets the `Compiler` protocol."""

    name = "fxlab"
    targets: Sequence[str] = NAMES
    toggle_runs_model = False

    def __init__(self, workload: Workload, settings: Settings, dynamic: bool | None) -> None:
        self.dynamic, self._title = dynamic, workload.name
        self.capturer = Capturer(settings.decompositions)
        self.trace_changed = self.capturer.shared.trace_changed
        self.dynamo = dynamo.PrivateCompile(workload.model, self._capture, dynamic)
        with sandbox_for(workload, copy_parameters=True) as sandbox:
            PipelineRunner(self, settings.as_captured, lambda graph, args: graph.as_captured(*args)).capture(sandbox)
        if not self.capturer.graphs:
            raise RunError(NO_GRAPH)
        self.capturer.shown = list(self.capturer.graphs)

    def _capture(self, gm: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., Any]:
        with dynamo.eager_backward_compile():
            compiled, shared = self.capturer(gm, inputs), self.capturer.shared
        trains = any(graph.part_of for graph in self.capturer.graphs)
        return autograd.noting_for_backward(compiled, lambda: shared.runner) if trains else compiled

    def graphs(self, settings: Settings) -> list[CapturedGraph]:
        """Those that the example call runs."""
        return self.capturer.in_use(self.capturer.shown, settings)

    def switches(self, settings: Settings) -> tuple[Switch, ...]:
        return settings.switches

    def histories(self, settings: Settings) -> list[History]:
        return [self.capturer.history(graph, settings) for graph in self.graphs(settings)]

    def trace(self, settings: Settings) -> Trace:
        return trace_of(self.histories(settings), self._title, settings.switches)

    def compile(self, settings: Settings) -> PipelineRunner:
        return PipelineRunner(self, settings)

    def refresh(self, only_if_changed: bool) -> None:
        if not only_if_changed:  # each runner looks for changes by itself
            self.capturer.shared.frozen.drop_all()

    def on(self, workload: Workload, settings: Settings) -> OwnPipeline:
        return OwnPipeline(workload, settings, self.dynamic)

    def as_backend(self, settings: Settings) -> Backend:
        return Backend(settings)


class PipelineRunner(Compiled):
    """Runs each graph as the target has built it, or else by `run_graph`. It is a `GraphRunner`."""

    def __init__(self, compiler: OwnPipeline, settings: Settings, run_graph: RunGraph | None = None) -> None:
        super().__init__(compiler.dynamo)
        self.settings, self._compiler, self._run_graph = settings, compiler, run_graph
        self._replays: set[Replay] = set()  # held here, so that timing several settings in turn never builds one again
        # The first call compares all frozen weights with their copies. Later ones start alike, and are timed.
        self._checks_weights = settings.freezes

    def call(self, *args: object, **kwargs: object) -> Any:
        shared = self._compiler.capturer.shared
        shared.runner = self
        try:
            return self.dynamo.function(*args, **kwargs)
        finally:
            self._checks_weights = False
            del shared.runner

    def run_graph(self, graph: CapturedGraph, args: Sequence[Any]) -> Any:
        if self._checks_weights:
            graph.shared.frozen.drop_changed(args[at] for at in graph.weight_positions)
        return self._run_graph(graph, args) if self._run_graph else self._program(graph, args)[1].run(*args)

    def _program(self, graph: CapturedGraph, args: Sequence[Any]) -> tuple[Replay, Program]:
        replay, program = graph.program(self.settings, args)
        self._replays.add(replay)
        if not any(program is known for known in self.programs):
            self.programs.append(program)
        return replay, program

    def _after_each_graph(self, sandbox: Sandbox, note: Callable[[Replay, Program, Sequence[object]], None]) -> None:
        """Run the model once, and tell `note` of each program that has run, with its inputs."""

        def run(graph: CapturedGraph, args: Sequence[object]) -> object:
            replay, program = self._program(graph, args)
            results = program.run(*args)
            note(replay, program, args)
            return results

        PipelineRunner(self._compiler, self.settings, run).observe(sandbox)

    def twin(self) -> Twin | None:
        fused = (training.replay(self.settings) for training in self._compiler.capturer.training.values())
        if not any(has_gpu_dropout(replay.history.state) for replay in fused):
            return None
        settings = replace(self.settings, pipeline=Pipeline([*self.settings.pipeline, _WRITE_OUT_DROPOUT]))
        return Twin(self._compiler.compile(replace(settings, observers=())), _DROPOUT_NOTE)

    def generated_code(self, sandbox: Sandbox) -> dict[str, str]:
        code: dict[str, str] = {}
        self._after_each_graph(sandbox, lambda replay, program, args: code.update(program.code(args)))
        return code

    def schedules(self, sandbox: Sandbox) -> tuple[Schedule, ...]:
        from fxlab.targets.unfused import schedule_of_program

        found: dict[str, Schedule] = {}

        def note(replay: Replay, program: Program, args: Sequence[object]) -> None:
            if (label := replay.history.label) not in found:
                found[label] = schedule_of_program(program, label, replay.history, self.settings.target, args)

        self._after_each_graph(sandbox, note)
        return tuple(found[graph.label] for graph in self._compiler.graphs(self.settings) if graph.label in found)

    def graph_calls(self, sandbox: Sandbox) -> list[GraphCall]:
        inputs: dict[int, Sequence[object]] = {}
        calls: dict[int, list[GraphCall]] = {}

        def run(graph: CapturedGraph, args: Sequence[object]) -> object:
            kept = calls.setdefault(graph.capture, [])
            if not graph.label.endswith("backward") and len(kept) < MOST_CALLS_KEPT:
                kept.append(self._new_call(graph, inputs[graph.capture]))
            # Backward graphs run in the reverse order of their forward ones.
            if call := next((call for call in reversed(kept) if graph.label not in call.aten_inputs), None):
                call.aten_inputs[graph.label] = copies_of(args)
                call.histories.append(graph.for_call(self.settings, args)[1].history)
            return graph.as_captured(*args)

        with self.dynamo.tapping(lambda capture, args: inputs.update({capture: copies_of(args)})):
            PipelineRunner(self._compiler, self.settings, run).observe(sandbox)
        return [call for kept in calls.values() for call in kept]

    def _new_call(self, graph: CapturedGraph, inputs: Sequence[object]) -> GraphCall:
        training = self._compiler.capturer.training.get(graph.capture)
        if not training or not training.fused(self.settings):
            return GraphCall(graph.earlier[0].state, inputs, [])
        # Under the label of the whole, since the forward graph that autograd made of it has other results.
        earlier = replace(training.replay(self.settings).history, label=graph.part_of, part_of="")
        return GraphCall(earlier.moments[0].state, inputs, [earlier], {earlier.label: inputs})
