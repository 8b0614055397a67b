"""Writing a fusion's result into the graph, with fake values and layouts kept right."""

import functools
import heapq
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from fxlab._torch import graphs
from fxlab._torch.graphs import value_of as val
from fxlab._torch.shapes import same_shape, size_hint, size_terms
from fxlab.graph.constants import add_constant
from fxlab.graph.nodes import READ_STRIDES, RESHAPES, aten, calls, is_pure, is_tensor, reshapes_behind, same_layout

_PROVENANCE = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "custom")


def fake_result(target: Any, args: Any, kwargs: Any, mode: graphs.FakeTensorMode) -> Any:
    args, kwargs = fx.map_arg((args, kwargs), val)
    if getattr(target, "namespace", "") == "fxlab" or target is aten.scaled_dot_product_attention.default:
        # These run many ops to find their result's layout, and every layer asks the same question.
        layouts = tuple(map(_layout, args))
        if NotImplemented not in layouts:
            results = _result_layouts(target, layouts, tuple(kwargs.items()))
            with mode:
                fakes = [_empty(layout) for layout in results]
            return fakes[0] if len(fakes) == 1 else tuple(fakes) or None
    with graphs.faking(mode):
        return target(*args, **kwargs)


def _layout(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value if value is None or type(value) in (bool, int, float) else NotImplemented
    static = all(type(size) is int for size in (*value.shape, *value.stride()))
    return (tuple(value.shape), value.stride(), value.dtype, value.device) if static else NotImplemented


def _empty(layout: Any) -> Any:
    return torch.empty_strided(*layout[:2], dtype=layout[2], device=layout[3]) if type(layout) is tuple else layout


@functools.lru_cache(maxsize=512)
def _result_layouts(target: Any, layouts: tuple[Any, ...], kwargs: tuple[Any, ...]) -> list[Any]:
    with graphs.unset_fake_temporarily(), graphs.faking(graphs.FakeTensorMode()):
        results = target(*map(_empty, layouts), **dict(kwargs))
    return [_layout(result) for result in graphs.pytree.tree_leaves(results) if result is not None]


class Builder:
    """New nodes go in before `at`, and take its place in the model's source."""

    def __init__(self, at: fx.Node) -> None:
        self.graph, self._at = at.graph, at
        self._mode = graphs.fake_mode_of(at.graph)
        self._replaced: list[fx.Node] = []
        self._made: list[fx.Node] = []
        self._provenance = {key: at.meta[key] for key in _PROVENANCE if key in at.meta}

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        value = fake_result(target, args, kwargs, self._mode)
        with self.graph.inserting_before(self._at):
            node = self.graph.create_node("call_function", target, args, kwargs, target.__name__.partition(".")[0])
        node.meta.update(self._provenance, val=value)
        self._made.append(node)
        return node

    @classmethod
    def swap(cls, old: fx.Node, target: Any, *args: Any, **kwargs: Any) -> None:
        """Put one call in place of `old` and of whatever only `old` used."""
        build = cls(old)
        build.replace(old, build(target, *args, **kwargs))
        build.finish()

    def item(self, node: fx.Node, index: int) -> fx.Node:
        return self(operator.getitem, node, index)

    def constant(self, tensor: torch.Tensor, name: str) -> fx.Node:
        with self.graph.inserting_before(self._at):
            return add_constant(self.graph, tensor, name, graphs.fake_like(tensor, self._mode))

    def size(self, node: fx.Node, dim: int) -> Any:
        """A size as an argument: a number, or a node if it is symbolic."""
        size = val(node).shape[dim]
        if isinstance(size, int):
            return size
        # Asking `node` itself would keep it alive, and it may be what the fusion is there to remove.
        for earlier in self.graph.nodes:
            if earlier is self._at:
                break
            if isinstance(val(earlier), torch.SymInt) and size_terms(val(earlier)) == size_terms(size):
                return earlier
        return self(aten.sym_size.int, node, dim % val(node).dim())

    def sizes(self, node: fx.Node) -> list[Any]:
        return [self.size(node, dim) for dim in range(val(node).dim())]

    def reshape(self, node: fx.Node, sizes: list[Any]) -> fx.Node:
        """`node` in another shape: the furthest node behind it that has that shape, if there is one."""
        shape = [val(size) for size in sizes]
        fitting = [behind for behind in reshapes_behind(node) if same_shape(val(behind).shape, shape)]
        return fitting[-1] if fitting else self(aten.reshape.default, node, sizes)

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Have all users of `old` read `new`. The old nodes go in `finish`."""
        users = old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
        self._replaced.append(old)
        if users and min(users) < new:
            _hoist(new, min(users))
        if is_tensor(old) and not same_layout(val(old), val(new)):
            self._follow_layout(new, val(old))

    def _follow_layout(self, changed: fx.Node, was: torch.Tensor) -> None:
        """Strides have changed: a view downstream may now need a copy, and what leaves the graph must not change."""
        before, queue = {changed: was}, sorted(changed.users)
        while queue:
            node = heapq.heappop(queue)
            if node.op == "output" or calls(node, *READ_STRIDES) or not is_pure(node):
                if not calls(node, aten.scaled_dot_product_attention.default):
                    for used in before.keys() & set(node.all_input_nodes):
                        node.replace_input_with(used, Builder(node).with_layout_of(used, before[used]))
                continue
            old = val(node)
            try:
                with graphs.quiet_fake_errors():
                    node.meta["val"] = fake_result(node.target, node.args, node.kwargs, self._mode)
            except (RuntimeError, ValueError):
                if not calls(node, *RESHAPES):
                    raise
                graphs.retarget(node, node.op, aten.reshape.default)
                node.meta["val"] = fake_result(node.target, node.args, node.kwargs, self._mode)
            pairs = zip(graphs.pytree.tree_leaves(old), graphs.pytree.tree_leaves(val(node)), strict=True)
            if any(isinstance(a, torch.Tensor) and not same_layout(a, b) for a, b in pairs):
                before[node] = old
                for user in node.users.keys() - set(queue):
                    heapq.heappush(queue, user)

    def with_layout_of(self, node: fx.Node, like: torch.Tensor) -> fx.Node:
        order = sorted(range(like.dim()), key=lambda dim: -size_hint(like.stride(dim)))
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
            erasable = node in self._replaced or node.op == "get_attr" or is_pure(node) or _is_size(node)
            if erasable and node not in keep and not node.users and not graphs.is_erased(node):
                pending += node.all_input_nodes
                self.graph.erase_node(node)


def _is_size(node: fx.Node) -> bool:
    return node.op == "call_function" and isinstance(val(node), torch.SymInt)


def _hoist(node: fx.Node, above: fx.Node) -> None:
    """Move `node`, and whatever it needs that comes later than `above`, to just before `above`."""
    late, queue = {node}, [node]
    for current in queue:
        fresh = [used for used in current.all_input_nodes if used > above and used not in late]
        late.update(fresh)
        queue += fresh
    for moved in sorted(late):
        above.prepend(moved)
