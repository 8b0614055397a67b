"""Inductor's pattern matcher: its classes, two additions to its language, and what its entries keep in closures."""

import copy
import inspect
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch._inductor import pattern_matcher as pm
from torch._inductor.decomposition import select_decomp_table  # noqa: F401 (re-exported)
from torch._inductor.lowering import fallback_node_due_to_unsupported_type
from torch._inductor.pattern_matcher import (  # noqa: F401 (re-exported)
    MULTIPLE,
    CallFunction,
    ExclusiveKeywordArg,
    FailedMatch,
    GraphPatternEntry,
    Ignored,
    KeywordArg,
    ListOf,
    LoweringPatternEntry,
    Match,
    MatchContext,
    MatchResult,
    MultiOutputPattern,
    PatternEntry,
    PatternExpr,
    PatternMatcherPass,
    RepeatedExpr,
    ReplacementPatternEntry,
    extract_target,
    fwd_only,
    is_match,
    is_mutation_op,
    register_replacement,
    stable_topological_sort,
)

from fxlab.graph._torch.graphs import named_arguments, pytree, schema_of

TargetExpr = pm._TargetExpr
TargetArgsExpr = pm._TargetArgsExpr

FIRST_GRADIENT = "tangents_1"  # an input of every joint and backward graph

_PLACEMENT_KEYWORDS = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking"})
_SAME_AS_NONE = (("layout", torch.strided), ("pin_memory", False))


def _attempt(ctx: MatchContext, pattern: PatternExpr, node: fx.Node) -> MatchResult:
    """Match, and leave nothing bound if that fails."""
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

    def _match(self, node: fx.Node, ctx: MatchContext) -> MatchResult:
        for option in self.options:
            if match := _attempt(ctx, option, node):
                return match
        return FailedMatch("no variant matches")


class Through(PatternExpr):
    """`inner`, behind any number of single-use nodes. `via(node)` gives the inputs to look behind, if any.

    The match gets the nodes passed, outermost first, under the keyword `name`.
    """

    def __init__(self, via: Callable[[fx.Node], Iterable[object]], inner: PatternExpr, name: str | None = None) -> None:
        self.via, self.inner, self.name = via, inner, name

    def _match(self, node: fx.Node, ctx: MatchContext) -> MatchResult:
        paths: list[tuple[Any, list[fx.Node]]] = [(node, [])]
        for current, passed in paths:
            if is_match(match := _attempt(ctx, self.inner, current)):
                match.nodes += reversed(passed)
                if self.name:
                    match.kwargs[self.name] = [*passed, current]
                return match
            if isinstance(current, fx.Node) and len(current.users) == 1:
                paths += [(behind, [*passed, current]) for behind in self.via(current)]
        return FailedMatch("not found behind {}", node)


def entries_of(patterns: Mapping[Any, list[PatternEntry]]) -> list[PatternEntry]:
    """Each entry once: they are unhashable, and sit under several keys."""
    return list({id(entry): entry for entries in patterns.values() for entry in entries}.values())


def pass_of(entries: Iterable[PatternEntry], name: str | None = None) -> PatternMatcherPass:
    patterns = PatternMatcherPass(pass_name=name)
    for entry in entries:
        # Every pattern that can be registered has the ops that it ends in, although the base class does not.
        for target in dict.fromkeys(cast(TargetExpr, entry.pattern).fns):
            entry.register(patterns, target)
    return patterns


def replacement_parts(entry: PatternEntry) -> dict[str, Any]:
    """What was passed to `register_replacement`: `search_fn`, `extra_check`, `trace_fn` and so on."""
    check = entry.extra_check
    if not isinstance(entry, ReplacementPatternEntry) or not getattr(check, "__closure__", None):
        return {}
    parts = dict(zip(check.__code__.co_freevars, (cell.cell_contents for cell in check.__closure__ or ()), strict=True))
    return parts if "search_fn" in parts else {}


def keep_graph_in_order(entry: PatternEntry) -> None:
    """torch puts a replacement where the first of its outputs was, which can be ahead of one of its inputs."""
    apply = entry.apply

    def apply_and_sort(match: Match, graph: fx.Graph, node: fx.Node) -> None:
        first = min(output for output in match.output_nodes() if output)
        is_ahead = any(used > first for part in match.nodes for used in part.all_input_nodes if used not in match.nodes)
        apply(match, graph, node)
        if is_ahead:
            stable_topological_sort(graph)

    vars(entry)["apply"] = apply_and_sort


def keep_runnable(
    apply: Callable[..., None], entry: PatternEntry, match: Match, graph: fx.Graph, node: fx.Node
) -> None:
    """Apply a lowering pattern. Its node builds Inductor's IR and cannot run, so it gets the matched ops too."""
    matched, inputs = fx.Graph(), pytree.tree_leaves((match.args, match.kwargs))
    values = dict(zip(map(id, inputs), (matched.placeholder(f"x{at}") for at in range(len(inputs))), strict=True))
    for old in sorted(set(match.nodes)):
        values[id(old)] = matched.node_copy(old, lambda used: values[id(used)])
    matched.output(values[id(node)])
    run, before = fx.GraphModule({}, matched), set(graph.nodes)
    apply(entry, match, graph, node)
    (made,) = set(graph.nodes) - before
    vars(made.target)["as_matched"] = lambda *args, **kwargs: run(*pytree.tree_leaves((args, kwargs)))


