"""Biases, fills and casts on the scores, in every order and precision. The `gpu` tests run these on `cuda` too."""

import math
import random

import pytest
import torch
from support.graphs import explored, final_ops, fired

import fxlab

pytestmark = pytest.mark.usefixtures("reference_kernels")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def operands(dtype=torch.float32, device="cpu", length=6):
    return [torch.randn(2, 2, length, 8, dtype=dtype, device=device) for _ in range(3)]


def left_padded_causal(device="cpu"):
    """The first two queries of the second sequence see no key."""
    keep = torch.ones(2, 1, 6, 6, dtype=torch.bool, device=device).tril()
    keep[1, :, :, :2] = False
    return keep


@pytest.mark.parametrize(
    "scores",
    [
        lambda s, alibi, bias: s.float() * 0.25 + alibi + bias,
        lambda s, alibi, bias: (s.float() + alibi) * 0.3,
        lambda s, alibi, bias: s * 0.25 + (alibi.float() + bias),
    ],
    ids=["summed", "scaled", "promoted"],
)
@pytest.mark.parametrize("device", DEVICES)
def test_biases_keep_the_precision_that_eager_combines_them_in(scores, device):
    def model(q, k, v, alibi, bias):
        return scores(q @ k.mT, alibi, bias).softmax(-1).to(v.dtype) @ v

    alibi = (torch.tensor([0.7, 0.5])[:, None, None] * torch.arange(256)).to(device, torch.bfloat16)
    bias = torch.randn(256, 256, dtype=torch.bfloat16, device=device)
    lab = explored(model, *operands(torch.bfloat16, device, 256), alibi, bias, tolerance=4e-2)
    assert fired(lab) == {"attention": 1}


@pytest.mark.parametrize(("added", "fill"), [(-1e9, -1e9), (-1e4, -1e9), (-1e12, -1e9), (-1e4, -1e4), (-1e9, -1e4)])
def test_a_finite_fill_after_an_additive_mask(added, fill):
    def model(q, k, v, causal, pad):
        return (q @ k.mT * 0.3 + causal).masked_fill(pad, fill).softmax(-1) @ v

    lab = explored(model, *operands(), torch.full((6, 6), added).triu(1), torch.arange(6) < 2, tolerance=1e-3)
    # Beside -10,000, eager keeps the scores that the mask was added to and loses those that were filled.
    assert ("attention" in fired(lab)) == (fill == -1e9)


@pytest.mark.parametrize("make", [torch.Tensor.new_full, lambda q, _, *a, **k: torch.full_like(q[0, 0, 0, 0], *a, **k)])
def test_a_constant_scale_is_read_in_its_own_dtype(make):
    def model(q, k, v):
        return (q @ k.mT * make(q, (), 2.7, dtype=torch.long)).softmax(-1) @ v

    assert fired(explored(model, *operands(), tolerance=1e-5)) == {"attention": 1}


def lowest(scores):
    return torch.finfo(scores.dtype).min


WHOLLY_MASKED = {
    "added": lambda s, keep: s + torch.where(keep, 0, lowest(s)).to(s.dtype),
    "added in float32": lambda s, keep: s + torch.where(keep, 0, torch.finfo(torch.float32).min),
    "filled": lambda s, keep: s.masked_fill(~keep, lowest(s)),
    "filled with a small number": lambda s, keep: s.masked_fill(~keep, -1e4),
    "clamped": lambda s, keep: (s + torch.where(keep, 0, -math.inf).to(s.dtype)).clamp(min=lowest(s)),
}


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", WHOLLY_MASKED)
@pytest.mark.parametrize("device", DEVICES)
def test_a_wholly_masked_row_is_the_mean_of_the_values_on_every_kernel(name, dtype, device):
    def model(q, k, v, keep):
        return WHOLLY_MASKED[name](q @ k.mT * 0.3, keep).softmax(-1).to(v.dtype) @ v

    q, k, v = operands(dtype, device)
    close = {"atol": TOLERANCE[dtype], "rtol": TOLERANCE[dtype]}
    lab = explored(model, q, k, v, keep := left_padded_causal(device), tolerance=TOLERANCE[dtype])
    assert fired(lab) == {"attention": 1}
    backends = torch.nn.attention.SDPBackend
    for backend in (backends.MATH, backends.EFFICIENT_ATTENTION if device == "cuda" else backends.FLASH_ATTENTION):
        with torch.nn.attention.sdpa_kernel(backend):
            torch.testing.assert_close(lab(q, k, v, keep)[1, :, 0], v[1].mean(1), **close)


def random_score_ops(rng, dtype):
    """Each takes the scores, a bias and two boolean masks."""
    far = rng.choice([-1e9, torch.finfo(dtype).min / 4]) if dtype != torch.float16 else -6e4
    choices = [
        lambda s, bias, masks: s * 0.5,
        lambda s, bias, masks: s + bias,
        lambda s, bias, masks: s - bias[:1, :1],
        lambda s, bias, masks: s + bias[..., :1].float(),
        lambda s, bias, masks: s.float(),
        lambda s, bias, masks: s.masked_fill(~masks[0], far),
        lambda s, bias, masks: torch.where(masks[1], s, far),
        lambda s, bias, masks: s + (~masks[0] * far).to(s.dtype),
    ]
    return rng.sample(choices, rng.randint(2, 5))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("device", DEVICES)
def test_any_order_of_ops_on_the_scores_agrees_with_eager(seed, device):
    rng = random.Random(seed)
    dtype = [torch.float32, torch.bfloat16][seed % 2]
    score_ops = random_score_ops(rng, dtype)

    def model(q, k, v, bias, *masks):
        scores = q @ k.mT * 0.3
        for score_op in score_ops:
            scores = score_op(scores, bias, masks)
        return scores.softmax(-1).to(v.dtype) @ v

    def inputs():
        bias = torch.randn(6, 6, 2, dtype=dtype, device=device).permute(2, 0, 1)
        return *operands(dtype, device), bias, left_padded_causal(device), torch.rand(6, 6, device=device) < 0.3

    lab = explored(model, *inputs(), tolerance=TOLERANCE[dtype])
    assert fired(lab) == {"attention": 1}
    other = inputs()
    torch.testing.assert_close(lab(*other), model(*other), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def test_a_frozen_mask_that_changes_is_no_longer_causal():
    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keep", torch.ones(6, 6, dtype=torch.bool).tril())

        def forward(self, q, k, v):
            return (q @ k.mT).masked_fill(~self.keep, -math.inf).softmax(-1) @ v

    model, qkv = Masked(), operands()
    pipeline = fxlab.Pipeline.default().without("fuse")
    lab = explored(model, *qkv, freeze=True, pipeline=pipeline, tolerance=1e-5)
    assert final_ops(lab) == ["scaled_dot_product_attention"]
    model.keep.fill_(True)
    torch.testing.assert_close(lab(*qkv), model(*qkv))


def test_positions_that_their_dtype_cannot_tell_apart_make_no_causal_mask():
    def model(q, k, v):
        positions = torch.arange(q.shape[2], dtype=torch.bfloat16)
        return (q @ k.mT).masked_fill(positions[None] > positions[:, None], -math.inf).softmax(-1) @ v

    assert fired(explored(model, *operands(length=300), dynamic=True, tolerance=1e-5)) == {"attention": 1}
