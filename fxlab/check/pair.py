"""Two computations of the same inputs, compared on one set of values at a time."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlab.check.edges import NORMAL, Trial
from fxlab.check.float64 import InFloat64, draws_random_numbers
from fxlab.check.judge import Cotangents, Finding, Judge, Observed, copies_of
from fxlab.check.rounding import differs_as_real_numbers, without_noise
from fxlab.errors import brief
from fxlab.graph import ops
from fxlab.graph._torch import autograd, graphs
from fxlab.graph.region import Values

Computation = Callable[[Values], Sequence[Any]]  # from a region's inputs to its outputs

_TAKE_ANY_INTEGER = frozenset({"sum", "amax", "amin", "cumsum", "cat", "floor_divide", *ops.CASTS})
_LARGEST_CONSTANT = 4  # elements, for a tensor that counts as a literal


class Disagreement(NamedTuple):
    trial: Trial
    finding: Finding
    inputs: Values
    is_only_less_precise: bool = False  # as real numbers, the two are equal

    def __str__(self) -> str:
        return f"on {self.trial.text}, {self.finding.value}: {self.finding.problem}"


class Pair:
    """`other` should give the first results of `site`. Each runs once on `inputs` now, to show its ops and literals.

    Gradients are taken for the `leaves`. If `other` has constants that were rounded beforehand, as folded weights are,
    the two cannot be compared as real numbers.
    """

    def __init__(
        self, site: Computation, other: Computation, inputs: Values, leaves: list[fx.Node], has_rounded_constants: bool
    ) -> None:
        self._site, self._other, self._cotangents = site, other, Cotangents()
        self._gpus = {value.device for value in inputs.values() if isinstance(value, torch.Tensor) and value.is_cuda}
        self._surveys = (_Survey(), _Survey())
        for computation, survey in zip((site, other), self._surveys, strict=True):
            given = copies_of(inputs)
            with torch.random.fork_rng(self._gpus), survey:
                self._result_count = len(graphs.pytree.tree_leaves(computation(given)))
        self.ops = {op for survey in self._surveys for op in survey.ops}
        self.literals = {literal for survey in self._surveys for literal in survey.literals}
        # A replacement without a gradient is applied only after autograd.
        self._leaves = leaves if all(map(autograd.has_gradient, self.ops)) else ()
        self._saw_a_number, self._obstacle = False, ""
        self._has_rounded_constants = has_rounded_constants

    @property
    def doubt(self) -> str:
        """Why the trials so far, although none showed a difference, do not show that the two agree."""
        return self._obstacle or ("" if self._saw_a_number else "on made-up values it gives no finite result")

    def takes_any_integer(self, device: torch.device) -> bool:
        """Whether a wild integer can at worst raise. It must be no size, and no address that goes unchecked."""
        readers = {op for survey in self._surveys for op in survey.read_integers}
        if not all(isinstance(op, graphs.OpOverload) for op in readers):
            return False
        if any(ops.is_custom(op) or torch.Tag.dynamic_output_shape in op.tags for op in readers):
            return False
        if any(torch.Tag.data_dependent_output in op.tags or "unsafe" in ops.stem(op) for op in readers):
            return False
        is_harmless = (
            graphs.is_view(op) or torch.Tag.pointwise in op.tags or ops.stem(op) in _TAKE_ANY_INTEGER for op in readers
        )
        return device.type == "cpu" or all(is_harmless)

    def disagreement(self, trial: Trial, inputs: Values) -> Disagreement | None:
        try:
            expected = self._observe(self._site, inputs)
        except Exception:  # these are no values for the site, such as indices out of range
            if trial is NORMAL:
                raise
            return None
        try:
            found = self._observe(self._other, inputs)
        except Exception as error:
            if trial is NORMAL or isinstance(error, torch.OutOfMemoryError):
                raise
            return Disagreement(trial, Finding("the result", False, math.nan, f"raises {brief(error)}", True), inputs)
        results = [torch.as_tensor(value) for place, value in expected.items() if place.startswith("result")]
        self._saw_a_number |= any(not r.numel() or bool((r == r).any()) for r in results)
        disagreement = self._compare(trial, inputs, expected, found)
        if disagreement and all(survey.draws for survey in self._surveys):
            self._obstacle = "both draw random numbers, each in its own way"
            return None
        return disagreement

    def _compare(self, trial: Trial, inputs: Values, expected: Observed, found: Observed) -> Disagreement | None:
        """Where the site itself is undefined, or overflows on extreme values, anything goes."""
        ignored = torch.isnan if trial.is_ordinary else lambda values: ~values.isfinite()
        judge = Judge(expected, lambda lean: self._observe(self._site, inputs, InFloat64(lean)), ignored=ignored)
        at_a_glance = judge.at_a_glance(found)
        for finding in at_a_glance:
            if finding.ok is False and not finding.may_be_rounding:
                return Disagreement(trial, finding, inputs)
        if not any(finding.max_abs_error for finding in at_a_glance):
            return None
        # Without any rounding, a difference that is far smaller than one rounding shows too.
        modes = (InFloat64(keeps_casts=False), InFloat64(keeps_casts=False))
        wanted, got = (
            self._observe(each, inputs, mode) for each, mode in zip((self._site, self._other), modes, strict=True)
        )
        is_exact = all(mode.is_exact for mode in modes) and not self._has_rounded_constants
        for finding in at_a_glance if is_exact else ():
            place = finding.value
            if differs_as_real_numbers(got[place], wanted[place], expected[place], trial.unit, self.literals):
                return Disagreement(
                    trial, finding._replace(ok=False, problem="is not the same as a real number"), inputs
                )
        if not trial.is_ordinary:
            if is_exact:
                return None
            found = {place: without_noise(value, expected[place], trial.unit) for place, value in found.items()}
        for finding in judge.compare(found):
            if finding.ok is False:
                return Disagreement(trial, finding, inputs, is_only_less_precise=is_exact)
            self._obstacle = self._obstacle or finding.problem
        return None

    def _observe(self, computation: Computation, inputs: Values, mode: InFloat64 | None = None) -> Observed:
        """The results, their gradients, and what became of the inputs."""
        given = copies_of(inputs)
        leaves = [given[node].requires_grad_() for node in self._leaves]
        with torch.random.fork_rng(self._gpus), torch.set_grad_enabled(bool(leaves)), mode or contextlib.nullcontext():
            results = graphs.pytree.tree_leaves(computation(dict(given)))[: self._result_count]
            gradients = self._cotangents.gradients(results, leaves)
        observed: Observed = {f"result {index}" if index else "result": value for index, value in enumerate(results)}
        for node, leaf, gradient in zip(self._leaves, leaves, gradients, strict=True):
            observed[f"the gradient of {node.name}"] = torch.zeros_like(leaf) if gradient is None else gradient
        if any(survey.writes for survey in self._surveys):
            observed |= {f"the input {node.name}": value for node, value in given.items()}
        read = mode.exact if mode else torch.Tensor.detach
        numeric = ((place, x) for place, x in observed.items() if isinstance(x, torch.Tensor | int | float))
        return {place: read(x) if isinstance(x, torch.Tensor) else x for place, x in numeric}


def is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


class _Survey(graphs.TorchDispatchMode):
    """What a computation is made of."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.ops: set[graphs.OpOverload] = set()
        self.read_integers: set[graphs.OpOverload] = set()
        self.literals: set[float] = set()
        self.draws = self.writes = False

    def __torch_dispatch__(
        self, op: graphs.OpOverload, _: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        self.ops.add(op)
        self.draws |= draws_random_numbers(op, args, kwargs)
        self.writes |= not isinstance(op, graphs.OpOverload) or bool(graphs.written_arguments(op, args, kwargs))
        for value in graphs.pytree.tree_leaves((args, kwargs)) if not graphs.is_view(op) else ():
            if isinstance(value, torch.Tensor) and is_integer(value):
                self.read_integers.add(op)
        for value in (*args, *kwargs.values()):
            if op is torch.ops.aten.lift_fresh.default and isinstance(value, torch.Tensor) and not value.is_complex():
                self.literals.update(value.flatten()[:_LARGEST_CONSTANT].tolist())
            elif type(value) in (int, float) and isinstance(value, int | float) and not graphs.is_view(op):
                self.literals.add(value)
        self.literals = {literal for literal in self.literals if math.isfinite(literal)}
        return op(*args, **kwargs)
