"""Reading each graph that Inductor schedules: its kernels, and what keeps them apart. The compile is not changed."""

import operator
import textwrap
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import fx
from torch._inductor.codegen.cpp import KernelGroup
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import BaseSchedulerNode, NopKernelSchedulerNode, Scheduler, WhyNoFuse
from torch._inductor.virtualized import V

from fxlab.graph._torch import graphs, inductor, watching
from fxlab.graph._torch.scheduler import nodes, obstacles
from fxlab.graph._torch.scheduler.obstacles import Obstacle, Refusals, obstacle_between
from fxlab.graph._torch.scheduler.origins import LoweredNodes
from fxlab.trace.kernels import KernelKind, meetings

Nodes = Sequence[BaseSchedulerNode]


@dataclass
class KernelFacts:
    kind: KernelKind
    nodes: list[fx.Node]
    operations: tuple[str, ...]
    device: str
    reads: dict[str, int]  # bytes by buffer
    writes: dict[str, int]
    loops: str = ""
    is_copy: bool = False  # whether all it does is lay out an input of its node, which is a library call
    function: str = ""
    code: str = ""


class ScheduleFacts:
    """What the scheduler made of the current graph. Read it before code is generated, which changes the loops."""

    def __init__(self, scheduler: Scheduler, lowered: LoweredNodes, refusals: Refusals) -> None:
        self.gm, self.lowered = cast(fx.GraphModule, V.graph.module), lowered
        # False for the body of a `cond` or a loop, and for what Inductor compiles for itself.
        self.is_whole_graph = V.graph.name is None and not V.graph.is_const_graph
        self.digest, self.serial = nodes.digest_of(self.gm), scheduler.post_grad_graph_id
        self.kernels: list[KernelFacts] = []
        self._scheduler, self._refusals = scheduler, refusals
        self._nodes: list[BaseSchedulerNode] = []
        self._parts: dict[str, list[str]] = {}  # for a buffer that no kernel writes as a whole, those that fill it
        self._writers: dict[str, set[int]] = {}  # by buffer, the kernels that must have run before it is read
        self._ancestors: list[int] = []  # for each kernel, a bit for each kernel that must run before it
        for node in scheduler.nodes:
            self._add(node)
        outputs = {part for name in V.graph.get_output_names() for part in self._parts.get(name, [name])}
        outputs |= scheduler.mutation_real_name.keys()
        generated = {place for place, kernel in enumerate(self.kernels) if kernel.kind == "generated"}
        pairs = meetings([k.reads for k in self.kernels], [k.writes for k in self.kernels], outputs, generated)
        self.pairs = [(pair, self._obstacle(pair.first, pair.second)) for pair in pairs]

    def _add(self, node: BaseSchedulerNode) -> None:
        parents = {kernel for dep in node.unmet_dependencies for kernel in self._writers.get(dep.name, ())}
        if nodes.is_kernel(node):
            self._writers |= {name: {len(self.kernels)} for name in node.get_buffer_names()}
            self._nodes.append(node)
            self.kernels.append(self._library_call(node) if node.is_extern() else self._generated(node))
            ancestors = 0
            for parent in parents:
                ancestors |= self._ancestors[parent] | 1 << parent
            self._ancestors.append(ancestors)
            return
        for name in node.get_buffer_names():
            self._writers[name] = parents
            if isinstance(node, NopKernelSchedulerNode):
                self._parts[name] = [part for dep in node.read_writes.reads for part in self._filled_by(dep.name)]
            elif parents:  # one result of a library call that has several
                self.kernels[max(parents)].writes[name] = nodes.buffer_bytes(name)

    def _filled_by(self, name: str) -> list[str]:
        return self._parts.get(name) or [name]

    def _by_part(self, traffic: dict[str, int]) -> dict[str, int]:
        """Share out the bytes read from a concatenation among the buffers that fill it."""
        split: dict[str, int] = {}
        for name, nbytes in traffic.items():
            parts = self._filled_by(name)
            for part in parts:
                share = nodes.buffer_bytes(part) / (nodes.buffer_bytes(name) or 1) if len(parts) > 1 else 1
                split[part] = split.get(part, 0) + round(nbytes * share)
        return split

    def _library_call(self, node: BaseSchedulerNode) -> KernelFacts:
        names = list(node.get_buffer_names())
        makers = {self.lowered.maker_of(name) for name in names}
        return KernelFacts(
            "library",
            self.lowered.in_order({maker for maker in makers if maker and maker.op == "call_function"}),
            tuple(node.get_operation_names()),
            str(node.get_device() or ""),
            self._by_part(nodes.library_reads(node)),
            {name: nodes.buffer_bytes(name) for name in names},
            function=getattr(node.node, "python_kernel_name", None) or "",
        )

    def _generated(self, node: BaseSchedulerNode) -> KernelFacts:
        real_names, own = self._scheduler.mutation_real_name, node.get_buffer_names()
        members: set[fx.Node] = set()
        for part in node.get_nodes():
            names = {dep.name for dep in part.read_writes.reads}
            names |= {real_names.get(name, name) for name in names}
            for name in part.get_buffer_names():
                members |= self.lowered.computed_by(name, names)
        reads = nodes.loop_traffic(dep for dep in node.read_writes.reads if dep.name not in own)
        writes = nodes.loop_traffic(node.read_writes.writes)
        if node.is_template():  # its dependencies do not say which elements it touches
            reads, writes = ({name: nodes.buffer_bytes(name) for name in traffic} for traffic in (reads, writes))
        working = [n for n in members if n.target is not torch.ops.aten.clone.default and not graphs.is_view(n.target)]
        return KernelFacts(
            "generated",
            self.lowered.in_order(members),
            tuple(node.get_operation_names()),
            str(node.get_device()),
            self._by_part(reads),
            writes,
            nodes.loops_text(node),
            is_copy=len(working) == 1 and all(map(self.lowered.is_for_library_call, own)),
        )

    def _obstacle(self, first: int, second: int) -> Obstacle:
        one, other = self.kernels[first], self.kernels[second]
        if one.device and other.device and one.device != other.device:
            return obstacles.DEVICE
        if "library" in (one.kind, other.kind):
            return obstacles.LIBRARY
        if (between := self._between(first, second)) is not None:
            return obstacles.BETWEEN._replace(between=between)
        # A buffer of the first kernel that the second reads as part of a larger one.
        parts = (part for dep in self._nodes[second].read_writes.reads for part in self._parts.get(dep.name, ()))
        if joined := next((part for part in parts if part in one.writes), ""):
            return obstacles.JOINED.at(joined)
        return obstacle_between(self._scheduler, self._nodes[first], self._nodes[second], self._refusals)

    def _between(self, first: int, second: int) -> int | None:
        """A kernel on a path from the one to the other: the first library call there, as that is the real wall."""
        before_second = (index for index in range(first + 1, second) if self._ancestors[second] >> index & 1)
        on_a_path = (index for index in before_second if self._ancestors[index] >> first & 1)
        earliest = next(on_a_path, None)
        if earliest is None or self.kernels[earliest].kind == "library":
            return earliest
        return next((index for index in on_a_path if self.kernels[index].kind == "library"), earliest)


