"""Running a random program under fxlab and in eager mode, and saying how the two differ."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_leaves

import fxlab
from fxlab.check.float64 import InFloat64
from fxlab.check.judge import Cotangents, Judge, shared_memory
from fxlab.check.peers import Peers


@dataclass
class Findings:
    programs: int = 0
    invalid: int = 0  # eager mode refuses them
    torchs_own: int = 0  # they differ from eager as soon as torch has captured them
    fired: Counter = field(default_factory=Counter)  # in how many programs, for each pattern
    faults: list[str] = field(default_factory=list)

    def summary(self):
        counts = f"{self.programs} programs, {self.invalid} invalid, {self.torchs_own} that torch itself changes"
        return f"{counts}, {len(self.faults)} faults. Fired: {dict(self.fired)}"


def _all_memory(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _waited_for(result):
    return result.wait() if isinstance(result, AsyncCollectiveTensor) else result


def _autocast(program):
    return torch.autocast("cpu", enabled=program.autocast in ("around", "off inside"))


def _calls(program, model, run, rank=0, mode=None, between=lambda: None):
    """Two calls with different inputs. Both calls' results are alive at once, to see if they share memory."""
    observed, alive, read = {}, dict(model.named_buffers()), mode.exact if mode else lambda x: x.detach().clone()
    for index in range(2):
        args = program.arguments(index, rank)
        leaves = [arg for arg in args if arg.requires_grad]
        with mode or contextlib.nullcontext():
            with _autocast(program), torch.set_grad_enabled(program.grad):
                results = [_waited_for(result) for result in tree_leaves(run(*args))]
            gradients = Cotangents().gradients(results, leaves)
        parts = {
            "result": results,
            "gradient": [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients, strict=True)],
            "state": [_all_memory(tensor.detach()) for tensor in (*args, *model.buffers())],
            "strides": [torch.tensor(r.stride())[torch.tensor(r.shape) > 1] for r in results if program.checks_strides],
        }
        for part, tensors in parts.items():
            observed |= {f"call {index}: {part}[{at}]": read(tensor) for at, tensor in enumerate(tensors)}
        alive |= {f"call {index} input {at}": arg for at, arg in enumerate(args)}
        alive |= {f"call {index} result {at}": result for at, result in enumerate(results)}
        between()
    return observed | shared_memory(alive, {})


def _under_fxlab(program, findings, rank, names):
    model, args = program.model(rank=rank, names=names), program.arguments(0, rank=rank)
    options = {name: getattr(program, name) for name in ("freeze", "dynamic", "grad", "target")}
    with _autocast(program):
        lab = fxlab.explore(model, args, **options)
    findings.fired.update(lab.trace.rewrite_counts().keys())

    def sometimes_switch_a_pass_off():
        if program.chance(0.2):
            with torch.autocast("cpu", enabled=program.chance(0.5)):
                lab.passes[program.pick("clean_up", "cse", "fold_constants", "clean_up_again", "recover")] = False

    return _calls(program, model, lab, rank=rank, between=sometimes_switch_a_pass_off)


def _differences_of(run, judge):
    try:
        found = run()
    except Exception as error:
        return {"the run": f"raised {type(error).__name__}: {str(error)[:300]}"}
    return {f.value: f"{f.problem} ({f.max_abs_error:.3g})" for f in judge.compare(found) if not f.ok}


def check(program, findings, rank=0, names=None):
    """Add what this program shows to `findings`. `names` are the collectives, for a program that runs on ranks."""
    findings.programs += 1

    def eager(mode=None):
        model = program.model(rank, names)
        return _calls(program, model, model, rank, mode)

    try:
        expected = eager()
    except RuntimeError:
        findings.invalid += 1
        return
    peers = Peers((torch.distributed.group.WORLD.group_name,)) if names else Peers()
    # Where eager gives NaN or overflows, a fused op may do better: docs/patterns.md lists those cases.
    judge = Judge(expected, lambda lean: eager(InFloat64(lean)), lambda x: ~x.isfinite(), peers)

    def captured_only():
        model, backend = program.model(), "inductor" if program.target == "inductor" else "aot_eager"
        return _calls(program, model, torch.compile(model, backend=backend, dynamic=program.dynamic))

    differences = _differences_of(lambda: _under_fxlab(program, findings, rank, names), judge)
    if differences and names is None:  # one rank cannot run a program again by itself
        excused = _differences_of(captured_only, judge)
        findings.torchs_own += bool(excused)
        differences = {place: text for place, text in differences.items() if place not in excused}
    if differences:
        findings.faults.append("\n".join([*(f"{place} {text}" for place, text in differences.items()), str(program)]))
