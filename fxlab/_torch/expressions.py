"""Two additions to the matcher's language, so that one pattern covers many variants of the same mathematics."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import fx

from fxlab._torch.matcher import FailedMatch, PatternExpr


def _attempt(ctx: Any, pattern: PatternExpr, node: Any) -> Any:
    bound = dict(ctx.pattern_to_node)
    try:
        match = ctx.match(pattern, node)
    except FailedMatch as failure:
        match = failure
    if not match:
        ctx.pattern_to_node = bound
    return match


class AnyOf(PatternExpr):
    """The first of several patterns that matches."""

    def __init__(self, *options: PatternExpr) -> None:
        self.options = options

    def _match(self, node: Any, ctx: Any) -> Any:
        for option in self.options:
            if match := _attempt(ctx, option, node):
                return match
        return FailedMatch("no variant matches")


class Through(PatternExpr):
    """`inner`, behind any number of single-use nodes. `via(node)` gives the inputs to look behind, if any.

    The match gets the nodes passed, outermost first, under the keyword `name`.
    """

    def __init__(self, via: Callable[[fx.Node], Iterable[Any]], inner: PatternExpr, name: str | None = None) -> None:
        self.via, self.inner, self.name = via, inner, name

    def _match(self, node: Any, ctx: Any) -> Any:
        paths: list[tuple[Any, list[fx.Node]]] = [(node, [])]
        for current, passed in paths:
            if match := _attempt(ctx, self.inner, current):
                match.nodes += reversed(passed)
                if self.name:
                    match.kwargs[self.name] = [*passed, current]
                return match
            if isinstance(current, fx.Node) and len(current.users) == 1:
                paths += [(behind, [*passed, current]) for behind in self.via(current)]
        return FailedMatch("not found behind {}", node)
