"""`reinplace` writes part of an input in place, and only where nothing needs the old values."""

import pytest
import torch
from torch.testing import assert_close

import fxlab


def index_copy(cache, at, row):
    return cache.index_copy_(0, at, row).sum(0)


def index_put_twice(cache, at, row):
    cache[at] = row
    seen = cache.sum(0)
    cache[at + 1] = row + seen
    return cache.t() * 2


def slice_and_select(cache, at, row):
    cache[1:5:2] = row
    cache[0] = row[0] * 2
    return cache.sum(0)


def reads_the_old_values(cache, at, row):
    new = cache.index_put((at,), row)
    difference = new - cache
    cache.copy_(new)
    return difference


def reads_an_old_view(cache, at, row):
    old = cache[2]
    new = cache.index_put((at,), row)
    total = old + new[2]
    cache.copy_(new)
    return total


def returns_the_new_tensor(cache, at, row):
    new = cache.index_put((at,), row)
    cache.copy_(new)
    return new


def moves_its_own_rows(cache, at, row):
    cache.copy_(cache.slice_scatter(cache[:3], 0, 1, 4))
    return cache.sum(0)


IN_PLACE = (index_copy, index_put_twice, slice_and_select)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "step", [*IN_PLACE, reads_the_old_values, reads_an_old_view, returns_the_new_tensor, moves_its_own_rows]
)
def test_a_cache_is_not_copied_whole(step, dynamic):
    cache, at, row = torch.randn(6, 3), torch.tensor([2]), torch.randn(1, 3)
    eagers = cache.clone()
    lab = fxlab.explore(step, (cache, at, row), dynamic=dynamic)
    found = [lab(cache, at, row + call) for call in range(2)]
    assert_close((found, cache), ([step(eagers, at, row + call) for call in range(2)], eagers))
    graph = lab.trace.steps[-1].after
    whole = [node for node in graph.nodes if node.label == "copy_" and graph.by_name[node.inputs[0]].kind == "input"]
    assert bool(whole) == (step not in IN_PLACE)
