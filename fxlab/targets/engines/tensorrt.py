"""TensorRT 10, 11 and RTX: parsing and building. The builder's process imports this, so it imports no torch."""

import functools
import importlib
import importlib.util
import json
import os
from collections import deque
from types import ModuleType
from typing import TYPE_CHECKING, Any, SupportsInt

from fxlab.errors import RunError, brief, log
from fxlab.targets.engines.interface import Run, Spec

if TYPE_CHECKING:
    from tensorrt import IBuilderConfig, INetworkDefinition

_TURING = (7, 5)
_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")
_NOT_INSTALLED = (
    "TensorRT is not installed. Install fxlab[tensorrt] or fxlab[tensorrt-rtx], or use target='onnxruntime'."
)
_NO_GPU = "TensorRT needs a CUDA GPU, and torch sees none. target='onnxruntime' runs the partitions on a CPU."


def installed_module() -> str:
    return next((name for name in _MODULES if importlib.util.find_spec(name)), "")


@functools.cache
def _logger(trt: ModuleType) -> Any:
    """TensorRT says why something failed only to its logger. It keeps the first one, so that must stay alive."""

    base: Any = trt.ILogger

    class Logger(base):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self._errors: deque[str] = deque(maxlen=2)

        def log(self, severity: SupportsInt, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self._errors.append(message)

        def reason(self) -> str:
            """The errors since this was last asked."""
            said = " ".join(self._errors)
            self._errors.clear()
            return said or "it gave no reason"

    return Logger()


@functools.cache
def _builder(trt: ModuleType) -> Any:
    """A new one would load TensorRT's kernel library again, for each op that is put to the parser."""
    try:
        return trt.Builder(_logger(trt))
    except (TypeError, RuntimeError) as error:  # the binding's TypeError says only that it got a null pointer
        raise RunError(
            f"TensorRT's builder does not start: {_logger(trt).reason()}. Check that the driver is recent enough "
            "for this TensorRT, and that the GPU has free memory."
        ) from error


def _has_gpu() -> bool:
    import torch

    return bool(torch.cuda.is_available())


class TensorRT:
    name = "tensorrt"
    # float64 is absent because the parser would silently make it float32.
    dtypes = ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")
    needs_ranges = True

    def cannot_build(self) -> str:
        if not (module := installed_module()):
            return _NOT_INSTALLED
        try:
            trt = importlib.import_module(module)
        except (ImportError, OSError) as error:
            return f"{module} is installed, but importing it fails ({brief(error)}). Install it again."
        if int(trt.__version__.split(".")[0]) < 10 and module == "tensorrt":
            return f"TensorRT {trt.__version__} is too old. Install version 10 or later."
        return "" if "rtx" in module or _has_gpu() else _NO_GPU

    def cannot_run(self, device: str) -> str:
        import torch

        if not _has_gpu():
            return _NO_GPU
        if not device.startswith("cuda"):
            return f"TensorRT runs on a GPU, and this graph is on {device}. Move the model and its inputs to 'cuda'."
        module, (major, minor) = installed_module(), torch.cuda.get_device_capability(device)
        # RTX lists the kinds of card that it has kernels for. Data-centre ones such as the H100 are not among them.
        if "rtx" not in module or hasattr(importlib.import_module(module).ComputeCapability, f"SM{major}{minor}"):
            return ""
        return (
            f"TensorRT-RTX does not support the {torch.cuda.get_device_name(device)}, whose compute capability is "
            f"{major}.{minor}. Install fxlab[tensorrt], which is then used in its place."
        )

    def caveat(self, device: str) -> str:
        return "peak_mb leaves out the memory that TensorRT allocates itself."

    def fingerprint(self, device: str) -> str:
        import torch

        module, gpu = installed_module(), "no GPU"
        if _has_gpu():
            index = device if device.startswith("cuda") else None
            gpu = f"{torch.cuda.get_device_name(index)} {torch.cuda.get_device_capability(index)}"
        return f"{module} {importlib.import_module(module).__version__} {gpu}"

    def rejects(self, onnx: bytes) -> str:
        if self.cannot_build():
            return ""
        try:
            return _parsed(importlib.import_module(installed_module()), onnx)[-1]
        except RunError as error:  # no verdict on this op, and the build will say the same
            log.warning("The parser was not asked: %s", error)
            return ""

    def build(self, onnx: bytes, spec: Spec) -> bytes:
        _see_only(spec.device)
        trt = importlib.import_module(installed_module())
        builder, (network, _parser, problem) = _builder(trt), _parsed(trt, onnx)
        if problem:
            raise RunError(f"The parser rejects the partition: {problem}")
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if not spec.tf32 and hasattr(trt.BuilderFlag, "TF32"):
            config.clear_flag(trt.BuilderFlag.TF32)
        # Without the first, 0 * x and x - x become 0 even for a NaN. Without the second, RTX cannot be captured.
        for flag in ("STRICT_NANS", "REQUIRE_USER_ALLOCATION"):
            if hasattr(trt.BuilderFlag, flag):
                config.set_flag(getattr(trt.BuilderFlag, flag))
        if spec.capability == _TURING and "rtx" in trt.__name__:
            _target_turing(trt, network, config)
        if not spec.fp16_accumulation:
            _accumulate_in_float32(trt, network)
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        dynamic = {tensor.name for tensor in inputs if -1 in tuple(tensor.shape)}
        for binding in spec.inputs:
            if binding.name in dynamic:
                profile.set_shape(binding.name, binding.smallest, binding.usual, binding.largest)
        if dynamic:
            config.add_optimization_profile(profile)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise RunError(_logger(trt).reason())
        return bytes(plan)

    def layers(self, plan: bytes) -> list[str]:
        trt = importlib.import_module(installed_module())
        runtime = trt.Runtime(_logger(trt))
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:  # TensorRT-RTX builds without a GPU, but does not load
            return []
        return read_layers(engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON))

    def load(self, plan: bytes, spec: Spec) -> Run:
        from fxlab.targets.engines.gpu_runs import TensorRTRun

        trt = importlib.import_module(installed_module())
        return TensorRTRun(trt, _logger(trt), plan, spec)


