"""Timing variants against each other, and saying how sure the ratios are."""

import itertools
import math
import platform
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fxlab.graph._torch import profiler
from fxlab.progress import report
from fxlab.targets.base import Program
from fxlab.trace.collector import collector_paused

Run = Callable[[], object]
Timer = Callable[[Run], float]

_WARM_UP_RUNS = 2
_FEWEST_ROUNDS, _MOST_ROUNDS = 12, 300
_BLOCK_SECONDS = 0.04  # a short call runs several times in a row, as the first after another variant finds caches cold
_RESAMPLES = 2000


def wall_clock(run: Run, accelerator: torch.device | None = None) -> float:
    started = time.perf_counter()
    run()
    if accelerator:
        torch.accelerator.synchronize(accelerator)
    return time.perf_counter() - started


class CudaEvents:
    """Time on the device, from a cold L2 cache, with launch overhead counted where the GPU waits for it."""

    def __init__(self, device: torch.device) -> None:
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._device, self._flush = device, torch.empty(2 * cache_bytes, dtype=torch.int8, device=device)

    def __call__(self, run: Run) -> float:
        with torch.cuda.device(self._device):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._flush.zero_()
            torch.cuda.synchronize()
            start.record()
            run()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000


def timer_for(device: torch.device) -> Timer:
    if device.type == "cuda":
        return CudaEvents(device)
    return wall_clock if device.type == "cpu" else lambda run: wall_clock(run, device)


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    info = Path("/proc/cpuinfo")
    models = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    model = models[0].partition(":")[2].strip() if models else platform.processor() or platform.machine()
    threads = torch.get_num_threads()
    return f"cpu ({model}, {threads} {'thread' if threads == 1 else 'threads'})"


def time_interleaved(
    variants: Mapping[str, Run],
    timer: Timer,
    seconds: float,
    *,
    undo: Run = lambda: None,
    slowest: Callable[[list[float]], list[float]] = lambda times: times,
) -> dict[str, list[float]]:
    """One time per variant and round. A round runs every variant, in a shuffled order, so drift hits all alike.

    `undo` runs after each call, outside the timer. `slowest` turns this process's times into those of all ranks.
    """

    def once(name: str) -> float:
        try:
            return timer(variants[name])
        finally:
            undo()

    names = list(variants)
    report("Warming up")
    estimates = slowest([min(once(name) for _ in range(_WARM_UP_RUNS)) for name in names])
    block = min(_BLOCK_SECONDS, seconds / (_FEWEST_ROUNDS * len(names)))
    calls = max(1, min(50, round(block / max(max(estimates), 1e-9))))
    rounds = min(max(int(seconds / max(calls * sum(estimates), 1e-9)), _FEWEST_ROUNDS), _MOST_ROUNDS)
    times: dict[str, list[float]] = {name: [] for name in names}
    order = random.Random(0)
    with collector_paused():
        for index in range(rounds):
            report(f"Timing, round {index + 1} of {rounds}")
            for name in order.sample(names, len(names)):
                times[name].append(statistics.median(once(name) for _ in range(calls)))
    return {name: slowest(values) for name, values in times.items()}


class Ratio(NamedTuple):
    value: float
    low: float
    high: float


def speedup(baseline: Sequence[float], variant: Sequence[float]) -> Ratio:
    """The ratio of the medians, and its 95% interval from resampling whole rounds."""
    first, second = np.maximum(baseline, 1e-12), np.maximum(variant, 1e-12)
    picks = np.random.default_rng(0).integers(len(first), size=(_RESAMPLES, len(first)))
    low, high = np.quantile(np.median(first[picks], axis=1) / np.median(second[picks], axis=1), [0.025, 0.975])
    value = float(np.median(first) / np.median(second))
    return Ratio(value, min(float(low), value), max(float(high), value))


def peak_bytes(run: Run, device: torch.device, programs: Iterable[Program] = ()) -> float:
    """The most memory that one call holds at a time, beyond what was allocated before it.

    A CUDA graph allocates nothing as it runs. It counts with all that it keeps reserved, if `programs` has it.
    """
    if device.type == "cuda":
        replays = [(graph, graph.replays) for program in programs for graph in program.cuda_graphs]
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        held = sum(graph.held_bytes() for graph, count in replays if graph.replays > count)
        return float(torch.cuda.max_memory_allocated(device) - before + held)
    if device.type != "cpu":
        return math.nan
    with profiler.profiling(torch.profiler.ProfilerActivity.CPU, memory=True) as profile:
        run()
    return float(max(itertools.accumulate(profiler.allocations(profile)), default=0))
