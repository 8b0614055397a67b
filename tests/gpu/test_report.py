"""`make gpu-report`: its text from made-up journals, its deadline, and a rehearsal on a bare interpreter."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.bare import bare_environment

ROOT = Path(__file__).parents[2]
REPORT = ROOT / "benchmarks" / "gpu_report"


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.syspath_prepend(REPORT)
    return [importlib.import_module(name) for name in ("journal", "rows", "report_text")]


@pytest.fixture
def journals(parts, tmp_path):
    """One row that was timed without CUDA graphs, one that was not timed, and a share of tests that was cut short."""
    timed, late, tests = (parts[0].Journal(tmp_path / name) for name in "abc")
    timed.add("machine", card="Some Card", versions="torch 2.11")
    for variant in parts[1].VARIANTS:
        timed.add("variant", title=variant.title, problem="the time for compiling ran out" * variant.cuda_graphs)
    figures = {name: {"ms": 12.34, "over_stock": [1.5, 1.4, 1.6]} for name in parts[1].COMPILERS}
    timed.add("timed", figures=figures)
    late.add("ended", reason="its time ran out")
    tests.add("collected", tests=["first", "second", "third"])
    tests.add("test", name="first", outcome="passed", reason="")
    tests.add("test", name="second", outcome="failed", reason="")
    return list(zip(parts[1].ROWS, (timed, late), strict=False)), [tests]


def test_the_table_has_the_card_and_says_what_was_left_out(parts, journals):
    report = parts[2].report_of(*journals, rehearsal=False)
    assert report.has_times and not report.is_whole and "**Some Card**" in report.text
    assert "| no | 12.3 | 12.3 | 12.3 | 12.3 | 1.50 (1.40–1.60) |" in report.text
    assert "with CUDA graphs: the time for compiling ran out." in report.text
    assert "SDPA, 2×2048, bfloat16, inference was not timed, as its time ran out." in report.text
    assert "- second failed.\n- third did not finish." in report.text

    page = (ROOT / "docs" / "figures.md").read_text()
    updated = parts[2].with_report(parts[2].with_report(page, "older\n"), report.text)
    assert updated.count(parts[2].BEGIN) == 1 and "older\n" not in updated and report.text in updated
    assert updated.partition(parts[2].END)[2] == page.partition(parts[2].END)[2]


def test_a_rehearsal_shows_no_time_and_no_card_even_if_given_them(parts, journals):
    report = parts[2].report_of(*journals, rehearsal=True)
    assert not report.has_times and not re.search(r"\d\.\d|Some Card", report.text)


def run_report(tmp_path, *options):
    command = [sys.executable, REPORT, "--out", tmp_path, "--figures", tmp_path / "figures.md", *options]
    return subprocess.run(command, env=bare_environment(tmp_path), capture_output=True, text=True)


def test_at_the_deadline_it_writes_what_it_has(tmp_path):
    done = run_report(tmp_path, "--seconds", "0.5", "--rows", "0", "--jobs", "2")
    (written,) = tmp_path.glob("*/report.md")
    assert done.returncode == 1 and "was not timed, as its time ran out" in written.read_text()
    assert "shares of the tests did not start" in done.stdout and not (tmp_path / "figures.md").exists()


@pytest.mark.slow
def test_the_gpu_tests_are_collected_on_a_bare_interpreter(tmp_path):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=ROOT, env=bare_environment(tmp_path), capture_output=True, text=True)
    assert done.returncode == 0 and "test_cuda_graphs.py" in done.stdout, done.stdout[-3000:]


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.stand_in
def test_a_rehearsal_on_a_bare_interpreter(tmp_path):
    done = run_report(tmp_path, "--rows", "3", "--tests", "test_peak_memory_counts_the_graphs_pool", "--jobs", "1")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("| ran | ran | ran | ran | – |") == 2 and "1 passed, 0 failed" in done.stdout
    assert not (tmp_path / "figures.md").exists()
    assert not re.search(r'"(ms|seconds)"', "".join(path.read_text() for path in tmp_path.glob("*/*.jsonl")))
