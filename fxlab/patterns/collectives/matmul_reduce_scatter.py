"""A matmul that feeds a reduce-scatter."""

from collections.abc import Sequence
from typing import Any

from torch import SymInt, fx

from fxlab import ops
from fxlab._torch import distributed
from fxlab._torch.graphs import value_of as val
from fxlab._torch.matcher import Match
from fxlab._torch.shapes import same_size
from fxlab.graph import nodes
from fxlab.graph.builder import Builder
from fxlab.graph.nodes import aten, calls
from fxlab.patterns.collectives import reading
from fxlab.patterns.collectives.building import add_collective, bytes_of
from fxlab.patterns.fusion import Decline, Plan, anything, fusion, op


def _why_no_matmul(maker: fx.Node) -> Decline:
    if calls(maker, aten.bmm.default):
        text = f"{maker.name} is a batched matmul, and the fused op multiplies by one 2-D weight"
        return Decline(text, maker, cause="different_op")
    if any(calls(reading.chain_behind(used)[-1], *reading.MATMULS) for used in maker.all_input_nodes):
        return reading.in_the_way(maker, "the matmul", "the reduce-scatter")
    return Decline()


def _sizes(shape: Sequence[Any], of: fx.Node, survivors: list[fx.Node]) -> list[Any]:
    """For each size a number, an earlier node that holds it, or a tensor and dim to read it from."""
    found = []
    for size in shape:
        held = (n for n in of.graph.nodes if n < of and isinstance(val(n), SymInt) and same_size(val(n), size))
        found.append(size if isinstance(size, int) else next(held, None) or reading.size_source(size, survivors))
        if found[-1] is None:
            raise reading.lost_size(size, of)
    return found


@fusion(
    op(distributed.REDUCE_SCATTER, *anything(4), shared=True),
    op(ops.reduce_scatter, *anything(5), shared=True),
    anchor=True,
)
def matmul_reduce_scatter(match: Match) -> Plan:
    """Finds a linear layer whose only use is a reduce-scatter, on any dim, that sums or averages.

    It becomes one op that computes the matmul a rank's chunk at a time, and sends each chunk while it computes
    the next. Its own chunk comes last, since that need not travel.
    """
    collective = match.output_node()
    whole, dim, result = collective.args[0], 0, collective
    if calls(collective, ops.reduce_scatter):
        dim = collective.args[2]
    elif not calls(result := nodes.only_user(collective), distributed.WAIT):
        raise Decline
    path = reading.chain_behind(whole)
    # torch scatters on dim 0. For any other dim it first splits the tensor, and joins the chunks along dim 0.
    split = reading.rejoined(cat := path[-1]) if result is not collective else None
    if split:
        whole, dim = split.args[0], reading.dim_of(split)
        path += [*cat.args[0], split, *reading.chain_behind(whole)]
    if not calls(matmul := path[-1], *reading.MATMULS):
        raise _why_no_matmul(matmul)

    size, reduce_op = reading.require_group(collective), reading.require_sum_or_average(collective)
    if split:
        reading.require_one_chunk_per_rank(split, cat, size)
        if reading.dim_of(cat) != 0:
            raise Decline(
                f"{cat.name} does not join the chunks along dim 0, where they are scattered", cat, cause="constant"
            )
    reading.require_private(path, collective, "the matmul")
    reading.require_plain_matmul(matmul)
    reading.require_no_write_between(matmul, result)
    if not val(matmul).is_floating_point():
        raise Decline(f"{matmul.name} is {val(matmul).dtype}, and the fused op sums floats", matmul)
    x, weight, bias = reading.operands(matmul)
    start = reading.first_dim_of_row(val(whole).shape, val(weight).shape[1])
    if start is None or start < dim:
        raise Decline(
            f"{whole.name} is reshaped so that a rank's chunk is neither rows nor columns of the matmul", whole
        )
    survivors = [weight, *nodes.reshapes_behind(x)]
    redirect_sizes = reading.plan_size_reads(path, survivors)
    x_sizes = _sizes([*val(whole).shape[:start], val(x).shape[1]], whole, survivors)
    is_reshaped = start != val(whole).dim() - 1 or bool(split and cat is not collective.args[0])
    result_sizes = [-1, *_sizes(val(result).shape[1:], collective, survivors)] if is_reshaped else []

    def rewrite() -> None:
        redirect_sizes()
        build = Builder(result)

        def reshaped(node: fx.Node, sizes: list[Any]) -> fx.Node:
            return build.reshape(node, [build.size(*size) if isinstance(size, tuple) else size for size in sizes])

        arguments = (reshaped(x, x_sizes), weight, bias, reduce_op, dim)
        fused = add_collective(build, ops.matmul_reduce_scatter, *arguments, like=collective, moved=bytes_of(whole))
        build.replace(result, reshaped(fused, result_sizes) if is_reshaped else fused)
        build.finish(collective)

    return rewrite
