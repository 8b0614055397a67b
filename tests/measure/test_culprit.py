"""A wrong compile, in anyone's compiler: who did it, where, and a script that shows it."""

import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support.graphs import aten
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import lowering
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

import fxlab
from fxlab import examples
from fxlab.measure.reproducer.script import REPRODUCER, Program, Reproducer, fails_alone

pytestmark = pytest.mark.usefixtures("reference_kernels")
X = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))


def calls_of(gm, target):
    return [node for node in gm.graph.nodes if node.target is target]


def div_to_mul(gm):  # which is right
    for node in calls_of(gm, aten.div.Tensor):
        node.target, node.args = aten.mul.Tensor, (node.args[0], 1 / node.args[1])


def drop_mul(gm):
    for node in calls_of(gm, aten.mul.Tensor):
        node.replace_all_uses_with(node.args[0])
        gm.graph.erase_node(node)


def sin_to_cos(gm):
    for node in calls_of(gm, aten.sin.default):
        node.target = aten.cos.default


def backend_of(*passes, **options):
    def compiler(gm, _):
        for each in passes:
            GraphTransformObserver(gm, each.__name__).apply_gm_pass(each)
        gm.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(gm.forward)

    return aot_autograd(fw_compiler=compiler, **options)


def quarter_sine(x):
    return (x.exp() / 4).sin() + x


@pytest.mark.parametrize("passes", [(div_to_mul, drop_mul), (div_to_mul, drop_mul, sin_to_cos)])
def test_the_first_wrong_pass_is_blamed_and_the_first_wrong_node_shown(passes):
    lab = fxlab.explore(quarter_sine, X, backend=backend_of(*passes))
    result = lab.verify()
    assert (result.culprit, result.node.name) == ("drop_mul", "sin") and "(x.exp() / 4).sin()" in str(result)
    (errors,) = [m for m in lab.trace.measurements if m.kind == "node_errors"]
    assert {row["node"]: row["wrong"] for row in errors.records()} == {"exp": False, "sin": True, "add": True}


def test_nodes_of_every_dtype_are_compared():
    def model(x):
        return torch.fft.fft((x > 0) + x.argmax(0)).real.sin()

    assert fxlab.explore(model, X, backend=backend_of(sin_to_cos)).verify().node.name == "sin"


def test_a_fault_in_the_backward_graph_is_found_there():
    lab = fxlab.explore(lambda x: x.cos().exp(), X.clone().requires_grad_(), grad=True, backend=backend_of(sin_to_cos))
    result = lab.verify()
    assert (result.culprit, result.step.graph) == ("sin_to_cos", "graph 0 backward")


def test_a_wrong_decomposition_is_told_from_the_passes_after_it():
    backend = backend_of(div_to_mul, decompositions={aten.sin.default: lambda x: x.cos().neg()})
    result = fxlab.explore(quarter_sine, X, backend=backend).verify()
    assert (result.culprit, result.node.origins) == ("aot_autograd", ("sin",)) and "decomposition" in str(result)


def test_a_backend_without_a_visible_pass_is_said_to_be_so():
    result = fxlab.explore(quarter_sine, X, backend=lambda gm, _: lambda x: (gm(x)[0] + 1,)).verify()
    assert not result.ok and result.culprit is None and "no pass was seen" in str(result)


def test_a_backend_that_writes_into_an_input_is_wrong_and_the_input_is_restored():
    x = X.clone()
    result = fxlab.explore(quarter_sine, x, backend=lambda gm, _: lambda x: (*gm(x), x.add_(1))[:1]).verify()
    assert result.table.index[0] == "inputs[0][0]" and not result.ok and torch.equal(x, X)


def add_twice(a, b, c):
    first = a + b
    return first, first + c


