"""Making a pattern of some nodes of a lab's graph, and running the passes with it to see that it fires."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import fx

from fxlab.check.changes import counterparts_in
from fxlab.compiler.protocol import NO_HOOK, Compiler
from fxlab.compiler.settings import Settings
from fxlab.errors import FxlabError, UsageError, WrongTypeError, brief, log, unknown_name
from fxlab.graph._torch.config import POST_GRAD_HOOK
from fxlab.graph.history import History
from fxlab.graph.nodes import namespace_of, op_name, reachable, tensor_of
from fxlab.graph.region import Region
from fxlab.graph.source import Function
from fxlab.patterns import from_nodes
from fxlab.patterns.chains import is_free, refusal, region_of, selected_region
from fxlab.patterns.generated import GeneratedKernel, without_digest
from fxlab.patterns.user import Pattern, numbered
from fxlab.progress import report
from fxlab.trace.cost import cost_of
from fxlab.trace.kernels import ScheduledKernel
from fxlab.trace.records import Node, Step

_MOST_WORDS = 4  # of a pattern's name


@dataclass(frozen=True)
class Fused:
    """A graph as the patterns leave it. A new pattern meets these nodes, and not those that later passes make."""

    history: History
    step: Step

    @cached_property
    def graph(self) -> fx.Graph:
        return self.history.state_of(self.step.after).module().graph

    @cached_property
    def nodes(self) -> dict[str, fx.Node]:
        return {node.name: node for node in self.graph.nodes}

    @cached_property
    def final_names(self) -> dict[str, str]:
        """What each node that is still there at the end is called then. An in-place op has taken another name."""
        final, names = self.history.state.snapshot, self.step.after.by_name
        found = {name: name for name in names if name in final.by_name}
        for made in (node for node in final.nodes if node.name not in names and node.label.endswith("_")):
            gone = (old for old in self.step.after.nodes if old.name not in found and f"{old.label}_" == made.label)
            if old := next((old for old in gone if (old.module, old.source) == (made.module, made.source)), None):
                found[old.name] = made.name
        return found

    def records(self, region: Region) -> list[Node]:
        return [self.step.after.by_name[node.name] for node in region.nodes]

    def kernels(self, region: Region) -> list[ScheduledKernel]:
        """Those in which Inductor computes some of the region."""
        names = {self.final_names.get(node.name) for node in region.nodes if not is_free(node)}
        kernels = self.history.schedule.kernels if self.history.schedule else ()
        return [kernel for kernel in kernels if names.intersection(kernel.nodes)]

    @cached_property
    def counterparts(self) -> dict[fx.Node, fx.Node]:
        """For a node here, the one that had its value before the patterns ran."""
        steps = [step for step in self.history.steps if step.rewrites and step.stage == self.step.stage]
        before = self.history.state_of((steps or [self.step])[0].before).module().graph
        return counterparts_in(before, self.graph, [rewrite for step in steps for rewrite in step.rewrites])

    def with_whole_results(self, region: Region) -> Region:
        """A fused op may end in views, and only the last of those stands for a value of the model."""

        def next_view(node: fx.Node) -> list[fx.Node]:
            return [] if node in self.counterparts or len(node.users) > 1 else list(filter(is_free, node.users))

        return region_of({*region.nodes, *reachable(region.outputs, next_view)})

    def unfused(self, region: Region, names: Mapping[fx.Node, str]) -> Function | None:
        """The region as it was before the patterns ran, if it has fxlab's ops, and read the same values then."""
        ends = {*region.inputs, *region.outputs}
        if not any(map(is_fxlabs, region.nodes)) or not ends <= (old := self.counterparts).keys():
            return None
        inputs, outputs = {old[node] for node in region.inputs}, [old[node] for node in region.outputs]
        nodes = set(reachable(outputs, lambda node: set(node.all_input_nodes) - inputs))
        was = Region.of(nodes, outputs)
        if len(was.outputs) > len(outputs) or any(node.op != "call_function" or is_fxlabs(node) for node in nodes):
            return None
        old_names = {old[node]: name for node, name in names.items()}
        return from_nodes.search_function("unfused", was, old_names, {}, "plain")[0]


