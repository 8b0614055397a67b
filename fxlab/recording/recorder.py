"""The recorder. Each watcher tells it one thing, through `step`: this pass is running on this graph."""

import contextlib
import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from fxlab.errors import brief, warn
from fxlab.graph._torch import config, inductor
from fxlab.graph._torch.matcher import PatternEntry
from fxlab.graph._torch.watching import Watch, warn_if_untested, watching
from fxlab.graph.history import GraphState, History, Moment, Sweep
from fxlab.graph.names import Identity, selects
from fxlab.recording.graphs import LiveGraph, LiveGraphs
from fxlab.trace.paths import without_paths
from fxlab.trace.records import BETWEEN_PASSES, CAPTURE, Rewrite, Snapshot, Step, SwitchKind

_lab_is_compiling = ContextVar("fxlab_lab_is_compiling", default=False)


@dataclass(eq=False)
class OpenStep:
    """A pass that is running. With passes inside it, it becomes several steps: one for each stretch between them."""

    graph: LiveGraph
    name: str
    stage: str
    off: bool
    within: tuple[str, ...]
    owner: object  # what is running, so that one call which two watchers see is one step
    switchable: bool
    before: GraphState
    started: float = field(default_factory=time.perf_counter)
    rewrites: list[Rewrite] = field(default_factory=list)
    matched: Counter[str] = field(default_factory=Counter)
    rounds: list[int] = field(default_factory=list)
    sweeping: bool = False  # a matcher is at work
    failed_in: str = ""  # the pattern and site, if a guard or a handler raised

    def undo_if_off(self) -> None:
        """The body of `with GraphTransformObserver(...)` cannot be skipped, so what it did is undone."""
        graph = self.graph.gm.graph
        if self.off and self.before.refreshed(graph).snapshot is not self.before.snapshot:
            self.before.restore(graph)

    def write(self, error: str = "", only_if_eventful: bool = False) -> None:
        """Add to the history what the pass has done since it started, or since the last pass inside it."""
        seconds = time.perf_counter() - self.started
        before, after = self.before.snapshot, self.graph.advance(self.name).snapshot
        if not only_if_eventful or after is not before or self.rounds:
            self.graph.write(
                Step(
                    self.graph.history.label,
                    self.stage,
                    self.name,
                    before,
                    after,
                    rewrites=tuple(self.rewrites),
                    seconds=seconds,
                    matched=tuple(self.matched.items()),
                    rounds=tuple(self.rounds),
                    skipped=self.off,
                    error=error,
                    within=self.within,
                    switchable=self.switchable,
                )
            )
        self.rewrites, self.matched, self.rounds = [], Counter(), []


class Selectors:
    """The names and globs in `disable=`. `unused` keeps those that have selected nothing yet."""

    def __init__(self, selectors: Iterable[str]) -> None:
        self.unused = dict.fromkeys(selectors)
        self.names_seen: set[str] = set()
        self._selectors = tuple(self.unused)

    def disable(self, name: str, aliases: Collection[str], stage: str) -> bool:
        self.names_seen.add(name)
        hits = [selector for selector in self._selectors if selects(selector, {name, *aliases}, stage)]
        for selector in hits:
            self.unused.pop(selector, None)
        return bool(hits) and not _lab_is_compiling.get()


@contextlib.contextmanager
def only_lab_switches() -> Iterator[None]:
    """Ignore any `record(disable=...)` round this block, since a lab caches its graphs by its own switches alone."""
    token = _lab_is_compiling.set(True)
    try:
        yield
    finally:
        _lab_is_compiling.reset(token)


class _OpenSteps(threading.local):
    def __init__(self) -> None:
        self.steps: list[OpenStep] = []


