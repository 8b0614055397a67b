"""LayerNorm with the residual add before it, or with an adaptive scale and shift after it."""

import operator

import torch
from torch import Tensor, fx

from fxlab.graph._torch import matcher, shapes
from fxlab.graph.builder import Builder
from fxlab.graph.fused_ops import fused_op, wide
from fxlab.graph.nodes import ADD, aten, reshapes_behind, val
from fxlab.patterns import require
from fxlab.patterns.fusion import Decline, Plan, both_orders, either_order, fusion, inputs, op
from fxlab.patterns.rms_norm import read_residual_add, replace_with_pair


def _layer_normalized(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    # Two passes over a row that is in cache beat the running variance that Inductor makes of F.layer_norm.
    centred = wide(x) - wide(x).mean(-1, keepdim=True)
    result = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    result = result if weight is None else result * wide(weight)
    return result if bias is None else result + wide(bias)


@fused_op("add_layer_norm")
def add_layer_norm_op(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _layer_normalized(total, weight, bias, eps).to(x.dtype), total


@fused_op("ada_layer_norm")
def ada_layer_norm_op(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return (_layer_normalized(x, weight, bias, eps) * (1 + wide(scale)) + wide(shift)).to(x.dtype)


_x, _shape, _weight, _bias, _eps, _scale, _shift = inputs("x shape weight bias eps scale shift")
_norm = op(operator.getitem, op(aten.native_layer_norm.default, _x, _shape, _weight, _bias, _eps), 0)
_scaled = either_order(aten.mul.Tensor, _norm, op(ADD, _scale, 1, shared=True))


def _read_parameters(match: matcher.Match) -> tuple[fx.Node | None, fx.Node | None, float]:
    found = match.kwargs
    if len(found["shape"]) != 1:
        norm = next(node for node in match.nodes if node.target is aten.native_layer_norm.default)
        text = f"the norm is over the last {len(found['shape'])} dims, and the fused kernel normalises one axis only"
        raise Decline(text, norm, cause="constant", advice="Flatten those dims.")
    require.one_dtype(found["x"], *filter(None, (found["weight"], found["bias"])))
    return found["weight"], found["bias"], found["eps"]


@fusion(_norm)
def add_layer_norm(match: matcher.Match) -> Plan:
    """Finds `h = x + residual` followed by `layer_norm(h)`.

    It becomes one generated kernel that returns both, which saves reading the sum back. On a CPU that does not
    pay, as torch's own layer norm is a better kernel: `ablate()` tells for your machine.
    """
    normed_input, result = match.kwargs["x"], match.output_node()
    total = reshapes_behind(normed_input)[-1]  # some models flatten the rows first
    x, residual = read_residual_add(total, result, match.kwargs["weight"], match.kwargs["bias"])
    if not shapes.same_shape(val(total).shape[-1:], val(normed_input).shape[-1:]):
        raise Decline(f"{normed_input.name} cuts the sum into other rows", normed_input, cause="extra_node")
    arguments = (x, residual, *_read_parameters(match))
    return lambda: replace_with_pair(result, total, Builder(result)(add_layer_norm_op, *arguments), like=normed_input)


@fusion(*both_orders(aten.add.Tensor, _scaled, _shift), essential=[aten.native_layer_norm.default])
def ada_layer_norm(match: matcher.Match) -> Plan:
    """Finds `layer_norm(x) * (1 + scale) + shift`, with which a diffusion transformer applies its conditioning.

    It becomes one generated kernel: one pass over `x` in place of three.
    """
    x, scale, shift, result = match.kwargs["x"], match.kwargs["scale"], match.kwargs["shift"], match.output_node()
    require.elementwise(result, x, scale, shift)
    parameters = _read_parameters(match)
    return lambda: Builder.swap(result, ada_layer_norm_op, x, scale, shift, *parameters)
