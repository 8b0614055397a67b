"""torch's `CompilerBisector`, which switches parts of `torch.compile` off until the results are right."""

import contextlib
import io
import threading
from collections.abc import Callable

from torch._inductor.compiler_bisector import CompilerBisector

from fxlab.graph._torch.hooks import hooked
from fxlab.graph._torch.watching import Inner

_FX_PASSES = ("pre_grad_passes", "joint_graph_passes", "post_grad_passes")


def bisect(is_right: Callable[[str], bool], with_passes: bool) -> list[str]:
    """The simplest wrong backend, then its subsystem and a detail such as an op. `is_right` compiles with a backend."""

    def disable(inner: Inner, cls: type, backend: str, subsystem: str, *args: object, **kwargs: object) -> object:
        # Without a pass that is right, a later fault may merely stay hidden.
        return inner(cls, backend, subsystem, *args, **kwargs) and (with_passes or subsystem not in _FX_PASSES)

    with hooked(CompilerBisector.disable_subsystem, disable), contextlib.redirect_stdout(io.StringIO()):
        found = CompilerBisector.do_bisect(lambda: is_right(CompilerBisector.get_backend() or "inductor"))
    return list(filter(None, (found.backend, found.subsystem, found.debug_info))) if found else []


def keeping_backend() -> contextlib.AbstractContextManager[None]:
    """During a bisection, `torch.compile(...)` would put the bisector's backend in place of the one it is given."""
    return hooked(CompilerBisector.get_backend, lambda *_: None, threading.get_ident())
