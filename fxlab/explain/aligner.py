"""Tolerant alignment: the cheapest set of edits under which a pattern's tree would match at a node.

This is a tree edit distance, searched top-down within a budget and memoised across roots.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeGuard

from torch import fx

from fxlab.explain.tree import Behind, Choice, Constant, Items, Op, Tree, Wildcard
from fxlab.graph import ops
from fxlab.graph._torch import graphs, matcher

# The order of these costs settles which account of a site is given. Finding an op of the pattern behind two other
# ops, or behind a few views, is a better account than saying that it is not there.
EXTRA_ITEM = 0.02
EXTRA_VIEW = BRIDGE = 0.3
SLIP = 0.5  # a literal, an order, a form or a user
EXTRA_OP = 0.7
RELATED_OP = 0.75
MISSING_VIEW = 0.9
REPEATED = 1.0
OTHER_OP = 1.5
MISSING_OP = 1.6
UNLIKE_OP = 1.9
MISSING_ROOT = 2.4


NOTHING = object()  # the graph has no value in this place

FitKind = Literal[
    "same",  # the node has the pattern's op
    "swapped",  # that op or list, with two operands exchanged
    "form",  # that op, with its arguments passed in another way
    "different",  # another op
    "missing",  # the graph lacks this op of the pattern
    "extra",  # the pattern lacks this node of the graph
    "passed",  # a node that the pattern looks through
    "bridge",  # an input that an earlier graph computed
    "equal",  # the pattern's literal
    "unequal",  # another literal
    "items",  # a list of the pattern's length
    "length",  # a list of another length
    "wildcard",  # whatever the graph has, at a wildcard's first use
    # An `Alignment` sets these three, as a tree alone cannot see them.
    "again",  # a later use of a wildcard, with the value that it is bound to
    "conflict",  # a later use, with another value
    "shared",  # one value for two wildcards that must differ
]


class Fit(NamedTuple):
    """How one part of a pattern lies on one value of a graph."""

    kind: FitKind
    tree: Tree
    value: Any  # a node, a literal, a list or NOTHING, as `kind` says
    cost: float = 0.0
    children: tuple[Fit, ...] = ()

    @property
    def op(self) -> Op | None:
        """The pattern's op in this place. A node that is only skipped on the way to one has none."""
        return self.tree if isinstance(self.tree, Op) and self.kind not in ("extra", "bridge") else None

    @property
    def stem(self) -> str:
        """The bare name of the op that is extra, missing or different here. Empty for any other fit."""
        if self.kind == "extra":
            return ops.stem(self.value.target)
        return ops.stem(self.op.target) if self.op and self.kind in ("missing", "different") else ""

    def walk(self) -> Iterator[Fit]:
        """In the order in which the graph runs."""
        for child in self.children:
            yield from child.walk()
        yield self


Way = Callable[[float], Fit | None]  # one account of a value, worked out if it stays within the budget given


def plain(value: object) -> object:
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value


def agrees(op: Op, value: object) -> bool:
    return isinstance(value, fx.Node) and value.op == op.expr.op and matcher.extract_target(value) in op.expr.fns_set


def is_call(value: object) -> TypeGuard[fx.Node]:
    return isinstance(value, fx.Node) and value.op.startswith("call")


