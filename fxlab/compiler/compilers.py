"""The two things that a lab can explore: fxlab's own pipeline, and somebody else's backend."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxlab._torch import dynamo, inductor
from fxlab.compiler.backend import Backend, Intercept
from fxlab.compiler.captured import CapturedGraph
from fxlab.compiler.replay import Recent
from fxlab.compiler.settings import Settings
from fxlab.errors import FxlabError, RunError, WrongTypeError, brief, unknown_name
from fxlab.evidence.history import History
from fxlab.recording.record import switches_seen, trace_of
from fxlab.recording.recorder import Recorder
from fxlab.targets.base import Program
from fxlab.trace.records import Switch
from fxlab.trace.trace import Trace
from fxlab.workload.workload import Workload


@dataclass
class Runner:
    """The compiled model under fixed settings. Call it inside `context`, which is too slow to time with it."""

    call: Callable[..., Any]
    context: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    programs: list[Program] = field(default_factory=list)  # those that have run
    sources: list[str] = field(default_factory=list)  # the code that another backend had Inductor generate


def _capture(workload: Workload, runner: Runner, captured: Callable[[], bool]) -> None:
    with workload.sandbox() as sandbox, runner.context():
        try:
            runner.call(*sandbox.workload.args, **sandbox.workload.kwargs)
        except FxlabError:
            raise
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            raise RunError(f"The model runs in eager mode, but compiling it fails: {brief(cause)}") from error
    if not captured():
        raise RunError(
            "Dynamo captured no graph: the model runs no tensor op that it can trace, or compiling is disabled. "
            "torch.compile(model, fullgraph=True) will say what stops it."
        )


class OwnPipeline:
    """Captures once. Each setting is a replay of the passes on the captured graphs."""

    def __init__(self, workload: Workload, settings: Settings, dynamic: bool | None) -> None:
        self.backend, self._title = Backend(settings, replay_at_capture=False), workload.name

        def with_backward(gm: fx.GraphModule, inputs: Sequence[Any]) -> Any:
            with dynamo.eager_backward_compile():
                return self.backend(gm, inputs)

        self._compiled = dynamo.PrivateCompile(workload.model, with_backward, dynamic)
        runner = self.intercepted(lambda graph, args: graph.as_captured(*args))
        _capture(workload, runner, lambda: bool(self.backend.graphs))
        self.graphs = self.backend.shown = list(self.backend.graphs)

    def switches(self, settings: Settings) -> tuple[Switch, ...]:
        return settings.switches

    def histories(self, settings: Settings) -> list[History]:
        return [graph.replay(settings).history for graph in self.graphs]

    def trace(self, settings: Settings) -> Trace:
        return trace_of([graph.history(settings) for graph in self.graphs], self._title, settings.switches)

    def built_steps(self, settings: Settings) -> int:
        return sum(len(graph.built_steps(settings)) for graph in self.graphs)

    def intercepted(self, intercept: Intercept) -> Runner:
        """The model, with each of its graphs run by `intercept`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self.backend.intercept = intercept
            return self._compiled.function(*args, **kwargs)

        return Runner(call, self._compiled.settings)

    def runner(self, settings: Settings, progress: Callable[[str], None] = lambda _: None) -> Runner:
        def run(graph: CapturedGraph, args: Sequence[Any]) -> Any:
            program = graph.program(settings, args, progress)
            if not any(program is known for known in runner.programs):
                runner.programs.append(program)
            return program.run(*args)

        runner = self.intercepted(run)
        return runner


class OtherBackend:
    """Each setting is a compile of its own, recorded."""

    def __init__(self, workload: Workload, backend: Any, dynamic: bool | None) -> None:
        if isinstance(backend, str) and backend not in (known := dynamo.list_backends(exclude_tags=())):
            raise unknown_name("backend", backend, known)
        if not isinstance(backend, str) and not callable(backend):
            raise WrongTypeError(f"backend is a {type(backend).__name__}. Pass a backend's name or function.")
        self.name = backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)
        self._workload, self._backend, self._dynamic = workload, dynamo.lookup_backend(backend), dynamic
        self._compiles = Recent[tuple[Runner, list[History]]](24)
        self._seen: dict[tuple[str, str], Switch] = {}

    def switches(self, settings: Settings) -> tuple[Switch, ...]:
        """All that any compile has shown: a pass that is off hides the patterns in it."""
        return tuple(Switch(*key, key not in settings.off, seen.source, seen.doc) for key, seen in self._seen.items())

    def histories(self, settings: Settings) -> list[History]:
        return self._compile(settings)[1]

    def trace(self, settings: Settings) -> Trace:
        return trace_of(self.histories(settings), self._workload.name, self.switches(settings))

    def built_steps(self, settings: Settings) -> int:
        return 0

    def runner(self, settings: Settings, progress: Callable[[str], None] = lambda _: None) -> Runner:
        progress(f"Compiling with {self.name}")
        return self._compile(settings)[0]

    def _compile(self, settings: Settings) -> tuple[Runner, list[History]]:
        if known := self._compiles.recall(settings.off):
            return known

        def new_recorder() -> Recorder:
            return Recorder(patterns_off=settings.names_off("pattern"), passes_off=settings.names_off("pass"))

        first, sources = [new_recorder()], list[str]()

        # The switches are applied here, so that they hold whenever Dynamo captures again.
        def switched(gm: fx.GraphModule, inputs: Sequence[Any]) -> Any:
            recorder = first[0] if first else new_recorder()
            with recorder.watching_compiles(), recorder.capturing(gm, inputs), _as_eager_as_can_be(sources):
                return self._backend(gm, inputs)

        compiled = dynamo.PrivateCompile(self._workload.model, switched, self._dynamic)
        runner = Runner(compiled.function, compiled.settings, sources=sources)
        try:
            _capture(self._workload, runner, lambda: bool(first[0].tracks.all))
        except RunError as error:
            error.trace = trace_of(first[0].finish(), self._workload.name)
            raise
        histories = first.pop().finish()
        self._seen = {(switch.kind, switch.name): switch for switch in switches_seen(histories)} | self._seen
        return self._compiles.keep(settings.off, (runner, histories))


@contextlib.contextmanager
def _as_eager_as_can_be(sources: list[str]) -> Iterator[None]:
    """Compile the backward graph now, and draw random numbers as eager does, so that results can be compared."""
    with dynamo.eager_backward_compile(), inductor.eager_random_numbers(), inductor.collecting_code(sources):
        yield
