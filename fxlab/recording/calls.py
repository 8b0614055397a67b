"""Passes that are plain calls: a function, or an object, that is given a graph and may return another."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import fx, nn
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxlab.errors import UsageError
from fxlab.graph._torch.hooks import Around, stack, watching_subclasses
from fxlab.graph._torch.watching import Inner, Watch
from fxlab.graph.names import identity_of_pass
from fxlab.recording.recorder import OpenStep, Recorder

Skip = Callable[[object], object]  # from what a pass is given, to what it would return if it changed nothing
_MOST_SKIPS = 1000


def module_in(value: object) -> fx.GraphModule | None:
    """The module in what a pass takes or returns."""
    if isinstance(value, tuple) and value:  # a PassResult is one
        value = value[0]
    if isinstance(value, ExportedProgram):
        return value.graph_module
    if isinstance(value, fx.Graph):
        owner = value.owning_module
        return owner if isinstance(owner, fx.GraphModule) and owner.graph is value else None
    return value if isinstance(value, fx.GraphModule) else None


def callers() -> Iterator[types.FrameType]:
    """The running frames, innermost first, without those of torch.fx and of the recording."""
    return (f for f in stack() if not f.f_globals.get("__name__", "").startswith(("torch.fx.", "fxlab.recording.")))


def unchanged(given: object) -> object:
    return given


def unchanged_result(given: object) -> object:
    return PassResult(given, False)  # type: ignore[arg-type]


def skip_for(a_pass: object) -> Skip:
    """What stands in for a pass that is off. It returns the graph, unless its class or annotation says otherwise."""
    is_pass_base = issubclass(a_pass if isinstance(a_pass, type) else type(a_pass), PassBase)
    returns = inspect.get_annotations(python_function(a_pass) or unchanged).get("return")
    if returns in (bool, "bool", int, "int"):  # whether it changed the graph, or how often
        return lambda _: False if returns in (bool, "bool") else 0
    return unchanged_result if is_pass_base or "PassResult" in str(returns) else unchanged


def run_as_step(
    recorder: Recorder,
    a_pass: object,
    call: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    skip: Skip | None,
    stage: str = "",
) -> object:
    """Make `call(*args, **kwargs)` a step that is named after `a_pass`. Without `skip`, the step has no switch."""
    given = next((value for value in (*args, *kwargs.values()) if module_in(value) is not None), None)
    gm = module_in(given)
    if gm is None or not recorder.is_users_graph(gm):
        return call(*args, **kwargs)
    identity, outer = identity_of_pass(a_pass), recorder.innermost(gm)
    if outer and (outer.owner is a_pass or outer.name == identity.name):
        return call(*args, **kwargs)
    name, aliases = identity.name, identity.aliases
    with recorder.step(gm, name, stage=stage, aliases=aliases, owner=a_pass, switchable=skip is not None) as step:
        if step.off:
            _check_for_endless_loop(step)
        result = skip(given) if skip and step.off else call(*args, **kwargs)
        if (returned := module_in(result)) is not None:
            recorder.graphs.move(step.graph, returned)
        return result


def _check_for_endless_loop(step: OpenStep) -> None:
    """In `while my_pass(gm): ...`, the graph that stands in for the pass's result is true for ever."""
    recent = step.graph.history.steps[-_MOST_SKIPS:]
    if len(recent) == _MOST_SKIPS and not any(each.changed for each in recent) and any(each.skipped for each in recent):
        raise UsageError(
            f"{step.name} is switched off, and is called again and again on an unchanged graph. If it returns whether "
            "it changed the graph, annotate it with `-> bool`, so that fxlab returns False in its place."
        )


def python_function(a_pass: object) -> types.FunctionType | None:
    """The function that runs when `a_pass`, or for a class any of its instances, is called."""
    while isinstance(a_pass, functools.partial):
        a_pass = a_pass.func
    if not inspect.isroutine(a_pass):
        cls = a_pass if isinstance(a_pass, type) else type(a_pass)
        # Every module shares nn.Module's `__call__`, the model's too, and Dynamo traces through that.
        is_module = issubclass(cls, nn.Module) and cls.__call__ is nn.Module.__call__
        a_pass = inspect.getattr_static(cls, "forward" if is_module else "__call__", None)
    function = getattr(a_pass, "__func__", a_pass)
    return function if isinstance(function, types.FunctionType) else None


def watching_calls(
    recorder: Recorder, watch: Watch, a_pass: object, skip: Skip | None, stage: str = ""
) -> contextlib.AbstractContextManager[None]:
    """Make each call of a function, of an object, or of a class's instances a step, whoever calls it."""
    function = python_function(a_pass)
    return watch.hooked(function, making_steps(recorder, a_pass, skip, stage)) if function else contextlib.nullcontext()


def making_steps(recorder: Recorder, a_pass: object, skip: Skip | None, stage: str = "") -> Around:
    """A hook for the function that runs when `a_pass` is called."""
    while isinstance(a_pass, functools.partial):
        a_pass = a_pass.func

    def around(inner: Inner, /, *args: object, **kwargs: object) -> object:
        if inspect.ismethod(a_pass) and not (args and args[0] is a_pass.__self__):
            return inner(*args, **kwargs)  # another object's call of the same method
        if inspect.isroutine(a_pass):
            return run_as_step(recorder, a_pass, inner, args, kwargs, skip, stage)
        # Other objects share this `__call__`.
        if args[0] is a_pass or (isinstance(a_pass, type) and isinstance(args[0], a_pass)):
            return run_as_step(recorder, args[0], functools.partial(inner, args[0]), args[1:], kwargs, skip, stage)
        return inner(*args, **kwargs)

    return around


def hook_subclass_calls(watch: Watch, base: type, around: Around) -> None:
    """Hook `__call__` of a class and of all its subclasses, also of those that are defined later."""
    functions = set()

    @watch.contained()
    def notice(cls: type) -> None:
        if (function := python_function(cls)) and function not in functions:
            functions.add(function)
            watch.hook(function, around)

    watch.blocks.enter_context(watching_subclasses(base, notice))
