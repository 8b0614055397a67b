"""Conditions that many fusions share. Each raises `Decline` where it does not hold."""

from torch import fx
from torch.fx.node import Argument

from fxlab.graph._torch.matcher import Match
from fxlab.graph._torch.shapes import same_shape
from fxlab.graph.nodes import holds, is_cast, is_tensor, val, written_by
from fxlab.patterns.fusion import Decline, dropped_keyword


def no_alpha(node: fx.Node) -> None:
    if node.kwargs.get("alpha", 1) != 1 or len(node.args) > 2:
        raise dropped_keyword(node, "alpha")


def floats(*nodes: Argument) -> None:
    if not all(is_tensor(node) and val(node).is_floating_point() for node in nodes):
        raise Decline


def one_dtype(*nodes: fx.Node) -> None:
    for node in nodes[1:]:
        if val(node).dtype != val(nodes[0]).dtype:
            text = f"mixed dtypes: {nodes[0].name} is {val(nodes[0]).dtype} and {node.name} is {val(node).dtype}"
            raise Decline(text, node, advice="Give them one dtype.")
        if val(node).device != val(nodes[0]).device:
            raise Decline(f"{nodes[0].name} and {node.name} are on different devices", node)


def no_rounding(match: Match, operand: fx.Node) -> None:
    """A fusion drops the casts that it looks through. One to less than the operand's precision is there on purpose."""
    for cast in filter(is_cast, match.nodes):
        if not holds(val(cast).dtype, val(operand).dtype):
            text = f"{cast.name} rounds to {val(cast).dtype}, and the fused op would keep {val(operand).dtype} there"
            raise Decline(text, cast, cause="extra_node", advice="Remove that cast, if the rounding is not wanted.")


def no_write_between(first: fx.Node, last: fx.Node) -> None:
    """The matcher checks this only for the nodes of a variant, and some fusions reach further."""
    while first < last:
        if written_by(first):
            text = f"{first.name} writes to a tensor between the nodes that would become one op"
            raise Decline(text, first, cause="mutation", advice="Fuse before the graph has in-place ops.")
        first = first.next


def shape_kept(x: fx.Node, result: fx.Node) -> None:
    if not same_shape(val(x).shape, val(result).shape):
        shapes = f"{list(val(x).shape)} to {list(val(result).shape)}"
        raise Decline(f"{result.name} would broadcast {x.name} from shape {shapes}", result, advice="Match the shapes.")


def elementwise(result: fx.Node, x: fx.Node, *others: fx.Node) -> None:
    """For a fused op that takes floating-point tensors of one dtype, and whose result has the shape of `x`."""
    floats(x, *others)
    one_dtype(x, *others)
    shape_kept(x, result)
