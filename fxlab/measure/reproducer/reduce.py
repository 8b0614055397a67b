"""Delta debugging: dropping as many of a captured graph's ops as can go while the rest still fails.

Each trial is a compile. torch's own minifier starts from the whole graph, and has no deadline. For two wrong ops among
the 317 of a small Llama it needs 55 trials of 2,445 ops in all. This needs 3 trials of 4 ops where the wrong rewrite
is known, and 29 trials of 844 ops where it is not.
"""

import operator
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import fx

from fxlab.check.sandbox import sandbox_for
from fxlab.check.workload import Workload
from fxlab.compiler.protocol import CompileFailed
from fxlab.errors import FxlabError, brief, log
from fxlab.graph._torch import dynamo, graphs, origin
from fxlab.graph.region import Region
from fxlab.graph.source import Body, NotWritable, Script, fresh_name, known_expression
from fxlab.measure.base import Setup
from fxlab.measure.culprit import Fault, StepSearch
from fxlab.measure.reproducer.script import OWN_NAMES, Program, Reproducer, program_of, recipe, run_here
from fxlab.measure.rerun import Reference, module_to_run
from fxlab.progress import report, reporting_to

Ops = list[fx.Node]


class Parts:
    """Writes some ops of a captured graph as a program. It has run the graph once, so it can make up any value."""

    def __init__(self, captured: Reference, freezes: bool) -> None:
        graph, self._records = module_to_run(captured.state).graph, captured.state.snapshot.by_name
        self._recipes: dict[str, str] = {}  # by the node's name, the source that makes a tensor like its own
        self._literals: dict[str, str] = {}  # and for the other values that can be written, their source
        weights = captured.state.describer.origin.weights if freezes else ()
        self._weights = {name for position, name in enumerate(captured.inputs) if position in weights}
        for node in graph.find_nodes(op="get_attr"):
            self._note(node.name, graphs.attribute_of(node))
        for name, value in captured.inputs.items():
            self._note(name, value)
        captured.run(captured.state, on_node=lambda node, value: self._note(node.name, value))
        calls = [node for node in graph.nodes if node.op.startswith("call")]
        self.modes = [node for node in calls if dynamo.sets_a_mode(node.target)]
        self.ops = [node for node in calls if node not in self.modes and self._can_write(node)]

    def _note(self, name: str, value: object) -> None:
        if isinstance(value, torch.Tensor):
            self._recipes[name] = recipe(value)
        elif literal := known_expression(value):
            self._literals[name] = literal

    def _is_known(self, node: object) -> bool:
        return isinstance(node, fx.Node) and (node.name in self._recipes or node.name in self._literals)

    def _can_write(self, node: fx.Node) -> bool:
        """Control flow cannot be written, as its bodies are graphs of their own."""
        try:
            Script().expression(node.target)
        except NotWritable:
            return False
        return node.op != "call_module" and all(self._is_known(n) for n in node.all_input_nodes if n.op == "get_attr")

    def program(self, ops: Ops, with_modes: bool = True, only_last_results: bool = False) -> Program:
        """These ops alone. What they read from others becomes an input, and what others read of them a result."""
        # An item of a tuple that is no longer computed is itself made up.
        kept = {n for n in ops if n.target is not operator.getitem or n.args[0] in ops or self._is_known(n.args[0])}
        region = Region.of([*kept, *(self.modes if with_modes else ())])
        reads = {node: self._literals[node.name] for node in region.inputs if node.name in self._literals}
        inputs, weights, taken = dict[str, str](), dict[str, str](), Script(OWN_NAMES).taken
        for node in (node for node in region.inputs if node.name in self._recipes):
            model_name = node.op == "placeholder" and self._records[node.name].model_name
            reads[node] = name = fresh_name(model_name or f"{node.name}_value", taken)
            (weights if node.name in self._weights else inputs)[name] = self._recipes[node.name]
        is_inner = any if only_last_results else all
        tensors = [node for node in region.nodes if node.name in self._recipes]
        results = [node for node in tensors if not (node.users and is_inner(user in kept for user in node.users))]
        return program_of({"model": Body(region.nodes, tuple(results), reads)}, inputs, weights)


def _neighbourhoods(suspects: Ops, ops: Ops) -> Iterator[Ops]:
    """The suspects, then ever more of what surrounds them, and at last all. Small programs compile fastest."""
    allowed, near, steps = set(ops), set(suspects), 1
    while near and len(near) < len(ops) / 2:
        yield sorted(near)
        size = len(near)
        for _ in range(steps):
            near |= {other for node in near for other in (*node.all_input_nodes, *node.users) if other in allowed}
        steps *= 2
        if len(near) == size:
            break
    yield ops


