"""Eager against the compiled model, and each pattern on against off."""

import contextlib
import functools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxlab.check.judge import Judge, Observed, doubts_in, largest_error, verdict_on
from fxlab.check.objects import tensors_in
from fxlab.check.sandbox import Sandbox
from fxlab.check.workload import Workload
from fxlab.compiler.protocol import Runner, Twin, failing_as
from fxlab.compiler.settings import Settings
from fxlab.errors import RunError, UsageError, unknown_name
from fxlab.graph._torch import dynamo, inductor
from fxlab.measure import timing
from fxlab.measure.base import Setup
from fxlab.measure.results import Result
from fxlab.progress import report
from fxlab.targets.base import Target
from fxlab.targets.choice import NAMES, resolve_target
from fxlab.trace.activations import activations_of, saved_bytes
from fxlab.trace.records import BEFORE_AUTOGRAD, Snapshot
from fxlab.trace.tables import Table

STOCK = "torch.compile"
_COLUMNS = (
    *("variant", "median_ms", "speedup", "speedup_low", "speedup_high", "max_abs_error", "correct"),
    *("compile_s", "peak_mb", "ops", "in_engine", "device", "note"),
)
_ABLATION_COLUMNS = (
    *("pattern", "rewrites", "speedup", "speedup_low", "speedup_high", "effect"),
    *("median_ms", "off_ms", "max_abs_error", "correct", "note"),
)
_EAGERS_RANDOM_NUMBERS = (
    "This lab has Inductor draw the random numbers that eager does (fallback_random=True), which can be slower. "
    f"The variant {STOCK} draws its own."
)
Row = dict[str, Any]
Against = str | Target | Sequence[str | Target]
Sweep = Sequence[object] | Mapping[Any, object]
MODES = {STOCK: "default", "reduce-overhead": "reduce-overhead", "max-autotune": "max-autotune"}  # by variant
_OWN_RANDOM_NUMBERS = (
    "It draws other random numbers than eager, so a second compile, with fallback_random=True, was compared in its "
    "place. The code that was timed was not compared."
)


def benchmark(setup: Setup, against: Against, baseline: str, seconds: float, sweep: Sweep | None) -> Result:
    require_budget(seconds)
    stock, targets = _variants(setup, against, baseline)
    runners: dict[str, Runner] = {name: setup.compiler.compile(settings) for name, settings in targets.items()}
    runners |= {name: Stock(setup, name) for name in stock}
    ops = {name: _ops(setup.compiler.trace(settings).running_graphs().values()) for name, settings in targets.items()}
    ops["eager"] = _ops(_eager_graphs(setup))
    rows, workloads = [], _swept(setup.workload, sweep)
    for size, workload in workloads:
        measured, times = measure_variants(setup, workload, runners, seconds / len(workloads), with_eager=True)
        for name, row in measured.items():
            ratio = timing.speedup(times[baseline], times[name])
            rows.append(row | ratio_columns(ratio) | {"variant": name, "size": size, "ops": ops.get(name)})
    columns = [c for c in _COLUMNS if c != "in_engine" or any(row.get(c) is not None for row in rows)]
    columns[1:1] = [] if sweep is None else ["size"]
    notes = [f"{row['variant']}: {row['note']}" for row in rows if row["note"]]
    measurement = setup.measurement("benchmark" if sweep is None else "sweep", columns, rows, notes)
    return Result(replace(measurement, baseline=baseline))


def _variants(setup: Setup, against: Against, baseline: str) -> tuple[list[str], dict[str, Settings]]:
    """The variants of stock to time, and the lab's settings for each other one. The baseline is among them."""
    ours = setup.compiler.name if setup.compiler.name not in ("eager", *MODES) else f"backend {setup.compiler.name}"
    stock, targets = list[str](), {ours: setup.settings}

    def add(other: str | Target) -> None:
        if isinstance(other, str) and other in MODES:
            stock.extend({other} - set(stock))
        elif isinstance(other, str) and other not in NAMES:
            raise unknown_name("variant to time against", other, [*MODES, *NAMES])
        elif not setup.compiler.targets:
            raise UsageError(f"Targets belong to fxlab's pipeline. With backend=, time against any of {list(MODES)}.")
        else:
            settings = replace(setup.settings, target=resolve_target(other))
            name = settings.target.name
            targets[name + "'" * sum(known.rstrip("'") == name for known in targets)] = settings

    for other in against if isinstance(against, Sequence) and not isinstance(against, str) else [against]:
        if other != "eager":
            add(other)
    known = ["eager", *targets, *MODES, *setup.compiler.targets]
    if not isinstance(baseline, str) or baseline not in known:
        raise unknown_name("variant to take as the baseline", baseline, known)
    if baseline not in ("eager", *targets):
        add(baseline)
    return stock, targets


