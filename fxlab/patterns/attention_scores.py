"""Reading what happens to attention scores between the matmul and the softmax: scales, biases, masks and casts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import fx
from torch.fx.node import Argument

from fxlab.graph import nodes
from fxlab.graph._torch import graphs, shapes
from fxlab.graph.constants import number_in
from fxlab.graph.nodes import ADD, DIV, MUL, aten, calls, val
from fxlab.patterns import require
from fxlab.patterns.fusion import Decline

MASKED_OUT = -9984.0  # A fill from here down is meant as a mask. It is -10,000, as bfloat16 rounds it.
NO_WEIGHT = 1000.0  # A score this far below another gets a weight of zero in every dtype.
_LARGEST_SCORE = 1e20  # taken for granted, in dtypes that could hold more
_FILLS = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
_CLAMPS = (aten.clamp.default, aten.clamp_min.default)


@dataclass(frozen=True)
class ScoreOp:
    at: fx.Node

    @property
    def dtype(self) -> torch.dtype:
        """That of the scores after this op."""
        return nodes.tensor_of(self.at).dtype


@dataclass(frozen=True)
class Scale(ScoreOp):
    factor: float  # 1 for a cast, which changes only the dtype


@dataclass(frozen=True)
class Bias(ScoreOp):
    """Adds `tensor * factor`. An additive mask is one of these."""

    tensor: fx.Node
    factor: float = 1.0


@dataclass(frozen=True)
class Fill(ScoreOp):
    """Puts `value` in place of the scores that a boolean mask rules out."""

    tensor: fx.Node
    value: float
    keeps: bool  # whether True marks the positions that take part


@dataclass(frozen=True)
class Floor(ScoreOp):
    """Raises the scores to `value`, which lies so far down that only masked ones can be below it."""

    value: float


@dataclass(frozen=True)
class Cap(ScoreOp):
    """Takes the tanh of `q @ kᵀ * scale`. It stands in for `q @ kᵀ` in all that follows."""

    scale: float


@dataclass
class Scores:
    """The softmax gets `q @ kᵀ * scale`, plus what `ops` make of scores that are all zero."""

    reach: float  # the largest size of `q @ kᵀ * scale` at which eager has not overflowed
    scale: float = 1.0
    ops: list[ScoreOp] = field(default_factory=list)  # from the first bias or fill on
    on_queries: list[tuple[Callable[..., object], fx.Node]] = field(default_factory=list)  # scales known at run time
    cap: Cap | None = None
    sink: fx.Node | None = None  # one more score in each row, which takes weight and has no value

    @property
    def masks(self) -> list[Bias | Fill]:
        return [op for op in self.ops if isinstance(op, Bias | Fill)]

    @property
    def has_bias(self) -> bool:
        return any(isinstance(op, Bias) for op in self.ops)

    def scale_after(self, op: ScoreOp) -> float:
        return math.prod(later.factor for later in self.ops[self.ops.index(op) + 1 :] if isinstance(later, Scale))

    def is_outweighed_by(self, mask: float) -> bool:
        """Whether the highest score with this added gets no weight beside the lowest score."""
        return mask < -2 * self.reach - NO_WEIGHT

    def is_lost_in(self, mask: float) -> bool:
        """Whether the sum of this and any score is just this."""
        return -mask * min(rounded_away(op.dtype) for op in self.ops) > self.reach


def rounded_away(dtype: torch.dtype) -> float:
    """Adding less than this share of a number does not change it."""
    return torch.finfo(dtype).eps / 4


def largest_score(dtype: torch.dtype) -> float:
    return min(torch.finfo(dtype).max, _LARGEST_SCORE)


def past_score_ops(node: fx.Node) -> Sequence[Argument]:
    if nodes.keeps_order(node) or nodes.is_cast(node) or calls(node, *DIV, *_FILLS, *_CLAMPS, aten.sub.Tensor):
        return node.args[:1]
    if calls(node, aten.tanh.default):
        return node.args
    if calls(node, *ADD, *MUL, aten.maximum.default):
        return node.args[:2]
    if _appends_one_column(node):
        return nodes.list_arg(node)[:1]
    return node.args[1:] if calls(node, aten.where.self) else ()


def _appends_one_column(node: fx.Node) -> bool:
    if not calls(node, aten.cat.default) or len(parts := nodes.list_arg(node)) != 2:
        return False
    return nodes.is_last_dim(nodes.arguments(node)["dim"], node) and shapes.same_size(val(parts[1]).shape[-1], 1)


def drops_last_column(node: fx.Node) -> bool:
    if not calls(node, aten.slice.Tensor):
        return False
    given = nodes.arguments(node)
    one_less = shapes.same_size(val(node).shape[-1] + 1, val(given["self"]).shape[-1])
    return one_less and given["start"] in (None, 0) and given["step"] == 1


def read_scores(path: list[fx.Node]) -> Scores:
    """`path` runs from the softmax's input back to the matmul."""
    matmul = path[-1]
    scores = Scores(largest_score(val(matmul).dtype))
    if calls(matmul, aten.baddbmm.default):
        given = nodes.arguments(matmul)
        scores.scale = given["alpha"]
        scores.ops += [Bias(matmul, given["self"], given["beta"])] if given["beta"] else []
    # A number that is added to all scores changes no softmax, unless a sink stays behind or a cap follows.
    shifts_matter = any(_appends_one_column(node) or calls(node, aten.tanh.default) for node in path)
    for previous, node in pairwise(reversed(path)):
        if nodes.keeps_order(node):
            continue
        if nodes.is_cast(node):
            if scores.has_bias and not nodes.holds(val(node).dtype, val(previous).dtype):
                text = f"{node.name} rounds the scores to {val(node).dtype} after a bias or a mask was added to them"
                raise Decline(text, node, cause="extra_node", advice="Cast before adding it, or not at all.")
            scores.ops += [Scale(node, 1.0)] if scores.ops else []
            continue
        if scores.sink:
            raise Decline(f"{node.name} changes the scores after a sink has joined them", node, cause="extra_node")
        _require_kernel_precision(previous, node)
        if calls(node, aten.cat.default):
            scores.sink = nodes.list_arg(node)[1]
            continue
        require.shape_kept(previous, node)
        if calls(node, aten.tanh.default):
            if scores.ops or scores.cap:
                text = f"{node.name} caps the scores after a mask, a bias or another cap"
                raise Decline(text, node, cause="extra_node")
            scores.cap, scores.scale, scores.reach = Cap(node, scores.scale), 1.0, 1.0
        elif calls(node, *MUL, *DIV):
            _read_scale(scores, node, nodes.other_operand(node, previous))
        elif calls(node, *ADD, aten.sub.Tensor):
            _read_bias(scores, node, nodes.other_operand(node, previous), shifts_matter)
        elif calls(node, *_CLAMPS, aten.maximum.default):
            floor = _read_floor(node, previous, scores.reach)
            scores.ops += [floor] if scores.ops else []
        else:
            scores.ops.append(_read_fill(node, previous))
    while scores.ops and nodes.before_upcasts(scores.ops[-1].at) is not scores.ops[-1].at:
        scores.ops.pop()  # an upcast for the softmax changes no value
    _check_fills(scores)
    return scores


