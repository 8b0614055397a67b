"""Device memory is RAM, so a CPU tensor can be a view of a CUDA tensor."""

import contextlib
import threading

import torch

CPU = torch.device("cpu")
_SEEDING = threading.RLock()  # backward passes run in a thread of their own


@contextlib.contextmanager
def unseen():
    """Hide the stand-in's own work from the caller's modes, autocast and autograd."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


def each(function, value):
    """Apply `function` to the items of nested lists, tuples and dicts."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(each(function, item) for item in value)
    if isinstance(value, dict):
        return {key: each(function, item) for key, item in value.items()}
    return function(value)


def tensors_in(value):
    found = []
    each(found.append, value)
    return [item for item in found if isinstance(item, torch.Tensor)]


def view(value):
    """The CPU's counterpart of an argument. Like a kernel's pointer, a view does not keep the memory allocated."""
    if isinstance(value, torch.device):
        return CPU
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=CPU)
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    tensor = torch.empty(0, dtype=value.dtype, device=CPU)
    tensor.set_(memory, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(tensor, value.is_conj())
    torch._C._set_neg(tensor, value.is_neg())
    return tensor


def empty_like(value, device):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)


def store(places, values):
    for place, value in zip(tensors_in(places), tensors_in(values), strict=True):
        # copy_ refuses to write the repeats of a broadcast dim.
        once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in place.stride())
        place[once].copy_(value[once])


@contextlib.contextmanager
def drawing_from(generator):
    """Make the CPU's random numbers a function of a CUDA generator's state, and advance that state alone."""
    if generator is None:
        generator = torch.cuda.default_generators[0]
    seed = 0
    if not torch.cuda.is_current_stream_capturing():  # a captured kernel draws at each replay
        seed = hash((generator.initial_seed(), generator.get_offset()))
        generator.set_offset(generator.get_offset() + 4)
    with _SEEDING:
        state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.default_generator.set_state(state)
