import cProfile

import pytest
import torch
from support.graphs import aten, double_negation, explored, final_ops, fired, negated_twice
from torch import nn

import fxlab
from fxlab.examples import RMSNorm
from fxlab.patterns.rms_norm import add_rms_norm_inplace_op

pytestmark = pytest.mark.usefixtures("reference_kernels")
X = torch.randn(4, 8)


def test_clean_up_removes_what_does_nothing():
    def model(x):
        (piece,) = x.clone().view(4, 8).split(8, 1)
        return (piece.detach().to(torch.float32) * 1.0).sin()

    assert final_ops(explored(model, X)) == ["sin"]


@pytest.mark.parametrize(
    "copy", [lambda x: x.clone(), lambda x: x.clone().t(), lambda x: x * 1, lambda x: torch.cat([x])]
)
def test_a_returned_copy_stays_a_copy(copy):
    assert explored(copy, X)(X).data_ptr() != X.data_ptr()


def test_a_copy_of_an_input_that_is_then_written_stays():
    def model(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return old.sum()

    a, b = torch.zeros(3), torch.ones(3)
    fxlab.explore(model, (a, b))(a, b)
    assert (a.tolist(), b.tolist()) == ([1, 1, 1], [0, 0, 0])


def test_cse_merges_equal_work_and_nothing_else():
    assert final_ops(explored(lambda x: x.sin() * x.sin(), X)) == ["sin", "mul"]
    explored(lambda i: ((i + 1).neg(), (i + 1.0).neg()), torch.arange(3))
    explored(lambda x: (1 / (x * 0.0), 1 / (x * -0.0)), X)
    first, second = explored(lambda x: (x.sin(), x.sin()), X)(X)
    assert first.data_ptr() != second.data_ptr()
    assert fxlab.explore(lambda x: torch.rand_like(x) - torch.rand_like(x), X)(X).abs().min() > 0


def test_constants_fold_but_random_and_returned_ones_do_not():
    assert final_ops(explored(lambda x: x + torch.arange(8).float().exp(), X)) == ["add"]
    lab = fxlab.explore(lambda x: (x + torch.rand(8), torch.ones(3)), X)
    noisy, ones = lab(X)
    ones.zero_()
    assert not torch.equal(lab(X)[0], noisy) and lab(X)[1].sum() == 3


def test_frozen_weights_follow_changes_and_layers_that_share_a_graph():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(8))

        def forward(self, x):
            torch._dynamo.graph_break()
            return x * self.weight.exp()

    model = nn.Sequential(Layer(), Layer())
    lab = explored(model, X, freeze=True)
    assert "exp" not in final_ops(lab)
    with torch.no_grad():
        model[1].weight.mul_(2)
        torch.testing.assert_close(lab(X), model(X))


@pytest.mark.parametrize("change", ["fused optimiser", "running statistics", ".data"])
def test_frozen_weights_follow_writes_that_torch_does_not_count(change):
    model, image = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)).eval(), torch.randn(2, 2, 3, 3)
    lab = explored(model, image, freeze=True)
    if change == "fused optimiser":
        model(image).sum().backward()
        torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
    elif change == "running statistics":
        model.train()(image * 3 + 1)
        model.eval()
    else:
        model[0].weight.data.mul_(2)
    torch.testing.assert_close(lab(image), model(image))


def test_freezing_refuses_under_autograd():
    model = nn.Linear(8, 8)
    with pytest.raises(fxlab.FxlabError, match="no gradients"):
        fxlab.explore(model, X, grad=True, freeze=True)
    with pytest.raises(Exception, match="no gradients"):
        torch.compile(model, backend=fxlab.backend(freeze=True))(X)


@pytest.mark.parametrize("v2", [True, False])
def test_recover_splits_an_in_place_fused_op_that_the_model_calls(v2):
    def model(x, weight):
        residual = x.cos()
        return add_rms_norm_inplace_op(x.sin(), residual, weight, 1e-6), residual

    with torch._inductor.config.patch(enable_auto_functionalized_v2=v2):
        lab = explored(model, X, X[0].clone())
        assert fired(lab) == {"add_rms_norm": 1}
        lab.passes["recover"] = False
        assert not fired(lab) and next(s for s in lab.trace.steps if s.name == "decompose_auto_functionalized").changed
        assert lab.verify().ok


NORM = RMSNorm(8)


