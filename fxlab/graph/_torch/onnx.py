"""The back half of torch's ONNX exporter, used on ATen graphs that already have their fake values.

`torch.onnx.export` would trace each partition twice more, load its registry anew, and bake in symbolic sizes.
"""

import contextlib
import functools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from fxlab.graph._torch.graphs import FakeTensorMode

OPSET = 20  # TensorRT-RTX's builder crashes on opset 23's Attention
_IR_VERSION = 10
_USES_TF32 = dict.fromkeys(("MatMul", "Gemm", "Einsum"), "matmul") | dict.fromkeys(("Conv", "ConvTranspose"), "conv")


@contextlib.contextmanager
def quiet_exporter() -> Iterator[None]:
    """It logs a line for each optional package that is absent, and for each constant that it cannot fold."""
    with contextlib.ExitStack() as restore:
        for log in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            restore.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield


@functools.cache
def _registry() -> Any:
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with quiet_exporter():
        return ONNXRegistry.from_torchlib(opset_version=OPSET)


def has_translation(target: object) -> bool:
    return target is operator.getitem or bool(_registry().is_registered(target))


@functools.cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    """For the ops that have no translation of their own."""
    from torch.onnx._internal.exporter import _decomp

    translated = set(_decomp.get_onnx_implemented_overloads(_registry()))
    return dict(_decomp.create_onnx_friendly_decomposition_table(translated))


def translate(graph: fx.Graph, constants: Mapping[str, torch.Tensor], outputs: Sequence[str]) -> tuple[bytes, set[str]]:
    """A serialised ONNX model, and which of "matmul" and "conv" it computes in float32.

    The placeholders named in `constants` become its initializers.
    """
    from onnxscript import ir, optimizer, version_converter
    from torch.onnx._internal.exporter import _core, _fx_passes, _ir_passes

    gm = fx.GraphModule(torch.nn.Module(), graph)
    _fx_passes.insert_type_promotion_nodes(gm)
    model = ir.Model(ir.Graph([], [], nodes=[], name="partition"), ir_version=_IR_VERSION, producer_name="fxlab")
    body = model.graph
    _core._translate_fx_graph(
        gm.graph, model, graph_like=body, owned_graphs={}, lower="at_conversion", registry=_registry()
    )
    for value in [value for value in body.inputs if value.name in constants]:
        body.inputs.remove(value)
        value.const_value = _core.TorchTensor(constants[str(value.name)], name=value.name)
        body.register_initializer(value)
    # An op that translates to nothing would make one value an input and an output, or two outputs.
    for index, (value, name) in enumerate(zip(list(body.outputs), outputs, strict=True)):
        result = ir.Value(name=name, type=value.type, shape=value.shape)
        body.append(ir.Node("", "Identity", [value], outputs=[result], name=f"node_{name}"))
        body.outputs[index] = result
    _ir_passes.add_opset_imports(model)
    optimizer.inline(model)
    version_converter.convert_version(model, OPSET)
    # Folding only: the optimizer's rewrites would fuse by themselves, and hide what a switch does.
    optimizer.fold_constants(model)
    optimizer.remove_unused_nodes(model)
    for node in body.all_nodes():
        node.metadata_props.clear()
    ir.passes.common.NameFixPass()(model)
    wide = [node.op_type for node in body.all_nodes() if node.outputs[0].dtype in (ir.DataType.FLOAT, None)]
    return bytes(ir.to_proto(model).SerializeToString()), {_USES_TF32[op] for op in wide if op in _USES_TF32}


def known_facts(mode: FakeTensorMode | None, symbols: Sequence[sympy.Symbol]) -> list[str]:
    """What Dynamo guards about these sizes, and so what a trace may take for granted without asking."""
    env = mode.shape_env if mode else None
    if env is None or not symbols:
        return []
    ranges = [f"{symbol} in {env.var_to_range.get(symbol)}" for symbol in symbols]
    return [*ranges, *sorted(str(guard.expr) for guard in env.guards)]


def is_guaranteed(mode: FakeTensorMode, expr: sympy.Basic, answer: object) -> bool:
    """Whether an expression in the sizes has this value for every input that passes Dynamo's guards."""
    env = mode.shape_env
    known = env._maybe_evaluate_static(expr, axioms=env.get_axioms()) if env else None
    return known is not None and bool(known == answer)
