"""Explaining a live trace: choose the patterns, find their sites, and give one account of each, the best first."""

import contextlib
import functools
import itertools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import fx

from fxlab.errors import FxlabError, WrongTypeError
from fxlab.explain import circumstances, edits, no_site, search
from fxlab.explain.advice import account_of
from fxlab.explain.aligner import Fit
from fxlab.explain.alignment import AGREEING, Alignment
from fxlab.explain.calls import with_calls
from fxlab.explain.phrases import Phrases, sketch_arguments
from fxlab.explain.probe import aside
from fxlab.explain.repair import repaired, why_no_repair
from fxlab.explain.tree import Wildcard
from fxlab.graph import ops
from fxlab.graph._torch import graphs, matcher, shapes
from fxlab.graph.describe import argument_text, target_text
from fxlab.graph.history import History
from fxlab.graph.nodes import is_tensor, tensor_of
from fxlab.patterns.user import numbered
from fxlab.trace.explanation import Difference, Explanation, Miss, set_repairer
from fxlab.trace.paths import without_paths
from fxlab.trace.records import Node, NodeKind
from fxlab.trace.trace import TrySwitch

_MOST_SAVED = 24
# How far past the nearest site the search goes. A family is large, so it goes on only if nothing keeps the values.
_MARGIN, _FAMILY_MARGINS = 2.6, (0.7, 1.6)
_MOST_MISSES = 8
_MOST_DIAGNOSES = 16
_MOST_RIVALS = 2
_MOST_REPAIRS_TRIED = 3
_DOUBT = {True: 0, None: 1, False: 2}  # by `keeps_values`


@dataclass
class Explainer:
    """`idle` names patterns that are known, although their pass did not run. Each answer is kept in `answers`."""

    _histories: list[History]
    _idle: set[str]
    _answers: dict[str | None, Explanation]
    _try_switch: TrySwitch | None
    _subjects: search.Subjects = field(default_factory=search.Subjects)

    def explain(self, name: str | None) -> Explanation:
        if name is not None and not isinstance(name, str):
            raise WrongTypeError(f"explain takes a pattern's name, not a {type(name).__name__}. Pass a string.")
        if name not in self._answers:
            with aside():
                if tried := search.tried_on(self._histories, name, self._subjects):
                    self._answers[name] = no_site.with_unseen_searches(self._about(tried, name or ""), self._histories)
                else:
                    self._answers[name] = no_site.never_tried(name, self._histories, self._idle, self._try_switch)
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

    def _about(self, tried: list[search.Pairing], name: str) -> Explanation:
        names = {pairing.variant.identity.name for pairing in tried}
        events = [e for h in self._histories for s in h.sweeps for e in s.events if e.pattern in names]
        rewrites = [event for event in events if event.outcome == "rewrote"]
        found = sum(event.outcome == "found" for event in events)
        pairings = list(search.worth_searching(tried, bool(name), self._subjects))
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
            if lost := edits.lost_call(variant, None):
                warnings.append(f"{variant.identity.name} rewrote, but {lost.text}, so the result may be wrong.")
        return Explanation(name, tuple(misses), len(rewrites), tuple(warnings), found=found)

    def _misses(self, pairings: list[search.Pairing], name: str, is_family: bool) -> list[Miss]:
        at_other_times = list(circumstances.sites_at_other_times(pairings, bool(name), self._subjects))
        for margin in _FAMILY_MARGINS if name and is_family else (_MARGIN,):
            candidates = search.find_candidates(pairings, margin) if name else search.nearest_of_each(pairings)
            candidates = with_calls(candidates, pairings, self._subjects) + at_other_times
            misses = nearest_misses(candidates, self._histories, not name, self._try_switch)
            if not misses or any(miss.keeps_values is not False for miss in misses):
                break
        return misses


class _Ranked(NamedTuple):
    rank: tuple[float, ...]
    miss: Miss
    candidate: search.Candidate


