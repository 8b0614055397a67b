"""A pattern as a tree that the aligner can walk. An op that the pattern uses again becomes a `Wildcard` bound to it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fxlab.graph import ops
from fxlab.graph._torch import matcher
from fxlab.graph._torch.graphs import OpOverload, OpOverloadPacket
from fxlab.graph.names import Identity, info_of
from fxlab.graph.source import Function
from fxlab.patterns.generated import GeneratedKernel


@dataclass(eq=False)
class Wildcard:
    """Matches anything, but all wildcards with one key must match the same thing."""

    key: object
    name: str = ""
    exclusive: bool = False


@dataclass(eq=False)
class Constant:
    value: Any
    is_spelling: Callable[[object], bool] = lambda found: False  # whether another value is as good


@dataclass(eq=False)
class Items:
    children: list[Tree]
    repeats: bool = False  # the list may have any length, and each item matches the one child


@dataclass(eq=False)
class Choice:
    children: list[Tree]  # one of them must match


@dataclass(eq=False)
class Behind:
    """`inner`, behind any number of the nodes that `via` leads through."""

    via: Callable[[Any], Iterable[Any]]
    inner: Tree


@dataclass(eq=False)
class Op:
    expr: Any
    args: list[Tree] = field(default_factory=list)
    kwargs: dict[str, Tree] = field(default_factory=dict)
    users: int | None = None  # None allows any number
    readers: int = 0  # how many ops of the pattern read this one

    @cached_property
    def target(self) -> Any:
        """The op to show and to call, where the pattern accepts several overloads."""
        fns = [fn for fn in self.expr.fns if not isinstance(fn, OpOverloadPacket)] or self.expr.fns
        return next((fn for fn in fns if str(fn).endswith((".Tensor", ".default"))), fns[0])

    @cached_property
    def weight(self) -> float:
        return ops.weight(self.target)

    @property
    def wrapped(self) -> list[OpOverload]:
        """The op inside a wrapper such as `auto_functionalized`, if this is one."""
        return [arg.value for arg in self.args[:1] if isinstance(arg, Constant) and isinstance(arg.value, OpOverload)]

    @property
    def takes_anything(self) -> bool:
        return not isinstance(self.expr, matcher.TargetArgsExpr)

    @cached_property
    def children(self) -> list[Tree]:
        return [*self.args, *self.kwargs.values()]


Tree = Wildcard | Constant | Items | Choice | Behind | Op


def outputs_of(pattern: matcher.PatternExpr) -> list[Tree]:
    """One tree per output of the pattern."""
    outputs = pattern.outputs if isinstance(pattern, matcher.MultiOutputPattern) else [pattern]
    outputs = [output for output in outputs if output is not None]
    seen: dict[int, Op] = {}

    def convert(expr: object, reader: set[int]) -> Tree:
        if isinstance(expr, list | tuple):
            items = [convert(item, reader) for item in expr]
            return Constant(expr) if all(isinstance(item, Constant) for item in items) else Items(items)
        if not isinstance(expr, matcher.PatternExpr):
            return Constant(expr)
        if isinstance(expr, matcher.KeywordArg | matcher.ExclusiveKeywordArg):
            return Wildcard(expr.name, expr.name, isinstance(expr, matcher.ExclusiveKeywordArg))
        if isinstance(expr, matcher.RepeatedExpr):
            return convert(expr.inner_pattern, reader)
        if isinstance(expr, matcher.ListOf):
            return Wildcard(id(expr)) if expr.partial else Items([convert(expr.pattern, reader)], repeats=True)
        if isinstance(expr, matcher.Through):
            return Behind(expr.via, convert(expr.inner, reader))
        if isinstance(expr, matcher.AnyOf):
            options, before = [], dict(seen)
            for option in expr.options:
                options.append(convert(option, set(reader)))
                for key in seen.keys() - before.keys():  # only one option is taken, so they share nothing
                    del seen[key]
            return Choice(options)
        if not isinstance(expr, matcher.TargetExpr):
            return Wildcard(id(expr))
        known = seen.get(id(expr))
        op = known or seen.setdefault(id(expr), Op(expr))
        op.readers += id(expr) not in reader
        reader.add(id(expr))
        if known:
            return Wildcard(id(expr))
        if isinstance(expr.users, int) and not any(expr is output for output in outputs):
            op.users = expr.users
        if isinstance(expr, matcher.TargetArgsExpr):
            read: set[int] = set()
            spellings = [matcher.spellings(expr, index) for index in range(len(expr.args))]
            op.args = [Constant(*s) if s else convert(arg, read) for arg, s in zip(expr.args, spellings, strict=True)]
            op.kwargs = {name: convert(arg, read) for name, arg in expr.kwargs.items()}
        return op

    return [convert(output, set()) for output in outputs]


def walk(tree: Tree) -> Iterator[Tree]:
    """The tree's parts, through the first option of each choice."""
    yield tree
    if isinstance(tree, Op | Items):
        for child in tree.children:
            yield from walk(child)
    elif isinstance(tree, Behind | Choice):
        yield from walk(tree.children[0] if isinstance(tree, Choice) else tree.inner)


