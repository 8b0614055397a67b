"""`fxlab.backend`: fxlab's pipeline as a `torch.compile` backend."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import fx

from fxlab.check.peers import Peers
from fxlab.compiler.capture import Capturer
from fxlab.compiler.captured import CapturedGraph
from fxlab.compiler.settings import Patterns, Settings
from fxlab.errors import UsageError, unknown_name
from fxlab.graph.history import History
from fxlab.patterns.passes.pipeline import Pipeline
from fxlab.patterns.tracing import DecompositionsArgument
from fxlab.recording.traces import trace_of
from fxlab.targets.base import Target
from fxlab.trace.trace import Trace

if TYPE_CHECKING:
    from fxlab.compiler.in_inductor import InductorPass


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
        from fxlab.compiler.in_inductor import InductorPass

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
    gm: fx.GraphModule,
    example_inputs: Sequence[object],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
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
    return Backend(Settings.of(**chosen).without(disable), checks_ranks=False)(gm, example_inputs)