def nearest_misses(
    candidates: list[search.Candidate], histories: list[History], own_first: bool, try_switch: TrySwitch | None
) -> list[Miss]:
    """First the user's own if `own_first`, then those that keep the values, then the verified, then the nearest."""

    def comes_later(candidate: search.Candidate) -> bool:
        return own_first and not candidate.variant.identity.is_users

    groups = sorted(_grouped(candidates, histories), key=lambda g: (comes_later(g[0]), g[0].distance, -len(g)))
    misses: dict[object, _Ranked] = {}
    for group in groups[:_MOST_DIAGNOSES]:
        if sum(miss.keeps_values is not False for _, miss, _ in misses.values()) == _MOST_MISSES:
            break
        sites = sum(c.subject.layers.count(c.record.module) for c in group)
        candidate, miss = _best_account(group[0], sites, try_switch)
        if miss:
            # What the trial added counts too: a site whose guard also refuses is further away.
            site = candidate.site
            unseen = max(len(miss.differences) - max(len(site.findings) + len(site.outside_users), 1), 0)
            distance = candidate.distance + unseen / (site.credit + 1)
            rank = (comes_later(candidate), _DOUBT[miss.keeps_values], not miss.verified, distance)
            reading = (miss.pattern, *((difference.cause, difference.text) for difference in miss.differences))
            first = misses.get(reading, _Ranked(rank, replace(miss, sites=0), candidate))
            misses[reading] = first._replace(miss=replace(first.miss, sites=first.miss.sites + miss.sites))
    ranked, shown = sorted(misses.values(), key=lambda item: item.rank)[:_MOST_MISSES], list[Miss]()
    taken = {identity.name for history in histories for sweep in history.sweeps for identity, _ in sweep.entries}
    for _, miss, candidate in ranked:
        # Sites inside one helper function share a line, so each also gets the nearest call that the others lack.
        alike = [other.candidate.record.callers for other in ranked if other.miss.where == miss.where]
        caller = next((call for call in candidate.record.callers if not all(call in calls for calls in alike)), "")
        miss, met = replace(miss, caller=caller), candidate.as_met
        miss = _with_repair_tried(miss, met) if len(shown) < _MOST_REPAIRS_TRIED else miss
        taken.add(name := numbered(f"{miss.pattern}_repaired", taken))
        set_repairer(miss, functools.partial(repaired, miss, met, name), may_succeed=not why_no_repair(miss, met))
        shown.append(miss)
    return shown


def _grouped(candidates: list[search.Candidate], histories: list[History]) -> list[list[search.Candidate]]:
    """The nearest account of each site, with sites that miss alike together."""
    sweeps = {id(sweep): index for history in histories for index, sweep in enumerate(history.sweeps)}

    def rank(candidate: search.Candidate) -> tuple[float, ...]:
        # Of equal accounts the latest wins: in a later round, or after freezing, less stands in the way.
        circumstance, when = candidate.pairing.circumstance, sweeps[id(candidate.pairing.sweep)]
        cost = candidate.site.cost + (circumstance == "later_pass")
        return cost, candidate.distance, bool(circumstance), candidate.event is None, -when

    claimed: dict[str, dict[tuple[str, str], search.Candidate]] = {}
    groups: dict[object, list[search.Candidate]] = {}
    for candidate in sorted(candidates, key=rank):
        taken = claimed.setdefault(candidate.variant.identity.name, {})
        if nearer := next((taken[place] for place in sorted(candidate.places) if place in taken), None):
            nearer.rivals.append(candidate)
        else:
            taken |= dict.fromkeys(candidate.places, candidate)
            groups.setdefault(_likeness(candidate), []).append(candidate)
    return [sorted(group, key=lambda c: (c.subject.label, id(c.subject), c.site.root)) for group in groups.values()]


def _best_account(
    nearest: search.Candidate, sites: int, try_switch: TrySwitch | None
) -> tuple[search.Candidate, Miss | None]:
    """The nearest account may end too early: `silu(a) * b` is nearer to `a * sigmoid(a)` than to that times `b`."""
    miss = _miss_at(nearest, sites, try_switch)
    if not miss and nearest.as_met is not nearest:
        return _best_account(nearest.as_met, sites, try_switch)
    if miss and miss.keeps_values is False:
        others = (rival for rival in nearest.rivals if rival.site.root.name != nearest.site.root.name)
        for rival in itertools.islice(others, _MOST_RIVALS):
            if (other := _miss_at(rival, sites, try_switch)) and other.keeps_values:
                return rival, other
    return nearest, miss


def _likeness(candidate: search.Candidate) -> object:
    """A key that is equal for sites that one diagnosis can stand for."""
    site, subject, event = candidate.site, candidate.subject, candidate.event
    reason = circumstances.circumstance(candidate)
    shape = [(fit.kind, id(fit.tree)) for fit in site.fits]
    users = [(id(fit.tree), *(user.target for user in others)) for fit, others in site.outside_users]
    # A guard or a second trace may judge sites of one structure differently, by their types and literals.
    calls = [(node.target, argument_text(fx.map_arg((node.args, node.kwargs), lambda _: None))) for node in site.nodes]
    inputs = [subject.record(used).type for node in site.nodes for used in node.all_input_nodes]
    verdict = event and (event.outcome, event.refusal and event.refusal.cause)
    outside = reason and (reason.cause, reason.advice)
    strides = [
        tensor_of(used).is_contiguous() for node in site.nodes for used in filter(is_tensor, node.all_input_nodes)
    ]
    return (candidate.variant, *strides, verdict, outside, len(site.underused), *shape, *users, *calls, *inputs)


