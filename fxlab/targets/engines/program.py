"""From a partitioned graph to a program: building or finding each partition's engine, and calling the parts in turn."""

import functools
import itertools
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import fx

from fxlab.errors import FxlabError, RunError, brief, warn
from fxlab.graph._torch import graphs, onnx, shapes
from fxlab.graph.nodes import PARTITION, is_tensor, tensors_of, val
from fxlab.progress import report
from fxlab.targets.aten import Aten, add_call
from fxlab.targets.base import Build, Program, notify, warn_and_note
from fxlab.targets.engines.builder import build_apart
from fxlab.targets.engines.cache import EngineCache, key_of
from fxlab.targets.engines.export import INPUT_NAME, OUTPUT_NAME, export, mentioned, one_line, untagged
from fxlab.targets.engines.interface import Adapter, Binding, Run, Spec
from fxlab.targets.engines.part import Part, Ranges, Sizes, Values, evaluate, symbols_in
from fxlab.targets.engines.partition import EMPTY
from fxlab.trace.cost import format_bytes
from fxlab.trace.records import Node, Snapshot, Step, engine_of, grouped


@dataclass(frozen=True)
class GraphFacts:
    """What the partitions of one graph share."""

    engine: Adapter
    cache: EngineCache
    timeout: float
    raise_on_failure: bool
    label: str
    device: str
    ranges: Ranges
    mark: Callable[[str], None]  # as that of `Build`
    notes: list[str] = field(default_factory=list)


class Built(NamedTuple):
    run: Run
    layers: list[str]
    summary: str
    assumptions: shapes.Assumptions = frozenset()


def build_program(gm: fx.GraphModule, build: Build, facts: GraphFacts) -> Program:
    """Each partition becomes a step `lower:<name>`, which leaves on its nodes' records what became of them."""
    sizes, snapshot, steps, listings = Sizes(gm.graph), build.snapshot, list[Step](), dict[str, str]()
    parts: list[tuple[str, Part, Run]] = []
    calls = [node for node in gm.graph.nodes if node.op.startswith("call") and not sizes.is_size(node)]
    for name, nodes in itertools.groupby(calls, lambda node: node.meta.get(PARTITION, "torch_0")):
        part, step, before = Part(list(nodes), sizes), f"lower:{name}", snapshot
        notify(build.observers, "before_pass", step, module := part.module())
        started, in_torch, built = time.perf_counter(), Aten().build(part.module(), build), None
        if engine_of(name) and part.outputs:
            lowered = Lowered(name, part, in_torch.run, facts)
            try:
                built = lowered.build(sizes.values(sizes.read(build.args)))
            except RunError as error:
                notify(build.observers, "pass_failed", step, module, error)
                snapshot = _left_in_torch(snapshot, name, f"build failed: {lowered.failed(error)}")
        parts.append((name, part, lowered if built else in_torch.run))
        if built:
            snapshot = _with_layers(snapshot, name, part, built)
            lines = [built.summary, *(untagged(layer, [node.name for node in part.nodes]) for layer in built.layers)]
            listings[f"{name}, {build.label}"] = "".join(f"// {line}\n" for line in lines)
        else:
            facts.notes.extend(in_torch.notes)
        steps.append(Step(build.label, "lower", step, before, snapshot, seconds=time.perf_counter() - started))
        notify(build.observers, "after_pass", step, module)
    forward, lacking = _wired(gm, sizes, parts), facts.engine.cannot_run(facts.device)

    def run(*args: object) -> Sequence[object]:
        if lacking:  # even if every part fell back: torch must not be timed under the engine's name
            engines = "1 engine was" if len(listings) == 1 else f"{len(listings)} engines were"
            raise RunError(f"{engines} built for {facts.label}, but none can run. {lacking}")
        return forward(sizes.read(args), *args)

    return Program(run, facts.notes, lambda args: dict(listings), steps, _note_share(snapshot, build, facts))


