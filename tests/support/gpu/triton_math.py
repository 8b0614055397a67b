"""What Triton's interpreter lacks for Inductor's kernels: bfloat16, libdevice, and reductions of usable speed."""

import ctypes
import math

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def install():
    _add_bfloat16()
    _mend_atomics()
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, _elementwise(function))
    interpreter.ReduceOps.generic_reduce = _reduce_in_pairs
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        # Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too


# The interpreter keeps bfloat16 as its bits in a uint16. Left alone, it adds those as integers and truncates in casts.


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(values):
    """To the nearest bfloat16, and ties to even."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, nearest).astype(np.uint16), tl.bfloat16)


def _add_bfloat16():
    cast = InterpreterBuilder.cast_impl

    def cast_through_float32(self, source, to):
        source = _widened(source)
        return _rounded(source.data) if to.scalar == tl.bfloat16 else cast(self, source, to)

    def in_float32(method):
        def compute(self, *args):
            handles = [arg for arg in args if isinstance(arg, TensorHandle)]
            result = method(self, *(_widened(arg) if isinstance(arg, TensorHandle) else arg for arg in args))
            if handles[-1].dtype.scalar != tl.bfloat16:  # the last one has the result's dtype
                return result
            return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else _rounded(result.data)

        return compute

    InterpreterBuilder.cast_impl = cast_through_float32
    InterpreterBuilder.get_bf16 = lambda self, value: _rounded([value])
    for name in ("unary_op", "binary_op", "ternary_op", "create_fma", "create_dot"):
        setattr(InterpreterBuilder, name, in_float32(getattr(InterpreterBuilder, name)))


def _mend_atomics():
    update = InterpreterBuilder.create_atomic_rmw

    def atomic(self, operation, pointers, values, mask, *order):
        # The interpreter reads these as flat memory, which a broadcast mask is not.
        pointers, values, mask = (TensorHandle(part.data.copy(), part.dtype) for part in (pointers, values, mask))
        if values.dtype.scalar != tl.bfloat16:
            return update(self, operation, pointers, values, mask, *order)
        before = np.zeros_like(values.data)
        for index in zip(*mask.data.nonzero(), strict=True):  # adding is the only atomic that bfloat16 has
            cell = ctypes.c_uint16.from_address(int(pointers.data[index]))
            before[index] = cell.value
            terms = TensorHandle(np.array([cell.value, values.data[index]], np.uint16), tl.bfloat16)
            cell.value = _rounded([_widened(terms).data.sum()]).data.item()
        return TensorHandle(before, tl.bfloat16)

    InterpreterBuilder.create_atomic_rmw = atomic


def _from_torch(name):
    def compute(values):
        import torch

        return getattr(torch.special, name)(torch.tensor(values, device="cpu")).numpy()

    return compute


_IN_NUMPY = (
    *("ceil", "copysign", "cos", "cosh", "exp", "exp2", "expm1", "floor", "fmod", "hypot", "isinf", "isnan", "ldexp"),
    *("log", "log10", "log1p", "log2", "nextafter", "rint", "signbit", "sin", "sinh", "sqrt", "tan", "tanh", "trunc"),
)
_LIBDEVICE = {
    **{name: getattr(np, name) for name in _IN_NUMPY},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{name: _from_torch(name) for name in ("erf", "erfc", "erfcx", "erfinv")},
    "lgamma": _from_torch("gammaln"),
    "pow": np.power,
    "nearbyint": np.rint,
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "isfinited": np.isfinite,
    "finitef": np.isfinite,
    "mul_rn": np.multiply,
    "div_rn": np.divide,
    "fast_tanhf": np.tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda x, y, z: x.astype(np.float64) * y + z,
}


def _elementwise(function):
    def call(*args):
        first = next(arg for arg in args if isinstance(arg, tl.tensor))
        values = [arg.handle.data if isinstance(arg, tl.tensor) else getattr(arg, "value", arg) for arg in args]
        result = np.asarray(function(*values))
        dtype = {"b": tl.int1, "i": tl.int64}.get(result.dtype.kind, first.dtype)
        is_block = any(isinstance(arg, tl.tensor) and arg.type.is_block() for arg in args)
        handle = TensorHandle(result.astype(interpreter._get_np_dtype(dtype)), dtype)
        return tl.tensor(handle, tl.block_type(dtype, list(result.shape)) if is_block else dtype)

    return call


def _reduce_in_pairs(self, inputs):
    """Combine neighbours until one is left, as a card does. The interpreter's own goes one element at a time."""
    shape = inputs[0].handle.data.shape
    inputs, axis = self.unravel(inputs, self.axis)

    def every_other(start):
        index = (*[slice(None)] * axis, slice(start, None, 2))
        return [self.to_tensor(tensor.handle.data[index], tensor.dtype) for tensor in inputs]

    for _ in range(int(math.log2(inputs[0].handle.data.shape[axis]))):  # a block's sizes are powers of two
        combined = self.combine_fn(*every_other(0), *every_other(1))
        inputs = combined if isinstance(combined, tuple | tl.tuple) else (combined,)
    reduced = range(len(shape)) if self.axis is None else [axis]
    kept = [1 if dim in reduced else size for dim, size in enumerate(shape) if self.keep_dims or dim not in reduced]
    return [self.to_tensor(tensor.handle.data.reshape(kept), tensor.dtype) for tensor in inputs]
