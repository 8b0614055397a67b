"""A program for each obstacle. Where the sentence gives a way out, taking it must really save a kernel."""

import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from support.scheduling import faults_of, scheduled


def block_scale(x, fixed=False):
    blocks = x.view(64, 4, 32)
    scale = blocks.abs().amax(-1, keepdim=True) / 127
    if fixed:
        return (blocks / scale).round().flatten(1), scale
    return (x / scale.expand(64, 4, 32).reshape(64, 128)).round(), scale


def matmul_between(x, fixed=False):
    hidden = x.sin()
    return hidden @ x.T


def round_a_matmul(x, fixed=False):
    hidden = x.softmax(-1)
    return hidden + (hidden @ x.T).sum(-1, keepdim=True)


def column_means(x, fixed=False):
    x = x.view(128, 64) if fixed else x
    return x - x.mean(-1 if fixed else 0, keepdim=True)


def whole_sum(x, fixed=False):
    return x / x.sum()


def half_of_the_rows(x, fixed=False):
    totals = x.sum(-1)
    return totals, totals[:32].cos()


def gathered(x, fixed=False):
    rows = x[:, 0].long().abs() % 64
    if fixed:
        return x[rows].sum(-1).cos()
    return x.sum(-1)[rows].cos()


def rolled(x, fixed=False):
    totals = x.sum(-1)
    return totals.roll(1) + totals


def joined(x, fixed=False):
    parts = x.sum(-1), x.amax(-1), x.amin(-1), x.prod(-1)
    return torch.cat([part.cos() for part in parts]) if fixed else torch.cat(parts).cos()


def scattered(x, fixed=False):
    if fixed:
        return torch.where(x[:, :1] > 0, 0.0, x.sin()).cos()
    y = x.sin()
    y[torch.where(x[:, 0] > 0, torch.arange(64), 0)] = 0.0
    return y.cos()


def overwritten(x, fixed=False):
    flipped = x.flip(0) * x
    return flipped, x + x.flip(0) if fixed else x.add_(1)


def halves(x, fixed=False):
    return x[:, :64].sin(), x[:, 64:].cos()


def two_values(x, fixed=False):
    return x[0, :2].sin(), x[0, :2].cos()


def many_results(x, fixed=False):
    return [x * factor for factor in range(2, 22)]


def far_apart(x, fixed=False):
    early, other = x.sin(), x.T
    for _ in range(70):
        other = other @ x[:, :64]
    return early, other, x.cos()


class Case(NamedTuple):
    program: Callable
    cause: str
    says: str
    has_fix: bool = False
    settings: dict | None = None
    fixed_settings: dict | None = None


