"""Explore PyTorch FX graphs in Jupyter. Start with `fxlab.explore` or `fxlab.record`.

Names resolve on first use, so that opening a saved trace never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fxlab.trace.version import VERSION

# ruff: noqa: F401
if TYPE_CHECKING:  # for editors, which do not follow `__getattr__`
    from fxlab import distributed, examples
    from fxlab.compiler.backend import backend
    from fxlab.errors import FxlabError, FxlabWarning
    from fxlab.lab.compare import compare
    from fxlab.lab.explore import explore
    from fxlab.lab.lab import Lab
    from fxlab.patterns.passes.pipeline import Pipeline
    from fxlab.patterns.user import Pattern
    from fxlab.recording.record import record
    from fxlab.targets.engines.settings import Lowering
    from fxlab.trace.explanation import Explanation, Miss
    from fxlab.trace.records import Snapshot, Step
    from fxlab.trace.trace import Trace, load

__version__ = VERSION

_HOMES = {
    "Explanation": "trace.explanation",
    "FxlabError": "errors",
    "FxlabWarning": "errors",
    "Lab": "lab.lab",
    "Lowering": "targets.engines.settings",
    "Miss": "trace.explanation",
    "Pattern": "patterns.user",
    "Pipeline": "patterns.passes.pipeline",
    "Snapshot": "trace.records",
    "Step": "trace.records",
    "Trace": "trace.trace",
    "backend": "compiler.backend",
    "compare": "lab.compare",
    "explore": "lab.explore",
    "load": "trace.trace",
    "record": "recording.record",
}
__all__ = sorted([*_HOMES, "distributed", "examples"])
__dir__ = __all__.copy  # so that a notebook completes these names


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"fxlab.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"fxlab.{name}")
    raise AttributeError(f"module 'fxlab' has no attribute {name!r}")
