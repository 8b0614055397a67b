import math

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from support.graphs import aten
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.pattern_matcher import PatternMatcherPass

import fxlab
from fxlab import examples
from fxlab.measure import timing
from fxlab.patterns.library import LIBRARY

pytestmark = pytest.mark.usefixtures("reference_kernels")
X = torch.randn(16, 16)


def small_llama(dtype=torch.float32, **options):
    model, args = examples.llama(length=12, width=32, device="cpu")
    return fxlab.explore(model.to(dtype), args, **options)


def test_benchmark_has_its_table_and_chart():
    result = small_llama().benchmark(seconds=0.02, against=["aten"])
    table = result.table
    assert list(table.index) == ["eager", "fxlab", "aten"] and result.device.startswith("cpu")
    assert (table.speedup_low <= table.speedup).all() and (table.speedup <= table.speedup_high).all()
    assert table.speedup["fxlab"] == pytest.approx(table.median_ms["eager"] / table.median_ms["fxlab"])
    assert table.max_abs_error.max() < 1e-5 and table.ops["fxlab"] < table.ops["eager"] and table.peak_mb.min() > 0
    assert isinstance(result.plot(), Figure) and result.plot()._repr_png_().startswith(b"\x89PNG")


def test_timings_stay_with_their_switches():
    lab = small_llama()
    lab.benchmark(seconds=0.01)
    lab.patterns["rope"] = False
    lab.benchmark(seconds=0.01)
    assert lab.timings.loc["fxlab", ["off", "stale"]].values.tolist() == [["freeze", True], ["freeze, rope", False]]
    lab.patterns["rope"] = True
    assert lab.timings.loc["fxlab"].stale.tolist() == [False, True]


def test_a_sweep_is_drawn_against_size():
    result = fxlab.explore(torch.sin, X).benchmark(seconds=0.01, sweep=[X[:2], X[:8]])
    assert result.table.loc["fxlab"]["size"].tolist() == [32, 128]
    assert list(result.plot().axes[0].lines[0].get_xdata()) == [32, 128]


def test_ablate_tells_gain_from_loss_from_nothing(monkeypatch):
    eye = [torch.ones(2, 2)]
    patterns = [
        fxlab.Pattern(lambda x: (x @ x).sum(0), lambda x: (x.sum(0)[:, None] * x).sum(0), eye, name="gain"),
        fxlab.Pattern(lambda x: x.tanh().sum(1), lambda x: (x.tanh() @ torch.ones_like(x))[:, 0], eye, name="loss"),
        fxlab.Pattern(lambda x: x.neg().abs(), lambda x: x.abs(), eye, name="nothing"),
        "gelu",
    ]
    lab = fxlab.explore(lambda x: ((x @ x).sum(0), x.tanh().sum(1), x.neg().abs()), X, patterns=patterns)
    real_call = lab._compiler.compile

    def runner(settings, *args):
        made = real_call(settings, *args)
        products = sum(h.state.snapshot.op_counts()["aten.mm.default"] for h in lab._compiler.histories(settings))
        call = made.call
        made.call = lambda *inputs: (spent.append(1 + products), call(*inputs))[1]
        return made

    spent = []
    monkeypatch.setattr(lab._compiler, "compile", runner)
    monkeypatch.setattr(timing, "timer_for", lambda device: lambda run: (run(), spent[-1])[1])
    result = lab.ablate()
    assert result.table.effect.to_dict() == {"gain": "faster", "nothing": "no measurable effect", "loss": "slower"}
    assert result.table.speedup.tolist() == [1.5, 1, 0.5] and all(lab.patterns.values()) and result.plot().axes


@pytest.mark.parametrize("method", ["benchmark", "ablate"])
def test_an_interrupt_leaves_switches_and_inputs_as_they_were(method, monkeypatch):
    def interrupted(run):
        run()
        raise KeyboardInterrupt

    x = X.clone()
    lab = fxlab.explore(lambda x: F.silu(x.add_(1)) * x, x)
    monkeypatch.setattr(timing, "timer_for", lambda device: interrupted)
    with pytest.raises(KeyboardInterrupt):
        getattr(lab, method)()
    assert all(lab.patterns.values()) and torch.equal(x, X) and not lab.trace.measurements


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_verify_names_a_wrong_pattern_among_the_built_in_ones(dtype):
    assert small_llama(dtype).verify().ok
    ones = [torch.ones(2, 2, dtype=dtype)] * 2
    wrong = fxlab.Pattern(lambda a, b: F.silu(a) * b, lambda a, b: F.relu(a) * b, ones, name="planted")
    lab = small_llama(dtype, patterns=[wrong, *(rule.name for rule in LIBRARY)])
    result = lab.verify()
    assert (result.ok, result.culprit) == (False, "planted") and "layers.0.mlp" in str(result)
    assert result.node in result.site.added  # of two wrong sites, both sentences name the same
    assert "silu" in [node.label for node in result.site.removed]
    timed = lab.benchmark(seconds=0.01)
    assert (
        not timed.table.correct["fxlab"]
        and "WRONG" in repr(timed)
        and "WRONG" in timed.plot().axes[0].get_title("left")
    )


