import pytest
import torch
from support import zoo
from support.subclass import Doubled
from torch import nn

import fxlab
from fxlab import FxlabError, FxlabWarning
from fxlab.graph._torch import inductor

pytestmark = pytest.mark.slow


def compiled_with(backend, model, **options):
    torch.compiler.reset()
    return torch.compile(model, options={"pre_grad_custom_pass": backend.inductor_pass()}, **options)


def test_stock_inductor_runs_the_fused_attention():
    model, inputs = zoo.left_padded(*zoo.llama(layers=1, length=9))
    backend, sources = fxlab.backend(), []
    compiled = compiled_with(backend, model, dynamic=True)
    with torch.no_grad(), inductor.collecting_code(sources):
        for length in (9, 5):
            given = {name: value[:, :length].clone() for name, value in inputs.items()} | {"use_cache": False}
            torch.testing.assert_close(compiled(**given).logits, model(**given).logits)
    assert {"attention": 1, "rms_norm": 3, "rope": 2}.items() <= backend.trace.rewrite_counts().items()
    assert "scaled_dot_product" in "".join(sources)


def test_other_patterns_never_get_what_is_cached_for_these():
    wrong = fxlab.Pattern(lambda x: x.sin(), lambda x: x.cos(), [torch.ones(2)], name="sin_as_cos")
    x = torch.randn(4)
    for patterns, expected in [([wrong], x.cos()), ([], x.sin())]:
        torch.testing.assert_close(compiled_with(fxlab.backend(patterns=patterns), lambda x: x.sin())(x), expected)


def test_other_constants_never_get_what_is_cached_for_these():
    for values in ([1.0, 2.0], [1.0, 3.0]):
        compiled = compiled_with(fxlab.backend(), lambda x, values=values: x + torch.tensor(values).exp())
        torch.testing.assert_close(compiled(torch.zeros(2)), torch.tensor(values).exp())


def test_writes_constants_branches_and_autocast_are_kept():
    def model(x, total):
        total.add_(x[0] * 2.0 + torch.tensor([1.0, 2.0, 3.0]))
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        return x @ x, exact[1:], torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    x, totals, backend = torch.randn(3, 3), [torch.zeros(3), torch.zeros(3)], fxlab.backend()
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        torch.testing.assert_close(compiled_with(backend, model)(x, totals[0]), model(x, totals[1]))
    torch.testing.assert_close(*totals)
    assert backend.trace.rewrite_counts() == {"mul_add": 1}


def test_a_graph_that_it_cannot_take_is_left_with_a_warning():
    x = torch.ones(2, 3)
    with pytest.warns(FxlabWarning, match="may need gradients"):
        assert compiled_with(fxlab.backend(), nn.Linear(3, 3, bias=False))(x).requires_grad
    with pytest.warns(FxlabWarning, match="share memory"):
        assert compiled_with(fxlab.backend(), lambda x: x.add_(1)[0])(x).data_ptr() == x.data_ptr()
    with pytest.raises(FxlabError, match="freezing is Inductor's own"):
        fxlab.backend(freeze=True).inductor_pass()


@torch.no_grad()
def test_a_subclass_that_wraps_one_tensor_is_not_unwrapped_twice():
    x = Doubled(torch.ones(4))
    with pytest.warns(FxlabWarning, match="tensor subclasses"):
        torch.testing.assert_close(compiled_with(fxlab.backend(), lambda x: x + 1)(x), x + 1)
    with pytest.raises(FxlabError, match="tensor subclasses"):
        fxlab.explore(lambda x: x + 1, x).export()
