"""The passes that a `Lowering` adds to the pipeline, in order."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import fx

from fxlab.errors import RunError
from fxlab.graph.describe import target_text
from fxlab.passes.base import Context, Pass, describe_pass
from fxlab.targets.engines import passes
from fxlab.targets.engines.partition import Block, mark, plan
from fxlab.targets.engines.precision import narrow
from fxlab.targets.engines.support import Support

if TYPE_CHECKING:
    from fxlab.targets.engines.settings import Lowering

_FIRST = tuple(
    map(
        describe_pass,
        (passes.remove_asserts, passes.plain_pooling, passes.remove_size_inputs, passes.reshape_by_own_size),
    )
)
_LIMIT_CLAMP_BOUNDS = describe_pass(passes.limit_clamp_bounds)


def lowering_passes(lowering: Lowering) -> tuple[Pass, ...]:
    support = Support(lowering.adapter, lowering.keep_in_torch, lowering.store)

    def blocks_of(graph: fx.Graph, context: Context) -> list[Block]:
        least = 1 if lowering.require_full else lowering.min_block_size
        return plan(graph, support.reasons(graph), context.weights.keys(), least)

    def lower_precision(gm: fx.GraphModule, context: Context) -> None:
        """Casts the products that are bound for an engine to half precision, with the activations after them.

        Casts at the edges give the parts left in torch, and the caller, the types that they had.
        """
        lowered = {node for block in blocks_of(gm.graph, context) if block.in_engine for node in block.nodes}
        narrow(gm.graph, lowered, lowering.precision)

    def partition(gm: fx.GraphModule, context: Context) -> None:
        """Splits the graph into parts for the engine and parts for torch, and notes why each of those stays.

        Each op is put to the ONNX exporter, and to the engine's parser if it is installed. Nothing is built.
        """
        blocks = blocks_of(gm.graph, context)
        left = {f"{target_text(node.target)}: {why}": 0 for block in blocks for node, why in block.nodes.items() if why}
        if lowering.require_full and left:
            raise RunError(
                f"require_full is set, and some ops cannot go in {lowering.name}. {'; '.join(list(left)[:5])}. "
                "Replace them, or leave require_full out and see lab.partitions()."
            )
        mark(gm, blocks, lowering.name)

    casts = [describe_pass(lower_precision)] if lowering.precision else []
    return (*_FIRST, *casts, _LIMIT_CLAMP_BOUNDS, describe_pass(partition))
