"""`fxlab.Lowering`: an engine and its settings, as a target."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxlab._torch import graphs
from fxlab.errors import UsageError, WrongTypeError, unknown_name
from fxlab.passes.base import Pass
from fxlab.passes.pipeline import Pipeline
from fxlab.targets.base import Build, Program, without_reinplacing
from fxlab.targets.engines.cache import Cache, default_folder
from fxlab.targets.engines.interface import Adapter
from fxlab.targets.engines.onnx_runtime import OnnxRuntime
from fxlab.targets.engines.program import build_program
from fxlab.targets.engines.ranges import Example, example_of
from fxlab.targets.engines.steps import lowering_passes
from fxlab.targets.engines.tensorrt import TensorRT

_ENGINES = {"onnxruntime": OnnxRuntime, "tensorrt": TensorRT}
_PRECISIONS = {"fp16": torch.float16, "float16": torch.float16, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True, eq=False)
class Lowering:
    """A target that runs as much of the graph as it can in engines, and the rest in torch.

        explore(model, x, target=Lowering("tensorrt", min_block_size=3, precision="fp16"))

    `engine` is "onnxruntime", "tensorrt", or an object with `name`, `build(onnx, spec)` and `load(plan, spec)`.
    Blocks of fewer than `min_block_size` ops stay in torch, and so do the ops in `keep_in_torch`. With `require_full`,
    anything but one engine for each graph is an error. `shape_range=(smallest, largest)` or `second_example` bounds
    dynamic sizes. A build that fails, or outlasts `timeout` seconds, warns and runs in torch, unless `on_failure` is
    "raise". `cache` is a folder, or whether to use the default one, and holds at most `cache_bytes`.
    """

    engine: Any
    _: KW_ONLY
    min_block_size: int = 5
    keep_in_torch: Any = ()
    require_full: bool = False
    precision: Any = None
    shape_range: Any = None
    second_example: Any = None
    on_failure: str = "warn"
    timeout: float = 600.0
    cache: bool | str | os.PathLike[str] = True
    cache_bytes: int = 2**32

    def __post_init__(self) -> None:
        if isinstance(self.engine, str) and self.engine not in _ENGINES:
            raise unknown_name("engine", self.engine, _ENGINES)
        for name, kind in (("min_block_size", int), ("cache_bytes", int), ("timeout", int | float)):
            value = getattr(self, name)
            if not isinstance(value, kind) or isinstance(value, bool) or not 0 < value < math.inf:
                raise UsageError(f"{name} must be a positive {'whole ' * (kind is int)}number, not {value!r}.")
        if self.on_failure not in ("warn", "raise"):
            raise UsageError(f"on_failure is 'warn' or 'raise', not {self.on_failure!r}.")
        if not isinstance(self.cache, bool | str | os.PathLike):
            raise WrongTypeError(f"cache is True, False or a folder, not {self.cache!r}.")
        # Nothing that the caller can still change is kept.
        object.__setattr__(self, "keep_in_torch", _op_names(self.keep_in_torch))
        object.__setattr__(self, "precision", _precision(self.precision, self.adapter))
        object.__setattr__(self, "shape_range", _shape_range(self.shape_range))
        if self.second_example is not None:
            object.__setattr__(self, "second_example", example_of(self.second_example))
        if self.require_full and self.keep_in_torch:
            raise UsageError("require_full leaves nothing in torch, and keep_in_torch does. Pass only one of them.")

    @cached_property
    def adapter(self) -> Adapter:
        return Adapter(_ENGINES[self.engine]() if isinstance(self.engine, str) else self.engine)

    @property
    def name(self) -> str:
        return self.adapter.name

    @property
    def examples(self) -> tuple[Example, ...]:
        return (*(self.shape_range or ()), *filter(None, [self.second_example]))

    @cached_property
    def store(self) -> Cache:
        if isinstance(self.cache, bool):
            return Cache(default_folder() if self.cache else None, self.cache_bytes)
        return Cache(Path(self.cache).expanduser().absolute(), self.cache_bytes)

    @cached_property
    def _passes(self) -> tuple[Pass, ...]:  # the replay cache knows a pass by its identity
        return lowering_passes(self)

    def adapt(self, pipeline: Pipeline) -> Pipeline:
        return Pipeline([*without_reinplacing(pipeline), *self._passes])

    def build(self, gm: fx.GraphModule, build: Build) -> Program:
        return build_program(self, gm, build)

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        engine = self.engine if isinstance(self.engine, str) else id(self.engine)
        return (engine, *(getattr(self, field.name) for field in fields(self)[1:]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lowering) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _op_names(ops: Any) -> frozenset[str]:
    names = set()
    for op in [ops] if isinstance(ops, str | graphs.OpOverloadPacket) or not isinstance(ops, Iterable) else ops:
        if not isinstance(op, str | graphs.OpOverload | graphs.OpOverloadPacket):
            raise WrongTypeError(f"keep_in_torch has {op!r}. Name operators: torch.ops.aten.relu, or 'aten.relu'.")
        name = str(op).removeprefix("torch.ops.").replace("::", ".")
        found: Any = torch.ops
        for part in (name if "." in name else f"aten.{name}").split("."):
            found = getattr(found, part, None)
        if not isinstance(found, graphs.OpOverload | graphs.OpOverloadPacket):
            raise unknown_name("operator", name, (f"aten.{known}" for known in torch.ops.aten))
        names.add(str(found))
    return frozenset(names)


def _precision(given: Any, engine: Adapter) -> torch.dtype | None:
    name = str(given).removeprefix("torch.")
    if given is None or name in ("fp32", "float32"):
        return None
    if name not in _PRECISIONS:
        raise UsageError(f"precision is 'fp16', 'bf16', or None for the model's own, not {given!r}.")
    dtype = _PRECISIONS[name]
    if engine.dtypes is not None and str(dtype).removeprefix("torch.") not in engine.dtypes:
        raise UsageError(f"{engine.name} has no {dtype}. Choose another precision.")
    return dtype


def _shape_range(given: Any) -> tuple[Example, ...] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise UsageError("shape_range is a pair: the smallest inputs and the largest, such as ((1, 8), (4, 512)).")
    return tuple(map(example_of, given))
