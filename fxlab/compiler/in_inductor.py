"""fxlab's pipeline as one pass of stock Inductor.

Inductor's later hooks see softmax, SiLU and the norms split into primitives, which the built-in patterns do not match.
So this pass takes Dynamo's graph, traces it to ATen ops itself, and leaves the rewritten ops in its place.
"""

import torch
from torch import fx

from fxlab.compiler.captured import CapturedGraph, Shared
from fxlab.compiler.settings import Settings
from fxlab.errors import UsageError, warn
from fxlab.graph._torch import dynamo, graphs, hooks, origin, pre_grad
from fxlab.graph.describe import Describer
from fxlab.graph.fused_ops import inline_references
from fxlab.graph.history import History
from fxlab.graph.nodes import module_of, written_bases
from fxlab.graph.state import GraphState
from fxlab.targets.aten import runnable


class InductorPass(pre_grad.CustomGraphPass):
    """What `Backend.inductor_pass` returns. It appends to `histories` what it does to each graph."""

    __name__ = "fxlab"

    def __init__(self, settings: Settings, histories: list[History]) -> None:
        if settings.freezes:
            raise UsageError("Inside Inductor, freezing is Inductor's own. Leave freeze out, and set its 'freezing'.")
        self._settings, self._histories = settings, histories

    def __deepcopy__(self, memo: object) -> "InductorPass":
        return self  # Inductor copies its settings

    def uuid(self) -> None:
        """Without one, Inductor runs this pass at every compile, so no cache can hold the work of other patterns."""

    def __call__(self, graph: fx.Graph) -> None:
        gm = module_of(graph)
        if not pre_grad.is_outermost(gm):
            return  # the body of a `cond` or a loop, which fxlab's own backend does not rewrite either
        inputs = [graphs.value_of(node) for node in graph.find_nodes(op="placeholder")]
        if _may_need_gradients(graph, inputs):
            return _leave("it may need gradients")
        dynamo.specialize_float_attributes(gm)
        with hooks.unobserved():
            aten = pre_grad.inference_graph(gm, self._settings.decompositions, inputs)
        if not pre_grad.has_same_signature(aten.graph, graph) or _returns_written_input(graph, aten.graph):
            return _leave("it takes tensor subclasses, or its inputs or results share memory that it writes")
        state = GraphState.of(aten.graph, Describer(origin.origin_of(gm, inputs)))
        captured = CapturedGraph(f"pre-grad graph {len(self._histories)}", state, Shared())
        replay = captured.replay(self._settings)
        pre_grad.add_guards(graphs.fake_mode_of(aten.graph), replay.assumptions)
        rewritten = replay.history.state.module()
        inline_references(rewritten.graph)
        pre_grad.replace_body(graph, runnable(rewritten))
        self._histories.append(replay.history)
        return None


def _may_need_gradients(graph: fx.Graph, inputs: list[object]) -> bool:
    results = [graphs.value_of(node) for node in graph.output_node().all_input_nodes]
    values = [*results, *inputs] if torch.is_grad_enabled() else [v for v in results if all(v is not i for i in inputs)]
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def _returns_written_input(captured: fx.Graph, aten: fx.Graph) -> bool:
    """The functional graph would return a copy, where the model returns the input itself or a view of it."""
    pairs = zip(captured.find_nodes(op="placeholder"), aten.find_nodes(op="placeholder"), strict=True)
    bases = written_bases(aten)
    written = graphs.storages_in([graphs.value_of(own) for own, twin in pairs if twin in bases])
    return bool(written & graphs.storages_in(list(map(graphs.value_of, captured.output_node().all_input_nodes))))


def _leave(reason: str) -> None:
    warn(f"fxlab's pass left a graph as it was, as {reason}. Use fxlab.backend(target='inductor') for such graphs.")
