"""What a lab or a backend holds on to, and for how long."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.graphs import fired
from torch import nn

import fxlab
from fxlab import examples

pytestmark = pytest.mark.usefixtures("reference_kernels")
X = torch.randn(4, 8)


@pytest.mark.parametrize(
    "make",
    [
        lambda model: fxlab.explore(model, X),
        lambda model: fxlab.explore(model, X, freeze=True),
        lambda model: fxlab.explore(model, X, grad=True),
        lambda model: fxlab.explore(model, X, backend="aot_eager"),
        lambda model: torch.compile(model, backend=fxlab.backend()),
        lambda model: torch.compile(model, backend=fxlab.backend(freeze=True)),
    ],
    ids=["lab", "frozen", "grad", "other backend", "backend", "frozen backend"],
)
def test_a_deleted_models_weights_are_freed(make):
    model = examples.GatedMLP(8)
    run = make(model)
    with torch.no_grad():
        run(X)
    if isinstance(run, fxlab.Lab):
        run.verify()
    weights = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    del model, run
    gc.collect(), gc.collect()
    assert [weight() for weight in weights] == [None] * 3


def test_frozen_settings_keep_a_bounded_number_of_merged_weights():
    model = examples.GatedMLP(1024)
    lab = fxlab.explore(model, torch.randn(2, 1024), freeze=True)
    merged = []
    for name in ["gelu", "rope", "attention", "rms_norm", "mul_add"]:
        lab.patterns[name] = False
        constants = lab._compiler.histories(lab._settings)[0].state.attributes().values()
        merged.append(weakref.ref(max(constants, key=torch.numel).untyped_storage()))
    del constants
    gc.collect()
    assert fired(lab)["merge_linears"] == 1 and len({id(storage()) for storage in merged if storage() is not None}) <= 2


def test_a_measurement_and_refresh_see_a_write_that_a_call_misses():
    model = examples.GatedMLP(8)
    lab = fxlab.explore(model, X, freeze=True)
    model.gate.weight.data[-1] += 1  # far from the first values, which each call looks at
    assert lab.verify().ok
    model.gate.weight.data[-1] += 1
    lab.refresh()
    torch.testing.assert_close(lab(X), model(X))


@pytest.mark.gpu
@pytest.mark.parametrize("as_backend", [False, True])
def test_frozen_weights_on_a_gpu_say_what_they_miss_and_can_be_refreshed(as_backend):
    model, x = examples.GatedMLP(8).cuda(), X.cuda()
    with pytest.warns(fxlab.FxlabWarning, match=r"\.data.*refresh\(\)"), torch.no_grad():
        owner = fxlab.backend(freeze=True) if as_backend else fxlab.explore(model, x, freeze=True)
        run = torch.compile(model, backend=owner) if as_backend else owner
        run(x)
        model.gate.weight.data.mul_(2)
        owner.refresh()
        torch.testing.assert_close(run(x), model(x))


@pytest.mark.parametrize("backend", [None, "fxlab"])
def test_a_recordings_disable_does_not_stick_in_a_lab(backend):
    lab = fxlab.explore(lambda x: F.silu(x) * x.cos(), X, backend=backend)
    with fxlab.record(disable=["silu_mul"]):
        lab.patterns["gelu"] = False
    assert lab.patterns["silu_mul"] and fired(lab) == {"silu_mul": 1}


def test_a_loop_that_captures_again_and_again_is_warned_of():
    layer = nn.Linear(8, 8)

    def step(x):
        return torch.cat([x, layer(x[-1:])])

    def generate(x):
        for _ in range(5):
            x = step(x)
            torch._dynamo.graph_break()
        return x

    with pytest.warns(fxlab.FxlabWarning, match=r"5 graphs.*dynamic=True"):
        fxlab.explore(generate, X)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda lab: setattr(lab.patterns, "silu_mul", False),
        lambda lab: setattr(lab, "freeze", True),
        lambda lab: lab.benchmark(seconds="1"),
        lambda lab: lab.ablate(seconds=None),
        lambda lab: lab.patterns.update(["gelu"]),
        lambda lab: lab.trace.save(None),
        lambda lab: fxlab.explore(torch.sin, X, dynamic="no"),
        lambda lab: fxlab.explore(torch.sin, X, grad="no"),
        lambda lab: fxlab.backend(freeze="no"),
        lambda lab: fxlab.explore(torch.sin, X, passes=[torch.sin]),
    ],
)
def test_a_mistake_that_would_pass_in_silence_is_an_error(mistake):
    with pytest.raises(fxlab.FxlabError):
        mistake(fxlab.explore(torch.sin, X, patterns=["silu_mul"]))
