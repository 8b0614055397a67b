"""Dynamo handing a graph to a backend, and AOTAutograd handing the ATen graphs to that backend's compilers."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence

from torch import fx

from fxlab.graph._torch import dynamo, origin, passes
from fxlab.graph._torch.watching import Inner, Watch
from fxlab.recording.recorder import Recorder


def start(recorder: Recorder, watch: Watch) -> None:
    def call_backend(inner: Inner, output: object, gm: fx.GraphModule, inputs: Sequence[object]) -> object:
        if vars(output)["export"]:  # the exported graph is recorded later, when it is whole
            return inner(output, gm, inputs)
        with capturing(recorder, gm, inputs):
            compiled = inner(output, gm, inputs)
        _follow_result(recorder, gm, compiled)
        return compiled

    def lower(inner: Inner, backend: object, /, gm: fx.GraphModule, *args: object, **kwargs: object) -> object:
        if not recorder.innermost():
            recorder.graphs.new_piece(gm)  # now, as its nodes still have the names that they had in the whole
        watched = copy.copy(backend)
        vars(watched)["kwargs"] = {
            name: _recorded(recorder, watch, value) if name.endswith("_compiler") and _is_plain(value) else value
            for name, value in vars(backend)["kwargs"].items()
        }
        return inner(watched, gm, *args, **kwargs)

    def check_limit(inner: Callable[..., tuple[bool, str]], *args: object) -> tuple[bool, str]:
        is_hit, limit = inner(*args)
        if is_hit:
            calls = f"the calls of {origin.function_being_compiled()} past its {limit}"
            recorder.note_unseen(f"{calls}, which Dynamo runs in eager mode or refuses. Raise that limit")
        return is_hit, limit

    watch.hook(passes.EXCEEDS_RECOMPILE_LIMIT, check_limit)
    watch.hook(passes.CALL_BACKEND, call_backend)
    watch.hook(passes.CALL_AOT_AUTOGRAD, lower)


@contextlib.contextmanager
def capturing(recorder: Recorder, gm: fx.GraphModule, inputs: Sequence[object]) -> Iterator[None]:
    """Start a history for a graph from Dynamo. The backend compiles it in this block."""
    graph = recorder.graphs.start(gm, origin.origin_of(gm, inputs))
    recorder.inputs = inputs
    try:
        yield
    except dynamo.RestartAnalysis:
        for abandoned in (*recorder.graphs.parts_of(graph), graph):
            recorder.graphs.drop(abandoned)
        raise
    finally:
        recorder.inputs = ()


def _follow_result(recorder: Recorder, given: fx.GraphModule, compiled: object) -> None:
    """A compiler may edit a copy outside any pass. What it returns is the graph that runs, so that is the last."""
    function = inspect.unwrap(compiled) if inspect.isfunction(compiled) else compiled  # from `make_boxed_func`
    returned, live = getattr(function, "__self__", function), recorder.graphs.known(given)
    if isinstance(returned, fx.GraphModule) and live and live.gm is given and not recorder.graphs.known(returned):
        recorder.graphs.move(live, returned)
        recorder.meet(returned)
    if isinstance(returned, fx.GraphModule) and not _has_current_code(returned):
        recorder.note_unseen("the code that runs, which is older than its graph. Have the backend call gm.recompile()")


def _has_current_code(gm: fx.GraphModule) -> bool:
    """The code may have more than the graph, such as a profiler's marks."""
    return all(line.strip() in gm.code for line in gm.graph.python_code("self").src.splitlines())


def _is_plain(compiler: object) -> bool:
    """Inductor's compilers are objects that AOTAutograd knows by their class, and their passes are observed anyway."""
    return inspect.isroutine(compiler) or isinstance(compiler, functools.partial)


def _recorded(recorder: Recorder, watch: Watch, compiler: Callable[..., object]) -> Callable[..., object]:
    """Wrap an ATen compiler, so that its graph is recorded even if it runs no pass that fxlab knows."""

    def around(inner: Inner, gm: fx.GraphModule, /, *args: object, **kwargs: object) -> object:
        if recorder.finished:  # a backward graph may be compiled after the recording
            return inner(gm, *args, **kwargs)
        recorder.meet(gm)
        compiled = inner(gm, *args, **kwargs)
        _follow_result(recorder, gm, compiled)
        return compiled

    return functools.wraps(compiler)(lambda *args, **kwargs: watch.guarded(around)(compiler, *args, **kwargs))
