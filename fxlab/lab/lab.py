"""A model, captured once, with a switch for each pattern and pass."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd
from torch.export import ExportedProgram

from fxlab.check.peers import Peers
from fxlab.check.sandbox import StateChanged
from fxlab.check.workload import Workload, keeping_grad_mode
from fxlab.compiler.protocol import CompileFailed, Compiler, require_pipeline, target_name
from fxlab.compiler.replay import users_code
from fxlab.compiler.settings import OnePattern, Settings
from fxlab.errors import FxlabError, FxlabWarning, NoSuchAttributeError, RunError, UsageError
from fxlab.graph._torch import config, distributed, dynamo
from fxlab.lab.switches import Switches
from fxlab.measure.base import Setup
from fxlab.measure.benchmark import Against, Sweep, ablate, benchmark, saved_bytes_by_pattern
from fxlab.measure.new_patterns import pattern_from
from fxlab.measure.opportunities import Opportunities, opportunities
from fxlab.measure.own_kernel import KernelTrial, try_kernel
from fxlab.measure.profile import kernel_times, profile
from fxlab.measure.results import Profile, Result, Verification
from fxlab.measure.verify import verify, with_culprit
from fxlab.patterns.passes.constants import NEEDS_VALUES
from fxlab.patterns.user import Pattern, resolve
from fxlab.progress import showing_progress
from fxlab.recording.recorder import only_lab_switches
from fxlab.targets.base import Target
from fxlab.targets.choice import resolve_target
from fxlab.trace.explanation import Explanation
from fxlab.trace.kernels import Schedule
from fxlab.trace.partitions import partition_table
from fxlab.trace.records import Measurement, Switch, SwitchKind
from fxlab.trace.tables import Table
from fxlab.trace.trace import ShownAsWorkbench, Trace

if TYPE_CHECKING:
    from fxlab.viewer.notebook import CellOutput

Outcome = TypeVar("Outcome", bound=Result)

_MOST_RECAPTURES = 3
# Columns of `lab.timings` that are named below the table, so that a row fits on one line.
_TIMING_DETAILS = ("max_abs_error", "compile_s", "peak_mb", "ops", "in_engine", "device", "note")


class Lab(ShownAsWorkbench):
    """What `explore` returns: a model with a switch for each pattern and pass. In a notebook it is the workbench.

    `lab(*args, **kwargs)` runs the model as it is configured now. Code is generated at the first run. Whatever
    runs the model raises an `FxlabError` if the model has no weights, or if the target cannot build or run it.
    """

    def __init__(self, workload: Workload, compiler: Compiler, settings: Settings) -> None:
        self._workload, self._compiler, self._settings = workload, compiler, settings
        self._weightless, self._simulated = workload.is_weightless(), distributed.is_simulating()
        self._lock = threading.RLock()  # the workbench measures in a thread of its own
        self._listeners: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._measured: list[tuple[Hashable, Measurement]] = []  # each with the key of its settings
        self._schedules: dict[Hashable, tuple[Schedule, ...]] = {}  # the latest that were measured, by that key
        self._peers, self._config = Peers(), config.ConfigWatch()
        self._configure(settings)
        self._peers = Peers.of(m.state for history in compiler.histories(self._settings) for m in history.moments)
        _warn_of_recompiles(self._trace)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and name != "target":
            remedy = (
                'lab.passes["freeze"]' if name == "freeze" else "lab.patterns[name], lab.passes[name] or lab.target"
            )
            raise NoSuchAttributeError(f"lab.{name} cannot be assigned. Set {remedy}, or call explore again.")
        super().__setattr__(name, value)

    @property
    def patterns(self) -> Switches:
        """A switch for each pattern: `lab.patterns["rope"] = False`. A glob sets several."""
        return Switches("pattern", lambda: self._trace.switches, self._switch)

    @property
    def passes(self) -> Switches:
        """A switch for each pass: `lab.passes["freeze"] = True`. A glob sets several."""
        return Switches("pass", lambda: self._trace.switches, self._switch)

    @property
    def trace(self) -> Trace:
        """The passes as they run on the example call's graphs, with the switches and Inductor's config of now."""
        self._follow_config()
        return self._trace

    @property
    def target(self) -> str:
        """What runs the rewritten graph. Assign a name or a `Lowering` to change it."""
        return target_name(self._compiler, self._settings)

    @target.setter
    def target(self, target: str | Target) -> None:
        require_pipeline(self._compiler, "target")
        self._configure(replace(self._settings, target=resolve_target(target)))

    def add(self, pattern: OnePattern) -> None:
        """Add a pattern ahead of the others, or in place of the one with its name.

        With `backend="inductor"` it runs in Inductor's post-grad hook, after your own pass and the patterns that were
        added before. A repair runs in the hook of the pattern that missed.

        Args:
            pattern: A `Pattern`, a `PatternMatcherPass` or a built-in name.

        Raises:
            FxlabError: If the pattern cannot be traced or applied, or the lab's `backend` does not use Inductor. The
                lab then stays as it was.
        """
        self._configure(self._settings.adding(resolve([pattern]), first=True))

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Run the model as it is configured now. Unlike a measurement, this updates a KV cache as the model would."""
        self._require_values("a run")
        with self._running(self._settings.follows_inductor), self._workload.grad_mode():
            runner = self._compiler.compile(self._settings)
            with runner.context():
                return runner.call(*args, **kwargs)

    def refresh(self) -> None:
        """Freeze the weights anew.

        Each call and each measurement compares frozen weights with their copies, so this is needed only for a `backend`
        that builds weights into its code where fxlab cannot see it.
        """
        with self._lock:
            self._compiler.refresh(only_if_changed=False)
            self._configure(self._settings)

    def explain(self, name: str | None = None) -> Explanation:
        """Say why a pattern did not match, as `Trace.explain` does.

        Example:
            >>> lab = fxlab.explore(*fxlab.examples.llama(layers=1, length=8, width=16))
            >>> lab.explain("merge_linears").misses[0].cause
            'extra_check'
        """
        with self._lock:
            return self.trace.explain(name)

    def benchmark(
        self, *, against: Against = (), baseline: str = "eager", seconds: float = 2.0, sweep: Sweep | None = None
    ) -> Result:
        """Time the compiled model against eager.

        Args:
            against: More variants to time: other targets, "torch.compile", and its modes "reduce-overhead" and
                "max-autotune". In a lab with CUDA graphs, "torch.compile" has them too.
            baseline: The variant whose speed the ratios and intervals refer to. It is timed also if `against` lacks it.
            seconds: The budget for timed runs. At least 12 rounds always run.
            sweep: Other inputs to time: a list of them, or a dict from sizes to them. A dict gives keyword inputs.

        Returns:
            A result whose `.table` has a row for each variant, with `median_ms`, `speedup` and its 95% interval,
            `correct`, `compile_s`, `peak_mb` and `ops`. `.plot()` draws it.

        Example:
            >>> lab = fxlab.explore(lambda x, y: x * 2.0 + y, (torch.ones(8), torch.ones(8)))
            >>> lab.benchmark(seconds=0.01).table.correct.to_dict()
            {'eager': True, 'fxlab': True}
        """
        return self._measure("benchmark", lambda setup: benchmark(setup, against, baseline, seconds, sweep))

    def ablate(self, *, seconds: float = 1.0) -> Result:
        """For each pattern that rewrote something, time all patterns on against that one off.

        Args:
            seconds: The budget for each pattern's timed runs.

        Returns:
            A result whose `.table` has a row for each pattern, best first, with its `speedup` and `effect`.
        """
        return self._measure("ablate", lambda setup: ablate(setup, seconds))

    def verify(self) -> Verification:
        """Compare the compiled model with eager: its outputs, its gradients, and the state that a call writes.

        Each site that your own patterns and passes changed is also compared by itself, on values aimed at its edges.

        Returns:
            A `Verification`. If the results differ, it names the first pattern or pass at fault and the first node
            that departs, and its `reproducer(path)` writes a small script for a bug report.

        Example:
            >>> wrong = fxlab.Pattern(lambda x: x.sin(), lambda x: x.cos(), [torch.ones(2)], name="sin_as_cos")
            >>> fxlab.explore(lambda x: x.exp().sin(), torch.ones(8), patterns=[wrong]).verify().culprit
            'sin_as_cos'
        """
        return self._measure("verify", verify)

    def profile(self) -> Profile:
        """Measure where the time goes.

        Returns:
            A result whose `.table` has `ms`, `share` and `bytes` for each node, for each kernel under Inductor, and
            otherwise for each op. `.rewrites` sets each rewrite's predicted saving beside the measured one.
        """
        return self._measure("profile", profile)

    def opportunities(self) -> Opportunities:
        """Find the chains of ops that still pass their values through memory, and make a pattern for each kind.

        Returns:
            A result whose `.table` has a row for each kind, best first: its `ops`, how many `sites` it has, the
            `bytes_saved` by fusing them, the `ms` that they take now, whether Inductor would fuse them anyway
            (`inductor_fuses`), and a `pattern` for `add`. Its `.notes` name the rewrites that made the graph worse.

        Raises:
            FxlabError: If none of the lab's passes applies patterns, or its `backend` does not use Inductor.

        Example:
            >>> lab = fxlab.explore(lambda x, y: x.tanh() * y, (torch.ones(256), torch.ones(256)))
            >>> lab.opportunities().table[["ops", "sites", "bytes_saved"]]
                     ops  sites  bytes_saved
            0  tanh, mul      1         2048
        """
        if can_run := not (self._weightless or self._simulated):
            self._require_values("opportunities")
        with self._running(), showing_progress():
            return opportunities(self._setup(), can_run)

    def pattern_from(self, nodes: Iterable[str], *, graph: str | None = None) -> Pattern:
        """Make a pattern that replaces these nodes, and all equal sites, with one generated kernel.

        Args:
            nodes: The names of ops in the graph as the last pass leaves it. The views between them need no naming.
            graph: The graph's label, if the model has several. By default it is the last one that has these names.

        Returns:
            A `Pattern` that has been seen to fire there. Pass it to `add`, or paste its `code`.

        Raises:
            FxlabError: If a name is unknown, or the nodes cannot run as one op. The message says why.

        Example:
            >>> lab = fxlab.explore(lambda x, y: x.tanh() * y, (torch.ones(8), torch.ones(8)))
            >>> lab.add(lab.pattern_from(["tanh", "mul"]))
            >>> lab.trace.rewrite_counts()
            Counter({'fused_tanh_mul': 1})
        """
        with self._running():
            return pattern_from(self._compiler, self._settings, nodes, graph)

    def try_kernel(self, pattern: Pattern, kernel: Callable[..., object], *, seconds: float = 1.0) -> KernelTrial:
        """Put a kernel of your own into a pattern, check it, and time it against what Inductor generates.

        Args:
            pattern: One that fires in this lab's model, such as an opportunity's. It need not have been added.
            kernel: Any function that takes the search function's arguments and returns its results as new tensors:
                a custom op, or a function that launches a Triton kernel.
            seconds: The budget for timed runs.

        Returns:
            A result whose `.table` has a row for each layout that the sites' inputs have, with `sites`, `inductor_ms`,
            `kernel_ms`, `speedup` and its 95% interval. Its `.pattern` calls the kernel, at those layouts only. A
            symbolic size stays free, and is checked at the example's value and at one larger value.

        Raises:
            FxlabError: If the pattern fires nowhere, or the kernel fails, or gives other values, dtypes or strides
                than the ops that it would replace.

        Example:
            >>> lab = fxlab.explore(lambda x, y: x.tanh() * y, (torch.ones(8), torch.ones(8)))
            >>> pattern = lab.pattern_from(["tanh", "mul"])
            >>> lab.add(lab.try_kernel(pattern, lambda x, y: x.tanh().mul_(y), seconds=0.01).pattern)
            >>> lab.trace.rewrite_counts()
            Counter({'fused_tanh_mul': 1})
        """
        self._require_values("try_kernel")
        with self._running(), showing_progress():
            return try_kernel(self._setup(), pattern, kernel, seconds)

    def saved_bytes(self) -> pd.DataFrame:
        """Show how each pattern changes what a lab with `grad=True` saves. `trace.saved_activations()` has more.

        Returns:
            A row for each pattern that rewrote something, with the total bytes saved for the backward pass with it on
            and with it off, and the difference, `bytes_freed`. Nothing is run: these come from the graphs' shapes.
        """
        with self._running(), showing_progress():
            return saved_bytes_by_pattern(self._setup())

    def kernels(self, *, seconds: float = 1.0) -> pd.DataFrame:
        """Generate the code if need be, and time each kernel where it runs in the model. A `backend` must use Inductor.

        Args:
            seconds: The budget for timed runs.

        Returns:
            The table of `Trace.kernels`, with each kernel's `ms` and `share`, the bandwidth that it reaches (`gb_s`),
            and that of a plain copy of as many bytes (`copy_gb_s`). `lab.trace` then holds the kernels too.

        Example:
            >>> fxlab.explore(lambda x: (x @ x).relu(), torch.ones(8, 8)).kernels(seconds=0.01).kernel.tolist()
            ['k0 mm', 'k1 relu']
        """
        with self._lock:
            self._measure("kernels", lambda setup: kernel_times(setup, seconds))
            return self._trace.kernels()

    def force_fusion(self, first: str, second: str, *, seconds: float = 2.0) -> Result:
        """Have Inductor join two kernels that only a heuristic or a limit kept apart, and time both ways.

        This is an experiment: the lab goes on using the scheduler's own choice.

        Args:
            first: A kernel, as `trace.boundaries()` names it in a row whose `can_force` is True. "k3" is enough.
            second: The other kernel of that row.
            seconds: The budget for timed runs.

        Returns:
            A result whose `.table` has the rows "apart" and "fused", with `kernels`, `median_ms`, `speedup` and its
            95% interval, and `correct`.

        Raises:
            FxlabError: If a name is unknown, or more than a heuristic or a limit keeps the two apart.
        """
        from fxlab.measure.forced_fusion import forced_fusion  # which binds many of the scheduler's private names

        return self._measure("force_fusion", lambda setup: forced_fusion(setup, first, second, seconds))

    @property
    def timings(self) -> pd.DataFrame:
        """Every benchmark of this lab with the switches that were off. `stale` marks those of other settings."""
        runs = enumerate(m for m in self._trace.measurements if m.kind == "benchmark")
        rows = [
            {"run": run, **row, "target": m.target, "off": ", ".join(m.off), "stale": m.stale}
            | {"added": ", ".join(m.added), "baseline": m.baseline}
            for run, m in runs
            for row in m.records()
        ]
        return Table(rows).set_index("variant").with_details(_TIMING_DETAILS) if rows else Table()

    def generated_code(self) -> dict[str, str]:
        """Run the model once, and return the C++ or Triton source that was generated for it, by title."""
        self._require_values("generated_code")
        with self._running(), self._setup().sandbox() as sandbox:
            return self._compiler.compile(self._settings).generated_code(sandbox)

    def partitions(self) -> pd.DataFrame:
        """List the parts that an engine target has cut the graph into.

        Returns:
            A row for each part: its name, its engine ("torch" for what was left behind), its nodes, and the reason.
        """
        return partition_table(self._trace)

    def export(self) -> ExportedProgram:
        """Export the rewritten graph, to save, load and compile with AOTInductor where fxlab is not installed.

        `torch.export` captures the model, and this lab's passes rewrite that graph. Each fused op becomes the plain
        torch ops that define it. The target's own passes are left out.

        Returns:
            An `ExportedProgram` that is called as the model was in `explore`. Sizes that are dynamic here stay so.
            It raises for a size or a dtype that would need another graph.

        Raises:
            FxlabError: If the model has graph breaks, which the error names; if it takes or returns an object that
                `torch.export` does not know; or if the lab has no weights, trains, or explores a `backend`.

        Example:
            >>> lab = fxlab.explore(lambda x, y: x * 2.0 + y, (torch.ones(3), torch.ones(3)), dynamic=True)
            >>> lab.export().module()(torch.ones(4), torch.ones(4))
            tensor([3., 3., 3., 3.])
        """
        from fxlab.compiler.exporting import export_program

        require_pipeline(self._compiler, "export()")
        self._require_values("export")
        with self._running():
            return export_program(self._compiler, self._workload, self._settings)

    def backend(self) -> Callable[..., Any]:
        """Make a `torch.compile` backend with the patterns, passes, switches and target that this lab has now.

        Later toggles do not change it. In gradients and dynamic sizes it follows its caller.

        Example:
            >>> lab = fxlab.explore(lambda x, y: x * 2.0 + y, (torch.ones(3), torch.ones(3)))
            >>> backend = lab.backend()
            >>> _ = torch.compile(lambda x: x * 0.5 + x.sin(), backend=backend)(torch.ones(4))
            >>> backend.trace.rewrite_counts()
            Counter({'mul_add': 1})
        """
        return dynamo.lookup_backend(self._compiler.as_backend(self._settings))

    def _require_values(self, call: str) -> None:
        if self._simulated:
            raise RunError(distributed.NOT_REAL)
        if self._peers:  # at every call, since any one rank may have toggled since the last
            graphs = [history.state for history in self._compiler.histories(self._settings)]
            self._peers.require_same_program(call, self._trace.switches, graphs)
        if self._weightless:
            raise RunError(
                "This model has no weights (it is on the meta device, or made of fake tensors), so it can be "
                "explored but not run. Explore it with its weights loaded."
            )

    @contextlib.contextmanager
    def _running(self, may_use_inductor: bool = True) -> Iterator[None]:
        """Publishes what a build has added to the trace, also if its program then cannot run."""
        with keeping_grad_mode(), self._lock, only_lab_switches():
            self._compiler.refresh(only_if_changed=True)
            if may_use_inductor:
                self._follow_config()
            try:
                with self._settings.inductor.applied():
                    yield
            finally:
                if self._compiler.trace_changed.is_set():
                    self._publish()

    def _follow_config(self) -> None:
        if self._config.now() != self._settings.inductor:
            self._configure(self._settings)

    def _switch(self, kind: SwitchKind, changes: Mapping[str, bool]) -> None:
        with self._lock:
            settings = self._settings
            for name, on in changes.items():
                settings = settings.switched(kind, name, on)
            self._configure(settings)

    def _configure(self, settings: Settings) -> None:
        """If a pass fails, the lab stays as it was."""
        if self._weightless and settings.freezes:
            raise UsageError(NEEDS_VALUES)
        settings = replace(settings, inductor=self._config.now())
        with keeping_grad_mode(), self._lock, only_lab_switches():
            if self._compiler.toggle_runs_model and not (self._simulated and distributed.is_simulating()):
                self._peers.require_same_program("a toggle", self._compiler.switches(settings), ())
            try:
                trace = self._compiler.trace(settings)
            except CompileFailed as failure:
                if self._simulated:
                    raise
                raise with_culprit(self._setup(settings), failure) from failure.__cause__
            if self._settings.freezes and not settings.freezes:
                self._compiler.refresh(only_if_changed=False)  # which frees the copies of the weights
            self._settings = settings
            self._publish(trace)

    def _publish(self, trace: Trace | None = None) -> None:
        trace = trace or self._compiler.trace(self._settings)
        self._compiler.trace_changed.clear()
        trace.measurements = tuple(replace(m, stale=key != self._settings.key) for key, m in self._measured)
        trace.schedules = trace.schedules or self._schedules.get(self._settings.key, ())
        if trace._explainer:
            trace._explainer.try_switch = functools.partial(_trace_with, weakref.ref(self), self._settings)
        self._trace = trace
        self._listeners = [reference for reference in self._listeners if reference()]
        for reference in self._listeners:
            if notify := reference():
                notify()

    def _setup(self, settings: Settings | None = None) -> Setup:
        settings = settings or self._settings
        # Until a measurement has shown otherwise, what the user's own code has put into a graph may write any weight.
        is_users = bool(settings.added) or any(users_code(item, settings) for item in settings.passes)
        is_at_risk = is_users and all(key != settings.key for key, _ in self._measured)
        return Setup(replace(self._workload, is_at_risk=is_at_risk), self._compiler, settings, self._peers)

    def _measure(self, call: str, measure: Callable[[Setup], Outcome]) -> Outcome:
        self._require_values(call)
        with self._running(), showing_progress():
            try:
                result = measure(self._setup())
            except StateChanged as change:
                if self._peers or not change.is_harmless:
                    raise
                self._compiler.refresh(only_if_changed=True)
                result = measure(self._setup())  # the model as it is now
            # Benchmarks pile up, to be compared. Of the other kinds the latest will do.
            new = result.measurements
            replaced = {m.kind for m in new} - {"benchmark"} | ({"node_errors"} if call == "verify" else set())
            self._measured = [(key, m) for key, m in self._measured if m.kind not in replaced]
            self._measured += [(self._settings.key, measurement) for measurement in new]
            if result.schedules:
                self._schedules = {self._settings.key: result.schedules}
            self._publish()
            return result

    def __repr__(self) -> str:
        running = self._trace.running_graphs()
        first = {step.graph: step.before for step in reversed(self._trace.steps) if step.graph in running}
        before, after = (sum(len(graph.nodes) for graph in side.values()) for side in (first, running))
        counts = ", ".join(f"{name} ×{count}" for name, count in self._trace.rewrite_counts().items())
        return f"<Lab of {self._workload.name}: {before} → {after} nodes; {counts or 'no rewrites'}>"

    def _cell_output(self) -> CellOutput:
        from fxlab.lab.workbench import LabWorkbench
        from fxlab.viewer.notebook import CellOutput

        return CellOutput(self, LabWorkbench(self))


