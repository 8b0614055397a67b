"""What a rank's process does, and how its function, result and errors travel between it and its launcher."""

import datetime
import faulthandler
import linecache
import marshal
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from fxlab.errors import UsageError, brief
from fxlab.files import write_atomically
from fxlab.graph._torch import distributed
from fxlab.processes import end_with_parent, pickled, wait_until

FUNCTION = "function"
DUMP_STACK = getattr(signal, "SIGUSR1", signal.SIGTERM)
_LINGER_SECONDS = 2.0


class Mailbox:
    """One rank's files."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.result, self.error, self.stack, self.out, self.err = (
            folder / f"{rank}.{kind}" for kind in ("result", "error", "stack", "out", "err")
        )

    def has_returned(self) -> bool:
        return self.result.exists()


def main(folder_name: str, backend: str, timeout: str) -> None:
    folder, rank, world_size = Path(folder_name), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    mailbox = Mailbox(folder, rank)
    end_with_parent()
    # faulthandler can write a stack even where the interpreter is stuck in a collective, or has crashed.
    stack = os.open(mailbox.stack, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(DUMP_STACK, stack, all_threads=True)
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        # A file as the store, since torch's TCP store listens on every interface.
        store = dist.FileStore(str(folder / "store"), world_size)
        limit = datetime.timedelta(seconds=float(timeout) + 60)  # the launcher's limit comes first
        backends = "cpu:gloo,cuda:nccl" if backend == "nccl" else backend
        dist.init_process_group(backends, store=store, rank=rank, world_size=world_size, timeout=limit)
        function = pickle.loads((folder / FUNCTION).read_bytes())
        write_atomically(mailbox.result, pack_result(function(rank)))
    except BaseException as error:
        lines = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        write_atomically(mailbox.error, pickle.dumps((time.time(), brief(error), "".join(lines))))
        # Leaving would make the other ranks fail too, and bury the cause. The launcher ends them all.
        threading.Event().wait()
    # The others may still be reading what this rank sent. But one that waits for more must get an error, not hang.
    wait_until(lambda: all(Mailbox(folder, other).has_returned() for other in range(world_size)), _LINGER_SECONDS)
    if dist.is_initialized():
        dist.destroy_process_group()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if (type(value).__module__, type(value).__name__) == ("fxlab.lab.lab", "Lab"):
            raise UsageError("it holds a Lab, which stays in the process that made it. Use its .trace, or a .table")
        if distributed.is_dtensor(value):
            raise UsageError("it holds a DTensor, which needs its process group. Use .full_tensor() or .to_local()")
        if isinstance(value, torch.Tensor) and distributed.is_in_flight(value):
            return distributed.local_part(value).__reduce_ex__(cloudpickle.DEFAULT_PROTOCOL)
        return super().reducer_override(value)


def _code_with_source(marshalled: bytes, lines: list[str]) -> types.CodeType:
    code: types.CodeType = marshal.loads(marshalled)
    linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def _globals_of(module: str) -> dict[str, Any]:
    return vars(sys.modules.setdefault(module, types.ModuleType(module)))


@dataclass
class _GlobalsOf:
    module: str

    def __reduce__(self) -> Any:
        return _globals_of, (self.module,)


class _FunctionPickler(_Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):  # with its cell's text, for tracebacks and for the nodes' source lines
            return _code_with_source, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if isinstance(value, types.FunctionType) and id(value.__globals__) not in self.globals_ref:
            # cloudpickle gives a function a loose dict of globals, but Dynamo looks for them in the function's module.
            module = value.__globals__.get("__name__")
            if module and not _is_importable(module):
                self.globals_ref[id(value.__globals__)] = _GlobalsOf(module)
        return super().reducer_override(value)


def _packed(pickler: type[_Pickler], value: object, message: str, by_value: types.ModuleType | None = None) -> bytes:
    """`message` has a place for the cause."""
    try:
        return pickled(value, by_value, pickler)
    except Exception as error:
        raise UsageError(message.format(error if isinstance(error, UsageError) else brief(error))) from None


def pack_function(function: Callable[..., Any]) -> bytes:
    module = sys.modules.get(getattr(getattr(function, "func", function), "__module__", ""))
    is_loose = module is not None and module.__name__ != "__main__" and not _is_importable(module.__name__)
    message = "The function cannot be sent to the ranks: {}. Make such things inside the function."
    return _packed(_FunctionPickler, function, message, module if is_loose else None)


def _is_importable(name: str) -> bool:
    """Whether a new process would find this module. One that was loaded from a path, as tests are, it would not."""
    top = name.partition(".")[0]
    return top != "__main__" and any(finder.find_spec(top, None) for finder in sys.meta_path)


def pack_result(result: object) -> bytes:
    message = "The result cannot be sent back: {}. Return tensors, traces, tables or other plain data."
    return _packed(_Pickler, result, message)
