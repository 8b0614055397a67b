"""Following a computation in float64, op by op, which shows how much of a difference is rounding."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeGuard

import torch

from fxlab.graph._torch import distributed, graphs
from fxlab.graph._torch.graphs import Keywords, OpOverload
from fxlab.graph.fused_ops import reference_of, working_dtype
from fxlab.graph.nodes import CASTS, aten, holds
from fxlab.graph.ops import is_collective, is_custom, stem

# Where a tiny change of an input can change the result by much.
_JUMPS = frozenset(
    {"round", "floor", "ceil", "trunc", "frac", "sign", "sgn", "floor_divide", "remainder", "fmod", "relu"}
    | {"gt", "ge", "lt", "le", "argmax", "argmin", "max", "min", "topk", "sort", "max_pool2d_with_indices"}
)
_COMPARISONS = frozenset({"gt", "ge", "lt", "le", "eq", "ne"})
_COPIES = (aten.copy.default, aten.copy_.default)
_PUSH = 3.0  # how far a leaning run moves the input of a jump, in units of the error that it has gathered
_MASKED = 1e4  # a row of scores that are all this large has been masked out
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Shadow(NamedTuple):
    """Of one storage. An element that is no longer as it was `seen` was written by something other than an op."""

    seen: torch.Tensor
    exact: torch.Tensor


class InFloat64(graphs.PlainOpMode):
    """The code in the block runs as it always does. Beside each of its tensors, `exact` has the value in float64.

    A cast that rounds is part of a model's meaning, so it rounds here too, unless `keeps_casts` is off. A run with a
    `lean` of 1 or -1 shows what other rounding could lead to: it adds noise, and pushes near ties one way or the other.
    """

    def __init__(self, lean: int = 0, keeps_casts: bool = True) -> None:
        super().__init__()
        self.is_exact = True  # until an op has to run in its own precision, as a custom op does
        self._lean, self._keeps_casts = lean, keeps_casts
        self._shadows = weakref.WeakKeyDictionary[torch.UntypedStorage, _Shadow]()
        self._noise = torch.Generator().manual_seed(0)

    def exact(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new tensor. It is in float64 if this one holds real floating-point numbers."""
        tensor = distributed.local_part(tensor).detach()
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        if not (shadow := self._shadow_of(tensor)):
            return tensor.to(dtype, copy=True)
        seen, exact = (_laid_out(flat, tensor) for flat in shadow)
        if torch.equal(_bits(seen), _bits(tensor)):
            return exact.clone()
        return torch.where(_bits(seen) == _bits(tensor), exact, tensor.to(dtype))

    def on_op(self, op: OpOverload, args: Sequence[object], kwargs: Keywords) -> object:
        if parts := reference_of(op) or graphs.composite_form(op):
            with self:
                return parts(*args, **kwargs)
        if _computes_nothing(op):
            return op(*args, **kwargs)
        exact = self._follow(op, args, kwargs)
        result = _completed(op, op(*args, **kwargs))
        produced = _produced(op, args, kwargs, result)
        for tensor, value in zip(produced, exact, strict=False) if len(exact) == len(produced) else ():
            if _is_plain(tensor) and isinstance(value, torch.Tensor) and value.shape == tensor.shape:
                self._keep(tensor, self._as_written(op, args, tensor, value))
        return result

    def _follow(self, op: OpOverload, args: Sequence[object], kwargs: Keywords) -> list[object]:
        """What the op produces from the exact values of its arguments: in float64 if it can, or else as it is."""
        leaves = graphs.pytree.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

        def call(convert: Callable[[object], object]) -> list[object]:
            given, named = graphs.pytree.tree_map(convert, (args, kwargs))
            return _produced(op, given, named, _completed(op, op(*given, **named)))

        def widened(value: object) -> object:
            if isinstance(value, torch.Tensor):
                return self._pushed(op, args, kwargs, value) if self._lean else self.exact(value)
            if type(value) is float and stem(op) in _COMPARISONS and tensors[0].is_floating_point():
                return float(torch.tensor(value, dtype=torch.float64).to(tensors[0].dtype))  # as torch compares it
            return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value

        def rounded(value: object) -> object:
            return self.exact(value).to(value.dtype) if isinstance(value, torch.Tensor) else value

        has_generator = any(isinstance(leaf, torch.Generator) for leaf in leaves)
        can_repeat = all(map(_is_plain, tensors)) and not has_generator and "as_strided" not in stem(op)
        # A custom kernel may read memory as the dtype that it was written for. Random ops draw by dtype.
        if can_repeat and (is_collective(op) or not is_custom(op)) and not draws_random_numbers(op, args, kwargs):
            with contextlib.suppress(RuntimeError, TypeError, AssertionError):  # no kernel for float64
                return call(widened)
        self.is_exact = self.is_exact and not tensors
        if can_repeat and (is_collective(op) or any(map(self._shadow_of, tensors))):
            with contextlib.suppress(RuntimeError), torch.random.fork_rng({t.device for t in tensors if t.is_cuda}):
                return call(rounded)
        return []

    def _as_written(
        self, op: OpOverload, args: Sequence[object], result: torch.Tensor, exact: torch.Tensor
    ) -> torch.Tensor:
        if not result.is_floating_point():
            return exact
        source = _cast_source(op, args)
        if source is not None and source.is_floating_point() and not holds(result.dtype, source.dtype):
            return (exact.to(result.dtype) if self._keeps_casts else exact).double()
        exact = exact.double()
        if not self._lean or result.itemsize == 1:
            return exact
        if op is aten._softmax_backward_data.default and exact.numel():
            exact += self._signs(exact) * self._softmax_noise(*args[:3])  # type: ignore[arg-type]
        if op is aten._softmax.default and exact.numel():
            exact *= 1 + self._noise_of_recomputing(*args[:2])  # type: ignore[arg-type]
        is_rounded = exact != result
        return exact * (1 + self._signs(exact) * is_rounded * torch.finfo(result.dtype).eps / 4)

    def _noise_of_recomputing(self, scores: torch.Tensor, dim: int) -> torch.Tensor:
        """A tiled backward kernel gets the weights from each row's log-sum-exp, which is rounded to its own size."""
        top = scores.detach().amax(dim, keepdim=True).double().abs()
        step = torch.finfo(working_dtype(scores.dtype)).eps / 2
        return self._signs(top) * torch.where(top < _MASKED, top, 0) * step * scores.requires_grad

    def _softmax_noise(self, gradient: torch.Tensor, weights: torch.Tensor, dim: int) -> torch.Tensor:
        """Where one weight is 1, the terms of the gradient cancel: exactly in eager, and not in a tiled kernel."""
        gradient, weights = gradient.nan_to_num(0, 0, 0), self.exact(weights)
        dtypes = (torch.bfloat16, torch.float16, gradient.dtype)  # it may have been cast up for the softmax
        came_in = next(dtype for dtype in dtypes if bool((gradient.to(dtype) == gradient).all()))
        errors = gradient.double().abs() * torch.finfo(came_in).eps
        return weights * ((errors + errors.median(dim, keepdim=True).values) * weights).norm(dim=dim, keepdim=True)

    def _pushed(self, op: OpOverload, args: Sequence[object], kwargs: Keywords, tensor: torch.Tensor) -> torch.Tensor:
        exact = self.exact(tensor)
        is_cast = tensor is _cast_source(op, args)
        if not (is_cast or stem(op) in _JUMPS) or not tensor.is_floating_point() or not self._shadow_of(tensor):
            return exact
        error = (exact - tensor.double()).abs().nan_to_num(0, 0, 0)
        relative = (error / exact.abs())[error > 0].nanmedian().nan_to_num(0, 0, 0)
        push = _PUSH * (error + relative * exact.abs().nan_to_num(0, 0, 0)) / 2
        if is_cast:
            target = args[0].dtype if op in _COPIES else kwargs.get("dtype", args[-1])  # type: ignore[attr-defined]
            step = torch.finfo(target).eps if isinstance(target, torch.dtype) and target.is_floating_point else 1
            push *= _PUSH * relative < step / 4  # a finer step is no jump, only more of the same noise
        elif stem(op) == "relu":  # only its gradient jumps
            push *= exact.abs() < push
        return exact + self._signs(exact) * push

    def _signs(self, like: torch.Tensor) -> torch.Tensor:
        coins = torch.randint(2, like.shape, generator=self._noise, dtype=torch.float64, device="cpu")
        return (2 * coins - 1).to(like.device) * self._lean

    def _shadow_of(self, tensor: torch.Tensor) -> _Shadow | None:
        shadow = self._shadows.get(tensor.untyped_storage()) if _is_plain(tensor) else None
        fits = shadow and shadow.seen.dtype == tensor.dtype and shadow.seen.nbytes == tensor.untyped_storage().nbytes()
        return shadow if fits else None

    def _keep(self, tensor: torch.Tensor, exact: torch.Tensor) -> None:
        tensor, shadow, storage = tensor.detach(), self._shadow_of(tensor), tensor.untyped_storage()
        if not shadow and not tensor.is_floating_point() and torch.equal(tensor, exact):
            return
        flat = tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
        if tensor.is_contiguous() and tensor.numel() == flat.numel():
            self._shadows[storage] = _Shadow(flat.clone(), exact.contiguous().view(-1))
        elif 0 not in tensor.stride():
            shadow = self._shadows[storage] = shadow or _Shadow(flat.clone(), flat.to(exact.dtype, copy=True))
            _laid_out(shadow.seen, tensor).copy_(tensor)
            _laid_out(shadow.exact, tensor).copy_(exact)


