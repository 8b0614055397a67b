"""What a step is said to have changed."""

import random

import pytest
import torch
from support.graphs import aten, traced
from support.viewing import graph, op, outline_of, recorded_compile, recorded_pass, scene_at, step_number

import fxlab
from fxlab.trace.diff import changes, code_diff, moved
from fxlab.trace.records import GraphInfo, Rewrite, Snapshot, Step
from fxlab.viewer.site_pictures import change_pictures, figures

X = torch.ones(4)


def titles(step):
    return [change.title for change in changes(step)]


def retrace(before, after):
    return fxlab.Trace(steps=[Step("graph", "", "aot_autograd", before, after, retraced=True)])


def test_a_stock_compile_pairs_by_origin_and_not_by_name():
    trace = recorded_compile(lambda x: torch.nn.functional.silu(x.softmax(-1)) + x, torch.ones(2, 4))
    found = {change.title: change.sites[0] for change in changes(trace.steps[step_number(trace, "aot_autograd")])}
    assert figures(found["softmax → amax, sub, exp, sum, div"]) == "1 → 5 ops"
    (residual,) = found["add → add"].added
    assert "1" not in residual.args.split(", ") and len(residual.inputs) == 2


def test_without_origins_nothing_is_paired_and_there_are_no_figures():
    trace = retrace(graph(op("add", "x", "y")), graph(op("neg", "x"), op("add", "neg", literal="1")))
    scene = scene_at(trace, "change", 0)
    assert not scene["panes"] and "does not say which node came from which" in scene["message"]
    whole = scene_at(trace, "whole", 0)
    assert whole["pairs"] == [] and not any("fx-added" in p["body"] or "fx-edited" in p["body"] for p in whole["panes"])
    assert not any(node["story"] for pane in whole["panes"] for node in pane["nodes"].values())
    assert not scene_at(trace, "code", 0)["content"]["is_diff"]


def test_nodes_of_unknown_origin_stand_alone():
    before = graph(op("dropout", "x"), op("silu", "dropout"))
    trace = retrace(before, graph(op("sigmoid", "x", origins=("silu",)), op("mul", "x", "sigmoid")))
    assert {change.title: figures(change.sites[0]) for change in changes(trace.steps[0])} == {
        "silu → sigmoid": "1 → 1 op",
        "dropout: no successor known": "",
        "mul: no origin known": "",
    }


def test_edits_of_three_kinds_are_three_changes():
    def edit(graph):
        swaps = {aten.relu.default: aten.gelu.default, aten.sin.default: aten.cos.default}
        for node in graph.nodes:
            node.target = swaps.get(node.target, node.target)
            if node.target is aten.mul.Tensor:
                node.args = (node.args[0], 3)

    trace = recorded_pass(traced(lambda x: (x.relu().sin() * 2).relu(), X), edit)
    found = changes(trace.steps[step_number(trace, "edit")])
    assert {change.title: len(change.sites) for change in found} == {
        "relu → gelu": 2,
        "sin → cos": 1,
        "mul(_, 2) → mul(_, 3)": 1,
    }


def test_swapped_operands_are_a_change():
    assert titles(Step("", "", "", graph(op("sub", "x", "y")), graph(op("sub", "y", "x")))) == ["rewired sub"]


def test_an_edit_beside_a_rewrite_is_not_lost_in_its_context():
    before, after = graph(op("neg", "x"), op("sin", "neg")), graph(op("abs", "x"), op("sin", "abs", target="aten.cos"))
    rewrite = Rewrite("mine", "", before.nodes[:3], (*after.nodes[:2], op("sin", "abs")), ("neg",))
    assert titles(Step("", "", "", before, after, (rewrite,))) == ["mine", "sin → cos"]


@pytest.mark.parametrize(
    ("name", "function", "replacement"),
    [
        ("cse", lambda x: x.sin().exp() + x.sin().exp().tanh(), "= exp"),
        ("cse", lambda x: x.sin() + x.sin(), "= sin"),
        ("fold_constants", lambda x: x + torch.arange(4).float().exp(), "+ "),
    ],
)
def test_the_after_pane_shows_what_took_a_nodes_place(name, function, replacement):
    trace = fxlab.explore(function, X).trace
    (change,) = changes(trace.steps[step_number(trace, name)])
    after = change_pictures(change.sites[0])[1]
    feeding = {tail for tail, _ in after.arrows}
    assert any(box.title.startswith(replacement) and box.key in feeding for box in after.boxes)
    assert {box.key for box in after.boxes} == {key for arrow in after.arrows for key in arrow}


