"""Turning the biases and masks on attention scores into the one mask that SDPA adds.

The model's ops are run again on scores of zero, in the model's order and dtypes. Two things remain to be done.
The kernels take a mask in the dtype of the queries, so each row is first shifted to a maximum of zero: the softmax
does not notice, and the entries that matter survive the rounding. And in a wholly masked row eager has lost the
scores, and averages the values. Kernels differ there (one keeps the scores, and in another the mask overflows and the
row becomes zeros), so the queries of such rows are set to zero.
"""

import math
from typing import NamedTuple

import torch
from torch import fx

from fxlab._torch import graphs
from fxlab._torch.graphs import value_of as val
from fxlab._torch.shapes import same_size
from fxlab.graph.builder import Builder
from fxlab.graph.constants import constant_value
from fxlab.graph.nodes import aten, is_before_autograd
from fxlab.patterns.attention_heads import Heads, cast
from fxlab.patterns.attention_scores import Bias, Fill, Floor, Scale, ScoreOp, Scores, absorbing

_ABSORBS_ANY_SCORE = -1e30


class SdpaMask(NamedTuple):
    mask: fx.Node | None = None
    has_scores: fx.Node | None = None  # False for each row whose queries must be zero


def build_mask(build: Builder, scores: Scores, heads: Heads, q: fx.Node) -> SdpaMask:
    masks = scores.masks
    if not masks:
        return SdpaMask()
    only_infinite = not any(isinstance(op, Bias) or _has_finite_value(op) for op in scores.ops)
    if only_infinite and len(masks) == 1 and isinstance(masks[0], Fill):
        return SdpaMask(_for_every_key(build, _kept_by(build, masks[0], heads), scores, heads))

    totals: list[fx.Node] = []  # after each op
    for op in scores.ops:
        totals.append(_apply(build, op, totals[-1] if totals else None, heads))
    total = _for_every_key(build, totals[-1], scores, heads)
    if only_infinite or _kernel_adds_as_eager_does(scores, q):
        return SdpaMask(cast(build, total, val(q).dtype))

    top = build(aten.amax.default, total, [-1], True)
    finite_top = build(aten.clamp_min.default, top, torch.finfo(val(top).dtype).min)  # -inf less -inf would be NaN
    mask = cast(build, build(aten.sub.Tensor, total, finite_top), val(q).dtype)
    if scores.sink:  # which takes all the weight of a wholly masked row
        return SdpaMask(mask)
    has_scores = build(aten.gt.Scalar, top, absorbing(val(top).dtype))
    for intact in _intact_on_the_way(build, scores, totals, heads):
        at_the_top = build(aten.logical_and.default, build(aten.eq.Tensor, total, top), intact)
        has_scores = build(aten.logical_and.default, has_scores, build(aten.any.dim, at_the_top, -1, True))
    return SdpaMask(mask, None if _is_always_true(has_scores) else has_scores)


def passes_gradients(scores: Scores) -> bool:
    """Whether masked scores get a gradient. They do through a sum, and do not through a fill or a clamp."""
    return not any(isinstance(op, Floor) or _has_finite_value(op) for op in scores.ops) and not scores.sink


def _has_finite_value(op: ScoreOp) -> bool:
    return isinstance(op, Fill | Floor) and op.value != -math.inf


def _kernel_adds_as_eager_does(scores: Scores, q: fx.Node) -> bool:
    """On a CPU in float32 and float64, the kernel loses a masked score in the same sum as eager.

    Its backward does not: each key of a wholly masked row gets the weight 1, as their count is lost too.
    """
    dtype = val(q).dtype
    if is_before_autograd(q.graph):
        return False
    if val(q).device.type != "cpu" or dtype.itemsize < 4 or any(op.dtype != dtype for op in scores.ops):
        return False
    return all(op.value <= _ABSORBS_ANY_SCORE for op in scores.ops if isinstance(op, Fill | Floor))


def _apply(build: Builder, op: ScoreOp, total: fx.Node | None, heads: Heads) -> fx.Node:
    """`total` is None while it is still zero."""
    if total is not None:
        total = cast(build, total, op.dtype)
    if isinstance(op, Bias):
        bias = cast(build, heads.mask(build, op), op.dtype)
        if op.factor != 1:
            bias = build(aten.mul.Tensor, bias, op.factor)
        return bias if total is None else build(aten.add.Tensor, total, bias)
    if isinstance(op, Fill):
        options = {"dtype": op.dtype, "device": val(op.at).device}
        kept = total or build(aten.scalar_tensor.default, 0.0, **options)
        filled = build(aten.scalar_tensor.default, op.value, **options)
        if_true, if_false = (kept, filled) if op.keeps else (filled, kept)
        return build(aten.where.self, heads.mask(build, op), if_true, if_false)
    assert total is not None, "the first op is a bias or a fill"
    if isinstance(op, Scale):
        return build(aten.mul.Tensor, total, op.factor)
    if isinstance(op, Floor):
        return build(aten.clamp_min.default, total, max(op.value, torch.finfo(op.dtype).min))
    return total


def _kept_by(build: Builder, fill: Fill, heads: Heads) -> fx.Node:
    mask = heads.mask(build, fill)
    return mask if fill.keeps else build(aten.logical_not.default, mask)


def _for_every_key(build: Builder, mask: fx.Node, scores: Scores, heads: Heads) -> fx.Node:
    """The kernels do not broadcast a mask over the keys. A sink is one more key, in front, that nothing masks."""
    if not same_size(val(mask).shape[-1], val(heads.scores).shape[-1]):
        mask = build(aten.expand.default, mask, [-1, -1, -1, heads.size(build, heads.scores, -1)])
    if scores.sink:
        mask = build(aten.constant_pad_nd.default, mask, [1, 0], val(mask).dtype == torch.bool)
    return mask


def _intact_on_the_way(build: Builder, scores: Scores, totals: list[fx.Node], heads: Heads) -> list[fx.Node]:
    """Where the scores survive each op whose loss of them cannot be read from the last total."""
    intact = [
        _kept_by(build, op, heads) for op in scores.ops if isinstance(op, Fill) and op.value > absorbing(op.dtype)
    ]
    for total, following in zip(totals, scores.ops[1:], strict=False):
        dtype = val(total).dtype
        if absorbing(following.dtype) < absorbing(dtype) or (isinstance(following, Scale) and following.factor < 1):
            intact.append(build(aten.gt.Scalar, total, absorbing(dtype)))
    return intact


def _is_always_true(node: fx.Node) -> bool:
    values = constant_value(node)
    with graphs.real_tensors():
        return values is not None and bool(values.all())
