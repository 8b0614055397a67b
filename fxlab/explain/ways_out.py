"""The ways out of a boundary, as edits. One is advised only if it saves a kernel, tried on the two kernels' ops."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import fx

from fxlab.check.samples import CannotRun, Samples
from fxlab.errors import attempt
from fxlab.explain.probe import aside
from fxlab.graph import ops
from fxlab.graph._torch import config, graphs, origin, shapes
from fxlab.graph._torch.scheduler.experiments import count_kernels
from fxlab.graph._torch.scheduler.obstacles import Obstacle
from fxlab.graph.nodes import ancestors_of, arguments, aten, is_alias, is_tensor, node_arg, reachable, tensor_of
from fxlab.graph.region import Evaluate, Region, evaluate

_MOST_ELEMENTS = 2**24
_FACTORS = (2, 4, 16, 256)  # by which a limit is raised


class WayOut(NamedTuple):
    """`advice` names its `node` as {op} or {value}. `call` runs each node, and the values then have to be compared."""

    advice: str
    node: fx.Node | None = None
    call: Evaluate = evaluate
    inputs: Mapping[fx.Node, torch.Tensor] = {}
    settings: Mapping[str, object] = {}


@dataclass
class Trial:
    """`value` is the node at which the two kernels meet. `settings` are Inductor's, as the compile had them."""

    obstacle: Obstacle
    first: list[fx.Node]
    second: list[fx.Node]
    value: fx.Node
    settings: Mapping[str, object]

    @cached_property
    def _region(self) -> Region:
        members = [*self.first, *self.second]
        between = ancestors_of(self.second) & set(reachable(self.first, lambda node: node.users))
        read = reachable(members, lambda node: filter(is_alias, node.all_input_nodes))
        nodes = {*members, *between, *read}
        return Region.of(nodes, [node for node in sorted(nodes) if not node.users])

    def first_that_works(self, known: dict[object, tuple[int, str]]) -> tuple[WayOut, str] | None:
        """With a sentence on what it gave. `known` keeps the outcomes, as layers repeat their boundaries."""
        with aside(), attempt("trying the ways out of a boundary"):
            ways, nodes = list(self._ways()), (*self._region.inputs, *self._region.nodes)
            layouts = [graphs.layout_of(tensor_of(node)) for node in filter(is_tensor, nodes)]
            calls = [(n.target, fx.map_arg((n.args, n.kwargs), nodes.index)) for n in self._region.nodes]
            key = repr((self.obstacle.way_out, len(ways), layouts, calls, [*map(nodes.index, self._region.outputs)]))
            gains = ((index, gain) for index, way in enumerate(ways) if (gain := self._gain(way)))
            index, gain = known[key] = known.get(key) or next(gains, (0, ""))
            return (ways[index], gain) if gain else None
        return None

    def _gain(self, way: WayOut) -> str:
        region = self._region
        with attempt(f"following the advice {way.advice}"):
            if (after := self._count(way)) >= self._before:
                return ""
            gain = f"Tried on these ops alone, that makes {after} kernel{'s' * (after != 1)} of {self._before}"
            if way.call in (evaluate, _without_writing):
                return f"{gain}."
            try:
                samples = Samples(region, _MOST_ELEMENTS)
                differs = samples.disagreement(lambda values: region.compute(region.outputs, values, way.call))
            except CannotRun as reason:
                return f"{gain}. The values were not compared, as {reason}."
            return "" if differs else f"{gain}, with the same values."
        return ""

    @cached_property
    def _before(self) -> int:
        return self._count(WayOut(""))

    def _count(self, way: WayOut) -> int:
        settings = {**config.undoing_changes(), **self.settings, **dict.fromkeys(config.GRAPH_HOOKS), "freezing": False}
        return kernels_of(self._region, way.call, way.inputs, **(settings | dict(way.settings)))

    def _ways(self) -> Iterator[WayOut]:
        setting, figure = self.obstacle.setting, self.obstacle.figure
        match self.obstacle.way_out:
            case "raise" | "lower":
                for number in [figure * factor for factor in _FACTORS] if self.obstacle.way_out == "raise" else [1]:
                    yield WayOut(f"Set `torch._inductor.config.{setting} = {number}`.", settings={setting: number})
            case "new tensor":
                advice = "Write the result to a new tensor, and leave {value} as it is."
                yield WayOut(advice, self.value, _without_writing)
            case "layout":
                yield from self._other_layouts()
            case "blocks":
                advice = "Keep the blocks as a dimension of their own until after {op}, and flatten afterwards."
                chain = [node for node in self.second if _is_pointwise(node)]
                chain = [node for node in chain if _shape(node) == _shape(chain[-1])]
                shape = _shape(chain[-1])
                call = _piecewise(chain, None, lambda x: [x.reshape(-1, figure)], lambda only: only[0].reshape(shape))
                yield WayOut(advice, chain[-1], call)
            case "parts":
                cat = next(node for node in self._region.nodes if node.target is aten.cat.default)
                chain = [node for node in self.second if _is_pointwise(node) and _shape(node) == _shape(cat)]
                dim = arguments(cat)["dim"]
                sizes = [_shape(part)[dim] for part in arguments(cat)["tensors"]]
                call = _piecewise(chain, cat, lambda x: x.split(sizes, dim), partial(torch.cat, dim=dim))
                yield WayOut("Compute each part up to {op}, and concatenate last.", chain[-1], call)
            case "index first":
                index = next(node for node in self.second if node.target is aten.index.Tensor)
                yield WayOut("Index the inputs of {op}, and compute afterwards.", self.value, self._indexed(index))

    def _other_layouts(self) -> Iterator[WayOut]:
        """For an input that the user passes and only these ops read. Inductor lays out all else as it likes."""
        inputs = [node for node in self._region.inputs if origin.input_position(node) is not None]
        is_backward = any(map(origin.is_tangent, self.value.graph.find_nodes(op="placeholder")))
        for node in (n for n in inputs if is_tensor(n) and n.users.keys() <= {*self._region.nodes} and not is_backward):
            shape = _shape(node)
            for last in range(len(shape) - 1):
                order = [*(dim for dim in range(len(shape)) if dim != last), last]
                strides = torch.empty_permuted(shape, order, device="meta").stride()
                like = tensor_of(node).new_empty_strided(shape, strides)
                advice = f"Pass {{value}} to the compiled code with the strides {list(strides)}."
                yield WayOut(advice, node, inputs={node: like})

    def _indexed(self, index: fx.Node) -> Evaluate:
        """The rows that `index` picks, computed from those rows of each input."""
        rows = Region.of(ancestors_of([node_arg(index)]).intersection(self._region.nodes))
        inputs: dict[fx.Node, torch.Tensor] = {}

        def call(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
            inputs.update(_operands(node, args))
            if node is not index:
                return evaluate(node, args, kwargs)
            picked = {n: evaluate(index, (inputs[n], args[1]), {}) for n in rows.inputs if _shape(n)[:1] == length}
            return rows.compute([node_arg(index)], {n: inputs[n] for n in rows.inputs} | picked)[0]

        length = _shape(node_arg(index))[:1]
        return call


def kernels_of(region: Region, call: Evaluate, inputs: Mapping[fx.Node, torch.Tensor], **settings: object) -> int:
    """How many kernels Inductor makes of these ops alone. `inputs` has other layouts for some of the region's."""
    tensors = {node: inputs.get(node, tensor_of(node)) for node in region.inputs if is_tensor(node)}
    sizes = {node: shapes.size_hint(graphs.value_of(node)) for node in region.inputs if node not in tensors}

    def run(*values: torch.Tensor) -> object:
        return region.compute(region.outputs, sizes | dict(zip(tensors, values, strict=True)), call)

    return count_kernels(run, tensors.values(), **settings)


def _shape(node: fx.Node) -> list[int]:
    return [shapes.size_hint(size) for size in tensor_of(node).shape]


def _is_pointwise(node: fx.Node) -> bool:
    is_arithmetic = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not ops.is_view_or_cast(node.target)
    return is_arithmetic or ops.stem(node.target) in ops.CASTS


def _operands(node: fx.Node, args: Sequence[object]) -> dict[fx.Node, torch.Tensor]:
    pairs = zip(node.args, args, strict=True)
    return {used: value for used, value in pairs if isinstance(used, fx.Node) and isinstance(value, torch.Tensor)}


def _without_writing(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    return args[1] if node.target is aten.copy_.default else evaluate(node, args, kwargs)


def _piecewise(
    chain: list[fx.Node],
    cat: fx.Node | None,
    split: Callable[[torch.Tensor], Sequence[torch.Tensor]],
    join: Callable[[list[torch.Tensor]], torch.Tensor],
) -> Evaluate:
    """Run a chain of pointwise nodes on the pieces of their operands. Those of a `cat` are what it joins."""
    pieces: dict[fx.Node, list[torch.Tensor]] = {}

    def call(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if node is cat:
            pieces[node] = graphs.pytree.tree_leaves(args[0])
        if node not in chain:
            return evaluate(node, args, kwargs)
        own = {used: pieces.get(used) or split(x.expand(_shape(node))) for used, x in _operands(node, args).items()}
        each = (dict(zip(own, operands, strict=True)) for operands in zip(*own.values(), strict=True))
        pieces[node] = [evaluate(node, fx.map_arg(node.args, operands.__getitem__), kwargs) for operands in each]
        return join(pieces[node])

    return call
