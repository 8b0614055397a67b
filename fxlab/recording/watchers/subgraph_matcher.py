"""torch.fx's `SubgraphMatcher`, alone and inside `replace_pattern`.

Its pattern becomes an entry of Inductor's matcher, so that one explainer serves both. The entry only describes the
pattern. Its guard asks the real `SubgraphMatcher`, so a trial is that matcher's verdict.
"""

import contextlib
import copy
import functools
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import fx
from torch.fx.passes.utils.fuser_utils import validate_partition
from torch.fx.passes.utils.matcher_utils import InternalMatch, SubgraphMatcher
from torch.fx.subgraph_rewriter import ReplacedPatterns

from fxlab.graph import names
from fxlab.graph._torch import graphs, matcher, passes, watching
from fxlab.graph.describe import argument_text
from fxlab.graph.edit import rewrite_between
from fxlab.graph.history import Event, Sweep
from fxlab.recording.calls import callers, module_in
from fxlab.recording.recorder import OpenStep, Recorder
from fxlab.trace.paths import relative_path

MatchFilter = Callable[[InternalMatch, fx.Graph, fx.Graph], bool]
Matches = list[InternalMatch]
Search = Callable[..., Matches]
_NAMELESS = ("GraphModule", "<lambda>", "pattern", "_pattern", "WrapperModule", "Module")
_OPTIONS = {  # each with the value that lets more match
    "match_placeholder": (False, "wants each input of the pattern to be an input of the graph"),
    "match_output": (False, "wants the pattern's result to be the graph's"),
    "ignore_literals": (True, "compares the literals in lists, and their types, exactly"),
}


@dataclass(eq=False)
class _Constant(matcher.Ignored):
    """Any node. `SubgraphMatcher` itself then wants a constant of this type there."""

    kind: type


@dataclass
class _Replacement:
    """A running `replace_pattern`. Its sweep begins when it has traced its pattern, and ends with its last edit."""

    identity: names.Identity
    filters: Sequence[MatchFilter]
    until_the_end: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    sweep: Sweep | None = None
    warnings: dict[str, str] = field(default_factory=dict)  # by a site's last node

    def search(self, recorder: Recorder, step: OpenStep, subgraph: SubgraphMatcher, search: Search) -> Matches:
        if self.sweep:  # a filter's own search
            return search()
        entries = [(self.identity, _entry_for(subgraph, self.identity, self.filters))]
        self.sweep = self.until_the_end.enter_context(recorder.sweep(step, entries))
        self.sweep.can_repeat = False
        matches = [] if self.sweep.off else search()
        if subgraph.ignore_literals:  # now, as an erased node has lost its arguments
            self.warnings = {_matched(m.nodes_map)[-1]: _literal_warning(self.identity, m) for m in matches}
        return matches

    def note_rewrites(self, sweep: Sweep, gm: fx.GraphModule, replaced: list[ReplacedPatterns]) -> None:
        ((identity, entry),) = sweep.entries
        before, after = sweep.state.snapshot, sweep.state.refreshed(gm.graph).snapshot
        for site in replaced:
            matched = _matched(site.nodes_map)
            added = [node.name for node in site.replacements if isinstance(node, fx.Node)]
            rewrite, warning = rewrite_between(before, after, matched, added), self.warnings.get(matched[-1], "")
            sweep.rewrites.append(replace(rewrite, pattern=identity.name, source=identity.source, warning=warning))
            sweep.events.append(Event(identity.name, entry, matched[-1], frozenset(matched), "rewrote", None, warning))


