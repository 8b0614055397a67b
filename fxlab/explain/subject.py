"""The graphs in which patterns are searched for: a recorded state, that state lowered to ATen, or several joined.

Joining finds the sites that a graph break, or a backend's split, has cut in two.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab.check.samples import real_values
from fxlab.errors import log
from fxlab.explain.aligner import is_call
from fxlab.explain.layers import EqualLayers
from fxlab.graph import ops
from fxlab.graph._torch import graphs, matcher
from fxlab.graph._torch.origin import Origin
from fxlab.graph.history import GraphState
from fxlab.graph.nodes import NEEDS_GRADIENT, arguments, module_of, tensor_of, tensors_of
from fxlab.graph.region import Values
from fxlab.trace.records import Node

MOST_STEPS = 24  # ops that lie further back count as this far
_LEVELS = {"aten": "aten", "prims": "aten", "torch": "torch", "Tensor": "torch", "operator": "torch"}
PRIME = "′"  # a node of an earlier graph has one for each graph that it lies back
MOST_JOINED = 6


class Subject:
    """A private graph that is only read, without the layers that equal others. Trials run on further copies."""

    is_joined = False

    def __init__(
        self, label: str, state: GraphState, layers: EqualLayers, lowered_from: GraphState | None = None
    ) -> None:
        self.label, self.state, self.layers, self.lowered_from = label, state, layers, lowered_from

    def copy(self) -> fx.Graph:
        return self.state.module(self._stand_ins).graph  # which keeps its owner alive

    @cached_property
    def _stand_ins(self) -> dict[str, str]:
        return {} if self.lowered_from else self.layers.stand_ins(self.state)  # it was lowered without those layers

    @cached_property
    def graph(self) -> fx.Graph:
        return self.copy()

    @cached_property
    def nodes(self) -> dict[str, fx.Node]:
        return {node.name: node for node in self.graph.nodes}

    @cached_property
    def fake_mode(self) -> graphs.FakeTensorMode | None:
        return graphs.fake_mode_of(self.graph)

    @cached_property
    def calls(self) -> dict[object, list[fx.Node]]:
        by_target: dict[object, list[fx.Node]] = {}
        for node in filter(is_call, self.nodes.values()):
            by_target.setdefault(matcher.extract_target(node), []).append(node)
        return by_target

    @cached_property
    def steps_back(self) -> dict[fx.Node, dict[object, int]]:
        """For a node and an op behind it: how few computing ops lead there. Empty if the graph is out of order."""
        known: dict[fx.Node, dict[object, int]] = {}
        for node in filter(is_call, self.nodes.values()):
            own = 0 if ops.is_view_or_cast(node.target) else 1
            steps: dict[object, int] = {}
            for used in filter(is_call, node.all_input_nodes):
                if used not in known:
                    return {}
                for target, count in known[used].items():
                    if count + own < steps.get(target, MOST_STEPS):
                        steps[target] = count + own
            known[node] = steps | {matcher.extract_target(node): 0}
        return known

    def real_values(self, nodes: Sequence[fx.Node]) -> Values:
        """What these nodes of a copy held in the model's call, if that can still be had."""
        if self.is_joined or self.lowered_from:
            return {}
        whole = {node.name: node for node in self.state.module().graph.nodes}
        own = [whole.get(node.name) for node in nodes]
        found = real_values(self.state.describer.origin, list(filter(None, own))) if all(own) else {}
        return dict(zip(nodes, found.values(), strict=False))

    @cached_property
    def bridges(self) -> dict[fx.Node, list[fx.Node]]:
        """For an input of a joined graph, the values of its earlier parts that it may be."""
        return {}

    @cached_property
    def level(self) -> str:
        calls = [node.target for node in self.state.snapshot.nodes if node.kind in ("compute", "view")]
        spaces = (target.partition(".")[0] for target in calls if "." in target and target != "operator.getitem")
        levels = Counter(_LEVELS[space] for space in spaces if space in _LEVELS)
        return levels.most_common(1)[0][0] if levels else ""

    @cached_property
    def stems(self) -> set[str]:
        labels = {node.label for node in self.state.snapshot.nodes if node.op.startswith("call")}
        return {ops.stem(label.rpartition(".")[2]) for label in labels}  # a custom op's has its namespace

    def part_of(self, node: fx.Node) -> Subject:
        return self

    def record(self, node: fx.Node) -> Node:
        return self.state.snapshot.by_name.get(node.name) or self.state.describer(node)

    @cached_property
    def lowered(self) -> list[Subject]:
        """This torch-level graph as ATen ops, with Inductor's decompositions and with none, if it can be traced."""
        tables = (dict(matcher.select_decomp_table()), None)
        return list(filter(None, (self._traced(lambda f, args, t=table: make_fx(f, t)(*args)) for table in tables)))

    @cached_property
    def as_calls(self) -> Subject | None:
        """This torch-level graph with one ATen op for each of its calls."""
        return self._traced(trace_calls)

    def _traced(self, trace: Callable[..., fx.GraphModule]) -> Subject | None:
        gm = module_of(self.copy())
        inputs = gm.graph.find_nodes(op="placeholder")
        try:
            with graphs.faking(graphs.fake_mode_of(gm.graph)), fx.traceback.preserve_node_meta():
                aten = trace(lambda *args: fx.Interpreter(gm).run(*args), [graphs.value_of(node) for node in inputs])
        except Exception:
            log.debug("%s cannot be lowered to ATen ops", self.label, exc_info=True)
            return None
        in_training = any(tensor.requires_grad for tensor in tensors_of(*(n for n in gm.graph.nodes if n.args)))
        for old, new in zip(inputs, aten.graph.find_nodes(op="placeholder"), strict=True):
            graphs.rename(new, old.name)  # by which it has its name in the model
            new.meta[NEEDS_GRADIENT] = in_training and trace is trace_calls  # so that gradients are compared too
        return Subject(self.label, GraphState.of(aten.graph, self.state.describer), self.layers, self.state)


