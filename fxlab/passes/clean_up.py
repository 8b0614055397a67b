"""Removing nodes that do nothing."""

import operator

from torch import fx

from fxlab._torch.graphs import retarget
from fxlab._torch.graphs import value_of as val
from fxlab._torch.shapes import same_shape
from fxlab.graph import nodes
from fxlab.graph.nodes import aten, calls
from fxlab.passes.base import Context
from fxlab.passes.sizes import read_sizes_from_inputs

_VIEWS = (*nodes.RESHAPES, aten.expand.default, aten.slice.Tensor, aten.alias.default, aten.detach.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


def clean_up(gm: fx.GraphModule, context: Context | None = None) -> None:
    """Removes nodes that do nothing, so that patterns need not allow for them.

    These are metadata asserts, detaches, views to the same shape, splits into one piece, and copies that change
    neither dtype nor layout: a clone, a cast, `x * 1` or a `cat` with empty tensors. A copy stays if it is
    returned or written to, or if its source is. A row's maximum need not be subtracted before a softmax, which does
    that itself. Symbolic sizes are read from the inputs, where they block no match.
    """
    graph = gm.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    read_sizes_from_inputs(graph)
    written = nodes.written_bases(graph)
    for node in graph.nodes:
        if node.op != "call_function" or not nodes.is_tensor(node):
            continue
        _join_permutes(node)
        source, copied = _viewed_whole(node) or _shifted_for_softmax(node), _copied_whole(node)
        if copied and not nodes.escapes(node) and nodes.base_of(copied) not in written:
            source = copied
        if source is not None:
            node.replace_all_uses_with(source)
            _erase_with_dead_inputs(node)


def _join_permutes(node: fx.Node) -> None:
    """Two permutes that together move no data, as einsum leaves them, become one."""
    if calls(node, *nodes.PERMUTES) and calls(inner := node.args[0], *nodes.PERMUTES):
        order = [nodes.permutation(inner)[dim] for dim in nodes.permutation(node)]
        if nodes.moves_nothing(inner.args[0], order):
            retarget(node, node.op, aten.permute.default)
            node.args = (inner.args[0], order)
            if not inner.users:
                node.graph.erase_node(inner)


def _viewed_whole(node: fx.Node) -> fx.Node | None:
    if calls(node, operator.getitem) and calls(node.args[0], *_SPLITS) and len(val(node.args[0])) == 1:
        return node.args[0].args[0]
    if calls(node, *nodes.PERMUTES) and nodes.permutation(node) == list(range(val(node).dim())):
        return node.args[0]
    if calls(node, *_VIEWS) and nodes.is_tensor(node.args[0]) and same_shape(val(node).shape, val(node.args[0]).shape):
        # Autograd tells a returned tensor from its detached twin by their being two objects.
        return None if any(user.op == "output" for user in node.users) else node.args[0]
    return None


def _shifted_for_softmax(node: fx.Node) -> fx.Node | None:
    if not calls(node, aten.sub.Tensor) or node.kwargs or not node.users:
        return None
    x, top = node.args
    if calls(top, operator.getitem) and calls(top.args[0], aten.max.dim) and top.args[1] == 0:
        top = top.args[0]
    if not calls(top, aten.amax.default, aten.max.dim) or top.args[0] is not x or not val(x).dim():
        return None
    given = nodes.arguments(top)
    dims = [dim % val(x).dim() for dim in ([given["dim"]] if top.target is aten.max.dim else given["dim"])]
    undone = all(calls(user, aten._softmax.default) and [user.args[1] % val(x).dim()] == dims for user in node.users)
    return x if undone and given["keepdim"] else None


def _copied_whole(node: fx.Node) -> fx.Node | None:
    times_one = calls(node, *nodes.MUL, *nodes.DIV) and nodes.is_number(node.args[1]) and node.args[1] == 1
    if times_one or calls(node, aten.clone.default, *nodes.CASTS):
        source = node.args[0]
    elif calls(node, aten.cat.default):
        filled = [part for part in node.args[0] if not any(type(n) is int and n == 0 for n in val(part).shape)]
        source = filled[0] if len(filled) == 1 else None
    else:
        return None
    if not nodes.is_tensor(source) or node.kwargs.get("pin_memory"):
        return None
    a, b = val(source), val(node)
    plain = not (a.is_conj() or a.is_neg())
    return source if plain and (a.dtype, a.device) == (b.dtype, b.device) and nodes.same_layout(a, b) else None


def _erase_with_dead_inputs(node: fx.Node) -> None:
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for used in inputs:
        if not used.users and (used.op == "get_attr" or nodes.is_pure(used)):
            _erase_with_dead_inputs(used)
