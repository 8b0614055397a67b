"""Advice as edits: to the model's site, to the pattern, or to a setting.

A trial traces the site again with some edits, runs the compiler's passes up to the pattern's, and asks the real
matcher. The fewest edits with which it matches are the origins of the miss, and the advice is written from them.
"""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from fxlab.explain.phrases import Phrases, type_words
from fxlab.explain.probe import Probe, probe_at
from fxlab.explain.search import Candidate
from fxlab.explain.wiring import Wiring
from fxlab.graph import ops
from fxlab.graph._torch import config, graphs, inductor, matcher
from fxlab.graph._torch.shapes import is_symbolic, size_hint
from fxlab.graph.names import name_of
from fxlab.graph.nodes import is_tensor, tensor_of
from fxlab.graph.region import Region
from fxlab.graph.source import Function, graph_text
from fxlab.patterns.from_nodes import GraphWriter
from fxlab.trace.explanation import Cause

_log = logging.getLogger(__name__)

Tracer = Callable[[Function, Sequence[object]], fx.GraphModule]

_MOST_AT_ONCE = 3
_LONGEST_EXPRESSION = 90


@dataclass(frozen=True)
class Form:
    """How the site and the pattern are written and traced. As it is, it stands for the user's own."""

    as_pattern: bool = False  # the site calls the search function
    contiguous: tuple[fx.Node, ...] = ()
    static: bool = False
    hook: str = ""
    lowered_as_pattern: bool = False
    sites_examples: bool = False
    retracer: Tracer | None = None  # for the pattern


@dataclass(frozen=True)
class Edit:
    """A change of the `Form`. If it is needed, `origin` is why the pattern missed."""

    change: dict[str, object]
    cause: Cause | None  # or else that of the first difference which it accounts for
    origin: str
    advice: str