def trace_calls(function: Callable[..., object], args: Sequence[object], **_: object) -> fx.GraphModule:
    """Trace ahead of the dispatcher, which would take a composite op such as `linear` apart. No-ops are left out."""
    gm = make_fx(function, pre_dispatch=True)(*args)
    for node in list(gm.graph.nodes):
        is_idle = ops.stem(node.target) == "dropout" and not arguments(node)["train"]
        if is_idle or (ops.stem(node.target) in ops.CASTS and tensor_of(node).dtype == tensor_of(node.args[0]).dtype):
            node.replace_all_uses_with(node.args[0])
        elif ops.stem(node.target) == "gelu":  # the matcher would ignore the keyword, and take one GELU for the other
            node.kwargs = {"approximate": arguments(node)["approximate"]}
    gm.graph.eliminate_dead_code()
    return gm


class JoinedSubject(Subject):
    """The graphs that Dynamo captured during one call."""

    is_joined = True

    def __init__(self, parts: Sequence[Subject], sources: Mapping[str, str] = {}) -> None:
        self._sources = sources  # for some inputs, the node of an earlier graph that their users read instead
        super().__init__(parts[-1].label, parts[-1].state, EqualLayers({}, {}))
        self._parts = {PRIME * (len(parts) - 1 - index): part for index, part in enumerate(parts)}

    def copy(self) -> fx.Graph:
        graph, attributes = fx.Graph(), dict[str, object]()
        for primes, part in self._parts.items():
            attributes |= part.state.attributes()
            copies = part.state.copy_into(graph)
            if primes:
                for node in copies:
                    graphs.rename(node, node.name + primes)
                graph.erase_node(graph.output_node())
        nodes = {node.name: node for node in graph.nodes}
        for name, source in self._sources.items():
            nodes[name].replace_all_uses_with(nodes[source])
        mode = graphs.new_fake_mode()  # each capture has one of its own, and they do not mix
        for node in graph.nodes:
            if isinstance(value := graphs.value_of(node), graphs.FakeTensor):
                node.meta["val"] = graphs.fake_like(value, mode)
        graphs.lazy_module(attributes, graph)
        return graph

    @cached_property
    def bridges(self) -> dict[fx.Node, list[fx.Node]]:
        """For each input, the values of earlier graphs that it can be. Python stands between the graphs."""
        bridges, earlier = {}, list[_Earlier]()
        for primes, part in self._parts.items():
            origin = part.state.describer.origin
            weights = {origin.inputs[position] for position in origin.weights}
            for node in part.state.snapshot.nodes if earlier else ():
                if node.kind == "input" and node.dtype:
                    sources = _sources(node, origin, node.model_name in weights, earlier)
                    bridges[self.nodes[node.name + primes]] = [self.nodes[name] for name in sources]
            earlier.append(_Earlier(primes, part))
        return bridges

    def welded(self, sources: Mapping[str, str]) -> Subject:
        return type(self)(list(self._parts.values()), sources)

    def part_of(self, node: fx.Node) -> Subject:
        return self._parts[PRIME * node.name.count(PRIME)]

    def record(self, node: fx.Node) -> Node:
        primes = PRIME * node.name.count(PRIME)
        record = self._parts[primes].state.snapshot.by_name.get(node.name.rstrip(PRIME))
        if record is None:
            return self.state.describer(node)
        return record._replace(name=node.name, inputs=tuple(name + primes for name in record.inputs))


