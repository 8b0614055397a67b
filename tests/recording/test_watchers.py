"""Passes that never enter a GraphTransformObserver."""

import copy
import functools
import inspect
import operator
import sys
import threading

import pytest
import torch
from support.graphs import assert_continuous, aten, double_negation, negated_twice, traced
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.custom_graph_pass import CustomGraphModulePass, CustomGraphPass
from torch._inductor.pattern_matcher import (
    Arg,
    CallFunction,
    PatternMatcherPass,
    fwd_only,
    register_graph_pattern,
    register_replacement,
)
from torch.fx.passes import pass_manager as plain
from torch.fx.passes.graph_transform_observer import GraphTransformObserver
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.passes.infra.pass_manager import PassManager, pass_result_wrapper
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher

import fxlab

X = torch.randn(4, 4)


def swap(graph, old, new):
    for node in graph.find_nodes(op="call_function", target=old):
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.call_function(new, node.args), propagate_meta=True)
        graph.erase_node(node)


def sin_to_tan(gm):
    swap(gm.graph, aten.sin.default, aten.tan.default)
    return gm


def cos_to_exp_in_a_copy(gm):
    gm = copy.deepcopy(gm)
    swap(gm.graph, aten.cos.default, aten.exp.default)
    return gm


class DropNeg(PassBase):
    def call(self, gm):
        swap(gm.graph, aten.neg.default, aten.abs.default)
        return PassResult(gm, True)


def changes(trace):
    return [step.name for step in trace.steps if step.changed]


def ops(gm):
    return [node.target.__name__.partition(".")[0] for node in gm.graph.nodes if node.op == "call_function"]


MANAGERS = {
    "infra": lambda: PassManager([*map(pass_result_wrapper, (cos_to_exp_in_a_copy, sin_to_tan)), DropNeg()]),
    "plain": lambda: plain.PassManager([cos_to_exp_in_a_copy, functools.partial(sin_to_tan), DropNeg()]),
}


@pytest.mark.parametrize("kind", MANAGERS)
def test_each_pass_of_a_manager_is_a_step_of_one_graph_with_a_switch(kind):
    manager, gms = MANAGERS[kind](), [traced(negated_twice, X) for _ in range(2)]
    with fxlab.record() as trace:
        manager(gms[0])
    assert changes(trace) == ["cos_to_exp_in_a_copy", "sin_to_tan", "DropNeg"] and len(trace.final_graphs()) == 1
    assert not any(step.retraced for step in trace.steps)
    assert_continuous(trace)
    with fxlab.record(disable=["cos_to_exp_in_a_copy", "DropNeg"]):
        assert ops(manager(gms[1]).graph_module) == ["tan", "neg", "neg", "cos"]


def test_a_manager_with_a_loop_of_its_own_and_values_that_are_no_graphs():
    class WithSettings(plain.PassManager):
        def __call__(self, gm, settings):
            return functools.reduce(lambda gm, each: each(gm, settings), self.passes, gm)

    def lower(gm, settings):
        return sin_to_tan(gm)

    gm = traced(negated_twice, X)
    with fxlab.record() as trace:
        WithSettings([lower])(gm, {})
        assert plain.PassManager([operator.neg, lambda number: number + 1])(3) == -2
    assert [step.name for step in trace.steps] == ["lower"]


def test_a_retraced_module_knows_where_its_nodes_came_from():
    class SplitSin(fx.Transformer):
        def call_function(self, target, args, kwargs):
            return args[0].cos().neg() if target is aten.sin.default else super().call_function(target, args, kwargs)

    def retrace(gm):
        return SplitSin(gm).transform()

    gm = traced(lambda x: x.sin().cos(), X)
    with fxlab.record(passes=[retrace]) as trace:
        retrace(gm)
    (step,) = trace.steps
    assert step.retraced and [node.origins for node in step.after.nodes[1:-1]] == [("sin",), ("sin",), ("cos",)]


def test_aot_autograd_says_which_node_each_came_from():
    backend = aot_autograd(
        fw_compiler=lambda gm, _: gm, decompositions=torch._decomp.get_decompositions([aten._softmax])
    )
    with fxlab.record() as trace:
        torch.compile(lambda x: (x + 1).softmax(-1), backend=backend)(X)
    (step,) = trace.steps
    assert [node.label for node in step.after.nodes if node.origins == ("softmax",)] == [
        "amax",
        "sub",
        "exp",
        "sum",
        "div",
    ]


