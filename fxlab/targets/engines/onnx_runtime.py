"""ONNX Runtime on the CPU. The builder's process imports this, so torch is imported only to run."""

import importlib.util
import platform
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxlab.targets.engines.interface import Run, Spec

_FATAL_ONLY = 4  # errors are raised as well as logged


def _session(model: bytes, optimized_to: Path | None = None, threads: int = 1) -> Any:
    import onnxruntime

    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimized_to else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(optimized_to or "")
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, threads
    # Threads that spin after a run would take the cores from the torch ops that follow.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


@dataclass(frozen=True)
class OnnxRuntime:
    name = "onnxruntime"
    dtypes = ("float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")

    def cannot_build(self) -> str:
        return "" if importlib.util.find_spec("onnxruntime") else "ONNX Runtime is not installed. Install fxlab[onnx]."

    def caveat(self, device: str) -> str:
        return "" if device == "cpu" else f"ONNX Runtime ran on the CPU: the times include copies from and to {device}."

    def fingerprint(self, device: str) -> str:
        if self.cannot_build():
            return ""
        import onnxruntime
        import torch

        # An optimised model has its channels in blocks as wide as this CPU's vectors.
        return f"{onnxruntime.__version__} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"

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
            _session(onnx, optimized_to=Path(folder, "plan.onnx"))
            return Path(folder, "plan.onnx").read_bytes()

    def layers(self, plan: bytes) -> list[str]:
        import onnx

        nodes = onnx.load_from_string(plan).graph.node
        return [f"{node.op_type}: {node.name} → {', '.join(node.output)}" for node in nodes]

    def load(self, plan: bytes, spec: Spec) -> Run:
        import numpy as np
        import torch

        session, outputs = _session(plan, threads=torch.get_num_threads()), [b.name for b in spec.outputs]
        wanted = {value.name for value in session.get_inputs()}
        fed = [(index, binding.name) for index, binding in enumerate(spec.inputs) if binding.name in wanted]

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            # Tensor.numpy() would leave the caller's tensor unable to be resized, for good.
            results = session.run(outputs, {name: np.from_dlpack(tensors[index].cpu()) for index, name in fed})
            return [torch.from_numpy(result).to(spec.device) for result in results]

        return run