def ablate(setup: Setup, seconds: float) -> Result:
    require_budget(seconds)
    counts, all_on = setup.compiler.trace(setup.settings).rewrite_counts(), "(all on)"
    runners = {all_on: setup.compiler.compile(setup.settings)}
    runners |= {name: setup.compiler.compile(setup.settings.switched("pattern", name, False)) for name in counts}
    if not counts:
        return Result(setup.measurement("ablate", _ABLATION_COLUMNS, [], ["No pattern rewrote anything."]))
    measured, times = measure_variants(setup, setup.workload, runners, seconds * len(counts), with_eager=False)
    rows, on = list[Row](), measured[all_on]
    for name, count in counts.items():
        ratio, off = timing.speedup(times[name], times[all_on]), measured[name]
        row = on | ratio_columns(ratio) | {"pattern": name, "rewrites": count, "effect": effect_of(ratio)}
        correct = False if off["correct"] is False else on["correct"] and off["correct"]
        rows.append(row | {"off_ms": off["median_ms"], "correct": correct})
        rows[-1]["note"] = f"{on['note']} {_side_effects(setup, name, counts)}".strip()
    rows.sort(key=lambda row: -row["speedup"])
    notes = [*(row["note"] for row in measured.values()), *(_side_effects(setup, name, counts) for name in counts)]
    return Result(setup.measurement("ablate", _ABLATION_COLUMNS, rows, filter(None, notes)))


def _side_effects(setup: Setup, name: str, counts: Counter[str]) -> str:
    """With one pattern off, another may take its sites, or may lose the ops that it was built on."""
    without = setup.compiler.trace(setup.settings.switched("pattern", name, False)).rewrite_counts()
    gained, lost = " and ".join(without - counts), " and ".join(other for other in counts - without if other != name)
    more = f"With {name} off, {gained} rewrote more, so its row measures only the difference from that. "
    less = f"With {name} off, {lost} rewrote less too, so its row measures them together."
    return (more * bool(gained) + less * bool(lost)).strip()


def saved_bytes_by_pattern(setup: Setup) -> Table:
    """What training saves for the backward pass, with each pattern on and off."""
    trace = setup.compiler.trace(setup.settings)
    if not any(graph.part_of for graph in trace.graphs):
        raise UsageError("This lab has no backward graph, so nothing is saved. Explore the model with grad=True.")

    def total(settings: Settings) -> int:
        trace = setup.compiler.trace(settings)
        return saved_bytes(activations_of(trace.steps, trace.graphs))

    now, rows = total(setup.settings), []
    for name, count in trace.rewrite_counts().items():
        report(f"Differentiating without {name}")
        without = total(setup.settings.switched("pattern", name, False))
        rows.append((name, count, now, without, without - now))
    table = Table(rows, columns=["pattern", "rewrites", "bytes_on", "bytes_off", "bytes_freed"])
    return table.sort_values("bytes_freed", ascending=False, kind="stable").set_index("pattern")


def require_budget(seconds: object) -> None:
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise UsageError(f"seconds is the time budget, and must be a positive number, not {seconds!r}.")


def effect_of(ratio: timing.Ratio) -> str:
    return "faster" if ratio.low > 1 else "slower" if ratio.high < 1 else "no measurable effect"


def ratio_columns(ratio: timing.Ratio) -> Row:
    return {"speedup": ratio.value, "speedup_low": ratio.low, "speedup_high": ratio.high}


def measure_variants(
    setup: Setup, workload: Workload, runners: Mapping[str, Runner], seconds: float, with_eager: bool
) -> tuple[dict[str, Row], dict[str, list[float]]]:
    setup.peers.require_same({"what is timed": list(runners), "seconds": seconds})
    device = workload.device()
    rows: dict[str, Row] = {"eager": {"max_abs_error": 0.0, "correct": True, "note": ""}} if with_eager else {}
    with setup.sandbox(workload) as sandbox, contextlib.ExitStack() as contexts:
        judge = setup.judge(sandbox)
        rows |= {name: _compile_and_check(setup, sandbox, judge, name, runner) for name, runner in runners.items()}
        for runner in runners.values():  # only now, so that none is compiled under another's settings
            contexts.enter_context(runner.context())
        calls = {name: runners[name].call if name in runners else workload.model for name in rows}
        variants = {name: functools.partial(sandbox.run, call) for name, call in calls.items()}
        times = setup.time(variants, device, seconds, sandbox.undo)
        for name, row in rows.items():
            median = statistics.median(times[name])
            row |= {"median_ms": 1000 * median, "device": timing.device_name(device)}
            row["compile_s"] = max(row.get("compile_s", 0.0) - median, 0.0)
            if with_eager:
                row["peak_mb"] = _peak_bytes(variants[name], device, runners.get(name)) / 1e6
                sandbox.undo()
    return rows, times


def _peak_bytes(run: timing.Run, device: torch.device, runner: Runner | None) -> float:
    if runner and runner.has_stock_cuda_graphs:
        return math.nan
    return timing.peak_bytes(run, device, runner.programs if runner else ())


