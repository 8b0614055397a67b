"""What runs a graph in the end: its kernels in launch order, and why each two that meet are not one."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from fxlab.trace.records import grouped

Bytes = Mapping[str, int]  # by tensor
KernelKind = Literal["generated", "library"]
BoundaryCause = Literal[
    "library_call", "ranges", "indexing", "cycle", "mutation", "device", "limit", "heuristic", "unknown"
]
# A mask that every layer reads would otherwise make the number of pairs grow with the square of the layers.
MOST_EARLIER_READERS = 8
_REASON = "_finish_reason"


@dataclass(frozen=True)
class ScheduledKernel:
    """One fused loop nest that was generated for the graph, or one call of code that was written before."""

    title: str  # its ops in short, such as "abs+amax"
    kind: KernelKind
    nodes: tuple[str, ...]  # in the graph's last step; a cheap node may be computed again in several kernels
    bytes_read: int
    bytes_written: int
    loops: str = ""  # such as "8×4, reducing 32"
    code: str = field(default="", repr=False)
    function: str = ""  # as a profiler shows it; on a CPU several loop nests share one
    operations: tuple[str, ...] = ()  # the names in Inductor's own logs


@dataclass(frozen=True)
class Boundary:
    """Two kernels that pass a value or read the same one. `first` and `second` are places in the launch order."""

    first: int
    second: int
    nbytes: int  # of memory traffic that one kernel would not have
    cause: BoundaryCause
    reason: str
    value: str = ""  # the node whose value it is, or the largest if there are several
    passes_value: bool = True
    can_force: bool = False  # whether the two would be correct as one kernel

    def __getattr__(self, name: str) -> str:
        """Called only for the `reason` that `with_advice` has put off."""
        if name != "reason":
            raise AttributeError(name)
        vars(self)["reason"] = vars(self)[_REASON]()
        return self.reason

    def __getstate__(self) -> dict[str, object]:
        return asdict(self)


def with_advice(boundary: Boundary, advice: Callable[[], str]) -> None:
    """Have a live boundary's reason end in advice that is worked out when the reason is first read."""
    reason = vars(boundary).pop("reason")
    vars(boundary)[_REASON] = lambda: f"{reason} {advice()}".strip()


@dataclass(frozen=True, repr=False)
class Schedule:
    """The kernels of one graph."""

    graph: str
    made_by: str  # "inductor", or a target that runs ops one by one
    kernels: tuple[ScheduledKernel, ...]
    boundaries: tuple[Boundary, ...]
    optimised_away: tuple[str, ...] = ()  # compute nodes for which nothing runs
    digest: str = field(default="", compare=False)  # the same whenever Inductor is given the same graph
    serial: int = field(default=-1, compare=False)  # which of its process's Inductor compiles this was

    def __repr__(self) -> str:
        return f"<Schedule of {self.graph}: {count_text([self])}>"


def with_names(schedules: Iterable[Schedule]) -> list[tuple[Schedule, list[str]]]:
    """Kernels are numbered through all graphs, so that a name such as `k3 abs+amax` means one kernel of a trace."""
    named, count = [], 0
    for schedule in schedules:
        names = [f"k{count + index} {kernel.title}" for index, kernel in enumerate(schedule.kernels)]
        named.append((schedule, names))
        count += len(names)
    return named


def count_text(schedules: Iterable[Schedule]) -> str:
    kinds = Counter(kernel.kind for schedule in schedules for kernel in schedule.kernels)
    total = f"{kinds.total()} kernel{'' if kinds.total() == 1 else 's'}"
    return f"{total} ({kinds['generated']} generated, {kinds['library']} library)"


def costliest_kinds(schedule: Schedule, boundaries: Iterable[Boundary]) -> list[list[Boundary]]:
    """Boundaries, with those together that repeat from layer to layer."""
    titles = [kernel.title for kernel in schedule.kernels]
    costliest = sorted(boundaries, key=lambda boundary: -boundary.nbytes)
    return list(grouped(((titles[b.first], titles[b.second], b.cause, b.nbytes), b) for b in costliest).values())


@dataclass
class Meeting:
    """Two kernels that pass or share values. Each value comes with the bytes that one kernel would save on it."""

    first: int
    second: int
    passed: dict[str, int] = field(default_factory=dict)
    shared: dict[str, int] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(self.passed.values()) + sum(self.shared.values())

    @property
    def main_value(self) -> str:
        values = self.passed or self.shared
        return max(values, key=values.__getitem__)


def meetings(
    reads: Sequence[Bytes], writes: Sequence[Bytes], outputs: Collection[str], generated: Collection[int] = ()
) -> list[Meeting]:
    """`reads` and `writes` have each kernel's values with their bytes, in launch order. A value has one writer.

    Only two `generated` kernels could be one, so library calls between them do not count towards the limit on readers.
    """
    writers = {value: index for index, values in enumerate(writes) for value in values}
    readers = grouped((value, index) for index, values in enumerate(reads) for value in values)
    found: dict[tuple[int, int], Meeting] = {}

    def meeting(first: int, second: int) -> Meeting:
        return found.setdefault((first, second), Meeting(first, second))

    for value, kernels in readers.items():
        loops = deque[int](maxlen=MOST_EARLIER_READERS)
        for place, reader in enumerate(kernels):
            read, writer = reads[reader][value], writers.get(value)
            if writer is not None and writer < reader:
                is_only_for_it = read and len(kernels) == 1 and value not in outputs
                meeting(writer, reader).passed[value] = read + (writes[writer][value] if is_only_for_it else 0)
            nearest = kernels[max(place - MOST_EARLIER_READERS, 0) : place]
            for earlier in (*nearest, *loops) if reader in generated else nearest:
                meeting(earlier, reader).shared[value] = min(read, reads[earlier][value])
            if reader in generated:
                loops.append(reader)
    return [found[pair] for pair in sorted(found)]
