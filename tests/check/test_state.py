"""Exploring and measuring leave the user's state as the user has it."""

import copy
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

import fxlab
from fxlab import examples
from fxlab.check.sandbox import sandbox_for
from fxlab.check.workload import Workload, keeping_grad_mode
from fxlab.lab.cells import between_cells
from fxlab.progress import reporting_to

pytestmark = pytest.mark.usefixtures("reference_kernels")
X = torch.randn(4, 8)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)
        self.stats, self.seen, self.log = {"calls": 0}, set(), []

    def forward(self, x):
        self.stats["calls"] += 1
        self.seen.add("x")
        self.log.append("call")
        return x.sin() + torch.randn(8, generator=self.generator) + self.draw()

    @torch.compiler.disable
    def draw(self):
        return torch.tensor(np.random.rand() + self.numpy.random(), dtype=torch.float32)


def test_generators_and_plain_containers_are_restored():
    model, untouched = Noisy(), Noisy()
    np.random.seed(0)
    assert fxlab.explore(model, X).benchmark(seconds=0.01).table.correct.all()
    assert (model.stats, model.seen, model.log) == ({"calls": 0}, set(), [])
    assert torch.equal(model.generator.get_state(), untouched.generator.get_state())
    assert model.numpy.random() == untouched.numpy.random() and np.random.rand() == np.random.RandomState(0).rand()


def test_a_step_that_calls_backward_is_told_what_it_needs_and_leaves_no_gradient():
    net = nn.Linear(8, 1)

    def step(x):
        net(x).sum().backward()

    with pytest.raises(fxlab.FxlabError, match="grad=True"):
        fxlab.explore(step, X)
    assert fxlab.explore(step, X, grad=True).verify().ok and net.weight.grad is None


