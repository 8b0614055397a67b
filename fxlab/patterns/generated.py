"""A replacement that is one op, whose kernel Inductor generates from a function."""

import functools
import hashlib
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab.errors import UsageError, WrongTypeError, brief
from fxlab.graph._torch import autograd, graphs
from fxlab.graph.fused_ops import define_op, fused_op, inline_references
from fxlab.graph.names import name_of, signature_of
from fxlab.graph.nodes import arguments, written_bases
from fxlab.graph.source import Function, forward_graph, function_from_graph, graph_text


class GeneratedKernel:
    """Calls an op that computes what `function` does, with the user's `kernel` if there is one.

    Otherwise Inductor generates the kernel, and the op has a gradient, as fxlab's own do.
    """

    def __init__(self, function: Function, kernel: Function | None = None) -> None:
        if not callable(function) or (signature := signature_of(function)) is None:
            raise WrongTypeError(f"A kernel is generated from a Python function of tensors, not from {function!r}.")
        self.function, self.kernel, self.__signature__ = function, kernel, signature
        self.__name__ = re.sub(r"\W+", "", name_of(function), flags=re.ASCII)
        try:
            graph, self._has_own_gradient = forward_graph(function, list(signature.parameters))
            text = graph_text("kernel", graph, _refuse_value) + (str(id(kernel)) if kernel else "")
        except Exception as error:
            raise UsageError(
                f"No kernel can be generated from {name_of(function)} ({brief(error)}). It must call only torch's ops "
                "on its parameters, with no branch on them and no tensor from outside."
            ) from error
        results = graph.output_node().args[0]
        self.returns = f"({', '.join(['Tensor'] * len(results))})" if isinstance(results, Sequence) else "Tensor"
        # torch keeps an op for ever, so its name says what it computes, and equal functions share one.
        self.name = f"{self.__name__}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        inline_references(graph)
        self._reference = function_from_graph(self.name, graph, exact=True)
        self._reference.__module__ = __name__  # FX cannot write a call of a function that has none

    def __call__(self, *args: torch.Tensor | float) -> Any:
        if self._has_own_gradient and torch.is_grad_enabled():
            raise UsageError(
                f"{self.__name__} uses no_grad or an autograd.Function, and its kernel would have another gradient. "
                "Use detach(), or call the kernel in the Function's forward."
            )
        return self.bound_to(args)()

    def bound_to(self, args: Sequence[object]) -> Function:
        """The op with its arguments. A number, as a pattern's `scalars` give, is built into a kernel of its own."""
        given = dict(zip(self.__signature__.parameters, args, strict=False))
        if numbers := {name: arg for name, arg in given.items() if isinstance(arg, int | float)}:
            return self._with_numbers(numbers).bound_to([arg for name, arg in given.items() if name not in numbers])
        self._require_pure(args)
        if not hasattr(torch.ops.fxlab, self.name):
            schema = f"({', '.join(f'Tensor {name}' for name in given)}) -> {self.returns}"
            if self.kernel:
                define_op(f"fxlab::{self.name}", schema, self.kernel, self._reference)
            else:
                fused_op(self.name, keeps_casts=True, schema=schema)(self._reference)
        return functools.partial(getattr(torch.ops.fxlab, self.name).default, *args)

    def _require_pure(self, args: Sequence[object]) -> None:
        """Passes merge and drop calls of the op, and its backward pass calls the function again."""
        with autograd.without_function_modes(), graphs.real_tensors(), graphs.new_fake_mode() as mode:
            fakes = graphs.pytree.tree_map_only(torch.Tensor, lambda tensor: graphs.fake_like(tensor, mode), args)
            graph = make_fx(self._reference)(*fakes).graph
        for node in (node for node in graph.nodes if graphs.is_random(node.target)):
            if arguments(node).get("dropout_p") != 0 and arguments(node).get("train") is not False:
                raise UsageError(f"{self.__name__} draws random numbers ({node.target}). Leave that out of the kernel.")
        if written := written_bases(graph).intersection(graph.find_nodes(op="placeholder")):
            raise UsageError(f"{self.__name__} writes to its argument {min(written)}. Have it return a new tensor.")

    def _with_numbers(self, numbers: Mapping[str, float]) -> "GeneratedKernel":
        parameters = self.__signature__.parameters

        def of_tensors(function: Function, *tensors: torch.Tensor) -> object:
            remaining = iter(tensors)
            return function(*(numbers[name] if name in numbers else next(remaining) for name in parameters))

        function = lambda *tensors: of_tensors(self.function, *tensors)  # noqa: E731
        signature = inspect.Signature([each for name, each in parameters.items() if name not in numbers])
        function.__name__, vars(function)["__signature__"] = self.__name__, signature
        return GeneratedKernel(function, self.kernel and functools.partial(of_tensors, self.kernel))


def without_digest(op_name: str) -> str:
    return re.sub(r"_[0-9a-f]{8}$", "", op_name)


def _refuse_value(value: object) -> str:
    raise TypeError(f"it uses a {type(value).__name__}")
