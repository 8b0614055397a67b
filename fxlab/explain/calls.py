"""A site as the calls that the model makes, such as `linear` and `gelu`, before tracing takes them apart.

What one call becomes depends on dtypes, ranks, strides and decompositions. Here none of that matters, so the
differences that are left are those of the source.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import fx

from fxlab.errors import attempt
from fxlab.explain.search import Candidate, Pairing, Subjects, find_candidates
from fxlab.explain.subject import JoinedSubject, trace_calls
from fxlab.explain.tree import Variant
from fxlab.explain.wiring import wires_of
from fxlab.graph._torch import graphs, matcher, origin
from fxlab.graph.nodes import tensors_of

_GUESSED_SHAPES = ((8, 8), (8, 8, 8), (8, 8, 8, 8))  # a pass keeps no example inputs
_MARGIN, _MOST_COST = 1.6, 3.2


def with_calls(candidates: list[Candidate], pairings: list[Pairing], subjects: Subjects) -> list[Candidate]:
    """Give each candidate of the user's own traced patterns its `calls`, and add the sites that show only there."""
    for candidate in candidates:
        if isinstance(candidate.subject, JoinedSubject) and candidate.variant.can_be_traced_anew:
            candidate.calls = _in_one_graph(candidate, candidate.subject)
    first: dict[object, Pairing] = {}
    for pairing in pairings:
        if pairing.variant.can_be_traced_anew and not (pairing.circumstance or pairing.subject.is_joined):
            first.setdefault(
                (matcher.function_behind(pairing.variant.traced["search_fn"]), id(pairing.history)), pairing
            )
    for pairing in first.values():
        own = [c for c in candidates if pairing.variant.has_search_of(c.variant.entry)]
        sites = sorted(_sites(pairing, own, subjects), key=lambda found: found.site.cost)
        for candidate in own:
            overlapping = (found for found in sites if found.places & candidate.places)
            nearest = min(overlapping, key=lambda found: found.root.name != candidate.root.name, default=None)
            candidate.calls = candidate.calls or nearest
        for found in (found for found in sites if not any(found.places & candidate.places for candidate in own)):
            found.calls, candidates = found, [*candidates, found]
    return candidates


def _in_one_graph(candidate: Candidate, subject: JoinedSubject) -> Candidate | None:
    """The site as it would be without the graph break."""
    read = {used for node in candidate.site.nodes for used in node.all_input_nodes}
    sources = {node.name: options[0].name for node, options in subject.bridges.items() if options and node in read}
    sources |= {fit.value.name: fit.children[0].value.name for fit in candidate.site.fits if fit.kind == "bridge"}
    whole = subject.welded(sources)
    return replace(candidate.pairing, subject=whole).at(whole.nodes[candidate.root.name], candidate.site.cost + 1)


def _sites(met: Pairing, near: Sequence[Candidate], subjects: Subjects) -> Iterator[Candidate]:
    captured = subjects.at_torch_level(met.history)
    if met.subject.level != "aten" or "backward" in met.subject.label or not captured or not captured.as_calls:
        return
    made_by: dict[tuple[str, str], list[fx.Node]] = {}
    for node in met.subject.graph.nodes:
        for source in origin.sources_of(node):
            made_by.setdefault(source, []).append(node)

    def became(call: fx.Node) -> list[fx.Node]:
        return made_by.get(next(origin.sources_of(call), ("", "")), [])

    variants = {tuple(op.target for op in variant.ops): variant for variant in _variants(met, near)}
    pairings = [replace(met, variant=each, subject=captured.as_calls, is_of_calls=True) for each in variants.values()]
    for found in find_candidates(pairings, _MARGIN, _MOST_COST):
        nodes = [node for call in sorted(found.site.nodes) for node in became(call)]
        if became(found.site.root) and met.rewritten.isdisjoint(node.name for node in nodes):
            found.lay_on(met, nodes)
            yield found


def _variants(met: Pairing, near: Sequence[Candidate]) -> Iterator[Variant]:
    """The pattern as calls. Only its casts depend on the examples, so it is traced for each dtype of the graph."""
    names = [name for name in met.variant.parameters if name not in met.variant.scalars]
    for wires in (wires_of(candidate.variant, candidate.site) for candidate in near[:2]):
        yield from filter(None, [_variant(met.variant, [graphs.value_of(wires[name].value) for name in names])])
    for dtype in dict.fromkeys(t.dtype for t in tensors_of(*met.subject.graph.nodes) if t.is_floating_point()):
        guesses = ([torch.empty(shape, dtype=dtype, device="cpu")] * len(names) for shape in _GUESSED_SHAPES)
        yield from itertools.islice(filter(None, (_variant(met.variant, guess) for guess in guesses)), 1)


def _variant(variant: Variant, examples: list[torch.Tensor]) -> Variant | None:
    with attempt(f"tracing {variant.identity.name} as calls"), graphs.new_fake_mode() as mode:
        fakes = [graphs.fake_like(example, mode) for example in examples]
        return Variant(variant.identity, matcher.registered_anew(variant.entry, fakes, trace_calls))
    return None
