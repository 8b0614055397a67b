"""Dynamo and AOTAutograd: capturing graphs, and knowing where a graph came from."""

import contextlib
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.registry import list_backends, lookup_backend
from torch._dynamo.eval_frame import OptimizedModule, _debug_get_cache_entry_list, innermost_fn, reset_code
from torch._dynamo.exc import RestartAnalysis, TensorifyScalarRestartAnalysis
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.symbolic_convert import InstructionTranslator, TensorifyState
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.logging_utils import get_aot_compilation_context
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import CompileContext

__all__ = ["OutputGraph", "RestartAnalysis", "aot_autograd", "list_backends", "lookup_backend", "make_boxed_func"]

_CAN_ISOLATE = "isolate_recompiles" in inspect.signature(torch.compile).parameters
_ROOT = r"[LG]\['[^']*'\](?:\[\d+\])?"


@dataclass(frozen=True)
class Origin:
    """What Dynamo knew about the frame that a graph was captured from."""

    modules: dict[str, str] = field(default_factory=dict)  # a local such as L['self'], and its path in the model
    inputs: tuple[str, ...] = ()
    positions: dict[str, int] = field(default_factory=dict)  # of the inputs, by their nodes' names in Dynamo's graph
    weights: frozenset[int] = frozenset()  # positions of parameters and buffers among the inputs
    graph_break: str = ""
    outputs: tuple[str, ...] = ()  # Dynamo names a node after the variable that it is assigned to
    variables: frozenset[str] = frozenset()
    function: str = ""  # the same for all pieces of a function that Dynamo broke
    resumes: bool = False  # whether this piece comes after a break
    call: tuple[int, ...] = ()  # the same for all graphs of one call of a compiled model

    def path(self, expression: str) -> str:
        """`L['self']._modules['layers'][0]` as `named_modules()` spells it."""
        root = re.search(_ROOT, expression)
        text = expression[root.end() :] if root else expression
        text = re.sub(r"\._(?:modules|parameters|buffers)\b|\[slice\([^)]*\)\]|\.slice\([^)]*\)", "", text)
        # Dynamo writes a step as .name, [0], ['name'] or getattr(..., 'name'), and any text can be a module's name.
        text = re.sub(r"""\[(\d+)\]|\[(['"])(.*?)\2\]|, '(.*?)'\)""", lambda m: f".{m[1] or m[3] or m[4]}", text)
        parts = [self.modules.get(root[0], "") if root else "", *re.sub(r"\\([\\'])", r"\1", text).split(".")]
        return ".".join(part for part in parts if part and part != "_orig_mod")


