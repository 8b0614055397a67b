"""Explaining a live trace: choose the patterns, find their sites, rank and group them, and diagnose the nearest."""

import contextlib
import difflib
import itertools
from collections.abc import Iterable
from dataclasses import replace

from torch import fx

from fxlab._torch import graphs, shapes
from fxlab._torch.hooks import unobserved
from fxlab.errors import WrongTypeError, unknown_name
from fxlab.evidence.history import History
from fxlab.evidence.names import selects
from fxlab.explain import circumstances, ops, passes, tracing
from fxlab.explain.account import miss_at
from fxlab.explain.pairings import Pairings, Subjects, has_gradients
from fxlab.explain.phrases import op_name
from fxlab.explain.search import MOST_COST, ONE_EDIT, Candidate, Pairing, find_candidates
from fxlab.explain.subject import Subject
from fxlab.explain.tree import ops_in
from fxlab.graph.describe import argument_text
from fxlab.plumbing.collector import collector_paused
from fxlab.trace.explanation import Difference, Explanation, Miss

_MOST_MISSES = 8
_MOST_DIAGNOSES = 16
_MOST_SAVED = 24
_DOUBT = {True: 0, None: 1, False: 2}  # by `keeps_values`


class Explainer:
    """`idle` names patterns that are known, although their pass did not run."""

    def __init__(self, histories: list[History], idle: Iterable[str] = ()) -> None:
        self._histories, self._idle = histories, set(idle)
        self._explained: dict[str | None, Explanation] = {}

    def explain(self, name: str | None) -> Explanation:
        if name is not None and not isinstance(name, str):
            raise WrongTypeError(f"explain takes a pattern's name, not a {type(name).__name__}. Pass a string.")
        return self._explain(name, Subjects())

    def _explain(self, name: str | None, subjects: Subjects) -> Explanation:
        if name not in self._explained:
            with (
                unobserved(),
                graphs.without_autocast(),
                collector_paused(),  # what a search makes stays in use until its end
                graphs.unset_fake_temporarily(),
                graphs.quiet_fake_errors(),
                contextlib.ExitStack() as stack,
            ):
                pairings = Pairings(self._histories, name or None, subjects)
                inquiry = _Inquiry(self._histories, name or None, pairings, stack)
                self._explained[name] = inquiry.run() if pairings.tried else self._never_tried(name)
        return self._explained[name]

    def worth_saving(self) -> list[Explanation]:
        """The nearest misses of all, the user's patterns, fxlab's that never fired, and what was asked so far."""
        identities = {i.name: i for history in self._histories for sweep in history.sweeps for i, _ in sweep.entries}
        fired = {name for history in self._histories for name in history.rewritten}
        own = [name for name, i in identities.items() if i.is_users or not (i.is_torchs or name in fired)]
        subjects = Subjects()
        nearest = [miss.pattern for miss in self._explain(None, subjects).misses if miss.node]
        for name in list(dict.fromkeys(nearest + own))[:_MOST_SAVED]:
            self._explain(name, subjects)
        return list(self._explained.values())

    def _never_tried(self, name: str | None) -> Explanation:
        if not name:
            return passes.nothing_tried(self._histories)
        if about_pass := passes.about_pass(name, self._histories):
            return about_pass
        known = {i.name for history in self._histories for sweep in history.sweeps for i, _ in sweep.entries}
        # A name that is nearly a known one is more likely misspelt.
        if not difflib.get_close_matches(name, known | self._idle) and (
            empty := passes.never_registered(name, self._histories)
        ):
            return empty
        if any(selects(name, {idle}, "") for idle in self._idle):
            reason: Difference | None = Difference("not_run", "the pass that holds it did not run", "Switch that on.")
        else:
            reason = circumstances.never_tried(name)
        if reason is None:
            raise unknown_name(
                "pattern or pass that fxlab saw", name, known | self._idle | passes.pass_names(self._histories)
            )
        return Explanation(name, (Miss(name, "not_run", (reason,), proof="no trial is possible."),))


