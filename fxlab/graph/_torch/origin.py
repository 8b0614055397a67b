"""Where a captured graph came from: its function, its inputs as the model names them, and why it ends where it does."""

import functools
import inspect
import re
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_metrics_context, guard_failures

from fxlab.graph._torch.hooks import stack
from fxlab.trace.paths import relative_path

_WRAPPABLE = (types.FunctionType, types.MethodType, nn.Module)
_ROOT = r"[LG]\['[^']*'\](?:\[\d+\])?"


@dataclass(frozen=True)
class Origin:
    """What Dynamo knew about the frame that a graph was captured from."""

    modules: dict[str, str] = field(default_factory=dict)  # a local such as L['self'], and its path in the model
    inputs: tuple[str, ...] = ()
    positions: dict[str, int] = field(default_factory=dict)  # of the inputs, by their nodes' names in Dynamo's graph
    weights: frozenset[int] = frozenset()  # positions of parameters and buffers among the inputs
    graph_break: str = ""
    outputs: tuple[str, ...] = ()  # Dynamo names a node after the variable that it is assigned to
    variables: frozenset[str] = frozenset()
    function: str = ""  # the same for all pieces of a function that Dynamo broke
    resumes: bool = False  # whether this piece comes after a break
    call: tuple[int, ...] = ()  # the same for all graphs of one call of a compiled model
    function_name: str = ""
    source: str = ""  # the `file:line` at which the graph begins
    break_source: str = ""
    recompile: str = ""  # the guards that failed, if this function was captured before
    cut_from: "Origin | None" = None  # that of the whole graph, if a backend split it
    # The tensors of the call that was captured, by position. A trace must keep no model alive.
    examples: dict[int, "weakref.ref[torch.Tensor]"] = field(default_factory=dict, compare=False)

    def path(self, expression: str) -> str:
        """`L['self']._modules['layers'][0]` as `named_modules()` spells it."""
        root = re.search(_ROOT, expression)
        text = expression[root.end() :] if root else expression
        text = re.sub(r"\._(?:modules|parameters|buffers)\b|\[slice\([^)]*\)\]|\.slice\([^)]*\)", "", text)
        # Dynamo writes a step as .name, [0], ['name'] or getattr(..., 'name'), and any text can be a module's name.
        text = re.sub(r"""\[(\d+)\]|\[(['"])(.*?)\2\]|, '(.*?)'\)""", lambda m: f".{m[1] or m[3] or m[4]}", text)
        parts = [self.modules.get(root[0], "") if root else "", *re.sub(r"\\([\\'])", r"\1", text).split(".")]
        return ".".join(part for part in parts if part and part != "_orig_mod")


def origin_of(gm: fx.GraphModule, example_inputs: Sequence[object]) -> Origin:
    """Call this while Dynamo is calling a backend."""
    try:
        frame = InstructionTranslator.current_tx().output.root_tx
    except AttributeError:  # a backend called by hand
        origin, forwarded = Origin(), list[str]()
    else:
        wrapped, forwarded = _forwarded_to(frame.f_code, frame.f_locals)
        origin = _origin_of_frame(frame.f_code, frame.f_locals, wrapped)
    names, weights, placeholders = [], set(), gm.graph.find_nodes(op="placeholder")
    for position, node in enumerate(placeholders):
        source = source_name(node)
        in_module = "._parameters[" in source or "._buffers[" in source
        is_argument = re.fullmatch(_ROOT, source) and source.startswith("L")
        if in_module or (isinstance(example_inputs[position], nn.Parameter) and not is_argument):
            weights.add(position)
        names.append(origin.path(source) if in_module else _plain_name(source, forwarded))
    reason = getattr(gm, "compile_subgraph_reason", None)
    if reason and reason.graph_break:
        places = [f"{relative_path(frame.filename)}:{frame.lineno}" for frame in reason.user_stack]
        why = str(reason.reason).strip().partition("\n")[0]
        origin = replace(origin, graph_break=why, break_source=places[-1] if places else "")
    results = fx.node.map_arg(gm.graph.output_node().args[0], lambda node: node.name)
    return replace(
        origin,
        inputs=tuple(names),
        positions={node.name: position for position, node in enumerate(placeholders)},
        weights=frozenset(weights),
        outputs=tuple(map(str, results)) if isinstance(results, tuple | list) else (),
        call=_outermost_call(),
        examples={at: weakref.ref(value) for at, value in enumerate(example_inputs) if isinstance(value, torch.Tensor)},
    )


