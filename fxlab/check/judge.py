"""The one judge of "equal", and what it observes of a run: results, gradients, and which of them share memory.

It tells rounding from a fault by how far the expected values are from float64's.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from fxlab.check.peers import Peers
from fxlab.check.rounding import Difference
from fxlab.errors import UsageError, brief
from fxlab.graph._torch import graphs
from fxlab.graph._torch.distributed import is_dtensor, local_part, with_local_part
from fxlab.trace.records import grouped

Observed = dict[str, Any]  # what a run returned or left behind, by the way to reach it
MEMORY = "the memory of"  # how the names of what `shared_memory` gives begin
RunInFloat64 = Callable[[int], Observed]  # the expected computation under `InFloat64`, with that lean
Ignored = Callable[[torch.Tensor], torch.Tensor]  # from expected numbers to a mask
Nested = TypeVar("Nested")  # a value, or lists, tuples and dicts of them


class Cotangents:
    """The gradients of a run's results: random, and the same for each run.

    With ones, a softmax's gradient would be zero whatever it did. With the results themselves, so would a norm's.
    """

    def __init__(self) -> None:
        self._made: dict[object, torch.Tensor] = {}  # so that making them is no part of a timed run

    def gradients(self, results: Sequence[object], leaves: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        """For each leaf. It is None for one that no result depends on."""
        roots = {at: root for at, root in enumerate(results) if isinstance(root, torch.Tensor) and root.requires_grad}
        if not roots or not leaves:
            return [None] * len(leaves)
        cotangents = [self.of(root, seed) for seed, root in roots.items()]
        try:
            return list(torch.autograd.grad(list(roots.values()), leaves, cotangents, allow_unused=True))
        except RuntimeError as error:
            if "use_reentrant=False" not in str(error):
                raise
            raise UsageError(
                "fxlab takes gradients with torch.autograd.grad, so as to leave your .grad alone, and a reentrant "
                "checkpoint does not allow that. Pass use_reentrant=False to checkpoint."
            ) from error

    def of(self, result: torch.Tensor, seed: int) -> torch.Tensor:
        key = (seed, result.shape, result.dtype, result.device)
        if key not in self._made:
            with graphs.real_tensors():
                dtype = torch.complex64 if result.is_complex() else torch.float32
                generator, like = torch.Generator().manual_seed(seed), local_part(result)
                values = torch.randn(like.shape, generator=generator, dtype=dtype, device="cpu")
                values = values.to(like.device, like.dtype)
                self._made[key] = with_local_part(result, values) if is_dtensor(result) else values
        return self._made[key]


def shared_memory(results: Observed, others: Observed) -> Observed:
    """For each result that overlaps another, or one of `others`, the names of those as one text."""
    dense = {name: x for name, x in (others | results).items() if type(x) in graphs.PLAIN and x.layout == torch.strided}
    by_storage = grouped((graphs.storage_key(x), name) for name, x in dense.items() if not x.is_nested and x.numel())
    pairs = (pair for names in by_storage.values() for pair in itertools.combinations(names, 2))
    shared = grouped((name, other) for other, name in pairs if name in results and _overlap(dense[other], dense[name]))
    return {f"{MEMORY} {name}": ", ".join(sorted(names)) for name, names in shared.items()}


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """The parts of one split share a storage, and no element."""
    if first.data_ptr() == second.data_ptr() or first.itemsize != second.itemsize:
        return True
    marks = torch.zeros(first.untyped_storage().nbytes() // first.itemsize, dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def copies_of(values: Nested) -> Nested:
    """Each tensor in it is copied with its strides and offset. The copies share memory where the originals do."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) not in graphs.PLAIN or tensor.layout != torch.strided or tensor.is_quantized:
            return tensor.detach().clone()
        key = graphs.storage_key(tensor)
        if key not in storages:
            storages[key] = tensor.untyped_storage().clone()
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())

    with graphs.real_tensors():
        return graphs.pytree.tree_map_only(torch.Tensor, copy, values)


class Finding(NamedTuple):
    """The verdict on one value. `ok` is None where the judge could not tell."""

    value: str
    ok: bool | None
    max_abs_error: float
    problem: str = ""
    raised: bool = False
    may_be_rounding: bool = False  # it is finite and of the right type, and only its distance is the problem


def verdict_on(findings: Sequence[Finding]) -> bool | None:
    """False if any value is wrong, and otherwise None if any could not be judged, or there were none."""
    verdicts = {finding.ok for finding in findings}
    return False if False in verdicts else True if verdicts == {True} else None


def doubts_in(findings: Sequence[Finding]) -> str:
    """A sentence for a verdict of None."""
    doubts = [f"for {finding.value}, {finding.problem}" for finding in findings if finding.ok is None]
    reasons = "; ".join(doubts[:3]) or "there is no tensor to compare"
    return f"fxlab could not tell whether the results are right: {reasons}."


