"""Turning weights into constants, and computing ahead of time what does not depend on the inputs."""

from torch import Tensor, fx

from fxlab.errors import UsageError
from fxlab.graph import memory, nodes
from fxlab.graph._torch import graphs
from fxlab.graph.constants import add_constant, evaluate, is_constant_given_inputs, shared_constant
from fxlab.graph.nodes import MODEL_NAME
from fxlab.patterns.passes.base import Context

# A larger tensor is cheaper to make again than to keep, unless it is no larger than what it is made from.
_MOST_NEW_ELEMENTS = 2**22
NEEDS_VALUES = "Freezing needs the weights' values, and this model has none. Load them, or do not freeze."
NOT_IN_TRAINING = (
    "Freezing makes the weights constants, so under autograd they would get no gradients. "
    "Run under torch.no_grad(), or do not freeze."
)


def freeze(gm: fx.GraphModule, context: Context) -> None:
    """Turns parameters and buffers from inputs of the graph into constants, for inference only.

    Work on weights can then be done once, ahead of time. A buffer that the model writes to stays an input.
    """
    if context.training:
        raise UsageError(NOT_IN_TRAINING)
    inputs = gm.graph.find_nodes(op="placeholder")
    for position, weight in context.weights.items():
        node = inputs[position]
        if isinstance(weight, graphs.FakeTensor):
            raise UsageError(NEEDS_VALUES)
        if node.users:
            with gm.graph.inserting_before(min(node.users)), graphs.real_tensors():
                constant = add_constant(gm.graph, weight.detach(), f"frozen_{position}", graphs.value_of(node))
            constant.meta[MODEL_NAME] = context.input_names[position]
            node.replace_all_uses_with(constant)


def fold_constants(gm: fx.GraphModule, context: Context) -> None:
    """Computes once what does not depend on the inputs: position tables, masks, and work on frozen weights.

    Random values and tensors that are returned or written to are left alone.
    """
    graph, constant = gm.graph, dict[fx.Node, None]()
    written = nodes.written_bases(graph)
    for node in graph.nodes:
        if all(used in constant for used in node.all_input_nodes) and _may_fold(node, written):
            constant[node] = None
    needed = [n for n in constant if n.op != "get_attr" and any(user not in constant for user in n.users)]
    if not needed:
        return
    values, mode = evaluate(list(constant)), graphs.fake_mode_of(graph)
    folded: dict[Tensor, fx.Node] = {}  # One node for each tensor, so that cse can merge the ops that read it.
    for node in filter(nodes.is_tensor, needed):
        is_computed = memory.is_fresh(nodes.base_of(node))  # and no view of a weight
        tensor = shared_constant(values[node], mode) if is_computed else values[node]
        if tensor not in folded:
            with graph.inserting_before(node):
                folded[tensor] = add_constant(graph, tensor, f"folded_{node.name}", graphs.value_of(node))
        node.replace_all_uses_with(folded[tensor], delete_user_cb=lambda user: user not in constant)
    for node in reversed(constant):
        if not node.users:
            graph.erase_node(node)


def _may_fold(node: fx.Node, written: set[fx.Node]) -> bool:
    if node.op in ("placeholder", "output") or not is_constant_given_inputs(node) or node in written:
        return False
    if not nodes.is_tensor(node):
        return isinstance(graphs.value_of(node), list | tuple) or node.op == "get_attr"
    size = graphs.value_of(node).numel()
    sources = [graphs.value_of(used).numel() for used in node.all_input_nodes if nodes.is_tensor(used)]
    small = node.op == "get_attr" or (isinstance(size, int) and size <= max(_MOST_NEW_ELEMENTS, sum(sources)))
    return small and not memory.escapes(node)
