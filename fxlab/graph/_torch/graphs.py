"""FX graphs, operators and fake tensors."""

import contextlib
import ctypes
import functools
import logging
import operator
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._decomp import get_decompositions  # noqa: F401 (re-exported)
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket  # noqa: F401 (re-exported)
from torch._subclasses import CrossRefFakeMode  # noqa: F401 (re-exported)
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.graph_module import _assign_attr
from torch.fx.node import Target
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_UNDECLARED_VIEWS = ("aten._unsafe_view.", "aten.unsafe_split", "aten.unsafe_chunk.")
_MAY_RETURN_INPUT = ("aten.dequantize.", "aten.lift.", "aten.conj_physical.", "_c10d_functional.wait_tensor.")
_LIBC = ctypes.CDLL(None) if os.name == "posix" else None

PLAIN = (torch.Tensor, torch.nn.Parameter)  # no subclass that handles ops itself
Keywords = Mapping[str, object]
Namespace = tuple[frozenset[str], dict[str, int]]


class TensorLayout(NamedTuple):
    """All that a fake tensor says about a tensor of static sizes, as a key that keeps no tensor alive."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def fake(self, mode: FakeTensorMode) -> torch.Tensor:
        """As `empty` under that mode, without the way through its dispatch."""
        with torch._C._DisableTorchDispatch():
            meta = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        return FakeTensor(mode, meta, self.device)


class PlainOpMode(TorchDispatchMode):
    """Hands each op on real, plain tensors to `on_op`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def on_op(self, op: OpOverload, args: Sequence[object], kwargs: Keywords) -> object:
        raise NotImplementedError

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Sequence[object] = (), kwargs: Keywords | None = None
    ) -> object:
        if FakeTensor in types:  # DTensor works out its results' shapes on these
            return op(*args, **kwargs or {})
        if any(kind not in PLAIN for kind in types):
            return NotImplemented  # a subclass such as DTensor comes back with plain tensors
        return self.on_op(op, args, kwargs or {})


def layout_of(tensor: torch.Tensor) -> TensorLayout:
    return TensorLayout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def argument_key(value: object) -> Hashable:
    """An op's argument as part of a cache's key. `==` would confuse 1, 1.0 and True, and 0.0 with -0.0."""
    return layout_of(value) if isinstance(value, torch.Tensor) else repr(value)


def value_of(node: object) -> Any:
    """The fake tensor or symbol that a node stands for. A literal stands for itself."""
    if not isinstance(node, fx.Node):
        return node
    return node.meta.get("val", node.meta.get("example_value"))


def attribute_of(node: fx.Node) -> Any:
    """What a `get_attr` or `call_module` node names, or None if its module lacks that."""
    try:
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    except AttributeError:
        return None


def set_attribute(gm: fx.GraphModule, target: str, value: object) -> None:
    """Make `target`, a dotted path, name `value`."""
    _assign_attr(value, gm, target)


def fake_mode_of(graph: fx.Graph) -> FakeTensorMode | None:
    return next((value.fake_mode for value in map(value_of, graph.nodes) if isinstance(value, FakeTensor)), None)


def without_autocast() -> AbstractContextManager[object]:
    """On every device. A captured graph holds the casts that autocast made, and must not get them a second time."""
    return torch._C._DisableAutocast()


def needs_dispatcher() -> bool:
    """Whether autograd or a dispatch mode has to see the ops that run now."""
    return torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack() > 0


def attention_backends() -> tuple[object, ...]:
    """The kernels that SDPA may pick, in its order of preference. The pick sets the strides of its result."""
    return tuple(torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True))


def cpu_matmul_precision() -> str:
    return str(torch._C._get_fp32_precision_getter("mkldnn", "matmul"))


