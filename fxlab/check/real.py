"""The values that a graph's nodes had in the call that captured it, where those can still be had cheaply."""

from collections.abc import Mapping, Sequence

import torch
from torch import fx

from fxlab.graph._torch import graphs, shapes
from fxlab.graph._torch.origin import Origin, input_position
from fxlab.graph.fused_ops import reference_of
from fxlab.graph.nodes import ancestors_of, is_pure
from fxlab.graph.region import Region, Values, evaluate

_MOST_ELEMENTS = 2**26  # in all that leads up to them


def real_values(origin: Origin, nodes: Sequence[fx.Node]) -> Values:
    """Empty if the model has let go of an input, or if getting there takes long or has effects."""
    needed = ancestors_of(nodes)
    calls = [node for node in needed if node.op.startswith("call")]
    tensors = [value for value in map(graphs.value_of, needed) if isinstance(value, torch.Tensor)]
    if not all(map(is_pure, calls)) or sum(shapes.size_hint(tensor.numel()) for tensor in tensors) > _MOST_ELEMENTS:
        return {}
    values = {node: _given(origin, node) for node in needed.difference(calls)}
    if any(value is None for value in values.values()):
        return {}

    def call(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        reference = reference_of(node.target)  # which spares generating a kernel
        return reference(*args, **kwargs) if reference else evaluate(node, args, kwargs)

    try:
        with graphs.real_tensors():
            return dict(zip(nodes, Region.of(calls).compute(nodes, values, call), strict=True))
    except (RuntimeError, IndexError):  # the inputs have been overwritten since
        return {}


def _given(origin: Origin, node: fx.Node) -> object:
    like = graphs.value_of(node)
    if isinstance(like, torch.SymInt):
        return shapes.size_hint(like)
    position = input_position(node) if "desc" in node.meta else origin.positions.get(node.name)
    example = origin.examples.get(position) if position is not None else None
    value = graphs.attribute_of(node) if node.op == "get_attr" else example() if example else None
    if not isinstance(value, torch.Tensor) or type(value) not in graphs.PLAIN or not isinstance(like, torch.Tensor):
        return None
    fits = (value.dtype, list(value.shape)) == (like.dtype, list(map(shapes.size_hint, like.shape)))
    return value.detach() if fits and not value.is_meta else None
