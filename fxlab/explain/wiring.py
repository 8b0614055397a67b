"""Whether a pattern computes what a site does, which is a miss's `keeps_values`.

A wiring is one way to call the pattern's function on the site's values. The alignment suggests wirings, and sample
values decide.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import fx

from fxlab.check.samples import CannotRun, Samples
from fxlab.errors import log
from fxlab.explain.aligner import NOTHING, Fit, is_call
from fxlab.explain.alignment import AGREEING, Alignment
from fxlab.explain.search import Candidate
from fxlab.explain.tree import Constant, Op, Variant, Wildcard
from fxlab.graph import ops
from fxlab.graph._torch import graphs, shapes
from fxlab.graph.nodes import is_before_autograd, is_number, is_tensor, only_user, permutation, tensor_of
from fxlab.graph.region import Evaluate, Region, Values, evaluate
from fxlab.graph.source import Function
from fxlab.patterns.from_nodes import GraphWriter

_MOST_NODES_REWIRED = 14  # in a larger site the alignment is trusted
_MOST_ORDERS = 24
_MOST_GROWTH = 5  # in ops behind the site's inputs

ConversionKind = Literal["reciprocal", "negative", "flatten", "unflatten", "reshape", "permute", "to", "contiguous"]
Size = Callable[[int], int]  # from a size in the graph to that size where the function runs
_MOST_ELEMENTS = 2**25
_SHRINK_TO = 2**21


class Conversion(NamedTuple):
    """What a value goes through on its way into or out of the pattern's function."""

    kind: ConversionKind
    argument: Any = None  # sizes, dims or a dtype; for `unflatten`, the input whose leading sizes come back


def converted(value: Any, conversions: Iterable[Conversion], values: Values | None = None, size: Size = int) -> Any:
    """`value` is a number, a tensor or an FX proxy. `values` has the region's inputs in the same form."""
    for kind, argument in conversions:
        match kind:
            case "reciprocal":
                value = 1 / value
            case "negative":
                value = -value
            case "flatten":
                value = value.flatten(0, -2)
            case "unflatten":
                value = value.unflatten(0, (values or {})[argument].shape[:-1])
            case "reshape":
                value = value.reshape([size(n) for n in argument])
            case "contiguous":
                value = value.contiguous()
            case "permute" | "to":
                value = getattr(value, kind)(argument)
    return value


def inverse_between(wanted: object, found: object) -> tuple[Conversion, ...]:
    """What to do to a number, so that one op does with it what the other does: `/ 4` is `* 0.25`."""
    stems = {ops.stem(wanted), ops.stem(found)}
    if stems == {"mul", "div"}:
        return (Conversion("reciprocal"),)
    return (Conversion("negative"),) if stems == {"add", "sub"} else ()


def inverse_at(fit: Fit) -> tuple[Conversion, ...]:
    is_other_op = fit.kind == "different" and not fit.value.kwargs
    return inverse_between(fit.op.target, fit.value.target) if fit.op and is_other_op else ()


class Wire(NamedTuple):
    """What one parameter of the pattern's function is given."""

    value: Any  # a node or a literal
    conversions: tuple[Conversion, ...] = ()
    holders: tuple[fx.Node, ...] = ()  # for a number: the nodes that have it among their arguments


