"""`fxlab.Pattern`: a pattern written as two PyTorch functions. And what else `patterns=` may list."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import types
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace as replace_fields

import torch

from fxlab.errors import UsageError, WrongTypeError, brief, unknown_name
from fxlab.graph._torch import config, graphs, hooks, matcher
from fxlab.graph.names import EntryInfo, identify, identity_of_function, name_of, set_info, signature_of
from fxlab.graph.source import Function, execute
from fxlab.patterns import tracing
from fxlab.patterns.code import Parts, plain_script_of, script_of
from fxlab.patterns.fusion import Rule
from fxlab.patterns.generated import GeneratedKernel
from fxlab.patterns.library import LIBRARY
from fxlab.patterns.tracing import Decompositions, DecompositionsArgument, SiteChecks, decomposition_table

Guard = Callable[[matcher.Match], object]

_MOST_WORDS = 3  # in the name of a lambda
_USAGE = "To use it in a PatternMatcherPass of your own:"
_HAS_OWN_OPS = (
    "It has fxlab's own ops, which other graphs lack. For Inductor, make it in a lab with backend='inductor'."
)


class Pattern:
    """A rewrite of your own: wherever the graph computes what `search` does, compute what `replace` does.

    Both functions are traced when the pattern is used, with the decompositions of the graph that it is used on.
    Pass it in `patterns=`, or to `lab.add`.

    Args:
        search: A function of tensors, or a list of functions that are variants of the same computation.
        replace: A function with the same parameters, which computes the same results.
        example_inputs: One tensor for each parameter that is not in `scalars`. Sizes do not matter. Dtypes do if
            `search` casts, because a cast to the same dtype vanishes in tracing.
        name: What its switch is called. By default it is the name of `search`, and a lambda gets a name made from
            its code.
        guard: Gets torch's `Match`, and returns whether to rewrite there. It is torch's `extra_check`.
        scalars: The parameters that match any number, each with a placeholder value that `search` does not
            otherwise use. The other parameters match only tensors.
        unfused: Where `search` calls fxlab's ops, the same in torch's own. `register` and `plain_code` use it.

    Attributes:
        note: For a pattern that fxlab wrote, what it costs, such as ops that it computes twice.

    Raises:
        UsageError: If an argument is of the wrong kind, or the parameters of the functions do not fit the example
            inputs and `scalars`.

    Example:
        >>> def scaled(x, y, factor):
        ...     return x.sin() * factor + y
        >>> def fused(x, y, factor):
        ...     return torch.add(y, x.sin(), alpha=factor)
        >>> pattern = fxlab.Pattern(scaled, fused, [torch.ones(2), torch.ones(2)], scalars={"factor": 0.37})
        >>> lab = fxlab.explore(lambda x: x.sin() * 2.0 + x.cos(), torch.randn(8), patterns=[pattern])
        >>> lab.trace.rewrite_counts()
        Counter({'scaled': 1})
    """

    note = ""
    _hook = ""  # of Inductor's, for a pattern that was written from the graph which that hook sees
    _keeps_no_ops = False
    _decompositions: DecompositionsArgument = None

    def __init__(
        self,
        search: Function | Sequence[Function],
        replace: Function,
        example_inputs: Iterable[object] | torch.Tensor,
        *,
        name: str | None = None,
        guard: Guard | None = None,
        scalars: Mapping[str, float] | None = None,
        unfused: Function | None = None,
    ) -> None:
        variants = tuple(search) if isinstance(search, Sequence) else (search,)
        if not variants or not all(map(callable, (*variants, replace))) or not (guard is None or callable(guard)):
            raise WrongTypeError("A Pattern's search, replace and guard must be functions.")
        if not isinstance(name, str | None):
            raise WrongTypeError(f"A Pattern's name is a string, not {name!r}.")
        examples, numbers = _as_examples(example_inputs), _as_scalars(scalars)
        fallback = [*(f"input_{index}" for index in range(len(examples))), *numbers]
        named = [_with_named_parameters(variant, fallback) for variant in variants]
        self._parts = Parts(named, replace, examples, guard, numbers, unfused)
        self._identity = identity_of_function(variants[0], name or self._default_name(variants))
        self.has_given_name, self._used_code = bool(name), ""
        self._check_signatures()

    @property
    def name(self) -> str:
        """What its switch is called."""
        return self._identity.name

    @property
    def code(self) -> str:
        """Python source to paste, which binds the name `pattern` to an equal pattern and says how to register it.

        It shows the functions, and the values that they refer to, as they were when the pattern was last used. For
        a pattern that fxlab wrote from Inductor's graph, it is `plain_code`.
        """
        if self._hook:
            return self.plain_code
        table = "" if self._decompositions is None else f", decompositions={self._decompositions!r}"
        usage = _HAS_OWN_OPS if self._needs_own_ops() else f"{_USAGE}\n# pattern.register(my_pass{table})"
        return f"{self._used_code or script_of(self.name, self._parts)}# {usage}\n"

    @property
    def plain_code(self) -> str:
        """Python source for stock Inductor that needs no fxlab: `register_replacement`, and a `torch.library` op."""
        hook = self._hook or config.POST_GRAD_HOOK
        text, _ = plain_script_of(self.name, self._parts.outside_fxlab, self._keeps_no_ops)
        if "torch.ops.fxlab." in text:
            raise UsageError(f"{self.name} has no plain code. {_HAS_OWN_OPS}")
        lines = [self.note, _USAGE, "pattern.register(my_pass)", f"torch._inductor.config.{hook} = my_pass.apply"]
        return text + "".join(f"# {line}\n" for line in lines if line)

    def _needs_own_ops(self) -> bool:
        return False

    @staticmethod
    def kernel(function: Function, kernel: Function | None = None) -> Function:
        """Make a replacement that computes `function` as one op, with a kernel that Inductor generates from it.

        Args:
            function: A function of tensors and `scalars` that returns new tensors, usually the search function.
            kernel: Your own, which the op runs instead. `Lab.try_kernel` checks it and times it first.

        Returns:
            A function with the same parameters. Its kernel is compiled at the first call with each layout.

        Raises:
            UsageError: If `function` branches on its arguments, or uses a tensor from outside. One that draws random
                numbers or writes to an argument is refused at its first site, as is, in training, one that uses
                `no_grad` or an `autograd.Function`.

        Example:
            >>> def gate(x, y):
            ...     return x.tanh() * y
            >>> pattern = fxlab.Pattern(gate, fxlab.Pattern.kernel(gate), [torch.ones(2), torch.ones(2)])
            >>> fxlab.explore(gate, (torch.ones(8), torch.ones(8)), patterns=[pattern]).trace.rewrite_counts()
            Counter({'gate': 1})
        """
        return GeneratedKernel(function, kernel)

    def __repr__(self) -> str:
        return f"<Pattern {self.name}{self.note and ': '}{self.note}>"

    def _default_name(self, variants: Sequence[Function]) -> str:
        if name_of(variants[0]) != "<lambda>":
            return name_of(variants[0])
        _, replace, examples, guard, scalars, _ = self._parts
        return _name_for_lambda(*variants, replace, guard, [getattr(x, "dtype", None) for x in examples], list(scalars))

    def _check_signatures(self) -> None:
        variants, replace, examples, _, scalars, unfused = self._parts
        for search in filter(None, (*variants, unfused)):
            parameters = list(inspect.signature(search).parameters)
            if unknown := scalars.keys() - set(parameters):
                raise UsageError(f"scalars has {min(unknown)!r}. Make it a parameter of {self.name}'s functions.")
            if len(parameters) != len(examples) + len(scalars):
                raise UsageError(
                    f"{self.name} takes {len(parameters)} parameters, but has {len(examples)} example inputs "
                    f"and {len(scalars)} scalars. Give one for each."
                )
            try:
                if signature := signature_of(replace):
                    signature.bind(*parameters)
            except TypeError:
                problem = f"{self.name}: replace must take the same parameters as search: {parameters}."
                raise UsageError(problem) from None
        if len(set(scalars.values())) < len(scalars):
            raise UsageError(f"{self.name}: scalars are told apart by their values. Give each a different one.")

    def renamed(self, name: str) -> Pattern:
        """Make a pattern like this one, whose switch has another name."""
        if not isinstance(name, str) or not name:
            raise WrongTypeError(f"A Pattern's name is a string, not {name!r}.")
        other = copy.copy(self)
        other._identity = replace_fields(self._identity, name=name, aliases=frozenset({name}))
        other.has_given_name, other._used_code = True, ""
        return other

    def register(
        self, pattern_matcher_pass: matcher.PatternMatcherPass, *, decompositions: DecompositionsArgument = None
    ) -> None:
        """Add this pattern to a plain `PatternMatcherPass`, to use it in Inductor or in a compiler of your own.

        Args:
            pattern_matcher_pass: The pass, which is changed in place.
            decompositions: Those that the pass's graphs were traced with, as a list of ops or as a mapping from ops
                to functions. By default they are Inductor's.

        Raises:
            UsageError: If an argument is of the wrong kind, or `search` cannot be traced on the example inputs.

        Example:
            >>> from torch._inductor.pattern_matcher import PatternMatcherPass
            >>> from torch.fx.experimental.proxy_tensor import make_fx
            >>> patterns = PatternMatcherPass()
            >>> pattern = fxlab.Pattern(lambda x: x.sqrt().reciprocal(), torch.rsqrt, [torch.ones(2)], name="rsqrt")
            >>> pattern.register(patterns, decompositions=[])
            >>> gm = make_fx(lambda x: x.sqrt().reciprocal(), tracing_mode="fake")(torch.ones(4))
            >>> patterns.apply(gm)
            1
        """
        if not isinstance(pattern_matcher_pass, matcher.PatternMatcherPass):
            raise WrongTypeError(f"register takes a PatternMatcherPass, not a {type(pattern_matcher_pass).__name__}.")
        if self._needs_own_ops():
            raise UsageError(f"{self.name} cannot fire outside fxlab's pipeline. {_HAS_OWN_OPS}")
        decompositions = self._decompositions if decompositions is None else decompositions
        table = matcher.select_decomp_table() if decompositions is None else decomposition_table(decompositions)
        if self._hook and decompositions is None:  # so that what is tried is the very code that is handed over
            with self._registering(pattern_matcher_pass), hooks.unobserved(), graphs.unset_fake_temporarily():
                execute(*plain_script_of(self.name, self._parts, self._keeps_no_ops))["pattern"].register(
                    pattern_matcher_pass
                )
        else:
            for trace in tracing.like_inductor(table):
                self._register(pattern_matcher_pass, trace, self._parts.outside_fxlab)
        self._used_code = script_of(self.name, self._parts)

    def rule(self, decompositions: Decompositions | None, tidy: tracing.Tidy) -> Rule:
        """Trace it for a lab: for graphs with and without `tidy`, or with no decompositions given, for Inductor."""
        patterns = matcher.PatternMatcherPass()
        if decompositions is None:
            self.register(patterns)
        else:
            for clean_up in (tidy, None):
                self._register(
                    patterns, tracing.like_capture(decompositions, clean_up, self._parts.replace), self._parts
                )
        self._used_code = script_of(self.name, self._parts)
        entries = tuple(matcher.entries_of(patterns.patterns))
        return Rule(self._identity, entries, self._used_code, self._hook or config.POST_GRAD_HOOK)

    def _register(self, patterns: matcher.PatternMatcherPass, trace: tracing.Trace, parts: Parts) -> None:
        variants, replace, given, guard, scalars, _ = parts
        mode = graphs.FakeTensorMode(allow_non_fake_inputs=True)
        examples = graphs.pytree.tree_map_only(torch.Tensor, lambda t: graphs.fake_like(t, mode), given)
        for search in variants:
            parameters = list(inspect.signature(search).parameters)
            names = [name for name in parameters if name not in scalars]
            tensors = [name for name, example in zip(names, examples, strict=True) if isinstance(example, torch.Tensor)]
            checks = SiteChecks(self.name, trace, replace, guard, tensors, list(scalars), parameters)
            with self._registering(patterns), hooks.unobserved(), graphs.unset_fake_temporarily(), mode:
                plain = functools.partial(replace)  # make_fx would refuse parameters with defaults
                matcher.register_replacement(
                    search, plain, examples, checks.trace, patterns, checks.guard, dict(scalars), skip_duplicates=True
                )

    @contextlib.contextmanager
    def _registering(self, patterns: matcher.PatternMatcherPass) -> Iterator[None]:
        """Mark the entries that the block adds as this pattern's."""
        known = {id(entry) for entry in matcher.entries_of(patterns.patterns)}
        try:
            yield
        except Exception as error:
            problem = f"Pattern {self.name} cannot be traced on its example inputs ({brief(error.__cause__ or error)})."
            raise UsageError(f"{problem} It must compute a new tensor from them, with torch ops.") from error
        for entry in matcher.entries_of(patterns.patterns):
            if id(entry) not in known:
                set_info(entry, EntryInfo(self._identity, checks_keywords=True, users_guard=self._parts.guard))
                matcher.trace_at_each_site(entry)
                if isinstance(entry.pattern, matcher.MultiOutputPattern):
                    matcher.keep_graph_in_order(entry)


