"""The tanh form of GELU, written out. It is recognised by its algebra, so any grouping of the factors will do."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import fx
from torch.fx.node import Argument

from fxlab.graph import nodes
from fxlab.graph._torch.matcher import Match, Through
from fxlab.graph.builder import Builder
from fxlab.graph.nodes import ADD, DIV, MUL, aten, calls, val
from fxlab.patterns import require
from fxlab.patterns.fusion import Decline, Plan, both_orders, fusion, inputs, op

Polynomial = dict[int, float]  # a coefficient for each power

_INNER = {1: math.sqrt(2 / math.pi), 3: 0.044715 * math.sqrt(2 / math.pi)}
_ARITHMETIC = (*ADD, *MUL, *DIV, aten.pow.Tensor_Scalar)
# Without limits, each op of a long chain would search the whole chain.
_MOST_FACTORS, _MOST_DEPTH, _MOST_CANDIDATES = 4, 7, 32


def _is_short_product(node: Argument, depth: int = _MOST_FACTORS) -> bool:
    if not calls(node, *MUL) or len(node.users) > 1:
        return True
    return depth > 0 and all(_is_short_product(factor, depth - 1) for factor in node.args)


def _past_factors(node: fx.Node) -> Sequence[Argument]:
    return node.args if calls(node, *MUL) and _is_short_product(node) else ()


_inner, _factor = inputs("inner factor")
_gate = Through(_past_factors, op(ADD, op(aten.tanh.default, _inner), 1), "gate")


@fusion(*both_orders(MUL, _factor, _gate), op(DIV, _gate, _factor), essential=[aten.tanh.default])
def gelu(match: Match) -> Plan:
    """Finds `0.5 * x * (1 + tanh(sqrt(2/π) * (x + 0.044715 * x³)))`, as GPT-2 writes it.

    It becomes torch's own `gelu(approximate="tanh")`: one pass over `x` in place of eight.
    """
    result, inner, gate = match.output_node(), match.kwargs["inner"], match.kwargs["gate"][-1]

    def is_half_the_gate_times(node: fx.Node) -> bool:
        # At three values of the gate, so that no other power of it passes.
        return all(_is_close(_polynomial(result, node, {gate: value}), {1: value / 2}) for value in (1.0, 2.0, 3.0))

    x = next(filter(is_half_the_gate_times, _operands_of(inner)), None)
    if x is None:
        raise Decline
    require.floats(x)
    argument = _polynomial(inner, x, {})
    if argument is None:
        raise Decline(f"the argument of tanh is not a polynomial in {x.name}, as GELU's is", inner, cause="extra_node")
    # Models give the constants eight digits or more, and only float64 can tell those from the true ones.
    if not _is_close(argument, _INNER, 1e-12 if val(result).dtype == torch.float64 else 1e-6):
        text = f"the argument of tanh is {_text_of(argument)}, and GELU's is {_text_of(_INNER)}"
        raise Decline(text, inner, cause="constant", advice="Use sqrt(2/π) and 0.044715.")
    return lambda: _rewrite(result, x)


def _rewrite(result: fx.Node, x: fx.Node) -> None:
    """Under CUDA autocast the cube is float32, and so is the result, until the next matmul casts it back."""
    views = [result]
    while calls(user := nodes.only_user(views[-1]), *nodes.RESHAPES):
        views.append(user)
    if nodes.is_cast(user) and val(user).dtype == val(x).dtype:
        activated = Builder(result)(aten.gelu.default, x, approximate="tanh")
        build = Builder(user)  # the sizes of the views may be computed later than the result
        for view in views[1:]:
            activated = build(aten.reshape.default, activated, view.args[1])
        build.replace(user, activated)
    else:
        build = Builder(result)
        build.replace(result, build(aten.gelu.default, build.cast(x, val(result).dtype), approximate="tanh"))
    build.finish()


def _operands_of(node: fx.Node) -> Iterator[fx.Node]:
    """`node` and what it is computed from by arithmetic, nearest first, each as it was before any upcast."""
    queue = [node]
    for operand in queue:
        yield (source := nodes.before_upcasts(operand))
        if calls(source, *_ARITHMETIC) and len(queue) < _MOST_CANDIDATES:
            queue += source.all_input_nodes


def _polynomial(node: Argument, x: fx.Node, known: dict[fx.Node, float], depth: int = 0) -> Polynomial | None:
    """`node` as a polynomial in `x`, with the `known` nodes read as those numbers, or None if it is not one."""
    if nodes.is_number(node):
        return {0: node}
    if not isinstance(node, fx.Node):
        return None
    node = nodes.before_upcasts(node)
    if node is x:
        return {1: 1.0}
    if node in known:
        return {0: known[node]}
    if depth == _MOST_DEPTH or not calls(node, *_ARITHMETIC):
        return None
    a, b = (_polynomial(operand, x, known, depth + 1) for operand in node.args[:2])
    if a is None or b is None:
        return None
    if calls(node, *ADD):
        require.no_alpha(node)
        return {power: a.get(power, 0) + b.get(power, 0) for power in {*a, *b}}
    if calls(node, *MUL):
        return _product(a, b)
    if calls(node, *DIV):
        return _product(a, {0: 1 / b[0]}) if set(b) == {0} and b[0] else None
    exponent, square = node.args[1], _product(a, a)
    return square if exponent == 2 else _product(square, a) if exponent == 3 else None


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for i, p in a.items():
        for j, q in b.items():
            result[i + j] += p * q
    return result


def _is_close(found: Polynomial | None, wanted: Polynomial, tolerance: float = 1e-12) -> bool:
    if found is None or set(found) != set(wanted):
        return False
    return all(math.isclose(found[power], wanted[power], rel_tol=tolerance) for power in found)


def _text_of(polynomial: Polynomial) -> str:
    return " + ".join(f"{coefficient:.12g}·x^{power}" for power, coefficient in sorted(polynomial.items()))
