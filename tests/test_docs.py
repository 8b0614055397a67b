import re
import subprocess
import sys
from pathlib import Path

import pytest

import fxlab
from fxlab.patterns.library import LIBRARY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("page", filter(code_of, PAGES), ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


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
