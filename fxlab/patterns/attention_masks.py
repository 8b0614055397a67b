"""What happens to attention scores between the matmul and the softmax: a scale, biases and masks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from fxlab._torch import graphs
from fxlab._torch.graphs import value_of as val
from fxlab._torch.shapes import same_size
from fxlab.graph import nodes
from fxlab.graph.builder import Builder
from fxlab.graph.constants import constant_cone, constant_value
from fxlab.graph.nodes import ADD, DIV, MUL, aten, calls
from fxlab.patterns.fusion import Decline, require_no_alpha, require_shape_kept

# After exp, a score this far down is zero in every dtype.
_MASKED_OUT = -1e4
_ABSORBS = -1e30  # adding a score to this changes nothing
_FILLS = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)


def past_score_ops(node: fx.Node) -> Sequence[Any]:
    if nodes.keeps_order(node) or nodes.is_cast(node) or calls(node, *DIV, *_FILLS, aten.sub.Tensor):
        return node.args[:1]
    if calls(node, *ADD, *MUL):
        return node.args[:2]
    return node.args[1:] if calls(node, aten.where.self) else ()


@dataclass
class Term:
    """A bias to add times `factor`, or a boolean mask whose other positions are filled with `fill`."""

    node: fx.Node
    at: fx.Node
    factor: float = 1.0
    fill: float | None = None
    keeps: bool = True  # whether True marks the positions that take part


@dataclass
class Scores:
    scale: float = 1.0
    terms: list[Term] = field(default_factory=list)
    on_queries: list[tuple[Any, fx.Node]] = field(default_factory=list)  # scales that are known only at run time

    def multiply(self, factor: float, at: fx.Node) -> None:
        if self.terms and factor <= 0:
            raise Decline("the scores are multiplied by a negative number after they are masked", at)
        self.scale *= factor
        for term in self.terms:
            term.factor *= factor


def number_in(value: Any) -> float | None:
    """A literal, or the value of a constant with one element."""
    if nodes.is_number(value):
        return float(value)
    if not nodes.is_tensor(value) or not same_size(val(value).numel(), 1):
        return None
    if calls(value, aten.new_full.default, aten.full_like.default):  # these read only the type of their input
        return number_in(value.args[-1])
    constant = constant_value(value)
    with graphs.real_tensors():
        return None if constant is None else float(constant)


def read_scores(path: list[fx.Node]) -> Scores:
    """`path` runs from the softmax's input back to the matmul."""
    scores, matmul = Scores(), path[-1]
    if calls(matmul, aten.baddbmm.default):
        given = nodes.arguments(matmul)
        scores = Scores(given["alpha"], [Term(given["self"], matmul, given["beta"])] if given["beta"] else [])
    for previous, node in pairwise(reversed(path)):
        if nodes.keeps_order(node) or nodes.is_cast(node):
            continue
        require_shape_kept(previous, node)
        if val(node).dtype != val(previous).dtype:
            text = f"mixed dtypes: {node.name} turns the {val(previous).dtype} scores into {val(node).dtype}"
            raise Decline(text, node, advice="Give the mask the dtype of the scores.")
        if calls(node, *MUL, *DIV):
            operand = nodes.other_operand(node, previous)
            if factor := number_in(operand):
                scores.multiply(factor if calls(node, *MUL) else 1 / factor, node)
            elif isinstance(operand, fx.Node) and not getattr(val(operand), "ndim", 0) and not scores.terms:
                scores.on_queries.append((node.target, operand))
            else:
                raise Decline(f"{node.name} scales the scores by a tensor, and SDPA takes only a number", node)
        elif calls(node, *ADD, aten.sub.Tensor):
            require_no_alpha(node)
            if nodes.is_tensor(bias := nodes.other_operand(node, previous)):  # a number shifts no softmax
                scores.terms.append(Term(bias, node, -1.0 if calls(node, aten.sub.Tensor) else 1.0))
        else:
            scores.terms.append(_read_mask(node, previous))
    _check_fills(scores.terms)
    return scores


def _check_fills(terms: list[Term]) -> None:
    """SDPA adds its mask, which equals filling only if the score is lost in the sum or the position drops out."""
    fills = [(term, term.fill * term.factor) for term in terms if term.fill not in (None, -math.inf)]  # type: ignore[operator]
    for term, fill in fills:
        if fill > _MASKED_OUT:
            text = f"{term.at.name} leaves {fill:g} in the scores, which does not mask them out"
            raise Decline(text, term.at, cause="constant", advice="Fill with -inf.")
        if fill > _ABSORBS and (len(fills) > 1 or term is not terms[-1]):
            text = f"{term.at.name} fills with {fill:g}, so a wholly masked row depends on how the masks combine"
            raise Decline(text, term.at, advice="Fill with -inf, or with the dtype's minimum.")