def serving_compiler():
    """Built as vLLM's is: a manager in one hook, a class for each pass, and search functions called `pattern`."""

    class DoubleNegPattern:
        def register(self, patterns):
            def pattern(x):
                return x.neg().neg()

            register_replacement(pattern, lambda x: x.clone(), [X], fwd_only, patterns)

    class Fusions(CustomGraphPass):
        def __init__(self, name, *patterns):
            self.patterns = PatternMatcherPass(pass_name=name)
            for each in patterns:
                each.register(self.patterns)

        def __call__(self, graph):
            self.patterns.apply(graph)

        def uuid(self):
            return None

    class NoLayers(Fusions):
        def __call__(self, graph):
            super().__call__(graph)

    class Manager(CustomGraphModulePass):
        def __call__(self, gm):
            for each in passes:
                each(gm.graph)

        def uuid(self):
            return None

    passes = [Fusions("fusions", DoubleNegPattern()), NoLayers("empty")]

    def compiler(gm, _):
        GraphTransformObserver(gm, "post_grad_custom_post_pass").apply_gm_pass(Manager())
        gm.recompile()
        return gm

    return aot_autograd(fw_compiler=compiler)


def test_pass_classes_nest_and_fusions_take_their_classs_name():
    with fxlab.record() as trace:  # the classes are defined inside, as under `fxlab record`
        torch.compile(negated_twice, backend=serving_compiler())(X)
    hook = "post_grad_custom_post_pass"
    assert [(*step.within, step.name) for step in trace.steps[1:]] == [
        (hook, "Manager", "Fusions", "fusions"),
        (hook, "Manager", "Fusions"),
        (hook, "Manager", "NoLayers", "empty"),
        (hook, "Manager", "NoLayers"),
        (hook, "Manager"),
        (hook,),
    ]
    assert trace.rewrite_counts() == {"DoubleNegPattern": 1}
    assert_continuous(trace)


@pytest.mark.parametrize("name", ["DoubleNegPattern", "pattern", "Fusions", "fusions", "Manager"])
def test_what_disable_takes_explain_takes(name):
    backend = serving_compiler()
    with fxlab.record(disable=[name]) as trace:
        torch.compile(negated_twice, backend=backend)(X)
    assert not trace.rewrite_counts()
    assert trace.explain(name).misses[0].cause == "not_run" and "switched off" in str(trace.explain(name))


def test_a_lab_has_switches_for_classes_and_for_named_functions():
    lab = fxlab.explore(negated_twice, X, backend=serving_compiler())
    assert lab.explain("Fusions").rewrote == 1 and "never registered" in str(lab.explain("rotate_then_store"))
    assert "no patterns" in str(lab.explain("empty"))
    lab.passes["Fusions"] = False
    assert not lab.trace.rewrite_counts()
    backend = aot_autograd(fw_compiler=lambda gm, _: fx.GraphModule(gm, sin_to_tan(gm).graph))
    lab = fxlab.explore(negated_twice, X, backend=backend, passes=[sin_to_tan])
    assert lab.verify().culprit == "sin_to_tan"
    lab.passes["sin_to_tan"] = False
    assert lab.verify().ok


@pytest.mark.parametrize("named", [sin_to_tan, f"{__name__}.sin_to_tan", f"{__name__}:sin_to_tan"])
def test_a_named_pass_is_seen_through_a_reference_that_was_taken_before(named):
    held, gm = [sin_to_tan], traced(negated_twice, X)
    with fxlab.record(passes=[named]) as trace:
        assert str(inspect.signature(held[0])) == "(gm)"
        held[0](gm)
    assert changes(trace) == ["sin_to_tan"] and "own search" in str(trace.explain("sin_to_tan"))


@pytest.mark.parametrize(("named", "message"), [("no.such.module", "cannot be imported"), (len, "no function written")])
def test_a_pass_that_cannot_be_watched_is_an_error(named, message):
    with pytest.raises(fxlab.FxlabError, match=message), fxlab.record(passes=[named]):
        pass


def test_a_change_that_no_pass_owns_is_named_after_its_function():
    def tan_to_cos(gm):
        for node in gm.graph.find_nodes(op="call_function", target=aten.tan.default):
            with gm.graph.inserting_before(node):
                node.replace_all_uses_with(gm.graph.call_function(aten.cos.default, node.args))
            gm.graph.erase_node(node)
        gm.recompile()

    def compiler(gm, _):
        tan_to_cos(gm)
        next(iter(gm.graph.find_nodes(op="call_function", target=aten.exp.default))).target = aten.log.default
        return gm

    with fxlab.record() as trace:
        torch.compile(lambda x: x.tan().exp(), backend=aot_autograd(fw_compiler=compiler))(X)
    assert changes(trace) == ["aot_autograd", "tan_to_cos", "(between passes)"] and not trace.switches


