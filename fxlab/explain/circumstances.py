"""Causes that lie outside the site: another pass, another pattern, the graph's level, or a switch."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fxlab.explain.phrases import Phrases, op_name
from fxlab.explain.search import Candidate, Pairing, Subjects
from fxlab.explain.tree import Variant
from fxlab.explain.wording import Mismatch
from fxlab.graph._torch.config import JOINT_HOOK
from fxlab.graph.describe import target_text
from fxlab.graph.history import GraphState, Moment
from fxlab.trace.records import BETWEEN_PASSES, CAPTURE, Switch, with_inputs_named

PATTERN_IS_OFF = "the pattern was switched off"


def sites_at_other_times(pairings: list[Pairing], is_named: bool, subjects: Subjects) -> Iterator[Candidate]:
    """Sites that matched before the pattern first met the graph, or only afterwards."""
    first: dict[object, Pairing] = {}
    for pairing in pairings:
        if not (pairing.circumstance or pairing.subject.is_joined or pairing.only_refused):
            first.setdefault((pairing.variant, pairing.history.label), pairing)
    for pairing in first.values():
        yield from _in_other_states(pairing, subjects)
        if is_named and pairing.subject.level == "aten":
            yield from _lost_before_lowering(pairing, subjects)


def _in_other_states(pairing: Pairing, subjects: Subjects) -> Iterator[Candidate]:
    variant, history = pairing.variant, pairing.history
    now = _index_of(history.moments, pairing.sweep.state)
    tried = {id(s.state.snapshot) for s in history.sweeps if any(e is variant.entry for _, e in s.entries)}
    seen: set[str] = set()
    # What a backward graph was cut from, its forward graph tells.
    start = max(
        at for at, m in enumerate(history.moments) if at == 0 or (m.step == CAPTURE and "backward" in history.label)
    )
    for index in (*reversed(range(start, now)), *range(now + 1, len(history.moments))):
        subject = subjects.of(history, history.moments[index].state)
        has_the_ops = variant.has_choices or variant.share_in(subject.stems) >= 1
        if id(subject.state.snapshot) in tried or subject.level != pairing.subject.level or not has_the_ops:
            continue
        tried.add(id(subject.state.snapshot))
        other = replace(pairing, subject=subject, circumstance="earlier_pass" if index < now else "later_pass")
        for root in other.matches():
            now_too = (as_met := pairing.subject.nodes.get(root.name)) and variant.entry.pattern.match(as_met)
            if root.name not in seen and not now_too and (candidate := other.at(root, 0.0)):
                seen.add(root.name)
                if pairing.rewritten.isdisjoint(node.name for node in candidate.site.nodes):
                    yield candidate


def _lost_before_lowering(pairing: Pairing, subjects: Subjects) -> Iterator[Candidate]:
    """Sites that an ATen pattern would have had, but for a pass on the torch-level graph."""
    states = {id(m.state.snapshot): subjects.of(pairing.history, m.state) for m in pairing.history.moments}
    for before, after in itertools.pairwise(subject for subject in states.values() if subject.level == "torch"):
        for old, new in zip(before.lowered, after.lowered, strict=False):
            # Lowering names nodes anew, so sites are told by their place in the model.
            left = Counter(new.record(root).where for root in replace(pairing, subject=new).matches())
            earlier = replace(pairing, subject=old, circumstance="earlier_pass")
            for root in earlier.matches():
                left[where := old.record(root).where] -= 1
                if left[where] < 0 and (candidate := earlier.at(root, 0.0)):
                    yield candidate


def _index_of(moments: list[Moment], state: GraphState) -> int:
    return max(index for index, moment in enumerate(moments) if moment.state is state)


def circumstance(candidate: Candidate) -> Mismatch | None:
    """What kept the pattern from a site, other than the site's own structure."""
    pairing, site, subject = candidate.pairing, candidate.site, candidate.subject
    names = {node.name for node in site.nodes}
    if pairing.circumstance == "wrong_level":
        return wrong_level(pairing.variant)
    if pairing.circumstance:
        moments = pairing.history.moments
        index = _index_of(moments, subject.lowered_from or subject.state)
        if pairing.circumstance == "later_pass":
            text = f"{pairing.sweep.step} had already run when {moments[index].step} made this site"
            return Mismatch("not_run", text, f"Run the pattern again after {moments[index].step}.")
        if subject.lowered_from:  # the pass knew these nodes by other names
            lines = {subject.record(node).where for node in site.nodes}
            names = {node.name for node in subject.lowered_from.snapshot.nodes if node.where in lines}
        return _earlier_pass(moments[index:], names, "freezing" in pairing.history.settings)
    if id(pairing.variant.entry) in pairing.sweep.off:
        return None  # which is told beside any other reason
    if site.is_exact and candidate.event is None and pairing.variant.entry.pattern.match(site.root):
        for event in pairing.sweep.events:
            if event.outcome == "rewrote" and (taken := event.nodes & names):
                lost = dict.fromkeys(Phrases(subject).value(subject.nodes[name]) for name in sorted(taken))
                text = f"{event.pattern} rewrote {', '.join(list(lost)[:3])} first, in the same pass"
                advice, off = f"Switch {event.pattern} off.", _off([event.pattern], "")
                return Mismatch("consumed", text, advice, min(taken), switches=off)
    return None


