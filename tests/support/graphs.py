"""Short ways to build graphs and labs, and to ask what became of them."""

import torch
from torch._inductor.pattern_matcher import CallFunction, KeywordArg, PatternMatcherPass, register_graph_pattern
from torch.fx.experimental.proxy_tensor import make_fx

import fxlab

aten = torch.ops.aten


def traced(function, *args):
    return make_fx(function, tracing_mode="fake")(*args)


def double_negation(name="simplify"):
    """A user's own pass, with the one pattern `cancel`."""
    patterns = PatternMatcherPass(pass_name=name)

    @register_graph_pattern(
        CallFunction(aten.neg.default, CallFunction(aten.neg.default, KeywordArg("x"))), pass_dict=patterns
    )
    def cancel(match, x):
        match.output_node().replace_all_uses_with(x)
        match.erase_nodes()

    return patterns


def negated_twice(x):
    return x.sin().neg().neg().cos()


def fired(lab):
    return dict(lab.trace.rewrite_counts())


def final_ops(lab):
    return [
        node.label for graph in lab.trace.final_graphs().values() for node in graph.nodes if node.op == "call_function"
    ]


def explored(function, *args, tolerance=None, **options):
    """A lab whose results, layouts included, have been checked against eager."""
    lab = fxlab.explore(function, args, **options)
    with torch.no_grad():
        expected = function(*args)
    close = {} if tolerance is None else {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(lab(*args), expected, **close)
    return lab


def assert_continuous(trace):
    last = {}
    for step in trace.steps:
        assert last.get(step.graph, step.before) == step.before, step
        last[step.graph] = step.after
