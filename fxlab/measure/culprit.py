"""Finding the first step after which a graph is wrong, and the rewrite within it, by running the recorded graphs."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from fxlab.check.changes import Change
from fxlab.check.judge import MEMORY, Finding
from fxlab.check.pair import Disagreement
from fxlab.check.sandbox import Sandbox
from fxlab.compiler.protocol import GraphCall
from fxlab.errors import RunError, attempt, brief, log
from fxlab.graph._torch import dynamo, graphs, hooks, inductor, matcher, origin, shapes
from fxlab.graph.history import GraphState, History, Moment, Sweep
from fxlab.measure.base import Setup
from fxlab.measure.rerun import CannotTell, NodeError, Reference, node_errors
from fxlab.progress import report
from fxlab.recording.recorder import Recorder, rewrite_that_broke, used_too_early
from fxlab.recording.watchers.everything import PATTERNS, WATCHERS
from fxlab.trace.records import LOWERING, Rewrite, Step


@dataclass(frozen=True)
class Fault:
    """A step before which a graph is right, and after which it is not. Without a `problem`, it is a suspect."""

    call: GraphCall
    history: History
    step: Step
    reference: Reference | None  # at the level of the step's `before`
    problem: str = ""
    site: Rewrite | None = None
    errors: list[NodeError] = field(default_factory=list)
    raises: bool = False  # whether the graph cannot even run
    at_site: tuple[Change, Disagreement] | None = None  # if the graph's results hide it, and only its site shows it

    @property
    def states(self) -> tuple[GraphState, GraphState]:
        """Before and after the step."""
        return self.history.state_of(self.step.before), self.history.state_of(self.step.after)

    @property
    def culprit(self) -> str:
        return self.site.pattern if self.site else self.step.name

    @property
    def first_wrong(self) -> NodeError | None:
        return next((error for error in self.errors if error.wrong), None)


class StepSearch:
    """`unchecked` names the steps whose graphs could not be run."""

    _checks_lowering = True

    def __init__(self, setup: Setup, sandbox: Sandbox, wrong: Sequence[Finding] = ()) -> None:
        """`wrong` is what the whole call has shown."""
        self._setup, self._sandbox = setup, sandbox
        self._compares_memory = any(finding.value.startswith(MEMORY) for finding in wrong if finding.ok is False)
        self._checks_fakes = any(finding.raised for finding in wrong)
        self.unchecked: dict[str, None] = {}

    def first_fault(self, calls: Sequence[GraphCall]) -> Fault | None:
        return next((fault for call in calls for fault in self._faults(call)), None)

    def is_to_check(self, step: Step) -> bool:
        return step.changed

    def _faults(self, call: GraphCall) -> Iterator[Fault]:
        captured = self._reference(call.captured, call.inputs)
        saved: dict[str, object] = {}  # what the forward graph hands to the backward one
        for history in call.histories:
            # The inputs of a subgraph are known only inside its op, and those of a piece only inside the backend.
            if history.label.partition(" #")[0].endswith("subgraph") or history.state.describer.origin.cut_from:
                self.unchecked |= dict.fromkeys(step.name for step in history.steps if self.is_to_check(step))
                continue
            first = history.state_of(history.steps[0].before)
            reference = captured if _at_torch_level(first) else self._lowered(call, history, first, saved)
            if reference and reference is not captured and history.label not in call.aten_inputs:
                yield from self._lowering_faults(call, history, None, captured, reference)
            for step in history.steps:
                if step.retraced and reference is captured and not _at_torch_level(history.state_of(step.after)):
                    reference = self._lowered(call, history, history.state_of(step.after), saved)
                    if reference:
                        yield from self._lowering_faults(call, history, step, captured, reference)
                    elif step.name != LOWERING and self._checks_lowering:  # the backend's own tracing, as by make_fx
                        self.unchecked[step.name] = None
                elif step.error:
                    yield Fault(call, history, step, reference, step.error, rewrite_that_broke(step), raises=True)
                elif self.is_to_check(step) and reference:
                    yield from self._step_faults(Fault(call, history, step, reference), reference)
                elif self.is_to_check(step):
                    self.unchecked[step.name] = None
            if reference and history.part_of:
                saved |= _results_by_name(reference)

    def _reference(self, state: GraphState, inputs: Sequence[object]) -> Reference:
        return Reference(state, inputs, self._sandbox, self._setup, self._compares_memory, self._checks_fakes)

    def _lowered(
        self, call: GraphCall, history: History, state: GraphState, saved: dict[str, object]
    ) -> Reference | None:
        """The first ATen state of a graph, with inputs. None if it cannot be run."""
        if history.label in call.aten_inputs:
            return self._reference(state, call.aten_inputs[history.label])
        with attempt(f"running the first ATen graph of {history.label}"):
            nodes = state.module().graph.find_nodes(op="placeholder")
            reference = self._reference(state, [_aten_input(node, call, saved) for node in nodes])
            _ = reference.expected
            return reference
        return None

    def _lowering_faults(
        self, call: GraphCall, history: History, step: Step | None, captured: Reference, lowered: Reference
    ) -> Iterator[Fault]:
        """AOTAutograd traces with the backend's decompositions, and those may be wrong."""
        if not self._checks_lowering:
            return
        positions = origin.output_positions(lowered.state.module().graph)
        pairs = {f"result[{ours}]": f"result[{theirs}]" for ours, theirs in positions.items()}
        pairs = {ours: pairs[ours] for ours in pairs if ours in lowered.expected and pairs[ours] in captured.expected}
        expected = {theirs: captured.expected[theirs] for theirs in pairs.values()}
        found = {theirs: lowered.expected[ours] for ours, theirs in pairs.items()}
        for finding in (finding for finding in captured.judge_of(expected).compare(found) if finding.ok is False):
            before, after = captured.state, lowered.state
            if step is None:  # a forward graph's history begins after the lowering
                after = before.retraced_as(after.module().graph)
                step = Step(history.label, "aot", LOWERING, before.snapshot, after.snapshot, retraced=True)
            else:
                before = history.state_of(step.before)
            errors = node_errors(captured, before, after, lowered)
            yield Fault(call, history, step, captured, f"{finding.value}: {finding.problem}", errors=errors)

    def _step_faults(self, suspect: Fault, reference: Reference) -> Iterator[Fault]:
        step, (before, after) = suspect.step, suspect.states
        report(f"Checking {step.graph} after {step.name}")
        try:
            wrong = reference.problem_of(after)
        except CannotTell:
            self.unchecked[step.name] = None
            return
        if wrong and not _is_put_right(suspect, reference):
            if self.unchecked and _is_right(reference, before) is None:  # the fault may be older than this step
                return
            by_node = self._setup.is_alone and not step.retraced
            errors = node_errors(reference, before, after, reference) if by_node else []
            fault = replace(suspect, problem=wrong.problem, errors=errors, raises=wrong.raised)
            yield replace(fault, site=_first_wrong_rewrite(fault, reference))


