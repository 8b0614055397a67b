"""An observer never changes or stops what it observes, whatever is wrong with the observer."""

import itertools
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from support.graphs import aten, double_negation, negated_twice, traced
from support.scheduling import compile_only, no_cpp_compiler
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch.fx.passes.graph_transform_observer import GraphTransformObserver
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.passes.infra.pass_manager import PassManager

import fxlab
from fxlab.graph._torch import inductor
from fxlab.graph._torch.config import changed_settings
from fxlab.graph._torch.scheduler import watch as scheduler_watch
from fxlab.graph._torch.watching import NEWEST_TESTED
from fxlab.graph.history import GraphState
from fxlab.recording.recorder import Recorder
from fxlab.recording.watchers import everything

X = torch.randn(4, 4)
pytestmark = pytest.mark.filterwarnings("always:With torch")


class Sine(torch.nn.Module):
    def forward(self, x):
        return x.sin()


def every_kind_of_pass():
    """Runs each kind once, and returns how often each ran and the code that came of them."""
    ran = []

    class Counted(PassBase):
        def call(self, gm):
            ran.append("class")
            return PassResult(gm, False)

    def managed(gm):
        ran.append("managed")
        return PassResult(gm, False)

    def compiler(gm, _):
        GraphTransformObserver(gm, "observed").apply_graph_pass(lambda _: ran.append("observed"))
        ran.append(double_negation().apply(gm))
        Counted()(gm)
        PassManager([managed])(gm)
        fx.replace_pattern(gm, lambda x: aten.exp.default(x), lambda x: aten.exp2.default(x))
        gm = fx.Transformer(gm).transform()
        gm.graph.eliminate_dead_code()
        ran.append(gm.code.count("neg") + 10 * gm.code.count("aten.exp2"))
        return gm

    result = torch.compile(lambda x: x.neg().neg().exp(), backend=aot_autograd(fw_compiler=compiler))(X)
    torch.testing.assert_close(result, X.exp2())
    torch.export.export(Sine(), (X,))
    with no_cpp_compiler():
        torch.compile(lambda x: x - x.mean(0, keepdim=True), backend=compile_only)(X)
    return ran


def recorded():
    with warnings.catch_warnings(record=True) as caught, fxlab.record() as trace:
        assert every_kind_of_pass() == ["observed", 1, "class", "managed", 10]
    assert not any(step.error for step in trace.steps)
    return trace, [str(each.message) for each in caught if each.category is fxlab.FxlabWarning]


def broken(watcher, when):
    def before(inner, *args, **kwargs):
        raise AttributeError("renamed")

    def after(inner, *args, **kwargs):
        inner(*args, **kwargs)
        raise AttributeError("renamed")

    def start(recorder, watch):
        if when == "binding":
            raise AttributeError("renamed")
        guarded = watch.guarded
        watch.guarded = lambda around: guarded(before if when == "before" else after)
        return watcher(recorder, watch)

    return start


# Two of them hook nothing that this compile calls, so they can only fail to bind.
CASES = [
    (what, when)
    for what in everything.WATCHERS
    for when in ("binding", "before", "after")
    if when == "binding" or not ("caches" in what or "PT2E" in what)
]


@pytest.mark.parametrize(("what", "when"), CASES)
def test_a_broken_watcher_drops_out_alone(what, when, monkeypatch):
    monkeypatch.setitem(everything.WATCHERS, what, broken(everything.WATCHERS[what], when))
    trace, messages = recorded()
    assert trace.unseen == (f"{what} (AttributeError: renamed)",) and what in repr(trace)
    assert len(messages) == 1 and what in messages[0]
    assert ("cancel" in trace.rewrite_counts()) == (what != everything.PATTERNS)
    assert what in ("Inductor's kernels", "the compiles that torch's caches answer") or len(trace.kernels())


@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [(Recorder, "meet", 2), (inductor, "whereabouts", 0), (GraphState, "record_of", 3), (GraphState, "refreshed", 9)],
)
def test_a_fault_in_what_the_watchers_share_stops_no_compile(owner, name, calls, monkeypatch):
    function, count = getattr(owner, name), itertools.count()
    monkeypatch.setattr(owner, name, lambda *args: function(*args) if next(count) < calls else 1 / 0)
    trace, messages = recorded()
    assert trace.unseen and len(messages) == 1


def test_a_passes_own_error_gets_through_a_watcher_that_fails_too(monkeypatch):
    gm = traced(negated_twice, X)

    def fail(_):
        monkeypatch.setattr(GraphState, "refreshed", lambda *_: 1 / 0)
        raise KeyError("the pass's own")

    with pytest.warns(fxlab.FxlabWarning), pytest.raises(KeyError, match="own"), fxlab.record():
        GraphTransformObserver(gm, "failing").apply_graph_pass(fail)