def _origin_of_frame(code: types.CodeType, variables: dict[str, object], wrapped: types.CodeType | None) -> Origin:
    resumed = ContinueExecutionCache.generated_code_metadata.get(code)  # Dynamo's code for what follows a graph break
    original, shown = resumed.code if resumed else code, wrapped or code
    resumed_at = re.search(r"_at_(\d+)_*$", shown.co_name) if original is not code else None
    return Origin(
        _module_paths(variables),
        variables=frozenset(variables),
        function=f"{original.co_filename}:{original.co_firstlineno}:{original.co_name}",
        resumes=original is not code,
        function_name=(wrapped or original).co_qualname,
        source=f"{relative_path(shown.co_filename)}:{resumed_at[1] if resumed_at else shown.co_firstlineno}",
        recompile=_recompile_reason(code),
    )


def _module_paths(variables: dict[str, object]) -> dict[str, str]:
    """For each local that is a module of the running model, or a list that starts with one: that module's path."""
    roots = {f"L[{name!r}]": value for name, value in variables.items()}
    for root, value in list(roots.items()):
        if isinstance(value, tuple | list) and type(value) in (tuple, list) and value:
            roots[f"{root}[0]"] = value[0]
    # After a graph break, a frame's `self` may be a submodule. The outermost running module names it.
    running = [frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == "_call_impl"]
    model = next((module for module in reversed(running) if isinstance(module, nn.Module)), None)
    paths = {} if model is None else {id(module): name for name, module in unwrap_compiled(model).named_modules()}
    return {root: paths[id(value)] for root, value in roots.items() if id(value) in paths}


def _forwarded_to(code: types.CodeType, variables: dict[str, object]) -> tuple[types.CodeType | None, list[str]]:
    """For a decorator's `wrapper(*args)`: the code that it wraps, and that code's names for the items of `args`."""
    called = [value for name in code.co_freevars if isinstance(value := variables.get(name), _WRAPPABLE)]
    if not code.co_flags & inspect.CO_VARARGS or len(called) != 1:
        return None, []
    function = called[0].forward if isinstance(called[0], nn.Module) else called[0]
    wrapped = getattr(inspect.unwrap(function), "__code__", None)
    if wrapped is None:
        return None, []
    skipped = code.co_argcount + inspect.ismethod(function)
    return wrapped, list(wrapped.co_varnames[skipped : wrapped.co_argcount])


def _recompile_reason(code: types.CodeType) -> str:
    """The failed guard of each earlier graph, those on a tensor first, as the user can act on them."""
    failures = guard_failures.get(code, ()) if get_metrics_context()._metrics.get("recompile_reason") else ()
    latest = dict(re.findall(r"^(\d+/\d+): (.*?)(?:\s+#.*)?$", "\n".join(map(str, failures)), re.MULTILINE))
    # The guards of another backend's code always fail, and that is no recompile to the user.
    reasons = [text for text in reversed(latest.values()) if "BACKEND_MATCH" not in text and "Unable" not in text]
    return "; ".join(sorted(dict.fromkeys(reasons), key=lambda text: not text.startswith("tensor ")))


def function_being_compiled() -> str:
    code = next(frame.f_locals["code"] for frame in stack() if frame.f_code.co_name == "_compile")
    return f"{code.co_qualname} ({relative_path(code.co_filename)}:{code.co_firstlineno})"


