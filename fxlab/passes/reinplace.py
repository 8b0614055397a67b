"""Letting a fused op overwrite an input."""

import operator

from torch import fx

from fxlab._torch.graphs import value_of as val
from fxlab.passes.base import Context
from fxlab.patterns import nodes
from fxlab.patterns.add_rms_norm import ADD_RMS_NORM, ADD_RMS_NORM_IN_PLACE
from fxlab.patterns.builder import Builder


def reinplace(gm: fx.GraphModule, context: Context) -> None:
    """Lets `add_rms_norm` write the sum over one of its inputs, which saves an allocation and its cache misses.

    That is safe only if the graph itself made that input, and nothing reads it afterwards, even through a view.
    """
    for node in gm.graph.find_nodes(op="call_function", target=ADD_RMS_NORM):
        x, y, weight, eps = node.args
        users = list(node.users)
        if not all(nodes.calls(user, operator.getitem) for user in users):
            continue
        for kept, spent in ((y, x), (x, y)):
            apart = all(nodes.base_of(other) is not nodes.base_of(spent) for other in (kept, weight) if other)
            if apart and _is_spent(spent, node) and val(kept).is_contiguous():
                results = (Builder(node)(ADD_RMS_NORM_IN_PLACE, kept, spent, weight, eps), spent)
                for user in users:
                    user.replace_all_uses_with(results[user.args[1]])
                    gm.graph.erase_node(user)
                gm.graph.erase_node(node)
                break


def _is_spent(operand: fx.Node, reader: fx.Node) -> bool:
    base = nodes.base_of(operand)
    maker = base.args[0] if nodes.calls(base, operator.getitem) else base
    # Other ops may return memory that they keep, or hand the same result out twice.
    fresh = nodes.is_pure(maker) and (maker is base or sum(u.args == base.args for u in maker.users) == 1)
    dense = val(operand).is_contiguous() and all(result.is_contiguous() for result in val(reader))
    return fresh and dense and all(user <= reader for alias in nodes.aliases_from(base) for user in alias.users)
