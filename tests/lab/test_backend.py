import pytest
import torch
import torch.nn.functional as F

import fxlab
from fxlab import FxlabError
from fxlab.lab.backend_code import backend_code

pytestmark = pytest.mark.usefixtures("reference_kernels")


def code_of(lab):
    return backend_code(lab._compiler, lab._settings, lab._workload.grad)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def model(x):
    return F.silu(x.exp().sin()) * x * 2.0 + x


def count_nodes(gm):
    pass


def test_the_backend_has_the_switches_of_the_moment_at_which_it_was_made():
    lab = fxlab.explore(model, torch.ones(4))
    lab.patterns["silu_mul"] = False
    backend = lab.backend()
    lab.patterns.update({"silu_mul": True, "mul_add": False})
    x = torch.randn(7)
    torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))
    assert backend.trace.rewrite_counts() == {"mul_add": 1}


def test_another_backend_is_taken_along_with_its_switches():
    def sin_as_cos(gm):
        for node in gm.graph.find_nodes(op="call_method", target="sin"):
            node.target = "cos"
        gm.recompile()

    def theirs(gm, inputs):
        sin_as_cos(gm)
        return gm.forward

    x = torch.ones(3)
    lab = fxlab.explore(lambda x: x.sin(), x, backend=theirs, passes=[sin_as_cos])
    torch.testing.assert_close(torch.compile(lambda x: x.sin(), backend=lab.backend())(x), x.cos())
    lab.passes["sin_as_cos"] = False
    torch.testing.assert_close(torch.compile(lambda x: x.sin(), backend=lab.backend())(x), x.sin())
    assert "backend = lab.backend()" in code_of(lab)


DEFAULT = fxlab.Pipeline.default()
WRONG = fxlab.Pattern(lambda x: x.sin(), lambda x: x.cos(), [torch.ones(2)], name="sin as cos")


@pytest.mark.parametrize(
    ("options", "off"),
    [
        ({}, []),
        ({"target": "inductor", "freeze": True}, ["tune_linears", "cse", "silu_mul"]),
        ({"patterns": [WRONG, "mul_add", "gelu"], "decompositions": [torch.ops.aten.silu.default]}, ["gelu"]),
        ({"pipeline": DEFAULT.without("cse").insert_after("fuse", count_nodes)}, ["count_nodes"]),
        ({"pipeline": fxlab.Pipeline([count_nodes, DEFAULT["fuse"], DEFAULT["clean_up"]])}, []),
        ({"pipeline": DEFAULT.insert_before("recover", DEFAULT["cse"], name="early")}, []),
        ({"target": fxlab.Lowering("onnxruntime", min_block_size=99, keep_in_torch=["aten.sin"])}, []),
    ],
)
def test_the_lines_in_the_workbench_make_the_labs_backend(options, off):
    if isinstance(options.get("target"), fxlab.Lowering):
        pytest.importorskip("onnxruntime")
    x = torch.randn(4)
    lab = fxlab.explore(model, x, **options)
    for name in off:
        (lab.passes if name in lab.passes else lab.patterns)[name] = False
    names = {"model": model, "args": (x,), "kwargs": {}, "count_nodes": count_nodes}
    exec(code_of(lab), names)
    made = names["backend"].trace
    assert [s.name for s in made.switches if s.on] == [s.name for s in lab.trace.switches if s.on]
    assert fxlab.compare(made, lab.trace).same
    assert names["backend"]._settings.target == lab._settings.target


def test_disable_takes_only_names_that_exist():
    with pytest.raises(FxlabError, match="Did you mean 'rope'"):
        fxlab.backend(disable="ropes")
    assert not next(s.on for s in fxlab.backend(disable="rope").trace.switches if s.name == "rope")
