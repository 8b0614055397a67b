"""`fxlab.Lowering`: an engine and its settings, as a target."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from torch import fx

from fxlab.errors import RunError, UsageError, WrongTypeError, unknown_name
from fxlab.graph._torch import graphs, shapes
from fxlab.graph.describe import target_text
from fxlab.graph.nodes import is_tensor, val
from fxlab.patterns.passes.base import Context, Pass, describe_pass
from fxlab.patterns.passes.pipeline import Pipeline
from fxlab.targets.base import Build, Program, warn_and_note, without_reinplacing
from fxlab.targets.engines import passes
from fxlab.targets.engines.cache import EngineCache, default_folder
from fxlab.targets.engines.interface import Adapter, Engine, Shape, adapter_of
from fxlab.targets.engines.onnx_runtime import OnnxRuntime
from fxlab.targets.engines.part import Ranges, Sizes, device_of, symbols_in
from fxlab.targets.engines.partition import Block, Support, mark, plan
from fxlab.targets.engines.program import GraphFacts, build_program
from fxlab.targets.engines.tensorrt import TensorRT

_ENGINES = {"onnxruntime": OnnxRuntime, "tensorrt": TensorRT}
_PRECISIONS = {"fp16": torch.float16, "float16": torch.float16, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}

Operator = str | graphs.OpOverload | graphs.OpOverloadPacket
Inputs = torch.Tensor | Sequence[object] | Mapping[str, object]


@dataclass(frozen=True)
class Lowering:
    """A target that runs as much of the graph as it can in engines, and the rest in torch.

    Pass it as `target=` to `explore` or `backend`. It is a value: nothing in it can change, and equal settings are
    equal. Looking at the partitions builds nothing. Engines are built at the first call.

    Args:
        engine: "onnxruntime", "tensorrt", or an object with `name`, `build(onnx, spec)` and `load(plan, spec)`.
        min_block_size: A block with fewer ops stays in torch.
        keep_in_torch: Ops that stay in torch, as the last graph shows them: "aten.addmm" or `torch.ops.aten.addmm`.
        require_full: Whether anything but one engine for each graph is an error.
        precision: "fp16" or "bf16" for matmuls, attention and the activations after them. None keeps the model's own.
        shape_range: The smallest and the largest inputs, for a graph with dynamic sizes. Each is a tensor or a shape,
            a tuple of them, or a dict of them by the inputs' names.
        second_example: One more set of inputs, in the same form. The range of sizes spans it and the first call.
        on_failure: After a failed build, "warn" and run that part in torch, or "raise".
        timeout: Seconds for each build.
        cache: A folder for built engines, True for the default one, or False to keep none.
        cache_bytes: The most that the cache holds. Beyond it, the entries used longest ago are deleted.

    Raises:
        FxlabError: A setting is of the wrong kind, names no engine or operator, or contradicts another.

    Example:
        >>> lowering = fxlab.Lowering("onnxruntime", min_block_size=2, keep_in_torch=["aten.relu"])
        >>> lowering.name, sorted(lowering.keep_in_torch)
        ('onnxruntime', ['aten.relu'])
    """

    engine: str | Engine = field(compare=False)
    _engine_key: str | int = field(init=False, repr=False)  # a user's engine is equal only to itself
    _: KW_ONLY
    min_block_size: int = 5
    keep_in_torch: Operator | Iterable[Operator] = ()
    require_full: bool = False
    precision: str | torch.dtype | None = None
    shape_range: Sequence[Inputs] | None = None
    second_example: Inputs | None = None
    on_failure: Literal["warn", "raise"] = "warn"
    timeout: float = 600.0
    cache: bool | str | os.PathLike[str] = True
    cache_bytes: int = 2**32

    def __post_init__(self) -> None:
        if isinstance(self.engine, str) and self.engine not in _ENGINES:
            raise unknown_name("engine", self.engine, _ENGINES)
        for name, kind in (("min_block_size", int), ("cache_bytes", int), ("timeout", int | float)):
            value = getattr(self, name)
            if not isinstance(value, kind) or isinstance(value, bool) or not 0 < value < math.inf:
                number = "whole number" if kind is int else "number"
                raise UsageError(f"{name} must be a positive {number}, not {value!r}.")
        if self.on_failure not in ("warn", "raise"):
            raise UsageError(f"on_failure is 'warn' or 'raise', not {self.on_failure!r}.")
        if not isinstance(self.cache, bool | str | os.PathLike):
            raise WrongTypeError(f"cache is True, False or a folder, not {self.cache!r}.")
        object.__setattr__(self, "_engine_key", self.engine if isinstance(self.engine, str) else id(self.engine))
        # Nothing that the caller can still change is kept.
        object.__setattr__(self, "keep_in_torch", _op_names(self.keep_in_torch))
        object.__setattr__(self, "precision", _precision(self.precision, self._adapter))
        if (pair := self.shape_range) is not None:
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise UsageError(
                    "shape_range is a pair: the smallest inputs and the largest, such as ((1, 8), (4, 512))."
                )
            object.__setattr__(self, "shape_range", tuple(map(_example, pair)))
        if self.second_example is not None:
            object.__setattr__(self, "second_example", _example(self.second_example))
        if self.require_full and self.keep_in_torch:
            raise UsageError("require_full leaves nothing in torch, and keep_in_torch does. Pass only one of them.")

    @cached_property
    def _adapter(self) -> Adapter:
        return adapter_of(_ENGINES[self.engine]() if isinstance(self.engine, str) else self.engine)

    @property
    def name(self) -> str:
        """The engine's name, as partitions and timing tables show it."""
        return self._adapter.name

    @cached_property
    def _cache(self) -> EngineCache:
        if isinstance(self.cache, bool):
            return EngineCache(default_folder() if self.cache else None, self.cache_bytes)
        return EngineCache(Path(self.cache).expanduser().absolute(), self.cache_bytes)

    @cached_property
    def _support(self) -> Support:
        return Support(self._adapter, _op_names(self.keep_in_torch), self._cache)

    @cached_property
    def _passes(self) -> list[Pass]:  # the replay cache knows a pass by its identity
        casts = [describe_pass(self._lower_precision, "lower_precision")] if self.precision else []
        return [*passes.BEFORE_CASTS, *casts, *passes.AFTER_CASTS, describe_pass(self._partition, "partition")]

    def _blocks(self, graph: fx.Graph, context: Context) -> list[Block]:
        least = 1 if self.require_full else self.min_block_size
        return plan(graph, self._support.reasons(graph), context.weights.keys(), least)

    def _lower_precision(self, gm: fx.GraphModule, context: Context) -> None:
        """Casts the matmuls that are bound for an engine to half precision, with the activations after them.

        Casts at the edges give the parts left in torch, and the caller, the types that they had.
        """
        assert isinstance(self.precision, torch.dtype)
        lowered = {node for block in self._blocks(gm.graph, context) if block.in_engine for node in block.nodes}
        passes.narrow(gm.graph, lowered, self.precision)

    def _partition(self, gm: fx.GraphModule, context: Context) -> None:
        """Splits the graph into parts for the engine and parts for torch, and notes why each of those stays.

        Each op is put to the ONNX exporter, and to the engine's parser if it is installed. Nothing is built.
        """
        blocks = self._blocks(gm.graph, context)
        left = {f"{target_text(node.target)}: {why}": 0 for block in blocks for node, why in block.nodes.items() if why}
        if self.require_full and left:
            raise RunError(
                f"require_full is set, and some ops cannot go in {self.name}. {'; '.join(list(left)[:5])}. "
                "Replace them, or leave require_full out and see lab.partitions()."
            )
        mark(gm, blocks, self.name)

    def adapt(self, pipeline: Pipeline) -> Pipeline:
        """Add the passes that prepare and partition a graph. An engine plans its own memory, so `reinplace` goes."""
        return Pipeline([*without_reinplacing(pipeline), *self._passes])

    def build(self, gm: fx.GraphModule, build: Build) -> Program:
        """Export and build each partition, and join the engines and the parts left in torch into one program."""
        if lacking := self._adapter.cannot_build():
            raise RunError(lacking)
        examples = [_example(given) for given in (*(self.shape_range or ()), self.second_example) if given is not None]
        ranges, device = _ranges_of(gm.graph, build, examples), str(device_of(gm.graph))
        raises, clock = self.on_failure == "raise" or self.require_full, build.mark or (lambda name: None)
        facts = GraphFacts(self._adapter, self._cache, self.timeout, raises, build.label, device, ranges, clock)
        if examples and all(least == most for least, most in ranges.values()):
            remedy = "Check their shapes and names." if ranges else "Pass dynamic=True."
            warn_and_note(facts.notes, f"The Lowering's examples give no size of {build.label} a range. {remedy}")
        return build_program(gm, build, facts)


