"""What the collective patterns share: seeing through the waits, copies and reshapes around a collective."""

import math
import operator
from collections.abc import Iterable, Sequence

from torch import fx
from torch.fx.node import Argument

from fxlab.graph import nodes
from fxlab.graph._torch import distributed
from fxlab.graph._torch.graphs import OpOverload
from fxlab.graph._torch.shapes import Size, same_shape, same_size, size_hint
from fxlab.graph.builder import Builder
from fxlab.graph.describe import target_text
from fxlab.graph.nodes import MOVED_BYTES, aten, calls, list_arg, node_arg, val
from fxlab.patterns.fusion import Decline, Plan


def require_group(collective: fx.Node) -> int:
    """The size of its group."""
    if (size := distributed.group_size(collective)) is None:
        text = f"the process group of {collective.name} is not known while compiling"
        raise Decline(text, collective, cause="arguments", advice="Capture the model while its group exists.")
    return size


def require_sum_or_average(collective: fx.Node) -> str:
    reduce_op = collective.args[1]
    if reduce_op not in ("sum", "avg"):
        text = f"{collective.name} reduces with {reduce_op!r}, and the fused op only sums or averages"
        raise Decline(text, collective, cause="constant")
    return str(reduce_op)


def result_of(collective: fx.Node) -> fx.Node:
    """torch's collectives are waited for. fxlab's own return when they are done."""
    if nodes.namespace_of(collective.target) == "fxlab_dist":
        return collective
    if not calls(wait := nodes.only_user(collective), distributed.WAIT):
        raise Decline
    return wait


def source_of(node: fx.Node) -> fx.Node | None:
    """The node whose elements this one passes on in the same order, if any."""
    if calls(node, distributed.WAIT) or nodes.keeps_order(node):
        return node_arg(node)
    if calls(node, aten.copy.default) and nodes.is_tensor(node.args[1]):  # what is left of an in-place collective
        source, result = val(node.args[1]), val(node)
        if same_shape(source.shape, result.shape) and (source.dtype, source.device) == (result.dtype, result.device):
            return node_arg(node, 1)
    return None


def chain_behind(node: fx.Node) -> list[fx.Node]:
    """`node`, then each node behind it with the same elements, down to the one that computed them."""
    return list(nodes.reachable([node], lambda form: filter(None, [source_of(form)])))


def forms_of(node: fx.Node) -> list[fx.Node]:
    """`node`, and each node after it with the same elements."""
    return list(nodes.reachable([node], lambda form: [user for user in form.users if source_of(user) is form]))


def readers(node: fx.Node) -> list[fx.Node]:
    """The users that need its values, and not only its shape."""
    return [user for user in node.users if not calls(user, aten.sym_size.int)]


def end_users(node: fx.Node) -> list[fx.Node]:
    """The nodes that do something with its values, in any shape."""
    forms = forms_of(node)
    return sorted({user for form in forms for user in readers(form)} - set(forms))


def require_private(path: Sequence[fx.Node], last_user: fx.Node, what: str) -> None:
    """Nothing but `last_user` may read the nodes of `path`, which the fused op never makes."""
    inside = {*path, last_user}
    for node in path:
        for user in readers(node):
            if user not in inside:
                use = "returned" if user.op == "output" else f"used by {user.name}"
                text = f"{what}, {node.name}, is also {use}, and the fused op never holds it whole"
                raise Decline(text, node, cause="extra_user", advice="Remove that second use.")


def size_source(size: Size, survivors: Iterable[fx.Node], doomed: fx.Node) -> tuple[fx.Node, int]:
    """One of `survivors` that has this size, and in which dim. The size is that of `doomed`, which the fusion drops."""
    for tensor in survivors:
        for dim, length in enumerate(val(tensor).shape):
            if same_size(length, size):
                return tensor, dim
    text = f"the symbolic size {size} can be read only from {doomed.name}, which the fused op never makes"
    raise Decline(text, doomed, cause="extra_user", advice="Capture with dynamic=False.")


