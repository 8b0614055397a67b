"""A model with its inputs, run in a way that leaves both as they were."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fxlab._torch import distributed, dynamo, graphs
from fxlab.errors import RunError, WrongTypeError, brief
from fxlab.workload.checkpoint import Checkpoint
from fxlab.workload.objects import modules_of, tensors_in, walk

Observed = dict[str, Any]  # what a run returned or left behind, by the way to reach it


@dataclass(frozen=True)
class Workload:
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: bool = False

    @classmethod
    def of(cls, model: Any, args: Any, kwargs: Mapping[str, Any] | None, grad: bool) -> Workload:
        if not callable(model):
            raise WrongTypeError(f"The model is a {type(model).__name__}. Pass a module or a function.")
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise WrongTypeError(f"kwargs is a {type(kwargs).__name__}. Pass several inputs as one tuple: (x, y).")
        if isinstance(args, Mapping):
            raise WrongTypeError("args is a mapping. Pass keyword inputs as explore(model, (), inputs).")
        args = tuple(args) if isinstance(args, tuple | list) else (args,)
        return cls(dynamo.unwrap_compiled(model), args, dict(kwargs or {}), grad)

    @property
    def name(self) -> str:
        return str(getattr(self.model, "__name__", type(self.model).__name__))

    def modules(self) -> list[nn.Module]:
        return modules_of(self.model, self.args, self.kwargs)

    def tensors(self) -> list[torch.Tensor]:
        weights = [t for m in self.modules() for t in (*m.parameters(recurse=False), *m.buffers(recurse=False))]
        return [*weights, *tensors_in((self.args, self.kwargs)).values()]

    def device(self) -> torch.device:
        devices = [tensor.device for tensor in self.tensors() if tensor.device.type not in ("cpu", "meta")]
        return devices[0] if devices else torch.device("cpu")

    def is_weightless(self) -> bool:
        return any(tensor.is_meta or isinstance(tensor, graphs.FakeTensor) for tensor in self.tensors())

    @contextlib.contextmanager
    def grad_mode(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.set_grad_enabled(self.grad):
            yield

    @contextlib.contextmanager
    def sandbox(self, seed: int = 0) -> Iterator[Sandbox]:
        """Run the model eagerly, note what that changes, and put it all back at the end."""
        device, weightless, python_rng = self.device(), self.is_weightless(), random.getstate()
        rng = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=_rng_type(device))
        with graphs.unset_fake_temporarily(), rng, self.grad_mode(), contextlib.ExitStack() as stack:
            stack.callback(random.setstate, python_rng)
            workload = stack.enter_context(self._on_fake_tensors()) if weightless else self
            checkpoint = Checkpoint(workload.modules(), (workload.args, workload.kwargs), copy_tensors=not weightless)
            stack.callback(checkpoint.restore)
            sandbox = Sandbox(workload, checkpoint, seed, weightless)
            try:
                sandbox.expected = sandbox.observe(self.model, watch=not weightless)
            except Exception as error:
                raise RunError(f"The model fails in eager mode: {brief(error)}. Fix it, or its inputs.") from error
            yield sandbox

    @contextlib.contextmanager
    def _on_fake_tensors(self) -> Iterator[Workload]:
        """On the meta device the matcher skips every node, and Hugging Face's cache fails. Fake CPU tensors work."""
        mode, fakes = graphs.FakeTensorMode(allow_non_fake_inputs=True), dict[int, torch.Tensor]()

        def fake(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in fakes:
                made = graphs.fake_like(tensor, mode, "cpu" if tensor.is_meta else None)
                is_parameter = isinstance(tensor, nn.Parameter)
                fakes[id(tensor)] = nn.Parameter(made, tensor.requires_grad) if is_parameter else made
            return fakes[id(tensor)]

        originals = Checkpoint(self.modules(), (), copy_tensors=False)
        try:
            for module in self.modules():
                for table in (vars(module), vars(module)["_parameters"], vars(module)["_buffers"]):
                    table.update({name: fake(t) for name, t in table.items() if isinstance(t, torch.Tensor)})
            args, kwargs = graphs.pytree.tree_map_only(torch.Tensor, fake, (self.args, self.kwargs))
            with mode:
                yield replace(self, args=args, kwargs=kwargs)
        finally:
            originals.restore()


def _rng_type(device: torch.device) -> str:
    return "cuda" if device.type == "cpu" else device.type


class Sandbox:
    """Every run in it starts from the same weights, inputs and random state."""

    def __init__(self, workload: Workload, checkpoint: Checkpoint, seed: int, weightless: bool) -> None:
        self.workload, self.expected = workload, Observed()
        self._checkpoint, self._seed, self._weightless = checkpoint, seed, weightless
        self._device = workload.device()
        self._leaves = list({id(t): t for t in workload.tensors() if t.requires_grad}.values()) if workload.grad else []

    def run(self, function: Callable[..., Any]) -> tuple[Any, list[torch.Tensor | None]]:
        """The outputs and, with `grad`, the gradients. Call `undo` before the next run."""
        outputs = function(*self.workload.args, **self.workload.kwargs)
        if distributed.is_active():  # an eager collective returns at once, and is waited for only when it is read
            for tensor in tensors_in(outputs).values():
                distributed.local_part(tensor)
        roots = [t for t in tensors_in(outputs).values() if t.requires_grad] if self._leaves else []
        if not roots:
            return outputs, []
        # The outputs serve as their own cotangents: with ones, a softmax's gradient would be zero whatever it did.
        return outputs, list(torch.autograd.grad(roots, self._leaves, [t.detach() for t in roots], allow_unused=True))

    def undo(self) -> None:
        self._checkpoint.undo_run()

    def observe(self, function: Callable[..., Any], watch: bool = False) -> Observed:
        """Copies of all that one seeded run returns, and of the inputs and buffers as it leaves them."""
        random.seed(self._seed)
        if not self._weightless:
            torch.default_generator.manual_seed(self._seed)
            if self._device.type == "cuda":
                torch.cuda.default_generators[self._device.index or 0].manual_seed(self._seed)
        try:
            with self._checkpoint if watch else contextlib.nullcontext():
                outputs, gradients = self.run(function)
            return self._copies(outputs, gradients)
        finally:
            self._checkpoint.undo_run()
            self._checkpoint.restore()

    def _copies(self, outputs: Any, gradients: Any) -> Observed:
        left = tensors_in((self.workload.args, self.workload.kwargs), "inputs")
        found = dict(walk(outputs, "output")) | dict(walk(gradients, "gradient")) | self._checkpoint.tensors | left
        return {
            place: value.detach().clone() if isinstance(value, torch.Tensor) else value
            for place, value in found.items()
            if isinstance(value, torch.Tensor | int | float)
        }
