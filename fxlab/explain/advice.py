"""The account of one miss: its differences, the advice that its trials bear out, and what those showed."""

import logging
from dataclasses import dataclass, replace

from fxlab.explain import circumstances
from fxlab.explain.diagnose import Diagnosis, diagnose, refusal_of
from fxlab.explain.edits import Experiment
from fxlab.explain.search import Candidate
from fxlab.explain.wiring import Meaning, Wiring, meaning_of, replacement_is_right
from fxlab.explain.wording import Mismatch
from fxlab.graph._torch import inductor
from fxlab.graph.history import TrySwitch
from fxlab.trace.explanation import NOT_TRIED
from fxlab.trace.records import Switch

_log = logging.getLogger(__name__)

_TRIED = {"consumed": "alone on the graph", "wrong_level": "on the graph at its own level"}
_BEYOND_EDITS = ("graph_break", "pattern_lost_op", "unsupported_dtype", "declined")
_FREEZE = Switch("pass", "freeze", True)


@dataclass
class Account(Diagnosis):
    candidate: Candidate = None  # type: ignore[assignment]  # whose nodes the differences name
    keeps_values: bool | None = True
    wrong_replacement: bool = False


def account_of(candidate: Candidate, try_switch: TrySwitch | None) -> Account | None:
    """None if the trial shows that it is no site of the pattern."""
    account, reason = _diagnosed(candidate), circumstances.circumstance(candidate)
    mismatches = account.mismatches
    if not all(mismatch.text for mismatch in mismatches):  # see `Refusal`
        return None
    if candidate.pairing.circumstance in ("earlier_pass", "later_pass") and mismatches:
        return None  # it would not have matched then either
    if candidate.variant.can_be_traced_anew and not reason and not any(m.cause in _BEYOND_EDITS for m in mismatches):
        account = _from_edits(account)
    else:
        account = _from_copy(account)
    if not (account.mismatches or reason):
        return None
    if reason and account.verified and not mismatches:
        account.proof = f"tried {_TRIED.get(reason.cause, 'on the graph as it was then')}, the pattern matches."
    if reason:
        account.mismatches.insert(
            0, replace(reason, node=reason.node or candidate.record.name, where=candidate.record.where)
        )
    if try_switch and len({m.advice for m in account.mismatches} - {""}) == 1:
        _try_switches(account, try_switch)
    if not account.verified and account.keeps_values is not False:
        account.mismatches = [replace(m, advice=m.advice and NOT_TRIED + m.advice) for m in account.mismatches]
    return account


def _diagnosed(candidate: Candidate) -> Account:
    with inductor.pass_environment(candidate.subject.fake_mode):
        return Account(**vars(diagnose(candidate)), candidate=candidate)


