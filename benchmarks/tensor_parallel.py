"""Each collective pattern on against off, and all of them against eager, on real ranks.

    python benchmarks/tensor_parallel.py [--ranks 2] [--backend gloo] [--length 256] [--width 512]

It reports the ratios as measured. Overlap pays only where transfers do not use the cores that compute, so on one
CPU there is no speed-up to demand. Exits with status 1 only if a result is wrong.
"""

import argparse
import functools
import sys
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fxlab
from fxlab.examples import GatedMLP, RMSNorm

PATTERNS = [
    "all_gather_matmul",
    "matmul_reduce_scatter",
    "all_reduce_add_rms_norm",
    "sharded_residual",
    "drop_finalize",
]
SECONDS = 3.0


class Stack(nn.Module):
    def __init__(self, width: int, layers: int = 4) -> None:
        super().__init__()
        self.mlps = nn.ModuleList(GatedMLP(width) for _ in range(layers))
        self.norms = nn.ModuleList(RMSNorm(width) for _ in range(layers + 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for mlp, norm in zip(self.mlps, self.norms, strict=False):
            x = x + mlp(norm(x))
        return self.norms[-1](x)


def measure(options: argparse.Namespace, rank: int) -> dict[str, Any]:
    device, width = "cuda" if options.backend == "nccl" else "cpu", options.width
    mesh = init_device_mesh(device, (options.ranks,))
    torch.manual_seed(0)
    x = torch.randn(1, options.length, width, device=device)

    mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)).to(device)
    plan = {"0": ColwiseParallel(input_layouts=Shard(1)), "2": RowwiseParallel(output_layouts=Shard(1))}
    parallelize_module(mlp, mesh, plan)
    plan = {"mlps.*.gate": ColwiseParallel(), "mlps.*.up": ColwiseParallel(), "mlps.*.down": RowwiseParallel()}
    stack = parallelize_module(Stack(width).to(device), mesh, plan)

    results = {}
    for name, model, given in (("sequence-parallel MLP", mlp, x.chunk(options.ranks, 1)[rank]), ("4 layers", stack, x)):
        lab = fxlab.explore(model, given, patterns=PATTERNS)
        results[name] = lab.benchmark(seconds=SECONDS), lab.ablate(seconds=SECONDS)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    for name, default in (("ranks", 2), ("length", 256), ("width", 512)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    results = fxlab.distributed.run(
        functools.partial(measure, options), options.ranks, backend=options.backend, timeout=900
    )[0]
    columns, correct = ["median_ms", "speedup", "speedup_low", "speedup_high", "correct"], True
    for name, (against_eager, ablation) in results.items():
        print(f"\n{name}: {options.ranks} {options.backend} ranks, each on {against_eager.device}")
        for result in (against_eager, ablation):
            print(result.table[columns].to_string(float_format="{:.2f}".format))
            correct = correct and bool(result.table.correct.all())
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
