"""Attention written out by hand, as two matmuls around a softmax."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.fx.node import Argument
from torch.nn.attention import SDPBackend

from fxlab.graph import nodes
from fxlab.graph._torch import graphs, shapes
from fxlab.graph._torch.matcher import AnyOf, Ignored, Match, Through
from fxlab.graph.builder import Builder
from fxlab.graph.history import GraphState
from fxlab.graph.nodes import aten, calls, val
from fxlab.patterns import attention_call as sdpa
from fxlab.patterns import require
from fxlab.patterns.attention_call import Heads, SdpaCall
from fxlab.patterns.attention_cap import attend_with_cap, require_flex_may_pay
from fxlab.patterns.attention_masks import filled, is_causal, needs_blank_keys, with_masks
from fxlab.patterns.attention_scores import Fill, Scores, drops_last_column, past_score_ops, read_scores
from fxlab.patterns.fusion import Decline, Plan, fusion, inputs, op


def _past_weight_ops(node: fx.Node) -> Sequence[Argument]:
    is_passed = drops_last_column(node) or _is_dropout(node) or nodes.keeps_order(node) or nodes.is_cast(node)
    return node.args[:1] if is_passed else ()


_q, _k, _v, _dim = inputs("q k v dim")
_MATMULS = [aten.bmm.default, aten.mm.default]
# baddbmm's alpha and beta are read from the node.
_matmul = AnyOf(op(_MATMULS, _q, _k), op(aten.baddbmm.default, Ignored(), _q, _k, beta=Ignored(), alpha=Ignored()))
_scores = Through(past_score_ops, _matmul, "scores")
_softmax = AnyOf(op(aten._softmax.default, _scores, _dim, Ignored()), op(aten._safe_softmax.default, _scores, _dim))
_weights = Through(_past_weight_ops, _softmax, "weights")


@fusion(op(_MATMULS, _weights, _v), essential=[aten._softmax.default, aten._safe_softmax.default])
def attention(match: Match) -> Plan:
    """Finds `softmax(q @ kᵀ * scale + mask) @ v`, with any order of scales, biases and masks on the scores.

    It becomes `scaled_dot_product_attention`, whose tiled kernels never store the scores: memory traffic grows with
    the sequence length, no longer with its square. The new node's details say which kernel torch picks. Repeated key
    and value heads are passed unrepeated, and a mask that is provably causal becomes `is_causal`, which skips half
    of the tiles. In training, SDPA brings its own backward, and does the dropout on the weights. Long sequences
    with a soft cap on the scores get FlexAttention.
    """
    found, result = match.kwargs, match.output_node()
    softmax, matmul = found["weights"][-1], found["scores"][-1]
    if not nodes.is_last_dim(found["dim"], softmax):
        text = f"the softmax is over axis {found['dim']}, and attention normalises over the keys, the last dim"
        raise Decline(text, softmax, cause="constant")
    require.one_dtype(found["q"], found["k"], found["v"])
    require.no_rounding(match, found["q"])
    scores = read_scores(found["scores"])
    for mask in scores.masks:
        if val(mask.tensor).device != val(matmul).device:
            raise Decline(f"{mask.tensor.name} is on another device than the scores", mask.tensor)
    weights = _weights_of_keys(found["weights"], scores)
    heads = Heads.of(matmul, [*(mask.at for mask in scores.masks), weights])
    # Each row of the softmax is one of the first matmul, and the second matmul gets those rows again.
    rows_kept = shapes.same_size(val(weights).shape[-1], val(matmul).shape[-1])
    if not rows_kept or not shapes.same_shape(val(result.args[0]).shape[-2:], val(matmul).shape[-2:]):
        node = nodes.node_arg(result) if rows_kept else softmax
        raise Decline(f"the scores are reshaped across queries or keys before {node.name}", node, cause="extra_node")
    require.no_write_between(min(sdpa.first_skipped(found[name], result) for name in "qkv"), result)
    causal, dropout = is_causal(scores), _dropout_on(found["weights"], result, bool(scores.sink))
    if scores.cap:
        require_flex_may_pay(scores.cap, scores, bool(dropout))
    if dropout and not causal and (fill := needs_blank_keys(scores)):
        text = f"{fill.at.name} leaves a finite value that can take weight, and SDPA cannot do that along with dropout"
        raise Decline(text, fill.at, cause="constant", advice="Fill with -inf.")

    def rewrite() -> None:
        build = Builder(result)
        q, k, v, scale = sdpa.operands_of(build, found["q"], found["k"], found["v"], heads)
        for scale_op, operand in scores.on_queries:
            q = build(scale_op, q, operand)
        scale *= scores.cap.scale if scores.cap else scores.scale
        if scale <= 0:  # kernels take its square root
            q, scale = build(aten.mul.Tensor, q, scale), 1.0
        if nodes.is_before_autograd(result.graph) and val(q).is_cpu and (factor := math.frexp(scale)[0]) != 0.5:
            # The backward kernel must get the very scores of the forward one, or large ones overflow in its exp. The
            # two apply the scale at different points, so it has to be a power of two.
            q, scale = build(aten.mul.Tensor, q, factor), scale / factor
        sink = scores.sink and sdpa.with_four_dims(build, heads.queries(build, scores.sink))
        call, sees_nan = SdpaCall(q, k, v, None, scale, causal, dropout, sink), None
        if not causal or _would_show_nan(build, call, scores):
            call, sees_nan = with_masks(build, call, scores, heads)
        if scores.cap:
            attended = attend_with_cap(build, call, scores.scale)
        else:
            attended = sdpa.attend_with_sink(build, call, call.sink) if call.sink else sdpa.attend(build, call)
        if sees_nan:
            attended = filled(build, attended, sees_nan, math.nan)
        _replace_result(build, result, attended)
        # All layers share the mask. Left to dead-code removal, it does not count as the last layer's.
        dropouts = [node for node in found["weights"] if _is_dropout(node)]
        build.finish(*dropouts, keep=[scores.masks[0].tensor] if causal else [])

    return rewrite


def _would_show_nan(build: Builder, call: SdpaCall, scores: Scores) -> bool:
    """With `is_causal`, the tiled kernels overwrite the scores above the diagonal, and the math kernel adds to them."""
    return isinstance(scores.masks[0], Fill) and not scores.cap and sdpa.best_form(build, call)[1] == SDPBackend.MATH


def _weights_of_keys(path: list[fx.Node], scores: Scores) -> fx.Node:
    """The softmax, or what is left of it without the sink. `path` runs from the second matmul back to the softmax."""
    softmax, slices = path[-1], list(filter(drops_last_column, path))
    if not slices and not scores.sink:
        return softmax
    if len(slices) == 1 and scores.sink:
        rows = [val(node).shape[:-1] for node in (slices[0], softmax, scores.sink)]
        if shapes.same_shape(rows[0], rows[1]) and shapes.same_shape(rows[1], rows[2]):
            return slices[0]
    node = slices[0] if slices else softmax
    text = f"{node.name} does not have one weight for each key, with or without a sink that is dropped again"
    raise Decline(text, node, cause="extra_node")


def _replace_result(build: Builder, result: fx.Node, attended: fx.Node) -> None:
    """The model usually views the matmul's heads apart again at once. SDPA has them so already."""
    user = nodes.only_user(result)
    if user and calls(user, *nodes.RESHAPES) and shapes.same_shape(val(user).shape, val(attended).shape):
        build.replace(user, attended)
    else:
        v = nodes.node_arg(result, 1)
        matrices = [build.size(v, dim) for dim in range(val(result).dim() - 2)]
        build.replace(result, build(aten.reshape.default, attended, [*matrices, -1, build.size(attended, -1)]))


