"""Letting a fused op overwrite an input."""

import operator

from torch import fx

from fxlab import ops
from fxlab._torch.graphs import value_of as val
from fxlab.graph import nodes
from fxlab.graph.builder import Builder
from fxlab.passes.base import Context


def reinplace(gm: fx.GraphModule, context: Context) -> None:
    """Lets `add_rms_norm` write the sum over one of its inputs, which saves an allocation and its cache misses.

    That is safe only if the graph itself made that input, and nothing reads it afterwards, even through a view.
    """
    # All are judged first: once the layers share one buffer, each judgement would have to look at every layer.
    choices = {node: _spent_operand(node) for node in gm.graph.find_nodes(op="call_function", target=ops.add_rms_norm)}
    for node, position in choices.items():
        if position is not None:
            kept, spent = node.args[1 - position], node.args[position]
            results = (Builder(node)(ops.add_rms_norm_, kept, spent, *node.args[2:]), spent)
            for user in list(node.users):
                user.replace_all_uses_with(results[user.args[1]])
                gm.graph.erase_node(user)
            gm.graph.erase_node(node)


def _spent_operand(node: fx.Node) -> int | None:
    """The position of the summand that may be overwritten."""
    x, y, weight, _ = node.args
    if all(nodes.calls(user, operator.getitem) for user in node.users):
        for position, (spent, kept) in enumerate(((x, y), (y, x))):
            apart = all(nodes.base_of(other) is not nodes.base_of(spent) for other in (kept, weight) if other)
            if apart and _is_spent(spent, node) and val(kept).is_contiguous():
                return position
    return None


def _is_spent(operand: fx.Node, reader: fx.Node) -> bool:
    base = nodes.base_of(operand)
    maker = base.args[0] if nodes.calls(base, operator.getitem) else base
    # Other ops may return memory that they keep, or hand the same result out twice.
    fresh = nodes.is_pure(maker) and (maker is base or sum(u.args == base.args for u in maker.users) == 1)
    dense = val(operand).is_contiguous() and all(result.is_contiguous() for result in val(reader))
    return fresh and dense and all(user <= reader for alias in nodes.aliases_from(base) for user in alias.users)
