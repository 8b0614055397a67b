"""Running a model so that every run starts from the same weights, inputs and random state, and leaves them so."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from fxlab.check.float64 import InFloat64
from fxlab.check.interrupts import always
from fxlab.check.judge import Cotangents, Observed, shared_memory
from fxlab.check.objects import tensors_in, walk
from fxlab.check.saved import Saved, SavedTensor, global_generators, keep_values, restore_all, saved_parts, structure_of
from fxlab.check.workload import Workload
from fxlab.errors import FxlabError, RunError, brief
from fxlab.graph._torch import distributed, graphs
from fxlab.trace.records import grouped


class WriteLog(graphs.PlainOpMode):
    """Copies each older tensor just before this thread first writes it."""

    def __init__(self, state: Iterable[SavedTensor]) -> None:
        super().__init__()
        self.written: dict[object, SavedTensor] = {}
        self._state, self._fresh = grouped((saved.storage, saved) for saved in state), set[int]()  # by storage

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
        watched = ((x, name) for x, name in self._others.items() if parameters_too or name not in self._parameters)
        return {saved: name for saved, name in watched if saved.has_values and saved.changed()}

    def changed_otherwise(self, copied_too: bool = True) -> str | None:
        """The name of a parameter that has changed, although no call writes it. This reads no values."""
        if any(module.training != training for module, training in self._modes):
            return "training"
        watched = ((saved, name) for saved, name in self._others.items() if name in self._parameters)
        return next((name for saved, name in watched if (copied_too or not saved.has_values) and saved.moved()), None)


class StateChanged(RunError):
    """Something other than the runs has changed the model, so they can no longer be compared."""

    def __init__(self, name: str, also_written: list[str]) -> None:
        self.is_harmless = not also_written
        left_behind = "A call of the model writes {}, which may now hold one call's update: set it again."
        remedy = left_behind.format(also_written[0]) if also_written else "Measure again."
        super().__init__(
            f"{name} changed while the model was being measured, and fxlab has left it so. If nothing of yours did "
            f"that, the compiled model did. {remedy}"
        )


@contextlib.contextmanager
def sandbox_for(workload: Workload, copy_parameters: bool = False) -> Iterator[Sandbox]:
    """A sandbox, with the model's eager results in it. `copy_parameters` is for a program that may write any."""
    with workload.set_apart() as apart:
        sandbox = Sandbox(apart, copy_parameters or workload.is_at_risk)
        with always(sandbox.close):
            sandbox.start()
            yield sandbox
            sandbox.require_unchanged(copies_too=True)


