"""Each lowering pass of Torch-TensorRT and fx2trt: fxlab's step for it, or what makes it unnecessary."""

import math

import pytest
import torch
import torch.nn.functional as F
from targets.engines.kit import Events, chain, engines_of, final_nodes, lab_of, node_of, opaque, step_of, two_chains
from torch import nn
from torch.testing import assert_close

from fxlab.targets.engines.part import Part

pytestmark = pytest.mark.usefixtures("built_here")

X = torch.linspace(-2, 2, 24).reshape(4, 6)


def targets(lab):
    return [node.target for node in final_nodes(lab)]


def test_aliased_inputs_need_no_clones():
    def model(a, b):
        a.add_(1)
        return chain(a[:2] + b)

    mine, theirs = X.clone(), X.clone()
    lab = lab_of(model, (mine, mine[1:3]))
    assert_close(lab(mine, mine[1:3]), model(theirs, theirs[1:3]))
    assert_close(mine, theirs)
    assert "onnxruntime" in engines_of(lab)


def test_detach_and_dead_nodes_are_removed_and_constants_folded():
    def model(x):
        x.cos()
        return chain(x.detach() + torch.arange(6.0).exp())

    lab = lab_of(model, X)
    assert not any(word in target for target in targets(lab) for word in ("detach", "cos", "arange", "exp"))
    assert_close(lab(X), model(X))


def test_an_input_returned_as_an_output():
    def model(x):
        return x, chain(x), x[1:].t(), x.clone()

    x = X.clone()
    lab = lab_of(model, x)
    found = lab(x)
    assert_close(found, model(x))
    assert found[0] is x
    assert found[2].data_ptr() == x[1:].data_ptr() and found[3].data_ptr() != x.data_ptr()
    assert node_of(lab, "clone").partition == "onnxruntime_0"


def test_duplicate_outputs_leave_an_engine_once(monkeypatch):
    def model(x):
        y = chain(x)
        return y, y, opaque(y)

    lab, outputs, module = lab_of(model, X), [], Part.module
    monkeypatch.setattr(Part, "module", lambda part: outputs.append(len(part.outputs)) or module(part))
    found = lab(X)
    assert_close(found, model(X))
    assert set(outputs) == {1} and found[0] is found[1]


def test_plain_pooling():
    image = torch.randn(1, 2, 8, 8)
    lab = lab_of(lambda x: chain(F.max_pool2d(x, 2)), image)
    assert node_of(lab, "max_pool2d").target == "aten.max_pool2d.default"
    assert_close(lab(image), chain(F.max_pool2d(image, 2)))
    lab.passes["plain_pooling"] = False
    assert node_of(lab, "max_pool2d").target == "aten.max_pool2d_with_indices.default"

    def with_indices(x):
        return F.max_pool2d(chain(x), 2, return_indices=True)

    lab = lab_of(with_indices, image)
    assert not step_of(lab, "plain_pooling").changed
    assert_close(lab(image), with_indices(image))


def test_remove_asserts():
    def model(x):
        torch._assert_async(x.sum() < 100, "too large")
        return chain(x)

    lab = lab_of(model, X)
    assert engines_of(lab) == ["onnxruntime"] and "aten.sum.default" not in targets(lab)
    lab.passes["remove_asserts"] = False
    with pytest.raises(RuntimeError, match="too large"):
        lab(X + 100)


def test_sizes_come_from_tensors():
    def model(x):
        return chain(opaque(x).reshape(x.shape[0], 2, -1))

    lab = lab_of(model, X, explore={"dynamic": True})
    step = step_of(lab, "remove_size_inputs")
    sizes = [node.name for node in step.before.nodes if node.op == "placeholder" and node.shape is None]
    assert any(name in step.before.users for name in sizes)
    assert not any(name in step.after.users for name in sizes)
    graph, view = step_of(lab, "reshape_by_own_size").after, node_of(lab, "view")
    assert graph.by_name[view.inputs[1]].inputs == (view.inputs[0],)
    other = torch.randn(7, 10)
    assert_close(lab(other), model(other))
    lab.passes.update(remove_size_inputs=False, reshape_by_own_size=False)
    assert_close(lab(other), model(other))


