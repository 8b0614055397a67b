"""Running a recorded graph on real inputs, as some step left it, and finding the node at which its values depart."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlab.check.changes import Change, changes_between, counterparts_in
from fxlab.check.float64 import InFloat64
from fxlab.check.judge import Cotangents, Finding, Judge, Observed, copies_of, shared_memory, verdict_on
from fxlab.check.objects import walk
from fxlab.check.sandbox import Sandbox
from fxlab.errors import attempt, brief
from fxlab.graph import ops
from fxlab.graph._torch import dynamo, graphs, inductor, matcher
from fxlab.graph.history import GraphState
from fxlab.graph.nodes import NEEDS_GRADIENT
from fxlab.graph.region import Values
from fxlab.measure.base import Setup
from fxlab.patterns.attention import write_out_dropout
from fxlab.targets.aten import views_to_reshapes
from fxlab.trace.records import Node, Snapshot

OnNode = Callable[[fx.Node, Any], None]
_MOST_RIVALS = 3  # old values to try in the place of one new one


class CannotTell(Exception):
    """fxlab cannot run this graph, and that is no fault of the graph's."""


@dataclass(eq=False)
class Reference:
    """A graph that is taken to be right, and inputs on which to compare later states of it."""

    state: GraphState
    arguments: Sequence[object]
    sandbox: Sandbox
    setup: Setup
    compares_memory: bool = False  # only if the model's results differ in that: passes may rightly merge a graph's
    checks_fakes: bool = False  # only if the model raised: with a wrong fake kernel, the graph itself runs well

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
        return Judge(expected, lambda lean: self.run(self.state, InFloat64(lean)), peers=self.setup.peers)

    def problem_of(self, state: GraphState) -> Finding | None:
        """What is wrong with another state of the graph, if anything."""
        try:
            with graphs.CrossRefFakeMode(self._is_old_or_torchs) if self.checks_fakes else contextlib.nullcontext():
                found = self.run(state)
        except (CannotTell, torch.OutOfMemoryError):
            raise
        except NotImplementedError as error:  # an op that only the backend's own lowering can run
            raise CannotTell from error
        except Exception as error:
            self.setup.require_going_on("a rewritten graph", error)
            return Finding("the graph", False, math.nan, f"it raises {brief(error)}", raised=True)
        findings = self.judge.compare(found)
        if verdict_on(findings) is None:
            raise CannotTell
        return next((f._replace(problem=f"{f.value}: {f.problem}") for f in findings if f.ok is False), None)

    def _is_old_or_torchs(self, op: graphs.OpOverload) -> bool:
        return not ops.is_custom(op) or str(op) in self.state.snapshot.code

    def run(self, state: GraphState, mode: InFloat64 | None = None, on_node: OnNode | None = None) -> Observed:
        """The graph's results, and its inputs as it leaves them. Under a `mode`, all values are its exact ones."""
        gm = module_to_run(state)
        values = copies_of(self.inputs)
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

    def values_of(self, state: GraphState, nodes: Iterable[fx.Node]) -> Values:
        """Copies of what these nodes of `state` give, as a later op may write into it."""
        by_name, values = {node.name: node for node in nodes}, Values()

        def keep(node: fx.Node, value: object) -> None:
            if node.name in by_name:
                values[by_name[node.name]] = copies_of(value)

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


class NodeError(NamedTuple):
    node: Node
    error: float  # the largest, relative to the largest value
    wrong: bool


Compare = Callable[[str, torch.Tensor, str], NodeError]  # a new node's name and value, and the old node's name


def node_errors(reference: Reference, before: GraphState, after: GraphState, later: Reference) -> list[NodeError]:
    """For each node of `after` that has a counterpart in `before`, in order. `later` has the inputs of `after`."""
    old, new = module_to_run(before), module_to_run(after)
    counterparts = {node.name: was.name for node, was in counterparts_in(old.graph, new.graph).items()}
    if later is not reference:
        counterparts = _traced_from(before.snapshot, after.snapshot)

    @functools.cache
    def values(lean: int | None) -> dict[str, torch.Tensor]:
        kept: dict[str, torch.Tensor] = {}

        def keep(node: fx.Node, value: object) -> None:
            if node.op.startswith("call") and isinstance(value, torch.Tensor):
                with graphs.real_tensors():
                    kept[node.name] = value.to("cpu", copy=True)  # the device may have no room for all of them

        reference.run(before, None if lean is None else InFloat64(lean), keep)
        return kept

    def compare(name: str, value: torch.Tensor, counterpart: str) -> NodeError:
        expected = values(None)[counterpart]
        (finding,) = Judge({counterpart: expected}, values).compare({counterpart: value.cpu()})
        sizes = (expected if expected.is_complex() else expected.double()).abs().nan_to_num(0, 0, 0)
        scale = float(sizes.max()) if sizes.numel() else 0.0
        return NodeError(after.snapshot.by_name[name], finding.max_abs_error / (scale or 1), finding.ok is False)

    def note(node: fx.Node, value: object) -> None:
        counterpart = counterparts.get(node.name, "")
        if counterpart in expected and isinstance(value, torch.Tensor) and "empty" not in str(node.target):
            errors.append(compare(node.name, value, counterpart))

    expected, errors = values(None), list[NodeError]()
    with attempt("running the whole graph, which has still shown its values up to there"):
        later.run(after, on_node=note)
    first = next((at for at, error in enumerate(errors) if error.wrong), None)
    if first is not None and later is reference:
        for change in changes_between(old.graph, new.graph):
            if change.new.outputs[0].name == errors[first].node.name and len(change.new.nodes) > 1:
                errors[first:first] = _earlier(change, reference.values_of(before, change.old.inputs), compare)
                break
    return errors


def _earlier(change: Change, inputs: Values, compare: Compare) -> list[NodeError]:
    """A new node inside a site has no counterpart by name. It departs if an old value in its place puts all right."""
    (result,), (wanted,) = change.new.outputs, change.old.outputs

    def new_values(given: Values) -> Values:
        values = change.new_inputs(copies_of(inputs)) | given
        change.new.compute([result], values)
        return values

    with attempt("comparing the values inside the site"), graphs.real_tensors():
        change.old.compute([wanted], olds := copies_of(inputs))
        for node, value in new_values({}).items():
            if node is result or node not in change.new.nodes or not isinstance(value, torch.Tensor):
                continue
            alike = [was for was in change.old.nodes if _kind(olds[was]) == _kind(value)]
            rivals = sorted(((compare(node.name, value, was.name), was) for was in alike), key=lambda r: r[0].error)
            for error, was in rivals[:_MOST_RIVALS] if all(error.wrong for error, _ in rivals) else ():
                if not compare(result.name, new_values({node: olds[was]})[result], wanted.name).wrong:
                    return [error]
    return []


def _kind(value: object) -> object:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else None


def _traced_from(before: Snapshot, after: Snapshot) -> dict[str, str]:
    """Of the nodes that one op was split into, the last of its type has its value."""
    pairs = ((origin, node) for node in after.nodes for origin in node.origins if origin in before.by_name)
    last = {origin: node.name for origin, node in pairs if node.type == before.by_name[origin].type}
    return {name: origin for origin, name in last.items()}
