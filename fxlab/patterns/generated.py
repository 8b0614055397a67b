"""A replacement that is one op, whose kernel Inductor generates from a function."""

import hashlib
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxlab._torch import graphs
from fxlab.errors import UsageError, WrongTypeError, brief
from fxlab.evidence.names import name_of
from fxlab.ops.kernels import fused_op, inline_references
from fxlab.patterns.functions import signature_of
from fxlab.patterns.writing import Function, function_from_graph, function_text, graph_of_function


class GeneratedKernel:
    """Calls an op that computes what `function` does. The op has a fake kernel and a gradient, as fxlab's own do."""

    def __init__(self, function: Function) -> None:
        if not callable(function) or (signature := signature_of(function)) is None:
            raise WrongTypeError(f"A kernel is generated from a Python function of tensors, not from {function!r}.")
        self.function, self.__signature__ = function, signature
        self.__name__ = re.sub(r"\W+", "", name_of(function), flags=re.ASCII)
        try:
            graph = graph_of_function(function, list(signature.parameters))
            text = function_text("kernel", graph, _refuse_value)
        except Exception as error:
            raise UsageError(
                f"No kernel can be generated from {name_of(function)} ({brief(error)}). It must call only torch's ops "
                "on its parameters, with no branch on them and no tensor from outside."
            ) from error
        # torch keeps an op for ever, so its name says what it computes, and equal functions share one.
        name = f"{self.__name__}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        self._op = getattr(torch.ops.fxlab, name).default if hasattr(torch.ops.fxlab, name) else _define(name, graph)

    def __call__(self, *args: torch.Tensor | float) -> Any:
        """A number, as a pattern's `scalars` give, is built into a kernel of its own."""
        given = dict(zip(self.__signature__.parameters, args, strict=False))
        numbers = {name: arg for name, arg in given.items() if isinstance(arg, int | float)}
        if not numbers:
            return self._op(*args)
        return self._with_numbers(numbers)(*(arg for name, arg in given.items() if name not in numbers))

    def _with_numbers(self, numbers: Mapping[str, float]) -> "GeneratedKernel":
        parameters = self.__signature__.parameters

        def of_tensors(*tensors: torch.Tensor) -> object:
            remaining = iter(tensors)
            return self.function(*(numbers[name] if name in numbers else next(remaining) for name in parameters))

        signature = inspect.Signature([each for name, each in parameters.items() if name not in numbers])
        of_tensors.__name__, vars(of_tensors)["__signature__"] = self.__name__, signature
        return GeneratedKernel(of_tensors)


def without_digest(op_name: str) -> str:
    return re.sub(r"_[0-9a-f]{8}$", "", op_name)


def _refuse_value(value: object) -> str:
    raise TypeError(f"it uses a {type(value).__name__}")


def _define(name: str, graph: fx.Graph) -> graphs.OpOverload:
    results = graph.output_node().args[0]
    inline_references(graph)
    reference = function_from_graph(name, graph, exact=True)
    reference.__module__ = __name__  # FX cannot write a call of a function that has none
    returned = tuple[(torch.Tensor,) * len(results)] if isinstance(results, Sequence) else torch.Tensor  # type: ignore[misc]
    parameters = inspect.signature(reference).parameters
    reference.__annotations__ = {**dict.fromkeys(parameters, torch.Tensor), "return": returned}
    return fused_op()(reference)
