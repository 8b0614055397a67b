"""What a lab or a backend holds on to, and for how long."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.graphs import fired
from torch import nn
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

import fxlab
from fxlab import examples
from fxlab.compiler import captured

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


CHANGES = {
    "the last value": lambda weight: weight.data[-1, -1].add_(1),
    "two rows swapped": lambda weight: weight.data[-2:].copy_(weight.data[-2:].flip(0)),
    "assigned": lambda weight: setattr(weight, "data", weight.data * 2),
    "counted": lambda weight: weight.detach().neg_(),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_frozen_lab_is_never_stale(device):
    model, x = examples.GatedMLP(8).to(device), X.to(device)
    lab = fxlab.explore(model, x, freeze=True)
    for change in CHANGES.values():
        change(model.gate.weight)
        torch.testing.assert_close(lab(x), model(x))
        change(model.up.weight)
        assert lab.verify().ok


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_a_frozen_backend_holds_one_snapshot_until_it_is_refreshed(device):
    model, x, backend = examples.GatedMLP(8).to(device), X.to(device), fxlab.backend(freeze=True)
    compiled, first = torch.compile(model, backend=backend, dynamic=False), model(x)
    compiled(x)
    for change in CHANGES.values():
        for weight in model.parameters():
            change(weight)
        torch.testing.assert_close(compiled(x), first)
    torch.testing.assert_close(compiled(x[:2]), first[:2])  # another graph, of the same snapshot
    backend.refresh()
    torch.testing.assert_close(compiled(x), model(x))


class Counting(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count, self.total = count, nn.Buffer(torch.zeros(8))

    def forward(self, x):
        self.count(self)
        torch._dynamo.graph_break()
        return x + self.total.exp()


@pytest.mark.parametrize("where", ["graph of a backend", "eager part of a lab"])
@torch.no_grad()
def test_a_buffer_that_the_call_writes_elsewhere_is_not_stale(where):
    def count(module):
        module.total.add_(1)

    if "lab" in where:
        run = fxlab.explore(Counting(torch.compiler.disable(count)), X, freeze=True)
        assert run.verify().ok
    else:
        run = torch.compile(Counting(count), backend=fxlab.backend(freeze=True))
    for total in (1.0, 2.0):
        torch.testing.assert_close(run(X), X + torch.tensor(total).exp())


def test_a_lab_compiles_again_if_its_backend_built_in_weights_that_have_changed():
    compiles = []

    def backend(gm, inputs):
        compiles.append(gm)
        with GraphTransformObserver(gm, "bake"):
            for node, value in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True):
                if isinstance(value, nn.Parameter):
                    gm.register_buffer(node.name, value.detach().clone())
                    with gm.graph.inserting_before(min(node.users)):
                        node.replace_all_uses_with(gm.graph.get_attr(node.name))
        gm.recompile()
        return gm

    model = examples.GatedMLP(8)
    lab = fxlab.explore(model, X, backend=backend)
    lab(X)
    model.gate.weight.data[-1] += 1
    torch.testing.assert_close(lab(X), model(X))
    assert len(compiles) == 2


@pytest.mark.slow
def test_a_lab_of_inductor_with_its_own_freezing_is_not_stale():
    model = nn.Linear(8, 8).eval()
    with torch._inductor.config.patch(freezing=True):
        lab = fxlab.explore(model, X, backend="inductor")
        model.weight.data[-1] += 1
        torch.testing.assert_close(lab(X), model(X))


def test_a_lab_whose_widget_the_front_end_has_closed_is_freed():
    """As marimo does when it runs a cell again."""
    from fxlab.lab.workbench import LabWorkbench  # the gpu tests of this file run without anywidget

    lab = fxlab.explore(torch.sin, X)
    widget, gone = LabWorkbench(lab), weakref.ref(lab)
    widget.comm.close()
    LabWorkbench(fxlab.explore(torch.cos, X))
    del lab, widget
    gc.collect()
    assert gone() is None


def test_the_larger_a_graph_the_fewer_replays_are_kept(monkeypatch):
    lab = fxlab.explore(examples.GatedMLP(8), X)
    (graph,) = lab._compiler.graphs(lab._settings)
    monkeypatch.setattr(captured, "_NODES_KEPT", 6 * len(graph.state.snapshot.nodes))
    replays = []
    for name in list(lab.patterns)[:9]:
        lab.patterns[name] = False
        replays.append(weakref.ref(graph.replay(lab._settings)))
    gc.collect()
    assert [replay() is not None for replay in replays] == [False] * 3 + [True] * 6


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
