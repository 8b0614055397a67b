"""Writing the functions of a repaired pattern: the site as its search function, its replacement, and its guard."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import fx

from fxlab.check.pair import Computation
from fxlab.check.samples import Samples
from fxlab.errors import attempt
from fxlab.explain.aligner import is_call
from fxlab.explain.edits import traced_on
from fxlab.explain.phrases import called
from fxlab.explain.search import repairs_search
from fxlab.explain.tree import Variant
from fxlab.explain.wiring import Conversion, Wire, Wiring, as_list, converted, inverse_between
from fxlab.graph import ops
from fxlab.graph._torch import graphs
from fxlab.graph.nodes import ancestors_of, is_number, is_tensor, tensor_of
from fxlab.graph.source import Function, fresh_name, function_from_graph, function_from_text, graph_of_function
from fxlab.patterns import from_nodes
from fxlab.patterns.code import PASSES_ON
from fxlab.patterns.from_nodes import FreeNumber, GraphWriter, Style, Use, WrittenPattern
from fxlab.patterns.generated import GeneratedKernel

_PLACEHOLDERS = (0.3719, 0.5813, 0.7927)  # by which the matcher tells free numbers from the pattern's own
_MOST_FREED = 3
_TWICE = "It computes {} twice, as that has other users. A replacement that also returned it would save this."
_MARKED = """\
def replace_and_mark({0}):
    with torch.fx.traceback.preserve_node_meta(), torch.fx.traceback.annotate({{'made_by': {1!r}}}):
        return replace({0})
"""


@dataclass(frozen=True)
class Draft:
    """One way to write the repaired pattern. Its wiring has given the site's results on sample values."""

    variant: Variant
    wiring: Wiring  # of the user's replacement, or of that with its literals made parameters
    name: str
    frees_numbers: bool = True  # else the pattern has the site's own
    marks_its_ops: bool = False  # so that the guard can keep it from matching its own result

    @cached_property
    def numbers(self) -> dict[str, FreeNumber]:
        """The site's numbers that become parameters. One that is converted gets a new name: 1 / scale is no scale."""
        free = {name: wire for name, wire in self.wiring.wires.items() if wire.holders and self.frees_numbers}
        taken = {name for name, wire in self.wiring.wires.items() if not (wire.holders and wire.conversions)}
        chosen = list(free.items())[: len(_PLACEHOLDERS)]
        return {fresh_name("number", taken) if w.conversions else n: FreeNumber(w.value, w.holders) for n, w in chosen}

    @cached_property
    def names(self) -> dict[fx.Node, str]:
        wanted: dict[fx.Node, str] = {}
        for name, wire in self.wiring.wires.items():
            if isinstance(wire.value, fx.Node):
                wanted.setdefault(wire.value, name)
        return from_nodes.parameter_names(self.wiring.region, wanted, [*self.wiring.wires, *self.numbers])

    @property
    def passes_tensors_on(self) -> bool:
        """Whether the user's replacement gets the pattern's tensors as they are, under the names that it knows."""
        tensors = {name: wire for name, wire in self.wiring.wires.items() if not wire.holders}
        return set(tensors) == set(self.names.values()) and not any(wire.conversions for wire in tensors.values())

    def search(self, style: Style) -> tuple[Function, bool]:
        name = repairs_search(self.variant.identity.name)
        return from_nodes.search_function(name, self.wiring.region, self.names, self.numbers, style)

    @cached_property
    def computation(self) -> Function:
        """What the replacement computes."""
        region, wiring = self.wiring.region, self.wiring
        writer = GraphWriter(region, self.names, self.numbers)
        free = {(number.value, number.holders): writer.numbers[name] for name, number in self.numbers.items()}
        wires = {
            name: wire._replace(value=free.get((wire.value, wire.holders), wire.value)) if wire.holders else wire
            for name, wire in wiring.wires.items()
        }
        is_as_is = not wiring.conversions and len(wiring.after) == len(region.outputs)
        if is_as_is and self.passes_tensors_on and list(wires) == [*self.names.values(), *self.numbers]:
            return wiring.function
        results = replace(wiring, wires=wires).written(writer)
        # The inner values that have outside users are computed as before.
        results += region.compute(region.outputs[len(results) :], writer.values, writer.call)
        return writer.function("replace", results)

    def guard(self, proven: list[list[torch.Tensor]], facts: list[str], own: Function | None) -> Function | None:
        """`facts` names the attributes in which the inputs must be like those of a proven site."""
        inverted = [wire.holders for wire in self.wiring.wires.values() if Conversion("reciprocal") in wire.conversions]
        refusals = [
            f"match.kwargs.get({name!r}) == 0" for name, free in self.numbers.items() if free.holders in inverted
        ]
        if self.marks_its_ops:
            refusals.append(f"any(n.meta.get('custom', {{}}).get('made_by') == {self.name!r} for n in match.nodes)")
        lines = [f"    if {refusal}:\n        return False" for refusal in refusals]
        return from_nodes.guard_from(lines + from_nodes.layout_guard(list(self.names.values()), proven, facts), own)

    def pattern(self, search: Function, guard: Function | None, use: Use) -> WrittenPattern:
        """A generated kernel is generated anew, and then also returns the values that have other users."""
        replacement = GeneratedKernel(self.computation) if self.variant.generated_kernel else self.computation
        if self.marks_its_ops:
            text = _MARKED.format(", ".join([*self.names.values(), *self.numbers]), self.name)
            inner, replacement = replacement, function_from_text("replace_and_mark", text, {"replace": replacement})
            vars(replacement)[PASSES_ON] = inner
        examples, scalars = list(map(tensor_of, self.names)), dict(zip(self.numbers, _PLACEHOLDERS, strict=False))
        pattern = WrittenPattern(search, replacement, examples, name=self.name, guard=guard, scalars=scalars)
        region = self.wiring.region
        twice = ancestors_of(region.outputs[len(self.wiring.after) :]).intersection(region.nodes)
        if twice and not self.variant.generated_kernel:
            names = dict.fromkeys(called(node) for node in sorted(twice) if not ops.is_view_or_cast(node.target))
            pattern.note = _TWICE.format(", ".join(names) or "a value")
        return pattern.written_for(use)

    def holds_for_other_numbers(self, samples: Samples) -> bool:
        """The site's number may be the only one for which the two functions agree."""
        others = [number.value * 1.5 + 0.25 for number in self.numbers.values() if is_number(number.value)]

        def with_others(function: Function) -> Computation:
            return lambda values: as_list(function(*(values[node] for node in self.names), *others))

        with attempt(f"running {self.name} on other numbers than the site's"):
            search, _ = self.search("exact")
            return not samples.disagreement(with_others(self.computation), with_others(search))
        return False


