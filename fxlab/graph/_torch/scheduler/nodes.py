"""Reading one scheduler node: its loops, and the bytes that it moves."""

import hashlib
import math
from collections.abc import Iterable

import sympy
from torch import fx
from torch._inductor import ir
from torch._inductor.dependencies import Dep, MemoryDep, WeakDep
from torch._inductor.scheduler import BaseSchedulerNode, NopKernelSchedulerNode, SchedulerNode
from torch._inductor.virtualized import V


def is_kernel(node: BaseSchedulerNode) -> bool:
    """Picking a result out of a tuple runs nothing, nor does a `cat` whose parts are written in place."""
    return not isinstance(node, NopKernelSchedulerNode) and not isinstance(node.node, ir.MultiOutput)


def digest_of(gm: fx.GraphModule) -> str:
    lines = (f"{node.name} {getattr(node.meta.get('val'), 'shape', '')}" for node in gm.graph.nodes)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def hint(size: sympy.Expr | int) -> int:
    """A size as it was in the example call. One that depends on data counts as 0."""
    if isinstance(size, int | sympy.Integer):
        return int(size)
    return int(V.graph.sizevars.optimization_hint(size, fallback=0))


def ranges_of(node: BaseSchedulerNode) -> tuple[list[sympy.Expr], list[sympy.Expr]]:
    """The parallel and the reduced loops of the node's largest part, and of a reduction among equals."""
    parts = [part.get_ranges() for part in node.get_nodes() if isinstance(part, SchedulerNode)]
    parallel, reduced = max(parts, key=lambda part: (hint(math.prod([*part[0], *part[1]])), len(part[1])))
    return list(parallel), list(reduced)


def loops_text(node: BaseSchedulerNode) -> str:
    """Such as "8×4, reducing 32"."""
    parallel, reduced = ("×".join(map(str, sizes)) for sizes in ranges_of(node))
    return ", ".join(filter(None, (parallel, reduced and f"reducing {reduced}"))) or "1"


def buffer_bytes(name: str) -> int:
    real_name = V.graph.scheduler.mutation_real_name.get(name, name)
    return _tensor_bytes(V.graph.try_get_buffer(name)) or _tensor_bytes(V.graph.try_get_buffer(real_name))


def _tensor_bytes(value: object) -> int:
    if not isinstance(value, ir.IRNode) or not value.has_tensor_output():
        return 0
    sizes, strides = value.get_size(), value.maybe_get_stride() or ()
    if len(strides) == len(sizes):  # a view that Inductor has not laid out yet has the strides of its base
        sizes = [size for size, stride in zip(sizes, strides, strict=True) if stride != 0]  # a broadcast is stored once
    return hint(math.prod(sizes)) * value.get_dtype().itemsize


def loop_traffic(deps: Iterable[Dep]) -> dict[str, int]:
    """Each element counts once, however often the loops touch it. A dependency that only orders two nodes has 0."""
    touched: dict[str, int] = {}
    for dep in deps:
        if not isinstance(dep, WeakDep):
            touched[dep.name] = touched.get(dep.name, 0) + (_bytes_touched(dep) if isinstance(dep, MemoryDep) else 0)
    return {name: min(nbytes, buffer_bytes(name)) for name, nbytes in touched.items()}


def _bytes_touched(dep: MemoryDep) -> int:
    used, is_indirect = dep.index.free_symbols, dep.is_indirect()
    sizes = [size for variable, size in zip(dep.var_names, dep.size, strict=True) if is_indirect or variable in used]
    return hint(math.prod(sizes)) * V.graph.get_dtype(dep.name).itemsize


def library_reads(node: BaseSchedulerNode) -> dict[str, int]:
    """A library call is taken to read all of each view that it is given."""
    viewed: dict[str, int] = {}
    for value in getattr(node.node, "inputs", ()):
        if isinstance(value, ir.IRNode) and (name := value.maybe_get_name()):
            viewed[name] = viewed.get(name, 0) + _tensor_bytes(value)
    names = (dep.name for dep in node.read_writes.reads if not isinstance(dep, WeakDep))
    return {name: min(buffer_bytes(name), viewed.get(name) or buffer_bytes(name)) for name in names}
