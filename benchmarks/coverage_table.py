"""Writes the table in docs/coverage.md: which patterns fire on which architecture, and the error against eager."""

import itertools
from pathlib import Path

import torch
from common import run, zoo

import fxlab

PAGE = Path(__file__).parents[1] / "docs" / "coverage.md"
SETTINGS = list(itertools.product((torch.float32, torch.bfloat16), (False, True)))
HEADER = "| Model | Rewrites | fp32 static | fp32 dynamic | bf16 static | bf16 dynamic |\n|---|---|---|---|---|---|"


def table(device: torch.device) -> None:
    lines = [HEADER]
    for name, build in zoo.ARCHITECTURES.items():
        errors_by_rewrites: dict[str, list[str]] = {}
        for column, (dtype, dynamic) in enumerate(SETTINGS):
            torch.manual_seed(0)
            model, inputs = zoo.cast(*build(), dtype, device)
            lab = fxlab.explore(model, (), inputs, dynamic=dynamic, freeze=True)
            counts, result = lab.trace.rewrite_counts(), lab.verify()
            rewrites = ", ".join(f"`{pattern}` ×{counts[pattern]}" for pattern in lab.patterns if counts[pattern])
            error = f"{result.table.max_abs_error.max():.0e}{'' if result.ok else ' WRONG'}"
            errors_by_rewrites.setdefault(rewrites, [""] * len(SETTINGS))[column] = error
        lines += [f"| {name} | {rewrites} | {' | '.join(errors)} |" for rewrites, errors in errors_by_rewrites.items()]
        print(lines[-1], flush=True)
    if device.type == "cpu":
        PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + "\n".join(lines) + "\n")


if __name__ == "__main__":
    run(table)
