"""Whether a run agrees with eager. A float64 run of the captured graphs tells rounding from a fault."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlab._torch import graphs
from fxlab.compiler.captured import CapturedGraph
from fxlab.distributed.peers import Peers
from fxlab.graph.nodes import aten, written_bases
from fxlab.workload.workload import Observed

# Relative to an element's size plus the usual size of the tensor's elements.
_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# Beyond that, how many times eager's own distance from the float64 result is still rounding.
_LARGEST_ERROR_RATIO, _TYPICAL_ERROR_RATIO = 4.0, 2.5


class Finding(NamedTuple):
    value: str
    ok: bool
    max_abs_error: float
    problem: str = ""


class Judge:
    def __init__(self, expected: Observed, exact: Callable[[], Observed], peers: Peers | None = None) -> None:
        self._expected, self._run_exact, self._peers = expected, exact, peers

    @cached_property
    def _exact(self) -> Observed:
        return self._run_exact()

    def compare(self, found: Observed) -> list[Finding]:
        """On several ranks, each gets the worst finding of any, so that all go on in the same way."""
        if not self._peers:
            return self._compare_all(found)
        # The float64 run holds collectives, so if one rank needs it, all make it.
        if self._peers.anywhere(not all(finding.ok for finding in Judge(self._expected, dict).compare(found))):
            _ = self._exact
        by_value: dict[str, list[Finding]] = {}
        for rank, findings in self._peers.share(self._compare_all(found)).items():
            for finding in findings:
                problem = finding.problem and f"{finding.problem}, on rank {rank}"
                by_value.setdefault(finding.value, []).append(finding._replace(problem=problem))
        return [max(alike, key=lambda f: (not f.ok, largest_error([f]))) for alike in by_value.values()]

    def _compare_all(self, found: Observed) -> list[Finding]:
        extra = [
            Finding(place, False, math.nan, "eager has no such value") for place in found.keys() - self._expected.keys()
        ]
        return [self._compare(place, found.get(place)) for place in self._expected] + extra

    def _compare(self, place: str, value: Any) -> Finding:
        expected = self._expected[place]
        if value is None or isinstance(value, torch.Tensor) != isinstance(expected, torch.Tensor):
            return Finding(place, False, math.nan, "missing")
        expected, value = _plain(expected), _plain(value)
        for what in ("dtype", "shape", "device"):
            if getattr(value, what) != getattr(expected, what):
                return Finding(
                    place, False, math.nan, f"{what} is {getattr(value, what)}, not {getattr(expected, what)}"
                )
        if torch.equal(expected, value):
            return Finding(place, True, 0.0)
        a, e = _as_float64(value), _as_float64(expected)
        finite = e.isfinite()
        if not bool(((a == e) | (a.isnan() & e.isnan()) | (finite & a.isfinite())).all()):
            return Finding(place, False, math.inf, "NaN or infinity where eager has none, or the reverse")
        a, e = a[finite], e[finite]
        if not a.numel():
            return Finding(place, True, 0.0)
        error, is_float = (a - e).abs(), expected.is_floating_point() or expected.is_complex()
        allowed = (
            _TOLERANCE.get(expected.dtype.to_real(), 0.13) * (e.abs() + _usual_size(e[error > 0])) if is_float else 0.0
        )
        ok = bool((error <= allowed).all()) or self._is_rounding(place, a, e, finite, is_float)
        return Finding(place, ok, float(error.max()), "" if ok else "differs by more than rounding explains")

    def _is_rounding(self, place: str, a: torch.Tensor, e: torch.Tensor, finite: torch.Tensor, is_float: bool) -> bool:
        exact = self._exact.get(place)
        if exact is None or _as_float64(_plain(exact)).shape != finite.shape:
            return False
        exact = _as_float64(_plain(exact))[finite]
        ours, eagers = (a - exact).abs(), (e - exact).abs()
        if not is_float:  # an argmax near a tie
            return int(ours.count_nonzero()) <= 2 * int(eagers.count_nonzero())
        return bool(
            ours.max() <= _LARGEST_ERROR_RATIO * eagers.max() and _rms(ours) <= _TYPICAL_ERROR_RATIO * _rms(eagers)
        )


def _plain(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=torch.float32 if isinstance(value, float) else None)
    value = value.to_local() if hasattr(value, "to_local") else value
    value = value.wait() if hasattr(value, "wait") else value
    return value if value.layout == torch.strided else value.to_dense()


def _as_float64(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).cpu().double()


def _usual_size(values: torch.Tensor) -> torch.Tensor:
    """From the lower quartile: a mean would let masked logits, at -1e9, excuse any error in the others."""
    sizes = values.abs()
    return 3 * sizes.kthvalue(len(sizes) // 4 + 1).values if len(sizes) else sizes.sum()


def _rms(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.square().mean().sqrt()


def largest_error(findings: Sequence[Finding]) -> float:
    return max((math.inf if math.isnan(f.max_abs_error) else f.max_abs_error for f in findings), default=0.0)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in _TOLERANCE:
        return torch.float64
    return value.double() if isinstance(value, torch.Tensor) and value.dtype in _TOLERANCE else value


def _as_traced(node: Any, value: Any) -> Any:
    like = graphs.value_of(node)
    return value.to(like.dtype) if isinstance(value, torch.Tensor) and isinstance(like, torch.Tensor) else value


class _InFloat64(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        if node.op == "output":
            return fx.map_arg(node.args[0], lambda result: _as_traced(result, self.env[result]))
        if node.op != "call_function":
            return _widened(super().run_node(node))
        # Random ops draw other numbers in another dtype, and a bit cast means something else.
        if not graphs.is_random(node.target) and node.target is not aten.view.dtype:
            args, kwargs = graphs.pytree.tree_map(_widened, self.fetch_args_kwargs_from_env(node))
            with contextlib.suppress(RuntimeError, TypeError, AssertionError):  # no float64 kernel
                return graphs.pytree.tree_map(_widened, node.target(*args, **kwargs))
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda used: _as_traced(used, self.env[used]))
        return graphs.pytree.tree_map(_widened, node.target(*args, **kwargs))


def run_in_float64(graph: CapturedGraph, args: Sequence[Any]) -> Any:
    """The graph as captured, computed in float64 and rounded only at its outputs."""
    gm, wide = graph.state.module(), [_widened(arg) for arg in args]
    results = _InFloat64(gm).run(*wide)
    written = written_bases(gm.graph)
    for node, arg, copy in zip(gm.graph.find_nodes(op="placeholder"), args, wide, strict=True):
        if node in written and copy is not arg:
            arg.copy_(copy)
    return results
