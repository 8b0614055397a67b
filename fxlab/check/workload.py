"""A model with its inputs, and the modes that it runs in."""

from __future__ import annotations

import contextlib
import functools
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fxlab.check.interrupts import always
from fxlab.check.objects import state_of
from fxlab.check.saved import restore_all, stand_in, structure_of
from fxlab.errors import MissingFileError, UsageError, WrongTypeError, brief
from fxlab.files import PathLike, as_path
from fxlab.graph._torch import graphs, origin

Model = Callable[..., object] | ExportedProgram | PathLike
Autocast = tuple[tuple[str, torch.dtype], ...]  # the device types for which it is on, each with its dtype


def keeping_grad_mode() -> contextlib.AbstractContextManager[None]:
    """torch's own blocks leave it changed if an interrupt lands as they begin or end."""
    return always(functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()))


def load_program(path: PathLike) -> ExportedProgram:
    """This runs torch's loader, which may unpickle: the file must be trusted."""
    path = as_path(path)
    if not path.is_file():
        raise MissingFileError(f"{path} is not a file. Pass a model, or a .pt2 file that torch.export.save wrote.")
    remedy = "Write it with torch.export.save(torch.export.export(model, args), path)."
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is not an exported program. {remedy}")
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise UsageError(f"torch cannot load {path} as an exported program ({brief(error)}). {remedy}") from error


@dataclass(frozen=True)
class Workload:
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: bool = False
    autocast: Autocast = ()  # as it was at `explore`: it is set per thread, and the workbench measures in another
    written: set[str] = field(default_factory=set)  # the tensors that calls were seen to write behind torch's back
    is_at_risk: bool = False  # whether code is about to run that may write any parameter

    @classmethod
    def of(cls, model: Model, args: object, kwargs: Mapping[str, object] | None, grad: bool) -> Workload:
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise WrongTypeError(f"kwargs is a {type(kwargs).__name__}. Pass several inputs as one tuple: (x, y).")
        if isinstance(args, Mapping):
            raise WrongTypeError("args is a mapping. Pass keyword inputs as explore(model, (), inputs).")
        inputs = tuple(args) if isinstance(args, tuple | list) else (args,)
        if isinstance(model, str | os.PathLike):
            model = load_program(model)
        if isinstance(model, ExportedProgram):
            if not inputs and not kwargs:
                if model.example_inputs is None:
                    raise WrongTypeError("This exported program holds no example inputs. Pass some as args.")
                inputs, kwargs = model.example_inputs
            model = model.module()
        if not callable(model):
            raise WrongTypeError(f"The model is a {type(model).__name__}. Pass a module or a function.")
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        autocast = tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)
        return cls(origin.unwrap_compiled(model), inputs, dict(kwargs or {}), grad, autocast)

    @property
    def name(self) -> str:
        return str(getattr(self.model, "__name__", type(self.model).__name__))

    def state(self) -> dict[str, object]:
        """All that a call may change, by name."""
        return state_of([("inputs", (self.args, self.kwargs)), ("", self.model)])

    def tensors(self) -> list[torch.Tensor]:
        return [value for value in self.state().values() if isinstance(value, torch.Tensor)]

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
    def set_apart(self) -> Iterator[Workload]:
        """In its own modes, and with tensors whose use cannot reach the user's autograd graph."""
        with graphs.unset_fake_temporarily(), self.grad_mode(), contextlib.ExitStack() as modes:
            for kind, dtype in self.autocast:
                modes.enter_context(torch.autocast(kind, dtype))
            yield modes.enter_context(self._on_fake_tensors() if self.is_weightless() else self._cut_off())

    @contextlib.contextmanager
    def _on_fake_tensors(self) -> Iterator[Workload]:
        """On the meta device the matcher skips every node, and Hugging Face's cache fails. Fake CPU tensors work."""
        mode = graphs.FakeTensorMode(allow_non_fake_inputs=True)

        def fake(tensor: torch.Tensor) -> torch.Tensor:
            made = graphs.fake_like(tensor, mode, "cpu" if tensor.is_meta else None)
            return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made

        with self._replacing(lambda tensor: True, fake) as workload, mode:
            yield workload

    def _cut_off(self) -> contextlib.AbstractContextManager[Workload]:
        """A backward pass must stop at an input or a hidden state, or it would free the graph that the user's needs."""
        if not (self.grad and any(tensor.grad_fn for tensor in self.tensors())):
            return contextlib.nullcontext(self)
        return self._replacing(lambda t: not t.is_leaf, lambda t: stand_in(t.detach().requires_grad_(), t))

    @contextlib.contextmanager
    def _replacing(
        self, chosen: Callable[[torch.Tensor], bool], make: Callable[[torch.Tensor], torch.Tensor]
    ) -> Iterator[Workload]:
        """With other tensors among the inputs and the modules' attributes."""
        other = functools.cache(make)  # tied tensors stay tied

        def is_chosen(value: object) -> bool:
            return isinstance(value, torch.Tensor) and chosen(value)

        modules = [value for value in self.state().values() if isinstance(value, nn.Module)]
        originals = [saved for module in modules for saved in structure_of(module)]
        with always(lambda: restore_all(originals)):
            for module in modules:
                for table in (vars(module), vars(module)["_parameters"], vars(module)["_buffers"]):
                    for name, value in table.items():
                        if any(map(is_chosen, value if isinstance(value, tuple | list) else [value])):
                            table[name] = graphs.pytree.tree_map_only(is_chosen, other, value)
            args, kwargs = graphs.pytree.tree_map_only(is_chosen, other, (self.args, self.kwargs))
            yield replace(self, args=args, kwargs=kwargs)