def _is_dropout(node: fx.Node) -> bool:
    """Either of the two nodes that a dropout is."""
    takes_values = calls(node, operator.getitem) and node.args[1] == 0
    return calls(node.args[0] if takes_values else node, aten.native_dropout.default)


def _dropout_on(path: list[fx.Node], result: fx.Node, has_sink: bool) -> float:
    """The probability of the dropout among the nodes between the softmax and the second matmul, or zero."""
    dropouts = [node for node in path if calls(node, aten.native_dropout.default)]
    if not dropouts:
        return 0.0
    dropout, given = dropouts[-1], nodes.arguments(dropouts[-1])
    if not nodes.is_before_autograd(dropout.graph):
        advice = "For inference, call eval(). For training, pass grad=True."
        raise Decline("the attention weights pass a dropout", dropout, cause="extra_node", advice=advice)
    if has_sink or len(dropouts) > 1 or not isinstance(given["p"], float) or given["train"] is False:
        raise Decline("SDPA cannot do this dropout as the model does", dropout, cause="extra_node")
    between = dropout.next
    while between < result:
        if graphs.is_random(between.target):
            raise Decline(f"{between.name} draws random numbers between the dropout and the matmul", between)
        between = between.next
    return given["p"]


def has_gpu_dropout(state: GraphState) -> bool:
    return any(kwargs.get("dropout_p") and not val(args[0]).is_cpu for _, args, kwargs in state.calls())


def write_out_dropout(gm: fx.GraphModule) -> None:
    """A GPU kernel draws other random numbers than eager. So for a comparison, attention with dropout is spelt out."""
    for node in gm.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        if node.kwargs.get("dropout_p"):
            graphs.retarget(node, node.op, _attention_with_eager_dropout)
    gm.recompile()


def _attention_with_eager_dropout(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, dropout_p: float, scale: float, **flags: bool
) -> Tensor:
    if flags.get("enable_gqa"):
        k, v = (shared.repeat_interleave(q.shape[1] // shared.shape[1], 1) for shared in (k, v))
    scores = q @ k.mT * scale
    if flags.get("is_causal"):
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return torch.dropout(scores.softmax(-1), dropout_p, train=True) @ v
