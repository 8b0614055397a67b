"""Capturing a program's kernels once per input shape, and replaying them with one launch.

A replay repeats the kernels with the addresses and scalars that they had. No Python runs, and no op on the CPU.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlab.errors import RunError, UsageError, brief
from fxlab.graph import nodes
from fxlab.graph._torch import graphs, libraries
from fxlab.graph.nodes import aten, tensors_of, val
from fxlab.targets.base import Build, Program, warn_and_note
from fxlab.trace.records import Snapshot

_COPIES = (aten._to_copy.default, aten.copy.default, aten.copy_.default)
_WARM_UP_RUNS = 3
_MOST_SHAPES = 16  # sets of input shapes that get a capture, for one graph
_MOST_CAPTURES = 128  # in all, since layers that share a graph need one for each layer's weights
_MOST_NUMBERS = 4  # sets of Python numbers that get a capture, for one set of shapes
_MOST_ADDRESSES = 4  # the same for the places of the inputs that are written to

_Numbers = tuple[tuple[int, str], ...]  # the position and the text of each Python number in a call


def with_cuda_graphs(program: Program, graph: fx.Graph, build: Build, weights: Collection[int]) -> Program:
    """`program` was built from `graph`, and `weights` are the positions of the inputs that stay where they are.

    What stands in a capture's way is read off the nodes, since a capture that fails names none.
    """
    label, snapshot, device = build.label, build.snapshot, _only_gpu(graph, build)
    if node := next(filter(_waits_for_gpu, graph.nodes), None):
        raise RunError(
            f"{label} cannot be captured, as {_named(node, snapshot)} makes the CPU wait for a value on "
            "the GPU. Move that out of the model, or leave cuda_graphs out."
        )
    if obstacle := _work_on_cpu(graph, snapshot):
        warn_and_note(program.notes, f"{label} runs without a CUDA graph, as {obstacle}")
        return program
    replayer = CudaGraphs(program, graph, build, weights, device)
    return replace(program, run=replayer, cuda_graphs=[replayer])


def _only_gpu(graph: fx.Graph, build: Build) -> torch.device:
    """The GPU that the whole graph is on."""
    gpus = {tensor.device for tensor in tensors_of(*graph.nodes) if tensor.is_cuda}
    # A 0-d tensor on the CPU is a number: that is how Dynamo passes a Python float that changes.
    inputs = [node for node in graph.find_nodes(op="placeholder") if nodes.is_tensor(node) and node.users]
    if stray := [node for node in inputs if not val(node).is_cuda and (val(node).dim() or not gpus)]:
        place = f"{build.snapshot.by_name[stray[0].name].model_name or stray[0].name} is on {val(stray[0]).device}"
    elif len(gpus) != 1:
        place = f"{build.label} uses {', '.join(sorted(map(str, gpus))) or 'none'}"
    else:
        return gpus.pop()
    raise UsageError(f"cuda_graphs=True needs all inputs on one GPU, and {place}. Move them there.")


def _work_on_cpu(graph: fx.Graph, snapshot: Snapshot) -> str:
    """What a replay would leave out. Arithmetic on constants is no matter, since its result stays the same."""
    for node in graph.nodes:
        if node.op != "call_function" or snapshot.by_name[node.name].kind in ("assert", "scalar"):
            continue
        results, sources = tensors_of(node), tensors_of(*node.all_input_nodes)
        on_gpu = any(tensor.is_cuda for tensor in (*results, *sources))
        if not on_gpu and not nodes.is_pure(node):
            problem = "runs on the CPU, and a replay would not run it again"
        # Ops other than copies take a 0-d tensor as a number, at their launch.
        elif on_gpu and any(tensor.is_cpu and (tensor.dim() or node.target in _COPIES) for tensor in sources):
            problem = "copies a tensor from the CPU, which a capture cannot hold"
        else:
            continue
        return f"{_named(node, snapshot)} {problem}. Make that tensor with device='cuda'."
    return ""


def _waits_for_gpu(node: fx.Node) -> bool:
    sources = tensors_of(*node.all_input_nodes)
    if not isinstance(node.target, graphs.OpOverload) or not any(tensor.is_cuda for tensor in sources):
        return False
    if node.target in _COPIES:
        return bool(val(node).is_cpu)
    if node.target is aten.index.Tensor:  # its tag is for masks
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_of(*nodes.list_arg(node, 1)))
    if nodes.arguments(node).get("output_size") is not None:
        return False
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(node.target.tags)


def _named(node: fx.Node, snapshot: Snapshot) -> str:
    record = snapshot.by_name[node.name]
    return f"{record.label} ({record.where})" if record.where else record.label


@contextlib.contextmanager
def in_turn(stream: torch.cuda.Stream) -> Iterator[None]:
    """What the block puts on `stream` runs after the current stream's work so far, and before its later work.

    The second wait also keeps torch's allocator from reusing that work's inputs before it is done.
    """
    caller = torch.cuda.current_stream()
    stream.wait_stream(caller)
    try:
        yield
    finally:
        caller.wait_stream(stream)


class CudaCapture(NamedTuple):
    """One CUDA graph. It keeps none of the user's tensors alive."""

    graph: torch.cuda.CUDAGraph
    inputs: dict[int, torch.Tensor]  # by position: the graph's own copies of the inputs that it does not use in place
    outputs: list[object]  # a view of an input is here as a function of the inputs

    def replay(self, args: Sequence[Any], written: Collection[int]) -> list[object]:
        for position, own in self.inputs.items():
            graphs.without_repeats(own).copy_(graphs.without_repeats(args[position]))
        self.graph.replay()
        for position in self.inputs.keys() & written:
            args[position].copy_(self.inputs[position])
        # The pool's next replay overwrites the graph's outputs. Those that share memory share one copy of it.
        sharers = Counter(graphs.storage_key(output) for output in self.outputs if isinstance(output, torch.Tensor))
        copies: dict[int, torch.UntypedStorage] = {}

        def fresh(output: object) -> object:
            if callable(output):
                return output(args)
            if not isinstance(output, torch.Tensor):
                return output
            key = graphs.storage_key(output)
            if sharers[key] == 1:  # it may be a small view of something large
                return _copy(output)
            if key not in copies:
                copies[key] = output.untyped_storage().clone()
            return output.new_empty(0).set_(copies[key], output.storage_offset(), output.shape, output.stride())

        return list(map(fresh, self.outputs))


