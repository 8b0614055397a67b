"""A call that the search function makes, and that tracing has dropped from the pattern."""

import torch
from torch import fx

from fxlab.errors import attempt
from fxlab.explain.aligner import NOTHING, is_call
from fxlab.explain.alignment import Alignment
from fxlab.explain.phrases import op_name
from fxlab.explain.tree import Variant
from fxlab.explain.wiring import Wire, wires_of
from fxlab.graph import ops
from fxlab.graph._torch import graphs, matcher, shapes
from fxlab.graph.describe import target_text
from fxlab.graph.nodes import ancestors_of, arguments, written_by
from fxlab.trace.explanation import Difference


def traced_on(variant: Variant, wires: dict[str, Wire]) -> fx.GraphModule | None:
    """The search function's graph for these inputs, or None if it does not take them."""
    mode = graphs.new_fake_mode()
    args: list[object] = []
    for name, wire in wires.items():
        value = variant.scalars.get(name, graphs.value_of(wire.value))
        if isinstance(value, torch.Tensor):
            value = graphs.fake_like(value, mode)
        args.append(shapes.size_hint(value) if isinstance(value, torch.SymInt) else value)
    with attempt(f"tracing {variant.identity.name} on the inputs of a site"), mode:
        return matcher.traced_like(variant.entry, variant.traced["search_fn"], args)
    return None


def lost_call(variant: Variant, site: Alignment | None) -> Difference | None:
    """A call of the search function that only writes to an argument. A pattern keeps only what its results need."""
    if not variant.can_be_traced_anew:
        return None
    stand_in = Wire(torch.empty(8, 8, device="cpu"))  # without a site, any inputs that the function takes will do
    wires = wires_of(variant, site) if site else dict.fromkeys(variant.parameters, stand_in)
    gm = traced_on(variant, {name: stand_in if wire.value is NOTHING else wire for name, wire in wires.items()})
    if gm is None:
        return None
    kept = ancestors_of([gm.graph.output_node()])
    lost = next((node for node in gm.graph.nodes if is_call(node) and node not in kept and written_by(node)), None)
    if lost is None:
        return None
    name = op_name(lost.target)
    text = f"the search function calls {name}, which writes to an argument, "
    text += "and tracing left that call out of the pattern"
    if not ops.is_custom(lost.target):
        return Difference("pattern_lost_op", text, f"Graphs have no in-place ops by now: write {name} out of place.")
    written = [key for key, value in arguments(lost).items() if any(value is node for node in written_by(lost))]
    keywords = ", ".join(f"{key}=…" for key in arguments(lost))
    call = f"auto_functionalized(torch.ops.{target_text(lost.target)}, {keywords})"
    result = written[0] if written else "result"
    advice = (
        f"Write it as `{result} = {call}[1]` (from torch._higher_order_ops.auto_functionalize), "
        "and compile with Inductor's enable_auto_functionalized_v2=False."
    )
    return Difference("pattern_lost_op", text, advice)
