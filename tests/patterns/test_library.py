import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import zoo
from support.graphs import explored, final_ops, fired
from torch import nn

import fxlab
from fxlab import examples

pytestmark = pytest.mark.usefixtures("reference_kernels")
C = math.sqrt(2 / math.pi)


def inputs(dtype=torch.float32):
    return torch.randn(2, 8, 8, dtype=dtype), torch.randn(2, 8, 8, dtype=dtype), torch.rand(8, dtype=dtype) + 0.5


def rms(x, eps=1e-6, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def by_pair(x, cos, sin, interleaved):
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pair = [a * cos - b * sin, b * cos + a * sin]
    return torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)


def sliced_inline(x, cos, sin, other=None):
    other = x if other is None else other
    return torch.cat((cos * x[..., :4] - sin * x[..., 4:], cos * other[..., 4:] + sin * x[..., :4]), -1)


FIRES = [
    ("rms_norm", lambda x, y, w: w * rms(x.float()).to(x.dtype)),
    ("rms_norm", lambda x, y, w: (rms(x.float(), 1e-3) * (1 + w.float())).to(x.dtype)),
    ("rms_norm", lambda x, y, w: x / ((x * x).mean(2, keepdim=True) + 0.1).sqrt() * w),
    ("rms_norm", lambda x, y, w: (x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)),
    ("rms_norm", lambda x, y, w: rms(x) * y),
    ("rms_norm", lambda x, y, w: F.rms_norm(x, (8,), w, 1e-5)),
    ("rms_norm", lambda x, y, w: w * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w),
    ("rms_norm", lambda x, y, w: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / x.shape[-1] + 1e-6) * w),
    ("add_layer_norm", lambda x, y, w: F.layer_norm(h := (x + y).reshape(-1, 8), (8,)) + h),
    ("silu_mul", lambda x, y, w: y * x * x.sigmoid()),
    ("silu_mul", lambda x, y, w: x * y * x.sigmoid()),
    ("rope", lambda x, y, w: x * y + torch.cat((-x[..., -4:], x[..., :-4]), -1) * w),
    ("rope", lambda x, y, w: sliced_inline(x, y[..., :4], y[..., 4:])),
    ("add_rms_norm", lambda x, y, w: (rms(h := x + y) * w, h)),
    ("add_rms_norm", lambda x, y, w: ((h := x + y).cos(), rms(h) * (w + 1))),
    ("add_layer_norm", lambda x, y, w: F.layer_norm(h := x + y, (8,), w, w) + h),
    ("add_layer_norm", lambda x, y, w: F.layer_norm(x + y, (8,))),
    ("ada_layer_norm", lambda x, y, w: F.layer_norm(x, (8,)) * (1 + y[:, :1]) + y[:, 1:2]),
    ("ada_layer_norm", lambda x, y, w: w + (y + 1.0) * F.layer_norm(x, (8,), w, w)),
    ("silu_mul", lambda x, y, w: y * F.silu(x)),
    ("silu_mul", lambda x, y, w: x * torch.sigmoid(x) * y),
    ("gelu", lambda x, y, w: examples.gelu(x)),
    ("gelu", lambda x, y, w: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))),
    ("gelu", lambda x, y, w: x * (torch.tanh(C * (0.044715 * x.pow(3) + x)) + 1) / 2 * y),
    ("mul_add", lambda x, y, w: y + x * 0.3),
    ("mul_add", lambda x, y, w: 2 * x + w),
    ("rope", lambda x, y, w: examples.rotate_halves(x, y.cos(), y.sin())),
    ("rope", lambda x, y, w: examples.rotate_pairs(x, y.float().cos(), y.float().sin())),
    ("rope", lambda x, y, w: w * x + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * y),
    ("rope", lambda x, y, w: by_pair(x, y[..., :4], y[..., 4:], False)),
    ("rope", lambda x, y, w: by_pair(x, y[..., :4], y[..., 4:], True)),
    ("permute_matmul", lambda x, y, w: x.permute(0, 2, 1) @ y),
    ("permute_matmul", lambda x, y, w: x @ y.transpose(1, 2)),
    ("permute_matmul", lambda x, y, w: F.linear(x.permute(0, 2, 1), y[0], w)),
    ("permute_matmul", lambda x, y, w: x[0].t() @ y[0]),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "model"), FIRES)
def test_it_fires_alone_and_keeps_the_result(name, model, dtype):
    lab = explored(model, *inputs(dtype), patterns=[name], tolerance=1e-5 if dtype == torch.float32 else 4e-2)
    assert fired(lab) == {name: 1}


