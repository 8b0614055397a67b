"""Telling graphs apart: which history a module that shows up in a pass belongs to.

A backend may cut Dynamo's graph into pieces and compile each alone, as vLLM does. Each piece has its own history.
"""

from dataclasses import dataclass, field, replace

from torch import fx

from fxlab.graph._torch import dynamo
from fxlab.graph._torch.origin import Origin
from fxlab.graph.describe import Describer
from fxlab.graph.history import GraphState, History, Moment
from fxlab.trace.records import BETWEEN_PASSES, CAPTURE, LOWERING, Snapshot, Step


@dataclass(eq=False)
class LiveGraph:
    """A history that is still being written, and the module that now holds its graph."""

    history: History
    gm: fx.GraphModule
    stage: str = ""
    from_dynamo: bool = False
    met_inductor: bool = False
    retraced: bool = False  # since the last step that was written
    pieces: list["LiveGraph"] = field(default_factory=list)  # if its backend split it. The last is being compiled.

    def __post_init__(self) -> None:
        self._graph = self.gm.graph

    def advance(self, step: str) -> GraphState:
        """Bring the history up to date. What has changed is put down to `step`."""
        old, graph = self.history.state, self.gm.graph
        if graph is not self._graph and (step == LOWERING or not old.is_copied_in(graph)):
            state, self.retraced = old.retraced_as(graph), True
        else:
            state = old.refreshed(graph)
        self._graph = graph
        if state is not old:
            self.history.moments.append(Moment(step, state))
        return state

    def catch_up(self, name: str = BETWEEN_PASSES) -> None:
        """Record a change that was made outside any pass as a step of its own."""
        before = self.history.state.snapshot
        after = self.advance(name).snapshot
        if after is not before:
            self.write(Step(self.history.label, self.stage, name, before, after, switchable=False))

    def write(self, step: Step) -> None:
        self.history.steps.append(replace(step, retraced=True) if self.retraced else step)
        self.retraced = False