class CudaGraphs:
    """Weights, and inputs that `run` writes to such as a KV cache, are used in place. Other inputs are copied in.

    The captures share one memory pool. That is safe because calls take turns, and each copies its outputs out.
    """

    def __init__(
        self, program: Program, graph: fx.Graph, build: Build, weights: Collection[int], device: torch.device
    ) -> None:
        self._run, self._notes, self._label, self._device = program.run, program.notes, build.label, device
        inputs, bases = graph.find_nodes(op="placeholder"), nodes.written_bases(graph)
        self._names = [build.snapshot.by_name[node.name].model_name or node.name for node in inputs]
        self._written = frozenset(position for position, node in enumerate(inputs) if node in bases)
        self._weights = frozenset(weights) - self._written
        self._captures: dict[tuple[Hashable, _Numbers, Hashable], CudaCapture] = {}  # by layout, numbers and addresses
        self._shapes: set[Hashable] = set()
        self._stream = torch.cuda.Stream(device)  # for all captures, as a pool reuses memory only within a stream
        self._sharing: torch.cuda.CUDAGraph | None = None  # the graph whose pool the next capture uses
        self._turn, self._last_caller = threading.Lock(), torch.cuda.current_stream(device)
        self.replays = 0

    def held_bytes(self) -> int:
        """The memory that stays reserved between calls: the pool, and the captures' copies of the inputs."""
        pools = {tuple(capture.graph.pool()) for capture in self._captures.values()}
        segments = [segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) in pools]
        copies = [own.untyped_storage() for capture in self._captures.values() for own in capture.inputs.values()]
        return int(sum(segment["total_size"] for segment in segments) + sum(copy.nbytes() for copy in copies))

    def __call__(self, *args: object) -> Sequence[object]:
        with self._turn:
            if (caller := torch.cuda.current_stream(self._device)) != self._last_caller:
                caller.wait_stream(self._last_caller)
                self._last_caller = caller
            return self._call(args)

    def _call(self, args: Sequence[object]) -> Sequence[object]:
        tensors = {at: arg for at, arg in enumerate(args) if isinstance(arg, torch.Tensor) and arg.is_cuda}
        shapes = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors.values())
        layout = shapes, tuple(tensor.data_ptr() for at, tensor in tensors.items() if at in self._weights)
        numbers = tuple((at, _number_text(arg)) for at, arg in enumerate(args) if at not in tensors)
        addresses = tuple(tensors[at].data_ptr() for at in self._written)
        capture = self._captures.get((layout, numbers, addresses)) or self._captures.get((layout, numbers, None))
        if capture is None:
            if reason := self._why_no_capture(shapes, layout, numbers):
                warn_and_note(self._notes, f"{self._label} runs without a CUDA graph at new values, as {reason}")
                return self._run(*args)
            # An input that is somewhere else at each call is copied in and out, or each call would capture again.
            stays = sum(key[:2] == (layout, numbers) for key in self._captures) < _MOST_ADDRESSES
            in_place = self._weights | self._written if stays else self._weights
            with torch.inference_mode(False), torch.no_grad():  # calls in any mode will write to these
                own = {at: _copy(tensor) for at, tensor in tensors.items() if at not in in_place}
            capture = self._capture(args, own)
            self._captures[layout, numbers, addresses if stays else None] = capture
            self._shapes.add(shapes)
        self.replays += 1
        return capture.replay(args, self._written)

    def _why_no_capture(self, shapes: Hashable, layout: Hashable, numbers: _Numbers) -> str:
        if shapes not in self._shapes and len(self._shapes) >= _MOST_SHAPES:
            return f"its inputs took more than {_MOST_SHAPES} shapes, and each needs a capture. Pad them to fewer."
        if len(self._captures) >= _MOST_CAPTURES:
            return f"it has {_MOST_CAPTURES} captures already. Use fewer shapes, and keep the weights where they are."
        seen = {its_numbers for its_layout, its_numbers, _ in self._captures if its_layout == layout}
        if numbers in seen or len(seen) < _MOST_NUMBERS:
            return ""
        changing = [self._names[at] for at, text in numbers if any((at, text) not in other for other in seen)]
        return (
            f"{' and '.join(changing)} took more than {_MOST_NUMBERS} values, and each needs a capture of its own. "
            "Pass a number that changes as a tensor on the GPU."
        )

    def _capture(self, args: Sequence[Any], own: dict[int, torch.Tensor]) -> CudaCapture:
        inputs = [own.get(position, arg) for position, arg in enumerate(args)]
        graph, pool = torch.cuda.CUDAGraph(), self._sharing.pool() if self._sharing else None
        self._sharing = None  # a capture that fails can leave its pool unfit for another
        # A capture that fails does not restore the caller's stream by itself.
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.current_stream(self._device)):
            self._warm_up(inputs)
            capturing = torch.cuda.graph(graph, pool, stream=self._stream, capture_error_mode="thread_local")
            try:
                # The warm-up's workspace lies outside the pool, where stock's CUDA graphs free it under our replays.
                with libraries.own_workspaces(), capturing:
                    outputs = self._run(*inputs)
            except RuntimeError as error:
                cause = brief(error.__context__ or error)  # a spoilt capture raises again as it ends
                raise RunError(f"This graph cannot be captured ({cause}). Leave cuda_graphs out.") from error
        self._sharing = graph
        return CudaCapture(graph, own, [_as_view_of(inputs, output) for output in outputs])

    def _warm_up(self, inputs: Sequence[Any]) -> None:
        """Kernels are compiled and tuned on their first runs, which a capture does not allow."""
        scratch = [_copy(value) if position in self._written else value for position, value in enumerate(inputs)]
        with in_turn(self._stream), torch.cuda.stream(self._stream), torch.random.fork_rng([self._device]):
            for _ in range(_WARM_UP_RUNS):
                self._run(*scratch)


def _number_text(value: object) -> str:
    """As text, NaN equals itself and -0.0 differs from 0.0. A CPU tensor that has dims is an unused input."""
    if isinstance(value, torch.Tensor):
        return "" if value.dim() else repr(value.item())
    return repr(value)


def _as_view_of(inputs: Sequence[Any], output: object) -> object:
    """An output that shares memory with an input becomes a function, which gives that view of a call's own input."""
    storages = [graphs.storage_key(value) if isinstance(value, torch.Tensor) else None for value in inputs]
    if not isinstance(output, torch.Tensor) or graphs.storage_key(output) not in storages:
        return output
    at = storages.index(graphs.storage_key(output))
    shape, stride, offset = output.shape, output.stride(), output.storage_offset() - inputs[at].storage_offset()
    return lambda args: args[at].as_strided(shape, stride, args[at].storage_offset() + offset)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = graphs.layout_of(tensor).empty()
    graphs.without_repeats(copy).copy_(graphs.without_repeats(tensor))
    return copy
