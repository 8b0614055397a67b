"""What all measurements of a lab start from."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from fxlab.check.judge import Finding, Judge
from fxlab.check.peers import Peers
from fxlab.check.sandbox import Sandbox, sandbox_for
from fxlab.check.workload import Workload
from fxlab.compiler.protocol import Compiler, Runner, target_name
from fxlab.compiler.settings import Settings
from fxlab.errors import FxlabError, RunError, brief
from fxlab.graph.history import History
from fxlab.graph.nodes import written_bases
from fxlab.measure import timing
from fxlab.trace.records import Measurement, MeasurementKind, Record


@dataclass(frozen=True)
class Setup:
    """A model, a compiler and its settings. On several ranks, `peers` are the others that measure it too."""

    workload: Workload
    compiler: Compiler
    settings: Settings
    peers: Peers

    @property
    def target(self) -> str:
        return target_name(self.compiler, self.settings)

    @property
    def off(self) -> tuple[str, ...]:
        return tuple(switch.name for switch in self.compiler.switches(self.settings) if not switch.on)

    def sandbox(self, workload: Workload | None = None) -> contextlib.AbstractContextManager[Sandbox]:
        """A wrong pass may make a graph write into a weight. Only then are all the weights copied."""
        histories = self.compiler.histories(self.settings)
        return sandbox_for(workload or self.workload, copy_parameters=any(map(_writes_a_weight, histories)))

    @property
    def is_alone(self) -> bool:
        """False on several ranks. There no graph, or part of one, may run unless it does on all of them."""
        return not self.peers

    def judge(self, sandbox: Sandbox) -> Judge:
        return Judge(sandbox.expected, sandbox.in_float64, peers=self.peers)

    def require_going_on(self, what: str, error: Exception) -> None:
        """After an error on this rank the others may be waiting in a collective, so there is no going on together."""
        if self.peers:
            raise RunError(f"On this rank {what} raises {brief(error)}") from error

    def findings(self, sandbox: Sandbox, judge: Judge, runner: Runner) -> list[Finding]:
        try:
            found = runner.to_compare(sandbox).runner.observe(sandbox)
        except FxlabError:
            raise
        except Exception as error:
            self.require_going_on("the compiled model", error)
            return [Finding("output", False, math.nan, f"raises {brief(error)}", raised=True)]
        return judge.compare(found)

    def time(
        self, calls: Mapping[str, timing.Run], device: torch.device, seconds: float, undo: timing.Run
    ) -> dict[str, list[float]]:
        """Each time is that of the slowest rank."""
        timer = timing.timer_for(device)
        return timing.time_interleaved(calls, timer, seconds, undo=undo, slowest=self.peers.slowest)

    def measurement(
        self, kind: MeasurementKind, columns: Sequence[str], rows: Iterable[Record], notes: Iterable[str] = ()
    ) -> Measurement:
        # NaN is stored as None: it is not JSON, and not equal to itself.
        cells = tuple(tuple(None if (v := row.get(name)) != v else v for name in columns) for row in rows)
        device, notes = timing.device_name(self.workload.device()), tuple(dict.fromkeys(notes))
        return Measurement(kind, device, self.target, self.off, tuple(columns), cells, notes, added=self.settings.added)


def _writes_a_weight(history: History) -> bool:
    state = history.state
    origin = state.describer.origin
    weights = {origin.inputs[position] for position in origin.weights}
    written = written_bases(state.module().graph)
    return any(state.snapshot.by_name[node.name].model_name in weights for node in written)