def test_each_piece_of_a_long_folded_chain_shows_the_constant():
    chain = [op("ones_0"), *(op(f"sin_{n}", f"sin_{n - 1}" if n else "ones_0") for n in range(60))]
    constant = op("folded")._replace(op="get_attr", kind="constant")
    step = Step("", "", "", graph(*chain, op("add", "x", "sin_59")), graph(constant, op("add", "x", "folded")))
    sites = [site for change in changes(step) for site in change.sites]
    assert len(sites) == 3 and all(("folded", "add") in change_pictures(site)[1].arrows for site in sites)


def test_bytes_count_every_input_or_are_not_given():
    before = graph(op("neg", "x", module="a"), op("add", "neg", "y", module="b"), op("sin", "add"))
    found = changes(Step("", "", "", before, graph(op("sin", "y"))))
    assert {change.title: figures(change.sites[0]) for change in found}["removed add"] == (
        "1 → 0 kernels, 48 B → 0 B moved"
    )
    without_inputs = Rewrite("mine", "", (op("neg", "x"), op("abs", "neg")), (op("exp", "x"),))
    assert figures(changes(Step("", "", "", before, before, (without_inputs,)))[0].sites[0]) == "2 → 1 kernel"


def test_a_joint_graph_is_not_counted_beside_its_halves():
    def training(forward):
        captured, joint, backward = graph(op("sin", "x")), graph(op("sin", "x"), forward), graph(op("cos", "x"))
        steps = [Step("g", "", "aot_autograd", captured, joint, retraced=True)]
        steps += [
            Step("g forward", "", "p", graph(forward), graph(forward)),
            Step("g back", "", "p", backward, backward),
        ]
        halves = (GraphInfo("g forward", part_of="g"), GraphInfo("g back", part_of="g"))
        return fxlab.Trace(steps=steps, graphs=(GraphInfo("g"), *halves))

    assert outline_of(training(op("exp", "x")))["sizes"] == "3 → 6 nodes"
    ops = fxlab.compare(training(op("exp", "x")), training(op("log", "x"))).ops
    assert ops.change.to_dict() == {"aten.exp.default": -1, "aten.log.default": 1}


def test_each_graph_has_its_function_line_and_reasons():
    snapshot = graph(op("sin", "x"))
    graphs = (
        GraphInfo("a", "forward", "src/model.py:10", "print", "src/model.py:12"),
        GraphInfo("b", "forward", "src/model.py:10", recompile="x changed size"),
        GraphInfo("b backward", part_of="b"),
    )
    trace = fxlab.Trace(steps=[Step(info.label, "", "p", snapshot, snapshot) for info in graphs], graphs=graphs)
    assert [(row["origin"], row["reasons"]) for row in outline_of(trace)["graphs"]] == [
        ("forward, model.py:10", ["Graph break at model.py:12: print"]),
        ("forward, model.py:10", ["Recompiled: x changed size"]),
        ("forward, model.py:10", []),
    ]
    assert [row["number"] for row in outline_of(trace)["steps"]] == [None, 0, None, 1, None, 2]


def test_a_diff_leads_from_one_graph_to_the_other():
    chance, nodes = random.Random(0), [op(f"sin_{index}", "x") for index in range(12)]
    for _ in range(200):
        before, after = (Snapshot(tuple(chance.sample(nodes, chance.randrange(12)))) for _ in range(2))
        lines = code_diff(before, after, context=12)
        for snapshot, signs in ((before, " -"), (after, " +")) if before != after else ():
            assert [line[1:] for line in lines if line[0] in signs] == snapshot.code.splitlines()
        assert code_diff(before, before) == []
    lines = code_diff(Snapshot(tuple(nodes)), Snapshot((*nodes[1:], nodes[0])), context=0)
    assert lines == ["@@ -1,1 +0,0 @@", f"-{nodes[0].line}", "@@ -12,0 +12,1 @@", f"+{nodes[0].line}"]


def test_a_node_that_passes_all_others_is_the_only_one_that_moved():
    first, *others = (op(f"sin_{index}", "x") for index in range(5))
    early, late = Snapshot((first, *others)), Snapshot((*others, first))
    assert moved(early, late) == moved(late, early) == {first.name}
