"""The `torch.compile` backend under fxlab's pipeline. It keeps each ATen graph, and compiles nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxlab.compiler.captured import CapturedGraph, Shared
from fxlab.compiler.settings import Settings
from fxlab.compiler.training import Training, forward_of, signature_of, warn_of_late_fusion
from fxlab.graph._torch import autograd, distributed, dynamo, graphs, origin
from fxlab.graph.describe import Describer
from fxlab.graph.history import GraphState, History, Moment
from fxlab.patterns.tracing import Decompositions
from fxlab.trace.records import CAPTURE


class Capturer:
    """Each call of the model has `shared.runner` run its graphs. `on_capture` hears of each new graph."""

    __name__ = "fxlab"

    def __init__(
        self, decompositions: Decompositions, on_capture: Callable[[CapturedGraph], object] = lambda graph: None
    ) -> None:
        self.graphs: list[CapturedGraph] = []
        self.shown: list[CapturedGraph] = []  # those of a lab's example call
        self.training: dict[int, Training] = {}  # by capture, where fusing before autograd is possible
        self._decompositions, self._on_capture = decompositions, on_capture
        self._obstacles: dict[int, str] = {}  # why a capture is not fused before autograd; cleared once warned of
        self._captures, self.shared = 0, Shared()

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
        dynamo.specialize_float_attributes(gm)
        describer, capture = Describer(origin.origin_of(gm, example_inputs)), self._captures
        at_torch_level = [Moment(CAPTURE, GraphState.of(gm.graph, describer))]
        real_inputs, dynamo_graphs = list(example_inputs), [gm.graph]
        forward_passes: list[tuple[GraphState, tuple[object, ...]]] = []
        halves: list[CapturedGraph] = []
        gradients_off = autograd.leaves_gradients_off(gm.graph)

        def keep(half: autograd.Half, aten: fx.GraphModule) -> Callable[..., object]:
            distributed.note_group_sizes(aten.graph)
            state, whole = GraphState.of(aten.graph, describer), f"graph {capture}"
            label, part_of = self._labels_of_twin(state) or (f"{whole} {half}".strip(), whole if half else "")
            graph = CapturedGraph(label, state, self.shared, at_torch_level, capture, part_of)
            if not half:
                inputs = aten.graph.find_nodes(op="placeholder")
                positions = (*graph.weight_positions, *graph.written_positions)
                graph.note_weights({at: origin.input_value(inputs[at], real_inputs) for at in positions})
            if not forward_passes:
                self._on_capture(graph)
            self.graphs = [*(old for old in self.graphs if old.label != label), graph]
            self.shown = [graph if old.label == label else old for old in self.shown]
            halves.append(graph)
            return graph.for_aot_autograd(half)

        def on_joint(joint: fx.Graph, results: int) -> None:
            if any(map(distributed.group_name, joint.nodes)):
                return  # the patterns for collectives have no gradients, and need the norms beside them unfused
            outputs = len(graphs.pytree.tree_leaves(dynamo_graphs[0].output_node().args))
            obstacle = autograd.why_not_plain(joint, results, len(real_inputs), outputs)
            if obstacle or gradients_off:
                self._obstacles[capture] = obstacle or "it begins or ends under no_grad"
            else:
                forward = forward_of(joint, dynamo_graphs[0], outputs)
                forward_passes.append((GraphState.of(forward.graph, describer), signature_of(joint)))

        with autograd.backward_without_autocast():
            compiled = autograd.aot_backend(keep, self._decompositions, on_joint)(gm, example_inputs)
        real_inputs.clear()  # the backward compiler outlives this call
        dynamo_graphs.clear()
        self._captures += 1
        if not forward_passes:
            return compiled
        (state, signature), captured = forward_passes[0], halves[0]
        forward = CapturedGraph(captured.label, state, self.shared, at_torch_level, capture, captured.part_of)
        training = self.training[capture] = Training(forward, signature)
        self._on_capture(captured)

        def run(*args: object) -> object:
            if fused := training.for_call(self.shared.runner.settings, args):
                with graphs.without_autocast():
                    return fused.run(*args)
            return compiled(*args)

        return run

    def in_use(self, captured: Sequence[CapturedGraph], settings: Settings) -> list[CapturedGraph]:
        """The graphs that run in place of these: in training, those that autograd made after fusing."""
        used: list[CapturedGraph] = []
        for graph in captured:
            if settings.rules and graph.capture in self._obstacles:
                warn_of_late_fusion(graph.part_of, self._obstacles.pop(graph.capture))
            training = self.training.get(graph.capture)
            fused = training and training.fused(settings)
            used += fused.graphs if fused else [graph]
        return list(dict.fromkeys(used))

    def history(self, graph: CapturedGraph, settings: Settings) -> History:
        """All that happened to a graph that is in use."""
        training, history = self.training.get(graph.capture), graph.history(settings)
        return training.history(settings, history) if training and graph.label == training.forward.label else history

    def _labels_of_twin(self, state: GraphState) -> tuple[str, str] | None:
        """After Dynamo's code was dropped, the same graph comes again. It takes its old place in the trace."""
        return next(((old.label, old.part_of) for old in self.shown if old.state.snapshot == state.snapshot), None)