@pytest.mark.slow
@pytest.mark.parametrize("lints", [True, False])
def test_the_rewrite_that_broke_the_order_gets_the_error(lints, tmp_path):
    patterns = PatternMatcherPass(pass_name="fusions")
    register_replacement(
        add_twice, lambda a, b, c: torch.stack([a + b, a + b + c]).unbind(), [X, X + 1, X + 2], fwd_only, patterns
    )

    def fusions(gm):
        patterns.apply(gm)

    def check_graph(gm):
        if lints:
            gm.graph.lint()

    def model(x, residual):
        stream = x + residual
        return stream.tanh() * (stream + x.cos())

    with pytest.raises(fxlab.FxlabError, match="add_twice") as raised:
        fxlab.explore(model, (X, X + 1), backend=backend_of(fusions, check_graph))
    assert [step.name for step in raised.value.trace.steps if step.error] == ["fusions"]
    assert raised.value.culprit == "add_twice"
    if lints:
        assert "AssertionError" in output_of(raised.value.verification.reproducer(tmp_path / "repro.py"))


def test_a_pass_that_leaves_wrong_shapes_is_blamed_for_the_first_call():
    def sin_to_sum(gm):
        for node in calls_of(gm, aten.sin.default):
            node.target = aten.sum.default

    with pytest.raises(fxlab.FxlabError) as raised:
        fxlab.explore(lambda x: (x / 2).sin() @ x, X, backend=backend_of(sin_to_sum, div_to_mul))
    assert raised.value.culprit == "sin_to_sum"
    assert [step.name for step in raised.value.trace.steps if step.error] == ["sin_to_sum"]


def test_a_slightly_wrong_epsilon_is_more_than_rounding():
    def larger_epsilon(gm):
        for node in calls_of(gm, torch.ops.fxlab.rms_norm.default):
            node.update_arg(2, 1e-5)

    model, x = examples.RMSNorm(64), torch.randn(32, 64)
    assert fxlab.explore(model, x).verify().ok
    result = fxlab.explore(model, x, pipeline=fxlab.Pipeline.default().insert_after("fuse", larger_epsilon)).verify()
    assert result.culprit == "larger_epsilon" and "float64" in result.table.problem.iloc[0]


class TrainingStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)
        self.optimiser = torch.optim.AdamW(self.net.parameters(), lr=0.1)

    def forward(self, x):
        with torch.enable_grad():
            loss = self.net(x).square().mean()
            loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.detach()


@pytest.mark.slow
def test_weights_that_an_optimiser_writes_are_compared():
    def break_adam(gm):
        for node in calls_of(gm, aten.sqrt.default):
            node.target = aten.exp.default

    step = TrainingStep()
    step(X)
    weight, pipeline = step.net.weight.detach().clone(), fxlab.Pipeline.default().insert_after("fuse", break_adam)
    lab = fxlab.explore(step, X, patterns=[], pipeline=pipeline)
    result = lab.verify()
    assert result.culprit == "break_adam" and "net.weight" in result.table.index
    lab.passes["break_adam"] = False
    assert lab.verify().ok and torch.equal(step.net.weight, weight)


def test_a_pass_that_writes_into_a_weight_is_caught_and_undone():
    def scale_weight(gm):
        with gm.graph.inserting_before(gm.graph.output_node()):
            gm.graph.call_function(aten.mul_.Tensor, (next(iter(gm.graph.nodes)), 2.0))

    model = nn.Linear(8, 8)
    weight = model.weight.detach().clone()
    result = fxlab.explore(model, X, pipeline=fxlab.Pipeline.default().insert_after("cse", scale_weight)).verify()
    assert result.culprit == "scale_weight" and torch.equal(model.weight, weight)


def shift_window(window):
    window[1:] = window[:-1].clone()
    return window.sum(1)


@pytest.mark.slow
def test_inductors_own_wrong_pass_is_named_and_reproduced_with_torch_alone(monkeypatch, tmp_path):
    monkeypatch.undo()
    result = fxlab.explore(shift_window, torch.randn(6, 32), backend="inductor").verify()
    if result.ok:
        pytest.skip("this torch has the fix")
    assert result.culprit == "reinplace_inplaceable_ops"
    text = result.reproducer(tmp_path / "repro.py").read_text()
    assert "backend = 'inductor'" in text and "import fxlab" not in text and "Fill in" not in text


@pytest.mark.slow
def test_a_wrong_lowering_is_narrowed_down_by_the_bisector(monkeypatch):
    monkeypatch.undo()
    with mock.patch.dict(lowering.lowerings, {aten.sin.default: lowering.lowerings[aten.cos.default]}):
        result = fxlab.explore(lambda x: x.sin(), X, backend="inductor").verify()
    assert result.culprit is None and re.search(r"every FX step is right.*lowering.*sin", str(result))