def _computes_nothing(op: OpOverload) -> bool:
    """A view shares its base's shadow."""
    changes_layout = torch.Tag.inplace_view in getattr(op, "tags", ())
    return graphs.is_view(op) or changes_layout or "empty" in stem(op) or stem(op) == "wait_tensor"


def draws_random_numbers(op: OpOverload, args: Sequence[object], kwargs: Keywords) -> bool:
    """Attention's kernels are tagged as random, also without dropout."""
    return graphs.is_random(op) and graphs.named_arguments(op, args, kwargs).get("dropout_p") != 0


def _cast_source(op: OpOverload, args: Sequence[object]) -> torch.Tensor | None:
    source = args[0] if op in CASTS else args[1] if op in _COPIES else None
    return source if isinstance(source, torch.Tensor) else None


def _produced(op: OpOverload, args: Sequence[object], kwargs: Keywords, result: object) -> list[object]:
    """The results, and the arguments that were written to."""
    written = graphs.written_arguments(op, args, kwargs)
    return [*(leaf for leaf in graphs.pytree.tree_leaves(result) if all(leaf is not w for w in written)), *written]


def _completed(op: OpOverload, result: object) -> object:
    """A collective returns before its values have arrived."""
    for leaf in graphs.pytree.tree_leaves(result) if is_collective(op) else ():
        distributed.wait_for(leaf)
    return result


def _is_plain(value: object) -> TypeGuard[torch.Tensor]:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return not (value.is_complex() or value.is_quantized or value.is_meta or value.is_nested or value.is_neg())


def _laid_out(flat: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(like.shape, like.stride(), like.storage_offset())


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS[tensor.itemsize])