def _from_copy(account: Account, meaning: Meaning | None = None) -> Account:
    """The advice is each difference's own, which the trial on a copy has followed. It stands if the values agree."""
    risks = {mismatch.risk for mismatch in account.mismatches}
    if not meaning and ("unknowable" in risks or risks <= {"none"}):
        meaning = Meaning(None if "unknowable" in risks else True)
    meaning = meaning or meaning_of(account.candidate)
    blamed = "real" if "real" in risks else "slight"

    def advice(mismatch: Mismatch) -> str:
        if meaning.keeps_values is False:
            return f"This pattern does not compute what your model does here: {mismatch.lack}." * (
                mismatch.risk == blamed
            )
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
    """For the user's own traced pattern, the advice is the fewest edits with which a new trace of the site matches."""
    calls, is_met = met.candidate.calls, not met.candidate.pairing.is_of_calls
    outside = [mismatch for mismatch in met.mismatches if mismatch.lies_outside and is_met]
    if is_met and all(mismatch.cause in ("extra_check", "mutation") for mismatch in met.mismatches):
        return _with_replacement_judged(_from_copy(met), meaning_of(met.candidate).wiring) if met.mismatches else met
    as_written = _diagnosed(calls) if calls and is_met else met
    as_written.mismatches = [
        m for m in as_written.mismatches if m.cause != "extra_check" or (as_written is met and is_met)
    ]
    meaning = meaning_of(as_written.candidate)
    shown = as_written if 0 < len(as_written.mismatches) < len(met.mismatches) - len(outside) else met
    risks = {mismatch.risk for mismatch in shown.mismatches}
    if meaning.keeps_values is False and "unknowable" not in risks and as_written.mismatches:
        return _from_copy(shown, meaning)
    try:
        found = meaning.wiring and Experiment(as_written.candidate, meaning.wiring).fewest_edits()
    except Exception:
        _log.debug("A site of %s cannot be traced alone", met.candidate.variant.identity.name, exc_info=True)
        found = None
    if not found or not (found[0] or outside):  # the site alone does not miss as it does in the graph
        if not is_met:
            return replace(met, mismatches=[])
        account = _from_copy(met)
        return (
            replace(account, verified=False, proof="no edit made a new trace of the site match.")
            if not found and account.verified and "unknowable" not in risks
            else account
        )
    (edits, probe), record = found, met.candidate.record
    rewriting = next((edit for edit in edits if not edit.origin), None)
    if rewriting and meaning.keeps_values is None and risks & {"real", "slight", "unknowable"}:
        return _from_copy(shown)
    first = next(iter(met.mismatches), Mismatch("retrace", "it does not match"))
    mismatches = [
        Mismatch(e.cause, e.origin, e.advice, record.name, "", record.where)
        if e.cause
        else replace(first, text=e.origin + f", so {first.text}" * (len(edits) == 1 and is_met), advice=e.advice)
        for e in edits
        if e.origin
    ]
    if any(edit.cause == "earlier_pass" for edit in edits) and (merged := circumstances.merged_earlier(met.candidate)):
        mismatches = [replace(merged, advice=m.advice) if m.cause == merged.cause else m for m in mismatches]
    if rewriting:
        differences = [m for m in shown.mismatches if m not in outside and m.cause != "extra_check"]
        mismatches += [replace(mismatch, advice=rewriting.advice) for mismatch in differences]
    mismatches += [*outside, *([refusal_of(met.candidate, probe)] if probe.stage == "guard" else [])]
    these = "this edit" if len({mismatch.advice for mismatch in mismatches}) == 1 else "these edits"
    proof = f"traced again with {these}, torch's matcher matches the site. {meaning.sentence}"
    account = replace(shown if rewriting else met, mismatches=mismatches, verified=not probe.refusal, proof=proof)
    return _with_replacement_judged(replace(account, keeps_values=meaning.keeps_values is not False), meaning.wiring)


def _with_replacement_judged(account: Account, wiring: Wiring | None) -> Account:
    """A match is no gain if the replacement is wrong there, and a guard may be just what keeps it away."""
    is_right = replacement_is_right(account.candidate.variant, wiring) if wiring and account.verified else None
    if is_right is False:
        proof = f"{account.proof} But the pattern's replacement gives other results here than its search function."
        return replace(account, proof=proof, wrong_replacement=True)
    relax = "Drop that condition from the guard: on sample values, the replacement is right here."
    for index, mismatch in enumerate(account.mismatches):
        if is_right and mismatch.cause == "extra_check" and " said no" in mismatch.text:
            account.mismatches[index] = replace(mismatch, advice=relax)
    return account


def _try_switches(account: Account, try_switch: TrySwitch) -> None:
    """In a lab, a switch that makes the pattern fire is the easiest advice to follow."""
    first, name = account.mismatches[0], account.candidate.variant.identity.name
    for switch in (*first.switches, *[_FREEZE] * ("freez" in first.advice)):
        if gained := try_switch(switch)[name]:
            advice = f"Switch {switch.name} {'on' if switch.on else 'off'}."
            account.mismatches[0], account.verified = replace(first, advice=advice), True
            account.proof = f"with that, this lab's passes ran again, and {name} rewrote {gained} more."
            return
