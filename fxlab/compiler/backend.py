"""`fxlab.backend`: fxlab's pipeline as a `torch.compile` backend, or as one pass of stock Inductor."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxlab.check.peers import Peers
from fxlab.compiler.capture import Capturer
from fxlab.compiler.captured import CapturedGraph, Shared
from fxlab.compiler.settings import Patterns, Settings
from fxlab.errors import UsageError, unknown_name, warn
from fxlab.graph._torch import dynamo, graphs, hooks, origin, pre_grad
from fxlab.graph.describe import Describer
from fxlab.graph.fused_ops import inline_references
from fxlab.graph.history import GraphState, History
from fxlab.graph.nodes import module_of, written_bases
from fxlab.patterns.passes.pipeline import Pipeline
from fxlab.patterns.tracing import DecompositionsArgument
from fxlab.recording.traces import trace_of
from fxlab.targets.aten import runnable
from fxlab.targets.base import Target
from fxlab.trace.trace import Trace


class InductorPass(pre_grad.CustomGraphPass):
    """What `Backend.inductor_pass` returns. It appends to `histories` what it does to each graph.

    It traces Dynamo's graph itself, as later hooks see softmax and the norms in pieces, which no built-in matches.
    """

    __name__ = "fxlab"

    def __init__(self, settings: Settings, histories: list[History]) -> None:
        if settings.freezes:
            raise UsageError("Inside Inductor, freezing is Inductor's own. Leave freeze out, and set its 'freezing'.")
        self._settings, self._histories = settings, histories

    def __deepcopy__(self, memo: object) -> InductorPass:
        return self  # Inductor copies its settings

    def uuid(self) -> None:
        """Without one, Inductor runs this pass at every compile, so no cache can hold the work of other patterns."""

    def __call__(self, graph: fx.Graph) -> None:
        gm = module_of(graph)
        if not pre_grad.is_outermost(gm):
            return  # the body of a `cond` or a loop, which fxlab's own backend does not rewrite either
        inputs = [graphs.value_of(node) for node in graph.find_nodes(op="placeholder")]
        if _may_need_gradients(graph, inputs):
            return _leave("it may need gradients")
        dynamo.specialize_float_attributes(gm)
        with hooks.unobserved():
            aten = pre_grad.inference_graph(gm, self._settings.decompositions, inputs)
        if not pre_grad.has_same_signature(aten.graph, graph) or _returns_written_input(graph, aten.graph):
            return _leave("it takes tensor subclasses, or its inputs or results share memory that it writes")
        state = GraphState.of(aten.graph, Describer(origin.origin_of(gm, inputs)))
        captured = CapturedGraph(f"pre-grad graph {len(self._histories)}", state, Shared())
        replay = captured.replay(self._settings)
        pre_grad.add_guards(graphs.fake_mode_of(aten.graph), replay.assumptions)
        rewritten = replay.history.state.module()
        inline_references(rewritten.graph)
        pre_grad.replace_body(graph, runnable(rewritten))
        self._histories.append(replay.history)
        return None


def _may_need_gradients(graph: fx.Graph, inputs: list[object]) -> bool:
    results = [graphs.value_of(node) for node in graph.output_node().all_input_nodes]
    values = [*results, *inputs] if torch.is_grad_enabled() else [v for v in results if all(v is not i for i in inputs)]
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def _returns_written_input(captured: fx.Graph, aten: fx.Graph) -> bool:
    """The functional graph would return a copy, where the model returns the input itself or a view of it."""
    pairs = zip(captured.find_nodes(op="placeholder"), aten.find_nodes(op="placeholder"), strict=True)
    bases = written_bases(aten)
    written = graphs.storages_in([graphs.value_of(own) for own, twin in pairs if twin in bases])
    return bool(written & graphs.storages_in(list(map(graphs.value_of, captured.output_node().all_input_nodes))))


def _leave(reason: str) -> None:
    warn(f"fxlab's pass left a graph as it was, as {reason}. Use fxlab.backend(target='inductor') for such graphs.")


class Backend:
    """What `fxlab.backend` returns. Pass it to `torch.compile`."""

    __name__ = "fxlab"

    def __init__(self, settings: Settings, *, checks_ranks: bool = True) -> None:
        self._settings, self._capturer = settings, Capturer(settings.decompositions, self._run_passes)
        self._capturer.shared.runner = _BackendRunner(settings, checks_ranks)
        self._in_inductor: list[History] = []

    @property
    def trace(self) -> Trace:
        """The passes on every graph that this backend has compiled so far."""
        in_use = self._capturer.in_use(self._capturer.graphs, self._settings)
        histories = [self._capturer.history(graph, self._settings) for graph in in_use]
        return trace_of([*histories, *self._in_inductor], "", self._settings.switches)

    def refresh(self) -> None:
        """Freeze the weights anew at the next call. Until then, a frozen backend runs on its first copy of them."""
        self._capturer.shared.frozen.drop_all()

    def inductor_pass(self) -> InductorPass:
        """Make this backend's patterns and passes one pass of stock Inductor, for inference.

        Returns:
            The value for Inductor's setting `pre_grad_custom_pass`. This backend's `.trace` shows what it rewrites.

        Raises:
            FxlabError: If the backend freezes weights, which inside Inductor only Inductor can do.
        """
        return InductorPass(self._settings.for_another_compiler, self._in_inductor)

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
        return self._capturer(gm, example_inputs)

    def _run_passes(self, captured: CapturedGraph) -> None:
        """While compiling, so that a pass's error comes from the compile."""
        for graph in self._capturer.in_use([captured], self._settings):
            graph.replay(self._settings)


