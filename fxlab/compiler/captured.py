"""One captured ATen graph: its replays under different settings, and running them."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab.compiler.protocol import failing_as
from fxlab.compiler.replay import STAGE, FrozenWeights, Replay, Replayer, Weights
from fxlab.compiler.settings import Settings
from fxlab.graph._torch import autograd, dynamo, graphs, shapes
from fxlab.graph._torch.origin import input_position
from fxlab.graph.history import GraphState, History, Moment
from fxlab.graph.nodes import is_before_autograd, written_bases
from fxlab.patterns.passes.base import Context
from fxlab.progress import report
from fxlab.targets.base import Build, Program
from fxlab.trace.records import BEFORE_AUTOGRAD, CAPTURE

_SIZES_KEPT = 32
_FEWEST_SETTINGS_KEPT, _MOST_SETTINGS_KEPT = 4, 128
_NODES_KEPT = 10_000  # summed over the settings: a replay takes about 3 kB for each captured node
_SPARE_BYTES = 16 * 2**20  # of tensors for settings other than the latest, or as many as the latest has made

Layer = tuple[int, ...]  # the ids of frozen weights: Dynamo runs one graph for all layers that look alike


class GraphRunner(Protocol):
    """Runs the graphs that a call of the model reaches."""

    settings: Settings

    def run_graph(self, graph: CapturedGraph, args: Sequence[Any]) -> Any: ...


class Shared:
    """What all graphs of one lab or backend have in common."""

    runner: GraphRunner  # of the call that is under way

    def __init__(self) -> None:
        self.trace_changed = threading.Event()  # set by whatever adds to the trace, or outdates it
        self.frozen = FrozenWeights(on_change=self.trace_changed.set)


class _WeightsWatch:
    """It stands for one layer's frozen weights, and calls `on_death` when any of them is dropped."""

    def __init__(self, weights: Weights, on_death: Callable[[], None]) -> None:
        self.storages = [graphs.storage_key(weight) for weight in weights.values()]
        self._references = [weakref.ref(weight, lambda _: on_death()) for weight in weights.values()]


