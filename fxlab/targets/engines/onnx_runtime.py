"""ONNX Runtime, on a CPU or a GPU. The builder's process imports this, so torch is imported only to run."""

import importlib.util
import platform
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from fxlab.errors import RunError
from fxlab.targets.engines.interface import Run, Spec

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4  # errors are raised as well as logged


def _provider(device: str) -> str:
    import onnxruntime

    return _CUDA if device.startswith("cuda") and _CUDA in onnxruntime.get_available_providers() else _CPU


def _session(
    model: bytes, spec: Spec | None = None, optimized_to: Path | None = None, threads: int = 1, stream: int = 0
) -> "InferenceSession":
    import onnxruntime

    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimized_to else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(optimized_to or "")
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, threads
    # Threads that spin after a run would take the cores from the torch ops that follow.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if spec is None or _provider(spec.device) == _CPU:
        return onnxruntime.InferenceSession(model, options, providers=[_CPU], enable_fallback=False)
    onnxruntime.preload_dlls()  # CUDA and cuDNN from their wheels, which only torch would otherwise find
    cuda = {"device_id": int(spec.device.partition(":")[2] or 0), "use_tf32": int(spec.tf32)}
    cuda |= {"user_compute_stream": stream} if stream else {}
    session = onnxruntime.InferenceSession(model, options, providers=[(_CUDA, cuda), _CPU], enable_fallback=False)
    if _CUDA not in session.get_providers():  # it only logs this, and goes on with the CPU
        raise RunError("its CUDA provider does not start. Install an onnxruntime-gpu for torch's version of CUDA")
    return session


class OnnxRuntime:
    name = "onnxruntime"
    dtypes = ("float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")

    def cannot_build(self) -> str:
        return "" if importlib.util.find_spec("onnxruntime") else "ONNX Runtime is not installed. Install fxlab[onnx]."

    def caveat(self, device: str) -> str:
        if _provider(device) == _CUDA:
            return (
                f"ONNX Runtime ran on {device} with its CUDA provider, which leaves to the CPU any op that it lacks. "
                "peak_mb leaves out the memory that it allocates itself."
            )
        remedy = " To run it on the GPU, replace onnxruntime with onnxruntime-gpu." if device.startswith("cuda") else ""
        copies = f"ONNX Runtime ran on the CPU: the times include copies from and to {device}.{remedy}"
        return "" if device == "cpu" else copies

    def fingerprint(self, device: str) -> str:
        import onnxruntime
        import torch

        # An optimised model has its channels in blocks as wide as this CPU's vectors.
        cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return f"{onnxruntime.__version__} {_provider(device)} {cpu}"

    def rejects(self, onnx: bytes) -> str:
        if self.cannot_build():
            return ""
        try:
            _session(onnx)  # this only looks up kernels
        except Exception as error:
            return re.sub(r"^\[ONNXRuntimeError\] : \d+ : ", "", str(error))
        return ""

    def build(self, onnx: bytes, spec: Spec) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            _session(onnx, spec, optimized_to=Path(folder, "plan.onnx"))
            return Path(folder, "plan.onnx").read_bytes()

    def layers(self, plan: bytes) -> list[str]:
        import onnx

        nodes = onnx.load_from_string(plan).graph.node
        return [f"{node.op_type}: {node.name} → {', '.join(node.output)}" for node in nodes]

    def load(self, plan: bytes, spec: Spec) -> Run:
        import numpy as np
        import onnxruntime
        import torch

        if _provider(spec.device) == _CUDA:
            from fxlab.targets.engines.gpu_runs import OnnxRuntimeRun

            stream, no_waiting = torch.cuda.Stream(spec.device), onnxruntime.RunOptions()
            no_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
            session = _session(plan, spec, None, torch.get_num_threads(), stream.cuda_stream)
            return OnnxRuntimeRun(session, no_waiting, stream, spec)
        session, outputs = _session(plan, threads=torch.get_num_threads()), [b.name for b in spec.outputs]
        wanted = {value.name for value in session.get_inputs()}
        fed = [(index, binding.name) for index, binding in enumerate(spec.inputs) if binding.name in wanted]

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            # Tensor.numpy() would leave the caller's tensor unable to be resized, for good.
            results = session.run(outputs, {name: np.from_dlpack(tensors[index].cpu()) for index, name in fed})
            return [torch.from_numpy(result).to(spec.device) for result in results]

        return run
