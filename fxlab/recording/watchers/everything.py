"""The list of watchers. A new kind of pass manager gets a file beside this one, and a line here."""

import pkgutil
from contextlib import AbstractContextManager

from fxlab.graph._torch import inductor
from fxlab.graph._torch.watching import Watch
from fxlab.recording.recorder import Recorder, Watcher


def _in_file(name: str, function: str = "start") -> Watcher:
    """The file is imported when its watcher starts, so one that this torch cannot import drops out alone."""
    return lambda recorder, watch: pkgutil.resolve_name(f"{__package__}.{name}:{function}")(recorder, watch)


def _bypass_caches(recorder: Recorder, watch: Watch) -> None:
    watch.blocks.enter_context(inductor.graph_caches_bypassed(watch.thread))


# Keyed by what each sees, in the words that the warning uses if it drops out.
PATTERNS = "the patterns of a PatternMatcherPass"
PIPELINE_WATCHERS = {
    "the passes under a GraphTransformObserver": _in_file("observer"),
    PATTERNS: _in_file("pattern_matcher"),
}
WATCHERS: dict[str, Watcher] = {
    "the graphs that a backend is given": _in_file("dynamo"),
    "the compiles that torch's caches answer": _bypass_caches,
    **PIPELINE_WATCHERS,
    "the patterns of replace_pattern and SubgraphMatcher": _in_file("subgraph_matcher"),
    "the calls of a PassBase or a CustomGraphPass": _in_file("pass_classes"),
    "the passes of a PassManager": _in_file("pass_managers"),
    "the calls of a Transformer": _in_file("pass_classes", "watch_transformers"),
    "the passes of torch.export": _in_file("export"),
    "the steps of PT2E quantisation": _in_file("quantization"),
    "the functions that edit a graph outside any pass": _in_file("plain_edits"),
    "Inductor's kernels": _in_file("scheduler"),
}


def watching(recorder: Recorder, named: Watcher, all_threads: bool = False) -> AbstractContextManager[None]:
    # The later hook runs first, and a pass manager knows best what a pass that is off must return.
    return recorder.watching({"the passes that were named": named, **WATCHERS}, all_threads)
