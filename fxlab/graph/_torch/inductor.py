"""Inductor: its caches, its code generator, and the passes of its own that fxlab reuses."""

import ast
import contextlib
import re
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor import config as inductor_config
from torch._inductor.virtualized import V
from torch.fx.experimental import proxy_tensor

from fxlab.graph._torch import config, graphs, matcher, origin
from fxlab.graph._torch.hooks import hooked, stack
from fxlab.graph._torch.watching import watching

if TYPE_CHECKING:
    from torch._inductor.output_code import CompiledFxGraph

_STAGES = {"pre_grad_passes": "pre-grad", "joint_graph_passes": "joint", "post_grad_passes": "post-grad"}
_CACHE_PATH = re.compile(r"^# kernel path: .*\n", re.MULTILINE)
_QUOTED_SOURCE = re.compile(r"'''(.*?)'''", re.DOTALL)
_TRITON_FUNCTION = re.compile(r"^@triton\.jit\ndef ", re.MULTILINE)


class Whereabouts(NamedTuple):
    """What the stack says about the pass that is starting. Inductor tells its observer little of this."""

    stage: str  # empty outside of Inductor
    in_subgraph: bool  # on the body of a `cond` or a loop
    in_pattern: bool  # on a pattern, which the matcher is tracing


def whereabouts() -> Whereabouts:
    functions = [frame.f_code.co_name for frame in stack()]
    stage = next((_STAGES[name] for name in functions if name in _STAGES), "")
    depth = sum(name.startswith("_recursive_") and name.endswith("_passes") for name in functions)
    return Whereabouts(stage, depth > 1, "joint_fwd_bwd" in functions or "fwd_only" in functions)


@contextlib.contextmanager
def graph_caches_bypassed(thread: int | None = None) -> Iterator[None]:
    """Skip torch's graph caches, as on a hit no pass runs. Compiled kernels are still cached, by their source."""
    from torch._inductor.codecache import BypassFxGraphCache, FxGraphCache

    def refuse(*_: object, **__: object) -> None:
        raise BypassFxGraphCache("fxlab is recording")

    with (
        inductor_config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        hooked(FxGraphCache._check_can_cache, refuse, thread),  # both caches ask this, also where options turn them on
    ):
        yield


def run_passes_again(gm: fx.GraphModule, from_joint: bool, is_inference: bool) -> None:
    """Inductor's post-grad passes, as `compile_fx` calls them. For inference, its joint passes can come first."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._inductor import compile_fx

    inputs = [node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(inputs) or graphs.fake_mode_of(gm.graph) or graphs.new_fake_mode()
    with (
        torch.no_grad(),
        graphs.without_autocast(),
        enable_python_dispatcher(),
        tracing(TracingContext(mode)),
        V.set_fake_mode(mode),
        mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext(),
    ):
        if from_joint:
            device = next((value.device for value in inputs if isinstance(value, torch.Tensor)), None)
            gm = compile_fx._recursive_joint_graph_passes(gm, input_device=device)
            compile_fx.view_to_reshape(gm)
            compile_fx.fake_tensor_prop(gm, inputs)
        with compile_fx.get_cuda_device_context(gm):
            compile_fx._recursive_post_grad_passes(gm, is_inference=is_inference)


class _Reached(Exception):
    pass


def run_passes_up_to(hook: str, gm: fx.GraphModule) -> None:
    """Make of a traced graph what a pass in this hook would be given, were it the user's only one."""

    def stop(_: fx.Graph) -> None:
        raise _Reached

    with inductor_config.patch(dict.fromkeys(config.GRAPH_HOOKS) | {hook: stop}), contextlib.suppress(_Reached):
        run_passes_again(gm, from_joint=True, is_inference=True)


def without_codegen(thread: int | None = None) -> AbstractContextManager[None]:
    """Have Inductor run all its FX passes, and then run the last graph op by op."""
    from torch._inductor import compile_fx

    def only_passes(_: object, gm: fx.GraphModule, inputs: Sequence[torch.Tensor], **options: object) -> object:
        with graphs.real_tensors(), hooked(matcher.LoweringPatternEntry.apply, matcher.keep_runnable, thread):
            compile_fx.view_to_reshape(gm)
            compile_fx.fake_tensor_prop(gm, inputs)
            run_passes_again(gm, from_joint=False, is_inference=bool(options.get("is_inference")))
        graph = fx.Graph()
        graph.output(graph.graph_copy(gm.graph, {}))
        for node in graph.nodes:
            if is_lowering(node.target):
                graphs.retarget(node, node.op, vars(node.target)["as_matched"])
        return make_boxed_func(fx.GraphModule(gm, graph).forward)

    return hooked(compile_fx.compile_fx_inner, only_passes, thread)


def missing_compiler(device: torch.device) -> str:
    """What Inductor lacks to generate code for this device, if anything."""
    if device.type != "cpu":
        from torch.utils._triton import has_triton

        return "" if has_triton() else "Triton is not installed"
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        return "no C++ compiler was found"
    return ""


def stock_passes() -> AbstractContextManager[object]:
    """Compile without the user's own passes and patterns, and without fast maths."""
    hooks = [*config.GRAPH_HOOKS, "_pre_fusion_custom_pass", "_post_fusion_custom_pass"]
    flags = ["pattern_matcher", "freezing", "use_fast_math", "cpp.enable_unsafe_math_opt_flag"]
    return inductor_config.patch(dict.fromkeys(hooks) | dict.fromkeys(flags, False))


