"""The passes that prepare a graph for an engine."""

import operator
from collections.abc import Collection

import torch
from torch import fx

from fxlab.graph import nodes
from fxlab.graph._torch import graphs
from fxlab.graph._torch.shapes import SYMBOLIC
from fxlab.graph.builder import Builder, fake_result
from fxlab.graph.memory import escapes
from fxlab.graph.nodes import aten, calls, val
from fxlab.patterns.passes.base import Context, describe_pass
from fxlab.targets.engines.part import READS_SIZE, dim_with

_PLAIN_POOLING = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
}
_CLAMPS = {
    aten.clamp.default: ("min", "max"),
    aten.clamp_min.default: ("min",),
    aten.clamp_max.default: ("max",),
    aten.hardtanh.default: ("min_val", "max_val"),
}
_LARGEST_HALF = torch.finfo(torch.float16).max
# As under autocast: these gain most, and sum in float32 inside.
_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "permute_matmul")
# These stay narrow if their inputs are. Any other op may need the range, as the squares in a norm do.
_FOLLOWERS = (
    *("relu", "gelu", "silu", "silu_mul", "sigmoid", "tanh", "leaky_relu", "neg", "clone", "cat"),
    *("clamp", "clamp_min", "clamp_max", "hardtanh", "max_pool2d", "max_pool3d", "avg_pool2d"),
)


def remove_asserts(gm: fx.GraphModule, context: Context) -> None:
    """Removes asserts, and whatever only they use. An engine cannot raise, so each one would cut a partition.

    Switch it off to have the model's run-time checks made, in torch.
    """
    for node in list(gm.graph.nodes):
        if nodes.is_assert(node):
            Builder(node).finish(node)
    gm.graph.eliminate_dead_code(lambda n: n.is_impure() or not (nodes.is_pure(n) or isinstance(val(n), SYMBOLIC)))


def plain_pooling(gm: fx.GraphModule, context: Context) -> None:
    """Uses plain max pooling where nothing reads the indices, which engines compute slowly or not at all."""
    for node in list(gm.graph.nodes):
        if calls(node, *_PLAIN_POOLING):
            used = [user for user in node.users if user.users or not calls(user, operator.getitem)]
            if len(used) == 1 and calls(used[0], operator.getitem) and used[0].args[1] == 0:
                for unused in node.users.keys() - set(used):
                    gm.graph.erase_node(unused)
                Builder.swap(used[0], _PLAIN_POOLING[nodes.op_of(node)], *node.args, **node.kwargs)


def remove_size_inputs(gm: fx.GraphModule, context: Context) -> None:
    """Reads each dynamic size from an input tensor that has it, so that the graph uses no input but tensors."""
    inputs = gm.graph.find_nodes(op="placeholder")
    tensors = list(filter(nodes.is_tensor, inputs))
    for node in inputs:
        if isinstance(val(node), torch.SymInt) and node.users and (place := dim_with(val(node), tensors)):
            node.replace_all_uses_with(Builder(min(node.users))(aten.sym_size.int, *place))


def reshape_by_own_size(gm: fx.GraphModule, context: Context) -> None:
    """Takes a reshape's dynamic batch size from the tensor itself, and not from some other that has the same.

    An engine can then tell that the leading dimension does not change.
    """
    for node in list(gm.graph.nodes):
        sizes = nodes.list_arg(node, 1) if calls(node, *nodes.RESHAPES) else []
        if not sizes or not isinstance(sizes[0], fx.Node):
            continue
        source, batch, rest = nodes.node_arg(node), sizes[0], sizes[1:]
        own = calls(batch, aten.sym_size.int) and batch.args[0] is source
        if not own and dim_with(val(batch), [source]) == (source, 0):
            node.update_arg(1, [Builder(node)(aten.sym_size.int, source, 0), *rest])
            if not batch.users and batch.op == "call_function":
                Builder(node).finish(batch)


def narrow(graph: fx.Graph, lowered: Collection[fx.Node], dtype: torch.dtype) -> None:
    """Have the float32 matmuls among `lowered` compute in `dtype`. All other nodes see the types that they saw.

    It takes casts in the graph, since TensorRT 11 has no flag for it: a network's types are what they say.
    """
    mode, narrowed = graphs.fake_mode_of(graph), set[fx.Node]()
    casts: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}

    def cast(source: fx.Node, user: fx.Node, to: torch.dtype) -> None:
        if (source, to) not in casts:
            casts[source, to] = Builder(user)(aten._to_copy.default, source, dtype=to)
        user.replace_input_with(source, casts[source, to])

    for node in list(graph.nodes):
        if node.target in READS_SIZE:
            continue
        wide = [used for used in node.all_input_nodes if nodes.is_tensor(used) and val(used).dtype == torch.float32]
        arriving = [used for used in node.all_input_nodes if used in narrowed]
        is_matmul = nodes.op_name(node) in _MATMULS or "scaled_dot_product" in nodes.op_name(node)
        if node in lowered and (wide or arriving) and is_matmul:
            for used in wide:
                cast(_finite_mask(node, used, dtype), node, dtype)
        elif not (node in lowered and arriving and not wide and _follows(node)):
            for used in arriving:
                cast(used, node, torch.float32)
            continue
        if calls(node, *nodes.RESHAPES):  # a cast packs its result, which may then allow no view
            graphs.retarget(node, node.op, aten.reshape.default)
        was = nodes.tensors_of(node)
        assert mode is not None
        node.meta["val"] = fake_result(nodes.function_of(node), node.args, node.kwargs, mode)
        if any(a.dtype != b.dtype for a, b in zip(was, nodes.tensors_of(node), strict=True)):
            narrowed.add(node)


def _follows(node: fx.Node) -> bool:
    if calls(node, operator.getitem):
        return True
    # Returned views must be views of one float32 tensor, not each a cast of its own.
    return nodes.op_name(node) in _FOLLOWERS or (nodes.is_alias(node) and not escapes(node))


def _finite_mask(node: fx.Node, used: fx.Node, dtype: torch.dtype) -> fx.Node:
    """A mask of float32's least value would become -inf, and a row that is all padding NaN."""
    if nodes.arguments(node).get("attn_mask") is not used:
        return used
    limited = Builder(node)(aten.clamp_min.default, used, torch.finfo(dtype).min / 2)
    node.replace_input_with(used, limited)
    return limited


def limit_clamp_bounds(gm: fx.GraphModule, context: Context) -> None:
    """Limits the bounds of a float16 clamp to ±65504, beyond which they would turn into infinities.

    A bound that is absent or infinite stays so.
    """
    for node in gm.graph.nodes:
        if calls(node, *_CLAMPS) and val(node).dtype == torch.float16:
            given = nodes.arguments(node)
            bounds = [given[name] for name in _CLAMPS[nodes.op_of(node)]]
            limited = [_within_half(bound) if nodes.is_number(bound) else bound for bound in bounds]
            if limited != bounds:
                node.args, node.kwargs = (given["self"], *limited), {}


def _within_half(bound: float) -> float:
    return bound if abs(bound) == float("inf") else min(max(bound, -_LARGEST_HALF), _LARGEST_HALF)


BEFORE_CASTS = tuple(map(describe_pass, (remove_asserts, plain_pooling, remove_size_inputs, reshape_by_own_size)))
AFTER_CASTS = (describe_pass(limit_clamp_bounds),)
