"""Equal constants become one node, so that the work on them is done once."""

import torch

import fxlab


def test_a_mask_that_two_layers_make_from_equal_constants_is_made_once():
    def two_layers(x, keep):
        for _ in range(2):
            x = (x + torch.where(keep, torch.full((), 0.0), torch.full((), -9.0))).sin()
        return x

    x, keep = torch.randn(4, 4), torch.eye(4, dtype=torch.bool)
    compiled = torch.compile(two_layers, backend=fxlab.backend(target="aten"))
    compiled(x, keep)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = compiled(x, keep)
    torch.testing.assert_close(result, two_layers(x, keep))
    assert [event.name for event in profile.events()].count("aten::where") == 1
