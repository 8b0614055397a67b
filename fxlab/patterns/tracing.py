"""Tracing the functions of a `Pattern`: once on its examples, and again at each site that the matcher finds.

At a site the matcher traces `search`, asks the guard, and then traces `replace`.
"""

import functools
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxlab.errors import RunError, UsageError, WrongTypeError, brief
from fxlab.graph._torch import autograd, graphs, matcher
from fxlab.graph.describe import argument_text, source_line
from fxlab.graph.names import Verdict, set_verdict
from fxlab.graph.nodes import arguments, aten, is_before_autograd, is_tensor, node_arg, tensor_of
from fxlab.patterns.fusion import Decline, refuse_unread_keywords

Decompositions = Mapping[graphs.OpOverload, Callable[..., object]]
Operator = graphs.OpOverload | graphs.OpOverloadPacket
DecompositionsArgument = Mapping[Operator, Callable[..., object] | None] | Iterable[Operator] | None
Trace = Callable[[Callable[..., object], Sequence[object]], fx.GraphModule]
Tidy = Callable[[fx.GraphModule], None]

_MOST_TRACES_KEPT = 64


def _traced(
    decompositions: Decompositions, function: Callable[..., object], args: Sequence[object], tidy: bool = False
) -> fx.GraphModule:
    gm = matcher.fwd_only(function, args, run_functional_passes=tidy, get_decomp_fn=lambda: decompositions)
    gm.graph.eliminate_dead_code()
    return gm


def like_inductor(decompositions: Decompositions) -> list[Trace]:
    """For graphs as the joint passes leave them, as they were traced, and as the post-grad passes see them."""
    traced = functools.partial(_traced, decompositions)

    def with_reshapes(function: Callable[..., object], args: Sequence[object]) -> fx.GraphModule:
        gm = traced(function, args, tidy=True)
        for node in gm.graph.find_nodes(op="call_function", target=aten.view.default):
            graphs.retarget(node, node.op, aten.reshape.default)
        return gm

    return [functools.partial(traced, tidy=True), traced, with_reshapes]


def like_capture(decompositions: Decompositions, tidy: Tidy | None, replace: Callable[..., object]) -> Trace:
    """Traces as AOTAutograd does, with a cache: the matcher asks at every site, and a model's layers ask alike."""
    table, cache = dict(decompositions), dict[Hashable, fx.GraphModule]()

    def trace(function: Callable[..., object], args: Sequence[object]) -> fx.GraphModule:
        key = (function, torch.get_default_dtype(), repr(graphs.pytree.tree_map(_described, args)))
        if key not in cache:
            gm = _traced(table, function, args)
            if tidy and matcher.function_behind(function) is not matcher.function_behind(replace):
                _tidy_as_inner_part(gm, tidy)
            if len(cache) == _MOST_TRACES_KEPT:
                cache.clear()
            cache[key] = gm
        return cache[key]

    return trace


def _described(value: object) -> object:
    """A traced graph holds fake tensors, which serve only in their own mode. It keeps that mode's id in use."""
    return (graphs.layout_of(value), id(value.fake_mode)) if isinstance(value, graphs.FakeTensor) else value


def _tidy_as_inner_part(gm: fx.GraphModule, tidy: Tidy) -> None:
    """A copy that a graph returns is kept, but what a pattern returns lies inside a graph: `1 / x` ends in `* 1`."""
    output = gm.graph.output_node()
    readers: list[fx.Node] = []

    def shield(result: fx.Node) -> fx.Node:
        if not any(used.op == "call_function" for used in result.all_input_nodes):
            return result  # nothing would be left of the pattern
        with gm.graph.inserting_before(output):
            readers.append(gm.graph.call_function(aten.sum.default, (result,)))  # any op that reads only values
        return readers[-1]

    output.args = fx.map_arg(output.args, shield)
    tidy(gm)
    for reader in readers:
        reader.replace_all_uses_with(node_arg(reader))
        gm.graph.erase_node(reader)


