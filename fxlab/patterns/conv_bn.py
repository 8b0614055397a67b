"""A convolution followed by batch norm."""

import operator

from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fxlab.graph._torch import graphs, matcher
from fxlab.graph.builder import Builder
from fxlab.graph.constants import constant_value, is_constant
from fxlab.graph.nodes import arguments, aten, node_arg
from fxlab.patterns.fusion import Decline, Plan, anything, fusion, inputs, op
from fxlab.patterns.merge_linears import FREEZE_ADVICE

_filters, _bias, _gain, _shift, _mean, _variance, _eps = inputs("filters bias gain shift mean variance eps")
_normed = (op(aten.convolution.default, *anything(1), _filters, _bias, *anything(6)), _gain, _shift, _mean, _variance)
_WITH_MODE = (aten._native_batch_norm_legit_functional, aten.native_batch_norm, aten.cudnn_batch_norm)
_norm = matcher.AnyOf(
    op(aten._native_batch_norm_legit_no_training.default, *_normed, *anything(1), _eps),
    op([norm.default for norm in _WITH_MODE], *_normed, *inputs("training"), *anything(1), _eps, shared=True),
)


@fusion(op(operator.getitem, _norm, 0))
def conv_bn(match: matcher.Match) -> Plan:
    """Finds a convolution followed by batch norm, in eval mode and with frozen weights.

    The norm is then a fixed scale and shift per channel, which fold into the filters and the bias ahead of
    time. It costs nothing at all afterwards.
    """
    found, result = match.kwargs, match.output_node()
    norm = node_arg(result)
    conv = node_arg(norm)
    if found.get("training") or len(norm.users) > 1:
        text = "the batch norm is in training mode: it uses each batch's statistics"
        raise Decline(text, norm, advice="Call eval().")
    if (transposed := arguments(conv)["transposed"]) and arguments(conv)["groups"] != 1:
        raise Decline("a grouped transposed convolution does not keep its output channels along one dim", conv)
    names = ("filters", "bias", "mean", "variance", "gain", "shift")
    for name in names:
        if found[name] is not None and not is_constant(found[name]):
            raise Decline(f"the {name} are an input of the graph, not a constant", found[name], advice=FREEZE_ADVICE)

    def rewrite() -> None:
        values = [found[name] and constant_value(found[name]) for name in names]
        with graphs.real_tensors():
            filters, bias, mean, variance, gain, shift = graphs.pytree.tree_map_only(Tensor, Tensor.double, values)
            exact = fuse_conv_bn_weights(filters, bias, mean, variance, found["eps"], gain, shift, transposed)
            folded = [tensor.detach().to(values[0].dtype) for tensor in exact]
        build = Builder(conv)
        constants = build.constant(folded[0], "folded_filters"), build.constant(folded[1], "folded_bias")
        build.replace(result, build(aten.convolution.default, conv.args[0], *constants, *conv.args[3:]))
        build.finish()

    return rewrite
