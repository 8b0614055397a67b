"""Advice as edits: to the model's site, to the pattern, or to a setting.

A trial traces the site again with some edits, runs the compiler's passes up to the pattern's, and asks the real
matcher. The fewest edits with which it matches are the origins of the miss, and the advice is written from them.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxlab.errors import attempt
from fxlab.explain.aligner import NOTHING, is_call
from fxlab.explain.alignment import Alignment
from fxlab.explain.phrases import Phrases, op_name, type_words
from fxlab.explain.probe import Probe, applied, probe_at
from fxlab.explain.search import Candidate
from fxlab.explain.tree import Variant
from fxlab.explain.wiring import Wire, Wiring, wires_of
from fxlab.graph import ops
from fxlab.graph._torch import config, graphs, inductor, matcher, shapes
from fxlab.graph.describe import target_text
from fxlab.graph.names import name_of
from fxlab.graph.nodes import ancestors_of, arguments, is_pure, is_tensor, tensor_of, written_by
from fxlab.graph.region import Region, Values
from fxlab.graph.source import Function, graph_text
from fxlab.patterns.from_nodes import GraphWriter
from fxlab.trace.explanation import Cause, Difference

Tracer = Callable[[Function, Sequence[object]], fx.GraphModule]

_MOST_AT_ONCE = 3
_NEIGHBOURHOOD = 2  # in ops
_LONGEST_EXPRESSION = 90
_UNDECOMPOSED = functools.partial(matcher.fwd_only, get_decomp_fn=dict)
_KEEPING_COPIES = functools.partial(matcher.fwd_only, run_functional_passes=False)


class Form(NamedTuple):
    """How the site and the pattern are written and traced. The defaults are as the user has them."""

    as_pattern: bool = False  # the site calls the search function
    contiguous: tuple[fx.Node, ...] = ()
    static: bool = False
    hook: str = ""
    tracer: Tracer | None = None
    sites_examples: bool = False
    patterns_tracer: Tracer | None = None
    with_neighbours: bool = False


class Edit(NamedTuple):
    """A change of the `Form`. If it is needed, `origin` is why the pattern missed."""

    form: Form
    cause: Cause | None  # or else that of the first difference which it accounts for
    origin: str
    advice: str


def _form_of(edits: Sequence[Edit]) -> Form:
    return Form(**{name: value for edit in edits for name, value in edit.form._asdict().items() if value})


class Experiment:
    """`wiring` calls the search function in place of the candidate's site, and gives its results."""

    def __init__(self, candidate: Candidate, wiring: Wiring) -> None:
        self._candidate, self._wiring, self._region, self._met = candidate, wiring, wiring.region, candidate.met
        self._variant, self._say = self._met.variant, Phrases(candidate.subject)
        self._hook = self._met.hook if self._met.sweep.stage in ("joint", "post-grad") else ""
        self._graph = functools.cache(self._lowered)

    def fewest_edits(self) -> tuple[list[Edit], Probe] | None:
        """With the last probe, which has matched or which only the guard has stopped."""
        edits = list(self._edits())
        for count in range(_MOST_AT_ONCE + 1):
            tried = [(list(chosen), p) for chosen in itertools.combinations(edits, count) for p in self._probes(chosen)]
            for stage in ("matched", "guard"):
                if found := next((each for each in tried if each[1].stage == stage), None):
                    return found
        return None

    def rivals(self, edits: Sequence[Edit]) -> list[str] | None:
        """The other patterns that take the edited site first, among its neighbours. None if it does not match there."""
        form, sweep = _form_of(edits)._replace(with_neighbours=True), self._met.sweep
        own = [("", matcher.without_guard(entry)) for entry in self._entries(form)]
        others = [(i.name, e) for i, e in sweep.entries if id(e) not in sweep.off and i != self._variant.identity]

        def fired(entries: list[tuple[str, matcher.PatternEntry]]) -> Counter[str]:
            return Counter(name for name, _ in applied(entries, self._lowered(_for_graph(form))))

        alone, together = fired(own), fired([*own, *others])
        return None if not alone else [name for name in together if name and together[""] < alone[""]]

    def _edits(self) -> Iterator[Edit]:
        """Of two that would each do, the earlier one is advised."""
        tensors = {node: tensor_of(node) for node in self._region.inputs if is_tensor(node)}
        if any(shapes.is_symbolic(size) for tensor in tensors.values() for size in tensor.shape):
            origin = "the sizes are symbolic here, and the pattern's trace gets them in another way than the graph"
            yield Edit(Form(static=True), "retrace", origin, "Compile with dynamic=False.")
        strided = tuple(node for node, tensor in tensors.items() if not tensor.is_contiguous())
        for nodes in dict.fromkeys([*zip(strided), strided]) if strided else ():
            names, form = " and ".join(map(self._say.variable, nodes)), Form(contiguous=nodes)
            origin = f"{names} {'is' if len(nodes) == 1 else 'are'} not contiguous{self._consequence(form)}"
            yield Edit(form, "input_layout", origin, f"Call .contiguous() on {names} before these ops.")
        examples = ", ".join(f"{name} as {type_words(value)}" for name, value in self._examples.items())
        advice = f"Register it also with these example inputs: {examples}."
        yield Edit(Form(sites_examples=True), None, f"the pattern's example inputs have {self._unlike()}", advice)
        if self._decomposes(self._own) and not self._decomposes(self._graphs_tracer):
            origin = "the pattern was traced with Inductor's decompositions, and this graph without them"
            advice = "Capture the graph with decompositions=torch._inductor.decomposition.select_decomp_table()."
            yield Edit(Form(tracer=self._own), "decompositions", origin, advice)
        elif self._decomposes(self._graphs_tracer) and not self._decomposes(self._own):
            origin = "this graph was traced with Inductor's decompositions, and the pattern without them"
            advice = f"Trace the pattern with plain fwd_only, on these example inputs: {examples}."
            yield Edit(Form(patterns_tracer=matcher.fwd_only), "decompositions", origin, advice)
        if any(ops.stem(node.target) == "clone" for node in self._region.nodes):
            origin = "your model and the search function both make a copy here, and tracing drops it from the pattern"
            advice = f"Trace the pattern with fwd_only(..., run_functional_passes=False), on these inputs: {examples}."
            yield Edit(Form(patterns_tracer=_KEEPING_COPIES), "pattern_lost_op", origin, advice)
        for hook in config.earlier_hooks(self._hook):
            origin = f"Inductor's own passes change these ops before {self._hook}{self._consequence(Form(hook=hook))}"
            yield Edit(Form(hook=hook), "earlier_pass", origin, f"Apply the pattern in {hook}.")
        computes_twice = len(self._region.outputs) > len(self._wiring.after)
        is_undone = self._hook and self._met.history.part_of  # by autograd's partitioner
        if not (computes_twice and (is_undone or any(map(written_by, self._region.nodes)))):
            yield Edit(Form(as_pattern=True), None, "", self._rewriting())

    def _probes(self, edits: Sequence[Edit]) -> list[Probe]:
        with attempt(f"tracing a site of {self._variant.identity.name} with edits"):
            graph, entries = self._graph(_for_graph(form := _form_of(edits))), self._entries(form)
            with inductor.pass_environment(graphs.fake_mode_of(graph)):
                ends = [(e, n) for e in entries for n in graph.nodes if n.op == "call_function" and e.pattern.match(n)]
                return [probe_at(entry, node, False, obey_guard=True, handler_on=None) for entry, node in ends]
        return []

    def _entries(self, form: Form) -> list[matcher.PatternEntry]:
        if not (form.sites_examples or form.patterns_tracer):
            return [entry for _, entry in self._met.sweep.entries if self._variant.has_search_of(entry)]
        with graphs.faking(self._candidate.subject.fake_mode):
            return [matcher.registered_anew(self._variant.entry, [*self._examples.values()], form.patterns_tracer)]

    @functools.cached_property
    def _examples(self) -> dict[str, object]:
        with graphs.faking(self._candidate.subject.fake_mode):
            values = {node: _fake_for(node, True) for node in self._region.inputs}
            given = zip(self._wiring.wires, self._wiring.arguments(values), strict=True)
            return {name: value for name, value in given if name not in self._variant.scalars}

    def _lowered(self, form: Form) -> fx.Graph:
        """The site, as the pattern's pass would be given it."""
        site, near = self._region, set(self._region.nodes)
        for _ in range(_NEIGHBOURHOOD * form.with_neighbours):
            near |= {other for node in near for other in (*node.users, *node.all_input_nodes) if is_pure(other)}
        whole = Region.of(near, site.outputs if near == set(site.nodes) else ())
        # A graph has its symbolic sizes as inputs, and the ops that read them use those.
        sizes = (node for node in self._candidate.subject.graph.find_nodes(op="placeholder") if not is_tensor(node))
        inputs = list(dict.fromkeys([*sizes, *whole.inputs]))

        def run(*args: object) -> list[object]:
            values: Values = dict(zip(inputs, args, strict=True))
            own = dict(zip(site.inputs, whole.compute(site.inputs, values), strict=True))
            own |= {node: own[node].contiguous() for node in form.contiguous}
            results = self._wiring.call(own) if form.as_pattern else []
            values |= zip(site.outputs, results + site.compute(site.outputs[len(results) :], own), strict=True)
            return whole.compute(whole.outputs, values)

        with graphs.faking(self._candidate.subject.fake_mode):
            gm = (form.tracer or self._graphs_tracer)(run, [_fake_for(node, form.static) for node in inputs])
        if self._hook and not form.tracer:
            inductor.run_passes_up_to(form.hook or self._hook, gm)
        return gm.graph

    def _own(self, function: Function, args: Sequence[object]) -> fx.GraphModule:
        return matcher.traced_like(self._variant.entry, function, args)

    @functools.cached_property
    def _graphs_tracer(self) -> Tracer:
        """Outside Inductor, the way of tracing that makes of the site's calls what the graph has."""
        real = _ops_of(self._candidate.met_nodes)

        def distance(tracer: Tracer) -> int:
            made = _ops_of(self._graph(Form(tracer=tracer)).nodes)
            return (made - real).total() + (real - made).total()

        ways: list[Tracer] = [self._own, matcher.fwd_only, _UNDECOMPOSED, _KEEPING_COPIES]
        return matcher.fwd_only if self._hook else min(ways, key=distance)

    def _decomposes(self, tracer: Tracer) -> bool:
        made, whole = (_ops_of(self._graph(Form(tracer=each)).nodes) for each in (tracer, _UNDECOMPOSED))
        return made != whole and made == _ops_of(self._graph(Form(tracer=matcher.fwd_only)).nodes)

    def _consequence(self, form: Form) -> str:
        """Such as: so they have bmm in place of mm."""
        now, then = (_ops_of(self._graph(each).nodes) for each in (Form(), form))
        return _in_place_of(", so tracing gives", now - then, then - now)

    def _unlike(self) -> str:
        """A pass keeps no example inputs, so this goes by the ops that they have put into the pattern, or left out."""
        site, pattern = _ops_of(self._candidate.met_nodes), Counter(ops.stem(op.target) for op in self._variant.ops)
        differing = {*(site - pattern), *(pattern - site)}
        kinds = {"another dtype": ops.CASTS, "another rank": ops.RESHAPES | ops.MATMULS, "other strides": ops.COPIES}
        if not all(tensor_of(node).is_contiguous() for node in self._region.inputs if is_tensor(node)):
            kinds["other strides"] = ops.COPIES | ops.RESHAPES | ops.MATMULS
        return " or ".join(kind for kind, stems in kinds.items() if stems & differing) or "other types"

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
        cost = f" Its other use then computes {again} a second time." if again else ""
        return f"Write these ops as `{code}`{legend}.{cost}"


