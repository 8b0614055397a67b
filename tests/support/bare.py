"""The environment of a rented GPU machine: none of fxlab's other packages can be imported, nor is fxlab installed."""

import os
from pathlib import Path

ABSENT = (
    *("anywidget", "cloudpickle", "graphviz", "pygraphviz", "pydot", "ipywidgets", "IPython", "traitlets"),
    *("hypothesis", "_hypothesis_pytestplugin", "xdist", "nbformat", "nbclient", "playwright"),
    *("onnx", "onnxscript", "onnx_ir", "onnxruntime", "tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings"),
)

# A sitecustomize, which then runs the one that it hides: that of the stand-in GPU.
_START_UP = f"""
import importlib.machinery, importlib.metadata, importlib.util, sys

sys.modules.update(dict.fromkeys({ABSENT!r}))  # None there makes an import fail, and find_spec find nothing
entry_points = importlib.metadata.Distribution.entry_points.fget
importlib.metadata.Distribution.entry_points = property(
    lambda self: importlib.metadata.EntryPoints() if self.name == "fxlab" else entry_points(self)
)
others = [path for path in sys.path if path and not __file__.startswith(path + "/")]
if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""


def bare_environment(folder: Path) -> dict[str, str]:
    """For a child process, and its children."""
    (folder / "bare").mkdir()
    (folder / "bare" / "sitecustomize.py").write_text(_START_UP)
    path = os.pathsep.join(filter(None, [str(folder / "bare"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
