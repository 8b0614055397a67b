"""Hooks that tell of each graph that Inductor schedules. They change nothing in the compile."""

import operator
import textwrap
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import fx
from torch._inductor.codegen.cpp import KernelGroup
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler, WhyNoFuse
from torch._inductor.virtualized import V

from fxlab.graph._torch import inductor, watching
from fxlab.graph._torch.scheduler.origins import LoweredNodes
from fxlab.graph._torch.scheduler.reading import KernelFacts, ScheduleFacts

Nodes = Sequence[BaseSchedulerNode]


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
