"""`fxlab.record`: observing anyone's compile."""

import contextlib
import platform
from collections.abc import Iterable, Iterator

import torch

from fxlab._torch import dynamo
from fxlab.errors import WrongTypeError, unknown_name
from fxlab.evidence.history import History
from fxlab.explain.explainer import Explainer
from fxlab.plumbing.version import VERSION
from fxlab.recording.recorder import Recorder
from fxlab.trace.records import BETWEEN_PASSES, CAPTURE, LOWERING, Switch
from fxlab.trace.trace import Trace


@contextlib.contextmanager
def record(disable: Iterable[str] = ()) -> Iterator[Trace]:
    """Record every pass that runs in the block. The trace is filled in when the block ends, also by an exception.

        with fxlab.record() as trace:
            torch.compile(model)(x)

    `disable` names patterns and passes to leave out. Dynamo's in-memory code is dropped on entry, so that models
    compiled before are compiled again, and on exit if anything was disabled. Disk caches are bypassed, never cleared.
    """
    names = [disable] if isinstance(disable, str) or not isinstance(disable, Iterable) else list(disable)
    if not all(isinstance(name, str) for name in names):
        raise WrongTypeError("disable takes the names of patterns and passes. Pass a list of strings.")
    recorder, trace = Recorder(names), Trace()
    dynamo.forget_compiled_code()
    try:
        with recorder.watching_compiles():
            yield trace
    finally:
        if names:
            dynamo.forget_compiled_code()
        vars(trace).update(vars(trace_of(recorder.finish())))
    for name in recorder.unused:
        raise unknown_name("pattern or pass that ran", name, recorder.known_names())


def trace_of(histories: list[History], title: str = "", switches: tuple[Switch, ...] | None = None) -> Trace:
    switches = switches_seen(histories) if switches is None else switches
    versions = (("fxlab", VERSION), ("torch", str(torch.__version__)), ("python", platform.python_version()))
    explainer = Explainer(histories, idle=[switch.name for switch in switches if switch.kind == "pattern"])
    return Trace(title, versions, [step for h in histories for step in h.steps], switches, _explainer=explainer)


def switches_seen(histories: list[History]) -> tuple[Switch, ...]:
    switches: dict[tuple[str, str], Switch] = {}

    def add(switch: Switch) -> None:
        if not switch.on or (switch.kind, switch.name) not in switches:
            switches[switch.kind, switch.name] = switch

    for history in histories:
        for step in history.steps:
            if step.name not in (CAPTURE, LOWERING, BETWEEN_PASSES):
                add(Switch("pass", step.name, not step.skipped))
        for sweep in history.sweeps:
            for identity, entry in sweep.entries:
                add(Switch("pattern", identity.name, id(entry) not in sweep.off, identity.source, identity.doc))
    return tuple(switches.values())
