"""Compiling for an experiment: to count kernels, with two of them joined by force, or with marks that time each."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import cast

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab.errors import UsageError
from fxlab.graph._torch import graphs, hooks, inductor
from fxlab.graph._torch.scheduler.nodes import digest_of, is_kernel
from fxlab.graph._torch.scheduler.obstacles import NO_BACKEND_LIMITS, in_tried_order

_MARK = "fxlab_mark"
Nodes = list[BaseSchedulerNode]


class _Scheduled(BaseException):
    """Ends a compile. Inductor would wrap and log an `Exception`."""


def count_kernels(function: Callable[..., object], examples: Iterable[torch.Tensor], **settings: object) -> int:
    """How many kernels Inductor makes of a function, at the examples' sizes. No code is generated."""
    mode = graphs.new_fake_mode()
    fakes = [graphs.fake_like(example, mode) for example in examples]

    def stop(nodes: Nodes) -> Nodes:
        raise _Scheduled(sum(map(is_kernel, nodes)))

    with graphs.real_tensors(), hooks.unobserved(), config.patch({**settings, "_post_fusion_custom_pass": stop}):
        with graphs.faking(mode):
            gm = make_fx(lambda *args: graphs.pytree.tree_leaves(function(*args)))(*fakes)
        try:
            with inductor.graph_caches_bypassed(threading.get_ident()):
                inductor.compile_for_fakes(gm, fakes)
        except _Scheduled as scheduled:
            return int(scheduled.args[0])
    return 0  # Inductor leaves a graph without any work alone


class _WithoutRulesOfThumb(InductorChoices):
    """Inductor keeps here the tests that correctness does not need."""

    @staticmethod
    def can_fuse(*_: object, **__: object) -> bool:
        return True

    can_fuse_vertical = can_fuse_horizontal = can_fuse


@contextlib.contextmanager
def forcing_fusion(digest: str, first: Collection[str], second: Collection[str]) -> Iterator[None]:
    """In the graph with this digest, join the kernels with these operations, after all of the scheduler's fusions.

    The scheduler's own tests of correctness still decide, so look at the schedule to see whether it happened.
    """

    def fuse_nodes(inner: Callable[..., Nodes], scheduler: Scheduler, nodes: Nodes) -> Nodes:
        nodes = inner(scheduler, nodes)
        by_operations = {frozenset(node.get_operation_names()): node for node in nodes}
        one, other = by_operations.get(frozenset(first)), by_operations.get(frozenset(second))
        if one and other and digest_of(cast(fx.GraphModule, V.graph.module)) == digest:
            return _joined(scheduler, nodes, *in_tried_order(one, other))
        return nodes

    with inductor.graph_caches_bypassed(), hooks.hooked(Scheduler.fuse_nodes, fuse_nodes):
        yield


def _joined(scheduler: Scheduler, nodes: Nodes, first: BaseSchedulerNode, second: BaseSchedulerNode) -> Nodes:
    with config.patch(NO_BACKEND_LIMITS), V.set_choices_handler(_WithoutRulesOfThumb()):
        if not scheduler.can_fuse(first, second) or scheduler.will_fusion_create_cycle(first, second):
            return nodes
        fused = scheduler.get_backend(first.get_device()).fuse(first, second)
    scheduler.name_to_fused_node.update({part.get_name(): fused for part in fused.get_nodes()})
    remaining = [fused, *(node for node in nodes if node is not first and node is not second)]
    return scheduler.topological_sort_schedule(sorted(remaining, key=lambda node: node.min_order))


@contextlib.contextmanager
def compiling_with_marks(mark: Callable[[int, str], None]) -> Iterator[None]:
    """What is compiled in the block calls `mark` before each kernel, and after the last.

    `mark` gets the compile's serial number, and the name of the kernel's first operation or else "". The fusions stay
    as they are, but each C++ loop nest becomes a function of its own.
    """

    def write_mark(scheduler: Scheduler, operation: str) -> None:
        if V.graph.cpp_wrapper:
            raise UsageError("Kernels cannot be timed inside a C++ wrapper. Switch Inductor's cpp_wrapper off.")
        scheduler.flush()
        V.graph.wrapper_code.writeline(f"{_MARK}({scheduler.post_grad_graph_id}, {operation!r})")

    def start_node(inner: Callable[..., None], scheduler: Scheduler, node: BaseSchedulerNode) -> None:
        if is_kernel(node):
            write_mark(scheduler, next(iter(node.get_operation_names())))
        inner(scheduler, node)

    def generate(inner: Callable[..., None], scheduler: Scheduler, nodes: Nodes) -> None:
        inner(scheduler, nodes)
        write_mark(scheduler, "")

    def load(inner: Callable[..., object], graph: GraphLowering) -> object:
        module = inner(graph)
        setattr(module, _MARK, mark)
        return module

    with (
        inductor.graph_caches_bypassed(),
        hooks.hooked(Scheduler.enter_context, start_node),
        hooks.hooked(Scheduler._codegen, generate),
        hooks.hooked(GraphLowering.compile_to_module, load),
    ):
        yield