def _for_graph(form: Form) -> Form:
    return form._replace(sites_examples=False, patterns_tracer=None)


def _fake_for(node: fx.Node, is_static: bool) -> Any:
    """A value like the node's, in memory of its own."""
    value, size = graphs.value_of(node), shapes.size_hint if is_static else lambda size: size
    if isinstance(value, torch.Tensor):
        return value.new_empty_strided([*map(size, value.shape)], [*map(size, value.stride())])
    return size(value) if isinstance(value, torch.SymInt) else value


def _code(region: Region, names: dict[fx.Node, str], write: Callable[[GraphWriter], list[object]]) -> str:
    writer = GraphWriter(region, names, {})
    writer.function("site", write(writer))
    lines = graph_text("site", writer.graph, name_of).splitlines()[1:]
    return "; ".join(line.strip().removeprefix("return ") for line in lines)


def _ops_of(nodes: Iterable[fx.Node]) -> Counter[str]:
    return Counter(ops.stem(node.target) for node in nodes if node.op == "call_function")


def _in_place_of(lead: str, has: Counter[str], lacks: Counter[str]) -> str:
    """The ops that compute say most, so views are named only where nothing else differs."""
    telling = [[op for op in side if not ops.is_view_or_cast(op)] for side in (has, lacks)]
    sides = telling if any(telling) else (has, lacks)
    now, then = (" and ".join("a cast" if op in ops.CASTS else op for op in side) for side in sides)
    return f"{lead} {f'{now} in place of {then}' if now and then else now or f'no {then}'}" if now or then else ""