class _BackendRunner:
    """A `GraphRunner` whose settings never change."""

    def __init__(self, settings: Settings, checks_ranks: bool) -> None:
        self.settings, self._checks_ranks = settings, checks_ranks
        self._checked: set[object] = set()  # graphs, and the process groups in them

    def run_graph(self, graph: CapturedGraph, args: Sequence[object]) -> object:
        if graph not in self._checked:
            self._check_ranks(graph)
        return graph.program(self.settings, args)[1].run(*args)

    def _check_ranks(self, graph: CapturedGraph) -> None:
        """Once per group, not per graph: a rank may capture again when the others do not."""
        peers = Peers.of([graph.state])
        peers.require_real()
        if self._checks_ranks and (new := Peers(tuple(name for name in peers.groups if name not in self._checked))):
            new.require_same_program("backend", self.settings.switches, [graph.replay(self.settings).history.state])
        self._checked |= {graph, *peers.groups}


def backend(
    *,
    patterns: Patterns | None = None,
    pipeline: Pipeline | None = None,
    target: str | Target = "aten",
    freeze: bool = False,
    cuda_graphs: bool = False,
    decompositions: DecompositionsArgument = None,
    observers: Iterable[object] = (),
    disable: str | Iterable[str] = (),
) -> Backend:
    """Make fxlab's pipeline a backend for `torch.compile`. In gradients and dynamic sizes it follows its caller.

    Args:
        patterns: Built-in names, `Pattern`s and `PatternMatcherPass`es. By default, all built-in patterns.
        pipeline: The passes. By default, `Pipeline.default()`.
        target: What runs the result: "aten", "inductor", "onnxruntime", "tensorrt" or a `Lowering`.
        freeze: Make a copy of the weights constants. Later writes to them have no effect until `refresh()`.
        cuda_graphs: Capture a CUDA graph for each input shape, and replay it.
        decompositions: Ops to split while capturing: a list of ops to split as torch does, or `{op: function}`.
        observers: Objects with any of the methods `before_pass`, `after_pass` and `pass_failed`.
        disable: The names of passes and patterns to switch off.

    Returns:
        The backend. Its `.trace` has the passes on every graph that it has compiled.

    Example:
        >>> backend = fxlab.backend(patterns=["mul_add"])
        >>> _ = torch.compile(lambda x, y: x * 2.0 + y, backend=backend)(torch.ones(4), torch.ones(4))
        >>> backend.trace.rewrite_counts()
        Counter({'mul_add': 1})
    """
    settings = Settings.of(patterns, pipeline, target, freeze, cuda_graphs, decompositions, observers)
    return Backend(settings.without(disable))


def named_backend(
    gm: fx.GraphModule, inputs: Sequence[object], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """`torch.compile(model, backend="fxlab", options={...})`, with the options of `backend` and of `Lowering`."""
    if mode:
        raise UsageError(f"The fxlab backend has no mode {mode!r}. Pass options={{'target': ...}} in its place.")
    own = inspect.signature(backend).parameters
    chosen = {name: value for name, value in (options or {}).items() if name in own}
    if others := {name: value for name, value in (options or {}).items() if name not in own}:
        from fxlab.targets.engines.settings import Lowering

        known = inspect.signature(Lowering).parameters
        if unknown := others.keys() - known.keys():
            raise unknown_name("option", min(unknown), [*own, *known])
        chosen["target"] = Lowering(others.pop("engine", chosen.get("target", "tensorrt")), **others)
    # This backend serves one capture, and the other ranks may not be capturing.
    disable = chosen.pop("disable", ())
    return Backend(Settings.of(**chosen).without(disable), checks_ranks=False)(gm, inputs)
