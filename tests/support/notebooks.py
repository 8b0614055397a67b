"""Running the course. As a script, it rewrites the notebooks' committed outputs: `make notebooks`."""

import html
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from fxlab.viewer.notebook import image_html

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"


def tagged(cell, tag):
    return tag in cell.metadata.get("tags", ())


def with_answers(notebook, wrong_answers):
    """After each unsolved exercise come its solution and its wrong answers, each followed by the check again."""
    cells, exercises = [], iter(wrong_answers)
    for cell in notebook.cells:
        cells.append(cell)
        if tagged(cell, "solution"):
            check = next(earlier for earlier in reversed(cells) if tagged(earlier, "check")).source
            solution = re.search(r"```python\n(.*?)```", cell.source, re.DOTALL)[1]
            answers = [(solution, {"tags": ["solved"]})]
            answers += [(wrong, {"wrong": wrong, "hint": hint}) for wrong, hint in next(exercises).items()]
            for answer, metadata in answers:
                cells += [nbformat.v4.new_code_cell(answer), nbformat.v4.new_code_cell(check, metadata=metadata)]
    notebook.cells = cells
    return notebook


def with_claims(notebook):
    """After each cell come the assertions of what the lesson says about it. Students do not see those."""
    cells = []
    for cell in notebook.cells:
        cells += [cell, nbformat.v4.new_code_cell(cell.metadata["claim"])] if "claim" in cell.metadata else [cell]
    notebook.cells = cells
    return notebook


def execute(notebook):
    with tempfile.TemporaryDirectory() as folder:
        options = {"timeout": 900, "kernel_name": "python3", "store_widget_state": False, "record_timing": False}
        return NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options).execute()


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs if output.get("name") == "stdout")


def missing_from_pictures(notebook):
    """A cell's `shows` lists what the lesson's prose points to in its picture."""
    missing = []
    for cell in notebook.cells:
        svg = "".join(output.get("data", {}).get("image/svg+xml", "") for output in cell.get("outputs", ()))
        text = " ".join(html.unescape(" ".join(re.findall(r">([^<]*)</text>", svg))).split())
        missing += [words for words in cell.metadata.get("shows", ()) if words not in text]
    return missing


def keep_static_outputs(notebook):
    """Without a kernel a widget shows as an error, and an untrusted notebook shows a picture only as HTML."""
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        kept = []
        for output in cell.outputs:
            data = output.get("data", {})
            if "image/svg+xml" in data and "text/html" not in data:
                data["text/html"] = image_html(data["image/svg+xml"], data.get("text/plain", ""))
            is_erased_progress = "data" in output and not data
            if output.get("name") != "stderr" and WIDGET not in data and not is_erased_progress:
                kept.append(output)
        cell.outputs = kept
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        nbformat.write(keep_static_outputs(execute(nbformat.read(path, 4))), path)
        print(path.name, flush=True)
