"""A lab on stock Inductor with a pass of the user's own: new patterns, their plain code, and Inductor's config."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support.patterns import registered, through_inductor
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import PatternMatcherPass

import fxlab
from fxlab.graph._torch.inductor import without_codegen

X, W = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in ((4, 8), (8,)))
PROGRAM = """
import torch
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement

@torch.library.custom_op("on_inductor::norm_tanh", mutates_args=())
def norm_tanh(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return search(x, w)

norm_tanh.register_fake(lambda x, w: torch.empty_like(x))

def norm(x, w):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * w

def search(x, w):
    return norm(x, w).tanh()

def own_pass():
    patterns = PatternMatcherPass()
    register_replacement(search, lambda x, w: norm_tanh(x, w), [torch.ones(2, 2), torch.ones(2)], fwd_only, patterns)
    return patterns

def model(x, w):
    hidden = norm(x, w)
    return hidden.tanh() @ hidden.T, ((x @ x.T).view(2, 8).sin() * w).cos()
"""
exec(PROGRAM, TEAM := {})


@pytest.fixture
def no_codegen():
    """For tests of what the passes do, which need not wait for C++."""
    with without_codegen():
        yield


def pasted(code):
    exec(code, found := {})
    return found["pattern"]


@pytest.mark.slow
def test_a_repair_and_an_opportunity_run_in_a_script_without_fxlab():
    with config.patch(post_grad_custom_post_pass=TEAM["own_pass"]().apply):
        lab = fxlab.explore(TEAM["model"], (X, W), backend="inductor")
    lab.add(repair := lab.explain("search").misses[0].repair())
    table = lab.opportunities().table
    lab.add(chain := table.pattern[table.ops == "sin, mul, cos"].item())
    assert lab.trace.rewrite_counts() == {"search_repaired": 1, chain.name: 1} and lab.verify().ok
    assert not lab.explain("search").misses and "pow, mean, add, rsqrt, mul twice" in repair.note
    assert table.ms.notna().any() and set(table.inductor_fuses) == {"yes"} and not table.bytes_saved.any()
    script = ["import sys; sys.modules['fxlab'] = None", PROGRAM, "my_pass, counts = own_pass(), []"]
    script += [f"{pattern.code}pattern.register(my_pass)" for pattern in (repair, chain)]
    script += ["torch._inductor.config.post_grad_custom_post_pass = lambda graph: counts.append(my_pass.apply(graph))"]
    script += ["args = torch.randn(4, 8), torch.randn(8)"]
    script += ["torch.testing.assert_close(torch.compile(model)(*args), model(*args)); assert counts == [2], counts"]
    subprocess.run([sys.executable, "-c", "\n".join(script)], check=True, timeout=200)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        lambda x, y: torch.add(x.sin(), y, alpha=2).cos(),
        lambda x, y: (x.sin() + 2.0).cos(),
        lambda x, y: (x.long() * 2.0).cos() + y,
    ],
    ids=["a keyword", "a number for a tensor", "a float for an integer"],
)
def test_plain_code_refuses_what_the_matcher_alone_would_get_wrong(model):
    searches = [lambda x, y: (x.sin() + y).cos(), lambda x, y: (x.long() * 2).cos() + y]
    pasted(fxlab.Pattern(searches, lambda x, y: x - y, [X, X], name="mine").plain_code).register(
        p := PatternMatcherPass()
    )
    for program, count in ((model, 0), (searches[0], 1)):
        assert through_inductor(program, X, X + 1, post_grad_custom_post_pass=p.apply).rewrite_counts()["mine"] == count


@pytest.mark.slow
def test_a_pattern_on_fxlabs_ops_is_handed_over_in_torchs_own():
    def model(x, y):
        return (F.silu(x) * y).tanh()

    lab = fxlab.explore(model, (X, X + 1))
    pattern = lab.pattern_from(["silu_mul", "tanh"])
    assert "torch.ops.fxlab" in pattern.code and "fxlab" not in pattern.plain_code
    for each in (pattern, pasted(pattern.code), pasted(pattern.plain_code)):
        each.register(patterns := PatternMatcherPass())
        trace = through_inductor(model, X, X + 1, post_grad_custom_post_pass=patterns.apply)
        assert trace.rewrite_counts().total() == 1
    lab.add(pattern)
    assert f"With silu_mul off, {pattern.name} rewrote less too" in lab.ablate(seconds=0.01).table.note["silu_mul"]


def test_a_lab_follows_inductors_config_and_keeps_that_of_the_block_that_made_it(no_codegen):
    first, second = (
        registered(lambda x: x.sin(), [X], lambda x: x * 2).apply,
        registered(lambda x: x.cos(), [X], lambda x: x * 3).apply,
    )
    plain = fxlab.explore(lambda x: x.sin() + x.cos(), X, backend="inductor")
    with config.patch(post_grad_custom_post_pass=first):
        hooked = fxlab.explore(lambda x: x.sin() + x.cos(), X, backend="inductor")
        assert plain.trace.rewrite_counts().total() == 1
    torch.testing.assert_close([plain(X), hooked(X)], [X.sin() + X.cos(), X * 2 + X.cos()])
    with config.patch(post_grad_custom_post_pass=second):
        torch.testing.assert_close([plain(X), hooked(X)], [X.sin() + X * 3] * 2)


@pytest.mark.slow
def test_the_inductor_target_is_built_again_after_a_change_of_config():
    lab = fxlab.explore(lambda x: [(x * (at + 2)).sin() for at in range(3)], X, target="inductor")
    assert len(lab.kernels(seconds=0.01)) == 1
    with config.patch({"cpp.max_horizontal_fusion_size": 2}):
        table = lab.kernels(seconds=0.01)
    assert len(table) == 2 and table.ms.notna().all()


def test_a_pass_that_was_traced_for_inductor_is_told_of_the_decompositions():
    def gate(x, y):
        return (F.silu(x) * y).clamp(-1.0, 1.0)

    args = (X.bfloat16(), X.bfloat16() + 1)
    miss = fxlab.explore(gate, args, patterns=registered(gate, args)).explain("gate").misses[0]
    assert (miss.cause, miss.verdict) == ("decompositions", "Verified") and "select_decomp_table()" in str(miss)
    lab = fxlab.explore(
        gate, args, patterns=registered(gate, args, lambda x, y: x), decompositions=select_decomp_table()
    )
    assert lab.trace.rewrite_counts() == {"gate": 1}


def test_what_cannot_run_in_inductors_hooks_is_refused(no_codegen):
    with pytest.raises(fxlab.FxlabError, match=r"no weights.*leave backend= out"):
        fxlab.explore(torch.sin, X.to("meta"), backend="inductor")
    with pytest.raises(fxlab.FxlabError, match="rms_norm looks for ops that Inductor has split"):
        fxlab.explore(torch.sin, X, backend="inductor", patterns="rms_norm")


@pytest.mark.slow
def test_rewrites_have_the_figures_of_inductors_kernels():
    mine = fxlab.Pattern(
        lambda x: (x @ x.T).relu().sum(), lambda x: (x[:, None] * x).sum(-1).relu().sum(), [X], name="mine"
    )
    row = (
        fxlab.explore(lambda x: (x @ x.T).relu().sum(), X, backend="inductor", patterns=mine)
        .profile()
        .rewrites.loc["mine"]
    )
    assert row.kernels_before == 2 and row.bytes_before > 0 < row.bytes_after and row.ms_before > 0 < row.ms_after


@pytest.fixture(scope="module")
def gated():
    lab = fxlab.explore(lambda x, w: (x.tanh() * w, x[:2].T.tanh() * w[:2]), (X, W))
    return lab, lab.pattern_from(["tanh", "mul"])


@pytest.mark.slow
def test_a_kernel_of_ones_own_is_timed_at_each_layout_and_runs_only_at_those(gated):
    (lab, pattern), calls = gated, []

    def kernel(x, w):
        calls.append(x.shape)
        return x.tanh().mul_(w)

    trial = lab.try_kernel(pattern, kernel, seconds=0.01)
    assert trial.table.sites.tolist() == [1, 1] and (trial.table.speedup > 0).all()
    other = fxlab.explore(
        lambda x, w: (x.tanh() * w, x[:3].tanh() * w), (X, W), patterns=trial.pattern, target="inductor"
    )
    calls.clear()
    torch.testing.assert_close(other(X, W)[0], X.tanh() * W)
    assert calls == [X.shape]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (lambda x, w: x.clamp(-3, 3).tanh() * w, "does not do what tanh_mul does: on "),
        (lambda x, w: (x.tanh() * w).contiguous().T.contiguous().T.double(), "it returns f64"),
        (lambda x, w: (x.tanh() * w).contiguous(), "in place of .* with strides"),
        (lambda x, w: x.tanh_() * w, "writes to an argument"),
        (lambda x: x, "raises TypeError.*pass the function that launches"),
    ],
)
def test_a_wrong_kernel_is_refused(gated, kernel, problem, reference_kernels):
    with pytest.raises(fxlab.FxlabError, match=problem):
        gated[0].try_kernel(gated[1], kernel, seconds=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (lambda x, w, kept=X.clone(): torch.mul(x.tanh(), w, out=kept), "same memory in each call"),  # noqa: B008
        (lambda x, w: x.as_strided(x.shape, x.stride(), 0).tanh() * w, "on normally distributed values"),
        (lambda x, w: x.tanh() * w * (torch.arange(len(w)) < 128), "on normally distributed values"),
        (lambda x, w: (x + (x == 1.37 * X[1, 1])).tanh() * w, "wrong on the model's own values"),
    ],
    ids=["one_buffer", "no_offset", "one_block", "one_value"],
)
def test_a_kernel_that_only_the_models_calls_would_show_wrong_is_refused(kernel, problem):
    lab = fxlab.explore(lambda x, w: x.tanh() * w, (1.37 * X, W), dynamic=True)
    pattern = fxlab.Pattern(lambda x, w: x.tanh() * w, lambda x, w: w * x.tanh(), [X, W], name="gate")
    with pytest.raises(fxlab.FxlabError, match=problem):
        lab.try_kernel(pattern, kernel, seconds=0.01)


@pytest.mark.parametrize("width", [8, 16])
def test_a_repair_keeps_the_guard_or_is_refused_by_it(width, no_codegen):
    def norm(x, eps=1e-6):
        return x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt()

    def guard(match):
        return match.kwargs["x"].meta["val"].shape[-1] % 16 == 0

    apply = registered(lambda x: norm(x), [torch.ones(2, 16)], extra_check=guard).apply
    with config.patch(post_grad_custom_post_pass=apply):
        lab = fxlab.explore(lambda x: norm(x, 1e-5), torch.ones(4, width), backend="inductor")
    (miss,) = lab.explain("<lambda>").misses
    if width == 16:
        assert "% 16 == 0" in miss.repair().code
    else:
        assert [each.cause for each in miss.differences] == ["constant", "extra_check"] and not miss.repairable


def test_freezing_is_named_and_its_advice_works(no_codegen):
    def layer(x, w, b):
        return F.linear(x, w, b).tanh()

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).eval()
    apply = registered(layer, [X, torch.ones(8, 8), W], lambda x, w, b: (x @ w.T + b).tanh()).apply
    with config.patch(post_grad_custom_post_pass=apply, freezing=True):
        lab = fxlab.explore(model, X, backend="inductor")
    difference = lab.explain("layer").misses[0].differences[0]
    assert "freezing" in difference.text and difference.advice == "Apply the pattern in joint_custom_post_pass."
    lab.refresh()  # Dynamo captures again, after the block
    assert "layer" not in lab.trace.rewrite_counts()
    with config.patch(joint_custom_post_pass=apply, freezing=True):
        assert fxlab.explore(model, X, backend="inductor").trace.rewrite_counts()["layer"] == 1


def test_a_labs_backend_has_the_config_of_the_block_that_made_it(no_codegen):
    seen = []
    with config.patch(post_grad_custom_post_pass=seen.append):
        lab = fxlab.explore(torch.sin, X, backend="inductor")
    torch.compile(lambda x: x.cos(), backend=lab.backend())(X)
    assert len(seen) == 2
