"""Passes must not share, move or overwrite memory where anything could tell."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import aten, explored, final_ops, fired, traced
from torch import nn

import fxlab
from fxlab.patterns.passes.base import Context
from fxlab.patterns.passes.reinplace import reinplace
from fxlab.patterns.rms_norm import add_rms_norm_inplace_op, add_rms_norm_op

pytestmark = pytest.mark.usefixtures("reference_kernels")
KEPT = []


@torch.library.custom_op("test_memory::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(x)
    return x + 1


keep.register_fake(torch.empty_like)


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def with_a_row_and_the_diagonal_set(x):
    y = x.clone()
    y[0] = 7
    return y.fill_diagonal_(0)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.clone().fill_diagonal_(0),
        with_a_row_and_the_diagonal_set,
        lambda x: (x * 1).view(-1).as_strided((3,), (2,), 1).sin(),
        lambda x: torch.view_as_complex(x.clone().view(-1, 2)).abs(),
    ],
)
def test_a_copy_that_is_read_by_strides_stays_as_a_later_input_has_another_offset(model):
    storage = torch.randn(40)
    lab = fxlab.explore(model, storage[:16].view(4, 4))
    later = storage[17:33].view(4, 4)
    torch.testing.assert_close(lab(later), model(later))


@pytest.mark.parametrize("new_state", [lambda x: x.clone(), lambda x: torch.zeros(4) + 2])
def test_what_is_assigned_to_data_has_its_own_memory(new_state):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.state = nn.Buffer(torch.ones(4))

        def forward(self, x):
            result = x + self.state
            self.state.data = new_state(x)
            return result

    model, x = Stateful(), torch.arange(4.0)
    lab = fxlab.explore(model, x)
    lab(x)
    model.state.add_(10)
    lab(x)
    assert x.tolist() == [0, 1, 2, 3] and torch.equal(model.state, new_state(x))


@pytest.mark.parametrize("model", [lambda x: keep(x.clone()), lambda x: keep(torch.ones(4) * 2) + x])
def test_what_a_custom_op_gets_has_its_own_memory(model):
    x = torch.ones(4)
    lab, expected = fxlab.explore(model, x), model(x)
    lab(x)
    KEPT[-1].zero_()
    torch.testing.assert_close(lab(x), expected)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, y: rms(x.dequantize() + y),
        lambda x, y: (lambda a: (lambda same: rms(a + y) * same)(a.dequantize()))(x.sin()),
        lambda x, y: (lambda h: rms(h) + h.as_strided((4, 8), (8, 1), 0))(torch.cat([x, y])[4:] + y),
        lambda x, y: (x.clone().dequantize(), y),
    ],
)
def test_memory_that_is_shared_without_notice_is_not_overwritten(model):
    x, y = torch.randn(4, 8), torch.randn(4, 8)
    before = x.clone()
    result = explored(model, x, y)(x, y)
    assert torch.equal(x, before) and result[0].data_ptr() != x.data_ptr()


def test_the_input_of_a_collective_in_flight_is_not_overwritten():
    def model(x, y):
        sent = x.sin()
        pending = torch.ops._c10d_functional.all_gather_into_tensor(sent, 2, "0")
        return add_rms_norm_op(sent, y, None, 1e-6), torch.ops._c10d_functional.wait_tensor(pending)

    gm = traced(model, torch.ones(4, 8), torch.ones(4, 8))
    reinplace(gm, Context())
    assert gm.graph.find_nodes(op="call_function", target=add_rms_norm_op)


def test_views_of_a_result_that_changes_its_layout_still_share_its_memory():
    def model(x):
        normed = F.layer_norm(x.t() + x.t().sin(), (4,))
        return normed, normed[1:], normed[2:].as_strided((2,), (1,), 1) * 2

    x = torch.randn(4, 8)
    lab = explored(model, x, tolerance=1e-5)
    whole, part, _ = lab(x)
    assert fired(lab) == {"add_layer_norm": 1} and part.data_ptr() == whole[1:].data_ptr()


def test_recover_keeps_the_rounding_of_an_in_place_sum():
    def model(x):
        residual = x.cos().bfloat16()
        return add_rms_norm_inplace_op(x, residual, None, 1e-6), residual

    explored(model, torch.randn(4, 8))


def test_no_fusion_reaches_across_a_write():
    def double_in_place_after_the_add(graph):
        (add,) = graph.find_nodes(op="call_function", target=aten.add.Tensor)
        with graph.inserting_after(add):
            graph.call_function(aten.mul_.Scalar, (add.args[0], 2))

    def model(x):
        return F.layer_norm(x.sin() + x, (8,))

    pipeline = fxlab.Pipeline.default().insert_before("fuse", double_in_place_after_the_add)
    assert "mul_" in final_ops(explored(model, torch.randn(4, 8), pipeline=pipeline, tolerance=1e-5))


def test_frozen_configurations_share_equal_constants():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.gain = nn.Linear(8, 8), nn.Linear(8, 8), nn.Parameter(torch.randn(8))

        def forward(self, x):
            return self.a(x) * self.b(x) * self.gain.exp()

    class Constants(list):
        def after_pass(self, name, gm):
            if name == "dead_code":
                self.append([getattr(gm, node.target) for node in gm.graph.find_nodes(op="get_attr")])

    seen, model, x = Constants(), Model(), torch.randn(4, 8)
    lab = fxlab.explore(model, x, freeze=True, observers=[seen])
    lab.patterns["gelu"] = False
    first, second = ([tensor.data_ptr() for tensor in constants] for constants in seen[-2:])
    assert len(first) == 3 and first == second
    with torch.no_grad():
        model.b.weight[0] += 1
        torch.testing.assert_close(lab(x), model(x))
