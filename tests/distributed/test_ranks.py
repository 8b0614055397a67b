"""Values, timing and agreement on real gloo ranks. on_ranks.py makes the observations, and these tests judge them."""

import functools
import itertools

import pytest
import torch
from distributed import on_ranks
from distributed.parallel_models import PATTERNS, SITES, Block, by_hand, collectives

import fxlab

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]
ROUNDING = 2e-5


@pytest.fixture(scope="module")
def launched():
    return functools.cache(lambda size: fxlab.distributed.run(on_ranks.observe, size, timeout=600))


@pytest.fixture(params=[2, 4])
def ranks(request, launched):
    return launched(request.param)


@pytest.fixture
def two(launched):
    return launched(2)


def test_results_come_back_by_rank(ranks):
    assert [found["rank"] for found in ranks] == list(range(len(ranks)))


def test_models_equal_the_unsharded_ones_with_each_pattern_on_and_off(ranks):
    for found in ranks:
        assert len(found["models"]) == 4 * (len(PATTERNS) + 2)
        for (kind, _, off), (error, left) in found["models"].items():
            assert error < ROUNDING
            assert not set(off) & set(left)
            if kind == "Block":
                assert ("finalize" in left) == (off == ("drop_finalize",))
            if not off:
                assert {"all_gather_matmul", "matmul_reduce_scatter"} <= set(left)


def test_each_site_equals_eager(ranks):
    for found, name in itertools.product(ranks, SITES):
        error, left = found["sites"][name]
        assert (error < ROUNDING, left) == (True, SITES[name][2]), name


def test_each_transfer_overlaps_a_product(ranks):
    steps = len(ranks) - 1
    for found in ranks:
        gathering, scattering, reducing, error = found["order_of_events"]
        # A transfer is a send and a receive, so it has two waits.
        assert gathering == ["start", "compute", "wait", "wait"] * steps + ["compute"]
        assert scattering == ["compute", "start"] * steps + ["compute"] + ["wait", "wait"] * steps
        assert reducing == ["start", "start", "wait", "compute", "wait", "compute"]
        assert error < ROUNDING


def test_groups_of_a_mesh(launched):
    for found in launched(4):
        assert found["a_mesh"] == (True, ["all_gather_matmul", "matmul_reduce_scatter"], [3.0])


def test_inductor_freezing_the_backend_and_symbolic_sizes(two):
    for found in two:
        for name, (error, left) in found["other_routes"].items():
            assert error < ROUNDING and {"all_gather_matmul", "matmul_reduce_scatter"} <= set(left), name


def test_gradients_and_bfloat16_verify(two):
    for found in two:
        for name, (ok, left) in found["verified"].items():
            assert ok and "all_gather_matmul" in left, name


def test_ranks_agree_on_the_runs_and_report_the_slowest(two):
    for found in two:
        result, ablation, runs, trace, profile = found["timed"]
        assert result.table.median_ms.tolist() == [1000, 1000]  # from a made-up clock
        assert result.table.correct.all()
        assert sorted(ablation.index) == ["all_gather_matmul", "matmul_reduce_scatter"]
        assert runs == two[0]["timed"][2]
        assert trace.rewrite_counts()["all_gather_matmul"] == 1
        assert trace.explain("sharded_residual").misses[0].cause == "absent"
        assert profile.op.str.contains("all_gather_matmul").any()


def test_a_fault_on_one_rank_is_found_by_all(two):
    for found in two:
        ok, culprit, problem = found["wrong_on_one_rank"]
        assert (ok, culprit) == (False, "relu_is_nothing")
        assert problem.endswith("on rank 1")


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("switches", "the pattern all_gather_matmul is on for rank 0, off for rank 1"),
        ("switches, timing", "the pattern all_gather_matmul is on for rank 0, off for rank 1"),
        ("backend", "the pattern all_gather_matmul is on for rank 0, off for rank 1"),
        ("calls", "benchmark for rank 0, verify for rank 1"),
        ("seconds", "seconds is 1.0 for rank 0, 2.0 for rank 1"),
        ("graphs", "['matmul_reduce_scatter'] for rank 0, [] for rank 1"),
        ("fixed", "no error"),
    ],
)
def test_ranks_that_disagree_fail_together(two, case, words):
    assert all(words in found["disagreements"][case] for found in two)


def test_a_residual_or_weight_that_differs_between_ranks_is_refused(two):
    for found in two:
        assert "switch sharded_residual off" in found["disagreements"]["residual"]
        assert "switch sharded_residual off" in found["disagreements"]["last weight"]
        assert found["disagreements"]["residual, off"]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl():
    def on_gpu(rank):
        model, x, expected = on_ranks.sharded(Block, by_hand, 2)
        lab = fxlab.explore(model.cuda(), x.cuda())
        return on_ranks.distance(lab(x.cuda()).cpu(), expected), collectives(lab), lab.benchmark().table

    for error, left, table in fxlab.distributed.run(on_gpu, 2, backend="nccl"):
        assert error < 1e-3 and "all_gather_matmul" in left and table.correct.all()