def _is_put_right(suspect: Fault, reference: Reference) -> bool:
    """A pass may leave work for a later one, such as a placeholder op that only that one can resolve."""
    steps = list(itertools.dropwhile(lambda step: step is not suspect.step, suspect.history.steps))
    last = steps[-1].after
    if last is suspect.step.after or any(step.error or step.retraced for step in steps) or used_too_early(last):
        return False
    return bool(_is_right(reference, suspect.history.state_of(last)))


def _is_right(reference: Reference, state: GraphState) -> bool | None:
    """None if that state cannot be run."""
    try:
        return not reference.problem_of(state)
    except CannotTell:
        return None


def _first_wrong_rewrite(fault: Fault, reference: Reference) -> Rewrite | None:
    """None if the pass's own code did it, and none of its patterns."""
    own = set(map(id, fault.step.rewrites))
    for sweep in fault.history.sweeps:
        if not any(id(rewrite) in own for rewrite in sweep.rewrites):
            continue
        if reference.problem_of(sweep.state):
            return None
        if not sweep.can_repeat:
            return _nearest_rewrite(fault, sweep)

        def is_wrong_after(count: int, sweep: Sweep = sweep) -> bool:
            report(f"Checking {fault.step.name}, after {count} of its rewrites")
            return bool(reference.problem_of(_repeated(sweep, count)))

        try:
            index = bisect.bisect_left(range(1, len(sweep.rewrites) + 1), True, key=is_wrong_after)
        except RunError:
            raise
        except Exception as error:
            log.info("The rewrites of %s cannot be repeated: %s", fault.step.name, brief(error))
            return _nearest_rewrite(fault, sweep)
        if index < len(sweep.rewrites):
            # The matcher goes backwards. Of a pattern's wrong sites, name the one at which the results first depart.
            found, nearest = sweep.rewrites[index], _nearest_rewrite(fault, sweep)
            return nearest if nearest and nearest.pattern == found.pattern else found
    return None


