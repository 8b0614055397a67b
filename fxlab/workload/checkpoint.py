"""Putting back what running a model changes: tensors, attributes and containers such as a KV cache."""

import operator
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fxlab._torch import graphs
from fxlab._torch.distributed import local_part
from fxlab.workload.objects import children, tensors_in, walk


class _SavedTensor:
    def __init__(self, tensor: torch.Tensor) -> None:
        tensor = local_part(tensor)  # comparing DTensors would be a collective
        self._tensor, self._view = tensor, tensor.detach()
        self._values = self._view.clone()
        self._version = graphs.version_of(tensor)

    def restore(self) -> None:
        tensor, view = self._tensor, self._view
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if tensor.shape != view.shape or tensor.stride() != view.stride():
                tensor.data = view
            if self._version != graphs.version_of(tensor) or not _same_bits(view, self._values):
                view.copy_(self._values)
        self._version = graphs.version_of(tensor)


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


class _SavedContainer:
    def __init__(self, container: dict[Any, Any] | list[Any] | deque[Any], only_with_tensors: bool = False) -> None:
        self._container, self._only_with_tensors = container, only_with_tensors
        self._items = self._now()

    def _now(self) -> list[Any]:
        container = self._container
        return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)

    def changed(self) -> bool:
        now = self._now()
        same = len(now) == len(self._items) and all(map(operator.is_, now, self._items))
        return not same and (not self._only_with_tensors or bool(tensors_in([now, self._items])))

    def restore(self) -> None:
        self._container.clear()
        if isinstance(self._container, dict):
            for key, value in zip(self._items[::2], self._items[1::2], strict=True):
                self._container[key] = value
        else:
            self._container.extend(self._items)


class Checkpoint(graphs.TorchDispatchMode):
    """Inputs and buffers are copied at once. While the mode is on, so is any older tensor just before it is written."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, modules: Iterable[nn.Module], inputs: Any, copy_tensors: bool = True) -> None:
        super().__init__()
        self._containers: list[_SavedContainer] = []
        self.tensors: dict[str, torch.Tensor] = tensors_in(inputs, "inputs")
        self._hold(inputs, only_with_tensors=False)
        for index, module in enumerate(modules):
            self._containers.append(_SavedContainer(vars(module)))
            self._hold([value for name, value in vars(module).items() if "hook" not in name], only_with_tensors=True)
            owner = f"{type(module).__name__}#{index}"
            self.tensors |= {f"{owner}.{name}": buffer for name, buffer in module.named_buffers(recurse=False)}
        unique = {id(t): t for t in self.tensors.values() if t.layout == torch.strided and not nn.parameter.is_lazy(t)}
        self._copied = [_SavedTensor(tensor) for tensor in unique.values()] if copy_tensors else []
        self._written: dict[object, _SavedTensor] = {}
        self._fresh: set[int] = set()
        self._touched: list[_SavedContainer] | None = None

    def _hold(self, root: Any, only_with_tensors: bool) -> None:
        for _, value in walk(root):
            if isinstance(value, dict | list | deque):
                self._containers.append(_SavedContainer(value, only_with_tensors))
            elif children(value) and isinstance(getattr(value, "__dict__", None), dict):
                self._containers.append(_SavedContainer(vars(value)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if graphs.FakeTensor in types:  # DTensor works out its results' shapes on these
            return op(*args, **(kwargs or {}))
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # a subclass such as DTensor comes back with plain tensors
        for tensor in graphs.written_arguments(op, args, kwargs or {}):
            storage = graphs.storage_key(tensor)
            key = (storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            if storage not in self._fresh and key not in self._written:
                self._written[key] = _SavedTensor(tensor)
        result = op(*args, **(kwargs or {}))
        given = set(map(graphs.storage_key, _tensors((args, kwargs))))
        self._fresh |= set(map(graphs.storage_key, _tensors(result))) - given
        return result

    def undo_run(self) -> None:
        """Quickly undo a run that changed what the first one changed."""
        if self._touched is None:
            self._touched = [container for container in self._containers if container.changed()]
        self._put_back(self._touched, ())

    def restore(self) -> None:
        """Undo everything."""
        self._put_back([container for container in self._containers if container.changed()], self._copied)

    def _put_back(self, containers: Iterable[_SavedContainer], copied: Iterable[_SavedTensor]) -> None:
        for container in containers:
            container.restore()
        for tensor in (*reversed(self._written.values()), *copied):
            tensor.restore()


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in graphs.pytree.tree_leaves(values) if isinstance(value, torch.Tensor)]