def _op_names(ops: object) -> frozenset[str]:
    names = set()
    for op in [ops] if isinstance(ops, str | graphs.OpOverloadPacket) or not isinstance(ops, Iterable) else ops:
        if not isinstance(op, Operator):
            raise WrongTypeError(f"keep_in_torch has {op!r}. Name operators: torch.ops.aten.relu, or 'aten.relu'.")
        name = str(op).removeprefix("torch.ops.").replace("::", ".")
        found: object = torch.ops
        for part in (name if "." in name else f"aten.{name}").split("."):
            found = getattr(found, part, None)
        if not isinstance(found, graphs.OpOverload | graphs.OpOverloadPacket):
            raise unknown_name("operator", name, (f"aten.{known}" for known in torch.ops.aten))
        names.add(str(found))
    return frozenset(names)


def _precision(given: object, engine: Adapter) -> torch.dtype | None:
    name = str(given).removeprefix("torch.")
    if given is None or name in ("fp32", "float32"):
        return None
    if name not in _PRECISIONS:
        raise UsageError(f"precision is 'fp16', 'bf16', or None for the model's own, not {given!r}.")
    dtype = _PRECISIONS[name]
    if engine.dtypes is not None and str(dtype).removeprefix("torch.") not in engine.dtypes:
        raise UsageError(f"{engine.name} has no {dtype}. Choose another precision.")
    return dtype


