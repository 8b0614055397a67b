"""Deciding which nodes go in which engine, and why the others stay in torch.

Each op gets a stage: even ones run in torch, odd ones in an engine, and no op comes before its inputs. So no
partition can depend on itself, and branches that run side by side share their engines.

torch's CapabilityBasedPartitioner makes as many engines, but it sees only data edges: it moves ops across an in-place
write, and the result is wrong. It also takes seconds on a deep model, at each toggle (benchmarks/partitioner.py).
"""

import itertools
import operator
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import fx

from fxlab.errors import RunError
from fxlab.graph import nodes
from fxlab.graph._torch import graphs, shapes
from fxlab.graph.describe import target_text
from fxlab.graph.nodes import NOTE, PARTITION, calls, tensors_of, val
from fxlab.targets.engines.cache import EngineCache, key_of
from fxlab.targets.engines.exact import exporter_fault
from fxlab.targets.engines.export import export, one_line
from fxlab.targets.engines.interface import Adapter
from fxlab.targets.engines.part import Part, Sizes, device_of, dim_with

_EXPORTED_NAMESPACES = ("aten", "prims", "fxlab", "torchvision")
# The exporter fills in the further results of these with stand-ins, or gives them another meaning.
_FIRST_RESULT_ONLY = ("scaled_dot_product", "batch_norm", "group_norm", "layer_norm", "embedding_bag", "max_pool")
_VERDICTS_KEPT = 4096
EMPTY = "a tensor here is empty, and ONNX gives a size of 0 other meanings"


def owner(node: fx.Node) -> fx.Node:
    """A `getitem` goes wherever the op goes whose result it picks."""
    while calls(node, operator.getitem) and nodes.node_arg(node).op == "call_function":
        node = nodes.node_arg(node)
    return node


def with_items(node: fx.Node) -> list[fx.Node]:
    return [node, *(item for user in node.users if calls(user, operator.getitem) for item in with_items(user))]


class Support:
    """Asks the exporter and the engine about each op, once for each combination of arguments and shapes."""

    def __init__(self, engine: Adapter, forced: Collection[str], cache: EngineCache) -> None:
        self._engine, self._forced, self._cache = engine, forced, cache
        self._verdicts: dict[str, dict[str, str]] = {}

    def reasons(self, graph: fx.Graph) -> dict[fx.Node, str]:
        """For each op, other than sizes and `getitem`: why it stays in torch, or nothing if it need not."""
        sizes, device, tied = Sizes(graph), device_of(graph), _tied_to_memory(graph)
        fingerprint = "" if self._engine.cannot_build() else self._engine.fingerprint(str(device))
        key = key_of("verdicts", self._engine.name, fingerprint, device.type)
        # With these on disk, a later process that also finds its engines there never loads the exporter.
        if key not in self._verdicts:
            entry = self._cache.read(key) if fingerprint else None
            self._verdicts[key] = entry[0] if entry else {}
        verdicts, reasons = self._verdicts[key], {}
        known = len(verdicts)
        for node in graph.nodes:
            if node.op.startswith("call") and owner(node) is node and not sizes.is_size(node):
                reason = self._by_kind(node) or tied.get(node) or self._by_values(node, sizes, device)
                reasons[node] = reason or self._by_trial(node, sizes, verdicts)
        if fingerprint and len(verdicts) > known:
            self._cache.write(key, dict(list(verdicts.items())[-_VERDICTS_KEPT:]))
        return reasons

    def _by_kind(self, node: fx.Node) -> str:
        name = target_text(node.target)
        if name in self._forced or name.rpartition(".")[0] in self._forced:
            return "forced to stay in torch by keep_in_torch"
        if nodes.written_by(node):
            return "it writes to a tensor, and an engine only returns new ones"
        if not isinstance(node.target, graphs.OpOverload) or node.target.namespace not in _EXPORTED_NAMESPACES:
            return f"no ONNX form: the exporter has none for {name}"
        if graphs.is_random(node.target) and nodes.arguments(node).get("dropout_p") != 0:
            return "it draws random numbers, and an engine would not follow torch's seed"
        if node.target in nodes.READ_STRIDES:
            return "it reads memory as torch lays it out"
        if fault := exporter_fault(node):
            return f"no ONNX form: the exporter {fault}"
        further = [item for item in with_items(node)[1:] if item.args[1] and item.users]
        if further and node.target.namespace == "aten" and any(word in name for word in _FIRST_RESULT_ONLY):
            return "no ONNX form: only its first result has one, and another is used"
        return ""

    def _by_values(self, node: fx.Node, sizes: Sizes, device: torch.device) -> str:
        near = [node, *node.all_input_nodes]
        if not sizes.knows(*near):
            return "a size or number here depends on the data, and an engine's outputs are allocated before it runs"
        if not tensors_of(node):
            return "its result is not a tensor"
        picked = [item for item in with_items(node)[1:] if item.users] or [node]
        for tensor in tensors_of(*picked, *node.all_input_nodes):
            dtype, dtypes = str(tensor.dtype).removeprefix("torch."), self._engine.dtypes
            if tensor.is_complex() or tensor.layout != torch.strided:
                return "no ONNX form: a tensor here is complex or sparse"
            if dtypes is not None and dtype not in dtypes:
                return f"{self._engine.name} has no {dtype}"
            if tensor.dtype == torch.float64:
                return "it is float64, and the ONNX exporter rounds Python numbers to float32"
            if shapes.same_size(tensor.numel(), 0):
                return EMPTY
            if tensor.device != device:
                return f"a tensor here is on {tensor.device}, and the rest of the graph on {device}"
        return ""

    def _by_trial(self, node: fx.Node, sizes: Sizes, verdicts: dict[str, str]) -> str:
        part = Part(with_items(node), sizes, embed_constants=False)
        part.outputs = [item for item in part.nodes if nodes.is_tensor(item) and item.users] or part.nodes[-1:]
        for size in part.arithmetic:
            if part.is_read(size) and not sizes.is_size(size) and not _is_size_of_input(size):
                return "it takes a Python number that changes between calls"
        key = key_of(part.text())[:32]
        if key not in verdicts:
            try:
                model = export(part).onnx
            except RunError as error:
                verdicts[key] = one_line(str(error))
            else:
                message = self._engine.rejects(model)
                verdicts[key] = one_line(f"{self._engine.name} rejects it: {message}") if message else ""
        return verdicts[key]


