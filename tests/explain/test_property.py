"""Break a matching graph in known ways, among decoys, and get exactly those differences back."""

import operator
import random

import pytest
import torch
from support.graphs import aten, traced
from torch._inductor.pattern_matcher import CallFunction, KeywordArg, PatternMatcherPass, register_graph_pattern

import fxlab

UNARY = ["sin", "exp", "tanh", "relu", "abs", "erf", "atan", "floor", "sigmoid"]
BREAKS = {
    "unary": ["different_op", "extra_node", "missing_node", "extra_user"],
    "scale": ["constant", "extra_node", "extra_user"],
    "shift": ["operand_order", "repeated_input", "extra_user"],
}


def random_case(rng):
    names = rng.sample(UNARY, 6)
    stages = [("unary", name) for name in names]
    stages.insert(rng.randrange(1, 3), ("scale", 0.5))
    stages.insert(rng.randrange(4, 7), ("shift", None))
    # Two edits side by side can be one edit in truth, so the broken stages are kept apart.
    places = rng.sample(range(1, len(stages) - 1, 2), rng.randint(1, 3))
    return stages, {place: rng.choice(BREAKS[stages[place][0]]) for place in places}


def pattern_of(stages):
    expression = x = KeywordArg("x")
    for kind, detail in stages:
        if kind == "unary":
            expression = CallFunction(getattr(aten, detail).default, expression)
        else:
            target, operand = (aten.mul.Tensor, detail) if kind == "scale" else (aten.sub.Tensor, x)
            expression = CallFunction(target, expression, operand)
    return expression


def site(stages, breaks, x, other, extras):
    value = x
    for place, (kind, detail) in enumerate(stages):
        how = breaks.get(place)
        if kind == "scale":
            value = value * (0.25 if how == "constant" else detail)
        elif kind == "shift":
            operands = (value, other if how == "repeated_input" else x)
            value = operator.sub(*(operands[::-1] if how == "operand_order" else operands))
        elif how != "missing_node":
            value = getattr(torch, "sinh" if how == "different_op" else detail)(value)
        if how == "extra_node":
            value = value.clone()
        if how == "extra_user":
            extras.append(value.sum())
    return value


@pytest.mark.parametrize("seed", range(60))
def test_known_breaks_come_back_exactly(seed):
    rng = random.Random(seed)
    stages, breaks = random_case(rng)

    def model(x, other):
        extras, root = [], getattr(torch, stages[-1][1])
        decoys = [root(other @ other), root(site(stages[-3:-1], {}, other.cos(), x, extras))]
        return site(stages, breaks, x.cosh(), other, extras), decoys, extras

    patterns = PatternMatcherPass()
    register_graph_pattern(pattern_of(stages), pass_dict=patterns)(random_case)
    gm = traced(model, torch.randn(3, 3), torch.randn(3, 3))
    with fxlab.record() as trace:
        assert patterns.apply(gm) == 0
    miss = trace.explain("random_case").misses[0]
    assert sorted(difference.cause for difference in miss.differences) == sorted(breaks.values())
    assert miss.verified
