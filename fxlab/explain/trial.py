"""Asking torch's own matcher about one entry at one node of a copy, and noting how far it gets."""

import copy
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxlab._torch import matcher
from fxlab.errors import brief
from fxlab.evidence.entries import Refusal, info_of, verdict_of
from fxlab.evidence.names import name_of
from fxlab.explain.decision import Decision
from fxlab.graph.edit import Edit
from fxlab.graph.state import GraphState


@dataclass
class Outcome:
    # In order: skipped, structure, barrier, retrace, guard, handler, matched.
    stage: str = "skipped"
    detail: str = ""  # the matcher's message, an error, or the line that decided
    function: str = ""
    raised: bool = False
    nodes: list[fx.Node] = field(default_factory=list)
    retraced: matcher.PatternExpr | None = None
    refusal: Refusal | None = None


class _OnlyAt:
    """A pattern that is tried at one node only."""

    def __init__(self, pattern: matcher.PatternExpr, root: fx.Node, outcome: Outcome) -> None:
        self._pattern, self._root, self._outcome = pattern, root, outcome
        self.op, self.fns = root.op, [matcher.extract_target(root)]

    def match(self, node: fx.Node) -> Any:
        if node is not self._root:
            return matcher.FailedMatch("another node")
        match = self._pattern.match(node)
        if match:
            self._outcome.stage, self._outcome.nodes = "barrier", list(match.nodes)
        else:
            self._outcome.stage, self._outcome.detail = "structure", match.format_string.partition(":")[0].strip(" {}")
        return match


def try_at(
    entry: matcher.PatternEntry, root: fx.Node, *, obey_guard: bool = True, handler_on: GraphState | None = None
) -> Outcome:
    """The handler runs only if `handler_on` gives the state that the copy was made from."""
    outcome, trial = Outcome(), copy.copy(entry)
    parts = matcher.replacement_parts(entry)
    guard = info_of(entry).users_guard or parts.get("extra_check", entry.extra_check)

    def ask_guard(match: matcher.Match) -> Any:
        outcome.stage, outcome.function = "guard", name_of(guard)
        if not obey_guard:
            return True
        decision = Decision(guard)
        try:
            verdict = bool(decision.run(lambda: parts.get("extra_check", entry.extra_check)(match)))
        except Exception as error:
            outcome.raised, outcome.detail = True, f"{brief(error)}, {decision.account(raised=True)}"
            return False
        outcome.refusal = verdict_of(match).refusal
        outcome.detail = "" if verdict or outcome.refusal else decision.account()
        return verdict

    def trace(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is parts["replace_fn"] and outcome.stage == "guard":
            return fx.GraphModule({}, fx.Graph())  # the pattern has matched by now
        try:
            return parts["trace_fn"](function, *args, **kwargs)
        except Exception as error:
            outcome.raised, outcome.detail = True, brief(error)
            raise RuntimeError from error

    def check_replacement(match: matcher.Match) -> Any:
        outcome.stage = "retrace"
        check = matcher.check_with(
            entry, lambda pattern: setattr(outcome, "retraced", pattern), extra_check=ask_guard, trace_fn=trace
        )
        try:
            return check(match)
        except Exception as error:
            outcome.raised, outcome.detail = True, brief(error)
            return False

    def apply(match: matcher.Match, graph: fx.Graph, node: fx.Node) -> None:
        outcome.stage = "matched"
        handler = getattr(entry, "handler", None)
        if handler_on is None or handler is None:
            return
        decision, edit = Decision(handler), Edit(handler_on, match.nodes)
        outcome.function = name_of(handler)
        try:
            edit.watch(graph, lambda: decision.run(lambda: entry.apply(match, graph, node)))
        except Exception as error:
            outcome.stage, outcome.raised = "handler", True
            outcome.detail = f"{brief(error)}, {decision.account(raised=True)}"
        else:
            if not edit.changed():
                outcome.stage, outcome.detail = "handler", decision.account()

    trial.pattern, trial.apply = _OnlyAt(entry.pattern, root, outcome), apply
    trial.extra_check = check_replacement if parts else ask_guard
    for node in root.graph.nodes:
        node.meta.pop("mutation_region_id", None)
    try:
        matcher.pass_of([trial]).apply(root.graph)
    except Exception as error:  # the matcher itself, on a form that it cannot normalise
        outcome.stage, outcome.detail = "structure", brief(error)
    return outcome
