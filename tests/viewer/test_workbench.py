import threading

import pytest
import torch
import torch.nn.functional as F

import fxlab
from fxlab import examples
from fxlab.lab.lab import Controls
from fxlab.measure import timing
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.workbench import Workbench

pytestmark = pytest.mark.usefixtures("reference_kernels")
X = torch.randn(4, 8)


def workbench(lab):
    return Workbench(lab.trace, Controls(lab))


def finish(widget):
    if worker := widget._worker:
        worker.join(60)
    assert "busy" not in widget.status


def row(widget, name):
    return next(row for row in widget.outline["patterns"] if row["name"] == name)


def test_the_cell_has_the_widget_and_a_picture():
    lab = fxlab.explore(lambda x: F.silu(x) * x, X)
    for shown in (lab, lab.trace, fxlab.Trace()):
        assert shown._repr_mimebundle_().keys() == {
            "text/plain",
            "image/svg+xml",
            "application/vnd.jupyter.widget-view+json",
        }


def test_widget_and_python_state_are_one():
    lab = fxlab.explore(*examples.llama(layers=1, length=8, width=16, device="cpu"))
    widget, other = workbench(lab), workbench(lab)
    widget.act("switch", kind="pattern", name="attention", on=False)
    assert not lab.patterns["attention"] and not row(other, "attention")["on"]
    assert [pane["title"] for pane in widget.scene["panes"]] == ["with attention", "now, without it"]
    assert "_softmax" in widget.scene["panes"][1]["nodes"]
    lab.patterns["attention"] = True
    assert row(widget, "attention")["count"] == 1 and widget.scene["changes"][widget.scene["number"]].startswith(
        "attention"
    )
    widget.act("target", name="inductor")
    assert lab.target == "inductor"


def test_every_view_of_a_measured_lab_renders():
    wrong = fxlab.Pattern(lambda x: x.sin(), lambda x: x.cos(), [X], name="wrong")
    lab = fxlab.explore(lambda x: (F.silu(x) * x).sin(), X, patterns=["silu_mul", "gelu", wrong])
    widget = workbench(lab)
    for action in ("verify", "profile", "generate"):
        widget.act(action)
        finish(widget)
    lab.benchmark(seconds=0.01), lab.benchmark(seconds=0.01), lab.ablate(seconds=0.01)
    for view in Scenes(lab.trace._detached()).every_view():
        widget.view = view
        assert widget.scene["view"] == view and not widget.status
    widget.view = "timing"
    assert {card["kind"] for card in widget.scene["cards"]} == {
        "benchmark",
        "history",
        "ablate",
        "verify",
        "profile",
        "savings",
    }
    assert "wrong outputs" in widget.outline["headline"]["text"]
    widget.view = widget.scene["fault"]
    assert widget.scene["changes"][widget.scene["number"]].startswith("wrong")
    widget.view = f"whole/{len(widget.outline['steps']) - 1}/0/"
    assert "fx-heat" in widget.scene["panes"][0]["body"]


def test_an_error_in_a_callback_shows_and_the_lab_stays_as_it_was():
    def needs_fusion(gm):
        assert "silu_mul" in gm.code, "not fused"

    lab = fxlab.explore(
        lambda x: F.silu(x) * x, X, pipeline=fxlab.Pipeline.default().insert_after("fuse", needs_fusion)
    )
    widget = workbench(lab)
    widget.act("switch", kind="pattern", name="silu_mul", on=False)
    assert "not fused" in widget.status["error"] and lab.patterns["silu_mul"] and row(widget, "silu_mul")["on"]


def test_long_work_shows_progress_and_stops(monkeypatch):
    running, stopped = threading.Event(), threading.Event()

    def timer(run):
        running.set()
        stopped.wait(60)
        return 1.0

    monkeypatch.setattr(timing, "timer_for", lambda device: timer)
    lab = fxlab.explore(torch.sin, X)
    widget = workbench(lab)
    widget.act("benchmark")
    assert running.wait(60) and widget.status == {"busy": "Warming up"}
    widget.act("stop")
    stopped.set()
    finish(widget)
    assert widget.status == {"notice": "Stopped."} and not lab.trace.measurements
