"""Rotary position embeddings, which rotate pairs of channels: the two halves of a head, or neighbours."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from fxlab.graph import nodes
from fxlab.graph._torch.matcher import AnyOf, Ignored, Match, PatternExpr, Through
from fxlab.graph._torch.shapes import assume_same_size, same_shape, same_size
from fxlab.graph.builder import Builder
from fxlab.graph.fused_ops import fused_op, wide
from fxlab.graph.nodes import aten, calls, val
from fxlab.patterns import require
from fxlab.patterns.fusion import Decline, Plan, both_orders, either_order, fusion, inputs, op


@fused_op("rope")
def rope_op(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`cos` and `sin` have one value per channel, or one per pair. Under autocast they are wider than `x`."""
    dtype = torch.promote_types(x.dtype, cos.dtype)

    def pairs(tensor: Tensor) -> tuple[Tensor, ...]:
        if tensor.shape[-1] != x.shape[-1]:
            return wide(tensor), wide(tensor)
        return (wide(tensor)[..., 0::2], wide(tensor)[..., 1::2]) if interleaved else wide(tensor).chunk(2, -1)

    (x1, x2), (cos1, cos2), (sin1, sin2) = pairs(x), pairs(cos), pairs(sin)
    rotated = [(x1 * cos1 - x2 * sin1).to(dtype), (x2 * cos2 + x1 * sin2).to(dtype)]
    return torch.stack(rotated, -1).flatten(-2) if interleaved else torch.cat(rotated, -1)


class _Half(NamedTuple):
    source: fx.Node
    interleaved: bool
    member: int


def _half(node: Argument) -> _Half | None:
    """If `node` is the first or second member of each pair of a tensor's channels: which, and of what."""
    if calls(node, aten.slice.Tensor):
        return _sliced_half(node)
    if calls(node, aten.select.int) and isinstance(index := node.args[2], int):
        return _member_of_pairs(node, nodes.arguments(node), index % 2)
    if not calls(node, operator.getitem):
        return None
    parts, index = nodes.node_arg(node), nodes.int_arg(node, 1)
    if calls(parts, aten.unbind.int):
        return _member_of_pairs(node, nodes.arguments(parts), index)
    if calls(parts, *nodes.SPLITS) and len(val(parts)) == 2:
        given = nodes.arguments(parts)
        return _Half(given["self"], False, index) if _has_half_the_channels(node, given) else None
    return None


def _has_half_the_channels(node: fx.Node, given: Mapping[str, Any]) -> bool:
    """`given` holds the arguments of the slice or split that made `node`."""
    source = given["self"]
    return nodes.is_last_dim(given["dim"], source) and assume_same_size(2 * val(node).shape[-1], val(source).shape[-1])


def _sliced_half(node: fx.Node) -> _Half | None:
    given = nodes.arguments(node)
    if given["step"] not in (1, 2) or not _has_half_the_channels(node, given):
        return None
    source, start, interleaved = given["self"], val(given["start"] or 0), given["step"] == 2
    if isinstance(start, int) and start < 0:
        start += val(source).shape[-1]
    second_start = 1 if interleaved else val(node).shape[-1]
    for member, wanted in enumerate((0, second_start)):
        if assume_same_size(start, wanted):
            return _Half(source, interleaved, member)
    return None


def _member_of_pairs(node: fx.Node, given: Mapping[str, Any], member: int) -> _Half | None:
    """`given` holds the arguments of the select or unbind that took `node` from a view of shape `[..., 2]`."""
    pairs = given["self"]
    if val(pairs).dim() < 2 or not nodes.is_last_dim(given["dim"], pairs) or not same_size(val(pairs).shape[-1], 2):
        return None
    shape = [*val(node).shape[:-1], 2 * val(node).shape[-1]]
    sources = [behind for behind in nodes.reshapes_behind(pairs) if same_shape(val(behind).shape, shape)]
    return _Half(sources[0], True, member) if sources else None


def _same_tensor(a: Argument, b: fx.Node) -> bool:
    def origin(node: fx.Node) -> fx.Node:
        return nodes.before_upcasts(nodes.reshapes_behind(nodes.before_upcasts(node))[-1])

    return nodes.is_tensor(a) and origin(a) is origin(b) and same_shape(val(a).shape, val(b).shape)


