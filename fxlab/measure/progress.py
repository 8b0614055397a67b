"""Where this thread's long work reports to: the workbench, or a line under the running cell."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from fxlab.compiler.runs import Progress, silent
from fxlab.viewer.progress import cell_progress

_listener = ContextVar[Progress]("fxlab_progress", default=silent)


def listener() -> Progress:
    return _listener.get()


def report(message: str) -> None:
    """The listener may raise, to stop the work."""
    _listener.get()(message)


@contextlib.contextmanager
def reporting_to(progress: Progress) -> Iterator[None]:
    token = _listener.set(progress)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Report under the running cell, unless somebody is listening already."""
    with cell_progress() as in_cell, reporting_to(in_cell if listener() is silent else listener()):
        yield
