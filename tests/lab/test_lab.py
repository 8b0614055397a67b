import copy
import dataclasses
import os
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import zoo
from support.graphs import assert_continuous, double_negation, explored, final_ops, fired, negated_twice
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode

import fxlab
from fxlab import examples

pytestmark = pytest.mark.usefixtures("reference_kernels")
X = torch.randn(4, 8)


def gated(x):
    return F.silu(x) * x.cos()


hidden = torch.compiler.disable(gated)


def breaking(x):
    x = gated(x)
    torch._dynamo.graph_break()
    return gated(x)


def test_the_main_job_on_a_hugging_face_llama():
    model, inputs = zoo.llama()
    lab = fxlab.explore(model, inputs["input_ids"])
    assert final_ops(lab).count("scaled_dot_product_attention") == 2
    assert {node.module for node in lab.trace.steps[-1].after.nodes} <= dict(model.named_modules()).keys()
    lab.patterns["attention"] = False
    assert final_ops(lab).count("_softmax") == 2 and lab.explain("attention").misses[0].cause == "not_run"
    assert_continuous(lab.trace)
    result = lab(inputs["input_ids"])
    torch.testing.assert_close(result.logits, model(**inputs).logits)
    assert not result.logits.requires_grad and result.past_key_values.get_seq_length() == 24


def test_keyword_inputs_dataclass_outputs_and_a_new_shape():
    @dataclasses.dataclass
    class Output:
        value: torch.Tensor

    lab = fxlab.explore(lambda x, *, scale: {"out": Output(gated(x) * scale)}, X, {"scale": 3})
    for x in (X, torch.randn(7, 2)):
        torch.testing.assert_close(lab(x, scale=3)["out"].value, gated(x) * 3)
    assert fired(lab) == {"silu_mul": 1} and lab.verify().ok


def test_fifty_toggles_capture_once_and_give_the_same_graphs():
    lab = fxlab.explore(breaking, X)
    frames, first = torch._dynamo.utils.counters["stats"]["unique_graphs"], lab.trace.final_graphs()
    for turn in range(50):
        lab.patterns["silu_mul"] = bool(turn % 2)
        assert fired(lab) == ({"silu_mul": 2} if turn % 2 else {})
        torch.testing.assert_close(lab(X), breaking(X))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == frames and lab.trace.final_graphs() == first


def test_twenty_labs_share_nothing_and_leave_torch_compile_working():
    labs = [fxlab.explore(breaking, X) for _ in range(20)]
    labs[0].patterns["silu_mul"] = False
    assert [fired(lab) for lab in labs] == [{}] + [{"silu_mul": 2}] * 19
    for lab in labs:
        torch.testing.assert_close(lab(X), breaking(X))
    captured = []
    torch.compile(breaking, backend=lambda gm, _: captured.append(gm) or gm)(X)
    assert len(captured) == 2


def test_labs_neither_drop_the_users_compiled_code_nor_use_up_its_limit():
    def model(x):
        return x.cos() * 5

    captured = []
    own = torch.compile(model, backend=lambda gm, _: captured.append(gm) or gm, dynamic=False)
    with torch._dynamo.config.patch(accumulated_recompile_limit=8):
        own(X)
        for _ in range(10):
            fxlab.explore(model, X)
        own(X)
        assert len(captured) == 1
        for size in range(2, 12):
            own(torch.ones(size, 1))
    assert len(captured) == 8


def test_a_lab_survives_a_recording_and_a_reset():
    wrong = fxlab.Pattern(lambda x: x.sin(), lambda x: x.cos(), [X], name="marker")
    lab = fxlab.explore(lambda x: x.sin(), X, patterns=[wrong])
    with fxlab.record():
        pass
    torch._dynamo.reset()
    torch.testing.assert_close(lab(X), X.cos())
    assert len(lab.trace.final_graphs()) == 1


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(8), nn.Linear(8, 8)
        self.history = torch.zeros(0, 8)

    def forward(self, x):
        x.mul_(2)
        self.linear.bias.data.add_(1)
        self.history = torch.cat([self.history, x.detach()])
        return F.dropout(self.linear(self.norm(x)), 0.5)


@pytest.mark.parametrize("as_function", [False, True])
def test_exploring_and_measuring_leave_weights_inputs_and_rng_alone(as_function):
    model, x = Stateful(), X.clone()
    weights, rng, python_rng = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    lab = fxlab.explore((lambda x: model(x)) if as_function else model, x)
    assert lab.benchmark(seconds=0.02).table.correct.all() and lab.verify().ok
    lab.profile()
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), (weights, X, rng), rtol=0, atol=0)
    assert len(model.history) == 0 and random.getstate() == python_rng
    lab(x)
    torch.testing.assert_close(x, X * 2)


def test_a_kv_cache_that_is_an_input_does_not_grow():
    model, inputs = zoo.llama(1)
    with torch.no_grad():
        cache = model(**inputs).past_key_values
    keys = cache.layers[0].keys
    lab = fxlab.explore(model, inputs["input_ids"][:, :1], {"past_key_values": cache})
    assert fired(lab)["attention"] == 1 and lab.benchmark(seconds=0.02).table.correct.all()
    assert cache.layers[0].keys is keys and cache.get_seq_length() == 24


def test_it_runs_for_inference_whatever_the_ambient_mode():
    model = nn.Linear(8, 8)
    with torch.inference_mode():
        x = X.clone()
        lab = fxlab.explore(model, x)
        assert lab.verify().ok
    assert list(lab.trace.final_graphs()) == ["graph 0"] and not lab(X).requires_grad


