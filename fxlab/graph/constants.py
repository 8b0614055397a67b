"""Values that do not depend on the graph's inputs."""

from typing import Any

import torch
from torch import fx

from fxlab._torch import graphs
from fxlab.graph.nodes import is_pure


def is_constant_given_inputs(node: fx.Node) -> bool:
    """Whether a node is a constant if all that it reads is."""
    if node.op == "get_attr":
        return type(graphs.attribute_of(node)) in (torch.Tensor, torch.nn.Parameter)
    return node.op == "call_function" and is_pure(node) and getattr(node.target, "namespace", "") != "fxlab"


def constant_cone(node: Any) -> list[fx.Node] | None:
    """All that `node` is computed from, in order, or None if an input of the graph is among it."""
    if not isinstance(node, fx.Node):
        return None
    cone, queue = {node}, [node]
    for current in queue:
        if not is_constant_given_inputs(current):
            return None
        fresh = [used for used in current.all_input_nodes if used not in cone]
        cone.update(fresh)
        queue += fresh
    return sorted(cone)


def evaluate(nodes: list[fx.Node]) -> dict[fx.Node, Any]:
    """Run constant nodes, given in order, on real tensors."""
    values: dict[fx.Node, Any] = {}
    with graphs.real_tensors():
        for node in nodes:
            if node.op == "get_attr":
                values[node] = graphs.attribute_of(node).detach()
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
    return values


def constant_value(node: Any) -> Any:
    """The node's real value, or None if it is not a constant."""
    cone = constant_cone(node)
    return evaluate(cone)[node] if cone else None


def add_constant(graph: fx.Graph, tensor: torch.Tensor, name: str, value: torch.Tensor) -> fx.Node:
    """A node that reads `tensor`, at the graph's insertion point. `value` is its fake tensor."""
    node = graph.create_node("get_attr", name, name=name)
    node.target = node.name  # which the graph has made unique
    graph.owning_module.register_buffer(node.target, tensor)
    node.meta["val"] = value
    return node
