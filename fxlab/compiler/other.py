"""Somebody else's `torch.compile` backend as a lab's compiler. Each setting that runs is a recorded compile."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlab.check.judge import copies_of
from fxlab.check.objects import weights_behind
from fxlab.check.sandbox import Sandbox, sandbox_for
from fxlab.check.saved import SavedTensor, stand_in, undoing_writes
from fxlab.check.workload import Workload
from fxlab.compiler.inductor_replay import ADDED, CannotReplay, replayed, rules_in_hooks
from fxlab.compiler.protocol import MOST_CALLS_KEPT, NO_GRAPH, NO_HOOK, Compiled, CompileFailed, GraphCall
from fxlab.compiler.settings import Settings
from fxlab.errors import RunError, UsageError, WrongTypeError, unknown_name, warn
from fxlab.graph._torch import config, dynamo, graphs, inductor, shapes
from fxlab.graph._torch.origin import origin_of
from fxlab.graph.history import History
from fxlab.progress import report
from fxlab.recording.recorder import Recorder
from fxlab.recording.traces import switches_seen, trace_of
from fxlab.recording.watchers import everything
from fxlab.recording.watchers.dynamo import capturing
from fxlab.recording.watchers.named import NamedPasses
from fxlab.trace.kernels import Schedule
from fxlab.trace.records import Snapshot, Switch, SwitchKind
from fxlab.trace.trace import Trace

_FEWEST_KEPT, _MOST_KEPT = 2, 24  # compiles, and as many replays
_NODES_KEPT = 20_000  # summed over their captured graphs
_REPLAYED = "Replayed: Inductor's passes ran again on the captured graphs. Code is generated when the model next runs."


class _Compile(Compiled):
    """The model, compiled with a lab's switches, added patterns and Inductor's config."""

    def __init__(self, compiler: OtherBackend, settings: Settings) -> None:
        self._backend, self._passes, self._settings = compiler.function, compiler.passes, settings
        self._sources: list[str] = []  # the code that the backend had Inductor generate
        self._histories: list[list[History]] = []  # for each of Dynamo's graphs
        self._failed_call: list[GraphCall] = []
        self.baked: list[SavedTensor] = []  # the weights whose values went into the compiled code
        self._first: Recorder | None = Recorder(settings.off)
        super().__init__(dynamo.PrivateCompile(compiler.workload.model, self._compile_graph, compiler.dynamic))
        with sandbox_for(compiler.workload, copy_parameters=True) as sandbox:
            state = sandbox.workload.state()
            self._written = {id(state.get(name)) for name in sandbox.written_names}
            try:
                self.capture(sandbox)
            except RunError as error:
                failure = CompileFailed(*error.args)
                failure.trace = trace_of(self._first.finish(), compiler.workload.name)
                failure.calls = self._failed_call or self.graph_calls(sandbox)
                raise failure from error.__cause__
        self.histories, self._first = self._first.finish(), None
        if not self.histories:
            raise RunError(NO_GRAPH)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with super().context(), self._settings.inductor.applied():  # Dynamo reads Inductor's freezing too
            yield

    def _compile_graph(self, gm: fx.GraphModule, inputs: Sequence[object]) -> Any:
        """The switches are applied here, so that they hold whenever Dynamo captures again."""
        recorder = self._first or Recorder(self._settings.off)
        known, weights = len(recorder.graphs.all), origin_of(gm, inputs).weights
        held = [*gm.parameters(), *gm.buffers()]  # with Inductor's freezing on, Dynamo hands the weights over so
        at_risk = [*inputs, *held, *weights_behind([self._backend, *self._passes])]
        try:
            with undoing_writes(at_risk) as copies:
                with (
                    _recording(recorder, self._passes, self._settings, gm, inputs),
                    dynamo.comparable_with_eager(),
                    inductor.collecting_code(self._sources),
                ):
                    compiled = self._backend(gm, inputs)
                with graphs.real_tensors():  # a backend that tries the graph out writes what the model does
                    changed = {id(saved.tensor): saved.tensor for saved in copies if saved.changed()}
                # The code counts on what the passes made of the weights, and the model must get its own back.
                read_only = {id(inputs[at]) for at in weights} - self._written
                edited = {key: copies_of(tensor) for key, tensor in changed.items() if key in read_only}
        except Exception:
            if histories := [graph.history for graph in recorder.graphs.all[known:]]:
                values = [shapes.size_hint(value) if isinstance(value, torch.SymInt) else value for value in inputs]
                self._failed_call = [GraphCall(histories[0].moments[0].state, copies_of(values), histories)]
            raise
        self._failed_call = []
        self._histories.append([graph.history for graph in recorder.graphs.all[known:]])
        if recorder is not self._first:
            recorder.finish()
        folded = [inputs[at] for at in _folded_weights(self._histories[-1])]
        baked = {*edited, *map(id, held), *map(id, folded)} - self._written
        self.baked += [saved for saved in copies if id(saved.tensor) in baked]

        def on_edited_weights(*args: torch.Tensor) -> object:
            return compiled(*(stand_in(arg, edited[id(arg)]) if id(arg) in edited else arg for arg in args))

        return on_edited_weights if edited else compiled

    def generated_code(self, sandbox: Sandbox) -> dict[str, str]:
        return {f"Inductor, module {index}": source for index, source in enumerate(self._sources)}

    def schedules(self, sandbox: Sandbox) -> tuple[Schedule, ...]:
        return tuple(history.schedule for history in self.histories if history.schedule)

    def graph_calls(self, sandbox: Sandbox) -> list[GraphCall]:
        calls: dict[int, list[GraphCall]] = {}

        def keep(index: int, args: Sequence[object]) -> None:
            if len(kept := calls.setdefault(index, [])) < MOST_CALLS_KEPT:
                histories = self._histories[index]
                kept.append(GraphCall(histories[0].moments[0].state, copies_of(args), histories))

        # The calls up to a failure are what is wanted.
        with self.dynamo.tapping(keep), contextlib.suppress(RunError):
            self.capture(sandbox)
        return [call for kept in calls.values() for call in kept]


@contextlib.contextmanager
def _recording(
    recorder: Recorder, passes: Collection[object], settings: Settings, gm: fx.GraphModule, inputs: Sequence[object]
) -> Iterator[None]:
    """For one call of a backend. The backward graph is compiled in it, as the switches would not hold later."""
    watching = everything.watching(recorder, NamedPasses(passes).start)
    with watching, capturing(recorder, gm, inputs), dynamo.eager_backward_compile(), rules_in_hooks(settings):
        yield


def _folded_weights(histories: list[History]) -> list[int]:
    """The positions of the weights that the backend's last graphs no longer read, as after freezing."""
    if not histories:
        return []

    def tensors_read(graph: Snapshot) -> list[str]:
        inputs = (node for node in graph.nodes if node.kind == "input" and node.shape is not None)
        return [node.model_name for node in inputs if node.name in graph.users]

    first = histories[0].moments[0].state
    last = [name for history in histories for name in tensors_read(history.state.snapshot)]
    origin = first.describer.origin
    is_fewer = len(last) < len(tensors_read(first.snapshot))  # a backend's own tracing may lose the names
    return [at for at in origin.weights if is_fewer and origin.inputs[at] not in last]


