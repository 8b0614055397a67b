"""How alike two ops are, and how much an op says about a site."""

import functools
import operator
from typing import Any

from fxlab._torch.graphs import OpOverload, OpOverloadPacket
from fxlab.graph.describe import target_text

CASTS = frozenset({"_to_copy", "convert_element_type", "to", "float", "half", "bfloat16", "type_as"})
RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze", "expand"})
COPIES = frozenset({"clone", "contiguous", "alias", "detach"})
_PERMUTES = frozenset({"t", "transpose", "permute"})
_GLUE = CASTS | RESHAPES | COPIES | _PERMUTES | {"getitem", "wait_tensor"}

_FAMILIES = (
    CASTS,
    RESHAPES,
    COPIES,
    _PERMUTES,
    {"mm", "addmm", "bmm", "baddbmm", "matmul", "linear"},
    {"add", "sub", "rsub"},
    {"mul", "div"},
    {"relu", "gelu", "silu", "tanh", "sigmoid", "leaky_relu", "elu", "mish", "softplus", "hardswish", "hardtanh"},
    {"sum", "mean", "amax", "amin", "max", "min", "var"},
    {"sqrt", "rsqrt"},
    {"sin", "cos"},
    {"softmax", "log_softmax"},
    {"auto_functionalized", "auto_functionalized_v2"},
)
_SYNONYMS = {"truediv": "div", "iadd": "add", "imul": "mul", "_softmax": "softmax", "_log_softmax": "log_softmax"}


@functools.lru_cache(maxsize=4096)
def stem(target: Any) -> str:
    """An op's name without namespace or overload: `aten.add_.Tensor`, `torch.add` and `x + y` all give `add`."""
    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    name = name.partition(".")[0].rstrip("_")
    return str(_SYNONYMS.get(name, name))


def is_glue(target: Any) -> bool:
    """Whether an op only moves or relabels data."""
    return stem(target) in _GLUE


def weight(target: Any) -> float:
    """How much it means that a pattern and a site agree on this op."""
    return 0.3 if is_glue(target) else 1.0


@functools.lru_cache(maxsize=16384)
def kinship(a: Any, b: Any) -> float:
    """From 0 for unrelated ops to 0.75 for two overloads or spellings of one."""
    if stem(a) == stem(b):
        return 0.75
    if any(stem(a) in family and stem(b) in family for family in _FAMILIES):
        return 0.5
    namespace = getattr(a, "namespace", None)
    return 0.25 if namespace == getattr(b, "namespace", "") and namespace not in ("aten", "prims") else 0.0


def level(target: Any) -> str:
    """`aten` or `torch`, or empty for what graphs of both levels hold."""
    if isinstance(target, OpOverload | OpOverloadPacket):
        return "aten" if target_text(target).startswith(("aten.", "prims.")) else ""
    if target is operator.getitem or hasattr(target, "namespace"):
        return ""
    return "torch"
