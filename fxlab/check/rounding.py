"""How large a difference rounding can make. Every tolerance of fxlab is here; docs/wrong-numbers.md explains them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch


class _Tolerance(NamedTuple):
    """What is rounding without further evidence, relative to an element's size plus that of the usual element."""

    largest: float
    typical: float


_TOLERANCES = {
    torch.float64: _Tolerance(1e-10, 1e-10),
    torch.float32: _Tolerance(1e-5, 5e-7),
    torch.float16: _Tolerance(2e-3, 5e-4),
    torch.bfloat16: _Tolerance(1.6e-2, 4e-3),
}
_IN_8_BITS = _Tolerance(0.13, 0.0)  # one step, in a few elements


class _Allowance(NamedTuple):
    """How many times the error of a run that is known to be right is still rounding."""

    largest: float
    typical: float
    typical_within_tolerance: float


_OVER_EAGER, _OVER_LEANING = _Allowance(4.0, 2.5, 6.0), _Allowance(3.0, 1.5, 1.5)
_FEWEST_TO_TELL = 16  # differing elements: with fewer, eager may just have been lucky
_LUCK_OF_A_FEW = 4  # how much smaller than usual the errors of so few elements can be by chance
_ONE_SIDED = 0.8  # the mean of the differences' signs, where nine in ten have the same
# One rounded scalar shifts all elements alike, by up to this many times the mean error of a rounding.
_BIAS_OF_A_SCALAR, _HARMLESS_BIAS = 3.5, 1e-6
_MASKED = 1e4  # a value this many times the usual is a mask's, whose rounding must not excuse errors in the others
_NOISE_IN_FLOAT64 = 1e-12


