"""`Lab.export`: `torch.export` captures the model, and the lab's passes rewrite the graph in that program."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from fxlab.check.objects import children
from fxlab.check.sandbox import Sandbox, sandbox_for
from fxlab.check.saved import python_generators
from fxlab.check.workload import Workload
from fxlab.compiler.protocol import Compiler, Runner, failing_as
from fxlab.compiler.replay import Replay, Replayer
from fxlab.compiler.settings import Settings
from fxlab.errors import RunError, UsageError, warn
from fxlab.graph._torch import exported, graphs, hooks, shapes
from fxlab.graph.describe import Describer
from fxlab.graph.fused_ops import inline_references
from fxlab.graph.history import GraphState, History, Moment
from fxlab.graph.nodes import namespace_of, written_bases
from fxlab.patterns.passes.base import Context
from fxlab.targets.aten import runnable
from fxlab.trace.records import CAPTURE

_PLAIN = (torch.Tensor, bool, int, float, str, type(None))
_MOST_BREAKS_NAMED = 8


def export_program(compiler: Compiler, workload: Workload, settings: Settings) -> ExportedProgram:
    trace = compiler.trace(settings)
    if any(graph.part_of for graph in trace.graphs):
        raise UsageError("An exported program is for inference, and this lab trains. Explore without grad=True.")
    if breaks := {graph.break_source: graph.graph_break for graph in trace.graphs if graph.graph_break}:
        lines = [f"  {place or 'at an unknown line'}: {reason}\n" for place, reason in breaks.items()]
        raise UsageError(
            f"An exported program is one graph, and this model has graph breaks:\n{''.join(lines[:_MOST_BREAKS_NAMED])}"
            "Remove them, or explore a part of the model that has none. lab.backend() can run a model with breaks."
        )
    module = workload.model if isinstance(workload.model, nn.Module) else _module_calling(workload.model)
    inputs = _named_inputs(module, workload)
    with sandbox_for(workload) as sandbox:
        dims = _dynamic_dims(compiler.compile(settings.as_captured), sandbox, inputs)
        failure = failing_as("torch cannot export this model", "Use lab.backend().")
        with failure, hooks.unobserved(), exported.sizes_from_zero():
            program = _captured(module, sandbox, dims)
            with exported.retracing(program) as assumptions:
                replay = _rewrite(program, settings.for_another_compiler)
            exported.add_checks(program, replay.assumptions | assumptions)
    _require_no_own_op(program)
    _warn_of_fixed_dims(program, inputs, dims)
    counts = Counter(rewrite.pattern for step in replay.history.steps for rewrite in step.rewrites)
    for name, missing in (trace.rewrite_counts() - counts).items():
        warn(f"{name} rewrites {missing} sites fewer than in the lab, as torch.export traces them into other ops.")
    return program


def _warn_of_fixed_dims(program: ExportedProgram, inputs: dict[str, object], dims: dict[int, list[int]]) -> None:
    last_first = zip(reversed(inputs.items()), reversed(program.graph.find_nodes(op="placeholder")), strict=False)
    for (name, leaf), node in last_first:
        for dim in dims.get(id(leaf), ()):
            bounds = program.range_constraints.get(shapes.expr_of(size := graphs.value_of(node).shape[dim]))
            if not shapes.is_symbolic(size) or (bounds and bounds.is_singleton()):
                warn(
                    f"Dimension {dim} of {name} is dynamic in the lab, and fixed at {shapes.size_hint(size)} in the "
                    "exported program: it depends on something that torch.export fixes, such as an integer argument."
                )


def _module_calling(function: Callable[..., object]) -> nn.Module:
    module = nn.Module()
    has_signature = inspect.isfunction(function) or inspect.ismethod(function)
    vars(module)["forward"] = function if has_signature else lambda *args, **kwargs: function(*args, **kwargs)
    return module


def _plain_leaves(tree: object, root: str) -> dict[str, object]:
    leaves = {root + graphs.pytree.keystr(path): leaf for path, leaf in graphs.pytree.tree_flatten_with_path(tree)[0]}
    for name, leaf in leaves.items():
        if not isinstance(leaf, _PLAIN):
            cache = " For a Hugging Face model, pass use_cache=False." if "Cache" in type(leaf).__name__ else ""
            raise UsageError(
                f"{name} is a {type(leaf).__name__}, and an exported program takes and returns only tensors, numbers "
                f"and containers that torch knows. Explore a function that has only those.{cache}"
            )
    return leaves


def _named_inputs(module: nn.Module, workload: Workload) -> dict[str, object]:
    """The leaves of the example inputs, in the order of the call."""
    positional = inspect.signature(module.forward).bind_partial(*workload.args).arguments
    arguments = (*positional.items(), *workload.kwargs.items())
    inputs = {name: leaf for root, value in arguments for name, leaf in _plain_leaves(value, root).items()}
    first = dict[int, str]()
    for name, leaf in inputs.items():
        if isinstance(leaf, torch.Tensor) and first.setdefault(id(leaf), name) != name:  # torch would read only one
            raise UsageError(f"The example has one tensor as {first[id(leaf)]} and as {name}. Explore with a copy.")
    return inputs


def _dynamic_dims(runner: Runner, sandbox: Sandbox, inputs: dict[str, object]) -> dict[int, list[int]]:
    """By the id of each input, its dimensions that are dynamic in the lab."""
    dims = dict[int, list[int]]()

    def note(index: int, args: Sequence[object]) -> None:
        for arg, shape in zip(args, runner.dynamo.input_shapes[index], strict=True):
            if isinstance(arg, torch.Tensor) and any(arg is leaf for leaf in inputs.values()):
                dims[id(arg)] = [dim for dim, size in enumerate(shape) if shapes.is_symbolic(size)]

    with runner.dynamo.tapping(note):
        runner.observe(sandbox)
    return dims


def _assignments(sandbox: Sandbox) -> dict[str, object]:
    """The tensors and numbers that a call replaces in Python, with their old values. A program is the graph alone."""
    changed = dict[str, object]()

    def call(*args: object, **kwargs: object) -> None:
        before, seeds = _attributes(sandbox), python_generators()
        _plain_leaves(sandbox.workload.model(*args, **kwargs), "output")
        if any(seed.changed() for seed in seeds):
            raise UsageError(
                "The model draws from `random` or NumPy, and a program would repeat one draw. Use torch's."
            )
        after = _attributes(sandbox)
        for name in before | after:
            old, new = before.get(name), after.get(name)
            if old is not new and (isinstance(old, torch.Tensor) or isinstance(new, torch.Tensor) or old != new):
                changed[name] = old

    sandbox.observe(call)
    return changed


def _attributes(sandbox: Sandbox) -> dict[str, object]:
    """Parameters and buffers are not among them: torch exports an assignment to a buffer as a write."""
    found = dict[str, object]()
    for name, holder in sandbox.workload.state().items():
        items = [(f".{k}", v) for k, v in vars(holder).items()] if isinstance(holder, nn.Module) else children(holder)
        found |= {(name + step).lstrip("."): item for step, item in items if isinstance(item, _PLAIN)}
    return found


def _captured(module: nn.Module, sandbox: Sandbox, dims: dict[int, list[int]]) -> ExportedProgram:
    programs, dynamic, assigned = list[ExportedProgram](), ShapesCollection(), _assignments(sandbox)

    def export(*args: object, **kwargs: object) -> None:
        for leaf in (leaf for leaf in graphs.pytree.tree_leaves((args, kwargs)) if dims.get(id(leaf))):
            dynamic[leaf] = dict.fromkeys(dims[id(leaf)], Dim.AUTO)
        sizes = dynamic.dynamic_shapes(module, args, kwargs) if any(dims.values()) else None
        programs.append(torch.export.export(module, args, kwargs, dynamic_shapes=sizes, strict=False))

    sandbox.observe(export)
    read = graphs.storages_in(programs[0].constants)
    for name, old in assigned.items():
        if isinstance(old, torch.Tensor) and graphs.storage_key(old) in read:
            raise UsageError(
                f"The model reads {name} and assigns a new tensor to it, which an exported program would not do. "
                "Register it as a buffer."
            )
    if assigned:
        warn(f"The model assigns {min(assigned)} in Python. Each call of the program starts from its present value.")
    return programs[0]


def _rewrite(program: ExportedProgram, settings: Settings) -> Replay:
    """Run the passes on the program's graph, and leave the result in its place."""
    specs = program.graph_signature.input_specs
    gm = exported.functional_graph(program, settings.decompositions)
    if gm is None:
        raise UsageError(
            "The model has tensor subclasses, or writes to tensors that share memory or change their shape, and the "
            "passes cannot take that from an exported program. Use lab.backend()."
        )
    weights = _snapshot(program, gm.graph) if settings.freezes else {}
    context = Context(settings.rules, weights, input_names=[spec.target or spec.arg.name for spec in specs])
    captured = History("exported graph", moments=[Moment(CAPTURE, GraphState.of(gm.graph, Describer()))])
    replay = Replayer(captured).replay(settings, context)
    gm = replay.history.state.module()
    inline_references(gm.graph)
    exported.replace_body(program, runnable(gm))
    exported.drop_inputs(program, weights)
    return replay


def _snapshot(program: ExportedProgram, graph: fx.Graph) -> dict[int, torch.Tensor]:
    """Give the program copies of all its tensors, as some are about to be folded. Those that stay as they are."""
    weights, written, memo = dict[int, torch.Tensor](), written_bases(graph), dict[int, object]()
    inputs = zip(program.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=False)
    for at, (spec, node) in enumerate(inputs):
        table = program.state_dict if spec.target in program.state_dict else program.constants
        if spec.target and isinstance(tensor := table.get(spec.target), torch.Tensor):
            table[spec.target] = copy.deepcopy(tensor if tensor.is_leaf else tensor.detach(), memo)
            if node not in written:
                weights[at] = table[spec.target]
    return weights


def _require_no_own_op(program: ExportedProgram) -> None:
    modules = [module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]
    for node in (node for module in modules for node in module.graph.nodes):
        for target in (node.target, *node.args[:1]):  # a functional wrapper takes its op as an argument
            if isinstance(target, graphs.OpOverload) and namespace_of(target).startswith("fxlab"):
                raise RunError(
                    f"{target} has no form in plain torch ops here, so the program would need fxlab. "
                    "Switch off the pattern that makes it."
                )
