"""`fxlab.explore`: a model, captured once, with a switch for each pattern and pass."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fxlab.compiler.compilers import OtherBackend, OwnPipeline
from fxlab.compiler.settings import Settings
from fxlab.distributed.peers import Peers
from fxlab.distributed.simulation import NOT_REAL, is_simulating
from fxlab.errors import RunError, UsageError
from fxlab.lab.switches import Switches
from fxlab.measure.bench import Bench, observe
from fxlab.passes.freeze import NOT_IN_TRAINING
from fxlab.patterns.library import resolve
from fxlab.targets.choice import NAMES, resolve_target
from fxlab.trace.explanation import Explanation
from fxlab.trace.records import Measurement, SwitchKind
from fxlab.trace.trace import Trace
from fxlab.viewer.controls import Measure
from fxlab.viewer.listings import TIMING_DETAILS
from fxlab.viewer.progress import cell_progress
from fxlab.workload.workload import Workload

if TYPE_CHECKING:
    import pandas as pd

    from fxlab.measure.results import Profile, Result, Verification

Outcome = TypeVar("Outcome", bound="Result")


def _silent(message: str) -> None:
    """Where progress goes while nobody listens."""


def explore(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    patterns: Any = None,
    pipeline: Any = None,
    target: Any = "aten",
    backend: Any = None,
    grad: bool = False,
    dynamic: bool | None = False,
    freeze: bool = False,
    cuda_graphs: bool = False,
    decompositions: Any = None,
    observers: Iterable[Any] = (),
) -> Lab:
    """Capture `model(*args, **kwargs)` and run the passes on it. As a cell's last line, the lab is the workbench.

    `args` is a tuple, or one tensor. `patterns` lists built-in names, `Pattern`s and `PatternMatcherPass`es; by
    default all built-in ones. `target` runs the result: "aten", "inductor", "onnxruntime", "tensorrt" or a
    `Lowering`. `backend` explores another compiler in place of fxlab's pipeline. `grad` traces the backward pass
    too, `dynamic` makes sizes symbolic, and `freeze` makes the weights constants.
    """
    workload = Workload.of(model, args, kwargs, grad)
    if backend is not None:
        own = {"patterns": patterns, "pipeline": pipeline, "decompositions": decompositions}
        own |= {"target": target != "aten" or None, "freeze": freeze or None, "cuda_graphs": cuda_graphs or None}
        for name in (name for name, value in {**own, "observers": observers or None}.items() if value is not None):
            raise UsageError(f"{name}= sets up fxlab's pipeline, and backend= replaces that. Pass only one of them.")
        settings = replace(Settings.of(patterns=()), off=frozenset())
        return Lab(workload, OtherBackend(workload, backend, dynamic), settings)
    if freeze and grad:
        raise UsageError(NOT_IN_TRAINING)
    settings = Settings.of(patterns, pipeline, target, freeze, cuda_graphs, decompositions, observers)
    return Lab(workload, OwnPipeline(workload, settings, dynamic), settings)


class Lab:
    """Made by `explore`. Call it to run the model as it is configured now."""

    def __init__(self, workload: Workload, compiler: OwnPipeline | OtherBackend, settings: Settings) -> None:
        self._workload, self._compiler = workload, compiler
        self._weightless, self._simulated = workload.is_weightless(), is_simulating()
        self._lock = threading.RLock()  # the workbench measures in a thread of its own
        self._listeners: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._progress: Callable[[str], None] = _silent
        self._measured: list[tuple[object, Measurement]] = []
        self._peers = Peers()
        self._configure(settings)
        self._peers = Peers.of(m.state for history in compiler.histories(settings) for m in history.moments)

    @property
    def patterns(self) -> Switches:
        return Switches("pattern", lambda: self._trace.switches, self._switch)

    @property
    def passes(self) -> Switches:
        return Switches("pass", lambda: self._trace.switches, self._switch)

    @property
    def trace(self) -> Trace:
        """The passes as they run with the switches as they are now."""
        return self._trace

    @property
    def target(self) -> str:
        """What runs the rewritten graph. Assign a name or a `Lowering` to change it."""
        return self._bench().target

    @target.setter
    def target(self, target: Any) -> None:
        self._require_own_pipeline("target")
        self._configure(replace(self._settings, target=resolve_target(target)))

    def add(self, pattern: Any) -> None:
        """Add a `Pattern`, a `PatternMatcherPass` or a built-in name. It replaces any pattern of the same name."""
        self._require_own_pipeline("add()")
        self._configure(self._settings.adding(resolve([pattern]), first=True))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._require_values("a run")
        with self._running(), self._workload.grad_mode():
            runner = self._compiler.runner(self._settings, self._progress)
            with runner.context():
                return runner.call(*args, **kwargs)

    def explain(self, name: str | None = None) -> Explanation:
        """Why a pattern missed. `name` may be a glob; without it, the nearest misses of all patterns."""
        with self._lock:
            return self._trace.explain(name)

    def benchmark(self, *, against: Any = (), seconds: float = 2.0, sweep: Any = None) -> Result:
        """Time the compiled model against eager, and against "torch.compile" or other targets if they are listed.

        `seconds` is the budget for timed runs. `sweep` lists other inputs to time, or maps sizes to them.
        """
        from fxlab.measure.benchmark import benchmark

        return self._measure("benchmark", lambda bench: benchmark(bench, against, seconds, sweep))

    def ablate(self, *, seconds: float = 1.0) -> Result:
        """For each pattern that rewrote something, time all on against that one off, for `seconds` each."""
        from fxlab.measure.benchmark import ablate

        return self._measure("ablate", lambda bench: ablate(bench, seconds))

    def verify(self) -> Verification:
        """Compare with eager. If the results differ, name the first pattern or pass at fault."""
        from fxlab.measure.verify import verify

        return self._measure("verify", verify)

    def profile(self) -> Profile:
        """Time per node, and for each rewrite the saving predicted beside the one measured."""
        from fxlab.measure.profile import profile

        return self._measure("profile", profile)

    @property
    def timings(self) -> pd.DataFrame:
        """Every benchmark of this lab with the switches that were off. `stale` marks those of other settings."""
        from fxlab.trace.tables import Table

        runs = enumerate(m for m in self._trace.measurements if m.kind == "benchmark")
        rows = [
            {"run": run, **row, "target": m.target, "off": ", ".join(m.off), "stale": m.stale}
            for run, m in runs
            for row in m.records()
        ]
        return Table(rows).set_index("variant").with_details(TIMING_DETAILS) if rows else Table()

    def generated_code(self) -> dict[str, str]:
        """The C++ or Triton that runs the model, by title. This runs the model once."""
        self._require_values("generated_code")
        with self._running(), self._workload.sandbox() as sandbox:
            code: dict[str, str] = {}
            if isinstance(self._compiler, OtherBackend):
                sources = self._compiler.runner(self._settings).sources
                return {f"Inductor, module {index}": source for index, source in enumerate(sources)}

            def run(graph: Any, args: Any) -> Any:
                program = graph.program(self._settings, args, self._progress)
                results = program.run(*args)
                code.update(program.code(args))
                return results

            observe(sandbox, self._compiler.intercepted(run))
            return code

    def partitions(self) -> pd.DataFrame:
        """The parts of the graph: name, engine ("torch" for what was left behind), nodes, and the reason."""
        from fxlab.targets.engines.report import partition_table

        return partition_table(self._trace)

    def _require_own_pipeline(self, what: str) -> None:
        if isinstance(self._compiler, OtherBackend):
            raise UsageError(f"{what} belongs to fxlab's pipeline, and this lab explores {self._compiler.name}.")

    def _require_values(self, call: str) -> None:
        if self._simulated:
            raise RunError(NOT_REAL)
        if self._peers:  # at every call, since any one rank may have toggled since the last
            graphs = [history.state for history in self._compiler.histories(self._settings)]
            self._peers.require_same_program(call, self._trace.switches, graphs)
        if self._weightless:
            raise RunError(
                "This model has no weights (it is on the meta device, or made of fake tensors), so it can be "
                "explored but not run. Explore it with its weights loaded."
            )

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Building engines adds steps to the trace, also if they then cannot run."""
        with self._lock:
            built = self._compiler.built_steps(self._settings)
            try:
                yield
            finally:
                if self._compiler.built_steps(self._settings) != built:
                    self._refresh()

    @contextlib.contextmanager
    def _showing_progress(self) -> Iterator[None]:
        """Report under the running cell, unless the workbench is listening."""
        with cell_progress() as in_cell:
            progress = in_cell if self._progress is _silent else self._progress
            with Controls(self).reporting(progress):
                yield

    def _switch(self, kind: str, changes: Mapping[str, bool]) -> None:
        with self._lock:
            settings = self._settings
            for name, on in changes.items():
                settings = settings.switched(kind, name, on)
            self._configure(settings)

    def _configure(self, settings: Settings) -> None:
        """If a pass fails, the lab stays as it was."""
        with self._lock:
            if isinstance(self._compiler, OtherBackend) and not (self._simulated and is_simulating()):
                # A recompile runs the model, collectives and all.
                self._peers.require_same_program("a toggle", self._compiler.switches(settings), ())
            trace = self._compiler.trace(settings)
            self._settings = settings
            self._refresh(trace)

    def _refresh(self, trace: Trace | None = None) -> None:
        trace = trace or self._compiler.trace(self._settings)
        trace.measurements = tuple(replace(m, stale=key != self._settings.key) for key, m in self._measured)
        self._trace = trace
        self._listeners = [listener for listener in self._listeners if listener()]
        for listener in self._listeners:
            if notify := listener():
                notify()

    @cached_property
    def _plain_capture(self) -> OwnPipeline:
        own = self._compiler
        return own if isinstance(own, OwnPipeline) else OwnPipeline(self._workload, self._settings, False)

    def _bench(self) -> Bench:
        return Bench(
            self._workload, self._compiler, self._settings, lambda: self._plain_capture, self._progress, self._peers
        )

    def _measure(self, call: str, measure: Callable[[Bench], Outcome]) -> Outcome:
        self._require_values(call)
        with self._running(), self._showing_progress():
            result = measure(self._bench())
            new = [result.measurement, *filter(None, [getattr(result, "savings", None)])]
            # Benchmarks pile up, to be compared. Of the other kinds the latest will do.
            replaced = {measurement.kind for measurement in new} - {"benchmark"}
            self._measured = [(key, m) for key, m in self._measured if m.kind not in replaced]
            self._measured += [(self._settings.key, measurement) for measurement in new]
            self._refresh()
            return result

    def __repr__(self) -> str:
        steps = self._trace.steps
        first = {step.graph: step.before for step in reversed(steps)}
        before, after = (sum(len(g.nodes) for g in side.values()) for side in (first, self._trace.final_graphs()))
        counts = ", ".join(f"{name} ×{count}" for name, count in self._trace.rewrite_counts().items())
        return f"<Lab of {self._workload.name}: {before} → {after} nodes; {counts or 'no rewrites'}>"

    def _repr_mimebundle_(self, **_: object) -> object:
        from fxlab.viewer.notebook import bundle

        return bundle(self._trace, Controls(self), repr(self))

    def _ipython_display_(self) -> None:
        from fxlab.viewer.notebook import display_in_cell

        display_in_cell(self._trace, Controls(self), repr(self))


