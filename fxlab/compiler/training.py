"""Fusing a forward pass before autograd differentiates it, so that each fused op brings its own backward.

Afterwards is too late: the backward graph reads the inner values of a softmax or a norm, and a fusion would lose them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import fx

from fxlab.compiler.captured import CapturedGraph, layouts_of
from fxlab.compiler.replay import Replay
from fxlab.compiler.settings import Settings
from fxlab.errors import brief, warn
from fxlab.graph._torch import autograd, dynamo, graphs, hooks, origin, shapes
from fxlab.graph.builder import fake_result
from fxlab.graph.fused_ops import stop_gradient
from fxlab.graph.history import GraphState, History, Sweep
from fxlab.graph.nodes import NEEDS_GRADIENT, RESHAPES, arguments, aten, calls, is_tensor, node_arg, tensors_of
from fxlab.targets.aten import runnable
from fxlab.trace.records import LOWERING, Step

_SIZES_KEPT = 8
_SAME_VALUE = (aten.detach.default, aten.alias.default, aten.clone.default, aten.lift_fresh_copy.default)


@dataclass(eq=False)
class Differentiated:
    """The forward and backward graph that autograd made of a fused graph. They hold where `assumptions` do."""

    graphs: list[CapturedGraph]
    run: Callable[..., Any]
    assumptions: shapes.Assumptions
    at_sizes: Callable[[tuple[object, ...]], Differentiated]


class Training:
    """One of Dynamo's graphs that needs gradients. `forward` is its forward pass, before autograd."""

    def __init__(self, forward: CapturedGraph, joint_signature: tuple[object, ...]) -> None:
        self.forward, self._joint_signature = forward, joint_signature
        self._replays = weakref.WeakKeyDictionary[Settings, Replay]()
        self._differentiated = weakref.WeakKeyDictionary[Replay, Differentiated | None]()

    def replay(self, settings: Settings) -> Replay:
        """The passes before autograd. A pattern whose replacement has no gradient waits until afterwards."""
        if settings not in self._replays:
            early = settings.before_autograd
            while lacking := _patterns_without_gradient((replay := self.forward.replay(early)).history):
                early = replace(early, rules=tuple(rule for rule in early.rules if rule.name not in lacking))
            self._replays[settings] = replay
        return self._replays[settings]

    def fused(self, settings: Settings) -> Differentiated | None:
        """None if no pattern fired, or the result cannot be differentiated. The graphs as captured serve then."""
        replay = self.replay(settings)
        if replay not in self._differentiated:
            self._differentiated[replay] = self._try_to_differentiate(replay.history)
        return self._differentiated[replay]

    def for_call(self, settings: Settings, args: Sequence[Any]) -> Differentiated | None:
        fused = self.fused(settings)
        if fused and not self.forward.guard(self.replay(settings).assumptions).accepts(args):
            self._warn("a fusion took for granted something about the example's sizes that these contradict")
            return None
        if fused and not self.forward.guard(fused.assumptions).accepts(args):
            return fused.at_sizes(layouts_of(args))
        return fused

    def history(self, settings: Settings, later: History) -> History:
        """The forward graph's whole history. `later` is what happened to it after autograd."""
        earlier, is_fused = self.replay(settings).history, self.fused(settings) is not None
        if not is_fused and any(step.rewrites for step in earlier.steps):
            return later  # those rewrites were dropped
        first = later.moments[0].state.snapshot
        lowering = Step(later.label, "aot", LOWERING, earlier.state.snapshot, first, retraced=True, switchable=False)
        tried = {identity.name for sweep in earlier.sweeps for identity, _ in sweep.entries}
        tried -= {rewrite.pattern for step in later.steps for rewrite in step.rewrites}
        steps = [*earlier.steps, lowering, *later.steps] if is_fused else later.steps
        moments = [*earlier.moments, *(later.moments if is_fused else later.moments[1:])]
        # Where a pattern missed before autograd, that is the reason. That values are saved now is a consequence.
        sweeps = [*earlier.sweeps, *(_without(tried, sweep) for sweep in later.sweeps)]
        return replace(later, steps=steps, moments=moments, sweeps=sweeps)

    def _try_to_differentiate(self, history: History) -> Differentiated | None:
        if not any(step.rewrites for step in history.steps):
            return None
        try:
            if self._has_the_models_gradients:
                return self._differentiate(history.state)
            self._warn("its backward pass is not the usual one of its ops, as with an autograd.Function or a hook")
        except Exception as error:
            self._warn(f"autograd cannot differentiate the fused graph ({brief(error)})")
        return None

    @cached_property
    def _has_the_models_gradients(self) -> bool:
        """Whether the unfused forward graph, differentiated, gives the joint graph that the model itself gave."""
        gm, signatures = self.forward.state.module(), list[tuple[object, ...]]()

        def note(joint: fx.Graph, results: int) -> None:
            signatures.append(signature_of(joint, list(gm.buffers())))

        _trace(autograd.aot_backend(lambda half, aten: aten, {}, note), gm)
        return signatures == [self._joint_signature]

    def _differentiate(self, state: GraphState, layouts: tuple[object, ...] | None = None) -> Differentiated:
        whole, shared, halves = self.forward.part_of, self.forward.shared, list[CapturedGraph]()

        def keep(half: autograd.Half, aten: fx.GraphModule) -> Callable[..., object]:
            half = half or "forward"  # the rewrites may have left nothing to differentiate
            traced = state.retraced_as(aten.graph) if half == "forward" else GraphState.of(aten.graph, state.describer)
            halves.append(CapturedGraph(f"{whole} {half}", traced, shared, (), self.forward.capture, whole, True))
            return halves[-1].for_aot_autograd(half)

        run, assumptions = _trace(autograd.aot_backend(keep, {}), runnable(state.module()), layouts)
        at_sizes = functools.lru_cache(_SIZES_KEPT)(functools.partial(self._differentiate, state))
        return Differentiated(halves, run, assumptions, at_sizes)

    def _warn(self, reason: str) -> None:
        warn_of_late_fusion(self.forward.part_of, reason)


