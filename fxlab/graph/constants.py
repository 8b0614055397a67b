"""Values that do not depend on the graph's inputs."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import fx

from fxlab.graph import nodes
from fxlab.graph._torch import graphs, shapes
from fxlab.graph.nodes import aten, val

_SAMPLE_SIZE = 64

# For each captured graph, by its fake mode: the computed constants that some replay of it still holds.
_computed: WeakKeyDictionary[graphs.FakeTensorMode, WeakValueDictionary[Hashable, torch.Tensor]] = WeakKeyDictionary()


def is_constant_given_inputs(node: fx.Node) -> bool:
    """Whether a node is a constant if all that it reads is."""
    if node.op == "get_attr":
        return type(graphs.attribute_of(node)) in graphs.PLAIN
    return node.op == "call_function" and nodes.is_pure(node) and nodes.namespace_of(node.target) != "fxlab"


def is_constant(node: fx.Node) -> bool:
    """Whether no input of the graph is among all that `node` is computed from."""
    return all(map(is_constant_given_inputs, nodes.reachable([node], lambda user: user.all_input_nodes)))


def evaluate(constants: list[fx.Node]) -> dict[fx.Node, Any]:
    """Run constant nodes, given in order, on real tensors."""
    values: dict[fx.Node, Any] = {}
    with graphs.real_tensors():
        for node in constants:
            values[node] = graphs.attribute_of(node).detach() if node.op == "get_attr" else _run(node, values)
    return values


def _run(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    result = nodes.function_of(node)(*args, **kwargs)
    if not nodes.is_tensor(node) or result.dtype == (dtype := nodes.tensor_of(node).dtype):
        return result
    # torch's default dtype has changed since the capture. It decides what factories give, and what integers turn into.
    if "dtype" in nodes.arguments(node):
        return nodes.function_of(node)(*args, **{**kwargs, "dtype": dtype})
    widened = graphs.pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), args)
    return nodes.function_of(node)(*widened, **kwargs)


def constant_value(node: fx.Node) -> Any:
    """The node's real value, or None if it is not a constant."""
    return evaluate(sorted(nodes.ancestors_of([node])))[node] if is_constant(node) else None


def number_in(value: fx.node.Argument) -> float | None:
    """A literal, or the value of a constant with one element."""
    if nodes.is_number(value):
        return float(value)
    if not nodes.is_tensor(value) or not shapes.same_size(val(value).numel(), 1) or val(value).is_complex():
        return None
    with graphs.real_tensors():
        if nodes.calls(value, aten.new_full.default, aten.full_like.default):  # these read no value of their input
            number = nodes.arguments(value)["fill_value"]
            return float(torch.full((), number, dtype=val(value).dtype)) if nodes.is_number(number) else None
        constant = constant_value(value)
        return None if constant is None else float(constant)


def add_constant(graph: fx.Graph, tensor: torch.Tensor, name: str, value: torch.Tensor) -> fx.Node:
    """A node that reads `tensor`, at the graph's insertion point. `value` is its fake tensor."""
    node = graph.create_node("get_attr", name, name=name)
    node.target = node.name  # which the graph has made unique
    nodes.module_of(graph).register_buffer(node.name, tensor)
    node.meta |= {"val": value, nodes.CONTENT: ""}  # it may be made of weights
    return node


def shared_constant(tensor: torch.Tensor, mode: graphs.FakeTensorMode | None) -> torch.Tensor:
    """An equal tensor that an earlier replay of the same graph computed, or else this one.

    Without this, each configuration of a lab would hold its own copy of the merged weights. `tensor` must share no
    memory with a weight, which may be written to later.
    """
    if mode is None or tensor.layout != torch.strided or tensor.is_meta or tensor.is_conj() or tensor.is_neg():
        return tensor
    with graphs.real_tensors():
        bits = _bits_of(tensor)
        sample = tuple(bits[:: len(bits) // _SAMPLE_SIZE + 1].tolist())
        key = (graphs.layout_of(tensor), tensor.storage_offset(), sample)
        known = _computed.setdefault(mode, WeakValueDictionary())
        earlier = known.get(key)
        if earlier is not None and torch.equal(_bits_of(earlier), bits):
            return earlier
    known[key] = tensor
    return tensor


def _bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage as integers, among which 0.0 differs from -0.0 and a NaN equals itself."""
    storage = tensor.untyped_storage()
    dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)