class LiveGraphs:
    """A recorder's graphs, by module and by `fx.Graph`, as a pass may put a new module round the old graph."""

    def __init__(self) -> None:
        self.all: list[LiveGraph] = []
        self._by_holder: dict[fx.GraphModule | fx.Graph, LiveGraph] = {}
        self._by_compile: dict[tuple[object, str], LiveGraph] = {}  # by Dynamo's capture, and "forward" or "backward"
        self._count = 0

    def known(self, holder: fx.GraphModule | fx.Graph) -> LiveGraph | None:
        graph = getattr(holder, "graph", holder)  # a module that is being made or unpickled has none yet
        return self._by_holder.get(holder) or self._by_holder.get(graph)

    def adopt(self, history: History, gm: fx.GraphModule) -> LiveGraph:
        live = LiveGraph(history, gm)
        self.all.append(live)
        self._hold(live, gm)
        return live

    def start(self, gm: fx.GraphModule, origin: Origin | None = None) -> LiveGraph:
        """Begin the history of a new graph. It has an `origin` if Dynamo is handing it to a backend."""
        live = self._start(f"graph {self._count}", gm, Describer(origin))
        live.from_dynamo = origin is not None
        live.stage = "dynamo" if origin else ""
        self._by_compile[dynamo.compile_key(), ""] = live
        self._count += 1
        return live

    def move(self, live: LiveGraph, gm: fx.GraphModule) -> None:
        """A pass has returned `gm`. If the module that it was given turns up again, that is another graph."""
        if gm.graph is not live.gm.graph:
            self._release(live)
        self._hold(live, gm)

    def drop(self, live: LiveGraph) -> None:
        """Forget a graph that was only a pattern, or whose capture Dynamo is starting over."""
        self.all.remove(live)
        self._release(live)
        self._count -= live.history.label == f"graph {self._count - 1}"

    def parts_of(self, live: LiveGraph) -> list[LiveGraph]:
        return [other for other in self.all if other.history.label.startswith(f"{live.history.label} ")]

    def find(self, gm: fx.GraphModule, stage: str, is_subgraph: bool) -> LiveGraph:
        """The graph that a pass is about to run on. If AOTAutograd has just traced it, that becomes a step."""
        live = self.known(gm) or self._for_new_module(gm, stage, is_subgraph)
        may_be_lowered = live.gm is not gm and (live.from_dynamo or live.stage == "pre-grad")
        self._hold(live, gm)
        live.stage = stage
        if may_be_lowered and not dynamo.is_at_torch_level(gm.graph):
            live.from_dynamo = False
            live.catch_up(LOWERING)
        return live

    def new_piece(self, gm: fx.GraphModule) -> LiveGraph | None:
        """Start a graph for `gm`, if it is a piece of the graph that a backend is compiling, and not seen before."""
        key = dynamo.compile_key()
        whole = self._by_compile.get((key, ""))
        if key is None or whole is None or self.known(gm) or not dynamo.is_at_torch_level(gm.graph):
            return None
        current = whole.pieces[-1] if whole.pieces else whole
        if not dynamo.is_at_torch_level(whole.gm.graph):
            return None
        current.catch_up()
        if current.from_dynamo and _has_same_ends(gm.graph, current.history.state.snapshot):
            return None
        if not whole.pieces and not _is_cut_from(gm.graph, whole.history.state.snapshot):
            return None
        describer = Describer(_origin_of_piece(gm.graph, whole.history.state.describer.origin))
        piece = self._start(f"{whole.history.label} piece {len(whole.pieces)}", gm, describer, whole.history.label)
        piece.from_dynamo = True
        whole.pieces.append(piece)
        return piece

    def _for_new_module(self, gm: fx.GraphModule, stage: str, is_subgraph: bool) -> LiveGraph:
        key, direction = dynamo.compile_key(), dynamo.aot_direction()
        whole = self._by_compile.get((key, ""))
        if whole is None or (key is None and stage not in ("joint", "post-grad")):
            return self.start(gm)
        if not is_subgraph and (piece := self.new_piece(gm)):
            return piece
        if whole.pieces and direction == "backward" and not is_subgraph:  # compiled later, and for any of the pieces
            describer = Describer(_origin_of_piece(fx.Graph(), whole.history.state.describer.origin))
            return self._start(f"{whole.history.label} backward", gm, describer, whole.history.label)
        whole = whole.pieces[-1] if whole.pieces else whole
        label, describer = whole.history.label, whole.history.state.describer
        if is_subgraph:
            return self._start(" ".join(filter(None, (label, direction, "subgraph"))), gm, describer)
        live = self._by_compile.get((key, direction)) if direction else whole
        if live is None or not f"{live.history.label} ".startswith(f"{label} "):
            live = self._by_compile[key, direction] = self._start(f"{label} {direction}", gm, describer, label)
            live.history.moments[:0] = whole.history.moments
        live.catch_up()
        return live

    def _start(self, label: str, gm: fx.GraphModule, describer: Describer, part_of: str = "") -> LiveGraph:
        taken = sum(live.history.label.partition(" #")[0] == label for live in self.all)
        moments = [Moment(CAPTURE, GraphState.of(gm.graph, describer))]
        return self.adopt(History(f"{label} #{taken + 1}" if taken else label, moments=moments, part_of=part_of), gm)

    def _hold(self, live: LiveGraph, gm: fx.GraphModule) -> None:
        live.gm = gm
        self._by_holder[gm] = self._by_holder[gm.graph] = live

    def _release(self, live: LiveGraph) -> None:
        self._by_holder = {holder: other for holder, other in self._by_holder.items() if other is not live}


def _has_same_ends(graph: fx.Graph, other: Snapshot) -> bool:
    """Whether two graphs have inputs and results of the same names, as a copy has."""
    inputs = [node.name for node in other.nodes if node.op == "placeholder"]
    results = {node.name for output in graph.find_nodes(op="output") for node in output.all_input_nodes}
    return _inputs(graph) == inputs and results == set(other.nodes[-1].inputs)


def _is_cut_from(graph: fx.Graph, whole: Snapshot) -> bool:
    """Splitting keeps names. A piece takes an inner value as an input, or ends before the whole's results."""
    inner = {node.name for node in whole.nodes if node.op.startswith("call")}
    calls = {node.name for node in graph.nodes if node.op.startswith("call")}
    ends_early = bool(calls) and calls < inner and not (inner & set(whole.nodes[-1].inputs)) <= calls
    return ends_early or bool(inner.intersection(_inputs(graph)))


def _origin_of_piece(graph: fx.Graph, whole: Origin) -> Origin:
    """AOTAutograd knows inputs by position, and a piece has positions of its own."""
    names = _inputs(graph)
    old = [whole.positions.get(name) for name in names]
    return replace(
        whole,
        inputs=tuple(name if at is None else whole.inputs[at] for name, at in zip(names, old, strict=True)),
        positions={name: position for position, name in enumerate(names)},
        weights=frozenset(position for position, at in enumerate(old) if at in whole.weights),
        cut_from=whole,
        examples={},
        call=(),  # no graph break lies between two pieces
        graph_break="",
        recompile="",
    )


def _inputs(graph: fx.Graph) -> list[str]:
    return [node.name for node in graph.find_nodes(op="placeholder")]
