import doctest
import itertools
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import fxlab
from fxlab.patterns.library import LIBRARY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


# A text block right after a Python block is what that block prints. In it, `...` stands for any text.
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\s*^```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
END_OF_BLOCK = "<end of block>"


def examples_of(page):
    """Without torchao, a page is followed up to its first use. `make core` with torchao follows it to the end."""
    examples = (example.groups() for example in EXAMPLE.finditer(page.read_text()))
    return list(itertools.takewhile(lambda example: find_spec("torchao") or "torchao" not in example[0], examples))


def trimmed(text):
    return "\n".join(line.rstrip() for line in text.strip("\n").splitlines()) + "\n"


def wrong_outputs(page, folder):
    """Runs the page's blocks as one script."""
    examples, checker = examples_of(page), doctest.OutputChecker()
    (folder / "example.py").write_text(f"print({END_OF_BLOCK!r})\n".join(code for code, _ in examples))
    done = subprocess.run([sys.executable, "example.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [
        f"The page says:\n{expected}\nThe code printed:\n{printed}"
        for (_, expected), printed in zip(examples, done.stdout.split(END_OF_BLOCK), strict=True)
        if expected is not None and not checker.check_output(trimmed(expected), trimmed(printed), doctest.ELLIPSIS)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page", filter(examples_of, PAGES), ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    if wrong := wrong_outputs(page, tmp_path):
        pytest.fail("\n".join(wrong), pytrace=False)


@pytest.mark.parametrize(("shown", "is_true"), [("took 2 ms", True), ("took ... ms", True), ("took 3 ms", False)])
def test_an_output_that_a_page_shows_is_checked(shown, is_true, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        f"```python\nprint(x := 2)\n```\n\n```python\nprint('took', x, 'ms')\n```\n\n```text\n{shown}\n```\n"
    )
    assert bool(wrong_outputs(page, tmp_path)) != is_true


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_and_tests_that_a_page_names_exist(page):
    text, tests = page.read_text(), "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    links = [link for link in re.findall(r"\]\(([^)#]+)", text) if "://" not in link]
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert [name for name in re.findall(r"\b(test_\w+)`", text) if f"def {name}(" not in tests] == []


def test_the_catalogue_lists_every_pattern_and_pass():
    text = (ROOT / "docs" / "patterns.md").read_text()
    assert [
        name for name in (*(rule.name for rule in LIBRARY), *fxlab.Pipeline.default().names) if f"`{name}`" not in text
    ] == []
