"""Keeping the residual stream in shards: the portable form of TensorRT-LLM's userbuffers fusion."""

import math
import operator

import torch
from torch import Tensor, fx

from fxlab._torch import distributed
from fxlab._torch.graphs import value_of as val
from fxlab._torch.matcher import Match
from fxlab._torch.shapes import same_size, size_hint
from fxlab.distributed import transfers
from fxlab.distributed.groups import group_name
from fxlab.errors import RunError
from fxlab.graph.builder import Builder
from fxlab.graph.nodes import aten, calls
from fxlab.ops import collectives as ops
from fxlab.patterns.add_rms_norm import ADD_RMS_NORM
from fxlab.patterns.collectives import reading
from fxlab.patterns.collectives.all_reduce_add_rms_norm import ALL_REDUCE_ADD_RMS_NORM
from fxlab.patterns.collectives.matmul_reduce_scatter import MATMUL_REDUCE_SCATTER
from fxlab.patterns.fusion import Decline, Plan, anything, fusion, op

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SCATTERS = (distributed.REDUCE_SCATTER, ops.REDUCE_SCATTER, MATMUL_REDUCE_SCATTER)


def _checksum(tensor: Tensor) -> Tensor:
    """The sums of the bits of each row and each column. Integer sums do not depend on their order."""
    bits = torch.atleast_2d(tensor).flatten(0, -2).contiguous().view(_BITS[tensor.element_size()])
    return torch.cat([bits.sum(0), bits.sum(1)])


def checksum_bytes(tensors: list[fx.Node], size: int) -> int:
    shapes = [val(node).shape for node in tensors]
    return int(8 * size * sum(size_hint(shape[-1]) + size_hint(math.prod(shape[:-1])) for shape in shapes))


def _shard(residual: Tensor, parameters: list[Tensor], dim: int, size: int, group: str) -> Tensor:
    return residual.new_empty(ops.resized(residual, dim, residual.shape[dim] // size))


@ops.collective_op("take_shard", _shard)
def TAKE_SHARD(residual: Tensor, parameters: list[Tensor], dim: int, size: int, group: str) -> Tensor:
    """This rank's rows of the residual, once all ranks are seen to hold the same residual and `parameters`.

    Each rank is about to add and normalise its rows on behalf of all, and no graph says that its inputs are alike.
    """
    peers = transfers.live_group(group, size)
    # A CUDA graph cannot read a verdict back. The runs that warm it up are checked.
    if not (residual.is_cuda and torch.cuda.is_current_stream_capturing()):
        sums = transfers.gather(torch.cat([_checksum(tensor) for tensor in (residual, *parameters)]), peers)
        if not bool((sums == sums[0]).all()):
            raise RunError(
                "sharded_residual needs the residual, the norms' weights and the biases to be the same on every "
                "rank, and here they differ. Give all ranks the same ones, or switch sharded_residual off."
            )
    return residual.tensor_split(size, dim)[peers.rank()].clone(memory_format=torch.contiguous_format)


def _result(pair: fx.Node, index: int) -> list[fx.Node]:
    return [user for user in pair.users if calls(user, operator.getitem) and user.args[1] == index]


def _has_a_gain(pair: fx.Node) -> bool:
    """Whether a product can hide the gather, or another such op can take the residual as it is."""
    residual = pair.args[2]
    maker = residual.args[0] if calls(residual, operator.getitem) else residual
    if calls(maker, ALL_REDUCE_ADD_RMS_NORM, ops.FINALIZE):
        return True
    products = [user for normed in _result(pair, 0) for user in reading.end_users(normed)]
    followers = [user for total in _result(pair, 1) for user in total.users]
    return any(calls(n, *reading.PRODUCTS) for n in products) or any(
        calls(n, ALL_REDUCE_ADD_RMS_NORM, TAKE_SHARD) for n in followers
    )


def _scatter_behind(residual: fx.Node, group: str) -> fx.Node | None:
    """A reduce-scatter that the residual is computed from, with no collective since to make the ranks alike."""
    pending, seen = [residual], set()
    while pending:
        node = pending.pop()
        if group_name(node) == group:
            if calls(node, *_SCATTERS):
                return node
        elif node not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return None


@fusion(op(ALL_REDUCE_ADD_RMS_NORM, *anything(8), shared=True), anchor=True)
def sharded_residual(match: Match) -> Plan:
    """Finds the op that `all_reduce_add_rms_norm` made a round earlier, and splits its all-reduce in two halves.

    It becomes a reduce-scatter, the add and the norm on this rank's rows alone, and an all-gather. A `finalize`
    gathers the sum for whoever needs it whole. Each rank normalises only its share, and in the next round the two
    halves fuse with the products on either side, which hide them.
    """
    pair = match.output_node()
    x, bias, residual, weight, eps, reduce_op, size, group = pair.args
    rows = val(x).shape[:-1]
    dim = next((dim for dim, length in enumerate(rows) if same_size(length % size, 0)), None)
    if dim is None:
        symbolic = any(not isinstance(length, int) for length in rows)
        text = f"none of the leading dims {list(rows)} is known to divide evenly among {size} ranks"
        advice = (
            "Capture with dynamic=False." if symbolic else f"Pad the batch or the sequence to a multiple of {size}."
        )
        raise Decline(text, pair, advice=advice)
    if scatter := _scatter_behind(residual, group):
        text = f"the residual comes from {scatter.name}, so it differs between ranks, and no rank can add it for all"
        raise Decline(text, scatter)
    if not _has_a_gain(pair):
        text = "no product reads the norm and no other layer shares the residual, so sharding would only add a gather"
        raise Decline(text, pair, cause="missing_node")

    def rewrite() -> None:
        build, moved = Builder(pair), ops.bytes_of(x)
        parameters = [node for node in (bias, weight) if node]
        checked = checksum_bytes([residual, *parameters], size)
        shard = ops.add_collective(build, TAKE_SHARD, residual, parameters, dim, like=pair, moved=checked)
        branch = ops.add_collective(build, ops.REDUCE_SCATTER, x, reduce_op, dim, like=pair, moved=moved)
        if bias:
            branch = build(aten.add.Tensor, branch, bias)
        local = build(ADD_RMS_NORM, branch, shard, weight, eps)
        for index, gather in enumerate((ops.ALL_GATHER, ops.FINALIZE)):
            for user in _result(pair, index):
                build.replace(
                    user, ops.add_collective(build, gather, build.item(local, index), dim, like=pair, moved=moved)
                )
        build.finish(pair)

    return rewrite
