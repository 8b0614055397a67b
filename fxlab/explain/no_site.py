"""The answers that point to no site: the pattern never ran, nothing is like it, or the question is about a pass."""

import difflib
import gc
import inspect
import types
from dataclasses import replace

from fxlab.errors import unknown_name
from fxlab.explain import circumstances, edits
from fxlab.explain.phrases import op_name
from fxlab.explain.search import Pairing, Subjects
from fxlab.explain.tree import ops_in
from fxlab.graph import ops
from fxlab.graph._torch import inductor, matcher
from fxlab.graph.history import WHAT_IS_RECORDED, History
from fxlab.graph.names import identify, selects, source_of
from fxlab.trace.explanation import NOT_TRIED, Difference, Explanation, Miss, may_repair, set_repairer
from fxlab.trace.records import Step, Switch
from fxlab.trace.trace import TrySwitch

_SPLIT_IN_TRACING = {"linear", "matmul", "einsum", "layer_norm", "batch_norm", "rms_norm", "dropout"}
_NEEDS_FREEZING = (
    "Inductor applies this pattern only when it freezes weights, and no such pass was seen",
    "Set torch._inductor.config.freezing = True, and compile under no_grad().",
)


def _miss(name: str, reason: Difference, why_no_trial: str = "") -> Miss:
    untried = Difference(reason.cause, reason.text, reason.advice and f"{NOT_TRIED}{reason.advice}")
    return Miss(name, reason.cause, (untried,), proof=f"no trial is possible{why_no_trial}.")


def _not_run(name: str, text: str, advice: str) -> Explanation:
    return Explanation(name, (_miss(name, Difference("not_run", text, advice)),))


def absent(name: str, tried: list[Pairing]) -> Miss:
    """The miss of a pattern that was tried, and came near no site."""
    variant, stems = tried[0].variant, set[str]().union(*(pairing.subject.stems for pairing in tried))
    if all(id(pairing.variant.entry) in pairing.sweep.off for pairing in tried):
        return _miss(name, circumstances.switched_off(tried[0]), ", as no site comes near it")
    if lost := edits.lost_call(variant, None):
        return _miss(name, lost, ", as the pattern must be written anew")
    if all(p.lacks_backward for p in tried) and all(ops.stem(op.target) in stems for op in ops_in(variant.trees[:1])):
        text = "the pattern was traced together with its backward pass, and the graphs that it met have none"
        advice = "Register it with fwd_only too, or apply it to a joint graph."
        return _miss(name, Difference("missing_node", text, advice), " without gradients")
    wanted = list(dict.fromkeys(op_name(op.target) for op in reversed(variant.ops)))
    lacking = list(dict.fromkeys(op_name(op.target) for op in variant.ops if ops.stem(op.target) not in stems))
    detail = f"has no {', '.join(lacking[:5])}" if lacking else "has them, but not put together in that way"
    text = f"nothing in the graph is like it: it looks for {', '.join(wanted[:8])}, and the graph {detail}"
    return Miss(name, "absent", (Difference("absent", text),))


def at_wrong_level(tried: list[Pairing], name: str, subjects: Subjects) -> list[Miss]:
    """At most one miss, for a pattern that may well be there, although no graph at its own level can show it."""
    for pairing in tried:
        variant = pairing.variant
        is_asked = (name or not variant.identity.is_torchs) and not pairing.lacks_backward
        is_hidden = is_asked and pairing.is_at_wrong_level and not subjects.at_patterns_level(pairing)
        if is_hidden and _may_be_there(pairing):
            reason = circumstances.wrong_level(variant)
            return [_miss(variant.identity.name, reason, ", as the trace has no graph at the pattern's level")]
    return []


def _may_be_there(pairing: Pairing) -> bool:
    """Whether the graph may hold the pattern's ops, given that one torch-level call can become several ATen ops."""
    variant, stems = pairing.variant, pairing.subject.stems
    if (share := variant.share_in(stems)) > 0.5:
        return True
    large = _SPLIT_IN_TRACING | set(map(ops.stem, matcher.select_decomp_table()))
    if variant.level == "aten":
        return share > 0 and bool(stems & large)
    return {ops.stem(op.target) for op in variant.ops} <= stems | large


