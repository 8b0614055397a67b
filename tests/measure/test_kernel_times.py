"""`lab.kernels()`, a profile by kernel, and forcing a fusion."""

import time

import pytest
import torch

import fxlab
from fxlab.errors import FxlabError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@torch.library.custom_op("fxlab_tests::nap", mutates_args=())
def nap(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02)
    return x.clone()


nap.register_fake(torch.empty_like)


def model(x):
    return nap(x) @ x.T, x[:, :16].sin(), x[:, 16:].cos()


def example(device="cpu"):
    return torch.randn(8, 32, device=device)


def named(table, title):
    return table[table.kernel.str.endswith(title)].iloc[0]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"backend": "inductor"}, {"target": "inductor"}], ids=str)
def test_each_kernel_gets_its_own_time(options):
    lab = fxlab.explore(model, example(), **options)
    table = lab.kernels(seconds=0.01)
    assert len(table) == 4 and (table.ms > 0).all() and (table.copy_gb_s > 0).all()
    assert table.kernel[table.ms.idxmax()].endswith("nap") and table.ms.max() >= 20
    assert table.share.sum() == pytest.approx(1) and "One call takes" in repr(table)
    assert lab.trace.kernels().equals(table)
    graph = lab.trace.final_graphs()["graph 0"]
    assert [graph.by_name[name].label for name in named(table, "sin").nodes] == ["sin"]
    assert lab.trace.boundaries().reason.str.contains("both read `x`").any()
    if options:
        assert lab.profile().table.index[0].endswith("nap")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_inductor_target_has_kernels_once_it_ran_and_loses_them_on_a_toggle(dynamic):
    def gate(x, y):
        return torch.nn.functional.silu(x) * y @ x.T

    lab = fxlab.explore(gate, (example(), example()), target="inductor", dynamic=dynamic)
    assert lab.trace.kernels().empty
    lab(example(), example())
    assert lab.trace.kernels().nodes.tolist() == [("silu_mul",), ("mm",)]
    lab.patterns["silu_mul"] = False
    assert lab.trace.kernels().empty


@pytest.mark.slow
def test_an_engine_is_one_kernel_between_the_ops_left_in_torch():
    pytest.importorskip("onnxruntime")
    target = fxlab.Lowering("onnxruntime", min_block_size=1)
    lab = fxlab.explore(lambda x: nap(x.sin() * 2).cos(), example(), target=target, patterns=[])
    table = lab.kernels(seconds=0.01)
    assert table.nodes.tolist() == [("sin", "mul"), ("nap",), ("cos",)] and table.ms.idxmax() == 1
    assert lab.trace.boundaries().reason.str.contains("stayed in torch").all()


def test_a_backend_without_inductor_has_no_kernels_to_see():
    with pytest.raises(FxlabError, match="cannot see its kernels"):
        fxlab.explore(model, example(), backend="aot_eager").kernels()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_forced_fusion_is_checked_and_timed_and_leaves_the_lab_as_it_was(device):
    lab = fxlab.explore(model, example(device), backend="inductor")
    before = lab.kernels(seconds=0.01)
    pair = lab.trace.boundaries().query("can_force").iloc[0]
    table = lab.force_fusion(pair["first"], pair["second"].split()[0], seconds=0.01).table
    assert table.kernels.to_dict() == {"apart": 4, "fused": 3} and table.correct.all() and (table.median_ms > 0).all()
    assert lab.trace.kernels().equals(before) and before.ms.notna().all()
    with pytest.raises(FxlabError, match=r"More than a rule of thumb .*library_call"):
        lab.force_fusion(named(before, "nap").kernel, named(before, "mm").kernel)
    with pytest.raises(FxlabError, match="k9"):
        lab.force_fusion("k0", "k9")
