"""Whether the timings can be trusted: false alarms, sensitivity, agreement with torch's timer, and ablation."""

import contextlib
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator

import torch
from common import report, run, zoo
from torch.utils.benchmark import Timer

import fxlab
from fxlab.measure import timing

TRIALS = 20


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", "while True: sum(bytearray(2**25)[::64])"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def intervals(device: torch.device) -> None:
    model, args = fxlab.examples.llama(layers=1, length=64, device=str(device))

    def trials(calls: int) -> list[timing.Ratio]:
        variants = {"a": lambda: [model(*args) for _ in range(5)], "b": lambda: [model(*args) for _ in range(calls)]}
        with torch.no_grad():
            runs = [timing.time_interleaved(variants, timing.timer_for(device), 1.0) for _ in range(TRIALS)]
        return [timing.speedup(times["a"], times["b"]) for times in runs]

    for name, beside in (("alone", contextlib.nullcontext), ("beside a busy process", busy_process)):
        with beside():
            count = sum(ratio.low <= 1 <= ratio.high for ratio in trials(5))
        report(f"A model against itself, {name}: intervals that include 1", f"{count} of {TRIALS}", "17", count >= 17)
    count = sum(ratio.high < 1 for ratio in trials(6))
    report("20% more work: found", f"{count} of {TRIALS}", "18", count >= 18)


def agreement(device: torch.device) -> None:
    model, args = fxlab.examples.llama(length=256, device=str(device))
    lab, ratios = fxlab.explore(model, args), defaultdict(list)
    functions = {"eager": model, "fxlab": torch.compile(model, backend="fxlab")}
    for _ in range(7):  # in turns, since a machine's speed drifts
        table = lab.benchmark(seconds=1).table
        for variant, function in functions.items():
            with torch.no_grad():
                function(*args)
                timer = Timer("f(*args)", globals={"f": function, "args": args}, num_threads=torch.get_num_threads())
                theirs = 1000 * timer.blocked_autorange(min_run_time=0.5).median
            ratios[variant].append(table.median_ms[variant] / theirs)
    for variant, found in ratios.items():
        ratio = statistics.median(found)
        figure = f"{ratio:.2f} ({min(found):.2f} to {max(found):.2f})"
        report(f"Median of {variant}, over torch.utils.benchmark's", figure, "within 10%", abs(ratio - 1) <= 0.1)


def ablation(device: torch.device) -> None:
    model, inputs = zoo.cast(*zoo.llama_long(), torch.float32, device)
    table = fxlab.explore(model, (), inputs).ablate(seconds=4).table
    print(table[["speedup", "speedup_low", "speedup_high", "effect"]].round(2))
    report("Llama-long: ranked first", table.index[0], "attention", table.index[0] == "attention")


if __name__ == "__main__":
    run(intervals, agreement, ablation)
