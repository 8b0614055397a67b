"""Questions about the nodes of an ATen graph, which patterns and passes share."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import fx
from torch.fx.node import Argument, Target

from fxlab.graph._torch import graphs
from fxlab.graph._torch.shapes import same_shape, same_size

# The keys of `node.meta` under which passes leave facts for a node's record.
PARTITION = "fxlab_partition"
NOTE = "fxlab_note"
CONTENT = "fxlab_content"
MODEL_NAME = "fxlab_model_name"
MOVED_BYTES = "fxlab_moved_bytes"
NEEDS_GRADIENT = "fxlab_needs_gradient"  # on the inputs of a graph that autograd has yet to differentiate

aten = torch.ops.aten
val = graphs.value_of  # the fake tensor or the symbol that a node stands for

CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
PERMUTES = (aten.transpose.int, aten.permute.default, aten.t.default)
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
LINEARS = (aten.mm.default, aten.addmm.default)
ADD = (aten.add.Tensor, aten.add.Scalar)
MUL = (aten.mul.Tensor, aten.mul.Scalar)
DIV = (aten.div.Tensor, aten.div.Scalar)
READ_STRIDES = (aten.as_strided.default, aten.as_strided_scatter.default, aten.view.dtype, aten.view_as_complex.default)
_KEEP_ORDER = (
    *RESHAPES,
    *(aten.clone.default, aten.alias.default, aten.detach.default, aten.expand.default, aten.slice.Tensor),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
_PURE_NAMESPACES = ("aten", "prims", "fxlab", "fxlab_autograd")


# FX types each argument as a union of some twenty types. The caller knows which one an op's schema promises.


def as_node(value: object) -> fx.Node:
    assert isinstance(value, fx.Node), f"{value!r} is no node"
    return value


def node_arg(node: fx.Node, index: int = 0) -> fx.Node:
    return as_node(node.args[index])


def list_arg(node: fx.Node, index: int = 0) -> list[Any]:
    """An argument that is a list: the parts of a `cat`, or the sizes of a view."""
    items = node.args[index]
    assert isinstance(items, list | tuple), f"{items!r} is no list"
    return list(items)


def int_arg(node: fx.Node, index: int) -> int:
    """An argument that is never symbolic: a dim, or the index of a `getitem`."""
    number = node.args[index]
    assert isinstance(number, int), f"{number!r} is no integer"
    return number


def tensor_of(node: Argument) -> torch.Tensor:
    """The fake tensor of a node that is known to give one tensor."""
    tensor = val(node)
    assert isinstance(tensor, torch.Tensor), f"{node} gives no tensor"
    return tensor


def tensors_of(*nodes: fx.Node) -> list[torch.Tensor]:
    """All the fake tensors that these nodes give."""
    return [leaf for leaf in graphs.pytree.tree_leaves(list(map(val, nodes))) if isinstance(leaf, torch.Tensor)]


def op_of(node: fx.Node) -> graphs.OpOverload:
    assert isinstance(node.target, graphs.OpOverload), f"{node} calls no operator"
    return node.target


def function_of(node: fx.Node) -> Callable[..., Any]:
    """The target of a `call_function` node."""
    assert callable(node.target), f"{node} calls no function"
    return node.target


def module_of(graph: fx.Graph) -> fx.GraphModule:
    assert graph.owning_module is not None, "the graph belongs to no module"
    return graph.owning_module


def calls(node: object, *targets: object) -> TypeGuard[fx.Node]:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def is_tensor(node: object) -> TypeGuard[fx.Node]:
    return isinstance(node, fx.Node) and isinstance(val(node), torch.Tensor)


def is_number(value: object) -> TypeGuard[int | float]:
    return type(value) in (int, float)


def namespace_of(target: Target) -> str:
    """Such as "aten" or "fxlab". It is empty for what is no operator."""
    return str(getattr(target, "namespace", ""))


def op_name(node: fx.Node) -> str:
    """Without namespace and overload: "add" for `aten.add.Tensor`. It is empty for what is no operator."""
    return node.target.__name__.partition(".")[0] if isinstance(node.target, graphs.OpOverload) else ""


def is_assert(node: fx.Node) -> bool:
    return namespace_of(node.target) == "aten" and op_name(node).startswith(("_assert", "sym_constrain"))


def arguments(node: fx.Node) -> dict[str, Any]:
    return graphs.named_arguments(node.target, node.args, node.kwargs)


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def other_operand(node: fx.Node, operand: fx.Node) -> Argument:
    return node.args[1] if node.args[0] is operand else node.args[0]


def linear_operands(linear: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None]:
    """The input, the weight and the bias of a call of one of `LINEARS`."""
    return node_arg(linear, -2), node_arg(linear, -1), node_arg(linear) if calls(linear, aten.addmm.default) else None


def is_plain_linear(node: fx.Node) -> bool:
    """Whether a node is `x @ weight`, unscaled, with no bias or with one value for each column."""
    if not calls(node, *LINEARS) or node.kwargs:
        return False
    _, weight, bias = linear_operands(node)
    return bias is None or same_shape(val(bias).shape, val(weight).shape[1:])


def is_last_dim(dim: int, node: fx.Node) -> bool:
    return dim in (-1, val(node).dim() - 1)


def is_cast(node: object) -> TypeGuard[fx.Node]:
    """Whether a node turns one floating-point type into another, and does nothing else."""
    if not calls(node, *CASTS):
        return False
    source, result = val(node.args[0]), val(node)
    return bool(source.device == result.device and source.is_floating_point() and result.is_floating_point())


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of one floating-point type is a value of another."""
    a, b = torch.finfo(wide), torch.finfo(narrow)
    return a.eps <= b.eps and a.max >= b.max