class Example(tuple[tuple[str, Shape], ...]):
    """One set of inputs that an engine must take: the name of each, if it was given, and its shape."""


def _example(given: object) -> Example:
    """From a tensor or a shape, a tuple of them, or a dict of them by the inputs' names. Only shapes are kept."""
    if isinstance(given, Example):  # as dataclasses.replace passes it back
        return given
    several = given if isinstance(given, list | tuple) and _shape_of(given) is None else [given]
    items = given.items() if isinstance(given, Mapping) else [("", item) for item in several]
    if example := Example((str(name), shape) for name, item in items if (shape := _shape_of(item)) is not None):
        return example
    raise WrongTypeError(f"An example is a tensor or a shape, or a tuple or dict of them, not {given!r}.")


def _shape_of(value: object) -> Shape | None:
    if isinstance(value, list | tuple) and value and all(type(n) is int and n >= 0 for n in value):
        return tuple(value)
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def _ranges_of(graph: fx.Graph, build: Build, examples: Sequence[Example]) -> Ranges:
    """Each symbol's least and greatest value among the examples and the call that is being built for."""
    sizes = Sizes(graph)
    seen = {symbol: [size] for symbol, size in sizes.values(sizes.read(build.args)).items()}
    inputs = [node for node in graph.find_nodes(op="placeholder") if is_tensor(node) and symbols_in(node)]
    names = {node: build.snapshot.by_name[node.name].model_name for node in inputs}
    for example, (node, name) in itertools.product(examples, names.items()):
        # A keyword input can be called kwargs.input_ids.
        named = {shape for given, shape in example if not given or f".{name}".endswith(f".{given}")}
        fitting = sorted(shape for shape in named if _fits(node, shape))
        if len(fitting) > 1:
            raise UsageError(
                f"The shapes {' and '.join(map(str, fitting))} both fit the input {name}. Give the "
                f"Lowering's examples as dicts, with the names {', '.join(names.values())}."
            )
        for size, given in zip(val(node).shape, fitting[0], strict=True) if fitting else ():
            seen.get(shapes.expr_of(size), []).append(given)
    return {symbol: (min(values), max(values)) for symbol, values in seen.items()}


def _fits(node: fx.Node, shape: Shape) -> bool:
    sizes = list(map(shapes.expr_of, val(node).shape))
    return len(sizes) == len(shape) and all(a.free_symbols or a == b for a, b in zip(sizes, shape, strict=True))
