"""RMSNorm, alone and with the residual add before it, and how the patterns that build on it read one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from fxlab.graph import nodes
from fxlab.graph._torch import matcher, shapes
from fxlab.graph.builder import Builder
from fxlab.graph.fused_ops import fused_op, wide, working_dtype
from fxlab.graph.nodes import ADD, DIV, aten, val
from fxlab.patterns import require
from fxlab.patterns.fusion import Decline, Plan, both_orders, either_order, fusion, inputs, op

_x, _scaled, _dims, _count, _eps, _weight = inputs("x scaled dims count eps weight")
_square = matcher.AnyOf(op(aten.pow.Tensor_Scalar, _x, 2), op(aten.mul.Tensor, _x, _x))
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList)
_sum_of_squares = op(aten.sum.dim_IntList, _square, _dims, True)
_mean_square = matcher.AnyOf(op(aten.mean.dim, _square, _dims, True), op(DIV, _sum_of_squares, _count))
_shifted = matcher.AnyOf(either_order(ADD, _mean_square, _eps), _mean_square)
_root = matcher.AnyOf(op(aten.sqrt.default, _shifted), op(aten.pow.Tensor_Scalar, _shifted, 0.5))
_inverse_root = matcher.AnyOf(
    op(aten.rsqrt.default, _shifted), op(aten.pow.Tensor_Scalar, _shifted, -0.5), op(aten.reciprocal.default, _root)
)


def _rms_normalized(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    result = wide(x) * torch.rsqrt(wide(x).square().mean(-1, keepdim=True) + eps)
    return (result if weight is None else result * wide(weight)).to(x.dtype)


rms_norm_op = fused_op("rms_norm")(_rms_normalized)


def _past_casts(node: fx.Node) -> Sequence[object]:
    return node.args[:1] if nodes.is_cast(node) else ()


WRITTEN_OUT = [
    *both_orders(aten.mul.Tensor, _scaled, matcher.Through(_past_casts, _inverse_root)),
    op(aten.div.Tensor, _scaled, matcher.Through(_past_casts, _root)),
]
ANY_FORM = [op(rms_norm_op, _x, _weight, _eps), *WRITTEN_OUT]


class Norm(NamedTuple):
    x: fx.Node
    weight: fx.Node | None
    eps: float
    result: fx.Node


def read_norm(match: matcher.Match) -> Norm:
    """The norm at a match of `ANY_FORM`, with the casts and the weight that follow it."""
    found, result = match.kwargs, match.output_node()
    if result.target is rms_norm_op:
        return Norm(found["x"], found["weight"], found["eps"], result)
    require.floats(found["x"], found["scaled"])
    if not val(found["x"]).dim():
        raise Decline
    x = nodes.before_upcasts(found["x"])
    scaled, weight = _without_weight(found["scaled"], x)
    if nodes.before_upcasts(scaled) is not x:
        text = f"it scales {scaled.name} by the root mean square of another tensor, {x.name}"
        raise Decline(text, scaled, cause="repeated_input")
    _require_mean_of_rows(match, x)
    eps = _read_eps(match)
    if not nodes.holds(working_dtype(val(x).dtype), val(found["x"]).dtype):
        x = found["x"]  # the model asks for float64, in which the kernel computes only if its input has it

    was_cast_back = False
    while user := nodes.only_user(result):
        if nodes.is_cast(user) and val(user).dtype == val(x).dtype:
            result, was_cast_back = user, True
        elif weight is None and (weight := _weight_in(user, result)):
            result = user
        else:
            break
    if val(result).dtype != val(x).dtype and not was_cast_back and nodes.holds(val(scaled).dtype, val(x).dtype):
        x = scaled  # then this is a norm of the wide tensor
    if val(result).dtype != val(x).dtype:
        require.one_dtype(x, weight or result, result)
    require.no_rounding(match, x)
    require.no_write_between(min(match.nodes), result)
    return Norm(x, weight, eps, result)


def _require_mean_of_rows(match: matcher.Match, x: fx.Node) -> None:
    dims, count = match.kwargs["dims"], match.kwargs.get("count")
    mean = next(node for node in match.nodes if node.target in _REDUCTIONS)
    if not dims or len(dims) != 1 or not nodes.is_last_dim(dims[0], x):
        text = f"the mean is over axis {dims}, and the fused kernel normalises the last dim only"
        raise Decline(text, mean, cause="constant", advice="Move that axis last.")
    if count is not None and (nodes.is_tensor(count) or not shapes.same_size(val(count), val(x).shape[-1])):
        text = f"{mean.name} is divided by {count}, which is not the number of its terms"
        raise Decline(text, mean, cause="constant")


def _read_eps(match: matcher.Match) -> float:
    eps = match.kwargs.get("eps", 0.0)
    if not nodes.is_number(eps):
        what = f"the tensor {eps.name}" if nodes.is_tensor(eps) else eps
        raise Decline(f"eps is {what}, not a number", eps, advice="Make it a Python float.")
    return float(eps)


def _without_weight(scaled: fx.Node, x: fx.Node) -> tuple[fx.Node, fx.Node | None]:
    """`weight * x * rsqrt(…)` applies the weight first."""
    for operand in scaled.all_input_nodes if nodes.only_user(scaled) else ():
        is_x = nodes.is_tensor(operand) and nodes.before_upcasts(operand) is x
        if is_x and (weight := _weight_in(scaled, operand)):
            return operand, weight
    return scaled, None


def _weight_in(user: fx.Node, normed: fx.Node) -> fx.Node | None:
    factor = nodes.other_operand(user, normed) if nodes.calls(user, aten.mul.Tensor) else None
    if not nodes.is_tensor(factor) or factor is normed:
        return None
    require.shape_kept(normed, user)
    width, value = val(normed).shape[-1], val(factor)
    is_vector = value.dim() and shapes.same_size(value.shape[-1], width) and shapes.same_size(value.numel(), width)
    return factor if is_vector and value.is_floating_point() else None


@fusion(*WRITTEN_OUT, essential=_REDUCTIONS)
def rms_norm(match: matcher.Match) -> Plan:
    """Finds `x * rsqrt(mean(x², -1) + eps) * weight`, with or without casts to float32 and back.

    It becomes one generated kernel, which reads each row once while it is in cache.
    The six ops that it replaces write three tensors as large as `x`.
    """
    norm = read_norm(match)
    return lambda: Builder.swap(norm.result, rms_norm_op, norm.x, norm.weight, norm.eps)


@fused_op("add_rms_norm")
def add_rms_norm_op(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_normalized(total, weight, eps), total


# Writing the norm over `x` as well makes Inductor's C++ backend fail or add a pass over memory.
@fused_op("add_rms_norm_", mutates=("residual",))
def add_rms_norm_inplace_op(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    total = x + residual
    residual.copy_(total)
    return _rms_normalized(total, weight, eps)


def read_residual_add(total: fx.Node, norm: fx.Node, *parameters: fx.Node | None) -> tuple[fx.Node, fx.Node]:
    """The operands of the add that feeds this norm, which has these parameters."""
    if not nodes.calls(total, aten.add.Tensor):
        raise Decline
    require.floats(*total.args)
    x, residual = nodes.node_arg(total, 0), nodes.node_arg(total, 1)
    require.no_alpha(total)
    require.one_dtype(x, residual)
    require.shape_kept(x, total)
    require.shape_kept(residual, total)
    require.no_write_between(total, norm)
    for parameter in filter(None, parameters):
        if nodes.depends_on(parameter, total):
            raise Decline(f"{parameter.name} is computed from the sum, so one op cannot both read it and make the sum")
    return x, residual


def replace_with_pair(normed: fx.Node, total: fx.Node, pair: fx.Node, like: fx.Node | None = None) -> None:
    """Put an op that returns the norm and the sum in place of both. The norm gets the shape of `like`."""
    build = Builder(normed)
    result = build.item(pair, 0)
    build.replace(normed, result if like is None or like is total else build.reshape(result, build.sizes(like)))
    build.finish()
    if total.users:
        build = Builder(pair.next)
        build.replace(total, build.item(pair, 1))
        build.finish()


@fusion(*ANY_FORM, essential=[rms_norm_op, aten.mean.dim])
def add_rms_norm(match: matcher.Match) -> Plan:
    """Finds `h = x + residual` followed by an RMSNorm of `h`, usually the one that `rms_norm` made a round earlier.

    It becomes one generated kernel that returns both, so the sum is normalised before it leaves the cache.
    The `reinplace` pass later lets it write the sum over an input that nothing else needs.
    """
    norm = read_norm(match)
    x, residual = read_residual_add(norm.x, norm.result, norm.weight)
    call = (add_rms_norm_op, x, residual, norm.weight, norm.eps)
    return lambda: replace_with_pair(norm.result, norm.x, Builder(norm.result)(*call))
