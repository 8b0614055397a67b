"""Dynamo and AOTAutograd: capturing graphs, and compiling without disturbing the user's own compiles."""

import contextlib
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, eval_frame, exc, symbolic_convert
from torch._dynamo.backends import registry
from torch._dynamo.backends.registry import list_backends  # noqa: F401 (re-exported)
from torch._dynamo.exc import RestartAnalysis  # noqa: F401 (re-exported)
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import logging_utils
from torch._functorch.aot_autograd import make_boxed_func  # noqa: F401 (re-exported)
from torch._guards import CompileContext
from torch._inductor import config as inductor_config

from fxlab.graph._torch import hooks, origin, shapes

Backend = Callable[[fx.GraphModule, Any], Callable[..., Any]]
lookup_backend: Callable[[str | Backend], Backend] = registry.lookup_backend

_CAN_ISOLATE = "isolate_recompiles" in inspect.signature(torch.compile).parameters
_PRIVATE = "fxlab_private"  # marks the backend of a `PrivateCompile`


def stock_inductor(mode: str, dynamic: bool | None) -> Backend:
    """The backend that `torch.compile(model, mode=mode, dynamic=dynamic)` uses."""
    return torch._TorchCompileInductorWrapper(mode, None, dynamic)


def cuda_graphs_skipped() -> int:
    """How many graphs Inductor has so far left out of a CUDA graph, although it was asked for one."""
    return torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def compile_key() -> object:
    """The same for all graphs that come from one Dynamo capture, and None outside of one."""
    return CompileContext.current_compile_id()


def aot_direction() -> str:
    """`forward` or `backward` while AOTAutograd compiles one of them, and otherwise empty."""
    kind = "".join(logging_utils.get_aot_compilation_context()[0]).rpartition("_")[2]
    return kind if kind in ("forward", "backward") else ""


def forget_compiled_code() -> None:
    torch._dynamo.reset_code_caches()


def is_at_torch_level(graph: fx.Graph) -> bool:
    """Whether this is still Dynamo's graph, and not what AOTAutograd traced from it."""
    keys = {key for node in graph.nodes for key in node.meta}
    return "example_value" in keys or "val" not in keys  # a Transformer or symbolic_trace keeps neither


def sets_a_mode(target: object) -> bool:
    """Whether a node of Dynamo's graph enters or leaves autocast or a grad mode."""
    autocast, grad = torch.amp.autocast_mode, torch.autograd.grad_mode
    modes = (autocast._enter_autocast, autocast._exit_autocast, grad._enter_inference_mode, grad._exit_inference_mode)
    return target is torch._C._set_grad_enabled or target in modes


def specialize_float_attributes(gm: fx.GraphModule) -> None:
    """Have Dynamo capture again with float attributes, such as a norm's eps, as literals that patterns can read."""
    restart = False
    for node in gm.graph.find_nodes(op="placeholder"):
        symbol = getattr(node.meta.get("example_value"), "item_memo", None)
        name = getattr(symbol.node._expr, "name", None) if isinstance(symbol, torch.SymFloat) else None
        if name and "]." in origin.source_name(node) and not symbolic_convert.TensorifyState.should_specialize(name):
            symbolic_convert.TensorifyState.specialize(name)
            restart = True
    if restart:
        raise exc.TensorifyScalarRestartAnalysis


def eager_backward_compile() -> contextlib.AbstractContextManager[None]:
    return functorch_config.patch(force_non_lazy_backward_lowering=True)


@contextlib.contextmanager
def comparable_with_eager() -> Iterator[None]:
    """Have Inductor draw the random numbers that eager does, also in a backward graph, which is compiled now."""
    with eager_backward_compile(), inductor_config.patch(fallback_random=True):
        yield


