import pytest
import torch
from support.graphs import assert_continuous, aten, double_negation, negated_twice, traced
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.output_graph import OutputGraph
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import CallFunction, KeywordArg, PatternMatcherPass, register_graph_pattern
from torch._inductor.utils import run_and_get_code
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

import fxlab

X = torch.randn(4, 4)


def backend_applying(patterns):
    def compiler(gm, _):
        patterns.apply(gm)
        gm.recompile()
        return make_boxed_func(gm.forward)

    return aot_autograd(fw_compiler=compiler)


def test_a_rewrite_has_its_name_source_and_nodes():
    gm = traced(negated_twice, X)
    with fxlab.record() as trace:
        double_negation().apply(gm)
    (step,) = trace.steps
    (rewrite,) = step.rewrites
    assert (step.name, step.changed, rewrite.pattern) == ("simplify", True, "cancel")
    assert rewrite.source.startswith("tests/support/graphs.py:")
    assert [node.target for node in rewrite.removed] == ["aten.neg.default"] * 2
    assert rewrite.added == ()
    assert "cos: f32[4,4] = aten.cos.default(sin)" in step.after.code


@pytest.mark.parametrize("edit", ["nothing", "add and erase", "assign args", "assign target"])
def test_only_a_handler_that_changes_the_graph_rewrites(edit):
    patterns = PatternMatcherPass()

    @register_graph_pattern(CallFunction(aten.cos.default, KeywordArg("x")), pass_dict=patterns)
    def handler(match, x):
        node = match.output_node()
        if edit == "add and erase":
            match.graph.erase_node(match.graph.call_function(aten.sin.default, (x,)))
        elif edit == "assign args":
            node.args = x.args
        elif edit == "assign target":
            node.target = aten.tan.default

    gm = traced(negated_twice, X)
    with fxlab.record() as trace:
        patterns.apply(gm)
    row = trace.matches().iloc[0]
    assert (row.pattern, row.matched, row.rewrote) == ("handler", 1, int(edit.startswith("assign")))


def test_apply_bound_before_recording_is_seen_and_can_be_disabled():
    apply, gm = double_negation().apply, traced(negated_twice, X)
    with fxlab.record(disable=["cancel"]):
        assert apply(gm) == 0
    with fxlab.record() as trace:
        assert apply(gm) == 1
    assert trace.rewrite_counts() == {"cancel": 1}


def test_changes_between_passes_reorders_and_nested_passes_are_steps():
    gm = traced(lambda x: (x.sin() + x.cos(), negated_twice(x)), X)
    sin, cos = list(gm.graph.nodes)[1:3]
    with fxlab.record() as trace:
        GraphTransformObserver(gm, "reorder").apply_graph_pass(lambda _: sin.prepend(cos))
        cos.target = aten.tan.default
        with GraphTransformObserver(gm, "manager"):
            GraphTransformObserver(gm, "inner").apply_graph_pass(double_negation().apply)
            sin.target = aten.exp.default
    assert [(s.name, s.changed) for s in trace.steps] == [
        ("reorder", True),
        ("(between passes)", True),
        ("inner", True),
        ("manager", True),
    ]
    assert trace.steps[0].before.op_counts() == trace.steps[0].after.op_counts()
    assert_continuous(trace)


def test_a_step_that_changes_nothing_shares_its_snapshot():
    gm = traced(negated_twice, X)
    with fxlab.record() as trace:
        for name in "abc":
            GraphTransformObserver(gm, name).apply_graph_pass(lambda graph: None)
    assert len({id(snapshot) for step in trace.steps for snapshot in (step.before, step.after)}) == 1


@pytest.mark.parametrize("name", ["cancel", "simplify", "graphs.cancel", "custom:cancel", "canc*"])
def test_disable_takes_bare_qualified_and_glob_names(name):
    gm = traced(negated_twice, X)
    with fxlab.record(disable=[name]):
        assert double_negation().apply(gm) == 0


def test_disabling_a_with_block_undoes_it():
    gm = traced(negated_twice, X)
    with fxlab.record(disable=["mine"]) as trace, GraphTransformObserver(gm, "mine"):
        list(gm.graph.nodes)[1].target = aten.exp.default
        gm.recompile()
    assert trace.steps[0].skipped and not trace.steps[0].changed
    torch.testing.assert_close(gm(X), negated_twice(X))


def test_undoing_a_with_block_puts_the_modules_back():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    gm = torch.fx.symbolic_trace(model)
    with fxlab.record(disable=["mine"]), GraphTransformObserver(gm, "mine"):
        setattr(gm, "0", torch.nn.Identity())
        delattr(gm, "1")
        list(gm.graph.nodes)[2].target = "0"
    torch.testing.assert_close(gm(X), model(X))


