"""Checking what the user's own patterns and passes changed, site by site.

A model's results can hide a wrong rewrite: later layers drown it in their rounding, or the example lacks the values
that show it. So each site is compared alone, on its real values and on values at the edges.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from fxlab.check.changes import changes_between
from fxlab.check.edges import REAL
from fxlab.check.float64 import InFloat64
from fxlab.check.pair import Disagreement
from fxlab.check.rounding import differs_as_real_numbers
from fxlab.check.samples import CannotRun
from fxlab.check.sandbox import Sandbox
from fxlab.errors import brief
from fxlab.graph._torch import dynamo
from fxlab.graph.names import Identity
from fxlab.graph.state import GraphState
from fxlab.measure.base import Setup
from fxlab.measure.culprit import Fault, StepSearch
from fxlab.measure.rerun import NodeError, Reference, module_to_run
from fxlab.progress import report
from fxlab.trace.records import Rewrite, Step

_log = logging.getLogger(__name__)

_MOST_KINDS = 32  # of sites, in one verification
_INDUCTORS_STAGES = ("pre-grad", "joint", "post-grad")


class SiteSearch(StepSearch):
    """`unchecked` names the steps with a site that could not be judged."""

    _checks_lowering = False

    def __init__(self, setup: Setup, sandbox: Sandbox) -> None:
        super().__init__(setup, sandbox)
        self._kinds: set[str] = set()
        self._built_in = {item.name for item in setup.settings.passes if not item.source}

    def is_to_check(self, step: Step) -> bool:
        return step.changed and not step.retraced and bool(self._is_users_pass(step) or _users_rewrites(step))

    def _is_users_pass(self, step: Step) -> bool:
        if self._setup.compiler.targets:  # then the settings say which passes there are
            return step.switchable and step.name not in self._built_in
        return step.stage not in _INDUCTORS_STAGES or any("custom" in name for name in (*step.within, step.name))

    def _step_faults(self, suspect: Fault, reference: Reference) -> Iterator[Fault]:
        report(f"Checking the sites of {suspect.step.name}")
        try:
            yield from self._site_faults(suspect, reference)
        except Exception as error:  # as the whole call was right, a graph that cannot run alone is no fault
            _log.info("The sites of %s cannot be checked: %s", suspect.step.name, brief(error))
            self.unchecked[suspect.step.name] = None

    def _site_faults(self, suspect: Fault, reference: Reference) -> Iterator[Fault]:
        step, (before, after) = suspect.step, suspect.states
        old, new = module_to_run(before), module_to_run(after)
        rewrites = {name: rewrite for rewrite in _users_rewrites(step) for name in rewrite.matched}
        changes = []
        for change in changes_between(old.graph, new.graph, step.rewrites):
            is_users = self._is_users_pass(step) or any(node.name in rewrites for node in change.old.nodes)
            if is_users and change.signature not in self._kinds:
                self._kinds.add(change.signature)
                changes += [change] if len(self._kinds) <= _MOST_KINDS else []
        if len(self._kinds) > _MOST_KINDS:
            self.unchecked[step.name] = None
        real = reference.values_of(before, {node.name for change in changes for node in change.old.inputs})
        for change in changes:
            site = next((rewrites[node.name] for node in reversed(change.old.nodes) if node.name in rewrites), None)
            try:
                found = change.disagreement(inputs := {node: real[node.name] for node in change.old.inputs})
                if not change.takes_made_up_values(inputs):
                    self.unchecked[step.name] = None
                # A pattern must equal what it matched. A pass may make up for one change with another.
                if found and (site or _cannot_be_made_up_for(found) or _shows(reference, before, after)):
                    errors = [NodeError(step.after.by_name[change.new.outputs[0].name], math.nan, True)]
                    yield replace(suspect, problem=str(found), site=site, errors=errors, at_site=(change, found))
            except CannotRun as error:
                _log.info("A site of %s cannot be checked, as %s", step.name, error)
                self.unchecked[step.name] = None


def _users_rewrites(step: Step) -> list[Rewrite]:
    return [rewrite for rewrite in step.rewrites if Identity(rewrite.pattern, rewrite.source).is_users]


def _cannot_be_made_up_for(found: Disagreement) -> bool:
    """On its real values the site is right, or is right but for its precision."""
    return found.trial is not REAL or found.is_only_less_precise


def _shows(reference: Reference, before: GraphState, after: GraphState) -> bool:
    """Whether the whole graph computes other real numbers after the step, however slightly."""
    old, new = before.attributes(), after.attributes()
    if any(old.get(name) is not value for name, value in new.items()):
        raise CannotRun("the step has made constants of its own")
    if reference.problem_of(after):
        holds_weights = any(isinstance(value, nn.Parameter | nn.Module) for value in new.values())
        if holds_weights or dynamo.is_at_torch_level(after.module().graph):
            raise CannotRun("the step may have changed the weights too")
        return True
    modes = (InFloat64(keeps_casts=False), InFloat64(keeps_casts=False))
    wanted, got = (reference.run(state, mode) for state, mode in zip((before, after), modes, strict=True))
    if not all(mode.is_exact for mode in modes):
        raise CannotRun("the graph cannot run in float64")
    return any(differs_as_real_numbers(got.get(place), value, value, 0.0) for place, value in wanted.items())