def before_upcasts(node: fx.Node) -> fx.Node:
    """The 8-bit types are for storage: no op computes on them, so their casts stay."""
    while is_cast(node) and val(node.args[0]).itemsize > 1 and holds(val(node).dtype, val(node.args[0]).dtype):
        node = node_arg(node)
    return node


def permutation(node: fx.Node) -> list[int]:
    rank = val(node).dim()
    if node.target is aten.permute.default:
        return [dim % rank for dim in list_arg(node, 1)]
    order = list(range(rank))
    if rank >= 2:
        a, b = (0, 1) if node.target is aten.t.default else (int_arg(node, 1), int_arg(node, 2))
        order[a], order[b] = order[b], order[a]
    return order


def swaps_last_two(node: object) -> TypeGuard[fx.Node]:
    if not calls(node, *PERMUTES) or (rank := val(node).dim()) < 2:
        return False
    return permutation(node) == [*range(rank - 2), rank - 1, rank - 2]


def moves_nothing(node: fx.Node, order: list[int]) -> bool:
    """Whether putting a node's dims in this order only moves dims of size 1."""
    moved = [dim for dim in order if not same_size(val(node).shape[dim], 1)]
    return moved == sorted(moved)


def keeps_order(node: object) -> TypeGuard[fx.Node]:
    """Whether a node has its input's elements in the same row-major order: a reshape or a copy, however written."""
    if calls(node, *PERMUTES):
        return moves_nothing(node_arg(node), permutation(node))
    if calls(node, aten.expand.default, aten.slice.Tensor):
        return same_size(val(node).numel(), val(node.args[0]).numel())
    return calls(node, *_KEEP_ORDER)


def reshapes_behind(node: fx.Node) -> list[fx.Node]:
    """`node`, then each node behind it that has the same elements in the same order."""
    chain = [node]
    while keeps_order(chain[-1]):
        chain.append(node_arg(chain[-1]))
    return chain


def same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equal shapes and offsets, and equal strides wherever a stride matters."""
    if not same_shape(a.shape, b.shape) or a.layout != torch.strided or b.layout != torch.strided:
        return False
    if not same_size(a.storage_offset(), b.storage_offset()):
        return False
    return all(same_size(n, 1) or same_size(s, t) for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def is_alias(node: fx.Node) -> bool:
    """Whether a node's result may share memory with its first argument."""
    if node.target is operator.getitem:
        return graphs.is_view(node_arg(node).target)
    if graphs.is_view(node.target) or graphs.may_return_input(node.target):
        return True
    return bool(node.args) and node.args[0] in written_by(node)


def written_by(node: fx.Node) -> list[fx.Node]:
    schema = graphs.schema_of(node.target)
    return graphs.written_arguments(node.target, node.args, node.kwargs) if schema and schema.is_mutable else []


def base_of(node: fx.Node) -> fx.Node:
    """The node that allocated the memory which `node` looks at."""
    while is_alias(node) and isinstance(node.args[0], fx.Node):
        node = node.args[0]
    return node


def reachable(start: Iterable[fx.Node], step: Callable[[fx.Node], Iterable[fx.Node]]) -> Iterator[fx.Node]:
    """These nodes and all that `step` leads to from them: each once, nearest first, and only as far as is asked for."""
    seen = set(queue := list(dict.fromkeys(start)))
    for node in queue:
        yield node
        queue += (new := [near for near in step(node) if near not in seen])
        seen.update(new)


def aliases_from(node: fx.Node) -> Iterator[fx.Node]:
    """`node` and every view made from it."""
    return reachable([node], lambda base: [user for user in base.users if is_alias(user) and user.args[0] is base])


def written_bases(graph: fx.Graph) -> set[fx.Node]:
    return {base_of(written) for node in graph.nodes for written in written_by(node)}


def depends_on(node: Argument, ancestor: fx.Node) -> bool:
    start = [node] if isinstance(node, fx.Node) else []
    # Nothing that comes earlier can depend on it.
    return ancestor in reachable(start, lambda later: later.all_input_nodes if later > ancestor else ())


def ancestors_of(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """With the nodes themselves."""
    return set(reachable(nodes, lambda node: node.all_input_nodes))


def is_pure(node: fx.Node) -> bool:
    """Whether running a node again, or not at all, makes no difference."""
    if node.target is operator.getitem:
        return True
    if not isinstance(node.target, graphs.OpOverload) or node.target.namespace not in _PURE_NAMESPACES:
        return False
    return not (graphs.is_random(node.target) or "empty" in node.target.__name__ or node.is_impure())


def is_before_autograd(graph: fx.Graph) -> bool:
    """Whether this is a forward graph that will be differentiated, so that a rewrite must keep its gradients."""
    return any(node.meta.get(NEEDS_GRADIENT) for node in graph.find_nodes(op="placeholder"))
