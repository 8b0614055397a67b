"""A progress line under a notebook cell, for measurements that take a while."""

from __future__ import annotations

import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

_QUIET_SECONDS = 1.0  # quick work shows nothing
_SECONDS_BETWEEN_UPDATES = 0.25


class Throttle:
    """Lets a new kind of work through at once, and further rounds of the same work now and then.

    Each update takes some of the CPU that is being timed.
    """

    def __init__(self) -> None:
        self._work, self._last = "", 0.0

    def allows(self, message: str) -> bool:
        work, now = message.partition(",")[0], time.monotonic()
        if work == self._work and now - self._last < _SECONDS_BETWEEN_UPDATES:
            return False
        self._work, self._last = work, now
        return True


class _ProgressLine:
    def __init__(self) -> None:
        self._started, self._throttle = time.monotonic(), Throttle()
        self._handle: DisplayHandle | None = None

    def report(self, message: str) -> None:
        from IPython.display import display

        # Nothing is reported during a compile, so its start cannot wait for the quiet time to pass.
        is_early = time.monotonic() - self._started < _QUIET_SECONDS and not message.startswith(("Compil", "Build"))
        if (is_early and self._handle is None) or not self._throttle.allows(message):
            return
        rounds = re.search(r"(\d+) of (\d+)", message)
        share = f' value="{rounds[1]}" max="{rounds[2]}"' if rounds else ""
        bundle = {"text/plain": f"{message}…", "text/html": f"<progress{share}></progress> {escape(message)}…"}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def erase(self) -> None:
        if self._handle is not None:
            self._handle.update({}, raw=True)


def _in_a_cell() -> bool:
    ipython = sys.modules.get("IPython")
    has_kernel = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return has_kernel and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def cell_progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows a message under the running cell until the block ends. Elsewhere it does nothing."""
    if not _in_a_cell():
        yield lambda _: None
        return
    line = _ProgressLine()
    try:
        yield line.report
    finally:
        line.erase()
