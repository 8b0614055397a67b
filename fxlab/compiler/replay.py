"""Running the pipeline on a captured graph, from the first pass that a change of settings affects."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import fx
from torch.fx.passes.graph_transform_observer import GraphTransformObserver
from torch.utils.weak import WeakIdKeyDictionary

from fxlab.check.judge import copies_of
from fxlab.check.objects import weights_behind
from fxlab.check.saved import undoing_writes
from fxlab.compiler.settings import Settings
from fxlab.errors import FxlabError, RunError, brief, warn
from fxlab.graph._torch import graphs, inductor, shapes
from fxlab.graph.builder import fake_result
from fxlab.graph.history import History, Moment
from fxlab.patterns.passes.base import Context, Pass
from fxlab.patterns.passes.pipeline import Pipeline
from fxlab.recording.recorder import Recorder
from fxlab.recording.traces import trace_of
from fxlab.recording.watchers.everything import PATTERNS, PIPELINE_WATCHERS
from fxlab.targets.base import Program, notify
from fxlab.trace.collector import collector_paused
from fxlab.trace.records import Step

Weights = Mapping[int, torch.Tensor]  # by position among a graph's inputs
STAGE = "fxlab"
_WRITE_UNDONE = (
    "The pass {} wrote into the model's own weights, and fxlab has undone that. Pass freeze=True, and edit the graph's "
    "constants in a pass after freeze."
)


class FrozenWeights:
    """One copy of each weight, for all graphs of a lab or a backend. It goes when the weight does."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._copies = WeakIdKeyDictionary()
        self._written = WeakIdKeyDictionary()
        self._on_change = on_change  # other values may match other patterns

    def of(self, weights: Weights) -> dict[int, torch.Tensor]:
        """The copies. A weight that has none, or has been converted since, is copied now."""
        weights = {at: weight for at, weight in weights.items() if weight not in self._written}
        if new := [w for w in weights.values() if w not in self._copies or not _alike(self._copies[w], w)]:
            with torch.inference_mode(False):
                copies = copies_of([weight.resolve_conj().resolve_neg() for weight in new])
            self._copies.update(zip(new, copies, strict=True))
        return {at: self._copies[weight] for at, weight in weights.items()}

    def leave_out(self, written: Iterable[torch.Tensor]) -> None:
        """What one graph writes must be no constant in the others."""
        for tensor in written:
            self._written[tensor] = True
            self._copies.pop(tensor, None)

    def drop_changed(self, weights: Iterable[torch.Tensor]) -> None:
        """Only the values tell: torch counts no write through `.data`, by a fused optimiser or by batch norm."""
        with graphs.real_tensors():
            for weight in weights:
                if weight in self._copies and not is_copy_of(self._copies[weight], weight):
                    del self._copies[weight]
                    self._on_change()

    def drop_all(self) -> None:
        self._copies.clear()


def is_copy_of(copy: torch.Tensor, tensor: torch.Tensor) -> bool:
    if isinstance(tensor, graphs.FakeTensor) or not _alike(copy, tensor):
        return _alike(copy, tensor)
    return graphs.same_bits(tensor.to_dense(), copy.to_dense())


def _alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    same_kind = (a.dtype, a.device, a.shape, a.layout) == (b.dtype, b.device, b.shape, b.layout)
    return same_kind and (a.layout != torch.strided or a.stride() == b.stride())


@dataclass(eq=False)
class Replay:
    """A graph after some passes. It is right only for sizes at which `assumptions` hold."""

    history: History
    assumptions: shapes.Assumptions = frozenset()
    earlier: Replay | None = None  # before the last pass
    programs: dict[object, Program] = field(default_factory=dict)

    @cached_property
    def constants(self) -> dict[int, int]:
        """The bytes of each storage that this graph, or one on the way to it, holds as a constant."""
        earlier = self.earlier.constants if self.earlier else {}
        tensors = (value for value in self.history.state.attributes().values() if isinstance(value, torch.Tensor))
        return earlier | {
            graphs.storage_key(t): t.untyped_storage().nbytes() for t in tensors if t.layout == torch.strided
        }


class Replayer:
    """A weak cache of one graph's replays, by settings. A replay keeps the one that it resumed from alive."""

    def __init__(self, captured: History, stage: str = STAGE) -> None:
        self.start, self._stage = Replay(captured), stage
        self._replays = weakref.WeakValueDictionary[Hashable, Replay]()

    def replay(self, settings: Settings, context: Context, weights_key: Hashable = None) -> Replay:
        keys = list(_keys(settings, weights_key))
        done, current = 0, self.start
        while done < len(keys) and (cached := self._replays.get(keys[done])):
            done, current = done + 1, cached
        if done < len(keys):
            replays = run_passes(current, settings, context, settings.passes[done:], self._stage)
            self._replays.update(zip(keys[done:], replays, strict=True))
            current = replays[-1]
        return current


def _keys(settings: Settings, weights_key: Hashable) -> Iterator[Hashable]:
    """For each pass, all that the graph after it depends on."""
    key: Hashable = None
    for item in settings.passes:
        on = settings.runs(item.name)
        patterns = (settings.rules, settings.names_off("pattern")) if on and item.applies_patterns else None
        key = (key, item, on, patterns, weights_key if on and item.name == "freeze" else None)
        yield key


