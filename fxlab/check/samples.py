"""Running a site on real and made-up values, and telling whether something else computes the same."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed
from torch import fx

from fxlab.check.edges import NORMAL, REAL, Trial, trials
from fxlab.check.judge import copies_of
from fxlab.check.pair import Computation, Disagreement, Pair, is_integer
from fxlab.graph import ops
from fxlab.graph._torch import graphs, shapes
from fxlab.graph._torch.origin import Origin, input_position
from fxlab.graph._torch.shapes import size_hint
from fxlab.graph.fused_ops import reference_of
from fxlab.graph.nodes import ancestors_of, is_before_autograd, is_pure
from fxlab.graph.region import Region, Values, evaluate

FindReal = Callable[[Sequence[fx.Node]], Values]  # the values that these had in a call of the model, or none
Restrict = Callable[[fx.Node, torch.Tensor], torch.Tensor]  # made-up values, kept to those that an input can have

_SHRUNK_SIZE = 16
_FOR_UNDEFINED_VALUES = {"nan_to_num", "isnan", "isinf", "isfinite", "isneginf", "isposinf"}
_MOST_ELEMENTS = 2**26  # in all that leads up to them


class CannotRun(Exception):
    """The site cannot be run on made-up values, or they decide nothing. The message says why."""


class Samples:
    """Seeded inputs for a region, with the strides and dtypes that it has in the graph.

    A region that writes more than `shrink_to` elements runs with its largest sizes made smaller, where its ops allow.
    Custom ops read indices and run on a GPU only if `runs_custom_ops`: a bad address there would end the process.
    """

    takes_gradients = True  # where the graph is still to be differentiated

    def __init__(
        self,
        region: Region,
        most_elements: float,
        shrink_to: int | None = None,
        runs_custom_ops: bool = False,
        find_real: FindReal = lambda nodes: {},
        restrict: Restrict | None = None,
    ) -> None:
        self._region, self._runs_custom_ops, self._restrict = region, runs_custom_ops, restrict
        # Real values take a run of the graph, and most comparisons end before they are needed.
        self._find_real = functools.cache(lambda: find_real(region.inputs))
        self._real = self._find_real() if restrict else {}
        values = map(self._like, (*region.inputs, *region.nodes))
        self._tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self._shrunk: list[int] = []
        while shrink_to and self.elements() > shrink_to and (size := self._size_to_shrink()):
            self._shrunk.append(size)
        if self.elements() > most_elements:
            raise CannotRun("its tensors are too large to make up values for")
        if any(node.op == "call_module" for node in region.nodes):
            raise CannotRun("it calls a module, which may change the module's state")
        gpus = [tensor.device for tensor in self._tensors if tensor.is_cuda and runs_custom_ops]
        self._device = gpus[0] if gpus and torch.cuda.is_available() else torch.device("cpu")
        self.require_runnable(op for node in region.nodes for op in ops.called_by(node))
        self._highest_index = 4
        try:
            self._results = self._own_results()
        except CannotRun:  # the integers may be indices
            self._highest_index = 0
            self._results = self._own_results()

    def require_runnable(self, targets: Iterable[object]) -> None:
        for target in filter(ops.is_custom, targets):
            name = ops.stem(target)
            if ops.is_collective(target) or (torch.distributed.is_available() and torch.distributed.is_initialized()):
                raise CannotRun(f"{name} may wait for other ranks")
            indexed = any(tensor.dtype in (torch.int32, torch.int64) for tensor in self._tensors)
            if not self._runs_custom_ops and (indexed or not all(tensor.is_cpu for tensor in self._tensors)):
                raise CannotRun(f"{name} is a custom op, which made-up indices or a GPU make unsafe to run")

    def size(self, size: int | torch.SymInt) -> int:
        """What a size of the graph is in the samples. Multiples of a shrunk size shrink too, so that views hold."""
        number = size_hint(size)
        for large in self._shrunk:
            if number > 0 and number % large == 0:
                number = number // large * _SHRUNK_SIZE
        return number

    def elements(self) -> int:
        return sum(math.prod(map(self.size, tensor.shape)) for tensor in self._tensors)

    def _size_to_shrink(self) -> int | None:
        largest = max(self._tensors, key=lambda tensor: math.prod(map(self.size, tensor.shape)))
        # A number such as the n of `sum / n` would no longer fit.
        numbers = {arg for node in self._region.nodes for arg in node.args if type(arg) in (int, float) and arg}
        sizes = [size for size in map(self.size, largest.shape) if size > 4 * _SHRUNK_SIZE]
        return max((size for size in sizes if not {size, 1 / size} & numbers), default=None)

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run a node at the samples' sizes, and on their device."""
        if self._shrunk and ops.stem(node.target) in ops.RESHAPES:
            args = [[self.size(n) for n in arg] if isinstance(arg, list | tuple) else arg for arg in args]
        if "device" in kwargs and self._device.type == "cpu":
            kwargs = {**kwargs, "device": self._device}
        return evaluate(node, args, kwargs)

    def expected(self) -> Sequence[Any]:
        """The site's own results, on the values that `run` uses."""
        return self._results

    def run(self, computation: Computation) -> Sequence[Any]:
        with self._isolated():
            return computation(self._inputs(NORMAL))

    def disagreement(
        self,
        other: Computation,
        reference: Computation | None = None,
        *,
        only_real: bool = False,
        has_rounded_constants: bool = False,
    ) -> Disagreement | None:
        """The first trial in which `other` does not give the site's first results, or else those of `reference`.

        On ordinary values, the errors of `other` pass through. Where the trials decide nothing, it raises `CannotRun`.
        """
        with self._isolated():
            first = self._inputs(REAL if only_real else NORMAL)
            leaves = self._differentiated() if self.takes_gradients else []
            pair = Pair(reference or self._site, other, first, leaves, has_rounded_constants)
            for trial in [REAL] if only_real else self._trials(pair):
                if found := pair.disagreement(trial, self._inputs(trial)):
                    return found
        if pair.doubt:
            raise CannotRun(pair.doubt)
        return None

    def _trials(self, pair: Pair) -> Iterator[Trial]:
        yield NORMAL
        self._real = self._find_real()
        if self._real and not self._restrict:  # with that, the caller has begun with them
            yield REAL
        inputs = [like for like in map(self._like, self._region.inputs) if isinstance(like, torch.Tensor)]
        elements = max((math.prod(map(self.size, like.shape)) for like in inputs), default=1)
        has_integers = any(is_integer(like) for like in inputs) and pair.takes_any_integer(self._device)
        with_nan = not _FOR_UNDEFINED_VALUES.isdisjoint(ops.stem(op) for op in pair.ops)
        yield from trials(pair.literals, elements, len(self._region.inputs), has_integers, with_nan)

    def _differentiated(self) -> list[fx.Node]:
        """The inputs whose gradients matter. In an ATen graph that is all floats, if autograd is still to come."""
        floats = {
            n: v for n in self._region.inputs if isinstance(v := self._like(n), torch.Tensor) and v.is_floating_point()
        }
        if is_before_autograd(self._region.outputs[0].graph):
            return [node for node, like in floats.items() if like.itemsize > 1]
        in_training = any(
            getattr(node.meta.get("example_value"), "requires_grad", False) for node in self._region.outputs
        )
        return [node for node in floats if in_training and graphs.value_of(node).requires_grad]

    def _site(self, values: Values) -> Sequence[Any]:
        return self._region.compute(self._region.outputs, values, self.call)

    def _own_results(self) -> Sequence[Any]:
        try:
            return self.run(self._site)
        except Exception as error:
            raise CannotRun(f"on made-up values it raises {type(error).__name__}") from error

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        gpus = [self._device] if self._device.type == "cuda" else []
        with graphs.real_tensors(), torch.random.fork_rng(gpus), warnings.catch_warnings(action="ignore"):
            yield

    def _like(self, node: fx.Node) -> object:
        return self._real[node] if node in self._real else graphs.value_of(node)

    def _inputs(self, trial: Trial) -> Values:
        generator = torch.Generator().manual_seed(trial.seed)
        if trial is REAL and not self._shrunk:
            return graphs.pytree.tree_map_only(torch.Tensor, lambda real: real.to(self._device), self._real)
        return {node: self._input(node, at, trial, generator) for at, node in enumerate(self._region.inputs)}

    def _input(self, node: fx.Node, position: int, trial: Trial, generator: torch.Generator) -> object:
        like = self._like(node)
        if isinstance(like, int | torch.SymInt) and not isinstance(like, bool):
            return self.size(like)
        if not isinstance(like, torch.Tensor) or like.layout != torch.strided:
            if isinstance(like, bool | float) or node in self._real:
                return like
            raise CannotRun("it reads something that is neither a size nor a dense tensor")
        shape, strides = [self.size(size) for size in like.shape], [size_hint(stride) for stride in like.stride()]
        if node in self._real and (trial is REAL or (is_integer(like) and not trial.integers)):
            return copies_of(like[tuple(map(slice, shape))].to(self._device))
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        stored = [shape[dim] if strides[dim] else min(shape[dim], 1) for dim in order]
        if like.dtype == torch.bool:
            data = torch.rand(stored, generator=generator) < 0.7
        elif not is_integer(like):
            data = trial.floats(position, stored, like.dtype, generator)
        elif trial.integers:
            data = trial.ints(position, stored, like.dtype, generator)
        else:
            data = torch.randint(min(self._highest_index, 1), self._highest_index + 1, stored, generator=generator)
        data = data.to(self._device, like.dtype).permute([order.index(dim) for dim in range(len(shape))])
        return self._restrict(node, data.expand(shape)) if self._restrict else data.expand(shape)


