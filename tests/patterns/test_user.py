import pytest
import torch
import torch.nn.functional as F
from support.graphs import aten, double_negation, explored, final_ops, fired, negated_twice
from torch._inductor import config as inductor_config
from torch._inductor.pattern_matcher import PatternMatcherPass

import fxlab

X, EXAMPLES = torch.randn(4, 6), [torch.ones(2, 3), torch.ones(2, 3)]


def scaled(x, y, factor):
    return x.sin() * factor + y


def scaled_swapped(x, y, factor):
    return y + x.sin() * factor


def fused(x, y, factor):
    return torch.add(y, x.sin(), alpha=factor)


def pattern(**options):
    return fxlab.Pattern([scaled, scaled_swapped], fused, EXAMPLES, scalars={"factor": 0.37}, **options)


def test_variants_and_scalars():
    lab = explored(lambda x: scaled_swapped(scaled(x, x.cos(), 2.0), x, 0.25), X, patterns=[pattern()])
    assert fired(lab) == {"scaled": 2} and "alpha=0.25" in lab.trace.steps[-1].after.code


def test_a_keyword_that_the_pattern_lacks_declines():
    lab = explored(lambda x: torch.add(x.sin() * 2.0, x.cos(), alpha=3), X, patterns=[pattern()])
    assert not fired(lab) and "alpha=3" in str(lab.explain("scaled"))


@pytest.mark.parametrize("decompositions", [None, [aten.silu], {aten.silu.default: lambda x: x / (1 + (-x).exp())}])
def test_it_is_traced_with_the_decompositions_of_the_graph(decompositions):
    gated = fxlab.Pattern(lambda a, b: F.silu(a) * b, lambda a, b: a * b * a.sigmoid(), EXAMPLES, name="gated")
    lab = explored(lambda x: F.silu(x) * x.cos(), X, patterns=[gated], decompositions=decompositions)
    assert fired(lab) == {"gated": 1}
    assert ("aten.silu.default" in lab.trace.steps[0].before.op_counts()) == (decompositions is None)


def test_add_replaces_by_name_and_takes_a_pattern_matcher_pass():
    lab = explored(lambda x: scaled(negated_twice(x), x, 2.0), X, patterns=[])
    lab.add(pattern(guard=lambda match: match.kwargs["x"].meta["val"].shape[0] > 9))
    lab.add(double_negation())
    assert fired(lab) == {"cancel": 1} and "shape[0] = 4" in str(lab.explain("scaled"))
    lab.add(pattern())
    assert fired(lab) == {"cancel": 1, "scaled": 1} and sorted(lab.patterns) == ["cancel", "scaled"]


def test_a_guard_on_a_size_holds_for_every_size_under_dynamic():
    def only_right_for_few_rows(x):
        return x[:4].sum(0)

    def guard(match):
        return match.kwargs["x"].meta["val"].shape[0] <= 4

    rows = fxlab.Pattern(
        lambda x: x.abs().sum(0),
        lambda x: only_right_for_few_rows(x.neg().abs()),
        EXAMPLES[:1],
        name="rows",
        guard=guard,
    )
    lab = fxlab.explore(lambda x: x.abs().sum(0).cos(), X, patterns=[], dynamic=True)
    lab.add(rows)
    assert fired(lab) == {"rows": 1}
    for count in (4, 9, 3, 12):
        x = torch.randn(count, 6)
        torch.testing.assert_close(lab(x), x.abs().sum(0).cos())


def test_a_pattern_that_matches_its_own_result_stops_with_a_warning():
    endless = fxlab.Pattern(lambda x: x.sin(), lambda x: (x + 0.0).sin(), EXAMPLES[:1], name="endless")
    with pytest.warns(UserWarning, match="10 rounds"):
        lab = explored(torch.sin, X, patterns=[endless])
    assert next(step for step in lab.trace.steps if step.name == "fuse").rounds == (1,) * 10


def test_a_pattern_that_ends_in_an_idle_op_matches_inside_a_graph_and_at_its_end():
    inverse = fxlab.Pattern(lambda x: 1 / x.sqrt(), lambda x: x.rsqrt(), EXAMPLES[:1], name="inverse")
    assert fired(explored(lambda x: 1 / (1 / x.exp().sqrt() + 2).sqrt(), X, patterns=[inverse])) == {"inverse": 2}


def test_several_outputs():
    both = fxlab.Pattern(
        lambda x, y: ((s := x.sin()).exp() + y, s), lambda x, y: (y - -(s := x.sin()).exp(), s), EXAMPLES, name="both"
    )
    lab = explored(lambda x: ((s := x.sin()).abs(), s.exp() + x.cos()), X, patterns=[both])
    assert fired(lab) == {"both": 1} and "sub" in final_ops(lab)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fxlab.Pattern(scaled, fused, EXAMPLES), "takes 3 parameters"),
        (lambda: fxlab.Pattern(scaled, fused, EXAMPLES, scalars={"eps": 1.0}), "'eps'"),
        (lambda: fxlab.Pattern(negated_twice, fused, EXAMPLES[:1]), "same parameters"),
        (lambda: fxlab.Pattern("sin", fused, EXAMPLES), "must be functions"),
        (
            lambda: fxlab.backend(patterns=[fxlab.Pattern(lambda a, b: a @ b, lambda a, b: a, EXAMPLES)]),
            "cannot be traced",
        ),
        (lambda: fxlab.backend(patterns=[negated_twice]), "insert_before"),
        (lambda: fxlab.backend(decompositions=[torch.sin]), "Name operators"),
    ],
)
def test_mistakes_get_short_errors(build, message):
    with pytest.raises(fxlab.FxlabError, match=message):
        build()


@pytest.mark.slow
def test_register_takes_a_pattern_into_stock_inductor():
    patterns = PatternMatcherPass()
    gated = fxlab.Pattern(lambda a, b: F.silu(a) * b, lambda a, b: a * b * a.sigmoid(), EXAMPLES, name="gated")
    gated.register(patterns)
    with inductor_config.patch(joint_custom_post_pass=patterns.apply), fxlab.record() as trace:
        result = torch.compile(lambda x: F.silu(x) * x.cos())(X)
    torch.testing.assert_close(result, F.silu(X) * X.cos())
    assert trace.matches().query("rewrote > 0")[["pattern", "step"]].values.tolist() == [
        ["gated", "joint_custom_post_pass"]
    ]
