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
from fxlab.compiler.joint import signature_of
from fxlab.compiler.replay import Replay
from fxlab.compiler.settings import Settings
from fxlab.errors import brief, warn
from fxlab.graph._torch import autograd, dynamo, graphs, hooks, shapes
from fxlab.graph.history import History, Sweep
from fxlab.graph.meta import NEEDS_GRADIENT
from fxlab.graph.state import GraphState
from fxlab.targets.aten import runnable
from fxlab.trace.records import LOWERING, Step

_SIZES_KEPT = 8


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
        return replace(
            later,
            steps=[*earlier.steps, lowering, *later.steps] if is_fused else later.steps,
            moments=[*earlier.moments, *(later.moments if is_fused else later.moments[1:])],
            # Where a pattern missed before autograd, that is the reason. That values are saved now is a consequence.
            sweeps=[*earlier.sweeps, *(_without(tried, sweep) for sweep in later.sweeps)],
        )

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
