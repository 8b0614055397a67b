import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from support.graphs import aten, double_negation
from support.hostile import NAME, Hostile
from torch import fx

import fxlab
from fxlab import examples
from fxlab.viewer import layout
from fxlab.viewer.folding import PAGE_NODES, Folding
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.sites import miss_pictures


def titles(snapshot, scope=""):
    return [box.title for box in Folding(snapshot).picture(scope).boxes]


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture(scope="module")
def lab():
    model, args = examples.gpt(layers=6, length=8, width=16, device="cpu")
    model.layers[3].attention.causal = False
    return fxlab.explore(model, args, patterns=["attention", "gelu"])


def test_identical_layers_fold_and_an_odd_one_stands_out(lab):
    boxes = {box.title: box for box in Folding(lab.trace.steps[0].before).picture().boxes if box.opens}
    assert {"▸ layers.0–2 ×3", "▸ layers.3", "▸ layers.4–5 ×2"} <= boxes.keys()
    assert [title for title, box in boxes.items() if "odd" in box.roles] == ["▸ layers.3"]
    assert "masked_fill" in boxes["▸ layers.3"].detail or "−ones" in boxes["▸ layers.3"].detail
    assert {"▸ attention", "▸ mlp"} <= set(titles(lab.trace.steps[0].before, "layers.3"))
    assert "▸ layers.0–2 ×3" in texts(lab.trace.steps[0].before.to_svg())


def test_search_finds_every_node_in_a_picture_that_shows_it(lab):
    scenes = Scenes(lab.trace)
    rows = scenes.render("index/0")[0]["rows"]
    assert len(rows) == sum(node.kind in ("compute", "view") for node in scenes.steps[0].after.nodes)
    for name, _, _, place, _ in rows[::23]:
        assert name in scenes.render(f"whole/0/{place}")[0]["panes"][0]["nodes"]


def test_it_opens_on_the_largest_rewrite_and_follows_its_nodes(lab):
    scenes = Scenes(lab.trace)
    (scene,) = scenes.render(scenes.first_view())
    assert scene["changes"][0].startswith(("gelu · layers.0.mlp · ×6", "attention · layers.0.attention · ×5"))
    before, after = (
        [event["text"] for node in pane["nodes"].values() for event in node["story"]] for pane in scene["panes"]
    )
    assert any(text.startswith("replaced by") for text in before) and any(text.startswith("made by") for text in after)


def test_graph_text_stays_text(tmp_path):
    trace = fxlab.explore(Hostile(), torch.ones(2, 4)).trace
    assert f"blocks.{NAME}" in {node.module for node in trace.steps[0].before.nodes}
    assert any("<script>" in text for text in texts(trace.steps[0].before.to_svg()))
    assert any("<script>" in text for text in texts(trace._repr_mimebundle_()["image/svg+xml"]))
    assert "window·hit" not in trace.to_html(tmp_path / "t.html").read_text()


def test_a_chain_of_ten_thousand_nodes_is_paged_and_hits_no_recursion_limit(tmp_path):
    graph = fx.Graph()
    node = graph.placeholder("x")
    for index in range(10_000):
        node = graph.call_function(aten.neg.default if index in (5000, 5001, 7000) else aten.sin.default, (node,))
    graph.output(node)
    with fxlab.record() as trace:
        double_negation().apply(fx.GraphModule({}, graph))
    assert trace.explain("cancel").rewrote == 1 and fxlab.load(trace.save(tmp_path / "t")) == trace
    assert len(titles(trace.steps[0].after)) <= PAGE_NODES + 1 and "Page 1 of 209" in texts(
        trace.steps[0].after.to_svg()
    )
    assert "image/svg+xml" in trace._repr_mimebundle_()


def test_layout_needs_no_system_graphviz_and_has_a_time_limit(lab, monkeypatch):
    def too_slow(command, timeout, **_):
        raise subprocess.TimeoutExpired(command, timeout)

    monkeypatch.setattr(shutil, "which", lambda name: None)
    layout._layouts.cache_clear()
    assert "output" in texts(lab.trace.steps[-1].after.to_svg())
    layout._layouts.cache_clear()
    monkeypatch.setattr(subprocess, "run", too_slow)
    with pytest.raises(fxlab.FxlabError, match="took over"):
        lab.trace.steps[-1].after.to_svg()


def test_a_step_that_a_switch_has_emptied_shows_its_graph():
    lab = fxlab.explore(lambda x: torch.nn.functional.silu(x) * x.cos(), torch.ones(4))
    view = Scenes(lab.trace).first_view()
    lab.patterns["silu_mul"] = False
    (scene,) = Scenes(lab.trace).render(view)
    assert scene["caption"] == "fuse changed nothing" and "silu" in scene["panes"][0]["nodes"]


def test_a_miss_in_the_arguments_shows_them_on_both_sides():
    pattern = fxlab.Pattern(lambda x: x.sin() * 2.0 - x, lambda x: x, [torch.ones(2)], name="mine")
    lab = fxlab.explore(lambda y: y - y.sin() * 3.0, torch.ones(4), patterns=[pattern])
    pictures = miss_pictures(lab.explain("mine").misses[0])
    assert [[box.detail for box in picture.boxes if "differs" in box.roles] for picture in pictures] == [
        ["(sin(…), 2.0)", "(mul(…), x)"],
        ["(sin, 3.0)", "(y, mul)"],
    ]


def test_frozen_weights_keep_their_names():
    lab = fxlab.explore(*examples.convnet(side=8, width=4, device="cpu"), freeze=True)
    first = next(step for step in lab.trace.steps if step.rewrites).rewrites[-1]
    assert {"0.0.weight", "0.1.running_mean"} <= {node.label for node in first.removed}
    assert "module 0.0" in {node.where for node in first.removed}
