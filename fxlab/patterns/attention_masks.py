"""Turning the biases and masks on attention scores into the one mask that SDPA adds, or proving them causal.

The model's ops are run again on scores of zero, in the model's order and dtypes. Adding that total is not yet what
eager does: a fill replaces a score, whatever it was, and a sum with a large mask rounds the score away. So the queries
and keys are changed too, in ways that need no branch on their values, and so no wait for a GPU.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

import torch
from torch import fx
from torch.fx.node import Argument

from fxlab.graph import nodes
from fxlab.graph._torch import graphs, shapes
from fxlab.graph.builder import Builder
from fxlab.graph.constants import constant_value, is_constant, number_in
from fxlab.graph.fused_ops import stop_gradient, working_dtype
from fxlab.graph.nodes import ADD, aten, calls, val
from fxlab.patterns.attention_call import Heads, SdpaCall, repeated_heads, unexpanded, with_repeated_heads
from fxlab.patterns.attention_scores import NO_WEIGHT, Bias, Fill, Floor, Scale, ScoreOp, Scores, rounded_away

_NOT = (aten.bitwise_not.default, aten.logical_not.default)
_ONES = (aten.ones.default, aten.new_ones.default)


def needs_blank_keys(scores: Scores) -> ScoreOp | None:
    """The first fill or clamp that adding its value cannot stand for, as the score or its gradient would show."""
    for op in filter(_has_finite_value, scores.ops):
        if isinstance(op, Fill) and not _varies_with_query_and_key(op):
            continue  # zeros in place of those queries or keys replace the scores
        value = op.value * scores.scale_after(op)
        if not scores.has_bias and not scores.is_outweighed_by(value):
            return op
        # A bias can bring the other scores of a row down to the filled ones.
        if scores.has_bias and (nodes.is_before_autograd(op.at.graph) or not scores.is_lost_in(value)):
            return op
    return None


def with_masks(build: Builder, call: SdpaCall, scores: Scores, heads: Heads) -> tuple[SdpaCall, fx.Node | None]:
    """The new call, and a mask of the queries that see a key whose NaN or infinity the call lacks."""
    kept = sees_nan = None
    if fills := [_kept_by(build, op, heads) for op in scores.ops if isinstance(op, Fill)]:
        kept = _for_every_key(build, functools.reduce(functools.partial(build, aten.logical_and.default), fills), heads)
        call, sees_nan = _without_filled_operands(build, call, kept, scores)
    if call.is_causal or not scores.masks:
        return call, sees_nan
    if not scores.has_bias and not any(map(_has_finite_value, scores.ops)):
        return replace(call, mask=kept), sees_nan

    totals: list[fx.Node] = []  # after each op
    for op in scores.ops:
        totals.append(_apply(build, op, totals[-1] if totals else None, heads))
    mask = _for_every_key(build, totals[-1], heads)
    if not _kernel_adds_as_eager_does(scores, call.q):
        # The kernels take a mask in the queries' dtype. With a maximum of zero, the entries that matter survive that.
        top = build(aten.amax.default, _detached(build, mask), [-1], True)
        top = build(aten.clamp_min.default, top, torch.finfo(val(top).dtype).min)  # -inf less -inf would be NaN
        mask, limit = build(aten.sub.Tensor, mask, top), _limit_of_scores(build, call, scores)
        if call.sink:  # A sink further up than this takes no more weight, and could overflow.
            highest = build(aten.add.Tensor, build(aten.mul.Tensor, limit, 2), NO_WEIGHT)
            lowered = build(aten.sub.Tensor, build.cast(call.sink, val(limit).dtype), top)
            call = replace(call, sink=build(aten.minimum.default, lowered, highest))
        if scores.has_bias and (lost_below := _lost_below(build, scores, totals)):
            call = _without_lost_scores(build, call, build(aten.lt.Tensor, limit, lost_below))
    call = replace(call, mask=build.cast(mask, val(call.q).dtype))
    if needs_blank_keys(scores):
        call = _with_blank_keys(build, call, kept, scores, totals)
    return call, sees_nan


def filled(build: Builder, node: fx.Node, where: fx.Node, number: float) -> fx.Node:
    return build(aten.where.self, where, _number_like(build, node, number), node)


def _number_like(build: Builder, like: fx.Node, number: float) -> fx.Node:
    return build(aten.scalar_tensor.default, number, dtype=val(like).dtype, device=val(like).device)


def _detached(build: Builder, node: fx.Node) -> fx.Node:
    return build(stop_gradient, node) if nodes.is_before_autograd(node.graph) else node


def _has_finite_value(op: ScoreOp) -> TypeGuard[Fill | Floor]:
    return isinstance(op, Fill | Floor) and op.value != -math.inf


def _varies_with_query_and_key(fill: Fill) -> bool:
    return not any(shapes.same_size(size, 1) for size in [1, 1, *val(unexpanded(fill.tensor)).shape][-2:])


def _without_filled_operands(
    build: Builder, call: SdpaCall, kept: fx.Node, scores: Scores
) -> tuple[SdpaCall, fx.Node | None]:
    """A fill hides a NaN, and a sum does not. So queries and keys that have no score left become zeros.

    So does a key that is not finite and that only some queries see. The second result says which queries those are.
    """
    has_heads = not shapes.same_size(val(kept).shape[1], 1)
    if has_heads and call.is_grouped:
        call = with_repeated_heads(build, call)
    q, k = call.q, call.k
    if any(map(_has_finite_value, scores.ops)):
        q = build(aten.where.self, build(aten.any.dim, kept, -1, True), q, _number_like(build, q, 0.0))
    seen, sees_nan = build(aten.unsqueeze.default, build(aten.any.dim, kept, -2), -1), None
    if not shapes.same_size(val(kept).shape[-2], 1):
        # k - k is NaN where k is not finite, and its sum cannot overflow.
        broken = build(aten.isnan.default, build(aten.sum.dim_IntList, build(aten.sub.Tensor, k, k), [-1], True))
        seen = build(aten.logical_and.default, seen, build(aten.logical_not.default, broken))
        # A mask that the heads share is multiplied with a column for each, so that it is not copied for each.
        order, dtype = [0, 1, 2, 3] if has_heads else [0, 3, 2, 1], val(k).dtype
        columns = build.cast(build(aten.permute.default, broken, order), dtype)
        counts = build(aten.permute.default, build(aten.matmul.default, build.cast(kept, dtype), columns), order)
        sees_nan = repeated_heads(build, build(aten.gt.Scalar, counts, 0), q)
    return replace(call, q=q, k=build(aten.where.self, seen, k, _number_like(build, k, 0.0))), sees_nan


def _kernel_adds_as_eager_does(scores: Scores, q: fx.Node) -> bool:
    """On a CPU in float32 and float64, the kernel loses a masked score in the same sum as eager.

    Its backward does not: each key of a wholly masked row gets the weight 1, as their count is lost too.
    """
    dtype = val(q).dtype
    if nodes.is_before_autograd(q.graph) or scores.sink:
        return False
    return bool(val(q).is_cpu) and dtype.itemsize >= 4 and all(op.dtype == dtype for op in scores.ops)


def _limit_of_scores(build: Builder, call: SdpaCall, scores: Scores) -> fx.Node:
    """For each query, a size that none of its scores exceeds: its length times that of the longest key."""

    def lengths(node: fx.Node) -> fx.Node:
        wide = build.cast(_detached(build, node), working_dtype(val(node).dtype))
        return build(aten.linalg_vector_norm.default, wide, 2, [-1], True)

    longest = repeated_heads(build, build(aten.amax.default, lengths(call.k), [-2], True), call.q)
    scale = call.scale * (abs(scores.scale) if scores.cap else 1)
    limit = build(aten.mul.Tensor, lengths(call.q), build(aten.mul.Tensor, longest, scale))
    return build(aten.clamp_max.default, limit, scores.reach)


def _lost_below(build: Builder, scores: Scores, totals: list[fx.Node]) -> fx.Node | None:
    """For each row, the size below which eager's sums leave nothing of a score. None if that is known to be small."""
    sizes = []
    for op, total, following in zip(scores.ops, totals, [*scores.ops[1:], None], strict=True):
        if following is None or following.dtype != op.dtype:
            top = build.cast(build(aten.amax.default, total, [-1], True), working_dtype(op.dtype))
            sizes.append(build(aten.mul.Tensor, top, -rounded_away(op.dtype) * scores.scale_after(op)))
    size = functools.reduce(functools.partial(build, aten.maximum.default), sizes)
    values = constant_value(size)
    with graphs.real_tensors():
        return None if values is not None and bool((values < 1).all()) else size


