"""Comparing the compiled model with eager, and finding the first rewrite after which they differ."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fxlab.compiler.captured import CapturedGraph
from fxlab.compiler.compilers import OwnPipeline, Runner
from fxlab.compiler.replay import Replay, run_passes
from fxlab.errors import FxlabError, RunError, brief
from fxlab.measure.accuracy import Finding
from fxlab.measure.bench import Bench, observe
from fxlab.measure.results import Verification
from fxlab.targets.aten import runnable
from fxlab.trace.records import Rewrite, Step

Check = Callable[[Runner], bool]


@dataclass(frozen=True)
class _Blame:
    text: str
    culprit: str | None = None
    step: Step | None = None
    site: Rewrite | None = None


def verify(bench: Bench) -> Verification:
    with bench.workload.sandbox() as sandbox:
        judge = bench.judge(sandbox)

        def findings_of(runner: Runner) -> list[Finding]:
            try:
                found = observe(sandbox, runner)
            except FxlabError:
                raise
            except Exception as error:
                if bench.peers:  # they may be waiting in a collective, so there is no going on together
                    raise RunError(f"On this rank the compiled model raises {brief(error)}") from error
                return [Finding("output", False, float("nan"), f"raises {brief(error)}")]
            return judge.compare(found)

        def is_right(runner: Runner) -> bool:
            return all(finding.ok for finding in findings_of(runner))

        bench.progress("Comparing with eager")
        findings = findings_of(bench.compiler.runner(bench.settings, bench.progress))
        ok = all(finding.ok for finding in findings)
        blame = _Blame("The results equal eager's, to within rounding.")
        if not ok and not bench.peers.are_alike(_changes(bench)):
            blame = _Blame("The results are wrong. The ranks' graphs differ, so they cannot seek the cause together.")
        elif not ok and isinstance(bench.compiler, OwnPipeline):
            blame = _first_wrong_step(bench, bench.compiler, is_right)
        elif not ok:
            blame = _switch_that_mends(bench, is_right)
    # The model's own inputs and buffers are listed only where they are wrong.
    shown = [f for f in findings if not f.ok or f.value.startswith(("output", "gradient"))]
    rows = [finding._asdict() for finding in sorted(shown, key=lambda finding: finding.ok)]
    measurement = bench.measurement("verify", Finding._fields, rows, [blame.text])
    if blame.step:
        nodes = blame.site.matched if blame.site else ()
        measurement = replace(measurement, place=(blame.step.graph, blame.step.name, *nodes))
    return Verification(measurement, ok, blame.culprit, blame.site)


def _changes(bench: Bench) -> list[Any]:
    """All that steers the search for a culprit, other than the results."""
    steps = bench.compiler.trace(bench.settings).steps
    return [(step.name, step.changed, [rewrite.pattern for rewrite in step.rewrites]) for step in steps]


def _first_wrong_step(bench: Bench, compiler: OwnPipeline, is_right: Check) -> _Blame:
    """Run the model with its graphs as each pass left them, and then with only the first rewrites of that pass."""
    settings = replace(bench.settings, observers=())
    chosen: dict[CapturedGraph, Callable[..., Any]] = {}
    weights: dict[CapturedGraph, Sequence[Any]] = {}

    def run(graph: CapturedGraph, args: Sequence[Any]) -> Any:
        weights.setdefault(graph, args)
        return chosen.get(graph, graph.as_captured)(*args)

    def is_right_with(graph: CapturedGraph, replay: Replay) -> bool:
        chosen[graph] = runnable(replay.history.state.module())
        return is_right(compiler.intercepted(run))

    if not is_right(compiler.intercepted(run)):
        return _Blame("The graphs differ from eager as captured, before any pass. Is the model deterministic?")
    for graph, args in list(weights.items()):
        graph.note_weights(args)
        context, before = graph.context(settings), graph.replayer.start
        for index, after in enumerate(run_passes(before, settings, context, 0)):
            steps = after.history.steps[len(before.history.steps) :]
            bench.progress(f"Checking {graph.label} after {settings.passes[index].name}")
            if after.history.state is not before.history.state and not is_right_with(graph, after):

                def is_wrong_after(count: int) -> bool:
                    return not is_right_with(graph, run_passes(before, settings, context, index, 1, count)[0])  # noqa: B023

                sites = [(step, rewrite) for step in steps for rewrite in step.rewrites]
                count = bisect.bisect_left(range(len(sites) + 1), True, key=is_wrong_after) if sites else 0
                if 0 < count <= len(sites):
                    return _blame_rewrite(*sites[count - 1])
                step = next((step for step in steps if step.changed), steps[-1])
                return _Blame(f"The results are wrong from the pass {step.name} on, in {graph.label}.", step.name, step)
            before = after
    return _Blame(f"The rewritten graphs are right when run op by op, so the fault is in the target, {bench.target}.")


def _blame_rewrite(step: Step, site: Rewrite) -> _Blame:
    last = next((node for node in reversed(site.before) if node.name in site.matched), site.before[-1])
    where = f" ({last.where})" if last.where else ""
    text = f"The results are wrong once {site.pattern} has rewritten {last.name}{where}, in {step.name}."
    return _Blame(text, site.pattern, step, site)


def _switch_that_mends(bench: Bench, is_right: Check) -> _Blame:
    """Another backend cannot be stopped half-way, so compile again without each pattern and pass in turn."""
    steps = bench.compiler.trace(bench.settings).steps
    known = {(switch.kind, switch.name) for switch in bench.compiler.switches(bench.settings)}
    suspects: dict[tuple[str, str], tuple[Step, Rewrite | None]] = {}
    for step in steps:
        for rewrite in step.rewrites:
            suspects.setdefault(("pattern", rewrite.pattern), (step, rewrite))
        if step.changed and ("pass", step.name) in known:
            suspects.setdefault(("pass", step.name), (step, None))
    for (kind, name), (step, site) in suspects.items():
        bench.progress(f"Compiling without {name}")
        try:
            mended = is_right(bench.compiler.runner(bench.settings.switched(kind, name, False)))
        except FxlabError:  # the compiler cannot do without this one
            continue
        if mended:
            return _Blame(f"The results are wrong, and right without the {kind} {name}.", name, step, site)
    return _Blame("The results are wrong, and switching off any one pattern or pass does not mend them.")
