"""Several ranks: `simulate` them in this process to explore graphs, or `run` real ones to get values and times."""

from fxlab.distributed.launch import RankError, run
from fxlab.distributed.simulation import simulate

__all__ = ["RankError", "run", "simulate"]