@dataclass(frozen=True)
class Wiring:
    """One way to call `function` in place of a region."""

    function: Function
    region: Region
    wires: dict[str, Wire]
    after: tuple[tuple[Conversion, ...], ...] = ()  # for each result
    follows_alignment: bool = True
    returns_tuple: bool = False  # known once it has run, like the last of the conversions in `after`

    @property
    def conversions(self) -> set[ConversionKind]:
        return {step.kind for steps in (*(w.conversions for w in self.wires.values()), *self.after) for step in steps}

    def arguments(self, values: Values, call: Evaluate = evaluate, size: Size = int) -> Iterator[object]:
        for wire in self.wires.values():
            value = fx.map_arg(wire.value, lambda node: self.region.compute([node], values, call)[0])
            yield converted(value, wire.conversions, values, size)

    def results(self, returned: object, values: Values, size: Size) -> list[object]:
        pairs = itertools.zip_longest(as_list(returned), self.after, fillvalue=())
        return [converted(result, conversions, values, size) for result, conversions in pairs]

    def written(self, writer: GraphWriter) -> list[object]:
        """Its results in a graph that calls the function by its name."""
        call = writer.apply(self.function, *self.arguments(writer.values, writer.call, shapes.size_hint))
        returned = [call[index] for index in range(len(self.after))] if self.returns_tuple else call
        return self.results(returned, writer.values, shapes.size_hint)

    def call(self, values: Values, call: Evaluate = evaluate, size: Size = int) -> list[object]:
        return self.results(self.function(*self.arguments(values, call, size)), values, size)


def as_list(returned: object) -> list[object]:
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def aligned_wires(site: Alignment, parameters: dict[str, object]) -> dict[str, Wire]:
    """`parameters` gives the key of each one's wildcard. A wire has NOTHING where the site lacks the operand."""
    wires = dict.fromkeys(parameters, Wire(NOTHING))
    for name, key in parameters.items():
        if key in site.bound:
            wires[name] = Wire(site.bound[key].value)
        for fit in site.fits if is_number(wires[name].value) else ():
            bound = (child.tree for child in fit.children if child.kind in ("wildcard", "again"))
            if fit.op and is_call(fit.value) and any(isinstance(t, Wildcard) and t.key == key for t in bound):
                conversions = inverse_at(fit) if wires[name].value else ()
                wires[name] = Wire(wires[name].value, conversions, (*wires[name].holders, fit.value))
    return wires


def wires_of(variant: Variant, site: Alignment) -> dict[str, Wire]:
    return aligned_wires(site, {name: name for name in variant.parameters})


def wirings(function: Function, site: Alignment, wires: dict[str, Wire], outputs: int) -> Iterator[Wiring]:
    """The likeliest first. The function stands for the first `outputs` outputs of the site."""
    results = [fit.value for fit in site.outputs[:outputs]]
    if not all(map(is_call, results)):
        return
    nodes = _site_nodes(site, outputs)
    findings = [fit for fit in site.findings if fit.kind == "extra" and fit.value in nodes]
    # A cast or a reshape inside a site often undoes one at its inputs, or is undone after it.
    extras = {fit.stem for fit in site.findings if fit.kind == "extra"}
    paired = {stem for family in (ops.CASTS, ops.RESHAPES) if extras & family for stem in family}

    def is_paired(node: object) -> bool:
        return is_call(node) and ops.stem(node.target) in paired and is_tensor(node.args[0])

    peeled = {name: Wire(wire.value.args[0]) if is_paired(wire.value) else wire for name, wire in wires.items()}
    ends = [user if (user := only_user(result)) and is_paired(user) else result for result in results]
    wider = {*nodes, *ends, *(wire.value for wire in wires.values() if is_paired(wire.value))}
    readings = [(wider, peeled, ends)] * (wider != nodes) + [(nodes, wires, results)]
    for inside, wired, last in readings if all(wire.value is not NOTHING for wire in wires.values()) else ():
        yield from _with_extras_moved(Wiring(function, Region.of(inside, last), wired), findings)
    if len(nodes) <= _MOST_NODES_REWIRED:
        for inside in _grown(nodes):
            yield from _reordered(function, Region.of(inside, results), wires)
        # What the pattern's last op does, the model may take one more op to do.
        last = only_user(results[0]) if site.outputs[0].kind == "different" and len(results) == 1 else None
        if last and is_call(last) and last.all_input_nodes == results:
            yield from _reordered(function, Region.of({*nodes, last}, [last]), wires)


