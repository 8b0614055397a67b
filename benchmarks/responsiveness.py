"""What looking costs: recording, toggling, explaining, drawing and saving, each against a compile in the same run."""

import contextlib
import cProfile
import functools
import gc
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import report, run, timed, zoo
from torch._inductor.fx_passes.joint_graph import joint_graph_passes
from torch._inductor.virtualized import V
from torch.fx.passes.graph_drawer import FxGraphDrawer

import fxlab
from fxlab.graph._torch import inductor, origin
from fxlab.graph._torch.graphs import fake_mode_of
from fxlab.graph._torch.scheduler import origins, watch
from fxlab.graph.history import GraphState
from fxlab.lab.workbench import LabWorkbench
from fxlab.recording import graphs, record, recorder
from fxlab.recording.watchers import pattern_matcher, plain_edits, scheduler
from fxlab.trace.records import SwitchKind
from fxlab.viewer import drawing
from fxlab.viewer.payloads import Request

# Every way into the recorder's own code. Guards and handlers, which are the compiler's work, run outside of these.
HOOKS = (
    (recorder.Recorder, "meet", "finish", "is_users_graph"),
    (graphs.LiveGraphs, "start"),
    (graphs.LiveGraph, "advance"),
    (GraphState, "refreshed"),
    (origin, "origin_of"),
    (pattern_matcher, "identify"),
    (pattern_matcher.WatchedEntries, "__getitem__"),
    (pattern_matcher.Edit, "__init__", "rewrite"),
    (plain_edits._Authors, "_unowned"),
    (record, "trace_of"),
)
KERNEL_HOOKS = (
    (watch, "ScheduleFacts"),
    (watch._Notes, "add_code"),
    (origins.LoweredNodes, "note"),
    (scheduler, "schedule_of"),
)
DOT_SECONDS = 30
INDUCTORS_PASSES = {
    "joint": ("remove_noop_ops", "constant_fold_uniform_value", "pass_pattern_0"),
    "post-grad": ("reorder_for_locality", "pass_pattern_2", "reinplace_inplaceable_ops"),
}
PATTERNS = ("attention", "rms_norm", "rope", "silu_mul", "add_rms_norm")


def compile_once(model: Any, inputs: dict[str, Any]) -> None:
    """A recompile as a change of a pass needs one: the FX passes run, and the C++ comes from its cache."""
    torch._dynamo.reset_code_caches()
    with torch.no_grad(), inductor.graph_caches_bypassed():
        torch.compile(model, dynamic=False)(**inputs)


@contextlib.contextmanager
def hook_times(hooks: Sequence[tuple[Any, ...]] = HOOKS) -> Iterator[list[float]]:
    times: list[float] = []

    running: list[object] = []

    def counted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        running.append(function)
        started = time.process_time()
        try:
            return function(*args, **kwargs)
        finally:
            running.pop()
            if not running:  # they call each other
                times.append(time.process_time() - started)

    def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(function)(lambda *args, **kwargs: counted(function, *args, **kwargs))

    with contextlib.ExitStack() as stack:
        for owner, *names in hooks:
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, wrapper(getattr(owner, name))))
        yield times


def toggle_times(lab: fxlab.Lab, names: Sequence[str], kind: SwitchKind = "pattern") -> list[float]:
    """From the click to the laid-out picture, for switches and pictures that have not been seen before."""
    widget, times = LabWorkbench(lab), []

    def click(name: str, on: bool) -> None:
        widget.handle(Request(action="switch", kind=kind, name=name, on=on))
        if widget.jobs.last.is_alive():
            widget.jobs.last.join()

    widget.show(widget.timeline.most_telling().address)
    for name in names:
        drawing._layouts.cache_clear()
        times.append(timed(functools.partial(click, name, False)))
        assert widget.scene["panes"] and not widget.status
        click(name, True)
    return times


