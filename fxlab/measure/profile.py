"""Where the time goes, from torch.profiler, and what each rewrite saved beside what it should have."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from fxlab._torch.profiler import profiling
from fxlab.compiler.captured import CapturedGraph
from fxlab.compiler.compilers import OwnPipeline, Runner
from fxlab.graph.state import GraphState
from fxlab.measure.bench import Bench
from fxlab.measure.results import Profile
from fxlab.targets.aten import runnable
from fxlab.trace.cost import cost_of, predicted
from fxlab.trace.records import Node
from fxlab.workload.workload import Sandbox

_RUNS = 7
_MARK = "fxlab:"
_SAVINGS = (
    *("pattern", "graph", "node", "module", "kernels_before", "kernels_after"),
    *("bytes_before", "bytes_after", "ms_before", "ms_after"),
)
NodeTimes = dict[tuple[str, str], float]


def profile(bench: Bench) -> Profile:
    compiler, times = bench.compiler, NodeTimes()
    by_node = isinstance(compiler, OwnPipeline) and bench.target == "aten"
    with bench.workload.sandbox() as sandbox:
        if isinstance(compiler, OwnPipeline) and by_node:
            # A node that one rewrite made and the next removed runs only in a graph between the two.
            for back in reversed(range(max(len(_states(graph, bench)) for graph in compiler.graphs))):
                bench.progress("Profiling" if back == 0 else "Profiling the graph before a round of rewrites")
                times |= _node_times(bench, compiler, sandbox, back)
            rows = _node_rows(bench, times)
        else:
            rows = _op_rows(sandbox, compiler.runner(bench.settings, bench.progress))
    total = sum(row["ms"] for row in rows) or 1.0
    rows = sorted((row | {"share": row["ms"] / total} for row in rows), key=lambda row: -row["ms"])
    columns = ("node", "op", "ms", "share", "bytes", "module", "graph") if by_node else ("op", "ms", "share", "calls")
    notes = [] if by_node else [f"{bench.target} does not run the graph node by node, so times are per op or kernel."]
    return Profile(
        bench.measurement("profile", columns, rows, notes),
        bench.measurement("savings", _SAVINGS, _savings(bench, times)),
    )


def _events(sandbox: Sandbox, runner: Runner) -> tuple[list[Any], bool]:
    on_gpu = sandbox.workload.device().type == "cuda"
    kinds = [torch.profiler.ProfilerActivity.CPU, *[torch.profiler.ProfilerActivity.CUDA] * on_gpu]

    def run(count: int) -> None:
        for _ in range(count):
            with torch.profiler.record_function(f"{_MARK}run"):
                sandbox.run(runner.call)
            sandbox.undo()

    with runner.context():
        run(2)
        with profiling(activities=kinds) as profiler:
            run(_RUNS)
            if on_gpu:
                torch.cuda.synchronize()
    return [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CPU], on_gpu


def _states(graph: CapturedGraph, bench: Bench) -> list[GraphState]:
    history = graph.replay(bench.settings).history
    rewritten = [sweep.state for sweep in history.sweeps if any(event.outcome == "rewrote" for event in sweep.events)]
    after = [moment.state for moment in history.moments if moment.events]
    return list({id(state.snapshot): state for state in (*rewritten, *after, history.state)}.values())


class _Marking(fx.Interpreter):
    label = ""

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        with torch.profiler.record_function(f"{_MARK}{self.label}:{node.name}"):
            return node.target(*args, **kwargs)


def _node_times(bench: Bench, compiler: OwnPipeline, sandbox: Sandbox, back: int) -> NodeTimes:
    """Milliseconds per node, in each graph's state that lies `back` from its last."""
    interpreters: dict[tuple[CapturedGraph, int], _Marking] = {}

    def run(graph: CapturedGraph, args: Sequence[Any]) -> Any:
        graph, replay = graph.for_call(bench.settings, args)
        if (graph, id(replay)) not in interpreters:
            states = _states(graph, bench)
            interpreter = _Marking(runnable(states[max(len(states) - 1 - back, 0)].module()))
            interpreter.label = graph.label
            interpreters[graph, id(replay)] = interpreter
        return interpreters[graph, id(replay)].run(*args)

    events, on_gpu = _events(sandbox, compiler.intercepted(run))
    samples = defaultdict(list)
    for event in events:
        if event.name.startswith(_MARK) and event.name.count(":") == 2:
            samples[tuple(event.name.split(":")[1:])].append(
                event.device_time_total if on_gpu else event.cpu_time_total - _overhead(event)
            )
    return {key: statistics.median(values) * len(values) / _RUNS / 1000 for key, values in samples.items()}  # type: ignore[misc]


def _overhead(marker: Any) -> float:
    """A marker's own time is the profiler's, unless the node called no op that the profiler knows."""
    return float(marker.self_cpu_time_total) if marker.cpu_children else 0.0


def _node_rows(bench: Bench, times: NodeTimes) -> list[dict[str, Any]]:
    rows = []
    for history in bench.compiler.histories(bench.settings):
        graph = history.state.snapshot
        for node in graph.nodes:
            if (history.label, node.name) in times:
                row = {"node": node.name, "op": node.target, "ms": times[history.label, node.name]}
                moved = cost_of([node], graph.by_name).nbytes
                rows.append(row | {"bytes": moved, "module": node.module, "graph": history.label})
    return rows


def _op_rows(sandbox: Sandbox, runner: Runner) -> list[dict[str, Any]]:
    events, on_gpu = _events(sandbox, runner)
    spent = defaultdict(list)
    for event in events:
        root = event
        while root.cpu_parent and root.name != f"{_MARK}run":
            root = root.cpu_parent
        if root.name == f"{_MARK}run" or on_gpu:  # on a GPU, autograd runs in a thread of its own
            # Generated C++ has no events of its own, so its time stays with the call of the graph.
            opaque = event.name.startswith(("## Call", "Torch-Compiled", _MARK))
            name = "(generated code, engines and Python)" if opaque else event.name
            spent[name].append(event.self_device_time_total if on_gpu else event.self_cpu_time_total)
    return [{"op": op, "ms": sum(t) / _RUNS / 1000, "calls": round(len(t) / _RUNS)} for op, t in spent.items()]


def _savings(bench: Bench, times: NodeTimes) -> Iterable[dict[str, Any]]:
    for step in bench.compiler.trace(bench.settings).steps:
        spent: Callable[[Iterable[Node]], float | None] = lambda nodes, graph=step.graph: (  # type: ignore[misc]  # noqa: E731
            sum(times.get((graph, node.name), 0.0) for node in nodes) if times else None
        )
        for rewrite in step.rewrites:
            before, after = predicted(rewrite)
            root = next((node for node in rewrite.before if (node.name,) == rewrite.matched[-1:]), rewrite.before[0])
            place = (rewrite.pattern, step.graph, root.name, root.module)
            figures = (before.kernels, after.kernels, before.nbytes, after.nbytes)
            yield dict(zip(_SAVINGS, (*place, *figures, spent(rewrite.removed), spent(rewrite.added)), strict=True))
