"""Where the time goes, by op and by kernel, and what each rewrite saved beside what it should have.

The `KernelClock` times all but a CUDA graph, an engine's program and another backend, which are torch.profiler's.
"""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity

from fxlab.check.sandbox import Sandbox
from fxlab.compiler.protocol import Runner
from fxlab.errors import UsageError
from fxlab.graph._torch.profiler import is_gpu_kernel, profiling
from fxlab.measure import timing
from fxlab.measure.base import Setup
from fxlab.measure.benchmark import require_budget
from fxlab.measure.kernel_clock import KernelClock, NodeTimes, inductor_times, node_times
from fxlab.measure.results import Profile, Result
from fxlab.progress import report
from fxlab.trace.cost import cost_of
from fxlab.trace.kernels import Schedule, with_names
from fxlab.trace.records import BEFORE_AUTOGRAD, Cell, Measurement, Node, Step, by_name

_RUNS = 7
_SECONDS_FOR_KERNELS = 0.5
_RUN_MARK = "fxlab:run"
_NO_KERNELS = "The profiler recorded no GPU kernel, so there are no times. It needs CUPTI, and permission to use it."
_WHOLE_KERNELS = (
    "The figures are those of the whole kernels that hold a rewrite's ops, so two rows may share one. Those before are "
    "from a build with all these patterns off, and are missing for ops that it lacks."
)
_SAVINGS = (
    *("pattern", "graph", "node", "module", "kernels_before", "kernels_after"),
    *("bytes_before", "bytes_after", "ms_before", "ms_after"),
)
Row = dict[str, Cell]
Figures = tuple[int | None, int | None, float | None]  # kernels, bytes and milliseconds
Side = Callable[[Step, Sequence[Node], Mapping[str, Node]], Figures]  # of some nodes of a step, given all by name
Timed = list[tuple[float, Row]]  # each row with its milliseconds
CUDA_EVENTS = "Times are between CUDA events. Where the GPU waits for a launch, the wait counts too."
_COLUMNS = ("kernel", "ms", "share", "calls", "gb_s", "copy_gb_s", "graph")
_LARGEST_COPY = 2**28  # bytes read and written together; far beyond any cache
_COPIES = 7


def profile(setup: Setup) -> Profile:
    has_nodes = bool(setup.compiler.targets) and setup.target == "aten"
    with setup.sandbox() as sandbox:
        if schedules := _inductors_schedules(setup, sandbox):
            return _by_kernel(setup, sandbox, time_kernels(setup, sandbox, schedules, _SECONDS_FOR_KERNELS))
        times = node_times(setup, sandbox, with_earlier=True) if has_nodes else {}
        by_node = has_nodes and not setup.settings.cuda_graphs
        table = _by_node(setup, times) if by_node else _by_op(setup, sandbox, has_nodes)
    op_by_op = functools.partial(_op_by_op, times)
    return Profile(table, setup.measurement("savings", _SAVINGS, _savings(setup, op_by_op, op_by_op)))


def _inductors_schedules(setup: Setup, sandbox: Sandbox) -> list[Schedule]:
    """None where a CUDA graph is replayed: only the profiler sees into that."""
    if setup.settings.cuda_graphs or (setup.compiler.targets and setup.target != "inductor"):
        return []
    return [s for s in setup.compiler.compile(setup.settings).schedules(sandbox) if s.made_by == "inductor"]


def _slowest_first(setup: Setup, columns: Sequence[str], timed: Timed, notes: Sequence[str]) -> Measurement:
    total = sum(ms for ms, _ in timed if ms > 0) or 1.0
    ranked = sorted(timed, key=lambda pair: -pair[0] if pair[0] > 0 else 0.0)  # an unknown time is NaN
    return setup.measurement("profile", columns, (row | {"ms": ms, "share": ms / total} for ms, row in ranked), notes)


def _by_kernel(setup: Setup, sandbox: Sandbox, result: Result) -> Profile:
    kernels, timed = (kernel for schedule in result.schedules for kernel in schedule.kernels), Timed()
    times, without = NodeTimes(), setup.settings
    for row, kernel in zip(result.measurement.records(), kernels, strict=True):
        ms = times[str(row["graph"]), kernel.operations[0]] = row["ms"] if isinstance(row["ms"], float) else math.nan
        timed.append((ms, {**row, "op": row["kernel"], "bytes": kernel.bytes_read + kernel.bytes_written}))
    columns = ("op", "ms", "share", "calls", "bytes", "gb_s", "copy_gb_s", "graph")
    table = _slowest_first(setup, columns, timed, result.notes)
    for name in setup.compiler.trace(setup.settings).rewrite_counts():
        without = without.switched("pattern", name, False)
    report("Building again, without the patterns")
    before = inductor_times(replace(setup, settings=without), sandbox) if without is not setup.settings else ((), {})
    sides = functools.partial(_in_kernels, *before), functools.partial(_in_kernels, result.schedules, times)
    savings = setup.measurement("savings", _SAVINGS, _savings(setup, *sides), [_WHOLE_KERNELS])
    return Profile(table, savings, result.measurement, schedules=result.schedules)