def test_fill_is_functional_and_right_for_infinities():
    def model(x):
        y = x * 2
        y.fill_(3)
        return y + x.sigmoid()

    x = torch.tensor([math.inf, -math.inf, 1.0])
    lab = lab_of(model, x, require_full=True)
    assert "aten.fill_.Scalar" not in targets(lab)
    assert_close(lab(x), torch.tensor([4.0, 3.0, 3.7310586]))


def test_shapes_are_known_without_touching_the_real_inputs():
    def model(x):
        return chain(x.mul_(2))

    x = X.clone()
    lab = lab_of(model, x)
    assert node_of(lab, "tanh").shape == (4, 6)
    assert torch.equal(x, X)
    lab(x)
    assert torch.equal(x, 2 * X)  # once, although the call also built the engine


def test_a_permute_is_absorbed_into_a_matmul_inside_the_engine():
    a, b = torch.randn(2, 3, 4), torch.randn(2, 5, 4)
    lab = lab_of(lambda a, b: a @ b.transpose(1, 2), (a, b), require_full=True)
    assert node_of(lab, "permute_matmul").partition == "onnxruntime_0"
    assert_close(lab(a, b), a @ b.mT)


def test_cse_keeps_1_and_1_point_0_apart():
    def model(x):
        return (x + 1) * (x + 1), (x + 1.0).neg()

    x = torch.arange(4)
    lab = lab_of(model, x, require_full=True)
    assert targets(lab).count("aten.add.Tensor") == 2
    assert_close(lab(x), model(x))


@pytest.mark.parametrize(
    ("bounds", "limited"),
    [((-1e9, 1e9), "-65504.0, 65504.0"), ((None, 1e9), "None, 65504.0"), ((-1e9, None), "-65504.0, None")],
)
def test_clamp_bounds_in_half_precision(bounds, limited):
    a, b = torch.tensor([[300.0], [-300.0], [0.01]]), torch.tensor([[300.0]])
    lab = lab_of(lambda a, b: (a @ b).clamp(*bounds), (a, b), precision="fp16", require_full=True)
    assert node_of(lab, "clamp").args.endswith(limited)
    expected = [math.inf if bounds[1] is None else 65504, -math.inf if bounds[0] is None else -65504, 3]
    assert_close(lab(a, b)[:, 0], torch.tensor(expected, dtype=torch.float32), atol=0.01, rtol=0)


@pytest.mark.parametrize(("engine", "precision"), [("onnxruntime", "float16"), ("tensorrt", "bfloat16")])
def test_parts_left_in_torch_keep_their_types(engine, precision):
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)

    def model(x):
        return second(opaque(first(x).relu()))

    lab = lab_of(model, X, engine, precision=precision, min_block_size=2)
    assert [node.dtype for node in final_nodes(lab) if node.label in ("addmm", "relu")] == [precision] * 3
    assert node_of(lab, "opaque").dtype == final_nodes(lab)[-1].dtype == "float32"
    assert engines_of(lab) == [engine, "torch", engine]
    if engine == "onnxruntime":
        assert_close(lab(X), model(X), atol=5e-3, rtol=0)


def test_observers_and_steps_cover_every_part():
    events = Events()
    lab = lab_of(two_chains, X, explore={"observers": [events]})
    assert not events.of_lowering()
    lab(X)
    names = ["lower:onnxruntime_0", "lower:torch_0", "lower:onnxruntime_1"]
    assert events.of_lowering() == [(when, name) for name in names for when in ("before", "after")]
    assert events.ops["lower:torch_0"] == ["engine_tests.opaque.default"]
    steps = lab.trace.steps
    assert [step.name for step in steps[-4:]] == ["partition", *names]
    assert all(step.seconds > 0 for step in steps[-3:])
    assert all(a.after == b.before for a, b in zip(steps, steps[1:], strict=False))  # noqa: RUF007


def test_the_observer_after_the_fusions_sees_the_last_of_them():
    events = Events()
    lab_of(lambda x, y: F.silu(x) * y, (X, -X), explore={"observers": [events]})
    assert events.ops["fuse"] == ["fxlab.silu_mul.default"]
    assert events.seen.index(("after", "fuse")) < events.seen.index(("before", "partition"))