def _read_mask(node: fx.Node, scores: fx.Node) -> Term:
    if calls(node, *_FILLS):
        mask, keeps, fill = node.args[1], False, number_in(node.args[2])
    else:
        mask, keeps = node.args[0], node.args[1] is scores
        fill = number_in(node.args[2 if keeps else 1])
    if fill is None or math.isnan(fill):
        text = f"{node.name} fills the scores with a tensor, which does not mask them out"
        raise Decline(text, node, cause="constant", advice="Fill with -inf.")
    return Term(mask, node, fill=fill, keeps=keeps)


def is_causal(term: Term, rows: Any, columns: Any) -> bool:
    """Whether a mask is, for every input, exactly the lower triangle."""
    if not same_size(rows, columns) or not val(term.node).dim() >= 2:
        return False
    # Every layer asks about the same mask.
    answers = term.node.meta.setdefault("fxlab_causal", {})
    question = (term.factor, term.fill, term.keeps, str(rows))
    if not answers.get(question):
        answers[question] = _is_lower_triangle(term, rows) if constant_cone(term.node) else _compares_positions(term)
    return bool(answers[question])


def _is_lower_triangle(term: Term, size: Any) -> bool:
    if not isinstance(size, int):
        return False
    mask = constant_value(term.node)
    with graphs.real_tensors():
        lower = torch.ones(size, size, dtype=torch.bool, device=mask.device).tril()
        if term.fill is not None:
            return bool(((mask == term.keeps) == lower).all())
        return bool(torch.where(lower, mask == 0, mask * term.factor <= _MASKED_OUT).all())


def _compares_positions(term: Term) -> bool:
    """For symbolic sizes: whether the mask is spelled `column <= row` over two aranges, or `ones.tril()`."""
    node, keeps = term.node, term.keeps
    if term.fill is None:
        node = nodes.reshapes_behind(node)[-1]
        if not calls(node, aten.where.self) or val(node).shape[-2:] != val(term.node).shape[-2:]:
            return False
        if number_in(node.args[1]) != 0 or (number_in(node.args[2]) or 0) * term.factor > _MASKED_OUT:
            return False
        node = node.args[0]
    while calls(node, aten.expand.default, aten.bitwise_not.default, aten.logical_not.default):
        node, keeps = node.args[0], keeps == calls(node, aten.expand.default)
    if val(node).dim() < 2 or not all(same_size(size, val(term.at).shape[-1]) for size in val(node).shape[-2:]):
        return False
    if calls(node, aten.tril.default, aten.triu.default) and calls(node.args[0], aten.ones.default):
        return (node.target, nodes.arguments(node)["diagonal"]) == (
            (aten.tril.default, 0) if keeps else (aten.triu.default, 1)
        )
    column_first = (aten.le.Tensor, aten.ge.Tensor) if keeps else (aten.gt.Tensor, aten.lt.Tensor)
    if not calls(node, *column_first):
        return False
    column, row = node.args if node.target is column_first[0] else reversed(node.args)
    return _counts_along(column, -1) and _counts_along(row, -2)


def _counts_along(node: Any, dim: int) -> bool:
    if not nodes.is_tensor(node) or val(node).dim() < -dim or not same_size(val(node).shape[dim], val(node).numel()):
        return False
    source = nodes.reshapes_behind(node)[-1]
    while calls(source, *ADD) and source.args[1] == 0:
        source = nodes.reshapes_behind(source.args[0])[-1]
    return calls(source, aten.arange.default)


def build_mask(build: Builder, terms: list[Term], dtype: torch.dtype) -> fx.Node | None:
    """All terms as the one mask that SDPA takes."""
    if len(terms) == 1 and terms[0].fill == -math.inf:
        return terms[0].node if terms[0].keeps else build(aten.logical_not.default, terms[0].node)
    total = None
    for term in terms:
        if term.fill is None:
            bias = term.node if val(term.node).dtype == dtype else build(aten._to_copy.default, term.node, dtype=dtype)
            bias = bias if term.factor == 1 else build(aten.mul.Tensor, bias, term.factor)
            total = bias if total is None else build(aten.add.Tensor, total, bias)
            continue
        # Filling makes the scores of a fully masked row equal. Adding does so only if the sum rounds to the fill.
        fill, lowest = term.fill * term.factor, torch.finfo(dtype).min
        overflowed = fill < torch.finfo(val(term.at).dtype).min
        fill = -math.inf if overflowed else lowest / 2 if fill > _ABSORBS else max(fill, lowest)
        options = {"dtype": dtype, "device": val(term.node).device}
        kept = total or build(aten.scalar_tensor.default, 0.0, **options)
        filled = build(aten.scalar_tensor.default, fill, **options)
        total = build(aten.where.self, term.node, *((kept, filled) if term.keeps else (filled, kept)))
    return total