class Aligner:
    """`bridges` gives, for an input of the graph, the values of an earlier graph that it may have come from."""

    def __init__(self, bridges: dict[fx.Node, list[fx.Node]]) -> None:
        self._bridges = bridges
        self._memo: dict[tuple[Tree, fx.Node], Fit | float] = {}

    def may_be_one(self, a: object, b: object) -> bool:
        """Whether two nodes may be one value, seen from both sides of a graph break."""
        if not (isinstance(a, fx.Node) and isinstance(b, fx.Node)):
            return False
        return b in self._bridges.get(a, ()) or a in self._bridges.get(b, ())

    def at_root(self, op: Op, node: fx.Node, budget: float) -> Fit | None:
        return _cheapest(self._ways(op, node, budget, root=True), budget)

    def fit(self, tree: Tree, value: object, budget: float) -> Fit | None:
        if isinstance(tree, Wildcard):
            return Fit("wildcard", tree, value)
        if isinstance(tree, Constant):
            is_equal = not isinstance(value, fx.Node) and plain(value) == plain(tree.value)
            if value is NOTHING or is_equal or tree.is_spelling(value):
                return Fit("equal", tree, value)
            return Fit("unequal", tree, value, SLIP) if budget >= SLIP else None
        if not isinstance(value, fx.Node):
            return self._fit(tree, value, budget)
        known = self._memo.get((tree, value), -1.0)
        if isinstance(known, Fit):
            return known if known.cost <= budget else None
        if known >= budget:
            return None
        found = self._fit(tree, value, budget)
        self._memo[tree, value] = found or budget
        return found

    def _fit(self, tree: Tree, value: object, budget: float) -> Fit | None:
        if isinstance(tree, Choice):
            return _cheapest((functools.partial(self.fit, option, value) for option in tree.children), budget)
        if isinstance(tree, Items):
            return self._fit_list(tree, value, budget)
        assert isinstance(tree, Op | Behind)
        ways = self._ways(tree, value, budget) if isinstance(tree, Op) else self._ways_behind(tree, value)
        return _cheapest(ways, budget)

    def _fit_list(self, tree: Items, value: object, budget: float) -> Fit | None:
        values = list(value) if isinstance(value, list | tuple) else []
        items = tree.children * max(len(values), 1) if tree.repeats else tree.children
        if len(items) == len(values) or value is NOTHING:
            ways = [self._way("items", tree, value, 0, items, values)]
            if len(values) == 2 and not tree.repeats:
                ways.append(self._way("swapped", tree, value, SLIP, items, values[::-1]))
            return _cheapest(ways, budget)
        return self._way("length", tree, value, SLIP, items, values)(budget)

    def _way(
        self, kind: FitKind, tree: Tree, value: object, cost: float, parts: Sequence[Tree], values: Sequence[object]
    ) -> Way:
        """One account of `value`: pay `cost`, and lay `parts` on `values`."""

        def attempt(budget: float) -> Fit | None:
            total, children = cost, []
            for index, part in enumerate(parts):
                given = values[index] if index < len(values) else NOTHING
                child = self.fit(part, given, budget - total) if total <= budget else None
                if child is None:
                    return None
                total += child.cost
                children.append(child)
            return Fit(kind, tree, value, total, tuple(children)) if total <= budget else None

        return attempt

    def _ways_behind(self, tree: Behind, value: object) -> Iterator[Way]:
        passable = list(tree.via(value)) if is_call(value) else []
        has_other_users = is_call(value) and len(value.users) > 1
        for behind in passable:
            yield self._way("passed", tree, value, SLIP if has_other_users else 0, [tree], [behind])
        yield lambda budget: self.fit(tree.inner, value, budget)
        if not passable:
            yield from self._detours(tree, value)

    def _detours(self, tree: Tree, value: object) -> Iterator[Way]:
        if is_call(value):
            cost = EXTRA_VIEW if ops.is_view_or_cast(value.target) else EXTRA_OP
            if ops.stem(value.target) == "getitem":  # it is only the tail of the op before it
                cost = EXTRA_ITEM
            for behind in value.all_input_nodes[:3]:
                if is_call(behind) or behind in self._bridges:
                    yield self._way("extra", tree, value, cost, [tree], [behind])
        elif isinstance(value, fx.Node):
            for source in self._bridges.get(value, ()):
                yield self._way("bridge", tree, value, BRIDGE, [tree], [source])

    def _ways(self, op: Op, value: object, budget: float, root: bool = False) -> Iterator[Way]:
        parts = op.children
        if isinstance(value, fx.Node) and agrees(op, value):
            if op.takes_anything:
                yield self._way("same", op, value, 0, [], [])
                return
            values, fits = _slots(op, value), matcher.accepts_form(op.expr, value)
            yield self._way("same" if fits else "form", op, value, 0 if fits else SLIP, parts, values)
            if fits and (swapped := _swapped(values)):
                yield self._way("swapped", op, value, SLIP, parts, swapped)
        elif is_call(value) and budget >= RELATED_OP:
            yield from self._ways_with_other_op(op, value)
        if not root:
            yield from self._detours(op, value)
        if budget < MISSING_VIEW:
            return
        missing = MISSING_VIEW if ops.is_view_or_cast(op.target) else MISSING_ROOT if root else MISSING_OP
        open_places = [index for index, part in enumerate(parts) if not isinstance(part, Constant)]
        for index in open_places[:3] if isinstance(value, fx.Node) else ():
            if index == open_places[0] or not isinstance(parts[index], Wildcard):
                yield self._way("missing", op, value, missing, parts, [*[NOTHING] * index, value])
        if not isinstance(value, fx.Node) or not open_places:
            yield self._way("missing", op, value, missing, parts, [])

    def _ways_with_other_op(self, op: Op, node: fx.Node) -> Iterator[Way]:
        target = matcher.extract_target(node)
        values: list[object] = list(node.all_input_nodes if ops.stem(target) == "einsum" else node.args)
        # `-x` is a form of `x * -1`, and of no multiplication by a tensor.
        lacks_operand = ops.stem(target) == "neg" and not any(isinstance(part, Constant) for part in op.children)
        is_kin = ops.kinship(op.target, target) >= 0.5 and not lacks_operand
        are_views = [ops.is_view_or_cast(fn) for fn in (op.target, target)]
        if is_kin or all(are_views):
            cost = RELATED_OP
        elif len(values) == len(op.args) and not any(are_views):
            cost = OTHER_OP
        else:
            cost = UNLIKE_OP
        # A fused matmul has its bias first, ahead of the operands that the plain matmul has.
        has_bias, wants_bias = (ops.stem(fn) in ("addmm", "baddbmm") for fn in (target, op.target))
        if has_bias != wants_bias:
            values = values[1:] if has_bias else [NOTHING, *values]
        values = (values + [NOTHING] * len(op.args))[: len(op.args)] + [node.kwargs.get(k, NOTHING) for k in op.kwargs]
        # Literals of one op say nothing about those of another.
        values = [NOTHING if isinstance(part, Constant) else v for part, v in zip(op.children, values, strict=True)]
        yield self._way("different", op, node, cost, op.children, values)
        if swapped := _swapped(values):
            yield self._way("different", op, node, cost + SLIP, op.children, swapped)