def decomposition_table(decompositions: DecompositionsArgument) -> Decompositions:
    """From a mapping of ops to functions, or from a list of ops to split as torch does."""
    table: dict[Any, Callable[..., object]] = {}
    for op, function in _as_pairs(decompositions):
        if not isinstance(op, Operator | graphs.HigherOrderOperator):
            raise WrongTypeError(f"decompositions has {op!r}. Name operators, such as torch.ops.aten.silu.")
        overloads = [getattr(op, name) for name in op.overloads()] if isinstance(op, graphs.OpOverloadPacket) else [op]
        if function is not None and not callable(function):
            raise WrongTypeError(f"decompositions has {function!r} for {op}. Give a function, or None for torch's.")
        found = graphs.get_decompositions([op]) if function is None else dict.fromkeys(overloads, function)
        if not found:
            raise UsageError(f"torch has no decomposition of {op}. Give one: decompositions={{op: function}}.")
        table.update(found)
    return table


def _as_pairs(decompositions: object) -> list[tuple[object, object]]:
    if isinstance(decompositions, Mapping):
        return list(decompositions.items())
    if isinstance(decompositions, Iterable) and not isinstance(decompositions, Operator | str):
        return [(op, None) for op in decompositions]
    return [] if decompositions is None else [(decompositions, None)]


@dataclass(eq=False)
class SiteChecks:
    """The guard and the tracer of one variant. Their errors name the pattern and the site."""

    name: str
    tracer: Trace
    replace: Callable[..., object]
    users_guard: Callable[[matcher.Match], object] | None
    tensors: Sequence[str]
    scalars: Sequence[str]
    parameters: Sequence[str]
    # The matcher does not tell the tracer where it is, so the guard notes these.
    _site: str = ""
    _needs_gradient: bool = False
    _result_count: int | None = None
    _numbers: tuple[tuple[str, object], ...] = ()  # the scalars that were last traced with

    def guard(self, match: matcher.Match) -> bool:
        match.kwargs = dict(self._numbers) | match.kwargs  # torch 2.11 leaves the scalars out
        results = [node for node in match.output_nodes() if node]
        line = source_line(results[0])
        self._site = f"{results[0].name} ({line})" if line else results[0].name
        self._result_count = len(results) if all(map(is_tensor, results)) else None
        self._needs_gradient = is_before_autograd(results[0].graph)
        try:
            refuse_unread_keywords(match)
            self._require_kinds(match)
            _require_same_numbers(match)
        except Decline as decline:
            set_verdict(match, Verdict(decline.refusal))
            return False
        try:
            return self.users_guard is None or bool(self.users_guard(match))
        except Exception as error:
            raise self._failure("guard", f"raised {brief(error)}", "Have it return False there") from error

    def _require_kinds(self, match: matcher.Match) -> None:
        """To the matcher a parameter is any argument at all. None stands for an optional tensor that is not there."""
        for name in self.tensors:
            # Some versions of torch leave out the parameters that were bound to literals.
            bound = match.kwargs.get(name, "a literal")
            if bound is not None and not is_tensor(bound):
                text = f"the pattern takes a tensor for {name}, and here it is {argument_text(bound)}"
                advice = f"Write a second pattern, with {name} in scalars."
                raise Decline(text, match.output_nodes()[0], cause="constant", advice=advice)
        for name in self.scalars:
            if is_tensor(bound := match.kwargs.get(name)):
                text = f"the pattern takes a number for {name}, and here it is the tensor {bound.name}"
                advice = f"Write a second pattern, with an example tensor for {name}."
                raise Decline(text, bound, cause="constant", advice=advice)

    def trace(self, fn: Callable[..., object], args: Sequence[object], *_: object, **__: object) -> fx.GraphModule:
        is_replacement = bool(self._site) and matcher.function_behind(fn) is matcher.function_behind(self.replace)
        given = zip(reversed(self.parameters), reversed(args), strict=False)  # symbolic sizes come first
        self._numbers = tuple((name, value) for name, value in given if name in self.scalars)
        try:
            with graphs.without_autocast(), graphs.quiet_fake_errors():
                gm = self.tracer(fn, args)
                stays_whole = is_replacement and self._needs_gradient and _sets_its_gradient(fn, args)
        except Exception as error:
            if is_replacement:
                problem = f"raised {brief(error).rstrip('.')}"
                raise self._failure("replacement", problem, "Fix it, or add a guard") from error
            if isinstance(error, RuntimeError):
                raise
            # `search` cannot run on this site's inputs. The matcher takes only a RuntimeError to mean "no match".
            raise RuntimeError(brief(error)) from error
        if is_replacement:
            self._check_replacement(gm)
        return _as_one_call(self.name, fn, args, gm) if stays_whole else gm

    def _check_replacement(self, gm: fx.GraphModule) -> None:
        """The matcher would fail on these half way through its edit."""
        results = graphs.pytree.tree_leaves(gm.graph.output_node().args)
        if not any(isinstance(result, fx.Node) for result in results):
            raise self._failure("replacement", "returned no tensor", "Have it return what search returns")
        if self._result_count not in (None, len(results)):
            problem = f"returned {len(results)} results in place of {self._result_count}"
            raise self._failure("replacement", problem, "Have it return what search returns")
        for node in gm.graph.find_nodes(op="get_attr"):
            if not isinstance(graphs.attribute_of(node), fx.GraphModule):
                remedy = "Make it a parameter, or build it with an op such as torch.full"
                raise self._failure("replacement", "uses a tensor from outside", remedy)

    def _failure(self, part: str, problem: str, remedy: str) -> RunError:
        return RunError(f"The {part} of the pattern {self.name} at {self._site} {problem}. {remedy}.")


