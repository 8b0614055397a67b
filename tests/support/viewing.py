"""Short ways to make traces by hand, and to ask the viewer what it shows."""

import itertools

import torch
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

import fxlab
from fxlab.lab.workbench import LabWorkbench
from fxlab.trace.records import Measurement, Node, Snapshot
from fxlab.viewer.outline import outline
from fxlab.viewer.payloads import Address
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.timeline import Timeline


def op(name, *inputs, target=None, literal="", **fields):
    """A node of four floats. Its op is its name without the number."""
    target = target or f"aten.{name.partition('_')[0]}.default"
    args = ", ".join(filter(None, (*inputs, literal)))
    return Node(name, "call_function", target, args, tuple(dict.fromkeys(inputs)), (4,), "float32", nbytes=16, **fields)


def graph(*nodes):
    """The nodes, with an input for each name that they lack, and the last as the output."""
    names = {node.name for node in nodes}
    missing = dict.fromkeys(name for node in nodes for name in node.inputs if name not in names)
    inputs = [Node(name, "placeholder", name, shape=(4,), dtype="float32", kind="input", nbytes=16) for name in missing]
    last = nodes[-1].name
    return Snapshot((*inputs, *nodes, Node("output", "output", "output", last, (last,), kind="output")))


def benchmark(speedup, low, high, correct=True, variant="fxlab", **fields):
    columns = ("variant", "median_ms", "speedup", "speedup_low", "speedup_high", "correct")
    rows = (("eager", 1.0, 1.0, 1.0, 1.0, True), (variant, 1 / speedup, speedup, low, high, correct))
    return Measurement("benchmark", "cpu", "aten", fields.pop("off", ()), columns, rows, **fields)


def recorded_pass(gm, change):
    with fxlab.record() as trace, GraphTransformObserver(gm, change.__name__):
        change(gm.graph)
    return trace


def recorded_compile(model, *args, backward=False):
    """Stock Inductor's passes, without the time that its C++ would take."""
    from torch._inductor import compile_fx

    def run_as_it_is(gm, inputs, **_):
        return torch._functorch.aot_autograd.make_boxed_func(gm.forward)

    def backend(gm, inputs):
        return compile_fx.compile_fx(gm, inputs, inner_compile=run_as_it_is)

    with fxlab.record() as trace, torch.set_grad_enabled(backward):
        result = torch.compile(model, backend=backend)(*args)
        if backward:
            result.sum().backward()
    return trace


def scene_at(trace, view, step="", **fields):
    return Scenes(Timeline(trace)).render(Address(view, str(step), **fields))[0]


def outline_of(trace):
    return outline(Timeline(trace))


def step_number(trace, name):
    return next(number for number, step in enumerate(trace.steps) if step.name == name)


def wait_for(widget):
    if widget.jobs.last.is_alive():
        widget.jobs.last.join(600)


class User:
    """Sends a workbench the requests that a browser would, and waits for each."""

    def __init__(self, lab):
        self.widget, self._ids = LabWorkbench(lab), itertools.count(1)

    def send(self, action, **details):
        self.widget.handle({"action": action, "id": next(self._ids), **details})

    def finish(self):
        wait_for(self.widget)
        assert "busy" not in self.widget.status

    def do(self, action, **details):
        self.send(action, **details)
        self.finish()

    def switch(self, name, on):
        self.do("switch", kind="pattern", name=name, on=on)

    def show(self, **address):
        self.send("show", address=address)
        return self.widget.scene

    def pattern(self, name):
        return next(row for row in self.widget.outline["patterns"] if row["name"] == name)
