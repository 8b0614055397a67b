"""Every reason why two kernels are apart, with its sentence and the way out, and the tests that find it.

The scheduler logs only the first test that a pair fails, and it tries its rules of thumb before it asks whether the
fusion is possible at all. So this asks first what would make one kernel wrong or impossible, with the scheduler's
own tests, and turns to the logged refusal only if nothing would.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import sympy
from torch._inductor import config
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.dependencies import Dep, MemoryDep, WeakDep
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from fxlab.graph._torch.scheduler.nodes import hint, ranges_of
from fxlab.trace.kernels import BoundaryCause

Node = BaseSchedulerNode


class Obstacle(NamedTuple):
    """What keeps two kernels apart. `explain/kernels.py` fills in the sentence, in the model's terms."""

    cause: BoundaryCause
    sentence: str
    way_out: Literal["", "raise", "lower", "new tensor", "layout", "blocks", "parts", "index first"] = ""  # to try
    setting: str = ""  # the limit in Inductor's config that the pair has met
    buffer: str = ""  # that it is about, if not the largest at which the two meet
    figure: int = 0  # the block's size, the shift, or the setting's value
    between: int | None = None  # a kernel that must run after the one and before the other
    can_force: bool = False

    def at(self, buffer: str, figure: int = 0) -> "Obstacle":
        return self._replace(buffer=buffer, figure=figure)


LIBRARY = Obstacle("library_call", "{meeting}, but {library}, so {size} go through memory.")
DEVICE = Obstacle("device", "{meeting}, but one kernel runs on {first_device} and the other on {second_device}.")
STREAM = Obstacle("device", "{meeting}, but the two run on different streams.")
BETWEEN = Obstacle(
    "cycle",
    "{meeting}, but {between} needs the earlier kernel's result and feeds the later one, so it must run between them.",
)
OVERWRITES = Obstacle(
    "mutation", "{second} writes into {value} in place, so {first} must be done with all of it first.", "new tensor"
)
SCATTERS = Obstacle(
    "mutation",
    "{first} writes in place at positions that are known only at run time, so {second} waits until every "
    "write is done.",
)
SIZES = Obstacle("ranges", "{meeting}, but the loops differ in size: [{first_loops}] and then [{second_loops}].")
NESTING = Obstacle(
    "ranges",
    "{meeting}, but the loops are nested differently, [{first_loops}] and then [{second_loops}], and the code "
    "generator cannot run one inside the other.",
)
WHOLE_REDUCTION = Obstacle(
    "ranges",
    "{meeting}, which is complete only after the whole loop [{first_loops}], so it waits for a second loop "
    "[{second_loops}].",
)
GATHER = Obstacle(
    "indexing",
    "{second} reads {value} at positions that are known only at run time, so all of it must be written first.",
    "index first",
)
BLOCKS = Obstacle(
    "indexing",
    "{value} is written once per block of {figure} and read once per element, so {second} waits for a second loop.",
    "blocks",
)
SHIFT = Obstacle(
    "indexing",
    "{second} reads {value} {figure} element(s) away from where the same step of the loop writes it, so all of "
    "it must be written first.",
)
ORDER = Obstacle(
    "indexing",
    "{value} is written in one order [{first_loops}] and {second} reads it in another [{second_loops}], as "
    "after a transpose or a reduction over an outer dimension.",
    "layout",
)
JOINED = Obstacle(
    "indexing",
    "{value} is written as one part of a concatenation, and {second} reads the whole, so it waits for all the parts.",
    "parts",
)
OTHER_INDEX = Obstacle(
    "indexing",
    "{second} reads {value} at other positions than the same step of the loop [{first_loops}] writes, so all "
    "of it must be written first.",
)
TEMPLATE = Obstacle(
    "limit",
    "{meeting}, but one of them is generated from a template, such as a matmul's, which takes in only simple "
    "elementwise work, and only where that measured faster.",
)
FOREACH = Obstacle(
    "limit",
    "{meeting}, but one of them runs over a list of tensors, and fuses only with work that lines up with that list.",
)
UNFUSABLE = Obstacle("limit", "{meeting}, but the lowering of one of them forbids fusing it.")
TOO_MANY_OPS = Obstacle(
    "limit", "{meeting}, but one kernel may hold at most {figure} operations.", "raise", "max_fusion_size"
)
TOO_MANY_SIDE_BY_SIDE = Obstacle(
    "limit",
    "{meeting}, but a C++ loop takes at most {figure} operations side by side.",
    "raise",
    "cpp.max_horizontal_fusion_size",
)
TOO_MANY_BUFFERS = Obstacle(
    "limit",
    "{meeting}, but one kernel may read and write at most {figure} tensors.",
    "raise",
    "max_fusion_unique_io_buffers",
)
UNTRIED = Obstacle(
    "limit",
    "{meeting}, but the scheduler tries each user of a tensor only with the next {figure}.",
    "raise",
    "max_fusion_buffer_group_pairwise_attempts",
)
ROUNDS = Obstacle(
    "limit", "{meeting}, but one of them took shape in the scheduler's last round, so the pair was never tried."
)
DIFFERENT_PARTS = Obstacle(
    "heuristic",
    "{meeting}, but not the same elements in the same steps, so the scheduler expects no gain from one loop.",
)
LITTLE_SHARED = Obstacle(
    "heuristic",
    "{meeting}, but they share under {figure} bytes, which the scheduler holds not worth a fusion.",
    "lower",
    "score_fusion_memory_threshold",
)
FAR_APART = Obstacle(
    "heuristic",
    "{meeting}, but they are far apart in the graph, and the scheduler fears keeping a result alive for that long.",
)
PEAK_MEMORY = Obstacle(
    "heuristic",
    "{meeting}, but apart they can reuse a buffer, and the scheduler values that memory above the {size} that "
    "one kernel would save.",
)
TILING = Obstacle(
    "heuristic", "{meeting}, but each prefers other tiles, and the scheduler expects one tiling to be slower."
)
MEASURED_SLOWER = Obstacle("heuristic", "{meeting}, but Inductor tried them as one kernel, and saw no gain.")
UNKNOWN = Obstacle("unknown", "{meeting}, and fxlab cannot tell why the scheduler kept the two apart.")


