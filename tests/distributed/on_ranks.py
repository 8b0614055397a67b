"""What each rank does for test_ranks.py. Starting ranks is slow, so one launch makes every observation."""

import warnings
from unittest import mock

import torch
import torch.distributed as dist
from distributed.parallel_models import (
    MLP,
    PATTERNS,
    SITES,
    Block,
    by_dtensor,
    by_hand,
    collectives,
    gather,
    mine,
    norm,
    reduce,
    scatter,
)

import fxlab
from fxlab.check.peers import Peers
from fxlab.graph._torch import graphs, inductor
from fxlab.measure import timing

ops = torch.ops.fxlab_dist


def distance(found, expected):
    pairs = list(zip(*map(graphs.pytree.tree_leaves, (found, expected)), strict=True))
    assert all(a.shape == b.shape and a.dtype == b.dtype for a, b in pairs)
    return max(float((a - b).abs().max()) for a, b in pairs)


def error_of(call):
    try:
        call()
    except fxlab.FxlabError as error:
        return str(error)
    return "no error"


def own_inputs(*shapes):
    torch.manual_seed(1 + dist.get_rank())
    return tuple(map(torch.randn, shapes))


def sharded(kind, shard, batch):
    """The sharded model, its input, and what the unsharded model says that it must return."""
    torch.manual_seed(0)
    whole, x = kind(), torch.randn(batch, 8, 16)
    expected = whole(x).detach()
    return (shard(whole), mine(x, 1), mine(expected, 1)) if kind is MLP else (shard(whole), x, expected)


def models():
    found = {}
    for kind, shard, batch in ((MLP, by_hand, 1), (MLP, by_dtensor, 2), (Block, by_hand, 2), (Block, by_dtensor, 1)):
        model, x, expected = sharded(kind, shard, batch)
        lab = fxlab.explore(model, x)
        for off in ((), *((name,) for name in PATTERNS), PATTERNS):
            lab.patterns.update({name: name not in off for name in PATTERNS})
            found[kind.__name__, shard.__name__, off] = distance(lab(x), expected), collectives(lab)
    return found


def sites():
    found = {}
    for name, (function, shapes, _) in SITES.items():
        args = own_inputs(*shapes)
        lab = fxlab.explore(function, args)
        found[name] = distance(lab(*args), function(*args)), collectives(lab)
    return found


class _Waiting:
    def __init__(self, work, events):
        self.wait = lambda: (events.append("wait"), work.wait())


def order_of_events():
    """The real ops, with a note made of each transfer that starts, each matmul or norm, and each wait."""
    from fxlab.patterns import rms_norm as fused

    events, size = [], dist.get_world_size()
    exchange, all_reduce = dist.batch_isend_irecv, dist.all_reduce

    def noting(event, function):
        return lambda *args, **kwargs: (events.append(event), function(*args, **kwargs))[1]

    def during(call):
        events.clear()
        return call(), list(events)

    x, w, big, residual = own_inputs((4, 8), (8, 8), (512, 1024), (512, 1024))
    with (
        mock.patch.object(
            dist, "batch_isend_irecv", noting("start", lambda o: [_Waiting(w, events) for w in exchange(o)])
        ),
        mock.patch.object(dist, "all_reduce", noting("start", lambda *a, **k: _Waiting(all_reduce(*a, **k), events))),
        mock.patch.object(torch, "mm", noting("compute", torch.mm)),
        mock.patch.object(torch.nn.functional, "linear", noting("compute", torch.nn.functional.linear)),
        mock.patch.object(fused, "add_rms_norm_inplace_op", noting("compute", fused.add_rms_norm_inplace_op)),
    ):
        _, gathering = during(lambda: ops.all_gather_matmul(x, [w], [None], 0, False, size, "0"))
        _, scattering = during(lambda: ops.matmul_reduce_scatter(x, w, None, "sum", 0, size, "0"))
        pair, reducing = during(lambda: ops.all_reduce_add_rms_norm(big, None, residual, None, 1e-6, "sum", size, "0"))
    total = reduce(big) + residual
    return gathering, scattering, reducing, distance(pair, (norm(total, 1), total))


def a_mesh():
    """Two groups of two, neither of which is the world."""
    from torch.distributed.tensor import init_device_mesh

    mesh = init_device_mesh("cpu", (2, 2))

    def model(x, w):
        whole = x.new_empty(8, 8)
        dist.all_gather_into_tensor(whole, x, group=mesh.get_group(0))
        part = x.new_empty(4, 8)
        dist.reduce_scatter_tensor(part, (whole @ w).sin() @ w, group=mesh.get_group(1))
        return part

    lab = fxlab.explore(model, own_inputs((4, 8), (8, 8)))
    peers = Peers(tuple(mesh.get_group(dim).group_name for dim in (0, 1)))
    return lab.verify().ok, collectives(lab), peers.slowest([float(dist.get_rank())])


