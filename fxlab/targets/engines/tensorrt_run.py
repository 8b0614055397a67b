"""Running a TensorRT engine on torch's own GPU memory. This module has not been run on a GPU."""

import threading
from typing import Any

import torch

from fxlab.errors import RunError
from fxlab.targets.engines.interface import Spec

_ALIGNMENT = 256


class Execution:
    def __init__(self, trt: Any, logger: Any, plan: bytes, spec: Spec) -> None:
        self._logger, self._spec, self._lock = logger, spec, threading.Lock()
        with torch.cuda.device(spec.device):
            # Each of these must live as long as the next.
            self._runtime = trt.Runtime(logger)
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            self._require(self._engine is not None, "load the engine")
            self._context = self._engine.create_execution_context()
            self._require(self._context is not None, "create an execution context")
            self._stream = torch.cuda.Stream()
        self._names = {self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)}
        for binding in (*spec.inputs, *spec.outputs):
            found = self._engine.get_tensor_dtype(binding.name) if binding.name in self._names else None
            if found is not None and found != getattr(trt, binding.dtype):
                raise RunError(f"TensorRT made {binding.name} {found}, and torch has it as {binding.dtype}.")

    def _require(self, succeeded: bool, what: str) -> None:
        if not succeeded:
            raise RunError(f"TensorRT cannot {what}: {self._logger.reason()}")

    def _bind(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the memory that was bound. Even an empty tensor needs an address."""
        tensor = tensor if tensor.numel() else tensor.new_empty(1)
        self._require(self._context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        return tensor

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        spec, context, bound, outputs = self._spec, self._context, [], []
        with self._lock, torch.cuda.device(spec.device):
            for binding, tensor in zip(spec.inputs, inputs, strict=True):
                if binding.name in self._names:
                    self._require(context.set_input_shape(binding.name, tuple(tensor.shape)), f"take {tensor.shape}")
                    # A view can start anywhere. What torch allocates on a GPU is aligned.
                    bound.append(self._bind(binding.name, tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor))
            for binding in spec.outputs:
                shape = tuple(context.get_tensor_shape(binding.name))
                outputs.append(torch.empty(shape, dtype=getattr(torch, binding.dtype), device=spec.device))
                bound.append(self._bind(binding.name, outputs[-1]))
            # One stream for each context: it must not run on two at once, and on the default one it would synchronise.
            # The second wait also keeps torch's allocator from reusing `bound` before the engine is done.
            caller = torch.cuda.current_stream()
            self._stream.wait_stream(caller)
            started = context.execute_async_v3(self._stream.cuda_stream)
            caller.wait_stream(self._stream)
            self._require(started, "run the engine")
        return outputs
