"""Compiles Inductor's Triton kernels for real cards, since the interpreter accepts code that the compiler refuses.

Triton either interprets or compiles for as long as a process lives, so this file also runs as a process of its own.
"""

import atexit
import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import subprocess
import sys
import traceback
from pathlib import Path

from support.gpu.run import CACHE, TESTS

ARCHITECTURES = (80, 90)


class CubinError(Exception):
    pass


@contextlib.contextmanager
def collecting():
    """Gives a dict that fills with the kernels that Inductor generates or loads meanwhile, as {source: name}."""
    from torch._inductor.async_compile import AsyncCompile

    kernels, load = {}, AsyncCompile.triton

    def collect(self, kernel_name, source_code, device_str="cuda"):
        kernels[source_code] = kernel_name
        return load(self, kernel_name, source_code, device_str)

    AsyncCompile.triton = collect
    try:
        yield kernels
    finally:
        AsyncCompile.triton = load


def build(source, name):
    """The path of the kernel's cubin for each architecture."""
    folder = CACHE / "cubins" / hashlib.sha256((_versions() + source).encode()).hexdigest()[:32]
    paths = {architecture: _cubin(folder, architecture) for architecture in ARCHITECTURES}
    if not all(path.exists() for path in paths.values()):
        compiler = _compiler()
        print(json.dumps([source, name, str(folder)]), file=compiler.stdin, flush=True)
        answer = compiler.stdout.readline()
        if not answer:
            _compiler.cache_clear()
        if problem := json.loads(answer) if answer else "The compiler's process died.":
            raise CubinError(f"Triton cannot compile {name}.\n{problem}\n{source}")
    return paths


def _cubin(folder, architecture):
    return folder / f"sm_{architecture}.cubin"


@functools.cache
def _versions():
    return " ".join(importlib.metadata.version(package) for package in ("torch", "triton"))


@functools.cache
def _compiler():
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    command = [sys.executable, "-m", "support.gpu.cubins"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
    atexit.register(lambda: (process.kill(), process.communicate()))
    return process


def _compile(source, name, folder):
    """With Inductor's own options, and the launch configuration that it tries first."""
    from torch._inductor import config
    from torch._inductor.codecache import PyCodeCache

    config.use_static_cuda_launcher = False  # which would keep the cubin to itself
    kernel = getattr(PyCodeCache.load(source), name)
    folder.mkdir(parents=True, exist_ok=True)
    for architecture in ARCHITECTURES:
        kernel.device_props = kernel.device_props._replace(cc=architecture)
        unfinished = folder / f"{os.getpid()}.tmp"  # other workers may be compiling the same kernel
        unfinished.write_bytes(kernel._precompile_config(kernel.configs[0]).kernel.asm["cubin"])
        unfinished.replace(_cubin(folder, architecture))


def _serve():
    """Answers each request with one line: what went wrong, or nothing."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the compiler prints is no answer
    logging.disable(logging.ERROR)  # Inductor would log each failure, which the answer holds already
    for request in sys.stdin:
        source, name, folder = json.loads(request)
        try:
            _compile(source, name, Path(folder))
            problem = ""
        except Exception:
            problem = traceback.format_exc(limit=-3)
        print(json.dumps(problem), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
