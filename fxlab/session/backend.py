"""`fxlab.backend`: fxlab's pipeline as a `torch.compile` backend. A lab uses the same one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import fx

from fxlab._torch import dynamo
from fxlab.errors import UsageError, unknown_name
from fxlab.observe.describe import Describer
from fxlab.observe.evidence import Moment
from fxlab.observe.state import GraphState
from fxlab.observe.tracks import CAPTURE
from fxlab.session.graph import CapturedGraph
from fxlab.session.record import trace_of
from fxlab.session.settings import Settings
from fxlab.trace.trace import Trace

Intercept = Callable[[CapturedGraph, Sequence[Any]], Any]


class Backend:
    """Captures ATen graphs. Each call of one runs it under the `settings` of that moment, or through `intercept`."""

    __name__ = "fxlab"

    def __init__(self, settings: Settings, *, replay_at_capture: bool = True) -> None:
        self.settings = settings
        self.graphs: list[CapturedGraph] = []
        self.intercept: Intercept | None = None
        self.progress: Callable[[str], None] = lambda message: None
        self._replay_at_capture = replay_at_capture
        self._captures = 0

    @property
    def trace(self) -> Trace:
        """The passes on every graph that this backend has compiled so far."""
        return trace_of([graph.replay(self.settings).history for graph in self.graphs], "", self.settings.switches)

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        dynamo.specialize_float_attributes(gm)
        describer, label = Describer(dynamo.origin_of(gm, example_inputs)), f"graph {self._captures}"
        at_torch_level = [Moment(CAPTURE, GraphState.of(gm.graph, describer))]
        real_inputs = list(example_inputs)

        def compiler(part: str) -> Callable[..., Any]:
            def compile_graph(aten: fx.GraphModule, _: Any) -> Any:
                graph = CapturedGraph(f"{label} {part}".strip(), aten, describer, bool(part), at_torch_level)
                if not part:
                    graph.weights = {position: real_inputs[outer] for position, outer in graph.weight_positions.items()}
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
        return graph.program(self.settings, args, self.progress).run(*args)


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
    return backend(**chosen)(gm, example_inputs)
