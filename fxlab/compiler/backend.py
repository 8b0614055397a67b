"""`fxlab.backend`: fxlab's pipeline as a `torch.compile` backend. A lab uses the same one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import fx

from fxlab._torch import dynamo
from fxlab.compiler.captured import CapturedGraph
from fxlab.compiler.settings import Settings
from fxlab.distributed.groups import note_group_sizes
from fxlab.distributed.peers import Peers
from fxlab.errors import UsageError, unknown_name
from fxlab.evidence.history import Moment
from fxlab.graph.describe import Describer
from fxlab.graph.state import GraphState
from fxlab.recording.record import trace_of
from fxlab.trace.records import CAPTURE
from fxlab.trace.trace import Trace

Intercept = Callable[[CapturedGraph, Sequence[Any]], Any]


class Backend:
    """Captures ATen graphs. Each call of one runs it under the `settings` of that moment, or through `intercept`."""

    __name__ = "fxlab"

    def __init__(self, settings: Settings, *, replay_at_capture: bool = True) -> None:
        self.settings = settings
        self.graphs: list[CapturedGraph] = []
        self.shown: list[CapturedGraph] = []  # those of a lab's example call
        self.intercept: Intercept | None = None
        self._replay_at_capture = replay_at_capture
        self._captures = 0
        self.checks_ranks = True
        self._checked: set[object] = set()  # graphs, and the process groups in them

    @property
    def trace(self) -> Trace:
        """The passes on every graph that this backend has compiled so far."""
        return trace_of([graph.history(self.settings) for graph in self.graphs], "", self.settings.switches)

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        dynamo.specialize_float_attributes(gm)
        describer, label = Describer(dynamo.origin_of(gm, example_inputs)), f"graph {self._captures}"
        at_torch_level = [Moment(CAPTURE, GraphState.of(gm.graph, describer))]
        real_inputs = list(example_inputs)

        def compiler(part: str) -> Callable[..., Any]:
            def compile_graph(aten: fx.GraphModule, _: Any) -> Any:
                note_group_sizes(aten.graph)
                graph = CapturedGraph(f"{label} {part}".strip(), aten, describer, bool(part), at_torch_level)
                # After Dynamo's code was dropped, the same graph comes again. It takes its old place in the trace.
                for index, old in enumerate(self.shown):
                    if old.state.snapshot == graph.state.snapshot:
                        graph = self.shown[index] = CapturedGraph(
                            old.label, aten, describer, bool(part), at_torch_level
                        )
                        self.graphs.remove(old)
                        break
                if not part:
                    inputs = aten.graph.find_nodes(op="placeholder")
                    graph.weights = {at: dynamo.input_value(inputs[at], real_inputs) for at in graph.weight_positions}
                if self._replay_at_capture:
                    graph.replay(self.settings)
                self.graphs.append(graph)
                return dynamo.make_boxed_func(lambda *args: self._run(graph, args))

            return compile_graph

        compiled = dynamo.aot_autograd(
            inference_compiler=compiler(""),
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            decompositions=dict(self.settings.decompositions),
            keep_inference_input_mutations=True,
        )(gm, example_inputs)
        real_inputs.clear()  # the backward compiler outlives this call
        self._captures += 1
        return compiled

    def _run(self, graph: CapturedGraph, args: Sequence[Any]) -> Any:
        if self.intercept:
            return self.intercept(graph, args)
        if graph not in self._checked:
            self._check_ranks(graph)
        return graph.program(self.settings, args, lambda message: None).run(*args)

    def _check_ranks(self, graph: CapturedGraph) -> None:
        """Once per group, not per graph: a rank may capture again when the others do not."""
        peers = Peers.of([graph.state])
        peers.require_real()
        if self.checks_ranks and (new := Peers(tuple(name for name in peers.groups if name not in self._checked))):
            new.require_same_program("backend", self.settings.switches, [graph.replay(self.settings).history.state])
        self._checked |= {graph, *peers.groups}


def backend(
    *,
    patterns: Any = None,
    pipeline: Any = None,
    target: Any = "aten",
    freeze: bool = False,
    cuda_graphs: bool = False,
    decompositions: Any = None,
    observers: Iterable[Any] = (),
) -> Backend:
    """A backend for `torch.compile(model, backend=fxlab.backend(...))`. The options are those of `explore`."""
    return Backend(Settings.of(patterns, pipeline, target, freeze, cuda_graphs, decompositions, observers))


def named_backend(
    gm: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """`torch.compile(model, backend="fxlab", options={...})`, with the options of `backend` and of `Lowering`."""
    if mode:
        raise UsageError(f"The fxlab backend has no mode {mode!r}. Pass options={{'target': ...}} in its place.")
    own = inspect.signature(backend).parameters
    chosen = {name: value for name, value in (options or {}).items() if name in own}
    if others := {name: value for name, value in (options or {}).items() if name not in own}:
        from fxlab.targets.engines.settings import Lowering

        known = inspect.signature(Lowering).parameters
        for name in others.keys() - known.keys():
            raise unknown_name("option", name, [*own, *known])
        chosen["target"] = Lowering(others.pop("engine", chosen.get("target", "tensorrt")), **others)
    made = backend(**chosen)
    made.checks_ranks = False  # it serves one capture, and the other ranks may not be capturing
    return made(gm, example_inputs)