def _require_kernel_precision(previous: fx.Node, node: fx.Node) -> None:
    """Under autocast a float32 mask promotes the scores. That is no more than the kernels do."""
    before, after = val(previous).dtype, val(node).dtype
    if after not in (before, torch.float32):
        text = f"mixed dtypes: {node.name} turns the {before} scores into {after}"
        raise Decline(text, node, advice="Give the mask the dtype of the scores.")


def _read_scale(scores: Scores, node: fx.Node, operand: Argument) -> None:
    number = number_in(operand)
    if number and math.isfinite(number):
        factor = number if calls(node, *MUL) else 1 / number
        if scores.ops and factor < 0:
            raise Decline("the scores are multiplied by a negative number after they are masked", node)
        scores.scale, scores.reach = scores.scale * factor, scores.reach * abs(factor)
        scores.ops += [Scale(node, factor)] if scores.ops else []
    elif number is not None:
        raise Decline(f"{node.name} scales the scores by {number:g}, which leaves nothing of them", node)
    elif isinstance(operand, fx.Node) and not getattr(val(operand), "ndim", 0) and not (scores.ops or scores.cap):
        scores.on_queries.append((nodes.function_of(node), operand))
        scores.reach = largest_score(val(node).dtype)
    else:
        raise Decline(f"{node.name} scales the scores by a tensor, and SDPA takes only a number", node)


def _read_bias(scores: Scores, node: fx.Node, operand: Argument, shifts_matter: bool) -> None:
    require.no_alpha(node)
    if nodes.is_tensor(operand):
        scores.ops.append(Bias(node, operand, -1.0 if calls(node, aten.sub.Tensor) else 1.0))
    elif shifts_matter or (nodes.is_number(operand) and not abs(operand) * rounded_away(val(node).dtype) < 1):
        # With a number that large, the scores are lost in the sum.
        raise Decline(f"{node.name} adds {operand} to every score, which SDPA cannot do", node, cause="constant")


def _read_floor(node: fx.Node, scores: fx.Node, reach: float) -> Floor:
    if calls(node, aten.maximum.default):
        lowest, highest = nodes.other_operand(node, scores), None
    else:
        lowest, highest = nodes.arguments(node)["min"], nodes.arguments(node).get("max")
    value = number_in(lowest)
    if highest is not None or value is None or not value <= -min(reach, largest_score(val(node).dtype)):
        text = f"{node.name} may change scores that are not masked, and no kernel of SDPA clamps them"
        raise Decline(text, node, cause="extra_node", advice="Clamp only from below, at the dtype's minimum.")
    return Floor(node, max(value, torch.finfo(val(node).dtype).min) if math.isfinite(value) else value)


def _read_fill(node: fx.Node, scores: fx.Node) -> Fill:
    if calls(node, *_FILLS):
        mask, keeps, value = nodes.node_arg(node, 1), False, number_in(node.args[2])
    else:
        mask, keeps = nodes.node_arg(node), node.args[1] is scores
        value = number_in(node.args[2 if keeps else 1])
    if value is None or math.isnan(value):
        text = f"{node.name} fills the scores with a tensor, which does not mask them out"
        raise Decline(text, node, cause="constant", advice="Fill with -inf.")
    if value < torch.finfo(val(node).dtype).min:  # it may overflow to -inf
        with graphs.real_tensors():
            value = float(torch.tensor(value, dtype=torch.float64).to(val(node).dtype))
    return Fill(node, mask, value, keeps)


def _check_fills(scores: Scores) -> None:
    for op in scores.ops:
        if not isinstance(op, Fill | Floor):
            continue
        if (left := op.value * scores.scale_after(op)) > MASKED_OUT:
            text = f"{op.at.name} leaves {left:g} in the scores, which does not mask them out"
            raise Decline(text, op.at, cause="constant", advice="Fill with -inf.")
        if isinstance(op, Floor) and scores.has_bias and not scores.is_lost_in(left):
            text = f"{op.at.name} may change some scores of a wholly masked row, and no kernel of SDPA clamps them"
            raise Decline(text, op.at, cause="extra_node", advice="Clamp in float32, at that dtype's minimum.")