def parts_of(pattern: Pattern) -> Parts:
    return pattern._parts


def with_replacement(pattern: Pattern, replace: Function, guard: Guard | None) -> Pattern:
    other = pattern.renamed(pattern.name)
    other._parts = pattern._parts._replace(replace=replace, guard=guard)
    return other


def _as_examples(example_inputs: Iterable[object] | torch.Tensor) -> list[object]:
    if isinstance(example_inputs, torch.Tensor):
        return [example_inputs]
    if not isinstance(example_inputs, Iterable) or isinstance(example_inputs, str | Mapping):
        kind = type(example_inputs).__name__
        raise WrongTypeError(f"example_inputs is a {kind}. Pass a list with one tensor for each parameter.")
    return list(example_inputs)


def _as_scalars(scalars: Mapping[str, float] | None) -> dict[str, float]:
    if scalars is None:
        return {}
    if not isinstance(scalars, Mapping) or not all(isinstance(value, int | float) for value in scalars.values()):
        raise WrongTypeError(f"scalars is {scalars!r}. Give each name a number, as in scalars={{'eps': 0.37}}.")
    return dict(scalars)


def _with_named_parameters(function: Function, fallback: Sequence[str]) -> Function:
    """The matcher needs a name for the function and for each parameter. `fallback` has those, if it gives none."""
    signature = signature_of(function)
    parameters = list(signature.parameters.values()) if signature else []
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if inspect.isroutine(function) and signature and len(positional) == len(parameters):
        return function
    takes_any = signature is None or any(p.kind is p.VAR_POSITIONAL for p in parameters)
    names = fallback if takes_any else positional

    def call(*args: object) -> object:
        return function(*args)

    named = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    vars(call)["__signature__"], call.__name__ = inspect.Signature(named), name_of(function)
    return call