def real_values(origin: Origin, nodes: Sequence[fx.Node]) -> Values:
    """Empty if the model has let go of an input, or if getting there takes long or has effects."""
    needed = ancestors_of(nodes)
    calls = [node for node in needed if node.op.startswith("call")]
    tensors = [value for value in map(graphs.value_of, needed) if isinstance(value, torch.Tensor)]
    if not all(map(is_pure, calls)) or sum(shapes.size_hint(tensor.numel()) for tensor in tensors) > _MOST_ELEMENTS:
        return {}
    values = {node: _given(origin, node) for node in needed.difference(calls)}
    if any(value is None for value in values.values()):
        return {}

    def call(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        reference = reference_of(node.target)  # which spares generating a kernel
        return reference(*args, **kwargs) if reference else evaluate(node, args, kwargs)

    try:
        with graphs.real_tensors():
            return dict(zip(nodes, Region.of(calls).compute(nodes, values, call), strict=True))
    except (RuntimeError, IndexError):  # the inputs have been overwritten since
        return {}


def _given(origin: Origin, node: fx.Node) -> object:
    like = graphs.value_of(node)
    if isinstance(like, torch.SymInt):
        return shapes.size_hint(like)
    position = input_position(node) if "desc" in node.meta else origin.positions.get(node.name)
    example = origin.examples.get(position) if position is not None else None
    value = graphs.attribute_of(node) if node.op == "get_attr" else example() if example else None
    if not isinstance(value, torch.Tensor) or type(value) not in graphs.PLAIN or not isinstance(like, torch.Tensor):
        return None
    fits = (value.dtype, list(value.shape)) == (like.dtype, list(map(shapes.size_hint, like.shape)))
    return value.detach() if fits and not value.is_meta else None
