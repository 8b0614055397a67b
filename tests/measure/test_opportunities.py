"""`lab.opportunities()`, `lab.pattern_from()`, and the flag on rewrites that made things worse."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlab

X, Y = (torch.randn(4, 6, 16, generator=torch.Generator().manual_seed(seed)) for seed in range(2))

pytestmark = pytest.mark.usefixtures("reference_kernels")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 512), nn.Linear(16, 512), nn.Linear(512, 16)

    def forward(self, x):
        return self.down(F.gelu(self.gate(x)) * self.up(x))


def gated(layers=3):
    return nn.Sequential(*(Gated() for _ in range(layers)))


def pasted(pattern):
    exec(pattern.code, names := {})
    return names["pattern"]


def add_all(lab):
    table = lab.opportunities().table
    for pattern in table.pattern:
        lab.add(pasted(pattern))
    assert [lab.trace.rewrite_counts()[pattern.name] for pattern in table.pattern] == list(table.sites)
    return table


def test_equal_chains_are_one_row_whose_pattern_fires_in_every_layer():
    layers = gated()
    lab = fxlab.explore(lambda x: layers(x).sin().exp(), X)
    table = add_all(lab).set_index("ops")
    # At each site, one value is no longer written and read back.
    assert table.bytes_saved.to_dict() == {"gelu, mul": 3 * 2 * 24 * 512 * 4, "sin, exp": 2 * X.nbytes}
    assert table.sites["gelu, mul"] == 3 and (table.ms > 0).all() and set(table.inductor_fuses) == {"yes"}
    assert lab.verify().ok
    assert lab.opportunities().table.empty and "No chain" in repr(lab.opportunities())


def test_without_weights_the_rows_are_ranked_by_bytes():
    with torch.device("meta"):
        layers, x = gated(1), torch.empty(4, 16)
    found = fxlab.explore(lambda x: layers(x.sin().exp()).cos().tanh(), x).opportunities()
    assert found.table.ops[0] == "gelu, mul" and all(map(math.isnan, found.table.ms))
    assert "nothing was timed" in found.notes[0]


def across_a_break(x, y):
    first = x.sin() * y
    torch._dynamo.graph_break()
    return first.sin() * y


@pytest.mark.parametrize(
    ("model", "options", "sites"),
    [
        (lambda x, y: (x.tanh().flatten(1) * y.flatten(1)).sum(-1) / x.shape[0], {"dynamic": True}, [1]),
        (lambda x, y: x.tanh().view(x.shape[0], -1) * y.view(x.shape[0], -1), {"dynamic": True}, [1]),
        (lambda x, y: ((x.sin() * y).exp(), x.sin()), {}, [1]),
        (lambda x, y: torch.where(y > 0, x.tanh(), 0.0) @ y.mT, {"grad": True}, [1]),
        (across_a_break, {}, [2]),
    ],
)
def test_the_patterns_fire_and_verify(model, options, sites):
    lab = fxlab.explore(model, (X.clone().requires_grad_("grad" in options), Y), **options)
    assert list(add_all(lab).sites) == sites
    assert lab.verify().ok


def test_a_chain_whose_fusion_would_move_more_is_no_row():
    def model(x, y):
        first = x.sin()
        x.add_(1)
        second = first * y
        y[0].mul_(2)
        return second + y, torch.rand_like(x).mul(0).add(x)

    found = fxlab.explore(model, (X.clone(), Y.clone())).opportunities()
    assert found.table.empty and "no fewer bytes move" in found.notes[0]


def test_it_says_what_inductor_would_not_fuse():
    assert list(fxlab.explore(lambda x, y: (x * y).softmax(-1), (X, Y)).opportunities().table.inductor_fuses) == ["yes"]
    found = fxlab.explore(lambda x: x.sum(0).sum(), torch.randn(64, 64)).opportunities()
    assert list(found.table.inductor_fuses) == ["no"] and "several loops" in found.notes[0]


def test_chains_of_weights_are_left_to_freezing():
    layer = nn.Linear(16, 16)
    found = fxlab.explore(lambda x: x @ layer.weight.exp().tanh(), X).opportunities()
    assert found.table.empty and '"freeze"' in found.notes[0]


def test_a_selection_becomes_a_pattern_for_all_equal_sites():
    lab = fxlab.explore(gated(), X)
    nodes = lab.trace.steps[-1].after.nodes
    names = [node.name for node in nodes if node.label in ("gelu", "mul", "mul_") and node.module.startswith("1")]
    lab.add(lab.pattern_from(names))
    assert lab.trace.rewrite_counts()["fused_gelu_mul"] == 3 and lab.verify().ok


def refusable(x, y):
    return x.sin().cos().exp(), F.silu(y.tanh()) * y, torch.rand_like(x) * 0


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["sin", "exp"], "cos lies between them"),
        (["sin", "tanh"], "share no value"),
        (["arg0_1", "sin"], "is an input"),
        (["rand_like"], "another result each time"),
        (["silu"], "silu_mul has rewritten silu"),
        (["sinn"], "sin"),
        ("sin", "list of node names"),
        ([], "one node name or more"),
    ],
)
def test_a_selection_that_cannot_be_a_pattern_is_refused_with_the_reason(names, message):
    with pytest.raises(fxlab.FxlabError, match=message):
        fxlab.explore(refusable, (X[0], Y[0])).pattern_from(names)


def test_both_need_fxlabs_pipeline_or_inductor():
    lab = fxlab.explore(lambda x: x.sin().cos(), X, backend="aot_eager")
    for call in (lab.opportunities, lambda: lab.pattern_from(["sin", "cos"])):
        with pytest.raises(fxlab.FxlabError, match="aot_eager ran none of those"):
            call()


def test_a_generated_op_has_a_gradient_beside_its_masks():
    def masked(x, y):
        return torch.where(~(y > 0) & (x < 1), x.tanh(), 0.0)

    x = X.clone().requires_grad_()
    found, wanted = (torch.autograd.grad(f(x, Y).sum(), x) for f in (fxlab.Pattern.kernel(masked), masked))
    torch.testing.assert_close(found, wanted)
    with pytest.raises(fxlab.FxlabError, match="no tensor from outside"):
        fxlab.Pattern.kernel(lambda x: x * Y)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["aten", "inductor", "onnxruntime"])
def test_a_generated_kernel_runs_on_each_target(target, monkeypatch):
    monkeypatch.undo()
    lab = fxlab.explore(lambda x, y: (x.tanh() * y).exp(), (X, Y), target=target)
    lab.add(lab.pattern_from(["tanh", "mul"]))
    add_all(lab)  # a chain that has a generated op in it
    assert len(lab.trace.rewrite_counts()) == 2 and lab.verify().ok
    assert target != "aten" or "tanh" in "".join(lab.generated_code().values())


def test_a_rewrite_that_adds_kernels_is_flagged():
    worse = fxlab.Pattern(lambda x: x.sigmoid(), lambda x: 1 / (1 + (-x).exp()), [X], name="written_out")
    better = fxlab.Pattern(lambda x: x.sqrt().reciprocal(), torch.rsqrt, [X], name="rsqrt")
    lab = fxlab.explore(lambda x: (x.sigmoid(), x.abs().sqrt().reciprocal()), X, patterns=[worse, better])
    assert lab.trace.matches().groupby("pattern").worse.sum().to_dict() == {"written_out": 1, "rsqrt": 0}
    (note,) = [note for note in lab.opportunities().notes if "worse" in note]
    assert note.startswith("written_out made 1 site worse by count (1 → 5 kernels")


def test_merged_linears_feed_attention_without_copies():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            return F.scaled_dot_product_attention(*(f(x).view(4, 6, 2, 8).transpose(1, 2) for f in self.layers))

    lab = fxlab.explore(Attention(), X, freeze=True)
    assert lab.trace.rewrite_counts()["merge_linears"] == 1 and not lab.trace.matches().worse.any()
    assert [node.label for node in lab.trace.steps[-1].after.nodes if node.kind == "compute"].count("clone") == 0
    assert lab.verify().ok