def switched_off(pairing: Pairing) -> Mismatch:
    on = (Switch("pattern", pairing.variant.identity.name, True),)
    return Mismatch("not_run", f"{PATTERN_IS_OFF} in {pairing.sweep.step}", "Switch it on.", switches=on)


def _off(patterns: list[str], step: str) -> tuple[Switch, ...]:
    return (*(Switch("pattern", name, False) for name in patterns[:1]), *[Switch("pass", step, False)] * bool(step))


def _earlier_pass(moments: list[Moment], names: set[str], is_freezing: bool) -> Mismatch:
    """`moments` starts at the last one in which the site matched."""
    before = moments[0].state.snapshot
    culprit = next((moment for moment in moments if moment.state.snapshot is not before), moments[-1])
    after = culprit.state.snapshot.by_name
    gone = [node for node in before.nodes if node.name in names and node.name not in after]
    edited = [node for node in before.nodes if node.name in names and not node.computes_as(after.get(node.name, node))]
    if gone:
        what = f"removed {gone[0].name}"
    elif edited:
        now = after[edited[0].name]
        what = f"changed {edited[0].label} to {now.label}({with_inputs_named(now.args, before.nodes)})"
    else:
        what = "gave one of its values another user"
    by = [event.pattern for event in culprit.events if event.outcome == "rewrote" and event.nodes & names]
    who = f"{culprit.step} (its pattern {by[0]})" if by else culprit.step
    advice = f"Run the pattern before {culprit.step}."
    if culprit.step == BETWEEN_PASSES:
        who, advice = "code outside any pass", "Run the pattern a stage earlier."
        if is_freezing:
            who, what, advice = "Inductor's freezing", "folded its weights", f"Apply the pattern in {JOINT_HOOK}."
    if culprit.step == CAPTURE:
        who, what = "autograd's partitioner", "saved one of its values for the backward pass"
        advice = f"Apply the pattern in {JOINT_HOOK}."
    touched = next((node.name for node in gone + edited), "")
    off = _off(by, "" if culprit.step in (BETWEEN_PASSES, CAPTURE) else culprit.step)
    return Mismatch("earlier_pass", f"it matched here until {who} {what}", advice, touched, switches=off)


def merged_earlier(candidate: Candidate) -> Mismatch | None:
    """Whether the op that stands where the pattern wants another is what an earlier rewrite made of that other."""
    pairing = candidate.pairing
    rewrites = [(step, rewrite) for step in pairing.history.steps for rewrite in step.rewrites]
    for fit in candidate.site.findings:
        if fit.kind != "different" or not fit.op:
            continue
        for step, rewrite in rewrites:
            made = any(node.name == fit.value.name for node in rewrite.added)
            if made and target_text(fit.op.target) in {node.target for node in rewrite.removed}:
                record, parts = pairing.subject.record(fit.value), " and ".join(n.label for n in rewrite.removed)
                text = f"{step.name} (its pattern {rewrite.pattern}) had made {record.label} out of {parts}"
                advice, off = f"Run the pattern before {step.name}.", _off([rewrite.pattern], "")
                return Mismatch("earlier_pass", text, advice, record.name, "", record.where, switches=off)
    return None


def wrong_level(variant: Variant) -> Mismatch:
    root = op_name(variant.ops[0].target)
    if variant.level == "aten":
        text = f"the pattern has ATen ops (aten.{root}), and its pass ran on Dynamo's graph of torch-level calls"
        return Mismatch("wrong_level", text, "Apply it after aot_autograd has lowered the graph.")
    calls = ", ".join(list(dict.fromkeys(op_name(op.target) for op in variant.ops))[:3])
    text = f"the pattern has torch-level calls ({calls}), and its pass ran on a graph of ATen ops"
    return Mismatch("wrong_level", text, "Apply it to Dynamo's graph.")
