"""`miss.repair()`, and the code of what it returns."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from support.changed_sites import Changed, assert_rewrites, repaired_or_refused, seeded_misses
from support.graphs import double_negation, traced
from support.patterns import applied, registered, through_inductor
from torch._inductor.pattern_matcher import PatternMatcherPass

import fxlab

A, B, W = (torch.randn(4, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(3))


def pasted(pattern):
    names = {}
    exec(pattern.code, names)
    return names["pattern"]


def repair(search, replace, model, *args, examples=None, **options):
    trace = applied(registered(search, examples or args, replace, **options), model, *args)
    return trace.explain(search.__name__).misses[0].repair()


def gate(a, b):
    return (a / 4).sigmoid() * b.cos() + a


def fused_gate(a, b):
    return torch.addcmul(a, 1 / (1 + (a / -4).exp()), b.cos())


def with_a_second_use(a, b):
    opening = (a / 4).sigmoid()
    total = opening.sum()
    return opening * (b * 2).cos() + a, total


@pytest.mark.parametrize(
    "model",
    [
        lambda a, b: a + b.cos() * (a / 4).sigmoid(),
        lambda a, b: (a * 0.25).sigmoid() * b.cos() + a,
        lambda a, b: (a / 4).clone().sigmoid() * b.cos() + a,
        lambda a, b: (a / 4).double().sigmoid().float() * b.cos() + a,
        lambda a, b: (a / 4).flatten().sigmoid().view(4, 8) * b.cos() + a,
        lambda a, b: (a / 3).sigmoid() * b.cos() + a,
        lambda a, b: (a * 0.3).sigmoid() * b.cos() + a,
        lambda a, b: (a[1:] / 4).sigmoid() * b[1:].cos() + a[1:],
        with_a_second_use,
    ],
)
def test_a_repair_and_its_code_fire_and_keep_the_results(model):
    pattern = repair(gate, fused_gate, model, A, B)
    assert isinstance(pattern, fxlab.Pattern) and pattern.name == "gate_repaired"
    assert "addcmul" in pattern.code and len(pattern.code.splitlines()) < 40 and "register(my_pass)" in pattern.code
    for each in (pattern, pasted(pattern)):
        assert_rewrites(each, model, A, B)


def norm(x, weight):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def fused_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def test_a_literal_is_made_free():
    def model(x, weight):
        for eps in (1e-5, 1e-2):
            x = x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * weight
        return x

    pattern = repair(norm, fused_norm, model, A / 100, W[0])
    assert "scalars={'eps'" in pattern.code
    assert_rewrites(pasted(pattern), model, A / 100, W[0], sites=2)


def test_what_holds_only_for_the_sites_shapes_is_kept_to_them():
    def model(x, weight):
        return x * (x.pow(2).sum(-1, keepdim=True) / 8 + 1e-6).rsqrt() * weight

    pattern = repair(norm, fused_norm, model, A, W[0])
    assert_rewrites(pattern, model, A, W[0])
    assert_rewrites(pasted(pattern), model, torch.randn(4, 5), torch.randn(5), sites=0)


@pytest.mark.parametrize(
    "replace", [lambda x, w, b: F.linear(x, w, b).clamp_min(0), lambda x, w, b: torch.addmm(b, x, w.t()).clamp_min(0)]
)
def test_another_rank(replace):
    def dense(x, w, b):
        return F.linear(x, w, b).relu()

    args = (torch.randn(2, 3, 8), W, torch.randn(4))
    pattern = repair(dense, replace, dense, *args, examples=[A, *args[1:]])
    assert "F.linear(x, w, b).relu()" in pattern.code
    assert_rewrites(pasted(pattern), dense, *args)


def test_a_lab_in_half_precision():
    def model(a, b):
        return a.float().sigmoid().to(a.dtype) * b

    mine = fxlab.Pattern(lambda a, b: a.sigmoid() * b, lambda a, b: b / (1 + (-a).exp()), [A, B], name="mine")
    lab = fxlab.explore(model, (A.bfloat16(), B.bfloat16()), patterns=[mine])
    lab.add(lab.explain("mine").misses[0].repair())
    assert lab.trace.rewrite_counts() == {"mine_repaired": 1} and lab.verify().ok


def test_symbolic_sizes():
    def model(x, weight):
        return weight * (x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt())

    lab = fxlab.explore(model, (A, W[0]), patterns=[fxlab.Pattern(norm, fused_norm, [A, W[0]])], dynamic=True)
    lab.add(lab.explain("norm").misses[0].repair())
    assert lab.trace.rewrite_counts() == {"norm_repaired": 1}
    torch.testing.assert_close(lab(A[:3], W[0]), model(A[:3], W[0]))


def test_the_guard_is_kept():
    def is_wide(match):
        return match.kwargs["a"].meta["val"].shape[-1] > 4

    def model(a, b):
        return a + (a / 4).sigmoid() * b.cos()

    pattern = pasted(repair(gate, fused_gate, model, A, B, extra_check=is_wide))
    assert_rewrites(pattern, model, A, B)
    assert_rewrites(pattern, model, torch.randn(2, 2), torch.randn(2, 2), sites=0)
    with pytest.raises(fxlab.FxlabError, match="the guard is_wide said no"):
        repair(gate, fused_gate, model, torch.randn(2, 2), torch.randn(2, 2), extra_check=is_wide)


def test_inductors_attention_pattern():
    def attention(x, k, v, mask):
        scores = x.transpose(1, 2) @ k.transpose(2, 3) * 0.25
        return (scores + mask).softmax(-1) @ v

    args = (torch.randn(2, 6, 3, 16), torch.randn(2, 3, 6, 16), torch.randn(2, 3, 6, 16), torch.randn(6, 6))
    pattern = through_inductor(attention, *args).explain("_sfdp_*").misses[0].repair()
    assert "joint_custom_post_pass" in pattern.code and "fxlab" not in pattern.code
    pasted(pattern).register(patterns := PatternMatcherPass())
    for hook in ("joint_custom_post_pass", "post_grad_custom_pre_pass"):
        trace = through_inductor(attention, *args, **{hook: patterns.apply})
        assert trace.rewrite_counts()[pattern.name] == 1 and "scaled_dot_product" in trace.steps[-1].before.code
    assert_rewrites(pattern, attention, *args)


def test_what_an_earlier_pass_left():
    def dense(x, w, bias):
        return (x @ w + bias).relu()

    args = (A, W.T.contiguous(), torch.randn(4))
    apply = registered(dense, args, lambda x, w, bias: F.linear(x, w.T, bias).clamp_min(0)).apply
    miss = through_inductor(dense, *args, post_grad_custom_post_pass=apply).explain("dense").misses[0]
    assert miss.cause == "earlier_pass"
    assert_rewrites(miss.repair(), lambda x, w, bias: torch.addmm(bias, x, w).relu(), *args)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its register_replacement has no get_decomp_fn")
def test_a_graph_without_decompositions():
    def swiglu(a, b):
        return F.silu(a) * b

    def model(a, b):
        return b * F.silu(a)

    patterns = registered(swiglu, [A, B], lambda a, b: a * a.sigmoid() * b, get_decomp_fn=dict)
    with fxlab.record() as trace:
        patterns.apply(traced(model, A, B))
    pattern = trace.explain("swiglu").misses[0].repair()
    assert "decompositions=[]" in pattern.code
    assert_rewrites(pattern, model, A, B, lower=traced)


def test_each_refusal_says_why(tmp_path):
    with pytest.raises(fxlab.FxlabError, match=r"does not compute what your model does.*tanh"):
        repair(gate, fused_gate, lambda a, b: (a / 4).tanh() * b.cos() + a, A, B)
    with pytest.raises(fxlab.FxlabError, match="its replacement does not compute"):
        repair(gate, lambda a, b: a + b, lambda a, b: a + (a / 4).sigmoid() * b.cos(), A, B)
    with pytest.raises(fxlab.FxlabError, match="no site to repair"):
        repair(gate, fused_gate, lambda a, b: a @ b.T, A, B)
    trace = applied(double_negation(), lambda a: a.neg().clone().neg(), A)
    with pytest.raises(fxlab.FxlabError, match="no replacement function"):
        trace.explain("cancel").misses[0].repair()
    for copied in (fxlab.load(trace.save(tmp_path / "t")), pickle.loads(pickle.dumps(trace))):
        assert copied.explain("cancel") == trace.explain("cancel")
        with pytest.raises(fxlab.FxlabError, match="loaded or copied"):
            copied.explain("cancel").misses[0].repair()


def test_the_code_of_a_pattern_that_a_user_wrote():
    shift = -0.5

    def helper(x: torch.Tensor, power=2) -> torch.Tensor:
        return x.sin() * shift**power

    def model(x):
        return helper(x).exp() * 3.0

    searches = [lambda x, c: helper(x).exp() * c, lambda x, c: helper(x).exp() / (1 / c)]
    pattern = fxlab.Pattern(searches, lambda x, c: c * torch.exp(helper(x)) + 0, [A], scalars={"c": 0.37}, name="it")
    assert pasted(pattern).name == "it"
    for each in (pasted(pattern), pasted(pasted(pattern))):  # the second has no source left to read
        assert_rewrites(each, model, A)
    built_in = fxlab.Pattern(lambda x: x.sqrt().reciprocal(), torch.rsqrt, [A], name="rsqrt")
    assert_rewrites(pasted(built_in), lambda x: x.sqrt().reciprocal(), A.abs())


@pytest.mark.slow
def test_changes_that_keep_the_meaning_are_repaired():
    cases = list(seeded_misses(Changed.KEEPING, 20))
    failed = [what for model, miss, what in cases if not repaired_or_refused(model, miss)]
    assert len(failed) <= len(cases) // 10, failed
    assert not [what for _, miss, what in cases if miss.keeps_values is False]


@pytest.mark.slow
def test_no_repair_changes_the_results():
    for model, miss, what in seeded_misses(Changed.BREAKING, 20):
        assert not miss.keeps_values, what
        repaired_or_refused(model, miss)


def test_an_op_that_only_changes_undefined_values_is_never_dropped():
    def plain(scores, values):
        return scores.softmax(-1) @ values

    args = (torch.randn(4, 8), torch.randn(8, 8))
    pattern = fxlab.Pattern(plain, lambda scores, values: scores.log_softmax(-1).exp() @ values, args)
    (miss,) = fxlab.explore(lambda s, v: s.softmax(-1).nan_to_num() @ v, args, patterns=[pattern]).explain().misses
    assert miss.keeps_values is False
    with pytest.raises(fxlab.FxlabError, match="does not compute what your model does"):
        miss.repair()


def test_no_advice_removes_a_detach_or_a_keyword():
    x, y = torch.randn(8, requires_grad=True), torch.randn(8, requires_grad=True)
    pattern = fxlab.Pattern(lambda x, y: (x + y).sigmoid() * y, lambda x, y: y / (1 + (-x - y).exp()), [x.data, y.data])
    detached = fxlab.explore(lambda x, y: (x + y).detach().sigmoid() * y, (x, y), grad=True, patterns=[pattern])
    miss = detached.explain(pattern.name).misses[0]
    assert not miss.keeps_values and "would change the gradients" in str(miss) and "stop_gradient" not in str(miss)
    scaled = fxlab.explore(lambda x, y: torch.add(x, y, alpha=3).sigmoid() * y, (x, y), patterns=[pattern])
    assert "needs a pattern that has alpha=3" in str(scaled.explain(pattern.name))
