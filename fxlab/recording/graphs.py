"""Telling graphs apart: which history a graph that shows up in a pass belongs to."""

from dataclasses import dataclass

from torch import fx

from fxlab._torch import dynamo, inductor
from fxlab.evidence.history import History, Moment
from fxlab.graph.describe import Describer
from fxlab.graph.state import GraphState
from fxlab.trace.records import BETWEEN_PASSES, CAPTURE, LOWERING, Step


@dataclass
class Track:
    """A history that is still being written, and the module that now holds its graph."""

    history: History
    gm: fx.GraphModule
    stage: str = ""
    from_dynamo: bool = False

    def advance(self, step: str) -> GraphState:
        """Bring the history up to date. What has changed is put down to `step`."""
        state = self.history.state.refreshed(self.gm.graph)
        if state is not self.history.state:
            self.history.moments.append(Moment(step, state))
        return state

    def catch_up(self, name: str = BETWEEN_PASSES) -> None:
        """Record a change that was made outside any pass as a step of its own."""
        before = self.history.state.snapshot
        after = self.advance(name).snapshot
        if after is not before:
            self.history.steps.append(
                Step(self.history.label, self.stage, name, before, after, retraced=name == LOWERING)
            )


class Tracks:
    def __init__(self) -> None:
        self.all: list[Track] = []
        self._by_module: dict[int, tuple[fx.GraphModule, Track]] = {}
        self._by_compile: dict[object, Track] = {}
        self._count = 0

    def adopt(self, history: History, gm: fx.GraphModule) -> Track:
        track = Track(history, gm)
        self.all.append(track)
        self._by_module[id(gm)] = (gm, track)
        return track

    def _start(self, label: str, gm: fx.GraphModule, describer: Describer, parent: Track | None = None) -> Track:
        taken = sum(t.history.label == label or t.history.label.startswith(f"{label} #") for t in self.all)
        moments = [*(parent.history.moments if parent else ()), Moment(CAPTURE, GraphState.of(gm.graph, describer))]
        return self.adopt(History(f"{label} #{taken + 1}" if taken else label, moments=moments), gm)

    def _start_next(self, gm: fx.GraphModule, describer: Describer) -> Track:
        self._count += 1
        track = self._by_compile[dynamo.compile_key()] = self._start(f"graph {self._count - 1}", gm, describer)
        return track

    def captured(self, gm: fx.GraphModule, origin: dynamo.Origin) -> Track:
        """Dynamo is handing `gm` to a backend."""
        track = self._start_next(gm, Describer(origin))
        track.from_dynamo = True
        return track

    def abandon(self, track: Track) -> None:
        """Dynamo is starting this capture over."""
        del self.all[self.all.index(track) :]
        self._count -= 1

    def known(self, gm: fx.GraphModule) -> Track | None:
        return self._by_module.get(id(gm), (None, None))[1]

    def find(self, gm: fx.GraphModule, stage: str, functions: list[str], nested: bool) -> Track:
        """The track of a graph that a pass is about to run on, brought up to date."""
        track = self.known(gm) or self._for_new_module(gm, stage, nested or inductor.in_subgraph(functions))
        self._by_module[id(gm)] = (gm, track)
        lowered = track.gm is not gm and (track.from_dynamo or track.stage == "pre-grad")
        if lowered:
            lowered = not any("example_value" in node.meta for node in gm.graph.nodes)
            track.from_dynamo = not lowered
        track.gm, track.stage = gm, stage
        track.catch_up(LOWERING if lowered else BETWEEN_PASSES)
        return track

    def _for_new_module(self, gm: fx.GraphModule, stage: str, is_subgraph: bool) -> Track:
        key = dynamo.compile_key()
        parent = self._by_compile.get(key)
        if parent is None or (key is None and stage not in ("joint", "post-grad")):
            return self._start_next(gm, Describer())
        part = " ".join(filter(None, (dynamo.aot_direction(), "subgraph" if is_subgraph else "")))
        if not part:
            parent.catch_up()
            return parent
        label, describer = f"{parent.history.label} {part}", parent.history.state.describer
        return self._start(label, gm, describer, None if is_subgraph else parent)
