import torch
from torch.utils._pytree import tree_map_only


class Doubled(torch.Tensor):
    """A wrapper of one tensor, so AOTAutograd's graph has as many inputs and results as Dynamo's."""

    def __new__(cls, half):
        return torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype)

    def __init__(self, half):
        self.stored = half

    def __repr__(self):
        return f"Doubled({self.stored})"

    def __tensor_flatten__(self):
        return ["stored"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Doubled(parts["stored"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Doubled(args[0].stored.detach())
        return op(*tree_map_only(Doubled, lambda tensor: tensor.stored * 2, args), **kwargs or {})
