"""Comparing the compiled model with eager, and saying where they part."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from fxlab.check.judge import Finding, doubts_in, verdict_on
from fxlab.check.sandbox import Sandbox, sandbox_for
from fxlab.compiler.protocol import CompileFailed, GraphCall, Runner
from fxlab.errors import RunError
from fxlab.graph._torch import bisector, dynamo, hooks, inductor
from fxlab.measure.base import Setup
from fxlab.measure.culprit import Fault, StepSearch
from fxlab.measure.own_changes import SiteSearch
from fxlab.measure.reproducer.write import write_reproducer
from fxlab.measure.rerun import NodeError
from fxlab.measure.results import Verification
from fxlab.progress import report
from fxlab.trace.paths import without_paths
from fxlab.trace.records import LOWERING, Measurement, Step

IsRight = Callable[[Runner], bool]
_CAPTURE = "The graphs differ from eager as captured, before any pass. Is the model deterministic?"
_PLACES = {
    "eager": "Dynamo's capture",
    "aot_eager": "AOTAutograd's capture",
    "aot_eager_decomp_partition": "a decomposition, or the split into forward and backward",
    "aot_eager_decomp_partition_crossref": "an op's fake kernel",
    "inductor": "Inductor's lowering and code generation",
}


def verify(setup: Setup) -> Verification:
    with setup.sandbox() as sandbox:
        judge = setup.judge(sandbox.expected, sandbox.in_float64)
        report("Comparing with eager")
        runner = setup.compiler.compile(setup.settings)
        findings = setup.findings(sandbox, judge, runner)
        if (verdict := verdict_on(findings)) is None:
            return Verification(_measurement(setup, findings, [doubts_in(findings)]), ok=None)
        if verdict:
            return _with_sites_checked(setup, sandbox, findings, runner.to_compare(sandbox).note)
        if not setup.is_alike_on_all_ranks(_changes(setup)):
            text = "The results are wrong. The ranks' graphs differ, so they cannot seek the cause together."
            return Verification(_measurement(setup, findings, [text]), ok=False)
        calls, search = runner.graph_calls(sandbox), StepSearch(setup, sandbox, findings)
        if fault := search.first_fault(calls):
            return _failed(setup, findings, describe(fault), calls, fault)

        def is_right(runner: Runner) -> bool:
            return bool(verdict_on(setup.findings(sandbox, judge, runner)))

        return _failed(setup, findings, [fault_beyond_passes(setup, is_right, list(search.unchecked))], calls, None)


def _with_sites_checked(setup: Setup, sandbox: Sandbox, findings: list[Finding], caveat: str) -> Verification:
    """The whole call is right."""
    search, notes = SiteSearch(setup, sandbox), ["The results equal eager's, to within rounding.", caveat]
    steps = [step for history in setup.compiler.histories(setup.settings) for step in history.steps]
    if own := dict.fromkeys(step.name for step in steps if search.is_to_check(step)):
        calls = setup.compiler.compile(setup.settings).graph_calls(sandbox) if setup.is_alone else []
        if fault := search.first_fault(calls):
            assert fault.at_site
            wrong = fault.at_site[1].finding._replace(value=f"a site of {fault.culprit}", problem=fault.problem)
            return _failed(setup, [*findings, wrong], describe(fault), calls, fault)
        if unchecked := search.unchecked if setup.is_alone else own:
            notes.append(f"Not every site of {', '.join(unchecked)} could be checked by itself, or on other values.")
    return Verification(_measurement(setup, findings, list(filter(None, notes))))


def with_culprit(setup: Setup, failure: CompileFailed) -> RunError:
    """The error of a backend that raised, with the step that led to it, if one did."""
    with sandbox_for(setup.workload) as sandbox:
        fault = StepSearch(setup, sandbox).first_fault(failure.calls) if setup.is_alone else None
    notes = describe(fault) if fault else ["No recorded step is at fault."]
    error = RunError(f"{failure}\n{' '.join(notes)} This error's .trace has the steps.")
    error.trace, error.culprit = failure.trace, fault.culprit if fault else None
    error.verification = _failed(setup, [Finding("output", False, math.nan, str(failure))], notes, failure.calls, fault)
    if fault and not fault.step.error:
        # The step that raised only stumbled over what this one left.
        cleared = [replace(step, error="") if step.error else step for step in error.trace.steps]
        error.trace.steps = [replace(step, error=fault.problem) if step is fault.step else step for step in cleared]
    return error


def _changes(setup: Setup) -> list[object]:
    """All that steers the search for a culprit, other than the results."""
    steps = setup.compiler.trace(setup.settings).steps
    return [(step.name, step.changed, [rewrite.pattern for rewrite in step.rewrites]) for step in steps]


def describe(fault: Fault) -> list[str]:
    step, site = fault.step, fault.site
    if fault.at_site:
        old = step.before.by_name[fault.at_site[0].old.outputs[0].name]
        where = f" ({old.where})" if old.where else ""
        return [
            f"What {fault.culprit} has made of {old.name}{where} is wrong, in {step.graph}: {fault.problem}.",
            "The model's results on the example do not show it.",
        ]
    if step.error:
        notes = [f"The step {step.name} is at fault, in {step.graph}. {step.error.rstrip('.')}."]
    elif site:
        last = next((node for node in reversed(site.before) if node.name in site.matched), site.before[-1])
        where = f" ({last.where})" if last.where else ""
        notes = [f"The results are wrong once {site.pattern} has rewritten {last.name}{where}, in {step.name}."]
    elif step.name == LOWERING:
        notes = [f"The results are wrong once AOTAutograd has traced {step.graph}, so a decomposition may be at fault."]
    else:
        kind = "pass" if step.switchable else "step"
        notes = [f"The results are wrong from the {kind} {step.name} on, in {step.graph}."]
    if first := fault.first_wrong:
        node, amount = first.node, f", by {first.error:.2g} of its largest value" * math.isfinite(first.error)
        line = f" ({node.where}: `{node.source_text}`)" if node.source_text else f" ({node.where})" * bool(node.where)
        notes.append(f"The first node to depart is {node.name}{line}{amount}.")
    elif not step.error:
        notes.append(f"After it, {fault.problem.rstrip('.')}.")
    return [*notes, *([site.warning] if site and site.warning else [])]


def _measurement(setup: Setup, findings: list[Finding], notes: list[str]) -> Measurement:
    # The model's own inputs and state are listed only where they are wrong.
    shown = [finding for finding in findings if not finding.ok or finding.value.startswith(("output", "gradient"))]
    rows = [finding._asdict() for finding in sorted(shown, key=lambda finding: bool(finding.ok))]
    return setup.measurement("verify", ("value", "ok", "max_abs_error", "problem"), rows, notes)


def _failed(
    setup: Setup, findings: list[Finding], notes: list[str], calls: Sequence[GraphCall], fault: Fault | None
) -> Verification:
    measurement, errors = _measurement(setup, findings, notes), None
    write = functools.partial(write_reproducer, setup, calls, fault, notes[0])
    if fault is None:
        return Verification(measurement, ok=False, _write_reproducer=write)
    place = (fault.step.graph, fault.step.name)
    if first := fault.first_wrong:
        rows = [error._asdict() | {"node": error.node.name} for error in fault.errors]
        errors = replace(setup.measurement("node_errors", NodeError._fields, rows), place=(*place, first.node.name))
    measurement = replace(measurement, place=(*place, *(fault.site.matched if fault.site else ())))
    return Verification(measurement, False, fault.culprit, fault.site, fault.step, first and first.node, errors, write)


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
