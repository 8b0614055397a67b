"""Fused ops. One PyTorch reference gives an op its meaning, its fake kernel, its gradient and its real kernel."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab._torch import dynamo, graphs, inductor
from fxlab._torch.hooks import unobserved
from fxlab.errors import FxlabWarning, RunError, brief

_MOST_STATIC_SHAPES = 3
_SLOT = "fxlab"  # where an op keeps its FusedOp


@dataclass(frozen=True)
class _Compiled:
    run: Callable[..., Any]
    sources: list[str]


class Kernel:
    """Has Inductor generate one kernel from the reference (C++ or Triton) at the first call with each layout."""

    def __init__(self, reference: Callable[..., Any]) -> None:
        self.reference = reference
        self._by_layout: dict[tuple[Any, ...], _Compiled] = {}
        self._shapes_seen: dict[tuple[Any, ...], int] = {}
        self._any_shape: dict[tuple[Any, ...], _Compiled] = {}

    def __call__(self, *args: Any) -> Any:
        return self.compiled_for(args).run(*args)

    def compiled_for(self, args: tuple[Any, ...]) -> _Compiled:
        layouts = [(a.shape, a.stride(), a.dtype, a.device) if isinstance(a, torch.Tensor) else a for a in args]
        key = (torch.get_num_threads(), *layouts)
        if known := self._by_layout.get(key):
            return known
        if missing := inductor.missing_compiler(args[0].device):
            warnings.warn(f"Fused ops run as their unfused references, as {missing}.", FxlabWarning, stacklevel=1)
            return _Compiled(self.reference, [])
        # A model that is called with ever new lengths must not compile for each of them.
        family = tuple((a.dim(), a.shape[-1:], a.dtype, a.device) if isinstance(a, torch.Tensor) else a for a in args)
        self._shapes_seen[family] = self._shapes_seen.get(family, 0) + 1
        if self._shapes_seen[family] > _MOST_STATIC_SHAPES:
            if family not in self._any_shape:
                self._any_shape[family] = self._for_any_shape()
            return self._any_shape[family]
        self._by_layout[key] = self._for_layout(args)
        return self._by_layout[key]

    def _for_layout(self, args: tuple[Any, ...]) -> _Compiled:
        places = [index for index, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        template = [None if index in places else arg for index, arg in enumerate(args)]

        def on_tensors(*tensors: torch.Tensor) -> Any:
            given = dict(zip(places, tensors, strict=True))
            return graphs.pytree.tree_leaves(self.reference(*(given.get(i, arg) for i, arg in enumerate(template))))

        sources: list[str] = []
        with unobserved(), graphs.real_tensors(), inductor.collecting_code(sources), dynamo.outside_custom_op():
            mode = graphs.new_fake_mode()
            fakes = [graphs.fake_like(args[index], mode) for index in places]
            with mode:
                gm = make_fx(on_tensors)(*fakes)
            try:
                compiled = inductor.compile_graph(gm, fakes)
            except Exception as error:
                problem = f"Inductor cannot generate the kernel of {self.reference.__name__}"
                raise RunError(f"{problem}: {brief(error)}. Switch that pattern off.") from error

        def run(*args: Any) -> Any:
            results = compiled(*[args[index] for index in places])
            return results[0] if len(results) == 1 else tuple(results)

        return _Compiled(run, sources)

    def _for_any_shape(self) -> _Compiled:
        compiled, sources = dynamo.PrivateCompile(self.reference, dynamo.lookup_backend("inductor"), True), list[str]()

        def run(*args: Any) -> Any:
            with unobserved(), compiled.settings(), inductor.collecting_code(sources), dynamo.outside_custom_op():
                return compiled.function(*(a.detach() if isinstance(a, torch.Tensor) else a for a in args))

        return _Compiled(run, sources)


@dataclass(frozen=True)
class FusedOp:
    """What fxlab knows about one of its ops. `kernel` is None where torch has a single kernel of its own."""

    reference: Callable[..., Any]
    kernel: Kernel | None


def wide(x: torch.Tensor) -> torch.Tensor:
    """In float32 at least, as fused kernels compute."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def fused_op(
    *, name: str | None = None, mutates: tuple[str, ...] = (), native: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], graphs.OpOverload]:
    """Define `torch.ops.fxlab.<name>` from its reference, which also gives the name by default.

    `native` is torch's own single kernel for it, if there is one. Otherwise Inductor generates the kernel.
    """

    def define(reference: Callable[..., Any]) -> graphs.OpOverload:
        op_name, run = name or reference.__name__, native or Kernel(reference)
        schema = torch.library.infer_schema(reference, mutates_args=mutates)
        custom = torch.library.custom_op(
            f"fxlab::{op_name}", lambda *args: run(*args), mutates_args=mutates, schema=schema
        )
        custom.register_fake(reference)
        if not mutates:
            custom.register_autograd(_gradient_of(reference), setup_context=_save_inputs)
        overload = getattr(torch.ops.fxlab, op_name).default
        vars(overload)[_SLOT] = FusedOp(reference, run if isinstance(run, Kernel) else None)
        return overload

    return define


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in inputs))
    ctx.scalars = [None if isinstance(value, torch.Tensor) else value for value in inputs]


def _gradient_of(reference: Callable[..., Any]) -> Callable[..., Any]:
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        tensors = {index: tensor for index, tensor in enumerate(ctx.saved_tensors) if tensor is not None}
        _, pull_back = torch.func.vjp(lambda t: reference(*(t.get(i, s) for i, s in enumerate(ctx.scalars))), tensors)
        (by_index,) = pull_back(grads[0] if len(grads) == 1 else grads)
        return tuple(by_index.get(index) for index in range(len(ctx.scalars)))

    return backward


def _definition_of(target: object) -> FusedOp | None:
    return vars(target).get(_SLOT) if isinstance(target, graphs.OpOverload) else None


def reference_of(target: object) -> Callable[..., Any] | None:
    """The plain PyTorch that a fused op stands for, or None for any other op."""
    definition = _definition_of(target)
    return definition.reference if definition else None


def kernel_of(target: object) -> Kernel | None:
    definition = _definition_of(target)
    return definition.kernel if definition else None


def inline_references(graph: fx.Graph, keep: Callable[[fx.Node], bool] = lambda node: False) -> None:
    """Have fused ops call their references, so that whoever traces the graph next sees through them."""
    for node in graph.nodes:
        if (reference := reference_of(node.target)) and not keep(node):
            graphs.retarget(node, node.op, reference)
