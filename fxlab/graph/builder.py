"""Writing a fusion's result into the graph, with fake values and layouts kept right."""

import functools
import heapq
import math
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import Argument, Target

from fxlab.graph import nodes
from fxlab.graph._torch import graphs, shapes
from fxlab.graph._torch.graphs import FakeTensorMode, TensorLayout
from fxlab.graph.constants import add_constant, shared_constant
from fxlab.graph.memory import sees_memory
from fxlab.graph.nodes import RESHAPES, aten, calls, is_pure, is_tensor, reachable, reshapes_behind, same_layout, val

_PROVENANCE = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "custom")
_CHECKPOINTING = ("recompute", "ac_graph_id")
_SDPA = aten.scaled_dot_product_attention.default


def fake_result(
    target: Target, args: Sequence[Argument], kwargs: Mapping[str, Argument], mode: FakeTensorMode | None
) -> Any:
    """What a call with these nodes and literals gives, as fake tensors."""
    assert callable(target)
    values, keywords = [fx.map_arg(arg, val) for arg in args], {k: fx.map_arg(arg, val) for k, arg in kwargs.items()}
    # These run many ops to find their result's layout, and every layer asks the same question.
    is_costly = nodes.namespace_of(target) == "fxlab" or target is _SDPA
    arguments: tuple[object, ...] = (*values, *keywords.values())
    with graphs.faking(mode):
        if not mode or not is_costly or not all(map(_is_static, arguments)):
            return target(*values, **keywords)
        settings = (torch.get_default_dtype(), graphs.attention_backends() if target is _SDPA else None)
        described: list[Hashable] = [graphs.layout_of(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        layouts = _result_layouts(target, tuple(keywords), settings, *described)
    fakes = tuple(layout.fake(mode) for layout in layouts)
    return fakes[0] if len(fakes) == 1 else fakes or None


def _is_static(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return all(type(size) is int for size in (*value.shape, *value.stride()))
    return value is None or type(value) in (bool, int, float)


@functools.lru_cache(maxsize=512, typed=True)
def _result_layouts(
    target: Callable[..., object], keywords: tuple[str, ...], settings: Hashable, *arguments: object
) -> list[TensorLayout]:
    """`arguments` has layouts in place of tensors, and ends in the values of `keywords`. `settings` is for the key."""
    with graphs.unset_fake_temporarily(), graphs.faking(FakeTensorMode()):
        values = [value.empty() if isinstance(value, TensorLayout) else value for value in arguments]
        count = len(values) - len(keywords)
        results = target(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
    return [graphs.layout_of(result) for result in graphs.pytree.tree_leaves(results) if result is not None]


class Builder:
    """Makes nodes with fake values. They go in before `at`, and inherit its module and line in the model."""

    def __init__(self, at: fx.Node) -> None:
        self.graph, self._at = at.graph, at
        self._mode = graphs.fake_mode_of(at.graph)
        self._replaced: list[fx.Node] = []
        self._made: list[fx.Node] = []
        self._provenance = {key: at.meta[key] for key in (*_PROVENANCE, *_CHECKPOINTING) if key in at.meta}

    def __call__(self, target: Callable[..., object], *args: Argument, **kwargs: Argument) -> fx.Node:
        value = fake_result(target, args, kwargs, self._mode)
        with self.graph.inserting_before(self._at):
            node = self.graph.create_node("call_function", target, args, kwargs, target.__name__.partition(".")[0])
        node.meta.update(self._provenance, val=value)
        self._made.append(node)
        return node

    @classmethod
    def swap(cls, old: fx.Node, target: Callable[..., object], *args: Argument, **kwargs: Argument) -> None:
        """Put one call in place of `old` and of whatever only `old` used."""
        build = cls(old)
        build.replace(old, build(target, *args, **kwargs))
        build.finish()

    def item(self, node: fx.Node, index: int) -> fx.Node:
        return self(operator.getitem, node, index)

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if val(node).dtype == dtype else self(aten._to_copy.default, node, dtype=dtype)

    def constant(self, tensor: torch.Tensor, name: str) -> fx.Node:
        """A node for a tensor that the rewrite has computed, and that shares no memory with a weight."""
        assert self._mode, "a graph that is being rewritten has fake tensors"
        value = graphs.fake_like(tensor, self._mode)
        with self.graph.inserting_before(self._at):
            return add_constant(self.graph, shared_constant(tensor, self._mode), name, value)

    def size(self, node: fx.Node, dim: int) -> int | fx.Node:
        """A size as an argument: a number, or a node if it is symbolic."""
        size = val(node).shape[dim]
        if isinstance(size, int):
            return size
        # Asking `node` itself would keep it alive, and it may be what the fusion is there to remove.
        for earlier in self.graph.nodes:
            if earlier is self._at:
                break
            if isinstance(val(earlier), torch.SymInt) and shapes.size_terms(val(earlier)) == shapes.size_terms(size):
                return earlier
        return self(aten.sym_size.int, node, dim % val(node).dim())

    def sizes(self, node: fx.Node) -> list[int | fx.Node]:
        return [self.size(node, dim) for dim in range(val(node).dim())]

    def reshape(self, node: fx.Node, sizes: Sequence[int | fx.Node]) -> fx.Node:
        """`node` in another shape: the furthest node behind it that has that shape, if there is one."""
        shape = [val(size) for size in sizes]
        fitting = [behind for behind in reshapes_behind(node) if shapes.same_shape(val(behind).shape, shape)]
        return fitting[-1] if fitting else self(aten.reshape.default, node, list(sizes))

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Have all users of `old` read `new`. The old nodes go in `finish`."""
        users = old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
        self._replaced.append(old)
        if users and (first := min(users)) < new:  # so `new`, and all that it needs, must move up
            for late in sorted(reachable([new], lambda user: [used for used in user.all_input_nodes if used > first])):
                first.prepend(late)
        if is_tensor(old) and not same_layout(val(old), val(new)):
            self._follow_layout(new, val(old))

    def _follow_layout(self, changed: fx.Node, was: torch.Tensor) -> None:
        """Strides have changed, so work out those of all that follows. A view downstream may now need a copy."""
        _restore_layout(changed, was)
        queue = sorted(changed.users)
        while queue:
            node = heapq.heappop(queue)
            if not (is_pure(node) or _takes_any_strides(node)):
                continue
            old = val(node)
            self._update_value(node)
            if _has_other_layout(val(node), old):
                if isinstance(old, torch.Tensor):
                    _restore_layout(node, old)
                for user in node.users.keys() - set(queue):
                    heapq.heappush(queue, user)

    def _update_value(self, node: fx.Node) -> None:
        try:
            with graphs.quiet_fake_errors():
                node.meta["val"] = fake_result(node.target, node.args, node.kwargs, self._mode)
        except (RuntimeError, ValueError):
            if not calls(node, *RESHAPES):
                raise
            graphs.retarget(node, node.op, aten.reshape.default)
            node.meta["val"] = fake_result(node.target, node.args, node.kwargs, self._mode)

    def with_layout_of(self, node: fx.Node, like: torch.Tensor) -> fx.Node:
        """A dense copy of `node`, whose dims lie in memory in the same order as those of `like`."""
        # A broadcast dim goes outermost, so that the dim which had a stride of 1 keeps it.
        order = sorted(range(like.dim()), key=lambda dim: -(shapes.size_hint(like.stride()[dim]) or math.inf))
        if order == sorted(order):
            return self(aten.clone.default, node, memory_format=torch.contiguous_format)
        dense = self(aten.clone.default, self(aten.permute.default, node, order), memory_format=torch.contiguous_format)
        return self(aten.permute.default, dense, [order.index(dim) for dim in range(like.dim())])

    def finish(self, *impure: fx.Node, keep: Collection[fx.Node] = ()) -> None:
        """Erase the replaced nodes, and whatever only they used: if it is pure, or is among `impure`."""
        self._replaced += impure
        pending = [*self._replaced, *self._made]
        while pending:
            node = pending.pop()
            is_size = node.op == "call_function" and isinstance(val(node), torch.SymInt)
            erasable = node in self._replaced or node.op == "get_attr" or is_pure(node) or is_size
            if erasable and node not in keep and not node.users and not graphs.is_erased(node):
                pending += node.all_input_nodes
                self.graph.erase_node(node)


def _has_other_layout(new: object, old: object) -> bool:
    pairs = zip(graphs.pytree.tree_leaves(new), graphs.pytree.tree_leaves(old), strict=True)
    return any(isinstance(a, torch.Tensor) and not same_layout(a, b) for a, b in pairs)


def _restore_layout(node: fx.Node, was: torch.Tensor) -> None:
    """Give the users that could tell the difference a copy in the old layout. Random ops can, by their numbers.

    They all get the same copy, so that views which shared memory still do.
    """
    careless = [user for user in node.users if is_pure(user) or calls(user, _SDPA) or _takes_any_strides(user)]
    users = [user for user in node.users if sees_memory(user, node) or user not in careless]
    if users:
        restored = Builder(min(users)).with_layout_of(node, was)
        for user in users:
            user.replace_input_with(node, restored)


def _takes_any_strides(node: fx.Node) -> bool:
    """The CPU's attention kernel counts as random, but has no dropout. It needs only that each row is dense."""
    if not calls(node, aten._scaled_dot_product_flash_attention_for_cpu.default):
        return False
    return all(shapes.same_size(val(operand).stride(-1), 1) for operand in node.args[:3])
