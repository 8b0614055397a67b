"""Running a watcher so that it cannot stop what it observes: if its own code fails, it drops out alone."""

import contextlib
import functools
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

import torch

from fxlab.errors import UsageError, brief, warn
from fxlab.graph._torch.hooks import Around, hooked
from fxlab.trace.paths import without_paths

NEWEST_TESTED = (2, 16)  # release of torch
Inner = Callable[..., object]  # the function proper, which a hook is given to call
Start = Callable[["Watch"], None]
OnFailure = Callable[[Exception], None]


@functools.cache  # so that it warns once
def warn_if_untested(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) > NEWEST_TESTED:
        warn(
            f"fxlab is tested up to torch {'.'.join(map(str, NEWEST_TESTED))}, and this is {version}. If it cannot see "
            "some part of a compile, it will say so."
        )


class Watch:
    """What a watcher sets its hooks with. They last until the watching ends, or until the watcher drops out.

    If it drops out, `unseen[what]` says so and why, and `on_failure` hears of the error.
    """

    def __init__(self, what: str, unseen: dict[str, str], thread: int | None, on_failure: OnFailure) -> None:
        self.thread = thread  # the only one that is observed, if not all are
        self._what, self._unseen, self._on_failure = what, unseen, on_failure
        self._has_failed = False
        self.blocks = contextlib.ExitStack()  # is closed when the hooks end

    def hook(self, function: object, around: Around) -> None:
        """Make `function(...)` call `around(function, ...)`. A dotted name is imported now."""
        self.blocks.enter_context(self.hooked(function, around))

    def hooked(self, function: object, around: Around) -> AbstractContextManager[None]:
        """As `hook`, for the length of a block."""
        found = pkgutil.resolve_name(function) if isinstance(function, str) else function
        return hooked(found, self.guarded(around), self.thread)

    def close(self) -> None:
        with self.contained():
            self.blocks.close()

    def guarded(self, around: Around) -> Around:
        """`around`, except that the call which it wraps takes place exactly once, whatever `around` itself raises."""

        def call(inner: Inner, /, *args: object, **kwargs: object) -> object:
            if self._has_failed:
                return inner(*args, **kwargs)
            results: list[object] = []
            errors: list[Exception] = []

            def noted(*args: object, **kwargs: object) -> object:
                try:
                    results.append(inner(*args, **kwargs))
                except Exception as error:
                    errors.append(error)
                    raise
                return results[-1]

            try:
                return around(noted, *args, **kwargs)
            except Exception as error:
                if error in errors or isinstance(error, UsageError):
                    errors.clear()  # its traceback holds this frame
                    raise
                self._drop_out(error)
            if errors:
                raise errors.pop()
            return results[-1] if results else inner(*args, **kwargs)

        return call

    @contextlib.contextmanager
    def contained(self) -> Iterator[None]:
        """For a watcher's code that wraps no call, such as a callback."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            self._drop_out(error)

    def _drop_out(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._unseen.setdefault(self._what, f"{self._what} ({without_paths(brief(error))})")
            self._on_failure(error)
            self.close()


@contextlib.contextmanager
def watching(
    watchers: Mapping[str, Start], unseen: dict[str, str], thread: int | None, on_failure: OnFailure = lambda _: None
) -> Iterator[None]:
    """Run watchers, keyed by what each sees, during the block. One warning at its end names those that dropped out."""
    known = len(unseen)
    try:
        with contextlib.ExitStack() as running:
            for what, start in watchers.items():
                watch = Watch(what, unseen, thread, on_failure)
                running.callback(watch.close)
                with watch.contained():
                    start(watch)
            yield
    finally:
        if listed := "; ".join(list(unseen.values())[known:]):
            warn(
                f"With torch {torch.__version__}, fxlab could not see, or switch off, all of these: {listed}. The "
                "compile went on. A newer fxlab may know this torch."
            )