class Controls:
    """A lab as the workbench sees it: this meets `fxlab.viewer.controls.LabControls`."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.device = str(lab._workload.device())
        self.recompiles = isinstance(lab._compiler, OtherBackend)
        self.targets: tuple[str, ...] = () if self.recompiles else NAMES

    @property
    def trace(self) -> Trace:
        return self.lab.trace

    @property
    def target(self) -> str:
        return self.lab.target

    def switch(self, kind: SwitchKind, changes: Mapping[str, bool]) -> None:
        # By exact name: `lab.patterns` would read a name with brackets as a glob.
        self.lab._switch(kind, changes)

    def choose_target(self, name: str) -> None:
        self.lab.target = name

    def measure(self, what: Measure, against: Sequence[str] = ()) -> None:
        if what == "benchmark":
            self.lab.benchmark(against=against)
        else:
            {"ablate": self.lab.ablate, "verify": self.lab.verify, "profile": self.lab.profile}[what]()

    def generated_code(self) -> dict[str, str]:
        return self.lab.generated_code()

    def write_reproducer(self, path: Path) -> Path:
        return self.lab.verify().reproducer(path)

    def listen(self, method: Callable[[], None]) -> None:
        self.lab._listeners.append(weakref.WeakMethod(method))

    @contextlib.contextmanager
    def reporting(self, progress: Callable[[str], None]) -> Iterator[None]:
        with self.lab._lock:
            previous, self.lab._progress = self.lab._progress, progress
            try:
                yield
            finally:
                self.lab._progress = previous