def never_tried(name: str | None, histories: list[History], idle: set[str], trial: TrySwitch | None) -> Explanation:
    """For a name that selects no pattern which met a graph. `idle` names the patterns whose pass did not run."""
    steps = [step for history in histories for step in history.steps]
    passes = {step.name for step in steps if step.switchable}
    empty = list(dict.fromkeys(step.name for step in steps if _is_empty_matcher(step)))
    known = idle | {i.name for history in histories for sweep in history.sweeps for i, _ in sweep.entries}
    if not name:  # "none came close" would be a guess
        if empty:
            return Explanation("", note=f"No pattern was tried: {', '.join(empty)} ran with no patterns in it.")
        if any(sweep.entries for history in histories for sweep in history.sweeps):
            return Explanation("", note="Every pattern was switched off.")
        note = "fxlab saw no pattern being tried, and cannot explain a pass's or a quantiser's own search."
        return Explanation("", note=note if passes else f"fxlab saw no pass. {WHAT_IS_RECORDED}")
    if about_pass := _about_pass(name, histories):
        return about_pass
    function = _users_function(name)
    if function and _takes_graph(function):  # it may well have run: only passes that are named are watched
        note = (
            f"fxlab saw no call of {name} ({source_of(function)}). It watches a plain function only in a PassManager, "
            f"or if you name it: passes=[{name}], or `fxlab record --pass {name}`. If you did, it was not called with "
            "a graph."
        )
        return Explanation(name, note=note)
    if empty and not difflib.get_close_matches(name, known):  # a name that is nearly a known one is likelier misspelt
        text = (
            f"the pass {empty[0]} ran with no patterns in it, and no pass that was seen holds {name}: "
            "if it belongs there, it was never registered"
        )
        return _not_run(name, text, f"Check the condition under which {empty[0]} registers its patterns.")
    if selects(name, idle, ""):
        off = list(dict.fromkeys(step.name for step in steps if step.skipped))
        found = (_behind_pass(name, each, trial) for each in off if trial)
        if explanation := next(filter(None, found), None):
            return explanation
        advice = f"Switch that on. These are off: {', '.join(off)}." if off else "Switch that on."
        return _not_run(name, "the pass that holds it did not run", advice)
    if reason := _in_unseen_pass(name):
        return _not_run(name, *reason)
    if function:
        guess = "perhaps it was never registered, or its pass did not run"
        advice = "Registration skips duplicates, and training patterns under inference mode: check its result."
        return _not_run(name, f"no pass that was seen holds {name} ({source_of(function)}): {guess}", advice)
    raise unknown_name("pattern or pass that fxlab saw", name, known | passes)


def _behind_pass(name: str, holder: str, trial: TrySwitch) -> Explanation | None:
    """If this pass, which is off, holds the pattern: what would stand in its way with the pass on.

    The pattern is off in that trial, so that the sites which it would rewrite are judged as misses are.
    """
    if not (now := trial(())):
        return None
    own = [s for s in now.switches if s.kind == "pattern" and s.on and selects(name, {s.name}, "")]
    other = trial([Switch("pass", holder, True), *(replace(switch, on=False) for switch in own)])
    if not other or not any(selects(name, {each}, "") for step in other.steps for each, _ in step.matched):
        return None
    misses = [miss for miss in other.explain(name).misses if miss.node]
    is_off = Difference("not_run", f"the pass {holder} is off", f"Switch {holder} on.")

    def with_the_pass(miss: Miss) -> Miss:
        is_on = any(switch.name == miss.pattern for switch in own)
        kept = [each for each in miss.differences if not (is_on and each.text.startswith(circumstances.PATTERN_IS_OFF))]
        told = replace(miss, cause="not_run", differences=(is_off, *kept))
        set_repairer(told, miss.repair, may_succeed=may_repair(miss))
        return told

    nowhere = Explanation(name, note=f"The pass {holder} is off. With it on, {name} comes near no site either.")
    return Explanation(name, tuple(map(with_the_pass, misses))) if misses else nowhere


