"""Sites that lie in several graphs, and graphs that only look as if they had one."""

import pytest
import torch
from torch import nn
from torch._inductor.pattern_matcher import Arg, CallMethod, PatternMatcherPass, register_graph_pattern

import fxlab

X, SQUARE = torch.randn(4, 8), torch.randn(4, 4)
PATTERN = fxlab.Pattern(lambda x: x.cos().tanh().exp(), lambda x: x + 1, [X], name="chain")


def pause():
    print(end="")


def causes(*calls, dynamic=False):
    backend = fxlab.backend(patterns=[PATTERN])
    for model, *args in calls:
        torch.compile(model, backend=backend, dynamic=dynamic)(*args)
    miss = backend.trace.explain("chain").misses[0]
    return [difference.cause for difference in miss.differences], miss.verified


def in_two(x):
    y = x.cos().tanh()
    pause()
    return y.exp() + 1


def in_three(x):
    y = x.cos()
    pause()
    y = y.tanh()
    pause()
    return y.exp()


def logged(x):
    doubled = x * 2
    pause()
    return doubled + 1


def around_a_helper(x):
    y = x.cos().tanh()
    z = logged(x)
    return y.exp() + z


class Hooked(nn.Module):
    class Inner(nn.Module):
        def forward(self, x):
            return x.cos().tanh()

    def __init__(self):
        super().__init__()
        self.inner = self.Inner()
        self.inner.register_forward_hook(lambda *_: pause())

    def forward(self, x):
        return self.inner(x).exp() + 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("model", "breaks"), [(in_two, 1), (in_three, 2), (around_a_helper, 1), (Hooked(), 1)])
def test_each_break_inside_a_site_is_found(model, breaks, dynamic):
    with torch.no_grad():
        assert causes((model, X), dynamic=dynamic) == (["graph_break"] * breaks, True)


def first_half(x):
    y = x.cos().tanh()
    pause()
    return y


class OnAWeight(nn.Linear):
    def forward(self, x):
        return torch.add(x.cos().tanh(), pause() or self.weight.exp())


def feeds_back(x):
    x = x.exp().cos().tanh()
    return x


@pytest.mark.parametrize("calls", [[(first_half, X), (lambda z: z.exp() + 1, X)], [(OnAWeight(8, 4), X)]])
def test_values_that_never_meet_are_not_joined(calls):
    with torch.no_grad():
        assert "graph_break" not in causes(*calls)[0]


def test_a_recompile_is_no_graph_break():
    backend = fxlab.backend(patterns=[PATTERN])
    compiled = torch.compile(feeds_back, backend=backend)
    for x in (X, X.T.contiguous().T):
        compiled(x)
    assert len(backend.trace.final_graphs()) == 2
    assert {miss.cause for miss in backend.trace.explain("chain").misses} == {"missing_node"}


def test_an_input_on_both_sides_of_a_graph_break_is_one_input():
    def model(t):
        gate = t.sigmoid()
        torch._dynamo.graph_break()
        return gate * t + 1

    swish = fxlab.Pattern(lambda t: t.sigmoid() * t, lambda t: t, [SQUARE], name="swish")
    miss = fxlab.explore(model, SQUARE, patterns=[swish]).explain("swish").misses[0]
    assert [difference.cause for difference in miss.differences] == ["graph_break"] and miss.verified


def test_a_graph_break_is_not_blamed_for_values_that_never_meet():
    def model(a, b, c):
        product = a @ b
        torch._dynamo.graph_break()
        return (a + c).relu(), product

    pattern = fxlab.Pattern(
        lambda a, b, c: (a @ b + c).relu(), lambda a, b, c: a, [SQUARE, SQUARE, SQUARE], name="linear"
    )
    lab = fxlab.explore(model, (SQUARE, SQUARE + 1, SQUARE + 2), patterns=[pattern])
    assert [miss.cause for miss in lab.explain("linear").misses] == ["missing_node"]
    lab = fxlab.explore(
        lambda a, b, c: torch.addmm(c, a, b).relu(), (SQUARE, SQUARE + 1, SQUARE + 2), patterns=[pattern]
    )
    assert lab.explain("linear").misses[0].cause == "different_op"


def test_breaks_in_dynamos_own_graphs():
    patterns = PatternMatcherPass()

    @register_graph_pattern(CallMethod("exp", CallMethod("tanh", CallMethod("cos", Arg()))), pass_dict=patterns)
    def chain(match, x):
        match.output_node().replace_all_uses_with(x)

    with fxlab.record() as trace:
        torch.compile(in_three, backend=lambda gm, _: (patterns.apply(gm), gm)[1])(X)
    miss = trace.explain("chain").misses[0]
    assert [difference.cause for difference in miss.differences] == ["graph_break"] * 2 and miss.verified
