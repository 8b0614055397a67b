"""Where the workbench is after a switch, and what it may then claim."""

import pytest
import torch
from support.viewing import User, scene_at

import fxlab
from fxlab import examples

pytestmark = pytest.mark.usefixtures("reference_kernels")


def site_of(user):
    return user.widget.scene["content"]["sites"][user.widget.address.site]


def test_the_layer_stays_from_pattern_to_pattern_also_among_folded_weights():
    user = User(fxlab.explore(*examples.llama(layers=4, length=8, width=16, device="cpu"), freeze=True))
    user.show(**user.pattern("attention")["fired"], site=2)
    for name in ("merge_linears", "silu_mul", "rope", "attention"):
        for on in (False, True):
            user.switch(name, on)
            assert site_of(user).startswith("layers.2"), (name, on)


def test_a_site_from_before_is_not_drawn_on_a_graph_whose_names_have_changed():
    def rename(gm):
        first, second = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
        first.name, second.name = second.name, first.name

    x = torch.ones(4)
    mine = fxlab.Pattern(lambda x: (x * 3).exp(), lambda x: x.exp() ** 3, [x], name="mine")
    pipeline = fxlab.Pipeline.default().insert_before("fuse", rename)
    user = User(fxlab.explore(lambda x: (x * 3).exp() + x.sin() * 5, x, patterns=[mine], pipeline=pipeline))
    user.show(**user.pattern("mine")["fired"])
    user.switch("mine", False)
    assert user.widget.scene["panes"][1]["title"] == "now, without it"
    user.do("switch", kind="pass", name="rename", on=False)
    assert [pane["title"] for pane in user.widget.scene["panes"]] == [""]


def test_a_saved_value_leads_back_to_the_forward_graph_where_no_joint_one_is_kept():
    trace = fxlab.explore(lambda x: x.exp().sin(), torch.ones(8, requires_grad=True), grad=True).trace
    backward = next(number for number, step in enumerate(trace.steps) if step.graph.endswith("backward"))
    link = scene_at(trace, "whole", backward)["panes"][0]["nodes"]["exp"]["story"][0]
    assert link["text"] == "comes from graph 0 forward"
    assert scene_at(trace, **link["address"])["panes"][-1]["nodes"]["exp"]["call"].startswith("aten.exp")