class PrivateCompile:
    """`torch.compile` that does not use up the recompiles which Dynamo allows the user's own compile of a model.

    Dynamo keeps a backend, and all that it compiled, for as long as the model's class lives. So it gets only weak
    references, and the graphs and their weights go when this object does.
    """

    def __init__(self, model: Callable[..., object], backend: Backend, dynamic: bool | None) -> None:
        self._backend, self._captured = backend, False
        self._compiled: list[Callable[..., object]] = []
        self.input_shapes: list[list[Sequence[shapes.Size]]] = []  # of each graph, with their symbols
        self._tap: Callable[[int, Sequence[object]], None] | None = None
        owner = weakref.proxy(self)

        def weak_backend(gm: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
            index = owner._compile(gm, inputs)
            return lambda *args: owner._run(index, args)

        weak_backend.__name__ = getattr(backend, "__name__", "fxlab")
        vars(weak_backend)[_PRIVATE] = True
        isolation: dict[str, Any] = {"isolate_recompiles": True} if _CAN_ISOLATE else {}
        self.function: Callable[..., Any] = torch.compile(model, backend=weak_backend, dynamic=dynamic, **isolation)

    @contextlib.contextmanager
    def tapping(self, tap: Callable[[int, Sequence[object]], None]) -> Iterator[None]:
        """Before each graph runs, give `tap` its inputs, and the number of graphs that were compiled before it."""
        self._tap = tap
        try:
            yield
        finally:
            self._tap = None

    def _run(self, index: int, args: Sequence[object]) -> object:
        if self._tap:
            self._tap(index, args)
        return self._compiled[index](*args)

    def _compile(self, gm: fx.GraphModule, inputs: Sequence[object]) -> int:
        self._captured = True
        values = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
        self._compiled.append(self._backend(gm, inputs))
        self.input_shapes.append([getattr(value, "shape", ()) for value in values])
        return len(self._compiled) - 1

    @contextlib.contextmanager
    def settings(self, literal_floats: bool = True) -> Iterator[None]:
        """Call `function` under these. Past its limit Dynamo would run eagerly, in silence."""
        floats = {"specialize_float": True} if literal_floats else {}
        limits = {"recompile_limit": 128, "accumulated_recompile_limit": 1024, "fail_on_recompile_limit_hit": True}
        try:
            with dynamo_config.patch(limits | floats | {"suppress_errors": False}):
                yield
        finally:
            if self._captured:
                self._captured = False
                _make_room()


def _make_room() -> None:
    """Keep labs' compiled code from using up a function's recompile limit, past which the user's would run eagerly.

    Dynamo counts all of a function's code, dead labs' too, and can drop only all of it or none. So it is dropped only
    where none is the user's, and the labs that need it capture again. Elsewhere the limit rises by the labs' share.
    """
    # Without regions, each of a lab's compiles would count against the user's eight.
    most = (dynamo_config.accumulated_recompile_limit if _CAN_ISOLATE else dynamo_config.recompile_limit) // 2
    for code in filter(None, (reference() for reference in list(convert_frame.input_codes.seen))):
        private, users = _count_compiles(code)
        if users and private > (most if _CAN_ISOLATE else 0):
            hooks.hook_for_good(convert_frame._compile, _with_higher_limits)  # type: ignore[arg-type]
        elif private > most:
            eval_frame.reset_code(code)


def _count_compiles(code: types.CodeType) -> tuple[int, int]:
    """How many of a function's entries in Dynamo's cache are not the user's, and how many are. Dead ones are not."""
    backends = [entry.backend for entry in eval_frame._debug_get_cache_entry_list(code)]
    users = sum(not hasattr(getattr(each, "compiler_fn", each), _PRIVATE) for each in backends if each is not None)
    return len(backends) - users, users


def _with_higher_limits(inner: Callable[..., object], code: types.CodeType, *args: object, **kwargs: object) -> object:
    limits = ["accumulated_recompile_limit", *([] if _CAN_ISOLATE else ["recompile_limit"])]
    private = _count_compiles(code)[0]
    with dynamo_config.patch({name: getattr(dynamo_config, name) + private for name in limits}):
        return inner(code, *args, **kwargs)


@contextlib.contextmanager
def outside_custom_op() -> Iterator[None]:
    """A custom op's body runs with autograd's dispatch keys excluded, and AOTAutograd cannot trace under that."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    for key in (keys.FuncTorchDynamicLayerFrontMode, keys.FuncTorchDynamicLayerBackMode):  # under a dispatch mode
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.no_grad():
        yield
