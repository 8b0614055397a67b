"""A training step (forward and backward): fxlab against stock torch.compile, in time and in saved bytes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from common import report, run, zoo

from fxlab.compiler.backend import Backend
from fxlab.compiler.settings import Settings
from fxlab.measure import timing

STOCK, UNTUNED = "torch.compile", "inductor without tune_linears"


def _loss(model: Callable[..., Any], inputs: dict[str, Any]) -> torch.Tensor:
    return model(**inputs)[0].square().mean()


def _saved_bytes(model: Callable[..., Any], inputs: dict[str, Any], weights: list[torch.Tensor]) -> int:
    """What autograd really holds after the forward pass, without the weights."""
    held = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        results = model(**inputs)
    assert results[0].requires_grad
    return sum(size for place, size in held.items() if place not in {weight.data_ptr() for weight in weights})


def llama_long(device: torch.device) -> None:
    model, inputs = zoo.cast(*zoo.llama_long("eager"), torch.float32, device)
    weights, inductor = list(model.train().parameters()), Settings.of(target="inductor")
    backends = {
        STOCK: "inductor",
        "aten": Backend(Settings.of()),
        UNTUNED: Backend(inductor.switched("pass", "tune_linears", False)),
        "inductor": Backend(inductor),
    }
    models = {"eager": model} | {name: torch.compile(model, backend=b, dynamic=False) for name, b in backends.items()}

    def step(variant: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(_loss(variant, inputs), weights)

    expected = step(model)
    for variant in models.values():
        for found, wanted in zip(step(variant), expected, strict=True):
            torch.testing.assert_close(found, wanted, atol=1e-3 * float(wanted.abs().max()), rtol=1e-3)
    saved = {name: _saved_bytes(variant, inputs, weights) for name, variant in models.items()}
    steps = {name: functools.partial(step, variant) for name, variant in models.items()}
    times = timing.time_interleaved(steps, timing.timer_for(device), 20)
    for name in [name for name in models if name != STOCK]:
        ratio, share = timing.speedup(times[STOCK], times[name]), saved[name] / saved[STOCK]
        figure = f"{ratio.value:.2f}× ({ratio.low:.2f}–{ratio.high:.2f})"
        is_ours = name != "eager"
        report(f"Llama-long, a step, {name} over {STOCK}", figure, "1.3×" * is_ours, ratio.value >= 1.3)
        report(
            "  saved bytes", f"{saved[name] / 1e6:.0f} MB, {share:.0%} of stock's", "under half" * is_ours, share < 0.5
        )


if __name__ == "__main__":
    run(llama_long)
