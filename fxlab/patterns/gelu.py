"""The tanh form of GELU, written out. It is recognised by its algebra, so any grouping of the factors will do."""

import math
from collections import defaultdict
from typing import Any

from torch import fx

from fxlab._torch.expressions import Through
from fxlab._torch.matcher import Match
from fxlab.graph.builder import Builder
from fxlab.graph.nodes import ADD, DIV, MUL, aten, calls, is_number
from fxlab.patterns.fusion import Decline, Plan, both_orders, fusion, inputs, op, require_floats, require_no_alpha

Polynomial = dict[int, float]  # a coefficient for each power

_INNER = {1: math.sqrt(2 / math.pi), 3: 0.044715 * math.sqrt(2 / math.pi)}
_MOST_DEPTH = 7

_inner, _factor = inputs("inner factor")
_gate = Through(lambda node: node.args if calls(node, *MUL) else (), op(ADD, op(aten.tanh.default, _inner), 1), "gate")


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for i, p in a.items():
        for j, q in b.items():
            result[i + j] += p * q
    return result


def _polynomial(node: Any, x: fx.Node, known: dict[fx.Node, float], depth: int = 0) -> Polynomial | None:
    """`node` as a polynomial in `x`, with the `known` nodes read as those numbers, or None if it is not one."""
    if node is x or node in known or is_number(node):
        return {1: 1.0} if node is x else {0: known.get(node, node)}
    if depth == _MOST_DEPTH or not calls(node, *ADD, *MUL, *DIV, aten.pow.Tensor_Scalar):
        return None
    a, b = (_polynomial(operand, x, known, depth + 1) for operand in node.args[:2])
    if a is None or b is None:
        return None
    if calls(node, *ADD):
        require_no_alpha(node)
        return {power: a.get(power, 0) + b.get(power, 0) for power in {*a, *b}}
    if calls(node, *MUL):
        return _product(a, b)
    if calls(node, *DIV):
        return _product(a, {0: 1 / b[0]}) if set(b) == {0} and b[0] else None
    return {2: _product(a, a), 3: _product(a, _product(a, a))}.get(node.args[1])


def _close(found: Polynomial | None, wanted: Polynomial) -> bool:
    # Models spell the constants with eight digits or more.
    return bool(
        found and set(found) == set(wanted) and all(math.isclose(found[p], wanted[p], rel_tol=1e-6) for p in found)
    )


@fusion(*both_orders(MUL, _factor, _gate), op(DIV, _gate, _factor), essential=[aten.tanh.default])
def gelu(match: Match) -> Plan:
    """Finds `0.5 * x * (1 + tanh(sqrt(2/π) * (x + 0.044715 * x³)))`, as GPT-2 writes it.

    It becomes torch's own `gelu(approximate="tanh")`: one pass over `x` in place of eight.
    """
    result, inner, gate = match.output_node(), match.kwargs["inner"], match.kwargs["gate"][-1]
    candidates = [inner]
    for node in candidates:
        if calls(node, *ADD, *MUL, *DIV, aten.pow.Tensor_Scalar) and len(candidates) < 32:
            candidates += node.all_input_nodes

    def is_half_the_gate_times(node: fx.Node) -> bool:
        return all(_close(_polynomial(result, node, {gate: value}), {1: value / 2}) for value in (1.0, 2.0, 3.0))

    x = next(filter(is_half_the_gate_times, candidates), None)
    if x is None:
        raise Decline
    require_floats(x)
    if not _close(found := _polynomial(inner, x, {}), _INNER):
        terms = " + ".join(f"{c:.6g}·x^{p}" for p, c in sorted(found.items())) if found else "not a polynomial in x"
        text = f"the argument of tanh is {terms}, and GELU's is {_INNER[1]:.6g}·x^1 + {_INNER[3]:.6g}·x^3"
        raise Decline(text, inner, cause="constant", advice="Use sqrt(2/π) and 0.044715.")
    return lambda: Builder.swap(result, aten.gelu.default, x, approximate="tanh")
