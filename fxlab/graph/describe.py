"""An FX node as a plain record."""

import functools
import math
import operator
import re
import sys
import zlib
from typing import Any

import torch
from torch import fx

from fxlab.graph._torch import distributed, graphs
from fxlab.graph._torch.origin import Origin, input_position
from fxlab.graph._torch.shapes import SYMBOLIC, size_hint
from fxlab.graph.nodes import CONTENT, MODEL_NAME, MOVED_BYTES, NOTE, PARTITION, is_assert, op_name
from fxlab.trace.cost import format_bytes
from fxlab.trace.paths import relative_path, without_paths
from fxlab.trace.records import Node, NodeKind, type_text
from fxlab.trace.sites import numbered

_FRAME = re.compile(r'File "([^"]+)", line (\d+)(?:, in (\S+))?[^\n]*\n?((?!\s*File ")[^\n]*)')
_TORCH_FILE = re.compile(r"-packages[/\\]torch[/\\]")
_PLAIN = (bool, int, float, complex, type(None), type(...), torch.dtype, torch.layout, torch.memory_format)
_KINDS: dict[str, NodeKind] = {"placeholder": "input", "get_attr": "constant", "output": "output"}


def target_text(target: object) -> str:
    if isinstance(target, str | graphs.OpOverload | graphs.OpOverloadPacket):
        return str(target)
    name = getattr(target, "__name__", type(target).__name__)
    if isinstance(target, graphs.HigherOrderOperator):
        return f"higher_order.{name}"
    module = (getattr(target, "__module__", None) or "").lstrip("_")
    if module.startswith("torch._inductor"):
        return f"inductor.{name}"
    return f"{module.replace('torch._C._nn', 'torch.nn.functional')}.{name}" if module else name


def argument_text(value: object) -> str:
    if isinstance(value, fx.Node):
        return str(value.name)
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(argument_text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {argument_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str | torch.device):
        return repr(without_paths(str(value)))
    if isinstance(value, slice):
        return f"slice({argument_text([value.start, value.stop, value.step])[1:-1]})"
    if isinstance(value, SYMBOLIC):
        return str(value)
    # Any other repr may hold tensor data or an address.
    return target_text(value) if callable(value) else f"<{type(value).__name__}>"


def _source_of(stack_trace: str) -> tuple[str, str, tuple[str, ...]]:
    """The model's innermost `file:line`, the text of that line, and all of the model's frames."""
    frames = _FRAME.findall(stack_trace)
    frames = [frame for frame in frames if not _TORCH_FILE.search(frame[0])] or frames[-1:]
    if not frames:
        return "", "", ()
    stack = tuple(f"{relative_path(file)}:{line} in {function}" for file, line, function, _ in frames)
    file, line, _, text = frames[-1]
    return f"{relative_path(file)}:{line}", without_paths(text.strip()), stack


def source_line(node: fx.Node) -> str:
    """The file and line of the model that a node comes from, if that is known."""
    return _source_of(node.meta.get("stack_trace") or "")[0]


def _nbytes(value: object) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_nbytes, value))
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return 0
    # A broadcast dimension is read once.
    sizes = (size_hint(size) for size, stride in zip(value.shape, value.stride(), strict=True) if size_hint(stride))
    return int(math.prod(sizes) * value.element_size())


def _kind(node: fx.Node, value: object) -> NodeKind:
    if node.op in _KINDS:
        return _KINDS[node.op]
    if isinstance(value, (*SYMBOLIC, int, float)):
        return "scalar"
    if node.target is operator.getitem or graphs.is_view(node.target):
        return "view"
    if isinstance(node.target, graphs.OpOverload) and node.target.namespace in distributed.COLLECTIVE_NAMESPACES:
        return "view" if op_name(node).startswith(("wait_tensor", "_wrap")) else "collective"
    return "assert" if is_assert(node) else "compute"


