"""Choosing each difference's advice, once it is known whether the pattern computes what the site does."""

from dataclasses import replace

from fxlab.explain.meaning import Meaning
from fxlab.explain.wording import Mismatch
from fxlab.trace.explanation import Difference

_IN_OTHER_FORM = "The pattern computes the same in another form: write these ops exactly as it has them."


def advised(mismatches: list[Mismatch], meaning: Meaning) -> list[Difference]:
    """An edit of the model is advised only where it is known to keep the results."""
    risks = {mismatch.risk for mismatch in mismatches}
    blamed = ("real",) if "real" in risks and meaning.keeps_values is False else ("real", "slight")
    differences = []
    for mismatch in mismatches:
        advice = mismatch.difference.advice
        if mismatch.risk == "unknowable":
            advice = mismatch.in_pattern
        elif meaning.in_other_form:
            advice = _IN_OTHER_FORM
        elif mismatch.risk in blamed and meaning.keeps_values is False:
            advice = f"This pattern does not compute what your model does here: {mismatch.lack}. {mismatch.in_pattern}"
        elif mismatch.risk in blamed and meaning.keeps_values is None:
            advice = f"Changing your model here may change its results. {mismatch.in_pattern}"
        differences.append(replace(mismatch.difference, advice=advice))
    return list(dict.fromkeys(differences))


def with_meaning(proof: str, meaning: Meaning, was_run: bool) -> str:
    """The account of the trial, and what sample values showed."""
    if meaning.keeps_values is False:
        return f"{proof} On sample values, the pattern's results differ from your model's."
    if meaning.keeps_values is None and meaning.obstacle:
        return f"{proof} The results were not compared, as {meaning.obstacle}."
    return f"{proof} On sample values, the results stay the same." if was_run and meaning.keeps_values else proof
