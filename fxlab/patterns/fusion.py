"""How a built-in fusion is written: variants for torch's matcher, and a function that checks a match and plans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import fx
from torch.fx.node import Target

from fxlab.graph import names
from fxlab.graph._torch import config, matcher, shapes
from fxlab.graph.describe import argument_text
from fxlab.graph.nodes import is_tensor, val
from fxlab.trace.explanation import Cause

Plan = Callable[[], None]
Targets = Target | Sequence[Target]


class Decline(Exception):
    """Raised by a fusion's check. The reason is what `explain` shows. Without one, the place is no site at all."""

    def __init__(self, text: str = "", node: object = None, *, cause: Cause = "extra_check", advice: str = "") -> None:
        self.refusal = names.Refusal(cause, text, advice, node.name if isinstance(node, fx.Node) else "")


@dataclass(frozen=True, eq=False)
class Rule:
    """What one pattern switch stands for."""

    identity: names.Identity
    entries: tuple[matcher.PatternEntry, ...]
    code: str = ""  # the source of the `Pattern` that it was traced from
    hook: str = config.POST_GRAD_HOOK  # in which a lab on Inductor runs it

    @property
    def name(self) -> str:
        return self.identity.name


def fusion(
    *variants: matcher.PatternExpr, essential: Sequence[Target] = (), anchor: bool = False
) -> Callable[[Callable[[matcher.Match], Plan]], Rule]:
    """Turn `check(match)`, which raises `Decline` or returns the edit to make, into a rule of the same name.

    The options tell `explain` what is no near miss: a place with none of the `essential` ops, or, for variants
    that are only an `anchor` for the check, any place where they do not match exactly.
    """

    def define(check: Callable[[matcher.Match], Plan]) -> Rule:
        def guard(match: matcher.Match) -> bool:
            try:
                near = (near for node in match.nodes for near in (node, *node.all_input_nodes))
                if any(is_tensor(node) and shapes.same_size(val(node).numel(), 0) for node in near):
                    raise Decline
                names.set_verdict(match, names.Verdict(edit=check(match)))
                refuse_unread_keywords(match)
            except Decline as decline:
                names.set_verdict(match, names.Verdict(decline.refusal))
                return False
            return True

        identity = names.identity_of_function(check)
        entries = [matcher.GraphPatternEntry(variant, guard, _make_edit) for variant in variants]
        info = names.EntryInfo(identity, checks_keywords=True, is_anchor=anchor, essential=essential)
        for entry in entries:
            names.set_info(entry, info)
        return Rule(identity, tuple(entries))

    return define


def _make_edit(match: matcher.Match, *_: object, **__: object) -> None:
    edit = names.verdict_of(match).edit
    assert edit, "the matcher calls a handler only after its guard"
    edit()


def refuse_unread_keywords(match: matcher.Match) -> None:
    if ignored := next(iter(matcher.ignored_keywords(match)), None):
        raise dropped_keyword(*ignored)


def dropped_keyword(node: fx.Node, keyword: str) -> Decline:
    value = argument_text(node.kwargs.get(keyword, node.args[-1]))
    text = f"{node.name} has {keyword}={value}, which the fused form would drop"
    advice = f"This form needs a pattern that has {keyword}={value}, and a replacement to go with it."
    return Decline(text, node, cause="arguments", advice=advice)


def op(targets: Targets, *args: object, shared: bool = False, **kwargs: object) -> matcher.PatternExpr:
    """A call. Unless `shared`, nothing outside the pattern may use its result."""
    return matcher.CallFunction(targets, *args, _users=matcher.MULTIPLE if shared else 1, **kwargs)


def both_orders(targets: Targets, a: object, b: object, shared: bool = False) -> list[matcher.PatternExpr]:
    return [op(targets, a, b, shared=shared), op(targets, b, a, shared=shared)]


def either_order(targets: Targets, a: object, b: object, shared: bool = False) -> matcher.PatternExpr:
    return matcher.AnyOf(*both_orders(targets, a, b, shared))


def inputs(keywords: str) -> list[matcher.PatternExpr]:
    return [matcher.KeywordArg(name) for name in keywords.split()]


def anything(count: int) -> list[matcher.PatternExpr]:
    return [matcher.Ignored() for _ in range(count)]