def test_a_pattern_that_a_handler_registers_is_kept():
    patterns = PatternMatcherPass()

    @register_graph_pattern(CallFunction(aten.neg.default, KeywordArg("x")), pass_dict=patterns)
    def first(match, x):
        register_graph_pattern(CallFunction(aten.cos.default, KeywordArg("x")), pass_dict=patterns)(lambda m, x: None)

    with fxlab.record():
        patterns.apply(traced(lambda t: -t.cos(), X))
    assert sum(map(len, patterns.patterns.values())) == 2


def test_an_unknown_name_in_disable_suggests_the_nearest_and_keeps_the_trace():
    gm = traced(negated_twice, X)
    with pytest.raises(fxlab.FxlabError, match="Did you mean 'cancel'"), fxlab.record(disable=["cancle"]) as trace:
        double_negation().apply(gm)
    assert trace.rewrite_counts() == {"cancel": 1}


def test_a_failing_pass_keeps_the_trace_and_everything_is_restored():
    def state():
        classes = (GraphTransformObserver, PatternMatcherPass, OutputGraph)
        return (
            [dict(vars(owner)) for owner in classes],
            inductor_config.fx_graph_cache,
            functorch_config.enable_autograd_cache,
        )

    before, gm, patterns = state(), traced(negated_twice, X), double_negation()
    table = patterns.patterns
    with pytest.raises(ZeroDivisionError), fxlab.record() as trace:
        patterns.apply(gm)
        GraphTransformObserver(gm, "broken").apply_graph_pass(lambda _: 1 / 0)
    assert [(step.name, step.error) for step in trace.steps] == [
        ("simplify", ""),
        ("broken", "ZeroDivisionError: division by zero"),
    ]
    assert "broken failed" in trace._repr_mimebundle_()["image/svg+xml"]
    assert state() == before and patterns.patterns is table


def test_graph_breaks_and_both_directions_stay_apart_and_a_warm_model_is_seen():
    def model(x):
        x = negated_twice(x)
        torch._dynamo.graph_break()
        return negated_twice(x)

    compiled, x = torch.compile(model, backend=backend_applying(double_negation())), X.clone().requires_grad_()
    compiled(x)
    with fxlab.record() as trace:
        compiled(x).sum().backward()
    assert {f"graph {n} {part}" for n in "01" for part in ("forward", "backward")} <= trace.final_graphs().keys()
    assert_continuous(trace)


def test_module_paths_read_as_in_named_modules_after_a_graph_break():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

        def forward(self, x):
            x = self.first(x)
            torch._dynamo.graph_break()
            return self.second(x)

    model = torch.nn.Sequential(torch.nn.ModuleDict({"block": Block()})["block"], torch.nn.ReLU())
    with fxlab.record() as trace:
        torch.compile(model, backend="eager")(X)
    modules = {
        node.module for graph in trace.final_graphs().values() for node in graph.nodes if "linear" in node.target
    }
    assert modules == {"0.first", "0.second"}


def test_nested_recordings_both_see_the_rewrite():
    gm = traced(negated_twice, X)
    with fxlab.record() as outer, fxlab.record() as inner:
        double_negation().apply(gm)
    assert outer.rewrite_counts() == inner.rewrite_counts() == {"cancel": 1}


@pytest.mark.slow
def test_stock_inductor_is_seen_in_all_stages_with_warm_caches_and_produces_the_same_code():
    def attention(q, k, v):
        return (q @ k.transpose(-2, -1) / 4.0).softmax(-1) @ v

    def code():
        return run_and_get_code(torch.compile(attention), *inputs)[1][0].partition("def call")[2]

    inputs = torch.randn(3, 2, 2, 8, 16).unbind()
    plain = code()
    assert "scaled_dot_product" in plain
    with fxlab.record() as trace:
        assert code() == plain
    assert {step.stage for step in trace.steps} == {"pre-grad", "joint", "post-grad"}
    assert len(trace.final_graphs()) == 1 and "pattern_matcher" not in {
        s.name for s in trace.steps if s.stage == "post-grad"
    }
    assert any(name.startswith("_sfdp_pattern") for name in trace.rewrite_counts())
    assert_continuous(trace)
    with fxlab.record(disable=["_sfdp_*"]):
        assert "scaled_dot_product" not in code()
    assert code() == plain


@pytest.mark.slow
def test_no_cache_keeps_code_built_with_something_disabled():
    patterns = PatternMatcherPass()

    @register_graph_pattern(CallFunction(aten.sinh.default, KeywordArg("x")), pass_dict=patterns)
    def to_cosh(match, x):
        match.replace_by_example(torch.cosh, [x])

    class Cacheable(CustomGraphPass):
        def __call__(self, graph):
            patterns.apply(graph)

        def uuid(self):
            return "to_cosh"

    compiled = torch.compile(
        lambda x: x.sinh(), options={"post_grad_custom_post_pass": Cacheable(), "fx_graph_cache": True}
    )
    for _ in range(2):
        with fxlab.record(disable=["to_cosh"]):
            torch.testing.assert_close(compiled(X), X.sinh())
        torch.testing.assert_close(compiled(X), X.cosh())
