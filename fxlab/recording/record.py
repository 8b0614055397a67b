"""`fxlab.record`: observing anyone's compile."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator

from fxlab.errors import FxlabWarning, UnknownNameError, WrongTypeError, unknown_name
from fxlab.graph._torch import dynamo, inductor
from fxlab.graph.history import WHAT_IS_RECORDED
from fxlab.recording.graphs import LiveGraphs
from fxlab.recording.recorder import Recorder, Selectors
from fxlab.recording.traces import trace_of
from fxlab.recording.watchers import everything
from fxlab.recording.watchers.named import NamedPasses
from fxlab.trace.trace import Trace

NOTHING_RECORDED = f"No step was recorded. {WHAT_IS_RECORDED}"


@contextlib.contextmanager
def record(
    disable: Iterable[str] = (), *, passes: Iterable[Callable[..., object] | str] = (), codegen: bool = True
) -> Iterator[Trace]:
    """Record every pass that runs in the block, in anyone's compiler.

    Dynamo's in-memory code is dropped on entry, so that models compiled before are compiled again, and on exit if
    anything was left out. Caches on disk are bypassed, never cleared.

    Args:
        disable: Patterns and passes to leave out. Each is a name, a glob, `stage:name` or `module.function`.
        passes: Passes that fxlab would not notice by itself: functions, classes, or their names as
            `"package.module.name"`. Each call of one with a graph becomes a step.
        codegen: With False, Inductor runs its FX passes and generates no code. The last graph runs op by op.

    Returns:
        A context manager that gives the `Trace`. The trace is filled in when the block ends, also by an exception.

    Raises:
        FxlabError: If a name in `passes` cannot be found or, when the block ends, if nothing had a name in `disable`.

    Example:
        >>> def sin_to_cos(gm):
        ...     for node in gm.graph.find_nodes(op="call_function", target=torch.sin):
        ...         node.target = torch.cos
        >>> gm = torch.fx.symbolic_trace(lambda x: torch.sin(x))
        >>> with fxlab.record(passes=[sin_to_cos]) as trace:
        ...     sin_to_cos(gm)
        >>> [(step.name, step.changed) for step in trace.steps]
        [('sin_to_cos', True)]
    """
    recording, trace = Recording(disable, passes, codegen), Trace()
    try:
        with recording.watching():
            yield trace
    finally:
        vars(trace).update(vars(recording.finish()))
    if mistake := next(recording.mistakes(), None):
        raise mistake
    if not trace.steps and not trace.unseen:
        warnings.warn(NOTHING_RECORDED, FxlabWarning, stacklevel=3)


class Recording:
    """The parts of `record`, for the command line, whose recordings do not end with a block."""

    def __init__(self, disable: Iterable[str], passes: Iterable[object], codegen: bool) -> None:
        self._disabled, self._codegen = _listed(disable), codegen
        if not all(isinstance(name, str) for name in self._disabled):
            raise WrongTypeError("disable takes the names of patterns and passes. Pass a list of strings.")
        self._selectors, self._named = Selectors(map(str, self._disabled)), NamedPasses(_listed(passes))
        self._recorder = Recorder(selectors=self._selectors)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        dynamo.forget_compiled_code()
        try:
            compiling = contextlib.nullcontext() if self._codegen else inductor.without_codegen()
            with everything.watching(self._recorder, self._named.start, all_threads=True), compiling:
                yield
        finally:
            if self._disabled or not self._codegen:
                dynamo.forget_compiled_code()

    def start_over(self) -> None:
        """Forget the graphs so far, as a forked process does with its parent's."""
        self._recorder.graphs = LiveGraphs()

    def finish(self) -> Trace:
        trace = trace_of(self._recorder.finish())
        trace.unseen = trace.unseen or tuple(self._recorder.unseen.values())  # also if no graph was seen
        return trace

    def mistakes(self) -> Iterator[UnknownNameError]:
        """An error for each name in `passes` and `disable` that named nothing."""
        for name in self._named.undefined:
            yield UnknownNameError(
                f"No pass called {name!r} was defined in the script by the time it made a graph. "
                "Define it earlier, or name it with its module, as package.module.name."
            )
        for name in self._selectors.unused:
            yield unknown_name("pattern or pass that fxlab saw", name, self._selectors.names_seen)


def _listed(given: object) -> list[object]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
