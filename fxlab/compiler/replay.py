"""Running the pipeline on a captured graph, from the first pass that a change of settings affects."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import fx
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from fxlab._torch import graphs, inductor, shapes
from fxlab.compiler.settings import Settings
from fxlab.errors import FxlabError, RunError, brief
from fxlab.evidence.history import History, Moment
from fxlab.graph.builder import fake_result
from fxlab.passes.base import Context, Pass
from fxlab.recording.record import trace_of
from fxlab.recording.recorder import Recorder
from fxlab.targets.base import Program, notify
from fxlab.trace.records import Step

STAGE = "fxlab"
_CONFIGURATIONS_KEPT = 24

Value = TypeVar("Value")


class Recent(OrderedDict[Hashable, Value]):
    """A mapping that forgets what was used longest ago."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def recall(self, key: Hashable) -> Value | None:
        if key in self:
            self.move_to_end(key)
        return self.get(key)

    def keep(self, key: Hashable, value: Value) -> Value:
        self[key] = value
        while len(self) > self._size:
            self.popitem(last=False)
        return value


@dataclass
class Replay:
    """A graph after some passes. It is right only for sizes at which `assumptions` hold."""

    history: History
    assumptions: shapes.Assumptions = frozenset()
    programs: dict[object, Program] = field(default_factory=dict)


class Replayer:
    def __init__(self, captured: History) -> None:
        self.start = Replay(captured)
        self._checkpoints = Recent[Replay](_CONFIGURATIONS_KEPT * 12)

    def replay(self, settings: Settings, context: Context, weights_key: Hashable = None) -> Replay:
        keys: list[Hashable] = []
        for item in settings.passes:
            on = settings.runs(item.name)
            patterns = (settings.rules, settings.names_off("pattern")) if on and item.applies_patterns else None
            keys.append((*keys[-1:], item, on, patterns, weights_key if on and item.name == "freeze" else None))
        done = next((count for count in range(len(keys), 0, -1) if keys[count - 1] in self._checkpoints), 0)
        current = self._checkpoints.recall(keys[done - 1]) if done else self.start
        assert current is not None
        if done < len(keys):
            for key, current in zip(keys[done:], run_passes(current, settings, context, done), strict=True):  # noqa: B020
                self._checkpoints.keep(key, current)
        return current

    def forget(self) -> None:
        self._checkpoints.clear()


def run_passes(
    start: Replay,
    settings: Settings,
    context: Context,
    first: int,
    count: int | None = None,
    most_rewrites: int | None = None,
) -> list[Replay]:
    """The graph after each of `count` passes, from the pass at index `first`."""
    history, results = start.history.fork(), []
    gm, state = history.state.resume()
    history.moments.append(Moment(history.moments[-1].step, state))
    mode = graphs.fake_mode_of(gm.graph)
    patterns_off = settings.names_off("pattern")
    recorder = Recorder(stage=STAGE, most_rewrites=most_rewrites, patterns_off=patterns_off)
    recorder.tracks.adopt(history, gm)
    with (
        recorder.watching_passes(this_thread_only=True),
        graphs.unset_fake_temporarily(),
        inductor.pass_environment(mode),
        shapes.noting_assumptions(mode) as assumptions,
    ):
        for item in settings.passes[first:][:count]:
            if settings.runs(item.name):
                _run(item, gm, context, settings.observers, history, mode)
            else:
                graph = history.state.snapshot
                history.steps.append(Step(history.label, STAGE, item.name, graph, graph, skipped=True))
            results.append(Replay(history.fork(), start.assumptions | assumptions))
    return results


def _run(item: Pass, gm: fx.GraphModule, context: Context, observers: Any, history: History, mode: Any) -> None:
    notify(observers, "before_pass", item.name, gm)
    try:
        with GraphTransformObserver(gm, item.name):
            item.run(gm, context)
            _fill_in_values(gm, mode)
    except Exception as error:
        notify(observers, "pass_failed", item.name, gm, error)
        failure = error
        if not isinstance(failure, FxlabError):
            failure = RunError(
                f"The pass {item.name} failed: {brief(error)}. This error's .trace has the steps so far."
            )
        failure.trace = trace_of([history])
        if failure is error:
            raise
        raise failure from error
    gm.recompile()
    notify(observers, "after_pass", item.name, gm)


def _fill_in_values(gm: fx.GraphModule, mode: Any) -> None:
    """Hand-written passes seldom set meta["val"] on the nodes that they add, and later passes read it."""
    for node in gm.graph.nodes:
        if "val" not in node.meta and node.users and mode:
            if node.op == "get_attr" and hasattr(stored := graphs.attribute_of(node), "stride"):
                node.meta["val"] = graphs.fake_like(stored, mode)
            elif node.op == "call_function" and not isinstance(node.target, graphs.HigherOrderOperator):
                node.meta["val"] = fake_result(node.target, node.args, node.kwargs, mode)
