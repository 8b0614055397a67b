"""Symbolic sizes after the compile that made them has ended, and compiling an ATen graph for them.

Inductor adds guards on sizes as it compiles. So each compile gets symbols of its own, and a `SizeGuard` of those.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import sympy
import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, guard_or_false, statically_known_true
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fxlab.graph._torch.graphs import FakeTensorMode, new_fake_mode, unset_fake_temporarily, value_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Size = int | torch.SymInt
Assumption = tuple[sympy.Basic, object]  # an expression in the sizes, and the value it was taken to have
Assumptions = frozenset[Assumption]
Compile = Callable[[Sequence[object]], Callable[..., Any]]  # from fake inputs to the compiled graph


def expr_of(size: object) -> sympy.Expr:
    """A size, symbolic or not, as a sympy expression."""
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def is_symbolic(size: Size) -> bool:
    """Whether a size can differ from call to call. A symbol that a guard has fixed cannot."""
    return not expr_of(size).is_number


def same_size(a: Size, b: Size) -> bool:
    """True only if the sizes are equal for every input."""
    if type(a) is int and type(b) is int:
        return a == b
    if isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt) and size_terms(a) == size_terms(b):
        return True
    return bool(statically_known_true(a == b))


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


@contextlib.contextmanager
def noting_assumptions(mode: FakeTensorMode | None) -> Iterator[set[Assumption]]:
    """Collect the questions asked about sizes, in place of adding guards that nothing would enforce."""
    noted: set[Assumption] = set()
    env = mode.shape_env if mode else None
    if env is None:
        yield noted
        return
    evaluate, shadowed = env.evaluate_expr, "evaluate_expr" in vars(env)

    def note(expr: sympy.Basic, *args: Any, **kwargs: Any) -> object:
        answer = evaluate(expr, *args, **kwargs)
        if getattr(expr, "free_symbols", None):
            noted.add((expr, answer))
        return answer

    vars(env)["evaluate_expr"] = note
    try:
        with env.suppress_guards():
            yield noted
    finally:
        if shadowed:
            vars(env)["evaluate_expr"] = evaluate
        else:
            del env.evaluate_expr


class SizePlace(NamedTuple):
    """Where a call has a number: an argument itself, or one of a tensor's sizes or strides."""

    position: int
    dim: int | None = None
    is_stride: bool = False

    def read(self, args: Sequence[Any]) -> Any:
        arg = args[self.position]
        return arg if self.dim is None else arg.stride(self.dim) if self.is_stride else arg.size(self.dim)


def size_symbols(graph: fx.Graph) -> dict[sympy.Expr, SizePlace]:
    """Where each symbol's value is found in a call of the graph."""
    places: dict[sympy.Expr, SizePlace] = {}
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        value = value_of(node)
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                places.setdefault(size.node.expr, SizePlace(position, dim))
    return places


class SizeGuard:
    """Checks at each call what a pass, autograd or a target took for granted about symbolic sizes.

    They work after Dynamo's compile has ended, so Dynamo would check no guard of theirs. `condition` is Python as
    torch writes its guards, in which `L['t0']` is the number at the first of `places`.
    """

    def __init__(self, places: Sequence[SizePlace], condition: str | None) -> None:
        self._places = {f"t{index}": place for index, place in enumerate(places)}
        self._condition = compile(condition, "<guard on sizes>", "eval") if condition else None

    @classmethod
    def of(cls, symbols: dict[sympy.Expr, SizePlace], assumptions: Assumptions) -> Self:
        names = {symbol: f"L['t{index}']" for index, symbol in enumerate(symbols)}

        class Printer(PythonPrinter):
            def _print(self, expr: sympy.Basic, **options: object) -> str:
                return names.get(expr) or super()._print(expr, **options)

        sides = ([Printer().doprint(sympy.sympify(side)) for side in assumption] for assumption in assumptions)
        return cls(list(symbols.values()), " and ".join(f"({asked}) == ({answer})" for asked, answer in sides))

    def accepts(self, args: Sequence[object]) -> bool:
        if not self._condition:
            return True
        sizes = {name: place.read(args) for name, place in self._places.items()}
        try:
            return bool(eval(self._condition, SYMPY_INTERP, {"L": sizes}))
        except (NameError, ZeroDivisionError):  # it rests on a size that depends on data, or that is zero now
            return False