@pytest.mark.parametrize(
    ("model", "in_place"),
    [
        (lambda x, y: NORM(x.sin() + y), True),
        (lambda x, y: NORM(x + y), False),
        (lambda x, y: NORM(x.view(2, 2, 8) + y.view(2, 2, 8)), False),
        (lambda x, y: (NORM((s := x.sin()) + y), s), False),
        (lambda x, y: (lambda s: (lambda v: NORM(s + y) * v)(s[0]))(x.sin()), False),
        (lambda x, y: NORM((s := x.sin()) + s), False),
    ],
)
def test_add_rms_norm_works_in_place_only_where_that_is_safe(model, in_place):
    y = torch.randn(4, 8)
    before = X.clone(), y.clone()
    lab = explored(model, X, y)
    assert fired(lab)["add_rms_norm"] == 1 and ("fxlab.add_rms_norm_" in final_ops(lab)) == in_place
    torch.testing.assert_close((X, y), before)


def test_a_residual_is_overwritten_layer_after_layer_at_a_cost_that_grows_with_the_layers():
    def calls(layers):
        def model(x):
            residual = x.cos()
            for _ in range(layers):
                residual = residual + x.sin()
                x = NORM(residual)
            return x

        lab, profile = explored(model, X), cProfile.Profile()
        lab.passes.update({"reinplace": False, "dead_code": False})  # a new setting, so that only reinplace runs next
        profile.runcall(lab.passes.update, {"reinplace": True})
        assert final_ops(lab).count("fxlab.add_rms_norm_") == layers and lab.verify().ok
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(40) < 10 * calls(4)


def test_pipelines_are_immutable_and_take_functions_and_matcher_passes():
    def to_cosh(graph):
        for node in graph.find_nodes(op="call_function", target=aten.cos.default):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_function(aten.cosh.default, node.args))

    default = fxlab.Pipeline.default()
    pipeline = default.insert_before("fuse", to_cosh).insert_after("to_cosh", double_negation()).without("cse")
    assert "to_cosh" not in default.names and pipeline.names[2:5] == ("to_cosh", "simplify", "fuse")
    lab = fxlab.explore(negated_twice, X, pipeline=pipeline)
    torch.testing.assert_close(lab(X), X.sin().cosh())
    lab.passes["to_cosh"] = False
    assert final_ops(lab) == ["sin", "cos"]
    with pytest.raises(KeyError, match="Did you mean 'fuse'"):
        default.insert_before("fuze", to_cosh)
    with pytest.raises(ValueError, match="Two passes"):
        pipeline.insert_before("fuse", to_cosh)


def test_the_last_edit_runs_even_if_a_pass_returns_a_new_module():
    def rebuilt(gm):
        return torch.fx.Transformer(gm).transform()

    def negate(gm):
        output = gm.graph.output_node()
        with gm.graph.inserting_before(output):
            output.args = ((gm.graph.call_function(aten.neg.default, (output.args[0][0],)),),)

    torch.testing.assert_close(fxlab.explore(torch.sin, X, pipeline=fxlab.Pipeline([rebuilt, negate]))(X), -X.sin())


def test_observers_see_each_pass_and_a_failure_keeps_the_trace():
    events = []

    class Observer:
        def before_pass(self, name, gm):
            events.append(("before", name))

        def after_pass(self, name, gm):
            events.append(("after", name, "neg" in gm.code))

        def pass_failed(self, name, gm, error):
            events.append(("failed", name, type(error)))

    def broken(gm):
        raise ZeroDivisionError

    with pytest.raises(fxlab.FxlabError, match="broken failed") as raised:
        fxlab.explore(negated_twice, X, pipeline=fxlab.Pipeline([double_negation(), broken]), observers=[Observer()])
    assert events == [
        ("before", "simplify"),
        ("after", "simplify", False),
        ("before", "broken"),
        ("failed", "broken", ZeroDivisionError),
    ]
    assert [(step.name, bool(step.error)) for step in raised.value.trace.steps] == [
        ("simplify", False),
        ("broken", True),
    ]


def test_a_pipelines_own_pass_can_run_again_under_another_name():
    default = fxlab.Pipeline.default()
    twice = default.insert_before("fuse", default["cse"], name="cse_early")
    assert "cse_early" in twice and "cse_early" not in default
    lab = fxlab.explore(lambda x: x.sin() + x.sin(), X, pipeline=twice)
    assert [step.name for step in lab.trace.steps if step.changed and "cse" in step.name] == ["cse_early"]
    with pytest.raises(KeyError, match="Did you mean 'cse'"):
        default["cs"]
    with pytest.raises(fxlab.FxlabError, match="by its name"):
        default.insert_before("fuse", default["freeze"], name="freeze_early")
