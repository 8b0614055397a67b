import math

import pytest
import torch
from support.graphs import explored, final_ops, fired

import fxlab
from fxlab.patterns import gelu

C = math.sqrt(2 / math.pi)


def as_under_cuda_autocast(x):
    return 0.5 * x * (1 + torch.tanh(C * (x + 0.044715 * x.float() ** 3)))


def test_a_float32_cube_gives_a_float32_result():
    assert fired(explored(as_under_cuda_autocast, torch.randn(64).half(), tolerance=1e-6)) == {"gelu": 1}


def test_a_result_that_is_cast_back_needs_no_cast():
    lab = explored(lambda x: as_under_cuda_autocast(x).view(8, 8).half(), torch.randn(64).half())
    assert final_ops(lab) == ["gelu", "reshape"]


def test_float64_tells_a_rounded_constant_from_the_true_one():
    def model(x):
        return 0.5 * x * (1 + torch.tanh(0.7978846 * (x + 0.044715 * x**3)))

    lab = explored(model, torch.randn(64).double(), tolerance=1e-12)
    assert "gelu" not in fired(lab) and "0.7978846" in str(lab.explain("gelu"))


def test_the_search_of_a_chain_of_products_grows_with_its_length(monkeypatch):
    asked = []
    monkeypatch.setattr(gelu._gate, "via", lambda node, via=gelu._gate.via: asked.append(node) or via(node))

    def nodes_asked(length):
        asked.clear()
        fxlab.explore(lambda x, y: math.prod([y] * length, start=x), (torch.ones(2), torch.ones(2)), patterns=["gelu"])
        return len(asked)

    assert nodes_asked(80) == pytest.approx(2 * nodes_asked(40), rel=0.2)
