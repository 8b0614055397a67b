"""One captured ATen graph: its replays under different settings, and running them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab._torch import dynamo, graphs, shapes
from fxlab.compiler.replay import Recent, Replay, Replayer
from fxlab.compiler.settings import Settings
from fxlab.errors import FxlabError, RunError, brief
from fxlab.evidence.history import History, Moment
from fxlab.graph.describe import Describer
from fxlab.graph.nodes import written_bases
from fxlab.graph.state import GraphState
from fxlab.passes.base import Context
from fxlab.targets.base import Build, Program
from fxlab.targets.cuda_graphs import with_cuda_graphs
from fxlab.trace.records import CAPTURE, Step

_SIZES_KEPT = 32
_REPLAYS_KEPT = 128  # with frozen weights, each layer that shares this graph has one


class CapturedGraph:
    def __init__(
        self, label: str, gm: fx.GraphModule, describer: Describer, training: bool, earlier: Sequence[Moment] = ()
    ) -> None:
        self.label, self.training = label, training
        self.state = GraphState.of(gm.graph, describer)
        self.replayer = Replayer(History(label, moments=[*earlier, Moment(CAPTURE, self.state)]))
        self._symbols = shapes.size_symbols(gm.graph)
        inputs, written = gm.graph.find_nodes(op="placeholder"), written_bases(gm.graph)
        self.weight_positions = [
            position
            for position, node in enumerate(inputs)
            if dynamo.input_position(node) in describer.origin.weights and node not in written
        ]
        self.weights: dict[int, torch.Tensor] = {}
        self._frozen = Recent[Hashable](_REPLAYS_KEPT)
        self._current = Recent[Replay](_REPLAYS_KEPT)
        self._specialized = Recent[CapturedGraph](_SIZES_KEPT)

    @cached_property
    def as_captured(self) -> Callable[..., Any]:
        return self.state.module()

    def note_weights(self, args: Sequence[Any]) -> None:
        self.weights = {position: args[position] for position in self.weight_positions}

    def replay(self, settings: Settings) -> Replay:
        key = None
        if settings.freezes:
            # Dynamo runs one graph for all layers that look alike, and training changes weights in place.
            key = tuple(
                (graphs.storage_key(w), w.storage_offset(), graphs.version_of(w), graphs.first_bytes(w))
                for w in self.weights.values()
            )
            places = tuple(part[:2] for part in key)
            if self._frozen.recall(places) not in (None, key):  # what was made from the old values is of no more use
                self._current.clear()
                self.replayer.forget()
            self._frozen.keep(places, key)
        return self._current.recall((settings.key, key)) or self._current.keep(
            (settings.key, key), self.replayer.replay(settings, self.context(settings), key)
        )

    def built_steps(self, settings: Settings) -> list[Step]:
        """What the target did while it built its program, if it has."""
        program = self.replay(settings).programs.get((settings.target, settings.cuda_graphs))
        return program.steps if program else []

    def history(self, settings: Settings) -> History:
        history = self.replay(settings).history.fork()
        history.steps += self.built_steps(settings)
        return history

    def context(self, settings: Settings) -> Context:
        names = [node.model_name for node in self.state.snapshot.nodes if node.kind == "input"]
        return Context(settings.rules, self.weights, self.training, names)

    def for_call(self, settings: Settings, args: Sequence[Any]) -> tuple[CapturedGraph, Replay]:
        """This graph, or a copy for these sizes if a pass took something for granted that they contradict."""
        if settings.freezes:
            self.note_weights(args)
        replay = self.replay(settings)
        if not replay.assumptions:
            return self, replay
        sizes = {
            symbol: args[at] if dim is None else args[at].shape[dim] for symbol, (at, dim) in self._symbols.items()
        }
        key = (replay.assumptions, *sizes.values())
        graph = self._specialized.recall(key)
        if graph is None:
            holds = shapes.assumptions_hold(replay.assumptions, sizes)
            graph = self._specialized.keep(key, self if holds else self._at_sizes_of(args))
        return (self, replay) if graph is self else graph.for_call(settings, args)

    def _at_sizes_of(self, args: Sequence[Any]) -> CapturedGraph:
        gm, mode = self.state.module(), graphs.new_fake_mode()
        fakes = [graphs.fake_like(arg, mode) if isinstance(arg, torch.Tensor) else arg for arg in args]
        with graphs.faking(mode), fx.traceback.preserve_node_meta():
            static = make_fx(lambda *inputs: fx.Interpreter(gm).run(*inputs))(*fakes)
        graph = fx.Graph()
        graph.output(graph.graph_copy(static.graph, {}))
        flat = fx.GraphModule(static, graph)
        specialized = CapturedGraph(self.label, flat, self.state.describer, self.training)
        specialized.weight_positions = self.weight_positions
        return specialized

    def program(self, settings: Settings, args: Sequence[Any], progress: Callable[[str], None]) -> Program:
        graph, replay = self.for_call(settings, args)
        key = (settings.target, settings.cuda_graphs)
        if key not in replay.programs:
            progress(f"Building {self.label} for {settings.target.name}")
            snapshot = replay.history.state.snapshot
            build = Build(self.label, args, bool(graph._symbols), settings.observers, progress, snapshot)
            try:
                with graphs.real_tensors():  # AOTAutograd watches a first call through a dispatch mode
                    program = settings.target.build(replay.history.state.module(), build)
            except FxlabError:
                raise
            except Exception as error:
                name = settings.target.name
                raise RunError(f"The target {name} cannot build {self.label}: {brief(error)}. Try 'aten'.") from error
            if settings.cuda_graphs:
                program = with_cuda_graphs(program, replay.history.state.module().graph, build, self.weight_positions)
            replay.programs[key] = program
        return replay.programs[key]
