"""How to compute, from CPU tensors, the ops whose CPU kernel is missing or takes other dtypes than CUDA's."""

import torch

aten = torch.ops.aten


def _wide(tensor):
    """In the dtype that CUDA's kernels accumulate in."""
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _softmax(op):
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op):
    return lambda grad, output, dim, input_dtype: op(grad, output, dim, grad.dtype).to(input_dtype)


def _product_in(op):
    """`mm` and its kin with an `out_dtype`."""
    return lambda *args, **scalars: op(*map(_wide, args[:-1]), **scalars).to(args[-1])


def _layer_norm(x, shape, weight, bias, eps):
    if any(parameter is not None and parameter.dtype != x.dtype for parameter in (weight, bias)):
        raise RuntimeError(f"expected scalar type {x.dtype} for the weight and bias of layer_norm")
    output, mean, rstd = aten.native_layer_norm(_wide(x), shape, _wide(weight), _wide(bias), eps)
    return output.to(x.dtype), mean, rstd


def _layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    grads = aten.native_layer_norm_backward(
        _wide(grad), _wide(x), shape, mean, rstd, _wide(weight), _wide(bias), wanted
    )
    return tuple(None if grad is None else grad.to(x.dtype) for grad in grads)


def _rms_norm(x, shape, weight, eps):
    wide = _wide(x).contiguous()
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype), rstd


def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    normed, scaled = x * rstd, _wide(grad) * (1 if weight is None else weight)
    grad_x = (scaled - normed * (scaled * normed).mean(list(range(-len(shape), 0)), keepdim=True)) * rstd
    return (
        grad_x.to(x.dtype).contiguous() if wanted[0] else None,
        (grad * normed).sum_to_size(shape).to(weight.dtype) if wanted[1] else None,
    )


def _batch_norm(*args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8, device="cpu")


def _batch_norm_backward(x, grad, weight, running_mean, running_var, mean, rstd, eps, reserve):
    return aten.native_batch_norm_backward(
        grad, x, weight, running_mean, running_var, mean, rstd, True, eps, [True] * 3
    )


KERNELS = {
    # These have one kernel for all devices, which would go on to cuDNN or to CUDA's own copy.
    "copy_": aten.copy_.default,
    "convolution": aten.convolution.default,
    "_convolution": aten._convolution.default,
    "convolution_backward": aten.convolution_backward.default,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_softmax": _softmax(aten._softmax),
    "_log_softmax": _softmax(aten._log_softmax),
    "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data),
    "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "mm.dtype": _product_in(aten.mm),
    "bmm.dtype": _product_in(aten.bmm),
    "addmm.dtype": _product_in(aten.addmm),
}
