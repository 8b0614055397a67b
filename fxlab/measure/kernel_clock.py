"""The one measurement of kernels: a second build of the model that reads a clock as each kernel starts.

A kernel's time lasts until the next mark. Inductor's code is generated with the marks in it. Any other target gets
them from `Build.mark`, and there a kernel is one node or one engine.
"""

import contextlib
import functools
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch

from fxlab.check.sandbox import Sandbox
from fxlab.compiler.captured import CapturedGraph
from fxlab.compiler.own import OwnPipeline, PipelineRunner
from fxlab.compiler.protocol import Runner
from fxlab.compiler.replay import Replay
from fxlab.graph.history import GraphState, History
from fxlab.measure.base import Setup
from fxlab.targets.aten import Aten
from fxlab.targets.base import Program, Target
from fxlab.trace.kernels import Schedule

GraphKey = int | str  # Inductor's serial number of a compile, or else the graph's label
KernelKey = tuple[str, str]  # the graph's label, and the kernel's first operation or its node
NodeTimes = dict[KernelKey, float]  # milliseconds in one call of the model


class KernelClock:
    """On a GPU each mark is a CUDA event, so it is the GPU's time that counts."""

    def __init__(self, setup: Setup, sandbox: Sandbox) -> None:
        self._setup, self._sandbox, self._device = setup, sandbox, setup.workload.device()
        # Of the graphs that are timed. The kernels of any other count towards the kernel that called them.
        self._labels: dict[GraphKey, str] = {}
        self._unlike: set[KernelKey] = set()
        self._marks: list[tuple[KernelKey, float | torch.Event]] = []
        self._readings = defaultdict[KernelKey, list[float]](list)
        self.launches: dict[KernelKey, int] = {}  # in one call of the model

    def marked_target(self, target: Target, back: int = 0) -> Runner:
        """The model, with `target` running the state of each graph that lies `back` from its last."""
        settings = self._setup.settings
        to_build = replace(settings, target=target, cuda_graphs=False, observers=())
        programs: dict[Replay, Program] = {}

        def run(graph: CapturedGraph, args: Sequence[object]) -> object:
            graph, replay = graph.for_call(settings, args)
            if replay not in programs:
                self._labels[graph.label], states = graph.label, _rewritten_states(replay.history)
                state, mark = states[max(len(states) - 1 - back, 0)], functools.partial(self._mark, graph.label)
                programs[replay] = graph.build(to_build, state, args, mark)
            return programs[replay].run(*args)

        return PipelineRunner(cast(OwnPipeline, self._setup.compiler), settings, run)

    def marked_inductor(self, schedules: Sequence[Schedule]) -> Runner:
        """The model, compiled again. Inductor may fuse a few kernels otherwise this time, and those get no time."""
        from fxlab.graph._torch.scheduler.experiments import compiling_with_marks

        settings = replace(self._setup.settings, cuda_graphs=False)
        with compiling_with_marks(self._mark):  # and with a new compiler, so that no mark stays in what the lab keeps
            compiled = self._setup.compiler.on(self._setup.workload, settings).compile(settings)
            again = compiled.schedules(self._sandbox)
        digests = {schedule.graph: schedule.digest for schedule in schedules}
        self._labels = {each.serial: each.graph for each in again if each.digest == digests.get(each.graph)}
        self._unlike = {(graph, operations[0]) for graph, operations in _fusions(schedules) ^ _fusions(again)}
        return compiled

    def time_calls(self, runners: Mapping[str, Runner], seconds: float = 0.0) -> dict[str, float]:
        """Call the runners in turns, and give each one's median in milliseconds."""
        calls = {name: functools.partial(self._sandbox.run, runner.call) for name, runner in runners.items()}
        with contextlib.ExitStack() as contexts:
            for runner in runners.values():
                contexts.enter_context(runner.context())
            times = self._setup.time(calls, self._device, seconds, self._end_call)
        return {name: 1000 * statistics.median(values) for name, values in times.items()}

    def kernel_times(self) -> NodeTimes:
        """The median of each kernel that ran in `time_calls`."""
        return {key: statistics.median(readings) for key, readings in self._readings.items()}

    def _mark(self, graph: GraphKey, operation: str) -> None:
        """An empty `operation` says that the graph has ended."""
        if graph not in self._labels:
            return
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            self._marks.append(((self._labels[graph], operation), event))
            return
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        self._marks.append(((self._labels[graph], operation), time.perf_counter()))

    def _end_call(self) -> None:
        self._sandbox.undo()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        launches, marks, self._marks = defaultdict(list), self._marks, []
        for (key, start), (_, end) in itertools.pairwise(marks):
            if key[1] and key not in self._unlike:
                launches[key].append(_milliseconds(start, end))
        for key, times in launches.items():
            self._readings[key].append(sum(times))
            self.launches[key] = len(times)


def node_times(setup: Setup, sandbox: Sandbox, with_earlier: bool = False) -> NodeTimes:
    """Milliseconds per node when the graphs run op by op. `with_earlier` adds the nodes that rewrites removed."""
    graphs = cast(OwnPipeline, setup.compiler).graphs(setup.settings) if with_earlier else []
    counts = (len(_rewritten_states(graph.replay(setup.settings).history)) for graph in graphs)
    times: NodeTimes = {}
    for back in reversed(range(max(counts, default=1))):
        clock = KernelClock(setup, sandbox)
        clock.time_calls({"marked": clock.marked_target(Aten(), back)})
        times |= clock.kernel_times()
    return times


def inductor_times(setup: Setup, sandbox: Sandbox) -> tuple[Sequence[Schedule], NodeTimes]:
    """Inductor's kernels, and the milliseconds of each."""
    clock, schedules = KernelClock(setup, sandbox), setup.compiler.compile(setup.settings).schedules(sandbox)
    clock.time_calls({"marked": clock.marked_inductor(schedules)})
    return schedules, clock.kernel_times()


def _rewritten_states(history: History) -> list[GraphState]:
    """Those before and after each round of rewrites, and the last. One round may remove what another made."""
    before = [sweep.state for sweep in history.sweeps if any(event.outcome == "rewrote" for event in sweep.events)]
    after = [moment.state for moment in history.moments if moment.events]
    return list({id(state.snapshot): state for state in (*before, *after, history.state)}.values())


def _fusions(schedules: Sequence[Schedule]) -> set[tuple[str, tuple[str, ...]]]:
    return {(schedule.graph, kernel.operations) for schedule in schedules for kernel in schedule.kernels}


def _milliseconds(start: float | torch.Event, end: float | torch.Event) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return 1000 * (end - start)
    return float(start.elapsed_time(end))  # type: ignore[union-attr, arg-type]
