"""Removing nodes that do nothing, that repeat another, or that nothing uses."""

import functools
import operator

import sympy
import torch
from torch import fx

from fxlab.graph import memory, nodes
from fxlab.graph._torch.graphs import retarget
from fxlab.graph._torch.shapes import same_shape, size_terms
from fxlab.graph.builder import Builder
from fxlab.graph.fused_ops import stop_gradient
from fxlab.graph.nodes import as_node, aten, calls, node_arg, val
from fxlab.patterns.passes.base import Context

_VIEWS = (*nodes.RESHAPES, aten.expand.default, aten.slice.Tensor, aten.alias.default, aten.detach.default)


def clean_up(gm: fx.GraphModule, context: Context | None = None) -> None:
    """Removes nodes that do nothing, so that patterns need not allow for them.

    These are metadata asserts, detaches, views to the same shape, splits into one piece, and copies that change
    neither dtype nor layout: a clone, a cast, `x * 1` or a `cat` with empty tensors. A copy stays if anything
    could tell: if it is returned, written to, given to a custom op or read by strides, or if its source is written to.
    A row's maximum need not be subtracted before a softmax, which does that itself. Symbolic sizes are read from
    the inputs, where they block no match.
    """
    graph = gm.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    _read_sizes_from_inputs(graph)
    written = nodes.written_bases(graph)
    for node in graph.nodes:
        if node.op != "call_function" or not nodes.is_tensor(node):
            continue
        _join_permutes(node)
        source = _viewed_whole(node) or _shifted_for_softmax(node)
        if (copied := _copied_whole(node)) and not _copy_is_needed(node, copied, written):
            source = copied
        if source is not None:
            node.replace_all_uses_with(source)
            Builder(node).finish(node)


def cse(gm: fx.GraphModule, context: Context) -> None:
    """Computes once what the graph computes several times from the same inputs.

    Literals must agree in type and sign: `1` is not `1.0`, and `0.0` is not `-0.0`. Random ops, and tensors that
    are returned or written to, are never merged.
    """
    graph, written = gm.graph, nodes.written_bases(gm.graph)
    seen: dict[tuple[object, str], fx.Node] = {}
    for node in graph.nodes:
        if node.op != "call_function" or not nodes.is_pure(node):
            continue
        # An op with several results hands them out through its users.
        results = [node] if nodes.is_tensor(node) else [node, *node.users]
        if written and any(nodes.base_of(near) in written for near in (*results, *node.all_input_nodes)):
            continue
        # Node names are unique, and repr keeps apart the literals that == confuses.
        first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if first is not node and not any(memory.escapes(result) for result in results if nodes.is_tensor(result)):
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def dead_code(gm: fx.GraphModule, context: Context) -> None:
    """Removes nodes whose results nothing uses."""
    gm.graph.eliminate_dead_code()


def _copy_is_needed(copy: fx.Node, source: fx.Node, written: set[fx.Node]) -> bool:
    if memory.escapes(copy) or nodes.base_of(source) in written:
        return True
    # A view lies in more memory than its copy does, and a later input may lie at any offset.
    return memory.storage_is_read(copy) and not memory.is_fresh(source)


def _join_permutes(node: fx.Node) -> None:
    """Two permutes that together move no data, as einsum leaves them, become one."""
    if calls(node, *nodes.PERMUTES) and calls(inner := node_arg(node), *nodes.PERMUTES):
        order = [nodes.permutation(inner)[dim] for dim in nodes.permutation(node)]
        if nodes.moves_nothing(node_arg(inner), order):
            retarget(node, node.op, aten.permute.default)
            node.args = (inner.args[0], order)
            if not inner.users:
                node.graph.erase_node(inner)


def _viewed_whole(node: fx.Node) -> fx.Node | None:
    if any(user.op == "output" for user in node.users):
        return None  # autograd tells a returned tensor from its detached twin by their being two objects
    if calls(node, operator.getitem) and calls(node.args[0], *nodes.SPLITS) and len(val(node.args[0])) == 1:
        return node_arg(node_arg(node))
    if calls(node, *nodes.PERMUTES) and nodes.permutation(node) == list(range(val(node).dim())):
        return node_arg(node)
    if calls(node, *_VIEWS) and nodes.is_tensor(node.args[0]) and same_shape(val(node).shape, val(node.args[0]).shape):
        return node_arg(node)
    return None


def _shifted_for_softmax(node: fx.Node) -> fx.Node | None:
    if not calls(node, aten.sub.Tensor) or node.kwargs or not node.users:
        return None
    x, top = node.args
    if calls(top, stop_gradient):
        top = top.args[0]
    if calls(top, operator.getitem) and calls(top.args[0], aten.max.dim) and top.args[1] == 0:
        top = top.args[0]
    if not calls(top, aten.amax.default, aten.max.dim) or top.args[0] is not x or not val(x).dim():
        return None
    given, rank = nodes.arguments(top), val(x).dim()
    dims = [dim % rank for dim in ([given["dim"]] if top.target is aten.max.dim else given["dim"])]
    undone = all(calls(user, aten._softmax.default) and [nodes.int_arg(user, 1) % rank] == dims for user in node.users)
    return as_node(x) if undone and given["keepdim"] else None


def _copied_whole(node: fx.Node) -> fx.Node | None:
    times_one = calls(node, *nodes.MUL, *nodes.DIV) and nodes.is_number(node.args[1]) and node.args[1] == 1
    if times_one or calls(node, aten.clone.default, *nodes.CASTS):
        source = node.args[0]
    elif calls(node, aten.cat.default):
        filled = [part for part in nodes.list_arg(node) if not any(type(n) is int and n == 0 for n in val(part).shape)]
        source = filled[0] if len(filled) == 1 else None
    else:
        return None
    if not nodes.is_tensor(source) or node.kwargs.get("pin_memory"):
        return None
    a, b = val(source), val(node)
    plain = not (a.is_conj() or a.is_neg())
    return source if plain and (a.dtype, a.device) == (b.dtype, b.device) and nodes.same_layout(a, b) else None


def _read_sizes_from_inputs(graph: fx.Graph) -> None:
    """Asking an inner value for its size makes one more user of it."""
    inputs = graph.find_nodes(op="placeholder")
    given = {size_terms(val(node)): node for node in inputs if isinstance(val(node), torch.SymInt)}
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if isinstance(val(node), torch.SymInt):
            build = Builder(node)
            if isinstance(size := _computed(build, size_terms(val(node)), given), fx.Node):
                build.replace(node, size)
            build.finish()


def _computed(build: Builder, terms: sympy.Expr, given: dict[sympy.Expr, fx.Node]) -> int | fx.Node | None:
    """A size as sums and products of the `given` ones, or None if it takes more than those."""
    if terms in given or terms.is_Integer:
        return given.get(terms) or int(terms)
    is_power = terms.is_Pow and terms.exp.is_Integer and terms.exp > 0
    if not (is_power or terms.is_Add or terms.is_Mul):
        return None
    parts = [_computed(build, part, given) for part in ([terms.base] * int(terms.exp) if is_power else terms.args)]
    combine = functools.partial(build, operator.add if terms.is_Add else operator.mul)
    return None if None in parts else functools.reduce(combine, parts)