def _cheapest(ways: Iterable[Way], budget: float) -> Fit | None:
    best = None
    for way in ways:
        if found := way(budget):
            best, budget = found, found.cost - 1e-6
            if budget < 0:
                break
    return best


def _swapped(values: Sequence[object]) -> list[object] | None:
    """With the two operands exchanged, if there are two."""
    places = [index for index, value in enumerate(values) if isinstance(value, fx.Node)]
    if len(places) == 1 and len(values) == 2 and any(isinstance(value, int | float) for value in values):
        places = [0, 1]
    if len(places) < 2 or values[places[-2]] is values[places[-1]]:
        return None
    swapped = list(values)
    swapped[places[-2]], swapped[places[-1]] = values[places[-1]], values[places[-2]]
    return swapped


def _slots(op: Op, node: fx.Node) -> list[object]:
    """The node's value for each argument of the pattern, whichever way the node passes it."""
    if len(node.args) == len(op.args) and all(name in node.kwargs for name in op.kwargs):
        return [*node.args, *(node.kwargs[name] for name in op.kwargs)]
    if graphs.schema_of(node.target):
        named = graphs.named_arguments(node.target, node.args, node.kwargs)
        positional = (list(named.values()) + [NOTHING] * len(op.args))[: len(op.args)]
        return [*positional, *(named.get(name, NOTHING) for name in op.kwargs)]
    spare = iter([*node.args, *(value for name, value in node.kwargs.items() if name not in op.kwargs)])
    positional = [next(spare, NOTHING) for _ in op.args]
    return [*positional, *(node.kwargs[name] if name in node.kwargs else next(spare, NOTHING) for name in op.kwargs)]
