"""Inductor: its caches, its code generator, and the passes of its own that fxlab reuses."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor_config
from torch._inductor.virtualized import V

from fxlab._torch.graphs import FakeTensorMode, fake_like, new_fake_mode

_STAGES = {"pre_grad_passes": "pre-grad", "joint_graph_passes": "joint", "post_grad_passes": "post-grad"}


def stage_in(functions: Sequence[str]) -> str:
    """Inductor's stage, given the names of the functions on the stack."""
    return next((_STAGES[name] for name in functions if name in _STAGES), "")


def in_subgraph(functions: Sequence[str]) -> bool:
    """Whether the passes are running on the body of a `cond` or a loop."""
    return sum(name.startswith("_recursive_") and name.endswith("_passes") for name in functions) > 1


def in_pattern_trace(functions: Sequence[str]) -> bool:
    """Whether the passes are running on a pattern, which the matcher is tracing."""
    return "joint_fwd_bwd" in functions or "fwd_only" in functions


@contextlib.contextmanager
def graph_caches_bypassed() -> Iterator[None]:
    """On a cache hit no pass runs. Compiled kernels are still cached: they are keyed by their source."""
    with (
        inductor_config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        yield


def cache_gate() -> tuple[type, str, type[Exception]]:
    """The check that both graph caches make, and what it raises to skip them, even where options turn them on."""
    from torch._inductor.codecache import BypassFxGraphCache, FxGraphCache

    return FxGraphCache, "_check_can_cache", BypassFxGraphCache


def missing_compiler(device: torch.device) -> str:
    """What Inductor lacks to generate code for this device, if anything."""
    if device.type != "cpu":
        from torch.utils._triton import has_triton

        return "" if has_triton() else "Triton is not installed"
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        return "no C++ compiler was found"
    return ""


def stock_passes() -> AbstractContextManager[object]:
    """Compile without the user's own passes and patterns, and without fast maths."""
    hooks = [f"{stage}_custom_{when}_pass" for stage in ("joint", "post_grad") for when in ("pre", "post")]
    hooks += ["pre_grad_custom_pass", "_pre_fusion_custom_pass", "_post_fusion_custom_pass"]
    flags = ["pattern_matcher", "freezing", "use_fast_math", "cpp.enable_unsafe_math_opt_flag"]
    settings = dict.fromkeys(hooks) | dict.fromkeys(flags, False)
    known = {name: value for name, value in settings.items() if hasattr(inductor_config, name.partition(".")[0])}
    return inductor_config.patch(known)


def eager_random_numbers() -> Any:
    return inductor_config.patch(fallback_random=True)


def compile_graph(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Compile for exactly these shapes and strides, and for inputs that share no memory."""
    from torch._inductor.compile_fx import compile_fx

    mode = new_fake_mode()
    fakes = [fake_like(value, mode) if isinstance(value, torch.Tensor) else value for value in inputs]
    # Without a tracing context and its shape environment, Inductor would skip its disk cache.
    with torch.no_grad(), tracing(TracingContext(mode)):
        compiled: Callable[..., Any] = compile_fx(gm, fakes)
    return compiled


@contextlib.contextmanager
def collecting_code(sources: list[str]) -> Iterator[None]:
    """Append to `sources` the code that Inductor generates meanwhile."""
    from torch._inductor.graph import GraphLowering

    previous = GraphLowering.save_output_code

    def save(code: str) -> None:
        sources.append(code)
        if previous:
            previous(code)

    GraphLowering.save_output_code = staticmethod(save)
    try:
        yield
    finally:
        GraphLowering.save_output_code = staticmethod(previous) if previous else None


def pass_environment(mode: FakeTensorMode | None) -> Any:
    """What Inductor's helpers, such as `Match.replace_by_example`, expect around a pass."""
    return V.set_fake_mode(mode) if mode else contextlib.nullcontext()


def decompose_auto_functionalized(graph: fx.Graph) -> None:
    from torch._inductor.fx_passes.post_grad import decompose_auto_functionalized as decompose

    decompose(graph)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The kernel that Inductor itself uses for linear layers on a CPU, when their weights are frozen."""
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