def other_routes():
    found = {}
    for kind in (MLP, Block):
        model, x, expected = sharded(kind, by_hand, 2)
        lab = fxlab.explore(model, x, target="inductor")
        found[f"{kind.__name__} on inductor"] = distance(lab(x), expected), collectives(lab)
    lab.target = "aten"
    lab.passes["freeze"] = True
    found["frozen"] = distance(lab(x), expected), collectives(lab)
    with torch.inference_mode():
        backend = fxlab.backend()
        found["backend"] = distance(torch.compile(model, backend=backend)(x), expected), collectives(backend)
    dtensor_model, x, expected = sharded(MLP, by_dtensor, 2)
    lab = fxlab.explore(dtensor_model, x, freeze=True)
    found["frozen DTensors"] = distance(lab(x), expected), collectives(lab)
    model, x, _ = sharded(MLP, by_hand, 2)
    lab, (longer,) = fxlab.explore(model, x, dynamic=True), own_inputs((3, 7, 16))
    found["dynamic"] = distance(lab(longer), model(longer).detach()), collectives(lab)
    return found


def verified():
    from torch.distributed.tensor import DTensor, Shard

    mlp, x, _ = sharded(MLP, by_dtensor, 2)
    x = DTensor.from_local(x, mlp.up.weight.device_mesh, [Shard(1)]).requires_grad_()
    block, y, _ = sharded(Block, by_hand, 2)
    labs = {
        "DTensor gradients": fxlab.explore(mlp, x, grad=True),
        "bfloat16": fxlab.explore(block.bfloat16(), y.bfloat16()),
    }
    return {name: (lab.verify().ok, collectives(lab)) for name, lab in labs.items()}


def timed():
    """Rank 1's clock says that every run takes a second, and rank 0's a millisecond."""
    model, x, _ = sharded(MLP, by_hand, 2)
    lab, runs = fxlab.explore(model, x), []

    def timer(run):
        runs.append(run())
        return 1.0 if dist.get_rank() else 0.001

    with mock.patch.object(timing, "timer_for", lambda device: timer):
        result, ablation = lab.benchmark(), lab.ablate()
    return result, ablation.table, len(runs), lab.trace, lab.profile().table


def wrong_on_one_rank():
    """The pattern is wrong only for negative inputs, which only rank 1 has."""

    def relu_is_nothing(x):
        return x.relu()

    def model(x, w):
        return scatter(x @ w, 0), x.relu()

    wrong = fxlab.Pattern(relu_is_nothing, lambda x: x + 0, [torch.ones(2)])
    x, w = own_inputs((4, 8), (8, 8))
    lab = fxlab.explore(model, (x if dist.get_rank() else x.abs(), w), patterns=[wrong, "matmul_reduce_scatter"])
    verification = lab.verify()
    return verification.ok, verification.culprit, verification.table.problem.iloc[0]


def disagreements():
    rank, (x, w) = dist.get_rank(), own_inputs((4, 8), (8, 8))

    def model(x, w):
        return gather(x, 0) @ w

    def uneven(x, w):
        y = x @ w
        return scatter(y, 0), (y if rank else x).sum()

    def chain(x, w):
        return norm(reduce(x @ w) + x, w[0]) @ w

    lab, found = fxlab.explore(model, (x, w)), {}
    lab(x, w)
    if rank == 1:
        lab.patterns["all_gather_matmul"] = False
    found["switches"], found["switches, timing"] = error_of(lambda: lab(x, w)), error_of(lab.benchmark)
    lab.patterns["all_gather_matmul"] = True
    found["calls"] = error_of(lab.verify if rank else lab.benchmark)
    found["seconds"] = error_of(lambda: lab.benchmark(seconds=1 + rank))
    found["fixed"] = error_of(lambda: lab(x, w))
    found["graphs"] = error_of(fxlab.explore(uneven, (x, w)).verify)
    backend = fxlab.backend(patterns=[] if rank else ["all_gather_matmul"])
    found["backend"] = error_of(lambda: torch.compile(model, backend=backend)(x, w))
    lab = fxlab.explore(chain, (x, w))
    found["residual"] = error_of(lambda: lab(x, w))
    lab.patterns["sharded_residual"] = False
    found["residual, off"] = lab.verify().ok
    block, y, _ = sharded(Block, by_hand, 2)
    block.norm.weight.data[3] += rank
    found["last weight"] = error_of(lambda: fxlab.explore(block, y)(y))
    return found


def observe(rank):
    warnings.simplefilter("ignore")
    on_four = dist.get_world_size() == 4
    checks = [a_mesh] if on_four else [verified, timed, wrong_on_one_rank, disagreements]
    # Each kernel takes a second to compile, so only other_routes runs the real ones.
    with mock.patch.object(inductor, "missing_compiler", lambda device: "no C++ compiler was found"):
        found = {check.__name__: check() for check in (models, sites, order_of_events, *checks)}
    return found | {"rank": rank, "other_routes": None if on_four else other_routes()}
