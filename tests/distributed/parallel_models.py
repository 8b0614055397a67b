"""Tensor-parallel models, each beside the unsharded model that it must equal, and small sites for each pattern."""

import copy

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn

from fxlab.examples import RMSNorm

PATTERNS = (
    "all_gather_matmul",
    "matmul_reduce_scatter",
    "all_reduce_add_rms_norm",
    "sharded_residual",
    "drop_finalize",
)
_gather = getattr(functional, "all_gather_single", None) or functional.all_gather_tensor
_BREAKS_ON_OTHER_DIMS = torch.__version__ < "2.13"  # in 2.11, Dynamo skips the helper that joins the chunks
_scatter = getattr(functional, "reduce_scatter_single", None) or functional.reduce_scatter_tensor


def gather(x, dim):
    if dim and _BREAKS_ON_OTHER_DIMS:
        return torch.cat(gather(x.contiguous(), 0).chunk(dist.get_world_size()), dim)
    return _gather(x, dim, dist.group.WORLD)


def scatter(x, dim, how="sum"):
    return _scatter(x, how, dim, dist.group.WORLD)


def reduce(x, how="sum"):
    return functional.all_reduce(x, how, dist.group.WORLD)


def norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def mine(x, dim):
    return x.chunk(dist.get_world_size(), dim)[dist.get_rank()].detach().clone()


def collectives(lab):
    """The names of the collectives that are left, in order."""
    nodes = [node for graph in lab.trace.final_graphs().values() for node in graph.nodes]
    return [node.target.split(".")[1] for node in nodes if node.kind == "collective"]


class MLP(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return self.down(F.relu(self.up(x)))


class ShardedMLP(nn.Module):
    """Takes and returns this rank's part of the sequence."""

    def __init__(self, whole):
        super().__init__()
        parts = (mine(whole.up.weight, 0), mine(whole.up.bias, 0), mine(whole.down.weight, 1), whole.down.bias)
        self.up, self.up_bias, self.down, self.down_bias = map(nn.Parameter, parts)

    def forward(self, x):
        hidden = F.relu(F.linear(gather(x, 1), self.up, self.up_bias))
        return scatter(F.linear(hidden, self.down), 1) + self.down_bias


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm, self.mlp = RMSNorm(width), RMSNorm(width), MLP(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x):
        normed = self.attention_norm(x)
        q, k, v = (part(normed).unflatten(-1, (-1, 4)).transpose(1, 2) for part in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Block(nn.Module):
    def __init__(self, layers=2, width=16):
        super().__init__()
        self.layers, self.norm = nn.ModuleList(Layer(width) for _ in range(layers)), RMSNorm(width)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


class RowParallel(nn.Module):
    """As Megatron writes it: an all-reduce in place, and then the bias."""

    def __init__(self, whole):
        super().__init__()
        self.weight, self.bias = nn.Parameter(mine(whole.weight, 1)), whole.bias

    def forward(self, x):
        y = F.linear(x, self.weight)
        dist.all_reduce(y)
        return y if self.bias is None else y + self.bias


def by_hand(whole):
    if isinstance(whole, MLP):
        return ShardedMLP(whole)
    block = copy.deepcopy(whole)
    for layer in block.layers:
        for column in (layer.q, layer.k, layer.v, layer.mlp.up):
            for name, parameter in list(column.named_parameters()):
                setattr(column, name, nn.Parameter(mine(parameter, 0)))
        layer.out, layer.mlp.down = RowParallel(layer.out), RowParallel(layer.mlp.down)
    return block


def by_dtensor(whole):
    from torch.distributed.tensor import Shard, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if isinstance(whole, MLP):
        plan = {"up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel(output_layouts=Shard(1))}
    else:
        plan = {f"layers.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "mlp.up")}
        plan |= {f"layers.*.{name}": RowwiseParallel() for name in ("out", "mlp.down")}
    return parallelize_module(copy.deepcopy(whole), init_device_mesh("cpu", (dist.get_world_size(),)), plan)


def _in_place(x, w):
    size = dist.get_world_size()
    whole = x.new_empty(size * x.shape[0], *x.shape[1:])
    dist.all_gather_into_tensor(whole, x)
    part = torch.empty_like(x)
    dist.reduce_scatter_tensor(part, (whole @ w).sin() @ w.t())
    return part


def _late_weights(x, w):
    whole = gather(x, 1)
    first = whole @ w
    return first, whole.sin(), F.linear(whole, (w * 2).t(), w[0].cos()), whole @ gather(w, 1)


def _one_depends(x, w):
    whole = gather(x, 0)
    return whole @ w, whole @ whole.t().sin()


AG, RS = ["all_gather_matmul"], ["matmul_reduce_scatter"]
# A function, its inputs' shapes, and the collectives that must be left. Each rank may have inputs of its own.
SITES = {
    "gather 2-D": (lambda x, w: gather(x, 0) @ w, [(3, 8), (8, 5)], AG),
    "gather on -2": (lambda x, w: gather(x, -2) @ w, [(2, 3, 8), (8, 5)], AG),
    "gather 4-D": (lambda x, w: gather(x, 2) @ w, [(2, 3, 1, 8), (8, 5)], AG),
    "gather at batch 1": (lambda x, w, b: F.linear(gather(x, 1), w, b), [(1, 3, 8), (5, 8), (5,)], AG),
    "gather a strided shard": (lambda x, w: gather(x.transpose(0, 1), 1) @ w, [(3, 2, 8), (8, 5)], AG),
    "gather heads": (lambda x, w: ((a := gather(x, 1)).flatten(2) @ w, a), [(2, 3, 2, 4), (8, 5)], AG),
    "gather with late weights": (_late_weights, [(2, 3, 8), (8, 5)], ["all_gather_into_tensor", *AG]),
    "gather with one dependent product": (_one_depends, [(3, 8), (8, 5)], AG),
    "scatter 2-D": (lambda x, w: scatter(x @ w, 0), [(4, 3), (3, 5)], RS),
    "scatter columns": (lambda x, w, b: scatter(F.linear(x, w, b), -1, "avg"), [(2, 3, 5), (8, 5), (8,)], RS),
    "scatter one row's columns": (lambda x, w: scatter(x @ w, 2), [(1, 1, 5), (5, 8)], RS),
    "scatter with bias": (lambda x, w, b: scatter(F.linear(x, w, b), 1), [(2, 4, 3), (5, 3), (5,)], RS),
    "scatter at batch 1": (lambda x, w: scatter(x @ w, 1, "avg"), [(1, 8, 3), (3, 5)], RS),
    "scatter heads": (lambda x, w: scatter((x @ w).unflatten(-1, (4, 2)), 2), [(2, 3, 5), (5, 8)], RS),
    "scatter rows of heads": (lambda x, w: scatter((x @ w).unflatten(-1, (4, 2)), 1), [(2, 4, 5), (5, 8)], RS),
    "in place": (_in_place, [(2, 3, 8), (8, 5)], AG + RS),
    "reduce": (
        lambda x, b, r, w: ((h := reduce(x, "avg").view(2, 3, 8) + b + r).sin(), norm(h, w)),
        [(6, 8), (8,), (2, 3, 8), (8,)],
        ["all_reduce_add_rms_norm"],
    ),
}