@contextlib.contextmanager
def rounding_at_casts(wanted: bool) -> Iterator[None]:
    """Have generated code round at each cast to half precision, where Inductor would stay in float32.

    Inductor's setting for this also rounds after every half-precision op, which costs time, so that part is left out.
    """
    if not wanted:
        yield
        return
    from torch._inductor.codegen.cpp import CppKernel
    from torch._inductor.fx_passes.joint_graph import pointless_convert

    thread, marks_all = threading.get_ident(), inductor_config.emulate_precision_casts

    def mark_casts(mark: Callable[..., None], op: object, *args: object) -> None:
        if marks_all or op is torch.ops.aten._to_copy.default:
            mark(op, *args)

    with (
        inductor_config.patch(emulate_precision_casts=True),
        hooked(proxy_tensor._maybe_record_pointwise_barrier, mark_casts, thread),
        # In torch 2.11 these two drop a cast in spite of the setting.
        hooked(pointless_convert, lambda *_, **__: None, thread),
        hooked(CppKernel.cache_dtype_convert, lambda *_: None, thread),
    ):
        yield


def eager_random_numbers() -> AbstractContextManager[object]:
    return inductor_config.patch(fallback_random=True)


def compile_graph(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Compile for exactly these shapes and strides, and for inputs that share no memory."""
    mode = graphs.new_fake_mode()
    return compile_for_fakes(gm, [graphs.fake_like(x, mode) if isinstance(x, torch.Tensor) else x for x in inputs])


def compile_for_fakes(gm: fx.GraphModule, fakes: Sequence[Any]) -> Callable[..., Any]:
    """Compile for these fake inputs, without AOTAutograd's wrappers where it can: the caller has its own already.

    So the result does not count writes in an input's version, and a view of an input is not marked as one.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    bare: list[Callable[[list[object]], Any]] = []
    results = gm.graph.output_node().args[0]
    count = len(results) if isinstance(results, tuple | list) else None

    def inner_compile(aten: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        is_same_call = count is not None and origin.passes_all_through(aten.graph, len(fakes), count)
        compiled = compile_fx_inner(aten, *args, **kwargs)
        bare.extend([compiled] if is_same_call else [])
        return compiled

    # Without a tracing context and its shape environment, Inductor would skip its disk cache. On a hit in
    # AOTAutograd's own cache, `inner_compile` would not be called.
    uncached = functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)
    with torch.no_grad(), tracing(TracingContext(detect_fake_mode(fakes) or graphs.new_fake_mode())), uncached:
        wrapped = compile_fx(gm, fakes, inner_compile=inner_compile)
    assert callable(wrapped), "only ahead-of-time compiles give anything else"
    if len(bare) != 1:
        return wrapped
    return lambda *args: wrapped(*args) if torch.is_grad_enabled() else bare[0](list(args))


def collecting_code(sources: list[str]) -> AbstractContextManager[None]:
    """Append to `sources` the code that Inductor generates for this thread meanwhile, or takes from its caches."""

    def collect(inner: Callable[..., None], graph: "CompiledFxGraph", *args: object, **kwargs: object) -> None:
        inner(graph, *args, **kwargs)
        sources.append(graph.source_code)

    compiled = "torch._inductor.output_code:CompiledFxGraph.post_compile"
    return watching({"the generated code": lambda watch: watch.hook(compiled, collect)}, {}, threading.get_ident())


def kernels_in(module: str) -> str:
    """The kernels in a module that Inductor wrote, without the Python that calls them."""
    return "\n\n".join(kernel_source(found[0]) for found in _QUOTED_SOURCE.finditer(module))


def kernel_source(definition: str) -> str:
    """A kernel without the call that compiles it, and for Triton without the imports and the launcher's settings."""
    quoted = _QUOTED_SOURCE.search(definition)
    source = textwrap.dedent(quoted[1] if quoted else definition)
    function = _TRITON_FUNCTION.search(source)
    return _CACHE_PATH.sub("", source[function.start() :] if function else source).strip("\n")


def pass_environment(mode: graphs.FakeTensorMode | None) -> AbstractContextManager[object]:
    """What Inductor's helpers, such as `Match.replace_by_example`, expect around a pass."""
    return V.set_fake_mode(mode) if mode else contextlib.nullcontext()


def freezing_handlers() -> list[str]:
    """The names of the handlers that run only with `freezing`. Without it they are not even registered."""
    names = []
    for module in ("freezing_patterns", "binary_folding", "mkldnn_fusion", "quantization"):
        source = Path(inductor_config.__file__).with_name("fx_passes").joinpath(f"{module}.py").read_text("utf-8")
        for node in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)):
            decorators = map(ast.unparse, node.decorator_list)
            if any(text.startswith(("register_freezing_", "register_binary_folding_")) for text in decorators):
                names.append(node.name)
    return names


def runs_only_with_freezing(patterns: object) -> bool:
    from torch._inductor.fx_passes import freezing_patterns

    return patterns in (*freezing_patterns.pass_patterns, freezing_patterns.binary_folding_pass)


def decompose_auto_functionalized(graph: fx.Graph) -> None:
    from torch._inductor.fx_passes.post_grad import decompose_auto_functionalized as decompose

    decompose(graph)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The kernel that Inductor itself uses for linear layers on a CPU, when their weights are frozen."""
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def is_lowering(target: object) -> bool:
    """Whether a node builds Inductor's IR, and so cannot run on tensors."""
    return bool(getattr(target, "_inductor_lowering_function", False))


def setting(name: str) -> object:
    return getattr(inductor_config, name)