def _site_nodes(site: Alignment, outputs: int) -> set[fx.Node]:
    """The site's nodes, and those that compute a second time what the pattern reads twice."""
    fits = [part for output in site.outputs[:outputs] for part in output.walk()]
    owned = set(site.nodes)
    nodes = {fit.value for fit in fits if is_call(fit.value) and fit.value in owned}
    for fit in fits:
        if fit.kind == "conflict" and isinstance(fit.tree, Wildcard) and fit.tree.key in site.bound:
            nodes |= recomputation(fit.value, site.bound[fit.tree.key].value) or set()
    return nodes


def recomputation(a: object, b: object, depth: int = 4) -> set[fx.Node] | None:
    """If two nodes compute one value in the same way: the nodes that do so, back to where they part."""
    if a is b:
        return set()
    if not (depth and is_call(a) and is_call(b) and a.target == b.target) or a.is_impure():
        return None
    masked = [fx.map_arg((node.args, node.kwargs), node.all_input_nodes.index) for node in (a, b)]
    if masked[0] != masked[1] or graphs.is_random(a.target):
        return None
    nodes = {a, b}
    for first, second in zip(a.all_input_nodes, b.all_input_nodes, strict=True):
        if (behind := recomputation(first, second, depth - 1)) is None:
            return None
        nodes |= behind
    return nodes


def _with_extras_moved(wiring: Wiring, extras: list[Fit]) -> Iterator[Wiring]:
    """The wiring as it is, and then with the site's extra views and casts moved out of the pattern's way."""
    yield wiring
    wires = wiring.wires
    tensors = {name: tensor_of(wire.value) for name, wire in wires.items() if is_tensor(wire.value)}

    def with_conversion(names: Sequence[str], conversion: Conversion) -> Wiring:
        return replace(wiring, wires=wires | {name: wires[name]._replace(conversions=(conversion,)) for name in names})

    if high := [name for name, tensor in tensors.items() if tensor.dim() > 2]:
        yield with_conversion(high, Conversion("flatten"))
    floats = {name: tensor.dtype for name, tensor in tensors.items() if tensor.is_floating_point()}
    dtypes = sorted(set(floats.values()), key=lambda dtype: -dtype.itemsize)
    for dtype in dtypes if len(dtypes) > 1 else ():
        yield with_conversion([name for name in floats if floats[name] != dtype], Conversion("to", dtype))
    for fit in extras:
        node, source = fit.value, graphs.value_of(fit.children[0].value)
        if not is_tensor(node) or not isinstance(source, torch.Tensor):
            continue
        result, beneath = tensor_of(node), [part.value for part in fit.walk()]
        before = [name for name in tensors if wires[name].value in beneath and tensors[name].shape == source.shape]
        beside = [name for name in tensors if wires[name].value not in beneath and tensors[name].shape == result.shape]
        if ops.stem(node.target) in ops.RESHAPES:
            yield with_conversion(before, Conversion("reshape", tuple(result.shape)))
            yield with_conversion(beside, Conversion("reshape", tuple(source.shape)))
        elif ops.stem(node.target) in ops.PERMUTES and ops.level(node.target) == "aten":
            order = permutation(node)
            undo = Conversion("permute", [order.index(dim) for dim in range(len(order))])
            yield with_conversion(before, Conversion("permute", order))
            yield replace(with_conversion(beside, undo), after=((Conversion("permute", order),),))


def _grown(nodes: set[fx.Node]) -> Iterator[set[fx.Node]]:
    """The site, and then with more of what only it reads: `a * (b * c)` can hide a part of it in a wildcard."""
    yield nodes
    for _ in range(_MOST_GROWTH):
        read = filter(is_call, Region.of(nodes).inputs)
        private = [node for node in read if not ops.is_heavy(node.target) and nodes.issuperset(node.users)]
        yield from (nodes | {node} for node in private)
        nodes = nodes.union(private)
        if len(private) > 1:
            yield nodes


def _reordered(function: Function, region: Region, wires: dict[str, Wire]) -> Iterator[Wiring]:
    tensors = [node for node in region.inputs if is_tensor(node)]
    places = [name for name, wire in wires.items() if is_tensor(wire.value) or wire.value is NOTHING]
    if len(tensors) == len(places):
        for order in itertools.islice(itertools.permutations(tensors), _MOST_ORDERS):
            rewired = wires | {name: Wire(node) for name, node in zip(places, order, strict=True)}
            yield Wiring(function, region, rewired, follows_alignment=False)