def run_passes(start: Replay, settings: Settings, context: Context, passes: Sequence[Pass], stage: str) -> list[Replay]:
    """The graph after each pass."""
    history, replays = start.history.fork(), [start]
    gm, state = history.state.resume()
    history.moments.append(Moment(history.moments[-1].step, state))
    mode = graphs.fake_mode_of(gm.graph)
    recorder = Recorder({switch for switch in settings.off if switch[0] == "pattern"}, stage=stage)
    live = recorder.graphs.adopt(history, gm)
    with (
        collector_paused(),  # on a large model it would take a quarter of the time, and find nothing
        recorder.watching(PIPELINE_WATCHERS),
        graphs.unset_fake_temporarily(),
        graphs.without_autocast(),
        inductor.pass_environment(mode),
        shapes.noting_assumptions(mode) as assumptions,
    ):
        for item in passes:
            if settings.runs(item.name):
                _run(item, gm, context, settings, history)
                if recorder.unseen:  # what runs is the last state, so that must be recorded all the same
                    live.catch_up(item.name)
                if PATTERNS in recorder.unseen and settings.names_off("pattern"):
                    raise RunError(
                        f"fxlab cannot switch a pattern off, as it could not see {recorder.unseen[PATTERNS]}. "
                        "Leave the pattern out of patterns= in its place."
                    )
            else:
                graph = history.state.snapshot
                history.steps.append(Step(history.label, stage, item.name, graph, graph, skipped=True))
            replays.append(Replay(history.fork(), start.assumptions | assumptions, replays[-1]))
    return replays[1:]


def _run(item: Pass, gm: fx.GraphModule, context: Context, settings: Settings, history: History) -> None:
    observers, code, mode = settings.observers, users_code(item, settings), graphs.fake_mode_of(gm.graph)
    notify(observers, "before_pass", item.name, gm)
    try:
        with GraphTransformObserver(gm, item.name):
            with _on_own_constants(gm, item.name, code) if code else contextlib.nullcontext():
                item.run(gm, context)
            _fill_in_values(gm, mode)
    except Exception as error:
        notify(observers, "pass_failed", item.name, gm, error)
        failure = error
        if not isinstance(failure, FxlabError):
            cause = (history.steps and history.steps[-1].error) or brief(error)
            failure = RunError(f"The pass {item.name} failed: {cause}. This error's .trace has the steps so far.")
        failure.trace, failure.culprit = trace_of([history]), failure.culprit or item.name
        if failure is error:
            raise
        raise failure from error
    gm.recompile()
    notify(observers, "after_pass", item.name, gm)


def users_code(item: Pass, settings: Settings) -> list[object]:
    """What a pass runs that is not fxlab's and could reach real tensors. A `Pattern` only ever sees fake ones."""
    is_wrapper = item.run.__module__ == Pipeline.__module__  # which it puts round each pass that it is given
    wrapped = list(inspect.getclosurevars(item.run).nonlocals.values()) if is_wrapper else []
    rules = [rule for rule in settings.rules if item.applies_patterns and not rule.code and rule.name in settings.added]
    return wrapped + [getattr(entry, "handler", entry.extra_check) for rule in rules for entry in rule.entries]


@contextlib.contextmanager
def _on_own_constants(gm: fx.GraphModule, name: str, code: list[object]) -> Iterator[None]:
    """Other replays share the graph's constants, so a pass that may edit them gets copies."""
    nodes = [node for node in gm.graph.find_nodes(op="get_attr") if type(graphs.attribute_of(node)) in graphs.PLAIN]
    shared = {str(node.target): graphs.attribute_of(node) for node in nodes}
    for target, copy in copies_of(shared).items():
        graphs.set_attribute(gm, target, copy)
    with undoing_writes(weights_behind(code)) as weights:
        yield
        with graphs.real_tensors():
            if any(saved.changed() for saved in weights):
                warn(_WRITE_UNDONE.format(name))
    with graphs.real_tensors():
        for node in gm.graph.find_nodes(op="get_attr"):
            now, then = graphs.attribute_of(node), shared.get(node.target)
            if then is None or now is then:
                continue
            if isinstance(now, torch.Tensor) and is_copy_of(now, then):
                graphs.set_attribute(gm, node.target, then)
            else:
                node.meta.pop("val", None)  # so that the node is recorded anew, with its new constant


def _fill_in_values(gm: fx.GraphModule, mode: graphs.FakeTensorMode | None) -> None:
    """Hand-written passes seldom set meta["val"] on the nodes that they add, and later passes read it."""
    for node in gm.graph.nodes:
        if "val" not in node.meta and node.users and mode:
            if node.op == "get_attr" and hasattr(stored := graphs.attribute_of(node), "stride"):
                node.meta["val"] = graphs.fake_like(stored, mode)
            elif node.op == "call_function" and not isinstance(node.target, graphs.HigherOrderOperator):
                node.meta["val"] = fake_result(node.target, node.args, node.kwargs, mode)
