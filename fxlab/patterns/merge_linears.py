"""Linear layers that read the same input."""

from typing import Any

import torch
from torch import fx

from fxlab._torch import graphs
from fxlab._torch.graphs import value_of as val
from fxlab._torch.matcher import Match
from fxlab._torch.shapes import same_shape
from fxlab.graph import nodes
from fxlab.graph.builder import Builder
from fxlab.graph.constants import constant_cone, constant_value
from fxlab.graph.nodes import aten, calls
from fxlab.patterns.fusion import Decline, Plan, anything, fusion, op

FREEZE_ADVICE = "Pass freeze=True, or switch the freeze pass on."


def _operands(node: fx.Node) -> tuple[Any, ...]:
    """The bias, the input and the weight."""
    return (None, *node.args) if calls(node, aten.mm.default) else node.args


def _is_parameter(node: fx.Node | None) -> bool:
    return node is None or nodes.base_of(node).op in ("placeholder", "get_attr")


def _siblings(x: fx.Node) -> list[fx.Node]:
    """Matmuls of `x` with a parameter. Each layer flattens its input by a view of its own."""
    views = [x]
    if calls(x, *nodes.RESHAPES):
        views = [u for u in x.args[0].users if calls(u, *nodes.RESHAPES) and same_shape(val(u).shape, val(x).shape)]
    found = []
    for view in views:
        for user in view.users:
            if calls(user, aten.mm.default, aten.addmm.default) and not user.kwargs:
                bias, given, weight = _operands(user)
                per_column = bias is None or same_shape(val(bias).shape, val(weight).shape[1:])
                if given is view and per_column and _is_parameter(weight) and _is_parameter(bias):
                    found.append(user)
    return sorted(found)


@fusion(op(aten.mm.default, *anything(2)), op(aten.addmm.default, *anything(3)), anchor=True)
def merge_linears(match: Match) -> Plan:
    """Finds linear layers with frozen weights on one input: q, k and v, or gate and up.

    Their weights are joined once, ahead of time. One wide matmul then reads the input once, and keeps the
    cores busier than several narrow ones. Its result is split by views.
    """
    root = match.output_node()
    linears = _siblings(_operands(root)[1])
    frozen = [n for n in linears if all(part is None or constant_cone(part) for part in _operands(n)[::2])]
    if len(frozen) < 2 or root not in frozen:
        if len(linears) < 2 or root is not linears[-1]:
            raise Decline
        text = f"{len(linears)} linear layers read one input, but their weights are inputs of the graph, not constants"
        raise Decline(text, _operands(root)[2], advice=FREEZE_ADVICE)

    def rewrite() -> None:
        build, x = Builder(frozen[0]), _operands(frozen[0])[1]
        weights = [constant_value(_operands(node)[2]) for node in frozen]
        biases = [constant_value(_operands(node)[0]) for node in frozen]
        with graphs.real_tensors():
            weight = torch.cat([part.t() for part in weights]).t()
            bias = torch.cat(
                [w.new_zeros(w.shape[1]) if b is None else b for w, b in zip(weights, biases, strict=True)]
            )
        if any(part is not None for part in biases):
            merged = build(aten.addmm.default, build.constant(bias, "merged_bias"), x, build.constant(weight, "merged"))
        else:
            merged = build(aten.mm.default, x, build.constant(weight, "merged"))
        parts = build(aten.split_with_sizes.default, merged, [part.shape[1] for part in weights], 1)
        for index, node in enumerate(frozen):
            build.replace(node, build.item(parts, index))
        build.finish()

    return rewrite