# For each two nodes that the scheduler has tried, by their names: the last reason that it logged, which may be none.
Refusals = Mapping[tuple[str, str], str]

# By the start of the reason that the scheduler logs.
_RULES_OF_THUMB = {
    "no shared data": DIFFERENT_PARTS,
    "exceeds max fusion": TOO_MANY_OPS,
    "fusion_prevent_too_many_reads_and_writes": TOO_MANY_BUFFERS,
    "score_fusion_memory_threshold": LITTLE_SHARED,
    "Nodes are too far away": FAR_APART,
    "Fusion will increase peak memory": PEAK_MEMORY,
    "tiling mismatch": TILING,
    "invalid tiling": TILING,
    "register spilling": MEASURED_SLOWER,
}
NO_BACKEND_LIMITS = {
    "cpp.max_horizontal_fusion_size": 2**31,
    "triton.tiling_prevents_pointwise_fusion": False,
    "triton.tiling_prevents_reduction_fusion": False,
}


def obstacle_between(scheduler: Scheduler, first: Node, second: Node, refusals: Refusals) -> Obstacle:
    """For two generated kernels on one device, with no kernel that must run between them."""
    reasons = (find(scheduler, first, second) for find in (_special_kernel, _mutation, _other_indices, _other_loops))
    return next(filter(None, reasons), None) or _rule_of_thumb(scheduler, first, second, refusals)


def _special_kernel(scheduler: Scheduler, first: Node, second: Node) -> Obstacle | None:
    streams = getattr(scheduler, "node_to_stream", {})
    if len({streams.get(first), streams.get(second)} - {None}) > 1:
        return STREAM
    if first.is_template() or second.is_template():
        return TEMPLATE
    if first.is_foreach() or second.is_foreach():
        return FOREACH
    if (first.get_buffer_names() | second.get_buffer_names()) & V.graph.no_fuse_buffer_names:
        return UNFUSABLE
    return None


def _mutation(scheduler: Scheduler, first: Node, second: Node) -> Obstacle | None:
    written = {dep.name: dep for dep in first.read_writes.writes}
    for dep in second.unmet_dependencies:
        if dep.name not in first.get_buffer_names():
            continue
        if isinstance(dep, WeakDep):
            if not scheduler.fusable_weak_dep(dep, first, second):
                return OVERWRITES.at(scheduler.mutation_real_name.get(dep.mutating_buf, dep.mutating_buf))
        elif isinstance(write := written.get(dep.name), MemoryDep) and (write.mode is not None or write.is_indirect()):
            return SCATTERS.at(dep.name)
        elif not isinstance(dep, MemoryDep) and not (write and _is_fusable(scheduler, dep, write)):
            return OVERWRITES.at(dep.name)
    return None


