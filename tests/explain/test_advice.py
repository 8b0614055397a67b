"""Advice is tested by following it: each test makes the change that the text describes, and sees the pattern fire."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.graphs import aten, traced
from support.patterns import applied, lowered, registered, through_inductor
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import (
    CallFunction,
    KeywordArg,
    PatternMatcherPass,
    fwd_only,
    joint_fwd_bwd,
    register_graph_pattern,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.split_module import split_module

import fxlab

A, B, W = (torch.randn(4, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(3))
NOT_THIS = "does not compute what your model does"


def first_miss(search, model, *args, examples=None, **options):
    trace = applied(registered(search, examples or args, **options), model, *args)
    explanation = trace.explain(search.__name__)
    assert not explanation.rewrote
    miss = explanation.misses[0]
    assert not re.search(r"\b(add|mul|view|clone|sigmoid)_\d|_to_copy|arg\d|_users", str(miss)), miss
    return miss


def fires(search, model, *args, examples=None, **options):
    return registered(search, examples or args, **options).apply(lowered(model, *args)) == 1


def as_advised(miss, parameters="a, b"):
    (code,) = re.findall("Write these ops as `(.*?)`", str(miss))
    return eval(f"lambda {parameters}: {code}")


def gate(a, b):
    return (a / 4).sigmoid() * (b - a.cos())


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda a, b: (b - a.cos()) * (a / 4).sigmoid(), "operand_order"),
        (lambda a, b: (a * 0.25).sigmoid() * (b - a.cos()), "different_op"),
        (lambda a, b: (a / 4).clone().sigmoid() * (b - a.cos()), "extra_node"),
        (lambda a, b: (a / 4).double().sigmoid().float() * (b - a.cos()), "extra_node"),
        (lambda a, b: (a / 4).sigmoid().flatten().view(4, 8) * (b - a.cos()), "extra_node"),
    ],
)
def test_an_edit_of_the_model_is_advised_where_it_keeps_the_results(model, cause):
    miss = first_miss(gate, model, A, B)
    assert (miss.cause, miss.verdict) == (cause, "Verified")
    torch.testing.assert_close(as_advised(miss)(A, B), model(A, B))
    assert fires(gate, as_advised(miss), A, B)


@pytest.mark.parametrize(
    ("model", "cause", "lack"),
    [
        (lambda a, b: (a / 4).sigmoid() * (a.cos() - b), "operand_order", "it computes sub"),
        (lambda a, b: (a / 4.001).sigmoid() * (b - a.cos()), "constant", None),
        (lambda a, b: (a * 0.3).sigmoid() * (b - a.cos()), "different_op", None),
        (lambda a, b: (a / 4).tanh() * (b - a.cos()), "different_op", "it has sigmoid in place of tanh"),
        (lambda a, b: (a / 4 + b).sigmoid() * (b - a.cos()), "extra_node", "it lacks the add"),
        (lambda a, b: (a / 4).clamp(max=3).sigmoid() * (b - a.cos()), "extra_node", "it lacks the clamp"),
        (lambda a, b: (a / 4).sigmoid() * (b - a.cos()).clamp(-448, 448), "extra_node", "it lacks the clamp"),
        (lambda a, b: (a / 4).half().float().sigmoid() * (b - a.cos()), "extra_node", "the cast to float16"),
        (lambda a, b: (a / 4).sigmoid() * (b - a), "missing_node", "it also applies cos"),
        (lambda a, b: (a / 4).sigmoid() * (b - b.cos()), "repeated_input", "one input where your model has two"),
    ],
)
def test_no_edit_of_the_model_is_advised_where_it_would_change_the_results(model, cause, lack):
    miss = first_miss(gate, model, A, B)
    assert (miss.cause, miss.keeps_values) == (cause, False)
    assert not re.search("Verified|Leave out|Swap|Move|[Rr]emove|Write", str(miss))
    if lack:
        assert NOT_THIS in miss.differences[0].advice and lack in str(miss) and miss.verdict == "Not a fix"
    else:
        assert miss.verdict == "Repairable" and "Add miss.repair()" in str(miss)
        miss.repair().register(patterns := PatternMatcherPass())
        assert patterns.apply(lowered(model, A, B)) == 1


def test_an_added_mask_is_called_by_its_name_and_its_variant_comes_first():
    def unmasked(q, k):
        return (q @ k * 0.5).softmax(-1)

    def masked(q, k, mask):
        return (q @ k / 2 + mask).softmax(-1)

    def model(q, k, padding):
        attention_mask = padding.log()
        scores = q @ k * 0.5
        scores = scores + attention_mask
        return scores.softmax(-1)

    args = (A, B.T.contiguous(), torch.rand(4, 4))
    patterns = [fxlab.Pattern(f, f, args[: f.__code__.co_argcount]) for f in (unmasked, masked)]
    first, second = fxlab.explore(model, args, patterns=patterns).explain("*masked").misses
    assert (first.pattern, first.keeps_values, second.keeps_values) == ("masked", True, False)
    (mask,) = second.differences
    assert "adds `attention_mask` before the softmax" in mask.text and NOT_THIS in mask.advice
    assert mask.where.endswith(f":{model.__code__.co_firstlineno + 3}")


def test_a_large_site_is_judged_at_a_smaller_size():
    def scores(q, k):
        return (q @ k * 0.5).softmax(-1)

    with torch._subclasses.FakeTensorMode():
        args = (torch.empty(2, 4, 4096, 64), torch.empty(2, 4, 64, 4096))
        swapped = first_miss(scores, lambda q, k: (q @ k / 2).softmax(-1), *args)
        capped = first_miss(scores, lambda q, k: (q @ k * 0.5).tanh().softmax(-1), *args)
    assert (swapped.keeps_values, capped.keeps_values) == (True, False)


def test_a_pattern_that_would_lose_its_main_op_is_not_near():
    def projected(a, w, b):
        return ((a @ w).tanh() * b).relu()

    miss = first_miss(projected, lambda a, w, b: (a.tanh() * b).relu(), A, torch.eye(8), B)
    assert miss.cause == "absent" and "no mm" in str(miss)


def test_a_cast_that_vanishes_with_float32_examples():
    def plain(a, b):
        return a.sigmoid() * b

    def with_casts(a, b):
        return a.float().sigmoid().to(a.dtype) * b

    halves = (A.bfloat16(), B.bfloat16())
    assert fires(plain, as_advised(first_miss(plain, with_casts, *halves, examples=[A, B])), *halves, examples=[A, B])
    miss = first_miss(with_casts, with_casts, *halves, examples=[A, B])
    assert "cast to bfloat16" in str(miss) and "example inputs have another dtype" in str(miss)
    assert "a as bfloat16 [4, 8], b as bfloat16 [4, 8]" in str(miss) and miss.verified and miss.keeps_values
    assert fires(with_casts, with_casts, *halves)


def test_examples_of_another_rank():
    def dense(x, weight, bias):
        return F.linear(x, weight, bias).relu()

    args = (torch.randn(2, 3, 8), W, torch.randn(4))
    miss = first_miss(dense, dense, *args, examples=[A, *args[1:]])
    assert "example inputs have another rank" in str(miss) and "x as float32 [2, 3, 8]" in str(miss) and miss.verified
    assert fires(dense, dense, *args)


def test_a_copy_that_tracing_drops_from_the_pattern():
    def copied(a):
        return a.sin().clone().exp()

    miss = first_miss(copied, copied, A)
    assert miss.cause == "pattern_lost_op" and "run_functional_passes=False" in str(miss)
    keeping = lambda *args, **options: fwd_only(*args, run_functional_passes=False, **options)  # noqa: E731
    assert fires(copied, copied, A, trace=keeping)


def test_a_square_written_in_another_way():
    def norm(x):
        return x * (x * x).mean(-1, keepdim=True).rsqrt()

    miss = first_miss(norm, lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt(), A)
    assert [difference.cause for difference in miss.differences] == ["different_op"]
    assert miss.keeps_values and fires(norm, as_advised(miss, "x"), A)


def test_factors_in_another_order_compute_the_same():
    def swish(a, b):
        return a * a.sigmoid() * b

    miss = first_miss(swish, lambda a, b: b * a * a.sigmoid(), A, B)
    assert miss.keeps_values and NOT_THIS not in str(miss)


def test_an_op_that_the_model_writes_out():
    mine = fxlab.Pattern(lambda a, b: F.silu(a) * b, lambda a, b: a * b / (1 + (-a).exp()), [A, B], name="mine")
    lab = fxlab.explore(lambda a, b: a * a.sigmoid() * b, (A, B), patterns=[mine])
    miss = lab.explain("mine").misses[0]
    assert miss.keeps_values and "F.silu(a" in str(miss)
    lab.add(miss.repair())
    assert lab.explain("mine_repaired").rewrote == 1 and lab.verify().ok


def test_an_inner_value_with_another_use():
    def with_output(a, b):
        return (opening := a.sigmoid()) * b, opening

    def plain(a, b):
        return a.sigmoid() * b

    miss = first_miss(plain, lambda a, b: ((opening := a.sigmoid()) * b, opening.sum()), A, B)
    assert "the sigmoid a second time" in str(miss) and "It computes sigmoid twice" in str(miss) and miss.keeps_values
    assert fires(plain, lambda a, b: (a.sigmoid() * b, a.sigmoid().sum()), A, B)
    assert fires(with_output, lambda a, b: ((opening := a.sigmoid()) * b, opening.sum()), A, B)


class Norm(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.register_buffer("eps", eps) if isinstance(eps, torch.Tensor) else setattr(self, "eps", eps)

    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()


def test_an_epsilon_in_a_buffer_is_no_matter_of_dynamic_shapes():
    pattern = fxlab.Pattern(Norm(1e-6).forward, lambda x: F.rms_norm(x, [8], eps=1e-6), [A], name="norm")
    miss = fxlab.explore(Norm(torch.tensor(1e-6)), A, patterns=[pattern]).explain("norm").misses[0]
    assert miss.cause == "constant" and "a tensor, eps" in str(miss) and "dynamic" not in str(miss)
    assert miss.keeps_values is None and "keep it as a Python number" in str(miss)
    assert fxlab.explore(Norm(1e-6), A, patterns=[pattern]).explain("norm").rewrote == 1


def test_a_symbolic_size_is_called_so():
    patterns = PatternMatcherPass()
    rows = CallFunction(aten.view.default, CallFunction(aten.sin.default, KeywordArg("x")), [4, 2, 4])
    register_graph_pattern(CallFunction(aten.exp.default, rows), pass_dict=patterns)(gate)
    gm = make_fx(lambda x: x.sin().view(x.shape[0], 2, 4).exp(), tracing_mode="symbolic")(A)
    with fxlab.record() as trace:
        patterns.apply(gm)
    miss = trace.explain("gate").misses[0]
    assert "the symbolic batch size" in str(miss) and "dynamic=False" in str(miss)


def test_views_with_symbolic_sizes_stop_the_second_trace():
    def dense(x, weight):
        return F.linear(x, weight).relu()

    args = (torch.randn(2, 3, 8), W)
    pattern = fxlab.Pattern(dense, lambda x, weight: F.linear(x, weight).clamp_min(0), args)
    explanation = fxlab.explore(dense, args, patterns=[pattern], dynamic=True).explain("dense")
    if torch.__version__ >= "2.15":  # whose matcher compares shapes, and not how they are written
        assert explanation.rewrote == 1
    else:
        assert explanation.misses[0].cause == "retrace" and "dynamic=False" in str(explanation.misses[0])
    assert fxlab.explore(dense, args, patterns=[pattern], dynamic=False).explain("dense").rewrote == 1


def test_a_pattern_that_is_first_already_is_told_to_switch_the_other_off():
    def model(a, b):
        return F.silu(a.cos()) * b

    mine = fxlab.Pattern(lambda a: F.silu(a.cos()), lambda a: a.cos() * a.cos().sigmoid() + 0, [A], name="mine")
    lab = fxlab.explore(model, (A, B), patterns=[mine, "silu_mul"])
    miss = lab.explain("mine").misses[0]
    assert miss.cause == "consumed" and "Switch silu_mul off" in str(miss)
    lab.patterns["silu_mul"] = False
    assert lab.explain("mine").rewrote == 1


@torch.library.custom_op("test_advice::act", mutates_args=())
def act(x: torch.Tensor) -> torch.Tensor:
    return x.relu()


act.register_fake(torch.empty_like)


def test_a_matmul_and_a_bias_that_inductor_merged_earlier():
    def dense(x, w, bias):
        return act(x @ w + bias)

    args = (A, W.T.contiguous(), torch.randn(4))
    for model in (dense, lambda x, w, bias: act(bias + x @ w)):
        trace = through_inductor(model, *args, post_grad_custom_post_pass=registered(dense, args).apply)
        miss = trace.explain("dense").misses[0]
        assert miss.cause == "earlier_pass" and "addmm" in str(miss) and "in post_grad_custom_pre_pass" in str(miss), (
            miss
        )
    trace = through_inductor(dense, *args, post_grad_custom_pre_pass=registered(dense, args).apply)
    assert trace.explain("dense").rewrote == 1


def cut_at_tanh(gm):
    seen = []

    def piece(node):
        seen.append("tanh" in str(node.target))
        return sum(seen)

    return split_module(gm, None, piece, keep_original_order=True)


def chain(x):
    return x.cos().tanh().exp()


def test_a_graph_that_was_split_after_lowering():
    patterns, pieces = registered(chain, [A]), cut_at_tanh(traced(lambda x: chain(x + 1) * 2, A))
    with fxlab.record() as trace:
        for piece in pieces.children():
            patterns.apply(piece)
    miss = trace.explain("chain").misses[0]
    assert (miss.cause, miss.verified) == ("graph_break", True) and "before the graph is split" in str(miss)


def test_a_piecewise_backend():
    patterns = registered(chain, [A])
    lower = aot_autograd(fw_compiler=lambda gm, _: (patterns.apply(gm), gm)[1], decompositions=select_decomp_table())

    def piecewise(gm, inputs):
        pieces = cut_at_tanh(gm)
        for piece in pieces.children():
            output = piece.graph.output_node()
            output.args = (tuple(output.all_input_nodes),)
            piece.recompile()
            lower(piece, [node.meta["example_value"] for node in piece.graph.find_nodes(op="placeholder")])
        return gm

    with fxlab.record() as trace:
        torch.compile(lambda x: chain(x + 1) * 2, backend=piecewise)(A)
    miss = trace.explain("chain").misses[0]
    assert (miss.cause, miss.verified) == ("graph_break", True) and "before the graph is split" in str(miss)


def test_without_a_name_an_exact_match_that_the_dtype_filter_refused_is_shown():
    trace = applied(registered(chain, [A]), chain, A.cfloat())
    assert trace.explain().misses[0].cause == "unsupported_dtype"
    assert fires(chain, chain, A)


def test_equal_layers_are_searched_once_and_all_counted():
    class Block(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.linear, self.scale = nn.Linear(8, 8), scale

        def forward(self, x):
            return x + (self.linear(x) * self.scale).cos().tanh()

    pattern = fxlab.Pattern(lambda x: (x * 2).cos().tanh(), lambda x: x + 1, [A], name="mine")
    scales = [3] * 7 + [5] + [3] * 6 + [2] * 2
    explanation = fxlab.explore(nn.Sequential(*map(Block, scales)), A, patterns=[pattern]).explain("mine")
    assert (explanation.rewrote, [miss.sites for miss in explanation.misses]) == (2, [13, 1])
    assert "module 0" in explanation.misses[0].where and "module 7" in explanation.misses[1].where


@torch.library.custom_op("test_advice::norm_into", mutates_args=["result"])
def norm_into(result: torch.Tensor, x: torch.Tensor) -> None:
    result.copy_(x / x.norm())


def test_an_in_place_call_that_tracing_leaves_out_of_the_pattern():
    def in_place(x):
        normed = torch.empty(x.shape)
        norm_into(normed, x)
        return act(normed) * x

    def functional(x):
        op = torch.ops.test_advice.norm_into.default
        return act(auto_functionalized(op, result=torch.empty(x.shape), x=x)[1]) * x

    def explained(search):
        apply = registered(search, [A], lambda x: x + 1).apply
        trace = through_inductor(in_place, A, post_grad_custom_post_pass=apply, enable_auto_functionalized_v2=False)
        return trace.explain(search.__name__)

    miss = explained(in_place).misses[0]
    assert miss.cause == "pattern_lost_op" and "auto_functionalized(torch.ops.test_advice.norm_into" in str(miss)
    assert explained(functional).rewrote == 1
    assert applied(registered(in_place, [A]), torch.sin, A).explain("in_place").misses[0].cause == "pattern_lost_op"


def test_values_that_the_backward_pass_uses():
    def tanh_gate(x, y):
        return x * 2 * y.tanh()

    args = [tensor.clone().requires_grad_() for tensor in (A, B)]

    def explained(examples, trace):
        apply = registered(tanh_gate, examples, lambda x, y: (x + x) * y.tanh(), trace).apply
        return through_inductor(lambda x, y: tanh_gate(x, y).sin(), *args, joint_custom_post_pass=apply).explain(
            "tanh_gate"
        )

    miss = explained([A, B], fwd_only).misses[0]
    assert miss.cause == "extra_user" and "backward pass" in str(miss) and "joint_fwd_bwd" in str(miss)
    assert explained(args, joint_fwd_bwd).rewrote == 1


def test_patterns_that_run_only_with_freezing_and_an_exact_match_that_their_guard_refuses():
    model, x = nn.Sequential(nn.ConvTranspose2d(4, 4, 3), nn.ReLU()).eval(), torch.randn(3, 4, 8, 8)
    with torch.no_grad():
        unfrozen = through_inductor(model, x)
        dynamic, static = (through_inductor(model, x, dynamic=dynamic, freezing=True) for dynamic in (True, False))
    for name in ("convolution", "folded_op"):
        assert "freezing = True" in str(unfrozen.explain(name))
    first = dynamic.explain().misses[0]
    assert (first.pattern, first.cause) == ("convolution", "extra_check") and "has_free_symbols" in str(first)
    assert static.explain("convolution").rewrote == 1


def test_a_pattern_that_another_library_adds_to_the_freezing_passes(monkeypatch):
    from torch._inductor.fx_passes import freezing_patterns

    monkeypatch.setattr(freezing_patterns, "pass_patterns", [patterns := PatternMatcherPass()])
    fxlab.Pattern(torch.sin, torch.cos, [torch.ones(2)], name="prepack_sine").register(patterns)
    with fxlab.record() as trace:
        torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))
    assert "freezing = True" in str(trace.explain("prepack_sine"))
