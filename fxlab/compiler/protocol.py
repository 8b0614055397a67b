"""What a lab needs of the compiler that it explores. `OwnPipeline` and `OtherBackend` provide it."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from fxlab.check.judge import Observed
from fxlab.check.sandbox import Sandbox
from fxlab.check.workload import Workload
from fxlab.compiler.settings import Settings
from fxlab.errors import FxlabError, RunError, UsageError, brief
from fxlab.graph._torch.dynamo import PrivateCompile
from fxlab.graph.history import GraphState, History
from fxlab.targets.base import Program
from fxlab.trace.kernels import Schedule
from fxlab.trace.records import Switch
from fxlab.trace.trace import Trace

MOST_CALLS_KEPT = 8  # of one graph: Dynamo runs one for all layers that look alike
NO_GRAPH = (
    "Dynamo captured no graph: the model runs no tensor op that it can trace, or compiling is disabled. "
    "torch.compile(model, fullgraph=True) will say what stops it."
)
NO_HOOK = (
    "New patterns run in Inductor's hooks, and {} ran none of those here. Explore with backend='inductor', or "
    "register the pattern in a pass of your own."
)


class Compiler(Protocol):
    """It is bound to one workload. The settings are passed to each method, so several can be in use at once."""

    name: str  # its row in a timing table
    dynamic: bool | None
    targets: Sequence[str]  # those that can run its graphs; none if it runs them itself
    toggle_runs_model: bool  # whether a switch can cost a whole compile
    trace_changed: threading.Event  # it sets this when a run has added to the trace, as building a program does

    def switches(self, settings: Settings) -> tuple[Switch, ...]: ...

    def histories(self, settings: Settings) -> list[History]:
        """What the passes do to each graph of the example call. This generates no code, if that can be avoided."""

    def trace(self, settings: Settings) -> Trace: ...

    def compile(self, settings: Settings) -> Compiled: ...

    def refresh(self, only_if_changed: bool) -> None:
        """Forget what was built from frozen weights."""

    def on(self, workload: Workload, settings: Settings) -> Compiler:
        """The same compiler, for another workload."""

    def as_backend(self, settings: Settings) -> str | Callable[..., Any]:
        """What to give `torch.compile` for the same result."""


def target_name(compiler: Compiler, settings: Settings) -> str:
    """What runs the rewritten graphs."""
    return settings.target.name if compiler.targets else compiler.name


def require_pipeline(compiler: Compiler, feature: str) -> None:
    """For what needs a compiler that takes its patterns, passes and target from the settings."""
    if not compiler.targets:
        raise UsageError(f"{feature} belongs to fxlab's pipeline, and this lab explores {compiler.name}.")


@contextlib.contextmanager
def failing_as(problem: str, remedy: str = "") -> Iterator[None]:
    """Turn an error of torch's, or of the user's code, into a `RunError`. Dynamo's wrapper round it is left out."""
    try:
        yield
    except FxlabError:
        raise
    except Exception as error:
        cause = brief(getattr(error, "inner_exception", error))
        raise RunError(f"{problem}: {cause}. {remedy}" if remedy else f"{problem}: {cause}") from error


class Twin(NamedTuple):
    """The same compile, made to draw the random numbers that eager does, so that the two can be compared."""

    runner: Runner
    note: str  # what that leaves unchecked


class Runner:
    """The model under `torch.compile`. Make each `call` inside `context`, which is too slow to time with it."""

    has_stock_cuda_graphs = False  # whose memory lies in a pool that all of Inductor's share

    def __init__(self, dynamo: PrivateCompile) -> None:
        self.dynamo = dynamo
        self.programs: list[Program] = []  # those of fxlab's targets that have run
        self.notes: list[str] = []  # what a reader of its timings must know

    def call(self, *args: object, **kwargs: object) -> Any:
        return self.dynamo.function(*args, **kwargs)

    def context(self) -> contextlib.AbstractContextManager[None]:
        return self.dynamo.settings()

    def twin(self) -> Twin | None:
        """There is one if its kernels draw random numbers of their own."""
        return None

    def to_compare(self, sandbox: Sandbox) -> Twin:
        """What to compare with eager: itself, unless it draws other random numbers."""
        return (sandbox.draws_random_numbers and self.twin()) or Twin(self, "")

    def observe(self, sandbox: Sandbox) -> Observed:
        with self.context():
            return sandbox.observe(self.call)

    def capture(self, sandbox: Sandbox) -> None:
        """The first call, in which Dynamo captures the graphs."""

        def call(*args: object, **kwargs: object) -> None:
            self.call(*args, **kwargs)  # a backward graph has been compiled by now, and need not run

        with failing_as("The model runs in eager mode, but compiling it fails"), self.context():
            sandbox.observe(call)


class Compiled(Runner, abc.ABC):
    """A lab's model under fixed settings, which can also show what it is made of. Each method may run it once."""

    @abc.abstractmethod
    def generated_code(self, sandbox: Sandbox) -> dict[str, str]: ...

    @abc.abstractmethod
    def schedules(self, sandbox: Sandbox) -> tuple[Schedule, ...]:
        """The kernels of each graph, with the labels and nodes of the trace. None where they cannot be seen."""

    @abc.abstractmethod
    def graph_calls(self, sandbox: Sandbox) -> list[GraphCall]:
        """Each graph's inputs, so that its steps can be run one by one."""


@dataclass
class GraphCall:
    """All that happened to one of Dynamo's graphs, and copies of the inputs of one call of it."""

    captured: GraphState  # at the torch level
    inputs: Sequence[object]
    histories: list[History]  # in training: the joint graph's if there is one, the forward's, and the backward's
    aten_inputs: dict[str, Sequence[object]] = field(default_factory=dict)  # by graph, where they could be seen


class CompileFailed(RunError):
    """The backend raised, or what it built did. `calls` lead up to that."""

    calls: Sequence[GraphCall] = ()
