"""Backends that split Dynamo's graph and compile each piece alone, as vLLM's does."""

import copy

import pytest
import torch
from support.graphs import assert_continuous, aten
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch.fx.passes.split_module import split_module

import fxlab

X, W = torch.randn(4, 4), torch.randn(4, 4)


def model(x, weight):
    return (x.sin().tanh().sin() @ weight).tanh().exp()


class SinToCos(CustomGraphModulePass):
    def __call__(self, gm):
        for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.cos.default
        gm.recompile()

    def uuid(self):
        return None


LOWER = aot_autograd(fw_compiler=lambda gm, _: (SinToCos()(gm), gm)[1])


def piecewise(compile_piece):
    def backend(gm, _):
        tanhs = [node for node in gm.graph.nodes if node.target == "tanh"]
        split = split_module(gm, None, lambda node: sum(tanh <= node for tanh in tanhs), keep_original_order=True)
        for name, piece in list(split.named_children()):
            piece = copy.deepcopy(piece)
            output = piece.graph.output_node()
            output.args = (tuple(output.all_input_nodes),)
            piece.recompile()
            inputs = [node.meta["example_value"] for node in piece.graph.find_nodes(op="placeholder")]
            compiled = compile_piece(piece, inputs)
            delattr(split, name)
            setattr(split, name, lambda *args, compiled=compiled: compiled(*args)[0])
        return lambda *args: split(*args)

    return backend


def ops_by_graph(trace):
    graphs = trace.running_graphs().items()
    return {label: [node.label for node in graph.nodes if node.op.startswith("call")] for label, graph in graphs}


@pytest.mark.parametrize("compile_piece", [LOWER, pytest.param(torch._inductor.compile, marks=pytest.mark.slow)])
def test_each_piece_is_a_graph_of_its_own(compile_piece):
    with fxlab.record() as trace:
        torch.compile(model, backend=piecewise(compile_piece))(X, W)
    sin = "cos" if compile_piece is LOWER else "sin"
    assert ops_by_graph(trace) == {
        "graph 0 piece 0": [sin],
        "graph 0 piece 1": ["tanh", sin, "mm"],
        "graph 0 piece 2": ["tanh", "exp"],
    }
    inputs = [node for node in trace.final_graphs()["graph 0 piece 1"].nodes if node.op == "placeholder"]
    assert [node.label for node in inputs] == ["sin", "weight"]
    assert_continuous(trace)


def test_a_piece_has_its_forward_graph_and_no_backward_graph_continues_another():
    with fxlab.record() as trace:
        torch.compile(model, backend=piecewise(LOWER))(X.clone().requires_grad_(), W).sum().backward()
    labels = list(trace.running_graphs())
    assert labels[:3] == [f"graph 0 piece {index} forward" for index in range(3)]
    assert labels[3:] == ["graph 0 backward", "graph 0 backward #2", "graph 0 backward #3"]


def test_verify_does_not_take_the_cut_for_a_wrong_step():
    lab = fxlab.explore(model, (X, W), backend=piecewise(LOWER))
    verdict = lab.verify()
    assert not verdict.ok and verdict.culprit in (None, "SinToCos") and "SinToCos" in str(verdict)
    lab.passes["SinToCos"] = False
    assert lab.verify().ok


def test_a_copy_is_no_piece():
    with fxlab.record() as trace:
        torch.compile(model, backend=lambda gm, inputs: LOWER(copy.deepcopy(gm), inputs))(X, W)
    assert list(trace.final_graphs()) == ["graph 0"]