def _name_for_lambda(search: Function, *others: object) -> str:
    """Such as `lambda_exp_log_5c01f2`: what it calls, and a checksum of it and of the rest of its pattern.

    So two patterns get two switches, and running a cell again gives the same name again.
    """
    function = matcher.function_behind(search)
    words = [word for word in function.__code__.co_names if not inspect.ismodule(function.__globals__.get(word))]
    checksum = zlib.crc32(repr(_contents([search, *others])).encode()) % 16**6
    return "_".join(["lambda", *words[:_MOST_WORDS], f"{checksum:06x}"])


def _contents(value: object) -> object:
    """What sets a value apart from others, without addresses where it can."""
    if isinstance(value, list | tuple):
        return [_contents(item) for item in value]
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, _contents(value.co_consts)
    if isinstance(value, types.FunctionType):
        captured = [_shallow(item) for item in inspect.getclosurevars(value).nonlocals.values()]
        return _contents(value.__code__), captured, [_shallow(item) for item in value.__defaults__ or ()]
    return _shallow(value)


def _shallow(value: object) -> object:
    if inspect.isbuiltin(value) or inspect.ismodule(value):
        return value.__name__
    is_literal = value is None or isinstance(value, int | float | complex | str | torch.dtype)
    return value if is_literal else id(value)


