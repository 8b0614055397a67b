"""The recorder: one hook on torch's `GraphTransformObserver`, through which every pass is seen."""

import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from fxlab._torch import dynamo, inductor
from fxlab._torch.hooks import wrapped
from fxlab._torch.matcher import APPLY_CODE, PatternEntry, PatternMatcherPass, entries_of
from fxlab.errors import brief
from fxlab.evidence.entries import identify, original
from fxlab.evidence.history import History, Moment, Sweep
from fxlab.evidence.names import Identity, selects
from fxlab.graph.state import GraphState
from fxlab.recording.watchers.pattern_matcher import WatchedPatterns
from fxlab.recording.graphs import Track, Tracks
from fxlab.trace.paths import without_paths
from fxlab.trace.records import CAPTURE, Rewrite, Step

_OWN_FRAMES = ("fxlab.recording", "fxlab._torch.hooks")


@dataclass
class _OpenPass:
    track: Track
    name: str
    stage: str
    off: bool
    before: GraphState
    started: float = field(default_factory=time.perf_counter)
    rewrites: list[Rewrite] = field(default_factory=list)
    matched: Counter[str] = field(default_factory=Counter)
    rounds: list[int] = field(default_factory=list)
    split: bool = False  # passes of its own ran inside it


class Recorder:
    """Writes a `History` for each graph that a pass runs on, and leaves out what is switched off.

    `disable` holds selectors, as users write them. `patterns_off` and `passes_off` hold exact names.
    """

    def __init__(
        self,
        disable: Iterable[str] = (),
        *,
        patterns_off: frozenset[str] = frozenset(),
        passes_off: frozenset[str] = frozenset(),
        stage: str = "",
        most_rewrites: int | None = None,
    ) -> None:
        self._patterns_off, self._passes_off = patterns_off, passes_off
        self.tracks = Tracks()
        self.unused = dict.fromkeys(disable)
        self.pass_names: set[str] = set()
        self._disable, self._stage, self._most_rewrites = tuple(self.unused), stage, most_rewrites
        self._identities: dict[int, tuple[Identity, PatternEntry]] = {}
        self._open: list[_OpenPass] = []
        self._on_exit: dict[int, contextlib.ExitStack] = {}
        self._error = ""

    @contextlib.contextmanager
    def watching_passes(self, this_thread_only: bool = False) -> Iterator[None]:
        thread = threading.get_ident()

        def enter(inner: Callable[..., Any], observer: GraphTransformObserver) -> Any:
            if not this_thread_only or threading.get_ident() == thread:
                self._enter(observer)
            return inner(observer)

        with (
            wrapped(GraphTransformObserver, "__enter__", enter),
            wrapped(GraphTransformObserver, "__exit__", self._exit),
            wrapped(GraphTransformObserver, "_check_disable_pass", self._is_skipped),
        ):
            yield

    @contextlib.contextmanager
    def watching_compiles(self) -> Iterator[None]:
        """Watch passes, Dynamo's captures too, and keep the graph caches out of it."""
        cache, check, bypass = inductor.cache_gate()

        def refuse(*_: Any, **__: Any) -> None:
            raise bypass("fxlab is recording")

        with (
            self.watching_passes(),
            wrapped(dynamo.OutputGraph, "call_user_compiler", self._around_backend),
            wrapped(cache, check, refuse),
            inductor.graph_caches_bypassed(),
        ):
            yield

    def finish(self) -> list[History]:
        for track in self.tracks.all:
            track.catch_up()
            if not track.history.steps:
                graph = track.history.state.snapshot
                track.history.steps.append(Step(track.history.label, "dynamo", CAPTURE, graph, graph))
        return [track.history for track in self.tracks.all]

    def _around_backend(self, inner: Callable[..., Any], owner: Any, gm: fx.GraphModule, inputs: Any) -> Any:
        with self.capturing(gm, inputs):
            return inner(owner, gm, inputs)

    @contextlib.contextmanager
    def capturing(self, gm: fx.GraphModule, inputs: Any) -> Iterator[None]:
        """Around a backend's work on a graph from Dynamo."""
        track = self.tracks.captured(gm, dynamo.origin_of(gm, inputs))
        try:
            yield
        except dynamo.RestartAnalysis:
            self.tracks.abandon(track)
            raise

    def _is_off(self, names: Iterable[str], stage: str) -> bool:
        hits = [selector for selector in self._disable if selects(selector, names, stage)]
        for selector in hits:
            self.unused.pop(selector, None)
        return bool(hits)

    def _is_skipped(self, inner: Callable[..., bool], observer: GraphTransformObserver) -> bool:
        return (id(observer) in self._on_exit and self._open[-1].off) or inner(observer)

    def _enter(self, observer: GraphTransformObserver) -> None:
        frames = list(dynamo.stack())
        functions = [frame.f_code.co_name for frame in frames]
        gm = observer.gm
        if not isinstance(gm, fx.GraphModule) or (not self.tracks.known(gm) and inductor.in_pattern_trace(functions)):
            return
        # The pass is found on the stack, as `patterns.apply` may have been bound before the hooks went in.
        caller = next(frame for frame in frames if not frame.f_globals.get("__name__", "").startswith(_OWN_FRAMES))
        patterns = caller.f_locals["self"] if caller.f_code is APPLY_CODE else None
        outer = self._open[-1] if self._open and self._open[-1].track.gm is gm else None
        stage = self._stage or inductor.stage_in(functions) or observer.subsystem or (outer and outer.stage) or "custom"
        self.pass_names.add(observer.passname)
        off = self._is_off({observer.passname}, stage) or observer.passname in self._passes_off
        with contextlib.ExitStack() as on_exit:
            # The matcher's own observer adds nothing to the name of a pass around it.
            if patterns is None or outer is None:
                if outer:
                    self._write(outer, only_if_eventful=True)
                    outer.split = True
                track = self.tracks.find(gm, stage, functions, nested=bool(self._open))
                self._open.append(_OpenPass(track, observer.passname, stage, off, track.history.state))
                on_exit.callback(self._close, outer)
            if patterns is not None:
                on_exit.enter_context(self._sweeping(patterns, self._open[-1], off))
            self._on_exit[id(observer)] = on_exit.pop_all()

    def _exit(self, inner: Callable[..., Any], observer: GraphTransformObserver, *raised: Any) -> Any:
        try:
            return inner(observer, *raised)
        finally:
            if on_exit := self._on_exit.pop(id(observer), None):
                self._error = without_paths(brief(raised[1])) if raised[1] else ""
                on_exit.close()
                self._error = ""

    def _close(self, outer: _OpenPass | None) -> None:
        current = self._open.pop()
        graph = current.track.gm.graph
        # The body of `with GraphTransformObserver(...)` cannot be skipped, so what it did is undone.
        if current.off and current.before.refreshed(graph).snapshot is not current.before.snapshot:
            current.before.restore(graph)
        self._write(current, only_if_eventful=current.split and not self._error)
        if outer:
            outer.before, outer.started = current.track.history.state, time.perf_counter()

    def _write(self, current: _OpenPass, only_if_eventful: bool) -> None:
        seconds = time.perf_counter() - current.started
        before, after = current.before.snapshot, current.track.advance(current.name).snapshot
        if not only_if_eventful or after is not before or current.rounds:
            history = current.track.history
            history.steps.append(
                Step(
                    history.label,
                    current.stage,
                    current.name,
                    before,
                    after,
                    tuple(current.rewrites),
                    seconds,
                    tuple(current.matched.items()),
                    tuple(current.rounds),
                    current.off,
                    self._error,
                )
            )
        current.rewrites, current.matched, current.rounds = [], Counter(), []

    @contextlib.contextmanager
    def _sweeping(self, patterns: PatternMatcherPass, current: _OpenPass, off: bool) -> Iterator[None]:
        table, history = patterns.patterns, current.track.history
        entries = [self._identified(original(entry)) for entry in entries_of(table)]
        sweep = Sweep(current.name, current.stage, current.track.advance(current.name), entries)
        for identity, entry in entries:
            selected = self._disable and self._is_off(identity.aliases, current.stage)
            if selected or off or current.off or identity.name in self._patterns_off:
                sweep.off.add(id(entry))
        history.sweeps.append(sweep)

        def may_rewrite() -> bool:
            return self._most_rewrites is None or len(current.rewrites) + len(watched.rewrites) < self._most_rewrites

        watched = patterns.patterns = WatchedPatterns(table, sweep, len(current.rounds) + 1, may_rewrite)
        try:
            yield
        finally:
            watched.hand_back()
            patterns.patterns = table
            current.rewrites += watched.rewrites
            current.rounds.append(len(watched.rewrites))
            current.matched.update(dict.fromkeys((identity.name for identity, _ in entries), 0))
            current.matched.update(event.pattern for event in sweep.events if event.outcome in ("rewrote", "declined"))
            if watched.rewrites:
                state = history.state.refreshed(current.track.gm.graph)
                history.moments.append(Moment(current.name, state, tuple(sweep.events)))

    def _identified(self, entry: PatternEntry) -> tuple[Identity, PatternEntry]:
        if id(entry) not in self._identities:
            self._identities[id(entry)] = (identify(entry), entry)
        return self._identities[id(entry)]

    def known_names(self) -> Iterable[str]:
        return itertools.chain(self.pass_names, (identity.name for identity, _ in self._identities.values()))