def warn_of_late_fusion(label: str, reason: str) -> None:
    warn(
        f"{label} is fused only after autograd, as {reason}. Results are right, but attention, norms and activations "
        "stay unfused there. Compile the rest of the model apart from that place to have them fused."
    )


def _trace(
    backend: dynamo.Backend, gm: fx.GraphModule, layouts: tuple[object, ...] | None = None
) -> tuple[Callable[..., Any], shapes.Assumptions]:
    inputs = gm.graph.find_nodes(op="placeholder")
    mode = graphs.new_fake_mode() if layouts else graphs.fake_mode_of(gm.graph)
    assert mode, "a graph that needs gradients has tensors"
    with hooks.unobserved(), shapes.noting_assumptions(mode) as assumptions:
        with graphs.unset_fake_temporarily(), graphs.faking(mode):
            fakes = list(map(_fake_input, inputs, layouts or map(graphs.value_of, inputs)))
        run = autograd.differentiate(backend, gm, fakes, mode)
    return run, frozenset(assumptions)


def _fake_input(node: fx.Node, like: object) -> object:
    value = like.empty() if isinstance(like, graphs.TensorLayout) else like
    return value.detach().requires_grad_(node.meta[NEEDS_GRADIENT]) if isinstance(value, torch.Tensor) else value


def _patterns_without_gradient(history: History) -> set[str]:
    rewrites = [rewrite for step in history.steps for rewrite in step.rewrites]
    if not rewrites:
        return set()
    lacking = {node.name for node in history.state.module().graph.nodes if not autograd.has_gradient(node.target)}
    return {rewrite.pattern for rewrite in rewrites if any(node.name in lacking for node in rewrite.added)}


def _without(patterns: set[str], sweep: Sweep) -> Sweep:
    entries = [(identity, entry) for identity, entry in sweep.entries if identity.name not in patterns]
    return replace(sweep, entries=entries, events=[event for event in sweep.events if event.pattern not in patterns])


def forward_of(joint: fx.Graph, dynamo_graph: fx.Graph, outputs: int) -> fx.GraphModule:
    """It takes and returns what Dynamo's graph does. ATen has no `no_grad`, so `stop_gradient` stands for that."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in autograd.forward_nodes(joint):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = graphs.pytree.tree_leaves(joint.output_node().args)[:outputs]
    graph.output(fx.map_arg(tuple(results), copies.__getitem__))
    gm = graphs.lazy_module({str(n.target): graphs.attribute_of(n) for n in copies if n.op == "get_attr"}, graph)
    graph.eliminate_dead_code()
    for node, source in zip(graph.find_nodes(op="placeholder"), dynamo_graph.find_nodes(op="placeholder"), strict=True):
        node.meta[NEEDS_GRADIENT] = _has_gradient(source)
    _stop_gradients(graph, dynamo_graph)
    _copy_written_inputs(graph)
    return gm


def _copy_written_inputs(graph: fx.Graph) -> None:
    """Autograd may save an input, such as batch norm's statistics, and refuses it once it has been written to."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        written = node_arg(write)
        if readers := [user for user in written.users if user is not write and user.op != "output"]:
            with graph.inserting_before(min(readers)):
                copy = graph.call_function(aten.clone.default, (written,))
            copy.meta["val"] = fake_result(aten.clone.default, (written,), {}, graphs.fake_mode_of(graph))
            for reader in readers:
                reader.replace_input_with(written, copy)


