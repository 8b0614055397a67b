"""A part as an ONNX model. Each op is translated by itself, so what is true of one op alone is true in a partition."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab.errors import RunError, brief
from fxlab.graph._torch import graphs, onnx, shapes
from fxlab.graph.describe import target_text
from fxlab.graph.fused_ops import reference_of
from fxlab.graph.nodes import RESHAPES, aten, function_of, val
from fxlab.targets.engines.exact import SMALL_RESULTS, exact_form
from fxlab.targets.engines.part import Part, Values, dim_with, evaluate
from fxlab.trace.paths import without_paths

INPUT_NAME, OUTPUT_NAME = "input_{}", "output_{}"
_TAG = re.compile(r"fx(\d+)_")  # how the name of each ONNX op says which node it came from
_OUTPUT = re.compile(r"\boutput_(\d+)\b")
_ATTENTION = (
    "aten.scaled_dot_product_attention.default",
    "aten._scaled_dot_product_flash_attention_for_cpu.default",
    *(f"aten._scaled_dot_product_{kernel}_attention.default" for kernel in ("flash", "efficient", "cudnn")),
)

_Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def mentioned(text: str, part: Part) -> list[fx.Node]:
    """The nodes whose ONNX ops or results an engine's text names."""
    places = ((_TAG, part.nodes), (_OUTPUT, part.outputs))
    return [nodes[int(at)] for mark, nodes in places for at in mark.findall(text) if int(at) < len(nodes)]


def untagged(text: str, names: Sequence[str] = ()) -> str:
    """An engine's text about ONNX ops, with the names of the graph's nodes if they are given."""
    return _TAG.sub(lambda tag: f"{names[int(tag[1])]}/" if int(tag[1]) < len(names) else "", text)


def one_line(text: str) -> str:
    """An engine's error, as a note on a node."""
    return without_paths(untagged(" ".join(text.split())))[:500]


class Exported(NamedTuple):
    onnx: bytes
    assumptions: shapes.Assumptions  # what decompositions took for granted about sizes
    float32_ops: list[str]  # which of "conv" and "matmul" it has in float32


def export(part: Part, at: Values | None = None) -> Exported:
    """With `at`, the model is for those sizes only. Raises a RunError if an op has no ONNX form."""
    mode = graphs.fake_mode_of(part.nodes[0].graph) or graphs.new_fake_mode()
    with graphs.real_tensors(), onnx.quiet_exporter(), graphs.quiet_fake_errors():
        try:
            with shapes.noting_assumptions(mode) as asked:
                writer = _Writer(part, mode if at is None else graphs.new_fake_mode(), at)
                assumptions = frozenset(asked)  # translating asks again only what tracing the graph asked
                outputs = list(map(OUTPUT_NAME.format, range(len(part.outputs))))
                model, float32_ops = onnx.translate(writer.graph, writer.constants, outputs)
        except RunError:
            raise
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise RunError(f"no ONNX form: the exporter fails with {brief(cause)}") from error
    unguarded = frozenset(item for item in assumptions if not onnx.is_guaranteed(mode, *item))
    return Exported(model, unguarded, sorted(float32_ops))


def _given(node: fx.Node, copies: dict[fx.Node, Any]) -> _Arguments:
    return fx.map_arg((node.args, node.kwargs), copies.__getitem__)


