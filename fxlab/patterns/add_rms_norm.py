"""The residual add before an RMSNorm."""

from torch import Tensor, fx

from fxlab.graph import nodes
from fxlab.graph._torch.matcher import Match
from fxlab.graph.builder import Builder
from fxlab.graph.fused_ops import fused_op
from fxlab.graph.nodes import aten
from fxlab.patterns import require
from fxlab.patterns.fusion import Decline, Plan, fusion
from fxlab.patterns.rms_norm import ANY_FORM, read_norm, rms_norm_op, rms_normalized


@fused_op("add_rms_norm")
def add_rms_norm_op(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_normalized(total, weight, eps), total


# Writing the norm over `x` as well makes Inductor's C++ backend fail or add a pass over memory.
@fused_op("add_rms_norm_", mutates=("residual",))
def add_rms_norm_inplace_op(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    total = x + residual
    residual.copy_(total)
    return rms_normalized(total, weight, eps)


def read_residual_add(total: fx.Node, norm: fx.Node, *parameters: fx.Node | None) -> tuple[fx.Node, fx.Node]:
    """The operands of the add that feeds this norm, which has these parameters."""
    if not nodes.calls(total, aten.add.Tensor):
        raise Decline
    require.floats(*total.args)
    x, residual = nodes.node_arg(total, 0), nodes.node_arg(total, 1)
    require.no_alpha(total)
    require.one_dtype(x, residual)
    require.shape_kept(x, total)
    require.shape_kept(residual, total)
    require.no_write_between(total, norm)
    for parameter in filter(None, parameters):
        if nodes.depends_on(parameter, total):
            raise Decline(f"{parameter.name} is computed from the sum, so one op cannot both read it and make the sum")
    return x, residual


def replace_with_pair(normed: fx.Node, total: fx.Node, pair: fx.Node, like: fx.Node | None = None) -> None:
    """Put an op that returns the norm and the sum in place of both. The norm gets the shape of `like`."""
    build = Builder(normed)
    result = build.item(pair, 0)
    build.replace(normed, result if like is None or like is total else build.reshape(result, build.sizes(like)))
    build.finish()
    if total.users:
        build = Builder(pair.next)
        build.replace(total, build.item(pair, 1))
        build.finish()


@fusion(*ANY_FORM, essential=[rms_norm_op, aten.mean.dim])
def add_rms_norm(match: Match) -> Plan:
    """Finds `h = x + residual` followed by an RMSNorm of `h`, usually the one that `rms_norm` made a round earlier.

    It becomes one generated kernel that returns both, so the sum is normalised before it leaves the cache.
    The `reinplace` pass later lets it write the sum over an input that nothing else needs.
    """
    norm = read_norm(match)
    x, residual = read_residual_add(norm.x, norm.result, norm.weight)
    call = (add_rms_norm_op, x, residual, norm.weight, norm.eps)
    return lambda: replace_with_pair(norm.result, norm.x, Builder(norm.result)(*call))