@contextlib.contextmanager
def faking(mode: FakeTensorMode | None) -> Iterator[None]:
    """Run ops on fake tensors the way AOTAutograd does, so that strides come out the same."""
    with mode or contextlib.nullcontext(), enable_python_dispatcher(), torch.no_grad(), without_autocast():
        yield


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Compute on real tensors, even in the middle of a compile, and in exactly the dtypes given."""
    with unset_fake_temporarily(), _disable_current_modes(), torch.no_grad(), without_autocast():
        yield


@contextlib.contextmanager
def quiet_fake_errors() -> Iterator[None]:
    """Fake tensors log a traceback before they raise, also where the error is expected."""
    log = logging.getLogger(FakeTensor.__module__)

    def drop(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)  # each block has its own, so blocks in different threads may end in any order
    try:
        yield
    finally:
        log.removeFilter(drop)


def fake_like(tensor: torch.Tensor, mode: FakeTensorMode, device: torch.device | str | None = None) -> torch.Tensor:
    """A new fake tensor with this one's layout, at the example's sizes, that shares memory with nothing."""
    sizes = [[s if isinstance(s, int) else s.node.hint for s in part] for part in (tensor.shape, tensor.stride())]
    with unset_fake_temporarily(), mode:
        return torch.empty_strided(*sizes, dtype=tensor.dtype, device=device or tensor.device)


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


def lazy_module(attributes: dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
    """A module that generates its Python code only if it is run."""
    return _LazyGraphModule(attributes, graph)


def is_erased(node: fx.Node) -> bool:
    return bool(node._erased)


def fingerprint(graph: fx.Graph) -> list[Any]:
    """Objects that all stay the same, by identity, for as long as the graph does."""
    parts: list[Any] = []
    for node in graph.nodes:
        parts += (node, node.name, node.target, node._args, node._kwargs, node.meta.get("val"))
    return parts


def retarget(node: fx.Node, op: str, target: Target) -> None:
    """Change what a node calls, and keep `Graph.find_nodes` right."""
    table = node.graph._find_nodes_lookup_table
    table.remove(node)
    node.op, node.target = op, target
    table.insert(node)


def names_in_use(graph: fx.Graph) -> Namespace:
    return frozenset(graph._graph_namespace._used_names), dict(graph._graph_namespace._base_count)


def reserve_names(graph: fx.Graph, names: Namespace) -> None:
    graph._graph_namespace._used_names.update(names[0])
    graph._graph_namespace._base_count.update(names[1])


def rename(node: fx.Node, name: str) -> None:
    node.name = name
    node.graph._graph_namespace._obj_to_name[node] = name


@contextlib.contextmanager
def watching_edits(
    gm: fx.GraphModule, created: Callable[[fx.Node], None], about_to_change: Callable[[fx.Node], None]
) -> Iterator[None]:
    def replacing(old: fx.Node, new: str, user: fx.Node) -> None:
        about_to_change(user)

    gm._register_create_node_hook(created)
    gm._register_erase_node_hook(about_to_change)
    gm._register_replace_node_hook(replacing)
    try:
        yield
    finally:
        gm._unregister_create_node_hook(created)
        gm._unregister_erase_node_hook(about_to_change)
        gm._unregister_replace_node_hook(replacing)


def schema_of(target: object) -> torch.FunctionSchema | None:
    return target._schema if isinstance(target, OpOverload) else None


def named_arguments(target: object, args: Sequence[object], kwargs: Keywords) -> dict[str, Any]:
    """The arguments of an operator call by name, defaults included."""
    assert isinstance(target, OpOverload), f"{target} is no operator"
    arguments = target._schema.arguments
    named = {argument.name: argument.default_value for argument in arguments}
    named.update(zip((argument.name for argument in arguments), args, strict=False))
    return named | dict(kwargs)


def written_arguments(target: object, args: Sequence[object], kwargs: Keywords) -> list[Any]:
    """The arguments that a call writes to."""
    if not isinstance(target, OpOverload):
        return []
    named = named_arguments(target, args, kwargs) if target._schema.is_mutable or "batch_norm" in str(target) else {}
    written = [named[a.name] for a in target._schema.arguments if named and a.alias_info and a.alias_info.is_write]
    if named.get("training"):  # batch norm updates its statistics, and its schema does not say so
        written += [named.get("running_mean"), named.get("running_var")]
    return [value for value in pytree.tree_leaves(written) if value is not None]


def is_view(target: object) -> bool:
    """Whether an op's result shares memory with its first argument."""
    return isinstance(target, OpOverload) and (target.is_view or str(target).startswith(_UNDECLARED_VIEWS))


def may_return_input(target: object) -> bool:
    """Whether an op that is no view hands back its first argument where it has nothing to do."""
    is_tagged = torch.Tag.maybe_aliasing_or_mutating in getattr(target, "tags", ())
    return is_tagged or (isinstance(target, OpOverload) and str(target).startswith(_MAY_RETURN_INPUT))


@functools.lru_cache(maxsize=4096)
def composite_form(target: object) -> Callable[..., object] | None:
    """For an op that is only a sequence of other ops, such as `to` or `matmul`: the function that calls those."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    is_composite = isinstance(target, OpOverload) and torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key)
    return functools.partial(target._op_dk, key) if is_composite and isinstance(target, OpOverload) else None


def is_random(target: object) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def version_of(tensor: torch.Tensor) -> int:
    """A count that rises with each in-place write. Inference tensors keep none."""
    return -1 if tensor.is_inference() else int(tensor._version)


def set_version(tensor: torch.Tensor, version: int) -> None:
    """For a tensor that holds the values of that version again, so that a pending backward pass accepts it."""
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that hold the values of a wrapper, such as a quantised weight."""
    if not torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for value in inner if isinstance(value, torch.Tensor) for part in plain_parts(value)]


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Of two tensors of one shape and dtype. NaN equals itself, and 0.0 differs from -0.0."""
    if a.is_quantized or type(a) not in PLAIN:
        return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())
    order = sorted(range(a.dim()), key=a.stride, reverse=True)  # that of memory, in which most need no copy
    a, b = (t.detach().to(a.device).resolve_conj().resolve_neg().permute(order).contiguous() for t in (a, b))
    if a.is_cpu and _LIBC:  # several times as fast as torch.equal
        addresses = (ctypes.c_void_p(t.data_ptr()) for t in (a, b))
        return not _LIBC.memcmp(*addresses, ctypes.c_size_t(a.nbytes))
    a, b = (t.as_strided((t.numel(),), (1,)).view(torch.uint8) for t in (a, b))
    whole_words = not (len(a) % 8 or a.storage_offset() % 8 or b.storage_offset() % 8)
    return torch.equal(a.view(torch.int64), b.view(torch.int64)) if whole_words and len(a) else torch.equal(a, b)


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """A view without the repeats of a broadcast dim, which `copy_` refuses to write."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())] if 0 in tensor.stride() else tensor


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory."""
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else id(tensor)


def storages_in(values: object) -> set[int]:
    """The `storage_key` of each tensor in nested lists, tuples and dicts."""
    return {storage_key(leaf) for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)}