def resolve(patterns: object) -> list[Rule | Pattern]:
    """From None (the library), or from built-in names, `Pattern`s and `PatternMatcherPass`es."""
    if patterns is None:
        return list(LIBRARY)
    if isinstance(patterns, Mapping) and not all(on is True for on in patterns.values()):
        problem = "patterns= lists the patterns to use, and takes no switches."
        raise WrongTypeError(f"{problem} To switch one off, write lab.patterns[name] = False.")
    is_one = isinstance(patterns, str | matcher.PatternMatcherPass)
    items = list(patterns) if isinstance(patterns, Iterable) and not is_one else [patterns]
    by_name: dict[str, Rule | Pattern] = {}
    for item in {id(item): item for item in items}.values():
        for rule in _resolve_one(item):
            rule = _beside(rule, by_name)
            by_name[rule.name] = rule
    return list(by_name.values())


def _beside(rule: Rule | Pattern, taken: Mapping[str, Rule | Pattern]) -> Rule | Pattern:
    """What to list so that no earlier pattern of the same name is lost. A built-in one may be overridden."""
    earlier = taken.get(rule.name)
    if earlier is None or earlier in LIBRARY or rule in LIBRARY:
        return rule
    if isinstance(rule, Rule) and isinstance(earlier, Rule):
        return Rule(earlier.identity, earlier.entries + rule.entries)  # as within one PatternMatcherPass
    if isinstance(rule, Pattern) and not rule.has_given_name:
        return rule.renamed(numbered(rule.name, taken))
    raise UsageError(f"Two patterns are called {rule.name!r}. Give one another name with name=.")


def numbered(name: str, taken: Container[str]) -> str:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _resolve_one(item: object) -> list[Rule | Pattern]:
    if isinstance(item, Pattern | Rule):
        return [item]
    if isinstance(item, str):
        built_in = {rule.name: rule for rule in LIBRARY}
        if item not in built_in:
            raise unknown_name("built-in pattern", item, built_in)
        return [built_in[item]]
    if isinstance(item, GeneratedKernel):
        raise WrongTypeError("Pattern.kernel(f) is only a replacement. Write Pattern(f, Pattern.kernel(f), examples).")
    if not isinstance(item, matcher.PatternMatcherPass):
        raise WrongTypeError(
            f"A pattern is a built-in name, a Pattern or a PatternMatcherPass, not a {type(item).__name__}. "
            "A pass function goes in with Pipeline.default().insert_before()."
        )
    by_name: dict[str, list[matcher.PatternEntry]] = {}
    for entry in matcher.entries_of(item.patterns):
        by_name.setdefault(identify(entry).name, []).append(entry)
    return [Rule(identify(entries[0]), tuple(entries)) for entries in by_name.values()]
