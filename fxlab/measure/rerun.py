"""Running a recorded graph on real inputs, as some step left it."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlab.check.float64 import InFloat64
from fxlab.check.judge import Judge, verdict_on
from fxlab.check.objects import walk
from fxlab.check.observed import Cotangents, Observed, copies_of, shared_memory
from fxlab.check.sandbox import Sandbox
from fxlab.errors import brief
from fxlab.graph._torch import dynamo, graphs, inductor, matcher
from fxlab.graph.meta import NEEDS_GRADIENT
from fxlab.graph.state import GraphState
from fxlab.measure.base import Setup
from fxlab.patterns.attention import write_out_dropout
from fxlab.targets.aten import views_to_reshapes

OnNode = Callable[[fx.Node, Any], None]


class CannotTell(Exception):
    """fxlab cannot run this graph, and that is no fault of the graph's."""


class Problem(NamedTuple):
    text: str
    raised: bool


@dataclass(eq=False)
class Reference:
    """A graph that is taken to be right, and inputs on which to compare later states of it."""

    state: GraphState
    arguments: Sequence[object]
    sandbox: Sandbox
    setup: Setup
    compares_memory: bool = False  # only if the model's results differ in that: passes may rightly merge a graph's

    @cached_property
    def inputs(self) -> dict[str, Any]:
        names = [node.name for node in self.state.snapshot.nodes if node.kind == "input"]
        return dict(zip(names, self.arguments, strict=True))

    @cached_property
    def expected(self) -> Observed:
        return self.run(self.state)

    @cached_property
    def judge(self) -> Judge:
        return self.judge_of(self.expected)

    def judge_of(self, expected: Observed) -> Judge:
        """For some of the expected values."""
        return self.setup.judge(expected, lambda lean: self.run(self.state, InFloat64(lean)))

    def problem_of(self, state: GraphState) -> Problem | None:
        """What is wrong with another state of the graph, if anything."""
        try:
            found = self.run(state)
        except (CannotTell, torch.OutOfMemoryError):
            raise
        except NotImplementedError as error:  # an op that only the backend's own lowering can run
            raise CannotTell from error
        except Exception as error:
            self.setup.require_going_on("a rewritten graph", error)
            return Problem(f"it raises {brief(error)}", raised=True)
        findings = self.judge.compare(found)
        if verdict_on(findings) is None:
            raise CannotTell
        return next((Problem(f"{f.value}: {f.problem}", raised=False) for f in findings if f.ok is False), None)

    def run(self, state: GraphState, mode: InFloat64 | None = None, on_node: OnNode | None = None) -> Observed:
        """The graph's results, and its inputs as it leaves them. Under a `mode`, all values are its exact ones."""
        gm = module_to_run(state)
        values = dict(zip(self.inputs, copies_of(self.arguments), strict=True))
        inputs = dict(zip(self._input_names(gm), gm.graph.find_nodes(op="placeholder"), strict=True))
        leaves = {name: values[name].requires_grad_() for name, node in inputs.items() if node.meta.get(NEEDS_GRADIENT)}
        if leaves:
            write_out_dropout(gm)

        def read(value: object) -> object:
            if not isinstance(value, torch.Tensor):
                return value
            with graphs.real_tensors() if mode else contextlib.nullcontext():
                return mode.exact(value) if mode else value.detach()

        interpreter = _Watching(gm, lambda node, value: on_node(node, read(value)) if on_node else None)
        # Dynamo's graph is still to be autocast. In an ATen graph the casts are nodes.
        casts = contextlib.nullcontext() if dynamo.is_at_torch_level(gm.graph) else graphs.without_autocast()
        with self.sandbox.seeded(), torch.set_grad_enabled(bool(leaves)), casts, mode or contextlib.nullcontext():
            results = interpreter.run(*(values[name] for name in inputs))
            # Before autograd, a rewrite must keep these too.
            gradients = Cotangents().gradients(graphs.pytree.tree_leaves(results), list(leaves.values()))
        found = dict(walk(results, "result"))
        left = {f"the input {self._label(name)}": v for name, v in values.items() if isinstance(v, torch.Tensor)}
        shared = shared_memory(found, left) if self.compares_memory else {}
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True):
            found[f"the gradient of {self._label(name)}"] = torch.zeros_like(leaf) if gradient is None else gradient
        numbers = {place: v for place, v in (found | left).items() if isinstance(v, torch.Tensor | int | float)}
        return shared | {place: read(value) for place, value in numbers.items()}

    def values_of(self, state: GraphState, names: Collection[str]) -> dict[str, object]:
        """Copies of what these nodes give, as a later op may write into it."""
        values: dict[str, object] = {}

        def keep(node: fx.Node, value: object) -> None:
            if node.name in names:
                values[node.name] = copies_of([value])[0]

        self.run(state, on_node=keep)
        return values

    def _input_names(self, gm: fx.GraphModule) -> list[str]:
        """A pass may drop inputs, as Inductor's freezing does, or rename them."""
        names = [node.name for node in gm.graph.find_nodes(op="placeholder")]
        if all(name in self.inputs for name in names):
            return names
        if len(names) != len(self.inputs):
            raise CannotTell
        return list(self.inputs)

    def _label(self, name: str) -> str:
        return self.state.snapshot.by_name[name].model_name or name


def module_to_run(state: GraphState) -> fx.GraphModule:
    """In order, since a pass may leave the sorting to a later one."""
    gm = state.module()
    if any(inductor.is_lowering(node.target) for node in gm.graph.nodes):
        raise CannotTell
    matcher.stable_topological_sort(gm.graph)
    views_to_reshapes(gm.graph)
    return gm


class _Watching(fx.Interpreter):
    def __init__(self, gm: fx.GraphModule, on_node: OnNode) -> None:
        super().__init__(gm)
        self.extra_traceback, self._on_node = False, on_node

    def run_node(self, node: fx.Node) -> object:
        value = super().run_node(node)
        self._on_node(node, value)
        return value
