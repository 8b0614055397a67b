"""Which kernel the fused attention gets, and the layouts that it takes: multi-query, sinks, autocast, alignment."""

import math

import pytest
import torch
from support import zoo
from support.gpu import watch
from support.graphs import explored, final_ops, fired
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxlab
from fxlab.patterns.attention_cap import FEWEST_KEYS

pytestmark = pytest.mark.usefixtures("reference_kernels")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TILED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def sdpa_calls(lab):
    return [node for node in lab.trace.steps[-1].after.nodes if node.label == "scaled_dot_product_attention"]


def plain(q, k, v, bias=0):
    return (q @ k.mT * 0.3 + bias).softmax(-1) @ v


def grouped(q, k, v):
    return plain(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))


def multi_query(q, k, v, bias):
    return torch.einsum("bhij,bjd->bhid", (torch.einsum("bhid,bjd->bhij", q, k) + bias).softmax(-1), v)


def groups_by_einsum(q, k, v, bias):
    return torch.einsum("bgrij,bgjd->bgrid", (torch.einsum("bgrid,bgjd->bgrij", q, k) + bias).softmax(-1), v)


def with_sinks(q, k, v, sinks, bias=None):
    scores = q @ k.mT * 0.3
    if bias is None:
        scores = scores.masked_fill(torch.ones(6, 6, dtype=torch.bool, device=q.device).triu(1), -math.inf)
    else:
        scores = scores + bias
    sinks = sinks.view(1, -1, 1, 1).expand(*q.shape[:3], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v


HEADS = (3, 4, 6, 8)
FORMS = {
    "a mask with keys apart": (lambda q, k, v, bias: plain(q, k, v, bias.permute(2, 0, 1)), [HEADS] * 3 + [(6, 6, 4)]),
    "a bias for each query": (plain, [HEADS] * 3 + [(6, 1)]),
    "a misaligned mask": (lambda q, k, v, bias: plain(q, k, v, bias[:, 1:7]), [HEADS] * 3 + [(6, 8)]),
    "keys given transposed": (lambda q, k, v: plain(q, k.mT, v), [HEADS, (3, 4, 8, 6), HEADS]),
    "an odd head width": (plain, [(3, 4, 6, 7)] * 3 + [(6, 6)]),
    "narrower values": (plain, [HEADS, HEADS, (3, 4, 6, 5)]),
    "five dims": (plain, [(2, *HEADS)] * 3 + [(2, 1, 4, 6, 6)]),
    "grouped heads": (grouped, [HEADS, (3, 2, 6, 8), (3, 2, 6, 8)]),
    "one head of keys": (plain, [HEADS, (3, 1, 6, 8), (3, 1, 6, 8)]),
    "keys shared by the batch": (plain, [HEADS, (5, 8), (5, 8), (4, 1, 5)]),
    "multi-query einsum": (multi_query, [HEADS, (3, 5, 8), (3, 5, 8), (4, 6, 5)]),
    "grouped einsum": (groups_by_einsum, [(2, *HEADS), (2, 3, 5, 8), (2, 3, 5, 8), (2, 1, 1, 6, 5)]),
    "sinks and a causal mask": (with_sinks, [HEADS] * 3 + [(4,)]),
    "sinks and a bias": (with_sinks, [HEADS] * 3 + [(4,), (3, 1, 6, 6)]),
    "an odd offset": (lambda x: plain(*x[..., 1:25].chunk(3, -1)), [(3, 4, 6, 32)]),
    "an odd row": (lambda x: plain(*x[..., :24].chunk(3, -1)), [(3, 4, 6, 25)]),
    "an odd row of one query": (lambda x, k: plain(x[..., :8], k, k), [(1, 1, 1, 9), (1, 1, 6, 8)]),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("device", DEVICES)
def test_it_gets_a_tiled_kernel(name, device):
    model, shapes = FORMS[name]
    args = [torch.randn(shape, device=device) for shape in shapes]
    lab = explored(model, *args, tolerance=1e-5)
    (call,) = sdpa_calls(lab)
    assert call.note.startswith("flash kernel" if device == "cpu" else "memory-efficient kernel")
    with sdpa_kernel(TILED):
        torch.testing.assert_close(lab(*args), model(*args), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["five dims", "grouped einsum", "sinks and a bias"])
def test_the_forms_hold_at_other_sizes(name):
    model, shapes = FORMS[name]
    lab = explored(model, *map(torch.randn, shapes), dynamic=True, tolerance=1e-5)
    other = [torch.randn([size + 5 * (size > 1) for size in shape]) for shape in shapes]
    assert len(sdpa_calls(lab)) == 1
    torch.testing.assert_close(lab(*other), model(*other), atol=1e-5, rtol=1e-5)


def test_a_sink_that_is_switched_off_or_takes_a_whole_row():
    bias = torch.zeros(6, 6).index_fill(1, torch.tensor(0), torch.finfo(torch.float32).min)
    args = *(torch.randn(HEADS) for _ in range(3)), torch.tensor([-math.inf, 0, 30, -30]), bias
    lab = explored(with_sinks, *args, tolerance=1e-5)
    bias[2], args[3][0] = torch.finfo(torch.float32).min, 1
    assert fired(lab) == {"attention": 1} and not lab(*args)[:, :, 2].any()
    args[3][0] = -math.inf
    torch.testing.assert_close(lab(*args), with_sinks(*args), atol=1e-5, rtol=1e-5)


@pytest.mark.gpu
def test_heads_are_repeated_where_no_tiled_kernel_takes_them_grouped(monkeypatch):
    can_use = torch.backends.cuda.can_use_efficient_attention
    # As in torch 2.11.
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda p: not p.enable_gqa and can_use(p))
    lab = explored(grouped, *(torch.randn(shape, device="cuda") for shape in FORMS["grouped heads"][1]), tolerance=1e-5)
    (call,) = sdpa_calls(lab)
    assert "enable_gqa" not in call.args and call.note.startswith("memory-efficient")


@pytest.mark.gpu
@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("dtype", "backends", "word"),
    [
        (torch.float16, [SDPBackend.FLASH_ATTENTION], "flash"),
        (torch.float16, [SDPBackend.EFFICIENT_ATTENTION], "efficient"),
        (torch.float16, [SDPBackend.CUDNN_ATTENTION], "cudnn"),
        (torch.float16, [SDPBackend.MATH], "math"),
        (torch.float64, [*TILED, SDPBackend.MATH], "math"),
    ],
    ids=str,
)
def test_the_note_names_the_kernel_that_runs(dtype, backends, word):
    args = [torch.randn(HEADS, device="cuda", dtype=dtype) for _ in range(3)]
    with sdpa_kernel(backends):
        lab = explored(plain, *args, tolerance=1e-2)
        with watch() as ran:
            lab(*args)
    assert word in sdpa_calls(lab)[0].note.lower().partition(" kernel")[0]
    assert ran.aten["bmm" if word == "math" else f"_scaled_dot_product_{word}_attention"]