class Comparer:
    """Tries wirings against the site. `samples_for` raises `CannotRun` where no values can be made."""

    def __init__(self, samples_for: Callable[[Region], Samples]) -> None:
        self.samples = functools.cache(samples_for)
        self.differed = False  # whether the function ran, with other results
        self.obstacle = ""  # why the site itself could not be run

    def sound(self, wiring: Wiring) -> Wiring | None:
        """The wiring, with conversions for the results, if under it the function computes what the site does."""
        try:
            samples = self.samples(wiring.region)

            def returned(values: Values) -> object:
                return wiring.function(*wiring.arguments(values, samples.call, samples.size))

            (conformed,) = samples.run(lambda values: [_conformed(wiring, returned(values), values, samples)])
            differs = samples.disagreement(lambda values: conformed.call(values, samples.call, samples.size))
            if not differs:
                return conformed
            log.debug("The pattern's function differs from the site: %s", differs)
            self.differed = True
        except CannotRun as error:
            self.obstacle = self.obstacle or str(error)
        except Exception:  # most wrong wirings end like this
            log.debug("The pattern's function raises under one wiring", exc_info=True)
        return None


def _conformed(wiring: Wiring, returned: object, values: Values, samples: Samples) -> Wiring:
    """With conversions that give each result the shape, the dtype and the strides that the site's has."""
    found, after = wiring.results(returned, values, samples.size), []
    for node, expected, result in zip(wiring.region.outputs, samples.expected(), found, strict=False):
        needed = []
        if isinstance(expected, torch.Tensor) and isinstance(result, torch.Tensor):
            shape = tensor_of(node).shape
            if result.shape != expected.shape and result.numel() == expected.numel():
                alike = (n for n in wiring.region.inputs if is_tensor(n) and tensor_of(n).shape[:-1] == shape[:-1])
                in_rows = result.dim() == 2 and result.shape[-1:] == expected.shape[-1:]
                like = next(alike, None) if in_rows else None
                needed.append(Conversion("unflatten", like) if like else Conversion("reshape", tuple(shape)))
            if result.dtype != expected.dtype and result.is_floating_point() and expected.is_floating_point():
                needed.append(Conversion("to", expected.dtype))
            if expected.is_contiguous() and not converted(result, needed, values, samples.size).is_contiguous():
                needed.append(Conversion("contiguous"))  # the views that follow the site count on its strides
        after.append(tuple(needed))
    joined = (given + needed for given, needed in itertools.zip_longest(wiring.after, after, fillvalue=()))
    return replace(wiring, after=tuple(joined), returns_tuple=isinstance(returned, list | tuple))


class Meaning(NamedTuple):
    keeps_values: bool | None
    sentence: str = ""  # what the comparison showed, or why there was none
    wiring: Wiring | None = None  # under which it computes the same, or else the likeliest


def meaning_of(candidate: Candidate) -> Meaning:
    """Whether the pattern computes what the site does, going by sample values."""
    variant, site = candidate.variant, candidate.site
    if any(fit.kind == "bridge" for fit in site.fits):
        return Meaning(None, "The results were not compared, as it lies in several graphs.")
    function, wires = (variant.traced["search_fn"], wires_of(variant, site)) if variant.traced else _as_function(site)
    targets = [part for op in variant.ops for part in (op.target, *op.wrapped)]

    def samples_for(region: Region) -> Samples:
        samples = Samples(region, _MOST_ELEMENTS, _SHRINK_TO, find_real=candidate.subject.real_values)
        samples.require_runnable(targets)
        return samples

    comparer = Comparer(samples_for)
    # A pattern that was traced with its backward pass has the gradients as further outputs.
    likeliest = None
    for wiring in wirings(function, site, wires, 1 if variant.needs_gradients else len(site.outputs)):
        if sound := comparer.sound(wiring):
            return Meaning(True, "On sample values, the results stay the same.", sound)
        likeliest = likeliest or replace(wiring, after=((),) * len(site.outputs), returns_tuple=len(site.outputs) > 1)
    if comparer.differed or any(wire.value is NOTHING for wire in wires.values()):
        return Meaning(False, "On sample values, the pattern's results differ from your model's.")
    obstacle = comparer.obstacle or "the pattern cannot be run on this site's inputs"
    return Meaning(None, f"The results were not compared, as {obstacle}.", likeliest)


