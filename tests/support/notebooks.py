"""Running the course. As a script, it rewrites the notebooks' committed outputs: `make notebooks`."""

import copy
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


def with_solutions(notebook):
    """After each unsolved exercise and its check come the solution and the check again."""
    cells = []
    for cell in notebook.cells:
        cells.append(cell)
        if tagged(cell, "solution"):
            check = copy.deepcopy(next(earlier for earlier in reversed(cells) if tagged(earlier, "check")))
            solution = nbformat.v4.new_code_cell(re.search(r"```python\n(.*?)```", cell.source, re.DOTALL)[1])
            cells += [solution, nbformat.v4.new_code_cell(check.source, metadata={"tags": ["solved"]})]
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
