"""Matmuls that choose how the matrix library is called."""

import functools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlab._torch import inductor
from fxlab.ops.kernels import fused_op

_CLEARLY_FASTER = 0.8


def _flipped_matmul(a: Tensor, b: Tensor, bias: Tensor | None, flip_a: bool, flip_b: bool) -> Tensor:
    a, b = a.mT if flip_a else a, b.mT if flip_b else b
    if a.dim() == 2:
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    b = b.expand(a.shape[0], *b.shape[-2:])
    return torch.bmm(a, b) if bias is None else torch.baddbmm(bias, a, b)


permute_matmul = fused_op(name="permute_matmul", native=_flipped_matmul)(_flipped_matmul)


@functools.lru_cache(maxsize=256)
def _faster_kernel(
    x_layout: tuple[object, ...], weight_layout: tuple[object, ...], threads: int
) -> Callable[..., Tensor]:
    x, weight = (
        torch.empty_strided(*layout, dtype=torch.float32, device="cpu").fill_(1) for layout in (x_layout, weight_layout)
    )

    def seconds(kernel: Callable[..., Tensor]) -> float:
        started = time.perf_counter()
        kernel(x, weight, None)
        return time.perf_counter() - started

    usual, other = map(min, zip(*((seconds(F.linear), seconds(inductor.onednn_linear)) for _ in range(4)), strict=True))
    return inductor.onednn_linear if other < _CLEARLY_FASTER * usual else F.linear


def linear_kernel_for(x: Tensor, weight: Tensor) -> Callable[..., Tensor]:
    if torch.are_deterministic_algorithms_enabled() or not torch.backends.mkldnn.enabled:
        return F.linear
    return _faster_kernel((x.shape, x.stride()), (weight.shape, weight.stride()), torch.get_num_threads())


@fused_op(native=lambda x, weight, bias: linear_kernel_for(x, weight)(x, weight, bias))
def tuned_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)