def test_the_note_admits_to_the_math_kernel():
    with sdpa_kernel(SDPBackend.MATH):
        lab = explored(plain, *(torch.randn(HEADS) for _ in range(3)), tolerance=1e-5)
    assert sdpa_calls(lab)[0].note.startswith("math kernel, which stores the scores")


class Gated(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.gate = attend, nn.Linear(64, 1)
        self.qkv = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        gate = self.gate(x).sigmoid()
        q, k, v = (linear(x).unflatten(-1, (4, 16)).transpose(1, 2) for linear in self.qkv)
        return self.attend(q, k, v).transpose(1, 2).flatten(2) * gate


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("attend", [plain, nn.functional.scaled_dot_product_attention], ids=["written out", "sdpa"])
def test_merged_linears_stay_aligned(attend, dtype):
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        x = torch.randn(2, 6, 64, device="cuda", dtype=dtype)
        lab = explored(Gated(attend).to("cuda", dtype), x, freeze=True, tolerance=5e-3)
    assert fired(lab)["merge_linears"] == 1 and final_ops(lab).count("addmm") == 1


AUTOCAST = {"Llama": {"attention": 2, "rope": 4, "merge_linears": 4}, "GPT-2": {"attention": 2, "gelu": 2}}


@pytest.mark.parametrize("name", AUTOCAST)
@pytest.mark.parametrize("device", DEVICES)
def test_it_fires_under_autocast_with_left_padding(name, device):
    model, inputs = zoo.cast(*zoo.left_padded(*zoo.ARCHITECTURES[name]()), torch.float32, device)
    with torch.autocast(device):
        lab = fxlab.explore(model, (), inputs, freeze=True)
        assert AUTOCAST[name].items() <= fired(lab).items()
        assert lab.verify().ok


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "sites"),
    [("Llama", torch.float32, 2), ("T5", torch.bfloat16, 6), ("BERT, padded", torch.float16, 2)],
    ids=str,
)
def test_real_architectures_get_tiled_kernels_with_left_padding(name, dtype, sites):
    model, inputs = zoo.cast(*zoo.left_padded(*zoo.ARCHITECTURES[name]()), dtype, "cuda")
    with sdpa_kernel(TILED):
        lab = fxlab.explore(model, (), inputs, freeze=True)
        assert len(sdpa_calls(lab)) == sites and lab.verify().ok