def test_what_was_not_seen_is_saved_and_qualifies_each_answer(monkeypatch, tmp_path):
    monkeypatch.setitem(everything.WATCHERS, everything.PATTERNS, broken(None, "binding"))
    loaded = fxlab.load(recorded()[0].save(tmp_path / "t"))
    assert everything.PATTERNS in loaded.unseen[0] and "Not all was seen" in loaded.explain().warnings[0]
    with pytest.raises(fxlab.FxlabError, match="Not all was seen"):
        loaded.explain("cancel")


@pytest.mark.usefixtures("reference_kernels")
@pytest.mark.parametrize("what", everything.PIPELINE_WATCHERS)
def test_a_lab_runs_what_its_switches_say_or_refuses(what, monkeypatch):
    monkeypatch.setitem(everything.PIPELINE_WATCHERS, what, broken(None, "binding"))
    marker = fxlab.Pattern(lambda x: x.sin(), lambda x: x.cos(), [X], name="marker")
    with pytest.warns(fxlab.FxlabWarning, match=what):
        lab = fxlab.explore(torch.sin, X, patterns=[marker])
        assert what in lab.trace.unseen[0] and torch.equal(lab(X), X.cos())
        if what == everything.PATTERNS:
            with pytest.raises(fxlab.FxlabError, match="cannot switch a pattern off"):
                lab.patterns["marker"] = False
        else:
            lab.patterns["marker"] = False
            assert torch.equal(lab(X), X.sin())


@pytest.mark.slow
def test_the_inductor_target_runs_and_invents_no_kernels(monkeypatch):
    monkeypatch.setattr(scheduler_watch, "ScheduleFacts", lambda *_: 1 / 0)
    lab = fxlab.explore(torch.sin, X, target="inductor")
    with pytest.warns(fxlab.FxlabWarning, match="Inductor's kernels"):
        torch.testing.assert_close(lab(X), X.sin())
        with pytest.raises(fxlab.FxlabError, match="could not see Inductor's kernels"):
            lab.kernels(seconds=0.01)
    assert lab.trace.unseen


WITHOUT_NAMES = """
import warnings, torch, torch._inductor.compile_fx, torch.export._trace, torch._inductor.codegen.cpp
del torch.export._trace._produce_aten_artifact, torch.export._trace.placeholder_naming_pass
del torch.fx.subgraph_rewriter._replace_pattern, torch._inductor.custom_graph_pass.CustomGraphModulePass
del torch._inductor.scheduler.WhyNoFuse, torch._inductor.codegen.cpp.KernelGroup
del torch._functorch._aot_autograd.graph_compile.collect_bw_donated_buffer_idxs
torch.__version__ = "{}.{}.0.dev20270101+cpu"
import fxlab
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        lab = fxlab.explore(lambda x: x * 2.0 + x.sin(), torch.ones(4))
        assert lab.trace.rewrite_counts() == dict(mul_add=1) and not lab.trace.unseen
    with fxlab.record() as trace:
        torch.compile(lambda x: x.cos(), backend="aot_eager")(torch.ones(4))
assert trace.steps and len(trace.unseen) == 4, trace.unseen
newer, unseen = (str(each.message) for each in caught if each.category is fxlab.FxlabWarning)
assert "is tested up to" in newer and "torch.export" in unseen
assert not [each for each in caught if each.category is FutureWarning and "fxlab" in each.filename]
"""


@pytest.mark.slow
def test_a_newer_torch_that_lacks_some_names_is_said_once_and_costs_only_their_watchers():
    major, minor = NEWEST_TESTED
    subprocess.run([sys.executable, "-c", WITHOUT_NAMES.format(major, minor + 1)], check=True)


ONE_LINE = """
import sys, torch, fxlab
fxlab.explore(torch.sin, torch.ones(4))
loaded = {name.rpartition(".")[2] for name in sys.modules if name.startswith("fxlab.recording.watchers.")}
assert loaded == {"everything", "observer", "pattern_matcher"}, loaded
assert not {"fxlab.graph._torch.scheduler", "fxlab.explain.kernels"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_fxlabs_own_pipeline_imports_only_the_watchers_that_it_uses():
    subprocess.run([sys.executable, "-c", ONE_LINE], check=True)


def test_reading_inductors_settings_warns_of_no_deprecated_one(recwarn):
    for entry in torch._inductor.config._config.values():
        entry._deprecation_warned = False
    with torch._inductor.config.patch(max_fusion_size=3):
        assert changed_settings()["max_fusion_size"] == "3"
    assert not recwarn.list


def test_overlapping_threads_collect_their_own_code_and_leave_no_hook():
    code, (mine, others) = CompiledFxGraph.post_compile.__code__, ([], [])
    entered, compiled = threading.Event(), threading.Event()

    def other():
        with inductor.collecting_code(others):
            entered.set()
            compiled.wait(120)

    thread = threading.Thread(target=other)
    with inductor.collecting_code(mine), no_cpp_compiler():
        thread.start()
        entered.wait(120)
        torch.compile(lambda x: x.cos() + 3, backend=compile_only)(X)
    compiled.set()
    thread.join()
    assert len(mine) == 1 and "cos" in mine[0] and not others
    assert CompiledFxGraph.post_compile.__code__ is code and GraphLowering.save_output_code is None