def _has_gradient(dynamo_node: fx.Node) -> bool:
    values = graphs.pytree.tree_leaves(dynamo_node.meta.get("example_value"))
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def _stop_gradients(graph: fx.Graph, dynamo_graph: fx.Graph) -> None:
    """Wherever the model detaches a value, writes it into a buffer, or computes without gradients."""
    valued = [node for node in dynamo_graph.nodes if "example_value" in node.meta]
    without = {(node.name, str(node.target)) for node in valued if not _has_gradient(node)}
    carriers = {node for node in graph.nodes if node.meta.get(NEEDS_GRADIENT)}
    for node in list(graph.nodes):
        carried = [used for used in node.all_input_nodes if used in carriers]
        if not carried or not any(value.is_floating_point() or value.is_complex() for value in tensors_of(node)):
            continue
        if calls(node, aten.detach.default):
            graphs.retarget(node, node.op, stop_gradient)
        elif calls(node, aten.copy_.default) or not without.isdisjoint(origin.sources_of(node)):
            for used in filter(is_tensor, carried):
                with graph.inserting_before(node):
                    stopped = graph.create_node("call_function", stop_gradient, (used,), name="stop_gradient")
                stopped.meta = node.meta | {"val": graphs.value_of(used)}
                node.replace_input_with(used, stopped)
        else:
            carriers.add(node)


def signature_of(joint: fx.Graph, lifted: Sequence[torch.Tensor] = ()) -> tuple[object, ...]:
    """Equal for two joint graphs that compute their results alike, whatever their names, copies and order of sums.

    `lifted` are the constants of the traced module, of which AOTAutograd has made the first inputs.
    """
    inputs = joint.find_nodes(op="placeholder")
    codes = dict(zip(inputs, map(_code_of_constant, lifted), strict=False))
    ordered = sorted(inputs[len(lifted) :], key=origin.is_tangent)
    codes |= {node: hash(("input", position)) for position, node in enumerate(ordered)}
    for node in joint.nodes:
        if node not in codes:
            codes[node] = _code_of(node, codes)
    writes = sorted(codes[node] for node in joint.find_nodes(op="call_function", target=aten.copy_.default))
    results = graphs.pytree.tree_leaves(fx.map_arg(joint.output_node().args, codes.__getitem__))
    first_gradient = len(results) - sum(not origin.is_tangent(node) for node in inputs)
    del results[first_gradient : first_gradient + len(lifted)]
    return (*results, *writes)


def _code_of_constant(constant: object) -> int:
    if not isinstance(constant, torch.Tensor) or constant.is_meta or isinstance(constant, graphs.FakeTensor):
        return hash(("constant", str(getattr(constant, "shape", ""))))
    with graphs.real_tensors():
        return hash(("constant", constant.dtype, repr(constant.tolist())))


def _code_of(node: fx.Node, codes: dict[fx.Node, int]) -> int:
    value, first = graphs.value_of(node), node.args[0] if node.args else None
    if isinstance(value, torch.SymInt):
        return hash(str(value))
    if node.op == "get_attr":
        return _code_of_constant(graphs.attribute_of(node))
    if isinstance(first, fx.Node) and calls(node, *_SAME_VALUE, *RESHAPES):
        return codes[first]
    if calls(node, aten.copy.default):
        return codes[node_arg(node, 1)]
    if "batch_norm_backward" in str(node.target):  # it gets the running statistics before or after their update
        given = {name: arg for name, arg in arguments(node).items() if not name.startswith("running_")}
        return hash(repr(fx.map_arg(given, codes.__getitem__)))
    if calls(node, aten.add.Tensor) and not node.kwargs and all(map(is_tensor, node.args)):
        return sum(codes[term] for term in node.args if isinstance(term, fx.Node))
    return hash(repr((str(node.target), fx.map_arg((node.args, node.kwargs), codes.__getitem__))))
