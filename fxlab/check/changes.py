"""The places at which a pass changed a graph, each as two small computations that should agree."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxlab.check.pair import Disagreement, is_integer
from fxlab.check.samples import Samples
from fxlab.graph import ops
from fxlab.graph._torch import graphs
from fxlab.graph.nodes import ancestors_of, reachable
from fxlab.graph.region import Region, Values
from fxlab.trace.records import Rewrite, by_name
from fxlab.trace.sites import renamed

_MOST_NODES = 64
_MOST_ELEMENTS = 2**22  # a larger site is compared on its real values only
_BOUNDED = frozenset({"tanh", "sigmoid", "softmax", "clamp", "clamp_min", "clamp_max", "hardtanh", "sin", "cos", "erf"})


@dataclass(frozen=True)
class Change:
    """One value, as the graph computed it before and as it does after. Both regions read the inputs of `old`."""

    old: Region
    new: Region
    counterparts: Mapping[fx.Node, fx.Node]  # for each input of `new` that is no new constant, that of `old`
    has_free_inputs: bool  # False if one may be computed from another, so that only real values fit together

    @property
    def signature(self) -> str:
        """Equal for the same change in another layer."""
        numbers = {node: at for side in (self.old, self.new) for at, node in enumerate((*side.inputs, *side.nodes))}
        calls = [(n.target, fx.map_arg((n.args, n.kwargs), numbers.get)) for n in (*self.old.nodes, *self.new.nodes)]
        values = [graphs.value_of(node) for node in self.old.inputs]
        return repr((calls, [graphs.argument_key(value) for value in values], len(self.old.nodes)))

    def new_inputs(self, values: Values) -> Values:
        known = self.counterparts
        return {node: values[known[node]] if node in known else graphs.attribute_of(node) for node in self.new.inputs}

    def disagreement(self, real: Values) -> Disagreement | None:
        """`real` has the values that the inputs of `old` had in a call of the model."""
        samples = Samples(self.old, math.inf, runs_custom_ops=True, find_real=lambda _: real, restrict=_Reachable(real))

        def changed(values: Values) -> Sequence[Any]:
            return self.new.compute(self.new.outputs, self.new_inputs(values), samples.call)

        has_constants = any(node not in self.counterparts for node in self.new.inputs)
        on_real = samples.disagreement(changed, only_real=True, has_rounded_constants=has_constants)
        if on_real or not self.takes_made_up_values(real):
            return on_real
        return samples.disagreement(changed)

    def takes_made_up_values(self, real: Values) -> bool:
        """A folded constant holds a weight's real values, so with one the weight cannot change."""
        values = [*real.values(), *map(graphs.value_of, self.old.nodes)]
        elements = sum(x.untyped_storage().nbytes() // x.itemsize for x in values if isinstance(x, torch.Tensor))
        return self.has_free_inputs and self.counterparts.keys() >= set(self.new.inputs) and elements <= _MOST_ELEMENTS


def counterparts_in(before: fx.Graph, after: fx.Graph, rewrites: Sequence[Rewrite] = ()) -> dict[fx.Node, fx.Node]:
    """For nodes of `after`: a node that stays is its own, and a new one has the node whose place it took in a user.

    Where one site feeds the next, as along a residual stream, that user is gone too, and only the `rewrites` tell.
    """
    old = {node.name: node for node in before.nodes}
    found = {node: old[node.name] for node in after.nodes if node.name in old and not _is_another(node, old[node.name])}
    for user, was in list(found.items()):
        for used, replaced in _operand_pairs(user, was) or ():
            if used.op != "get_attr" and used.name not in old and _is_same_kind(used, replaced):
                found.setdefault(used, replaced)
    originals = _originals(rewrites)
    for node in (node for node in after.nodes if node.op.startswith("call") and node.name in originals):
        if (original := old.get(originals[node.name])) and _is_same_kind(node, original):
            found.setdefault(node, original)
    return found


def _originals(rewrites: Sequence[Rewrite]) -> dict[str, str]:
    """By name, the node that each result of a replacement stands for, from before the first of the rewrites."""
    originals: dict[str, str] = {}
    for rewrite in rewrites:
        before, added = by_name(rewrite.before), by_name(rewrite.added)
        for user in (node for node in rewrite.after if node.name in before):
            was = before[user.name]
            replaced = {new: old for new, old in zip(user.inputs, was.inputs, strict=False) if new in added}
            if renamed(user, replaced | {user.name: user.name}).computes_as(was):  # nothing else about it changed
                originals |= {new: originals.get(old, old) for new, old in replaced.items()}
    return originals


def changes_between(before: fx.Graph, after: fx.Graph, rewrites: Sequence[Rewrite] = ()) -> Iterator[Change]:
    """In the order of `after`. Both graphs are sorted."""
    known, names = counterparts_in(before, after, rewrites), {node.name for node in after.nodes}
    pairs: dict[tuple[fx.Node, fx.Node], None] = {}
    for node in (node for node in after.nodes if node in known):
        was = known[node]
        operands = _operand_pairs(node, was) if was.name == node.name else None
        others = [(used, replaced) for used, replaced in operands or () if known.get(used) is not replaced]
        # An operand that gave way to an older node, as in removing a no-op. A swap of two operands is no such thing.
        gave_way = all(old.name not in names and _is_same_kind(new, old) for new, old in others)
        is_changed_call = node.op.startswith("call") and (operands is None or not gave_way)
        pairs |= dict.fromkeys([(node, was)] if is_changed_call else others)
    for new, old in pairs:
        if change := _change(new, old, known):
            yield change


def _change(new: fx.Node, old: fx.Node, known: Mapping[fx.Node, fx.Node]) -> Change | None:
    """Each side reaches back to the nodes that both graphs have, and further where one of those feeds another."""
    shared = set(known.values())
    news = _behind(new, set(known), always=known.get(new) is old)
    only_wraps = any(known.get(node) is old for node in _inputs(news, new))  # as a cast that was put in does
    olds = _behind(old, shared, always=not only_wraps)
    while True:
        old_inputs, new_inputs = _inputs(olds, old), _inputs(news, new)
        mapped = {known[node] for node in new_inputs if node in known}
        inputs, lone = old_inputs | mapped, old_inputs ^ mapped
        both_have_lone = bool(lone & mapped) and bool(lone & old_inputs)
        calls = [node for node in lone if node.op.startswith("call")]
        tied = [node for node in calls if both_have_lone or inputs & ancestors_of(node.all_input_nodes)]
        if not tied or len(olds) + len(news) > _MOST_NODES:
            break
        last, size = max(tied), len(olds) + len(news)
        if last in old_inputs:
            olds |= _behind(last, shared, always=True)
        for node in (node for node in new_inputs if known.get(node) is last):
            news |= _behind(node, set(known), always=True)
        if len(olds) + len(news) == size:  # an input has taken the place of a call
            break
    if any(node not in known and node.op != "get_attr" for node in new_inputs):
        return None
    before = Region(tuple(sorted(olds)), tuple(sorted(inputs)), (old,))
    after = Region(tuple(sorted(news)), tuple(sorted(new_inputs)), (new,))
    return Change(before, after, {node: known[node] for node in new_inputs if node in known}, not tied)


def _behind(root: fx.Node, border: set[fx.Node], always: bool) -> set[fx.Node]:
    """The calls that lead to `root` from the `border`. With `always`, the root is one also if it is on the border."""
    start = [root] if always or root not in border else []
    found = reachable(start, lambda node: set(node.all_input_nodes) - border)
    return {node for node in found if node.op.startswith("call")}


def _inputs(nodes: set[fx.Node], root: fx.Node) -> set[fx.Node]:
    return {root, *(used for node in nodes for used in node.all_input_nodes)} - nodes


def _operand_pairs(node: fx.Node, was: fx.Node) -> list[tuple[fx.Node, fx.Node]] | None:
    """Place by place, if the two calls differ in nothing but the nodes that they read."""
    operands: tuple[list[fx.Node], list[fx.Node]] = ([], [])
    forms = [repr(fx.map_arg((n.args, n.kwargs), read.append)) for n, read in zip((node, was), operands, strict=True)]
    is_same_call = node.target == was.target and forms[0] == forms[1] and len(operands[0]) == len(operands[1])
    return list(zip(*operands, strict=True)) if is_same_call else None


def _is_another(node: fx.Node, was: fx.Node) -> bool:
    """Whether a name that both graphs have now stands for another constant, or for a value of another dtype."""
    if node.op == "get_attr":
        return graphs.attribute_of(node) is not graphs.attribute_of(was)
    dtypes = [[arg for arg in (*n.args, *n.kwargs.values()) if isinstance(arg, torch.dtype)] for n in (node, was)]
    return all(dtypes) and dtypes[0] != dtypes[1]


def _is_same_kind(new: fx.Node, old: fx.Node) -> bool:
    """A hand-written pass seldom says what its nodes give."""
    ours, theirs = graphs.value_of(new), graphs.value_of(old)
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        return (str(ours.shape), ours.dtype) == (str(theirs.shape), theirs.dtype)
    return ours is None and isinstance(theirs, torch.Tensor)


class _Reachable:
    """Keeps made-up values to those that the model could produce there, as far as its real ones tell."""

    def __init__(self, real: Values) -> None:
        self._real = real
        self._is_constant = {node: all(n.op != "placeholder" for n in ancestors_of([node])) for node in real}

    def __call__(self, node: fx.Node, values: torch.Tensor) -> torch.Tensor:
        real, source = self._real[node], node
        while source.op.startswith("call") and ops.is_view_or_cast(source.target) and source.all_input_nodes:
            source = source.all_input_nodes[0]
        if source.op == "placeholder" or not real.numel() or real.is_complex():
            return values
        numbers = real.double()
        low, high = float(numbers.min()), float(numbers.max())
        is_mask = bool(((numbers == low) | (numbers == high)).all()) and (real.numel() > 2 or real.dtype == torch.bool)
        if self._is_constant[node] or is_mask:
            return real
        if is_integer(real) or ops.stem(source.target) in _BOUNDED:
            return values.double().clamp(low, high).to(values.dtype)
        return values.double().abs().to(values.dtype) if low >= 0 else values
