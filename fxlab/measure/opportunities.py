"""What is left to fuse: equal chains are grouped, timed in the running model, and made into patterns."""

import html
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
from torch import fx

from fxlab.compiler.settings import Settings
from fxlab.errors import UsageError, attempt
from fxlab.graph._torch import inductor, origin
from fxlab.graph.fused_ops import reference_of
from fxlab.graph.nodes import function_of, is_pure, reachable
from fxlab.graph.region import Region
from fxlab.measure.base import Setup
from fxlab.measure.kernel_clock import NodeTimes, inductor_times, node_times
from fxlab.measure.new_patterns import Fused, PatternMaker, fused_graphs, short_name
from fxlab.measure.timing import device_name
from fxlab.patterns.chains import find_chains, is_free, items_of, region_of
from fxlab.progress import report
from fxlab.trace.cost import cost_of, worsenings
from fxlab.trace.records import Node, grouped
from fxlab.trace.tables import Table

_MOST_ROWS = 8  # each costs a run of the passes
_MOST_LABELS = 6
_COLUMNS = ("ops", "sites", "bytes_saved", "ms", "inductor_fuses", "where", "pattern")
_IN_INDUCTOR = (
    "`ms` is for the whole kernels in which Inductor runs these ops, and `bytes_saved` for what passes between those. "
    "Where Inductor fuses a chain already, only a faster kernel of your own gains: see lab.try_kernel."
)


@dataclass(frozen=True, repr=False, eq=False)
class Opportunities:
    """What `Lab.opportunities` returns.

    Attributes:
        table: A row for each kind of chain, best first, with `ops`, `sites`, `bytes_saved`, `ms`, `inductor_fuses`,
            `where` and `pattern`.
        device: What `ms` was measured on.
        notes: What else a reader needs, such as the rewrites that made the graph worse.
    """

    table: pd.DataFrame
    device: str
    notes: tuple[str, ...]

    def _lines(self) -> list[str]:
        found = f"On {self.device}. lab.add(pattern) fuses a row's sites."
        return [found if len(self.table) else "No chain of ops is left that a new pattern would fuse.", *self.notes]

    def __repr__(self) -> str:
        return "\n".join([*self._lines(), *([repr(self.table)] if len(self.table) else [])])

    def _repr_html_(self) -> str:
        lines = "".join(f"<p>{html.escape(line)}</p>" for line in self._lines())
        return lines + (Table(self.table)._repr_html_() if len(self.table) else "")


@dataclass(frozen=True)
class _Group:
    """Chains with the same ops, literals, dtypes and wiring."""

    sites: list[tuple[Fused, Region]]
    in_hooks: bool  # whether they are in Inductor's graph, which does not run op by op
    is_constant: bool  # whether they read only weights, so that freezing would fold them

    @property
    def kernels(self) -> list[Node]:
        fused, region = self.sites[0]
        return [node for node in fused.records(region) if node.kind == "compute"]

    @property
    def ops(self) -> str:
        labels = [short_name(node.label) for node in self.kernels]
        if len(labels) > _MOST_LABELS:
            labels = [f"{label} ×{count}" if count > 1 else label for label, count in Counter(labels).items()]
        return ", ".join(labels)

    def ms(self, times: NodeTimes) -> float:
        nodes = ((fused, node) for fused, region in self.sites for node in region.nodes)
        keys = {(fused.history.label, fused.final_names.get(node.name, "")) for fused, node in nodes}
        for fused, region in self.sites if self.in_hooks else ():
            keys |= {(fused.history.label, kernel.operations[0]) for kernel in fused.kernels(region)}
        return sum(spent) if (spent := [times[key] for key in keys if key in times]) else math.nan

    def as_scheduled(self) -> tuple[int, str]:
        """The bytes that really pass between the chains' kernels, and whether Inductor has fused the first chain."""
        saved = 0
        for fused, region in self.sites:
            inner = {fused.final_names.get(node.name) for node in region.nodes if node not in region.outputs}
            boundaries = fused.history.schedule.boundaries if fused.history.schedule else ()
            saved += sum(each.nbytes for each in boundaries if each.passes_value and each.value in inner)
        if not (count := len(self.sites[0][0].kernels(self.sites[0][1]))):
            return saved, "unknown"
        return saved, "yes" if count == 1 else "partly" if count < len(self.kernels) else "no"

    def rank(self, times: NodeTimes) -> tuple[float, int]:
        """Such ops wait for memory, so the time to gain is about the share of their bytes that need not move."""
        if self.in_hooks:
            return 0.0 if math.isnan(ms := self.ms(times)) else ms, self.as_scheduled()[0]
        moved = needed = 0
        for fused, region in self.sites:
            by_name = fused.step.after.by_name
            moved += cost_of(fused.records(region), by_name).nbytes
            needed += sum(by_name[node.name].nbytes for node in (*region.inputs, *region.outputs))
        gain = self.ms(times) * (moved - needed) / max(moved, 1)
        return 0.0 if math.isnan(gain) else gain, moved - needed