@dataclass
class _Notes:
    """What is seen of one graph, from its lowering until its code is generated.

    Code is keyed by operation, as the C++ backend makes new scheduler nodes of a fused one.
    """

    definitions: dict[str, str]  # the source of each function; a subgraph shares these with its parent
    lowered: LoweredNodes = field(default_factory=LoweredNodes)
    refusals: dict[tuple[str, str], str] = field(default_factory=dict)
    loop_nests: dict[str, list[object]] = field(default_factory=dict)  # lines of C++
    functions: dict[str, list[str]] = field(default_factory=dict)
    cpp_nodes: Nodes = ()  # those of the C++ function whose call is being written

    def add_code(self, kernel: KernelFacts) -> None:
        """Call this while the graph is still the current one: a store is dropped late, if nobody reads its buffer."""
        functions = dict.fromkeys(function for name in kernel.operations for function in self.functions.get(name, ()))
        if lines := [line for name in kernel.operations for line in self.loop_nests.get(name, ())]:
            texts = (line() if callable(line) else line for line in lines)
            kernel.code = textwrap.dedent("\n".join(text for text in texts if isinstance(text, str))).strip("\n")
        else:
            kernel.code = "\n\n".join(inductor.kernel_source(self.definitions.get(name, "")) for name in functions)
        kernel.function = ", ".join(functions) or kernel.function
        kernel.writes = {name: size for name, size in kernel.writes.items() if name not in V.graph.removed_buffers}


