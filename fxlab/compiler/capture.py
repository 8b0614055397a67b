"""The `torch.compile` backend under fxlab's pipeline. It keeps each ATen graph, and compiles nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxlab._torch import dynamo
from fxlab._torch.origin import input_value, origin_of
from fxlab.compiler.captured import CapturedGraph
from fxlab.distributed.groups import note_group_sizes
from fxlab.evidence.history import Moment
from fxlab.graph.describe import Describer
from fxlab.graph.state import GraphState
from fxlab.patterns.user import Decompositions
from fxlab.trace.records import CAPTURE

RunGraph = Callable[[CapturedGraph, Sequence[Any]], Any]


class Capturer:
    """Each call of the model asks `way_to_run` how to run its graphs. `on_capture` hears of each new graph."""

    __name__ = "fxlab"

    def __init__(
        self,
        decompositions: Decompositions,
        way_to_run: Callable[[], RunGraph],
        on_capture: Callable[[CapturedGraph], object] = lambda graph: None,
    ) -> None:
        self.graphs: list[CapturedGraph] = []
        self.shown: list[CapturedGraph] = []  # those of a lab's example call
        self._decompositions, self._way_to_run, self._on_capture = decompositions, way_to_run, on_capture
        self._captures = 0

    def __call__(self, gm: fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
        dynamo.specialize_float_attributes(gm)
        describer, capture = Describer(origin_of(gm, example_inputs)), self._captures
        at_torch_level = [Moment(CAPTURE, GraphState.of(gm.graph, describer))]
        real_inputs = list(example_inputs)
        latest: list[RunGraph] = []  # the backward graph runs after the call has returned, and as its forward one did

        def compiler(part: str) -> Callable[..., Any]:
            def compile_graph(aten: fx.GraphModule, _: object) -> Callable[..., Any]:
                note_group_sizes(aten.graph)
                whole = f"graph {capture}"
                labels = self._labels_of_twin(GraphState.of(aten.graph, describer)) if self.shown else None
                label, part_of = labels or (f"{whole} {part}".strip(), whole if part else "")
                graph = CapturedGraph(label, aten, describer, at_torch_level, capture, part_of)
                if not part:
                    inputs = aten.graph.find_nodes(op="placeholder")
                    graph.note_weights({at: input_value(inputs[at], real_inputs) for at in graph.weight_positions})
                self._on_capture(graph)
                self._add(graph)

                def run(*args: object) -> object:
                    if part != "backward":
                        latest[:] = [self._way_to_run()]
                    return latest[0](graph, args)

                return dynamo.make_boxed_func(run)

            return compile_graph

        compiled = dynamo.aot_autograd(
            inference_compiler=compiler(""),
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            decompositions=dict(self._decompositions),
            keep_inference_input_mutations=True,
        )(gm, example_inputs)
        real_inputs.clear()  # the backward compiler outlives this call
        self._captures += 1
        return compiled

    def _labels_of_twin(self, state: GraphState) -> tuple[str, str] | None:
        """After Dynamo's code was dropped, the same graph comes again. It takes its old place in the trace."""
        return next(((old.label, old.part_of) for old in self.shown if old.state.snapshot == state.snapshot), None)

    def _add(self, graph: CapturedGraph) -> None:
        self.graphs = [*(old for old in self.graphs if old.label != graph.label), graph]
        self.shown = [graph if old.label == graph.label else old for old in self.shown]
