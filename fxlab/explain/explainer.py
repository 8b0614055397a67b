"""Explaining a live trace: choose the patterns, find their sites, and have the nearest ones diagnosed."""

import contextlib

from fxlab.errors import WrongTypeError
from fxlab.explain import circumstances, no_site, tracing
from fxlab.explain.calls import with_calls
from fxlab.explain.misses import nearest_misses
from fxlab.explain.probe import aside
from fxlab.explain.search import Pairing, Subjects, find_candidates, nearest_of_each, tried_on, worth_searching
from fxlab.graph._torch import shapes
from fxlab.graph.history import History, TrySwitch
from fxlab.trace.explanation import Explanation, Miss

_MOST_SAVED = 24
# How far past the nearest site the search goes. A family is large, so it goes on only if nothing keeps the values.
_MARGIN, _FAMILY_MARGINS = 2.6, (0.7, 1.6)


class Explainer:
    """`idle` names patterns that are known, although their pass did not run. Each answer is kept in `answers`."""

    def __init__(
        self,
        histories: list[History],
        idle: set[str],
        answers: dict[str | None, Explanation],
        try_switch: TrySwitch | None,
    ) -> None:
        self._try_switch = try_switch
        self._histories, self._idle, self._answers, self._subjects = histories, idle, answers, Subjects()

    def explain(self, name: str | None) -> Explanation:
        if name is not None and not isinstance(name, str):
            raise WrongTypeError(f"explain takes a pattern's name, not a {type(name).__name__}. Pass a string.")
        if name not in self._answers:
            with aside():
                if tried := tried_on(self._histories, name, self._subjects):
                    self._answers[name] = no_site.with_unseen_searches(self._about(tried, name or ""), self._histories)
                else:
                    self._answers[name] = no_site.never_tried(name, self._histories, self._idle)
        return self._answers[name]

    def worth_saving(self) -> list[Explanation]:
        """The nearest misses of all, the user's patterns, fxlab's that never fired, and what was asked so far."""
        identities = {i.name: i for history in self._histories for sweep in history.sweeps for i, _ in sweep.entries}
        fired = {name for history in self._histories for name in history.rewritten}
        own = [name for name, i in identities.items() if i.is_users or not (i.is_torchs or name in fired)]
        nearest = [miss.pattern for miss in self.explain(None).misses if miss.node]
        for name in list(dict.fromkeys(nearest + own))[:_MOST_SAVED]:
            self.explain(name)
        return list(self._answers.values())

    def _about(self, tried: list[Pairing], name: str) -> Explanation:
        names = {pairing.variant.identity.name for pairing in tried}
        events = [e for h in self._histories for s in h.sweeps for e in s.events if e.pattern in names]
        rewrites = [event for event in events if event.outcome == "rewrote"]
        found = sum(event.outcome == "found" for event in events)
        pairings = list(worth_searching(tried, bool(name), self._subjects))
        with contextlib.ExitStack() as stack:
            for mode in dict.fromkeys(pairing.subject.fake_mode for pairing in pairings):
                stack.enter_context(shapes.noting_assumptions(mode))  # so that no question leaves a guard behind
            misses = self._misses(pairings, name, is_family=len(names) > 1)
        misses = misses or no_site.at_wrong_level(tried, name, self._subjects)
        repairs = sorted({repair for pairing in tried for repair in pairing.repairs})
        if name and repairs and not (misses or rewrites):
            return Explanation(name, note=f"Wherever {name} came near, a repair has rewritten: {', '.join(repairs)}.")
        if name and not (misses or rewrites or found):
            misses = [no_site.absent(name, tried)]
        warnings = list(dict.fromkeys(event.warning for event in events if event.warning))
        # A pattern that lost a call matches where the model does not make that call, and may add it there.
        fired = {id(event.entry) for event in rewrites}
        for variant in {p.variant.identity.name: p.variant for p in tried if id(p.variant.entry) in fired}.values():
            if lost := tracing.lost_call(variant, None):
                warnings.append(f"{variant.identity.name} rewrote, but {lost.text}, so the result may be wrong.")
        return Explanation(name, tuple(misses), len(rewrites), tuple(warnings), found=found)

    def _misses(self, pairings: list[Pairing], name: str, is_family: bool) -> list[Miss]:
        at_other_times = list(circumstances.sites_at_other_times(pairings, bool(name), self._subjects))
        for margin in _FAMILY_MARGINS if name and is_family else (_MARGIN,):
            candidates = find_candidates(pairings, margin) if name else nearest_of_each(pairings)
            candidates = with_calls(candidates, pairings, self._subjects) + at_other_times
            misses = nearest_misses(candidates, self._histories, not name, self._try_switch)
            if not misses or any(miss.keeps_values is not False for miss in misses):
                break
        return misses
