"""A scaled sum."""

import torch
from torch import Tensor

from fxlab.graph._torch.matcher import Match
from fxlab.graph.builder import Builder
from fxlab.graph.fused_ops import fused_op
from fxlab.graph.nodes import MUL, aten, is_number, val
from fxlab.patterns import require
from fxlab.patterns.fusion import Decline, Plan, both_orders, fusion, inputs, op


def _scaled_add(x: Tensor, factor: float, y: Tensor) -> Tensor:
    if x.is_cpu and x.itemsize < 4:  # there, add would round its alpha to half precision
        return torch.addcmul(y, x, x.new_ones(()), value=factor)
    return torch.add(y, x, alpha=factor)


# An op of its own and not a bare `add(alpha=)`, which other people's patterns for `add` would wrongly match.
@fused_op("mul_add", native=_scaled_add)
def mul_add_op(x: Tensor, factor: float, y: Tensor) -> Tensor:
    return y + x * factor


_x, _factor, _y = inputs("x factor y")


@fusion(*both_orders(aten.add.Tensor, op(MUL, _x, _factor), _y), anchor=True)
def mul_add(match: Match) -> Plan:
    """Finds `x * number + y`.

    It becomes torch's own scaled add, one kernel, so the product is never written to memory.
    """
    x, factor, y, result = match.kwargs["x"], match.kwargs["factor"], match.kwargs["y"], match.output_node()
    if not is_number(factor):
        raise Decline
    require.elementwise(result, x, y)
    if not abs(factor) <= torch.finfo(val(x).dtype).max:
        raise Decline(f"the factor {factor} does not fit {val(x).dtype}", result)
    return lambda: Builder.swap(result, mul_add_op, x, float(factor), y)