def appending(op, *args):
    def planted(gm):
        output = gm.graph.output_node()
        with gm.graph.inserting_before(output):
            source = next(iter(gm.graph.nodes)) if op is aten.add_.Tensor else output.args[0][0]
            node = gm.graph.call_function(op, (source, *args))
        if op is not aten.add_.Tensor:
            output.args = ((node,),)

    return fxlab.Pipeline.default().insert_after("cse", planted)


@pytest.mark.parametrize(
    ("pipeline", "problem"),
    [
        (appending(aten.mul.Tensor, 1.001), "rounding"),
        (appending(aten.mul.Tensor, math.nan), "NaN"),
        (appending(aten.div.Tensor, 0.0), "infinity"),
        (appending(torch.ops.prims.convert_element_type.default, torch.float64), "dtype"),
        (appending(aten.unsqueeze.default, 0), "shape"),
        (appending(aten.add_.Tensor, 1.0), "rounding"),
    ],
)
def test_verify_names_a_wrong_pass(pipeline, problem):
    x = X.clone()
    result = fxlab.explore(lambda x: F.silu(x) * x.cos(), x, pipeline=pipeline).verify()
    assert result.culprit == "planted" and problem in result.table.problem.iloc[0] and torch.equal(x, X)


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
def test_masked_values_hide_no_fault(fill):
    wrong = fxlab.Pattern(lambda x: x.sin(), lambda x: x.cos(), [X], name="wrong")
    assert fxlab.explore(lambda x: x.sin() + (x > 0) * fill, X, patterns=[wrong]).verify().culprit == "wrong"


def test_rounding_random_ops_and_nan_raise_no_alarm():
    # The rewrite is exact, and eager loses most of its digits.
    exact = fxlab.Pattern(lambda x: x + 4096.0 - 4096.0, lambda x: x.neg().neg(), [X], name="exact")
    result = fxlab.explore(lambda x: (x + 4096.0 - 4096.0).sin(), X, patterns=[exact]).verify()
    assert result.ok and result.table.max_abs_error.max() > 1e-4
    assert fxlab.explore(lambda x: (F.dropout(F.silu(x) * x, 0.5), x.log(), x / 0), X).verify().ok


def test_verify_finds_the_pattern_at_fault_in_another_backend():
    patterns = PatternMatcherPass()
    fxlab.Pattern(lambda x: x.neg().abs(), lambda x: x.abs(), [X], name="right").register(patterns)
    fxlab.Pattern(lambda x: x.sin().exp(), lambda x: x.exp(), [X], name="wrong").register(patterns)

    def compiler(gm, _):
        patterns.apply(gm)
        gm.recompile()
        return gm

    lab = fxlab.explore(lambda x: x.sin().exp().neg().abs(), X, backend=aot_autograd(fw_compiler=compiler))
    assert lab.verify().culprit == "wrong" and all(lab.patterns.values())


def test_profile_times_each_node_and_sets_predictions_beside_measurements():
    result = fxlab.explore(lambda x: (F.silu(x) * x.cos()) @ x, X).profile()
    assert set(result.table.index) == {"cos", "silu_mul", "mm"} and result.table.share.sum() == pytest.approx(1)
    row = result.rewrites.loc["silu_mul"]
    assert (row.kernels_before, row.kernels_after, row.bytes_before, row.bytes_after) == (2, 1, 5 * 1024, 3 * 1024)
    assert row.ms_before > 0 and row.ms_after > 0 and result.plot().axes


def test_an_ablation_says_when_another_pattern_takes_the_site():
    patterns = [
        fxlab.Pattern(lambda x: x.sqrt().reciprocal(), torch.rsqrt, [torch.ones(2)], name=name) for name in ("a", "b")
    ]
    result = fxlab.explore(lambda x: x.sqrt().reciprocal(), torch.ones(8), patterns=patterns).ablate(seconds=0.01)
    assert any(note.startswith("With a off, b rewrote more") for note in result.notes)