def _by_node(setup: Setup, times: NodeTimes) -> Measurement:
    timed = Timed()
    for history in setup.compiler.histories(setup.settings):
        graph = history.state.snapshot
        for node in (node for node in graph.nodes if (history.label, node.name) in times):
            row: Row = {"node": node.name, "op": node.target, "module": node.module, "graph": history.label}
            timed.append((times[history.label, node.name], row | {"bytes": cost_of([node], graph.by_name).nbytes}))
    notes = [CUDA_EVENTS] if setup.workload.device().type == "cuda" else []
    return _slowest_first(setup, ("node", "op", "ms", "share", "bytes", "module", "graph"), timed, notes)


def _by_op(setup: Setup, sandbox: Sandbox, has_nodes: bool) -> Measurement:
    runner, on_gpu = setup.compiler.compile(setup.settings), setup.workload.device().type == "cuda"
    events = _events(sandbox, runner, on_gpu)
    if any(program.cuda_graphs for program in runner.programs):
        notes = ["The CUDA graphs were replayed. A replay has no nodes, so times are per kernel."]
    else:
        notes = [f"{setup.target} did not run the graph node by node, so times are per op or kernel."]
    if has_nodes:
        notes.append("The times of the rewrites come from running their nodes without a CUDA graph, with the launches.")
    notes += [note for program in runner.programs for note in program.notes]
    if on_gpu and not any(map(is_gpu_kernel, events)):
        notes.append(_NO_KERNELS)
    return _slowest_first(setup, ("op", "ms", "share", "calls"), _op_times(events, on_gpu), notes)


def _events(sandbox: Sandbox, runner: Runner, on_gpu: bool) -> list[FunctionEvent]:
    """Those of `_RUNS` calls. Each call is profiled alone, to leave out what restores the model's state in between."""
    activities = (ProfilerActivity.CPU, ProfilerActivity.CUDA) if on_gpu else (ProfilerActivity.CPU,)
    events, device = list[FunctionEvent](), sandbox.workload.device()
    with runner.context():
        for _ in range(2):
            sandbox.run(runner.call)
            sandbox.undo()
        for _ in range(_RUNS):
            if on_gpu:
                torch.cuda.synchronize(device)
            with profiling(*activities) as profiler, torch.profiler.record_function(_RUN_MARK):
                sandbox.run(runner.call)
                if on_gpu:
                    torch.cuda.synchronize(device)
            events += profiler.events()
            sandbox.undo()
    return events


def _op_times(events: Sequence[FunctionEvent], on_gpu: bool) -> Timed:
    """By kernel on a GPU, and else by op. Where the profiler saw no kernel, the ops are listed without a time."""
    spent, has_kernels = defaultdict(list), any(map(is_gpu_kernel, events))
    for event in events:
        if not on_gpu:
            # Generated C++ has no events of its own, so its time stays with the call of the graph.
            is_opaque = event.name.startswith(("## Call", "Torch-Compiled", _RUN_MARK))
            spent["(generated code, engines and Python)" if is_opaque else event.name].append(event.self_cpu_time_total)
        elif is_gpu_kernel(event):
            spent[event.name].append(event.time_range.elapsed_us())
        elif not has_kernels and event.name.startswith("aten::"):
            spent[event.name].append(math.nan)
    return [(sum(us) / _RUNS / 1000, {"op": op, "calls": round(len(us) / _RUNS)}) for op, us in spent.items()]


def _op_by_op(times: NodeTimes, step: Step, nodes: Sequence[Node], around: Mapping[str, Node]) -> Figures:
    runs = times and step.stage != BEFORE_AUTOGRAD  # autograd traces those nodes again
    return *cost_of(nodes, around), sum(times.get((step.graph, node.name), 0.0) for node in nodes) if runs else None


def _in_kernels(
    schedules: Sequence[Schedule], times: NodeTimes, step: Step, nodes: Sequence[Node], _: Mapping[str, Node]
) -> Figures:
    names = {node.name for node in nodes if node.kind != "view"}
    found = [k for each in schedules if each.graph == step.graph for k in each.kernels if names.intersection(k.nodes)]
    ms = sum(times.get((step.graph, kernel.operations[0]), math.nan) for kernel in found)
    return (len(found), sum(k.bytes_read + k.bytes_written for k in found), ms) if found else (None, None, None)


