"""TensorRT: the dry run, the parser and the builder, and on a GPU the engines."""

import json
import subprocess
import sys

import pytest
import torch
from targets.engines.kit import chain, engines_of, lab_of, node_of, two_chains
from torch.testing import assert_close

import fxlab
from fxlab.errors import FxlabWarning, RunError
from fxlab.targets.engines import tensorrt

X = torch.linspace(-2, 2, 16).reshape(4, 4)


def test_without_tensorrt_looking_works_and_running_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(tensorrt, "installed_module", lambda: "")
    lab = fxlab.explore(two_chains, X, target="tensorrt")
    assert engines_of(lab) == ["tensorrt", "torch", "tensorrt"]
    for run in (lambda: lab(X), lab.benchmark, lab.verify):
        with pytest.raises(RunError, match=r"TensorRT is not installed. Install fxlab\[tensorrt\]"):
            run()


@pytest.mark.parametrize("model", [chain, lambda x: x.sin()], ids=["one engine", "no engine"])
def test_nothing_else_is_timed_under_its_name(trt, model):
    with pytest.raises(RunError, match="GPU"):
        fxlab.explore(model, X, target="tensorrt").benchmark()


def test_the_parsers_own_message(trt):
    lab = lab_of(lambda x: torch.linalg.det(chain(x)), X, "tensorrt")
    note = node_of(lab, "det").note
    assert note.startswith("tensorrt rejects it:") and "Det" in note


def test_float64_stays_in_torch():
    lab = lab_of(lambda x: chain(x.float()) + x, X.double(), "tensorrt")
    assert engines_of(lab) == ["torch", "tensorrt", "torch"]
    assert node_of(lab, "_to_copy").note == "tensorrt has no float64"


def test_what_parses_can_still_fail_to_build(trt):
    x = torch.randn(5000)
    lab = lab_of(lambda x: chain(x).sort().values, x, "tensorrt")
    assert engines_of(lab) == ["tensorrt"]
    with pytest.warns(FxlabWarning, match=r"cannot build tensorrt_0.*3840"), pytest.raises(RunError, match="0 engines"):
        lab(x)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_builds(trt, precision):
    model, args = fxlab.examples.llama(layers=1, length=8, device="cpu")
    with pytest.raises(RunError, match="1 engine was built"):
        lab_of(model, args, "tensorrt", precision=precision, require_full=True)(*args)


def test_layers_are_read_in_each_form():
    layers = ["conv + relu", {"Name": "myl_0", "LayerType": "kgen", "Metadata": "[ONNX Layer: node_fx3_add]"}]
    found = tensorrt.read_layers(json.dumps({"Layers": layers}))
    assert found == ["Layer: conv + relu", "kgen: myl_0 [ONNX Layer: node_fx3_add]"]


def test_the_binding_has_every_member_that_running_uses(trt):
    used = {
        trt.Runtime: "deserialize_cuda_engine",
        trt.ICudaEngine: "create_execution_context get_tensor_name get_tensor_dtype num_io_tensors",
        trt.IExecutionContext: "set_input_shape set_tensor_address get_tensor_shape execute_async_v3",
        trt: " ".join(tensorrt.TensorRT.dtypes),
    }
    assert not [name for owner, names in used.items() for name in names.split() if not hasattr(owner, name)]


def test_the_builders_process_needs_no_torch():
    modules = ", ".join(f"fxlab.targets.engines.{name}" for name in ("worker", "tensorrt", "onnx_runtime"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.gpu
def test_unaligned_and_strided_inputs(trt):
    memory = torch.randn(17, device="cuda")
    for x in (memory[1:].view(4, 4), memory[:16].view(4, 4).t()):
        assert_close(lab_of(two_chains, x, "tensorrt", on_failure="raise")(x), two_chains(x), atol=1e-4, rtol=1e-3)


@pytest.mark.gpu
def test_the_engine_keeps_its_place_on_the_callers_stream(trt):
    x = X.cuda()
    lab = lab_of(chain, x, "tensorrt", require_full=True)
    first = lab(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late = x + 1
        assert_close(lab(late), chain(late), atol=1e-4, rtol=1e-3)
    assert_close(first, chain(x), atol=1e-4, rtol=1e-3)  # the second run did not write over it
    assert len(next(iter(lab.generated_code().values())).splitlines()) > 1


@pytest.mark.parametrize(("capability", "is_supported"), [((9, 0), False), ((10, 0), False), ((8, 9), True)])
def test_rtx_names_the_extra_for_a_card_that_it_does_not_support(trt, monkeypatch, capability, is_supported):
    if "rtx" not in trt.__name__:
        pytest.skip("needs TensorRT-RTX")
    monkeypatch.setattr(tensorrt, "_has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some Card")
    said = tensorrt.TensorRT().cannot_run("cuda:0")
    assert said == "" if is_supported else "Some Card" in said and "Install fxlab[tensorrt]," in said


def test_a_builder_that_does_not_start(trt, monkeypatch, built_here):
    def no_builder(logger):
        logger.log(trt.ILogger.Severity.ERROR, "CUDA driver version is insufficient")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(tensorrt, "_builder", tensorrt._builder.__wrapped__)
    monkeypatch.setattr(trt, "Builder", no_builder)
    lab = lab_of(chain, X, "tensorrt", on_failure="raise")
    assert engines_of(lab) == ["tensorrt"]
    with pytest.raises(RunError, match="builder does not start: CUDA driver version is insufficient"):
        lab(X)


def test_rtx_builds_engines_that_a_cuda_graph_can_capture(trt, monkeypatch, built_here):
    if "rtx" not in trt.__name__:
        pytest.skip("needs TensorRT-RTX")
    build, flags = trt.Builder.build_serialized_network, []

    def noting_flag(builder, network, config):
        flags.append(config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION))
        return build(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", noting_flag)
    with pytest.raises(RunError, match="1 engine was built"):
        lab_of(lambda x: chain(x).clamp(min=0.5).argmax(0), X, "tensorrt", require_full=True)(X)
    assert flags == [True]