@dataclass(eq=False, repr=False)
class CapturedGraph:
    """One ATen graph of the model."""

    label: str
    state: GraphState
    shared: Shared
    earlier: Sequence[Moment] = ()  # the graph before it was traced into ATen ops
    capture: int = 0  # the number of the graph of Dynamo's that it was traced from
    part_of: str = ""  # in training, the label of the whole that the forward and the backward graph make
    is_fused: bool = False  # whether autograd made it of a graph that the patterns had rewritten

    def __post_init__(self) -> None:
        graph, describer = self.state.module().graph, self.state.describer
        history = History(self.label, moments=[*self.earlier, Moment(CAPTURE, self.state)], part_of=self.part_of)
        self.replayer = Replayer(history, BEFORE_AUTOGRAD if is_before_autograd(graph) else STAGE)
        self._symbols = shapes.size_symbols(graph)
        self.guard = functools.cache(functools.partial(shapes.SizeGuard.of, self._symbols))  # by assumptions
        inputs, written = graph.find_nodes(op="placeholder"), written_bases(graph)
        weights = {at: node for at, node in enumerate(inputs) if input_position(node) in describer.origin.weights}
        self.weight_positions = [at for at, node in weights.items() if node not in written]
        self.written_positions = [at for at, node in weights.items() if node in written]
        self._weights = weakref.WeakValueDictionary[int, torch.Tensor]()  # Dynamo may keep this graph for ever
        self._layers: dict[Layer, _WeightsWatch] = {}
        self._kept: dict[Hashable, dict[Layer, Replay]] = {}  # by settings, the latest last
        self._static = functools.lru_cache(_SIZES_KEPT)(self._at_sizes)

    @functools.cached_property
    def as_captured(self) -> Callable[..., Any]:
        return self.state.module()

    def for_aot_autograd(self, half: autograd.Half) -> Callable[..., Any]:
        """What AOTAutograd gets in place of a compiled graph."""

        def run(*args: object) -> object:
            # A backward graph runs after its call has returned, and perhaps after calls with other settings.
            runner = (half == "backward" and autograd.note_of_forward()) or self.shared.runner
            return runner.run_graph(self, args)

        return dynamo.make_boxed_func(run)

    def note_weights(self, inputs: Weights | Sequence[torch.Tensor]) -> None:
        """Those that freezing uses from now on."""
        self._weights.update({at: inputs[at] for at in self.weight_positions})
        self.shared.frozen.leave_out(inputs[at] for at in self.written_positions)

    def replay(self, settings: Settings) -> Replay:
        weights = self.shared.frozen.of(dict(self._weights)) if settings.freezes else {}
        layer = tuple(map(id, weights.values()))
        if weights and layer not in self._layers:
            self._layers[layer] = _WeightsWatch(weights, functools.partial(self._thaw, layer))
        if replay := self._kept.get(settings.key, {}).get(layer):
            self._kept[settings.key] = self._kept.pop(settings.key, {})
            return replay
        names = [node.model_name for node in self.state.snapshot.nodes if node.kind == "input"]
        context = Context(settings.rules, weights, bool(self.part_of), names, self.is_fused)
        replay = self.replayer.replay(settings, context, self._layers.get(layer))
        self._kept[settings.key] = self._kept.pop(settings.key, {}) | {layer: replay}
        self._make_room()
        return replay

    def _thaw(self, layer: Layer) -> None:
        self._layers.pop(layer, None)
        for replays in list(self._kept.values()):
            replays.pop(layer, None)

    def _make_room(self) -> None:
        """Forget the settings that were used longest ago. Each holds graphs, and may hold much of a device's memory."""
        weights = {storage for watch in list(self._layers.values()) for storage in watch.storages}
        held: dict[int, int] = {}
        allowed, nodes = None, 0
        for age, key in enumerate(reversed(list(self._kept))):
            for replay in list(self._kept[key].values()):
                nodes += len(self.state.snapshot.nodes)
                held |= {storage: size for storage, size in replay.constants.items() if storage not in weights}
                for program in replay.programs.values():  # an engine has its own copy of the constants
                    pools = sum(graph.held_bytes() for graph in program.cuda_graphs)
                    held[id(program)] = pools + (sum(replay.constants.values()) if program.engine_ops else 0)
            allowed = allowed or sum(held.values()) + max(sum(held.values()), _SPARE_BYTES)
            most = _FEWEST_SETTINGS_KEPT if nodes > _NODES_KEPT else _MOST_SETTINGS_KEPT
            if age >= most or sum(held.values()) > allowed:
                del self._kept[key]

    def history(self, settings: Settings) -> History:
        """The passes, and what the target did if it has built the program."""
        replay = self.replay(settings)
        history = replay.history.fork()
        if program := replay.programs.get(settings.build_key):
            history.steps += program.steps
            history.schedule = program.schedules[0] if program.schedules else None
            history.unseen += tuple(program.unseen)
        return history

    def for_call(self, settings: Settings, args: Sequence[Any]) -> tuple[CapturedGraph, Replay]:
        """This graph, or a copy for these sizes if a pass took something for granted that they contradict."""
        if settings.freezes:
            self.note_weights(args)
        replay = self.replay(settings)
        if self.guard(replay.assumptions).accepts(args):
            return self, replay
        return self._static(layouts_of(args)).for_call(settings, args)

    def _at_sizes(self, layouts: tuple[object, ...]) -> CapturedGraph:
        gm, mode = self.state.module(), graphs.new_fake_mode()
        with graphs.unset_fake_temporarily(), graphs.faking(mode), fx.traceback.preserve_node_meta():
            fakes = [item.empty() if isinstance(item, graphs.TensorLayout) else item for item in layouts]
            static = make_fx(lambda *inputs: fx.Interpreter(gm).run(*inputs))(*fakes)
        graph = fx.Graph()
        graph.output(graph.graph_copy(static.graph, {}))
        state = GraphState.of(fx.GraphModule(static, graph).graph, self.state.describer)
        specialized = replace(self, state=state, earlier=())
        specialized.weight_positions = self.weight_positions
        return specialized

    def program(self, settings: Settings, args: Sequence[Any]) -> tuple[Replay, Program]:
        """What runs this call. The target builds it when it is first needed."""
        graph, replay = self.for_call(settings, args)
        key = settings.build_key
        if key not in replay.programs:
            program = replay.programs[key] = graph.build(settings, replay.history.state, args)
            if program.steps or program.schedules or program.unseen:
                self.shared.trace_changed.set()
        return replay, replay.programs[key]

    def build(
        self, settings: Settings, state: GraphState, args: Sequence[Any], mark: Callable[[str], None] | None = None
    ) -> Program:
        target = settings.target
        report(f"Building {self.label} for {target.name}")
        build = Build(self.label, args, bool(self._symbols), settings.observers, state.snapshot, mark)
        # AOTAutograd watches a first call through a dispatch mode.
        with failing_as(f"The target {target.name} cannot build {self.label}", "Try 'aten'."), graphs.real_tensors():
            program = target.build(state.module(), build)
        if settings.cuda_graphs:
            from fxlab.targets.cuda_graphs import with_cuda_graphs

            return with_cuda_graphs(program, state.module().graph, build, self.weight_positions)
        return program


def layouts_of(args: Sequence[object]) -> tuple[object, ...]:
    """All that a graph for static sizes knows of its inputs."""
    return tuple(graphs.layout_of(arg) if isinstance(arg, torch.Tensor) else arg for arg in args)
