"""Writes the tables in docs/coverage.md: which patterns fire on which architecture, and the error against eager.

python benchmarks/coverage_table.py                                    # on a CPU
python tests/support/gpu/run.py benchmarks/coverage_table.py --cuda    # on a card, or else on the stand-in
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import on_stand_in, zoo

import fxlab

PAGE = Path(__file__).parents[1] / "docs" / "coverage.md"

Build = Callable[[], tuple[torch.nn.Module, dict[str, Any]]]


class Setting(NamedTuple):
    dtype: torch.dtype
    dynamic: bool = False
    autocast: torch.dtype | None = None


SETTINGS = {
    "cpu": {
        "fp32 static": Setting(torch.float32),
        "fp32 dynamic": Setting(torch.float32, dynamic=True),
        "bf16 static": Setting(torch.bfloat16),
        "bf16 dynamic": Setting(torch.bfloat16, dynamic=True),
    },
    "cuda": {
        "fp32": Setting(torch.float32),
        "fp16": Setting(torch.float16),
        "bf16": Setting(torch.bfloat16),
        "autocast fp16": Setting(torch.float32, autocast=torch.float16),
        "autocast bf16": Setting(torch.float32, autocast=torch.bfloat16),
    },
}


def measure(build: Build, setting: Setting, device: str) -> tuple[str, str]:
    """The rewrites, and the largest error."""
    torch.manual_seed(0)
    model, inputs = zoo.left_padded(*build()) if device == "cuda" else build()
    model, inputs = zoo.cast(model, inputs, setting.dtype, device)
    with torch.autocast(device, setting.autocast, enabled=setting.autocast is not None):
        lab = fxlab.explore(model, (), inputs, dynamic=setting.dynamic, freeze=True)
        counts, result = lab.trace.rewrite_counts(), lab.verify()
    rewrites = ", ".join(f"`{pattern}` ×{counts[pattern]}" for pattern in lab.patterns if counts[pattern])
    remarks = [] if result.ok else ["WRONG"]
    if any(node.note.startswith("math kernel") for graph in lab.trace.final_graphs().values() for node in graph.nodes):
        remarks.append("MATH")
    return rewrites or "none", " ".join([f"{result.table.max_abs_error.max():.0e}", *remarks])


def rows_of(name: str, device: str) -> list[str]:
    """One row for the settings under which the same patterns fire."""
    settings = SETTINGS[device]
    errors_by_rewrites: dict[str, list[str]] = {}
    for column, setting in enumerate(settings.values()):
        rewrites, error = measure(zoo.ARCHITECTURES[name], setting, device)
        errors_by_rewrites.setdefault(rewrites, [""] * len(settings))[column] = error
    return [f"| {name} | {rewrites} | {' | '.join(errors)} |" for rewrites, errors in errors_by_rewrites.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cuda", action="store_true", help="run on the GPU, with left-padded batches")
    device = "cuda" if parser.parse_args().cuda else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("--cuda needs a GPU, and torch sees none. Start this through tests/support/gpu/run.py.")
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    columns = ["Model", "Rewrites", *SETTINGS[device]]
    lines = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    print(*lines, sep="\n")
    for name in zoo.ARCHITECTURES:
        lines += (rows := rows_of(name, device))
        print(*rows, sep="\n", flush=True)
    if device == "cpu" or on_stand_in():  # the page says that its second table is the stand-in's
        before, header, rest = PAGE.read_text().partition(lines[0])
        assert header, f"{PAGE.name} has no table with these columns"
        _, gap, after = rest.partition("\n\n")
        PAGE.write_text(before + "\n".join(lines) + (gap + after or "\n"))


if __name__ == "__main__":
    main()
