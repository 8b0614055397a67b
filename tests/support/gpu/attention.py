"""SDPA's tiled kernels: efficient, flash and cuDNN, forward and backward.

Torch's own CUDA code runs first. It checks the arguments and allocates the results, and its launch does nothing.
cuDNN cannot start without a card, so its results come from torch's meta kernel, and only SDPA's choice checks for it.
"""

import math
import threading

import torch
from support.gpu import capture, host

_KINDS = ("efficient", "flash", "cudnn")
OPS = {f"_scaled_dot_product_{kind}_attention{end}" for kind in _KINDS for end in ("", "_backward")}
INNER_OPS = {f"_{kind}_attention_{end}" for kind in ("efficient", "flash") for end in ("forward", "backward")}

_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_state = threading.local()


def kernel_for(op):
    original = torch.library.get_kernel(op, "CUDA")
    name, schema = op._schema.name, op._schema
    kind = next(kind for kind in _KINDS if kind in name)
    compute = _backward if name.endswith("backward") else _forward
    defaults = {argument.name: argument.default_value for argument in schema.arguments}

    def run(*args, **kwargs):
        if kind == "cudnn":
            metas = op(*host.each(lambda value: host.empty_like(value, "meta"), args), **kwargs)
            results = host.each(lambda value: host.empty_like(value, "cuda"), metas)
        else:
            _state.checking = True
            try:
                results = original.call_boxed(_CUDA, *args, **kwargs)
            finally:
                _state.checking = False
        given = host.each(host.view, defaults | dict(zip(defaults, args, strict=False)) | kwargs)
        places = host.each(host.view, results)
        named = dict(zip((result.name for result in schema.returns), places, strict=True))
        capture.launch(lambda: compute(kind, given, places, named), host.tensors_in(places))
        return results

    return run


def inner_kernel_for(op):
    """The ops that hold the checks. Called from anywhere else, they would return memory that nothing wrote."""
    original = torch.library.get_kernel(op, "CUDA")

    def run(*args, **kwargs):
        if not getattr(_state, "checking", False):
            raise NotImplementedError(f"The stand-in GPU computes {op} only for scaled_dot_product_attention.")
        return original.call_boxed(_CUDA, *args, **kwargs)

    return run


def _operands(given):
    """Query, key and value in float32, with one key and value for each head of the query."""
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    group = query.shape[1] // key.shape[1]
    return query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


def _scale(given):
    return given["query"].shape[-1] ** -0.5 if given["scale"] is None else given["scale"]


def _scores(kind, given, query, key):
    scores = query @ key.mT * _scale(given)
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if kind == "efficient":
        # It multiplies by log2(e) in float32, to use exp2 (kernel_forward.h). That overflows for the finfo.min of
        # float32 and bfloat16, and not for float16's -65504.
        scores = scores.masked_fill((scores * math.log2(math.e)).isneginf(), -math.inf)
    if given["is_causal"]:
        rows, columns = scores.shape[-2:]
        seen = scores.new_ones(rows, columns, dtype=torch.bool).tril(columns - rows if kind == "flash" else 0)
        scores = scores.masked_fill(~seen, -math.inf)
    return scores


def _dropout(given, seed, weights):
    """The factor of each weight. The backward pass draws it again from the seed that the forward pass returned."""
    if not given["dropout_p"]:
        return 1
    generator = torch.Generator().manual_seed(int(seed.flatten()[0]))
    kept = 1 - given["dropout_p"]
    return torch.empty_like(weights).bernoulli_(kept, generator=generator) / kept


def _forward(kind, given, places, named):
    output, log_sum_exp = places[:2]
    seed = named["rng_state" if "rng_state" in named else "philox_seed"]
    if given["dropout_p"]:
        with host.drawing_from(None):
            seed.view(torch.int64).random_()
    query, key, value = _operands(given)
    scores = _scores(kind, given, query, key)
    wholly_masked = scores.isneginf().all(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(wholly_masked, 0)
    output.copy_(weights * _dropout(given, seed, weights) @ value)
    if log_sum_exp is not None and log_sum_exp.numel():
        _rows(log_sum_exp, query).copy_(scores.logsumexp(-1, keepdim=True).masked_fill(wholly_masked, 0))


def _rows(log_sum_exp, query):
    """One value for each query. The efficient kernel pads them, and cuDNN adds a dim."""
    return log_sum_exp.flatten(2)[..., : query.shape[2], None]


def _backward(kind, given, places, named):
    query, key, value = _operands(given)
    grad = given["grad_out_" if "grad_out_" in given else "grad_out"].float()
    # From the saved sums, as on a card: a bias so large that it swallows log(n) gives wrong gradients there too.
    weights = (_scores(kind, given, query, key) - _rows(given["logsumexp"], query)).exp()
    dropout = _dropout(given, given["philox_seed"], weights)
    grad_scores = weights * (grad @ value.mT * dropout - (grad * given["out"]).sum(-1, keepdim=True))

    def by_group(per_head):
        return per_head.unflatten(1, (given["key"].shape[1], -1)).sum(2)

    grads = (
        grad_scores @ key * _scale(given),
        by_group(grad_scores.mT @ query * _scale(given)),
        by_group((weights * dropout).mT @ grad),
        grad_scores,  # of the bias, which only the efficient kernel returns
    )
    for place, result in zip(places, grads, strict=False):
        if place is not None:
            place.copy_(result)
