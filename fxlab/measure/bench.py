"""What all measurements of a lab start from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxlab.compiler.compilers import OtherBackend, OwnPipeline, Runner
from fxlab.compiler.settings import Settings
from fxlab.distributed.peers import Peers
from fxlab.measure.accuracy import Judge, run_in_float64
from fxlab.measure.timing import device_name
from fxlab.trace.records import Measurement
from fxlab.workload.workload import Observed, Sandbox, Workload


def observe(sandbox: Sandbox, runner: Runner) -> Observed:
    with runner.context():
        return sandbox.observe(runner.call)


@dataclass(frozen=True)
class Bench:
    workload: Workload
    compiler: OwnPipeline | OtherBackend
    settings: Settings
    captured: Callable[[], OwnPipeline]  # the plain ATen graphs, which another backend has to capture first
    progress: Callable[[str], None]
    peers: Peers

    @property
    def target(self) -> str:
        return self.compiler.name if isinstance(self.compiler, OtherBackend) else self.settings.target.name

    @property
    def off(self) -> tuple[str, ...]:
        return tuple(switch.name for switch in self.compiler.switches(self.settings) if not switch.on)

    def judge(self, sandbox: Sandbox) -> Judge:
        return Judge(
            sandbox.expected, lambda: observe(sandbox, self.captured().intercepted(run_in_float64)), self.peers
        )

    def slowest(self, times: list[float]) -> list[float]:
        """Each time as the slowest rank had it."""
        return self.peers.slowest(times)

    def measurement(
        self, kind: str, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], notes: Iterable[str] = ()
    ) -> Measurement:
        # NaN is stored as None: it is not JSON, and not equal to itself.
        cells = tuple(tuple(None if (v := row.get(name)) != v else v for name in columns) for row in rows)
        device = device_name(self.workload.device())
        return Measurement(kind, device, self.target, self.off, tuple(columns), cells, tuple(dict.fromkeys(notes)))
