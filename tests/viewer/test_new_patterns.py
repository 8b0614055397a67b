"""The workbench's buttons that write a pattern."""

import pytest
import torch
from support.patterns import applied, registered
from support.viewing import User, scene_at, step_number, wait_for

import fxlab
from fxlab.viewer.workbench import Workbench

X = torch.linspace(-2, 2, 8)
WHY = {"view": "why", "pattern": "gate"}

pytestmark = pytest.mark.usefixtures("reference_kernels")


def gate(x):
    return (x / 4).sigmoid()


def written_out(x):
    return 1 / (1 + (x / -4).exp())


def model(x):
    return (x * 0.25).sigmoid(), x.sin().cos().tanh()


@pytest.fixture
def lab():
    return fxlab.explore(model, X, patterns=[fxlab.Pattern(gate, written_out, [X])])


def test_a_repair_is_added_and_shown_with_its_code(lab):
    user = User(lab)
    assert user.show(**WHY)["content"]["may_repair"]
    user.do("repair", address=WHY)
    content = user.widget.scene["content"]
    assert lab.trace.rewrite_counts() == {"gate_repaired": 1} and content["changes"] == ["gate_repaired · ×1"]
    assert "worse by count" in content["caption"]

    # Once the user has taken the pattern over, that code is no longer known to be what runs.
    exec(content["written"]["code"].replace("-4", "-4.0").replace("0.25", "0.250"), names := {})
    lab.add(names["pattern"])
    assert user.widget.scene["content"]["changes"] == ["gate_repaired · ×1"]
    assert user.widget.scene["content"]["written"] is None


def test_without_a_lab_a_repair_is_written_to_be_pasted(tmp_path):
    trace = applied(registered(gate, [X], written_out), model, X)
    widget = Workbench(trace)
    for action in ("show", "repair"):
        widget.handle({"action": action, "address": WHY})
    wait_for(widget)
    assert "pattern.register(my_pass)" in widget.scene["content"]["written"]["code"] and not widget.status
    assert not scene_at(fxlab.load(trace.save(tmp_path / "t")), "why", pattern="gate")["content"]["may_repair"]


def test_a_miss_that_would_change_the_results_is_not_called_verified_and_its_repair_is_refused():
    lab = fxlab.explore(lambda x: (x / 4).tanh().sigmoid(), X, patterns=[fxlab.Pattern(gate, written_out, [X])])
    user = User(lab)
    assert user.show(**WHY)["content"]["verdict"] == "Not a fix"
    user.do("repair", address=WHY)
    assert "does not compute what your model does" in user.widget.status["error"] and not lab.trace.rewrite_counts()


def test_no_repair_is_offered_for_a_pattern_with_a_handler():
    lab = fxlab.explore(lambda x: (silu := torch.nn.functional.silu(x)) * x.cos() + silu.mean(), X)
    assert not User(lab).show(view="why", pattern="silu_mul")["content"]["may_repair"]


def test_selected_nodes_become_a_pattern_or_are_refused(lab):
    user, address = User(lab), {"view": "whole", "step": str(step_number(lab.trace, "fuse"))}
    user.do("make_pattern", address=address, nodes=["sin", "tanh"])
    assert "cos lies between them" in user.widget.status["error"]
    user.do("make_pattern", address=address, nodes=["sin", "cos", "tanh"])
    assert not user.widget.status and user.widget.scene["content"]["written"]["name"] == "fused_sin_cos_tanh"
    assert lab.trace.rewrite_counts() == {"fused_sin_cos_tanh": 1}
