"""Calls that the exporter or an engine accepts, and gets wrong. Each is exported in another form, or stays in torch."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from fxlab.graph import nodes
from fxlab.graph._torch import graphs, shapes
from fxlab.graph.nodes import aten, val

Call = tuple[Callable[..., object], tuple[Argument, ...]]  # a function, and its arguments

_ALWAYS_WRONG = {
    "atan2": "gives the wrong sign where an operand is zero",
    "signbit": "misses the sign of -0.0",
    "logaddexp": "overflows where an operand is large",
    "logaddexp2": "overflows where an operand is large",
    "xlogy": "loses NaNs",
    "erfc": "computes 1 - erf, and so rounds small results to 0",
    "heaviside": "takes NaN for a positive number",
}
_SERIES_BELOW = 0.05  # up to here, five terms are as exact as float32


def exporter_fault(node: fx.Node) -> str:
    """What the exporter would do wrong with a call that has no exact form, if anything."""
    given, name, result = nodes.arguments(node), nodes.op_name(node), val(node)
    if name in _ALWAYS_WRONG:
        return _ALWAYS_WRONG[name]
    if given.get("divisor_override") is not None:
        return "ignores divisor_override"
    if name == "scatter_reduce" and given["reduce"] == "mean":
        return "does not average in a scatter"
    scatters = name.startswith("scatter") and nodes.is_tensor(given.get("src"))
    if scatters and not shapes.same_shape(val(given["src"]).shape, val(given["index"]).shape):
        return "needs src and index to have one shape"
    if not isinstance(result, Tensor):
        return ""
    if result.is_floating_point():
        divides = name in ("floor_divide", "remainder", "fmod") or given.get("rounding_mode")
        return "rounds the quotient first, which can put it off by one" if divides else ""
    wide_sum = name == "sum" and val(given["self"]).dtype == torch.int64
    if wide_sum or name == "prod" or (name == "pow" and given["exponent"] not in (2, 3)):
        return "uses an op that computes in floating point, and rounds large integers"
    return ""


def exact_form(node: fx.Node) -> Call | None:
    """What to export in a call's place, if its own translation differs from torch for some values."""
    if nodes.namespace_of(node.target) != "aten":
        return None
    given, name = nodes.arguments(node), nodes.op_name(node)
    if not nodes.is_tensor(x := given.get("self")):
        return None
    reduction = (x, given.get("dim"), given.get("keepdim", False), name.endswith("max"))
    if name == "div" and given.get("rounding_mode"):
        return _divide_integers, (x, given["other"], given["rounding_mode"])
    if name in ("argmax", "argmin"):
        return _place_of_extreme, reduction
    if not val(x).is_floating_point():
        return None
    if name in ("amax", "amin", "max", "min") and "other" not in given:
        return _extreme_and_place if isinstance(val(node), tuple | list) else _extreme, reduction
    if node.target in (aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default):
        return _clamp, (x, given.get("min"), given.get("max"))
    if name in ("addmm", "baddbmm") and given["beta"] == 0:  # the addend is not read, and may be uninitialised
        return _scaled_product, (*list(given.values())[1:3], given["alpha"])
    if name == "pow" and given["exponent"] in (0.5, -0.5):  # unlike a power, a root of -inf is NaN
        return aten.sqrt.default if given["exponent"] > 0 else aten.rsqrt.default, (x,)
    if name in ("add", "sub", "mul", "div") and val(x).dtype == torch.float16 and _is_beyond_half(given["other"]):
        return _in_float32, (nodes.op_of(node), x, given["other"], given.get("alpha"))
    return (_sign, (x,)) if name == "sign" else None


def _is_beyond_half(number: object) -> bool:
    half = torch.finfo(torch.float16)
    return nodes.is_number(number) and number != 0 and not half.tiny <= abs(number) <= half.max


