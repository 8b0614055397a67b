"""Splitting fused ops that the model calls itself."""

import operator

import torch
from torch import fx

from fxlab import ops
from fxlab._torch import matcher
from fxlab._torch.graphs import value_of as val
from fxlab.graph.builder import Builder
from fxlab.graph.nodes import aten, calls
from fxlab.passes.base import Context


def recover(gm: fx.GraphModule, context: Context) -> None:
    """Splits a fused add + RMSNorm that the model calls itself, so that a larger pattern can match its parts.

    If none does, `add_rms_norm` puts it together again. torch's own fused RMSNorm becomes fxlab's for the same reason.
    """
    for node in list(gm.graph.nodes):
        if node.op != "call_function" or not all(calls(user, operator.getitem) for user in node.users):
            continue
        if node.target is ops.add_rms_norm:
            _split(node, *node.args)
        elif (call := matcher.functionalized_call(node)) and call[0] is ops.add_rms_norm_:
            given = call[1]
            _split(node, given["x"], given["residual"], given["weight"], given["eps"])
        elif str(node.target) == "aten._fused_rms_norm.default" and len(node.args[1]) == 1:
            x, _, weight, eps = node.args
            if [user.args[1] for user in node.users] == [0]:
                eps = torch.finfo(torch.promote_types(val(x).dtype, torch.float32)).eps if eps is None else eps
                Builder.swap(next(iter(node.users)), ops.rms_norm, x, weight, eps)


def _split(node: fx.Node, x: fx.Node, residual: fx.Node, weight: fx.Node, eps: float) -> None:
    build = Builder(node)
    total = build(aten.add.Tensor, x, residual)
    results = (build(ops.rms_norm, total, weight, eps), total)
    for user in list(node.users):
        build.replace(user, results[user.args[1]])
    build.finish(node)