def opportunities(setup: Setup, can_run: bool) -> Opportunities:
    compiler, in_hooks, times = setup.compiler, setup.settings.in_hooks, NodeTimes()
    notes = [_IN_INDUCTOR] * in_hooks
    if in_hooks:
        compiler.compile(setup.settings)  # a replay has no kernels
    chains = _groups(fused_graphs(compiler, setup.settings), setup.settings)
    groups = [group for group in chains if not group.is_constant]
    if not can_run:
        notes.append("This model cannot run here, so nothing was timed, and the rows are ranked by bytes.")
    elif groups:
        report("Profiling")
        with setup.sandbox() as sandbox:
            times = inductor_times(setup, sandbox)[1] if in_hooks else node_times(setup, sandbox)
    groups.sort(key=lambda group: group.rank(times), reverse=True)
    maker, rows = PatternMaker(compiler, setup.settings), {}
    for group in groups[:_MOST_ROWS]:
        report(f"Making a pattern of {group.ops}")
        left_out = f"Left out: {group.ops} ({group.kernels[-1].where})."
        try:
            proven = maker.make(group.sites, only_these=True)
        except UsageError as error:
            notes.append(f"{left_out} {error}")
            continue
        if proven.bytes_saved <= 0:
            notes.append(f"{left_out} With it fused, no fewer bytes move.")
            continue
        saved, answer = group.as_scheduled() if in_hooks else (proven.bytes_saved, _inductors_answer(group))
        if answer in ("partly", "no"):
            notes.append(
                f"Inductor leaves {group.ops} in several loops. It also generates the kernel of "
                f"{proven.pattern.name}, so it may take one of your own to save all of those bytes."
            )
        if proven.displaces:
            notes.append(f"{proven.pattern.name} also takes sites from other patterns.")
        if proven.sites < len(group.sites):
            notes.append(f"{proven.pattern.name} fires at only {proven.sites} of {len(group.sites)} such chains.")
        rows[proven.pattern] = (group.ops, proven.sites, saved, group.ms(times), answer, group.kernels[0].where)
    firing = maker.firing_afresh(list(rows))
    notes += [f"Left out: {rows[p][0]}, as it does not fire in a new compile." for p in rows if p not in firing]
    if len(groups) > _MOST_ROWS:
        notes.append(f"{len(groups) - _MOST_ROWS} more kinds of chain rank lower. They show once these are added.")
    if constant := [group for group in chains if group.is_constant]:
        ops = sum(len(group.kernels) * len(group.sites) for group in constant)
        setting = "torch._inductor.config.freezing" if in_hooks else 'lab.passes["freeze"]'
        notes.append(f"Chains of {ops} ops in all read only weights. {setting} = True computes them once.")
    notes += worsenings(compiler.trace(setup.settings).steps)
    table = Table([(*rows[pattern], pattern) for pattern in firing], columns=_COLUMNS)
    return Opportunities(table, device_name(setup.workload.device()), tuple(notes))


def _groups(graphs: Iterable[Fused], settings: Settings) -> list[_Group]:
    sites = []
    for fused in graphs:
        varying = _varying(fused)
        # Inductor's hook applies the added patterns once, so none of them meets what another has made.
        made = (fused.history.rewritten.get(rule.name, ()) for rule in settings.rules if settings.in_hooks)
        for region in find_chains(fused.graph, set(fused.final_names).difference(*made)):
            is_constant = not (settings.freezes or fused.history.part_of) and region.nodes[-1].name not in varying
            sites.append(((is_constant, _form(fused, region)), (fused, region)))
    return [_Group(alike, settings.in_hooks, is_constant) for (is_constant, _), alike in grouped(sites).items()]


def _varying(fused: Fused) -> set[str]:
    """The nodes that depend on something other than weights and constants."""
    weights, graph = fused.history.state.describer.origin.weights, fused.graph
    inputs = [node for node in graph.find_nodes(op="placeholder") if origin.input_position(node) not in weights]
    sources = [node for node in graph.nodes if node.op == "call_function" and not is_pure(node)]
    return {node.name for node in reachable([*inputs, *sources], lambda node: node.users)}


def _form(fused: Fused, region: Region) -> object:
    """A key that is equal for chains with the same ops, literals, dtypes and wiring."""
    place = {node: index for index, node in enumerate((*region.inputs, *region.nodes))}
    calls = [(n.target, repr(fx.map_arg((n.args, n.kwargs), lambda used: (place[used],)))) for n in region.nodes]
    dtypes = [fused.step.after.by_name[node.name].dtype for node in region.inputs]
    return tuple(calls), tuple(dtypes), tuple(place[node] for node in region.outputs)


def _inductors_answer(group: _Group) -> str:
    """Whether Inductor's scheduler, given the chain alone, fuses it. One op, such as a softmax, may need many loops."""
    region = group.sites[0][1]
    with attempt(f"having Inductor schedule {group.ops}"):
        if (together := _count_loops(region)) <= 1:
            return "yes"
        apart = [_count_loops(region_of({node, *items_of(node)})) for node in region.nodes if not is_free(node)]
        return "yes" if together <= max(apart) else "partly" if together < sum(apart) else "no"
    return "unknown"


def _count_loops(region: Region) -> int:
    from fxlab.explain.ways_out import kernels_of  # which binds many of the scheduler's private names

    def call(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return (reference_of(node.target) or function_of(node))(*args, **kwargs)

    with inductor.stock_passes():
        return kernels_of(region, call, {})
