"""The text of a reproducer, with inputs that are made from random numbers, and running it."""

import math
import re
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fxlab.check.workload import Autocast
from fxlab.files import FileKind
from fxlab.graph.source import Body, Script, execute, function_text
from fxlab.processes import python_process

REPRODUCER = FileKind("a reproducer", rb"(#.*\n)*#.* Written[\s#]+by[\s#]+fxlab,")  # in its first comment
FILL_IN = "# Fill in:"
_SECONDS_TO_RUN = 600
OWN_NAMES = frozenset({"model", "before", "after", "make_inputs", "run", "expected", "found"})
_TORCHS_NAMESPACES = frozenset({"aten", "prims", "higher_order", "inductor", "mkldnn", "mkl", "onednn", "quantized"})
_LARGEST_CONSTANT = 256  # elements
_MASKED_BELOW = -1e4
_LARGEST_POOL = 512


class Program(NamedTuple):
    """The source of functions that take the same inputs, and the expression that makes each input."""

    source: str
    inputs: Mapping[str, str]


def program_of(functions: Mapping[str, Body], inputs: Mapping[str, str], weights: Mapping[str, str]) -> Program:
    """`weights` are made as globals, which a compiler may freeze."""
    script = Script([*OWN_NAMES, *inputs, *weights, *(node.name for body in functions.values() for node in body.nodes)])

    def express(value: object) -> str:
        if isinstance(value, torch.Tensor) and value.numel() <= _LARGEST_CONSTANT:
            return f"torch.tensor({script.expression(value.tolist())}, dtype={value.dtype}, device='{value.device}')"
        return script.express(value)

    if weights:
        made = (f"{name} = torch.nn.Parameter({code}, requires_grad=False)\n" for name, code in weights.items())
        script.definitions.append("torch.manual_seed(1)\n" + "".join(made))
    script.definitions += [function_text(name, inputs, body, express, "listing") for name, body in functions.items()]
    return Program(script.text(), inputs)


@dataclass(frozen=True)
class Reproducer:
    """A script that runs the functions `expected` and `found` on the same inputs, and asserts that they agree."""

    program: Program
    summary: str = ""
    setup: Sequence[str] = ()
    expected: str = "model"
    found: str = "model"
    error: float = 0.0  # the largest one that was seen; NaN if it raises, or its results are of the wrong kind
    raises: bool = False
    grad: bool = False
    draws_random_numbers: bool = False
    autocast: Autocast = ()

    def definitions(self) -> str:
        inputs = [f"        {code},  # {name}" for name, code in self.program.inputs.items()]
        returned = "[x.requires_grad_(x.is_floating_point()) for x in inputs]" if self.grad else "inputs"
        maker = ["def make_inputs():", "    torch.manual_seed(0)", "    inputs = [", *inputs, "    ]"]
        return "\n".join([self.program.source, "", *maker, f"    return {returned}"])

    def text(self) -> str:
        # As comments, so that no text of the model's can end a string.
        paragraph = f"{self.summary} Written by fxlab, with torch {torch.__version__}."
        header = "\n".join(f"# {line}" for line in textwrap.wrap(paragraph, 110))
        namespaces = set(re.findall(r"torch\.ops\.(\w+)\.", self.program.source)) - _TORCHS_NAMESPACES
        setup = [*map(_defining_ops, sorted(namespaces)), *self.setup]
        if self.draws_random_numbers:
            setup.append("torch._inductor.config.fallback_random = True  # so that it draws what eager does")
        found = f"found = run({self.found})"
        if self.raises:
            failure = 'raise AssertionError("It must not raise.") from error'
            found = f"try:\n    {found}\nexcept Exception as error:\n    {failure}"
        # Well under the error, and so well over the rounding that is left once the fault is fixed.
        tolerance = f"atol={self.error / 4:.2g}, rtol=0, " if 0 < self.error < math.inf else ""
        check = f"torch.testing.assert_close(found, expected, {tolerance}equal_nan=True)"
        ending = "\n".join([*setup, f"expected = run({self.expected})", found, check])
        return "\n\n\n".join([f"{header}\n{self.definitions()}", self._run(), ending]) + "\n"

    def _run(self) -> str:
        modes = [f"torch.autocast({kind!r}, {dtype})" for kind, dtype in self.autocast]
        modes.append("torch.enable_grad()" if self.grad else "torch.no_grad()")
        lines = ["def run(function):", "    inputs = make_inputs()", f"    with {', '.join(modes)}:"]
        lines.append("        outputs = function(*inputs)")
        if not self.grad:
            return "\n".join([*lines, "    return outputs, inputs"])
        lines.append("    roots = [y for y in outputs if y.requires_grad]")
        lines.append("    torch.manual_seed(2)")
        lines.append("    torch.autograd.backward(roots, [torch.randn(y.shape).to(y) for y in roots])")
        return "\n".join([*lines, "    return outputs, [x.grad for x in inputs if x.grad is not None]"])