def _savings(setup: Setup, before: Side, after: Side) -> Iterable[Row]:
    for step in setup.compiler.trace(setup.settings).steps:
        for rewrite in step.rewrites:
            root = next((node for node in rewrite.before if (node.name,) == rewrite.matched[-1:]), rewrite.before[0])
            around = by_name(rewrite.before + rewrite.after)
            pairs = zip(before(step, rewrite.removed, around), after(step, rewrite.added, around), strict=True)
            cells = (rewrite.pattern, step.graph, root.name, root.module, *(cell for pair in pairs for cell in pair))
            yield dict(zip(_SAVINGS, cells, strict=True))


def kernel_times(setup: Setup, seconds: float) -> Result:
    require_budget(seconds)
    with setup.sandbox() as sandbox:
        return time_kernels(setup, sandbox, require_schedules(setup, sandbox), seconds)


def require_schedules(setup: Setup, sandbox: Sandbox) -> tuple[Schedule, ...]:
    if schedules := setup.compiler.compile(setup.settings).schedules(sandbox):
        return schedules
    raise UsageError(
        f"{setup.target} did not have Inductor generate any code, so fxlab cannot see its kernels. "
        "lab.profile() times its ops."
    )


def time_kernels(setup: Setup, sandbox: Sandbox, schedules: Sequence[Schedule], seconds: float) -> Result:
    report("Building again, with a clock between the kernels")
    clock, device = KernelClock(setup, sandbox), setup.workload.device()
    by_inductor = schedules[0].made_by == "inductor"
    marked = clock.marked_inductor(schedules) if by_inductor else clock.marked_target(setup.settings.target)
    call_ms = clock.time_calls({"plain": setup.compiler.compile(setup.settings), "marked": marked}, seconds)
    times, timer = clock.kernel_times(), timing.timer_for(device)
    copy_speed = functools.cache(lambda size: _copy_speed(size, device, timer))
    keys = [(schedule.graph, kernel.operations[0]) for schedule in schedules for kernel in schedule.kernels]
    rows, total = list[dict[str, Cell]](), sum(times.get(key, 0.0) for key in keys)
    for schedule, names in with_names(schedules):
        for name, kernel in zip(names, schedule.kernels, strict=True):
            key = (schedule.graph, kernel.operations[0])
            ms, calls = times.get(key, math.nan), clock.launches.get(key, 0)
            rows.append({"kernel": name, "ms": ms, "share": ms / (total or 1), "calls": calls, "graph": schedule.graph})
            if ms > 0 and (moved := kernel.bytes_read + kernel.bytes_written):
                nearest_size = min(max(2 ** round(math.log2(moved)), 8), _LARGEST_COPY)
                rows[-1] |= {"gb_s": moved * calls / ms / 1e6, "copy_gb_s": copy_speed(nearest_size)}
    notes = _notes(setup, schedules, total, call_ms, untimed=sum(key not in times for key in keys))
    return Result(setup.measurement("kernels", _COLUMNS, rows, notes), schedules=tuple(schedules))


def _copy_speed(nbytes: int, device: torch.device, timer: timing.Timer) -> float:
    """In GB/s. A copy that moves as much as a kernel does fits in the same caches, so it is the fair yardstick."""
    source, target = (torch.ones(nbytes // 8, dtype=torch.float32, device=device) for _ in range(2))
    seconds = statistics.median(timer(lambda: target.copy_(source)) for _ in range(_COPIES))
    return nbytes / max(seconds, 1e-12) / 1e9


def _notes(
    setup: Setup, schedules: Sequence[Schedule], total: float, call_ms: dict[str, float], untimed: int
) -> list[str]:
    has_cpp = any(kernel.function.startswith("cpp_") for schedule in schedules for kernel in schedule.kernels)
    apart = " and each C++ loop nest in a function of its own" if has_cpp else ""
    notes = [
        f"The kernels add up to {total:.3g} ms. One call takes {call_ms['plain']:.3g} ms as compiled, and "
        f"{call_ms['marked']:.3g} ms with a clock between the kernels{apart}. "
        "What lies outside the graphs, such as Dynamo's guards and autograd, is in no kernel."
    ]
    if setup.workload.device().type == "cuda":
        notes.append(CUDA_EVENTS)
    if setup.settings.cuda_graphs:
        notes.append("The kernels were timed outside the CUDA graph.")
    if untimed:
        notes.append(f"{untimed} kernel(s) have no time: they did not run, or the second build fused them otherwise.")
    return notes
