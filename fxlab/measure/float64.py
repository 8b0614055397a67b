"""Running a graph in float64, which shows how much of an error is rounding."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxlab._torch import graphs
from fxlab.graph.nodes import aten, function_of, written_bases
from fxlab.graph.state import GraphState

_WIDENED = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def widened(value: object) -> Any:
    if isinstance(value, torch.dtype) and value in _WIDENED:
        return torch.float64
    return value.double() if isinstance(value, torch.Tensor) and value.dtype in _WIDENED else value


def as_traced(node: fx.Node, value: object) -> Any:
    like = graphs.value_of(node)
    return value.to(like.dtype) if isinstance(value, torch.Tensor) and isinstance(like, torch.Tensor) else value


class InFloat64(fx.Interpreter):
    """Give it widened inputs. It rounds only the graph's outputs."""

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "output":
            return fx.map_arg(node.args[0], lambda result: as_traced(result, self.env[result]))
        if node.op != "call_function":
            return widened(super().run_node(node))
        # Random ops draw other numbers in another dtype, and a bit cast means something else.
        if not graphs.is_random(node.target) and node.target is not aten.view.dtype:
            args, kwargs = graphs.pytree.tree_map(widened, self.fetch_args_kwargs_from_env(node))
            with contextlib.suppress(RuntimeError, TypeError, AssertionError):  # no float64 kernel
                return graphs.pytree.tree_map(widened, function_of(node)(*args, **kwargs))
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda used: as_traced(used, self.env[used]))
        return graphs.pytree.tree_map(widened, function_of(node)(*args, **kwargs))


def run_in_float64(state: GraphState, args: Sequence[Any]) -> Any:
    """What the graph writes into its inputs arrives there too."""
    gm, wide = state.module(), [widened(arg) for arg in args]
    results = InFloat64(gm).run(*wide)
    written = written_bases(gm.graph)
    for node, arg, copy in zip(gm.graph.find_nodes(op="placeholder"), args, wide, strict=True):
        if node in written and copy is not arg:
            arg.copy_(copy)
    return results
