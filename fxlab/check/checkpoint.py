"""Undoing what a call of the model changes, and nothing else: the rest may be the user's doing, in another thread."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import nn

from fxlab.check.saved import Saved, SavedTensor, keep_values, restore_all, saved_parts, structure_of
from fxlab.graph._torch import graphs


class WriteLog(graphs.PlainOpMode):
    """Copies each older tensor just before this thread first writes it."""

    def __init__(self, state: Iterable[SavedTensor]) -> None:
        super().__init__()
        self.written: dict[object, SavedTensor] = {}
        self._state, self._fresh = dict[int, list[SavedTensor]](), set[int]()  # by storage
        for saved in state:
            self._state.setdefault(saved.storage, []).append(saved)

    def on_op(self, op: graphs.OpOverload, args: Sequence[object], kwargs: graphs.Keywords) -> object:
        written = graphs.written_arguments(op, args, kwargs)
        # The way to numpy, whose writes no log sees, leads through detach.
        for storage in graphs.storages_in(args if op is torch.ops.aten.detach.default else written):
            keep_values(self._state.get(storage, ()))
        for tensor in written:
            storage = graphs.storage_key(tensor)
            if storage not in self._fresh and tensor.layout == torch.strided:
                key = (storage, tensor.storage_offset(), tensor.shape, tensor.stride())
                if key not in self.written:
                    self.written[key] = SavedTensor(tensor).with_values()
        result = op(*args, **kwargs)
        self._fresh |= graphs.storages_in(result) - graphs.storages_in((args, kwargs))
        return result


class Checkpoint:
    """`state` is by name. The first call, under `log`, shows which parts of it are the call's to change.

    A write may escape the log, through numpy or a compiled kernel, so tensors are copied and compared. That takes
    longer than a call, so a parameter is copied only if `copied` names it, or when the log sees that it is at risk.
    """

    def __init__(self, state: Mapping[str, object], *, has_values: bool, copied: Collection[str]) -> None:
        self._structure = [saved for value in state.values() for saved in structure_of(value)]
        self._parameters = {name for name, value in state.items() if isinstance(value, nn.Parameter)}
        self._others = {saved: name for name, value in state.items() if has_values for saved in saved_parts(value)}
        keep_values([saved for saved, name in self._others.items() if name in copied or name not in self._parameters])
        self.log = WriteLog(self._others)
        self._calls_own: list[Saved] | None = None
        self._claimed: dict[SavedTensor, str] = {}  # they have moved here from the others
        self._modes = [(module, module.training) for module in state.values() if isinstance(module, nn.Module)]

    def learn(self) -> None:
        """After the first call: what it has changed is what later calls will."""
        if self._calls_own is None:
            self._modes = [(module, training) for module, training in self._modes if module.training == training]
            storages = {saved.storage for saved in self.log.written.values()}
            self.claim([saved for saved in self._others if saved.storage in storages or saved.was_replaced()])
            self._calls_own = [*(s for s in self._structure if s.changed()), *reversed(self.log.written.values())]

    def claim(self, tensors: Collection[SavedTensor]) -> None:
        """From now on these tensors are restored after each call."""
        for saved in tensors:
            self._claimed[saved.with_values()] = self._others[saved]
            del self._others[saved]

    @property
    def written_names(self) -> list[str]:
        return list(self._claimed.values())

    @property
    def calls_write(self) -> bool:
        return bool(self._calls_own or self._claimed)

    def is_read_only(self, name: str) -> bool:
        """Whether this is a parameter that no call writes."""
        return name in self._parameters and name not in self._claimed.values()

    def undo(self) -> None:
        restore_all((*(self._calls_own or ()), *self._claimed))

    def changed_copies(self, parameters_too: bool = True) -> dict[SavedTensor, str]:
        """Tensors that have changed, although no call is known to write them."""
        return {
            saved: name
            for saved, name in self._others.items()
            if saved.has_values and (parameters_too or name not in self._parameters) and saved.changed()
        }

    def changed_otherwise(self, copied_too: bool = True) -> str | None:
        """The name of a parameter that has changed, although no call writes it. This reads no values."""
        if any(module.training != training for module, training in self._modes):
            return "training"
        watched = ((saved, name) for saved, name in self._others.items() if name in self._parameters)
        return next((name for saved, name in watched if (copied_too or not saved.has_values) and saved.moved()), None)