class Difference:
    """Between finite numbers that were computed in `dtype`, given as float64 or int64."""

    def __init__(self, found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
        self._found, self._expected, self._dtype = found, expected, dtype.to_real()
        self._differs = found != expected
        self._error = (found - expected).double()
        self.largest = float(self._error.abs().max()) if found.numel() else 0.0

    def beyond_rounding(self, references: Sequence[torch.Tensor]) -> str:
        """The problem, if there is one. `references` are none, or the float64 values and then those of leaning runs."""
        if not self._differs.any():
            return ""
        if not self._dtype.is_floating_point:
            return "" if self._are_near_ties(references) else "differs by more than rounding explains"
        usual = _usual_size(self._expected[self._differs]) or _usual_size(self._error[self._differs])
        counts = self._differs | (self._expected.abs() < _MASKED * usual)
        if references:
            counts &= references[0].isfinite()
        scale, error = self._expected[counts].abs() + usual, self._error[counts]
        runs = (self._found, self._expected, *references[1:]) if references else ()
        errors = [(run - references[0])[counts].nan_to_num(0, 0, 0) for run in runs]
        return self._too_far(error, scale, errors) or self._biased(error, scale, self._expected[counts].sign(), errors)

    def _too_far(self, error: torch.Tensor, scale: torch.Tensor, errors: list[torch.Tensor]) -> str:
        """`errors` are from the float64 values: ours, the expected run's, and then those of the leaning runs."""
        tolerance = _TOLERANCES.get(self._dtype, _IN_8_BITS)
        beyond = error.abs() > tolerance.largest * scale
        is_small = not beyond.any()
        if is_small and (self._is_too_few() or _rms(error / scale) <= tolerance.typical):
            return ""
        for index, theirs in enumerate(errors[1:]):
            ours, allowed = errors[0], _OVER_LEANING if index else _OVER_EAGER
            if is_small and self._dtype in _TOLERANCES:
                if _rms(ours / scale) <= allowed.typical_within_tolerance * _rms(theirs / scale):
                    return ""
                continue
            luck = _LUCK_OF_A_FEW if len(ours) < _FEWEST_TO_TELL else 1
            has_no_outlier = (ours[beyond].abs() <= luck * allowed.largest * theirs.abs().max()).all()
            if has_no_outlier and _rms(ours) <= luck * allowed.typical * _rms(theirs):
                return ""
        if not (is_small and errors):
            return "differs by more than rounding explains"
        ours_rms, eagers_rms = (_rms(each / scale) for each in errors[:2])
        ratio = eagers_rms and ours_rms / eagers_rms
        times = f"{ratio:.0f} times as far from the float64 result as eager" if eagers_rms else "eager is exact"
        return f"differs by little, but by more than rounding explains: {times}"

    def _biased(self, error: torch.Tensor, scale: torch.Tensor, signs: torch.Tensor, errors: list[torch.Tensor]) -> str:
        """Rounding goes both ways. `signs` are those of the expected values."""
        for direction, words in ((signs, ("nearer to zero", "farther from zero")), (1, ("lower", "higher"))):
            lean = float((error * direction)[error != 0].sign().mean())
            if self._is_too_few() or abs(lean) < _ONE_SIDED or abs((error * direction / scale).mean()) < _HARMLESS_BIAS:
                continue
            if errors:
                ours, *leaning = (float((each * direction / scale).mean().abs()) for each in (errors[0], *errors[2:]))
                of_a_scalar = _BIAS_OF_A_SCALAR * float((errors[1] / scale).abs().mean())
                if ours <= _HARMLESS_BIAS + max([of_a_scalar, *(_OVER_LEANING.typical * each for each in leaning)]):
                    continue
            return f"is {words[lean > 0]} almost wherever it differs, and rounding has no such bias"
        return ""

    def _is_too_few(self) -> bool:
        return int(self._differs.sum()) < _FEWEST_TO_TELL

    def _are_near_ties(self, references: Sequence[torch.Tensor]) -> bool:
        """Whether an argmax or a comparison differs only where, or only as often as, rounding changes it anyway."""
        if not references:
            return False
        unstable = torch.stack([run != self._expected for run in references])
        if not (self._differs & ~unstable.any(0)).any():
            return True
        return int((self._found != references[0]).sum()) <= 2 * int(unstable[0].sum())


def differs_as_real_numbers(
    found: object, expected: object, as_computed: object, unit: float, literals: Collection[float] = ()
) -> bool:
    """For values that nothing but float64 has rounded. A literal that is right to float32's precision is right."""
    if not (isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor)) or expected.is_complex():
        return False  # these have no wider form
    if not expected.is_floating_point():
        return not torch.equal(found, expected)
    counts = expected.isfinite() & found.isfinite() & torch.as_tensor(as_computed).double().isfinite()
    expected = expected[counts]
    # Even float64 loses a tiny value that is added to a large literal.
    unit = max(unit, 1e-2, *(abs(literal) / 1e3 for literal in literals if abs(literal) < _MASKED**2))
    found = _within(found[counts], expected, _NOISE_IN_FLOAT64, unit)
    return bool(Difference(found, expected, torch.float32).beyond_rounding(()))


def without_noise(found: object, expected: object, unit: float) -> object:
    """On extreme values results cancel or saturate. So a difference must exceed one rounding of the largest."""
    if not (isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor) and expected.is_floating_point()):
        return found
    step = min(torch.finfo(expected.dtype).eps, torch.finfo(torch.bfloat16).eps)
    return _within(found.double(), expected.double(), step, unit).to(found.dtype)


def _within(found: torch.Tensor, expected: torch.Tensor, noise: float, unit: float) -> torch.Tensor:
    """`found`, with the expected number wherever it is that close to it, relative to the largest that is no mask's."""
    sizes = expected.abs()[expected.abs() < _MASKED**2]
    largest = max(float(sizes.max()) if len(sizes) else 0.0, unit)
    return torch.where((found - expected).abs() <= noise * largest, expected, found)


def _usual_size(values: torch.Tensor) -> float:
    """From the lower quartile: a mean would let masked logits, at -1e9, excuse any error in the others."""
    sizes = values[:: len(values) // 2**16 + 1].abs()
    return 3 * float(sizes.kthvalue(len(sizes) // 4 + 1).values)


def _rms(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())
