import re

import pytest
import torch

nbformat = pytest.importorskip("nbformat")
from support import notebooks  # noqa: E402
from support.wrong_answers import WRONG_ANSWERS  # noqa: E402

each_notebook = pytest.mark.parametrize("path", notebooks.NOTEBOOKS, ids=lambda path: path.stem)


@pytest.mark.slow
@each_notebook
def test_its_claims_hold_and_its_checks_pass_only_the_solutions(path):
    notebook = notebooks.with_claims(nbformat.read(path, 4))
    notebook = notebooks.execute(notebooks.with_answers(notebook, WRONG_ANSWERS[int(path.name[:2])]))
    marks = {
        tag: [notebooks.printed(c)[:1] for c in notebook.cells if notebooks.tagged(c, tag)]
        for tag in ("check", "solved")
    }
    assert (set(marks["check"]), set(marks["solved"])) == ({"✗"}, {"✓"})
    assert len(marks["check"]) == len(marks["solved"])
    for cell in (cell for cell in notebook.cells if "wrong" in cell.metadata):
        reply = notebooks.printed(cell)
        assert reply.startswith("✗") and cell.metadata.hint in reply, cell.metadata.wrong
    # The lessons' prose describes the pictures that a CPU gives.
    assert torch.cuda.is_available() or notebooks.missing_from_pictures(notebook) == []


@each_notebook
def test_committed_outputs_read_well_without_a_kernel(path):
    text = path.read_text()
    assert "image/" in text and "jupyter.widget" not in text and len(text) < 300_000
    assert not re.search(r"(?<![\w+/])/(home|root|tmp|Users)/|site-packages", text)
    notebook = nbformat.read(path, 4)
    assert notebooks.missing_from_pictures(notebook) == []
    cells = notebook.cells
    assert "you will" in cells[0].source.lower() and "%pip install" in cells[0].source
    assert any("claim" in cell.metadata for cell in cells)


@each_notebook
def test_its_links_lead_to_files_and_headings(path):
    prose = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    for name, anchor in re.findall(r"\]\((?!\w+://)([^)#]+)#?([^)]*)\)", prose):
        headings = re.findall(r"^#+ (.*)", (path.parent / name).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_make_lab_serves_the_manual_too():
    """Otherwise the server's root is the first lesson's folder, and no link can leave it."""
    makefile = (notebooks.NOTEBOOKS[0].parents[1] / "Makefile").read_text()
    assert re.search(r"jupyter lab .*--ServerApp\.root_dir=\. ", makefile)