def _left_in_torch(snapshot: Snapshot, partition: str, note: str) -> Snapshot:
    def moved(node: Node) -> Node:
        return node._replace(partition=f"torch_for_{partition}", note=note)

    return Snapshot(tuple(moved(node) if node.partition == partition else node for node in snapshot.nodes))


def _with_layers(snapshot: Snapshot, partition: str, part: Part, built: Built) -> Snapshot:
    """Note on each node of the partition which kinds of layer it became."""
    kinds = grouped((node.name, layer.partition(":")[0]) for layer in built.layers for node in mentioned(layer, part))

    def noted(node: Node) -> Node:
        layers = " + ".join(dict.fromkeys(kinds.get(node.name, ()))) or "no layer of its own"
        return node._replace(note=f"{built.summary}: {layers}" if built.layers else built.summary)

    return Snapshot(tuple(noted(node) if node.partition == partition else node for node in snapshot.nodes))


def _note_share(snapshot: Snapshot, build: Build, facts: GraphFacts) -> tuple[int, int]:
    """How many ops run in an engine, and how many there are. The notes gain that, and the engine's caveats."""
    ops = [node for node in snapshot.nodes if node.kind in ("compute", "collective")]
    inside = sum(bool(engine_of(node.partition)) for node in ops)
    share = f"{inside} of {len(ops)} ops of {facts.label} ran in {facts.engine.name}"
    facts.notes.insert(0, f"{share}, the rest in PyTorch." if inside < len(ops) else f"{share}.")
    if inside and (caveat := facts.engine.caveat(facts.device)):
        facts.notes.append(caveat)
    inputs = zip((node for node in snapshot.nodes if node.op == "placeholder"), build.args, strict=True)
    if inside and any(isinstance(arg, torch.nn.Parameter) and snapshot.users.get(node.name) for node, arg in inputs):
        facts.notes.append("The weights are inputs of the engines. freeze=True lets an engine fuse and pack them.")
    return inside, len(ops)


