"""Attention written out by hand, as two matmuls around a softmax."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxlab._torch.expressions import AnyOf, Through
from fxlab._torch.graphs import value_of as val
from fxlab._torch.matcher import Ignored, Match
from fxlab._torch.shapes import same_shape, same_size
from fxlab.graph import nodes
from fxlab.graph.builder import Builder
from fxlab.graph.nodes import DIV, MUL, aten, calls
from fxlab.patterns.attention_masks import Scores, Term, build_mask, is_causal, past_score_ops, read_scores
from fxlab.patterns.fusion import (
    Decline,
    Plan,
    fusion,
    inputs,
    op,
    past_casts,
    past_reshapes,
    require_no_rounding,
    require_one_dtype,
)

_q, _k, _v, _dim = inputs("q k v dim")
_MATMULS = [aten.bmm.default, aten.mm.default]
# baddbmm's alpha and beta are read from the node.
_matmul = AnyOf(op(_MATMULS, _q, _k), op(aten.baddbmm.default, Ignored(), _q, _k, beta=Ignored(), alpha=Ignored()))
_scores = Through(past_score_ops, _matmul, "scores")
_softmax = AnyOf(op(aten._softmax.default, _scores, _dim, Ignored()), op(aten._safe_softmax.default, _scores, _dim))
_weights = Through(lambda node: (*past_reshapes(node), *past_casts(node)), _softmax, "weights")


@fusion(op(_MATMULS, _weights, _v), essential=[aten._softmax.default, aten._safe_softmax.default])
def attention(match: Match) -> Plan:
    """Finds `softmax(q @ kᵀ * scale + mask) @ v`, with any order of scales, biases and masks on the scores.

    It becomes `scaled_dot_product_attention`, which works through the scores a tile at a time and never stores
    them: memory traffic grows with the sequence length, no longer with its square. Repeated key and value heads
    are passed unrepeated, and a mask that is provably causal becomes `is_causal`, which skips half of the tiles.
    """
    found, result = match.kwargs, match.output_node()
    softmax, matmul = found["weights"][-1], found["scores"][-1]
    if not nodes.is_last_dim(found["dim"], softmax):
        text = f"the softmax is over axis {found['dim']}, and attention normalises over the keys, the last dim"
        raise Decline(text, softmax, cause="constant")
    require_one_dtype(found["q"], found["k"], found["v"])
    require_no_rounding(match, found["q"])
    scores = read_scores(found["scores"])
    rows, columns = val(matmul).shape[-2:]
    for node in (softmax, result.args[0], *(term.at for term in scores.terms)):
        if not same_shape(val(node).shape[-2:], (rows, columns)):
            raise Decline(
                f"the scores are reshaped across queries or keys before {node.name}", node, cause="extra_node"
            )
    causal = len(scores.terms) == 1 and is_causal(scores.terms[0], rows, columns)
    # All layers share the mask. Left to dead-code removal, it does not count as the last layer's.
    shared = [scores.terms.pop().node] if causal else []
    _check_terms(scores, found["q"])
    # Masks broadcast against the heads as the model lays them out.
    heads = max((term.at for term in scores.terms), key=lambda node: val(node).dim(), default=softmax)

    def rewrite() -> None:
        build = Builder(result)
        batch = [build.size(heads, dim) for dim in range(val(heads).dim() - 2)]
        q, q_scale = _unscaled(_batched(build, found["q"], batch))
        for target, factor in scores.on_queries:
            q = build(target, q, factor)
        k, k_scale = _keys(build, _batched(build, found["k"], batch))
        v = _batched(build, found["v"], batch)
        options: dict[str, Any] = {"is_causal": True} if causal else {}
        options["scale"] = scores.scale * q_scale * k_scale
        if options["scale"] <= 0:  # kernels take its square root
            q, options["scale"] = build(aten.mul.Tensor, q, options["scale"]), 1.0
        shared_k, shared_v = _unrepeated(k), _unrepeated(v)
        if shared_k and shared_v and same_size(val(shared_k).shape[1], val(shared_v).shape[1]):
            k, v, options["enable_gqa"] = shared_k, shared_v, True
        mask = build_mask(build, [_laid_out(build, term, heads, batch) for term in scores.terms], val(q).dtype)
        operands = [_with_four_dims(build, node) for node in (q, k, v, mask) if node]
        attended = build(aten.scaled_dot_product_attention.default, *operands, **options)
        _replace_result(build, result, attended)
        build.finish(keep=shared)

    return rewrite


def _check_terms(scores: Scores, q: fx.Node) -> None:
    for term in scores.terms:
        if val(term.node).device != val(q).device:
            raise Decline(f"{term.node.name} is on another device than the scores", term.node)
        if term.fill is None and torch.promote_types(val(term.node).dtype, val(q).dtype) != val(q).dtype:
            require_one_dtype(q, term.node)
        if term.fill not in (None, -math.inf) and val(q).dtype == torch.float16:
            text = "in float16 no additive mask equals a finite fill, where a whole row is masked"
            raise Decline(text, term.at, advice="Fill with -inf.")


def _laid_out(build: Builder, term: Term, heads: fx.Node, batch: list[Any]) -> Term:
    """ALiBi is added while batch and heads are one dim, and the mask after they are apart again."""
    if same_shape(val(term.at).shape, val(heads).shape) or val(term.node).dim() <= 2:
        return term
    last = build.sizes(term.node)[-2:]
    spread = build(aten.expand.default, term.node, [*build.sizes(term.at)[:-2], *last])
    return replace(term, node=build.reshape(spread, [*batch, *last]))


def _batched(build: Builder, operand: fx.Node, batch: list[Any]) -> fx.Node:
    return build.reshape(operand, [*batch, build.size(operand, -2), build.size(operand, -1)])


def _unscaled(node: fx.Node) -> tuple[fx.Node, float]:
    """A scale on the queries or keys moves into the kernel."""
    scaled = calls(node, *MUL, *DIV) and nodes.is_number(node.args[1]) and node.args[1] > 0
    if scaled and val(node.args[0]).dtype == val(node).dtype:
        return node.args[0], node.args[1] if calls(node, *MUL) else 1 / node.args[1]
    return node, 1.0


def _keys(build: Builder, transposed: fx.Node) -> tuple[fx.Node, float]:
    transposed, outer = _unscaled(transposed)
    keys = transposed.args[0] if nodes.swaps_last_two(transposed) else build(aten.transpose.int, transposed, -2, -1)
    keys, inner = _unscaled(keys)
    return keys, outer * inner


def _unrepeated(node: fx.Node) -> fx.Node | None:
    """For grouped-query attention: the heads of which `node` holds each several times in a row."""
    repeated = nodes.reshapes_behind(node)[-1]
    if val(node).dim() != 4 or not calls(repeated, aten.expand.default) or val(repeated).dim() != 5:
        return None
    batch, heads, _, *rest = val(repeated).shape
    if not same_shape([val(node).shape[0], *val(node).shape[2:]], [batch, *rest]):
        return None
    if not same_shape(val(repeated.args[0]).shape, [batch, heads, 1, *rest]):
        return None
    behind = nodes.reshapes_behind(repeated.args[0])
    return next((n for n in reversed(behind) if same_shape(val(n).shape, [batch, heads, *rest])), None)


def _with_four_dims(build: Builder, node: fx.Node) -> fx.Node:
    """The tiled kernels take four dims only."""
    while val(node).dim() < 4:
        node = build(aten.unsqueeze.default, node, 0)
    return node


def _replace_result(build: Builder, result: fx.Node, attended: fx.Node) -> None:
    """The model usually views the matmul's heads apart again at once. SDPA has them so already."""
    user = nodes.only_user(result)
    if user and calls(user, *nodes.RESHAPES) and same_shape(val(user).shape, val(attended).shape):
        build.replace(user, attended)
    else:
        sizes = [*(build.size(result.args[1], d) for d in range(val(result).dim() - 2)), *build.sizes(attended)[-2:]]
        build.replace(result, build.reshape(attended, sizes))
