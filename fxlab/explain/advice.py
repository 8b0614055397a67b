"""The account of one miss: its differences, the advice that its trials bear out, and what those showed."""

from dataclasses import replace

from fxlab.errors import attempt
from fxlab.explain import circumstances
from fxlab.explain.diagnose import Account, diagnose, refusal_of
from fxlab.explain.edits import Edit, Experiment
from fxlab.explain.probe import Probe
from fxlab.explain.search import Candidate
from fxlab.explain.wiring import Meaning, meaning_of, replacement_is_right
from fxlab.explain.wording import Mismatch
from fxlab.graph._torch import matcher
from fxlab.trace.explanation import NOT_TRIED
from fxlab.trace.records import Switch
from fxlab.trace.trace import TrySwitch

_TRIED = {"consumed": "alone on the graph", "wrong_level": "on the graph at its own level"}
_BEYOND_EDITS = ("pattern_lost_op", "unsupported_dtype", "declined")
_OTHER_COMPUTATION = "This pattern does not compute what your model does here: {}."
_FREEZE = Switch("pass", "freeze", True)


def account_of(candidate: Candidate, try_switch: TrySwitch | None) -> Account | None:
    """None if the trial shows that it is no site of the pattern."""
    account, circumstance = diagnose(candidate), candidate.pairing.circumstance
    if not all(mismatch.text for mismatch in account.mismatches):  # see `Refusal`
        return None
    if circumstance in ("earlier_pass", "later_pass") and account.mismatches:
        return None  # it would not have matched then either
    takes_edits = candidate.variant.can_be_traced_anew and not any(map(_is_beyond_edits, account.mismatches))
    account = _from_edits(account) if takes_edits and not circumstance else _from_copy(account)
    _lead_with_circumstances(account, candidate)
    if try_switch and len({mismatch.advice for mismatch in account.mismatches} - {""}) == 1:
        _try_switches(account, try_switch)
    if account.verified and account.keeps_values is not False and candidate.variant.can_be_traced_anew:
        account = _with_replacement_judged(account)
    if not account.verified and account.keeps_values is not False:
        account.mismatches = list(map(_untried, account.mismatches))
    return account if account.mismatches else None


def _untried(mismatch: Mismatch) -> Mismatch:
    proposes_edit = mismatch.advice and not mismatch.advice.startswith("The pattern is only for")
    return replace(mismatch, advice=NOT_TRIED + mismatch.advice) if proposes_edit else mismatch


def _is_beyond_edits(mismatch: Mismatch) -> bool:
    return mismatch.cause in _BEYOND_EDITS or "enable_auto_functionalized_v2" in mismatch.advice


def _lead_with_circumstances(account: Account, candidate: Candidate) -> None:
    """Put first what kept the pattern away from outside the site: another pass or pattern, or its own switch."""
    reason, met, record = circumstances.circumstance(candidate), candidate.as_met, candidate.record
    if reason and met is not candidate and met.met.hook and met.variant.can_be_traced_anew:
        moved = _from_edits(diagnose(met))  # an earlier hook says more than "before that pass"
        if moved.verified and [mismatch.cause for mismatch in moved.mismatches] == [reason.cause]:
            reason, account.proof = replace(reason, advice=moved.mismatches[0].advice, switches=()), moved.proof
    elif account.verified and not account.mismatches:
        how = _TRIED.get(reason.cause if reason else "", "on the graph as it was then")
        account.proof = f"tried {how}, the pattern matches."
    for each in filter(None, (reason, circumstances.switched_off(candidate.met) if _is_off(candidate) else None)):
        others = [mismatch for mismatch in account.mismatches if mismatch.advice != each.advice]
        account.mismatches = [replace(each, node=each.node or record.name, where=record.where), *others]


def _is_off(candidate: Candidate) -> bool:
    return id(candidate.met.variant.entry) in candidate.met.sweep.off


def _from_copy(account: Account, meaning: Meaning | None = None) -> Account:
    """The advice is each difference's own, which the trial on a copy has followed. It stands if the values agree."""
    risks = {mismatch.risk for mismatch in account.mismatches}
    if not meaning and ("unknowable" in risks or risks <= {"none"}):
        meaning = Meaning(None if "unknowable" in risks else True)
    meaning = meaning or meaning_of(account.candidate)
    blamed = "real" if "real" in risks else "slight"

    def advice(mismatch: Mismatch) -> str:
        if meaning.keeps_values is False:
            return _OTHER_COMPUTATION.format(mismatch.lack) if mismatch.risk == blamed else ""
        if meaning.wiring and not meaning.wiring.follows_alignment:
            return "The pattern computes the same in another form: write these ops exactly as it has them."
        is_risky = meaning.keeps_values is None and mismatch.risk in ("real", "slight")
        return "Changing your model here may change its results." if is_risky else mismatch.advice

    mismatches = [replace(mismatch, advice=advice(mismatch)) for mismatch in account.mismatches]
    if meaning.keeps_values and (merged := circumstances.merged_earlier(account.candidate)):
        mismatches = [merged, *(replace(mismatch, advice="") for mismatch in mismatches)]  # the user wrote none of this
    proof = f"{account.proof} {meaning.sentence}".strip()
    return replace(account, mismatches=mismatches, proof=proof, keeps_values=meaning.keeps_values)


