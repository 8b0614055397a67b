"""Whether the recorded kernels are complete and their times add up, and what one forced fusion gains."""

import re

import torch
from common import report, run, zoo
from responsiveness import KERNEL_HOOKS, hook_times
from support.scheduling import faults_of, scheduled

import fxlab


def coverage(device: torch.device) -> None:
    """It times nothing, so the stand-in GPU can run it too."""
    kernels = boundaries = unknown = 0
    for name, build in zoo.ARCHITECTURES.items():
        for is_training in (False, True):
            model, inputs = zoo.cast(*build(), torch.float32, device)
            with torch.set_grad_enabled(is_training):
                trace, own = scheduled(model.train(is_training), **inputs)
            faults, causes = faults_of(trace, own), trace.boundaries().cause
            kernels, boundaries = kernels + len(trace.kernels()), boundaries + len(causes)
            unknown += (causes == "unknown").sum()
            what = f"{name}, {'training' if is_training else 'inference'}"
            figure = f"{len(trace.kernels())} kernels, {(causes == 'unknown').sum()} of {len(causes)} unknown {faults}"
            report(what, figure, "the scheduler's own, under 2%", not faults and (causes == "unknown").mean() < 0.02)
    report("In all", f"{kernels} kernels, {unknown} of {boundaries} boundaries unknown")


def times_add_up(device: torch.device) -> None:
    model, inputs = zoo.cast(*zoo.llama_long(), torch.float32, device)
    for options in ({"backend": "inductor"}, {"target": "inductor"}, {"target": "aten"}):
        lab = fxlab.explore(model, (), inputs, **options)
        total = lab.kernels(seconds=5).ms.sum()
        call = float(re.search(r"One call takes ([\d.]+) ms", lab.trace.measurements[-1].notes[0])[1])
        figure = f"{total:.1f} ms against a call of {call:.1f} ms: {total / call:.2f}×"
        report(f"Llama-long, {options}, the kernels' sum", figure, "within 15%", abs(total / call - 1) <= 0.15)


def forced(device: torch.device) -> None:
    """The costliest boundary of Llama-long that only a heuristic or a limit holds."""
    model, inputs = zoo.cast(*zoo.llama_long("sdpa"), torch.float32, device)
    lab = fxlab.explore(model, (), inputs, backend="inductor")
    pair = lab.trace.boundaries().query("can_force").iloc[0]
    print(pair.reason, lab.force_fusion(pair["first"], pair["second"], seconds=5), sep="\n")


def growth(_: torch.device) -> None:
    costs = []
    for layers in (8, 80):
        model, inputs = zoo.llama(layers)
        with hook_times(KERNEL_HOOKS) as spent, torch.no_grad():
            count = len(scheduled(model, **inputs)[0].kernels())
        costs.append((count, sum(spent)))
    (few, low), (many, high) = costs
    figure = f"{high / low:.1f}× ({low:.2f} s to {high:.2f} s of CPU time) for {many / few:.1f}× the kernels"
    report("From 8 to 80 layers, recording kernels", figure, "linear", high / low <= 1.25 * many / few)


if __name__ == "__main__":
    run(coverage, times_add_up, forced, growth, untimed=["coverage"])
