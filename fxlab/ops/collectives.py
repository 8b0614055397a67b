"""Defining fused collectives, and the three plain ones that `sharded_residual` is written with."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxlab._torch.graphs import value_of as val
from fxlab._torch.shapes import size_hint
from fxlab.distributed import transfers
from fxlab.distributed.groups import group_of
from fxlab.graph.builder import Builder
from fxlab.graph.meta import GROUP_SIZE, MOVED_BYTES


def collective_op(name: str, fake: Callable[..., Any]) -> Callable[[Any], Any]:
    """Define `torch.ops.fxlab_dist.<name>`. Its last two arguments are the group's size and name."""

    def define(kernel: Callable[..., Any]) -> Any:
        torch.library.custom_op(f"fxlab_dist::{name}", kernel, mutates_args=()).register_fake(fake)
        return getattr(torch.ops.fxlab_dist, name).default

    return define


def resized(x: Tensor, dim: int, length: int) -> list[int]:
    return [*x.shape[:dim], length, *x.shape[dim + 1 :]]


def bytes_of(node: fx.Node) -> int:
    return int(math.prod(map(size_hint, val(node).shape)) * val(node).element_size())


def add_collective(build: Builder, target: Any, *args: Any, like: fx.Node, moved: int) -> fx.Node:
    """A call on the group of the collective `like`. `moved` is the whole tensor's bytes, for the viewer."""
    name, size = group_of(like)
    node = build(target, *args, size, name)
    node.meta.update({GROUP_SIZE: size, MOVED_BYTES: moved})
    return node


def _gathered(shard: Tensor, dim: int, size: int, group: str) -> Tensor:
    return shard.new_empty(resized(shard, dim, shard.shape[dim] * size))


def _gather(shard: Tensor, dim: int, size: int, group: str) -> Tensor:
    return transfers.joined(transfers.gather(shard, transfers.live_group(group, size)), dim)


ALL_GATHER = collective_op("all_gather", _gathered)(_gather)
# The same transfer under its own name: it gathers a residual, and no product waits for it.
FINALIZE = collective_op("finalize", _gathered)(_gather)


def _scattered(x: Tensor, reduce_op: str, dim: int, size: int, group: str) -> Tensor:
    return x.new_empty(resized(x, dim, x.shape[dim] // size))


@collective_op("reduce_scatter", _scattered)
def REDUCE_SCATTER(x: Tensor, reduce_op: str, dim: int, size: int, group: str) -> Tensor:
    return transfers.scatter(x.tensor_split(size, dim).__getitem__, reduce_op, transfers.live_group(group, size))
