"""Calling SDPA: with operands of four dims (batch, heads, positions, channels), in a form that a tiled kernel takes.

Its math kernel stores the scores, as eager does.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx
from torch.nn.attention import SDPBackend

from fxlab.graph import nodes
from fxlab.graph._torch import libraries, shapes
from fxlab.graph.builder import Builder
from fxlab.graph.fused_ops import working_dtype
from fxlab.graph.nodes import DIV, MUL, NOTE, aten, calls, val
from fxlab.patterns.attention_scores import Bias, Fill, largest_score
from fxlab.patterns.fusion import Decline

# The GPU kernels load this many bytes at once, from addresses that are a multiple of it. Not all of them check.
GPU_ALIGNMENT = 16
_TILED_KERNELS = {
    SDPBackend.FLASH_ATTENTION: "flash",
    SDPBackend.EFFICIENT_ATTENTION: "memory-efficient",
    SDPBackend.CUDNN_ATTENTION: "cuDNN",
}

SizeArgument = int | fx.Node


@dataclass(frozen=True)
class Heads:
    """How the model lays its scores out: as `scores` has them, of whose dims the matmul loops over the first few.

    In multi-query attention the other leading dims are among the matmul's rows, and so they share their keys.
    """

    matmul: fx.Node
    scores: fx.Node
    leading_dims: int  # all but those of the queries and the keys
    looped_dims: int
    batch_dims: int  # the other leading dims become SDPA's heads

    @classmethod
    def of(cls, matmul: fx.Node, places: Sequence[fx.Node]) -> "Heads":
        """`places` are the nodes at which the shape of the scores matters: where masks broadcast, and the softmax."""
        scores = max(places, key=lambda node: val(node).dim())
        leading, matrices = val(scores).shape[:-2], math.prod(val(matmul).shape[:-2])
        counts = [count for count in range(len(leading) + 1) if shapes.same_size(math.prod(leading[:count]), matrices)]
        for node in places:
            same_rows = val(node).dim() >= 2 and shapes.same_shape(val(node).shape[-2:], val(scores).shape[-2:])
            if not (counts and same_rows):
                text = f"the scores are reshaped across queries or keys before {node.name}"
                raise Decline(text, node, cause="extra_node")
        return cls(matmul, scores, len(leading), counts[-1], 1 if len(leading) >= 2 and counts[-1] else 0)

    def size(self, build: Builder, scores: fx.Node, dim: int) -> SizeArgument:
        """Read from an operand of the matmul where possible. Reading it from the scores would keep them alive."""
        wanted = val(scores).shape[dim]
        for operand in map(nodes.as_node, self.matmul.args[-2:]):
            for operand_dim, size in enumerate(val(operand).shape):
                if shapes.same_size(size, wanted):
                    return build.size(operand, operand_dim)
        return build.size(scores, dim)

    def _batch_and_heads(self, build: Builder, dims: int) -> list[SizeArgument]:
        sizes = [self.size(build, self.scores, dim) for dim in range(dims)]
        return [_product(build, sizes[: self.batch_dims]), _product(build, sizes[self.batch_dims :])]

    def queries(self, build: Builder, operand: fx.Node) -> fx.Node:
        """Or anything else that has a row for each query, as sinks do."""
        batch_and_heads, rows = self._batch_and_heads(build, self.leading_dims), self.size(build, self.scores, -2)
        return _reshaped(build, operand, [*batch_and_heads, rows, build.size(operand, -1)])

    def keys_or_values(self, build: Builder, operand: fx.Node) -> fx.Node:
        batch_and_heads = self._batch_and_heads(build, self.looped_dims)
        return _reshaped(build, operand, [*batch_and_heads, build.size(operand, -2), build.size(operand, -1)])

    def mask(self, build: Builder, mask: Bias | Fill) -> fx.Node:
        """The mask's tensor with four dims, which still broadcasts wherever it can."""
        node = unexpanded(mask.tensor)
        missing_dims = [1] * (val(mask.at).dim() - val(node).dim())
        leading, last = [*missing_dims, *val(node).shape][:-2], [*missing_dims, *build.sizes(node)][-2:]
        if _all_ones(leading):
            return with_four_dims(build, _reshaped(build, node, [1, 1, *last]))
        spread = [self.size(build, mask.at, dim) for dim in range(len(leading))]
        joined = self._batch_and_heads(build, self.leading_dims)
        # ALiBi is added while batch and heads are one dim, and then it broadcasts over neither.
        if shapes.same_shape(val(mask.at).shape, val(self.scores).shape):
            for index, dims in enumerate((slice(self.batch_dims), slice(self.batch_dims, None))):
                if _all_ones(leading[dims]):
                    spread[dims], joined[index] = [1] * len(leading[dims]), 1
        if not shapes.same_shape(leading, [val(size) for size in spread]):
            node = build(aten.expand.default, node, [*spread, *last])
        return with_four_dims(build, _reshaped(build, node, [*joined, *last]))


