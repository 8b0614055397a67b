"""`fxlab record`: running a script as Python would, under a recording.

The processes that it starts, as torchrun and vLLM do, are recorded too. Each gets a file of its own.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import glob
import json
import multiprocessing.util
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from fxlab.errors import UnknownNameError
from fxlab.files import TRACE
from fxlab.graph._torch.hooks import hooked, when_imported
from fxlab.trace.trace import Trace

if TYPE_CHECKING:
    from fxlab.recording.record import Recording

_JOB_VARIABLE = "FXLAB_RECORD"


@dataclasses.dataclass(frozen=True)
class Job:
    """What the command line asked for."""

    output: str
    title: str
    disable: list[str]
    passes: list[str]
    explain: list[str]
    codegen: bool

    def path(self, *parts: str) -> Path:
        """`run.fxtrace`, or with parts `run.rank0.fxtrace`."""
        output = Path(self.output)
        return output.with_name(".".join([output.stem, *parts]) + output.suffix) if parts else output

    def ask(self, trace: Trace) -> Iterator[UnknownNameError]:
        """The trace keeps the explanations that it was asked for. One bad name must not lose the run."""
        for name in self.explain:
            try:
                trace.explain(name)
            except UnknownNameError as error:
                yield error

    def save(self, trace: Trace, path: Path) -> None:
        if not trace.steps and TRACE.holds(path):
            return say(f"{path.name} is left as it was, since this process recorded no step.")
        trace.title = self.title
        trace.save(path)
        say(f"wrote {path.name}: {repr(trace).strip('<>')}")


def say(message: object) -> None:
    print(f"fxlab: {message}", file=sys.stderr)


def record_script(job: Job, script: Path, args: list[str]) -> int:
    """The script's exit status, or 2 if it succeeded and a name in the job was wrong, or nothing was recorded."""
    from fxlab.recording.record import NOTHING_RECORDED, Recording

    started, process = time.time(), os.getpid()
    output = job.path(*_rank_suffix()) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else job.path()
    TRACE.require_replaceable(output)  # before the script has run for an hour
    with _as_main(script, args) as module:
        recording = Recording(job.disable, job.passes, job.codegen)
        with recording.watching(), _recording_children(job, recording):
            status = _run(script, module)
    if os.getpid() != process:  # the script forked, and this is the child
        output = job.path(f"pid{os.getpid()}")
    trace = recording.finish()
    files = output.parent.glob(f"{glob.escape(job.path().stem)}.*")
    children = [path for path in files if ".pid" in path.name and path.stat().st_mtime >= started - 1]
    # A launcher compiles nothing itself. Its children have checked the names.
    mistakes = [] if children and not trace.steps else [*recording.mistakes(), *job.ask(trace)]
    messages = [*mistakes, *([NOTHING_RECORDED] if not (trace.steps or children or status) else ())]
    for message in messages:
        say(message)
    job.save(trace, output)
    return status or 2 * bool(messages)


@contextlib.contextmanager
def _as_main(script: Path, args: list[str]) -> Iterator[ModuleType]:
    module, before = ModuleType("__main__"), (sys.modules["__main__"], sys.argv, sys.path)
    module.__file__ = str(script.absolute())
    on_terminate = _exit_on_terminate()
    sys.modules["__main__"] = module
    sys.argv, sys.path = [str(script), *args], [str(script.resolve().parent), *sys.path]
    try:
        yield module
    finally:
        sys.modules["__main__"], sys.argv, sys.path = before
        signal.signal(signal.SIGTERM, on_terminate)


def _run(script: Path, module: ModuleType) -> int:
    try:
        exec(compile(script.read_bytes(), str(module.__file__), "exec", dont_inherit=True), vars(module))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exc()
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


@contextlib.contextmanager
def _recording_children(job: Job, recording: Recording) -> Iterator[None]:
    """A new Python finds the job in its environment. A forked one carries on with its parent's recording."""
    folders = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(folders), _JOB_VARIABLE: json.dumps(dataclasses.asdict(job))}
    _follow_forks(job, recording)
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def record_when_torch_compiles() -> None:
    """In a new process. Most never compile, and must not pay for importing Inductor."""
    job, for_good = Job(**json.loads(os.environ[_JOB_VARIABLE])), contextlib.ExitStack()
    triggers = contextlib.ExitStack()

    def start(inner: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        triggers.close()
        from fxlab.recording.record import Recording

        recording = Recording(job.disable, job.passes, job.codegen)
        for_good.enter_context(recording.watching())
        _save_at_exit(job, recording)
        _follow_forks(job, recording)
        return inner(*args, **kwargs)

    def wait_for_a_graph(torch: ModuleType) -> None:
        for function in (torch.compile, torch.export.export, torch.fx.GraphModule.__init__):
            triggers.enter_context(hooked(function, start))

    for_good.enter_context(when_imported(["torch"], wait_for_a_graph))
    atexit.register(for_good.pop_all)  # which also keeps the blocks open until then


def _rank_suffix() -> list[str]:
    return [f"rank{os.environ['RANK']}"] if os.environ.get("RANK", "").isdigit() else []


def _exit_on_terminate() -> signal.Handlers | Callable[..., object] | int | None:
    """Launchers end their workers with SIGTERM, and the trace must still be saved. Returns the old handler."""
    return signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _follow_forks(job: Job, recording: Recording) -> None:
    def in_child(recording: Recording) -> None:
        recording.start_over()
        _save_at_exit(job, recording)

    multiprocessing.util.register_after_fork(recording, in_child)


def _save_at_exit(job: Job, recording: Recording) -> None:
    """multiprocessing runs its finalizers at any exit, also in a forked worker, where `atexit` is skipped."""

    def save() -> None:
        if (trace := recording.finish()).steps:
            for mistake in (*recording.mistakes(), *job.ask(trace)):
                say(f"in process {os.getpid()}: {mistake}")
            job.save(trace, job.path(*_rank_suffix(), f"pid{os.getpid()}"))

    multiprocessing.util.Finalize(None, save, exitpriority=0)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with contextlib.suppress(ValueError):  # only the main thread may set one
            _exit_on_terminate()
