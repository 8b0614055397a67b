"""torch.profiler: its raw memory events, and its noise."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch


def allocations(profile: Any) -> list[int]:
    """The bytes of each allocation and release on the CPU that a profiler saw, in order. Releases are negative."""
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


@contextlib.contextmanager
def profiling(**options: Any) -> Iterator[Any]:
    """`torch.profiler.profile`, without the lines that Kineto prints at each start and stop."""
    quiet = "KINETO_LOG_LEVEL" not in os.environ
    try:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*clears events at the end of each cycle")
            with torch.profiler.profile(**options) as profile:
                yield profile
    finally:
        if quiet:
            del os.environ["KINETO_LOG_LEVEL"]
