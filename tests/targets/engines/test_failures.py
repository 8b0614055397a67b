"""Builders that fail, crash and hang, and engines of a user's own."""

import dataclasses
import os
import re
import signal
import threading
import time

import pytest
import torch
from targets.engines.kit import Events, chain, engines_of, lab_of, node_of, opaque, step_of, two_chains
from torch.testing import assert_close

import fxlab
from fxlab.errors import FxlabWarning, RunError, UsageError
from fxlab.progress import reporting_to
from fxlab.targets.engines.onnx_runtime import OnnxRuntime

X = torch.linspace(-2, 2, 24).reshape(4, 6)


@dataclasses.dataclass
class Broken:
    how: str
    name = "broken"

    def build(self, onnx, spec):
        if self.how == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.how == "exit":
            print("out of memory", flush=True)
            os._exit(0)
        if self.how == "hang":
            time.sleep(60)
        if self.how == "raise":
            raise LookupError("no tactic")
        return None if self.how == "nothing" else onnx

    def load(self, plan, spec):
        raise OSError("wrong driver")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("crash", r"builder crashed \(Segmentation fault"),
        ("exit", "exit status 0.: out of memory"),
        ("raise", "LookupError: no tactic"),
        ("nothing", "must return bytes"),
        ("load", "does not load: OSError: wrong driver"),
        (threading.Lock(), "must be picklable"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isalpha() else "",
)
def test_a_failed_build_warns_and_runs_in_torch(how, message):
    lab = lab_of(chain, X, Broken(how))
    with pytest.warns(FxlabWarning, match=message):
        assert torch.equal(lab(X), chain(X))
    assert engines_of(lab) == ["torch"]
    assert re.match(f"build failed: .*{message}", lab.partitions()["reason"][0])


def test_a_hung_builder_is_stopped_and_reports_progress_meanwhile():
    lab, heard = lab_of(chain, X, Broken("hang"), timeout=1.2), []
    with reporting_to(heard.append), pytest.warns(FxlabWarning, match="stopped after 1.2 s"):
        row = lab.benchmark(seconds=0.05).table.loc["fxlab"]
    assert "broken_0 of graph 0: building, 0 s" in heard
    assert row["in_engine"] == 0 and "runs in PyTorch" in row["note"]


@pytest.mark.parametrize("settings", [{"on_failure": "raise"}, {"require_full": True}])
def test_a_failed_build_raises_if_asked(settings):
    with pytest.raises(RunError, match="cannot build broken_0 of graph 0: LookupError: no tactic"):
        lab_of(chain, X, Broken("raise"), **settings)(X)


class FailsOnCos(OnnxRuntime):
    def build(self, onnx, spec):
        if b"Cos" in onnx:
            raise ValueError("no cosine")
        return super().build(onnx, spec)


def test_only_the_failed_part_falls_back_and_from_the_intact_graph():
    def model(x):
        return chain(opaque(chain(x)).cos())

    events = Events()
    lab = lab_of(model, X, FailsOnCos(), explore={"observers": [events]})
    with pytest.warns(FxlabWarning, match="no cosine"):
        assert_close(lab(X), model(X))
    step = step_of(lab, "lower:onnxruntime_1")
    assert step.changed and step.after.code == step_of(lab, "partition").after.code
    assert engines_of(lab) == ["onnxruntime", "torch", "torch"]
    assert node_of(lab, "cos").note == "build failed: ValueError: no cosine"
    assert [when for when, name in events.seen if name == step.name] == ["before", "failed", "after"]


class Reference:
    """The least that an engine can be."""

    name = "reference"

    def build(self, onnx, spec):
        return onnx

    def load(self, plan, spec):
        from onnx.reference import ReferenceEvaluator

        model, names = ReferenceEvaluator(plan), [binding.name for binding in spec.inputs]
        return lambda *xs: [
            torch.tensor(y) for y in model.run(None, dict(zip(names, map(torch.Tensor.numpy, xs), strict=True)))
        ]


@pytest.mark.slow
def test_an_engine_of_ones_own(cache_folder):
    lab = lab_of(two_chains, X, Reference(), on_failure="raise")
    assert_close(lab(X), two_chains(X))
    assert engines_of(lab) == ["reference", "torch", "reference"] and lab.target == "reference"
    assert not cache_folder.exists()  # it has no fingerprint


def test_results_of_the_wrong_type_are_refused():
    class Widening(OnnxRuntime):
        def load(self, plan, spec):
            return lambda x: [x.double()]

    with pytest.raises(RunError, match=r"returns \[\(torch.float64, 4, 6\)\], and torch would return"):
        lab_of(chain, X, Widening())(X)


@pytest.mark.parametrize(
    ("engine", "settings", "message"),
    [
        ("tensort", {}, "Did you mean 'tensorrt'"),
        (object(), {}, "lacks name and build and load"),
        (Reference, {}, "Pass an instance"),
        ("tensorrt", {"min_block_size": 0}, "positive whole number"),
        ("tensorrt", {"timeout": "long"}, "positive number"),
        ("tensorrt", {"keep_in_torch": ["aten.reluu"]}, "aten.relu"),
        ("tensorrt", {"keep_in_torch": [torch.relu]}, "Name operators"),
        ("tensorrt", {"keep_in_torch": "relu", "require_full": True}, "only one"),
        ("tensorrt", {"precision": "int8"}, "precision is"),
        ("onnxruntime", {"precision": "bf16"}, "has no torch.bfloat16"),
        ("tensorrt", {"on_failure": "ignore"}, "'warn' or 'raise'"),
        ("tensorrt", {"shape_range": (1, 2, 3)}, "a pair"),
        ("tensorrt", {"second_example": "x"}, "An example is"),
        ("tensorrt", {"cache": 3}, "cache is"),
    ],
)
def test_bad_settings(engine, settings, message):
    with pytest.raises(UsageError, match=message):
        fxlab.Lowering(engine, **settings)


def test_settings_are_values_that_nobody_can_change():
    ops = ["relu"]
    lowering = fxlab.Lowering("onnxruntime", keep_in_torch=ops, second_example=X, shape_range=((1, 2), (3, 4)))
    ops.append("sin")
    with pytest.raises(dataclasses.FrozenInstanceError):
        lowering.min_block_size = 1
    assert lowering.keep_in_torch == {"aten.relu"} and not fxlab.Lowering("onnxruntime").keep_in_torch
    assert len({lowering, dataclasses.replace(lowering), dataclasses.replace(lowering, min_block_size=2)}) == 2
    pipeline = fxlab.Pipeline.default()
    assert list(lowering.adapt(pipeline)) == list(lowering.adapt(pipeline))


def test_an_engine_of_ones_own_is_equal_only_to_itself():
    engine, alike = Broken("raise"), Broken("raise")  # as dataclasses these are equal, and have no hash
    assert len({fxlab.Lowering(engine), fxlab.Lowering(engine), fxlab.Lowering(alike)}) == 2
    assert fxlab.Lowering("onnxruntime") != fxlab.Lowering("tensorrt")