def unexpanded(node: fx.Node) -> fx.Node:
    return unexpanded(nodes.node_arg(node)) if calls(node, aten.expand.default) else node


def _all_ones(sizes: Sequence[int | torch.SymInt]) -> bool:
    return all(shapes.same_size(size, 1) for size in sizes)


def _product(build: Builder, sizes: Sequence[SizeArgument]) -> SizeArgument:
    def times(a: SizeArgument, b: SizeArgument) -> SizeArgument:
        return a * b if isinstance(a, int) and isinstance(b, int) else build(operator.mul, a, b)

    return functools.reduce(times, sizes) if sizes else 1


def _reshaped(build: Builder, node: fx.Node, sizes: list[SizeArgument]) -> fx.Node:
    """`node` in a shape of four dims, or in fewer if the model has it so without the leading ones."""
    wanted = [val(size) for size in sizes]
    for behind in reversed(nodes.reshapes_behind(node)):
        shape = list(val(behind).shape)
        if len(shape) >= 2 and shapes.same_shape([1] * (4 - len(shape)) + shape, wanted):
            return behind
    return build(aten.reshape.default, node, sizes)


def operands_of(
    build: Builder, q: fx.Node, k_transposed: fx.Node, v: fx.Node, heads: Heads
) -> tuple[fx.Node, fx.Node, fx.Node, float]:
    """The matmuls' operands as SDPA takes them, and the scale that was on them."""
    q, q_scale = _unscaled(heads.queries(build, q))
    k_transposed, outer_scale = _unscaled(heads.keys_or_values(build, k_transposed))
    k, inner_scale = _unscaled(_untransposed(build, k_transposed))
    v = heads.keys_or_values(build, v)
    shared_k, shared_v = _unrepeated(build, k), _unrepeated(build, v)
    if shapes.same_shape(val(shared_k).shape[:-1], val(shared_v).shape[:-1]):
        k, v = shared_k, shared_v
    q, k, v = (with_four_dims(build, operand) for operand in (q, k, v))
    return q, k, v, q_scale * outer_scale * inner_scale


def first_skipped(operand: fx.Node, default: fx.Node) -> fx.Node:
    """The earliest of the copies, views and scales behind a matmul's operand, which the fused call may do without."""
    skipped = default
    while _may_be_skipped(operand):
        skipped, operand = operand, nodes.node_arg(operand)
    return skipped


def _may_be_skipped(node: fx.Node) -> bool:
    is_view = nodes.keeps_order(node) or calls(node, aten.expand.default, *nodes.PERMUTES)
    return is_view or nodes.is_cast(node) or _unscaled(node)[0] is not node


def with_four_dims(build: Builder, node: fx.Node) -> fx.Node:
    while val(node).dim() < 4:
        node = build(aten.unsqueeze.default, node, 0)
    return node


def _unscaled(node: fx.Node) -> tuple[fx.Node, float]:
    """Queries or keys before a positive scale, which moves into the kernel, and that scale."""
    if not calls(node, *MUL, *DIV) or val(node.args[0]).dtype != val(node).dtype:
        return node, 1.0
    number = node.args[1]
    if not nodes.is_number(number) or not 0 < number < math.inf:
        return node, 1.0
    return nodes.node_arg(node), number if calls(node, *MUL) else 1 / number


def _untransposed(build: Builder, node: fx.Node) -> fx.Node:
    if nodes.swaps_last_two(node):
        return nodes.node_arg(node)
    if nodes.is_cast(node) and nodes.swaps_last_two(node.args[0]):  # autocast casts the transposed keys
        return build.cast(nodes.node_arg(nodes.node_arg(node)), val(node).dtype)
    return build(aten.transpose.int, node, -2, -1)


