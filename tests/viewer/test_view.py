import cProfile
import graphlib
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from support.graphs import aten, double_negation
from support.hostile import NAME, Hostile
from support.viewing import graph, op, scene_at
from torch import fx

import fxlab
from fxlab import examples
from fxlab.trace.records import Snapshot, Step
from fxlab.viewer import drawing
from fxlab.viewer.folding import PAGE_NODES, Folding
from fxlab.viewer.outline import search_index
from fxlab.viewer.page import page_data
from fxlab.viewer.payloads import Address
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.site_pictures import miss_pictures
from fxlab.viewer.timeline import Timeline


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
    assert [title for title, box in boxes.items() if "odd" in box.styles] == ["▸ layers.3"]
    assert "masked_fill" in boxes["▸ layers.3"].detail or "−ones" in boxes["▸ layers.3"].detail
    assert {"▸ attention", "▸ mlp"} <= set(titles(lab.trace.steps[0].before, "layers.3"))
    assert "▸ layers.0–2 ×3" in texts(lab.trace.steps[0].before.to_svg())


def test_search_finds_inputs_weights_and_the_output_of_every_graph():
    class Broken(torch.nn.Linear):
        def forward(self, tokens):
            hidden = super().forward(tokens)
            torch._dynamo.graph_break()
            return hidden.cos()

    timeline = Timeline(fxlab.explore(Broken(4, 4), torch.ones(2, 4)).trace)
    rows = list(timeline.rows.values())

    def graphs_with(word):
        found = [spans for name, text, spans in search_index(timeline) if word in f"{name} {text}"]
        return {rows[first].step.graph for spans in found for first, *_ in spans}

    first, second = timeline.graphs
    assert graphs_with("tokens") == graphs_with("weight") == {first}
    assert graphs_with("aten.cos") == {second} and graphs_with("output") == {first, second}


def test_it_opens_on_the_largest_rewrite_and_follows_its_nodes(lab):
    scenes = Scenes(Timeline(lab.trace))
    (scene,) = scenes.render(scenes.first_address())
    first = scene["content"]["changes"][0], scene["content"]["sites"][0]
    assert first in (("gelu · ×6", "layers.0.mlp"), ("attention · ×5", "layers.0.attention"))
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
    chain = fx.Graph()
    node = chain.placeholder("x")
    for index in range(10_000):
        node = chain.call_function(aten.neg.default if index in (5000, 5001, 7000) else aten.sin.default, (node,))
    chain.output(node)
    with fxlab.record() as trace:
        double_negation().apply(fx.GraphModule({}, chain))
    assert trace.explain("cancel").rewrote == 1 and fxlab.load(trace.save(tmp_path / "t")) == trace
    assert len(titles(trace.steps[0].after)) <= PAGE_NODES + 1 and "Page 1 of 209" in texts(
        trace.steps[0].after.to_svg()
    )
    assert "image/svg+xml" in trace._repr_mimebundle_()


def test_layout_needs_no_system_graphviz_and_has_a_time_limit(lab, monkeypatch):
    def too_slow(command, timeout, **_):
        raise subprocess.TimeoutExpired(command, timeout)

    monkeypatch.setattr(shutil, "which", lambda name: None)
    drawing._layouts.cache_clear()
    assert "output" in texts(lab.trace.steps[-1].after.to_svg())
    drawing._layouts.cache_clear()
    monkeypatch.setattr(subprocess, "run", too_slow)
    with pytest.raises(fxlab.FxlabError, match="took over"):
        lab.trace.steps[-1].after.to_svg()


def test_a_step_that_a_switch_has_emptied_shows_its_graph():
    lab = fxlab.explore(lambda x: torch.nn.functional.silu(x) * x.cos(), torch.ones(4))
    address = Scenes(Timeline(lab.trace)).first_address()
    lab.patterns["silu_mul"] = False
    (scene,) = Scenes(Timeline(lab.trace)).render(address)
    assert scene["content"]["caption"] == "fuse changed nothing" and "silu" in scene["panes"][0]["nodes"]


def test_a_miss_in_the_arguments_shows_them_on_both_sides():
    pattern = fxlab.Pattern(lambda x: x.sin() * 2.0 - x, lambda x: x, [torch.ones(2)], name="mine")
    lab = fxlab.explore(lambda y: y - y.sin() * 3.0, torch.ones(4), patterns=[pattern])
    pictures = miss_pictures(lab.explain("mine").misses[0])
    assert [[box.detail for box in picture.boxes if "differs" in box.styles] for picture in pictures] == [
        ["(sin(…), 2.0)", "(mul(…), x)"],
        ["(sin, 3.0)", "(y, mul)"],
    ]


