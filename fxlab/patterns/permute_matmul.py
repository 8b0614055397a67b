"""A transposed operand of a matmul."""

import torch
from torch import Tensor, fx

from fxlab.graph import nodes
from fxlab.graph._torch import matcher, shapes
from fxlab.graph.builder import Builder
from fxlab.graph.fused_ops import fused_op
from fxlab.graph.nodes import aten, calls, val
from fxlab.patterns.fusion import Decline, Plan, fusion, inputs, op


def _flipped_matmul(a: Tensor, b: Tensor, bias: Tensor | None, flip_a: bool, flip_b: bool) -> Tensor:
    a, b = a.mT if flip_a else a, b.mT if flip_b else b
    if a.dim() == 2:
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    b = b.expand(a.shape[0], *b.shape[-2:])
    return torch.bmm(a, b) if bias is None else torch.baddbmm(bias, a, b)


permute_matmul_op = fused_op("permute_matmul", native=_flipped_matmul)(_flipped_matmul)

_a, _b, _bias = inputs("a b bias")


def _untransposed(operand: fx.Node, rows_may_merge: bool) -> fx.Node | None:
    kept = -1 if rows_may_merge else -2
    for node in nodes.reshapes_behind(operand):
        if nodes.swaps_last_two(node) and shapes.same_shape(val(node).shape[kept:], val(operand).shape[kept:]):
            return nodes.node_arg(node)
        if len(node.users) > 1:
            break
    return None


@fusion(op([aten.bmm.default, aten.mm.default], _a, _b), op(aten.addmm.default, _bias, _a, _b), anchor=True)
def permute_matmul(match: matcher.Match) -> Plan:
    """Finds a matmul with an operand whose last two dims were swapped, other than a linear layer's weight.

    The swap becomes a flag of the BLAS kernel, which reads transposed matrices as they lie. That is faster where
    torch had copied the operand to flatten its leading dims. Elsewhere it only makes the graph shorter.
    """
    result, bias = match.output_node(), match.kwargs.get("bias")
    batched, a, b = calls(result, aten.bmm.default), match.kwargs["a"], match.kwargs["b"]
    plain_a, plain_b = _untransposed(a, not batched), _untransposed(b, False) if batched else None
    if not (plain_a or plain_b) or (bias is not None and val(bias).dim() != 1):
        raise Decline

    def rewrite() -> None:
        build = Builder(result)

        def stacked(plain: fx.Node | None, operand: fx.Node) -> fx.Node:
            if plain is None:
                return operand
            if val(plain).dim() == 3 or (val(plain).dim() == 2 and not batched):
                return plain
            return build(aten.reshape.default, plain, [-1, build.size(plain, -2), build.size(plain, -1)])

        matmul = build(permute_matmul_op, stacked(plain_a, a), stacked(plain_b, b), bias, bool(plain_a), bool(plain_b))
        if val(matmul).dim() != val(result).dim():
            matmul = build(aten.view.default, matmul, [-1, build.size(matmul, -1)])
        build.replace(result, matmul)
        build.finish()

    return rewrite