def test_control_flow_ops():
    assert explored(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (gated(x),)), X).verify().ok


def test_grad_traces_both_directions_and_leaves_no_gradients():
    model, args = examples.dit(length=6, width=16, device="cpu")
    lab = fxlab.explore(model, args, grad=True)
    assert list(lab.trace.final_graphs()) == ["graph 0 forward", "graph 0 backward"]
    verification = lab.verify()
    assert verification.ok and "gradient[modulation.weight]" in verification.table.index
    assert all(parameter.grad is None for parameter in model.parameters())
    assert lab.explain("attention").rewrote == 1


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("target", ["aten", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_backend_gives_eagers_gradients(target, dynamic, monkeypatch):
    if target == "inductor":
        monkeypatch.undo()
    model, args = examples.llama(layers=1, length=6, width=16, device="cpu")
    backend = fxlab.backend(target=target)
    found = torch.autograd.grad(
        torch.compile(model, backend=backend, dynamic=dynamic)(*args).square().sum(), model.parameters()
    )
    expected = torch.autograd.grad(model(*args).square().sum(), model.parameters())
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert backend.trace.rewrite_counts()["rope"] == 2


def test_two_backends_keep_their_own_options_and_change_no_setting():
    environment = dict(os.environ)
    first, second = fxlab.backend(), fxlab.backend(patterns=["gelu"])
    for backend in (first, second):
        torch.testing.assert_close(torch.compile(breaking, backend=backend)(X), breaking(X))
    counts = first.trace.matches().query("rewrote > 0")
    assert list(zip(counts.graph, counts.rewrote, strict=True)) == [("graph 0", 1), ("graph 1", 1)]
    assert not second.trace.rewrite_counts() and dict(os.environ) == environment


def test_the_backend_by_name_is_recorded_like_any_other_and_reads_float_attributes():
    class Norm(examples.RMSNorm):
        def forward(self, x):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.epsilon)

    model = Norm(8)
    model.epsilon = 1e-3
    compiled = torch.compile(model, backend="fxlab", dynamic=True, options={"patterns": ["rms_norm"]})
    with fxlab.record() as trace, torch.no_grad():
        torch.testing.assert_close(compiled(X), model(X))
    assert trace.rewrite_counts() == {"rms_norm": 1} and list(trace.final_graphs()) == ["graph 0"]
    assert_continuous(trace)
    with fxlab.record(disable=["rms_norm"]) as trace, torch.no_grad():
        compiled(X)
    assert not trace.rewrite_counts()


def test_another_backend_gets_switches_that_hold_after_a_reset():
    patterns, compiled_ops = double_negation(), []

    def compiler(gm, _):
        patterns.apply(gm)
        gm.recompile()
        compiled_ops.append("neg" in gm.code)
        return gm

    lab = explored(negated_twice, X, backend=aot_autograd(fw_compiler=compiler))
    assert (dict(lab.patterns), dict(lab.passes), fired(lab)) == ({"cancel": True}, {"simplify": True}, {"cancel": 1})
    lab.patterns["cancel"] = False
    torch._dynamo.reset()
    lab(X)
    assert compiled_ops == [False, True, True] and not fired(lab)
    with pytest.raises(ValueError, match="run in Inductor's hooks"):
        lab.add(patterns)


@pytest.mark.slow
@pytest.mark.parametrize("context", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_model_without_weights_is_explored_but_not_run(context):
    real, inputs = zoo.llama()
    with context():
        model = transformers.LlamaForCausalLM(real.config).eval()
    before = dict(model.state_dict(keep_vars=True))
    lab = fxlab.explore(model, (), inputs)
    assert fired(lab) == fired(fxlab.explore(real, (), inputs))
    assert all(before[name] is tensor for name, tensor in model.state_dict(keep_vars=True).items())
    lab.patterns["rope"] = False
    assert lab.explain("rope").misses[0].verified
    for use in (lambda: lab(**inputs), lab.benchmark, lab.verify, lambda: lab.passes.update(freeze=True)):
        with pytest.raises(fxlab.FxlabError, match="weights"):
            use()
    assert not lab.passes["freeze"]


@pytest.mark.parametrize(
    ("use", "kind", "message"),
    [
        (lambda: fxlab.explore(lambda x: x @ x, X), RuntimeError, "fails in eager mode"),
        (lambda: fxlab.explore(lambda x: 3, X), RuntimeError, "captured no graph"),
        (lambda: fxlab.explore(lambda x: hidden(x), X), RuntimeError, "captured no graph"),
        (lambda: fxlab.explore(gated, X, target="indcutor"), ValueError, "Did you mean 'inductor'"),
        (lambda: fxlab.explore(gated, X, patterns=["atention"]), KeyError, "Did you mean 'attention'"),
        (lambda: fxlab.explore(gated, X, backend="inductr"), KeyError, "Did you mean 'inductor'"),
        (lambda: fxlab.explore(gated, X, backend="eager", freeze=True), ValueError, "only one"),
        (lambda: fxlab.explore(gated, X, X), TypeError, "one tuple"),
        (lambda: fxlab.explore(gated, {"x": X}), TypeError, "keyword inputs"),
        (lambda: fxlab.explore(gated, X).patterns.update(silu_mull=False), KeyError, "Did you mean 'silu_mul'"),
        (lambda: fxlab.explore(gated, X).passes.update(fuse="no"), TypeError, "True or False"),
    ],
)
def test_mistakes_get_short_errors(use, kind, message):
    with pytest.raises(kind, match=message) as raised:
        use()
    assert isinstance(raised.value, fxlab.FxlabError) and len(str(raised.value)) < 300
