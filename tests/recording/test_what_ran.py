"""A trace must not speak as if its steps were the whole run, and a test can guard a fusion with it."""

import json
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement

import fxlab
from fxlab.cli.commands import main


@torch.library.custom_op("what_ran::padded_gate", mutates_args=())
def padded_gate(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x.new_zeros(len(x), 16)[:, : x.shape[1]].copy_(x.tanh() * y)


padded_gate.register_fake(lambda x, y: torch.empty_like(x))


def gate(x, y):
    return x.tanh() * y


def pass_with(replacement=lambda x, y: y * (2 * (2 * x).sigmoid() - 1)):
    patterns = PatternMatcherPass(pass_name="gates")
    register_replacement(gate, replacement, [torch.ones(2, 3), torch.ones(2, 3)], fwd_only, patterns)
    return patterns


def model(x, w):
    return (x @ w).tanh() * x + 1


def test_calls_past_the_recompile_limit_are_named_in_every_answer(tmp_path):
    def compiler(gm, _):
        patterns.apply(gm.graph)
        gm.recompile()
        return gm

    patterns = pass_with()
    limited = torch._dynamo.config.patch(recompile_limit=2)
    with pytest.warns(fxlab.FxlabWarning, match="calls of model .* eager mode"), limited, fxlab.record() as trace:
        compiled = torch.compile(model, backend=aot_autograd(fw_compiler=compiler), dynamic=False)
        for rows in (2, 3, 4):
            compiled(torch.ones(rows, 4), torch.ones(4, 4))
    for each in (trace, fxlab.load(trace.save(tmp_path / "run.fxtrace"))):
        assert "past its recompile_limit" in str(each.explain("gate"))


@pytest.mark.parametrize("recompiles", [False, True])
def test_code_that_is_older_than_its_graph_is_reported(recompiles):
    def compiler(gm, _):
        assert gm.code and patterns.apply(gm.graph)
        if recompiles:
            gm.recompile()
        return gm

    patterns = pass_with()
    with warnings.catch_warnings(action="ignore"), fxlab.record() as trace:
        torch.compile(model, backend=aot_autograd(fw_compiler=compiler))(torch.ones(2, 4), torch.ones(4, 4))
    assert ("gm.recompile()" in repr(trace)) != recompiles


def test_a_recompile_has_each_failed_guard_with_the_size_first_and_show_prints_it(tmp_path, capsys):
    def forward(**inputs):
        y = inputs["x"].sin() * len(inputs)
        return y.exp() if y.sum() > 0 else y

    with fxlab.record() as trace:
        compiled = torch.compile(forward, backend="eager", dynamic=False)
        for inputs in ({"x": torch.ones(6)}, {"x": torch.ones(1), "cache": None}, {"x": torch.ones(9)}):
            compiled(**inputs)
    first, _, last = (graph for graph in trace.graphs if graph.graph_break)
    size, other = last.recompile.split("; ")
    assert not first.recompile and size.endswith("expected 6, actual 9") and "(inputs) == 2" in other
    path = str(trace.save(tmp_path / "run.fxtrace"))
    main(["show", path])
    assert last.recompile in capsys.readouterr().out
    main(["show", path, "--json"])
    assert json.loads(capsys.readouterr().out)["graphs"][0]["graph_break"] == first.graph_break


def test_the_first_compile_of_a_function_behind_a_shared_decorator_is_no_recompile():
    def decorated(function):
        return lambda *args: function(*args)

    with fxlab.record() as trace:
        for function in (lambda x: x.sin(), gate):
            torch.compile(decorated(function), backend="eager")(*[torch.ones(2)] * function.__code__.co_argcount)
    assert [graph.recompile for graph in trace.graphs] == ["", ""]


@pytest.mark.slow
def test_a_wrong_fake_kernel_is_put_down_to_the_pattern_that_calls_it():
    patterns = pass_with(lambda x, y: padded_gate(x, y))
    with config.patch(post_grad_custom_post_pass=patterns.apply), pytest.raises(fxlab.FxlabError) as raised:
        fxlab.explore(model, (torch.ones(4, 12), torch.ones(12, 12)), backend="inductor")
    assert raised.value.culprit == "gate" and "(16, 1) and (12, 1)" in str(raised.value)


def scaled_by(values):
    scale = torch.tensor(values)
    return torch.fx.symbolic_trace(lambda x: x * scale)


class Scaled(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.linear, self.values = nn.Linear(9, 9), [*range(8), last]

    def forward(self, x):
        return self.linear(x) * torch.tensor(self.values).sin()


def with_branch(function):
    return fxlab.explore(lambda x: torch.cond(x.sum() > 0, lambda x: function(x), torch.cos, (x,)), torch.ones(2))


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (lambda layer: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), layer())), nn.ReLU, nn.GELU),
        (lambda slope: torch.fx.symbolic_trace(nn.Sequential(nn.LeakyReLU(slope))), 0.1, 0.2),
        (scaled_by, [1.0, 2.0], [1.0, 3.0]),
        (with_branch, torch.sin, torch.exp),
        (lambda heads: torch.fx.symbolic_trace(nn.Sequential(nn.TransformerEncoderLayer(8, heads))), 2, 4),
        (lambda mask: scaled_by(mask(torch.ones(256, 256)).tolist()), torch.tril, torch.triu),
        (lambda last: torch.export.export(Scaled(last), (torch.ones(9),)), 1.0, 2.0),
        (lambda last: fxlab.explore(Scaled(last), torch.ones(9), freeze=True), 1.0, 2.0),
    ],
    ids=["submodule", "setting", "constant", "subgraph", "hidden setting", "large", "exported", "folded"],
)
def test_same_looks_behind_a_name(make, one, other):
    assert fxlab.compare(make(one), make(one)).same
    comparison = fxlab.compare(make(one), make(other))
    assert not comparison.same and "+self." in comparison.diff


