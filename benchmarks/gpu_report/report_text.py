"""The report as Markdown, from whatever the journals hold."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from journal import Journal
from rows import COMPILERS, INDUCTOR, VARIANTS, Row, Variant

BEGIN, END = "<!-- begin: make gpu-report -->", "<!-- end: make gpu-report -->"
_MOST_NAMED = 20


class Report(NamedTuple):
    text: str
    has_times: bool
    is_whole: bool  # nothing failed, and nothing was left out


def report_of(rows: Sequence[tuple[Row, Journal]], tests: Sequence[Journal], rehearsal: bool) -> Report:
    if rehearsal:
        rows = [(row.shrunk(), journal) for row, journal in rows]
    machine = next((entry for _, journal in rows for entry in journal.entries("machine")), None)
    if rehearsal:
        opening = "A rehearsal on the stand-in GPU, with tiny models. It is no GPU, so no time is reported."
    elif machine:
        opening = (
            f"Measured on one **{machine['card']}**, with {machine['versions']}. Times are medians in milliseconds, "
            "and brackets hold 95% intervals."
        )
    else:
        opening = "No row got as far as the GPU."
    table = [["Model", "CUDA graphs", *COMPILERS, f"{INDUCTOR} over torch.compile"], ["---"] * (len(COMPILERS) + 3)]
    table += [_line(row, graphs, journal, rehearsal) for row, journal in rows for graphs in (False, True)]
    summary, missing = _tests(tests)
    missing += [line for row, journal in rows for line in _left_out(row, journal)]
    parts = [opening, "\n".join(f"| {' | '.join(line)} |" for line in table), summary]
    if missing:
        parts += ["Failed or left out:", "\n".join(f"- {line}" for line in missing)]
    has_times = not rehearsal and any(journal.entries("timed") for _, journal in rows)
    return Report("\n\n".join(parts) + "\n", has_times, not missing)


def _line(row: Row, cuda_graphs: bool, journal: Journal, rehearsal: bool) -> list[str]:
    timed, titles = journal.entries("timed"), [Variant(compiler, cuda_graphs).title for compiler in COMPILERS]
    start = [row.title, "yes" if cuda_graphs else "no"]
    if rehearsal:
        ran = {entry["title"] for entry in journal.entries("variant") if timed and not entry["problem"]}
        return [*start, *("ran" if title in ran else "–" for title in titles), "–"]
    figures = timed[0]["figures"] if timed else {}
    times = [f"{figures[title]['ms']:.3g}" if title in figures else "–" for title in titles]
    ratio = figures.get(Variant(INDUCTOR, cuda_graphs).title, {}).get("over_stock")
    return [*start, *times, "{:.2f} ({:.2f}–{:.2f})".format(*ratio) if ratio else "–"]


def _left_out(row: Row, journal: Journal) -> list[str]:
    tried = {entry["title"]: entry["problem"] for entry in journal.entries("variant")}
    by_problem: dict[str, list[str]] = {}
    for variant in VARIANTS:
        if problem := tried.get(variant.title, "it was not reached"):
            by_problem.setdefault(problem, []).append(variant.title)
    lines = [f"{row.title}: {'; '.join(titles)}: {problem.rstrip('.')}." for problem, titles in by_problem.items()]
    if not journal.entries("timed"):
        reason = next((entry["reason"] for entry in journal.entries("ended")), "the report ended first")
        lines = [f"{row.title} was not timed, as {reason}.", *(lines if tried else [])]
    return lines


def _tests(journals: Sequence[Journal]) -> tuple[str, list[str]]:
    if not journals:
        return "The `gpu` tests were not run.", []
    results = {entry["name"]: entry for journal in journals for entry in journal.entries("test")}
    collected = [test for journal in journals for entry in journal.entries("collected") for test in entry["tests"]]
    counts = Counter(entry["outcome"] for entry in results.values())
    unfinished = [test for test in collected if test not in results]
    summary = (
        f"Of the `gpu` tests, {counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} were skipped "
        f"and {len(unfinished)} did not finish."
    )
    skips = Counter(e["reason"].removeprefix("Skipped: ") for e in results.values() if e["outcome"] == "skipped")
    if skips:
        summary += f" The skips say: {'; '.join(f'{reason} ({count})' for reason, count in skips.most_common())}."
    missing = [f"{name} failed." for name, entry in results.items() if entry["outcome"] == "failed"]
    missing += [f"{name} did not finish." for name in unfinished]
    if len(missing) > _MOST_NAMED:
        missing[_MOST_NAMED:] = [f"And {len(missing) - _MOST_NAMED} more tests, which the logs name."]
    if silent := sum(not journal.entries("collected") for journal in journals):
        missing.append(f"{silent} of {len(journals)} shares of the tests did not start, and are not counted.")
    return summary, missing


def with_report(page: str, report: str) -> str:
    """The page, with the report in place of what stands between its two marks."""
    updated, count = re.subn(f"{BEGIN}.*{END}", lambda _: f"{BEGIN}\n{report}{END}", page, flags=re.DOTALL)
    return updated if count else f"{page}\n{BEGIN}\n{report}{END}\n"
