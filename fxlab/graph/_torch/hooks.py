"""The one way in which fxlab patches: intercepting a function's calls, new subclasses or imports during a block.

A hooked function keeps its identity and gets other code. Replacing its name in a module or a class would miss the
callers that hold a reference already: `from passes import fuse`, a list of passes, a bound `patterns.apply`.
"""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from time import monotonic_ns
from typing import Any, NamedTuple

Around = Callable[..., Any]  # is called with the function proper, and then with the call's arguments

_hidden_since = ContextVar("fxlab_hidden_since", default=0)
_swapping = threading.RLock()
_HOOKING = (__name__, "fxlab.graph._torch.watching")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide fxlab's own work (trials on copies, generating a kernel) from the hooks set so far."""
    token = _hidden_since.set(monotonic_ns())
    try:
        yield
    finally:
        _hidden_since.reset(token)


class _Hook(NamedTuple):
    around: Around
    since: int
    thread: int | None  # the only one that it applies to


class _Dispatcher:
    """What a hooked function calls. It sits among the constants of the code that is swapped in."""

    def __init__(self, function: types.FunctionType) -> None:
        self.hooks: tuple[_Hook, ...] = ()
        self.had_signature = "__signature__" in vars(function)
        self.original = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        self.original.__kwdefaults__ = function.__kwdefaults__

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        call: Callable[..., Any] = self.original
        for hook in self.hooks:
            if hook.since > _hidden_since.get() and hook.thread in (None, threading.get_ident()):
                call = functools.partial(hook.around, call)
        return call(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        """cloudpickle takes a script's functions along by their code. The copy is the function proper."""
        return functools.partial, (self.original,)


@contextlib.contextmanager
def hooked(function: object, around: Around, thread: int | None = None) -> Iterator[None]:
    """Make `function(...)` call `around(function, ...)`. Blocks may overlap, and end in any order."""
    function = getattr(function, "__func__", function)  # of a class method
    assert isinstance(function, types.FunctionType), f"{function} is not written in Python"
    hook = _Hook(around, monotonic_ns(), thread)
    with _swapping:
        dispatcher = _dispatcher_of(function) or _swap_in(function)
        dispatcher.hooks += (hook,)
    try:
        yield
    finally:
        with _swapping:
            dispatcher.hooks = tuple(other for other in dispatcher.hooks if other is not hook)
            if not dispatcher.hooks:
                function.__code__ = dispatcher.original.__code__
                if not dispatcher.had_signature:
                    del vars(function)["__signature__"]


def hook_for_good(function: types.FunctionType, around: Around) -> None:
    """Hook `function` until the process ends. Asking again changes nothing."""
    with _swapping:
        dispatcher = _dispatcher_of(function) or _swap_in(function)
        if all(hook.around is not around for hook in dispatcher.hooks):
            dispatcher.hooks += (_Hook(around, sys.maxsize, None),)


def _dispatcher_of(function: types.FunctionType) -> _Dispatcher | None:
    return next((value for value in function.__code__.co_consts if isinstance(value, _Dispatcher)), None)


def _swap_in(function: types.FunctionType) -> _Dispatcher:
    dispatcher, code = _Dispatcher(function), function.__code__
    vars(function)["__signature__"] = inspect.signature(function)
    forwarding = _forwarding_code(len(code.co_freevars))
    kept = ("co_name", "co_qualname", "co_filename", "co_firstlineno", "co_freevars")  # others find cells by the last
    constants = tuple(dispatcher if value is ... else value for value in forwarding.co_consts)
    function.__code__ = forwarding.replace(co_consts=constants, **{name: getattr(code, name) for name in kept})
    return dispatcher


@functools.cache
def _forwarding_code(cells: int) -> types.CodeType:
    """Code that passes its arguments on to the constant `...`. It must have as many cells as the code it replaces."""
    names = "".join(f"cell{index}, " for index in range(cells))
    source = f"lambda {names}: lambda *_fxlab_args, **_fxlab_kwargs: [..., {names}][0](*_fxlab_args, **_fxlab_kwargs)"
    return eval(source)(*[None] * cells).__code__


@contextlib.contextmanager
def watching_subclasses(base: type, notice: Callable[[type], None]) -> Iterator[None]:
    """Tell `notice` of `base`, of its subclasses, and of those that are defined in the block."""

    def defined(inner: Callable[..., None], cls: type, **options: object) -> None:
        inner(cls, **options)
        notice(cls)

    def pass_on(cls: type, **options: object) -> None:
        super(base, cls).__init_subclass__(**options)  # type: ignore[arg-type]

    pending = [base]
    for cls in pending:
        notice(cls)
        pending += type.__subclasses__(cls)
    with _swapping:
        if "__init_subclass__" not in vars(base):
            base.__init_subclass__ = classmethod(pass_on)  # type: ignore[assignment, method-assign]
        function = vars(base)["__init_subclass__"].__func__
    try:
        with hooked(function, defined):
            yield
    finally:
        with _swapping:
            if function.__module__ == __name__ and not _dispatcher_of(function):
                delattr(base, "__init_subclass__")


class _Finder(MetaPathFinder):
    def __init__(self, names: Collection[str], notice: Callable[[types.ModuleType], None]) -> None:
        self._names, self._notice = names, notice

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_notice(module: types.ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                self._notice(module)

            vars(loader)["exec_module"] = execute_and_notice
        return spec


@contextlib.contextmanager
def when_imported(names: Collection[str], notice: Callable[[types.ModuleType], None]) -> Iterator[None]:
    """Tell `notice` of each of these modules that is loaded already, or gets loaded in the block."""
    for name in names:
        if name in sys.modules:
            notice(sys.modules[name])
    finder = _Finder(names, notice)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def stack() -> Iterator[types.FrameType]:
    """The running frames, innermost first, without those that hooking adds."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_varnames[:1] != ("_fxlab_args",) and frame.f_globals.get("__name__") not in _HOOKING:
            yield frame
        frame = frame.f_back
