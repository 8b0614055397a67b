"""What the browser gets of a whole trace: the header, the sidebar's lists and the search index."""

import itertools
from typing import Literal, TypedDict

from fxlab.trace.activations import saved_bytes
from fxlab.trace.cost import format_bytes
from fxlab.trace.records import GraphInfo, Step, Switch, benchmark_to_show, number, unseen_remark
from fxlab.trace.trace import Trace
from fxlab.viewer.payloads import Address, AddressJson, LabRow, Link, View, file_and_line
from fxlab.viewer.tabs.why import saved_answers
from fxlab.viewer.timeline import Row, Timeline

# A node's name, the other text that search looks at, and where it is drawn: from and to which
# index in `Outline.steps`, in which scope, and on which page.
Span = tuple[int, int, str, int]
SearchEntry = tuple[str, str, list[Span]]


class GraphRow(TypedDict):
    label: str
    origin: str  # its function and line
    reasons: list[str]  # for a graph break or a recompile
    kernels: list[Link]  # to where its kernels open, and then to each


class StepRow(TypedDict):
    id: str
    key: str  # the same in the trace of other switches
    number: int | None
    name: str
    graph: str
    stage: str
    within: tuple[str, ...]  # the passes around it, outermost first
    on: bool | None
    doc: str
    figure: str
    notable: bool
    changed: bool
    opens: View
    like: str  # the id of the step whose pictures this one shares
    summary: str
    error: str


class PatternRow(TypedDict):
    name: str
    on: bool
    doc: str
    file: str
    count: int
    notable: bool
    fired: AddressJson | None
    why: AddressJson | None  # None where the trace cannot answer


class Headline(TypedDict):
    text: str
    tone: Literal["good", "slow", "bad", "plain"]
    setup: str


class Compared(TypedDict):
    names: tuple[str, str]
    settings: list[tuple[str, str, str]]  # a name, and its value in each run
    rewrites: list[tuple[str, int, int]]  # a pattern, and its count in each run; the greatest loss is first


class Outline(TypedDict):
    title: str
    sizes: str
    note: str  # its first words say it in short
    unseen: str
    totals: list[Link]  # of kernels, and of what training saves
    slowest_kernels: list[Link]  # all that were timed
    headline: Headline | None
    graphs: list[GraphRow]
    steps: list[StepRow]
    patterns: list[PatternRow]
    saved_answers: list[str] | None  # the explanations that a saved trace holds; None for a live one
    lab: LabRow | None
    compared: Compared | None


def outline(timeline: Timeline, lab: LabRow | None = None) -> Outline:
    trace = timeline.trace
    passes = {switch.name: switch for switch in trace.switches if switch.kind == "pass"}
    return Outline(
        title=trace.title or "Trace",
        sizes=_sizes(timeline),
        note=trace.note,
        unseen=unseen_remark(trace.unseen),
        totals=_totals(timeline),
        slowest_kernels=timeline.slowest_kernels,
        headline=_headline(trace),
        graphs=_graphs(timeline),
        steps=[_step(timeline, row, passes.get(row.step.name)) for row in timeline.rows.values()],
        patterns=_patterns(timeline),
        saved_answers=None if trace._explainer else [explanation.pattern for explanation in trace.explanations],
        lab=lab,
        compared=None,
    )


def _sizes(timeline: Timeline) -> str:
    """What was captured against what runs. A joint graph and its two halves are one program, and count once."""
    halves = {label for label, parent in timeline.parents.items() if parent in timeline.graphs}
    captured = sum(len(rows[0].step.before.nodes) for label, rows in timeline.graphs.items() if label not in halves)
    running = sum(len(graph.nodes) for graph in timeline.trace.running_graphs().values())
    return f"{captured} → {running} nodes"


def _totals(timeline: Timeline) -> list[Link]:
    totals = []
    if graphs := list(timeline.kernel_graphs.values()):
        count = sum(len(graph.keys) for graph in graphs)
        first = next(iter(timeline.slowest_kernels), graphs[0].opening.link(""))
        totals.append(first | {"text": f"{count} kernel{'s' if count > 1 else ''}"})
    saved = f"saves {format_bytes(saved_bytes(timeline.activations))}"
    return totals + [address.link(saved) for address, _ in timeline.shaded_by("saved bytes")][:1]


def _graphs(timeline: Timeline) -> list[GraphRow]:
    known = {graph.label: graph for graph in timeline.trace.graphs}
    rows = []
    for label in timeline.graphs:
        own = known.get(label, GraphInfo(label))
        named = own if own.function else known.get(own.part_of, own)
        reasons = []
        if own.graph_break:
            where = f" at {file_and_line(own.break_source)}" if own.break_source else ""
            reasons.append(f"Graph break{where}: {own.graph_break}")
        if own.recompile:
            reasons.append(f"Recompiled: {own.recompile}")
        origin = ", ".join(filter(None, (named.function, file_and_line(named.source))))
        graph = timeline.kernel_graphs.get(label)
        kernels = [graph.opening.link(""), *map(graph.link, graph.names.values(), graph.keys)] if graph else []
        rows.append(GraphRow(label=label, origin=origin, reasons=reasons, kernels=kernels))
    return rows


