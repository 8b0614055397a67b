"""The parts that a graph is cut into, and the symbolic sizes that each of them works out for itself."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.node import Target

from fxlab.graph._torch import graphs, shapes
from fxlab.graph._torch.shapes import SYMBOLIC, expr_of
from fxlab.graph.describe import target_text
from fxlab.graph.fused_ops import reference_of
from fxlab.graph.nodes import aten, is_tensor, reachable, tensors_of, val

READS_SIZE = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int, aten.sym_storage_offset.default)

Values = Mapping[sympy.Symbol, int]  # of each symbol
Ranges = dict[sympy.Symbol, tuple[int, int]]


def evaluate(size: object, values: Values) -> Any:
    if not isinstance(size, SYMBOLIC):
        return size
    kind = int if isinstance(size, torch.SymInt) else float if isinstance(size, torch.SymFloat) else bool
    return kind(expr_of(size).xreplace({symbol: sympy.Integer(value) for symbol, value in values.items()}))


def symbols_in(*nodes: fx.Node) -> set[sympy.Symbol]:
    leaves = [leaf for node in nodes for leaf in graphs.pytree.tree_leaves(val(node))]
    sizes = [size for leaf in leaves for size in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf])]
    return {symbol for size in sizes if isinstance(size, SYMBOLIC) for symbol in expr_of(size).free_symbols}


def dim_with(size: object, tensors: Sequence[fx.Node]) -> tuple[fx.Node, int] | None:
    """The first tensor that has this symbolic size, and where."""
    dims = ((node, dim, its) for node in tensors for dim, its in enumerate(val(node).shape))
    return next(((n, dim) for n, dim, its in dims if isinstance(its, SYMBOLIC) and expr_of(its) == expr_of(size)), None)


def device_of(graph: fx.Graph) -> torch.device:
    devices = (tensor.device for tensor in tensors_of(*graph.nodes))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


class Sizes:
    """The symbols of one graph: those whose values can be read off its inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        self.places = {expr: place for expr, place in shapes.size_symbols(graph).items() if expr.is_Symbol}

    def knows(self, *nodes: fx.Node) -> bool:
        return symbols_in(*nodes) <= self.places.keys()

    def is_size(self, node: fx.Node) -> bool:
        """Whether a node is arithmetic on sizes. Each part that needs it works it out, so it never crosses a cut."""
        if node.op != "call_function" or not isinstance(val(node), (*SYMBOLIC, int, float)) or not self.knows(node):
            return False
        if node.target in READS_SIZE:
            return True
        plain = not isinstance(node.target, graphs.OpOverload | graphs.HigherOrderOperator)
        return plain and all(isinstance(val(used), (*SYMBOLIC, int, float)) for used in node.all_input_nodes)

    def read(self, args: Sequence[Any]) -> tuple[int, ...]:
        """The symbols' values in one call, as a key."""
        return tuple(place.read(args) for place in self.places.values())

    def values(self, sizes: Sequence[int]) -> dict[sympy.Symbol, int]:
        return dict(zip(self.places, sizes, strict=True))


class Part:
    """Some nodes of a graph, in order and without sizes, with what goes into them and what comes out.

    An engine's inputs are `tensors`, then one for each of `carried`.
    """

    def __init__(self, nodes: Sequence[fx.Node], sizes: Sizes, embed_constants: bool = True) -> None:
        self.nodes, self.sizes, inside = list(nodes), sizes, set(nodes)
        used = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
        self.constants = [node for node in used if node.op == "get_attr" and embed_constants]
        self.inputs = [node for node in used if node not in self.constants]
        self.tensors = list(filter(is_tensor, self.inputs))
        self.outputs = [n for n in nodes if any(user not in inside and not sizes.is_size(user) for user in n.users)]
        numbers = [node for node in self.inputs if not is_tensor(node)]
        self.arithmetic = sorted(reachable(numbers, lambda size: () if self.is_read(size) else size.all_input_nodes))
        # Engines take only tensors. A size that no input has arrives as the length of an uninitialised one.
        symbolic = [n for n in self.arithmetic if self.is_read(n) and isinstance(val(n), torch.SymInt)]
        self.carried = [node for node in symbolic if not dim_with(val(node), self.tensors)]

    def is_read(self, size: fx.Node) -> bool:
        """Whether a size comes from outside, and is not computed from others."""
        return size.target in READS_SIZE or not self.sizes.is_size(size)

    def module(self) -> fx.GraphModule:
        """The part as it stands, from `inputs` to `outputs`."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in self.inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = val(node)
        for node in (*self.constants, *self.nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.outputs))
        return fx.GraphModule({str(node.target): graphs.attribute_of(node) for node in self.constants}, graph)

    def text(self) -> str:
        """All that decides the ONNX model: ops, edges, literals with their types, shapes, dtypes and constants."""
        order = (*self.tensors, *self.constants, *self.arithmetic, *self.nodes)
        numbers = {node: f"%{index}" for index, node in enumerate(order)}
        lines = [f"input {_type_text(node)}" for node in self.tensors]
        lines += [f"constant {_type_text(node)} {_digest(graphs.attribute_of(node))}" for node in self.constants]
        for node in (*self.arithmetic, *self.nodes):
            if node in self.arithmetic and self.is_read(node):
                lines.append(f"size {val(node)}")
            else:
                arguments = fx.map_arg((node.args, node.kwargs), numbers.__getitem__)
                lines.append(f"{_op_text(node.target)} {arguments!r} {_type_text(node)}")
        return "\n".join([*lines, f"return {[numbers[node] for node in self.outputs]}"])


def _type_text(node: fx.Node) -> str:
    leaves = graphs.pytree.tree_leaves(val(node))
    return " ".join(f"{v.dtype}{list(v.shape)}" if isinstance(v, torch.Tensor) else str(v) for v in leaves)


def _op_text(target: Target) -> str:
    reference = reference_of(target)
    return target_text(target) if reference is None else f"{target} {_source_digest(reference)}"


@functools.lru_cache(maxsize=1024)
def _source_digest(reference: Callable[..., object]) -> str:
    try:  # a fused op means what its reference says, and that can be edited
        source = inspect.getsource(inspect.getmodule(reference) or reference).encode()
    except (OSError, TypeError):
        source = repr((reference.__code__.co_code, reference.__code__.co_consts, reference.__code__.co_names)).encode()
    return hashlib.sha256(source).hexdigest()


def _digest(tensor: torch.Tensor) -> str:
    with graphs.real_tensors():
        flat = tensor.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
        return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest() if flat.numel() else ""
