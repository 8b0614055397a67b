"""Letting a fused op overwrite its inputs."""

import operator

from torch import fx

from fxlab._torch.graphs import value_of as val
from fxlab.passes.base import Context
from fxlab.patterns import nodes
from fxlab.patterns.add_rms_norm import ADD_RMS_NORM, ADD_RMS_NORM_IN_PLACE
from fxlab.patterns.builder import Builder


def reinplace(gm: fx.GraphModule, context: Context) -> None:
    """Lets `add_rms_norm` write its two results over its two inputs, which saves two allocations.

    That is safe only if the graph itself made both inputs, and nothing reads them afterwards, even through a view.
    """
    for node in gm.graph.find_nodes(op="call_function", target=ADD_RMS_NORM):
        operands, users = node.args[:2], list(node.users)
        if len({nodes.base_of(used) for used in node.args[:3] if used}) < 2 + bool(node.args[2]):
            continue
        if all(nodes.calls(user, operator.getitem) for user in users) and all(_is_spent(x, node) for x in operands):
            Builder(node)(ADD_RMS_NORM_IN_PLACE, *node.args)
            for user in users:
                user.replace_all_uses_with(operands[user.args[1]])
                gm.graph.erase_node(user)
            gm.graph.erase_node(node)


def _is_spent(operand: fx.Node, reader: fx.Node) -> bool:
    base = nodes.base_of(operand)
    maker = base.args[0] if nodes.calls(base, operator.getitem) else base
    # Other ops may return memory that they keep, or hand the same result out twice.
    fresh = nodes.is_pure(maker) and (maker is base or sum(u.args == base.args for u in maker.users) == 1)
    dense = val(operand).is_contiguous() and all(result.is_contiguous() for result in val(reader))
    return fresh and dense and all(user <= reader for alias in nodes.aliases_from(base) for user in alias.users)