def _is_size_of_input(node: fx.Node) -> bool:
    inputs = list(filter(nodes.is_tensor, node.graph.find_nodes(op="placeholder")))
    return isinstance(val(node), int) or (isinstance(val(node), torch.SymInt) and bool(dim_with(val(node), inputs)))


def _tied_to_memory(graph: fx.Graph) -> dict[fx.Node, str]:
    """The views that must stay views. From an engine they would come as copies."""
    written, returned = nodes.written_bases(graph), graph.output_node().all_input_nodes
    sharers = Counter(map(nodes.base_of, returned))
    tied = {}
    for node in graph.nodes:
        if node.op != "call_function" or not nodes.is_alias(node):
            continue
        base, users = nodes.base_of(node), [user for alias in nodes.aliases_from(node) for user in alias.users]
        if base in written:
            tied[node] = "it is a view of a tensor that is written to"
        elif any(user.op == "output" for user in users) and (base.op == "placeholder" or sharers[base] > 1):
            tied[node] = "it is a returned view, which must share memory with an input or another output"
        elif any(user.target in nodes.READ_STRIDES for user in users):
            tied[node] = "it is a view whose strides a later op reads"
    return tied


class Block(NamedTuple):
    """Nodes that run together, each with the reason why it stays in torch, if it does."""

    in_engine: bool
    nodes: dict[fx.Node, str]


def plan(graph: fx.Graph, reasons: dict[fx.Node, str], weights: Collection[int], least: int) -> list[Block]:
    """The blocks, in the order in which they run. An engine gets no block of fewer than `least` ops."""
    stages = _Stages(graph, reasons, weights)
    for stage in range(1, stages.last + 1, 2):
        if len(stages.ops_in(stage)) < least:
            stages.sink(stages.ops_in(stage))  # they may fit in a later engine
            small = stages.ops_in(stage)
            count = "1 op" if len(small) == 1 else f"{len(small)} ops"
            reason = f"block too small: {count}, and min_block_size is {least}"
            stages.reasons |= dict.fromkeys(small, reason)
    stages.sink([node for node in stages.of if node not in reasons])
    in_engine = {stage for op, stage in stages.of.items() if stages.reasons.get(op) == ""}
    calls = sorted((n for n in graph.nodes if n.op.startswith("call")), key=lambda node: stages.of[owner(node)])

    def engine_stage(node: fx.Node) -> int | None:
        stage = stages.of[owner(node)]
        return stage if stage in in_engine else None

    runs = itertools.groupby(calls, engine_stage)
    return [Block(stage is not None, {n: stages.reasons.get(owner(n), "") for n in run}) for stage, run in runs]