def _trace_with(reference: weakref.ref[Lab], settings: Settings, switches: Iterable[Switch]) -> Trace | None:
    """A `TrySwitch`. A trace does not keep its lab alive, and on several ranks one alone must not compile."""
    if (lab := reference()) is None or (lab._peers and lab._compiler.toggle_runs_model):
        return None
    for switch in switches:
        settings = settings.switched(switch.kind, switch.name, switch.on)
    with keeping_grad_mode(), lab._lock, only_lab_switches(), contextlib.suppress(FxlabError):
        return lab._compiler.trace(settings)
    return None


def _warn_of_recompiles(trace: Trace) -> None:
    captures = Counter(
        {graph.part_of or graph.label: graph.source for graph in trace.graphs if graph.recompile}.values()
    )
    again = [graph for graph in trace.graphs if graph.recompile and captures[graph.source] >= _MOST_RECAPTURES]
    if again:
        # Functions behind one decorator fail each other's guards too, and that is seldom the cause.
        graph = next((graph for graph in again if "size mismatch" in graph.recompile), again[-1])
        warnings.warn(
            f"One call made {len(trace.running_graphs())} graphs, as Dynamo captured {graph.source} again and again "
            f"({graph.recompile}). Each graph's rewrites count apart: see trace.matches(). If sizes change, pass "
            "dynamic=True, or explore one step of the loop.",
            FxlabWarning,
            stacklevel=4,
        )