def _join(first: PatternExpr, second: PatternExpr) -> list[PatternExpr]:
    return [op(target, [first, second], Ignored()) for target in (aten.cat.default, aten.stack.default)]


_a, _b, _sin, _x1, _x2, _cos = inputs("a b sin x1 x2 cos")
_mul = aten.mul.Tensor
_swapped = AnyOf(*_join(op(aten.neg.default, _x2), _x1))
_rotated = Through(lambda n: n.args[:1] if nodes.keeps_order(n) or nodes.is_cast(n) else (), _swapped, "rotated")
_BY_CHANNEL = both_orders(aten.add.Tensor, op(_mul, _a, _b), either_order(_mul, _rotated, _sin))
# Each half may be sliced anew for its second use.
_x1_again, _x2_again = inputs("x1_again x2_again")
_second = either_order(aten.add.Tensor, either_order(_mul, _x2_again, _cos), either_order(_mul, _x1_again, _sin))
_BY_PAIR = [
    *_join(op(aten.sub.Tensor, op(_mul, _x1, _cos), op(_mul, _x2, _sin)), _second),
    *_join(op(aten.sub.Tensor, op(_mul, _cos, _x1), op(_mul, _sin, _x2)), _second),
]


@fusion(*_BY_CHANNEL, *_BY_PAIR, essential=[aten.cat.default, aten.stack.default])
def rope(match: Match) -> Plan:
    """Finds `x * cos + rotate(x) * sin`, where `rotate` turns each pair `(a, b)` of channels into `(-b, a)`.

    Pairs are the two halves of a head (Llama) or neighbours (GPT-J, diffusion models). It becomes one generated
    kernel, which never builds the rotated copy.
    """
    found, result = match.kwargs, match.output_node()
    x1, x2 = found["x1"], found["x2"]
    first, second = _half(x1), _half(x2)
    if not (first and second and _same_tensor(first.source, second.source) and first.interleaved == second.interleaved):
        raise Decline(f"{x1.name} and {x2.name} are not the paired channels of one tensor", x1)
    for name, half in (("x1_again", first), ("x2_again", second)):
        again = _half(found[name]) if name in found else half
        if not (again and _same_tensor(again.source, half.source) and again._replace(source=half.source) == half):
            text = f"{found[name]} is not the half that a rotation has there"
            raise Decline(text, found[name], cause="repeated_input")
    if (first.member, second.member) != (0, 1):
        raise Decline("it rotates the other way", x1, cause="operand_order", advice="Negate sin in its place.")
    join = found["rotated"][-1] if "rotated" in found else result
    if not nodes.is_last_dim(nodes.int_arg(join, 1), join) or calls(join, aten.stack.default) != first.interleaved:
        raise Decline("the pairs are not put back together as they were taken apart", join, cause="constant")

    x, cos, sin = first.source, found.get("cos"), found["sin"]
    if cos is None:
        x, cos = (found["a"], found["b"]) if _same_tensor(found["a"], x) else (found["b"], found["a"])
        if not _same_tensor(x, first.source):
            raise Decline(f"it rotates {first.source.name}, but scales another tensor", x, cause="repeated_input")
        require.shape_kept(x, found["rotated"][0])
        require.shape_kept(x, result)
    else:
        require.shape_kept(x1, nodes.list_arg(result)[0])
    require.floats(x, cos, sin, first.source)
    require.one_dtype(cos, sin)
    # Under autocast `x` comes from a matmul in half precision, and the float32 tables may promote it.
    if val(result).dtype != torch.promote_types(val(x).dtype, val(cos).dtype):
        require.one_dtype(x, cos, result)
    require.no_rounding(match, nodes.before_upcasts(first.source))
    for table in (cos, sin):
        if not val(table).dim():
            raise Decline(f"{table.name} is a single number, not a table of angles", table)

    def rewrite() -> None:
        build = Builder(result)
        rotated = build(rope_op, x, cos, sin, first.interleaved)
        if result is join and first.interleaved:  # the model flattens the pairs after the match
            rotated = build(aten.view.default, rotated, [*build.sizes(x1), 2])
        build.replace(result, rotated)
        build.finish()

    return rewrite