def _is_empty_matcher(step: Step) -> bool:
    """Inductor has empty passes of its own, and those run inside no other."""
    is_inductors = not step.within and step.stage in ("pre-grad", "joint", "post-grad")
    return bool(step.rounds) and not step.matched and not is_inductors


def _about_pass(name: str, histories: list[History]) -> Explanation | None:
    """For a pass in which no pattern was tried. None if no pass has this name."""
    steps = [step for h in histories for step in h.steps if h.selects_pass(name, (step.name,), step.stage)]
    if not steps:
        return None
    if all(step.skipped for step in steps):
        return _not_run(name, f"the pass {steps[0].name} was switched off", "Switch it on.")
    if any(h.selects_pass(name, sweep.passes, sweep.stage) for h in histories for sweep in h.sweeps):
        return _not_run(name, f"the pass {steps[0].name} ran with no patterns in it", "Register them before it runs.")
    inside = [step for history in histories for step in history.steps if steps[0].name in step.within]
    effect = "changed the graph" if any(step.changed for step in (*steps, *inside)) else "changed no op or argument"
    note = (
        f"The pass {steps[0].name} ran, and {effect}. It uses no matcher that fxlab can watch, so fxlab cannot explain "
        "its own search. Its step shows the graph that it was given."
    )
    return Explanation(name, note=note)


def _in_unseen_pass(name: str) -> tuple[str, str] | None:
    """The text and the advice, if a pass that was not seen to run has a pattern of this name."""
    if selects(name, set(inductor.freezing_handlers()), ""):
        return _NEEDS_FREEZING
    # torch keeps no list of its passes, and one that never ran was never seen by a recorder. Users build theirs before
    # `record()` starts, so a hook on the constructor would miss them too. This runs only for a name that is unknown.
    for patterns in (item for item in gc.get_objects() if issubclass(type(item), matcher.PatternMatcherPass)):
        entries = matcher.entries_of(getattr(patterns, "patterns", {}))
        if any(selects(name, identify(entry).aliases, "") for entry in entries):
            if inductor.runs_only_with_freezing(patterns):  # torchao adds its own patterns to those
                return _NEEDS_FREEZING
            owner = f"the pass {patterns.pass_name}" if patterns.pass_name else "a PatternMatcherPass"
            text = f"it is registered in {owner}, which was not seen to run on a graph of this trace"
            return text, "Apply that pass, and check that nothing switches it off."
    return None


def _users_function(name: str) -> types.FunctionType | None:
    for function in gc.get_objects():
        own = type(function) is types.FunctionType and "-packages" not in function.__code__.co_filename
        if own and function.__name__ == name and not (function.__module__ or "").startswith("fxlab."):
            return function
    return None


def _takes_graph(function: types.FunctionType) -> bool:
    first = list(inspect.signature(function).parameters.values())[:1]
    return any(p.name in ("gm", "graph", "graph_module") or "Graph" in str(p.annotation) for p in first)


def with_unseen_searches(explanation: Explanation, histories: list[History]) -> Explanation:
    """Add a note on the passes whose own search fxlab cannot see, so that the answer is not taken for complete."""
    name, unseen = explanation.pattern, list[Step]()
    for history in histories:
        seen_into = {outer for step in history.steps for outer in step.within}
        seen_into |= {each for sweep in history.sweeps for each in sweep.passes}
        for step in history.steps:
            is_asked = history.selects_pass(name, step.within, step.stage) if name else _is_quantisers(step)
            if is_asked and step.switchable and not step.skipped and step.name not in seen_into:
                unseen.append(step)
    if not unseen:
        return explanation
    names = ", ".join(dict.fromkeys(step.name for step in unseen))
    whose = "a quantiser's" if any(map(_is_quantisers, unseen)) else "a pass's"
    blind = f"That leaves out {names}: fxlab cannot explain {whose} own search."
    return replace(explanation, note=f"{explanation.summary or 'These patterns missed.'} {blind}")


def _is_quantisers(step: Step) -> bool:
    return (step.stage, step.name) == ("pt2e", "annotate")
