"""Cutting the forward pass out of a joint graph, as an ATen graph that autograd can differentiate again."""

from collections.abc import Sequence

import torch
from torch import fx

from fxlab.graph._torch import autograd, graphs, origin
from fxlab.graph.builder import fake_result
from fxlab.graph.fused_ops import stop_gradient
from fxlab.graph.meta import NEEDS_GRADIENT
from fxlab.graph.nodes import RESHAPES, arguments, aten, calls, is_tensor, node_arg, tensors_of

_SAME_VALUE = (aten.detach.default, aten.alias.default, aten.clone.default, aten.lift_fresh_copy.default)


def forward_of(joint: fx.Graph, dynamo_graph: fx.Graph, outputs: int) -> fx.GraphModule:
    """It takes and returns what Dynamo's graph does. ATen has no `no_grad`, so `stop_gradient` stands for that."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in autograd.forward_nodes(joint):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = graphs.pytree.tree_leaves(joint.output_node().args)[:outputs]
    graph.output(fx.map_arg(tuple(results), copies.__getitem__))
    gm = graphs.lazy_module({str(n.target): graphs.attribute_of(n) for n in copies if n.op == "get_attr"}, graph)
    graph.eliminate_dead_code()
    for node, source in zip(graph.find_nodes(op="placeholder"), dynamo_graph.find_nodes(op="placeholder"), strict=True):
        node.meta[NEEDS_GRADIENT] = _has_gradient(source)
    _stop_gradients(graph, dynamo_graph)
    _copy_written_inputs(graph)
    return gm


def _copy_written_inputs(graph: fx.Graph) -> None:
    """Autograd may save an input, such as batch norm's statistics, and refuses it once it has been written to."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        written = node_arg(write)
        if readers := [user for user in written.users if user is not write and user.op != "output"]:
            with graph.inserting_before(min(readers)):
                copy = graph.call_function(aten.clone.default, (written,))
            copy.meta["val"] = fake_result(aten.clone.default, (written,), {}, graphs.fake_mode_of(graph))
            for reader in readers:
                reader.replace_input_with(written, copy)


def _has_gradient(dynamo_node: fx.Node) -> bool:
    values = graphs.pytree.tree_leaves(dynamo_node.meta.get("example_value"))
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def _stop_gradients(graph: fx.Graph, dynamo_graph: fx.Graph) -> None:
    """Wherever the model detaches a value, writes it into a buffer, or computes without gradients."""
    valued = [node for node in dynamo_graph.nodes if "example_value" in node.meta]
    without = {(node.name, str(node.target)) for node in valued if not _has_gradient(node)}
    carriers = {node for node in graph.nodes if node.meta.get(NEEDS_GRADIENT)}
    for node in list(graph.nodes):
        carried = [used for used in node.all_input_nodes if used in carriers]
        if not carried or not any(value.is_floating_point() or value.is_complex() for value in tensors_of(node)):
            continue
        if calls(node, aten.detach.default):
            graphs.retarget(node, node.op, stop_gradient)
        elif calls(node, aten.copy_.default) or not without.isdisjoint(origin.sources_of(node)):
            for used in filter(is_tensor, carried):
                with graph.inserting_before(node):
                    stopped = graph.create_node("call_function", stop_gradient, (used,), name="stop_gradient")
                stopped.meta = node.meta | {"val": graphs.value_of(used)}
                node.replace_input_with(used, stopped)
        else:
            carriers.add(node)


def signature_of(joint: fx.Graph, lifted: Sequence[torch.Tensor] = ()) -> tuple[object, ...]:
    """Equal for two joint graphs that compute their results alike, whatever their names, copies and order of sums.

    `lifted` are the constants of the traced module, of which AOTAutograd has made the first inputs.
    """
    inputs = joint.find_nodes(op="placeholder")
    codes = dict(zip(inputs, map(_code_of_constant, lifted), strict=False))
    ordered = sorted(inputs[len(lifted) :], key=origin.is_tangent)
    codes |= {node: hash(("input", position)) for position, node in enumerate(ordered)}
    for node in joint.nodes:
        if node not in codes:
            codes[node] = _code_of(node, codes)
    writes = sorted(codes[node] for node in joint.find_nodes(op="call_function", target=aten.copy_.default))
    results = graphs.pytree.tree_leaves(fx.map_arg(joint.output_node().args, codes.__getitem__))
    first_gradient = len(results) - sum(not origin.is_tangent(node) for node in inputs)
    del results[first_gradient : first_gradient + len(lifted)]
    return (*results, *writes)


def _code_of_constant(constant: object) -> int:
    if not isinstance(constant, torch.Tensor) or constant.is_meta or isinstance(constant, graphs.FakeTensor):
        return hash(("constant", str(getattr(constant, "shape", ""))))
    with graphs.real_tensors():
        return hash(("constant", constant.dtype, repr(constant.tolist())))


def _code_of(node: fx.Node, codes: dict[fx.Node, int]) -> int:
    value, first = graphs.value_of(node), node.args[0] if node.args else None
    if isinstance(value, torch.SymInt):
        return hash(str(value))
    if node.op == "get_attr":
        return _code_of_constant(graphs.attribute_of(node))
    if isinstance(first, fx.Node) and calls(node, *_SAME_VALUE, *RESHAPES):
        return codes[first]
    if calls(node, aten.copy.default):
        return codes[node_arg(node, 1)]
    if "batch_norm_backward" in str(node.target):  # it gets the running statistics before or after their update
        given = {name: arg for name, arg in arguments(node).items() if not name.startswith("running_")}
        return hash(repr(fx.map_arg(given, codes.__getitem__)))
    if calls(node, aten.add.Tensor) and not node.kwargs and all(map(is_tensor, node.args)):
        return sum(codes[term] for term in node.args if isinstance(term, fx.Node))
    return hash(repr((str(node.target), fx.map_arg((node.args, node.kwargs), codes.__getitem__))))
