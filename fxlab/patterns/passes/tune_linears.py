"""Choosing between the two matrix libraries that torch has on a CPU."""

import functools
from collections.abc import Callable, Hashable

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxlab.graph._torch import graphs, inductor
from fxlab.graph._torch.graphs import TensorLayout
from fxlab.graph.builder import Builder
from fxlab.graph.fused_ops import fused_op, least_seconds
from fxlab.graph.nodes import aten, calls, is_plain_linear, linear_operands, val
from fxlab.patterns.passes.base import Context

_CLEARLY_FASTER = 0.8
_FEWEST_MULTIPLIES = 2**24  # below this, the call of a custom op costs more than a better kernel gains


@functools.lru_cache(maxsize=256)
def _faster_kernel(x_layout: TensorLayout, weight_layout: TensorLayout, settings: Hashable) -> Callable[..., Tensor]:
    """`settings` is only part of the cache's key."""
    with graphs.real_tensors():
        x, weight = x_layout.empty().fill_(1), weight_layout.empty().fill_(1)
        blas, onednn = least_seconds([F.linear, inductor.onednn_linear], (x, weight, None))
    return inductor.onednn_linear if onednn < _CLEARLY_FASTER * blas else F.linear


def linear_kernel_for(x: Tensor, weight: Tensor) -> Callable[..., Tensor]:
    """torch's BLAS or oneDNN, whichever is faster for these layouts. The first call with them does the timing."""
    has_choice = x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.enabled
    if not has_choice or torch.are_deterministic_algorithms_enabled():
        return F.linear
    settings = (torch.get_num_threads(), graphs.cpu_matmul_precision())
    return _faster_kernel(graphs.layout_of(x), graphs.layout_of(weight), settings)


@fused_op("tuned_linear", native=lambda x, weight, bias: linear_kernel_for(x, weight)(x, weight, bias))
def tuned_linear_op(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def gains_from_tuning(node: fx.Node) -> bool:
    """This runs the timing. Where nothing is gained, the plain matmul should go back in."""
    return calls(node, tuned_linear_op) and linear_kernel_for(val(node.args[0]), val(node.args[1])) is not F.linear


def tune_linears(gm: fx.GraphModule, context: Context) -> None:
    """Has each large float32 linear layer on a CPU time torch's BLAS against oneDNN, once per shape.

    It keeps oneDNN if that is clearly faster, as it can be on CPUs for which the BLAS was not tuned. This is no
    fusion, and it is only for the inductor target.
    """
    for node in filter(is_plain_linear, list(gm.graph.nodes)) if torch.backends.mkldnn.is_available() else ():
        x, weight, bias = linear_operands(node)
        if _is_worth_tuning(val(x), val(weight)):
            rows = weight.args[0] if calls(weight, aten.t.default) else Builder(node)(aten.t.default, weight)
            Builder.swap(node, tuned_linear_op, x, rows, bias)


def _is_worth_tuning(x: Tensor, weight: Tensor) -> bool:
    if not all(type(size) is int for size in (*x.shape, *x.stride(), *weight.shape, *weight.stride())):
        return False
    dense = x.is_contiguous() and 0 not in weight.stride()
    return bool(dense and x.is_cpu and x.dtype == torch.float32 and x.shape[0] * weight.numel() >= _FEWEST_MULTIPLIES)
