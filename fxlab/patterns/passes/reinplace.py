"""The passes that bring in-place ops back: the model's own, and writes over a tensor that nothing reads afterwards."""

import itertools
import operator

from torch import fx

from fxlab.graph import memory, nodes
from fxlab.graph._torch import hooks, inductor, shapes
from fxlab.graph.builder import Builder
from fxlab.graph.nodes import aten, node_arg, val
from fxlab.patterns.passes.base import Context
from fxlab.patterns.rms_norm import add_rms_norm_inplace_op, add_rms_norm_op

_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter_add.default: aten.scatter_add_.default,
}
_VIEW_WRITTEN = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}


def decompose_auto_functionalized(gm: fx.GraphModule, context: Context) -> None:
    """Turns the functional wrappers around custom in-place ops back into a copy and the op itself.

    It comes late because every other pass relies on no node writing to another's result.
    """
    if any("auto_functionalized" in getattr(node.target, "__name__", "") for node in gm.graph.nodes):
        with hooks.unobserved():  # torch does this with patterns of its own, which are no switches of the lab
            inductor.decompose_auto_functionalized(gm.graph)


def reinplace(gm: fx.GraphModule, context: Context) -> None:
    """Lets `add_rms_norm` write the sum over one of its inputs, which saves an allocation and its cache misses.

    That is safe only if the graph itself made that input, and nothing reads it afterwards, even through a view.
    Where the model writes part of an input, such as a KV cache, that part alone is written, in place.
    """
    _write_inputs_in_place(gm.graph)
    # All are judged first: once the layers share one buffer, each judgement would have to look at every layer.
    choices = {node: _spent_operand(node) for node in gm.graph.find_nodes(op="call_function", target=add_rms_norm_op)}
    for node, position in choices.items():
        if position is not None:
            kept, spent = node_arg(node, 1 - position), node_arg(node, position)
            results = (Builder(node)(add_rms_norm_inplace_op, kept, spent, *node.args[2:]), spent)
            for user in list(node.users):
                user.replace_all_uses_with(results[nodes.int_arg(user, 1)])
                gm.graph.erase_node(user)
            gm.graph.erase_node(node)


def _spent_operand(node: fx.Node) -> int | None:
    """The position of the summand that may be overwritten."""
    if not all(nodes.calls(user, operator.getitem) for user in node.users):
        return None
    for position in (0, 1):
        spent, kept = node_arg(node, position), node_arg(node, 1 - position)
        others = filter(nodes.is_tensor, (kept, node.args[2]))
        apart = all(nodes.base_of(other) is not nodes.base_of(spent) for other in others)
        if apart and val(kept).is_contiguous() and _can_hold_sum(spent, node) and _is_spent(spent, node):
            return position
    return None


def _can_hold_sum(operand: fx.Node, norm: fx.Node) -> bool:
    """Whether the sum would lie in the operand's memory just as it does in its own."""
    given, (normed, total) = val(operand), val(norm)
    fills_its_storage = shapes.same_size(given.numel(), val(nodes.base_of(operand)).numel())
    dense = total.is_contiguous() and normed.is_contiguous()
    return dense and fills_its_storage and given.dtype == total.dtype and nodes.same_layout(given, total)


def _is_spent(operand: fx.Node, reader: fx.Node) -> bool:
    base = nodes.base_of(operand)
    return memory.is_fresh(base) and not memory.escapes(base) and not _is_read_after(base, reader)


def _is_read_after(value: fx.Node, moment: fx.Node, but_by: fx.Node | None = None) -> bool:
    """Also through a view. A collective goes on reading its input until it is waited for."""
    readers = [user for alias in nodes.aliases_from(value) for user in alias.users if user is not but_by]
    return any(user > moment or nodes.namespace_of(user.target) == "_c10d_functional" for user in readers)


def _write_inputs_in_place(graph: fx.Graph) -> None:
    """Functionalisation turns `cache[:, at] = key` into a new tensor of the cache's size, and a `copy_` of it back."""
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        updates = _updates_behind(copy)
        if updates and _can_share_memory(copy, updates):
            destination = node_arg(copy)
            for update in updates:
                _write(update, destination)
            copy.replace_all_uses_with(destination)
            graph.erase_node(copy)


def _updates_behind(copy: fx.Node) -> list[fx.Node]:
    """The updates that lead from an input to the value that is copied over it, in order."""
    destination, value, updates = node_arg(copy), copy.args[1], []
    while nodes.calls(value, *_IN_PLACE, *_VIEW_WRITTEN):
        updates.append(value)
        value = value.args[0]
    return updates[::-1] if value is destination and destination.op == "placeholder" else []


def _can_share_memory(copy: fx.Node, updates: list[fx.Node]) -> bool:
    """Whether nothing needs a value once the next has taken its place."""
    destination = node_arg(copy)
    for old, update in itertools.pairwise([destination, *updates]):
        operands = [operand for operand in update.all_input_nodes if operand is not old]
        overlaps = old in update.args[1:] or any(nodes.base_of(operand) is old for operand in operands)
        if overlaps or _is_read_after(old, update, but_by=copy):
            return False
        if not nodes.same_layout(val(update), val(destination)) or memory.escapes(update):
            return False
    return True


def _write(update: fx.Node, destination: fx.Node) -> None:
    build, op = Builder(update), nodes.op_of(update)
    if op in _IN_PLACE:
        build(_IN_PLACE[op], destination, *update.args[1:], **update.kwargs)
    else:
        part = build(_VIEW_WRITTEN[op], destination, *update.args[2:], **update.kwargs)
        build(aten.copy_.default, part, update.args[1])
    update.replace_all_uses_with(destination)
    update.graph.erase_node(update)
