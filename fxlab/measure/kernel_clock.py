"""A clock that running code marks as each kernel starts. A kernel's time lasts until the next mark."""

import itertools
import time
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import torch

GraphKey = int | str  # Inductor's serial number of a compile, or else the graph's label
KernelKey = tuple[GraphKey, str]


class Reading(NamedTuple):
    """Of one call of the model."""

    milliseconds: dict[KernelKey, float]
    launches: Counter[KernelKey]


class KernelClock:
    """On a GPU each mark is a CUDA event, so it is the GPU's time that counts."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[tuple[KernelKey, float | torch.Event]] = []

    def mark(self, graph: GraphKey, operation: str) -> None:
        """An empty `operation` says that the graph has ended."""
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            self._marks.append(((graph, operation), event))
            return
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        self._marks.append(((graph, operation), time.perf_counter()))

    def take(self, graphs: Collection[GraphKey]) -> Reading:
        """What has run since the last reading. Kernels of other graphs count towards the kernel that called them."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        marks, self._marks = [mark for mark in self._marks if mark[0][0] in graphs], []
        reading = Reading({}, Counter())
        for (key, start), (_, end) in itertools.pairwise(marks):
            if key[1]:
                reading.milliseconds[key] = reading.milliseconds.get(key, 0.0) + _milliseconds(start, end)
                reading.launches[key] += 1
        return reading


def _milliseconds(start: float | torch.Event, end: float | torch.Event) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return 1000 * (end - start)
    return float(start.elapsed_time(end))  # type: ignore[union-attr, arg-type]