def largest_error(findings: Sequence[Finding]) -> float:
    return max((math.inf if math.isnan(f.max_abs_error) else f.max_abs_error for f in findings), default=0.0)


class Judge:
    """Compares runs with the `expected` one. Where `ignored` holds for an expected number, any other will do."""

    def __init__(
        self, expected: Observed, in_float64: RunInFloat64, ignored: Ignored | None = None, peers: Peers | None = None
    ) -> None:
        self._expected, self._in_float64, self._ignored, self._peers = expected, in_float64, ignored, peers or Peers()
        self._runs: dict[int, Observed] = {}
        self._obstacle = "it has no value in the float64 run"

    def at_a_glance(self, found: Observed) -> list[Finding]:
        """Without any run in float64, so a finding that `may_be_rounding` is only a doubt."""
        return [self._compare(place, found.get(place), []) for place in self._expected | found]

    def compare(self, found: Observed) -> list[Finding]:
        findings = {finding.value: finding for finding in self.at_a_glance(found)}
        for leans in ((0,), (0, 1, -1)):  # the cheaper evidence first
            doubtful = [place for place, finding in findings.items() if finding.may_be_rounding]
            if any(self._peers.share(bool(doubtful)).values()):  # all ranks or none, as those runs hold collectives
                runs = list(map(self._run, leans))
                findings |= {place: self._compare(place, found[place], runs) for place in doubtful}
        return _worst(self._peers.share(list(findings.values()))) if self._peers else list(findings.values())

    def _run(self, lean: int) -> Observed:
        if lean not in self._runs:
            try:
                self._runs[lean] = self._in_float64(lean)
            except RuntimeError as error:  # such as too little memory
                if self._peers:  # the others may be waiting in a collective
                    raise
                self._runs[lean], self._obstacle = {}, f"the float64 run raised {brief(error)}"
        return self._runs[lean]

    def _compare(self, place: str, found: object, runs: list[Observed]) -> Finding:
        expected = self._expected.get(place)
        if problem := _other_kind(expected, found):
            return Finding(place, False, math.nan, problem)
        if isinstance(expected, str) or torch.equal(_as_tensor(expected), _as_tensor(found)):
            return Finding(place, True, 0.0)
        ours, theirs = _as_numbers(found), _as_numbers(expected)
        finite = theirs.isfinite()
        alike = (ours == theirs) | (ours.isnan() & theirs.isnan()) | (finite & ours.isfinite())
        if not bool((alike | self._ignored(theirs) if self._ignored else alike).all()):
            return Finding(place, False, math.inf, "NaN or infinity where eager has none, or the reverse")
        if not self._ignored and place.startswith(("output", "gradient")) and bool(theirs.isnan().all()):
            return Finding(place, None, 0.0, "eager gives only NaN")
        references = [_as_numbers(run[place]) for run in runs if place in run]
        references = [reference[finite] for reference in references if reference.shape == finite.shape]
        difference = Difference(ours[finite], theirs[finite], _as_tensor(expected).dtype)
        if not (problem := difference.beyond_rounding(references)):
            return Finding(place, True, difference.largest)
        if runs and not references:
            return Finding(place, None, difference.largest, f"it differs, and {self._obstacle}")
        return Finding(place, False, difference.largest, problem, may_be_rounding=True)


def _worst(by_rank: dict[int, list[Finding]]) -> list[Finding]:
    """For each value, the worst finding of any rank, so that all ranks go on in the same way."""
    named = (f._replace(problem=f.problem and f"{f.problem}, on rank {r}") for r in by_rank for f in by_rank[r])
    by_value = grouped((finding.value, finding) for finding in named)
    return [max(alike, key=lambda f: (f.ok is False, not f.ok, largest_error([f]))) for alike in by_value.values()]


def _other_kind(expected: object, found: object) -> str:
    if isinstance(expected, str) or isinstance(found, str):  # from `shared_memory`
        ours, theirs = found or "nothing", expected or "nothing"
        return "" if ours == theirs else f"is shared with {ours}, and in eager with {theirs}"
    if expected is None:
        return "eager has no such value"
    if found is None or isinstance(found, torch.Tensor) != isinstance(expected, torch.Tensor):
        return "missing"
    for what in ("dtype", "shape", "device"):
        wanted, got = (getattr(_as_tensor(value), what) for value in (expected, found))
        if wanted != got:
            return f"{what} is {got}, not {wanted}"
    return ""


def _as_tensor(value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=torch.float32 if isinstance(value, float) else None)
    value = local_part(value)
    return value if value.layout == torch.strided else value.to_dense()


def _as_numbers(value: object) -> torch.Tensor:
    """On the CPU, in float64 or in int64, whose large values float64 would round."""
    tensor = _as_tensor(value)
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    return tensor.cpu().to(torch.float64 if tensor.is_floating_point() else torch.int64)