class Experiment:
    """`wiring` calls the search function in place of the candidate's site, and gives its results."""

    def __init__(self, candidate: Candidate, wiring: Wiring) -> None:
        self._candidate, self._wiring, self._region = candidate, wiring, wiring.region
        self._variant, self._say = candidate.met.variant, Phrases(candidate.subject)
        self._hook = candidate.met.hook if candidate.met.sweep.stage in ("joint", "post-grad") else ""
        # A graph has its symbolic sizes as inputs, and the ops that read them use those.
        sizes = (node for node in candidate.subject.graph.find_nodes(op="placeholder") if not is_tensor(node))
        self._inputs = list(dict.fromkeys([*sizes, *self._region.inputs]))
        self._graph = functools.cache(self._lowered)

    def fewest_edits(self) -> tuple[list[Edit], Probe] | None:
        """With the last probe: it has matched, or only the guard is left. No edit at all means that this trial matches."""
        edits, refused = list(self._edits()), None
        for chosen in (
            list(each) for count in range(_MOST_AT_ONCE + 1) for each in itertools.combinations(edits, count)
        ):
            if refused and len(chosen) > len(refused[0]):
                break
            probes = self._probes(replace(Form(), **{k: v for edit in chosen for k, v in edit.change.items()}))  # type: ignore[arg-type]
            if matched := next((probe for probe in probes if probe.stage == "matched"), None):
                return chosen, matched
            refused = refused or next(((chosen, probe) for probe in probes if probe.stage == "guard"), None)
        return refused

    def _edits(self) -> Iterator[Edit]:
        """Of two that would each do, the earlier one is advised."""
        tensors = {node: tensor_of(node) for node in self._region.inputs if is_tensor(node)}
        if any(is_symbolic(size) for tensor in tensors.values() for size in tensor.shape):
            origin = "the sizes are symbolic here, and the pattern's trace gets them in another way than the graph"
            yield Edit({"static": True}, "retrace", origin, "Compile with dynamic=False.")
        strided = tuple(node for node, tensor in tensors.items() if not tensor.is_contiguous())
        for nodes in dict.fromkeys([*((node,) for node in strided), strided]) if strided else ():
            names, form = " and ".join(map(self._say.variable, nodes)), Form(contiguous=nodes)
            origin = f"{names} {'is' if len(nodes) == 1 else 'are'} not contiguous{self._consequence(form)}"
            yield Edit(
                {"contiguous": nodes}, "input_layout", origin, f"Call .contiguous() on {names} before these ops."
            )
        examples = ", ".join(f"{name} as {type_words(value)}" for name, value in self._examples().items())
        advice = f"Register it also with these example inputs: {examples}."
        yield Edit({"sites_examples": True}, None, f"the pattern's example inputs have {self._unlike()}", advice)
        if self._decomposes(self._own) and not self._decomposes(self._graphs_tracer):
            origin = "the pattern was traced with Inductor's decompositions, and this graph without them"
            advice = "Capture the graph with decompositions=torch._inductor.decomposition.select_decomp_table()."
            yield Edit({"lowered_as_pattern": True}, "decompositions", origin, advice)
        elif self._decomposes(self._graphs_tracer) and not self._decomposes(self._own):
            origin = "this graph was traced with Inductor's decompositions, and the pattern without them"
            yield Edit(
                {"retracer": matcher.fwd_only}, "decompositions", origin, "Trace the pattern with plain fwd_only."
            )
        if any(ops.stem(node.target) == "clone" for node in self._region.nodes):
            origin = "your model and the search function both make a copy here, and tracing drops it from the pattern"
            advice = "Trace the pattern with fwd_only(..., run_functional_passes=False)."
            yield Edit({"retracer": _keeping_copies}, "pattern_lost_op", origin, advice)
        for hook in config.earlier_hooks(self._hook):
            origin = f"Inductor's own passes change these ops before {self._hook}{self._consequence(Form(hook=hook))}"
            yield Edit({"hook": hook}, "earlier_pass", origin, f"Apply the pattern in {hook}.")
        yield Edit({"as_pattern": True}, "different_op", "", self._rewriting())

    def _probes(self, form: Form) -> list[Probe]:
        try:
            graph = self._graph(replace(form, sites_examples=False, retracer=None))
            entries = [entry for _, entry in self._candidate.met.sweep.entries if self._variant.has_search_of(entry)]
            if form.sites_examples or form.retracer:
                entries = [self._traced_anew(form)]
            with inductor.pass_environment(graphs.fake_mode_of(graph)):
                ends = [(e, n) for e in entries for n in graph.nodes if n.op == "call_function" and e.pattern.match(n)]
                return [probe_at(entry, node, False, obey_guard=True, handler_on=None) for entry, node in ends]
        except Exception:
            _log.debug("A site of %s cannot be traced as %s", self._variant.identity.name, form, exc_info=True)
            return []

    def _values(self, form: Form) -> dict[fx.Node, object]:
        """Fake values for the inputs, each in memory of its own."""
        values = {}
        for node in self._inputs:
            value, size = graphs.value_of(node), size_hint if form.static else lambda size: size
            if isinstance(value, torch.Tensor):
                value = value.new_empty_strided([*map(size, value.shape)], [*map(size, value.stride())])
            values[node] = size(value) if isinstance(value, torch.SymInt) else value
        return values

    def _site(self, form: Form, *args: object) -> list[object]:
        values = {n: v.contiguous() if n in form.contiguous else v for n, v in zip(self._inputs, args, strict=True)}  # type: ignore[attr-defined]
        results = self._wiring.call(values) if form.as_pattern else []
        return results + self._region.compute(self._region.outputs[len(results) :], values)

    def _lowered(self, form: Form, tracer: Tracer | None = None) -> fx.Graph:
        """The site alone, as the pattern's pass would be given it."""
        with graphs.faking(self._candidate.subject.fake_mode):
            trace = tracer or (self._own if form.lowered_as_pattern else self._graphs_tracer)
            gm = trace(lambda *args: self._site(form, *args), list(self._values(form).values()))
        if self._hook and not tracer:
            inductor.run_passes_up_to(form.hook or self._hook, gm)
        return gm.graph

    def _own(self, function: Function, args: Sequence[object]) -> fx.GraphModule:
        return matcher.traced_like(self._variant.entry, function, args)

    @functools.cached_property
    def _graphs_tracer(self) -> Tracer:
        """Outside Inductor, the way of tracing that makes of the site's calls what the graph has."""
        real = _ops_of(self._candidate.met_nodes)

        def distance(tracer: Tracer) -> int:
            made = _ops_of(self._graph(Form(), tracer).nodes)
            return (made - real).total() + (real - made).total()

        return (
            matcher.fwd_only
            if self._hook
            else min(self._own, matcher.fwd_only, _undecomposed, _keeping_copies, key=distance)
        )

    def _decomposes(self, tracer: Tracer) -> bool:
        made, whole = (_ops_of(self._graph(Form(), each).nodes) for each in (tracer, _undecomposed))
        return made != whole and made == _ops_of(self._graph(Form(), matcher.fwd_only).nodes)

    def _examples(self, form: Form = Form()) -> dict[str, object]:  # noqa: B008
        with graphs.faking(self._candidate.subject.fake_mode):
            values = {
                n: v.contiguous() if n in form.contiguous else v
                for n, v in self._values(replace(form, static=True)).items()
            }  # type: ignore[attr-defined]
            given = dict(zip(self._wiring.wires, self._wiring.arguments(values), strict=True))
        return {name: value for name, value in given.items() if name not in self._variant.scalars}

    def _traced_anew(self, form: Form) -> matcher.PatternEntry:
        with graphs.faking(self._candidate.subject.fake_mode):
            return matcher.registered_anew(self._variant.entry, list(self._examples(form).values()), form.retracer)

    def _consequence(self, form: Form) -> str:
        """Such as: so they have bmm in place of mm."""
        now, then = (_ops_of(self._graph(each).nodes) for each in (Form(), form))
        return _in_place_of(", so tracing gives", now - then, then - now)

    def _unlike(self) -> str:
        """A pass keeps no example inputs, so this goes by the ops that they have put into the pattern, or left out."""
        site, pattern = _ops_of(self._candidate.met_nodes), Counter(ops.stem(op.target) for op in self._variant.ops)
        differing = {*(site - pattern), *(pattern - site)}
        kinds = {"another dtype": ops.CASTS, "another rank": ops.RESHAPES | ops.MATMULS, "other strides": ops.COPIES}
        return " and ".join(kind for kind, stems in kinds.items() if stems & differing) or "other types"

    def _rewriting(self) -> str:
        """The sentence for `as_pattern`, with the very expression that it traces."""
        region, wiring, say = self._region, self._wiring, self._say
        parameters = {wire.value: name for name, wire in wiring.wires.items() if is_tensor(wire.value)}
        names, legend = say.variables(filter(is_tensor, region.inputs), parameters)
        try:
            code = _code(region, names, lambda writer: wiring.call(writer.values, writer.call))
        except Exception:  # the search function branches on its arguments
            code = ""
        if not code or ";" in code or len(code) > _LONGEST_EXPRESSION:
            code = _code(region, names, wiring.written)
        again = " and ".join(map(say.variable, region.outputs[len(wiring.after) :]))
        return f"Write these ops as `{code}`{legend}." + f" Its other use then computes {again} a second time." * bool(
            again
        )