class Recorder:
    """Writes a `History` for each graph that a pass runs on. It leaves out what is `off`, or what `selectors` disable.

    With a `stage`, it records fxlab's own pipeline. `most_rewrites` stops each pass after so many, to find a wrong one.
    """

    def __init__(
        self,
        off: Collection[tuple[SwitchKind, str]] = (),
        *,
        selectors: Selectors | None = None,
        stage: str = "",
        most_rewrites: int | None = None,
    ) -> None:
        warn_if_untested(str(torch.__version__))
        self._off, self._selectors, self.stage, self.most_rewrites = off, selectors, stage, most_rewrites
        self.graphs = LiveGraphs()
        self.finished = False
        self.inputs: Sequence[object] = ()  # the real ones, while a backend works on a graph
        self.unseen: dict[str, str] = {}  # for each watcher that dropped out, what it missed and why
        self.author_of_change: Callable[[LiveGraph], str] = lambda _: BETWEEN_PASSES
        self._open = _OpenSteps()
        self._blamed: BaseException | None = None

    @contextlib.contextmanager
    def watching(self, watchers: Mapping[str, "Watcher"], all_threads: bool = False) -> Iterator[None]:
        """Run the watchers, keyed by what each sees, for the length of the block."""
        bound = {what: functools.partial(watcher, self) for what, watcher in watchers.items()}
        with watching(bound, self.unseen, None if all_threads else threading.get_ident(), self._note_failure):
            try:
                yield
            finally:
                self._tell_histories()

    def is_off(self, kind: SwitchKind, name: str, aliases: Collection[str], stage: str) -> bool:
        return (kind, name) in self._off or bool(self._selectors and self._selectors.disable(name, aliases, stage))

    def innermost(self, gm: fx.GraphModule | None = None) -> OpenStep | None:
        """The step that this thread opened last. With `gm`, only if it runs on that."""
        last = self._open.steps[-1] if self._open.steps else None
        return last if last and (gm is None or last.graph is self.graphs.known(gm)) else None

    def is_users_graph(self, gm: fx.GraphModule) -> bool:
        return bool(self.graphs.known(gm)) or not inductor.whereabouts().in_pattern

    def meet(self, gm: fx.GraphModule, stage: str = "") -> LiveGraph:
        """Find or start the history of `gm`, and record as a step any change that was made outside a pass."""
        place, known = inductor.whereabouts(), self.graphs.known(gm)
        stage = self.stage or place.stage or stage or "custom"
        if known and known.gm.graph is gm.graph:
            known.stage = stage
        graph = self.graphs.find(gm, stage, place.in_subgraph or bool(self._open.steps))
        graph.catch_up(self.author_of_change(graph))
        if place.stage and not graph.met_inductor:
            graph.history.settings, graph.met_inductor = config.changed_settings(), True
        return graph

    @contextlib.contextmanager
    def step(
        self,
        gm: fx.GraphModule,
        name: str,
        *,
        stage: str = "",
        aliases: Collection[str] = (),
        owner: object = None,
        switchable: bool = True,
    ) -> Iterator[OpenStep]:
        """Say that the pass `name` runs on `gm` in this block. If the step is `off`, do not run the pass."""
        parent = self.innermost()
        outer = next((step for step in reversed(self._open.steps) if step.graph is self.graphs.known(gm)), None)
        if outer:
            outer.write(only_if_eventful=True)
        graph = self.meet(gm, stage or (parent.stage if parent else ""))
        off = (switchable and self.is_off("pass", name, aliases, graph.stage)) or bool(outer and outer.off)
        if aliases:
            graph.history.pass_aliases.setdefault(name, set()).update(aliases)
        within = (*outer.within, outer.name) if outer else ()
        step = OpenStep(graph, name, graph.stage, off, within, owner, switchable, graph.history.state)
        open_steps = self._open.steps  # a watcher that drops out ends its steps at once, from any thread
        open_steps.append(step)
        error = ""
        try:
            yield step
        except BaseException as raised:
            if raised is not self._blamed:  # the passes round a failed one only hand its error on
                error = without_paths(f"{step.failed_in}{brief(raised)}")
            self._blamed = raised
            raise
        finally:
            open_steps.remove(step)
            step.undo_if_off()
            step.write(error)
            if outer:
                outer.before, outer.started = graph.history.state, time.perf_counter()

    @contextlib.contextmanager
    def sweep(
        self, step: OpenStep, entries: list[tuple[Identity, PatternEntry]], matcher: str = "", all_off: bool = False
    ) -> Iterator[Sweep]:
        """Say that a matcher searches the step's graph in this block. Its watcher adds the events and rewrites."""
        history, state = step.graph.history, step.graph.advance(step.name)
        sweep = Sweep(step.name, step.stage, state, entries, passes=(*step.within, step.name, matcher))
        for identity, entry in entries:
            if self.is_off("pattern", identity.name, identity.aliases, step.stage) or all_off or step.off:
                sweep.off.add(id(entry))
        history.sweeps.append(sweep)
        was_sweeping, step.sweeping = step.sweeping, True
        try:
            yield sweep
        finally:
            step.sweeping = was_sweeping
            step.rewrites += sweep.rewrites
            step.rounds.append(len(sweep.rewrites))
            step.matched.update(dict.fromkeys((identity.name for identity, _ in entries), 0))
            step.matched.update(event.pattern for event in sweep.events if event.outcome not in ("refused", "raised"))
            if sweep.rewrites:
                state = history.state.refreshed(step.graph.gm.graph)
                history.moments.append(Moment(step.name, state, tuple(sweep.events)))

    def note_unseen(self, what: str) -> None:
        """For something that runs, and that no graph shows. Every answer from the trace then carries it."""
        warn(f"The trace does not show {what}.")
        for graph in self.graphs.all:
            graph.history.unseen += (what,)

    def finish(self) -> list[History]:
        self.finished, self._blamed = True, None
        for graph in self.graphs.all:
            with Watch("the edits after the last pass", self.unseen, None, self._note_failure).contained():
                graph.catch_up(self.author_of_change(graph))
            history = graph.history
            if not history.steps:
                snapshot, stage = history.state.snapshot, graph.stage or "dynamo"
                history.steps.append(Step(history.label, stage, CAPTURE, snapshot, snapshot, switchable=False))
            blame_broken_graph(history.steps)
        self._tell_histories()
        return [graph.history for graph in self.graphs.all]

    def _note_failure(self, error: Exception) -> None:
        self._tell_histories()
        if error is self._blamed:  # it was raised during a step, whose pass is not at fault
            text = without_paths(brief(error))
            for steps in (graph.history.steps for graph in self.graphs.all):
                steps[:] = [replace(step, error="") if step.error == text else step for step in steps]

    def _tell_histories(self) -> None:
        for history in (graph.history for graph in self.graphs.all):
            history.unseen = tuple(dict.fromkeys((*history.unseen, *self.unseen.values())))