def _from_edits(met: Account) -> Account:
    """For the user's own traced pattern, the advice is the fewest edits with which a new trace of the site matches.

    `met` compares the pattern with the graph that it met, and `written` with the calls that the model makes.
    """
    site, is_met = met.candidate, not met.candidate.pairing.is_of_calls
    written = diagnose(site.calls) if site.calls and is_met else met
    outside = [mismatch for mismatch in met.mismatches if mismatch.lies_outside and is_met]
    refusals = [mismatch for mismatch in met.mismatches if mismatch.cause == "extra_check" and is_met]
    in_source = [m for m in written.mismatches if m not in outside and m.cause != "extra_check"]
    in_graph = [m for m in met.mismatches if m not in outside and m.cause != "extra_check"]
    is_source_shorter = in_source and (not in_graph or len(in_source) < len(in_graph))
    shown, differences = (written, in_source) if is_source_shorter else (met, in_graph)
    meaning, risks = meaning_of(written.candidate), {mismatch.risk for mismatch in differences}
    if in_source and meaning.keeps_values is False and "unknowable" not in risks:
        return _from_copy(replace(shown, mismatches=[*differences, *outside, *refusals]), meaning)
    edits, probe, rivals = _tried(written.candidate, meaning)
    misses_only_in_graph = in_graph and not edits and not outside
    if not probe or misses_only_in_graph:
        account = _from_copy(met) if is_met else replace(met, mismatches=[])
        if not probe and account.verified and "unknowable" not in risks:
            account.verified, account.proof = False, "traced again with any of fxlab's edits, the site does not match."
        return account
    rewrites_site = any(edit.form.as_pattern for edit in edits)
    if rewrites_site and meaning.keeps_values is None and risks - {"none"}:
        return _from_copy(shown)  # another way of writing it, which may give other values
    mismatches = []
    for edit in edits:
        causes = differences if edit.form.as_pattern else [_origin(edit, site, in_graph, len(edits) == 1 and is_met)]
        mismatches += [replace(mismatch, advice=edit.advice) for mismatch in causes]
    mismatches += [*outside, *([refusal_of(site, probe)] if probe.stage == "guard" else [])]
    for name in rivals if mismatches or _is_off(site) else ():
        mismatches.append(Mismatch("consumed", f"{name} would take the site first", f"Switch {name} off."))
    these = "this edit" if len({mismatch.advice for mismatch in mismatches}) == 1 else "these edits"
    proof = f"traced again with {these}, torch's matcher matches the site. {meaning.sentence}"
    # What the graph shows of the backward pass holds only for the ops that it has.
    lacks_backward = rewrites_site and not is_met and matcher.is_for_training(site.met.subject.graph)
    proof += " That trace had no backward pass, which may need one of these values." * lacks_backward
    account, verified = shown if rewrites_site else met, not (probe.refusal or lacks_backward)
    return replace(account, mismatches=mismatches, proof=proof, verified=verified, wiring=meaning.wiring)


def _origin(edit: Edit, site: Candidate, in_graph: list[Mismatch], accounts_for_all: bool) -> Mismatch:
    """What an edit has shown to be a cause of the miss."""
    first = in_graph[0] if in_graph else Mismatch("retrace", "it does not match")
    if edit.form.hook and (merged := circumstances.merged_earlier(site)):
        return merged
    if edit.form.sites_examples and accounts_for_all:
        return replace(first, text=f"{edit.origin}, so {first.text}")
    return Mismatch(edit.cause or first.cause, edit.origin, "", site.record.name, "", site.record.where)


def _tried(candidate: Candidate, meaning: Meaning) -> tuple[list[Edit], Probe | None, list[str]]:
    """The fewest edits, the last probe with them, and the other patterns that would then take the site."""
    with attempt(f"tracing a site of {candidate.variant.identity.name} alone"):
        experiment = meaning.wiring and Experiment(candidate, meaning.wiring)
        if experiment and (found := experiment.fewest_edits()) and (rivals := experiment.rivals(found[0])) is not None:
            return *found, rivals
    return [], None, []


def _with_replacement_judged(account: Account) -> Account:
    """A match is no gain if the replacement is wrong there, and a guard may be just what keeps it away."""
    wiring = account.wiring or meaning_of(account.candidate).wiring
    is_right = replacement_is_right(account.candidate, wiring) if wiring else None
    if is_right is False:
        proof = f"{account.proof} But the pattern's replacement gives other results here than its search function."
        return replace(account, proof=proof, wrong_replacement=True)
    relax = "Have the guard accept this site, where the replacement is right on sample values."
    for index, mismatch in enumerate(account.mismatches):
        if is_right and mismatch.cause == "extra_check" and " said no" in mismatch.text:
            account.mismatches[index] = replace(mismatch, advice=relax)
    return account


def _try_switches(account: Account, try_switch: TrySwitch) -> None:
    """In a lab, a switch that makes the pattern fire is the easiest advice to follow."""
    first, name = account.mismatches[0], account.candidate.variant.identity.name
    for switch in (*first.switches, *[_FREEZE] * ("freez" in first.advice)):
        now, then = try_switch(()), try_switch([switch])
        if now and then and (gained := (then.rewrite_counts() - now.rewrite_counts())[name]):
            advice = f"Switch {switch.name} {'on' if switch.on else 'off'}."
            account.mismatches[0], account.verified = replace(first, advice=advice), True
            account.proof = f"with that, this lab's passes ran again, and {name} rewrote {gained} more."
            return
