"""What a captured graph takes for granted about its symbolic sizes, carried over to another trace."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import TensorPropertySource
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fxlab._torch.graphs import FakeTensorMode, fake_mode_of, value_of
from fxlab._torch.shapes import Assumptions, Size, expr_of


def _hints(env: ShapeEnv) -> dict[sympy.Symbol, sympy.Expr]:
    return env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val


def _condition(expr: sympy.Basic, answer: object) -> sympy.Basic:
    if isinstance(expr, sympy.Expr):
        return sympy.Eq(expr, answer)
    return expr if answer else sympy.Not(expr)


def add_guards(mode: FakeTensorMode | None, assumptions: Assumptions) -> None:
    """Have Dynamo, which is still compiling, check what the passes took for granted."""
    if mode and mode.shape_env:
        for expr, _ in assumptions:
            mode.shape_env.evaluate_expr(expr)


def with_checked_sizes(graph: fx.Graph, assumptions: Assumptions, inputs: Sequence[object]) -> list[object]:
    """The inputs for `graph` in another trace, which is told all that Dynamo's guards and the passes assumed.

    `inputs` has that trace's tensors, and the example's numbers. Those that stand for sizes become its symbols.
    """
    mode, values = fake_mode_of(graph), [value_of(node) for node in graph.find_nodes(op="placeholder")]
    env = mode.shape_env if mode else None
    if env is None or not _hints(env):
        return list(inputs)
    sizes: list[tuple[Size, Size]] = []
    for captured, given in zip(values, inputs, strict=True):
        if isinstance(captured, torch.Tensor) and isinstance(given, torch.Tensor):
            sizes += zip(captured.shape, given.shape, strict=True)
    # What is no tensor's size, such as a stride or an integer argument, stays as in the example.
    symbols: dict[sympy.Symbol, Any] = {symbol: int(hint) for symbol, hint in _hints(env).items() if hint.is_Integer}
    symbols |= {expr_of(captured): given for captured, given in reversed(sizes) if expr_of(captured).is_Symbol}

    def evaluate(expr: sympy.Basic) -> Any:
        return sympy_interp(PythonReferenceAnalysis, symbols, env.replace(expr))

    conditions = [*(guard.expr for guard in env.guards), *(_condition(*assumption) for assumption in assumptions)]
    for symbol, hint in _hints(env).items():
        if not all(isinstance(source, TensorPropertySource) for source in env.var_to_sources.get(symbol, ())):
            conditions.append(sympy.Eq(symbol, hint))
        elif bounds := env.var_to_range.get(symbol):
            conditions += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
            conditions += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    for captured, given in sizes:
        torch._check(evaluate(expr_of(captured)) == given)
    for condition in conditions:
        if condition.free_symbols <= symbols.keys():  # the others are about floats, which are literals here
            torch._check(evaluate(condition))
    pairs = zip(values, inputs, strict=True)
    return [evaluate(expr_of(captured)) if isinstance(captured, torch.SymInt) else given for captured, given in pairs]
