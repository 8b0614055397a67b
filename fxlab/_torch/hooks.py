"""Putting a recorder's hooks into torch, and taking them out again."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_suspended = ContextVar("fxlab_suspended", default=False)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide fxlab's own work (trials on copies, generating a kernel) from whatever is recording."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


@contextlib.contextmanager
def wrapped(owner: type, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Make `owner.name(...)` call `around(inner, ...)` for the length of the block."""
    previous, inner = vars(owner)[name], getattr(owner, name)

    @functools.wraps(inner)
    def hook(*args: Any, **kwargs: Any) -> Any:
        if hook.closed or _suspended.get():  # type: ignore[attr-defined]
            return inner(*args, **kwargs)
        return around(inner, *args, **kwargs)

    vars(hook).update(closed=False, previous=previous)
    setattr(owner, name, staticmethod(hook) if isinstance(previous, staticmethod) else hook)
    try:
        yield
    finally:
        vars(hook)["closed"] = True
        # Blocks in different threads may end out of order. A closed hook passes calls on until it is uppermost.
        while getattr(getattr(owner, name), "closed", False):
            setattr(owner, name, getattr(owner, name).previous)