def _require_same_numbers(match: matcher.Match) -> None:
    """Beside a floating-point tensor 2 does what 2.0 does. Elsewhere a number's type decides the dtype of the op."""
    for node, wanted, found in matcher.matched_numbers(match):
        dtypes = [tensor_of(used).dtype for used in node.all_input_nodes if is_tensor(used)]
        is_float = any(dtype and dtype.is_floating_point for dtype in (*dtypes, arguments(node).get("dtype")))
        # As text, since 0.0 == -0.0.
        if repr(wanted) != repr(found) and not (is_float and repr(wanted * 1.0) == repr(found * 1.0)):
            text = f"the pattern has {wanted!r} where {node.name} has {found!r}, which gives another result here"
            raise Decline(text, node, cause="constant", advice=f"Write a second pattern, with {found!r}.")


def _sets_its_gradient(function: Callable[..., object], args: Sequence[object]) -> bool:
    plain = graphs.pytree.tree_map_only(torch.Tensor, torch.detach, args)
    with torch.enable_grad(), autograd.noting_own_gradients() as uses:
        function(*plain)
    return bool(uses)


def _as_one_call(
    name: str, function: Callable[..., object], args: Sequence[object], traced: fx.GraphModule
) -> fx.GraphModule:
    """A graph that calls the function itself, so that autograd meets what its trace has lost."""
    leaves, structure = graphs.pytree.tree_flatten(list(args))

    def call(*inputs: object) -> object:
        return tuple(graphs.pytree.tree_leaves(function(*graphs.pytree.tree_unflatten(inputs, structure))))

    call.__name__ = call.__qualname__ = re.sub(r"\W+", "_", f"call_{name}_replacement")
    graph, made = fx.Graph(), graphs.pytree.tree_leaves(traced.graph.output_node().args)
    whole = graph.call_function(call, tuple(graph.placeholder(f"input_{at}") for at in range(len(leaves))))
    whole.meta["val"] = tuple(map(graphs.value_of, made))
    results = [graph.call_function(operator.getitem, (whole, at)) for at in range(len(made))]
    for result, twin in zip(results, made, strict=True):
        result.meta = {key: twin.meta[key] for key in ("val", "tensor_meta") if key in getattr(twin, "meta", ())}
    graph.output(results)
    return fx.GraphModule({}, graph)
