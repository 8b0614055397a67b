"""AOTAutograd in training: reading its joint graph, and having it differentiate an ATen graph."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd import graph_compile
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext, tracing
from torch._library import custom_ops
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily

from fxlab.graph._torch import dynamo, hooks, origin, shapes
from fxlab.graph._torch.graphs import HigherOrderOperator, OpOverload, named_arguments, without_autocast
from fxlab.graph._torch.watching import Inner

Half = Literal["", "forward", "backward"]  # the first for a graph that needs no gradients
CompileHalf = Callable[[Half, fx.GraphModule], Callable[..., Any]]
OnJoint = Callable[[fx.Graph, int], object]  # the joint graph, and how many of its results are the forward pass's

_NOTE = "fxlab"


def aot_backend(
    compile_half: CompileHalf,
    decompositions: Mapping[OpOverload, Callable[..., object]],
    on_joint: OnJoint = lambda joint, results: None,
) -> dynamo.Backend:
    """AOTAutograd with torch's default partitioner, which first shows the joint graph to `on_joint`."""

    def partition(joint: fx.GraphModule, inputs: object, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        on_joint(joint.graph, options["num_fwd_outputs"])
        return default_partition(joint, inputs, **options)

    return aot_autograd(
        inference_compiler=lambda gm, _: compile_half("", gm),
        fw_compiler=lambda gm, _: compile_half("forward", gm),
        bw_compiler=lambda gm, _: compile_half("backward", gm),
        partition_fn=partition,
        decompositions=dict(decompositions),
        keep_inference_input_mutations=True,
    )


def backward_without_autocast() -> contextlib.AbstractContextManager[None]:
    """As torch's manual asks eager code to call `backward()`. The casts of the forward pass set its dtypes."""
    return config.patch(backward_pass_autocast="off")


def differentiate(
    backend: dynamo.Backend, gm: fx.GraphModule, fakes: list[object], mode: FakeTensorMode
) -> Callable[..., Any]:
    """What an `aot_backend` makes of an ATen graph, so that it takes part in autograd. Both halves compile at once."""
    with (
        unset_fake_temporarily(),
        tracing(TracingContext(mode)),
        torch.inference_mode(False),
        torch.enable_grad(),
        without_autocast(),
        dynamo.eager_backward_compile(),
        # A donated buffer would rule out retain_graph=True. Switching donation off does too, by an oversight in torch.
        hooks.hooked(graph_compile.collect_bw_donated_buffer_idxs, lambda *_: [], threading.get_ident()),
    ):
        return backend(gm, fakes)


def noting_for_backward(compiled: Callable[..., Any], note: Callable[[], object]) -> Callable[..., Any]:
    """Each call leaves what `note` gives on its autograd node, where `note_of_forward` finds it again."""

    def run(*args: object) -> object:
        seen = {None, *(arg.grad_fn for arg in args if isinstance(arg, torch.Tensor))}
        results = compiled(*args)
        # A result may be a view of what the graph made, and an input may have been written.
        pending = [value.grad_fn for value in (*results, *args) if isinstance(value, torch.Tensor)]
        while pending:
            if isinstance(node := pending.pop(), torch.autograd.function.BackwardCFunction):
                node.metadata.setdefault(_NOTE, note())
            elif node and node not in seen:
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return results

    return run


def note_of_forward() -> Any:
    """In a backward graph: what was noted for the call that it belongs to, or None."""
    node = torch._C._current_autograd_node()
    return node.metadata.get(_NOTE) if node else None  # type: ignore[attr-defined]


def forward_nodes(joint: fx.Graph) -> Iterator[fx.Node]:
    backward: set[fx.Node] = set()
    for node in joint.nodes:
        is_tagged = node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
        is_input = node.op == "placeholder"
        if origin.is_tangent(node) if is_input else is_tagged or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
        elif node.op != "output":
            yield node


def why_not_plain(joint: fx.Graph, results: int, inputs: int, outputs: int) -> str:
    """What keeps the joint graph's forward part from standing in for Dynamo's graph with that many of each."""
    taken = [node.meta.get("desc") for node in joint.find_nodes(op="placeholder") if not origin.is_tangent(node)]
    given = list(joint.output_node().meta.get("desc") or ())[:results]
    given = [item for item in given if type(item).__name__ != "IntermediateBaseAOTOutput"]
    if list(map(origin.plain_position, taken)) != list(range(inputs)):
        return "its inputs are tensor subclasses, or share memory"
    if list(map(origin.plain_position, given)) != list(range(outputs)):
        return "it writes into an input that needs a gradient"
    if any(isinstance(node.target, HigherOrderOperator) for node in joint.nodes):
        return "it has control flow, or a custom op that writes in place"
    return ""


def repeats_random_op(node: fx.Node) -> bool:
    """The partitioner wraps a checkpointed random op so. AOTAutograd cannot trace those wrappers a second time."""
    return isinstance(node.target, HigherOrderOperator) and "rng_state" in str(node.target)


def forget_checkpoints(graph: fx.Graph) -> None:
    """The graph is cut in two already. Traced with these tags, it would be searched for values to recompute again."""
    for node in graph.nodes:
        node.meta.pop("recompute", None)


def unwrap_attention_without_dropout(graph: fx.Graph) -> None:
    """The partitioner takes SDPA for random even without dropout. Do this to the forward and the backward graph."""
    for node in list(filter(repeats_random_op, graph.nodes)):
        saves_state = "save" in str(node.target)
        op, *args = node.args if saves_state else node.args[1:]  # a wrapper that restores the state takes that first
        if not isinstance(op, OpOverload) or named_arguments(op, args, node.kwargs).get("dropout_p", 1) != 0:
            continue
        with graph.inserting_before(node):
            plain = graph.call_function(op, tuple(args), node.kwargs)
            plain.meta = dict(node.meta)
            for item in list(node.users) if saves_state else ():
                if item.args[1] == 1:
                    plain.meta = dict(item.meta)
                    item.replace_all_uses_with(plain)
                else:  # the generator's state, which nothing reads any more
                    size = list(map(shapes.size_hint, item.meta["val"].shape))
                    item.replace_all_uses_with(graph.call_function(torch.zeros, (size,), {"dtype": torch.uint8}))
                graph.erase_node(item)
        node.replace_all_uses_with(plain)
        graph.erase_node(node)


def has_gradient(target: object) -> bool:
    """False for a custom op that autograd would refuse, or pass over with a warning."""
    if not isinstance(target, OpOverload) or target.namespace in ("aten", "prims"):
        return True
    if definition := custom_ops.OPDEFS.get(target.name()):
        return definition._backward_fn is not None
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    return any(map(target.has_kernel_for_dispatch_key, keys))


@contextlib.contextmanager
def noting_own_gradients() -> Iterator[list[object]]:
    """Collect the uses of an `autograd.Function` or of `no_grad` in the block. A trace would keep neither."""
    uses: list[object] = []

    def apply(inner: Inner, function: type, *args: object, **kwargs: object) -> object:
        uses.append(function)
        return inner(function, *args, **kwargs)

    class GradModes(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Inner, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
        ) -> object:
            if func is torch._C._set_grad_enabled or is_in_function():
                uses.append(func)
            return func(*args, **kwargs or {})

    with contextlib.ExitStack() as exits, torch.autograd.forward_ad._set_fwd_grad_enabled(True), GradModes():
        if inspect.ismethod(torch.autograd.Function.apply):  # in torch 2.16 it is written in C
            exits.enter_context(hooks.hooked(torch.autograd.Function.apply, apply, threading.get_ident()))
        yield uses


def is_in_function() -> bool:
    """Under `noting_own_gradients`: whether a Function's `forward` is running, which has forward-mode autograd off."""
    return not torch._C._is_fwd_grad_enabled()


def without_function_modes() -> contextlib.AbstractContextManager[object]:
    """For work on the side, which neither a tracer nor `noting_own_gradients` is to see."""
    return torch._C.DisableTorchFunction()


def leaves_gradients_off(dynamo_graph: fx.Graph) -> bool:
    """Whether gradients are off when Dynamo's graph begins, or when it ends."""
    switches = dynamo_graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return not torch.is_grad_enabled() or bool(switches and not switches[-1].args[0])
