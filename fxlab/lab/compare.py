"""`fxlab.compare`, for anything that has a trace or a graph. Given traces or their files, it imports no torch."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from fxlab.errors import WrongTypeError
from fxlab.files import PathLike, as_path
from fxlab.trace.compare import Comparison, compare_traces
from fxlab.trace.trace import Trace, load

if TYPE_CHECKING:
    from torch import fx
    from torch.export import ExportedProgram

    from fxlab.compiler.backend import Backend
    from fxlab.lab.lab import Lab

    Comparable = Trace | PathLike | Lab | Backend | fx.GraphModule | ExportedProgram


def compare(trace: Comparable, other: Comparable) -> Comparison:
    """Say what changed between two runs.

    Args:
        trace: A trace, a lab, a `GraphModule`, an `ExportedProgram`, or the path of a trace or of a `.pt2` file.
        other: The same, for the second run.

    Returns:
        A `Comparison`. As the last line of a notebook cell, it shows the two side by side.

    Example:
        >>> lab = fxlab.explore(lambda x: torch.nn.functional.silu(x) * x.cos(), torch.ones(8))
        >>> before = lab.trace
        >>> lab.patterns["silu_mul"] = False
        >>> difference = fxlab.compare(before, lab)
        >>> difference.first.name, difference.lost
        ('fuse', ['silu_mul'])
    """
    first, second = (os.fspath(side) if isinstance(side, str | os.PathLike) else "" for side in (trace, other))
    # The first of two labs stays as it was, also if Inductor's config was changed for the second.
    return compare_traces(as_trace(getattr(trace, "_trace", trace)), as_trace(other), (first, second))


def as_trace(value: Comparable) -> Trace:
    if isinstance(value, Trace):
        return value
    if isinstance(value, str | os.PathLike) and as_path(value).suffix != ".pt2":
        return load(value)
    if isinstance(trace := getattr(value, "trace", None), Trace):
        return trace
    from torch import fx
    from torch.export import ExportedProgram

    from fxlab.check.workload import load_program
    from fxlab.recording.traces import trace_of_graph

    if isinstance(value, str | os.PathLike):
        return trace_of_graph(load_program(value), as_path(value).name)
    if isinstance(value, fx.GraphModule | ExportedProgram):
        return trace_of_graph(value, type(value).__name__)
    raise WrongTypeError(f"compare takes traces, labs, GraphModules and ExportedPrograms, not {type(value).__name__}.")