def _unrepeated(build: Builder, node: fx.Node) -> fx.Node:
    """For grouped-query attention: the heads of which `node` holds each several times in a row. Otherwise `node`."""
    if val(node).dim() != 4:
        return node
    if nodes.is_cast(node):
        shared = _unrepeated(build, nodes.node_arg(node))
        return node if shared is node.args[0] else build.cast(shared, val(node).dtype)
    repeated = nodes.reshapes_behind(node)[-1]
    if not calls(repeated, aten.expand.default) or val(repeated).dim() not in (4, 5):
        return node
    # From [batch, groups, 1, positions, channels], or from [batch, 1, positions, channels] if there is one group.
    batch, *groups, _, positions, channels = val(repeated).shape
    source = nodes.node_arg(repeated)
    if not shapes.same_shape([val(node).shape[0], *val(node).shape[2:]], [batch, positions, channels]):
        return node
    if not shapes.same_shape(val(source).shape, [batch, *groups, 1, positions, channels]):
        return node
    wanted = [batch, math.prod(groups), positions, channels]
    return next((n for n in reversed(nodes.reshapes_behind(source)) if shapes.same_shape(val(n).shape, wanted)), node)


@dataclass(frozen=True)
class SdpaCall:
    """The operands have four dims. The keys and values may have fewer heads than the queries."""

    q: fx.Node
    k: fx.Node
    v: fx.Node
    mask: fx.Node | None
    scale: float
    is_causal: bool
    dropout: float
    sink: fx.Node | None

    @property
    def is_grouped(self) -> bool:
        return not shapes.same_size(val(self.q).shape[1], val(self.k).shape[1])

    def kernel(self) -> SDPBackend | None:
        q, k, v, mask = map(val, (self.q, self.k, self.v, self.mask))
        return libraries.sdpa_kernel_for(q, k, v, mask, self.dropout, self.is_causal, self.is_grouped)


def best_form(build: Builder, call: SdpaCall) -> tuple[SdpaCall, SDPBackend | None]:
    """The cheapest form of the call that torch has a tiled kernel for, and that kernel."""
    kernels = ((form, form.kernel()) for form in _forms(build, call))
    return next((pair for pair in kernels if pair[1] != SDPBackend.MATH), (call, SDPBackend.MATH))


def attend(build: Builder, call: SdpaCall) -> fx.Node:
    form, kernel = best_form(build, call)
    given = {"dropout_p": form.dropout, "is_causal": form.is_causal, "enable_gqa": form.is_grouped}
    options = {"scale": form.scale} | {name: value for name, value in given.items() if value}
    operands = [node for node in (form.q, form.k, form.v, form.mask) if node]
    result = build(aten.scaled_dot_product_attention.default, *operands, **options)
    # Whether a mask needs a gradient, which some kernels cannot give, is known only to autograd.
    is_open = form.mask and kernel != SDPBackend.MATH and nodes.is_before_autograd(build.graph)
    result.meta[NOTE] = "autograd picks the kernel: see the next steps" if is_open else _kernel_note(kernel)
    if not shapes.same_size(val(form.v).shape[-1], val(call.v).shape[-1]):
        result = build(aten.slice.Tensor, result, 3, 0, build.size(call.v, -1))
    return result


def attend_with_sink(build: Builder, call: SdpaCall, sink: fx.Node) -> fx.Node:
    """A sink is the score of one more key, in front, whose value is zero.

    In the mask it would make that as large as the scores. So the queries carry it in a channel of their own, which
    only that key reads.
    """
    dtype = val(call.q).dtype
    # An infinity would turn the other keys' zeros in that channel into NaN.
    limit = largest_score(dtype)
    before_scale = build(aten.div.Tensor, build.cast(sink, working_dtype(dtype)), call.scale)
    channel = build.cast(build(aten.clamp.default, before_scale, -limit, limit), dtype)
    q = build(aten.cat.default, [call.q, channel], -1)
    one = build(aten.new_ones.default, call.k, [*build.sizes(call.k)[:2], 1, 1])
    sink_key = _padded(build, one, channels=(build.size(call.k, -1), 0))
    k = build(aten.cat.default, [sink_key, _padded(build, call.k, channels=(0, 1))], 2)
    v = _padded(build, call.v, positions=(1, 0))
    if not call.is_causal:
        mask = call.mask and build(aten.constant_pad_nd.default, call.mask, [1, 0], val(call.mask).dtype == torch.bool)
        return attend(build, replace(call, q=q, k=k, v=v, mask=mask))
    # One more query in front keeps the others on the diagonal.
    result = attend(build, replace(call, q=_padded(build, q, positions=(1, 0)), k=k, v=v))
    return build(aten.slice.Tensor, result, 2, 1)