def output_of(script):
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=script.parent)
    assert done.returncode == 1
    return done.stderr


def op_count(text, function):
    return len(re.search(rf"def {function}\(.*\n((?:    .*\n)+)", text)[1].splitlines()) - 1


@pytest.mark.slow
def test_a_wrong_rewrite_in_a_large_model_becomes_a_few_ops_without_weights(tmp_path):
    model, args = examples.llama(layers=5, length=8, width=16, device="cpu")
    wrong = fxlab.Pattern(lambda a, b: nn.functional.silu(a) * b, lambda a, b: a.relu() * b, [X, X + 1], name="planted")
    lab = fxlab.explore(model, args, patterns=[wrong])
    assert len(lab.trace.steps[0].before.nodes) >= 500
    script = lab.verify().reproducer(tmp_path / "repro.py")
    text = script.read_text()
    assert op_count(text, "before") == op_count(text, "after") == 2 and "relu" in text and len(text) < 2000
    assert re.findall(r"^(?:import|from) (\w+)", text, re.MULTILINE) == ["torch"]
    assert "Tensor-likes are not close" in output_of(script)
    verdict, own = lab.verify(), tmp_path / "model.py"
    own.write_text("# My model.\n")
    with pytest.raises(fxlab.FxlabError, match="is not a reproducer"):
        verdict.reproducer(own)
    assert own.read_text() == "# My model.\n" and REPRODUCER.holds(script)


@pytest.mark.slow
def test_a_backend_that_a_module_holds_is_imported_by_name(tmp_path, monkeypatch):
    (tmp_path / "my_compiler.py").write_text(
        "import torch\n"
        "def backend(gm, inputs):\n"
        "    for node in gm.graph.find_nodes(op='call_method', target='sin'):\n"
        "        node.target = 'cos'\n"
        "    gm.recompile()\n"
        "    return gm\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    backend = pytest.importorskip("my_compiler").backend
    text = fxlab.explore(quarter_sine, X, backend=backend).verify().reproducer(tmp_path / "repro.py").read_text()
    assert "from my_compiler import backend" in text and op_count(text, "model") == 1


def test_a_backend_without_a_name_is_left_to_fill_in(tmp_path):
    result = fxlab.explore(quarter_sine, X, backend=lambda gm, _: lambda *x: [y + 1 for y in gm(*x)]).verify()
    with pytest.warns(fxlab.FxlabWarning, match="Fill in"):
        text = result.reproducer(tmp_path / "repro.py").read_text()
    assert "backend = ...  # Fill in" in text and op_count(text, "model") == 1


def test_right_results_have_no_reproducer(tmp_path):
    with pytest.raises(fxlab.FxlabError, match="nothing to reproduce"):
        fxlab.explore(quarter_sine, X).verify().reproducer(tmp_path / "repro.py")


def test_a_step_whose_graph_cannot_be_run_is_switched_off_before_the_capture_is_blamed():
    def cos_to_tanh(gm):
        for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
            node.target = torch.ops.aten.tanh.default
        gm.recompile()

    def compile_graph(gm, _):
        cos_to_tanh(gm)
        return torch._functorch.aot_autograd.make_boxed_func(gm)

    def model(x):
        return torch.utils.checkpoint.checkpoint(lambda x: torch.dropout(x.sin(), 0.1, True), x, use_reentrant=False)

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=compile_graph, bw_compiler=compile_graph)
    x = torch.randn(64, requires_grad=True)
    (note,) = fxlab.explore(model, x, backend=backend, passes=[cos_to_tanh], grad=True).verify().notes
    assert "With cos_to_tanh switched off they are right" in note and "capture" not in note


@pytest.mark.slow
def test_a_reproducer_defines_the_fused_ops_that_it_calls():
    source = "import torch\ndef before(x): return x\ndef after(x): return torch.ops.fxlab.mul_add.default(x, 2.0, x)\n"
    script = Reproducer(Program(source, {"x": "torch.ones(2)"}), expected="before", found="after")
    assert fails_alone(script.text())