class _Stages:
    """`of` has each op's stage: as early as its inputs allow, or as late as its users do if it needs no data."""

    def __init__(self, graph: fx.Graph, reasons: dict[fx.Node, str], weights: Collection[int]) -> None:
        self.reasons, self.of, self._latest = dict(reasons), dict[fx.Node, int](), dict[fx.Node, int]()
        self._leave_idle_views()
        self.last = self._place_early(graph)
        self.sink(self._independent_of_data(graph, weights))

    def ops_in(self, stage: int) -> list[fx.Node]:
        return [op for op in self.reasons if self.of[op] == stage]

    def _leave_idle_views(self) -> None:
        for op in reversed(self.reasons):
            of_input = nodes.is_alias(op) and nodes.base_of(op).op != "call_function"
            if of_input and not self.reasons[op] and all(self.reasons.get(user) for user in _users(op)):
                self.reasons[op] = "it is a view of an input, which only ops in torch read"

    def _place_early(self, graph: fx.Graph) -> int:
        last = last_write = last_effect = 0
        for op in graph.nodes:
            if not op.op.startswith("call") or owner(op) is not op:
                continue
            stage = max([last_write, *(self.of.get(owner(used), 0) for used in op.all_input_nodes)])
            if self.reasons.get(op):
                # Nothing moves across a write, and random ops, collectives and custom ops keep their order.
                writes = bool(nodes.written_by(op)) or not isinstance(op.target, graphs.OpOverload)
                if writes:
                    stage = last
                elif not nodes.is_pure(op):
                    stage = max(stage, last_effect)
                stage += stage % 2  # up to the next stage in torch
                if not nodes.is_pure(op):
                    last_effect = stage
                if writes:
                    last_write = stage
                    self._latest = dict.fromkeys(self.of, stage) | self._latest
            elif op in self.reasons:
                stage += 1 - stage % 2  # up to the next stage in an engine
            self.of[op], last = stage, max(last, stage)
        return last

    def _independent_of_data(self, graph: fx.Graph, weights: Collection[int]) -> list[fx.Node]:
        """Placed early, the transposed weights of every layer would be outputs of the first engine."""
        inputs = graph.find_nodes(op="placeholder")
        free = {inputs[at] for at in weights} | {n for n in graph.nodes if n.op == "get_attr"}
        free |= {node for node in inputs if not nodes.is_tensor(node)}
        for op in self.of:
            is_view_or_cast = nodes.is_alias(op) or nodes.is_cast(op)
            of_input = is_view_or_cast and nodes.base_of(nodes.node_arg(op)).op == "placeholder"
            if op not in self.reasons or of_input or all(owner(used) in free for used in op.all_input_nodes):
                free.add(op)
        return [op for op in self.of if op in free and not self.reasons.get(op)]

    def sink(self, ops: list[fx.Node]) -> None:
        """Move engine ops and sizes as late as their users allow."""
        for op in reversed(ops):
            stage = min([self._latest.get(op, self.last), *(self.of.get(user, self.last) for user in _users(op))])
            self.of[op] = stage - (1 - stage % 2) if op in self.reasons else stage


def _users(op: fx.Node) -> list[fx.Node]:
    own = with_items(op)
    return [user for item in own for user in item.users if user not in own]


def mark(gm: fx.GraphModule, blocks: list[Block], engine: str) -> None:
    """Put the nodes in the order of their blocks, marked. They are new nodes: earlier states share the old ones."""
    old, graph, copies = gm.graph, fx.Graph(), dict[fx.Node, fx.Node]()
    sizes, counts = Sizes(old), {True: itertools.count(), False: itertools.count()}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:  # a constant comes just ahead of its first user
            copies[node] = graph.node_copy(node, copy)
            graphs.rename(copies[node], node.name)
        return copies[node]

    for node in old.find_nodes(op="placeholder"):
        copy(node)
    for block in blocks:
        name = f"{engine if block.in_engine else 'torch'}_{next(counts[block.in_engine])}"
        for node, reason in block.nodes.items():
            if not reason and sizes.is_size(node):
                reason = "it computes a size"
            copy(node).meta.update({PARTITION: name, NOTE: engine if block.in_engine else reason})
    copy(old.output_node())
    graphs.reserve_names(graph, graphs.names_in_use(old))
    gm.graph = graph
