"""Edits that no pass owns. Their step is named after the function that made them, where that is plain to see."""

import itertools
from types import CodeType

from torch import fx

from fxlab.graph._torch import passes, watching
from fxlab.recording.calls import callers
from fxlab.recording.graphs import LiveGraph
from fxlab.recording.recorder import Recorder
from fxlab.trace.records import BETWEEN_PASSES

# Assigning to a node's `args` or `target` calls nothing that is cheap to hook, but a pass ends with one of these.
_ENDINGS = (fx.GraphModule.recompile, passes.LAZY_RECOMPILE, fx.Graph.lint, fx.Graph.eliminate_dead_code)
_EDITS = (fx.Graph.call_function, fx.Graph.call_method, fx.Graph.call_module, fx.Graph.erase_node)
Holder = fx.Graph | fx.GraphModule | type  # each module has a class of its own, on which a lazy one recompiles
_FRAMES_SEARCHED = 14
_MOST_STEPS = 64  # for one graph, as each takes a look at all of it


class _Authors:
    """Notes which function is editing each graph, and writes a step when it ends or another takes over."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._editing: dict[LiveGraph, CodeType | None] = {}

    def edit(self, inner: watching.Inner, graph: fx.Graph, /, *args: object, **kwargs: object) -> object:
        if live := self._unowned(graph):
            author = _author(graph)
            if self._editing.setdefault(live, author) is not author:
                live.catch_up(self.name(live))
                self._editing[live] = author
        return inner(graph, *args, **kwargs)

    def end(self, inner: watching.Inner, holder: Holder, /, *args: object, **kwargs: object) -> object:
        # Whoever gets here first may only be tidying up after a function that assigned to some nodes.
        live = self._unowned(holder)
        is_authors_end = live and self._editing.get(live) is _author(live.gm.graph)
        result = inner(holder, *args, **kwargs)
        if live and is_authors_end:
            live.catch_up(self.name(live))
        return result

    def name(self, live: LiveGraph) -> str:
        author = self._editing.pop(live, None)
        if author is None:
            return BETWEEN_PASSES
        state = live.history.state
        old_nodes = (node for node in live.gm.graph.nodes if node.name in state.snapshot.by_name)
        assigned = any(state.snapshot.by_name[node.name].target != state.record_of(node).target for node in old_nodes)
        return BETWEEN_PASSES if assigned else author.co_name  # anybody may have assigned that

    def _unowned(self, holder: Holder) -> LiveGraph | None:
        if isinstance(holder, type):
            live = next((live for live in self._editing if type(live.gm) is holder), None)
        else:
            live = self._recorder.graphs.known(holder)
        if live is None or self._recorder.innermost():
            return None
        return live if sum(not step.switchable for step in live.history.steps) < _MOST_STEPS else None


def start(recorder: Recorder, watch: watching.Watch) -> None:
    authors = _Authors(recorder)
    recorder.author_of_change = authors.name
    for function in _EDITS:
        watch.hook(function, authors.edit)
    for ending in _ENDINGS:
        watch.hook(ending, authors.end)


def _author(graph: fx.Graph) -> CodeType | None:
    """The innermost function, other than torch.fx's own, that was given this graph or its module."""
    for frame in itertools.islice(callers(), _FRAMES_SEARCHED):
        code = frame.f_code
        arguments = (frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount])
        is_given = any(value is graph or value is graph.owning_module for value in arguments)
        if is_given and not code.co_name.startswith("<"):
            return code
    return None
