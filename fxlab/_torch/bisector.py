"""torch's `CompilerBisector`, which switches parts of `torch.compile` off until the results are right."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

from torch._inductor import compiler_bisector
from torch._inductor.compiler_bisector import CompilerBisector

_FX_PASSES = ("pre_grad_passes", "joint_graph_passes", "post_grad_passes")


class Bisection(NamedTuple):
    backend: str  # the simplest with which the results are wrong
    subsystem: str  # or a setting
    detail: str  # such as the op whose lowering is at fault


def bisect(is_right: Callable[[str], bool], with_passes: bool) -> Bisection | None:
    """`is_right` compiles anew with the backend of that name. None means that every compile was right."""
    subsystems = dict(compiler_bisector.BACKENDS)
    if not with_passes:  # without a pass that is right, a later fault may merely stay hidden
        subsystems["inductor"] = [part for part in subsystems["inductor"] if part.name not in _FX_PASSES]
    with mock.patch.dict(compiler_bisector.BACKENDS, subsystems), contextlib.redirect_stdout(io.StringIO()):
        found = CompilerBisector.do_bisect(lambda: is_right(CompilerBisector.get_backend() or "inductor"))
    return Bisection(found.backend, found.subsystem or "", found.debug_info or "") if found else None


@contextlib.contextmanager
def keeping_backend() -> Iterator[None]:
    """During a bisection, `torch.compile(...)` would put the bisector's backend in place of the one it is given."""
    with mock.patch.object(CompilerBisector, "get_backend", return_value=None):
        yield
