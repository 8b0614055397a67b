"""What a `Pattern` does at a site. The matcher traces `search` there, asks the guard, and then traces `replace`."""

from collections.abc import Callable, Sequence

from torch import fx

from fxlab._torch import graphs, matcher
from fxlab.errors import RunError, brief
from fxlab.evidence.entries import Verdict, set_verdict
from fxlab.graph.describe import argument_text, source_line
from fxlab.graph.nodes import is_tensor
from fxlab.patterns.fusion import Decline, refuse_unread_keywords
from fxlab.patterns.tracing import Trace


class SiteChecks:
    """The guard and the tracer of one variant. Their errors name the pattern and the site."""

    def __init__(
        self,
        name: str,
        trace: Trace,
        replace: Callable[..., object],
        guard: Callable[[matcher.Match], object] | None,
        tensors: Sequence[str],
        scalars: Sequence[str],
    ) -> None:
        self._name, self._trace, self._replace, self._guard = name, trace, matcher.function_behind(replace), guard
        self._tensors, self._scalars = tensors, scalars
        # The matcher does not tell the tracer where it is, so the guard leaves word.
        self._site = ""
        self._result_count: int | None = None

    def guard(self, match: matcher.Match) -> bool:
        results = [node for node in match.output_nodes() if node]
        line = source_line(results[0])
        self._site = f"{results[0].name} ({line})" if line else results[0].name
        self._result_count = len(results) if all(map(is_tensor, results)) else None
        try:
            refuse_unread_keywords(match)
            self._require_kinds(match)
        except Decline as decline:
            set_verdict(match, Verdict(decline.refusal))
            return False
        try:
            return self._guard is None or bool(self._guard(match))
        except Exception as error:
            raise self._failure("guard", f"raised {brief(error)}", "Have it return False there") from error

    def _require_kinds(self, match: matcher.Match) -> None:
        """To the matcher a parameter is any argument at all. None stands for an optional tensor that is not there."""
        for name in self._tensors:
            # Some versions of torch leave out the parameters that were bound to literals.
            bound = match.kwargs.get(name, "a literal")
            if bound is not None and not is_tensor(bound):
                text = f"the pattern takes a tensor for {name}, and here it is {argument_text(bound)}"
                advice = f"Write a second pattern, with {name} in scalars."
                raise Decline(text, match.output_nodes()[0], cause="constant", advice=advice)
        for name in self._scalars:
            if is_tensor(bound := match.kwargs.get(name)):
                text = f"the pattern takes a number for {name}, and here it is the tensor {bound.name}"
                advice = f"Write a second pattern, with an example tensor for {name}."
                raise Decline(text, bound, cause="constant", advice=advice)

    def trace(self, fn: Callable[..., object], args: Sequence[object], *_: object, **__: object) -> fx.GraphModule:
        is_replacement = bool(self._site) and matcher.function_behind(fn) is self._replace
        try:
            with graphs.without_autocast(), graphs.quiet_fake_errors():
                gm = self._trace(fn, args)
        except Exception as error:
            if is_replacement:
                raise self._failure(
                    "replacement", f"raised {brief(error).rstrip('.')}", "Fix it, or add a guard"
                ) from error
            if isinstance(error, RuntimeError):
                raise
            # `search` cannot run on this site's inputs. The matcher takes only a RuntimeError to mean "no match".
            raise RuntimeError(brief(error)) from error
        if is_replacement:
            self._check_replacement(gm)
        return gm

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
        return RunError(f"The {part} of the pattern {self._name} at {self._site} {problem}. {remedy}.")