def _transfer(node: fx.Node, value: object) -> str:
    group, size = distributed.group_name(node) or "?", distributed.group_size(node)
    ranks = f" of {size} ranks" if size else ""
    moved = node.meta.get(MOVED_BYTES) or max(_nbytes(value), _nbytes(graphs.value_of(node.args[0])))
    return f"group {group}{ranks}, {format_bytes(moved)}"


class Describer:
    """Makes the records of one graph's nodes."""

    def __init__(self, origin: Origin | None = None) -> None:
        self.origin = origin or Origin()
        self._path = functools.cache(self.origin.path)
        self._source = functools.cache(_source_of)

    def __call__(self, node: fx.Node) -> Node:
        meta, value = node.meta, graphs.value_of(node)
        kind = _kind(node, value)
        shape, dtype = _shape_and_dtype(value)
        is_call = node.op.startswith("call")
        source, source_text, stack = self._source(meta.get("stack_trace") or "") if is_call else ("", "", ())
        target = sys.intern(target_text(node.target))  # many records share it
        keywords = (f"{key}={argument_text(argument)}" for key, argument in node.kwargs.items())
        return Node(
            node.name,
            node.op,
            f"Tensor.{target}" if node.op == "call_method" else target,
            ", ".join([*map(argument_text, node.args), *keywords]),
            tuple(used.name for used in node.all_input_nodes),
            shape,
            dtype,
            self._module(meta) if is_call else "",
            source,
            source_text,
            kind,
            _nbytes(value),
            meta.get(PARTITION, ""),
            meta.get(NOTE, ""),
            self._input_name(node) if kind == "input" else meta.get(MODEL_NAME, ""),
            distributed.group_name(node),
            _transfer(node, value) if kind == "collective" else "",
            tuple(map(_type_text, value)) if isinstance(value, tuple | list) and kind != "output" else (),
            stack=stack,
            content=meta[CONTENT] if CONTENT in meta else _content(node),
        )

    def _module(self, meta: dict[str, Any]) -> str:
        modules = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
        if not modules:
            return self._path("L['self']")
        paths = [str(entry[0] if isinstance(entry, tuple) else entry) for entry in modules.values()]
        # A module that the model reaches through a global is not among its named_modules().
        own = [path for path in paths if path.startswith("G[") == paths[0].startswith("G[")]
        return self._path(own[-1])

    def _input_name(self, node: fx.Node) -> str:
        position = self.origin.positions.get(node.name, input_position(node))
        return self.origin.inputs[position] if position is not None and position < len(self.origin.inputs) else ""


def _content(node: fx.Node) -> str:
    """A subgraph's calls, a module's settings, or a constant's checksum. Weights are no part of a graph."""
    value = graphs.attribute_of(node) if node.op in ("get_attr", "call_module") else None
    if isinstance(value, fx.GraphModule):
        records = numbered([*map(Describer(), value.graph.nodes)])
        return "; ".join(f"{record.line} {record.content}".strip() for record in records)
    if isinstance(value, torch.nn.Module):
        settings = ((type(part), {k: v for k, v in vars(part).items() if k[0] != "_"}) for part in value.modules())
        return "; ".join(f"{kind.__name__} with {argument_text(own)}" for kind, own in settings)
    return "" if str(node.target).startswith("_frozen_param") else checksum(value)


def checksum(value: object) -> str:
    """Of a constant. It is short, so that it tells two apart and does not give the values away."""
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_meta or value.is_quantized:
        return ""
    with graphs.real_tensors():
        data = value.detach().cpu().resolve_conj().flatten().contiguous().view(torch.uint8).numpy()
    return f"a constant with the checksum {zlib.crc32(data.tobytes()) % 2**16:04x}"


def _shape_and_dtype(value: object) -> tuple[tuple[int | str, ...] | None, str]:
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return None, ""
    shape = tuple(int(text) if text.isdigit() else text for text in map(str, value.shape))
    return shape, str(value.dtype).removeprefix("torch.")


def _type_text(value: object) -> str:
    return type_text(*_shape_and_dtype(value)) or type(value).__name__