def short_name(op: str) -> str:
    return op.replace("convert_element_type", "cast")


def is_fxlabs(node: fx.Node) -> bool:
    return namespace_of(node.target) == "fxlab"


def fused_graphs(compiler: Compiler, settings: Settings) -> list[Fused]:
    # Inductor sorts the graph that its last hook leaves, and does so also if the hook is empty.
    applying = {"stable_sort"} if settings.in_hooks else {p.name for p in settings.passes if p.applies_patterns}
    found = []
    for history in compiler.histories(settings):
        if steps := [step for step in history.steps if step.name in applying and not step.skipped]:
            found.append(Fused(history, steps[-1]))
    if not found and settings.in_hooks:
        raise UsageError(NO_HOOK.format(compiler.name))
    if not found:
        raise UsageError("No pass of this lab applies patterns, so a new one could not fire. Switch `fuse` on.")
    return found


class Proven(NamedTuple):
    """A pattern, and what adding it does to the lab's graphs."""

    pattern: Pattern
    sites: int
    bytes_saved: int
    displaces: bool  # whether other patterns rewrite less with it


class PatternMaker:
    """Writes patterns from sites, each with a name of its own, and runs the lab's passes to see that they fire."""

    def __init__(self, compiler: Compiler, settings: Settings) -> None:
        self._compiler, self._settings = compiler, settings
        self._names = {switch.name for switch in compiler.switches(settings)}
        self._counts, self._bytes, _ = self._outcome(settings, "")

    def make(self, sites: list[tuple[Fused, Region]], only_these: bool) -> Proven:
        """`sites` are equal. With `only_these`, the pattern is kept from sites of other shapes, if it has any."""
        if any(map(is_fxlabs, sites[0][1].nodes)):
            sites = [(fused, fused.with_whole_results(region)) for fused, region in sites]
        region, problem = sites[0][1], "torch's matcher does not find them by the function that is written from them"
        name, names = self._name_for(region), from_nodes.parameter_names(region, {})
        in_hook = [from_nodes.Use(POST_GRAD_HOOK, keeps_no_ops) for keeps_no_ops in (False, True)]
        uses = in_hook if self._settings.in_hooks else [from_nodes.Use()]
        for use, style in itertools.product(uses, from_nodes.STYLES[1:]):
            try:
                search, _ = from_nodes.search_function(name.removeprefix("fused_"), region, names, {}, style)
                if found := self._proven(name, search, use, sites, only_these):
                    self._names.add(name)
                    return found
            except FxlabError as error:
                log.debug("A pattern cannot be made in the %s style", style, exc_info=True)
                problem = brief(error.__cause__) if error.__cause__ else str(error).rstrip(".")
        symbolic = any(isinstance(size, str) for node in sites[0][0].records(region) for size in node.shape or ())
        remedy = "Explore with dynamic=False, or select fewer nodes" if symbolic else "Select fewer nodes"
        raise refusal(problem, remedy)

    def firing_afresh(self, patterns: list[Pattern]) -> list[Pattern]:
        """Those that also fire in a new compile of the model. On Inductor, `make` has only seen them in a replay."""
        from fxlab.compiler.other import OtherBackend  # which brings its watchers along

        if not (patterns and isinstance(self._compiler, OtherBackend)):
            return patterns
        report("Compiling anew, to see the patterns fire")
        settings = self._settings.adding(patterns)
        for rule in settings.rules[len(self._settings.rules) :]:
            for entry in rule.entries:  # so that none takes another's sites
                vars(entry)["apply"] = lambda *_: None
        matched = {name for step in self._compiler.fresh_trace(settings).steps for name, count in step.matched if count}
        return [pattern for pattern in patterns if pattern.name in matched]

    def _proven(
        self, name: str, search: Function, use: from_nodes.Use, sites: list[tuple[Fused, Region]], only_these: bool
    ) -> Proven | None:
        """The pattern, if it fires. It gets a guard on shapes only where it would otherwise do too much."""
        names = from_nodes.parameter_names(sites[0][1], {})
        inputs = [[tensor_of(node) for node in from_nodes.parameter_names(region, {})] for _, region in sites]
        unfused = sites[0][0].unfused(sites[0][1], names)

        def tried(guard: Function | None) -> Proven | None:
            pattern = from_nodes.WrittenPattern(
                search, GeneratedKernel(search), inputs[0], name=name, guard=guard, unfused=unfused
            )
            pattern.written_for(use)
            counts, moved, matched = self._outcome(self._settings.adding([pattern], first=True), name)
            # Any one node will do: a node that another pattern made is named by a count, which this one can shift.
            if not any(node.name in matched[fused.history.label] for fused, region in sites for node in region.nodes):
                return None
            return Proven(pattern, counts[name], self._bytes - moved, bool(self._counts - counts))

        free = tried(None)
        if free and (free.displaces or (only_these and free.sites > len(sites))):
            same_shapes = from_nodes.guard_from(from_nodes.layout_guard(list(names.values()), inputs, ["shape"]))
            return tried(same_shapes) or free
        return free

    def _outcome(self, settings: Settings, name: str) -> tuple[Counter[str], int, dict[str, set[str]]]:
        """Each pattern's rewrites, the bytes that the graphs move, and in each graph the nodes that `name` took."""
        trace, histories = self._compiler.trace(settings), self._compiler.histories(settings)
        moved = sum(cost_of(graph.nodes, graph.by_name).nbytes for graph in trace.running_graphs().values())
        return trace.rewrite_counts(), moved, {h.label: h.rewritten.get(name, set()) for h in histories}

    def _name_for(self, region: Region) -> str:
        words = (short_name(without_digest(op_name(node)).strip("_")) for node in region.nodes if not is_free(node))
        return numbered("_".join(["fused", *list(dict.fromkeys(words))[:_MOST_WORDS]]), self._names)


