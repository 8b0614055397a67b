"""What the five patterns do to graphs, on simulated ranks. test_ranks.py checks the values."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed.parallel_models import (
    MLP,
    PATTERNS,
    SITES,
    Block,
    by_dtensor,
    by_hand,
    collectives,
    gather,
    norm,
    reduce,
    scatter,
)

import fxlab
from fxlab.distributed import simulate
from fxlab.errors import FxlabWarning
from fxlab.graph.builder import Builder
from fxlab.patterns.collectives.all_gather_matmul import all_gather_matmul_op
from fxlab.patterns.collectives.transfers import all_gather_op
from fxlab.patterns.fusion import anything, fusion, op
from fxlab.patterns.passes.base import Pass
from fxlab.patterns.passes.fuse import fuse
from fxlab.patterns.rms_norm import add_rms_norm_inplace_op, add_rms_norm_op


def explore(function, *shapes, ranks=2, **options):
    with simulate(ranks):
        return fxlab.explore(function, tuple(torch.randn(shape) for shape in shapes), **options)


def explore_block(shard=by_hand, batch=2, ranks=2, **options):
    with simulate(ranks):
        return fxlab.explore(shard(Block()), torch.randn(batch, 8, 16), **options)


@pytest.mark.parametrize("name", SITES)
def test_fuses_and_leaves_no_dead_collective(name):
    function, shapes, left = SITES[name]
    lab = explore(function, *shapes, ranks=4)
    assert collectives(lab) == left
    (graph,) = lab.trace.final_graphs().values()
    assert sum(node.target.endswith("mm.default") for node in graph.nodes) == ("dependent" in name)


@pytest.mark.parametrize("name", ["gather on -2", "scatter with bias", "reduce"])
def test_fuses_with_symbolic_sizes(name):
    function, shapes, left = SITES[name]
    lab = explore(function, *shapes, dynamic=True)
    assert collectives(lab) == left
    assert "mm.default" not in lab.trace.steps[-1].after.code


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("shard", [by_hand, by_dtensor])
def test_mlp(shard, batch):
    with simulate(2):
        lab = fxlab.explore(shard(MLP()), torch.randn(batch, 4, 16))
    assert collectives(lab) == ["all_gather_matmul", "matmul_reduce_scatter"]


@pytest.mark.parametrize(("shard", "batch"), [(by_hand, 2), (by_dtensor, 1)])
def test_the_residual_is_not_gathered_between_layers(shard, batch):
    lab = explore_block(shard, batch)
    pair = ["matmul_reduce_scatter", "all_gather_matmul"]
    assert collectives(lab) == ["take_shard", *pair * 3, "matmul_reduce_scatter", "all_gather"]
    rounds = {rewrite.pattern: rewrite.round for step in lab.trace.steps for rewrite in step.rewrites}
    assert rounds["all_reduce_add_rms_norm"] < rounds["sharded_residual"] < rounds["drop_finalize"]

    lab.patterns["drop_finalize"] = False
    assert collectives(lab).count("finalize") == 3
    lab.patterns["sharded_residual"] = False
    assert collectives(lab) == ["all_reduce_add_rms_norm"] * 4
    assert "add_rms_norm" not in lab.trace.rewrite_counts()
    lab.patterns["all_reduce_add_rms_norm"] = False
    assert collectives(lab) == ["all_reduce"] * 4
    assert lab.trace.rewrite_counts()["add_rms_norm"] == 4


@pytest.mark.slow
def test_the_residual_stays_sharded_with_a_symbolic_length():
    with simulate(2):
        x = torch.randn(2, 7, 16)
        torch._dynamo.mark_static(x, [0, 2])
        torch._dynamo.mark_dynamic(x, 1)
        lab = fxlab.explore(by_dtensor(Block()), x, dynamic=None)
    assert lab.trace.rewrite_counts()["drop_finalize"] == 3


def test_training_keeps_the_norms_parts_and_says_so():
    lab = explore_block(by_dtensor, grad=True)
    assert "all_reduce_add_rms_norm" not in lab.trace.rewrite_counts()
    assert lab.explain("all_reduce_add_rms_norm").misses[0].cause == "extra_user"


def test_new_nodes_have_values_and_collectives_have_notes():
    def check(gm):
        gm.graph.lint()
        assert all("val" in node.meta for node in gm.graph.nodes if node.op == "call_function")

    # In one pass with `fuse`, before the pipeline fills in missing values.
    checked = Pass("fuse", lambda gm, context: (fuse(gm, context), check(gm)))
    lab = explore_block(pipeline=fxlab.Pipeline([checked]))
    assert set(PATTERNS) <= lab.trace.rewrite_counts().keys()
    notes = {node.transfer for node in lab.trace.steps[-1].after.nodes if "matmul" in node.target}
    assert notes == {"group 0 of 2 ranks, 1.02 kB"}


@pytest.mark.parametrize("fused", [add_rms_norm_op, add_rms_norm_inplace_op])
def test_recovers_a_fused_op_that_the_model_calls(fused, reference_kernels):
    lab = explore(lambda x, r, w: fused(reduce(x), r * 2, w, 1e-6), (4, 8), (4, 8), (8,))
    assert collectives(lab) == ["all_reduce_add_rms_norm"]
    lab.passes["recover"] = False
    assert collectives(lab) == ["all_reduce"]


def test_add_and_norm_fuse_on_several_ranks_without_an_all_reduce():
    lab = explore(lambda x, r, w: (norm(x + r, w), reduce(x)), (4, 8), (4, 8), (8,))
    assert lab.trace.rewrite_counts()["add_rms_norm"] == 1


def test_a_second_lab_has_its_own_group_and_options():
    first = explore_block(ranks=2)
    second = explore_block(ranks=4, patterns=["all_reduce_add_rms_norm"])
    assert collectives(second) == ["all_reduce_add_rms_norm"] * 4
    assert "'sum', 4, '0')" in second.trace.steps[-1].after.code
    first.patterns["sharded_residual"] = False
    assert "'sum', 2, '0')" in first.trace.steps[-1].after.code


def test_a_pattern_that_undoes_a_fusion_cannot_loop_for_ever():
    @fusion(op(all_gather_matmul_op, *anything(7), shared=True))
    def unfuse(match):
        fused = match.output_node()
        shard, (weight,), _, dim, _, size, group = fused.args

        def rewrite():
            build = Builder(fused)
            gathered = build(all_gather_op, shard, dim, size, group)
            build.replace(next(iter(fused.users)), build(torch.ops.aten.mm.default, gathered, weight))
            build.finish(fused)

        return rewrite

    with pytest.warns(FxlabWarning, match="stopped after"):
        explore(lambda x, w: gather(x, 0) @ w, (4, 8), (8, 6), patterns=["all_gather_matmul", unfuse])


def test_counts_are_kept_per_graph():
    def broken(x, w):
        y = (gather(x, 0) @ w).sin()
        torch._dynamo.graph_break()
        return gather(y, 0) @ w, gather(y.cos(), 0) @ w

    table = explore(broken, (4, 8), (8, 8)).trace.matches().query("pattern == 'all_gather_matmul'")
    assert table.groupby("graph").rewrote.sum().tolist() == [1, 2]


def rejoined(x, order, split_dim=0, cat_dim=1, chunks=2):
    parts = x.chunk(chunks, split_dim)
    return torch.cat([parts[index] for index in order], cat_dim)


def with_random_weight(x, w):
    whole = gather(x, 0)
    early = whole.sin()
    return early, whole @ F.dropout(w)


def two_layers(x, r, w, between=lambda h: h):
    h = reduce(x) + r
    return norm(reduce(norm(h, w) @ w.outer(w)) + h, w), between(h)


AG, RS, AR, SHARD, DROP = PATTERNS
X, W, NORM = (2, 4, 8), (8, 6), [(4, 8), (4, 8), (8,)]
DECLINED = {
    "A @ f(A)": (
        AG,
        lambda x: (a := gather(x, 0)) @ a.t().sin(),
        [(4, 8)],
        "repeated_input",
        "depends on the gathered",
    ),
    "A @ A": (AG, lambda x: (a := gather(x, 0)) @ a, [(4, 8)], "repeated_input", "depends on the gathered"),
    "bias from A": (
        AG,
        lambda x, w: torch.addmm((a := gather(x, 0))[0], a, w),
        [(4, 8), (8, 8)],
        "repeated_input",
        "own",
    ),
    "on K": (AG, lambda x, w: gather(x, 2) @ w, [X, (16, 6)], "extra_check", "on K"),
    "on -1": (AG, lambda x, w: gather(x, -1) @ w, [X, (16, 6)], "extra_check", "on K"),
    "on K, as a view": (AG, lambda x, w: gather(x, 2) @ w, [(1, 1, 8), (16, 6)], "extra_check", "on K"),
    "on K, flattened": (AG, lambda x, w: gather(x, 1).flatten(1) @ w, [X, (64, 6)], "extra_check", "on K"),
    "gather reordered": (AG, lambda x, w: rejoined(gather(x, 0), [1, 0]) @ w, [X, W], "operand_order", "[1, 0]"),
    "gather repeated": (AG, lambda x, w: rejoined(gather(x, 0), [0, 0]) @ w, [X, W], "operand_order", "[0, 0]"),
    "gather in 4": (AG, lambda x, w: rejoined(gather(x, 0), range(4), chunks=4) @ w, [X, W], "arguments", "2 ranks"),
    "gather split on 1": (AG, lambda x, w: rejoined(gather(x, 0), [0, 1], 1, 0) @ w, [X, W], "arguments", "shards"),
    "gather read raw": (AG, lambda x, w: (rejoined(a := gather(x, 0), [0, 1]) @ w, a + 1), [X, W], "extra_user", "add"),
    "gathered weight": (AG, lambda x, w: x @ gather(w, 0), [X, (4, 6)], "operand_order", "left operand"),
    "gather, then sin": (AG, lambda x, w: gather(x, 1).sin() @ w, [X, W], "extra_node", "sin"),
    "gather, then bmm": (AG, lambda x, w: gather(x, 1) @ w, [X, (2, 8, 6)], "different_op", "batched"),
    "gather and scatter": (AG, lambda x, w: scatter(gather(x, 1) @ w, 1), [X, W], "consumed", "took it first"),
    "random weight": (AG, with_random_weight, [(4, 8), W], "extra_check", "random"),
    "alpha": (AG, lambda x, w, b: torch.addmm(b, gather(x, 0), w, alpha=2), [(4, 8), W, (6,)], "arguments", "alpha=2"),
    "2-D bias": (AG, lambda x, w, b: torch.addmm(b, gather(x, 0), w), [(4, 8), W, (8, 6)], "extra_check", "per column"),
    "second user": (RS, lambda x, w: (scatter(y := x @ w, 1), y.sin()), [X, W], "extra_user", "used by sin"),
    "product returned": (RS, lambda x, w: (scatter(y := x @ w, 0), y), [(4, 8), W], "extra_user", "returned"),
    "scatter reordered": (
        RS,
        lambda x, w: scatter(rejoined(x @ w, [1, 0], 1, 0), 0),
        [X, W],
        "operand_order",
        "[1, 0]",
    ),
    "scatter in 4": (RS, lambda x, w: scatter(rejoined(x @ w, range(4), 1, 0, 4), 0), [X, W], "arguments", "2 ranks"),
    "scatter joined on 2": (RS, lambda x, w: scatter(rejoined(x @ w, [0, 1], 1, 2), 0), [X, W], "constant", "dim 0"),
    "scatter max": (RS, lambda x, w: scatter(x @ w, 1, "max"), [X, W], "constant", "'max'"),
    "relu, then scatter": (RS, lambda x, w: scatter((x @ w).relu(), 1), [X, W], "extra_node", "relu"),
    "scatter inside heads": (RS, lambda x, w: scatter((x @ w).view(2, 4, 3, 2), 3), [X, W], "extra_check", "neither"),
    "reduced twice used": (AR, lambda x, r, w: (norm((y := reduce(x)) + r, w), y.sin()), NORM, "extra_user", "sin"),
    "reduce max": (AR, lambda x, r, w: norm(reduce(x, "max") + r, w), NORM, "constant", "'max'"),
    "reduce, then scale": (AR, lambda x, r, w: norm(reduce(x) * 2 + r, w), NORM, "extra_node", "mul"),
    "reduce with alpha": (AR, lambda x, r, w: norm(torch.add(r, reduce(x), alpha=2), w), NORM, "arguments", "alpha"),
    "no residual": (AR, lambda x, r, w: norm(reduce(x), w), NORM, "missing_node", "no residual"),
    "one token": (SHARD, two_layers, [(1, 8), (1, 8), (8,)], "extra_check", "divide evenly"),
    "nothing to gain": (SHARD, lambda x, r, w: norm(reduce(x) + r, w), NORM, "missing_node", "only add a gather"),
    "scattered residual": (
        SHARD,
        lambda x, r, w: norm(reduce(x) + scatter(r, 0), w) @ r,
        [(4, 8), (8, 8), (8,)],
        "extra_check",
        "differs between ranks",
    ),
    "residual read": (DROP, lambda *a: two_layers(*a, torch.sin), NORM, "extra_user", "read by sin"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_left_alone_and_explained(name):
    pattern, function, shapes, cause, words = DECLINED[name]
    lab = explore(function, *shapes)
    assert pattern not in lab.trace.rewrite_counts()
    miss = lab.explain(pattern).misses[0]
    assert (miss.cause, words in str(miss)) == (cause, True), miss


def test_collectives_on_other_groups_do_not_share_a_residual():
    with simulate(2):
        other = dist.new_group([0, 1])

        def model(x, r, w):
            h = reduce(x) + r
            dist.all_reduce(y := norm(h, w) * 2, group=other)
            return norm(y + h, w)

        lab = fxlab.explore(model, tuple(map(torch.randn, NORM)))
    assert lab.trace.rewrite_counts()[SHARD] == 2
    assert "another group" in str(lab.explain(DROP))


def test_absent_without_collectives():
    def other_axis(x):
        return x * torch.rsqrt(x.pow(2).mean(0, keepdim=True))

    model = Block(layers=1)
    lab = fxlab.explore(lambda x: other_axis(model(x)), torch.randn(2, 8, 16))
    assert [lab.explain(name).misses[0].cause for name in PATTERNS] == ["absent"] * 5
    assert "all_reduce" in str(lab.explain(AR))


@pytest.mark.slow
def test_works_where_torch_has_no_distributed():
    script = """
import sys, torch
from torch._inductor import pattern_matcher, lowering
import torch.distributed as dist
dist.is_available = lambda: False
del dist.is_initialized, dist.P2POp
sys.modules["torch.distributed.tensor"] = None
import fxlab.lab.lab, fxlab.distributed
from fxlab.graph._torch.distributed import ALL_GATHER
assert isinstance(ALL_GATHER, type)
dist.is_initialized = lambda: False  # Dynamo asks, having been imported while it was there
del sys.modules["torch.distributed.tensor"]
print(fxlab.explore(torch.sin, torch.ones(2)).explain("all_gather_matmul"))
fxlab.distributed.run(abs, 2)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert "[absent]" in done.stdout, done.stderr
    assert "This build of torch has no torch.distributed" in done.stderr