class Sandbox:
    """Runs functions on a workload's inputs, and undoes what each run changes."""

    def __init__(self, workload: Workload, copy_parameters: bool) -> None:
        self.workload, self.expected = workload, Observed()
        self._has_values, self._device, state = not workload.is_weightless(), workload.device(), workload.state()
        copied = state if copy_parameters else workload.written
        self._checkpoint = Checkpoint(state, has_values=self._has_values, copied=copied)
        self._needs_undo = self._is_observing = False
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        self._leaves = {name: tensor for name, tensor in tensors.items() if workload.grad and tensor.requires_grad}
        self._generators = self._generators_used = global_generators(self._device)
        self._cotangents = Cotangents()

    @property
    def draws_random_numbers(self) -> bool:
        return bool(self._generators_used)

    @property
    def written_names(self) -> list[str]:
        """Those of the tensors that a call writes."""
        return self._checkpoint.written_names

    def start(self) -> None:
        """Run the model eagerly: for the results to compare with, and to learn what a call changes."""
        try:
            self.expected = self._observe(self.workload.model, self._checkpoint.log if self._has_values else None)
        except FxlabError:
            raise
        except Exception as error:
            if not self.workload.grad and any(words in str(error) for words in ("require grad", "requires_grad")):
                problem = f"The model needs gradients, and a lab runs for inference ({brief(error)})."
                raise RunError(f"{problem} Pass grad=True.") from error
            raise RunError(f"The model fails in eager mode: {brief(error)}. Fix it, or its inputs.") from error

    def observe(self, function: Callable[..., Any]) -> Observed:
        """Copies of all that one seeded run returns, and of the state as it leaves it."""
        self.require_unchanged(copies_too=True)
        return self._observe(function, None)

    def in_float64(self, lean: int) -> Observed:
        """What `expected` would be without rounding."""
        return self._observe(self.workload.model, InFloat64(lean))

    def run(self, function: Callable[..., Any]) -> tuple[Any, dict[str, torch.Tensor | None]]:
        """The outputs and, with `grad`, the gradients by name. Call `undo` before the next run."""
        self._needs_undo = True
        # Taken now, as a write in place makes an input with a history another node.
        leaves = cast(list[torch.Tensor], [get_gradient_edge(t) if t.grad_fn else t for t in self._leaves.values()])
        outputs = function(*self.workload.args, **self.workload.kwargs)
        if distributed.is_active():  # an eager collective returns at once, and is waited for only when it is read
            for tensor in tensors_in(outputs).values():
                distributed.local_part(tensor)
        if not self._leaves:
            return outputs, {}
        gradients = self._cotangents.gradients(list(tensors_in(outputs).values()), leaves)
        return outputs, dict(zip(self._leaves, gradients, strict=True))

    def undo(self) -> None:
        self.require_unchanged(copies_too=False)
        self._undo_call()
        restore_all(self._generators_used)

    def _undo_call(self) -> None:
        self._checkpoint.undo()
        self._needs_undo = False
        torch.clear_autocast_cache()  # each call casts its weights, as a step under its own `autocast` does

    def close(self) -> None:
        """Undo a run that was cut short, wherever that was. It is safe to repeat this."""
        if self._is_observing:
            self._checkpoint.learn()
            self._checkpoint.claim(self._checkpoint.changed_copies())
        if self._is_observing or (self._needs_undo and not self._checkpoint.changed_otherwise()):
            self._undo_call()
        restore_all(self._generators)

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        """Each run draws the same random numbers, and the user's own draws are not disturbed."""
        generators = global_generators(self._device)
        random.seed(0)
        np.random.seed(0)
        if self._has_values:
            torch.default_generator.manual_seed(0)
            if self._device.type == "cuda":
                torch.cuda.default_generators[self._device.index or 0].manual_seed(0)
        try:
            yield
        finally:
            restore_all(generators)

    def _observe(self, function: Callable[..., Any], log: WriteLog | InFloat64 | None) -> Observed:
        self._is_observing = True
        try:
            observed = self._run_once(function, log)
        except Exception:
            with contextlib.suppress(StateChanged):
                self._claim_surprises(function)
            raise
        if claimed := self._claim_surprises(function):  # eager leaves these alone, so they are compared from now on
            as_before = self._copies(None, {}, None)
            self.expected |= {name: as_before[name] for name in claimed if name not in self.expected}
            return self._observe(function, log if isinstance(log, InFloat64) else None)
        return observed

    def _run_once(self, function: Callable[..., Any], log: WriteLog | InFloat64 | None) -> Observed:
        try:
            with self.seeded():
                seeds = global_generators(self._device) if log is self._checkpoint.log else []
                with log or contextlib.nullcontext():
                    outputs, gradients = self.run(function)
                if seeds:
                    pairs = zip(self._generators_used, seeds, strict=False)
                    self._generators_used = [generator for generator, seed in pairs if seed.changed()]
            self._checkpoint.learn()
            return self._copies(outputs, gradients, log if isinstance(log, InFloat64) else None)
        finally:
            self._checkpoint.learn()
            if name := self._checkpoint.changed_otherwise(copied_too=False):
                raise StateChanged(name, self.written_names)
            self._undo_call()

    def _claim_surprises(self, function: Callable[..., object]) -> list[str]:
        """A write of the function's happens again. One from another thread does not, and must stay."""
        surprises = self._checkpoint.changed_copies()
        as_found = [SavedTensor(saved.tensor) for saved in surprises]
        keep_values(as_found)
        restore_all(surprises)
        if surprises:
            with contextlib.suppress(Exception):  # the first run's error is on its way
                self._run_once(function, None)
            if not any(saved.changed() for saved in surprises):
                restore_all(as_found)
                self._is_observing = False
                raise StateChanged(next(iter(surprises.values())), self.written_names)
            self._checkpoint.claim(surprises)
            self._undo_call()
            self.workload.written.update(surprises.values())
        self._is_observing = False
        return list(surprises.values())

    def require_unchanged(self, copies_too: bool) -> None:
        copies = self._checkpoint.changed_copies(parameters_too=False) if copies_too else {}
        if name := self._checkpoint.changed_otherwise() or next(iter(copies.values()), None):
            raise StateChanged(name, self.written_names)

    def _copies(self, outputs: object, gradients: dict[str, torch.Tensor | None], mode: InFloat64 | None) -> Observed:
        copy = mode.exact if mode else lambda tensor: tensor.detach().clone()
        found = dict(walk(outputs, "output")) | {f"gradient[{name}]": value for name, value in gradients.items()}
        state = self.workload.state()
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
                if not self._checkpoint.is_read_only(name):
                    found[name] = value
                if value.is_leaf and value.grad is not None and self._checkpoint.calls_write:
                    found[f"{name}.grad"] = value.grad
        shared = shared_memory(dict(walk(outputs, "output")), state) if self._has_values else {}
        numeric = ((place, x) for place, x in found.items() if isinstance(x, torch.Tensor | int | float))
        return shared | {place: copy(x) if isinstance(x, torch.Tensor) else x for place, x in numeric}