def _repeated(sweep: Sweep, count: int) -> GraphState:
    """The graph after only the first rewrites of a sweep."""
    gm, state = sweep.state.resume()
    recorder, mode = Recorder(most_rewrites=count), graphs.fake_mode_of(gm.graph)
    graph = recorder.graphs.adopt(History(sweep.step, moments=[Moment(sweep.step, state)]), gm)
    with (
        hooks.unobserved(),
        recorder.watching({PATTERNS: WATCHERS[PATTERNS]}),
        torch.no_grad(),
        graphs.without_autocast(),
        inductor.pass_environment(mode),
        shapes.noting_assumptions(mode),
    ):
        matcher.pass_of(entry for _, entry in sweep.entries if id(entry) not in sweep.off).apply(gm)
    if len(graph.history.sweeps[0].rewrites) != count:
        raise CannotTell("its handlers do not do the same a second time")
    return graph.history.state


def _nearest_rewrite(fault: Fault, sweep: Sweep) -> Rewrite | None:
    """The one that made the first wrong node, or an input of it."""
    if fault.first_wrong is None:
        return sweep.rewrites[0] if len(sweep.rewrites) == 1 else None
    node = fault.first_wrong.node
    made_by = {added.name: rewrite for rewrite in sweep.rewrites for added in rewrite.added}
    return next((made_by[name] for name in (node.name, *node.inputs) if name in made_by), None)


def _aten_input(node: fx.Node, call: GraphCall, saved: dict[str, object]) -> object:
    if node.name in saved:
        return saved[node.name]
    if origin.input_position(node) is not None:
        return origin.input_value(node, call.inputs)
    like = graphs.value_of(node)
    if not origin.is_tangent(node) or not isinstance(like, torch.Tensor):
        raise CannotTell(f"no value is known for its input {node.name}")
    generator = torch.Generator().manual_seed(0)
    values = torch.randn([shapes.size_hint(size) for size in like.shape], generator=generator)
    strides = [shapes.size_hint(stride) for stride in like.stride()]
    return torch.empty_strided(values.shape, strides, dtype=like.dtype, device=like.device).copy_(values)


def _results_by_name(forward: Reference) -> dict[str, object]:
    """The partitioner gives a saved value the same name in the forward and the backward graph."""
    results = graphs.pytree.tree_leaves(forward.state.module().graph.output_node().args[0])
    named = {f"result[{index}]": node.name for index, node in enumerate(results) if isinstance(node, fx.Node)}
    return {name: forward.expected[place] for place, name in named.items() if place in forward.expected}


def _at_torch_level(state: GraphState) -> bool:
    return dynamo.is_at_torch_level(state.module().graph)
