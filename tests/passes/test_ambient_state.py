"""What a pass or a fused op gives must not depend on torch's global settings, nor on what ran before."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.graphs import aten, traced
from torch._inductor import config as inductor_config
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxlab.graph._torch import graphs
from fxlab.graph.builder import fake_result
from fxlab.graph.fused_ops import Kernel, reference_of
from fxlab.patterns.passes.base import Context
from fxlab.patterns.passes.constants import fold_constants
from fxlab.patterns.permute_matmul import permute_matmul_op
from fxlab.patterns.rms_norm import add_rms_norm_inplace_op
from fxlab.patterns.silu_mul import silu_mul_op


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("setting", [lambda: torch.autocast("cpu"), float64_by_default])
def test_constants_fold_as_they_were_captured(setting):
    def model(x):
        return x * (torch.arange(64.0)[:, None] @ (torch.arange(8) / 7)[None]).cos()

    x = torch.ones(64, 8)
    gm = traced(model, x)
    with setting():
        fold_constants(gm, Context())
    gm.recompile()
    assert "cos(" not in gm.code
    torch.testing.assert_close(gm(x), model(x), atol=0, rtol=0)


def test_cached_layouts_follow_neither_autocast_nor_an_earlier_choice_of_kernel():
    graph = traced(lambda q: q.transpose(1, 2), torch.ones(2, 3, 5, 8)).graph
    q, mode = graph.output_node().args[0], graphs.fake_mode_of(graph)
    for setting in (torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH), contextlib.nullcontext()):
        with setting:
            result = fake_result(aten.scaled_dot_product_attention.default, (q, q, q), {}, mode)
            real = F.scaled_dot_product_attention(*[torch.ones(2, 3, 5, 8).transpose(1, 2)] * 3)
        assert (result.dtype, result.stride()) == (torch.float32, real.stride())


def test_keys_keep_apart_the_literals_that_compare_equal():
    assert len({graphs.argument_key(literal) for literal in (1, 1.0, True, 0.0, -0.0)}) == 5


def test_fused_ops_and_their_gradients_ignore_autocast():
    a = torch.randn(4, 4, requires_grad=True)
    with torch.autocast("cpu"):
        result = permute_matmul_op(a, a, None, True, False)
        gradient = torch.autograd.grad(result.sum(), a)
    torch.testing.assert_close((result, gradient), (a.t() @ a, torch.autograd.grad((a.t() @ a).sum(), a)))


def test_an_in_place_kernel_is_not_used_on_arguments_that_overlap(monkeypatch):
    monkeypatch.setattr(Kernel, "compiled_for", lambda *_: pytest.fail("the generated kernel ran"))
    rows = torch.randn(5, 8)
    expected = rows[:4] + rows[1:]
    add_rms_norm_inplace_op(rows[:4], rows[1:], None, 1e-6)
    torch.testing.assert_close(rows[1:], expected)


@pytest.mark.slow
def test_a_kernel_takes_in_neither_the_users_inductor_passes_nor_their_tensors():
    def add_in_place_of_mul(graph):
        for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            node.target = aten.add.Tensor

    kernel, gate = Kernel(reference_of(silu_mul_op)), torch.randn(2, 16)
    with inductor_config.patch(post_grad_custom_post_pass=add_in_place_of_mul), torch.autocast("cpu"):
        torch.testing.assert_close(kernel(gate, gate), F.silu(gate) * gate)
    reference = weakref.ref(gate)
    del gate
    gc.collect()
    assert reference() is None