def _outermost_call() -> tuple[int, ...]:
    """The compiled callable that the user called, and the instruction that called it."""
    wrappers = [frame for frame in stack() if frame.f_globals.get("__name__") == OptimizedModule.__module__]
    if not wrappers or not (caller := wrappers[-1].f_back):
        return ()
    names = wrappers[-1].f_locals
    return id(names.get("fn", names.get("self"))), id(caller.f_code), caller.f_lasti


def _plain_name(source: str, forwarded: list[str]) -> str:
    """`L['kwargs']['mask']` reads `mask`, and `L['args'][0]` reads as the parameter that it is forwarded to."""
    name = re.sub(r"^[LG]?(?:\['kwargs'\](?=\['))?\['([^']*)'\]", r"\1", source)
    item = re.match(r"args\[(\d+)\]", name)
    return forwarded[int(item[1])] + name[item.end() :] if item and int(item[1]) < len(forwarded) else name


def source_name(node: fx.Node) -> str:
    source = getattr(node, "_dynamo_source", None) or getattr(node.meta.get("grapharg"), "source", None)
    return str(getattr(source, "name", ""))


def unwrap_compiled(model: Callable[..., object]) -> Any:
    return model._orig_mod if isinstance(model, OptimizedModule) else innermost_fn(model)


def input_position(placeholder: fx.Node) -> int | None:
    """Which input of Dynamo's graph an input of AOTAutograd's graph is, or is a tensor inside of."""
    description, attributes = _unwrapped_input(placeholder)
    is_tensor_or_whole = not attributes or isinstance(placeholder.meta.get("val"), torch.Tensor)
    return plain_position(description) if is_tensor_or_whole else None


def input_value(placeholder: fx.Node, dynamo_inputs: Sequence[object]) -> Any:
    """The value of an input that has an `input_position`."""
    description, attributes = _unwrapped_input(placeholder)
    return functools.reduce(getattr, attributes, dynamo_inputs[description.idx])


def _unwrapped_input(placeholder: fx.Node) -> tuple[Any, list[str]]:
    """AOTAutograd takes a tensor subclass, such as a DTensor, apart into its attributes."""
    description: Any = placeholder.meta.get("desc")
    attributes: list[str] = []
    while type(description).__name__ == "SubclassGetAttrAOTInput":
        attributes.insert(0, description.attr)
        description = description.base
    return description, attributes


def plain_position(description: Any) -> int | None:
    """Which input or result of Dynamo's graph AOTAutograd says a value is. None for a part of a tensor subclass."""
    return int(description.idx) if type(description).__name__ in ("PlainAOTInput", "PlainAOTOutput") else None


def output_positions(graph: fx.Graph) -> dict[int, int]:
    """For each result of AOTAutograd's graph that is one of Dynamo's graph, which one. Empty if torch does not say."""
    positions = map(plain_position, graph.output_node().meta.get("desc") or ())
    return {at: own for at, own in enumerate(positions) if own is not None}


def passes_all_through(graph: fx.Graph, inputs: int, results: int) -> bool:
    """Whether AOTAutograd's graph takes and returns just what the graph does that it was traced from, in its order."""
    taken = [plain_position(node.meta.get("desc")) for node in graph.find_nodes(op="placeholder")]
    returned, descriptions = graph.output_node().args[0], graph.output_node().meta.get("desc")
    if descriptions is None or not isinstance(returned, tuple | list) or len(returned) != results:
        return False
    # A result that is None has no description.
    in_order = all(item is None or plain_position(item) == at for at, item in enumerate(descriptions))
    return taken == list(range(inputs)) and in_order


def is_tangent(placeholder: fx.Node) -> bool:
    return placeholder.name.startswith("tangents_")


def sources_of(node: fx.Node) -> Iterator[tuple[str, str]]:
    """The name and target of each node that this one was traced from, nearest first."""
    pending = list(node.meta.get("from_node") or ())
    for source in pending:
        yield source.name, source.target
        pending += source.from_node