def origin_of(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Origin:
    """Call this while Dynamo is calling a backend."""
    try:
        frame = InstructionTranslator.current_tx().output.root_tx
        frame_locals, (function, resumes) = dict(frame.f_locals), _function_of(frame.f_code)
    except AttributeError:  # a backend called by hand
        frame_locals, function, resumes = {}, "", False
    roots = {f"L[{name!r}]": value for name, value in frame_locals.items()}
    for root, value in list(roots.items()):
        if type(value) in (tuple, list) and value:
            roots[f"{root}[0]"] = value[0]
    paths = _paths_in_running_model()
    origin = Origin({root: paths[id(value)] for root, value in roots.items() if id(value) in paths})
    names, weights, placeholders = [], set(), gm.graph.find_nodes(op="placeholder")
    for position, node in enumerate(placeholders):
        source = _source_name(node)
        in_module = "._parameters[" in source or "._buffers[" in source
        is_argument = re.fullmatch(_ROOT, source) and source.startswith("L")
        if in_module or (isinstance(example_inputs[position], nn.Parameter) and not is_argument):
            weights.add(position)
        names.append(origin.path(source) if in_module else _plain_name(source))
    reason = getattr(gm, "compile_subgraph_reason", None)
    broke = str(reason.reason).strip().partition("\n")[0] if reason and reason.graph_break else ""
    results = fx.node.map_arg(gm.graph.output_node().args[0], lambda node: node.name)
    return replace(
        origin,
        inputs=tuple(names),
        positions={node.name: position for position, node in enumerate(placeholders)},
        weights=frozenset(weights),
        graph_break=broke,
        outputs=tuple(map(str, results or ())),
        variables=frozenset(frame_locals),
        function=function,
        resumes=resumes,
        call=_outermost_call(),
    )


def _function_of(code: types.CodeType) -> tuple[str, bool]:
    resumed = ContinueExecutionCache.generated_code_metadata.get(code)
    original = resumed.code if resumed else code
    return f"{original.co_filename}:{original.co_firstlineno}:{original.co_name}", bool(resumed)


def _outermost_call() -> tuple[int, ...]:
    """The compiled callable that the user called, and the instruction that called it."""
    wrappers = [frame for frame in stack() if frame.f_globals.get("__name__") == OptimizedModule.__module__]
    if not wrappers or not (caller := wrappers[-1].f_back):
        return ()
    names = wrappers[-1].f_locals
    return id(names.get("fn", names.get("self"))), id(caller.f_code), caller.f_lasti


def _plain_name(source: str) -> str:
    """`L['kwargs']['mask']` reads `mask`, and `L['args'][0]` reads `args[0]`."""
    return re.sub(r"^[LG]?(?:\['kwargs'\](?=\['))?\['([^']*)'\]", r"\1", source)


def _source_name(node: fx.Node) -> str:
    source = getattr(node, "_dynamo_source", None) or getattr(node.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", "")
    return str(name() if callable(name) else name)


def stack() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _paths_in_running_model() -> dict[int, str]:
    """After a graph break, a frame's `self` may be a submodule. The outermost running module names it."""
    running = [frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == "_call_impl"]
    model = next((module for module in reversed(running) if isinstance(module, nn.Module)), None)
    return {id(module): name for name, module in unwrap_compiled(model).named_modules()} if model is not None else {}


def unwrap_compiled(model: Any) -> Any:
    if isinstance(model, OptimizedModule):
        return model._orig_mod
    return innermost_fn(model)


def input_position(placeholder: fx.Node) -> int | None:
    """Which input of Dynamo's graph an input of AOTAutograd's graph is, or is a tensor inside of."""
    description, attributes = _unwrapped_input(placeholder)
    is_input = type(description).__name__ == "PlainAOTInput"
    is_tensor_or_whole = not attributes or isinstance(placeholder.meta.get("val"), torch.Tensor)
    return int(description.idx) if is_input and is_tensor_or_whole else None


def input_value(placeholder: fx.Node, dynamo_inputs: Sequence[Any]) -> Any:
    """The value of an input that has an `input_position`."""
    description, attributes = _unwrapped_input(placeholder)
    return functools.reduce(getattr, attributes, dynamo_inputs[description.idx])


def _unwrapped_input(placeholder: fx.Node) -> tuple[Any, list[str]]:
    """AOTAutograd takes a tensor subclass, such as a DTensor, apart into its attributes."""
    description: Any = placeholder.meta.get("desc")
    attributes: list[str] = []
    while type(description).__name__ == "SubclassGetAttrAOTInput":
        attributes.insert(0, description.attr)
        description = description.base
    return description, attributes


def compile_key() -> object:
    """The same for all graphs that come from one Dynamo capture, and None outside of one."""
    return CompileContext.current_compile_id()


def aot_direction() -> str:
    """`forward` or `backward` while AOTAutograd compiles one of them, and otherwise empty."""
    kind = "".join(get_aot_compilation_context()[0]).rpartition("_")[2]
    return kind if kind in ("forward", "backward") else ""


def forget_compiled_code() -> None:
    torch._dynamo.reset_code_caches()


def specialize_float_attributes(gm: fx.GraphModule) -> None:
    """Have Dynamo capture again with float attributes, such as a norm's eps, as literals that patterns can read."""
    restart = False
    for node in gm.graph.find_nodes(op="placeholder"):
        symbol = getattr(node.meta.get("example_value"), "item_memo", None)
        name = getattr(symbol.node._expr, "name", None) if isinstance(symbol, torch.SymFloat) else None
        if name and "]." in _source_name(node) and not TensorifyState.should_specialize(name):
            TensorifyState.specialize(name)
            restart = True
    if restart:
        raise TensorifyScalarRestartAnalysis


def eager_backward_compile() -> Any:
    return functorch_config.patch(force_non_lazy_backward_lowering=True)


class PrivateCompile:
    """`torch.compile` that does not use up the recompiles which Dynamo allows the user's own compile of a model."""

    def __init__(self, model: Callable[..., Any], backend: Callable[..., Any], dynamic: bool | None) -> None:
        self._captured = False

        def noting_capture(gm: fx.GraphModule, inputs: Sequence[Any]) -> Any:
            self._captured = True
            return backend(gm, inputs)

        noting_capture.__name__ = getattr(backend, "__name__", "fxlab")
        isolation = {"isolate_recompiles": True} if _CAN_ISOLATE else {}
        self.function = torch.compile(model, backend=noting_capture, dynamic=dynamic, **isolation)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Call `function` under these. Past its limit Dynamo would run eagerly, in silence."""
        limits = {"recompile_limit": 128, "accumulated_recompile_limit": 1024, "fail_on_recompile_limit_hit": True}
        try:
            with dynamo_config.patch(specialize_float=True, suppress_errors=False, **limits):
                yield
        finally:
            if self._captured:
                self._captured = False
                _make_room()


def _make_room() -> None:
    """Drop the compiled code of frames that are near the limit. Whoever needs it captures again."""
    most = dynamo_config.accumulated_recompile_limit if _CAN_ISOLATE else dynamo_config.recompile_limit
    count = getattr(torch._C._dynamo.eval_frame, "_get_total_cache_entry_count", None)
    for reference in list(convert_frame.input_codes.seen):
        code = reference()
        if code and (count(code) if count else len(_debug_get_cache_entry_list(code))) > most // 2:
            reset_code(code)


@contextlib.contextmanager
def outside_custom_op() -> Iterator[None]:
    """A custom op's body runs with autograd's dispatch keys excluded, and AOTAutograd cannot trace under that."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.no_grad():
        yield
