"""The weights that a graph is frozen with, and noticing when they have changed."""

import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping

import torch

from fxlab._torch import graphs
from fxlab.errors import FxlabWarning

Weights = Mapping[int, torch.Tensor]  # by position among a graph's inputs
Places = tuple[tuple[int, int], ...]  # each weight's storage and offset


def places_of(weights: Weights) -> Places:
    """Dynamo runs one graph for all layers that look alike, and this tells their weights apart."""
    return tuple((graphs.storage_key(weight), int(weight.storage_offset())) for weight in weights.values())


def stamp_of(weights: Weights) -> Hashable:
    """This changes when the weights do, as far as can be told at every call."""
    return tuple((graphs.version_of(weight), graphs.first_bytes(weight)) for weight in weights.values())


class FrozenWeights:
    """One layer's weights as they were when frozen. `on_death` is called when the model lets go of them."""

    def __init__(self, weights: Weights, on_death: Callable[[], None]) -> None:
        self.stamp = stamp_of(weights)
        self._references = [weakref.ref(weight, lambda _: on_death()) for weight in weights.values()]
        self._sums = self._sums_now()
        if any(not weight.is_cpu for weight in weights.values()):
            warnings.warn(
                "Frozen weights on a GPU do not notice writes that torch does not count: through .data, by a fused "
                "optimiser, or to batch norm's statistics. After one, call refresh() on the lab or the backend.",
                FxlabWarning,
                stacklevel=1,
            )

    def sums_differ(self) -> bool:
        """This reads all the weights and waits for the device, so it is for measurements and not for every call."""
        return self._sums != self._sums_now()

    def _sums_now(self) -> list[str]:
        weights = (reference() for reference in self._references)
        with graphs.real_tensors():
            return [_sum(weight) for weight in weights if weight is not None]


def _sum(weight: torch.Tensor) -> str:
    """As text, since NaN is not equal to itself. torch has no sum of 8-bit floats, and fake tensors have no values."""
    if isinstance(weight, graphs.FakeTensor):
        return ""
    values = weight.view(torch.uint8) if weight.itemsize == 1 else weight
    return repr(values.sum(dtype=torch.float32 if values.itemsize == 2 else None).item())
