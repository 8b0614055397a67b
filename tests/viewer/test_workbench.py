import subprocess
import sys
import threading
import types
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.viewing import User, benchmark, graph, op, outline_of, scene_at

import fxlab
from fxlab import examples
from fxlab.measure import timing
from fxlab.trace.explanation import Difference, Explanation, Miss
from fxlab.trace.records import Measurement, Step, Switch
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.timeline import Timeline

pytestmark = pytest.mark.usefixtures("reference_kernels")
X = torch.randn(4, 8)
WIDGET = "application/vnd.jupyter.widget-view+json"


def wrong_lab():
    wrong = fxlab.Pattern(lambda x: x.sin(), lambda x: x.cos(), [X], name="wrong")
    lab = fxlab.explore(lambda x: (F.silu(x) * x).sin().exp(), X, patterns=["silu_mul", "gelu"])
    lab.add(wrong)
    return lab


def cards(user):
    return {card["kind"]: card for card in user.show(view="timing")["content"]["cards"]}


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
    user, other = User(lab), User(lab)
    user.switch("attention", False)
    assert not lab.patterns["attention"] and not other.pattern("attention")["on"]
    assert [pane["title"] for pane in user.widget.scene["panes"]] == ["when attention last fired", "now, without it"]
    assert "_softmax" in user.widget.scene["panes"][1]["nodes"]
    lab.patterns["attention"] = True
    assert user.pattern("attention")["count"] == 1
    assert user.widget.scene["content"]["changes"][user.widget.address.number].startswith("attention")
    user.do("target", name="inductor")
    assert lab.target == "inductor"


def test_every_view_of_a_measured_lab_renders():
    lab = wrong_lab()
    user = User(lab)
    for action in ("verify", "profile", "generate"):
        user.do(action)
    lab.benchmark(seconds=0.01), lab.benchmark(seconds=0.01), lab.ablate(seconds=0.01)
    for address in Scenes(Timeline(lab.trace._detached())).every_address():
        assert user.show(**address.to_json())["address"] == address.to_json() and not user.widget.status
    shown = cards(user)
    assert shown.keys() == {"benchmark", "history", "ablate", "verify", "profile", "savings"}
    assert "wrong outputs" in user.widget.outline["headline"]["text"]
    fault = shown["verify"]["links"][0]
    scene = user.show(**fault["address"])
    assert scene["content"]["changes"][user.widget.address.number].startswith("wrong")
    assert [name for _, name in fault["picks"]] == ["cos_default"] and "cos_default" in scene["panes"][1]["nodes"]
    scene = user.show(**shown["profile"]["links"][0]["address"])
    assert "fx-heat" in scene["panes"][0]["body"] and scene["content"]["legend"]["name"] == "time"


def test_an_error_in_a_callback_shows_and_the_lab_stays_as_it_was():
    def needs_fusion(gm):
        assert "silu_mul" in gm.code, "not fused"

    lab = fxlab.explore(
        lambda x: F.silu(x) * x, X, pipeline=fxlab.Pipeline.default().insert_after("fuse", needs_fusion)
    )
    user = User(lab)
    user.switch("silu_mul", False)
    assert "not fused" in user.widget.status["error"] and lab.patterns["silu_mul"] and user.pattern("silu_mul")["on"]
    assert user.widget.done == 1  # or the browser would go on showing the box unticked


@pytest.fixture
def held_timer(monkeypatch):
    running, released = threading.Event(), threading.Event()

    def timer(run):
        running.set()
        released.wait(60)
        return 1.0

    monkeypatch.setattr(timing, "timer_for", lambda device: timer)
    return running, released


def test_long_work_shows_progress_and_stops(held_timer):
    running, released = held_timer
    lab = fxlab.explore(torch.sin, X)
    user = User(lab)
    user.send("benchmark")
    assert running.wait(60) and user.widget.status == {"busy": "Warming up", "stoppable": True}
    user.send("stop")
    released.set()
    user.finish()
    assert user.widget.status == {"notice": "Stopped."} and not lab.trace.measurements


def test_a_switch_during_a_measurement_waits_its_turn(held_timer):
    running, released = held_timer
    lab = fxlab.explore(lambda x: F.silu(x) * x, X)
    user = User(lab)
    user.send("benchmark")
    assert running.wait(60)
    user.send("switch", kind="pattern", name="silu_mul", on=False)
    released.set()
    user.finish()
    assert not lab.patterns["silu_mul"] and user.widget.done == 2 and lab.trace.measurements[0].stale


def test_a_timing_is_current_only_for_its_own_switches():
    lab = wrong_lab()
    user = User(lab)
    lab.benchmark(seconds=0.01)
    assert user.widget.outline["headline"]["tone"] == "bad" and set(lab.timings.added) == {"wrong"}
    user.switch("wrong", False)
    assert user.widget.outline["headline"]["text"] == "not timed as it is now" and cards(user)["benchmark"]["stale"]
    lab.benchmark(seconds=0.01)
    assert "wrong" in cards(user)["benchmark"]["setup"].partition("off: ")[2]
    user.switch("wrong", True)
    assert not cards(user)["benchmark"]["stale"] and cards(user)["benchmark"]["wrong"]
    assert [row[-1] for row in cards(user)["history"]["rows"]] == ["stale", "current, WRONG OUTPUTS"]


