"""An all-gather that feeds matmuls."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from fxlab.graph import nodes
from fxlab.graph._torch import distributed, matcher
from fxlab.graph._torch.shapes import same_shape, size_hint
from fxlab.graph.builder import Builder
from fxlab.graph.nodes import aten, calls, int_arg, list_arg, node_arg, val
from fxlab.patterns import require
from fxlab.patterns.collectives import sites, transfers
from fxlab.patterns.collectives.matmul_reduce_scatter import matmul_reduce_scatter_op
from fxlab.patterns.collectives.sites import add_collective, bytes_of
from fxlab.patterns.fusion import Decline, Plan, anything, fusion, op


def _fake(
    shard: Tensor, weights: list[Tensor], biases: list[Tensor | None], dim: int, keep: bool, size: int, group: str
) -> list[Tensor]:
    *rows, width = transfers.fake_gather(shard, dim, size, group).shape
    return [shard.new_empty(*rows, columns) for columns in [w.shape[1] for w in weights] + [width] * keep]


@transfers.collective_op("all_gather_matmul", _fake)
def all_gather_matmul_op(
    shard: Tensor, weights: list[Tensor], biases: list[Tensor | None], dim: int, keep: bool, size: int, group: str
) -> list[Tensor]:
    """`gathered @ weight + bias` for each weight and then, with `keep`, the gathered tensor."""
    results = [shard.new_empty(size, *shard.shape[:-1], weight.shape[1]) for weight in weights]

    def multiply(rank: int, arrived: Tensor) -> None:
        for result, weight, bias in zip(results, weights, biases, strict=True):
            if bias is None:
                torch.mm(arrived.flatten(0, -2), weight, out=result[rank].flatten(0, -2))
            else:
                torch.addmm(bias, arrived.flatten(0, -2), weight, out=result[rank].flatten(0, -2))

    shards = transfers.gather(shard, transfers.live_group(group, size), multiply)
    return [transfers.joined(stacked, dim) for stacked in results + [shards] * keep]


@dataclass(frozen=True)
class _Gather:
    """An all-gather on any dim, however torch spelled it."""

    shard: fx.Node
    dim: int
    result: fx.Node  # the shards, joined along `dim`
    impure: tuple[fx.Node, ...]  # the wait, if it has one, and then the collective
    redirect_sizes: Plan = lambda: None


def _read_gather(collective: fx.Node, size: int) -> _Gather:
    shard, wait = node_arg(collective), sites.result_of(collective)
    if wait is collective:
        return _Gather(shard, int_arg(collective, 1), collective, (collective,))
    # torch gathers on dim 0. For any other dim it then splits the result and joins the chunks again.
    for split in sites.end_users(wait):
        for cat in dict.fromkeys(user for part in split.users for user in part.users):
            if split == sites.rejoined(cat) and _comes_near_matmul(cat) and not _matmuls_of(wait):
                sites.require_one_chunk_per_rank(split, cat, size)
                if sites.dim_of(split) != 0 or not same_shape(val(split)[0].shape, val(shard).shape):
                    text = f"the chunks of {split.name} are not the ranks' shards"
                    raise Decline(text, split, cause="arguments", advice="Split the gathered tensor on dim 0.")
                path = [*sites.chain_behind(node_arg(split)), split, *list_arg(cat)]
                sites.require_private(path, cat, "the gather before its chunks are joined")
                return _Gather(shard, sites.dim_of(cat), cat, (wait, collective), sites.plan_size_reads(path, [shard]))
    return _Gather(shard, 0, wait, (wait, collective))


def _matmuls_of(gathered: fx.Node) -> list[fx.Node]:
    forms = sites.forms_of(gathered)
    users = [user for user in sites.end_users(gathered) if calls(user, *nodes.LINEARS)]
    return [user for user in users if nodes.linear_operands(user)[0] in forms]


def _comes_near_matmul(node: fx.Node) -> bool:
    matmuls = (*nodes.LINEARS, aten.bmm.default, matmul_reduce_scatter_op)
    return any(calls(user, *matmuls) or _matmuls_of(user) for user in sites.end_users(node))


def _why_no_matmul(gathered: fx.Node) -> Decline:
    for user in sites.end_users(gathered):
        if calls(user, *nodes.LINEARS):
            text = f"the gathered tensor is the weight or bias of {user.name}"
            return Decline(f"{text}, and the fused op gathers the left operand", user, cause="operand_order")
        if calls(user, matmul_reduce_scatter_op):
            text = "the matmul also feeds a reduce-scatter, and matmul_reduce_scatter took it first"
            return Decline(text, user, cause="consumed", advice="Switch that off to overlap the gather in its place.")
        if calls(user, aten.bmm.default):
            text = f"{user.name} is a batched matmul, and the fused op multiplies by one 2-D weight"
            return Decline(text, user, cause="different_op")
        if _matmuls_of(user):
            return sites.in_the_way(user, "the gather", "the matmul")
    return Decline()


def _require_fusable(matmul: fx.Node, gather: _Gather, place: fx.Node) -> int:
    """The dim of the shard at which the rows of this matmul's left operand start."""
    x, weight, bias = nodes.linear_operands(matmul)
    sites.require_plain_matmul(matmul)
    start = sites.first_dim_of_row(val(gather.shard).shape, val(x).shape[1])
    if start is None or start <= gather.dim:
        width, part = val(x).shape[1], math.prod(val(gather.shard).shape[gather.dim :])
        if size_hint(width) <= size_hint(part) and sites.first_dim_of_row(val(gather.result).shape, width) is None:
            raise Decline(f"the rows that {matmul.name} reads are not rows of the shards", x)
        text = f"the gather is on K, the dim that {matmul.name} sums over, so no shard gives a part of the result"
        raise Decline(text, matmul, advice="Gather on a batch or sequence dim, or shard the weight on K as well.")
    for operand in filter(None, (weight, bias)):
        if nodes.depends_on(operand, gather.result):
            text = f"{matmul.name} also reads {operand.name}, which depends on the gathered tensor"
            raise Decline(f"{text}: one op would need its own result", operand, cause="repeated_input")
    for late in sites.late_inputs((weight, bias), place):
        if not sites.may_move(late):
            text = f"the weight of {matmul.name} needs {late.name}, which is random or has effects, and cannot move up"
            raise Decline(text, late, advice="Compute the weight before the gather.")
    require.no_write_between(gather.impure[-1], matmul)
    return start