Watcher = Callable[[Recorder, Watch], None]  # the `start` of a file in watchers/


def used_too_early(graph: Snapshot) -> tuple[str, str] | None:
    """The first node that reads a value which is not there yet, and that value."""
    defined = set()
    for node in graph.nodes:
        for name in node.inputs:
            if name not in defined:
                return node.name, name
        defined.add(node.name)
    return None


def rewrite_that_broke(step: Step) -> Rewrite | None:
    names = set(used_too_early(step.after) or ())
    return next((rewrite for rewrite in step.rewrites if names & {node.name for node in rewrite.added}), None)


def blame_broken_graph(steps: list[Step]) -> None:
    """If the graph ends broken, give the error to the step since which it has been.

    A graph may be out of order for a while: Inductor sorts it some passes after its patterns.
    """
    if not (fault := used_too_early(steps[-1].after)):
        return
    first = len(steps) - 1
    while first > 0 and used_too_early(steps[first].before):
        first -= 1
    failed = [index for index in range(first, len(steps)) if steps[index].error]
    if used_too_early(steps[first].before) or any(fault[1] not in steps[index].error for index in failed):
        return  # it came broken, or the compile stopped for another reason before it could be sorted
    user, value = used_too_early(steps[first].after) or fault
    rewrite = rewrite_that_broke(steps[first])
    author = f"the rewrite by {rewrite.pattern}" if rewrite else "this step"
    error = f"After {author}, {user} uses {value} before it is defined."
    for index in failed:
        error += f" That shows in {steps[index].name}: {steps[index].error}"
        steps[index] = replace(steps[index], error="")
    steps[first] = replace(steps[first], error=error)