def _without_lost_scores(build: Builder, call: SdpaCall, lost: fx.Node) -> SdpaCall:
    """With scores of zero in each wholly masked row where eager has lost them, and averages the values.

    They still get a gradient there. So in training such a row's scores are `(q - q₀) k + q₀ (k - k₀)`, where q₀ and k₀
    are q and k without gradients. That is zero too, and it doubles the channels.
    """
    if not nodes.is_before_autograd(build.graph):
        return replace(call, q=filled(build, call.q, lost, 0.0))
    held = build(aten.mul.Tensor, build(stop_gradient, call.q), lost)
    q = build(aten.cat.default, [build(aten.sub.Tensor, call.q, held), held], -1)
    k = build(aten.cat.default, [call.k, build(aten.sub.Tensor, call.k, build(stop_gradient, call.k))], -1)
    return replace(call, q=q, k=k)


def _with_blank_keys(
    build: Builder, call: SdpaCall, kept: fx.Node | None, scores: Scores, totals: list[fx.Node]
) -> SdpaCall:
    """Each value gets a second key, of zeros, which takes the first one's place wherever the score was replaced.

    Its score is the mask's entry alone, and it passes no gradient. `torch.maximum` passes half of the gradient at a
    tie, so there the two keys share the weight.
    """
    dtype = val(call.q).dtype
    share = build.cast(kept, dtype) if kept else _number_like(build, call.q, 1.0)
    for op, before in zip(scores.ops[1:], totals, strict=False):
        if isinstance(op, Floor):
            at_a_tie = build(aten.mul.Tensor, share, _gradient_at_a_tie(op))
            below = filled(build, at_a_tie, build(aten.lt.Scalar, before, op.value), 0.0)
            share = build(aten.where.self, build(aten.gt.Scalar, before, op.value), share, below)
    shares = (share, build(aten.rsub.Scalar, share, 1))
    mask = build(aten.cat.default, [build(aten.add.Tensor, call.mask, build(aten.log.default, s)) for s in shares], -1)
    k = build(aten.constant_pad_nd.default, call.k, [0, 0, 0, build.size(call.k, 2)])
    return replace(call, k=k, v=build(aten.cat.default, [call.v, call.v], 2), mask=mask)


