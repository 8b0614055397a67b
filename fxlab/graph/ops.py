"""How alike two ops are, and how much an op says about a site.

Graphs of both levels are searched, so ops go by their bare names here: those of the ATen ops that `graph/nodes.py`
groups, and those of the torch-level calls that become them.
"""

import operator
from collections.abc import Iterable

from torch import fx

from fxlab.graph import nodes
from fxlab.graph._torch import distributed, graphs
from fxlab.graph.describe import target_text

_SYNONYMS = {"truediv": "div", "iadd": "add", "imul": "mul", "_softmax": "softmax", "_log_softmax": "log_softmax"}


def stem(target: object) -> str:
    """An op's name without namespace or overload: `aten.add_.Tensor`, `torch.add` and `x + y` all give `add`."""
    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    name = name.partition(".")[0].rstrip("_")
    return _SYNONYMS.get(name, name)


def _stems(targets: Iterable[object], *others: str) -> frozenset[str]:
    return frozenset((*map(stem, targets), *others))


CASTS = _stems(nodes.CASTS, "to", "float", "half", "bfloat16", "type_as")
RESHAPES = _stems(nodes.RESHAPES, "flatten", "unflatten", "unsqueeze", "squeeze", "expand")
PERMUTES = _stems(nodes.PERMUTES)
COPIES = frozenset({"clone", "contiguous", "alias", "detach"})
MATMULS = frozenset({"mm", "addmm", "bmm", "baddbmm", "matmul", "linear", "einsum", "tensordot", "mv"})
COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum", "eq", "ne", "logical_and", "logical_or"})
_VIEWS_AND_CASTS = CASTS | RESHAPES | COPIES | PERMUTES | {"getitem", "wait_tensor"}

_FAMILIES = (
    *(CASTS, RESHAPES, COPIES, PERMUTES, MATMULS),
    _stems(nodes.ADD, "sub", "rsub"),
    _stems(nodes.MUL + nodes.DIV),
    {"relu", "gelu", "silu", "tanh", "sigmoid", "leaky_relu", "elu", "mish", "softplus", "hardswish", "hardtanh"},
    {"sum", "mean", "amax", "amin", "max", "min", "var"},
    {"sqrt", "rsqrt"},
    {"sin", "cos"},
    {"softmax", "log_softmax"},
    {"auto_functionalized", "auto_functionalized_v2"},
    # Forms of one another: `x * x` is `x.pow(2)`, and so on.
    {"pow", "square", "mul"},
    {"pow", "sqrt", "rsqrt", "reciprocal"},
    {"relu", "clamp", "clamp_min", "maximum"},
    {"neg", "mul"},
)
_RELATED = frozenset((a, b) for family in _FAMILIES for a in family for b in family)


def is_view_or_cast(target: object) -> bool:
    """Whether an op only moves or relabels data. Copies count too."""
    return stem(target) in _VIEWS_AND_CASTS


def called_by(node: fx.Node) -> list[object]:
    """A node's target, and the op inside it if it is a wrapper such as `auto_functionalized`."""
    return [node.target, *(arg for arg in node.args[:1] if isinstance(arg, graphs.OpOverload))]


def is_custom(target: object) -> bool:
    """Whether a function or an op is not one of torch's or Python's own."""
    if isinstance(target, str) or stem(target).startswith("auto_functionalized"):
        return False
    own = ("aten.", "prims.", "torch.", "operator.", "math.", "builtins.")
    return not target_text(target).startswith(own) or is_collective(target)


def is_collective(target: object) -> bool:
    return target_text(target).startswith((*distributed.COLLECTIVE_NAMESPACES, "c10d", "torch.distributed"))


def is_heavy(target: object) -> bool:
    """Whether an op is what a pattern around it is about: a matmul, a convolution or attention."""
    name = stem(target)
    return name in MATMULS or "attention" in name or name.startswith(("conv1d", "conv2d", "conv3d", "convolution"))


def weight(target: object) -> float:
    """How much it means that a pattern and a site agree on this op."""
    return 0.3 if is_view_or_cast(target) else 1.0


def kinship(a: object, b: object) -> float:
    """From 0 for unrelated ops to 0.75 for two overloads or forms of one."""
    first, second = stem(a), stem(b)
    if first == second:
        return 0.75
    if (first, second) in _RELATED:
        return 0.5
    namespace = getattr(a, "namespace", None)
    return 0.25 if namespace == getattr(b, "namespace", "") and namespace not in ("aten", "prims") else 0.0


def level(target: object) -> str:
    """`aten` or `torch`, or empty for what graphs of both levels hold."""
    if isinstance(target, graphs.OpOverload | graphs.OpOverloadPacket):
        return "aten" if target_text(target).startswith(("aten.", "prims.")) else ""
    if target is operator.getitem or hasattr(target, "namespace"):
        return ""
    return "torch"
