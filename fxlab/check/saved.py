"""One piece of a model's state as it was: a tensor, a container, a gradient or a random generator."""

import contextlib
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, Self, cast

import numpy as np
import torch
from torch import nn

from fxlab.check.interrupts import always
from fxlab.check.objects import MODULE_TABLES, children
from fxlab.graph._torch import distributed, graphs
from fxlab.trace.records import grouped

_SHARE_OF_FREE_MEMORY = 0.25


class Saved(Protocol):
    def changed(self) -> bool: ...

    def restore(self) -> None: ...


def restore_all(pieces: Iterable[Saved]) -> None:
    for saved in pieces:
        saved.restore()


class SavedTensor:
    """Where a tensor's values lie, and how often they were written. `with_values` adds a copy of them."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._view = tensor, tensor.detach()
        self.storage, self._version = graphs.storage_key(tensor), graphs.version_of(tensor)
        self._values: torch.Tensor | None = None

    def with_values(self, on_cpu: bool = False) -> Self:
        values = self._dense().clone() if self._values is None and not on_cpu else self._values
        self._values = (self._dense() if values is None else values).to("cpu" if on_cpu else self._view.device)
        return self

    @property
    def has_values(self) -> bool:
        return self._values is not None

    def was_replaced(self) -> bool:
        """As by `.data =`."""
        now, then = self.tensor, self._view
        places = [(t.shape, t.stride(), t.storage_offset(), t.dtype) for t in (now, then)]
        return graphs.storage_key(now) != self.storage or places[0] != places[1]

    def moved(self) -> bool:
        """Whether it has changed, as far as that shows without reading its values."""
        return graphs.version_of(self.tensor) != self._version or self.was_replaced()

    def changed(self) -> bool:
        return self.moved() or not (self._values is None or graphs.same_bits(self._dense(), self._values))

    def restore(self) -> None:
        with torch.inference_mode(self.tensor.is_inference()), torch.no_grad():
            if self.was_replaced():
                self.tensor.data = self._view
            if self._values is not None:
                self._dense().copy_(self._values)
        graphs.set_version(self.tensor, self._version)

    def _dense(self) -> torch.Tensor:
        return graphs.without_repeats(self._view)


def saved_parts(value: object) -> list[SavedTensor]:
    """One for each plain tensor in which `value` has values. Comparing DTensors would be a collective."""
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return []
    parts = (part for part in graphs.plain_parts(distributed.local_part(value)) if part.layout == torch.strided)
    parts = (part for part in parts if not (part.is_meta or part.is_nested or isinstance(part, graphs.FakeTensor)))
    # Offloading and sharding free a weight's memory between calls.
    return [SavedTensor(part) for part in parts if not part.numel() or part.untyped_storage().nbytes()]


def keep_values(tensors: Iterable[SavedTensor]) -> None:
    """The copies lie beside the tensors if a GPU has ample room for them, and otherwise on the CPU."""
    for device, group in grouped((saved.tensor.device, saved) for saved in tensors if not saved.has_values).items():
        room = torch.cuda.mem_get_info(device)[0] * _SHARE_OF_FREE_MEMORY if device.type == "cuda" else 0
        on_cpu = device.type != "cpu" and sum(saved.tensor.nbytes for saved in group) > room
        for saved in group:
            saved.with_values(on_cpu)


@contextlib.contextmanager
def undoing_writes(tensors: Iterable[object]) -> Iterator[list[SavedTensor]]:
    """For running a pass. Afterwards the tensors are as they were, whatever it did to them."""
    with graphs.real_tensors():
        copies = [saved for tensor in {id(t): t for t in tensors}.values() for saved in saved_parts(tensor)]
        keep_values(copies)

    def undo() -> None:
        with graphs.real_tensors():
            restore_all(saved for saved in copies if saved.changed())

    with always(undo):
        yield copies


def stand_in(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A tensor that shares the memory of `values`, and whose gradient goes to `tensor`."""
    return cast(torch.Tensor, _StandIn.apply(tensor, values.detach()))


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: object, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


