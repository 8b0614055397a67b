"""Errors that users can cause, each with the cause and the remedy, and the log of those that they need not see."""

import contextlib
import difflib
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

log = logging.getLogger("fxlab")


class FxlabError(Exception):
    """Base class of every error that fxlab raises on purpose."""

    # If a compile failed: the `Trace` up to there, the pattern or pass at fault, and a `Verification` that says more.
    trace: Any = None
    culprit: str | None = None
    verification: Any = None


class UsageError(FxlabError, ValueError):
    """An argument, or a combination of arguments, that cannot work."""


class WrongTypeError(UsageError, TypeError):
    """An argument of the wrong kind."""


class NoSuchAttributeError(UsageError, AttributeError):
    """An assignment that would have no effect."""


class RunError(FxlabError, RuntimeError):
    """A model, a pass or a target failed, or cannot run on this machine."""


class TraceFileError(FxlabError, ValueError):
    """A file is not a trace that this version can read."""


class PathError(FxlabError, OSError):
    """A file could not be opened or written."""


class MissingFileError(PathError, FileNotFoundError):
    """A file does not exist."""


class UnknownNameError(UsageError, KeyError):
    """No pattern, pass or target has this name."""

    def __str__(self) -> str:  # KeyError would show the repr of the message
        return str(self.args[0])


class FxlabWarning(UserWarning):
    """fxlab went on, but not in the way that was asked for."""


def warn(message: str) -> None:
    warnings.warn(message, FxlabWarning, stacklevel=2)


@contextlib.contextmanager
def attempt(what: str) -> Iterator[None]:
    """For an experiment that may well fail: an error ends the block, and is only logged."""
    try:
        yield
    except Exception:
        log.debug("Failed: %s", what, exc_info=True)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> UnknownNameError:
    choices = sorted(set(known))
    if not choices:
        return UnknownNameError(f"No {kind} is called {name!r}: none was seen.")
    if close := difflib.get_close_matches(str(name), choices, n=3):
        return UnknownNameError(f"No {kind} is called {name!r}. Did you mean {' or '.join(map(repr, close))}?")
    nearest = difflib.get_close_matches(str(name), choices, n=8, cutoff=0)
    return UnknownNameError(f"No {kind} is called {name!r}. The nearest names are: {', '.join(nearest)}.")


def brief(error: BaseException) -> str:
    """An error's type and first line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