def _compile_and_check(setup: Setup, sandbox: Sandbox, judge: Judge, name: str, runner: Runner) -> Row:
    report(f"Compiling {name}")
    runner.programs.clear()
    found = Observed()
    remedy = "Leave it out of against=." if name in MODES else "lab.verify() looks for the cause."
    with failing_as(f"The variant {name} fails to run", remedy):
        first_call = timing.wall_clock(lambda: found.update(runner.observe(sandbox)))
        compared, caveat = runner.to_compare(sandbox)
        # Stock's CUDA graphs warm up in the first call and record in the second. What is timed is the replay.
        for _ in range(3 if runner.has_stock_cuda_graphs else int(compared is not runner)):
            found = compared.observe(sandbox)
    findings = judge.compare(found)
    correct = verdict_on(findings)
    remedy = "" if name in MODES else " lab.verify() names the cause."
    verdicts = {True: "", False: f"WRONG OUTPUTS: they differ from eager's.{remedy}", None: doubts_in(findings)}
    notes = [verdicts[correct], caveat, *runner.notes, *(note for program in runner.programs for note in program.notes)]
    target = setup.target if name == setup.compiler.name else name
    if sandbox.draws_random_numbers and target == "inductor":
        notes.append(_EAGERS_RANDOM_NUMBERS)
    note = " ".join(dict.fromkeys(filter(None, notes)))
    row = {"max_abs_error": largest_error(findings), "correct": correct, "compile_s": first_call}
    return row | {"note": note, "in_engine": _engine_share(runner)}


def _engine_share(runner: Runner) -> float | None:
    counts = [program.engine_ops for program in runner.programs if program.engine_ops]
    return sum(inside for inside, _ in counts) / max(sum(total for _, total in counts), 1) if counts else None


def _eager_graphs(setup: Setup) -> Iterable[Snapshot]:
    """Each graph that runs, before its first step."""
    trace = setup.compiler.trace(setup.settings)
    if any(step.stage == BEFORE_AUTOGRAD for step in trace.steps):
        trace = setup.compiler.trace(replace(setup.settings, rules=(), observers=()))  # for eager's own backward pass
    first = {step.graph: step.before for step in reversed(trace.steps)}
    return [first[label] for label in trace.running_graphs()]


def _ops(snapshots: Iterable[Snapshot]) -> int:
    return sum(node.kind in ("compute", "collective") for snapshot in snapshots for node in snapshot.nodes)


def _swept(workload: Workload, sweep: Sweep | None) -> list[tuple[Any, Workload]]:
    """Each item is positional inputs, or a dict of keyword inputs. A mapping of such items names their sizes."""
    if sweep is None:
        return [(None, workload)]
    if not isinstance(sweep, Mapping | list | tuple) or not sweep:
        raise UsageError("sweep is a list of inputs, or a dict from sizes to inputs. Give at least one.")
    swept = []
    for size, item in sweep.items() if isinstance(sweep, Mapping) else ((None, item) for item in sweep):
        args, kwargs = (workload.args, item) if isinstance(item, Mapping) else (item, {})
        resized = Workload.of(workload.model, args, {**workload.kwargs, **kwargs}, workload.grad)
        elements = max((tensor.numel() for tensor in tensors_in(item).values()), default=0)
        label = elements if size is None else size if isinstance(size, int | float) else str(size)
        swept.append((label, replace(resized, autocast=workload.autocast)))
    return swept


class Stock(Runner):
    """`variant` is one of `MODES`. Only a twin is compiled with `as_eager_draws`."""

    def __init__(self, setup: Setup, variant: str, as_eager_draws: bool = False) -> None:
        device, dynamic = setup.workload.device(), setup.compiler.dynamic
        if missing := inductor.missing_compiler(device):
            raise RunError(f"{variant} cannot run here, as {missing}. Install one, or leave it out of against=.")
        mode = "reduce-overhead" if variant == STOCK and setup.settings.cuda_graphs else MODES[variant]

        def backend(gm: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
            with dynamo.comparable_with_eager() if as_eager_draws else contextlib.nullcontext():
                return dynamo.stock_inductor(mode, dynamic)(gm, inputs)

        super().__init__(dynamo.PrivateCompile(setup.workload.model, backend, dynamic))
        if mode != MODES[variant]:
            self.notes.append(f'As this lab uses CUDA graphs, so does stock, with mode="{mode}".')
        if mode == "reduce-overhead" and device.type != "cuda":
            self.notes.append("This mode only adds CUDA graphs, so here it is plain torch.compile.")
        self.has_stock_cuda_graphs = mode != "default" and device.type == "cuda"
        self._twin = functools.cache(lambda: Stock(setup, variant, as_eager_draws=True))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        skipped = dynamo.cuda_graphs_skipped()
        with self.dynamo.settings(literal_floats=False):
            yield
        if self.has_stock_cuda_graphs and dynamo.cuda_graphs_skipped() > skipped:
            self.notes.append("Inductor ran a graph without a CUDA graph. Its log says why.")

    def twin(self) -> Twin:
        return Twin(self._twin(), _OWN_RANDOM_NUMBERS)
