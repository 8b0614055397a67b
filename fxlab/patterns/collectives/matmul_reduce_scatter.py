"""A matmul that feeds a reduce-scatter."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import SymInt, Tensor, fx

from fxlab.graph import nodes
from fxlab.graph._torch import distributed, matcher
from fxlab.graph._torch.shapes import Size, same_size
from fxlab.graph.builder import Builder
from fxlab.graph.nodes import aten, calls, int_arg, list_arg, node_arg, val
from fxlab.patterns import require
from fxlab.patterns.collectives import sites, transfers
from fxlab.patterns.collectives.sites import add_collective, bytes_of
from fxlab.patterns.fusion import Decline, Plan, anything, fusion, op

# A number, an earlier node that holds the size, or a tensor and the dim to read it from.
_SizeSource = int | fx.Node | tuple[fx.Node, int]


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, reduce_op: str, dim: int, size: int, group: str) -> Tensor:
    return transfers.fake_scatter(x.new_empty([*x.shape[:-1], weight.shape[1]]), reduce_op, dim, size, group)


@transfers.collective_op("matmul_reduce_scatter", _fake)
def matmul_reduce_scatter_op(
    x: Tensor, weight: Tensor, bias: Tensor | None, reduce_op: str, dim: int, size: int, group: str
) -> Tensor:
    """This rank's chunk, along `dim`, of the sum or average of every rank's `x @ weight + bias`."""

    def chunk_for(rank: int) -> Tensor:
        if dim < x.dim() - 1:
            return F.linear(x.tensor_split(size, dim)[rank].contiguous(), weight.t(), bias)
        return F.linear(x, weight.t().tensor_split(size)[rank], None if bias is None else bias.tensor_split(size)[rank])

    return transfers.scatter(chunk_for, reduce_op, transfers.live_group(group, size))


def _why_no_matmul(maker: fx.Node) -> Decline:
    if calls(maker, aten.bmm.default):
        text = f"{maker.name} is a batched matmul, and the fused op multiplies by one 2-D weight"
        return Decline(text, maker, cause="different_op")
    if any(calls(sites.chain_behind(used)[-1], *nodes.LINEARS) for used in maker.all_input_nodes):
        return sites.in_the_way(maker, "the matmul", "the reduce-scatter")
    return Decline()


def _size_source(size: Size, before: fx.Node, survivors: list[fx.Node]) -> _SizeSource:
    if isinstance(size, int):
        return size
    holders = (n for n in before.graph.nodes if n < before and isinstance(val(n), SymInt) and same_size(val(n), size))
    return next(holders, None) or sites.size_source(size, survivors, before)


@fusion(
    op(distributed.REDUCE_SCATTER, *anything(4), shared=True),
    op(transfers.reduce_scatter_op, *anything(5), shared=True),
    anchor=True,
)
def matmul_reduce_scatter(match: matcher.Match) -> Plan:
    """Finds a linear layer whose only use is a reduce-scatter, on any dim, that sums or averages.

    It becomes one op that computes the matmul a rank's chunk at a time, and sends each chunk while it computes
    the next. Its own chunk comes last, since that need not travel.
    """
    collective = match.output_node()
    whole, result = node_arg(collective), sites.result_of(collective)
    dim = int_arg(collective, 2) if result is collective else 0
    path = sites.chain_behind(whole)
    # torch scatters on dim 0. For any other dim it first splits the tensor, and joins the chunks along dim 0.
    split = sites.rejoined(cat := path[-1]) if result is not collective else None
    if split:
        whole, dim = node_arg(split), sites.dim_of(split)
        path += [*list_arg(cat), split, *sites.chain_behind(whole)]
    if not calls(matmul := path[-1], *nodes.LINEARS):
        raise _why_no_matmul(matmul)

    size, reduce_op = sites.require_group(collective), sites.require_sum_or_average(collective)
    if split:
        sites.require_one_chunk_per_rank(split, cat, size)
        if sites.dim_of(cat) != 0:
            text = f"{cat.name} does not join the chunks along dim 0, where they are scattered"
            raise Decline(text, cat, cause="constant")
    sites.require_private(path, collective, "the matmul")
    sites.require_plain_matmul(matmul)
    require.no_write_between(matmul, result)
    if not val(matmul).is_floating_point():
        raise Decline(f"{matmul.name} is {val(matmul).dtype}, and the fused op sums floats", matmul)
    x, weight, bias = nodes.linear_operands(matmul)
    start = sites.first_dim_of_row(val(whole).shape, val(weight).shape[1])
    if start is None or start < dim:
        text = f"{whole.name} is reshaped so that a rank's chunk is neither rows nor columns of the matmul"
        raise Decline(text, whole)
    survivors = [weight, *nodes.reshapes_behind(x)]
    redirect_sizes = sites.plan_size_reads(path, survivors)
    x_sizes = [_size_source(size, whole, survivors) for size in (*val(whole).shape[:start], val(x).shape[1])]
    is_reshaped = start != val(whole).dim() - 1 or bool(split and cat is not collective.args[0])
    result_sizes = [_size_source(size, collective, survivors) for size in val(result).shape[1:]] if is_reshaped else []

    def rewrite() -> None:
        redirect_sizes()
        build = Builder(result)

        def reshaped(node: fx.Node, sizes: Sequence[_SizeSource]) -> fx.Node:
            return build.reshape(node, [build.size(*size) if isinstance(size, tuple) else size for size in sizes])

        arguments = (reshaped(x, x_sizes), weight, bias, reduce_op, dim)
        fused = add_collective(build, matmul_reduce_scatter_op, *arguments, like=collective, moved=bytes_of(whole))
        build.replace(result, reshaped(fused, [-1, *result_sizes]) if is_reshaped else fused)
        build.finish(collective)

    return rewrite
