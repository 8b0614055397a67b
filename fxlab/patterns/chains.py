"""Nodes that one generated kernel could compute: finding such chains in a graph, and checking a user's selection."""

import operator
from collections.abc import Callable, Container, Iterable

import torch
from torch import fx

from fxlab.errors import UsageError
from fxlab.graph import nodes
from fxlab.graph._torch import graphs, shapes
from fxlab.graph.fused_ops import kernel_of
from fxlab.graph.region import Region

# Beside pointwise ops, those for which Inductor generates loops: copies, reductions and normalisations.
_LOOPS = {
    *("_to_copy", "convert_element_type", "clone", "cat", "stack", "constant_pad_nd", "masked_fill", "glu"),
    *("sum", "mean", "amax", "amin", "var", "var_mean", "std", "linalg_vector_norm", "logsumexp"),
    *("_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("native_layer_norm", "native_group_norm", "_native_batch_norm_legit_no_training"),
    *("hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "elu", "mish", "softplus", "gelu", "gelu_backward"),
}


def is_free(node: fx.Node) -> bool:
    """Whether a node moves no data: a view, or an item of a tuple."""
    return node.op == "call_function" and (node.target is operator.getitem or graphs.is_view(node.target))


def _is_loop(node: fx.Node) -> bool:
    """Whether a node is work that Inductor would generate a loop for, and not leave to a library."""
    if not nodes.is_pure(node) or is_free(node):
        return False
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or bool(kernel_of(node.target)) or nodes.op_name(node) in _LOOPS


def items_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that take a node's tuple apart."""
    return [user for user in node.users if user.target is operator.getitem]


def _without_outer_views(members: Iterable[fx.Node]) -> set[fx.Node]:
    """A view at the edge costs nothing where it is, and would tie a pattern to shapes. A tuple keeps its items."""
    kept = set(members)
    for node in sorted(kept):
        if is_free(node) and node.args[0] not in kept:
            kept.remove(node)
    for node in sorted(kept, reverse=True):
        is_result = node.target is operator.getitem and not is_free(nodes.node_arg(node))
        if is_free(node) and not is_result and kept.isdisjoint(node.users):
            kept.remove(node)
    return kept | {item for node in kept for item in items_of(node)}


def region_of(members: set[fx.Node]) -> Region:
    """The last result comes first, as torch's matcher starts from a pattern's first output."""
    region = Region.of(members)
    last = max(region.outputs, default=None)
    if last is None or last.target is operator.getitem:
        items = sorted(items_of(nodes.node_arg(last)), key=lambda item: nodes.int_arg(item, 1)) if last else []
        return Region.of(members, (item for item in items if item in region.outputs))
    return Region.of(members, [last])


def find_chains(graph: fx.Graph, running: Container[str]) -> list[Region]:
    """Chains of two loops or more, which share no node. `running` names those that later passes leave."""
    taken: set[fx.Node] = set()
    chains = []

    def is_available(node: fx.Node) -> bool:
        return node not in taken and node.name in running

    for root in reversed(graph.nodes):
        if _is_loop(root) and is_available(root):
            members = _without_outer_views(_grown(root, is_available))
            if sum(map(_is_loop, members)) > 1:
                taken |= members
                chains.append(region_of(members))
    return chains[::-1]


def _grown(root: fx.Node, is_available: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """The kernel will run where `root` is, so a node can join only if nothing outside needs it before then."""
    members = {root, *items_of(root)}
    pending = set(root.all_input_nodes)
    while pending:
        pending.remove(node := max(pending))  # so each is judged after all of its users
        if not (is_free(node) or (_is_loop(node) and is_available(node))) or _reads_a_computed_size(node):
            continue
        results = items_of(node) or [node]
        outside = [user for result in results for user in result.users if user not in members]
        is_item = node.target is operator.getitem  # which stays only if its tuple joins too
        if is_item or not outside or (not is_free(node) and min(outside) > root and _size(node) >= _size(root)):
            members.update([node, *results])
            pending.update(node.all_input_nodes)
    return members


def _reads_a_computed_size(node: fx.Node) -> bool:
    """No pattern matches `view(x, [batch * length, -1])`, as tracing it again leaves the product elsewhere."""
    sizes = (used for used in node.all_input_nodes if isinstance(graphs.value_of(used), torch.SymInt))
    return any(size.op != "placeholder" for size in sizes)


def _size(node: fx.Node) -> int:
    """A small value that others read too, such as a mask or a table of angles, is better computed once."""
    return max((shapes.size_hint(tensor.numel()) for tensor in nodes.tensors_of(node)), default=0)


def selected_region(chosen: Iterable[fx.Node]) -> Region:
    """The views between the chosen nodes join them, and those at the edge are left out."""
    members = set(chosen)
    for node in sorted(members):
        _require_fusable(node)
    between = _between(members)
    if obstacle := next((node for node in between if not is_free(node)), None):
        cause = f"{obstacle.name} lies between them, so they cannot run as one op"
        raise refusal(cause, "Select it too, or fewer nodes")
    members = _without_outer_views(members | set(between))
    if not members:
        raise refusal("they are only views, which move no data", "Select nodes that compute")
    _require_connected(members)
    region = region_of(members)
    if not any(map(nodes.is_tensor, region.inputs)):
        raise refusal("they read no tensor", "Select the node that uses their result too")
    _require_own_memory(region)
    return region


def refusal(cause: str, remedy: str) -> UsageError:
    return UsageError(f"These nodes cannot be a pattern: {cause}. {remedy}.")


def _require_fusable(node: fx.Node) -> None:
    if node.op != "call_function":
        kind = {"placeholder": "an input", "get_attr": "a constant"}.get(node.op, "the graph's output")
        raise refusal(f"{node.name} is {kind}, and no op", "Select only ops: what they read becomes the parameters")
    if not nodes.is_pure(node):
        if nodes.written_by(node):
            problem = "writes to a tensor"
        elif nodes.namespace_of(node.target) == "aten":
            problem = "may give another result each time, or has a side effect"
        else:
            problem = "is no tensor op of torch's or fxlab's, so no kernel can be generated for it"
        raise refusal(f"{node.name} {problem}", "Leave it out")


def _between(members: set[fx.Node]) -> list[fx.Node]:
    """The other nodes that depend on one member, and that another member depends on."""
    last = max(members)
    after = set(nodes.reachable(members, lambda node: [user for user in node.users if user < last]))
    return sorted(set(nodes.reachable(members, lambda node: after.intersection(node.all_input_nodes))) - members)


def _require_connected(members: set[fx.Node]) -> None:
    def neighbours(node: fx.Node) -> set[fx.Node]:
        """Nodes that read the same tensor count too: one kernel reads it once."""
        siblings = (user for used in node.all_input_nodes if nodes.is_tensor(used) for user in used.users)
        return members & {*node.all_input_nodes, *node.users, *siblings}

    if apart := members.difference(nodes.reachable([max(members)], neighbours)):
        cause = f"{min(apart).name} and {max(members).name} share no value"
        raise refusal(cause, "Select the nodes of one site: the pattern finds the equal ones by itself")


def _require_own_memory(region: Region) -> None:
    """An op's results may not share memory."""
    owners: dict[fx.Node, fx.Node] = {}
    for output in region.outputs:
        if not nodes.is_tensor(output) and output.target is not operator.getitem:
            raise refusal(f"{output.name} gives something other than a tensor", "Leave it out")
        if (first := owners.setdefault(nodes.base_of(output), output)) is not output:
            cause = f"{first.name} and {output.name} share memory, and both are used outside them"
            raise refusal(cause, "Select the users of one of them too")