def _reduce(ops: Ops, fails: Callable[[Ops], bool], deadline: float) -> Ops:
    """A subset of failing `ops` that still fails. Unless the time ran out, each op of it is needed for that."""
    pieces = 2
    while len(ops) > 1:
        for candidate in _smaller(ops, pieces):
            if time.monotonic() > deadline:
                return ops
            if fails(candidate):
                pieces = 2 if len(candidate) <= len(ops) / 2 else max(pieces - 1, 2)
                ops = candidate
                break
        else:
            if pieces >= len(ops):
                break
            pieces *= 2
    return ops


def _smaller(ops: Ops, pieces: int) -> Iterator[Ops]:
    """Each half alone, or all but one of more pieces. The ends go first, as the middle ties the rest together."""
    pieces = min(pieces, len(ops))
    bounds = [len(ops) * index // pieces for index in range(pieces + 1)]
    for index in sorted(range(pieces), key=lambda index: min(index, pieces - 1 - index)):
        yield [*ops[: bounds[index]], *ops[bounds[index + 1] :]]


class Failure(NamedTuple):
    """A small program that fails as the model does, and the step at fault in it."""

    script: Reproducer
    op_count: int
    fault: Fault | None


class Search:
    """Looks for the fewest ops of a captured graph that fail in the way the model does."""

    def __init__(self, setup: Setup, parts: Parts, fault: Fault | None) -> None:
        self._setup, self._parts, self._fault = setup, parts, fault
        self._best: Failure | None = None

    def smallest(self, deadline: float) -> Failure | None:
        """The search for a first failing part ignores the deadline: without one there is nothing to write."""
        if ops := next(filter(self._fails, _neighbourhoods(self._suspects(), self._parts.ops)), None):
            ops = _reduce(ops, self._fails, deadline)
            with_modes = bool(self._parts.modes) and not (time.monotonic() < deadline and self._fails(ops, False))
            if len(ops) > 1 and time.monotonic() < deadline:
                self._fails(ops, with_modes, only_last_results=True)
        return self._best

    def _suspects(self) -> Ops:
        """The ops of the captured graph that the wrong rewrite, or the first wrong node, was traced from."""
        fault = self._fault
        if fault is None:
            return []
        names = set(fault.site.matched if fault.site else ())
        if fault.first_wrong:
            names.add(fault.first_wrong.node.name)
        state, _ = fault.states
        by_name, records = {node.name: node for node in self._parts.ops}, fault.call.captured.snapshot.by_name
        places = {op: (records[op.name].module, records[op.name].stack) for op in self._parts.ops}
        suspects: set[fx.Node] = set()
        for node in (node for node in state.module().graph.nodes if node.name in names):
            sources = [(node.name, str(node.target)), *origin.sources_of(node)]
            traced_from = [by_name[n] for n, target in sources if n in by_name and str(by_name[n].target) == target]
            # A node that an earlier rewrite made knows only its line of the model.
            record = state.snapshot.by_name[node.name]
            suspects.update(traced_from[:1] or (op for op in places if places[op] == (record.module, record.stack)))
        return sorted(suspects)

    def _fails(self, ops: Ops, with_modes: bool = True, only_last_results: bool = False) -> bool:
        best = f", {self._best.op_count} fail so far" if self._best else ""
        report(f"Reducing, trying {len(ops)} ops{best}")
        try:
            failure = self._failure_of(self._parts.program(ops, with_modes, only_last_results), len(ops))
        except (NotWritable, FxlabError) as error:  # such as indices that, made up, are out of range
            log.debug("A part of %d ops cannot be tried: %s", len(ops), brief(error))
            return False
        if failure is None or (failure.fault and failure.fault.culprit) != (self._fault and self._fault.culprit):
            return False  # another fault is another report
        self._best = failure
        return True

    @reporting_to(None)  # the search reports its trials, and not what happens in each
    def _failure_of(self, program: Program, op_count: int) -> Failure | None:
        model = self._setup.workload
        script = Reproducer(program, grad=model.grad, autocast=model.autocast)
        names = run_here(script.definitions(), {})
        workload = Workload(names["model"], tuple(names["make_inputs"]()), {}, model.grad, model.autocast)
        compiler, settings = self._setup.compiler.on(workload, self._setup.settings), self._setup.settings
        setup = replace(self._setup, workload=workload, compiler=compiler, settings=replace(settings, observers=()))
        try:
            compiler.histories(setup.settings)
        except CompileFailed as failed:
            with sandbox_for(workload) as sandbox:
                fault = StepSearch(setup, sandbox).first_fault(failed.calls)
            return Failure(replace(script, raises=True), op_count, fault)
        with setup.sandbox() as sandbox:
            compiled = compiler.compile(setup.settings)
            findings = setup.findings(sandbox, setup.judge(sandbox), compiled)
            wrong = [finding for finding in findings if finding.ok is False]
            if not wrong:
                return None
            fault = StepSearch(setup, sandbox, wrong).first_fault(compiled.graph_calls(sandbox))
        error = max(finding.max_abs_error for finding in wrong)
        script = replace(script, error=error, raises=wrong[0].raised, draws_random_numbers=sandbox.draws_random_numbers)
        return Failure(script, op_count, fault)
