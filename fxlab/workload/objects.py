"""Walking the Python objects that models take and return."""

import functools
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, str, bytes, nn.Module, torch.Tensor)


def children(value: Any) -> list[tuple[str, Any]]:
    """What a container or a plain object holds, each with the way to reach it."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, _OPAQUE) or type(value).__module__.partition(".")[0] in ("logging", "threading", "torch"):
        return []
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return [(f".{name}", getattr(value, name, None)) for name in names if not str(name).startswith("__")]


def walk(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """`value` and all that it holds. Modules are not entered, and a container is entered once."""
    pending, entered = [(path, value)], set()
    while pending:
        path, value = pending.pop()
        yield path, value
        if id(value) not in entered:
            entered.add(id(value))
            pending += [(path + step, item) for step, item in reversed(children(value))]


def tensors_in(value: Any, path: str = "") -> dict[str, torch.Tensor]:
    return {place: item for place, item in walk(value, path) if isinstance(item, torch.Tensor)}


def modules_of(*roots: Any) -> list[nn.Module]:
    """The modules that these objects are, hold or, if they are functions, refer to."""
    found: dict[int, nn.Module] = {}
    pending, seen = list(roots), set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, nn.Module):
            found.update((id(module), module) for module in value.modules())
        elif isinstance(value, functools.partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, types.MethodType):
            pending.append(value.__self__)
        elif isinstance(value, types.FunctionType):
            pending += _referred_to(value)
        else:
            pending += [item for _, item in children(value)]
    return list(found.values())


def _referred_to(function: types.FunctionType) -> list[Any]:
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    own = [v for v in values if isinstance(v, types.FunctionType) and v.__globals__ is function.__globals__]
    return own + [
        v for v in (*values, *(function.__defaults__ or ())) if isinstance(v, nn.Module | list | tuple | dict)
    ]
