"""Comparing the compiled model with eager, as a whole and at each site of the user's own patterns and passes."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import fx, nn

from fxlab.check.changes import changes_between
from fxlab.check.edges import REAL
from fxlab.check.float64 import InFloat64
from fxlab.check.judge import Finding, doubts_in, verdict_on
from fxlab.check.pair import Disagreement
from fxlab.check.rounding import differs_as_real_numbers
from fxlab.check.samples import CannotRun
from fxlab.check.sandbox import Sandbox, sandbox_for
from fxlab.compiler.protocol import CompileFailed, GraphCall, Runner
from fxlab.errors import RunError, brief, log
from fxlab.graph._torch import bisector, dynamo, hooks, inductor
from fxlab.graph.history import GraphState
from fxlab.graph.names import Identity
from fxlab.measure.base import Setup
from fxlab.measure.culprit import Fault, StepSearch
from fxlab.measure.reproducer.write import write_reproducer
from fxlab.measure.rerun import NodeError, Reference, module_to_run
from fxlab.measure.results import Verification
from fxlab.progress import report
from fxlab.trace.cost import INDUCTORS_STAGES
from fxlab.trace.paths import without_paths
from fxlab.trace.records import LOWERING, Measurement, Rewrite, Step

IsRight = Callable[[Runner], bool]
_CAPTURE = "The graphs differ from eager as captured, before any pass. Is the model deterministic?"
_PLACES = {
    "eager": "Dynamo's capture",
    "aot_eager": "AOTAutograd's capture",
    "aot_eager_decomp_partition": "a decomposition, or the split into forward and backward",
    "aot_eager_decomp_partition_crossref": "an op's fake kernel",
    "inductor": "Inductor's lowering and code generation",
}
_MOST_KINDS = 32  # of sites, in one verification


def verify(setup: Setup) -> Verification:
    with setup.sandbox() as sandbox:
        judge = setup.judge(sandbox)
        report("Comparing with eager")
        runner = setup.compiler.compile(setup.settings)
        findings = setup.findings(sandbox, judge, runner)
        if (verdict := verdict_on(findings)) is None:
            return Verification(_measurement(setup, findings, [doubts_in(findings)]), ok=None)
        if verdict:
            return _with_sites_checked(setup, sandbox, findings, runner.to_compare(sandbox).note)
        if not _is_alike_on_all_ranks(setup):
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
    steps = setup.compiler.trace(setup.settings).steps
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
    findings = [Finding("output", False, math.nan, str(failure), raised=True)]
    with sandbox_for(setup.workload) as sandbox:
        fault = StepSearch(setup, sandbox, findings).first_fault(failure.calls) if setup.is_alone else None
    notes = describe(fault) if fault else ["No recorded step is at fault."]
    error = RunError(f"{failure}\n{' '.join(notes)} This error's .trace has the steps.")
    error.trace, error.culprit = failure.trace, fault.culprit if fault else None
    error.verification = _failed(setup, findings, notes, failure.calls, fault)
    if fault and not fault.step.error:
        # The step that raised only stumbled over what this one left.
        cleared = [replace(step, error="") if step.error else step for step in error.trace.steps]
        error.trace.steps = [replace(step, error=fault.problem) if step is fault.step else step for step in cleared]
    return error


def _is_alike_on_all_ranks(setup: Setup) -> bool:
    """In all that steers the search for a culprit, other than the results."""
    steps = setup.compiler.trace(setup.settings).steps
    ours = [(step.name, step.changed, [rewrite.pattern for rewrite in step.rewrites]) for step in steps]
    return all(theirs == ours for theirs in setup.peers.share(ours).values())


def describe(fault: Fault) -> list[str]:
    step, site = fault.step, fault.site
    if fault.at_site:
        old = step.before.by_name[fault.at_site[0].old.outputs[0].name]
        where = f" ({old.where})" if old.where else ""
        text = f"What {fault.culprit} has made of {old.name}{where} is wrong, in {step.graph}: {fault.problem}."
        return [text, "The model's results on the example do not show it."]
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
    switchable = {step.name for step in compiler.trace(setup.settings).steps if step.switchable}
    if not switchable:
        opening = "The results are wrong, and no pass was seen: name the backend's passes with passes=[...]."
    elif names := ", ".join(unchecked):
        opening = f"The results are wrong. fxlab could not check the graphs after {names}; every other step is right."
    else:
        opening = "The results are wrong, and every FX step is right."
    if suspects := _right_without(setup, is_right, [name for name in unchecked if name in switchable]):
        names = " or ".join(suspects)
        return f"{opening} With {names} switched off they are right, so that either has the fault or exposes it."
    if compiler.name == "inductor" and not setup.off and setup.is_alone:
        found = bisector.bisect(lambda name: is_right(_stock(setup, name)), with_passes=bool(unchecked))
        if not found:
            return f"{opening} Compiled again, for torch's CompilerBisector, they were right: the fault comes and goes."
        narrowed = ", ".join(dict.fromkeys(map(without_paths, found[1:])))
        place = _PLACES.get(found[0], found[0]) + (f" ({narrowed})" if narrowed else "")
        return f"{opening} torch's CompilerBisector puts the fault in {place}."
    for name in ("eager", "aot_eager"):
        if not is_right(_stock(setup, name)):
            return f"{opening} The backend {name} is wrong too, so the fault lies in {_PLACES[name]}."
    return (
        f"{opening} Dynamo's and AOTAutograd's captures are right, so the fault lies in what {compiler.name} does "
        "unseen: a decomposition, a pass that was not recorded, or its lowering and code generation."
    )


def _right_without(setup: Setup, is_right: IsRight, passes: Sequence[str]) -> list[str]:
    suspects = []
    for name in passes:
        with contextlib.suppress(RunError):  # the compile needs that pass
            if is_right(setup.compiler.compile(setup.settings.switched("pass", name, False))):
                suspects.append(name)
    return suspects


def _stock(setup: Setup, name: str) -> Runner:
    report(f"Compiling with {name}, to narrow the fault down")

    def backend(gm: fx.GraphModule, inputs: Sequence[object]) -> Any:
        with hooks.unobserved(), inductor.graph_caches_bypassed(), dynamo.comparable_with_eager():
            return dynamo.lookup_backend(name)(gm, inputs)

    with bisector.keeping_backend():
        return Runner(dynamo.PrivateCompile(setup.workload.model, backend, setup.compiler.dynamic))


class SiteSearch(StepSearch):
    """Compares each site alone, on real and edge values: a model's results can hide a wrong rewrite in their rounding.

    `unchecked` names the steps with a site that could not be judged.
    """

    _checks_lowering = False

    def __init__(self, setup: Setup, sandbox: Sandbox) -> None:
        super().__init__(setup, sandbox)
        self._kinds: set[str] = set()
        self._built_in = {item.name for item in setup.settings.passes if not item.source}

    def is_to_check(self, step: Step) -> bool:
        return step.changed and not step.retraced and bool(self._is_users_pass(step) or _users_rewrites(step))

    def _is_users_pass(self, step: Step) -> bool:
        if self._setup.compiler.targets:  # then the settings say which passes there are
            return step.switchable and step.name not in self._built_in
        return step.stage not in INDUCTORS_STAGES or any("custom" in name for name in (*step.within, step.name))

    def _step_faults(self, suspect: Fault, reference: Reference) -> Iterator[Fault]:
        report(f"Checking the sites of {suspect.step.name}")
        try:
            yield from self._site_faults(suspect, reference)
        except Exception as error:  # as the whole call was right, a graph that cannot run alone is no fault
            log.info("The sites of %s cannot be checked: %s", suspect.step.name, brief(error))
            self.unchecked[suspect.step.name] = None

    def _site_faults(self, suspect: Fault, reference: Reference) -> Iterator[Fault]:
        step, (before, after) = suspect.step, suspect.states
        old, new = module_to_run(before), module_to_run(after)
        rewrites = {name: rewrite for rewrite in _users_rewrites(step) for name in rewrite.matched}
        changes = []
        for change in changes_between(old.graph, new.graph, step.rewrites):
            is_users = self._is_users_pass(step) or any(node.name in rewrites for node in change.old.nodes)
            if is_users and change.signature not in self._kinds:
                self._kinds.add(change.signature)
                changes += [change] if len(self._kinds) <= _MOST_KINDS else []
        if len(self._kinds) > _MOST_KINDS:
            self.unchecked[step.name] = None
        real = reference.values_of(before, [node for change in changes for node in change.old.inputs])
        for change in changes:
            site = next((rewrites[node.name] for node in reversed(change.old.nodes) if node.name in rewrites), None)
            try:
                found = change.disagreement(inputs := {node: real[node] for node in change.old.inputs})
                if not change.takes_made_up_values(inputs):
                    self.unchecked[step.name] = None
                # A pattern must equal what it matched. A pass may make up for one change with another.
                if found and (site or _cannot_be_made_up_for(found) or _shows(reference, before, after)):
                    errors = [NodeError(step.after.by_name[change.new.outputs[0].name], math.nan, True)]
                    yield replace(suspect, problem=str(found), site=site, errors=errors, at_site=(change, found))
            except CannotRun as error:
                log.info("A site of %s cannot be checked, as %s", step.name, error)
                self.unchecked[step.name] = None


def _users_rewrites(step: Step) -> list[Rewrite]:
    return [rewrite for rewrite in step.rewrites if Identity(rewrite.pattern, rewrite.source).is_users]


def _cannot_be_made_up_for(found: Disagreement) -> bool:
    """On its real values the site is right, or is right but for its precision."""
    return found.trial is not REAL or found.is_only_less_precise


def _shows(reference: Reference, before: GraphState, after: GraphState) -> bool:
    """Whether the whole graph computes other real numbers after the step, however slightly."""
    old, new = before.attributes(), after.attributes()
    if any(old.get(name) is not value for name, value in new.items()):
        raise CannotRun("the step has made constants of its own")
    if reference.problem_of(after):
        holds_weights = any(isinstance(value, nn.Parameter | nn.Module) for value in new.values())
        if holds_weights or dynamo.is_at_torch_level(after.module().graph):
            raise CannotRun("the step may have changed the weights too")
        return True
    modes = (InFloat64(keeps_casts=False), InFloat64(keeps_casts=False))
    wanted, got = (reference.run(state, mode) for state, mode in zip((before, after), modes, strict=True))
    if not all(mode.is_exact for mode in modes):
        raise CannotRun("the graph cannot run in float64")
    return any(differs_as_real_numbers(got.get(place), value, value, 0.0) for place, value in wanted.items())