def pattern_from(compiler: Compiler, settings: Settings, names: Iterable[str], label: str | None) -> Pattern:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise WrongTypeError(f"pattern_from takes a list of node names, such as ['gelu', 'mul_3'], not {names!r}.")
    wanted = [name.name if isinstance(name, Node) else name for name in names]
    if not wanted or not all(isinstance(name, str) for name in wanted):
        raise WrongTypeError(f"pattern_from takes one node name or more, such as ['gelu', 'mul_3'], not {wanted!r}.")
    graphs = {fused.history.label: fused for fused in fused_graphs(compiler, settings)}
    if label is not None and label not in graphs:
        raise unknown_name("graph that patterns run on", label, graphs)

    def known(fused: Fused) -> int:
        return sum(name in fused.history.state.snapshot.by_name or name in fused.nodes for name in wanted)

    fused = max(reversed(graphs.values()), key=known) if label is None else graphs[label]
    region = selected_region(_node_called(name, fused) for name in wanted)
    if settings.in_hooks and (ours := next(filter(is_fxlabs, region.nodes), None)):
        raise refusal(f"{ours.name} is an op of fxlab's, which stock Inductor's graph lacks", "Leave it out")
    maker = PatternMaker(compiler, settings)
    if not (patterns := maker.firing_afresh([maker.make([(fused, region)], only_these=False).pattern])):
        raise refusal("it fires on the recorded graph, and not in a new compile", "Call lab.refresh(), and ask again")
    return patterns[0]


def _node_called(name: str, fused: Fused) -> fx.Node:
    earlier = next((old for old, new in fused.final_names.items() if new == name), None)
    if earlier or name in fused.nodes:
        return fused.nodes[earlier or name]
    history = fused.history
    if taker := next((pattern for pattern, taken in history.rewritten.items() if name in taken), None):
        raise refusal(f"the pattern {taker} has rewritten {name}", f"Switch {taker} off, or select what it made")
    for step in history.steps:
        if name in step.before.by_name and name not in step.after.by_name:
            raise refusal(f"the pass {step.name} removes {name}", "Select nodes of the last graph")
        if name in step.after.by_name and name not in step.before.by_name:
            raise refusal(f"the pass {step.name} makes {name} after the patterns have run", "Leave it out")
    raise unknown_name(f"node of {history.label}", name, history.state.snapshot.by_name)
