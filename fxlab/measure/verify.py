"""Comparing the compiled model with eager, and saying where they part."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from fxlab.check.judge import Finding, doubts_in, verdict_on
from fxlab.check.sandbox import Sandbox, sandbox_for
from fxlab.compiler.protocol import CompileFailed, GraphCall, Runner
from fxlab.errors import RunError
from fxlab.measure.base import Setup
from fxlab.measure.beyond_passes import fault_beyond_passes
from fxlab.measure.culprit import Fault, StepSearch
from fxlab.measure.departure import NodeError
from fxlab.measure.own_changes import SiteSearch
from fxlab.measure.reproducer.write import write_reproducer
from fxlab.measure.results import Verification
from fxlab.progress import report
from fxlab.trace.records import LOWERING, Measurement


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