def trace_at_each_site(entry: PatternEntry) -> None:
    """From 2.15 on, torch keeps an entry's second trace under a key in which 2, 2.0 and True are not told apart."""
    if cache := replacement_parts(entry).get("specific_pattern_cache"):
        vars(cache)["lookup"] = lambda *_: None


def matched_numbers(match: Match) -> Iterator[tuple[fx.Node, complex, complex]]:
    """Each number of the pattern, with the node that it met and the one there. The matcher compares them by `==`."""
    for pattern, node in match.ctx.pattern_to_node.items():
        if isinstance(pattern, TargetArgsExpr) and isinstance(node, fx.Node) and schema_of(node.target):
            found = named_arguments(node.target, node.args, node.kwargs)
            for name, wanted in named_arguments(node.target, pattern.args, pattern.kwargs).items():
                if isinstance(wanted, int | float | complex) and isinstance(found[name], int | float | complex):
                    yield node, wanted, found[name]


def own_guard(entry: PatternEntry) -> Callable[[Match], object] | None:
    """The `extra_check` that was passed to `register_replacement`, if any."""
    guard = replacement_parts(entry).get("extra_check")
    return None if guard is pm._return_true else guard


def function_behind(function: Any) -> Any:
    """The function that a user wrote, under partials, decorators and torch's wrapper for bound methods."""
    function = unwrapped(function)
    return getattr(function, "__func__", function)


def unwrapped(function: Any) -> Any:
    """As `function_behind`, but a method stays bound."""
    while True:
        if hasattr(function, "func") and hasattr(function, "keywords"):
            function = function.func
        elif inspect.ismethod(function):
            return types.MethodType(unwrapped(function.__func__), function.__self__)
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif getattr(function, "__qualname__", "").startswith("_wrap_bound_method"):
            function = inspect.getclosurevars(function).nonlocals["fn"]
        else:
            return function


def check_with(
    entry: PatternEntry, on_pattern: Callable[[PatternExpr], None], **parts: object
) -> Callable[[Match], bool]:
    """A replacement entry's own check, with some parts swapped, which reports the pattern of its second trace."""

    def fx_to_pattern(*args: Any, **kwargs: Any) -> PatternExpr:
        on_pattern(pattern := pm.fx_to_pattern(*args, **kwargs))
        return pattern

    check, parts = entry.extra_check, replacement_parts(entry) | parts
    if cache := parts.get("specific_pattern_cache"):  # with which torch 2.15 on would skip that trace
        parts["specific_pattern_cache"] = type(cache)()
    cells = tuple(map(types.CellType, parts.values()))
    return types.FunctionType(check.__code__, {**check.__globals__, "fx_to_pattern": fx_to_pattern}, closure=cells)


def without_guard(entry: PatternEntry) -> PatternEntry:
    other = copy.copy(entry)
    other.extra_check = check_with(entry, lambda _: None, extra_check=pm._return_true)
    return other


def ignored_keywords(match: Match) -> list[tuple[fx.Node, str]]:
    """Keywords that matched nodes have and the pattern lacks. Before torch 2.15, the matcher does not look at them."""
    pairs = [(pattern, node) for pattern, node in match.ctx.pattern_to_node.items() if isinstance(node, fx.Node)]
    found = ((node, key) for pattern, node in pairs for key in undeclared_keywords(pattern, node))
    return [(node, key) for node, key in found if node and key not in _PLACEMENT_KEYWORDS]


def undeclared_keywords(pattern: PatternExpr, node: object) -> list[str]:
    """Those of the node's keywords that the pattern lacks, and that do not have their default."""
    if not (isinstance(pattern, TargetArgsExpr) and isinstance(node, fx.Node) and node.kwargs):
        return []
    defaults = named_arguments(node.target, (), {}) if schema_of(node.target) else {}
    given = {key: value for key, value in node.kwargs.items() if (key, value) not in _SAME_AS_NONE}
    return [key for key, value in given.items() if key not in pattern.kwargs and value != defaults.get(key)]


def spellings(expr: TargetArgsExpr, index: int) -> tuple[list[int], Callable[[object], bool]] | None:
    """From torch 2.15 on, a second trace accepts any spelling of a list of dims or sizes, such as -1 for the last.

    For such an argument, this gives one spelling, and a test for all of them.
    """
    argument, meta = expr.args[index], getattr(expr, "expected_meta", None)
    if type(argument).__name__ == "CanonicalDims":
        return list(argument.dims), lambda found: bool(argument._match(found, None))
    if not (meta and isinstance(argument, list) and argument and all(type(size) is Ignored for size in argument)):
        return None
    sizes = [size if type(size) is int else -1 for size in meta[0]]

    def is_spelling(found: object) -> bool:
        if not isinstance(found, list | tuple) or len(found) != len(sizes):
            return False
        return all(isinstance(size, fx.Node) or size in (-1, wanted) for size, wanted in zip(found, sizes, strict=True))

    return sizes, is_spelling


