"""Fused ops. One PyTorch reference gives an op its meaning, its fake kernel, its gradient and its real kernel."""

import contextlib
import functools
import inspect
import operator
import timeit
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab.errors import RunError, brief, warn
from fxlab.graph._torch import dynamo, graphs, inductor, profiler
from fxlab.graph._torch.hooks import unobserved

_MOST_STATIC_SHAPES = 3
_TIMED_RUNS = 4

# `detach` under a name that no pattern looks through, and that `clean_up` leaves alone.
torch.library.define("fxlab_autograd::stop_gradient", "(Tensor(a) x) -> Tensor(a)")
torch.library.impl("fxlab_autograd::stop_gradient", "CompositeImplicitAutograd", torch.Tensor.detach)
stop_gradient = torch.ops.fxlab_autograd.stop_gradient.default

Backward = Callable[..., Sequence[torch.Tensor]]  # (*result_grads, *inputs, wanted) -> the wanted gradients


class _Compiled(NamedTuple):
    run: Callable[..., Any]
    sources: list[str]


class Kernel:
    """Has Inductor generate one kernel from the reference (C++ or Triton) at the first call with each layout."""

    def __init__(self, reference: Callable[..., Any], mutates: Sequence[str] = (), keeps_casts: bool = False) -> None:
        self.reference, self.keeps_casts = reference, keeps_casts
        self._written = [list(inspect.signature(reference).parameters).index(name) for name in mutates]
        self._by_layout: dict[Hashable, _Compiled] = {}
        self._shapes_seen: Counter[Hashable] = Counter()
        self._any_shape: dict[Hashable, _Compiled] = {}

    def __call__(self, *args: object) -> Any:
        if self._written and self._writes_what_it_reads(args):
            return self.reference(*args)  # a generated kernel takes its arguments to lie apart
        return self.compiled_for(args).run(*args)

    def _writes_what_it_reads(self, args: Sequence[object]) -> bool:
        storages = [graphs.storage_key(arg) if isinstance(arg, torch.Tensor) else None for arg in args]
        return any(storages.count(storages[index]) > 1 for index in self._written)

    def direct_call(self, op: graphs.OpOverload) -> Callable[..., object]:
        """For one node of a captured graph: `op`, without the way through the dispatcher once it has a kernel.

        On small tensors that way takes several times as long as the kernel. A node's dtypes and devices are fixed.
        """
        known, name = dict[Hashable, Callable[..., object]](), op.name()

        def call(*args: object) -> object:
            if graphs.needs_dispatcher() or (self._written and self._writes_what_it_reads(args)):
                return op(*args)
            layouts = [(arg.shape, arg.stride()) if isinstance(arg, torch.Tensor) else repr(arg) for arg in args]
            if run := known.get(key := (_ambient_settings(), *layouts)):
                return profiler.call_as_op(name, run, args)
            result = op(*args)
            if all(map(_is_plain, args)) and (compiled := self._by_layout.get(_layout_key(args))):
                known[key] = compiled.run
            return result

        call.__name__ = call.__qualname__ = self.reference.__name__
        return call

    def compiled_for(self, args: Sequence[object]) -> _Compiled:
        key = _layout_key(args)
        if known := self._by_layout.get(key):
            return known
        device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
        if missing := inductor.missing_compiler(device):
            warn(f"Fused ops run as their unfused references, as {missing}.")
            return _Compiled(dynamo.outside_custom_op()(self.reference), [])
        # A model that is called with ever new lengths must not compile for each of them.
        family = tuple(map(_family_key, args))
        self._shapes_seen[family] += 1
        if self._shapes_seen[family] > _MOST_STATIC_SHAPES:
            if family not in self._any_shape:
                self._any_shape[family] = self._for_any_shape()
            return self._any_shape[family]
        self._by_layout[key] = self._for_layout(args)
        return self._by_layout[key]

    def _for_layout(self, args: Sequence[object]) -> _Compiled:
        mode, sources = graphs.new_fake_mode(), list[str]()
        fakes = {index: graphs.fake_like(arg, mode) for index, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
        places = list(fakes)
        literals = [None if index in fakes else arg for index, arg in enumerate(args)]  # keeps no tensor alive

        def on_tensors(*tensors: torch.Tensor) -> list[torch.Tensor]:
            given = dict(zip(places, tensors, strict=True))
            return graphs.pytree.tree_leaves(self.reference(*(given.get(at, arg) for at, arg in enumerate(literals))))

        with graphs.real_tensors(), _generating(sources, self.keeps_casts):
            with mode:
                gm = make_fx(on_tensors)(*fakes.values())
            try:
                compiled = inductor.compile_graph(gm, list(fakes.values()))
            except Exception as error:
                problem = f"Inductor cannot generate the kernel of {self.reference.__name__}"
                raise RunError(f"{problem}: {brief(error)}. Switch that pattern off.") from error

        def run(*args: object) -> object:
            results = compiled(*[args[index] for index in places])
            return results[0] if len(results) == 1 else tuple(results)

        return _Compiled(run, sources)

    def _for_any_shape(self) -> _Compiled:
        """Dynamo's own guards keep apart whatever this kernel depends on."""
        sources: list[str] = []

        def backend(gm: fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., object]:
            with _generating(sources, self.keeps_casts):
                return dynamo.lookup_backend("inductor")(gm, inputs)

        return _Compiled(compiled_inside_op(self.reference, backend, dynamic=True), sources)


def compiled_inside_op(function: Callable[..., object], backend: dynamo.Backend, dynamic: bool) -> Callable[..., Any]:
    """`torch.compile` for the kernel of a custom op, which neither autograd nor a recording may see."""
    compiled = dynamo.PrivateCompile(function, backend, dynamic)

    def run(*args: object) -> object:
        with unobserved(), compiled.settings(), dynamo.outside_custom_op():
            return compiled.function(*(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args))

    return run


@contextlib.contextmanager
def _generating(sources: list[str], keeps_casts: bool) -> Iterator[None]:
    """A kernel serves every later lab, so nothing that the user has hooked into Inductor may get into it."""
    casts = inductor.rounding_at_casts(keeps_casts)
    with unobserved(), inductor.collecting_code(sources), inductor.stock_passes(), casts, dynamo.outside_custom_op():
        yield


def _ambient_settings() -> Hashable:
    return torch.get_num_threads(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()


def _layout_key(args: Sequence[object]) -> Hashable:
    """Offsets are no part of it: Inductor's code checks the alignment of its inputs where that matters."""
    return _ambient_settings(), *map(graphs.argument_key, args)


def _is_plain(arg: object) -> bool:
    """Whether the dispatcher would hand it to the kernel as it is."""
    return not isinstance(arg, torch.Tensor) or (type(arg) in graphs.PLAIN and not arg.is_neg())


def _family_key(arg: object) -> Hashable:
    """Equal for the arguments of calls that differ only in their leading sizes and their strides."""
    return (arg.dim(), arg.shape[-1:], arg.dtype, arg.device) if isinstance(arg, torch.Tensor) else repr(arg)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """What fused kernels compute in: float32 at least."""
    return torch.promote_types(dtype, torch.float32)


def wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(working_dtype(x.dtype))


def least_seconds(kernels: Sequence[Callable[..., object]], args: Sequence[object]) -> list[float]:
    """Each kernel's best time of a few runs in turns."""
    runs = [functools.partial(kernel, *args) for kernel in kernels]
    rounds = [[timeit.timeit(run, number=1) for run in runs] for _ in range(_TIMED_RUNS)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def fused_op(
    name: str,
    *,
    mutates: tuple[str, ...] = (),
    native: Callable[..., Any] | None = None,
    keeps_casts: bool = False,
    schema: str = "",
) -> Callable[[Callable[..., Any]], graphs.OpOverload]:
    """Define `torch.ops.fxlab.<name>` from its reference, a function in plain PyTorch.

    `native` is torch's own single kernel for it, if there is one. Otherwise Inductor generates the kernel, which
    stays in float32 at a cast to half precision unless it `keeps_casts`.
    """

    def define(reference: Callable[..., Any]) -> graphs.OpOverload:
        reference.__name__ = name  # for messages, and for graphs in which it is inlined
        run = native or Kernel(reference, mutates, keeps_casts)
        signature = schema or torch.library.infer_schema(reference, mutates_args=mutates)
        overload = define_op(f"fxlab::{name}", signature, run, reference, mutates)
        vars(overload).update(fxlab_reference=reference, fxlab_kernel=None if native else run)
        if not mutates:
            _define_gradient(overload, reference)
        return overload

    return define


def define_op(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., object], mutates: tuple[str, ...] = ()
) -> graphs.OpOverload:
    custom = torch.library.custom_op(name, _ignoring_autocast(run), mutates_args=mutates, schema=schema)
    custom.register_fake(_ignoring_autocast(fake))
    return operator.attrgetter(name.replace("::", "."))(torch.ops).default


def _backward_of(reference: Callable[..., object], results: int) -> Backward:
    """A reference's backward function. It computes the inner values again, so only the op's inputs are saved."""

    def backward(*args: object) -> list[torch.Tensor]:
        grads, inputs, wanted = args[:results], args[results:-1], args[-1]
        assert isinstance(wanted, list)
        places = [index for index, is_wanted in enumerate(wanted) if is_wanted]

        def of_wanted(*tensors: object) -> object:
            return reference(*[tensors[places.index(at)] if at in places else arg for at, arg in enumerate(inputs)])

        return list(torch.func.vjp(of_wanted, *[inputs[at] for at in places])[1](grads[0] if results == 1 else grads))

    return backward


def _empty_gradients(*args: object) -> list[torch.Tensor]:
    """A backward op's fake kernel. Each gradient is laid out as its input is."""
    *values, wanted = args
    assert isinstance(wanted, list)
    pairs = zip(values[-len(wanted) :], wanted, strict=True)
    return [torch.empty_like(value) for value, is_wanted in pairs if is_wanted and isinstance(value, torch.Tensor)]


class _Saved(Protocol):
    """Autograd's context, as these ops use it."""

    literals: list[object]
    saved_tensors: tuple[torch.Tensor | None, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None: ...


def _define_gradient(op: graphs.OpOverload, reference: Callable[..., Any]) -> None:
    """An op with a generated kernel gets a backward op with one too."""
    schema, forward = graphs.schema_of(op), kernel_of(op)
    assert schema
    formula = _backward_of(reference, len(schema.returns))
    plain = _ignoring_autocast(formula)  # is made of ops that have gradients, and so serves `create_graph=True`
    fused = _define_backward_op(f"{reference.__name__}_backward", schema, formula, forward) if forward else plain

    def save_inputs(ctx: _Saved, inputs: Sequence[object], output: object) -> None:
        ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in inputs))
        ctx.literals = [None if isinstance(value, torch.Tensor) else value for value in inputs]

    def backward(ctx: _Saved, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = [ctx.literals[at] if saved is None else saved for at, saved in enumerate(ctx.saved_tensors)]
        wanted = list(ctx.needs_input_grad)
        found = iter((plain if torch.is_grad_enabled() else fused)(*grads, *inputs, wanted))
        return tuple(next(found) if is_wanted else None for is_wanted in wanted)

    torch.library.register_autograd(op, backward, setup_context=save_inputs)


def _define_backward_op(name: str, schema: torch.FunctionSchema, formula: Backward, forward: Kernel) -> Backward:
    def reference(*args: object) -> list[torch.Tensor]:  # with the strides that the fake kernel promises
        return [empty.copy_(grad) for empty, grad in zip(_empty_gradients(*args), formula(*args), strict=True)]

    def run(*args: object) -> list[torch.Tensor]:
        # A sum hands one gradient to both operands, and no result may share memory with another, or with an input.
        results, apart = kernel(*args), []
        taken = {graphs.storage_key(arg) for arg in args if isinstance(arg, torch.Tensor)}
        for result in [results] if isinstance(results, torch.Tensor) else results:
            apart.append(result.clone() if graphs.storage_key(result) in taken else result)
            taken.add(graphs.storage_key(result))
        return apart

    reference.__name__ = reference.__qualname__ = name
    kernel = Kernel(reference, keeps_casts=forward.keeps_casts)
    grads = [f"Tensor grad_{index}" for index in range(len(schema.returns))]
    inputs = [f"{argument.real_type} {argument.name}" for argument in schema.arguments]
    signature = f"({', '.join([*grads, *inputs])}, bool[] wanted) -> Tensor[]".replace("Optional[Tensor]", "Tensor?")
    op = define_op(f"fxlab_autograd::{name}", signature, run, _empty_gradients)
    vars(op).update(fxlab_reference=reference, fxlab_kernel=kernel)
    return op


def _ignoring_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """A fused op gives the dtype that its fake result had, whatever is switched on when it runs."""

    def run(*args: object) -> object:
        with graphs.without_autocast():
            return function(*args)

    return run


def reference_of(target: object) -> Callable[..., Any] | None:
    """The plain PyTorch that a fused op stands for, or None for any other op."""
    if target is stop_gradient:
        return torch.detach
    return vars(target).get("fxlab_reference") if isinstance(target, graphs.OpOverload) else None


def kernel_of(target: object) -> Kernel | None:
    """None also for a fused op that runs a kernel of torch's own."""
    return vars(target).get("fxlab_kernel") if isinstance(target, graphs.OpOverload) else None


def inline_references(graph: fx.Graph, keep: Callable[[fx.Node], bool] = lambda node: False) -> None:
    """Have fused ops call their references, so that whoever traces the graph next sees through them."""
    for node in graph.nodes:
        if (reference := reference_of(node.target)) and not keep(node):
            graphs.retarget(node, node.op, reference)


def call_kernels_directly(graph: fx.Graph) -> None:
    """For a graph that only runs from now on. A backward op stays as it is, as it does more than call its kernel."""
    for node in graph.nodes:
        op = node.target
        if isinstance(op, graphs.OpOverload) and op.namespace == "fxlab" and (kernel := kernel_of(op)):
            graphs.retarget(node, node.op, op if node.kwargs else kernel.direct_call(op))