def _gradient_at_a_tie(floor: Floor) -> float:
    """It is a convention, so torch is asked."""
    with graphs.real_tensors(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        clamped = x.maximum(x.detach()) if calls(floor.at, aten.maximum.default) else x.clamp(min=0)
        return float(torch.autograd.grad(clamped, x)[0])


def _apply(build: Builder, op: ScoreOp, total: fx.Node | None, heads: Heads) -> fx.Node:
    """`total` is None while it is still zero."""
    if total is not None:
        total = build.cast(total, op.dtype)
    if isinstance(op, Bias):
        bias = build.cast(heads.mask(build, op), op.dtype)
        if op.factor != 1:
            bias = build(aten.mul.Tensor, bias, op.factor)
        return bias if total is None else build(aten.add.Tensor, total, bias)
    if isinstance(op, Fill):
        kept, value = total or _number_like(build, op.at, 0.0), _number_like(build, op.at, op.value)
        return build(aten.where.self, heads.mask(build, op), *((kept, value) if op.keeps else (value, kept)))
    assert total is not None, "the first op is a bias or a fill"
    if isinstance(op, Scale) and op.factor != 1:
        return build(aten.mul.Tensor, total, op.factor)
    return build(aten.clamp_min.default, total, op.value) if isinstance(op, Floor) else total


def _kept_by(build: Builder, fill: Fill, heads: Heads) -> fx.Node:
    mask = heads.mask(build, fill)
    return mask if fill.keeps else build(aten.logical_not.default, mask)


def _for_every_key(build: Builder, mask: fx.Node, heads: Heads) -> fx.Node:
    """The kernels do not broadcast a mask over the keys."""
    if shapes.same_size(val(mask).shape[-1], val(heads.scores).shape[-1]):
        return mask
    return build(aten.expand.default, mask, [-1, -1, -1, heads.size(build, heads.scores, -1)])


def is_causal(scores: Scores) -> bool:
    """Whether the scores have just one mask, and that is the lower triangle for every input."""
    if len(scores.masks) != 1:
        return False
    (mask,) = scores.masks
    rows, columns = val(mask.at).shape[-2:]
    if val(mask.tensor).dim() < 2 or not shapes.same_size(rows, columns):
        return False
    factor = scores.scale_after(mask) * (mask.factor if isinstance(mask, Bias) else 1.0)

    def hides(value: float) -> bool:
        return scores.is_outweighed_by(value * factor)

    # Large enough scores show through an added -10,000, and fall below a fill of it.
    if isinstance(mask, Fill) and mask.value * factor > -scores.reach:
        return False
    # Reading how it is written costs nothing at any length, and serves symbolic sizes too.
    return _is_written_causal(mask, hides) or _holds_lower_triangle(mask, hides)


def _holds_lower_triangle(mask: Bias | Fill, hides: Callable[[float], bool]) -> bool:
    size = val(mask.at).shape[-1]
    if not isinstance(size, int) or not is_constant(mask.tensor):
        return False
    values = constant_value(mask.tensor)
    with graphs.real_tensors():
        lower = torch.ones(size, size, dtype=torch.bool, device=values.device).tril()
        if isinstance(mask, Fill):
            return bool(((values == mask.keeps) == lower).all())
        above = values.masked_fill(lower, values[..., 0, -1].flatten()[0])
        is_zero_below = bool(((values == 0) == lower).all())
        return is_zero_below and (size == 1 or all(hides(float(extreme)) for extreme in above.aminmax()))


def _is_written_causal(mask: Bias | Fill, hides: Callable[[float], bool]) -> bool:
    size = val(mask.at).shape[-1]
    if isinstance(mask, Fill):
        return _is_triangle(mask.tensor, size, lower=mask.keeps)
    where = nodes.reshapes_behind(mask.tensor)[-1]
    if not calls(where, aten.where.self) or not shapes.same_shape(val(where).shape[-2:], val(mask.tensor).shape[-2:]):
        return False
    if not _is_triangle(nodes.node_arg(where), size, lower=True):
        return False
    kept, masked = number_in(where.args[1]), number_in(where.args[2])
    return kept == 0 and masked is not None and hides(masked)


def _is_triangle(node: fx.Node, size: int | torch.SymInt, lower: bool) -> bool:
    """Whether a boolean mask is `column <= row` or `ones.tril()`, or with `lower` false, the opposite of these."""
    if calls(node, aten.expand.default):
        return _is_triangle(nodes.node_arg(node), size, lower)
    if calls(node, *_NOT):
        return _is_triangle(nodes.node_arg(node), size, not lower)
    if calls(node, aten.bitwise_and.Tensor) and calls(node.args[0], *_ONES):  # transformers starts from all True
        return _is_triangle(nodes.node_arg(node, 1), size, lower)
    if not shapes.same_shape(val(node).shape[-2:], [size, size]):
        return False
    if calls(node, aten.tril.default if lower else aten.triu.default):
        return calls(node.args[0], *_ONES) and nodes.arguments(node)["diagonal"] == (0 if lower else 1)
    if calls(node, aten.le.Tensor if lower else aten.gt.Tensor):
        column, row = node.args
    elif calls(node, aten.ge.Tensor if lower else aten.lt.Tensor):
        row, column = node.args
    else:
        return False
    return _counts_along(column, -1) and _counts_along(row, -2)


def _counts_along(node: Argument, dim: int) -> bool:
    """Whether a node holds 0, 1, 2 and so on along one dim, in a dtype that can count that far."""
    if not nodes.is_tensor(node) or val(node).dtype not in (torch.int32, torch.int64):
        return False
    if val(node).dim() < -dim or not shapes.same_size(val(node).shape[dim], val(node).numel()):
        return False
    source = nodes.reshapes_behind(node)[-1]
    while calls(source, *ADD) and source.args[1] == 0:
        source = nodes.reshapes_behind(nodes.node_arg(source))[-1]
    return calls(source, aten.arange.default)