DECLINES = [
    ("rms_norm", lambda x, y, w: rms(x, dim=1) * w, "axis"),
    ("rms_norm", lambda x, y, w: rms(x) * w.double(), "mixed dtypes"),
    ("rms_norm", lambda x, y, w: rms(x[:, :1]) * y, "broadcast"),
    ("rms_norm", lambda x, y, w: y * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), "another tensor"),
    ("rms_norm", lambda x, y, w: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 0.1, alpha=2)), "alpha=2"),
    ("add_rms_norm", lambda x, y, w: rms(torch.add(x, y, alpha=2)), "alpha=2"),
    ("add_rms_norm", lambda x, y, w: rms(x + y[:1]), "broadcast"),
    ("add_rms_norm", lambda x, y, w: rms(x + y.bfloat16()), "mixed dtypes"),
    ("add_rms_norm", lambda x, y, w: rms(h := x + y) * h[0, 0], "computed from the sum"),
    ("rms_norm", lambda x, y, w: x * x.pow(2).mean(-1, keepdim=True).rsqrt().bfloat16().float(), "rounds to"),
    ("rms_norm", lambda x, y, w: x * (x.pow(2).sum(-1, keepdim=True) / 7).rsqrt(), "number of its terms"),
    ("rope", lambda x, y, w: x * y + torch.cat((-x[..., 4:], x[..., :4]), -1).half().float() * y, "rounds to"),
    ("add_layer_norm", lambda x, y, w: F.layer_norm((x + y).view(-1, 4), (4,)), "other rows"),
    ("add_layer_norm", lambda x, y, w: F.layer_norm(x + y, (8, 8)), "axis"),
    ("ada_layer_norm", lambda x, y, w: F.layer_norm(x[:, :1], (8,)) * (1 + y) + y, "broadcast"),
    ("ada_layer_norm", lambda x, y, w: F.layer_norm(x, (8,)) * (2 + y) + y, "2"),
    ("silu_mul", lambda x, y, w: F.silu(x) * y.double(), "mixed dtypes"),
    ("silu_mul", lambda x, y, w: F.silu(w) * y, "broadcast"),
    ("silu_mul", lambda x, y, w: ((s := F.silu(x)) * y, s.sum()), "also used by sum"),
    ("gelu", lambda x, y, w: 0.5 * x * (1 + torch.tanh(C * (x + 0.05 * x**3))), "argument of tanh"),
    ("mul_add", lambda x, y, w: torch.add(x * 2, y, alpha=3), "alpha=3"),
    ("mul_add", lambda x, y, w: w * 2 + y, "broadcast"),
    ("rope", lambda x, y, w: x * y + torch.cat((-x[..., :4], x[..., 4:]), -1) * y, "other way"),
    ("rope", lambda x, y, w: x * y + torch.cat((-x[..., 1::2], x[..., ::2]), -1) * y, "put back"),
    ("rope", lambda x, y, w: x * y + torch.cat((-x[:, 4:], x[:, :4]), 1) * y, "paired channels"),
    ("rope", lambda x, y, w: examples.rotate_halves(x, y, y.bfloat16()), "mixed dtypes"),
]


@pytest.mark.parametrize(("name", "model", "mention"), DECLINES)
def test_it_declines_and_says_why(name, model, mention):
    lab = explored(model, *inputs(), tolerance=1e-5)
    assert name not in fired(lab)
    assert mention in "".join(d.text for d in lab.explain(name).misses[0].differences)


def test_a_float32_weight_after_the_cast_back_is_mixed_dtypes():
    x, _, w = inputs()
    lab = explored(lambda x, w: w * rms(x.float()).to(x.dtype), x.bfloat16(), w)
    assert not fired(lab) and "mixed dtypes" in str(lab.explain("rms_norm"))


@pytest.mark.parametrize(
    "model",
    [
        lambda x, y, w: x.half() * 65536.0 + y.half(),
        lambda x, y, w: 0.5 * x * ((gate := 1 + torch.tanh(C * (x + 0.044715 * x**3))) * gate),
        lambda x, y, w: x[None, :, :0].mT @ y[None, :, :0],
        lambda x, y, w: rms(w[0]) * w[1],
        lambda x, y, w: rms(x.to(torch.float8_e4m3fn).float()),
        lambda x, y, w: sliced_inline(x, y[..., :4], y[..., 4:], other=y),
        lambda x, y, w: (x - x.amax(1, keepdim=True)).softmax(-1),
        lambda x, y, w: (x[0] - x[0].amax(-1)).softmax(-1),
        lambda x, y, w: ((shifted := x - x.amax(-1, keepdim=True)).softmax(-1), shifted),
        lambda x, y, w: (rms((a := x.sin()).unsafe_chunk(2)[0] + y[:1]) * w, a * 2),
        lambda x, y, w: torch.view_as_complex(w[1:5].clone().view(2, 2)).abs(),
        lambda x, y, w: w[1:].clone().as_strided((2,), (1,), 0).sin(),
    ],
)
def test_near_things_keep_their_results(model):
    explored(model, *inputs(), tolerance=1e-5)