def start(recorder: Recorder, watch: watching.Watch) -> None:
    signature = inspect.signature(pkgutil.resolve_name(passes.REPLACE_PATTERN))

    def replace_pattern(inner: Callable[..., list[ReplacedPatterns]], /, *args: object, **kwargs: object) -> object:
        given = signature.bind(*args, **kwargs).arguments
        gm = given["gm"]
        _forget_patterns(recorder, gm, given["pattern"], given.get("replacement"))
        replacement = _Replacement(_identity(given["pattern"]), given.get("match_filters") or ())
        with recorder.step(gm, "replace_pattern", owner=replacement), replacement.until_the_end:
            replaced = inner(*args, **kwargs)
            if replacement.sweep:
                replacement.note_rewrites(replacement.sweep, gm, replaced)
            return replaced

    def match(inner: Search, subgraph: SubgraphMatcher, graph: fx.Graph, *rest: object, **options: object) -> Matches:
        search, gm = functools.partial(inner, subgraph, graph, *rest, **options), module_in(graph)
        if gm is None or not recorder.is_users_graph(gm):
            return search()
        if (outer := recorder.innermost(gm)) and isinstance(outer.owner, _Replacement):
            return outer.owner.search(recorder, outer, subgraph, search)
        _forget_patterns(recorder, gm, subgraph.pattern)
        identity = _identity(subgraph.pattern)
        entry = _entry_for(subgraph, identity)
        with recorder.step(gm, type(subgraph).__name__) as step, recorder.sweep(step, [(identity, entry)]) as sweep:
            matches = [] if sweep.off else search()
            for found in matches:
                root, nodes = found.returning_nodes[0].name, frozenset(_matched(found.nodes_map))
                sweep.events.append(Event(identity.name, entry, root, nodes, "found", names.Refusal("extra_check", "")))
            return matches

    watch.hook(passes.REPLACE_PATTERN, replace_pattern)
    watch.hook(SubgraphMatcher.match, match)


def _literal_warning(identity: names.Identity, match: InternalMatch) -> str:
    """About the first literal that differs from the pattern's, and that `ignore_literals` let pass."""
    for ours, theirs in match.nodes_map.items():
        wanted, found = (_by_name(ours), _by_name(theirs)) if ours.op.startswith("call") else ({}, {})
        for name in (name for name in wanted if name in found):
            leaves = graphs.pytree.tree_leaves((wanted[name], found[name]))
            if not any(isinstance(leaf, fx.Node) for leaf in leaves) and wanted[name] != found[name]:
                return (
                    f"{identity.name} rewrote {theirs.name}, whose {name} is {argument_text(found[name])} where the "
                    f"pattern has {argument_text(wanted[name])}. Literals were not compared, so the result may be "
                    "wrong."
                )
    return ""


def _by_name(node: fx.Node) -> dict[str, object]:
    if isinstance(node.target, graphs.OpOverload):
        return graphs.named_arguments(node.target, node.args, node.kwargs)
    return {f"argument {index}": value for index, value in enumerate(node.args)} | dict(node.kwargs)


def _matched(nodes_map: dict[fx.Node, fx.Node]) -> list[str]:
    return [nodes_map[ours].name for ours in sorted(nodes_map) if ours.op not in ("placeholder", "output")]


def _forget_patterns(recorder: Recorder, gm: fx.GraphModule, *patterns: object) -> None:
    """Drop the history of a graph that was exported, and now turns out to be only a pattern."""
    for module in map(module_in, patterns):
        live = recorder.graphs.known(module) if module is not None else None
        if live and live is not recorder.graphs.known(gm):
            recorder.graphs.drop(live)


def _identity(pattern: object) -> names.Identity:
    """A traced pattern has its function's name, if that says anything. Otherwise it takes its caller's."""
    if not isinstance(pattern, fx.GraphModule | fx.Graph):
        return names.identity_of_function(pattern)
    caller = next(callers())
    module = module_in(pattern)
    traced = "GraphModule" if module is None else type(module).__name__
    name = caller.f_code.co_name if traced in _NAMELESS else traced
    return names.Identity(
        name, f"{relative_path(caller.f_code.co_filename)}:{caller.f_lineno}", aliases=frozenset({name})
    )


def _entry_for(
    subgraph: SubgraphMatcher, identity: names.Identity, filters: Sequence[MatchFilter] = ()
) -> matcher.PatternEntry:
    everywhere = copy.copy(subgraph)
    everywhere.remove_overlapping_matches = False
    only_filter = filters[0] if len(filters) == 1 else None  # a trial follows one function to the line that decides

    def guard(match: matcher.Match) -> bool:
        here = _at(match, everywhere)
        if here and not _at(match, subgraph):
            text = "the site overlaps one that SubgraphMatcher found earlier"
            names.set_verdict(
                match, names.Verdict(names.Refusal("consumed", text, "Give it remove_overlapping_matches=False."))
            )
            return False
        refusing = [next((f for f in filters if not f(found, match.graph, subgraph.pattern)), None) for found in here]
        if None in refusing:
            return True
        if not (refusing and only_filter):
            names.set_verdict(match, names.Verdict(_filtered(refusing[0]) if refusing else _why_not(match, everywhere)))
        return False

    entry = matcher.GraphPatternEntry(_expression(subgraph), guard, lambda *_, **__: None)
    vars(entry)["handler"] = None  # a search has none, so a trial ends at the guard
    names.set_info(entry, names.EntryInfo(identity, checks_keywords=True, users_guard=only_filter))
    return entry