def test_frozen_weights_keep_their_names():
    lab = fxlab.explore(*examples.convnet(side=8, width=4, device="cpu"), freeze=True)
    first = next(step for step in lab.trace.steps if step.rewrites).rewrites[-1]
    assert {"0.0.weight", "0.1.running_mean"} <= {node.label for node in first.removed}
    assert "module 0.0" in {node.where for node in first.removed}


def test_each_layer_and_each_site_has_a_view_of_its_own(lab):
    scene = scene_at(lab.trace, "whole", 0, scope="layers.5.mlp")
    assert [(crumb["title"], crumb["layers"]) for crumb in scene["content"]["crumbs"]] == [
        ("layers.5", ["layers.4", "layers.5"]),
        ("mlp", ["layers.5.mlp"]),
    ]
    gelu = next(iter(Timeline(lab.trace).rewrites["gelu"]))
    scene = scene_at(lab.trace, "change", gelu.step, number=gelu.number, site=4)
    assert scene["content"]["sites"][4] == "layers.4.mlp"
    assert any("layers.4.mlp" in node["facts"] for node in scene["panes"][1]["nodes"].values())


@pytest.mark.parametrize(("scope", "shown"), [("layers.3.nothing", "layers.3"), ("decoder.block", None)])
def test_a_module_that_a_graph_lacks_gives_way_to_the_nearest_that_it_has(lab, scope, shown):
    scene = scene_at(lab.trace, "whole", 0, scope=scope, page=7)
    assert (scene["address"].get("scope"), scene["address"].get("page")) == (shown, None)
    assert all(pane["boxes"] for pane in scene["panes"])


def test_a_wide_cat_says_how_many_inputs_are_in_its_last_box():
    names = [f"x{index}" for index in range(30)]
    picture = Folding(graph(op("cat", *names))).picture()
    assert "… 25 more inputs" in [box.title for box in picture.boxes]
    feeding = {tail for tail, head in picture.arrows if head == "cat"}
    assert [name for box in picture.boxes if box.key in feeding for name in box.nodes] == names


def chain_of(modules):
    names = ["x", *(f"sin_{index}" for index in range(len(modules)))]
    return graph(*(op(names[index + 1], names[index], module=module) for index, module in enumerate(modules)))


def layer(index):
    return [f"h.{index}.attn", f"h.{index}.attn", f"h.{index}.mlp", f"h.{index}.mlp"]


@pytest.mark.parametrize(
    ("modules", "boxes"),
    [
        ([""] * 3 + layer(0) + layer(1) + [""] * 3, ["▸ (own ops)", "▸ h.0–1 ×2", "▸ (own ops)"]),
        (["shared"] * 3 + ["other"] * 3 + ["shared"] * 3, ["▸ shared", "▸ other", "▸ shared"]),
        ([*layer(0), "", *layer(1), "", *layer(2)], ["▸ h.0", "▸ h.1", "▸ h.2"]),
    ],
    ids=["around the layers", "a module called twice", "between the layers"],
)
def test_no_arrow_runs_back_into_a_box(modules, boxes):
    picture = Folding(chain_of(modules)).picture()
    sorter = graphlib.TopologicalSorter()
    for tail, head in picture.arrows:
        sorter.add(head, tail)
    opening = {box.key: box.title for box in picture.boxes if box.opens}
    assert [opening[key] for key in sorter.static_order() if key in opening] == boxes


def test_the_page_costs_calls_in_proportion_to_the_nodes():
    def calls(count):
        snapshot = chain_of([""] * count)
        nodes = list(snapshot.nodes)
        nodes[1:-1:10] = [node._replace(target="aten.cos.default") for node in nodes[1:-1:10]]
        trace = fxlab.Trace(steps=[Step("graph", "", "pass", snapshot, Snapshot(tuple(nodes)))])
        profile = cProfile.Profile()
        profile.runcall(page_data, trace)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(3000) < 11 * calls(300)


def test_an_address_survives_json_and_a_bad_one_is_refused():
    address = Address("whole", "12", scope="a/b.c", page=2)
    assert Address.from_json(address.to_json()) == address
    for bad in ({"view": "nothing"}, {"view": "whole", "page": "2"}, {"view": "why", "other": 1}):
        with pytest.raises(fxlab.FxlabError, match="no view"):
            Address.from_json(bad)