def gate(x):
    return torch.mul(x, torch.sigmoid(x))


def silu(x):
    return torch.nn.functional.silu(x)


def test_replace_pattern_has_rewrites_and_a_switch():
    gms = [fx.symbolic_trace(lambda x: gate(gate(x)) + 1) for _ in range(2)]
    with fxlab.record() as trace:
        fx.replace_pattern(gms[0], gate, silu)
    (step,) = trace.steps
    assert [[node.label for node in (*r.removed, *r.added)] for r in step.rewrites] == [["sigmoid", "mul", "silu"]] * 2
    assert trace.rewrite_counts() == {"gate": 2} and not trace.explain("gate").misses
    with fxlab.record(disable=["gate"]):
        assert fx.replace_pattern(gms[1], gate, silu) == []


def shared_sigmoid(x):
    inner = torch.sigmoid(x)
    return torch.mul(x, inner) + inner


@pytest.mark.parametrize(
    ("model", "filters", "cause"),
    [
        (lambda x: torch.mul(torch.sigmoid(x), x), [], "operand_order"),
        (lambda x: torch.mul(x, torch.tanh(x)), [], "different_op"),
        (shared_sigmoid, [], "extra_user"),
        (gate, [lambda *_: False], "extra_check"),
    ],
)
def test_a_miss_of_replace_pattern_has_its_cause_and_a_trial(model, filters, cause):
    gm = fx.symbolic_trace(model)
    with fxlab.record() as trace:
        assert not fx.subgraph_rewriter.replace_pattern_with_filters(gm, gate, silu, filters)
    miss = trace.explain("gate").misses[0]
    assert (miss.cause, miss.verified) == (cause, True)


def test_a_torch_level_pattern_on_an_exported_graph_is_at_the_wrong_level():
    class Gate(nn.Module):
        def forward(self, x):
            return gate(x)

    with fxlab.record() as trace:
        fx.replace_pattern(torch.export.export(Gate(), (X,)).module(), gate, silu)
    assert trace.explain("gate").misses[0].cause == "wrong_level" and len(trace.final_graphs()) == 1


def test_a_search_is_a_step_and_its_finds_are_no_misses():
    gm, matcher = fx.symbolic_trace(lambda x: gate(x + 1)), SubgraphMatcher(fx.symbolic_trace(gate).graph)
    with fxlab.record() as trace:
        matcher.match(gm.graph)
    assert trace.matches().iloc[0].tolist()[:4] == ["gate", "SubgraphMatcher", 1, 0]
    assert str(trace.explain("gate")).startswith("gate found 1 site")


def test_a_literal_that_was_not_compared_is_warned_of():
    gm = fx.symbolic_trace(lambda x: torch.add(x, 3))
    with fxlab.record() as trace:
        fx.subgraph_rewriter.replace_pattern_with_filters(
            gm, lambda x: torch.add(x, 1), lambda x: torch.sub(x, -1), ignore_literals=True
        )
    assert "is 3 where the pattern has 1" in trace.steps[0].rewrites[0].warning in trace.explain().warnings


def test_a_pattern_that_lost_a_call_and_still_rewrote_is_warned_of():
    def counted_sine(x):
        x.clone().add_(1)
        return x.sin()

    patterns, gm = PatternMatcherPass(), traced(torch.sin, X)
    register_replacement(
        counted_sine, lambda x: x.cos(), [X], functools.partial(fwd_only, run_functional_passes=False), patterns
    )
    with fxlab.record() as trace:
        assert patterns.apply(gm)
    assert "calls add_" in trace.explain().warnings[0]


def conv_net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, eps=0.1), nn.ReLU()), (torch.randn(2, 3, 8, 8),)


@pytest.mark.parametrize("strict", [False, True])
def test_export_and_its_decompositions_are_one_graph(strict):
    with fxlab.record() as trace:
        torch.export.export(*conv_net(), strict=strict).run_decompositions()
    names = [step.name for step in trace.steps]
    assert names[0] == "export" and names[-1] == "run_decompositions" and "placeholder_naming_pass" in names
    traced_from = {node.label: node.origins for node in trace.steps[-1].after.nodes}
    assert traced_from["convolution"] == ("conv2d",) and len(trace.final_graphs()) == 1
    assert_continuous(trace)


