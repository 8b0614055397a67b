"""Capturing a program's kernels once per input shape, and replaying them with one launch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxlab.errors import RunError, UsageError, brief

_WARM_UP_RUNS = 3


def require_cuda() -> None:
    if not torch.cuda.is_available():
        raise UsageError("cuda_graphs=True needs a CUDA GPU, and torch sees none. Leave cuda_graphs out.")


@dataclass
class _Capture:
    graph: Any
    inputs: list[Any]
    outputs: Sequence[Any]


class CudaGraphs:
    """`fixed` are the positions of weights, which are read in place. `written` are the inputs that `run` mutates."""

    def __init__(self, run: Callable[..., Sequence[Any]], fixed: Collection[int], written: Collection[int]) -> None:
        self._run, self._written = run, set(written)
        self._fixed = set(fixed) - self._written
        self._captures: dict[tuple[Any, ...], _Capture] = {}

    def __call__(self, *args: Any) -> Sequence[Any]:
        key = tuple(self._describe(position, arg) for position, arg in enumerate(args))
        if key not in self._captures:
            self._captures[key] = self._capture(args)
        capture = self._captures[key]
        for position, arg in enumerate(args):
            if isinstance(arg, torch.Tensor) and position not in self._fixed:
                _dense(capture.inputs[position]).copy_(_dense(arg))
        capture.graph.replay()
        for position in self._written:
            args[position].copy_(capture.inputs[position])
        # The next replay overwrites the captured outputs.
        return [_copy(value) if isinstance(value, torch.Tensor) else value for value in capture.outputs]

    def _describe(self, position: int, arg: Any) -> Any:
        if not isinstance(arg, torch.Tensor):
            return arg
        return arg.shape, arg.stride(), arg.dtype, arg.device, arg.data_ptr() if position in self._fixed else 0

    def _capture(self, args: Sequence[Any]) -> _Capture:
        devices = {arg.device for arg in args if isinstance(arg, torch.Tensor)}
        if len(devices) != 1 or next(iter(devices)).type != "cuda":
            found = ", ".join(sorted(map(str, devices))) or "no device"
            raise UsageError(f"cuda_graphs=True needs all inputs on one GPU, and they are on {found}. Move them there.")
        inputs = [_copy(a) if isinstance(a, torch.Tensor) and i not in self._fixed else a for i, a in enumerate(args)]
        with torch.cuda.device(devices.pop()):
            # Kernels are compiled and tuned on their first runs, which a capture does not allow.
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side), torch.random.fork_rng([torch.cuda.current_device()]):
                for _ in range(_WARM_UP_RUNS):
                    self._run(*inputs)
            torch.cuda.current_stream().wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph):
                    outputs = self._run(*inputs)
            except RuntimeError as error:
                raise RunError(f"This graph cannot be captured ({brief(error)}). Leave cuda_graphs out.") from error
        return _Capture(graph, inputs, outputs)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats of a broadcast dim, which `copy_` refuses to write."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    _dense(copy).copy_(_dense(tensor))
    return copy
