"""Taking the graph out of an `ExportedProgram` in the form that a lab captures, and putting another in its place."""

import contextlib
import threading
from collections.abc import Callable, Container, Iterator, Mapping

import sympy
import torch
from torch import fx
from torch._guards import TracingContext, tracing
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fxlab.graph._torch import graphs, hooks, pre_grad, shapes

aten = torch.ops.aten


@contextlib.contextmanager
def sizes_from_zero() -> Iterator[None]:
    """By default torch takes a dynamic size to be 2 or more while it traces, and then lets 0 and 1 through.

    Here, a model or a pass that asks whether a size is 1 leaves a guard. An op asks only to pick a layout or a short
    cut, and its general way is right for 1 too, so it leaves none.
    """

    def evaluate(inner: Callable[..., object], env: ShapeEnv, node: SymNode, *args: object, **kwargs: object) -> object:
        if isinstance(node.expr, sympy.Eq | sympy.Ne) and node.hint is not None and _is_inside_op():
            from_two = {size: sympy.Dummy(integer=True, nonnegative=True) + 2 for size in node.expr.free_symbols}
            if sympy.expand((node.expr.lhs - node.expr.rhs).xreplace(from_two)).is_nonzero:
                return sympy.sympify(node.hint)
        return inner(env, node, *args, **kwargs)

    oblivious = shapes_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with oblivious, hooks.hooked(ShapeEnv.evaluate_sym_node, evaluate, threading.get_ident()):
        yield


def _is_inside_op() -> bool:
    """Whether an op is running, and has not called back into Python of the model's, as `cond` does."""
    for frame in hooks.stack():
        module = frame.f_globals.get("__name__", "")
        if module == "torch._ops" or frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__"):
            return True
        if not f"{module}.".startswith(("torch.", __name__)) or module == "torch._dynamo.symbolic_convert":
            return False
    return False


@contextlib.contextmanager
def retracing(program: ExportedProgram) -> Iterator[set[shapes.Assumption]]:
    """Collect what is taken for granted about sizes, without the questions that serve only to pick a layout."""
    mode = graphs.fake_mode_of(program.graph)
    if mode:
        mode.cache_enabled = False  # the cache asks about each size that it stores
    with _ignore_backend_decomps(), shapes.noting_assumptions(mode) as assumptions:
        yield assumptions


def _inputs_of(graph: fx.Graph) -> list[object]:
    values = map(graphs.value_of, graph.find_nodes(op="placeholder"))
    return [value.detach() if isinstance(value, torch.Tensor) else value for value in values]


def functional_graph(
    program: ExportedProgram, decompositions: Mapping[graphs.OpOverload, Callable[..., object]]
) -> fx.GraphModule | None:
    """The ATen graph with the program's inputs and outputs, or None if AOTAutograd needs others.

    As in a lab, each symbolic size is one more input.
    """
    _ask_about_squeezed_sizes(program.graph_module)
    with tracing(TracingContext(graphs.fake_mode_of(program.graph))):
        gm = pre_grad.inference_graph(program.graph_module, decompositions, _inputs_of(program.graph))
    if not pre_grad.has_same_signature(gm.graph, program.graph):
        return None
    inputs = gm.graph.find_nodes(op="placeholder")
    with gm.graph.inserting_before(list(gm.graph.nodes)[len(inputs)]):
        for at, dim, _ in shapes.size_symbols(program.graph).values():
            gm.graph.placeholder(f"size_{len(gm.graph.nodes)}").meta["val"] = graphs.value_of(inputs[at]).shape[dim]
    return gm


def _ask_about_squeezed_sizes(gm: fx.GraphModule) -> None:
    """A dynamic size of 1 would change the result's rank, and torch leaves no guard for that."""
    modules = (module for module in gm.modules() if isinstance(module, fx.GraphModule))
    for node in (node for module in modules for node in module.graph.nodes):
        if getattr(node.target, "overloadpacket", None) in (aten.squeeze, aten.squeeze_, aten.squeeze_copy):
            shape, dims = graphs.value_of(node.args[0]).shape, graphs.pytree.tree_leaves((node.args[1:], node.kwargs))
            for size in [shape[dim] for dim in dims] if dims and shape else shape:
                if shapes.size_hint(size):  # one that depends on data has none
                    bool(size == 1)


def _plain_graph(gm: fx.GraphModule, program: ExportedProgram) -> fx.GraphModule:
    """With each call of a Python function traced into ops. Ops such as SDPA and `reshape` stay whole."""
    for node in list(gm.graph.nodes):
        # Each op keeps its line in the model, and nothing else of what the passes noted about it.
        node.meta = {key: node.meta[key] for key in ("stack_trace", "val") if key in node.meta}
        if node.op == "get_attr" and isinstance(tensor := graphs.attribute_of(node), torch.Tensor):
            _hold_as_it_lies(gm, node, tensor)
    places = shapes.size_symbols(program.graph).values()

    def run(*inputs: torch.Tensor) -> object:
        return fx.Interpreter(gm).run(*inputs, *(place.read(inputs) for place in places))

    with graphs.faking(graphs.fake_mode_of(gm.graph)), fx.traceback.preserve_node_meta():
        traced = make_fx(run, pre_dispatch=True)(*_inputs_of(program.graph))
    traced.graph.eliminate_dead_code()
    return traced