def watch_scheduler(watch: watching.Watch, tell: Callable[[ScheduleFacts], None]) -> None:
    """Call `tell` for each graph once its code is generated. On a hit in Inductor's graph cache there is none."""
    notes_of = weakref.WeakKeyDictionary[GraphLowering, _Notes]()

    def current() -> _Notes:
        return notes_of.get(V.graph) or _Notes({})  # what is noted of a graph that was not lowered here is dropped

    def lower(inner: watching.Inner, graph: GraphLowering, node: fx.Node) -> object:
        known = len(graph.buffers)
        value = inner(graph, node)
        if node.graph is graph.module.graph:  # some lowerings run the nodes of a small graph of their own
            if graph not in notes_of:
                parent = notes_of.get(getattr(graph, "parent", graph))
                notes_of[graph] = _Notes(parent.definitions if parent else {})
            notes_of[graph].lowered.note(node, value, graph.buffers[known:])
        return value

    def try_pair(inner: watching.Inner, scheduler: Scheduler, *nodes: BaseSchedulerNode, **options: object) -> object:
        if len(nodes) >= 2:
            current().refusals[nodes[0].get_name(), nodes[1].get_name()] = ""
        return inner(scheduler, *nodes, **options)

    def refuse(inner: watching.Inner, why: WhyNoFuse, reason: str, *args: object) -> object:
        current().refusals[_names_in(why)] = reason
        return inner(why, reason, *args)

    def generate(inner: watching.Inner, scheduler: Scheduler) -> object:
        if not (notes := notes_of.get(V.graph)):
            return inner(scheduler)
        facts = ScheduleFacts(scheduler, notes.lowered, notes.refusals)
        result = inner(scheduler)
        del notes_of[V.graph]
        for kernel in facts.kernels:
            notes.add_code(kernel)
        tell(facts)
        return result

    def write_loop_nest(inner: watching.Inner, group: KernelGroup, kernel: object, nodes: Nodes) -> object:
        known = len(group.loops_code._lines)
        result = inner(group, kernel, nodes)
        if nodes:
            current().loop_nests.setdefault(nodes[0].get_name(), []).extend(group.loops_code._lines[known:])
        return result

    def call_cpp_function(inner: watching.Inner, group: KernelGroup, *args: object) -> object:
        current().cpp_nodes = group.scheduled_nodes
        result = inner(group, *args)
        current().cpp_nodes = ()
        return result

    def define(inner: watching.Inner, wrapper: PythonWrapperCodegen, *args: str, **options: str) -> object:
        given = dict(zip(("kernel_name", "kernel_body"), args, strict=False)) | options
        current().definitions[given["kernel_name"]] = given["kernel_body"]
        return inner(wrapper, *args, **options)

    def call(inner: watching.Inner, wrapper: PythonWrapperCodegen, *args: str, **options: str) -> object:
        notes, running = current(), getattr(V.graph.scheduler, "current_node", None)
        for node in notes.cpp_nodes or (running.get_nodes() if running else ()):
            notes.functions.setdefault(node.get_name(), []).append(args[0] if args else options["kernel_name"])
        return inner(wrapper, *args, **options)

    watch.hook(GraphLowering.run_node, lower)
    watch.hook(Scheduler.can_fuse, try_pair)
    watch.hook(WhyNoFuse.__call__, refuse)
    watch.hook(Scheduler.codegen, generate)
    watch.hook(KernelGroup.finalize_kernel, write_loop_nest)
    watch.hook(KernelGroup.call_kernel, call_cpp_function)
    watch.hook(PythonWrapperCodegen.define_kernel, define)
    watch.hook(PythonWrapperCodegen.generate_kernel_call, call)


def _names_in(why: WhyNoFuse) -> tuple[str, str]:
    if hasattr(why, "name1"):  # later releases of torch keep the nodes themselves
        return operator.attrgetter("name1", "name2")(why)
    first, second = operator.attrgetter("node1", "node2")(why)
    return first.get_name(), second.get_name()
