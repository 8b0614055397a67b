"""Watching one `PatternMatcherPass.apply`: each guard's verdict, and what each handler did to the graph."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from fxlab._torch.matcher import Match, PatternEntry, ignored_keywords
from fxlab.evidence.entries import info_of, original, set_info, verdict_of
from fxlab.evidence.history import Event, Sweep
from fxlab.evidence.names import Identity
from fxlab.graph.describe import argument_text
from fxlab.graph.edit import Edit
from fxlab.trace.records import Rewrite


class WatchedPatterns(defaultdict[Any, list[PatternEntry]]):
    """Stands in for a pass's table of entries, and hands the matcher copies of them that report back."""

    def __init__(
        self, patterns: dict[Any, list[PatternEntry]], sweep: Sweep, round_: int, may_rewrite: Callable[[], bool]
    ) -> None:
        super().__init__(list, patterns)
        self.rewrites: list[Rewrite] = []
        self._sweep, self._round, self._may_rewrite = sweep, round_, may_rewrite
        self._identities = {id(entry): identity for identity, entry in sweep.entries}
        self._source = patterns
        self._watched: dict[Any, list[PatternEntry]] = {}

    def __getitem__(self, key: Any) -> list[PatternEntry]:
        if key not in self._watched:
            entries = self._source[key]  # which another recorder may be watching too
            self._watched[key] = [self._watch(e) for e in entries if id(original(e)) not in self._sweep.off]
        return self._watched[key]

    def hand_back(self) -> None:
        """Give the pass the entries that its handlers registered during this sweep."""
        for key, watched in self._watched.items():
            known = {id(original(entry)) for entry in self._source[key]}
            for index, entry in enumerate(watched):
                if id(original(entry)) not in known:
                    self._source[key].insert(0 if index == 0 else len(self._source[key]), entry)

    def _watch(self, entry: PatternEntry) -> PatternEntry:
        identity = self._identities.get(id(original(entry)))
        if identity is None:  # registered by a handler, during this sweep
            return entry

        def note(match: Match, root: str, outcome: str, **details: Any) -> None:
            names = frozenset(node.name for node in match.nodes)
            self._sweep.events.append(Event(identity.name, original(entry), root, names, outcome, **details))

        def check(match: Match) -> Any:
            if not self._may_rewrite():
                return False
            try:
                verdict = entry.extra_check(match)
            except Exception:
                note(match, _root(match), "raised")
                raise
            # A symbolic verdict is left for the matcher to decide: asking would add a guard.
            if type(verdict).__name__ == "SymBool" or not verdict:
                note(match, _root(match), "refused", refusal=verdict_of(match).refusal)
            return verdict

        def apply(match: Match, graph: fx.Graph, node: fx.Node) -> None:
            warning = "" if info_of(entry).checks_keywords else _warning(identity, match)
            edit = Edit(self._sweep.state, match.nodes)
            try:
                edit.watch(graph, lambda: entry.apply(match, graph, node))
            except Exception:
                note(match, node.name, "raised")
                raise
            rewrite = edit.rewrite(identity.name, identity.source, self._round)
            if rewrite is None:
                return note(match, node.name, "declined")
            self.rewrites.append(rewrite)
            names = frozenset((*rewrite.matched, *(record.name for record in rewrite.removed)))
            self._sweep.events.append(Event(identity.name, original(entry), node.name, names, "rewrote", None, warning))

        watched = copy.copy(entry)
        vars(watched).update(extra_check=check, apply=apply)
        set_info(watched, replace(info_of(entry), copy_of=original(entry)))
        return watched


def _root(match: Match) -> str:
    first = match.ctx.outputs[0]
    return str((match.ctx.pattern_to_node.get(first) or match.nodes[-1]).name)


def _warning(identity: Identity, match: Match) -> str:
    for node, keyword in ignored_keywords(match):
        return (
            f"{identity.name} rewrote {node.name}, which has {keyword}={argument_text(node.kwargs[keyword])}. "
            f"The pattern has no {keyword}, and the matcher ignores such keywords, so the result may be wrong."
        )
    return ""
