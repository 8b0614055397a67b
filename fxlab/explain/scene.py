"""Graphs to search: a recorded state, two states joined across a graph break, or a state lowered to ATen."""

from __future__ import annotations

import re
from collections import Counter
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab._torch import graphs, matcher
from fxlab.explain import ops
from fxlab.explain.align import Aligner, is_call
from fxlab.observe.state import GraphState
from fxlab.trace.records import Node

EARLIER = "′"  # marks the nodes of the earlier of two joined graphs


class Scene:
    """A private graph that is only read. Trials run on further copies."""

    def __init__(self, label: str, state: GraphState, earlier: Scene | None = None) -> None:
        self.label, self.state, self.earlier = label, state, earlier

    def copy(self) -> dict[str, fx.Node]:
        """A fresh graph, by node name."""
        graph, attributes = fx.Graph(), self.state.attributes()
        if self.earlier:
            attributes |= self.earlier.state.attributes()
            for node in self.earlier.state.copy_into(graph):
                graphs.rename(node, node.name + EARLIER)
            graph.erase_node(graph.output_node())
        self.state.copy_into(graph)
        if self.earlier:  # each capture has a fake mode of its own, and they do not mix
            mode = graphs.new_fake_mode()
            for node in graph.nodes:
                if isinstance(value := graphs.value_of(node), graphs.FakeTensor):
                    node.meta["val"] = graphs.fake_like(value, mode)
        graphs.lazy_module(attributes, graph)  # the graph keeps its owner alive
        return {node.name: node for node in graph.nodes}

    @cached_property
    def nodes(self) -> dict[str, fx.Node]:
        return self.copy()

    @cached_property
    def fake_mode(self) -> Any:
        return graphs.fake_mode_of(next(iter(self.nodes.values())).graph)

    @cached_property
    def calls(self) -> dict[Any, list[fx.Node]]:
        by_target: dict[Any, list[fx.Node]] = {}
        for node in filter(is_call, self.nodes.values()):
            by_target.setdefault(matcher.extract_target(node), []).append(node)
        return by_target

    @cached_property
    def aligner(self) -> Aligner:
        return Aligner(self.bridges)

    def forget_alignments(self) -> None:
        vars(self).pop("aligner", None)

    @cached_property
    def bridges(self) -> dict[fx.Node, list[fx.Node]]:
        """For each input, the values of the earlier graph that it can be. Python stands between the two graphs."""
        if self.earlier is None:
            return {}
        before, origin = self.earlier.state.snapshot, self.earlier.state.describer.origin
        results = [before.by_name[name] for name in before.nodes[-1].inputs]
        variables = {node.note: node for node in before.nodes if node.kind == "input"}
        if len(results) >= len(origin.outputs):  # under autograd, saved values follow
            for name, node in zip(origin.outputs, results, strict=False):
                variables |= dict.fromkeys((name, re.sub(r"_\d+$", "", name)), node)
        inputs = [node for node in self.state.snapshot.nodes if node.kind == "input" and node.dtype]
        named = {variables[name] for name in variables.keys() & self.state.describer.origin.variables}
        # A variable's name says which value it is. For a temporary, only the type is left to go by.
        unnamed = [node for node in results if node not in named]
        sources = {node: [variables[node.note]] if node.note in variables else unnamed for node in inputs}
        return {
            self.nodes[node.name]: [self.nodes[old.name + EARLIER] for old in olds if old.type == node.type]
            for node, olds in sources.items()
        }

    @cached_property
    def level(self) -> str:
        calls = [node.target for node in self.state.snapshot.nodes if node.kind in ("compute", "view")]
        levels = Counter("aten" if t.startswith(("aten.", "prims.")) else "torch" for t in calls if _has_level(t))
        return levels.most_common(1)[0][0] if levels else ""

    @cached_property
    def stems(self) -> set[str]:
        return {ops.stem(node.label) for node in self.state.snapshot.nodes if node.op.startswith("call")}

    def record(self, node: fx.Node) -> Node:
        if self.earlier and node.name.endswith(EARLIER):
            record = self.earlier.state.snapshot.by_name[node.name.removesuffix(EARLIER)]
            return record._replace(name=node.name, inputs=tuple(name + EARLIER for name in record.inputs))
        return self.state.snapshot.by_name.get(node.name) or self.state.describer(node)

    def place(self, node: fx.Node) -> tuple[str, str]:
        """The graph and the name under which the trace has this node."""
        if self.earlier and node.name.endswith(EARLIER):
            return self.earlier.label, node.name.removesuffix(EARLIER)
        return self.label, node.name

    def lowered(self, decompositions: dict[Any, Any]) -> Scene | None:
        """This torch-level graph as ATen ops, or None if it cannot be traced."""
        gm = self.state.module()
        inputs = [graphs.value_of(node) for node in gm.graph.find_nodes(op="placeholder")]

        def run(*args: Any) -> Any:
            with fx.traceback.preserve_node_meta():
                return fx.Interpreter(gm).run(*args)

        try:
            with graphs.faking(graphs.fake_mode_of(gm.graph)), torch.no_grad():
                aten = make_fx(run, decompositions)(*inputs)
        except Exception:
            return None
        return Scene(self.label, GraphState.of(aten.graph, self.state.describer))


def _has_level(target: str) -> bool:
    return target.startswith(("aten.", "prims.", "torch.", "Tensor.", "operator.")) and target != "operator.getitem"
