"""Walking the Python objects that models take, return and hold."""

import contextlib
import functools
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, str, bytes, nn.Module, torch.Tensor)
_FOREIGN_PACKAGES = ("logging", "threading", "torch")
# What a function's globals may hold of a model's state. Anything else there, such as a lab, is left alone.
_STATE = (nn.Module, Optimizer, torch.Tensor, list, tuple, dict, set, deque, *GENERATORS)

Children = list[tuple[str, object]]  # each with the way to reach it from its holder


def children(value: object) -> Children:
    """What a container or a plain object holds."""
    if isinstance(value, Mapping):
        # An optimiser's state has tensors as its keys.
        keys = (repr(key) if isinstance(key, str | int) else f"#{index}" for index, key in enumerate(value))
        return [(f"[{key}]", item) for key, item in zip(keys, value.values(), strict=True)]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, _OPAQUE) or type(value).__module__.partition(".")[0] in _FOREIGN_PACKAGES:
        return []
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return [(f".{name}", getattr(value, name, None)) for name in names if not str(name).startswith("__")]


def walk(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """`value` and all that it holds. Modules are not entered, and a container is entered once."""
    pending, entered = [(path, value)], set()
    while pending:
        path, value = pending.pop()
        yield path, value
        if id(value) not in entered:
            entered.add(id(value))
            pending += [(path + step, item) for step, item in reversed(children(value))]


def tensors_in(value: object) -> dict[str, torch.Tensor]:
    return {place: item for place, item in walk(value) if isinstance(item, torch.Tensor)}


def state_of(roots: Iterable[tuple[str, object]]) -> dict[str, object]:
    """Each object that a call may change, once, under its shortest name. Functions lead to what they refer to."""
    found: dict[int, tuple[str, object]] = {}
    pending = deque(roots)
    while pending:
        path, value = pending.popleft()
        if id(value) not in found and not isinstance(value, str | int | float | types.NoneType):
            found[id(value)] = (path.lstrip("."), value)
            pending += [(path + step, item) for step, item in _state_children(value)]
    names: dict[str, object] = {}
    for path, value in found.values():
        names[path if path not in names else f"{path}#{len(names)}"] = value
    return names


def weights_behind(code: Iterable[object]) -> list[torch.Tensor]:
    """The parameters and buffers that these functions or objects refer to, and so could write."""
    roots = [
        ("", part) for item in code for part in (item, *vars(type(item)).values()) if part is item or callable(part)
    ]
    found = state_of(roots).values()
    buffers = [buffer for value in found if isinstance(value, nn.Module) for buffer in value.buffers(recurse=False)]
    return [*(value for value in found if isinstance(value, nn.Parameter)), *buffers]


def _state_children(value: object) -> Children:
    if isinstance(value, nn.Module):
        attributes = {name: item for name, item in vars(value).items() if "hook" not in name}
        for table in MODULE_TABLES:
            attributes |= attributes.pop(table, {})
        return [(f".{name}", item) for name, item in attributes.items()]
    if isinstance(value, Optimizer):
        return [(".state", value.state), (".param_groups", value.param_groups)]
    if isinstance(value, functools.partial):
        return [("", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, types.MethodType):
        return [("", value.__self__)]
    if isinstance(value, types.FunctionType):
        return [(f".{name}", item) for name, item in _referred_to(value).items()]
    return children(value)


def _referred_to(function: types.FunctionType) -> dict[str, object]:
    values = {name: function.__globals__.get(name) for name in _names_in(function.__code__)}
    values |= {f"default{index}": value for index, value in enumerate(function.__defaults__ or ())}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents

    def is_state(value: object) -> bool:
        if isinstance(value, types.FunctionType):
            return value.__globals__ is function.__globals__
        return isinstance(value, _STATE) or type(value).__module__ == function.__module__

    return {name: value for name, value in values.items() if is_state(value)}


def _names_in(code: types.CodeType) -> list[str]:
    inner = (name for value in code.co_consts if isinstance(value, types.CodeType) for name in _names_in(value))
    return [*code.co_names, *inner]
