"""The list of watchers. A new kind of pass manager gets a file beside this one, and a line here."""

import contextlib
from collections.abc import Iterator

from fxlab.recording.recorder import Recorder
from fxlab.recording.watchers import (
    dynamo,
    export,
    fx_transformer,
    observer,
    pass_classes,
    pass_managers,
    pattern_matcher,
    plain_edits,
    quantization,
    scheduler,
    subgraph_matcher,
)

_WATCHERS = (
    *(dynamo, observer, pattern_matcher, subgraph_matcher, pass_classes, pass_managers),
    *(fx_transformer, export, quantization, plain_edits, scheduler),
)


@contextlib.contextmanager
def watching(recorder: Recorder) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for watcher in _WATCHERS:
            hooks.enter_context(watcher.watching(recorder))
        yield
