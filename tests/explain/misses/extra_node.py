"""A two-output pattern covers a collective, the residual add and the next norm.

The feed-forward block works on flattened tokens and restores the batch shape
after the collective, so a view sits before the add. The fix restores the shape
before the collective.
"""

import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement

PATTERN = "reduce_add_norm"
CAUSE = "extra_node"
MENTIONS = ["view"]
SOURCE = "https://github.com/NVIDIA/TensorRT-LLM/issues/14781"


def _define_ops():
    if hasattr(torch.ops.miss_extra_node_a, "reduce_norm"):
        return

    @torch.library.custom_op("miss_extra_node_a::all_reduce", mutates_args=())
    def all_reduce(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @torch.library.custom_op("miss_extra_node_a::norm", mutates_args=())
    def norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, x.shape[-1:], weight)

    @torch.library.custom_op("miss_extra_node_a::reduce_norm", mutates_args=())
    def reduce_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        total = all_reduce(x) + residual
        return norm(total, weight), total

    all_reduce.register_fake(lambda x: torch.empty_like(x))
    norm.register_fake(lambda x, weight: torch.empty_like(x))
    reduce_norm.register_fake(lambda x, residual, weight: (torch.empty_like(x), torch.empty_like(x)))


def reduce_add_norm(partial, residual, weight):
    ops = torch.ops.miss_extra_node_a
    total = ops.all_reduce(partial) + residual
    return ops.norm(total, weight), total


def fused(partial, residual, weight):
    return torch.ops.miss_extra_node_a.reduce_norm(partial, residual, weight)


def run(fixed: bool = False) -> int:
    torch.manual_seed(0)
    _define_ops()
    ops = torch.ops.miss_extra_node_a
    patterns = PatternMatcherPass(pass_name="collective_fusions")
    examples = [torch.ones(2, 8), torch.ones(2, 8), torch.ones(8)]
    register_replacement(reduce_add_norm, fused, examples, fwd_only, patterns)

    def model(x, w_up, w_down, gain):
        tokens = ops.norm(x, gain).flatten(0, 1)
        partial = torch.relu(tokens @ w_up) @ w_down
        if fixed:
            update = ops.all_reduce(partial.view(x.shape))
        else:
            update = ops.all_reduce(partial).view(x.shape)
        stream = update + x
        hidden = ops.norm(stream, gain)
        return ops.norm(torch.tanh(hidden), gain), stream

    inputs = [torch.randn(s) for s in [(2, 3, 8), (8, 16), (16, 8), (8,)]]
    counts = []

    def compiler(gm, example_inputs):
        counts.append(patterns.apply(gm))
        gm.recompile()
        return make_boxed_func(gm.forward)

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
    result = torch.compile(model, backend=backend, fullgraph=True)(*inputs)
    torch.testing.assert_close(result, model(*inputs), rtol=1e-4, atol=1e-4)
    return sum(counts)