@pytest.mark.parametrize(
    ("model", "fires"),
    [
        (lambda x: rms(x.double()).float(), True),
        (lambda x: x * x.double().pow(2).mean(-1, keepdim=True).rsqrt().float(), False),
        (lambda x: x * x.double().pow(2).mean(-1, keepdim=True).rsqrt(), True),
    ],
)
def test_rms_norm_keeps_float64_where_float32_would_overflow(model, fires):
    assert bool(fired(explored(model, inputs()[0] * 1e20))) == fires


def test_mul_add_keeps_its_factor_in_half_precision():
    lab = explored(lambda x, y: x * 1e-8 + y, torch.full((64,), 6e4).half(), torch.zeros(64).half())
    assert fired(lab) == {"mul_add": 1}


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(8, 8), nn.Linear(8, 4, bias=False), nn.Linear(8, 4)

    def forward(self, x):
        return self.q(x).view(-1).sin(), self.k(x), self.v(x)


def test_merge_linears_needs_frozen_weights_and_keeps_output_layouts():
    model, x = Projections(), inputs()[0]
    lab = explored(model, x)
    assert not fired(lab) and "Switch freeze on" in str(lab.explain("merge_linears"))
    lab.passes["freeze"] = True
    assert fired(lab) == {"merge_linears": 1} and final_ops(lab).count("addmm") == 1 and "mm" not in final_ops(lab)
    torch.testing.assert_close(lab(x), model(x), check_stride=True)


@pytest.mark.parametrize("conv", [nn.Conv2d(4, 4, 3, groups=2, bias=False), nn.ConvTranspose2d(4, 4, 3)])
@pytest.mark.parametrize("affine", [True, False])
def test_conv_bn_folds_in_eval_mode_only(conv, affine):
    model, x = nn.Sequential(conv, nn.BatchNorm2d(4, affine=affine)), torch.randn(2, 4, 8, 8)
    lab = fxlab.explore(model, x, freeze=True)
    assert not fired(lab) and "training mode" in str(lab.explain("conv_bn"))
    model(x)
    assert final_ops(explored(model.eval(), x, freeze=True)) == ["convolution"]


@pytest.mark.slow
@pytest.mark.parametrize("example", ["llama", "gpt", "dit"])
def test_any_subset_of_switches_equals_eager(example):
    model, args = getattr(examples, example)(length=12, width=32, device="cpu")
    lab, rng = fxlab.explore(model, args), random.Random(example)
    with torch.no_grad():
        expected = model(*args)
    for _ in range(25):
        lab.patterns.update({name: rng.random() < 0.6 for name in lab.patterns})
        lab.passes.update({name: rng.random() < 0.7 for name in lab.passes})
        torch.testing.assert_close(lab(*args), expected, atol=1e-5, rtol=1e-4)


EXPECTED = {
    "Llama": {"attention": 2, "rms_norm": 5, "add_rms_norm": 4, "rope": 4, "silu_mul": 2, "merge_linears": 4},
    "Gemma 2": {"attention": 0, "rms_norm": 9, "add_rms_norm": 4, "rope": 4},
    "GPT-2": {"attention": 2, "gelu": 2, "add_layer_norm": 4},
    "BERT, padded": {"attention": 2, "add_layer_norm": 4, "merge_linears": 2},
    "ViT": {"attention": 2, "add_layer_norm": 4},
    "T5": {"attention": 6, "rms_norm": 12, "add_rms_norm": 10},
    "ResNet": {"conv_bn": 6},
    "DiT block": {"attention": 1, "ada_layer_norm": 2, "rope": 2, "gelu": 1, "mul_add": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
def test_real_architectures_fuse_and_verify(name, dtype, dynamic):
    model, kwargs = zoo.cast(*zoo.ARCHITECTURES[name](), dtype)
    lab = fxlab.explore(model, (), kwargs, freeze=True, dynamic=dynamic)
    assert {pattern: fired(lab).get(pattern, 0) for pattern in EXPECTED[name]} == EXPECTED[name]
    assert lab.verify().ok
