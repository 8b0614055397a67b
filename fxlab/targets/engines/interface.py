"""What an engine is. The builder's process imports this, so it imports no torch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fxlab.errors import UsageError, WrongTypeError

TORCH = "torch"  # how the names of the parts that are left behind begin

Shape = tuple[int, ...]
Run = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Binding:
    """An input or output of an ONNX model. The three shapes differ only where a range of sizes was given."""

    name: str
    dtype: str  # as torch spells it: "float32"
    smallest: Shape
    usual: Shape
    largest: Shape


@dataclass(frozen=True)
class Spec:
    """What an engine is told, besides the ONNX model."""

    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    device: str
    tf32: bool  # whether torch may use TF32 for float32 products


class Engine(Protocol):
    """The least that an engine has. `Adapter` lists what else it may have."""

    @property
    def name(self) -> str: ...

    def build(self, onnx: bytes, spec: Spec) -> bytes:
        """Turn an ONNX model into a plan. This runs in a process of its own."""

    def load(self, plan: bytes, spec: Spec) -> Run:
        """A function from contiguous torch tensors, one for each input, to new tensors, one for each output."""


class Adapter:
    """An engine, with a default for each optional member."""

    def __init__(self, engine: Any) -> None:
        if lacking := [member for member in ("name", "build", "load") if not hasattr(engine, member)]:
            raise WrongTypeError(
                "An engine is 'onnxruntime', 'tensorrt', or an object with name, build(onnx, spec) and "
                f"load(plan, spec). This {type(engine).__name__} lacks {' and '.join(lacking)}."
            )
        if isinstance(engine, type):
            raise WrongTypeError(f"The engine is a class. Pass an instance: {engine.__name__}().")
        if not isinstance(engine.name, str) or not engine.name or engine.name.startswith(TORCH):
            raise UsageError(
                f"An engine cannot be called {engine.name!r}. Give it a name that does not start with torch."
            )
        self.engine: Engine = engine
        self.name: str = engine.name
        self.dtypes: Collection[str] | None = getattr(engine, "dtypes", None)  # None: any
        self.needs_ranges: bool = getattr(engine, "needs_ranges", False)  # whether dynamic sizes need bounds

    def _ask(self, member: str, default: Any, *args: Any) -> Any:
        method = getattr(self.engine, member, None)
        return (method(*args) if method else None) or default

    def rejects(self, onnx: bytes) -> str:
        """Why the engine cannot take this model of one op, if it cannot."""
        return str(self._ask("rejects", "", onnx))

    def fingerprint(self, device: str) -> str:
        """Versions, hardware and options: all else that a plan depends on. Without it, nothing is kept on disk."""
        return str(self._ask("fingerprint", "", device))

    def layers(self, plan: bytes) -> list[str]:
        """A line `kind: names` for each layer of a plan. This runs in the builder's process."""
        return list(self._ask("layers", [], plan))

    def cannot_build(self) -> str:
        """What this machine lacks to build, and the remedy."""
        return str(self._ask("cannot_build", ""))

    def cannot_run(self, device: str) -> str:
        return str(self._ask("cannot_run", "", device))

    def caveat(self, device: str) -> str:
        """What a reader of timings must know."""
        return str(self._ask("caveat", "", device))