def _is_fusable(scheduler: Scheduler, read: Dep, write: Dep) -> bool:
    read, write = read.rename(scheduler.mutation_renames), write.rename(scheduler.mutation_renames)
    return isinstance(write, MemoryDep) and scheduler.fusable_read_and_write(read, write)


def _other_indices(scheduler: Scheduler, first: Node, second: Node) -> Obstacle | None:
    for read in second.unmet_dependencies:
        if not isinstance(read, MemoryDep) or read.name not in first.get_buffer_names():
            continue
        writes = [dep for dep in first.read_writes.writes if dep.name == read.name and isinstance(dep, MemoryDep)]
        if writes and not any(_is_fusable(scheduler, read, write) for write in writes):
            if not _have_equal_sizes(first, second):
                return SIZES.at(read.name)
            return _index_difference(read, writes[0])
    return None


def _have_equal_sizes(first: Node, second: Node) -> bool:
    """Whether one has as many steps as the other, or as the other has results."""
    (outer, inner), (other_outer, other_inner) = (map(math.prod, ranges_of(node)) for node in (first, second))
    pairs = ((outer * inner, other_outer * other_inner), (outer, other_outer * other_inner))
    return any(sympy.expand(one - other) == 0 for one, other in (*pairs, (outer * inner, other_outer)))


def _index_difference(read: MemoryDep, write: MemoryDep) -> Obstacle:
    if read.is_indirect():
        return GATHER.at(read.name)
    divisors = {term.args[1] for term in read.index.atoms(FloorDiv, ModularIndexing)} - {1}
    for divisor in divisors:
        if sympy.expand(divisor * math.prod(write.size) - math.prod(read.size)) == 0:
            return BLOCKS.at(read.name, hint(divisor))
    shift = read.index - write.index
    if shift.is_number and shift != 0:
        return SHIFT.at(read.name, int(abs(shift)))
    is_linear = not read.index.has(FloorDiv, ModularIndexing)
    reads_all = sympy.expand(read.get_numel() - write.get_numel()) == 0
    return (ORDER if is_linear and reads_all else OTHER_INDEX).at(read.name)


def _is_vertical(first: Node, second: Node) -> bool:
    return bool(first.get_operation_names() & second.ancestors)


def _backend_accepts(scheduler: Scheduler, first: Node, second: Node) -> bool:
    backend = scheduler.get_backend(first.get_device())
    if _is_vertical(first, second):
        return bool(backend.can_fuse_vertical(first, second))
    return bool(backend.can_fuse_horizontal(*in_tried_order(first, second)))


def in_tried_order(first: Node, second: Node) -> tuple[Node, Node]:
    """The launch order is chosen after the fusions, and may swap two nodes that do not depend on each other."""
    is_swapped = second.min_order < first.min_order and not _is_vertical(first, second)
    return (second, first) if is_swapped else (first, second)


def _other_loops(scheduler: Scheduler, first: Node, second: Node) -> Obstacle | None:
    if _backend_accepts(scheduler, first, second):
        return None
    with config.patch(NO_BACKEND_LIMITS):
        only_a_limit = _backend_accepts(scheduler, first, second)
    if only_a_limit:
        is_cpp = isinstance(scheduler.get_backend(first.get_device()), CppScheduling)
        return _forceable(TOO_MANY_SIDE_BY_SIDE if is_cpp else TILING)
    parallel, reduced = ranges_of(first)
    if reduced and math.prod(parallel) == 1 and _is_vertical(first, second):
        return WHOLE_REDUCTION
    return NESTING if _have_equal_sizes(first, second) else SIZES


def _rule_of_thumb(scheduler: Scheduler, first: Node, second: Node, refusals: Refusals) -> Obstacle:
    names = first.get_name(), second.get_name()
    reason = refusals.get(names, refusals.get(names[::-1]))
    if reason is None:
        common = first.used_buffer_names() & second.used_buffer_names()
        users = (sum(name in node.used_buffer_names() for node in scheduler.nodes) for name in common)
        are_crowded = all(count > config.max_fusion_buffer_group_pairwise_attempts + 1 for count in users)
        return _forceable(UNTRIED if are_crowded else ROUNDS)
    if not reason and config.benchmark_fusion:
        return _forceable(MEASURED_SLOWER)
    known = (_forceable(obstacle) for start, obstacle in _RULES_OF_THUMB.items() if reason.startswith(start))
    return next(known, UNKNOWN)


def _forceable(obstacle: Obstacle) -> Obstacle:
    """Mark an obstacle without which the two would be correct as one kernel, and read its setting."""
    return obstacle._replace(can_force=True, figure=getattr(config, obstacle.setting) if obstacle.setting else 0)
