"""Which kernels meet at a value, and how much memory traffic it costs that they are two."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

# A mask that every layer reads would otherwise make the number of pairs grow with the square of the layers.
MOST_EARLIER_READERS = 8


@dataclass
class Meeting:
    """Each value comes with the bytes that one kernel would save on it."""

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
    reads: Sequence[Mapping[str, int]],
    writes: Sequence[Mapping[str, int]],
    outputs: Collection[str],
    generated: Collection[int] = (),
) -> list[Meeting]:
    """`reads` and `writes` have each kernel's values with their bytes, in launch order. A value has one writer.

    Only two `generated` kernels could be one, so library calls between them do not count towards the limit above.
    """
    writers = {value: index for index, values in enumerate(writes) for value in values}
    readers: dict[str, list[int]] = {}
    for index, values in enumerate(reads):
        for value in values:
            readers.setdefault(value, []).append(index)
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
