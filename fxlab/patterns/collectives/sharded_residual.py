"""Keeping the residual stream in shards: the portable form of TensorRT-LLM's userbuffers fusion."""

import math
import operator

import torch
import torch.distributed as dist
from torch import Tensor, fx

from fxlab.errors import RunError
from fxlab.graph._torch import distributed, matcher
from fxlab.graph._torch.matcher import Match
from fxlab.graph._torch.shapes import same_size, size_hint
from fxlab.graph.builder import Builder
from fxlab.graph.nodes import LINEARS, MOVED_BYTES, arguments, aten, calls, list_arg, node_arg, reachable, val
from fxlab.patterns import require
from fxlab.patterns.collectives import sites, transfers
from fxlab.patterns.collectives.all_reduce_add_rms_norm import all_reduce_add_rms_norm_op
from fxlab.patterns.collectives.matmul_reduce_scatter import matmul_reduce_scatter_op
from fxlab.patterns.collectives.sites import add_collective, bytes_of
from fxlab.patterns.fusion import Decline, Plan, anything, fusion, op
from fxlab.patterns.rms_norm import add_rms_norm_op

_SCATTERS = (distributed.REDUCE_SCATTER, transfers.reduce_scatter_op, matmul_reduce_scatter_op)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_RANKS_DIFFER = (  # CUDA's assertion holds about 250 characters
    "sharded_residual needs the residual, the norms' weights and the biases to be the same on every rank, and here "
    "they differ. Give all ranks the same ones, or switch sharded_residual off."
)


def _checksum(tensor: Tensor) -> Tensor:
    """The sums of the bits of each row and each column. Integer sums do not depend on their order."""
    bits = torch.atleast_2d(tensor).flatten(0, -2).contiguous().view(_BITS[tensor.element_size()])
    return torch.cat([bits.sum(0), bits.sum(1)])


def checksum_bytes(tensors: list[fx.Node]) -> int:
    """What `take_shard` sends to compare these tensors."""
    shapes = [val(node).shape for node in tensors]
    return int(2 * 8 * sum(size_hint(shape[-1]) + size_hint(math.prod(shape[:-1])) for shape in shapes))


@transfers.collective_op("take_shard", transfers.fake_scatter)
def take_shard_op(residual: Tensor, parameters: list[Tensor], dim: int, size: int, group: str) -> Tensor:
    """This rank's rows of the residual, with a check that all ranks hold the same residual and `parameters`.

    Each rank is about to add and normalise its rows on behalf of all, and no graph says that its inputs are alike.
    """
    peers = transfers.live_group(group, size)
    sums = torch.cat([_checksum(tensor) for tensor in (residual, *parameters)])
    extremes = torch.stack([sums, ~sums])  # `~` reverses the order, so one MAX gives the highest and the lowest
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=peers)
    alike = (extremes[0] == ~extremes[1]).all()
    if alike.is_cuda:
        distributed.assert_on_device(alike, _RANKS_DIFFER)
    elif not alike:
        raise RunError(_RANKS_DIFFER)
    return residual.tensor_split(size, dim)[peers.rank()].clone(memory_format=torch.contiguous_format)


def _result(pair: fx.Node, index: int) -> list[fx.Node]:
    return [user for user in pair.users if calls(user, operator.getitem) and user.args[1] == index]


def _has_a_gain(pair: fx.Node) -> bool:
    """Whether a matmul can hide the gather, or another such op can take the residual as it is."""
    residual = node_arg(pair, 2)
    maker = residual.args[0] if calls(residual, operator.getitem) else residual
    if calls(maker, all_reduce_add_rms_norm_op, transfers.finalize_op):
        return True
    feeds_matmul = any(calls(user, *LINEARS) for normed in _result(pair, 0) for user in sites.end_users(normed))
    followers = [user for total in _result(pair, 1) for user in total.users]
    return feeds_matmul or any(calls(user, all_reduce_add_rms_norm_op, take_shard_op) for user in followers)


def _scatter_behind(residual: fx.Node, group: str) -> fx.Node | None:
    """A reduce-scatter that the residual is computed from, with no collective since to make the ranks alike."""
    behind = reachable([residual], lambda node: () if distributed.group_name(node) == group else node.all_input_nodes)
    return next((node for node in behind if calls(node, *_SCATTERS) and distributed.group_name(node) == group), None)


