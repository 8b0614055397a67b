"""Passes that are objects: a `PassBase`, a `CustomGraphPass` or a `Transformer`. The class names the step."""

import pkgutil

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase

from fxlab.graph._torch import passes, watching
from fxlab.recording.calls import hook_subclass_calls, making_steps, run_as_step, unchanged, unchanged_result
from fxlab.recording.recorder import Recorder


def start(recorder: Recorder, watch: watching.Watch) -> None:
    hook_subclass_calls(watch, PassBase, making_steps(recorder, PassBase, unchanged_result))
    for base in map(pkgutil.resolve_name, passes.CUSTOM_GRAPH_PASSES):
        hook_subclass_calls(watch, base, making_steps(recorder, base, lambda _: None))


def watch_transformers(recorder: Recorder, watch: watching.Watch) -> None:
    """Outside any pass, each `transform()` is a step."""

    def transform(inner: watching.Inner, transformer: fx.Transformer) -> object:
        # Dynamo and Inductor copy graphs with theirs. Inside a pass, it is that pass's way of making its change.
        if type(transformer).__module__.startswith("torch._") or recorder.innermost():
            return inner(transformer)
        return run_as_step(recorder, transformer, lambda _: inner(transformer), (transformer.module,), {}, unchanged)

    watch.hook(fx.Transformer.transform, transform)
