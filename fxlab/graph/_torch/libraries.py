"""torch's library kernels: which one attention would run, and the settings and scratch memory of matmuls."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from fxlab.errors import log
from fxlab.graph._torch import graphs

_DISPATCH_KEYS = {"cpu": torch._C.DispatchKey.CPU, "cuda": torch._C.DispatchKey.CUDA}


def sdpa_kernel_for(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, enable_gqa: bool
) -> SDPBackend | None:
    """Torch's own choice for these fake tensors, at the example's sizes and under the settings of this moment.

    It is None where torch cannot say: on another kind of device, for a card that is not there, or for sizes that
    depend on data.
    """
    device = q.device.type
    if device not in _DISPATCH_KEYS or (device == "cuda" and not torch.cuda.is_available()):
        return None
    try:
        q, k, v = _at_example_sizes(q), _at_example_sizes(k), _at_example_sizes(v)
        mask = None if mask is None else _at_example_sizes(mask)
        if device == "cuda":
            # Asked first because the choice itself warns and raises if the math kernel is switched off.
            call = cuda.SDPAParams(q, k, v, mask, dropout, is_causal, enable_gqa)
            checks = (cuda.can_use_efficient_attention, cuda.can_use_flash_attention, cuda.can_use_cudnn_attention)
            if not any(can_use(call) for can_use in checks):
                return SDPBackend.MATH
        # Left to the dispatcher, fake tensors would get the meta kernel, whose answer is always "math".
        keys = torch._C.DispatchKeySet(_DISPATCH_KEYS[device])
        choice = torch.ops.aten._fused_sdp_choice.default.redispatch
        return SDPBackend(choice(keys, q, k, v, mask, dropout, is_causal, enable_gqa=enable_gqa))
    except (RuntimeError, TypeError):
        log.debug("Torch does not say which kernel SDPA runs", exc_info=True)
        return None


def _at_example_sizes(tensor: Tensor) -> Tensor:
    if all(type(size) is int for size in (*tensor.shape, *tensor.stride())):
        return tensor
    assert isinstance(tensor, graphs.FakeTensor), "only fake tensors have symbolic sizes"
    return graphs.fake_like(tensor, tensor.fake_mode)


@contextlib.contextmanager
def own_workspaces() -> Iterator[None]:
    """cuBLAS keeps scratch memory for each stream. Matmuls in this block get their own, which no later one uses."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