def _parsed(trt: ModuleType, onnx: bytes) -> tuple["INetworkDefinition", object, str]:
    """The network, the parser, which owns its weights and so must be kept, and what that objects to."""
    typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = _builder(trt).create_network(0 if typed is None else 1 << int(typed))
    parser, problem = trt.OnnxParser(network, _logger(trt)), ""
    if not parser.parse(onnx):
        logged = _logger(trt).reason()
        problem = str(parser.get_error(0)) if parser.num_errors else logged
    return network, parser, problem


def _target_turing(trt: ModuleType, network: "INetworkDefinition", config: "IBuilderConfig") -> None:
    """By default RTX builds for Ampere and later. What it lacks on Turing can build, and then crash or give zeros."""
    for layer in (layer for layer in network if layer.num_outputs):  # an assertion has none
        result = layer.get_output(0)
        if (
            result.dtype == trt.bfloat16
            or (layer.type in (trt.LayerType.MATRIX_MULTIPLY, trt.LayerType.EINSUM) and result.dtype == trt.float32)
            or (layer.type == trt.LayerType.CONVOLUTION and len(result.shape) == 5)
        ):
            raise RunError(
                "On a Turing card, TensorRT-RTX has no float32 matmul, no 3D convolution and no bfloat16. "
                "Pass precision='fp16' for the matmuls, or install fxlab[tensorrt]"
            )
    config.num_compute_capabilities = 1
    if not config.set_compute_capability(trt.ComputeCapability.SM75, 0):
        raise RunError(f"TensorRT-RTX does not build for a Turing card: {_logger(trt).reason()}")


def _accumulate_in_float32(trt: ModuleType, network: "INetworkDefinition") -> None:
    """A float16 matmul may sum in float16. TensorRT takes casts round it as a request to sum in float32, like torch."""
    layers = list(network)
    inputs = [(layer, at, layer.get_input(at)) for layer in layers for at in range(layer.num_inputs)]
    for layer in layers:
        if layer.type == trt.LayerType.MATRIX_MULTIPLY and (result := layer.get_output(0)).dtype == trt.float16:
            name, narrowed = result.name, network.add_cast(result, trt.float16).get_output(0)
            for at in (0, 1):
                layer.set_input(at, network.add_cast(layer.get_input(at), trt.float32).get_output(0))
            for user, at, used in inputs:
                if used is not None and used.name == name:
                    user.set_input(at, narrowed)
            if result.is_network_output:
                network.unmark_output(result)
                result.name, narrowed.name = f"{name}_float32", name
                network.mark_output(narrowed)


def _see_only(device: str) -> None:
    """The builder times kernels on the first GPU that its process sees."""
    if index := device.partition("cuda:")[2]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index)] if visible else index


def read_layers(information: str) -> list[str]:
    """From the inspector's JSON, in which a layer is a name, or an object whose keys depend on the version."""
    lines = []
    for layer in json.loads(information).get("Layers", []):
        fields = layer if isinstance(layer, dict) else {"Name": layer}
        kind = fields.get("LayerType") or fields.get("ParameterType") or "Layer"
        lines.append(f"{kind}: {fields.get('Name', '')} {fields.get('Metadata', '')}".strip())
    return lines