class _Earlier:
    """The inputs and results of an earlier graph, either of which a later graph may take as an input."""

    def __init__(self, primes: str, subject: Subject) -> None:
        snapshot, origin = subject.state.snapshot, subject.state.describer.origin
        self.primes, self.function = primes, origin.function
        self.inputs = [n for n in snapshot.nodes if n.kind == "input" and not n.model_name.startswith("___stack")]
        self.results = [snapshot.by_name[name] for name in snapshot.nodes[-1].inputs]
        self.assigned: dict[str, Node] = {}  # the results, by the variables that hold them
        if len(self.results) >= len(origin.outputs):  # under autograd, saved values follow
            for name, node in zip(origin.outputs, self.results, strict=False):
                self.assigned |= dict.fromkeys((name, re.sub(r"_\d+$", "", name)), node)

    def fitting(self, candidates: Iterable[Node], node: Node) -> list[str]:
        return [old.name + self.primes for old in candidates if _fits(old, node)]


def _sources(node: Node, origin: Origin, is_weight: bool, earlier: list[_Earlier]) -> list[str]:
    named, unnamed = list[str](), list[str]()
    for old in reversed(earlier):
        resumed = old.function == origin.function
        if resumed and not origin.resumes:  # an earlier call's, compiled for other inputs
            break
        if resumed and node.model_name in old.assigned:
            return named + old.fitting([old.assigned[node.model_name]], node)
        if resumed or is_weight:
            named += old.fitting((given for given in old.inputs if given.model_name == node.model_name), node)
        held = {old.assigned[name] for name in old.assigned.keys() & origin.variables} if resumed else set()
        unnamed += old.fitting((result for result in old.results if result not in held), node)
    # A name says which value it is. For a temporary, or another function's argument, only the type is left to go by.
    return named if named or is_weight else unnamed


def _fits(old: Node, new: Node) -> bool:
    """Each graph has symbols of its own, so a symbolic size is compared through the example's bytes."""
    if old.shape is None or new.shape is None or (old.dtype, len(old.shape)) != (new.dtype, len(new.shape)):
        return False
    sizes = zip(old.shape, new.shape, strict=True)
    return old.nbytes == new.nbytes and all(a == b or str in (type(a), type(b)) for a, b in sizes)


class CutSubject(JoinedSubject):
    """The pieces into which a backend cut one graph, with `split_module` or the like."""

    @cached_property
    def bridges(self) -> dict[fx.Node, list[fx.Node]]:
        """Splitting leaves one fake tensor on both sides of a cut. Where the pieces were traced anew, types tell."""
        bridges: dict[fx.Node, list[fx.Node]] = {}
        earlier: list[tuple[fx.Node, object]] = []  # results and inputs, with their values before the join
        for primes, part in self._parts.items():
            inputs = [node for node in part.graph.find_nodes(op="placeholder") if part.record(node).dtype]
            shares_values = any(old_value is graphs.value_of(node) for _, old_value in earlier for node in inputs)
            for node in inputs:
                record, value = part.record(node), graphs.value_of(node)
                same = [old for old, old_value in earlier if old_value is value]
                alike = [old for old, _ in earlier if self.record(old).type == record.type]
                if sources := same if shares_values else alike:
                    bridges[self.nodes[node.name + primes]] = sources[::-1]
            earlier += [(self.nodes[node.name + primes], graphs.value_of(node)) for node in (*inputs, *_results(part))]
        return bridges


def is_next_piece(pieces: list[Subject], subject: Subject) -> bool:
    """Whether a graph is another piece of the graph that `pieces` come from, and no later state of one of them."""
    if any(word in part.label for part in (pieces[-1], subject) for word in ("backward", "subgraph")):
        return False
    inputs = _input_ids(subject)
    if any(id(graphs.value_of(node)) in inputs for piece in pieces for node in _results(piece)):
        return True
    origin, last = subject.state.describer.origin, pieces[-1].state.describer.origin
    is_same_capture = bool(origin.function) and (origin.cut_from or origin) is (last.cut_from or last)
    return is_same_capture and not inputs <= _input_ids(pieces[-1])


def _input_ids(subject: Subject) -> set[int]:
    """The identities of the fake tensors that go in. Copies and pieces of a graph keep them."""
    values = map(graphs.value_of, subject.graph.find_nodes(op="placeholder"))
    return {id(value) for value in values if isinstance(value, graphs.FakeTensor)}


def _results(subject: Subject) -> list[fx.Node]:
    return [node for node in subject.graph.output_node().all_input_nodes if node.op != "placeholder"]