class SavedHistory:
    """Of a stand-in. A write in place hangs a call's graph on it, which that call's backward pass frees."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._node = tensor, tensor.grad_fn

    def changed(self) -> bool:
        return self._tensor.grad_fn is not self._node

    def restore(self) -> None:
        with torch.enable_grad():
            self._tensor.detach_().copy_(self._tensor.clone().requires_grad_())


class SavedContainer:
    def __init__(self, container: dict[Any, Any] | list[Any] | deque[Any] | set[Any]) -> None:
        self._container = container
        self._items = self._now()

    def _now(self) -> list[object]:
        container = self._container
        return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)

    def changed(self) -> bool:
        now = self._now()
        return len(now) != len(self._items) or not all(map(operator.is_, now, self._items))

    def restore(self) -> None:
        container = self._container
        if isinstance(container, dict):
            # In place, key by key: another thread must never find a module without its attributes.
            items = dict(zip(self._items[::2], self._items[1::2], strict=True))
            for key in [key for key in container if key not in items]:
                del container[key]
            for key, value in items.items():
                container[key] = value
        else:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(self._items)


class SavedGradient:
    """Whether a leaf needs a gradient, and which tensor `.grad` is. A write into that is noticed like any other."""

    def __init__(self, leaf: torch.Tensor) -> None:
        self._leaf, self._gradient, self._is_needed = leaf, leaf.grad, leaf.requires_grad

    def changed(self) -> bool:
        leaf = self._leaf
        return leaf.is_leaf and (leaf.grad is not self._gradient or leaf.requires_grad != self._is_needed)

    def restore(self) -> None:
        self._leaf.grad, self._leaf.requires_grad = self._gradient, self._is_needed


class SavedGenerator:
    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        on_real = graphs.real_tensors()  # torch's states are tensors
        self._read, self._write = on_real(read), on_real(write)
        self._state = self._read()

    def changed(self) -> bool:
        with graphs.real_tensors():
            now, then = (graphs.pytree.tree_leaves(state) for state in (self._read(), self._state))
            return not all(a == b if type(a) is int else np.array_equal(a, b) for a, b in zip(now, then, strict=True))

    def restore(self) -> None:
        self._write(self._state)


def python_generators() -> list[SavedGenerator]:
    return [SavedGenerator(random.getstate, random.setstate), SavedGenerator(np.random.get_state, np.random.set_state)]


def global_generators(device: torch.device) -> list[SavedGenerator]:
    saved = [SavedGenerator(torch.default_generator.get_state, torch.default_generator.set_state), *python_generators()]
    if device.type != "cpu":
        module = torch.get_device_module(device)
        saved.append(SavedGenerator(lambda: module.get_rng_state(device), lambda s: module.set_rng_state(s, device)))
    return saved


def structure_of(value: object) -> Iterator[Saved]:
    """All of an object's own state other than a tensor's values."""
    if isinstance(value, nn.Module):
        tables = (vars(value), *map(vars(value).get, MODULE_TABLES))
        yield from (SavedContainer(table) for table in tables if isinstance(table, dict))
    elif isinstance(value, dict | list | deque | set):
        yield SavedContainer(value)
    elif isinstance(value, torch.Tensor):
        if value.is_leaf:
            yield SavedGradient(value)
        elif value.grad_fn and value.grad_fn.name() == f"{_StandIn.__name__}Backward":
            yield SavedHistory(value)
    elif isinstance(value, torch.Generator | np.random.RandomState):
        yield SavedGenerator(value.get_state, value.set_state)
    elif isinstance(value, np.random.Generator):
        bits = value.bit_generator
        yield SavedGenerator(lambda: bits.state, lambda state: setattr(bits, "state", state))
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield SavedGenerator(value.getstate, value.setstate)
    elif children(value) and isinstance(getattr(value, "__dict__", None), dict):
        yield SavedContainer(vars(value))