ROOMY = {"cpp.max_horizontal_fusion_size": 64}
CASES = {
    "blocks": Case(block_scale, "indexing", r"^`scale` \(test_boundary_causes.py:\d+\) .* block of 32 .* `div`", True),
    "library": Case(matmul_between, "library_call", r"reads `hidden` .* `mm` is a library call"),
    "between": Case(round_a_matmul, "cycle", r"but `mm` .* must run between them"),
    "order": Case(column_means, "indexing", r"in one order \[128, reducing 64\]", True),
    "whole_reduction": Case(whole_sum, "ranges", r"complete only after the whole loop \[reducing 8192\]"),
    "sizes": Case(half_of_the_rows, "ranges", r"`totals` .* differ in size: \[64, reducing 128\] and then \[32\]"),
    "gather": Case(gathered, "indexing", r"positions that are known only at run time", True),
    "other_index": Case(rolled, "indexing", r"`totals` .* at other positions"),
    "joined": Case(joined, "indexing", r"one part of a concatenation", True),
    "scatters": Case(scattered, "mutation", r"`index_put_?` .* writes in place at positions", True),
    "overwrites": Case(overwritten, "mutation", r"writes into `x` in place", True),
    "different_parts": Case(halves, "heuristic", r"both read `x`, but not the same elements"),
    "little_shared": Case(two_values, "heuristic", "under 10 bytes", True, None, {"score_fusion_memory_threshold": 1}),
    "far_apart": Case(far_apart, "heuristic", "far apart"),
    "side_by_side": Case(many_results, "limit", "at most 16 operations side by side", True, None, ROOMY),
    "too_many_ops": Case(many_results, "limit", "at most 12 op", True, ROOMY | {"max_fusion_size": 12}, ROOMY),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_obstacle_is_named_and_its_way_out_saves_a_kernel(case):
    trace, own = scheduled(case.program, torch.randn(64, 128), settings=case.settings)
    boundaries = trace.boundaries()
    reasons = boundaries.reason[boundaries.cause == case.cause]
    assert any(re.search(case.says, reason) for reason in reasons), boundaries.reason.tolist()
    assert not faults_of(trace, own) and "unknown" not in set(boundaries.cause)
    assert not boundaries.reason.str.contains(r"\b(?:op|buf|arg)\d|deps").any()
    is_advised = any("Tried on these ops alone" in reason for reason in reasons)
    assert is_advised == (case.has_fix and case.program is not scattered), reasons.tolist()
    if case.has_fix:
        fixed, _ = scheduled(case.program, torch.randn(64, 128), True, settings=case.fixed_settings)
        assert len(fixed.kernels()) < len(trace.kernels())
        assert not any(re.search(case.says, reason) for reason in fixed.boundaries().reason)


def test_a_variable_is_named_only_for_the_last_value_of_its_line():
    def model(x):
        result = (x @ x.T).softmax(-1) @ x
        return result.sin()

    reasons = " ".join(scheduled(model, torch.randn(64, 128))[0].boundaries().reason)
    assert "reads the `mm` in `result`" in reasons and re.search(r"`sin` \S+ reads `result`", reasons)


def test_the_op_that_reads_is_named_and_the_advice_ends_once_it_is_followed():
    def model(x, flatten_early):
        blocks = x.view(64, 4, 32)
        centred = blocks - blocks.mean(-1, keepdim=True)
        result = (centred.flatten(1) if flatten_early else centred).sin()
        return result.flatten(1)

    (reason,) = scheduled(model, torch.randn(64, 128), True)[0].boundaries().reason
    assert re.search(r"so `sub` .* until after `sin` .* makes 1 kernel of 2, with the same values", reason)
    assert scheduled(model, torch.randn(64, 128), False)[0].boundaries().empty


def test_the_costliest_boundary_comes_first_and_counts_the_write_and_the_read():
    def model(x):
        return (x.sin() @ x.T[:, :2]).cos()

    boundaries = scheduled(model, torch.randn(64, 128))[0].boundaries()
    assert boundaries.bytes.tolist() == [2 * 64 * 128 * 4 + 2 * 128 * 4, 2 * 64 * 2 * 4]


@pytest.mark.gpu
def test_a_value_that_changes_device_is_a_boundary_until_it_stays():
    def model(x, fixed=False):
        y = x.sin()
        return (y if fixed else y.cpu()).cos()

    x = torch.randn(64, 128, device="cuda")
    assert "device" in set(scheduled(model, x)[0].boundaries().cause)
    assert len(scheduled(model, x, True)[0].kernels()) == 1


def test_advice_is_not_taken_over_from_a_boundary_with_other_arguments():
    def model(a, b, i, j):
        return a.sum(1)[i], b.sum(0)[j]

    trace, _ = scheduled(model, *(torch.randn(64, 64) for _ in "ab"), *(torch.randint(64, (64,)) for _ in "ij"))
    gathers = [reason for reason in trace.boundaries().reason if "only at run time" in reason]
    assert sorted("Index the inputs" in reason for reason in gathers) == [False, True]


def test_another_layout_is_advised_with_the_compiles_config_and_only_if_nothing_else_reads_the_input():
    alone, _ = scheduled(column_means, torch.randn(64, 128))
    with torch._inductor.config.patch(max_fusion_size=1):
        assert "with the strides [1, 64]" in alone.boundaries().reason[0]
    shared, _ = scheduled(lambda x: (column_means(x), x @ x.T), torch.randn(64, 128))
    assert not shared.boundaries().reason.str.contains("strides").any()
