"""Observing a run: copies of its inputs, its gradients, and which of its results share memory."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fxlab.errors import UsageError
from fxlab.graph._torch import graphs
from fxlab.graph._torch.distributed import is_dtensor, local_part, with_local_part

Observed = dict[str, Any]  # what a run returned or left behind, by the way to reach it
MEMORY = "the memory of"  # how the name of a `SharedMemory` begins


class SharedMemory(frozenset[str]):
    """The names of the tensors that a write into some result would change."""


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
    """For each result that overlaps another, or one of `others`, which those are."""
    by_storage: dict[int, dict[str, torch.Tensor]] = {}
    for name, value in {**others, **results}.items():
        is_plain = type(value) in graphs.PLAIN and value.layout == torch.strided
        if is_plain and not value.is_nested and value.numel():
            by_storage.setdefault(graphs.storage_key(value), {})[name] = value
    shared: dict[str, set[str]] = {}
    for group in by_storage.values():
        for (other, first), (name, second) in itertools.combinations(group.items(), 2):
            if name in results and _overlap(first, second):
                shared.setdefault(name, set()).add(other)
    return {f"{MEMORY} {name}": SharedMemory(names) for name, names in shared.items()}


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """The parts of one split share a storage, and no element."""
    if first.data_ptr() == second.data_ptr() or first.itemsize != second.itemsize:
        return True
    marks = torch.zeros(first.untyped_storage().nbytes() // first.itemsize, dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def copies_of(values: Sequence[object]) -> list[Any]:
    """Copies with the same strides and offsets, which share memory where the originals do."""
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
        return graphs.pytree.tree_map_only(torch.Tensor, copy, list(values))
