"""Compilers that return another module than they were given, and passes that nobody named."""

import copy

import pytest
import torch
from support.graphs import assert_continuous, aten
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.pattern_matcher import clone_graph
from torch.fx.experimental.proxy_tensor import make_fx

import fxlab

X = torch.randn(4)


def model(x):
    return torch.sin(x) + 1


class SinToCos(fx.Transformer):
    def call_function(self, target, args, kwargs):
        return super().call_function(torch.cos if target is torch.sin else target, args, kwargs)


def sin_to_tan(gm):
    for node in gm.graph.nodes:
        node.target = {torch.sin: torch.tan, aten.sin.default: aten.tan.default}.get(node.target, node.target)
    gm.recompile()
    return gm


def test_a_transformer_is_a_step_with_a_switch():
    lab = fxlab.explore(model, X, backend=lambda gm, _: SinToCos(gm).transform())
    (step,) = lab.trace.steps
    assert step.name == "SinToCos" and "torch.cos" in step.after.code and lab.verify().culprit == "SinToCos"
    lab.passes["SinToCos"] = False
    torch.testing.assert_close(lab(X), model(X))


def test_a_wrong_pass_that_traces_anew_is_not_called_right():
    def retrace(gm):
        return make_fx(SinToCos(gm).transform())(X)

    verdict = fxlab.explore(model, X, backend=lambda gm, _: retrace(gm), passes=[retrace]).verify()
    assert not verdict.ok and "could not check the graphs after retrace" in str(verdict)


def test_inductors_own_transformer_is_no_pass():
    with pytest.warns(fxlab.FxlabWarning, match="No step"), fxlab.record():
        clone_graph(fx.symbolic_trace(model))


@pytest.mark.parametrize(
    "backend",
    [
        lambda gm, _: sin_to_tan(copy.deepcopy(gm)),
        lambda gm, _: sin_to_tan(copy.deepcopy(gm)).forward,
        aot_autograd(fw_compiler=lambda gm, _: make_boxed_func(sin_to_tan(copy.deepcopy(gm)).forward)),
    ],
)
def test_the_copy_that_a_backend_returns_is_the_final_graph(backend):
    with fxlab.record() as trace:
        torch.testing.assert_close(torch.compile(model, backend=backend)(X), X.tan() + 1)
    (final,) = trace.final_graphs().values()
    assert ".tan" in final.code and ".sin" not in final.code
    assert_continuous(trace)


def test_a_pass_that_was_not_named_is_not_said_to_have_never_run():
    with fxlab.record() as trace:
        torch.compile(model, backend=lambda gm, _: sin_to_tan(gm))(X)
    explanation = trace.explain("sin_to_tan")
    assert not explanation.misses and "passes=[sin_to_tan]" in str(explanation)