def test_a_variables_name_is_no_difference_but_which_input_is_read_is():
    def first(x, y):
        scores = x.sin()
        return scores - y

    def second(x, y):
        logits = x.sin()
        return logits - y

    def recorded(function):
        with fxlab.record() as trace:
            torch.compile(function, backend="eager")(torch.ones(2), torch.ones(2))
        return trace

    renamed = fxlab.compare(recorded(first), recorded(second))
    assert renamed.same and renamed.first is None
    assert not fxlab.compare(recorded(first), recorded(lambda x, y: y.sin() - x)).same


def test_without_codegen_the_passes_run_and_the_values_and_gradients_are_right(monkeypatch):
    monkeypatch.setattr(GraphLowering, "__init__", lambda *_, **__: pytest.fail("code was generated"))
    x, w = torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)
    with config.patch(post_grad_custom_post_pass=pass_with().apply), fxlab.record(codegen=False) as trace:
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(model)(x, w), model(x, w))
        gradients = [torch.autograd.grad(each(x, w).sum(), w) for each in (torch.compile(lambda x, w: x @ w), torch.mm)]
    torch.testing.assert_close(*gradients)
    trace.assert_rewrites({"gate": 1, "ga*": 1, "_sfdp_*": 0})


def test_a_failed_assertion_holds_the_explanation():
    with config.patch(post_grad_custom_post_pass=pass_with().apply), fxlab.record(codegen=False) as trace:
        torch.compile(lambda x, y: y.sin() * x.tanh())(torch.ones(4), torch.ones(4))
    with pytest.raises(AssertionError, match=r"(?s)gate rewrote 0, and not 1\..*operand_order"):
        trace.assert_rewrites({"gate": 1})
    with pytest.raises(AssertionError, match="Did you mean 'gate'"):
        trace.assert_rewrites({"gatte": 1})
    for wrong in ({"gaet": 0}, {}, {"gate": "1"}, ["gate"]):
        with pytest.raises(fxlab.FxlabError):
            trace.assert_rewrites(wrong)
