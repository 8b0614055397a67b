"""Attention with a soft cap on its scores, `tanh(scores) * cap`, as in Gemma 2. Only FlexAttention can tile that."""

import functools
import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from fxlab.errors import log
from fxlab.graph import nodes
from fxlab.graph._torch import dynamo, graphs, inductor
from fxlab.graph._torch.graphs import TensorLayout
from fxlab.graph.builder import Builder
from fxlab.graph.fused_ops import Kernel, compiled_inside_op, fused_op, least_seconds, wide
from fxlab.graph.nodes import NOTE, aten, calls, val
from fxlab.patterns.attention_call import SdpaCall
from fxlab.patterns.attention_scores import Cap, Scores
from fxlab.patterns.fusion import Decline

FEWEST_KEYS = 1024  # with fewer, the scores stay in the caches, and FlexAttention measures slower


def _written_out(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: float, causal: bool
) -> Tensor:
    """The operands are as SDPA's. `mask` is added to the capped scores."""
    k, v = (wide(x).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.tanh(wide(q) @ k.mT * scale) * cap
    if mask is not None:
        scores = scores + mask
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return (scores.softmax(-1) @ v).to(q.dtype)


_GENERATED = Kernel(_written_out)


def _tiled(queries: int, keys: int, scale: float, cap: float, causal: bool) -> Callable[..., Tensor]:
    blocks = create_block_mask(lambda _, __, row, key: row >= key, 1, 1, queries, keys, "cpu") if causal else None

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        def capped(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            return torch.tanh(score) * cap if mask is None else torch.tanh(score) * cap + mask[batch, head, row, key]

        return flex_attention(q, k, v, capped, blocks, scale, enable_gqa=True)

    compiled = compiled_inside_op(attend, dynamo.lookup_backend("inductor"), dynamic=False)

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: object) -> Tensor:
        with torch.no_grad():
            return compiled(q, k, v, None if mask is None else mask.expand(*q.shape[:-1], keys)).contiguous()

    return run


@functools.lru_cache(maxsize=64)
def _faster_kernel(
    layouts: tuple[TensorLayout | None, ...], scale: float, cap: float, causal: bool, settings: Hashable
) -> Callable[..., Tensor]:
    """FlexAttention's kernel, unless the written-out ops are as fast. `settings` is only part of the cache's key."""
    with graphs.real_tensors(), inductor.stock_passes():
        q, k, v, mask = (layout and layout.empty().zero_() for layout in layouts)
        assert q is not None and k is not None
        args = (q, k, v, mask, scale, cap, causal)
        try:
            tiled = _tiled(q.shape[2], k.shape[2], scale, cap, causal)
            seconds = least_seconds([tiled, _GENERATED], args)
        except Exception:  # it needs a C++ compiler, and a CPU with AVX2
            log.info("FlexAttention cannot be built here", exc_info=True)
            return _GENERATED
    return tiled if seconds[0] < seconds[1] else _GENERATED


def _kernel_for(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: float, causal: bool
) -> Callable[..., Tensor]:
    """The first call with these layouts builds both kernels, and times them."""
    if not q.is_cpu or inductor.missing_compiler(q.device):
        return _GENERATED
    layouts = tuple(None if x is None else graphs.layout_of(x) for x in (q, k, v, mask))
    return _faster_kernel(layouts, scale, cap, causal, (torch.get_num_threads(), graphs.cpu_matmul_precision()))


capped_attention_op = fused_op("capped_attention", native=lambda *args: _kernel_for(*args)(*args))(_written_out)


def require_flex_may_pay(cap: Cap, scores: Scores, has_dropout: bool) -> None:
    value = val(cap.at)
    if not all(type(size) is int for size in value.shape):
        reason = "for fixed sizes"
    elif not value.is_cpu or value.dtype == torch.float64:
        reason = "on a CPU, and not in float64"
    elif nodes.is_before_autograd(cap.at.graph) or has_dropout or scores.sink:
        reason = "for inference, and without dropout or a sink"
    elif value.shape[-1] < FEWEST_KEYS:
        reason = f"from {FEWEST_KEYS} keys on, as it is slower with fewer"
    else:
        return
    text = f"your model caps the scores with a tanh, and fxlab fuses that with FlexAttention only {reason}"
    remedy = "To avoid storing the scores, call flex_attention with the cap as its score_mod."
    raise Decline(text, cap.at, cause="extra_node", advice=f"No kernel of SDPA can apply a soft cap. {remedy}")


def attend_with_cap(build: Builder, call: SdpaCall, cap: float) -> fx.Node:
    """`call.scale` is the one inside the tanh."""
    mask = call.mask
    if mask and val(mask).dtype == torch.bool:
        zero, lowest = (build(aten.scalar_tensor.default, x, dtype=val(call.q).dtype) for x in (0.0, -math.inf))
        mask = build(aten.where.self, mask, zero, lowest)
    result = build(capped_attention_op, call.q, call.k, call.v, mask, call.scale, cap, call.is_causal)
    result.meta[NOTE] = "FlexAttention, or the ops written out: the first call times both, and keeps the faster"
    return result


def runs_tiled(node: fx.Node) -> bool:
    """This runs the timing. Where FlexAttention gains nothing, Inductor should get the plain ops."""
    return calls(node, capped_attention_op) and _kernel_for(*map(val, node.args)) is not _GENERATED
