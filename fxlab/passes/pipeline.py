"""`fxlab.Pipeline`: the passes, in order."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import fx

from fxlab._torch.matcher import PatternMatcherPass
from fxlab.errors import UsageError, WrongTypeError, unknown_name
from fxlab.evidence.names import name_of, source_of
from fxlab.passes.base import Context, Pass, describe_pass
from fxlab.passes.clean_up import clean_up
from fxlab.passes.cse import cse
from fxlab.passes.fold_constants import fold_constants
from fxlab.passes.freeze import freeze
from fxlab.passes.from_torch import dead_code, decompose_auto_functionalized
from fxlab.passes.fuse import fuse, fuse_frozen
from fxlab.passes.recover import recover
from fxlab.passes.reinplace import reinplace

_FOUND_BY_NAME = ("freeze", "reinplace")


class Pipeline:
    """An immutable sequence of passes.

        Pipeline.default().insert_before("fuse", my_pass).without("cse")

    A pass is a `PatternMatcherPass`, or a function that edits a `GraphModule` in place or returns a new one.
    If its parameter is called `graph`, or is annotated as a `Graph`, it gets the `Graph`.
    """

    def __init__(self, passes: Iterable[Any] = ()) -> None:
        self._passes = tuple(_as_pass(item) for item in passes)
        if repeated := {name for name in self.names if self.names.count(name) > 1}:
            raise UsageError(f"Two passes are called {min(repeated)!r}. Give one another name with name=.")

    @classmethod
    def default(cls) -> Pipeline:
        return cls(
            [
                describe_pass(recover),
                describe_pass(clean_up),
                describe_pass(fuse, applies_patterns=True),
                describe_pass(freeze),
                describe_pass(fold_constants),
                describe_pass(cse),
                describe_pass(fuse_frozen, applies_patterns=True, needs="freeze"),
                describe_pass(clean_up, "clean_up_again"),
                describe_pass(dead_code),
                describe_pass(decompose_auto_functionalized),
                describe_pass(reinplace),
            ]
        )

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(item.name for item in self._passes)

    def insert_before(self, anchor: str, new_pass: Any, *, name: str | None = None) -> Pipeline:
        return self._insert(self._index(anchor), _as_pass(new_pass, name))

    def insert_after(self, anchor: str, new_pass: Any, *, name: str | None = None) -> Pipeline:
        return self._insert(self._index(anchor) + 1, _as_pass(new_pass, name))

    def without(self, *names: str) -> Pipeline:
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


def _as_pass(item: Any, name: str | None = None) -> Pass:
    if isinstance(item, Pass):
        if name not in (None, item.name) and item.name in _FOUND_BY_NAME:
            raise UsageError(f"Settings and targets find the pass {item.name} by its name. Leave name= out.")
        return replace(item, name=name) if name else item
    if isinstance(item, PatternMatcherPass):
        return Pass(name or item.pass_name or "pattern_matcher", lambda gm, _: item.apply(gm))
    if not callable(item):
        raise WrongTypeError(
            f"A pass is a function or a PatternMatcherPass, not a {type(item).__name__}. A Pattern goes in patterns=."
        )
    first = next(iter(inspect.signature(item).parameters.values()), None)
    if first is None:
        raise WrongTypeError(f"The pass {name_of(item)} takes no argument. It must take the GraphModule.")
    annotation = getattr(first.annotation, "__name__", str(first.annotation)).rpartition(".")[2]
    takes_graph = annotation == "Graph" or (first.name == "graph" and annotation != "GraphModule")

    def run(gm: fx.GraphModule, _: Context) -> None:
        result = item(gm.graph if takes_graph else gm)
        result = getattr(result, "graph_module", result)  # torch.fx's PassResult
        if isinstance(result, fx.GraphModule) and result is not gm:
            for key, value in (*result.named_children(), *result.named_buffers(recurse=False)):
                setattr(gm, key, value)
            result = result.graph
        if isinstance(result, fx.Graph) and result is not gm.graph:
            for old, new in zip(*(graph.find_nodes(op="placeholder") for graph in (gm.graph, result)), strict=True):
                new.meta = old.meta | new.meta
            gm.graph = result
        gm.graph.lint()

    return Pass(name or name_of(item), run, inspect.cleandoc(item.__doc__ or ""), source_of(item))
