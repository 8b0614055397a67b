"""The one place where records reach up to the viewer, so that they can draw themselves in a notebook.

The imports wait for the call: the viewer imports the records, and opening a trace should not load ipywidgets.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxlab.trace.compare import Comparison
    from fxlab.trace.explanation import Explanation
    from fxlab.trace.records import Snapshot
    from fxlab.trace.trace import Trace


def snapshot_svg(snapshot: Snapshot) -> str:
    from fxlab.viewer.still import overview_svg

    return overview_svg(snapshot)


def explanation_svg(explanation: Explanation) -> str:
    from fxlab.viewer.still import explanation_svg

    return explanation_svg(explanation)


def trace_page(trace: Trace) -> str:
    from fxlab.viewer.page import page

    return page(trace)


def trace_bundle(trace: Trace) -> object:
    from fxlab.viewer.notebook import trace_output

    return trace_output(trace, None, repr(trace)).bundle()


def display_trace(trace: Trace) -> None:
    from fxlab.viewer.notebook import trace_output

    trace_output(trace, None, repr(trace)).display()


def comparison_bundle(comparison: Comparison) -> object:
    from fxlab.viewer.notebook import comparison_output

    return comparison_output(comparison).bundle()


def display_comparison(comparison: Comparison) -> None:
    from fxlab.viewer.notebook import comparison_output

    comparison_output(comparison).display()


def dump_trace(trace: Trace, folder: Path) -> Path:
    from fxlab.viewer.dump import dump

    return dump(trace, folder)
