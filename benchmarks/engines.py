"""Lowering from the cache against lowering anew, and ONNX Runtime against eager.

    python benchmarks/engines.py

Exits with status 1 unless the cache makes lowering at least five times faster.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch

import fxlab
from fxlab.measure.timing import device_name
from fxlab.targets.engines.tensorrt import TensorRT

LEAST_SPEEDUP = 5.0
REPEATS = 3
MODELS: dict[str, Callable[..., Any]] = {"convnet": fxlab.examples.convnet, "llama": fxlab.examples.llama}


def lowering_seconds(model: Any, args: Any, engine: str, folder: str) -> float:
    """From the rewritten graph to a program: the partition pass, and each part's export, build and load."""
    lowering = fxlab.Lowering(engine, cache=folder, require_full=True)
    lab = fxlab.explore(model, args, target=lowering, freeze=True)
    try:
        lab(*args)
    except fxlab.FxlabError as error:
        if "1 engine was built" not in str(error):  # TensorRT-RTX builds without a GPU, and cannot run
            raise
    steps = [step for step in lab.trace.steps if step.name == "partition" or step.name.startswith("lower:")]
    assert len(steps) == 2
    return sum(step.seconds for step in steps)


def cache_speedup(name: str, engine: str) -> float:
    model, args = MODELS[name](device="cpu" if engine == "onnxruntime" else None)
    pairs = []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            pairs.append([lowering_seconds(model, args, engine, folder) for _ in ("first", "second")])
    # The median leaves out the one first lowering that also loads the exporter.
    first, second = map(statistics.median, zip(*pairs, strict=True))
    print(f"| {name} | {engine} | {first:.2f} s | {second:.3f} s | {first / second:.0f}× |")
    return float(first / second)


def against_eager(name: str, freeze: bool) -> None:
    model, args = MODELS[name](device="cpu")
    lowering = fxlab.Lowering("onnxruntime", cache=False, require_full=True)
    table = fxlab.explore(model, args, target=lowering, freeze=freeze).benchmark(seconds=3).table
    eager, row = table.loc["eager"], table.loc["fxlab"]
    assert row["correct"]
    print(
        f"| {name} | {freeze} | {eager['median_ms']:.1f} ms | {row['median_ms']:.1f} ms | {row['speedup']:.2f}× "
        f"({row['speedup_low']:.2f}–{row['speedup_high']:.2f}) | {row['max_abs_error']:.0e} |"
    )


def main() -> int:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"{device_name(torch.device('cpu'))}, torch {torch.__version__}\n")
    engines = ["onnxruntime", "tensorrt"]
    if lacking := TensorRT().cannot_build():
        print(f"Leaving out {engines.pop()}: {lacking}\n")
    print("| Model | Engine | First lowering | From the cache | Ratio |\n|---|---|---|---|---|")
    ratios = [cache_speedup(name, engine) for name in MODELS for engine in engines]
    print("\n| Model | `freeze` | Eager | ONNX Runtime | Speed-up | Largest error |\n|---|---|---|---|---|---|")
    for name in MODELS:
        for freeze in (False, True):
            against_eager(name, freeze)
    return int(min(ratios) < LEAST_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