def _kernel_note(kernel: SDPBackend | None) -> str:
    """Torch chooses again at each call, so this says for which inputs and settings it holds."""
    if kernel == SDPBackend.MATH:
        return "math kernel, which stores the scores: with the present settings, torch has no other for these inputs"
    if kernel in _TILED_KERNELS:
        return f"{_TILED_KERNELS[kernel]} kernel: torch's choice for the example's sizes, when this was fused"
    return "kernel unknown: torch cannot be asked about these inputs ahead of the call"


def _forms(build: Builder, call: SdpaCall) -> Iterator[SdpaCall]:
    """Equal calls, each with more copies than the one before. The builder erases those that stay unused."""
    yield (readable := _readable(build, call))
    if call.is_grouped:  # torch 2.11 has no tiled GPU kernel for grouped heads in float32
        yield with_repeated_heads(build, readable)
    if padded := _with_padded_channels(build, call):
        yield from _forms(build, padded)


def _readable(build: Builder, call: SdpaCall) -> SdpaCall:
    q, k, v = (node if _is_readable(val(node)) else _dense_copy(build, node) for node in (call.q, call.k, call.v))
    mask = call.mask
    if mask and val(mask).is_cuda and not shapes.same_size(val(mask).stride(-1), 1):
        mask = _dense_copy(build, mask)
    return replace(call, q=q, k=k, v=v, mask=mask)


def _is_readable(operand: torch.Tensor) -> bool:
    """Torch picks a GPU kernel without looking at the alignment, and that kernel then raises or faults."""
    if not shapes.same_size(operand.stride(-1), 1):
        return False
    steps = (operand.storage_offset(), *operand.stride()[:-1])
    return not operand.is_cuda or all(shapes.same_size(step * operand.itemsize % GPU_ALIGNMENT, 0) for step in steps)


def _dense_copy(build: Builder, node: fx.Node) -> fx.Node:
    copy = build(aten.clone.default, node, memory_format=torch.contiguous_format)
    if not nodes.same_layout(val(copy), val(node)):
        return copy
    # At most the strides of dims of size 1 differ. Two views set those, where a copy would be removed as idle.
    return build(aten.view.default, build(aten.view.default, node, [-1]), build.sizes(node))


def with_repeated_heads(build: Builder, call: SdpaCall) -> SdpaCall:
    return replace(call, k=repeated_heads(build, call.k, call.q), v=repeated_heads(build, call.v, call.q))


def repeated_heads(build: Builder, node: fx.Node, q: fx.Node) -> fx.Node:
    """`node` has a head for each group of queries. The result has one for each head of `q`."""
    if shapes.same_size(val(node).shape[1], val(q).shape[1]):
        return node
    heads, (batch, groups, positions, channels) = build.size(q, 1), build.sizes(node)
    repeats = val(q).shape[1] // val(node).shape[1]
    if not isinstance(repeats, int):
        repeats = build(operator.floordiv, heads, groups)
    spread = build(aten.expand.default, build(aten.unsqueeze.default, node, 2), [-1, -1, repeats, -1, -1])
    return build(aten.reshape.default, spread, [batch, heads, positions, channels])


def _with_padded_channels(build: Builder, call: SdpaCall) -> SdpaCall | None:
    """Channels of zeros change no score. Some kernels want one width for all operands, and a round one on a GPU."""
    operands = (call.q, call.k, call.v)
    widths = [val(node).shape[-1] for node in operands]
    if not all(isinstance(width, int) for width in widths):
        return None
    width = max(widths) + (-max(widths) % 8 if val(call.q).is_cuda else 0)
    if min(widths) == width:
        return None
    q, k, v = (_padded(build, node, channels=(0, width - val(node).shape[-1])) for node in operands)
    return replace(call, q=q, k=k, v=v)


def _padded(
    build: Builder, node: fx.Node, channels: tuple[int | fx.Node, int] = (0, 0), positions: tuple[int, int] = (0, 0)
) -> fx.Node:
    """With zeros before and after."""
    amounts = [*channels, *positions]
    return build(aten.constant_pad_nd.default, node, amounts) if any(amounts) else node
