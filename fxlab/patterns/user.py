"""`fxlab.Pattern`: a pattern written as two PyTorch functions."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxlab._torch import graphs, matcher
from fxlab._torch.hooks import unobserved
from fxlab.errors import UsageError, WrongTypeError, brief
from fxlab.evidence.entries import EntryInfo, Verdict, set_info, set_verdict
from fxlab.evidence.names import identity_of_function, name_of
from fxlab.patterns.fusion import Decline, Rule, refuse_unread_keywords

Decompositions = Mapping[Any, Callable[..., Any]]
Tidy = Callable[[fx.GraphModule], None]


class Pattern:
    """Replace what `search` computes by what `replace` computes.

        def scaled(x, y, factor): return x * factor + y
        def fused(x, y, factor): return torch.add(y, x, alpha=factor)
        Pattern(scaled, fused, [torch.ones(2), torch.ones(2)], scalars={"factor": 0.37})

    `search` may be a list of variants. `example_inputs` has one tensor per parameter, and `scalars` gives the
    remaining parameters, which match any literal, a placeholder value. `guard(match)` can refuse a match.
    """

    def __init__(
        self,
        search: Callable[..., Any] | Sequence[Callable[..., Any]],
        replace: Callable[..., Any],
        example_inputs: Sequence[Any] | torch.Tensor,
        *,
        name: str | None = None,
        guard: Callable[[matcher.Match], bool] | None = None,
        scalars: Mapping[str, float] | None = None,
    ) -> None:
        self._variants = tuple(search) if isinstance(search, list | tuple) else (search,)
        if not self._variants or not all(map(callable, (*self._variants, replace, guard or replace))):
            raise WrongTypeError("A Pattern's search, replace and guard must be functions.")
        self.name: str = name or name_of(self._variants[0])
        self._replace, self._guard, self._scalars = replace, guard, dict(scalars or {})
        self._examples = [example_inputs] if isinstance(example_inputs, torch.Tensor) else list(example_inputs)
        self._identity = identity_of_function(self._variants[0], self.name)
        self._check_signatures()

    def __repr__(self) -> str:
        return f"<Pattern {self.name}>"

    def _check_signatures(self) -> None:
        for search in self._variants:
            parameters = list(inspect.signature(search).parameters)
            if unknown := self._scalars.keys() - set(parameters):
                raise UsageError(f"scalars has {min(unknown)!r}. Make it a parameter of {self.name}'s functions.")
            if len(parameters) != len(self._examples) + len(self._scalars):
                raise UsageError(
                    f"{self.name} takes {len(parameters)} parameters, but has {len(self._examples)} example inputs "
                    f"and {len(self._scalars)} scalars. Give one for each."
                )
            try:
                inspect.signature(self._replace).bind(*parameters)
            except TypeError:
                raise UsageError(
                    f"{self.name}: replace must take the same parameters as search: {parameters}."
                ) from None
        if len(set(self._scalars.values())) < len(self._scalars):
            raise UsageError(f"{self.name}: scalars are told apart by their values. Give each a different one.")

    def register(
        self, pattern_matcher_pass: matcher.PatternMatcherPass, *, decompositions: Decompositions | None = None
    ) -> None:
        """Add this to a plain `PatternMatcherPass`, for graphs traced with `decompositions` (by default Inductor's)."""
        table = matcher.select_decomp_table() if decompositions is None else decomposition_table(decompositions)
        self._register(pattern_matcher_pass, functools.partial(matcher.fwd_only, get_decomp_fn=lambda: table))

    def rule(self, decompositions: Decompositions, tidy: Tidy) -> Rule:
        """The pattern for fxlab's pipeline: as it is after `tidy`, and as it is if that pass is switched off."""
        patterns = matcher.PatternMatcherPass()
        for clean_up in (tidy, None):
            self._register(patterns, _Tracer(decompositions, clean_up, self._replace))
        return Rule(self._identity, tuple(matcher.entries_of(patterns.patterns)))

    def _register(self, patterns: matcher.PatternMatcherPass, trace: Callable[..., fx.GraphModule]) -> None:
        known = {id(entry) for entry in matcher.entries_of(patterns.patterns)}
        mode = graphs.FakeTensorMode(allow_non_fake_inputs=True)
        examples = graphs.pytree.tree_map_only(torch.Tensor, lambda t: graphs.fake_like(t, mode), self._examples)
        for search in self._variants:
            try:
                with unobserved(), graphs.unset_fake_temporarily(), graphs.quiet_fake_errors(), mode:
                    matcher.register_replacement(
                        search,
                        self._replace,
                        examples,
                        lambda function, args, **_: trace(function, args),
                        patterns,
                        extra_check=self._checked_guard(),
                        scalar_workaround=self._scalars,
                        skip_duplicates=True,
                    )
            except Exception as error:
                problem = f"Pattern {self.name} cannot be traced on its example inputs ({brief(error)})."
                raise UsageError(f"{problem} It must compute a new tensor from them, with torch ops.") from error
        for entry in matcher.entries_of(patterns.patterns):
            if id(entry) not in known:
                set_info(entry, EntryInfo(self._identity, checks_keywords=True, users_guard=self._guard))

    def _checked_guard(self) -> Callable[[matcher.Match], bool]:
        def guard(match: matcher.Match) -> bool:
            try:
                refuse_unread_keywords(match)
            except Decline as decline:
                set_verdict(match, Verdict(decline.refusal))
                return False
            return self._guard(match) if self._guard else True

        return guard


class _Tracer:
    """Traces as AOTAutograd does. The matcher asks again at every site, and the layers of a model ask alike."""

    def __init__(self, decompositions: Decompositions, tidy: Tidy | None, replace: Callable[..., Any]) -> None:
        self._replace = matcher.function_behind(replace)
        self._decompositions, self._tidy = dict(decompositions), tidy
        self._traced: dict[object, fx.GraphModule] = {}

    def __call__(self, function: Callable[..., Any], args: Sequence[Any]) -> fx.GraphModule:
        leaves = graphs.pytree.tree_leaves(args)
        layouts = [
            (v.shape, v.stride(), v.dtype, v.device, id(v.fake_mode)) if hasattr(v, "fake_mode") else v for v in leaves
        ]
        key = (function, repr(layouts))
        if key not in self._traced:
            gm = matcher.fwd_only(
                function, args, run_functional_passes=False, get_decomp_fn=lambda: self._decompositions
            )
            gm.graph.eliminate_dead_code()
            if self._tidy and matcher.function_behind(function) is not self._replace:
                _tidy_as_inner_part(gm, self._tidy)
            if len(self._traced) == 64:
                self._traced.clear()
            self._traced[key] = gm
        return self._traced[key]


def _tidy_as_inner_part(gm: fx.GraphModule, tidy: Tidy) -> None:
    """A copy that a graph returns is kept, but what a pattern returns lies inside a graph: `1 / x` ends in `* 1`."""
    output = gm.graph.output_node()
    readers: list[fx.Node] = []

    def shield(result: fx.Node) -> fx.Node:
        if not any(used.op == "call_function" for used in result.all_input_nodes):
            return result  # nothing would be left of the pattern
        with gm.graph.inserting_before(output):
            readers.append(gm.graph.call_function(id, (result,)))
        return readers[-1]

    output.args = fx.map_arg(output.args, shield)
    tidy(gm)
    for reader in readers:
        reader.replace_all_uses_with(reader.args[0])
        gm.graph.erase_node(reader)


def decomposition_table(decompositions: Any) -> dict[Any, Callable[..., Any]]:
    """From a mapping of ops to functions, or from a list of ops to split as torch does."""
    given = decompositions if isinstance(decompositions, Mapping) else dict.fromkeys(decompositions or ())
    table: dict[Any, Callable[..., Any]] = {}
    for op, function in given.items():
        if not isinstance(op, graphs.OpOverload | graphs.OpOverloadPacket):
            raise WrongTypeError(f"decompositions has {op!r}. Name operators, such as torch.ops.aten.silu.")
        overloads = [op] if isinstance(op, graphs.OpOverload) else [getattr(op, name) for name in op.overloads()]
        found = dict.fromkeys(overloads, function) if function else graphs.get_decompositions([op])
        if not found:
            raise UsageError(f"torch has no decomposition of {op}. Give one: decompositions={{op: function}}.")
        table.update(found)
    return table