def with_literals_free(variant: Variant, wiring: Wiring) -> Iterator[Wiring]:
    """Guesses at a replacement with a parameter where the site's number differs. Sample values must confirm one."""
    gm = traced_on(variant, wiring.wires)
    pairs = _differing(_numbers(gm.graph.nodes), wiring, variant) if gm else []
    if not 0 < len(pairs) <= _MOST_FREED:
        return
    taken = set(wiring.wires)
    names = [fresh_name("eps" if 0 < abs(old) < 1e-3 else "number", taken) for old, _ in pairs]
    wires = wiring.wires | {name: wire for name, (_, wire) in zip(names, pairs, strict=True)}
    forms: list[tuple[Conversion, ...]] = [(), (Conversion("reciprocal"),)]
    if len({abs(old) for old, _ in pairs}) == len(pairs):  # a clamp's two limits are not forms of one number
        forms.append((Conversion("negative"),))
    # The replacement may have the same number for another purpose too, so after all places each is tried alone.
    for only in (None, 0, 1, 2):
        with attempt(f"tracing the replacement of {variant.identity.name} symbolically"):
            graph = graph_of_function(wiring.function, list(wiring.wires))
            if all(_free(graph, old, name, only, forms) for (old, _), name in zip(pairs, names, strict=True)):
                yield replace(wiring, function=function_from_graph("fused", graph), wires=wires)


def _numbers(nodes: Iterable[fx.Node]) -> list[tuple[fx.Node, float]]:
    """The literals that are operands, and not dims or sizes."""
    found = []
    for node in filter(is_call, nodes):
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        takes_operands = is_pointwise or any(map(ops.is_custom, ops.called_by(node)))
        for value in (*node.args, *node.kwargs.values()):
            if is_number(value) and (takes_operands or isinstance(value, float)):
                found.append((node, value))
    return found


def _differing(wanted: list[tuple[fx.Node, float]], wiring: Wiring, variant: Variant) -> list[tuple[float, Wire]]:
    """Each number that only the pattern has, with what the site has in its place."""
    wired = [wire.value for wire in wiring.wires.values()]
    free = {(holder, wire.value) for wire in wiring.wires.values() for holder in wire.holders}
    wanted = [(node, value) for node, value in wanted if value not in variant.scalars.values()]
    found = []
    for node, value in _numbers(wiring.region.nodes):
        if same := [(n, old) for n, old in wanted if _is_form_of(old, value, inverse_between(n.target, node.target))]:
            wanted.remove(min(same, key=lambda pair: pair[0].target is not node.target))
        elif (node, value) not in free:
            found.append(Wire(value, holders=(node,)))
    found += [Wire(node) for node in wiring.region.inputs if is_tensor(node) and node not in wired]
    if len(wanted) > len(found):  # `x * x` has no place for the 2 of `x ** 2`
        holders = [holder for wire in found for holder in wire.holders]
        wanted = [
            (node, old) for node, old in wanted if any(ops.stem(node.target) == ops.stem(h.target) for h in holders)
        ]
    if len(found) != len(wanted):
        return []
    pairs = []
    for (node, old), wire in zip(wanted, found, strict=True):
        inverse = inverse_between(node.target, wire.holders[0].target) if wire.holders else ()
        pairs.append((old, wire._replace(conversions=inverse)))
    return pairs


def _is_form_of(wanted: float, number: float, conversions: tuple[Conversion, ...]) -> bool:
    return math.isclose(wanted, converted(number, conversions) if number else 0, rel_tol=1e-9)


def _free(graph: fx.Graph, old: float, name: str, only: int | None, forms: list[tuple[Conversion, ...]]) -> int:
    """Put a new last parameter where the graph has `old` in one of these forms. Returns how often."""
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        parameter = fx.Proxy(graph.placeholder(name), fx.proxy.GraphAppendingTracer(graph))
    seen = freed = 0

    def visit(value: object) -> object:
        nonlocal seen, freed
        conversions = next((form for form in forms if is_number(value) and _is_form_of(value, old, form)), None)
        if conversions is None:
            return value
        seen += 1
        if only not in (None, seen - 1):
            return value
        freed += 1
        return converted(parameter, conversions).node

    for node in list(filter(is_call, graph.nodes)):
        with graph.inserting_before(node):
            node.args, node.kwargs = graphs.pytree.tree_map(visit, (node.args, dict(node.kwargs)))
    return freed