def _report_toggles(what: str, times: list[float], compile_seconds: float, least: int) -> None:
    ratio = compile_seconds / statistics.median(times)
    figure = f"{1000 * statistics.median(times):.0f} ms, {ratio:.1f}× faster than {compile_seconds:.1f} s"
    report(what, f"{figure} (slowest: {compile_seconds / max(times):.1f}×)", f"{least}×", ratio >= least)


def _llama(layers: int, pairs: int) -> None:
    model, inputs = zoo.llama(layers)
    compile_once(model, inputs)
    plain, wall, recorded, hooks, kernel_hooks = [], [], [], [], []

    def without_recording() -> None:
        wall.append(timed(lambda: plain.append(timed(lambda: compile_once(model, inputs), time.process_time))))

    def with_recording() -> fxlab.Trace:
        started = time.process_time()
        with hook_times() as spent, hook_times(KERNEL_HOOKS) as on_kernels, fxlab.record() as trace:
            compile_once(model, inputs)
        recorded.append(time.process_time() - started)
        hooks.append(sum(spent))
        kernel_hooks.append(sum(spent) + sum(on_kernels))
        return trace

    for pair in range(pairs):  # in turns, so that a drift hits both alike, and each with no earlier trace in memory
        for compiling in (without_recording, with_recording)[:: 1 if (pairs - pair) % 2 else -1]:
            trace = None
            gc.collect()
            trace = compiling()
    assert trace and trace.matches().matched.sum() > 0
    name, cpu, seconds = f"Llama-{layers}", statistics.median(plain), statistics.median(wall)
    for what, spent, most in (("passes", hooks, 0.03), ("passes and kernels", kernel_hooks, 0.05)):
        share = statistics.median(spent) / cpu
        figure = f"{share:.1%} of {cpu:.1f} s of CPU time"
        report(f"{name}, recording {what}, the hooks alone", figure, f"{most:.0%}", share <= most)
    added = [with_it / without - 1 for with_it, without in zip(recorded, plain, strict=True)]
    spread = f"{statistics.median(added):+.1%} ({min(added):+.1%} to {max(added):+.1%})"
    report(f"{name}, recording, whole compiles", spread, "5%", statistics.median(added) <= 0.05)
    spent = timed(lambda: trace.explain("_sfdp_*"))
    figure = f"{spent:.2f} s, {spent / seconds:.1%} of a compile"
    report(f"{name}, explain('_sfdp_*')", figure, "15%", spent <= 0.15 * seconds)
    lab = fxlab.explore(model, (), inputs)
    _report_toggles(f"{name}, toggle to picture", toggle_times(lab, PATTERNS), seconds, 60 if layers == 32 else 20)
    stock = fxlab.explore(model, (), inputs, backend="inductor")
    for stage, names in INDUCTORS_PASSES.items():
        _report_toggles(f"{name}, toggle of Inductor's {stage} passes", toggle_times(stock, names, "pass"), seconds, 6)
    with tempfile.TemporaryDirectory() as folder:
        for kind, shown in (("stock Inductor", trace), ("lab", lab.trace)) if layers == 32 else ():
            saved, page = (
                path.stat().st_size / 1e6
                for path in (shown.save(Path(folder, "trace")), shown.to_html(Path(folder, "page")))
            )
            report(
                f"{name}, {kind}, file and HTML", f"{saved:.2f} MB, {page:.2f} MB", "2 MB, 3 MB", saved < 2 and page < 3
            )


def llama_4(_: torch.device) -> None:
    _llama(4, pairs=5)


def llama_32(_: torch.device) -> None:
    _llama(32, pairs=2)