@pytest.mark.parametrize(
    ("run", "text", "tone"),
    [
        (benchmark(1.5, 1.4, 1.6, variant="inductor"), "1.50× eager", "good"),
        (benchmark(0.8, 0.7, 0.9), "0.80× eager · slower", "slow"),
        (benchmark(1.02, 0.9, 1.1), "1.02× eager · within noise", "plain"),
        (benchmark(1.5, 1.4, 1.6, correct=False), "1.50× eager · wrong outputs", "bad"),
    ],
)
def test_only_a_right_and_measurable_gain_is_green(run, text, tone):
    headline = outline_of(fxlab.Trace(measurements=(replace(run, off=("gelu",), added=("mine",)),)))["headline"]
    assert headline == {"text": text, "tone": tone, "setup": "aten on cpu · off: gelu · added: mine"}


def test_generated_code_goes_when_a_switch_changes_and_stays_for_a_measurement(monkeypatch):
    monkeypatch.setattr(fxlab.Lab, "generated_code", lambda self: {"kernel": "void kernel() {}"})
    lab = fxlab.explore(lambda x: F.silu(x) * x, X, backend=fxlab.backend())
    user = User(lab)
    user.show(view="generated")
    user.do("generate")
    lab.verify()
    assert user.widget.scene["content"] == {"code": {"kernel": "void kernel() {}"}}
    user.switch("silu_mul", False)
    assert user.widget.scene["content"] == {"code": None} and not user.widget.status


def test_nodes_are_shaded_by_error_with_figures_and_a_legend():
    before = graph(op("neg", "x"), op("sin", "neg"), op("exp", "sin"))
    after = graph(op("neg", "x"), op("cos", "neg"), op("exp", "cos"))
    rows = (("neg", 0.0, False), ("cos", 0.4, True), ("exp", float("nan"), True))
    errors = Measurement("node_errors", "", "", (), ("node", "error", "wrong"), rows, place=("g", "pass", "cos"))
    verdict = Measurement("verify", "", "", (), ("value", "ok"), (("output", False),), place=("g", "pass"))
    steps = [Step("g", "", "pass", before, before), Step("g", "", "pass", before, after)]
    trace = fxlab.Trace(steps=steps, measurements=(verdict, errors))
    (card,) = scene_at(trace, "timing")["content"]["cards"]
    link = card["links"][-1]
    assert (link["address"], link["picks"]) == ({"view": "whole", "step": "1"}, [(-1, "cos")])
    scene = scene_at(trace, "whole", 1)
    assert all(f">{label}<" in scene["panes"][0]["body"] for label in ("0", "✗ 0.4", "✗ nan"))
    assert "relative error" in scene["content"]["legend"]["meaning"]
    assert not scene_at(trace, "whole", 1, shading="none")["content"]["legend"]
    stale = replace(trace, measurements=(replace(errors, stale=True),))
    assert not scene_at(stale, "whole", 1)["content"]["shadings"]


def test_a_failed_verification_leads_to_the_first_wrong_node():
    user = User(wrong_lab())
    user.do("verify")
    link = cards(user)["verify"]["links"][-1]
    (pane,) = user.show(**link["address"])["panes"]
    assert "cos" in pane["nodes"][link["picks"][0][1]]["call"] and "✗" in pane["body"]


@pytest.mark.slow
def test_the_reproducer_gets_a_name_that_is_free(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repro.py").write_text("mine")
    user = User(wrong_lab())
    user.show(view="timing")
    user.do("reproducer")
    path, script = user.widget.scene["content"]["reproducer"]
    assert path.endswith("repro_2.py") and script == (tmp_path / "repro_2.py").read_text() and "assert" in script
    assert (tmp_path / "repro.py").read_text() == "mine"
    user.switch("wrong", False)
    assert user.widget.scene["content"]["reproducer"] is None


def test_a_saved_trace_offers_only_the_whys_that_it_can_answer():
    misses = tuple(Miss(name, "absent", (Difference("absent", name),)) for name in ("sfdp_1", "sfdp_2"))
    switches = tuple(Switch("pattern", name) for name in ("sfdp_1", "sfdp_2", "other"))
    trace = fxlab.Trace(switches=switches, explanations=(Explanation("sfdp_*", misses),))
    assert [row["why"] for row in outline_of(trace)["patterns"]] == [
        {"view": "why", "pattern": "sfdp_*"},
        {"view": "why", "pattern": "sfdp_*", "number": 1},
        None,
    ]
    assert trace.explain("sfdp_2").misses == misses[1:]
    assert "fxlab record --explain 'other'" in scene_at(trace, "why", pattern="other")["message"]


def test_in_colab_there_is_no_thread_and_the_bundle_names_the_widget_manager(monkeypatch):
    colab = types.SimpleNamespace(enable_custom_widget_manager=lambda: None)
    colab._widgets = types.SimpleNamespace(_installed_url="manager.js")
    monkeypatch.setitem(sys.modules, "google.colab.output", colab)
    lab = fxlab.explore(torch.sin, X)
    data, metadata = lab._repr_mimebundle_()
    assert WIDGET in data and metadata == {WIDGET: {"colab": {"custom_widget_manager": {"url": "manager.js"}}}}
    user, updates = User(lab), []
    user.widget.observe(lambda change: updates.append((threading.current_thread(), change["new"])), "status")
    user.send("verify")
    assert lab.trace.measurements and {thread for thread, _ in updates} == {threading.current_thread()}
    assert updates[0][1] == {"busy": "Starting", "stoppable": False} and updates[-1][1] == {}


@pytest.mark.slow
def test_work_without_pictures_imports_nothing_that_draws():
    program = (
        "import sys, torch, fxlab; lab = fxlab.explore(torch.sin, torch.ones(4));"
        "assert not {'fxlab.viewer', 'fxlab.cli', 'fxlab.explain.explainer'} & sys.modules.keys();"
        "print(lab, lab.patterns, lab.explain(), lab.verify(), lab.benchmark(seconds=0.01), lab.timings);"
        "assert not {'graphviz', 'anywidget', 'ipywidgets', 'matplotlib'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)