def _defining_ops(namespace: str) -> str:
    if namespace in ("fxlab", "fxlab_autograd"):
        return f"import fxlab.patterns.library  # which defines the ops in torch.ops.{namespace}"
    return f"{FILL_IN} import what defines the ops in torch.ops.{namespace}."


def run_here(text: str, given: Mapping[str, object]) -> dict[str, Any]:
    """Run a script in this process, with `given` for the lines that it leaves to be filled in. Returns its globals."""
    complete = "\n".join(line for line in text.splitlines() if FILL_IN not in line)
    return execute(complete, {"__name__": "reproducer", **given})


def fails_alone(text: str) -> bool:
    """Whether a script fails its assertion in a new process, which finds the modules that this one does."""
    with tempfile.TemporaryDirectory() as folder:
        script, log = Path(folder, "reproducer.py"), Path(folder, "log")
        script.write_text(text, encoding="utf-8")
        with python_process([str(script)], {}, log, log) as process:
            return process.wait(_SECONDS_TO_RUN) == 1 and b"\nAssertionError" in log.read_bytes()


def recipe(tensor: torch.Tensor) -> str:
    shape = list(tensor.shape)
    # A broadcast dimension is made once and expanded, and the others are made in the order of their strides.
    sizes = [1 if stride == 0 else size for size, stride in zip(shape, tensor.stride(), strict=True)]
    order = list(range(len(shape)))
    if not tensor.is_contiguous():
        order.sort(key=lambda dim: -(tensor.stride()[dim] or math.inf))
    code = _values(tensor.detach(), [sizes[dim] for dim in order])
    if tensor.dtype not in (torch.float32, torch.int64, torch.bool):
        code = f"({code}).to({tensor.dtype})"
    if not tensor.is_cpu:
        code = f"({code}).to({str(tensor.device)!r})"
    if order != sorted(order):
        code = f"({code}).permute({[order.index(dim) for dim in range(len(order))]})"
    return code if sizes == shape else f"({code}).expand({shape})"


def recipe_from_pool(tensor: torch.Tensor) -> str:
    """For a tensor that was drawn from a few edge values. The fault needs those very values, so they are kept."""
    pool = (tensor.double() if tensor.is_floating_point() else tensor).unique() if not tensor.is_complex() else tensor
    if len(pool.flatten()) > _LARGEST_POOL or not tensor.numel() or not pool.isfinite().all():
        return recipe(tensor)
    if tensor.numel() <= _LARGEST_POOL // 4:
        code = f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})"
    else:
        code = f"torch.tensor({pool.tolist()})[torch.randint({len(pool)}, {list(tensor.shape)})].to({tensor.dtype})"
    return code if tensor.is_cpu else f"{code}.to({str(tensor.device)!r})"


def _values(tensor: torch.Tensor, sizes: list[int]) -> str:
    if tensor.dtype == torch.bool:
        return f"torch.rand({sizes}) < {_rough(float(tensor.float().mean()) if tensor.numel() else 0.5)}"
    if tensor.is_complex() or not tensor.numel():
        return f"torch.{'randn' if tensor.numel() else 'ones'}({sizes}, dtype={tensor.dtype})"
    if not tensor.is_floating_point():
        return f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {sizes})"
    values = tensor.double().flatten()
    masked = values < _MASKED_BELOW
    if masked.any() and (fill := float(values[masked].min())) == float(values[masked].max()):
        code = _floats(values[~masked & values.isfinite()], sizes)
        fill_text = repr(fill) if math.isfinite(fill) else "-torch.inf"
        return f"({code}).masked_fill(torch.rand({sizes}) < {_rough(float(masked.float().mean()))}, {fill_text})"
    return _floats(values[values.isfinite()], sizes)


def _floats(values: torch.Tensor, sizes: list[int]) -> str:
    if not values.numel() or values.min() == values.max():
        return f"torch.full({sizes}, {float(f'{float(values[0]):.1g}') if values.numel() else 0.0})"
    low, high = float(values.min()), float(values.max())
    if low >= 0:  # it may be under a root or a logarithm
        return f"torch.rand({sizes}) * {_rough(high - low)} + {_rough(low)}"
    return f"torch.randn({sizes}) * {_rough(float(values.std()))}"


def _rough(value: float) -> float:
    return float(f"{value:.2g}")