def first_picture(_: torch.device) -> None:
    small, large = (fxlab.explore(model, (), inputs) for model, inputs in map(zoo.llama, (16, 32)))

    def with_torchs_drawer() -> None:
        drawing = FxGraphDrawer(small._compiler.capturer.graphs[0].state.module(), "llama").get_dot_graph()
        drawing.set("nslimit", "2")
        drawing.set("nslimit1", "2")
        draw = "import sys, pygraphviz; pygraphviz.AGraph(string=sys.stdin.read()).draw(format='svg', prog='dot')"
        command = ["dot", "-Tsvg"] if shutil.which("dot") else [sys.executable, "-c", draw]
        with contextlib.suppress(subprocess.TimeoutExpired):  # then the ratio is a lower bound
            subprocess.run(
                command, input=drawing.to_string(), text=True, check=True, capture_output=True, timeout=DOT_SECONDS
            )

    theirs = timed(with_torchs_drawer)
    for what, draw in (("workbench", large._repr_mimebundle_), ("overview", large.trace.steps[0].before.to_svg)):
        drawing._layouts.cache_clear()
        ours = timed(draw)
        figure = f"{1000 * ours:.0f} ms, {theirs / ours:.0f}× faster than {theirs:.1f} s"
        figure += " (dot was stopped)" * (theirs > DOT_SECONDS)
        report(f"Llama-32 {what} against FxGraphDrawer on Llama-16", figure, "20×", theirs / ours >= 20)


def _allocated(work: Callable[[], Any]) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _calls(work: Callable[[], Any]) -> int:
    profile = cProfile.Profile()
    profile.runcall(work)
    return sum(entry.callcount for entry in profile.getstats())


def _jobs(layers: int) -> tuple[int, dict[str, Callable[[], float]]]:
    """The node count, and jobs that return their CPU time."""
    model, inputs = zoo.llama(layers)
    lab = fxlab.explore(model, (), inputs)
    (graph,), settings = lab._compiler.capturer.graphs, lab._settings

    def recording() -> float:
        gm = graph.state.module()
        with hook_times() as spent, fxlab.record(), V.set_fake_mode(fake_mode_of(gm.graph)):
            joint_graph_passes(gm)
        return sum(spent)

    def toggling() -> float:
        graph.replayer._replays.clear()
        graph._kept.clear()
        return timed(lambda: lab._compiler.trace(settings.switched("pattern", "rope", False)), time.process_time)

    def saving() -> float:
        trace = lab._compiler.trace(settings)
        with tempfile.TemporaryDirectory() as folder:
            return timed(lambda: trace.save(Path(folder, "t")), time.process_time)

    return len(graph.state.snapshot.nodes), {job.__name__: job for job in (recording, toggling, saving)}


def scaling(_: torch.device) -> None:
    (few, small), (many, large) = _jobs(8), _jobs(80)
    report("From 8 to 80 layers, nodes", f"{many / few:.1f}× ({few} to {many})")
    for name in small:
        pair = (small[name], large[name])
        turns = [[job() for job in pair] for _ in range(3)]
        costs = {
            "CPU time": [statistics.median(times) for times in zip(*turns, strict=True)],
            "function calls": list(map(_calls, pair)),
            "memory": list(map(_allocated, pair)),
        }
        for what, (low, high) in costs.items():
            figure = f"{high / low:.1f}× ({low:.3g} to {high:.3g})"
            report(f"From 8 to 80 layers, {name}, {what}", figure, "as the nodes", high / low <= many / few)


def many_toggles(_: torch.device) -> None:
    model, inputs = zoo.llama(4)
    lab = fxlab.explore(model, (), inputs)
    names, held = list(lab.patterns), []
    tracemalloc.start()
    for turn in range(1, 201):
        name = names[(turn & -turn).bit_length() - 1]  # a Gray code: every setting is a new one
        lab.patterns[name] = not lab.patterns[name]
        if turn % 50 == 0:
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0] / 1e6)
    tracemalloc.stop()
    level = held[-1] <= 1.05 * max(held[:-1])  # replays differ in size, so a full cache moves up and down
    report("Memory held after 50, 100, 150 and 200 toggles", ", ".join(f"{mb:.0f} MB" for mb in held), "level", level)


if __name__ == "__main__":
    run(llama_4, llama_32, first_picture, scaling, many_toggles)
