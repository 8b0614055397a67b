"""Splitting fused ops that the model calls itself."""

import operator
from collections.abc import Mapping

import torch
from torch import fx
from torch.fx.node import Argument

from fxlab.graph import nodes
from fxlab.graph._torch import matcher, shapes
from fxlab.graph.builder import Builder
from fxlab.graph.fused_ops import working_dtype
from fxlab.graph.nodes import aten, calls, val
from fxlab.patterns.passes.base import Context
from fxlab.patterns.rms_norm import add_rms_norm_inplace_op, add_rms_norm_op, rms_norm_op


def recover(gm: fx.GraphModule, context: Context) -> None:
    """Splits a fused add + RMSNorm that the model calls itself, so that a larger pattern can match its parts.

    If none does, `add_rms_norm` puts it together again. torch's own fused RMSNorm becomes fxlab's for the same reason.
    """
    if context.is_fused:
        return  # these ops are fxlab's own doing
    for node in list(gm.graph.nodes):
        if node.op != "call_function" or not all(calls(user, operator.getitem) for user in node.users):
            continue
        if node.target is add_rms_norm_op:
            _split(node, nodes.arguments(node))
        elif (call := matcher.functionalized_call(node)) and call[0] is add_rms_norm_inplace_op:
            if _sum_fits_residual(call[1]["x"], call[1]["residual"]):
                _split(node, call[1])
        elif str(node.target) == "aten._fused_rms_norm.default":
            _replace_torchs_norm(node)


def _sum_fits_residual(x: fx.Node, residual: fx.Node) -> bool:
    """The in-place op rounds the sum to the residual's dtype, which a plain add would not."""
    return val(x).dtype == val(residual).dtype and shapes.same_shape(val(x).shape, val(residual).shape)


def _split(node: fx.Node, given: Mapping[str, Argument]) -> None:
    build = Builder(node)
    total = build(aten.add.Tensor, given["x"], given["residual"])
    results = (build(rms_norm_op, total, given["weight"], given["eps"]), total)
    for user in list(node.users):
        build.replace(user, results[nodes.int_arg(user, 1)])
    build.finish(node)


def _replace_torchs_norm(node: fx.Node) -> None:
    x, shape, weight, eps = nodes.arguments(node).values()
    if len(shape) == 1 and [user.args[1] for user in node.users] == [0]:
        eps = torch.finfo(working_dtype(val(x).dtype)).eps if eps is None else eps
        Builder.swap(next(iter(node.users)), rms_norm_op, x, weight, eps)