@fusion(op(all_reduce_add_rms_norm_op, *anything(8), shared=True), anchor=True)
def sharded_residual(match: matcher.Match) -> Plan:
    """Finds the op that `all_reduce_add_rms_norm` made a round earlier, and splits its all-reduce in two halves.

    It becomes a reduce-scatter, the add and the norm on this rank's rows alone, and an all-gather. A `finalize`
    gathers the sum for whoever needs it whole. Each rank normalises only its share, and in the next round the two
    halves fuse with the matmuls on either side, which hide them.
    """
    pair = match.output_node()
    x, bias, residual, weight, eps, reduce_op, size, group = arguments(pair).values()
    rows = val(x).shape[:-1]
    dim = next((dim for dim, length in enumerate(rows) if same_size(length % size, 0)), None)
    if dim is None:
        fixed = all(isinstance(length, int) for length in rows)
        text = f"none of the leading dims {list(rows)} is known to divide evenly among {size} ranks"
        advice = f"Pad the batch or the sequence to a multiple of {size}." if fixed else "Capture with dynamic=False."
        raise Decline(text, pair, advice=advice)
    if scatter := _scatter_behind(residual, group):
        text = f"the residual comes from {scatter.name}, so it differs between ranks, and no rank can add it for all"
        raise Decline(text, scatter)
    if not _has_a_gain(pair):
        text = "no matmul reads the norm and no other layer shares the residual, so sharding would only add a gather"
        raise Decline(text, pair, cause="missing_node")

    def rewrite() -> None:
        build, moved = Builder(pair), bytes_of(x)
        parameters = [node for node in (bias, weight) if node]
        checked = checksum_bytes([residual, *parameters])
        shard = add_collective(build, take_shard_op, residual, parameters, dim, like=pair, moved=checked)
        branch = add_collective(build, transfers.reduce_scatter_op, x, reduce_op, dim, like=pair, moved=moved)
        if bias:
            branch = build(aten.add.Tensor, branch, bias)
        local = build(add_rms_norm_op, branch, shard, weight, eps)
        for index, gather in enumerate((transfers.all_gather_op, transfers.finalize_op)):
            for user in _result(pair, index):
                whole = add_collective(build, gather, build.item(local, index), dim, like=pair, moved=moved)
                build.replace(user, whole)
        build.finish(pair)

    return rewrite


def _first_shard(shard: fx.Node) -> fx.Node:
    """The `take_shard` at which this residual stream was split."""
    while calls(shard, operator.getitem) and calls(shard.args[0], add_rms_norm_op):
        shard = node_arg(node_arg(shard), 1)
    if not calls(shard, take_shard_op):
        raise Decline
    return shard


@fusion(op(transfers.finalize_op, *anything(4), shared=True), anchor=True)
def drop_finalize(match: Match) -> Plan:
    """Finds a `finalize` that only feeds the next layer's sharded residual add.

    The next layer takes the shard as it is. The residual then stays in shards from the first layer to the last,
    and each layer moves no more data than its all-reduce did.
    """
    finalize = match.output_node()
    shard, layout = node_arg(finalize), finalize.args[1:]
    takers = [user for user in finalize.users if calls(user, take_shard_op) and user.args[0] is finalize]
    for user in sites.readers(finalize):
        if user not in takers:
            use = "is returned" if user.op == "output" else f"is read by {user.name}"
            text = f"the residual {use}, which needs it whole"
            raise Decline(text, finalize, cause="extra_user", advice="Only a sharded add and norm can take a shard.")
        if user.args[2:] != layout:
            raise Decline(f"{user.name} shards the residual over another group or dim", user, cause="constant")
    # The next layer's parameters are still to be compared between ranks. The first check takes that on.
    first, parameters = _first_shard(shard), [parameter for taker in takers for parameter in list_arg(taker, 1)]
    late = sites.late_inputs(parameters, first)
    for node in late:
        if node is first or not sites.may_move(node):
            text = f"the next layer's norm weight or bias needs {node.name}, so it cannot be checked in advance"
            raise Decline(text, node, advice="Compute it from the model's parameters alone.")
    require.no_write_between(first, finalize)
    redirect_sizes = sites.plan_size_reads([finalize], [node_arg(first)])

    def rewrite() -> None:
        redirect_sizes()
        for node in late:
            first.prepend(node)
        first.update_arg(1, list(dict.fromkeys([*list_arg(first, 1), *parameters])))
        first.meta[MOVED_BYTES] = checksum_bytes([node_arg(first), *list_arg(first, 1)])
        build = Builder(finalize)
        for taker in takers:
            build.replace(taker, shard)
        build.finish(finalize)

    return rewrite