def _hold_as_it_lies(gm: fx.GraphModule, node: fx.Node, tensor: torch.Tensor) -> None:
    """torch saves only contiguous tensors that span their storage, and a folded weight is often a transposed one."""
    if tensor.layout != torch.strided:
        return
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    stored = tensor.permute(order)
    if not stored.is_contiguous() or stored.nbytes != stored.untyped_storage().nbytes():
        stored = stored.clone(memory_format=torch.contiguous_format)
    gm.register_buffer(name := f"stored_{node.name}", stored)
    with gm.graph.inserting_before(node):
        held = gm.graph.get_attr(name)
        if order != sorted(order):
            held = gm.graph.call_function(aten.permute.default, (held, list(map(order.index, sorted(order)))))
    node.replace_all_uses_with(held)


def replace_body(program: ExportedProgram, gm: fx.GraphModule) -> None:
    """`gm` is a rewritten `functional_graph`. The program keeps its guards, and gets the constants as inputs."""
    gm = _plain_graph(gm, program)
    graph, output, specs = program.graph, program.graph.output_node(), program.graph_signature.input_specs
    inputs = graph.find_nodes(op="placeholder")
    graphs.reserve_names(graph, (frozenset(node.name for node in inputs), {}))  # the graph has only their old names
    output.args = ((),)
    for node in reversed(graph.nodes):
        if node.op not in ("placeholder", "output"):
            graph.erase_node(node)
    for name, _ in list(program.graph_module.named_children()):
        delattr(program.graph_module, name)
    copies = dict(zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in (node for node in gm.graph.nodes if node.op not in ("placeholder", "output")):
        value = graphs.attribute_of(node) if node.op == "get_attr" else None
        if isinstance(value, torch.Tensor):
            at = sum(spec.kind != InputKind.USER_INPUT for spec in specs)  # the user's inputs come last
            with graph.inserting_before(list(graph.nodes)[at]):
                held = copies[node] = graph.placeholder(f"c_fxlab_{at}")
            held.meta["val"], program.constants[held.name] = graphs.value_of(node), value
            specs.insert(at, InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(held.name), held.name))
            continue
        if value is not None:  # the body of a `cond` or a loop
            setattr(program.graph_module, str(node.target), value)
        with graph.inserting_before(output):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    results = graphs.pytree.tree_leaves(fx.map_arg(gm.graph.output_node().args, copies.__getitem__))
    output.args = (tuple(results),)
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if isinstance(result, fx.Node):
            spec.arg = type(spec.arg)(result.name)


def drop_inputs(program: ExportedProgram, positions: Container[int]) -> None:
    """Those of these weights that the graph no longer reads."""
    specs = program.graph_signature.input_specs
    for at, node in reversed(list(enumerate(program.graph.find_nodes(op="placeholder")))):
        if at in positions and not node.users:
            target = str(specs.pop(at).target)
            (program.state_dict if target in program.state_dict else program.constants).pop(target)
            program.graph.erase_node(node)


def add_checks(program: ExportedProgram, assumptions: shapes.Assumptions) -> None:
    """Have the graph check its inputs' dtypes and these facts about their sizes, on which its ops depend."""
    graph, inputs = program.graph, program.graph.find_nodes(op="placeholder")
    conditions = {sympy.Eq(e, value) if isinstance(e, sympy.Expr) else e if value else ~e for e, value in assumptions}
    # `program.module()` checks torch's guards, but for sizes of 0 and 1. In the graph, AOTInductor sees them too.
    if (mode := graphs.fake_mode_of(graph)) and (env := mode.shape_env):
        conditions = {env.replace(fact) for fact in (*conditions, *(guard.expr for guard in env.guards))}
    old, tracer, places = set(graph.nodes), fx.proxy.GraphAppendingTracer(graph), shapes.size_symbols(graph)
    with graph.inserting_before(list(graph.nodes)[len(inputs)]):
        for node in inputs:
            if node.users and isinstance(value := graphs.value_of(node), torch.Tensor):
                graph.call_function(aten._assert_tensor_metadata.default, (node,), {"dtype": value.dtype})
        reads = {s: graph.call_function(aten.sym_size.int, (inputs[at], dim)) for s, (at, dim, _) in places.items()}
        sizes = {symbol: fx.Proxy(node, tracer) for symbol, node in reads.items()}
        names = {symbol: sympy.Symbol(f"{inputs[at].name}.shape[{dim}]") for symbol, (at, dim, _) in places.items()}
        for condition in sorted(conditions, key=str):
            if condition.free_symbols and condition.free_symbols <= sizes.keys():  # the others depend on data
                holds = sympy_interp(PythonReferenceAnalysis, sizes, condition)
                message = f"Runtime assertion failed: this program is right only where {condition.xreplace(names)}"
                graph.call_function(aten._assert_scalar.default, (holds.node, message))
    for node in (node for node in graph.nodes if node not in old):
        is_check = node.target in (aten._assert_tensor_metadata.default, aten._assert_scalar.default)
        node.meta = {"val": None if is_check else node.target(*map(graphs.value_of, node.args))}
    program.graph_module.recompile()