@pytest.mark.parametrize("moment", ["Comparing", "Compiling", "Timing, round 3"])
def test_a_checkpoint_that_is_loaded_during_a_measurement_stays(moment):
    (net, args), (other, _) = (examples.convnet(side=8, width=4, device="cpu") for _ in range(2))
    lab, waiting = fxlab.explore(net, args), [other.state_dict()]

    def load(message):
        if message.startswith(moment) and waiting:
            thread = threading.Thread(target=net.load_state_dict, args=(waiting.pop(),))
            thread.start()
            thread.join()

    with reporting_to(load):
        assert lab.verify().ok and lab.benchmark(seconds=0.01).table.correct.all()
    torch.testing.assert_close(net.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_measurement_in_a_thread_steps_aside_for_a_cell(monkeypatch):
    """In training, a call writes the very statistics that the cell loads."""
    (net, args), (other, _) = (examples.convnet(side=8, width=4, device="cpu") for _ in range(2))
    events, shell = pytest.importorskip("IPython.core.events"), types.SimpleNamespace()
    shell.events = events.EventManager(shell, events.available_events)
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    lab, before, timing, results = (
        fxlab.explore(net.train(), args),
        copy.deepcopy(net.state_dict()),
        threading.Event(),
        [],
    )

    def measure():
        with reporting_to(lambda message: message.startswith("Timing") and timing.set()):
            results.append(between_cells(lambda: lab.benchmark(seconds=0.3)))

    worker = threading.Thread(target=measure)
    worker.start()
    timing.wait(120)
    shell.events.trigger("pre_run_cell", None)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    net.load_state_dict(other.state_dict())
    shell.events.trigger("post_run_cell", None)
    worker.join()
    assert results[0].table.correct.all()
    torch.testing.assert_close(net.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_measurement_keeps_the_autocast_of_explore():
    with torch.autocast("cpu", torch.bfloat16):
        lab = fxlab.explore(nn.Linear(8, 8), X)
    assert lab.verify().ok and len(lab._compiler.capturer.graphs) == 1


@pytest.mark.parametrize("form", ["program", "file", "module"])
def test_an_exported_program_is_explored_on_its_own_example(form, tmp_path):
    model = examples.GatedMLP(8)
    program = torch.export.export(model, (X,))
    torch.export.save(program, tmp_path / "model.pt2")
    given = {"program": (program,), "file": (tmp_path / "model.pt2",), "module": (program.module(), X)}[form]
    lab = fxlab.explore(*given)
    assert lab.trace.rewrite_counts() == {"silu_mul": 1}
    torch.testing.assert_close(lab(X), model(X))


def test_a_file_that_is_no_program_says_how_to_make_one(tmp_path):
    (tmp_path / "text.pt2").write_text("hello")
    torch.save({}, tmp_path / "weights.pt2")
    for name in ("text.pt2", "weights.pt2", "missing.pt2"):
        with pytest.raises(fxlab.FxlabError, match=r"torch\.export\.save"):
            fxlab.explore(tmp_path / name)


def as_it_is(model):
    """All that can be told of each tensor, its address included."""
    tensors = model.state_dict(keep_vars=True)
    return {name: (t.tolist(), t.data_ptr(), t._version, t.requires_grad) for name, t in tensors.items()}


@torch.library.custom_op("state_test::halve_in_secret", mutates_args=())
def halve_in_secret(weight: torch.Tensor) -> torch.Tensor:
    before = weight.clone()
    weight.data.mul_(0.5)
    return before


halve_in_secret.register_fake(torch.empty_like)


class Writer(nn.Linear):
    def __init__(self, write):
        super().__init__(8, 8)
        self.write = write

    def forward(self, x):
        self.write(self)
        return super().forward(x)


WRITES = {
    "assigned": lambda m: setattr(m.weight, "data", m.weight.data.renorm(2, 0, 0.1)),
    "in place": lambda m: m.weight.data.clamp_(-0.1, 0.1),
    "numpy": torch.compiler.disable(lambda m: m.weight.detach().numpy().fill(1)),
    "undeclared": torch.compiler.disable(lambda m: halve_in_secret(m.weight)),
    "requires_grad": torch.compiler.disable(lambda m: m.weight.requires_grad_(False)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_weight_that_forward_writes_is_restored(write):
    model = Writer(WRITES[write])
    before = as_it_is(model)
    lab = fxlab.explore(model, X)
    assert lab.verify().ok and lab.benchmark(seconds=0.01).table.correct.all()
    assert as_it_is(model) == before


def test_a_replacement_that_writes_a_weight_in_secret_is_found_out():
    model = nn.Linear(8, 8)
    before = as_it_is(model)
    wrong = fxlab.Pattern(lambda w: w.sin(), lambda w: halve_in_secret(w).sin(), [torch.ones(8, 8)], name="wrong")
    lab = fxlab.explore(lambda x: x @ model.weight.sin(), X, patterns=[wrong])
    assert not lab.benchmark(seconds=0.01).table.correct["fxlab"] and not lab.verify().ok
    assert as_it_is(model) == before


@pytest.mark.parametrize("grad", [False, True])
def test_a_backend_runs_on_the_weights_that_its_pass_edited_and_the_model_keeps_its_own(grad):
    def backend(gm, inputs):
        with GraphTransformObserver(gm, "halve"):
            for value in inputs:
                if isinstance(value, nn.Parameter):
                    value.data.mul_(0.5)
        return gm

    model = nn.Linear(8, 8)
    before = as_it_is(model)
    lab = fxlab.explore(lambda x: model(x), X, backend=backend, grad=grad)
    torch.testing.assert_close(lab(X), model(X) / 2)
    assert as_it_is(model) == before
    model.weight.data[-1] += 1
    torch.testing.assert_close(lab(X), model(X) / 2)
    before = as_it_is(model)
    lab.passes["halve"] = False
    torch.testing.assert_close(lab(X), model(X))
    assert as_it_is(model) == before


def test_a_pass_that_edits_constants_reaches_neither_the_model_nor_other_settings():
    def double(gm):
        for node in gm.graph.find_nodes(op="get_attr"):
            getattr(gm, node.target).mul_(2)

    model = nn.Linear(8, 8)
    before = as_it_is(model)
    lab = fxlab.explore(model, X, freeze=True, pipeline=fxlab.Pipeline.default().insert_after("cse", double))
    for on in (True, False, True):
        lab.passes["double"] = on
        torch.testing.assert_close(lab(X), model(X) * (1 + on))
    assert as_it_is(model) == before


def test_a_pass_that_edits_the_model_itself_is_undone_with_a_warning():
    model = nn.Linear(8, 8)
    before = as_it_is(model)

    def prune(gm):
        model.weight.data[4:] = 0

    with pytest.warns(fxlab.FxlabWarning, match="prune wrote into the model's own weights"):
        fxlab.explore(model, X, pipeline=fxlab.Pipeline([prune]))
    assert as_it_is(model) == before


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.hidden = nn.Linear(8, 8), nn.BatchNorm1d(8), torch.ones(4, 8)

    def forward(self, x):
        self.hidden = self.norm(self.linear(x * self.hidden)).tanh()
        return self.hidden


def test_a_pending_backward_pass_gives_the_same_gradients():
    """The example input and the hidden state both lead back into its graph."""
    model = Recurrent()
    twin, output = copy.deepcopy(model), model(X)
    lab = fxlab.explore(model, output, grad=True)
    assert lab.verify().ok and model.hidden is output
    for result in (output, twin(X)):
        result.sin().sum().backward()
    assert torch.equal(model.linear.weight.grad, twin.linear.weight.grad)


def test_an_input_with_a_history_that_the_model_writes_in_place():
    model, leaf = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8)), X.clone().requires_grad_()
    given = leaf * 2
    assert fxlab.explore(model, given, grad=True).verify().ok and torch.equal(given, X * 2)
    given.sum().backward()
    assert (leaf.grad == 2).all()


@pytest.mark.slow
def test_an_interrupt_at_any_line_leaves_the_model_as_it_was():
    model = nn.Sequential(Writer(WRITES["assigned"]), nn.BatchNorm1d(8), nn.Dropout())
    workload, before, generator = Workload.of(model, X, None, False), as_it_is(model), torch.get_rng_state()

    def measure():
        with keeping_grad_mode(), sandbox_for(workload) as sandbox:
            sandbox.observe(model)
            sandbox.run(model)
            sandbox.undo()

    def lines_of(stop):
        """The first and the last run of each line. The interrupt comes at `stop`."""
        seen = {}

        def trace(frame, event, _):
            path = frame.f_code.co_filename
            if not path.endswith(("sandbox.py", "checkpoint.py", "saved.py", "workload.py", "interrupts.py")):
                return None
            line = (path, frame.f_lineno)
            if event == "line":
                seen[line] = seen.get(line, 0) + 1
                if (line, seen[line]) == stop:
                    raise KeyboardInterrupt
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            measure()
        finally:
            sys.settrace(earlier)
        return [(line, count) for line, last in seen.items() for count in {1, last}]

    stops = lines_of(None)
    assert len(stops) > 200
    for stop in stops:
        with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps the last traceback
            lines_of(stop)
        assert as_it_is(model) == before and torch.equal(torch.get_rng_state(), generator), stop
        assert torch.is_grad_enabled() and not torch._C._len_torch_dispatch_stack() and kept, stop


@pytest.mark.gpu
def test_the_copies_go_to_the_cpu_if_the_gpu_has_no_room(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    model = Writer(WRITES["undeclared"]).cuda()
    before = copy.deepcopy(model.state_dict())
    with sandbox_for(Workload.of(model, X.cuda(), None, False), copy_parameters=True) as sandbox:
        assert all(saved._values.is_cpu for saved in sandbox._checkpoint._others)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