def test_merge_linears_asks_for_frozen_weights_under_autocast():
    with torch.autocast("cpu"):
        lab = fxlab.explore(Gated(plain), torch.randn(2, 6, 64))
    assert "Switch freeze on" in str(lab.explain("merge_linears"))


@pytest.mark.slow
@pytest.mark.parametrize("make", [zoo.xglm, zoo.gpt_oss])
def test_models_with_a_clamp_or_sinks(make):
    model, inputs = zoo.left_padded(*make())
    lab = fxlab.explore(model, (), inputs)
    assert fired(lab)["attention"] == 2 and lab.verify().ok


def test_a_derived_size_does_not_keep_the_scores_alive():
    def model(x, bias):
        x = torch.cat([x, x[:, :1]], 1)
        return torch.bmm((torch.bmm(x, x.mT) + bias).softmax(-1), x)

    lab = explored(model, torch.randn(3, 6, 8), torch.randn(3, 1, 1), dynamic=True, tolerance=1e-5)
    assert fired(lab) == {"attention": 1} and "bmm" not in final_ops(lab)


def soft_capped(q, k, v, mask):
    scores = torch.tanh(q @ k.repeat_interleave(2, 1).mT * 0.5 / 3) * 3
    scores = scores.masked_fill(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ v.repeat_interleave(2, 1)


def soft_capped_inputs(kind, keys=FEWEST_KEYS):
    mask = torch.rand(1, 1, 16, keys) < 0.5
    if kind == "additive":  # with one row that is wholly masked
        mask = torch.zeros(mask.shape).masked_fill(mask.index_fill(2, torch.tensor(0), True), torch.finfo().min)
    return torch.randn(1, 4, 16, 16), torch.randn(1, 2, keys, 16), torch.randn(1, 2, keys, 16), mask


@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_a_soft_cap_fuses_for_long_sequences_and_says_why_not_for_short_ones(kind):
    lab = fxlab.explore(soft_capped, soft_capped_inputs(kind), patterns=["attention"])
    assert "fxlab.capped_attention.default" in lab.trace.steps[-1].after.op_counts() and lab.verify().ok
    short = fxlab.explore(soft_capped, soft_capped_inputs(kind, 16), patterns=["attention"])
    assert f"only from {FEWEST_KEYS} keys on" in str(short.explain("attention"))


def test_a_number_that_is_added_before_a_soft_cap_is_not_dropped():
    q, k, v, _ = soft_capped_inputs("boolean")
    lab = fxlab.explore(
        lambda q, k, v: (q[:, :2] @ k.mT + 1.0).tanh().softmax(-1) @ v, (q, k, v), patterns=["attention"]
    )
    assert not lab.trace.rewrite_counts()