def plan_size_reads(path: Iterable[fx.Node], survivors: Sequence[fx.Node]) -> Plan:
    """Have symbolic sizes read from `survivors`, so that no node of `path` stays only to be asked for its shape."""
    askers = [user for node in path for user in node.users if calls(user, aten.sym_size.int)]
    sources = {asker: size_source(val(asker), survivors, node_arg(asker)) for asker in askers}

    def redirect() -> None:
        for asker, source in sources.items():
            asker.args = source

    return redirect


def in_the_way(node: fx.Node, first: str, second: str) -> Decline:
    text = f"{node.name} ({target_text(node.target)}) lies between {first} and {second}"
    return Decline(text, node, cause="extra_node", advice="Move it out from between them.")


def rejoined(cat: fx.Node) -> fx.Node | None:
    """The split whose chunks, and nothing else, a node concatenates."""
    if not calls(cat, aten.cat.default) or not all(calls(part, operator.getitem) for part in list_arg(cat)):
        return None
    split, *others = dict.fromkeys(map(node_arg, list_arg(cat)))
    return split if calls(split, *nodes.SPLITS) and not others else None


def dim_of(node: fx.Node) -> int:
    """The dim of a split or a cat, counted from the front."""
    tensor = val(node) if nodes.is_tensor(node) else val(node.args[0])
    return int(nodes.arguments(node)["dim"] % tensor.dim())


def require_one_chunk_per_rank(split: fx.Node, cat: fx.Node, size: int) -> None:
    chunks, order = val(split), [part.args[1] % len(val(split)) for part in list_arg(cat)]
    if len(chunks) != size or len(order) != size or not all(same_shape(c.shape, chunks[0].shape) for c in chunks):
        lengths = [chunk.shape[dim_of(split)] for chunk in chunks]
        text = f"{cat.name} joins {len(order)} of the chunks {lengths}, not one equal chunk for each of {size} ranks"
        raise Decline(text, cat, cause="arguments", advice="Let the collective's own dim argument do the joining.")
    if order != list(range(size)):
        text = f"{cat.name} joins the chunks in the order {order}, and the fused op keeps them in rank order"
        raise Decline(text, cat, cause="operand_order", advice="Join them in order, and reorder the result.")


def require_plain_matmul(matmul: fx.Node) -> None:
    _, weight, bias = nodes.linear_operands(matmul)
    for keyword, value in matmul.kwargs.items():
        if value != 1:
            text = f"{matmul.name} has {keyword}={value}, which the fused form would drop"
            raise Decline(text, matmul, cause="arguments", advice=f"Apply {keyword} outside the matmul.")
    if bias and not same_shape(val(bias).shape, val(weight).shape[1:]):
        text = f"the bias {bias.name} has shape {list(val(bias).shape)}, not one value per column"
        raise Decline(text, bias, advice="Add it in a step of its own.")


def first_dim_of_row(shape: Sequence[Size], width: Size) -> int | None:
    """The last dim from which the rest of `shape` makes up one row of this width."""
    return next((dim for dim in reversed(range(len(shape))) if same_size(math.prod(shape[dim:]), width)), None)


def late_inputs(needed: Iterable[fx.Node | None], place: fx.Node) -> list[fx.Node]:
    """What has to move above `place`, in order, for the `needed` nodes to be ready there."""
    late = [node for node in needed if node and node >= place]
    return sorted(nodes.reachable(late, lambda node: [used for used in node.all_input_nodes if used >= place]))


def may_move(node: fx.Node) -> bool:
    """Collectives may, as every rank moves them alike. Random ops would draw other numbers."""
    is_size = node.op == "call_function" and not isinstance(val(node), list | tuple) and not nodes.is_tensor(node)
    is_collective = calls(node, distributed.WAIT) or bool(distributed.group_name(node))
    return node.op == "get_attr" or nodes.is_pure(node) or is_collective or (is_size and val(node) is not None)


def bytes_of(node: fx.Node) -> int:
    return int(math.prod(map(size_hint, val(node).shape)) * val(node).element_size())


def add_collective(build: Builder, target: OpOverload, *args: Argument, like: fx.Node, moved: int) -> fx.Node:
    """A call on the group of the collective `like`. `moved` is the whole tensor's bytes, for the viewer."""
    size = distributed.group_size(like)
    node = build(target, *args, size, distributed.group_name(like))
    node.meta.update({distributed.GROUP_SIZE: size, MOVED_BYTES: moved})
    return node
