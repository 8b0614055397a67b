"""Short ways to try a traced pattern on a function, outside any lab."""

import contextlib

import torch
from torch._inductor import config as inductor_config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement
from torch.fx.experimental.proxy_tensor import make_fx

import fxlab


def registered(search, examples, replace=None, trace=fwd_only, **options):
    patterns = PatternMatcherPass(pass_name="mine")
    register_replacement(search, replace or search, list(examples), trace, patterns, **options)
    return patterns


def lowered(model, *args):
    """With Inductor's decompositions."""
    return make_fx(model, select_decomp_table(), tracing_mode="fake")(*args)


def applied(patterns, model, *args):
    """The trace of one pass over the model's graph."""
    gm = lowered(model, *args)
    with fxlab.record() as trace:
        patterns.apply(gm)
    return trace


class _Enough(Exception):
    pass


def through_inductor(model, *args, dynamic=None, **hooks):
    """The trace of Inductor's FX passes, with these hooks. It ends before any kernel is generated."""
    last = hooks.pop("post_grad_custom_post_pass", lambda graph: None)

    def stop(graph):
        last(graph)
        raise _Enough

    with (
        fxlab.record() as trace,
        inductor_config.patch(post_grad_custom_post_pass=stop, **hooks),
        contextlib.suppress(torch._dynamo.exc.BackendCompilerFailed),
    ):
        torch.compile(model, dynamic=dynamic)(*args)
    assert any("_Enough" in step.error for step in trace.steps)
    return trace
