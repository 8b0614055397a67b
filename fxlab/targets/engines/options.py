"""A `Lowering`'s settings, checked and in the form that the rest of this package uses."""

from dataclasses import dataclass

import torch

from fxlab.targets.engines.cache import EngineCache
from fxlab.targets.engines.interface import Adapter
from fxlab.targets.engines.ranges import Example


@dataclass(frozen=True)
class LoweringOptions:
    engine: Adapter
    min_block_size: int
    keep_in_torch: frozenset[str]
    require_full: bool
    precision: torch.dtype | None
    examples: tuple[Example, ...]
    raise_on_failure: bool
    timeout: float
    cache: EngineCache