@pytest.mark.slow
def test_torchaos_quantisation_is_recorded_step_by_step_without_its_patterns():
    pt2e = pytest.importorskip("torchao.quantization.pt2e")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    model, args = conv_net()
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    with fxlab.record() as trace:
        prepared = prepare_qat_pt2e(torch.export.export(model, args).module(), quantizer)
        prepared(*args)
        convert_pt2e(prepared)
    assert len(trace.final_graphs()) == 1 and "own search" in str(trace.explain("annotate"))
    assert {"prepare_qat_pt2e", "convert_pt2e", "DuplicateDQPass"} <= {step.name for step in trace.steps}
    assert {"prepare", "_convert_to_reference_decomposed_fx", "constant_fold"} <= set(changes(trace))
    assert_continuous(trace)
    with fxlab.record() as trace:
        pt2e.move_exported_model_to_eval(torch.export.export(model, args).module())
    (step,) = [step for step in trace.steps if step.rewrites]
    assert "0.1, 0.1" in step.before.code and "0.1, 1e-05" in step.after.code
    assert "eps is 0.1" in step.rewrites[0].warning and len(trace.final_graphs()) == 1


@pytest.mark.slow
def test_a_quantisers_own_search_is_not_passed_off_as_explained():
    pytest.importorskip("torchao")
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import Quantizer

    class FindsNothing(Quantizer):
        def annotate(self, gm):
            return gm

        def validate(self, gm):
            pass

    with fxlab.record() as trace:
        prepare_qat_pt2e(torch.export.export(*conv_net()).module(), FindsNothing())
    for name in (None, "prepare_qat_pt2e"):
        assert "annotate" in str(trace.explain(name)) and "quantiser's own search" in str(trace.explain(name))


def test_a_recording_that_sees_nothing_says_so():
    with pytest.warns(fxlab.FxlabWarning, match=r"No step was recorded.*passes="), fxlab.record():
        sin_to_tan(traced(negated_twice, X))


def test_nothing_stays_hooked():
    def marks():
        functions = (sin_to_tan, PassBase.__call__, PatternMatcherPass.apply, fx.Graph.erase_node, PassManager.__call__)
        classes = (PassBase, CustomGraphPass, PassManager)
        return [(f.__code__, dict(vars(f))) for f in functions], [set(vars(c)) for c in classes], list(sys.meta_path)

    gm = traced(negated_twice, X)
    before = marks()
    with fxlab.record(passes=[sin_to_tan]), fxlab.record():
        MANAGERS["infra"]()(gm)
        assert marks() != before
    assert marks() == before


def test_two_threads_in_one_matcher_leave_it_as_it_was():
    patterns, fired, both_inside = PatternMatcherPass(), [], threading.Barrier(2)
    register_graph_pattern(CallFunction(aten.sin.default, Arg()), pass_dict=patterns)(lambda *_: fired.append(1))

    @register_graph_pattern(CallFunction(aten.exp.default, Arg()), pass_dict=patterns)
    def wait(match, x):
        both_inside.wait(30)

    threads = [threading.Thread(target=patterns.apply, args=(traced(lambda x: x.sin().exp(), X),)) for _ in range(2)]
    with fxlab.record(disable=["<lambda>"]) as trace:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(trace.steps) == 2 and not fired
    patterns.apply(traced(torch.sin, X))
    assert fired


def test_a_handler_that_raises_is_named_with_its_site():
    patterns, gm = double_negation(), traced(negated_twice, X)

    @register_graph_pattern(CallFunction(aten.cos.default, Arg()), pass_dict=patterns)
    def broken(match, x):
        raise ValueError("no")

    with pytest.raises(ValueError, match="the pattern broken, at cos"), fxlab.record() as trace:
        patterns.apply(gm)
    assert trace.steps[0].error == "In the pattern broken, at cos: ValueError: no"


def test_graphs_know_their_function_break_and_recompile_and_nodes_their_frames():
    def helper(x):
        return x.sin()

    def model(x):
        x = helper(x) + helper(x)
        torch._dynamo.graph_break()
        return x.cos()

    with fxlab.record() as trace:
        compiled = torch.compile(model, backend="eager", dynamic=False)
        compiled(X), compiled(X[:2])
    first, second, again, _ = trace.graphs
    line = model.__code__.co_firstlineno
    assert first.function.endswith("model") and first.source.endswith(f":{line}") and not first.recompile
    assert "graph_break" in first.graph_break and first.break_source == second.source and "size" in again.recompile
    sin = trace.steps[0].before.nodes[1]
    assert [frame.rpartition(":")[2] for frame in sin.stack] == [f"{line + 1} in model", f"{line - 2} in helper"]


def test_a_deleted_working_folder_does_no_harm(tmp_path, monkeypatch):
    torch.compile(lambda x: x.cos(), backend="eager")(X)
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with fxlab.record() as trace:
        torch.compile(lambda x: x.sin(), backend="eager")(X)
    assert "sin" in trace.steps[0].after.code