def _code(region: Region, names: dict[fx.Node, str], write: Callable[[GraphWriter], list[object]]) -> str:
    writer = GraphWriter(region, names, {})
    writer.function("site", write(writer))
    lines = graph_text("site", writer.graph, name_of).splitlines()[1:]
    return "; ".join(line.strip().removeprefix("return ") for line in lines)


def _undecomposed(function: Function, args: Sequence[object], **_: object) -> fx.GraphModule:
    return matcher.fwd_only(function, args, get_decomp_fn=dict)


def _keeping_copies(function: Function, args: Sequence[object], **_: object) -> fx.GraphModule:
    return matcher.fwd_only(function, args, run_functional_passes=False)


def _ops_of(nodes: Iterable[fx.Node]) -> Counter[str]:
    return Counter(ops.stem(node.target) for node in nodes if node.op == "call_function")


def _in_place_of(lead: str, has: Counter[str], lacks: Counter[str]) -> str:
    """The ops that compute say most, so views are named only where nothing else differs."""
    telling = [[op for op in side if not ops.is_view_or_cast(op)] for side in (has, lacks)]
    now, then = (
        " and ".join("a cast" if op in ops.CASTS else op for op in side)
        for side in (telling if any(telling) else (has, lacks))
    )
    return f"{lead} {f'{now} in place of {then}' if now and then else now or f'no {then}'}" if now or then else ""