class _Capture(NamedTuple):
    """A compile of stock Inductor that replays start from."""

    histories: list[History]
    settings: Settings


class OtherBackend:
    """It meets the `Compiler` protocol. `passes` are as in `record`."""

    targets: Sequence[str] = ()
    toggle_runs_model = True

    def __init__(
        self, workload: Workload, backend: str | Callable[..., Any], dynamic: bool | None, passes: Collection[object]
    ) -> None:
        if isinstance(backend, str) and backend not in (known := dynamo.list_backends(exclude_tags=())):
            raise unknown_name("backend", backend, known)
        if not isinstance(backend, str) and not callable(backend):
            raise WrongTypeError(f"backend is a {type(backend).__name__}. Pass a backend's name or function.")
        NamedPasses(passes)  # which checks them
        self.name = backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)
        self.workload, self.backend, self.dynamic, self.passes = workload, backend, dynamic, passes
        self.function = dynamo.lookup_backend(backend)
        self.trace_changed = threading.Event()
        self._compiled: dict[Hashable, _Compile] = {}  # by the settings' key, the latest last
        self._capture: _Capture | None = None
        self._replays: dict[Hashable, list[History]] = {}
        self._why_compiled: dict[Hashable, str] = {}
        self._replays_hold = backend == "inductor"
        self._seen: dict[tuple[SwitchKind, str], Switch] = {}

    def compile(self, settings: Settings) -> _Compile:
        compiled = self._compiled.pop(settings.key, None) or self._compile_anew(settings)
        self._compiled[settings.key] = compiled
        # Each frozen compile holds as much memory as the weights, or more.
        most = _FEWEST_KEPT if compiled.baked else _most_kept(compiled.histories)
        self._compiled = dict(list(self._compiled.items())[-most:])
        return compiled

    def _compile_anew(self, settings: Settings) -> _Compile:
        report(f"Compiling with {self.name}")
        compiled = _Compile(self, settings)
        self.trace_changed.set()
        self._note_switches(compiled.histories, settings)
        if self._replays_hold and (not self._capture or self._capture.settings.inductor != settings.inductor):
            self._capture = _Capture(compiled.histories, settings)
        replay = self._replays.pop(settings.key, None)
        if replay and _final_graphs(replay) != _final_graphs(compiled.histories):
            self._replays_hold, self._capture, self._replays = False, None, {}
            text = "Inductor's whole compile ended in another graph than the replay that the lab showed."
            warn(f"{text} The trace now shows the compile, and each toggle compiles again.")
        return compiled

    def _note_switches(self, histories: list[History], settings: Settings) -> None:
        added = {rule.name for rule in settings.rules}  # which may only be on trial
        seen = (switch for switch in switches_seen(histories) if switch.name not in (*added, ADDED))
        self._seen = {(switch.kind, switch.name): switch for switch in seen} | self._seen

    def on(self, workload: Workload, settings: Settings) -> OtherBackend:
        return OtherBackend(workload, self.backend, self.dynamic, self.passes)

    def fresh_trace(self, settings: Settings) -> Trace:
        """Of a new compile from Dynamo on, which ends before code is generated."""

        def only_passes(gm: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
            with inductor.without_codegen(threading.get_ident()):
                self.function(gm, inputs)
            return gm.forward

        return OtherBackend(self.workload, only_passes, self.dynamic, self.passes).trace(settings)

    def as_backend(self, settings: Settings) -> str | dynamo.Backend:
        """With nothing off or added, it is the backend itself. Otherwise its compiles bypass torch's graph caches."""
        function, passes = self.function, self.passes  # and not `self`, as Dynamo keeps a backend for good

        def switched(gm: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
            recorder = Recorder(settings.off)
            with _recording(recorder, passes, settings, gm, inputs):
                compiled = function(gm, inputs)
            recorder.finish()
            return compiled

        has_own_config = settings.inductor != config.InductorConfig.of(config.changed_values())
        return switched if settings.off or settings.rules or has_own_config else self.backend

    def switches(self, settings: Settings) -> tuple[Switch, ...]:
        """All that any compile has shown: a pass that is off hides the patterns in it."""
        seen = self._seen | {("pattern", rule.name): rule.identity.switch(True) for rule in settings.rules}
        return tuple(replace(switch, on=key not in settings.off) for key, switch in seen.items())

    def histories(self, settings: Settings) -> list[History]:
        """Those of a whole compile if there has been one, or if Inductor's passes cannot be replayed."""
        key = settings.key
        if self._capture and key not in self._compiled and key not in self._replays:
            try:
                histories = replayed(self._capture.histories, self._capture.settings, settings, self.passes)
                self._replays = dict(list(self._replays.items())[-_most_kept(histories) :]) | {key: histories}
                self._note_switches(histories, settings)
            except CannotReplay as reason:
                self._why_compiled[key] = f"Compiled again, as {reason}."
        return self._replays.get(key) or self.compile(settings).histories

    def trace(self, settings: Settings) -> Trace:
        histories = self.histories(settings)
        if settings.rules and not any(step.name == ADDED for history in histories for step in history.steps):
            raise UsageError(NO_HOOK.format(self.name))
        trace = trace_of(histories, self.workload.name, self.switches(settings))
        trace.note = self._why_compiled.get(settings.key, "") if settings.key in self._compiled else _REPLAYED
        return trace

    def refresh(self, only_if_changed: bool) -> None:
        if not only_if_changed or any(saved.changed() for each in self._compiled.values() for saved in each.baked):
            self._compiled, self._capture, self._replays = {}, None, {}


def _most_kept(histories: list[History]) -> int:
    nodes = sum(len(history.moments[0].state.snapshot.nodes) for history in histories)
    return max(_FEWEST_KEPT, min(_MOST_KEPT, _NODES_KEPT // nodes))


def _final_graphs(histories: list[History]) -> list[str]:
    return [history.state.snapshot.code for history in histories]
