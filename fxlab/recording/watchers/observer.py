"""torch's `GraphTransformObserver`, under which Inductor and the backends modelled on it run each pass."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from fxlab.check.saved import undoing_writes
from fxlab.graph._torch import passes, watching
from fxlab.graph._torch.matcher import PatternMatcherPass
from fxlab.recording.calls import module_in
from fxlab.recording.recorder import OpenStep, Recorder


def start(recorder: Recorder, watch: watching.Watch) -> None:
    running: dict[GraphTransformObserver, tuple[OpenStep, contextlib.ExitStack]] = {}
    can_skip = weakref.WeakSet[GraphTransformObserver]()  # those that are given their pass as a function

    def enter(inner: watching.Inner, observer: GraphTransformObserver) -> object:
        if _is_step(recorder, observer):
            gm, block = observer.gm, contextlib.ExitStack()
            step = block.enter_context(recorder.step(gm, observer.passname, stage=observer.subsystem or ""))
            running[observer] = step, block
            if step.off and observer not in can_skip:  # its body runs, and the step undoes only the graph
                block.enter_context(undoing_writes([*recorder.inputs, *gm.parameters(), *gm.buffers()]))
        return inner(observer)

    def leave(inner: watching.Inner, observer: GraphTransformObserver, *raised: Any) -> object:
        try:
            return inner(observer, *raised)
        finally:
            if observer in running:
                running.pop(observer)[1].__exit__(*raised)

    def skips(inner: Callable[..., bool], observer: GraphTransformObserver) -> bool:
        return (observer in running and running[observer][0].off) or inner(observer)

    def apply(inner: watching.Inner, observer: GraphTransformObserver, pass_fn: Callable[..., object]) -> object:
        def run(call: Callable[..., object], graph: fx.GraphModule | fx.Graph) -> object:
            step = running[observer][0] if observer in running else None
            # Inductor runs its own matchers under names of its own. In a user's hook, the matcher's name says more.
            matcher = getattr(pass_fn, "__self__", None)
            if step and isinstance(matcher, PatternMatcherPass) and "custom" not in step.name:
                step.owner = matcher
            result = call(graph)
            if step and (returned := module_in(result)) is not None:
                recorder.graphs.move(step.graph, returned)
            return result

        can_skip.add(observer)
        return inner(observer, functools.partial(watch.guarded(run), pass_fn))

    def end_open_steps() -> None:  # if this watcher drops out in the middle of a pass
        while running:
            running.popitem()[1][1].close()

    watch.hook(GraphTransformObserver.__enter__, enter)
    watch.hook(GraphTransformObserver.__exit__, leave)
    watch.hook(passes.OBSERVER_SKIPS, skips)
    watch.hook(GraphTransformObserver.apply_gm_pass, apply)
    watch.hook(GraphTransformObserver.apply_graph_pass, apply)
    watch.blocks.callback(end_open_steps)


def _is_step(recorder: Recorder, observer: GraphTransformObserver) -> bool:
    if not isinstance(observer.gm, fx.GraphModule) or not recorder.is_users_graph(observer.gm):
        return False
    outer = recorder.innermost(observer.gm)
    return not (outer and outer.sweeping)  # a matcher enters an observer of its own