def _tf32_settings() -> dict[str, bool]:
    """Without cuDNN, torch computes a convolution as a matmul."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    conv = cudnn.conv if cudnn.enabled else matmul  # type: ignore[attr-defined]
    return {"matmul": matmul.fp32_precision == "tf32", "conv": conv.fp32_precision == "tf32"}


class Lowered:
    """A partition as a function of the graph's sizes and its own inputs. Sizes that its engine lacks get another."""

    def __init__(self, name: str, part: Part, in_torch: Run, facts: GraphFacts) -> None:
        self._title, self._part, self._in_torch, self._facts = f"{name} of {facts.label}", part, in_torch, facts
        self._name, self._engine, self._run_at = name, facts.engine, functools.cache(self._make_run)
        self._symbols = sorted(symbols_in(*part.inputs, *part.nodes, *part.arithmetic), key=str)

    def __call__(self, sizes: tuple[int, ...], *args: torch.Tensor) -> Sequence[torch.Tensor]:
        self._facts.mark(self._name)
        results = self._run_at(sizes)(*args)
        self._facts.mark("")
        return results

    def build(self, now: Values) -> Built:
        """Raises a RunError that says why, if the build fails."""
        bounds = [self._facts.ranges[symbol] for symbol in self._symbols]
        fixed = self._engine.needs_ranges and all(least == most for least, most in bounds)
        self._first = self._find_or_build(now, fixed)
        return self._first

    def failed(self, error: RunError) -> str:
        """Raise or warn, as the settings say. Returns the reason."""
        reason = one_line(str(error)).rstrip(".")
        problem = f"{self._engine.name} cannot build {self._title}: {reason}."
        if self._facts.raise_on_failure:
            raise RunError(f"{problem} Leave the op at fault out with keep_in_torch.") from error
        warn_and_note(self._facts.notes, f"{problem} That part runs in PyTorch.")
        return reason

    def _find_or_build(self, now: Values, fixed: bool) -> Built:
        """If `fixed`, the engine is for the sizes `now` only."""
        facts, part, engine, spec = self._facts, self._part, self._engine, self._spec(now, fixed)
        fingerprint, tf32 = engine.fingerprint(facts.device), _tf32_settings()
        guards = onnx.known_facts(graphs.fake_mode_of(part.nodes[0].graph), self._symbols)
        sized = fixed or engine.needs_ranges
        shaped = (spec, [now[s] for s in self._symbols]) if sized else replace(spec, inputs=(), outputs=())
        key = key_of(part.text(), engine.name, fingerprint, fixed, shaped, tf32, guards)
        if fingerprint and (entry := facts.cache.read(key)):
            (layers, float32_ops), plan = entry
            try:
                run = self._load(plan, self._with_tf32(spec, tf32, float32_ops))
                return Built(run, layers, f"{engine.name}, {format_bytes(len(plan))} plan from the cache")
            except RunError as error:
                warn(f"The cached {self._title} is built again, as {error}")
        report(f"{self._title}: exporting to ONNX")
        model, assumptions, float32_ops = export(part, now if fixed and self._symbols else None)
        spec = self._with_tf32(spec, tf32, float32_ops)
        plan, layers = build_apart(engine.engine, model, spec, facts.timeout, self._title)
        run = self._load(plan, spec)
        if fingerprint and not assumptions:  # those could not be checked by whoever reads the entry
            facts.cache.write(key, [layers, float32_ops], plan)
        return Built(run, layers, f"{engine.name}, {format_bytes(len(plan))} plan", assumptions)

    def _with_tf32(self, spec: Spec, settings: dict[str, bool], float32_ops: list[str]) -> Spec:
        """torch has one switch for matmuls and one for convolutions. An engine has one, which follows the stricter."""
        allowed = {settings[op] for op in float32_ops}
        note = (
            f"{self._title} ran without TF32, as it has both float32 convolutions and matmuls, "
            "and torch allows TF32 for only one of the two. Allow it for both, or use keep_in_torch for the other."
        )
        if len(allowed) > 1 and spec.device.startswith("cuda") and note not in self._facts.notes:
            self._facts.notes.append(note)
        return replace(spec, tf32=all(allowed))

    def _load(self, plan: bytes, spec: Spec) -> Run:
        if self._engine.cannot_run(spec.device):  # the program then raises before it gets to any part
            return self._in_torch
        try:
            return self._engine.engine.load(plan, spec)
        except Exception as error:
            raise RunError(f"its plan does not load: {brief(error)}") from error

    def _spec(self, now: Values, fixed: bool) -> Spec:
        ends = [now if fixed else {s: bounds[end] for s, bounds in self._facts.ranges.items()} for end in (0, 1)]

        def binding(name: str, dtype: torch.dtype, shape: Sequence[int | torch.SymInt]) -> Binding:
            sizes = [[evaluate(size, values) for values in (now, *ends)] for size in shape]
            smallest, usual, largest = tuple(map(min, sizes)), tuple(size[0] for size in sizes), tuple(map(max, sizes))
            return Binding(name, str(dtype).removeprefix("torch."), smallest, usual, largest)

        device, inputs = self._facts.device, [(val(node).dtype, val(node).shape) for node in self._part.tensors]
        inputs += [(torch.bool, [val(node)]) for node in self._part.carried]
        return Spec(
            tuple(binding(INPUT_NAME.format(index), *item) for index, item in enumerate(inputs)),
            tuple(binding(OUTPUT_NAME.format(i), val(n).dtype, val(n).shape) for i, n in enumerate(self._part.outputs)),
            device,
            tf32=False,  # until the export has shown which ops there are
            fp16_accumulation=torch.backends.cuda.matmul.allow_fp16_accumulation,
            capability=torch.cuda.get_device_capability(device) if device.startswith("cuda") else None,
        )

    def _make_run(self, sizes: tuple[int, ...]) -> Run:
        facts, part, built, now = self._facts, self._part, self._first, self._part.sizes.values(sizes)
        shown = [now[symbol] for symbol in self._symbols]
        tensors = tensors_of(*part.tensors, *filter(is_tensor, part.nodes))
        if any(evaluate(size, now) == 0 for tensor in tensors for size in tensor.shape):
            warn_and_note(facts.notes, f"{self._title} runs in PyTorch at the sizes {shown}, as {EMPTY}.")
            return self._in_torch
        outside = [s for s in self._symbols if not facts.ranges[s][0] <= now[s] <= facts.ranges[s][1]]
        guard = shapes.SizeGuard.of({symbol: shapes.SizePlace(at) for at, symbol in enumerate(now)}, built.assumptions)
        if (self._engine.needs_ranges and outside) or not guard.accepts(sizes):
            problem = f"{self._title} was not built for the sizes {shown}, so they get an engine of their own."
            remedy = "shape_range or second_example sets the sizes that one engine covers."
            warn_and_note(facts.notes, f"{problem} {remedy}")
            try:
                built = self._find_or_build(now, fixed=True)
            except RunError as error:
                self.failed(error)
                return self._in_torch
        return self._checked(built.run, now)

    def _checked(self, engine_run: Run, now: Values) -> Run:
        """The engine with the part's own inputs and outputs. Results of another type or shape are an error."""
        part, device = self._part, self._facts.device
        places = list(map(part.inputs.index, part.tensors))
        carriers = [torch.empty(evaluate(val(node), now), dtype=torch.bool, device=device) for node in part.carried]
        expected = [(val(n).dtype, *(evaluate(size, now) for size in val(n).shape)) for n in part.outputs]
        orders = list(map(_memory_order, part.outputs))

        def run(*args: torch.Tensor) -> list[torch.Tensor]:
            try:
                results = engine_run(*(args[at].detach().contiguous() for at in places), *carriers)
            except FxlabError:
                raise
            except Exception as error:
                problem = f"{self._title} fails to run: {one_line(brief(error))}"
                raise RunError(f"{problem}. Check the inputs in eager mode.") from error
            if (found := [(result.dtype, *result.shape) for result in results]) != expected:
                problem = f"{self._title} returns {found}, and torch would return {expected}"
                raise RunError(f"{problem}. Leave the op at fault out with keep_in_torch.")
            return list(map(_laid_out, results, orders))

        return run