def _divide_integers(x: Tensor, y: Tensor | int, rounding_mode: str) -> Tensor:
    """The exporter's goes through float32."""
    return torch.floor_divide(x if rounding_mode == "floor" else x - torch.fmod(x, y), y)


def _extreme(x: Tensor, dim: int | list[int] | None, keepdim: bool, largest: bool) -> Tensor:
    """ONNX's reductions may pass over a NaN."""
    if not x.dim():
        return x.clone()
    dims = [dim] if isinstance(dim, int) else dim or list(range(x.dim()))
    reduce = torch.amax if largest else torch.amin
    return torch.where(x.isnan().float().amax(dims, keepdim) > 0, math.nan, reduce(x, dims, keepdim))


def _place_of_extreme(x: Tensor, dim: int | None, keepdim: bool, largest: bool) -> Tensor:
    """In torch, the first NaN is both the largest and the smallest."""
    if dim is None or not x.dim():
        place = _place_of_extreme(x.reshape(-1), 0, False, largest)
        return place.reshape([1] * x.dim()) if keepdim and x.dim() else place
    find = torch.argmax if largest else torch.argmin
    if not x.is_floating_point():
        return find(x, dim, keepdim)
    nans = x.isnan().float()
    return torch.where(nans.amax(dim, keepdim) > 0, nans.argmax(dim, keepdim), find(x, dim, keepdim))


def _extreme_and_place(x: Tensor, dim: int, keepdim: bool, largest: bool) -> tuple[Tensor, Tensor]:
    return _extreme(x, dim, keepdim, largest), _place_of_extreme(x, dim, keepdim, largest)


def _clamp(x: Tensor, low: float | None, high: float | None) -> Tensor:
    """To ONNX, an absent bound is the largest finite number."""
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return torch.clamp(x, torch.sym_float(low), torch.sym_float(high))


def _scaled_product(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    return (torch.mm(a, b) if a.dim() == 2 else torch.bmm(a, b)) * alpha


def _in_float32(op: graphs.OpOverload, x: Tensor, number: float, alpha: float | None) -> Tensor:
    """As torch computes it. The exporter would first round the number to 0 or to infinity."""
    scale = {} if alpha is None else {"alpha": alpha}
    return op(x.float(), number, **scale).half()


def _sign(x: Tensor) -> Tensor:
    """In torch, the sign of NaN is 0."""
    return torch.where(x.isnan(), 0.0, x.sign())


def _widened(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Computed in float32, and rounded once."""
    return lambda x, *args, **kwargs: function(x.float(), *args, **kwargs).to(torch.result_type(x, 1.0))


def _log1p(x: Tensor) -> Tensor:
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x / 5))))
    return torch.where(x.abs() < _SERIES_BELOW, series, torch.log(1 + x))


def _expm1(x: Tensor) -> Tensor:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120))))
    return torch.where(x.abs() < _SERIES_BELOW, series, torch.exp(x) - 1)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, _expm1(x * input_scale) * (alpha * scale))


_log_sigmoid = _widened(lambda x: torch.where(x > 0, 0.0, x) - _log1p(torch.exp(-x.abs())))

# ONNX computes these from `1 + x` or `exp(x) - 1`, and ONNX Runtime's Sigmoid from a polynomial, all of which lose a
# small result. As decompositions, they also apply inside other ops and inside fused ones.
SMALL_RESULTS: Mapping[graphs.OpOverload, Callable[..., object]] = {
    aten.log1p.default: _widened(_log1p),
    aten.expm1.default: _widened(_expm1),
    aten.elu.default: _widened(_elu),
    aten.celu.default: _widened(lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha)),
    aten.log_sigmoid_forward.default: lambda x: (_log_sigmoid(x), x.new_zeros(x.shape if x.is_cpu else [0])),
    aten.sigmoid.default: _widened(lambda x: (1 + torch.exp(-x)).reciprocal()),
    aten.silu.default: _widened(lambda x: x / (1 + torch.exp(-x))),
    aten.glu.default: lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
}
