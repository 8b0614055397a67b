"""Linear layers that read the same input."""

import torch
from torch import fx

from fxlab.graph import nodes
from fxlab.graph._torch import graphs, matcher
from fxlab.graph._torch.shapes import same_shape
from fxlab.graph.builder import Builder
from fxlab.graph.constants import constant_value, is_constant
from fxlab.graph.nodes import aten, calls, val
from fxlab.patterns import require
from fxlab.patterns.attention_call import GPU_ALIGNMENT
from fxlab.patterns.fusion import Decline, Plan, anything, fusion, op

FREEZE_ADVICE = "Pass freeze=True, or switch the freeze pass on."


def _parameters(linear: fx.Node) -> list[fx.Node]:
    return [node for node in nodes.linear_operands(linear)[1:] if node]


def _is_parameter(node: fx.Node) -> bool:
    base = nodes.base_of(node)
    return (nodes.base_of(nodes.node_arg(base)) if nodes.is_cast(base) else base).op in ("placeholder", "get_attr")


def _equal_inputs(x: fx.Node, steps: int = 2) -> list[fx.Node]:
    """Each layer flattens its input by a view of its own, and under autocast has its own cast of it too."""
    if not steps or not _is_view_or_cast(x):
        return [x]
    alike = [user for source in _equal_inputs(nodes.node_arg(x), steps - 1) for user in source.users]
    forms = filter(_is_view_or_cast, alike)
    return [node for node in forms if val(node).dtype == val(x).dtype and same_shape(val(node).shape, val(x).shape)]


def _is_view_or_cast(node: fx.Node) -> bool:
    return nodes.is_cast(node) or calls(node, *nodes.RESHAPES)


def _siblings(x: fx.Node) -> list[fx.Node]:
    """Matmuls of `x` with a parameter, in the graph's order."""
    linears = ((user, given) for given in _equal_inputs(x) for user in given.users if nodes.is_plain_linear(user))
    readers = (linear for linear, given in linears if linear.args[-2] is given)
    return sorted(linear for linear in readers if all(map(_is_parameter, _parameters(linear))))


@fusion(op(aten.mm.default, *anything(2)), op(aten.addmm.default, *anything(3)), anchor=True)
def merge_linears(match: matcher.Match) -> Plan:
    """Finds linear layers with frozen weights on one input: q, k and v, or gate and up.

    Their weights are joined once, ahead of time. One wide matmul then reads the input once, and keeps the
    cores busier than several narrow ones. Its result is split by views.
    """
    root = match.output_node()
    linears = _siblings(nodes.node_arg(root, -2))
    frozen = [linear for linear in linears if all(map(is_constant, _parameters(linear)))]
    if len(frozen) < 2 or root not in frozen:
        if len(linears) < 2 or root is not linears[-1]:
            raise Decline
        text = f"{len(linears)} linear layers read one input, but their weights are inputs of the graph, not constants"
        raise Decline(text, root.args[-1], advice=FREEZE_ADVICE)
    require.no_write_between(frozen[0], frozen[-1])
    return lambda: _merge(frozen)


def _merge(linears: list[fx.Node]) -> None:
    operands = [nodes.linear_operands(linear) for linear in linears]
    build, x = Builder(linears[0]), operands[0][0]
    weights: list[torch.Tensor] = []
    biases: list[torch.Tensor] = []
    places: list[int] = []  # of each layer among the parts, of which the others are padding
    with graphs.real_tensors():
        for _, its_weight, its_bias in operands:
            places.append(len(weights))
            weight = constant_value(its_weight).t()
            weights.append(weight)
            biases.append(constant_value(its_bias) if its_bias else weight.new_zeros(len(weight)))
            # Each result stays as aligned as it was. Attention kernels on a GPU depend on that.
            if weight.is_cuda and (padding := -len(weight) % (GPU_ALIGNMENT // weight.itemsize)):
                weights.append(weight.new_zeros(padding, weight.shape[1]))
                biases.append(weight.new_zeros(padding))
        weight, bias = torch.cat(weights).t(), torch.cat(biases)
    if any(its_bias for _, _, its_bias in operands):
        merged = build(aten.addmm.default, build.constant(bias, "merged_bias"), x, build.constant(weight, "merged"))
    else:
        merged = build(aten.mm.default, x, build.constant(weight, "merged"))
    parts = build(aten.split_with_sizes.default, merged, [len(part) for part in biases], 1)
    for linear, place in zip(linears, places, strict=True):
        build.replace(linear, build.item(parts, place))
    build.finish()