def is_gradient_input(name: str) -> bool:
    """Whether an input of a joint graph, or of a pattern traced from one, is the gradient of a result."""
    return name.startswith("tangents_")


def failure_text(failure: FailedMatch) -> str:
    """The kind of a mismatch, without the nodes and patterns that torch would print after it."""
    return failure.format_string.partition(":")[0].strip(" {}")


def forget_mutation_regions(graph: fx.Graph) -> None:
    """The matcher numbers the stretches between mutations once, and does not notice later edits."""
    for node in graph.nodes:
        node.meta.pop("mutation_region_id", None)


def forget_streams(nodes: Iterable[fx.Node]) -> None:
    for node in nodes:
        node.meta.pop("custom", None)


def skips(node: fx.Node) -> bool:
    """Whether the matcher passes over this node because of its tensors' type."""
    return bool(fallback_node_due_to_unsupported_type(node, allow_cpu_inputs=False))


def accepts_form(pattern: TargetArgsExpr, node: fx.Node) -> bool:
    """Whether a node passes its arguments, positional and keyword, in a way that the pattern accepts."""
    if len(node.args) != len(pattern.args):
        return False
    if not pattern.kwargs or list(node.kwargs) == list(pattern.kwargs):
        return True
    shell: Callable[..., PatternExpr] = type(pattern)
    wild = shell(extract_target(node), *(Ignored() for _ in node.args), **{key: Ignored() for key in pattern.kwargs})
    try:
        return bool(wild.match(node))
    except (AssertionError, RuntimeError):  # the matcher cannot fill in defaults for methods or overloaded functions
        return False


def functionalized_call(node: fx.Node) -> tuple[Any, dict[str, Any]] | None:
    """For an `auto_functionalized` node whose op writes whole tensors: the op and its arguments."""
    if node.target is torch.ops.higher_order.auto_functionalized:
        return node.args[0], dict(node.kwargs)
    if node.target is not torch.ops.higher_order.auto_functionalized_v2:
        return None
    kwargs: dict[str, Any] = {}
    bases = cast(list[fx.Node], node.kwargs.get("_all_bases"))
    for key, value in node.kwargs.items():
        if key.endswith("_base_index") and value is not None:
            kwargs[key[1:].removesuffix("_base_index")] = bases[cast(int, value)]
        elif not key.startswith("_"):
            kwargs[key] = value
        elif key != "_all_bases":
            return None
    return node.args[0], kwargs


def call_like(node: fx.Node, args: Iterable[object], kwargs: dict[str, object], users: object) -> PatternExpr:
    """A pattern for a call of what `node` calls."""
    kind: Any = {"call_function": CallFunction, "call_method": pm.CallMethod, "call_module": pm.CallModule}[node.op]
    return kind(extract_target(node), *args, _users=users, **kwargs)


def is_for_training(graph: fx.Graph) -> bool:
    """Whether a graph is a joint one or the forward part of one, and so returns values for the backward pass."""
    return any(node.name.startswith("primals_") for node in graph.find_nodes(op="placeholder"))


def decomposed_from(node: fx.Node) -> object:
    """The ATen op that tracing met where this node is, or None."""
    return node.meta.get("original_aten")


def parameter_behind(name: str) -> str:
    """The parameter that tracing named an input after, such as `x` for `x_1`. Empty for `arg0_1` and the like."""
    bare = re.sub(r"_\d+$", "", name)
    return "" if re.fullmatch(r"args?\d*|primals|tangents", bare) else bare


def traced_like(entry: PatternEntry, function: Callable[..., object], args: Sequence[object]) -> fx.GraphModule:
    """A function, traced in a replacement entry's own way."""
    parts = replacement_parts(entry)
    return parts["trace_fn"](function, args, **{key: parts[key] for key in ("get_decomp_fn",) if key in parts})


def registered_anew(entry: PatternEntry, examples: list[Any], trace: Callable[..., Any] | None = None) -> PatternEntry:
    """A replacement entry as it would be with these example inputs, and with this way of tracing if one is given."""
    parts, patterns = replacement_parts(entry), PatternMatcherPass()
    kept = ("extra_check", "scalar_workaround", "exclusive_arg_names", *([] if trace else ["get_decomp_fn"]))
    options = {key: parts[key] for key in kept if key in parts}
    register_replacement(
        parts["search_fn"], parts["replace_fn"], examples, trace or parts["trace_fn"], patterns, **options
    )
    return entries_of(patterns.patterns)[0]
