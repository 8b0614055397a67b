"""Applying the patterns until nothing changes."""

import operator

from torch import fx

from fxlab.errors import warn
from fxlab.graph._torch import graphs, matcher
from fxlab.patterns.passes.base import Context

MOST_ROUNDS = 10


def fuse(gm: fx.GraphModule, context: Context) -> None:
    """Applies the patterns round after round, until a round changes nothing or ten have run.

    A later round can match what an earlier one made: `add_rms_norm` looks for the op that `rms_norm` leaves.
    """
    patterns = matcher.pass_of(entry for rule in context.rules for entry in rule.entries)
    now = graphs.fingerprint(gm.graph)
    for _ in range(MOST_ROUNDS):
        # The matcher's own count includes handlers that did nothing, so it cannot say when to stop.
        before, matched = now, patterns.apply(gm)
        if matched:
            matcher.stable_topological_sort(gm.graph)  # a replacement with several outputs can precede its inputs
        now = graphs.fingerprint(gm.graph)
        if len(now) == len(before) and all(map(operator.is_, now, before)):
            return
    text = f"Fusing stopped after {MOST_ROUNDS} rounds with the graph still changing"
    warn(f"{text}: a pattern matches its own replacement. trace.matches() shows which.")


def fuse_frozen(gm: fx.GraphModule, context: Context) -> None:
    """Applies the patterns again once the weights are constants, which `merge_linears` and `conv_bn` need.

    Most patterns go first, in `fuse`, because CSE gives values more users, and that blocks matches.
    """
    fuse(gm, context)