def _step(timeline: Timeline, row: Row, switch: Switch | None) -> StepRow:
    step = row.step
    is_first, is_off = row is timeline.graphs[step.graph][0], switch is not None and not switch.on
    return StepRow(
        id=row.id,
        key=row.key,
        number=row.number,
        name=step.name,
        graph=step.graph,
        stage=step.stage,
        within=step.within,
        on=switch.on if switch else None,
        doc=switch.doc if switch else "",
        figure=_figure(step, is_first),
        notable=is_first or is_off or step.changed or bool(step.error),
        changed=step.changed,
        opens=row.address.view,
        like=timeline.alike[row.id].id,
        summary=_summary(step),
        error=step.error,
    )


def _figure(step: Step, is_first: bool) -> str:
    if step.error:
        return "failed"
    if is_first:
        return str(len(step.after.nodes))
    if growth := len(step.after.nodes) - len(step.before.nodes):
        return f"{growth:+}".replace("-", "−")
    return "~" if step.changed else ""


def _summary(step: Step) -> str:
    if step.skipped:
        return "did not run"
    parts = [f"{step.seconds * 1000:.1f} ms"] if step.seconds else []
    if len(step.rounds) > 1:
        parts.append(f"rewrites per round: {', '.join(map(str, step.rounds))}")
    return " · ".join(parts)


def _patterns(timeline: Timeline) -> list[PatternRow]:
    trace, fired = timeline.trace, timeline.rewrites
    counts, answers = trace.rewrite_counts(), saved_answers(trace)
    # Unless they rewrote, Inductor's hundreds are folded away, and so are those for collectives where there are none.
    distributed = any(node.kind == "collective" for graph in trace.final_graphs().values() for node in graph.nodes)
    folded = ("torch/",) if distributed else ("torch/", "fxlab/patterns/collectives/")
    rows = []
    for switch in (switch for switch in trace.switches if switch.kind == "pattern"):
        name = switch.name
        why = Address("why", pattern=name) if trace._explainer else answers.get(name)
        row = PatternRow(
            name=name,
            on=switch.on,
            doc="\n\n".join(filter(None, (switch.doc, file_and_line(switch.source) and switch.source))),
            file=file_and_line(switch.source).partition(".py")[0],
            count=counts[name],
            notable=counts[name] > 0 or not switch.on or not switch.source.startswith(folded),
            fired=next(iter(fired[name])).to_json() if name in fired else None,
            why=why.to_json() if why else None,
        )
        rows.append(row)
    return rows


def _headline(trace: Trace) -> Headline | None:
    run = benchmark_to_show(trace.measurements)
    if run is None or (row := run.own_row) is None:
        return None
    setup, figure = run.setup, f"{number(row, 'speedup'):.2f}× {run.baseline}"
    if run.stale:
        return Headline(text="not timed as it is now", tone="plain", setup=f"The last timing was of {setup}")
    if row["correct"] is None:
        return Headline(text=f"{figure} · outputs unchecked", tone="slow", setup=setup)
    if not row["correct"]:
        return Headline(text=f"{figure} · wrong outputs", tone="bad", setup=setup)
    if number(row, "speedup_low") > 1:
        return Headline(text=figure, tone="good", setup=setup)
    if number(row, "speedup_high") < 1:
        return Headline(text=f"{figure} · slower", tone="slow", setup=setup)
    return Headline(text=f"{figure} · within noise", tone="plain", setup=setup)


def search_index(timeline: Timeline) -> list[SearchEntry]:
    """Every node of every graph, with the steps and the page that draw it."""
    spans: dict[tuple[str, int, str, str], list[Span]] = {}
    retraces = 0  # after each, the same name is another node
    rows = enumerate(timeline.rows.values())
    for _, run in itertools.groupby(rows, lambda item: (item[1].step.graph, id(item[1].step.after))):
        same = list(run)
        (first, row), last = same[0], same[-1][0]
        retraces += row.step.retraced
        places = timeline.folding(row.step.after).places
        for node in row.step.after.nodes:
            text = " ".join(filter(None, (node.target, node.module, node.model_name)))
            own = spans.setdefault((row.step.graph, retraces, node.name, text), [])
            scope, page = places[node.name]
            continues = bool(own) and own[-1][1:] == (first - 1, scope, page)
            own.append((own.pop()[0] if continues else first, last, scope, page))
    return [(name, text, own) for (_, _, name, text), own in spans.items()]