def replacement_is_right(candidate: Candidate, wiring: Wiring) -> bool | None:
    """Whether it gives the site's results where the search function does. None if it is unsafe or too slow to run."""
    function = candidate.variant.replacement

    def samples_for(region: Region) -> Samples:
        samples = Samples(region, _SHRINK_TO)
        samples.takes_gradients = is_before_autograd(candidate.met.subject.graph)
        samples.require_runnable([function])  # which may call any custom op
        return samples

    comparer = Comparer(samples_for)
    if comparer.sound(replace(wiring, function=function)):
        return True
    return False if comparer.differed else None


def _as_function(site: Alignment) -> tuple[Callable[..., Any], dict[str, Wire]]:
    """A pattern that was written as a tree, as a function of its tensors and numbers."""
    inputs = {key: fit.value for key, fit in site.bound.items() if isinstance(fit.tree, Wildcard)}
    keys = [key for key, value in inputs.items() if is_tensor(value) or is_number(value)]
    wires = aligned_wires(site, {f"input_{index}": key for index, key in enumerate(keys)})
    # Sizes, and the other operands of the nodes that the pattern looks through, go by their nodes.
    read = [used for fit in site.fits if fit.kind == "passed" for used in fit.value.all_input_nodes]
    read += [used for node in site.nodes for used in node.all_input_nodes if not is_tensor(used)]
    others = [node for node in dict.fromkeys(read) if node not in site.nodes]

    def function(*arguments: object) -> list[Any]:
        bound = dict(zip((*keys, *others), arguments, strict=True))
        return [_value(output, bound) for output in site.outputs]

    return function, wires | {node.name: Wire(node) for node in others}


def _value(fit: Fit, bound: dict[object, Any]) -> Any:
    """What the pattern computes in this place. Arguments that it leaves open are as in the graph."""
    tree = fit.tree
    if fit.kind == "extra":
        return _value(fit.children[0], bound)
    if isinstance(tree, Wildcard):
        return bound[tree.key] if tree.key in bound else fx.map_arg(fit.value, bound.__getitem__)
    if isinstance(tree, Constant):
        return tree.value
    children = [_value(child, bound) for child in fit.children]
    if fit.kind == "passed":
        values = bound | {fit.children[0].value: children[0]}
        args, kwargs = fx.map_arg((fit.value.args, fit.value.kwargs), values.__getitem__)
        return evaluate(fit.value, args, kwargs)
    if not isinstance(tree, Op):
        return children
    if fit.kind == "missing" and ops.is_view_or_cast(tree.target) and any(c is NOTHING for c in children):
        result = children[0]
    elif tree.takes_anything:
        raise CannotRun("the pattern takes an op with any arguments")
    else:
        args = [child for child in children[: len(tree.args)] if child is not NOTHING]
        kwargs = {k: v for k, v in zip(tree.kwargs, children[len(tree.args) :], strict=True) if v is not NOTHING}
        if fit.kind in ("same", "swapped"):  # the matcher ignores keywords that the pattern lacks
            result = evaluate(fit.value, args, fx.map_arg(dict(fit.value.kwargs), lambda _: None) | kwargs)
        elif fit.kind in AGREEING:
            result = evaluate(fit.value, args, kwargs)
        elif isinstance(tree.target, str):
            result = getattr(args[0], tree.target)(*args[1:], **kwargs)
        else:
            result = tree.target(*args, **kwargs)
    bound[id(tree.expr)] = result
    return result
