"""Inductor's hook for a pass on Dynamo's graph, and taking that graph to the ATen level and back."""

import contextlib
import ctypes
import hashlib
from collections.abc import Callable, Mapping
from typing import NoReturn

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._inductor.custom_graph_pass import CustomGraphPass  # noqa: F401 (re-exported)

from fxlab.graph._torch import autograd, graphs, origin, shapes


class _Traced(Exception):
    """AOTAutograd has made its graph, which is the argument, and need not go on."""


def inference_graph(
    gm: fx.GraphModule, decompositions: Mapping[graphs.OpOverload, Callable[..., object]], inputs: list[object]
) -> fx.GraphModule:
    """The functional ATen graph of a graph that needs no gradients, for these fake inputs."""

    def stop(half: autograd.Half, aten: fx.GraphModule) -> NoReturn:
        raise _Traced(aten)

    try:
        with functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
            autograd.aot_backend(stop, decompositions)(gm, inputs)
    except _Traced as traced:
        return traced.args[0]
    raise AssertionError("AOTAutograd called no compiler")


def has_same_signature(aten: fx.Graph, captured: fx.Graph) -> bool:
    """Whether AOTAutograd's graph can be called in place of the one that it was traced from, without a wrapper."""
    results = graphs.pytree.tree_leaves(captured.output_node().args[0])
    return origin.passes_all_through(aten, len(captured.find_nodes(op="placeholder")), len(results))


def add_guards(mode: graphs.FakeTensorMode | None, assumptions: shapes.Assumptions) -> None:
    """Have Dynamo, which is still compiling, check what the passes took for granted."""
    if mode and mode.shape_env:
        for expr, _ in assumptions:
            mode.shape_env.evaluate_expr(expr)


def replace_body(graph: fx.Graph, aten: fx.GraphModule) -> None:
    """Make Dynamo's graph compute what `aten` does. Its inputs stay, as they carry what Dynamo knows about them."""
    gm, inputs, output = graph.owning_module, graph.find_nodes(op="placeholder"), graph.output_node()
    assert gm is not None
    output.args = ((),)
    for node in reversed(graph.nodes):
        if node.op not in ("placeholder", "output"):
            graph.erase_node(node)
    copies = dict(zip(aten.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(output), contextlib.ExitStack() as exits:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):  # the ATen graph has its casts already
            autocast = torch.amp.autocast_mode
            entered = graph.call_function(autocast._enter_autocast, (device, None, False, None))
            exits.callback(graph.call_function, autocast._exit_autocast, (entered,))
        for node in (node for node in aten.graph.nodes if node.op not in ("placeholder", "output")):
            is_attribute = node.op == "get_attr"
            copies[node] = _attach(gm, node) if is_attribute else graph.node_copy(node, copies.__getitem__)
    results = fx.map_arg(aten.graph.output_node().args[0], copies.__getitem__)
    assert isinstance(results, tuple | list)
    output.args = (tuple(results),)
    gm.recompile()


def _attach(gm: fx.GraphModule, node: fx.Node) -> fx.Node:
    """A node of `gm` for a constant, or for the body of a `cond` or a loop, that another module holds."""
    value = graphs.attribute_of(node)
    if not isinstance(value, torch.Tensor):
        setattr(gm, f"fxlab_{node.name}", value)
        return gm.graph.get_attr(f"fxlab_{node.name}")
    # AOTAutograd's cache reads the names of attributes, and not their values.
    with graphs.real_tensors():
        content = value.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        digest = hashlib.sha256(ctypes.string_at(content.data_ptr(), content.numel())).hexdigest()
    name = f"fxlab_{node.name}_{digest[:32]}"
    vars(gm)[name] = value  # no buffer: AOTAutograd wants a source in the model for each of those
    return gm.graph.call_function(torch.ops.aten.lift_fresh_copy.default, (gm.graph.create_node("get_attr", name),))


def is_outermost(gm: fx.GraphModule) -> bool:
    """Inductor also calls its hook on the graphs inside of Dynamo's, whose inputs have no source in the model."""
    return any(origin.source_name(node) for node in gm.graph.find_nodes(op="placeholder"))
