"""Where a fault lies if no recorded step has it: in the capture, in a decomposition, or in lowering."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxlab.compiler.protocol import Runner
from fxlab.errors import RunError
from fxlab.graph._torch import bisector, dynamo, hooks, inductor
from fxlab.measure.base import Setup
from fxlab.progress import report
from fxlab.trace.paths import without_paths
from fxlab.trace.records import Step

IsRight = Callable[[Runner], bool]

_CAPTURE = "The graphs differ from eager as captured, before any pass. Is the model deterministic?"
_PLACES = {
    "eager": "Dynamo's capture",
    "aot_eager": "AOTAutograd's capture",
    "aot_eager_decomp_partition": "a decomposition, or the split into forward and backward",
    "aot_eager_decomp_partition_crossref": "an op's fake kernel",
    "inductor": "Inductor's lowering and code generation",
}


def fault_beyond_passes(setup: Setup, is_right: IsRight, unchecked: Sequence[str]) -> str:
    compiler = setup.compiler
    if compiler.targets:
        if not is_right(compiler.compile(setup.settings.as_captured)):
            return _CAPTURE
        if setup.target == "aten" and not setup.settings.cuda_graphs:
            return "No pass changes any one graph's results by more than rounding, but the model amplifies that."
        return f"The rewritten graphs are right when run op by op, so the fault is in the target, {setup.target}."
    steps = [step for history in compiler.histories(setup.settings) for step in history.steps]
    opening = _what_was_checked(steps, unchecked)
    if suspects := _right_without(setup, is_right, [step.name for step in steps if step.switchable], unchecked):
        names = " or ".join(suspects)
        return f"{opening} With {names} switched off they are right, so that either has the fault or exposes it."
    if compiler.name == "inductor" and not setup.off and setup.is_alone:
        found = bisector.bisect(lambda name: is_right(_stock(setup, name)), with_passes=bool(unchecked))
        if found is None:
            return f"{opening} Compiled again, for torch's CompilerBisector, they were right: the fault comes and goes."
        narrowed = ", ".join(dict.fromkeys(filter(None, (found.subsystem, without_paths(found.detail)))))
        place = _PLACES.get(found.backend, found.backend) + (f" ({narrowed})" if narrowed else "")
        return f"{opening} torch's CompilerBisector puts the fault in {place}."
    for name in ("eager", "aot_eager"):
        if not is_right(_stock(setup, name)):
            return f"{opening} The backend {name} is wrong too, so the fault lies in {_PLACES[name]}."
    return (
        f"{opening} Dynamo's and AOTAutograd's captures are right, so the fault lies in what {compiler.name} does "
        "unseen: a decomposition, a pass that was not recorded, or its lowering and code generation."
    )


def _right_without(setup: Setup, is_right: IsRight, switchable: Sequence[str], unchecked: Sequence[str]) -> list[str]:
    suspects = []
    for name in (name for name in unchecked if name in switchable):
        with contextlib.suppress(RunError):  # the compile needs that pass
            if is_right(setup.compiler.compile(setup.settings.switched("pass", name, False))):
                suspects.append(name)
    return suspects


def _what_was_checked(steps: list[Step], unchecked: Sequence[str]) -> str:
    if not any(step.switchable for step in steps):
        return "The results are wrong, and no pass was seen: name the backend's passes with passes=[...]."
    if unchecked:
        names = ", ".join(unchecked)
        return f"The results are wrong. fxlab could not check the graphs after {names}; every other step is right."
    return "The results are wrong, and every FX step is right."


def _stock(setup: Setup, name: str) -> Runner:
    report(f"Compiling with {name}, to narrow the fault down")

    def backend(gm: fx.GraphModule, inputs: Sequence[object]) -> Any:
        with hooks.unobserved(), inductor.graph_caches_bypassed(), dynamo.comparable_with_eager():
            return dynamo.lookup_backend(name)(gm, inputs)

    with bisector.keeping_backend():
        return Runner(dynamo.PrivateCompile(setup.workload.model, backend, setup.compiler.dynamic))