def size_hint(size: Size) -> int:
    """A size as it was in the example input."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def at_larger_sizes(values: Sequence[object]) -> Iterator[list[object]]:
    """For each symbol in the tensors' shapes, the values with that size past a kernel's usual block, and odd."""
    sizes = [size for value in values for size in getattr(value, "shape", ()) if is_symbolic(size)]
    hints = {expr_of(size): size_hint(size) for size in sizes if expr_of(size).is_Symbol}

    def resized(tensor: torch.Tensor, numbers: dict[sympy.Expr, int]) -> torch.Tensor:
        shape, strides = ([int(expr_of(n).subs(numbers)) for n in part] for part in (tensor.shape, tensor.stride()))
        return tensor.new_empty_strided(shape, strides)

    for symbol, hint in hints.items() if all(expr_of(size).free_symbols <= hints.keys() for size in sizes) else ():
        numbers = hints | {symbol: (hint + 1024) | 1}
        yield [resized(value, numbers) if isinstance(value, torch.Tensor) else value for value in values]


def assume_same_size(a: Size, b: Size) -> bool:
    """True if the sizes are equal in the example. Use it under `noting_assumptions`, which has that checked."""
    return bool(guard_or_false(a == b))


def size_terms(size: torch.SymInt) -> sympy.Expr:
    """A symbolic size as a sympy expression, with exact divisions carried out."""
    return _divided_out(size.node.expr)


@functools.lru_cache(maxsize=1024)
def _divided_out(expr: sympy.Expr) -> sympy.Expr:
    """Where batch size and heads are one symbol, torch leaves `s**2 // s` as it is."""

    def quotient(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
        exact = sympy.cancel(a / b)
        return exact if sympy.denom(sympy.together(exact)) == 1 else FloorDiv(a, b)

    return expr.replace(FloorDiv, quotient)


class AnySize:
    """Runs a graph whose inputs were `captured`. It compiles again where a call fails the guards of each compile."""

    def __init__(self, captured: Sequence[object], compile_for: Compile) -> None:
        self._captured, self._compile_for = captured, compile_for
        self._compiled: list[tuple[SizeGuard, Callable[..., Any]]] = []

    def __call__(self, *args: object) -> Any:
        for guard, run in self._compiled:
            if guard.accepts(args):
                return run(*args)
        return self.compile(args)(*args)

    def compile(self, args: Sequence[object]) -> Callable[..., Any]:
        inputs = _SymbolicInputs(self._captured, args)
        run = self._compile_for(inputs.fakes)
        self._compiled.append((inputs.guard(), run))
        return run


class _SymbolicInputs:
    """Fake inputs with one call's layouts, whose sizes hang together as the captured ones do."""

    def __init__(self, captured: Sequence[object], args: Sequence[object]) -> None:
        self._captured, self._args, self._mode = captured, args, new_fake_mode()
        assert self._mode.shape_env
        self._env = self._mode.shape_env
        self._symbols: dict[SizePlace, torch.SymInt] = {}
        self._fixed: dict[SizePlace, float] = {}  # what could have been a symbol, and is a literal in this compile
        self._known: dict[sympy.Expr, Any] = {}  # what each captured expression has become
        for place in (place for position in range(len(args)) for place in self._places(position)):
            # These first, as the other sizes and the strides are made of them.
            if not place.is_stride and expr_of(place.read(captured)).is_Symbol:
                self._number(place)
        self.fakes = list(map(self._fake, range(len(args))))

    def guard(self) -> SizeGuard:
        """What has been taken for granted about these inputs so far."""
        fixed = enumerate(self._fixed.values(), start=len(self._symbols))
        conditions = [f"L['t{index}'] == {value!r}" for index, value in fixed]
        conditions.append(self._env.produce_guards_expression(list(self._symbols.values())) or "True")
        return SizeGuard([*self._symbols, *self._fixed], " and ".join(conditions))

    def _places(self, position: int) -> list[SizePlace]:
        value = self._captured[position]
        if isinstance(value, torch.Tensor):
            return [SizePlace(position, dim, is_stride) for is_stride in (False, True) for dim in range(value.dim())]
        return [SizePlace(position)] if isinstance(value, SYMBOLIC) else []

    def _fake(self, position: int) -> object:
        arg, numbers = self._args[position], list(map(self._number, self._places(position)))
        if not isinstance(arg, torch.Tensor):
            return numbers[0] if numbers else arg
        with unset_fake_temporarily(), self._mode:
            return torch.empty_strided(numbers[: arg.dim()], numbers[arg.dim() :], dtype=arg.dtype, device=arg.device)

    def _number(self, place: SizePlace) -> Size:
        expr, actual = expr_of(place.read(self._captured)), place.read(self._args)
        if place in self._symbols or expr == actual:
            return self._symbols.get(place, actual)
        derived = self._known.get(expr)
        if derived is None and type(actual) is int and expr.free_symbols <= self._known.keys():
            derived = sympy_interp(PythonReferenceAnalysis, self._known, expr)
        # A stride can be another than was captured, where a rewritten forward graph has made the tensor.
        if isinstance(derived, Size) and size_hint(derived) == actual:
            return derived
        if type(actual) is not int or actual < 2:  # torch has no symbols for 0 and 1
            number = self._fixed[place] = actual
        else:
            source = LocalSource(f"t{len(self._symbols)}")
            symbol = self._env.create_symbol(actual, source, DimDynamic.DYNAMIC)
            number = self._env.create_symintnode(symbol, hint=actual, source=source)
            assert isinstance(number, torch.SymInt)
            self._symbols[place] = number
        if not expr.is_number:
            self._known.setdefault(expr, number)
        return number
