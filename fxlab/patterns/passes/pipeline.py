"""`fxlab.Pipeline`: the passes, in order."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from torch import fx

from fxlab.errors import UsageError, WrongTypeError, unknown_name
from fxlab.graph._torch import graphs, matcher
from fxlab.graph.names import name_of, signature_of, source_of
from fxlab.patterns.passes.base import Context, Pass, describe_pass
from fxlab.patterns.passes.clean_up import clean_up, cse, dead_code
from fxlab.patterns.passes.constants import fold_constants, freeze
from fxlab.patterns.passes.fuse import fuse, fuse_frozen
from fxlab.patterns.passes.recover import recover
from fxlab.patterns.passes.reinplace import decompose_auto_functionalized, reinplace

_FOUND_BY_NAME = ("freeze", "reinplace")

PassLike = Pass | matcher.PatternMatcherPass | Callable[..., object]


class Pipeline:
    """An immutable sequence of passes, for the `pipeline=` of `explore` and `backend`.

    A pass is a `PatternMatcherPass`, one of another pipeline's (`pipeline["cse"]`), or a function that edits a
    `GraphModule` in place or returns a new one. If the function's parameter is called `graph`, or is annotated as a
    `Graph`, it gets the `Graph`.

    Args:
        passes: The passes in order. Each is called by its function's name.

    Raises:
        UsageError: If `passes` is not a list of passes, or two of them have one name.

    Example:
        >>> def count_nodes(graph):
        ...     print(len(graph.nodes), "nodes")
        >>> lab = fxlab.explore(torch.sin, torch.ones(2), pipeline=fxlab.Pipeline([count_nodes]))
        3 nodes
    """

    def __init__(self, passes: Iterable[PassLike] = ()) -> None:
        if not isinstance(passes, Iterable) or isinstance(passes, str | Mapping):
            raise WrongTypeError(f"Pipeline takes a list, not a {type(passes).__name__}. Write Pipeline([my_pass]).")
        self._passes = tuple(_as_pass(item) for item in passes)
        if repeated := {name for name in self.names if self.names.count(name) > 1}:
            raise UsageError(f"Two passes are called {min(repeated)!r}. Give one another name with name=.")

    @classmethod
    def default(cls) -> Pipeline:
        """The passes that `explore` runs unless it is given others.

        Example:
            >>> fxlab.Pipeline.default().names[:3]
            ('recover', 'clean_up', 'fuse')
        """
        passes = [
            *(describe_pass(each, before_autograd=True) for each in (recover, clean_up)),
            describe_pass(fuse, applies_patterns=True, before_autograd=True),
            *map(describe_pass, (freeze, fold_constants)),
            describe_pass(cse, before_autograd=True),
            describe_pass(fuse_frozen, applies_patterns=True, needs="freeze"),
            describe_pass(clean_up, "clean_up_again"),
            *map(describe_pass, (dead_code, decompose_auto_functionalized, reinplace)),
        ]
        return cls(passes)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the passes, in order."""
        return tuple(item.name for item in self._passes)

    def insert_before(self, anchor: str, new_pass: PassLike, *, name: str | None = None) -> Pipeline:
        """Make a pipeline with a new pass just before another.

        Args:
            anchor: The name of a pass of this pipeline.
            new_pass: A function, a `PatternMatcherPass`, or a pass of a pipeline.
            name: What to call it, if not by its own name. A pass that runs twice needs this.

        Raises:
            UnknownNameError: If no pass is called `anchor`.
            UsageError: If `new_pass` is not a pass, or its name is taken.

        Example:
            >>> default = fxlab.Pipeline.default()
            >>> default.insert_before("fuse", default["cse"], name="early_cse").names[:4]
            ('recover', 'clean_up', 'early_cse', 'fuse')
        """
        return self._insert(self._index(anchor), _as_pass(new_pass, name))

    def insert_after(self, anchor: str, new_pass: PassLike, *, name: str | None = None) -> Pipeline:
        """Like `insert_before`, but the new pass comes just after the other.

        Example:
            >>> fxlab.Pipeline.default().insert_after("recover", lambda gm: gm.graph.lint(), name="lint").names[:3]
            ('recover', 'lint', 'clean_up')
        """
        return self._insert(self._index(anchor) + 1, _as_pass(new_pass, name))

    def without(self, *names: str) -> Pipeline:
        """Make a pipeline without the passes of these names. An unknown name is an error.

        Example:
            >>> "cse" in fxlab.Pipeline.default().without("cse")
            False
        """
        dropped = set(map(self._index, names))
        return Pipeline(item for index, item in enumerate(self._passes) if index not in dropped)

    def _index(self, name: str) -> int:
        if name not in self.names:
            raise unknown_name("pass", name, self.names)
        return self.names.index(name)

    def _insert(self, index: int, new_pass: Pass) -> Pipeline:
        return Pipeline([*self._passes[:index], new_pass, *self._passes[index:]])

    def __getitem__(self, name: str) -> Pass:
        return self._passes[self._index(name)]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[Pass]:
        return iter(self._passes)

    def __repr__(self) -> str:
        return f"Pipeline({' → '.join(self.names)})"


def _as_pass(item: PassLike, name: str | None = None) -> Pass:
    if not isinstance(name, str | None):
        raise WrongTypeError(f"A pass's name is a string, not {name!r}.")
    if isinstance(item, Pass):
        if name not in (None, item.name) and item.name in _FOUND_BY_NAME:
            raise UsageError(f"Settings and targets find the pass {item.name} by its name. Leave name= out.")
        return replace(item, name=name) if name else item
    if isinstance(item, matcher.PatternMatcherPass):
        return Pass(name or item.pass_name or "pattern_matcher", lambda gm, _: item.apply(gm))
    if not callable(item):
        raise WrongTypeError(
            f"A pass is a function or a PatternMatcherPass, not a {type(item).__name__}. A Pattern goes in patterns=."
        )
    takes_graph = _takes_graph(item)

    def run(gm: fx.GraphModule, _: Context) -> None:
        _adopt(gm, item(gm.graph if takes_graph else gm))
        gm.graph.lint()

    return Pass(name or name_of(item), run, inspect.cleandoc(item.__doc__ or ""), source_of(item))


def _takes_graph(function: Callable[..., object]) -> bool:
    """Whether a pass wants the `Graph`, and not the `GraphModule`."""
    signature = signature_of(function)
    if signature is None:
        return False
    try:
        signature.bind("the graph")
    except TypeError:
        problem = f"The pass {name_of(function)} takes {signature if signature.parameters else 'no argument'}."
        raise WrongTypeError(f"{problem} It must take the GraphModule, and need nothing else.") from None
    first = next(iter(signature.parameters.values()))
    annotation = getattr(first.annotation, "__name__", str(first.annotation)).rpartition(".")[2]
    return annotation == "Graph" or (first.name == "graph" and annotation != "GraphModule")


def _adopt(gm: fx.GraphModule, result: object) -> None:
    """If a pass returned a new module or graph, make that `gm`'s."""
    result = getattr(result, "graph_module", result)  # torch.fx's PassResult
    if isinstance(result, fx.GraphModule) and result is not gm:
        for node in result.graph.nodes:
            if node.op in ("get_attr", "call_module"):
                graphs.set_attribute(gm, node.target, operator.attrgetter(node.target)(result))
        result = result.graph
    if isinstance(result, fx.Graph) and result is not gm.graph:
        old_inputs, new_inputs = gm.graph.find_nodes(op="placeholder"), result.find_nodes(op="placeholder")
        for old, new in zip(old_inputs, new_inputs, strict=True):
            new.meta = old.meta | new.meta
        gm.graph = result