def _memory_order(output: fx.Node) -> list[int]:
    """The dims from the outermost in memory, or nothing if they are in their own order or only engines read them."""
    tensor = val(output)
    order, strides = list(range(tensor.dim())), list(map(shapes.size_hint, tensor.stride()))
    real = [dim for dim in order if shapes.size_hint(tensor.shape[dim]) > 1 and strides[dim]]
    for place, dim in zip(real, sorted(real, key=lambda dim: -strides[dim]), strict=True):
        order[place] = dim
    return [] if order == sorted(order) or all(engine_of(u.meta.get(PARTITION, "")) for u in output.users) else order


def _laid_out(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Engines return contiguous tensors, whatever strides eager mode gives."""
    if not order:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _wired(gm: fx.GraphModule, sizes: Sizes, parts: Sequence[tuple[str, Part, Run]]) -> Run:
    """The program as a graph of calls to the parts, since FX's generated code frees each tensor after its last use."""
    graph = fx.Graph()
    now = graph.placeholder("sizes")
    copies = {node: graph.placeholder(node.name) for node in gm.graph.find_nodes(op="placeholder")}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:  # a constant, or a size: asking the tensor that has it would make that an output
            size = functools.lru_cache(256)(lambda key: evaluate(val(node), sizes.values(key)))
            copies[node] = graph.node_copy(node) if node.op == "get_attr" else add_call(graph, node.name, size, now)
        return copies[node]

    for name, part, run in parts:
        results = add_call(graph, name, run, *([now] if isinstance(run, Lowered) else []), *map(copy, part.inputs))
        copies |= {node: graph.call_function(operator.getitem, (results, at)) for at, node in enumerate(part.outputs)}
    graph.output(fx.map_arg(gm.graph.output_node().args[0], copy))
    return fx.GraphModule(gm, graph).forward