def _zero_where_all_masked(attended: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """As torch has it. Fixing the result, and not the softmax, leaves the attention whole for an engine to fuse."""
    visible = mask if mask.dtype == torch.bool else mask > -math.inf
    return torch.where(visible.float().sum(-1, keepdim=True) > 0, attended, 0.0)


class _Writer:
    """Writes a part as a graph of ops that the exporter can translate."""

    def __init__(self, part: Part, mode: graphs.FakeTensorMode, at: Values | None) -> None:
        self.graph, self.constants = fx.Graph(), dict[str, torch.Tensor]()
        self._mode, self._at, self._tag = mode, at, ""
        self._traces: dict[str, fx.GraphModule] = {}
        inputs = list(map(self._value, part.tensors))
        with mode:
            inputs += [torch.empty([self._value(node)], dtype=torch.bool) for node in part.carried]
        holders = [self._input(INPUT_NAME.format(index), value) for index, value in enumerate(inputs)]
        copies: dict[fx.Node, Any] = dict(zip(part.tensors, holders, strict=False))
        copies |= {node: self._constant(graphs.attribute_of(node), self._value(node)) for node in part.constants}
        for node in part.arithmetic:
            size = self._value(node)
            if not isinstance(size, shapes.SYMBOLIC) or not shapes.expr_of(size).free_symbols:
                copies[node] = evaluate(size, {})
            elif part.is_read(node):
                place = dim_with(size, holders)
                assert place is not None, "a size that no input has gets a carrier"
                copies[node] = self._add(aten.sym_size.int, (place, {}), size)
            else:
                copies[node] = self._add(function_of(node), _given(node, copies), size)
        for index, node in enumerate(part.nodes):
            self._tag = f"fx{index}_"
            target, given = function_of(node), _given(node, copies)
            if form := exact_form(node):
                target, given = form[0], (fx.map_arg(form[1], copies.__getitem__), {})
            copies[node] = self._lower(target, given, self._value(node))
        self.graph.output(tuple(copies[node] for node in part.outputs))

    def _value(self, node: fx.Node) -> Any:
        def fixed(value: object) -> Any:
            if not isinstance(value, torch.Tensor):
                return evaluate(value, self._at or {})
            with self._mode:
                return torch.empty(list(map(fixed, value.shape)), dtype=value.dtype, device=value.device)

        return val(node) if self._at is None else graphs.pytree.tree_map(fixed, val(node))

    def _input(self, name: str, value: object) -> fx.Node:
        node = self.graph.placeholder(name)
        node.meta["val"] = value
        return node

    def _constant(self, tensor: torch.Tensor, value: object) -> fx.Node:
        with self.graph.inserting_before():  # at the start: a decomposition may bring one after the first ops
            node = self._input(f"constant_{len(self.constants)}", value)
        self.constants[node.name] = tensor.detach()
        return node

    def _add(self, target: Callable[..., Any], given: _Arguments, value: object) -> fx.Node:
        if target in RESHAPES:  # ONNX has no strides, and whether a view is possible depends on them
            target = aten.reshape.default
        if not onnx.has_translation(target):
            raise RunError(f"no ONNX form: the exporter has none for {target_text(target)}")
        name = self._tag + target.__name__.partition(".")[0].strip("_")
        node = self.graph.create_node("call_function", target, tuple(given[0]), dict(given[1]), name)
        node.meta["val"] = value
        return node

    def _lower(self, target: Callable[..., Any], given: _Arguments, value: Any) -> Any:
        args, kwargs = given
        if target is operator.getitem and not isinstance(args[0], fx.Node):
            return args[0][args[1]]
        if str(target) in _ATTENTION:
            return self._attention(graphs.named_arguments(target, args, kwargs), value)
        if target in RESHAPES or (onnx.has_translation(target) and target not in SMALL_RESULTS):
            return self._add(target, given, value)
        sources: dict[fx.Node, None] = {}
        fx.map_arg(given, sources.setdefault)
        traced = self._decomposed(target, given, list(sources))
        copies = dict(zip(traced.graph.find_nodes(op="placeholder"), sources, strict=True))
        for node in traced.graph.nodes:
            if node.op == "get_attr":
                tensor = graphs.attribute_of(node)
                copies[node] = self._constant(tensor, graphs.fake_like(tensor, self._mode))
            elif node.op == "call_function":
                copies[node] = self._add(function_of(node), _given(node, copies), val(node))
        return fx.map_arg(traced.graph.output_node().args[0], copies.get)

    def _attention(self, given: dict[str, Any], value: torch.Tensor | Sequence[torch.Tensor]) -> Any:
        """Each device's kernel as the general op, since only its translation knows grouped heads."""
        query, key, mask = given["query"], given["key"], given.get("attn_mask", given.get("attn_bias"))
        grouped = val(query).dim() == 4 and not shapes.same_size(val(query).shape[1], val(key).shape[1])
        options = {"attn_mask": mask, "is_causal": given["is_causal"], "scale": given["scale"], "enable_gqa": grouped}
        first = value if isinstance(value, torch.Tensor) else value[0]
        result = self._add(aten.scaled_dot_product_attention.default, ((query, key, given["value"]), options), first)
        if mask is not None:
            result = self._lower(_zero_where_all_masked, ((result, mask), {}), first)
        return result if first is value else [result, *[None] * (len(value) - 1)]

    def _decomposed(self, target: Callable[..., Any], given: _Arguments, sources: list[fx.Node]) -> fx.GraphModule:
        def call(*values: Any) -> Any:
            args, kwargs = fx.map_arg(given, lambda node: values[sources.index(node)])
            return (reference_of(target) or target)(*args, **kwargs)

        # Every layer of a model asks for the same few.
        key = repr((target, fx.map_arg(given, lambda node: (sources.index(node), val(node)))))
        if key not in self._traces:
            with graphs.faking(self._mode):
                # Two nodes can share one fake tensor, and the tracer would take them for one input.
                values = [val(n).detach() if isinstance(val(n), torch.Tensor) else val(n) for n in sources]
                self._traces[key] = make_fx(call, {**onnx.decompositions(), **SMALL_RESULTS})(*values)
            self._traces[key].graph.eliminate_dead_code()
        return self._traces[key]
