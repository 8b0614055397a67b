"""Running stock Inductor's passes again on captured graphs, with other switches and without generating code.

This gives only the picture. What runs is always a whole compile, which `other.py` checks the replay against.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from torch import fx

from fxlab.compiler.settings import Settings
from fxlab.errors import brief, log
from fxlab.graph._torch import config, inductor, matcher
from fxlab.graph.history import History
from fxlab.recording.recorder import Recorder
from fxlab.recording.watchers import everything
from fxlab.recording.watchers.named import NamedPasses
from fxlab.trace.records import SwitchKind, grouped

ADDED = "added_patterns"  # the pass that holds what `Lab.add` was given


class CannotReplay(Exception):
    """Its text completes the sentence "It was compiled again, as …"."""


@contextlib.contextmanager
def rules_in_hooks(settings: Settings) -> Iterator[None]:
    """Have Inductor use the lab's config, and run the added patterns after the user's own passes."""
    by_hook = grouped((rule.hook, entry) for rule in settings.rules for entry in rule.entries)
    passes = {hook: matcher.pass_of(entries, ADDED).apply for hook, entries in by_hook.items()}
    with settings.inductor.applied(), config.after_hooks(passes):
        yield


def replayed(histories: Sequence[History], then: Settings, now: Settings, passes: Collection[object]) -> list[History]:
    """`histories`, which were recorded with the settings `then`, as they would be with those of `now`."""
    if then.inductor != now.inductor:
        raise CannotReplay("Inductor's settings have changed")
    stages = {rule.name: {"joint" if "joint" in rule.hook else "post-grad"} for rule in {*then.rules, *now.rules}}
    stages = {name: _stages_of(kind, name, histories) for kind, name in then.off ^ now.off} | stages
    _require_replayable(histories, stages)
    from_joint = any("joint" in own for own in stages.values())
    split = {history.part_of for history in histories}
    recorder, named = Recorder(now.off), NamedPasses(passes)
    try:
        with everything.watching(recorder, named.start), rules_in_hooks(now), inductor.eager_random_numbers():
            return [h if h.label in split else _replay(h, from_joint, recorder) for h in histories]
    except Exception as error:
        log.debug("A replay of Inductor's passes failed", exc_info=True)
        raise CannotReplay(f"its passes failed in a replay ({brief(error)})") from error


def _stages_of(kind: SwitchKind, name: str, histories: Sequence[History]) -> set[str]:
    if kind == "pass":
        return {step.stage for history in histories for step in history.steps if step.name == name}
    sweeps = (sweep for history in histories for sweep in history.sweeps)
    return {sweep.stage for sweep in sweeps if any(identity.name == name for identity, _ in sweep.entries)}


def _require_replayable(histories: Sequence[History], stages: dict[str, set[str]]) -> None:
    if any("freezing" in history.settings for history in histories):
        raise CannotReplay("freezing works on the real weights")
    attributes = (value for history in histories for value in history.state.attributes().values())
    if any(isinstance(value, fx.GraphModule) for value in attributes):
        raise CannotReplay("a graph has subgraphs, which the passes edit in place")
    for name, own in stages.items():
        if not own or own - {"joint", "post-grad"}:
            raise CannotReplay(f"`{name}` can change what AOTAutograd traces")
        if "joint" in own and any(history.part_of for history in histories):
            raise CannotReplay(f"`{name}` can change how the joint graph is cut into forward and backward")


def _replay(history: History, from_joint: bool, recorder: Recorder) -> History:
    stages = ("joint", "post-grad") if from_joint else ("post-grad",)
    first = next((index for index, step in enumerate(history.steps) if step.stage in stages and step.switchable), None)
    if first is None:  # a graph without any work, which Inductor leaves alone
        return history
    snapshot = history.steps[first].before
    last = next(index for index, moment in enumerate(history.moments) if moment.state.snapshot is snapshot)
    gm, state = history.moments[last].state.resume()
    moments = [*history.moments[:last], history.moments[last]._replace(state=state)]
    sweeps = [sweep for sweep in history.sweeps if sweep.stage not in stages]
    again = replace(history, steps=history.steps[:first], moments=moments, sweeps=sweeps, schedule=None)
    live = recorder.graphs.adopt(again, gm)
    inductor.run_passes_again(gm, from_joint, is_inference=not history.part_of)
    live.catch_up()
    return again
