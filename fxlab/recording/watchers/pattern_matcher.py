"""Inductor's `PatternMatcherPass`: each guard's verdict, and what each handler did to the graph."""

import contextlib
import copy
import functools
from collections import UserDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import fx

from fxlab.graph._torch.matcher import Match, PatternEntry, PatternMatcherPass, entries_of, ignored_keywords
from fxlab.graph._torch.watching import Watch
from fxlab.graph.describe import argument_text
from fxlab.graph.edit import Edit
from fxlab.graph.history import Event, Outcome, Sweep
from fxlab.graph.names import Identity, Refusal, identify, info_of, original, set_info, verdict_of
from fxlab.recording.calls import module_in
from fxlab.recording.recorder import OpenStep, Recorder

Identified = tuple[Identity, PatternEntry]


def start(recorder: Recorder, watch: Watch) -> None:
    identities: dict[int, Identified] = {}  # by the entry's id, which holding the entry keeps unique

    def identified(entry: PatternEntry) -> Identified:
        entry = original(entry)
        return identities.get(id(entry)) or identities.setdefault(id(entry), (identify(entry), entry))

    def apply(inner: Callable[..., int], patterns: PatternMatcherPass, gm: fx.GraphModule | fx.Graph) -> int:
        module, name = module_in(gm), patterns.pass_name or ""
        if module is None or not (patterns.patterns or name) or not recorder.is_users_graph(module):
            return inner(patterns, gm)

        def reporting(entry: PatternEntry) -> PatternEntry | None:
            reporter = _Reporter(*identified(entry), step, sweep, recorder.most_rewrites)
            return None if id(reporter.entry) in sweep.off else reporter.copy_of(entry, watch)

        with _step_for(recorder, patterns, module) as step:
            off = bool(name) and name != step.name and recorder.is_off("pass", name, (), step.stage)
            with recorder.sweep(step, list(map(identified, entries_of(patterns.patterns))), name, off) as sweep:
                # The pass itself stays as it is, since another thread may be applying it too.
                watched = copy.copy(patterns)
                vars(watched)["patterns"] = WatchedEntries(patterns.patterns, reporting, watch)
                return inner(watched, gm)

    watch.hook(PatternMatcherPass.apply, apply)


def _step_for(
    recorder: Recorder, patterns: PatternMatcherPass, gm: fx.GraphModule
) -> contextlib.AbstractContextManager[OpenStep]:
    """The step of the enclosing pass, or a new one if the matcher has a name of its own."""
    outer = recorder.innermost(gm)
    if outer and (patterns.pass_name in (None, outer.name) or outer.owner is patterns or recorder.stage):
        return contextlib.nullcontext(outer)
    return recorder.step(gm, patterns.pass_name or "pattern_matcher", stage=patterns.subsystem or "")


class WatchedEntries(UserDict[object, list[PatternEntry]]):
    """Stands in for a pass's table of entries. It looks each key up anew, as a handler may register another pattern."""

    def __init__(self, table: object, stand_in: Callable[[PatternEntry], PatternEntry | None], watch: Watch) -> None:
        self.data = cast(dict[object, list[PatternEntry]], table)
        self._stand_in, self._get = stand_in, watch.guarded(self._stand_ins)
        self._made: dict[int, PatternEntry | None] = {}

    def __getitem__(self, key: object) -> list[PatternEntry]:
        return self._get(self.data.__getitem__, key)

    def _stand_ins(self, get: Callable[[object], list[PatternEntry]], key: object) -> list[PatternEntry]:
        entries, made = get(key), self._made
        made |= {id(entry): self._stand_in(entry) for entry in entries if id(entry) not in made}
        return [stand_in for entry in entries if (stand_in := made[id(entry)])]


@dataclass
class _Reporter:
    """Tells a sweep what one entry's guard and handler do."""

    identity: Identity
    entry: PatternEntry  # the original, also where another recorder has handed on its copy
    step: OpenStep
    sweep: Sweep
    most_rewrites: int | None

    def copy_of(self, entry: PatternEntry, watch: Watch) -> PatternEntry:
        watched = copy.copy(entry)
        for name, around in (("extra_check", self._check), ("apply", self._apply)):
            vars(watched)[name] = functools.partial(watch.guarded(around), getattr(entry, name))
        set_info(watched, replace(info_of(entry), copy_of=self.entry))
        return watched

    def _check(self, check: Callable[[Match], object], match: Match) -> object:
        if self.most_rewrites is not None and len(self.sweep.rewrites) >= self.most_rewrites:
            return False
        with self._naming_failure(match, root := _root(match)):
            verdict = check(match)
        # A symbolic verdict is left for the matcher to decide: asking would add a guard.
        if isinstance(verdict, torch.SymBool) or not verdict:
            self._note(match, root, "refused", verdict_of(match).refusal)
        return verdict

    def _apply(self, apply: Callable[..., None], match: Match, graph: fx.Graph, node: fx.Node) -> None:
        name = self.identity.name
        warning = "" if info_of(self.entry).checks_keywords else _keyword_warning(name, match)
        edit = Edit(self.sweep.state, match.nodes)
        with edit.watching(graph), self._naming_failure(match, node):
            apply(match, graph, node)
        rewrite = edit.rewrite(name, self.identity.source, len(self.step.rounds) + 1)
        if rewrite is None:
            return self._note(match, node, "declined")
        self.sweep.rewrites.append(replace(rewrite, warning=warning))
        names = frozenset((*rewrite.matched, *(record.name for record in rewrite.removed)))
        self.sweep.events.append(Event(name, self.entry, node.name, names, "rewrote", None, warning))

    def _note(self, match: Match, root: fx.Node, outcome: Outcome, refusal: Refusal | None = None) -> None:
        names = frozenset(node.name for node in match.nodes)
        self.sweep.events.append(Event(self.identity.name, self.entry, root.name, names, outcome, refusal))

    @contextlib.contextmanager
    def _naming_failure(self, match: Match, root: fx.Node) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._note(match, root, "raised")
            where = self.sweep.state.record_of(root).where
            place = f"the pattern {self.identity.name}, at {root.name}{f' ({where})' if where else ''}"
            self.step.failed_in = f"In {place}: "
            error.add_note(f"fxlab: this was raised in {place}.")
            raise


def _root(match: Match) -> fx.Node:
    first = match.ctx.outputs[0]
    root = match.ctx.pattern_to_node.get(first) if first else None
    return root or match.nodes[-1]


def _keyword_warning(pattern: str, match: Match) -> str:
    if not (ignored := next(iter(ignored_keywords(match)), None)):
        return ""
    node, keyword = ignored
    return (
        f"{pattern} rewrote {node.name}, which has {keyword}={argument_text(node.kwargs[keyword])}. "
        f"The pattern has no {keyword}, and the matcher ignores such keywords, so the result may be wrong."
    )