def ops_in(trees: Iterable[Tree]) -> list[Op]:
    return [part for tree in trees for part in walk(tree) if isinstance(part, Op)]


class Variant:
    """One of the matcher's entries for a pattern, with its tree."""

    def __init__(self, identity: Identity, entry: matcher.PatternEntry) -> None:
        self.identity, self.entry, self.info = identity, entry, info_of(entry)
        self.traced = matcher.replacement_parts(entry)  # empty for a pattern that was written as a tree
        self.scalars: dict[str, float] = self.traced.get("scalar_workaround") or {}
        self.trees = outputs_of(entry.pattern)
        parts = [part for tree in self.trees for part in walk(tree)]
        self.ops = [part for part in parts if isinstance(part, Op)]
        self.has_choices = any(isinstance(part, Choice) for part in parts)
        self.needs_gradients = any(isinstance(p, Wildcard) and matcher.is_gradient_input(p.name) for p in parts)
        levels = {ops.level(fn) for op in self.ops for fn in op.expr.fns} - {""}
        self.level = levels.pop() if len(levels) == 1 else ""

    @property
    def parameters(self) -> list[str]:
        """The parameters of a traced pattern's search function. Its wildcards have the same names."""
        return list(inspect.signature(self.traced["search_fn"]).parameters)

    @property
    def can_be_traced_anew(self) -> bool:
        """Whether it is the user's own traced pattern, for inference: only its author can have it traced otherwise."""
        is_own = self.traced and self.identity.is_users and not self.traced.get("search_fn_pattern")
        return bool(is_own) and not self.needs_gradients

    @property
    def generated_kernel(self) -> GeneratedKernel | None:
        """The replacement, if it is one for which Inductor generates the kernel."""
        function = matcher.unwrapped(self.traced["replace_fn"])
        return function if isinstance(function, GeneratedKernel) and not function.kernel else None

    @property
    def replacement(self) -> Function:
        """What the replacement computes. For a generated kernel that is its function, which needs no compile."""
        function = self.traced["replace_fn"]
        if isinstance(function, functools.partial) and not (function.args or function.keywords):
            function = function.func
        return self.generated_kernel.function if self.generated_kernel else function

    def has_search_of(self, entry: matcher.PatternEntry) -> bool:
        search = matcher.replacement_parts(entry).get("search_fn")
        return matcher.function_behind(search) is matcher.function_behind(self.traced["search_fn"])

    @cached_property
    def depths(self) -> list[tuple[Op, int]]:
        """Each op that the first output must have, and how many computing ops lie between it and that output."""
        found = [(self.trees[0], 0)] if isinstance(self.trees[0], Op) else []
        for op, depth in found:
            below = depth + (not ops.is_view_or_cast(op.target))
            found += [(child, below) for child in op.children if isinstance(child, Op)]
        return [(op, depth) for op, depth in found if not ops.is_view_or_cast(op.target)]

    def share_in(self, stems: set[str]) -> float:
        """The share of the pattern's ops, by weight, that a graph with these ops has."""
        present = sum(op.weight for op in self.ops if any(ops.stem(fn) in stems for fn in op.expr.fns))
        return present / (sum(op.weight for op in self.ops) or 1)