def traced_on(variant: Variant, wires: dict[str, Wire]) -> fx.GraphModule | None:
    """The search function's graph for these inputs, or None if it does not take them."""
    mode = graphs.new_fake_mode()
    args: list[object] = []
    for name, wire in wires.items():
        value = variant.scalars.get(name, graphs.value_of(wire.value))
        if isinstance(value, torch.Tensor):
            value = graphs.fake_like(value, mode)
        args.append(shapes.size_hint(value) if isinstance(value, torch.SymInt) else value)
    with attempt(f"tracing {variant.identity.name} on the inputs of a site"), mode:
        return matcher.traced_like(variant.entry, variant.traced["search_fn"], args)
    return None


def lost_call(variant: Variant, site: Alignment | None) -> Difference | None:
    """A call of the search function that only writes to an argument. A pattern keeps only what its results need."""
    if not variant.can_be_traced_anew:
        return None
    stand_in = Wire(torch.empty(8, 8, device="cpu"))  # without a site, any inputs that the function takes will do
    wires = wires_of(variant, site) if site else dict.fromkeys(variant.parameters, stand_in)
    gm = traced_on(variant, {name: stand_in if wire.value is NOTHING else wire for name, wire in wires.items()})
    if gm is None:
        return None
    kept = ancestors_of([gm.graph.output_node()])
    lost = next((node for node in gm.graph.nodes if is_call(node) and node not in kept and written_by(node)), None)
    if lost is None:
        return None
    name = op_name(lost.target)
    text = f"the search function calls {name}, which writes to an argument, "
    text += "and tracing left that call out of the pattern"
    if not ops.is_custom(lost.target):
        return Difference("pattern_lost_op", text, f"Graphs have no in-place ops by now: write {name} out of place.")
    written = [key for key, value in arguments(lost).items() if any(value is node for node in written_by(lost))]
    keywords = ", ".join(f"{key}=…" for key in arguments(lost))
    call = f"auto_functionalized(torch.ops.{target_text(lost.target)}, {keywords})"
    result = written[0] if written else "result"
    advice = (
        f"Write it as `{result} = {call}[1]` (from torch._higher_order_ops.auto_functionalize), "
        "and compile with Inductor's enable_auto_functionalized_v2=False."
    )
    return Difference("pattern_lost_op", text, advice)
