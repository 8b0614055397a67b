"""Misses whose origin only an experiment shows, and what repairs and guards then say."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.patterns import applied, registered, through_inductor
from torch import fx
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher

import fxlab

A, B = (torch.randn(4, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(2))
BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "advice.py"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pair", "compiler", "ways", "words"),
    [
        ("dense", "inductor", "strided_input", "`x` is not contiguous, so tracing gives bmm in place of mm"),
        ("norm", "fxlab", "half_model", "example inputs have another dtype"),
        ("biased", "inductor", "batched_model last_hook", "Apply the pattern in joint_custom_post_pass"),
        ("swiglu", "inductor", "other_decompositions half_examples", "and the pattern without them"),
        ("gate", "fxlab", "graph_break reciprocal", "`(x / 4.0).sigmoid() * y`"),
        ("swiglu", "fxlab", "taken_by_another silu_written_out", "rival would take the site first"),
        ("norm", "fxlab", "other_epsilon square", "Repairable"),
        ("gate", "fxlab", "pass_off reciprocal", "`(x / 4.0).sigmoid() * y`"),
        ("dense", "inductor", "einsum", "your model has einsum"),
        ("scores", "fxlab", "softmax_by_its_log", "softmax(-1)`"),
        ("swiglu", "inductor", "silu_written_out wider_inside", "F.silu(x"),
        ("gate", "inductor", "training guard", "Have the guard accept this site"),
        ("gate", "inductor", "pass_off", "Switch post_grad_custom_post_pass on"),
        ("dense", "inductor", "in_place outside_user", "Add miss.repair()"),
        ("scores", "fxlab", "guard switched_off", "Have the guard accept"),
    ],
)
def test_following_the_advice_as_it_is_worded_cures_the_miss(pair, compiler, ways, words):
    outcome, said = BENCHMARK["outcome"](BENCHMARK["spoilt"](pair, compiler, ways.split()))
    assert outcome == "cured" and words in said, said


def test_the_pieces_of_one_call_are_one_difference():
    def gate(x, y):
        return (F.silu(x) * y).clamp(-1.0, 1.0)

    apply = registered(gate, [A, B]).apply
    trace = through_inductor(lambda x, y: (F.gelu(x) * y).clamp(-1.0, 1.0), A, B, post_grad_custom_post_pass=apply)
    (difference,) = trace.explain("gate").misses[0].differences
    assert difference.text == "the pattern wants silu(x), and your model has gelu(x, approximate='none')"


def test_advice_is_not_verified_where_the_replacement_is_wrong():
    def mean(x):
        return x.sin().mean(-1)

    for size, verdict in ((8, "Verified"), (64, "Not a fix")):
        patterns = registered(mean, [A], lambda x: x.sin().sum(-1) / size, extra_check=lambda match: False)  # noqa: B023
        assert applied(patterns, mean, A).explain("mean").misses[0].verdict == verdict


def width(node):
    return node.meta["val"].shape[-1]


@pytest.mark.parametrize(
    ("guard", "words"),
    [
        (lambda match: width(match.kwargs["x"]) % 3 == 0, "width(match.kwargs['x']) % 3 = 2"),
        (lambda match: width(match.kwargs["x"]) < len(match.nodes), "len(match.nodes) = 2"),
        (
            lambda match: all(n.meta["val"].dtype == torch.half for n in match.nodes),
            "n.meta['val'].dtype = torch.float32",
        ),
    ],
)
def test_both_sides_of_a_guards_comparison_are_shown(guard, words):
    def chain(x):
        return x.sin().cos()

    assert words in str(applied(registered(chain, [A], extra_check=guard), chain, A).explain("chain"))


def test_repairs_accumulate_and_leave_no_miss():
    pattern = fxlab.Pattern(lambda x: (x / 4).sigmoid(), lambda x: 1 / (1 + (x / -4).exp()), [A], name="soft")
    models = (lambda x: (x * 0.25).sigmoid(), lambda x: (x / 4).float().sigmoid())
    lab = fxlab.explore(lambda a, b: (models[0](a), models[1](b)), (A, B.double()), patterns=pattern)
    assert len({miss.repair().name for miss in lab.explain("soft").misses}) == 2
    for model, x in zip(models, (A, B.double()), strict=True):  # these two have one name
        lab.add(repair := fxlab.explore(model, x, patterns=pattern).explain("soft").misses[0].repair())
    lab.add(repair)
    assert lab.trace.rewrite_counts() == {"soft_repaired": 1, "soft_repaired_2": 1}
    assert not lab.explain("soft").misses and not lab.explain().misses


def test_a_repair_does_not_match_its_own_result():
    def model(x):
        shared = x.sin().exp()
        return shared.tanh(), shared.tanh(), shared.tanh()

    pattern = fxlab.Pattern(
        lambda x: x.sin().exp().tanh(), lambda x: 2 * (2 * x.sin().exp()).sigmoid() - 1, [A], name="p"
    )
    lab = fxlab.explore(model, A, patterns=pattern)
    lab.add(lab.explain("p").misses[0].repair())
    assert lab.trace.rewrite_counts() == {"p_repaired": 1} and lab.verify().ok


def test_a_generated_kernel_is_generated_anew_and_computes_nothing_twice(reference_kernels):
    def search(x):
        return (x.pow(2) + 1e-6).rsqrt()

    def model(x):
        return (shifted := x.pow(2) + 1e-5).rsqrt(), shifted

    lab = fxlab.explore(model, A, patterns=fxlab.Pattern(search, fxlab.Pattern.kernel(search), [A]))
    lab.add(repair := lab.explain("search").misses[0].repair())
    computing = [node for node in lab.trace.steps[-1].after.nodes if node.kind == "compute"]
    assert len(computing) == 1 and not repair.note and lab.verify().ok


def test_a_switch_is_advised_once_the_lab_has_tried_it():
    model, args = fxlab.examples.llama(layers=1, length=8, width=16)
    with torch.no_grad():
        torch.compile(model, backend=(backend := fxlab.backend()))(*args)
    assert "Not tried" in str(backend.trace.explain("merge_linears"))
    lab = fxlab.explore(model, args)
    miss = lab.explain("merge_linears").misses[0]
    assert miss.verified and miss.differences[0].advice == "Switch freeze on."


@pytest.mark.parametrize(
    ("pattern", "model", "options", "words"),
    [
        (lambda x: x.sin() * 2, lambda x: x.sin() * 2.0, {}, "compares types too"),
        (
            lambda x: x.sin().cos(),
            lambda x: x.exp().sin().cos(),
            {"match_placeholder": True},
            "match_placeholder=False",
        ),
        (lambda x: x.sin().cos(), lambda x: x.sin().cos().exp(), {"match_output": True}, "match_output=False"),
        (lambda x: x.sin().sin(), lambda x: x.sin().sin().sin(), {}, "overlaps one"),
    ],
)
def test_subgraph_matcher_says_why_it_refuses(pattern, model, options, words):
    with fxlab.record() as trace:
        SubgraphMatcher(fx.symbolic_trace(pattern).graph, **options).match(fx.symbolic_trace(model).graph)
    assert words in str(trace.explain("*"))


def test_the_two_forms_of_gelu_are_one_difference():
    apply = registered(lambda x, y: F.gelu(x) * y, [A, B]).apply
    trace = through_inductor(lambda x, y: F.gelu(x, approximate="tanh") * y, A, B, post_grad_custom_post_pass=apply)
    (difference,) = trace.explain("<lambda>").misses[0].differences
    assert "approximate='none' in the gelu, and your model has 'tanh'" in difference.text


def test_both_limits_of_a_clamp_are_repaired():
    apply = registered(lambda x, y: (x / y).clamp(-448.0, 448.0), [A, B]).apply
    trace = through_inductor(lambda x, y: (x / y).clamp(-2.0, 2.0), A, B, post_grad_custom_post_pass=apply)
    assert trace.explain("<lambda>").misses[0].repairable


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [("scores", "fxlab", ("other_reduction", "taken_by_another")), ("biased", "inductor", ("einsum", "training"))],
)
def test_no_promise_rests_on_a_replacements_ops_or_on_a_trace_without_the_backward_pass(case):
    result, said = BENCHMARK["outcome"](BENCHMARK["spoilt"](*case))
    assert result != "false promise", said


@pytest.mark.parametrize("switches", ["patterns", "passes"])
def test_switching_on_is_no_fix_if_the_replacement_is_wrong(switches):
    wrong = fxlab.Pattern(lambda x: x.exp().sin(), lambda x: x.cos(), [A], name="wrong")
    lab = fxlab.explore(lambda x: x.exp().sin() + 1, A, patterns=[wrong])
    getattr(lab, switches)["wrong" if switches == "patterns" else "fuse*"] = False
    assert lab.explain("wrong").misses[0].verdict == "Not a fix"


def test_a_pass_that_is_off_is_not_blamed_where_there_is_no_site():
    lab = fxlab.explore(torch.sin, A)
    lab.passes["fuse"] = False
    assert str(lab.explain("rms_norm")) == "The pass fuse is off. With it on, rms_norm comes near no site either."
