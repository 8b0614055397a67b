"""What must hold for every view of every trace, checked on all that the offline page stores for several models."""

import graphlib
import re
from pathlib import Path

import pytest
import torch
from support import zoo
from support.viewing import recorded_compile

import fxlab
from fxlab import examples
from fxlab.trace.diff import NodePairing, changes
from fxlab.viewer.page import page_data
from fxlab.viewer.payloads import Address
from fxlab.viewer.timeline import Timeline

SMALL = {"length": 8, "width": 16, "device": "cpu"}


def two_graphs(x):
    y = torch.cat([x.sin() + index for index in range(30)]).softmax(0)
    torch._dynamo.graph_break()
    return y.view(y.shape[0] // 2, 2).cos() + y.view(y.shape[0] // 2, 2).cos()


def stock(example, **options):
    model, args = example
    return recorded_compile(model, *args, **options)


def transformers_gpt2():
    model, inputs = zoo.gpt2(length=8)
    return fxlab.explore(model, (), inputs, patterns=["attention", "gelu", "add_layer_norm"]).trace


TRACES = {
    "llama": lambda: fxlab.explore(*examples.llama(layers=2, **SMALL), patterns=["attention", "rms_norm"]).trace,
    "frozen convnet": lambda: fxlab.explore(*examples.convnet(side=8, width=4, device="cpu"), freeze=True).trace,
    "transformers' GPT-2": transformers_gpt2,
    "dynamic, with a graph break": lambda: fxlab.explore(two_graphs, torch.ones(4), dynamic=True).trace,
    "Inductor, inference": lambda: stock(examples.gpt(layers=2, **SMALL)),
    "Inductor, training": lambda: stock(examples.llama(layers=1, **SMALL), backward=True),
    "format 1": lambda: fxlab.load(Path(__file__).parents[1] / "trace" / "format_1.fxtrace"),
}


@pytest.fixture(scope="module", params=TRACES)
def viewed(request):
    torch.manual_seed(0)
    trace = TRACES[request.param]()
    trace._explainer = None  # misses draw patterns too, whose nodes are in no graph
    data = page_data(trace)
    scenes = {Address.from_json(scene["address"]): scene for scene in data["scenes"]}
    return Timeline(trace), scenes, data["index"]


def graph_panes(timeline, scenes):
    """Each pane of the Graph tab, with the nodes that its side of its step has or had on the way."""
    for address, scene in scenes.items():
        if address.view in ("change", "whole"):
            step = timeline.row(address).step
            passing = [node for rewrite in step.rewrites for node in rewrite.before + rewrite.after]
            for pane in scene["panes"]:
                snapshot = step.before if pane["title"] == "before" else step.after
                yield pane, [*snapshot.nodes, *(passing if address.view == "change" else ())]


@pytest.mark.slow
def test_every_node_in_a_picture_is_in_the_trace(viewed):
    timeline, scenes, _ = viewed
    for pane, nodes in graph_panes(timeline, scenes):
        calls = {(node.name, "" if node.op == "placeholder" else f"{node.target}({node.args})") for node in nodes}
        assert {(name, details["call"]) for name, details in pane["nodes"].items()} <= calls
        assert pane["body"].count('class="fx-box') == len(pane["boxes"])


def really_changed(step):
    """The names, before and after, that some change must show. Worked out here without the viewer's help."""
    old, new = step.before.by_name, step.after.by_name
    if step.retraced:
        if not any(node.origins for node in new.values()):
            return set(), set()
        return ({name for name, node in side.items() if node.op.startswith("call")} for side in (old, new))
    kept = old.keys() & new.keys()
    same_inputs = {name for name in kept if {*old[name].inputs, *new[name].inputs} <= kept}
    edited = {name for name in kept if old[name].target != new[name].target}
    edited |= {name for name in same_inputs if old[name].args != new[name].args}
    return old.keys() - kept | edited, new.keys() - kept | edited


def test_every_changed_node_is_in_some_change_and_is_drawn_there(viewed):
    timeline, scenes, _ = viewed
    rows = [row for row in timeline.rows.values() if row.step.changed]
    assert rows
    for row in rows:
        marked = set(), set()
        for number, change in enumerate(changes(row.step)):
            for index, site in enumerate(change.sites):
                panes = scenes[Address("change", row.id, number, index, pattern=site.pattern)]["panes"]
                for names, nodes, pane in zip(marked, (site.removed, site.added), panes, strict=True):
                    own = {node.name for node in nodes} | {node.name for node, _ in site.edits}
                    assert own <= pane["nodes"].keys()
                    names |= own
        before, after = really_changed(row.step)
        assert before <= marked[0] and after <= marked[1], row.step


def test_every_link_selects_the_nodes_that_it_names(viewed):
    timeline, scenes, _ = viewed
    links = 0
    for pane, _ in graph_panes(timeline, scenes):
        for name, details in pane["nodes"].items():
            for link in details["story"]:
                links += 1
                target = scenes[Address.from_json(link["address"])]
                (side, first), *others = link["picks"]
                there = target["panes"][side]["nodes"][first]
                assert (first, there["source"]) == (name, details["source"])
                assert link in there["story"]  # so it is the same node, and no namesake
                named = re.search(r" (?:from|with|into) (.+?)(?: and \d+ more)?$", link["text"])
                assert [other for _, other in others] == (named[1].split(", ") if named else [])
                assert all(other in target["panes"][index]["nodes"] for index, other in others)
    assert links


def test_search_finds_every_node_in_a_picture_that_shows_it(viewed):
    timeline, scenes, index = viewed
    rows, found = list(timeline.rows.values()), set()
    for name, _, spans in index:
        for first, last, scope, page in spans:
            for row in rows[first : last + 1]:
                scene = scenes[Address("whole", timeline.alike[row.id].id, scope=scope, page=page)]
                assert name in scene["panes"][-1]["nodes"]
                found.add((row.id, name))
    assert found == {(row.id, node.name) for row in rows for node in row.step.after.nodes}


def test_no_picture_of_a_whole_graph_has_a_circle(viewed):
    timeline, _, _ = viewed
    for rows in timeline.graphs.values():
        for folding in (timeline.folding(rows[0].step.before), timeline.folding(rows[-1].step.after)):
            for scope in folding.scopes:
                picture, sorter = folding.picture(scope), graphlib.TopologicalSorter()
                for tail, head in picture.arrows:
                    sorter.add(head, tail)
                assert set(sorter.static_order()) <= {box.key for box in picture.boxes}


def test_a_comparison_of_a_graph_before_and_after_draws_all_that_it_cannot_pair(viewed):
    for rows in viewed[0].graphs.values():
        first, second = rows[0].step.before, rows[-1].step.after
        assert not NodePairing(second, second).changes
        pairing = NodePairing(first, second)
        sites = [site for change in pairing.changes for site in change.sites]
        assert all(set(site.before) <= set(first.nodes) and set(site.after) <= set(second.nodes) for site in sites)
        removed, added = [n.name for s in sites for n in s.removed], [n.name for s in sites for n in s.added]
        assert sorted([*removed, *pairing.partners.values()]) == sorted(first.by_name)
        assert sorted([*added, *pairing.partners]) == sorted(second.by_name)