class _Inquiry:
    """One question."""

    def __init__(
        self, histories: list[History], name: str | None, pairings: Pairings, stack: contextlib.ExitStack
    ) -> None:
        self._histories, self._name, self._pairings, self._stack = histories, name, pairings, stack
        self._modes: set[int] = set()

    def run(self) -> Explanation:
        pairings = list(self._pairings)
        for pairing in pairings:
            self._hold_sizes(pairing.subject)
        candidates = self._search(pairings)
        first = {
            (t.variant, t.history.label): t
            for t in reversed(pairings)
            if not (t.circumstance or t.subject.is_joined or t.only_refused)
        }
        for pairing in first.values():
            rewritten = pairing.history.rewritten.get(pairing.variant.identity.name, set())
            others = circumstances.exact_sites_at_other_times(pairing, self._pairings.subject)
            candidates += [other for other in others if not rewritten & {node.name for node in other.site.nodes}]
            if self._name:
                candidates += circumstances.sites_lost_before_lowering(pairing, self._pairings.subject)
        misses = self._diagnose(self._grouped(candidates)) or self._pairings.notes[:1]
        events = [e for h in self._histories for s in h.sweeps for e in s.events if e.pattern in self._pairings.names]
        rewrote = sum(event.outcome == "rewrote" for event in events)
        warnings = tuple(dict.fromkeys(event.warning for event in events if event.warning))
        found = sum(event.outcome == "found" for event in events)
        warnings += tuple(self._lost_calls({id(event.entry) for event in events if event.outcome == "rewrote"}))
        if not misses and not rewrote and not found and self._name:
            misses = [self._absent()]
        return Explanation(self._name or "", tuple(misses), rewrote, warnings, found=found)

    def _lost_calls(self, fired: set[int]) -> Iterable[str]:
        """A pattern that lost a call matches where the model does not make that call, and may add it there."""
        variants = {
            v.identity.name: v for v, _, _ in self._pairings.tried if id(v.entry) in fired and v.identity.is_users
        }
        for name, variant in variants.items():
            if lost := tracing.lost_call(variant, None):
                yield f"{name} rewrote, but {lost.text}, so the result may be wrong."

    def _search(self, pairings: list[Pairing]) -> list[Candidate]:
        if self._name:
            return find_candidates(pairings, margin=0.7 if len(self._pairings.names) > 1 else 2.6)
        # Of the hundreds of built-in patterns, only those that one edit would fix are worth the search.
        by_pattern: dict[str, list[Pairing]] = {}
        for pairing in pairings:
            identity = pairing.variant.identity
            by_pattern.setdefault(identity.name if identity.is_users else "", []).append(pairing)
        searches = (find_candidates(same, 1.0, MOST_COST if name else ONE_EDIT) for name, same in by_pattern.items())
        return [candidate for found in searches for candidate in found]

    def _hold_sizes(self, subject: Subject) -> None:
        """Questions about symbolic sizes must leave no guard behind."""
        mode = subject.fake_mode
        if id(mode) not in self._modes:
            self._modes.add(id(mode))
            self._stack.enter_context(shapes.noting_assumptions(mode))

    def _grouped(self, candidates: list[Candidate]) -> list[list[Candidate]]:
        """The nearest account of each site, with sites that miss alike together."""
        sweeps = {id(sweep): index for history in self._histories for index, sweep in enumerate(history.sweeps)}

        def rank(candidate: Candidate) -> tuple[object, ...]:
            # Of equal accounts the latest wins: in a later round, or after freezing, less stands in the way.
            pairing = candidate.pairing
            late = pairing.circumstance == "later_pass"
            return (
                candidate.site.cost + late,
                candidate.distance,
                bool(pairing.circumstance),
                candidate.event is None,
                -sweeps[id(pairing.sweep)],
            )

        claimed: dict[str, set[tuple[str, str]]] = {}
        chosen = []
        for candidate in sorted(candidates, key=rank):
            taken = claimed.setdefault(candidate.pairing.variant.identity.name, set())
            if not taken & candidate.places:
                taken |= candidate.places
                chosen.append(candidate)
        groups: dict[object, list[Candidate]] = {}
        for candidate in chosen:
            groups.setdefault(_likeness(candidate), []).append(candidate)
        for group in groups.values():
            group.sort(key=lambda c: (c.pairing.subject.label, id(c.pairing.subject), c.site.root))
        return sorted(groups.values(), key=lambda group: (self._precedence(group[0]), group[0].distance, -len(group)))

    def _diagnose(self, groups: list[list[Candidate]]) -> list[Miss]:
        """Those that keep the values come first, then those that are verified, then the nearest."""
        misses: dict[object, tuple[tuple[float, ...], Miss]] = {}
        for group in itertools.islice(groups, _MOST_DIAGNOSES):
            if sum(miss.keeps_values is not False for _, miss in misses.values()) == _MOST_MISSES:
                break
            if miss := miss_at(group[0], sum(candidate.count for candidate in group)):
                # What the trial added counts too: a site whose guard also refuses is further away.
                site = group[0].site
                unseen = max(len(miss.differences) - max(len(site.findings) + len(site.outside_users), 1), 0)
                distance = group[0].distance + unseen / (site.credit + 1)
                rank: tuple[float, ...] = (
                    self._precedence(group[0]),
                    _DOUBT[miss.keeps_values],
                    not miss.verified,
                    distance,
                )
                reading = (miss.pattern, *((difference.cause, difference.text) for difference in miss.differences))
                rank, first = misses.get(reading, (rank, replace(miss, sites=0)))
                misses[reading] = (rank, replace(first, sites=first.sites + miss.sites))
        return [miss for _, miss in sorted(misses.values(), key=lambda pair: pair[0])][:_MOST_MISSES]

    def _precedence(self, candidate: Candidate) -> int:
        """Among all patterns, the user's own come first."""
        return 0 if self._name or candidate.pairing.variant.identity.is_users else 1

    def _absent(self) -> Miss:
        assert self._name is not None
        tried = self._pairings.tried
        variant, _, first_sweep = tried[0]
        if all(id(s.entry) in sweep.off for s, _, sweep in tried):
            reason = Difference("not_run", f"the pattern was switched off in {first_sweep.step}", "Switch it on.")
            return Miss(self._name, "not_run", (reason,), proof="no trial is possible, as no site comes near it.")
        if lost := tracing.lost_call(variant, None):
            return Miss(
                self._name, lost.cause, (lost,), proof="no trial is possible, as the pattern must be written anew."
            )
        stems = set().union(*(self._pairings.subject(history, sweep.state).stems for _, history, sweep in tried))
        lacks_backward = all(s.needs_gradients and not has_gradients(sweep) for s, _, sweep in tried)
        if lacks_backward and all(ops.stem(op.target) in stems for op in ops_in(variant.trees[:1])):
            text = "the pattern was traced together with its backward pass, and the graphs that it met have none"
            reason = Difference("missing_node", text, "Register it with fwd_only too, or apply it to a joint graph.")
            return Miss(self._name, "missing_node", (reason,), proof="no trial is possible without gradients.")
        wanted = list(dict.fromkeys(op_name(op.target) for op in reversed(variant.ops)))
        lacking = list(dict.fromkeys(op_name(op.target) for op in variant.ops if ops.stem(op.target) not in stems))
        detail = f"has no {', '.join(lacking[:5])}" if lacking else "has them, but not put together in that way"
        text = f"nothing in the graph is like it: it looks for {', '.join(wanted[:8])}, and the graph {detail}"
        return Miss(self._name, "absent", (Difference("absent", text),))


def _literals(arguments: fx.node.Argument) -> str:
    return argument_text(fx.map_arg(arguments, lambda _: None))


def _likeness(candidate: Candidate) -> object:
    """Equal for sites that one diagnosis can stand for."""
    site, subject, event = candidate.site, candidate.pairing.subject, candidate.event
    reason = circumstances.circumstance(candidate)
    shape = [(fit.kind, id(fit.tree)) for fit in site.fits]
    users = [(id(fit.tree), *(user.target for user in others)) for fit, others in site.outside_users]
    # A guard or a second trace may judge sites of one structure differently, by their types and literals.
    calls = [(node.target, _literals((node.args, node.kwargs))) for node in site.nodes]
    inputs = [subject.record(used).type for node in site.nodes for used in node.all_input_nodes]
    verdict = event and (event.outcome, event.refusal and event.refusal.cause)
    outside = reason and (reason.cause, reason.advice)
    return (candidate.pairing.variant, verdict, outside, len(site.underused), *shape, *users, *calls, *inputs)