def _at(match: matcher.Match, subgraph: SubgraphMatcher) -> Matches:
    return [found for found in subgraph.match(match.graph) if set(match.nodes) <= set(found.nodes_map.values())]


def _expression(subgraph: SubgraphMatcher) -> matcher.PatternExpr:
    made: dict[fx.Node, matcher.PatternExpr] = {}

    def argument(value: object) -> object:
        if isinstance(value, list | tuple):
            return [argument(item) for item in value]
        if isinstance(value, fx.Node):
            return made[value]
        return matcher.Ignored() if subgraph.ignore_literals else value

    results = subgraph.pattern_returning_nodes
    for node in subgraph.pattern.nodes:
        if node.op == "placeholder":
            made[node] = matcher.KeywordArg(node.name)
        elif node.op == "get_attr":
            made[node] = _Constant(type(graphs.attribute_of(node)))
        elif node.op != "output":
            kwargs = {key: argument(value) for key, value in node.kwargs.items()}
            users = matcher.MULTIPLE if node in results else len(node.users)
            made[node] = matcher.call_like(node, [argument(value) for value in node.args], kwargs, users)
    outputs = [made[node] for node in results]
    return outputs[0] if len(outputs) == 1 else matcher.MultiOutputPattern(outputs)


def _filtered(match_filter: MatchFilter | None) -> names.Refusal:
    text = f"the match filter {names.name_of(match_filter)} ({names.source_of(match_filter)}) refuses this site"
    return names.Refusal("extra_check", text, "Change the filter, if the site should be replaced.")


def _why_not(match: matcher.Match, subgraph: SubgraphMatcher) -> names.Refusal:
    """Where `SubgraphMatcher` is stricter than Inductor's matcher."""
    for node, keyword in matcher.ignored_keywords(match):
        text = f"{node.name} has {keyword}={argument_text(node.kwargs[keyword])}, and the pattern has no {keyword}"
        return names.Refusal("arguments", text, f"Give the pattern that {keyword}.", node.name)
    by_node = dict.fromkeys(match.nodes, "a part of the site")
    for name, node in match.kwargs.items():
        if isinstance(node, fx.Node) and by_node.setdefault(node, name) != name:
            text = f"{node.name} would be both {by_node[node]} and {name}, and SubgraphMatcher wants a node for each"
            return names.Refusal("repeated_input", text, f"Add a pattern that uses {name} in both places.", node.name)
    for wanted, met in match.ctx.pattern_to_node.items():
        kind = type(graphs.attribute_of(met)) if met and getattr(met, "op", "") == "get_attr" else None
        if isinstance(wanted, _Constant) and kind is not wanted.kind:
            found = f"a {kind.__name__}" if kind else "an input or a computed value"
            text = f"the pattern holds a constant {wanted.kind.__name__} where your model has {found}"
            return names.Refusal("constant", text, "Make that tensor an input of the pattern.")
        for ours, theirs in zip(getattr(wanted, "args", ()), getattr(met, "args", ()), strict=False):
            if isinstance(ours, int | float) and type(ours) is not type(theirs):
                text = (
                    f"the pattern has {ours!r} where your model has {theirs!r}, and SubgraphMatcher compares types too"
                )
                return names.Refusal("constant", text, f"Write {theirs!r} in the pattern.")
    for option, (value, reason) in _OPTIONS.items():
        options = {name: value if name == option else getattr(subgraph, name) for name in _OPTIONS}
        if _at(match, SubgraphMatcher(subgraph.pattern, remove_overlapping_matches=False, **options)):
            return names.Refusal("extra_check", f"SubgraphMatcher {reason}", f"Give it {option}={value}.")
    if not validate_partition(list(match.nodes)):
        text = "one of the site's results leads to one of its inputs, so one op in its place would form a cycle"
        return names.Refusal("extra_check", text, "Match a smaller part.")
    return names.Refusal(
        "extra_check", "SubgraphMatcher refuses the site, and none of its checks that fxlab knows says why"
    )