def _miss_at(candidate: search.Candidate, sites: int, try_switch: TrySwitch | None) -> Miss | None:
    """None if the trial shows that it is no site of the pattern."""
    if not (account := account_of(candidate, try_switch)):
        return None
    shown, site, say = account.candidate, account.candidate.site, Phrases(account.candidate.subject)

    def finished(found: Difference) -> Difference:
        text, advice = (without_paths(say.without_node_names(part)) for part in (found.text, found.advice))
        return Difference(found.cause, text, advice, found.node, found.pattern_node, found.where)

    differences = list(dict.fromkeys(map(finished, account.mismatches)))
    agreeing = (fit for fit in site.fits if fit.kind in ("same", "wildcard") and isinstance(fit.value, fx.Node))
    return Miss(
        candidate.variant.identity.name,
        differences[0].cause,
        tuple(differences),
        candidate.root.name,
        sites,
        account.verified,
        without_paths(account.proof),
        shown.record.where,
        candidate.pairing.history.label,
        candidate.pairing.sweep.step,
        _pattern_nodes(site, account.arguments),
        _site_nodes(shown, [difference.node for difference in differences]),
        tuple((site.drawn_names[id(fit)], fit.value.name) for fit in agreeing),
        account.keeps_values,
        wrong_replacement=account.wrong_replacement,
    )


def _with_repair_tried(miss: Miss, candidate: search.Candidate) -> Miss:
    """Where no edit is good, or it would compute something twice, the advice is the repair if one works."""
    if (miss.verdict == "Verified" and miss.cause != "extra_user") or not candidate.variant.identity.is_users:
        return miss
    try:
        cost = repaired(miss, candidate, miss.pattern, is_cautious=True).note
    except FxlabError:
        return miss
    advice = f"Add miss.repair(), which searches for the site as your model has it. {cost}".strip()
    proof = "torch's matcher applies the repair here. On sample values, the results stay the same."
    if miss.verdict == "Verified":
        last = replace(miss.differences[-1], advice=f"{miss.differences[-1].advice} Or: {advice}".strip())
        return replace(miss, differences=(*miss.differences[:-1], last))
    differences = tuple(replace(difference, advice=advice) for difference in miss.differences)
    return replace(miss, differences=differences, repairable=True, proof=proof)


def _pattern_nodes(site: Alignment, retraced: dict[str, str]) -> tuple[Node, ...]:
    """The pattern, for drawing. A traced one has its literals only in `retraced`."""

    def drawn_as(fit: Fit) -> list[str]:
        if isinstance(fit.tree, Wildcard) and not fit.children:
            return [site.drawn_names.get(id(site.bound.get(fit.tree.key, fit)), "")]
        return [site.drawn_names[id(fit)]] if fit.op else [name for child in fit.children for name in drawn_as(child)]

    nodes = []
    for fit in site.fits:
        name, parameter = site.drawn_names[id(fit)], getattr(fit.tree, "name", "")
        if fit.kind == "wildcard" and parameter and isinstance(fit.value, fx.Node):
            nodes.append(Node(name, "placeholder", parameter, kind="input", model_name=parameter))
        elif fit.op:
            inputs = tuple(name for child in fit.children for name in drawn_as(child))
            target = matcher.extract_target(fit.value) if fit.kind in AGREEING else fit.op.target
            arguments = (fit.kind in AGREEING and retraced.get(fit.value.name)) or sketch_arguments(fit.op)
            kind: NodeKind = "view" if graphs.is_view(target) or ops.stem(target) in ops.RESHAPES else "compute"
            nodes.append(Node(name, fit.op.expr.op, target_text(target), arguments, inputs, kind=kind))
    return tuple(nodes)


def _site_nodes(candidate: search.Candidate, also: list[str]) -> tuple[Node, ...]:
    """For drawing: the site, what it reads, and the nodes named in `also`."""
    site, subject = candidate.site, candidate.subject
    read = [fit.value for fit in site.fits if fit.kind in ("wildcard", "conflict", "shared", "missing", "bridge")]
    others = [user for _, users in site.outside_users for user in users[:3]]
    nodes = (*read, *site.nodes, *others, *map(subject.nodes.get, also))
    records = {node: subject.record(node) for node in nodes if isinstance(node, fx.Node)}
    for fit in site.fits:
        if fit.kind == "bridge":
            records[fit.value] = records[fit.value]._replace(inputs=(fit.children[0].value.name,))
    return tuple(records.values())
