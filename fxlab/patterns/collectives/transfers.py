"""Collectives as one exchange with each peer, so that a fused op can compute while each is under way."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from fxlab.errors import RunError
from fxlab.graph._torch import distributed, graphs
from fxlab.graph.fused_ops import define_op

_TAG = 0x6678  # on gloo, this keeps the exchanges apart from the model's own sends


def collective_op(name: str, fake: Callable[..., object]) -> Callable[[Callable[..., object]], graphs.OpOverload]:
    """Define `torch.ops.fxlab_dist.<name>`. Its last two arguments are the group's size and name."""
    return lambda run: define_op(f"fxlab_dist::{name}", torch.library.infer_schema(run, mutates_args=()), run, fake)


def live_group(name: str, size: int) -> "dist.ProcessGroup":
    """The process group that an op names, if real ranks can talk on it."""
    group = distributed.group_named(name)
    if group is None or group.size() != size:
        raise RunError(
            f"This graph was made for the process group {name!r} of {size} ranks, which this process does not have. "
            "Capture the model again on the group that is to run it."
        )
    if dist.get_backend(group) == "fake":
        raise RunError(distributed.NOT_REAL)
    return group


def start_exchange(outgoing: Tensor, incoming: Tensor, step: int, group: "dist.ProcessGroup") -> list["dist.Work"]:
    """Send to the rank `step` ahead, and receive from the one `step` behind."""
    # Not `get_backend`, which is "undefined" after a bare `init_process_group()`.
    if outgoing.is_cuda and "cuda:gloo" in dist.get_backend_config(group):
        raise RunError("gloo cannot send GPU tensors to a peer. Use NCCL, or switch the collective patterns off.")
    rank, size = group.rank(), group.size()
    send = dist.P2POp(dist.isend, outgoing, group=group, tag=_TAG, group_peer=(rank + step) % size)
    receive = dist.P2POp(dist.irecv, incoming, group=group, tag=_TAG, group_peer=(rank - step) % size)
    # As one batch, since NCCL would deadlock on two ranks that both send first.
    return list(dist.batch_isend_irecv([receive, send]))


def gather(
    shard: Tensor, group: "dist.ProcessGroup", consume: Callable[[int, Tensor], None] = lambda rank, shard: None
) -> Tensor:
    """Every rank's shard, stacked. Each goes to `consume` while the next is on its way, this rank's own first."""
    rank, size = group.rank(), group.size()
    shards = shard.new_empty(size, *shard.shape)
    shards[rank] = shard
    for step in range(size):
        is_last, source = step == size - 1, (rank - step) % size
        transfers = [] if is_last else start_exchange(shards[rank], shards[source - 1], step + 1, group)
        consume(source, shards[source])
        for transfer in transfers:
            transfer.wait()
    return shards


def scatter(produce: Callable[[int], Tensor], reduce_op: str, group: "dist.ProcessGroup") -> Tensor:
    """The sum or average of what each rank's `produce` makes for this rank. Each part leaves as the next is made."""
    rank, size = group.rank(), group.size()
    transfers, sent, parts = [], [], []
    for step in range(1, size):
        sent.append(produce((rank + step) % size).contiguous())
        parts.append(torch.empty_like(sent[-1]))
        transfers += start_exchange(sent[-1], parts[-1], step, group)
    parts.append(produce(rank))
    for transfer in transfers:
        transfer.wait()
    dtype = parts[0].dtype
    total = parts[0].to(torch.promote_types(dtype, torch.float32), copy=size == 1).contiguous()
    for part in parts[1:]:
        total += part
    return (total.div_(size) if reduce_op == "avg" else total).to(dtype)


def joined(stacked: Tensor, dim: int) -> Tensor:
    """Stacked shards as one tensor. This copies only if a dim before `dim` is longer than 1."""
    return stacked.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def fake_gather(shard: Tensor, dim: int, size: int, group: str) -> Tensor:
    return shard.new_empty([*shard.shape[:dim], shard.shape[dim] * size, *shard.shape[dim + 1 :]])


def fake_scatter(x: Tensor, _: object, dim: int, size: int, group: str) -> Tensor:
    return x.new_empty([*x.shape[:dim], x.shape[dim] // size, *x.shape[dim + 1 :]])


def _all_gather(shard: Tensor, dim: int, size: int, group: str) -> Tensor:
    return joined(gather(shard, live_group(group, size)), dim)


# Unlike torch's, these work on any dim, and return when they are done.
all_gather_op = collective_op("all_gather", fake_gather)(_all_gather)
# The same transfer under its own name: it gathers a residual, and no matmul waits for it.
finalize_op = collective_op("finalize", fake_gather)(_all_gather)


@collective_op("reduce_scatter", fake_scatter)
def reduce_scatter_op(x: Tensor, reduce_op: str, dim: int, size: int, group: str) -> Tensor:
    return scatter(x.tensor_split(size, dim).__getitem__, reduce_op, live_group(group, size))
