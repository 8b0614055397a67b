"""Functional collectives, DTensor, and process groups by name."""

import sys
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import fx

GROUP_SIZE = "fxlab_group_size"  # a key of `node.meta`
COLLECTIVE_NAMESPACES = ("_c10d_functional", "fxlab_dist")
NOT_REAL = (
    "Under fxlab.distributed.simulate no data moves between ranks, so values and times are not real, and the model "
    "can be explored but not run. To run, time or verify it, build it inside fxlab.distributed.run(fn, world_size)."
)


def _collective(name: str) -> Any:
    """The op or, in a build of torch without distributed support, a target that no graph can hold."""
    if dist.is_available():
        return getattr(torch.ops._c10d_functional, name).default
    return type(name, (), {})


ALL_GATHER = _collective("all_gather_into_tensor")
ALL_REDUCE = _collective("all_reduce")
REDUCE_SCATTER = _collective("reduce_scatter_tensor")
WAIT = _collective("wait_tensor")


def is_active() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def is_simulating() -> bool:
    return is_active() and dist.get_backend() == "fake"


def group_named(name: str) -> "dist.ProcessGroup | None":
    """None if there is no such group, or no longer."""
    if not is_active():
        return None
    try:
        return dist.distributed_c10d._resolve_process_group(cast(Any, name))
    except (RuntimeError, ValueError):
        return None


def group_name(node: fx.Node) -> str:
    """The process group of a collective. It is empty for any other node."""
    if getattr(node.target, "namespace", "") not in COLLECTIVE_NAMESPACES:
        return ""
    return next((arg for arg in reversed(node.args) if isinstance(arg, str)), "")


def group_size(node: fx.Node) -> int | None:
    """The number of ranks in a collective's group, where that is known."""
    if not (name := group_name(node)) or GROUP_SIZE in node.meta:
        return node.meta.get(GROUP_SIZE)
    group = group_named(name)
    return group.size() if group else None


def note_group_sizes(graph: fx.Graph) -> None:
    """An all-reduce does not state its group's size, and passes may be replayed when the group has gone."""
    for node in graph.nodes:
        if size := group_size(node):
            node.meta[GROUP_SIZE] = size


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """A check that the CPU does not wait for. If it fails, so does all later use of that GPU in this process."""
    torch._assert_async(condition, message)


def start_fake_group(world_size: int, rank: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore  # importing it registers the backend

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())


def forget_meshes() -> None:
    """DTensor caches shardings by mesh, and a later mesh of the same shape would be taken for the old one."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()


def _is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module, which takes a second and needs distributed support."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def is_in_flight(value: object) -> bool:
    return _is_instance(value, "torch.distributed._functional_collectives", "AsyncCollectiveTensor")


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that holds this rank's values, once they have arrived."""
    local: Any = cast(Any, tensor)._local_tensor if is_dtensor(tensor) else tensor
    return local.trigger_wait() if is_in_flight(local) else local


def with_local_part(like: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """A DTensor that is spread over the ranks as `like` is."""
    from torch.distributed.tensor import DTensor

    assert isinstance(like, DTensor)
    return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def wait_for(result: object) -> None:
    """Until a collective's result, which is a tensor or a handle, has arrived."""
    if isinstance(result, torch.Tensor):
        WAIT(result)
    elif isinstance(result, torch.ScriptObject):
        dist.Work.unbox(result).wait()
