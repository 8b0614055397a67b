"""Whole models, each with an op that no engine has in the middle."""

import pytest
import torch
from support import zoo
from targets.engines.kit import MATMULS, ThenOpaque, engines_of, final_nodes
from torch.testing import assert_close

import fxlab
from fxlab.errors import RunError

pytestmark = pytest.mark.slow


def resnet():
    model, inputs = zoo.resnet()
    model.encoder.stages[0] = ThenOpaque(model.encoder.stages[0])
    return model, inputs, {"pixel_values": torch.randn(5, 3, 48, 48)}


def llama():
    model, inputs = zoo.llama()
    model.model.layers[0].mlp = ThenOpaque(model.model.layers[0].mlp)
    return model, inputs | {"use_cache": False}, {"input_ids": torch.randint(100, (3, 17)), "use_cache": False}


def assert_two_partitions_with_every_matmul(lab, engine):
    assert engines_of(lab) == [engine, "torch", engine]
    assert "no ONNX form" in lab.partitions()["reason"][1]
    assert [node.target for node in final_nodes(lab) if node.partition == "torch_0"] == ["engine_tests.opaque.default"]
    matmuls = [node for node in final_nodes(lab) if any(word in node.target for word in MATMULS)]
    assert {node.partition for node in matmuls} == {f"{engine}_0", f"{engine}_1"}


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"dynamic": True}], ids=str)
@pytest.mark.parametrize("make", [resnet, llama])
def test_two_partitions_equal_eager_and_build_in_tensorrt(make, options, request, recwarn):
    model, inputs, other = make()
    lab = fxlab.explore(model, (), inputs, target="onnxruntime", **options)
    for given in [inputs, other] if options.get("dynamic") else [inputs]:
        assert_close(lab(**given)[0], model(**given)[0], atol=2e-5, rtol=1e-4)
    assert_two_partitions_with_every_matmul(lab, "onnxruntime")
    assert len(lab._compiler.capturer.graphs) == 1

    request.getfixturevalue("trt")
    lab.target = fxlab.Lowering("tensorrt", second_example=other if options.get("dynamic") else None)
    with pytest.raises(RunError, match="2 engines were built for graph 0, but none can run"):
        lab(**inputs)
    assert_two_partitions_with_every_matmul(lab, "tensorrt")
    assert all(" plan" in node.note for node in final_nodes(lab) if node.partition.startswith("tensorrt"))
    assert not [warning for warning in recwarn if warning.category is fxlab.errors.FxlabWarning]


@pytest.mark.parametrize("example", [fxlab.examples.llama, fxlab.examples.gpt, fxlab.examples.dit])
def test_fused_ops_do_not_cut_a_partition(example):
    model, args = example(length=16, device="cpu")
    lab = fxlab.explore(model, args, target=fxlab.Lowering("onnxruntime", require_full=True))
    assert any(node.target.startswith("fxlab.") for node in final_nodes(lab))
    assert_close(lab(*args), model(*args), atol=2e-5, rtol=1e-4)
    assert engines_of(lab) == ["onnxruntime"]


def test_half_precision_keeps_a_row_of_padding_finite():
    model, inputs = zoo.bert()
    inputs["attention_mask"][1] = 0
    lab = fxlab.explore(model, (), inputs, target=fxlab.Lowering("onnxruntime", precision="fp16"))
    found, expected = lab(**inputs)[0], model(**inputs)[0]
    assert found.isfinite().all()
    assert_close(found[0], expected[0], atol=1e-2, rtol=1e-2)
    assert {node.dtype for node in final_nodes(lab) if "addmm" in node.target} == {"float16"}


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"dynamic": True}, {"cuda_graphs": True}], ids=str)
@pytest.mark.parametrize("make", [resnet, llama])
def test_tensorrt_equals_eager(trt, make, options, precision):
    model, inputs, other = make()
    inputs, other = (zoo.cast(model, given, torch.float32, "cuda")[1] for given in (inputs, other))
    second = other if options.get("dynamic") else None
    lowering = fxlab.Lowering("tensorrt", precision=precision, second_example=second, on_failure="raise")
    lab = fxlab.explore(model, (), inputs, target=lowering, **options)
    for given in filter(None, [inputs, second, inputs]):
        assert_close(lab(**given)[0], model(**given)[0], atol=2e-2 if precision else 5e-3, rtol=1e-2)
    assert_two_partitions_with_every_matmul(lab, "tensorrt")