@fusion(
    op(distributed.ALL_GATHER, *anything(3), shared=True),
    op(transfers.all_gather_op, *anything(4), shared=True),
    anchor=True,
)
def all_gather_matmul(match: matcher.Match) -> Plan:
    """Finds an all-gather, on any dim but the one that is summed over, whose result feeds linear layers.

    It becomes one op that multiplies each rank's shard as it arrives, starting with its own, while the next is on
    its way. Unfused, the processor idles during the gather and the network idles during the matmuls.
    """
    collective = match.output_node()
    size = sites.require_group(collective)
    gather = _read_gather(collective, size)
    if not (matmuls := _matmuls_of(gather.result)):
        raise _why_no_matmul(gather.result)
    place = min(gather.result.users)  # weights that are computed after this are hoisted above it
    starts, declines = {}, []
    for matmul in matmuls:
        try:
            starts[matmul] = _require_fusable(matmul, gather, place)
        except Decline as decline:
            declines.append(decline)
    if not starts:
        raise declines[0]
    start = next(iter(starts.values()))
    fused = [matmul for matmul in starts if starts[matmul] == start]  # the others read the gathered tensor
    return lambda: _rewrite(gather, fused, start, place)


def _rewrite(gather: _Gather, matmuls: list[fx.Node], start: int, place: fx.Node) -> None:
    gather.redirect_sizes()
    operands = [nodes.linear_operands(matmul) for matmul in matmuls]
    weights, biases = [weight for _, weight, _ in operands], [bias for _, _, bias in operands]
    for late in sites.late_inputs([*weights, *biases], place):
        place.prepend(late)
    forms = sites.forms_of(gather.result)
    keep = any(user not in forms and user not in matmuls for form in forms for user in form.users)
    keep = keep or any(not form.users for form in forms)
    build, shard = Builder(place), gather.shard
    if start != val(shard).dim() - 1:
        shard = build.reshape(shard, [*build.sizes(shard)[:start], build.size(weights[0], 0)])
    arguments, moved = (shard, weights, biases, gather.dim, keep), bytes_of(gather.result)
    fused = add_collective(build, all_gather_matmul_op, *arguments, like=gather.impure[-1], moved=moved)
    for index, matmul in enumerate(matmuls):
        result = build.item(fused, index)
        for view in list(matmul.users):
            if calls(view, *nodes.RESHAPES) and same_shape(val(view).shape, val(result).shape):
                build.replace(view, result)
            elif calls(view, *nodes.RESHAPES) and len(view.all_input_nodes) == 1:
                build.replace(view, build(aten.reshape.default, result, view.args[1]))
        is_flat = val(result).dim() == 2
        build.replace(matmul, result if is_flat else build(aten.reshape.default, result, [-1, build.size(result, -1)]))
    if keep:
        whole = build.item(fused, len(matmuls))
        if shard is not gather.shard:
            whole = build.reshape(whole, build.sizes(whole)[:start] + build.sizes(gather.shard)[start:])
        build.replace(gather.result, whole)
    build.finish(*gather.impure)
