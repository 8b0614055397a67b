"""The workbench's jobs, one after another, so that no click is lost while the lab is busy."""

import contextvars
import sys
import threading
from collections import deque
from collections.abc import Callable


class Stopped(KeyboardInterrupt):
    """The user pressed Stop. Like an interrupt, no `except Exception` on the way swallows it."""


def threads_reach_the_page() -> bool:
    """Colab shows a widget's updates only while the kernel handles a request (googlecolab/colabtools#3373)."""
    return "google.colab.output" not in sys.modules


class Jobs:
    """Slow jobs run in a thread where that can be, so that the kernel still hears Stop. A job must not raise."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self.stopping = False  # until the running job and those that wait behind it have ended

    def submit(self, job: Callable[[], None], slow: bool) -> None:
        with self._lock:
            if self._thread or (slow and threads_reach_the_page()):
                self._waiting.append(job)
                if self._thread is None:
                    # ipykernel keeps the request that output belongs to in a context variable.
                    self._thread = threading.Thread(
                        target=contextvars.copy_context().run, args=(self._work,), daemon=True
                    )
                    self._thread.start()
                return
        job()

    def stop(self) -> bool:
        """Whether there was anything to stop."""
        with self._lock:
            self.stopping = self._thread is not None
            return self.stopping

    def wait(self, seconds: float) -> None:
        if thread := self._thread:
            thread.join(seconds)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread, self.stopping = None, False
                    return
                job = self._waiting.popleft()
            job()
