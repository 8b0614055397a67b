"""The statistics, on a fake clock."""

import random

import pytest
import torch

from fxlab.measure import timing


def measure(costs, seed=0, drift=0.0, spikes=0.0, seconds=2.0):
    rng, calls = random.Random(seed), []

    def timer(run):
        name = run()
        calls.append(name)
        cold = 50 if calls.count(name) == 1 else 1
        return (
            costs[name]
            * cold
            * rng.lognormvariate(0, 0.05)
            * (1 + drift * len(calls))
            * (3 if rng.random() < spikes else 1)
        )

    return timing.time_interleaved({name: lambda name=name: name for name in costs}, timer, seconds), calls


@pytest.mark.parametrize("noise", [{}, {"drift": 0.005}, {"spikes": 0.2}])
def test_equal_variants_include_one_and_a_fifth_slower_does_not(noise):
    def intervals(cost):
        runs = (measure({"a": 0.1, "b": cost}, seed, seconds=20, **noise)[0] for seed in range(40))
        return [timing.speedup(times["a"], times["b"]) for times in runs]

    assert sum(ratio.low <= 1 <= ratio.high for ratio in intervals(0.1)) >= 35
    assert sum(ratio.high < 1 for ratio in intervals(0.12)) >= 38


def test_the_first_call_is_left_out_variants_alternate_and_the_budget_holds():
    times, calls = measure({"a": 0.2, "b": 0.1}, seconds=15)
    assert max(times["a"]) < 0.3 and timing.speedup(times["a"], times["b"]).value == pytest.approx(2, rel=0.05)
    rounds = {tuple(calls[index : index + 2]) for index in range(4, len(calls), 2)}
    assert rounds == {("a", "b"), ("b", "a")}
    assert sum(times["a"]) + sum(times["b"]) == pytest.approx(15, rel=0.15)


def test_state_is_restored_outside_the_timer():
    log = []

    def timer(run):
        log.extend(["start", run(), "stop"])
        return 1.0

    timing.time_interleaved({"a": lambda: "run"}, timer, 1, undo=lambda: log.append("undo"))
    assert log == ["start", "run", "stop", "undo"] * 14


def test_peak_memory_counts_what_is_held_at_once():
    assert timing.peak_bytes(lambda: [torch.ones(1000).sum() for _ in range(5)], torch.device("cpu")) == pytest.approx(
        4000, abs=100
    )


@pytest.mark.gpu
def test_the_cuda_timer_waits_for_the_device():
    timer, x = timing.timer_for(torch.device("cuda")), torch.randn(2048, 2048, device="cuda")
    assert isinstance(timer, timing.CudaEvents) and timer(lambda: x @ x) > 0 and torch.cuda.current_stream().query()
