"""How two graphs differ: as a list of changes, across a step or between two runs, and as a diff of their code."""

import bisect
import difflib
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fxlab.trace.cost import Cost, cost_of
from fxlab.trace.records import Node, Snapshot, Step, by_name, grouped
from fxlab.trace.sites import Site, is_call, is_other_op, literals, other_sites, renamed, rewrite_sites, touched


@dataclass(frozen=True)
class Change:
    """Sites that changed in the same way."""

    title: str
    sites: tuple[Site, ...]

    @cached_property
    def weight(self) -> int:
        """How telling the change is: the memory that it spares one site, or else the nodes that it touches."""
        site = self.sites[0]
        nodes = len(site.removed) + len(site.added) + len(site.edits)
        if site.retraced:
            return nodes
        before, after = costs(site)
        return abs(before.nbytes - after.nbytes) + nodes


def costs(site: Site) -> tuple[Cost, Cost]:
    """Of the site's changed nodes, before and after."""
    old = [*site.removed, *(was for was, _ in site.edits)]
    new = [*site.added, *(now for _, now in site.edits)]
    before, after = by_name(site.before), by_name(site.after)
    return cost_of(old, after | before), cost_of(new, before | after)


def rewrite_changes(step: Step) -> list[Change]:
    return _as_changes(rewrite_sites(step))


def changes(step: Step, rewrites: list[Change] | None = None) -> list[Change]:
    """A step's rewrites, which the caller may have at hand, then whatever else it changed."""
    rewrites = rewrite_changes(step) if rewrites is None else rewrites
    return rewrites + _as_changes(other_sites(step, (site for change in rewrites for site in change.sites)))


def _as_changes(sites: Iterable[Site]) -> list[Change]:
    groups = grouped((_kind_of_change(site), site) for site in sites)
    found = [Change(alike[0].pattern or _title(alike[0]), tuple(alike)) for alike in groups.values()]
    return sorted(found, key=lambda change: -change.weight)


def _kind_of_change(site: Site) -> Hashable:
    return site.pattern, _ops(site.removed), _ops(site.added), frozenset(_edit_in_words(*edit) for edit in site.edits)


def _ops(nodes: Sequence[Node]) -> tuple[str, ...]:
    kernels = [node for node in nodes if node.kind != "view"]
    return tuple(sorted(node.target if is_call(node) else node.op for node in kernels or nodes))


def _label(node: Node) -> str:
    return node.label if is_call(node) else node.kind


def _edit_in_words(old: Node, new: Node) -> str:
    if old.partition != new.partition:
        return f"assigned to {new.partition or 'no partition'}"
    if not is_other_op(old, new):
        return f"rewired {_label(old)}"
    if not (is_call(old) and is_call(new)):
        return f"edited {_label(old)}"
    is_other_overload = old.label == new.label and old.target != new.target
    first, second = (old.target, new.target) if is_other_overload else (old.label, new.label)
    if literals(old) != literals(new):
        return f"{first}({literals(old)}) → {second}({literals(new)})"
    return f"{first} → {second}"


def listed(words: Iterable[str], most: int = 6) -> str:
    distinct = list(dict.fromkeys(words))
    return ", ".join(distinct if len(distinct) <= most else [*distinct[:most], "…"])


def _title(site: Site) -> str:
    removed, added = listed(map(_label, site.removed)), listed(map(_label, site.added))
    edits = listed(_edit_in_words(old, new) for old, new in site.edits)
    if removed and added:
        nodes = f"{removed} → {added}"
    elif site.retraced:
        nodes = f"{removed}: no successor known" if removed else f"{added}: no origin known"
    elif removed or added:
        nodes = f"removed {removed}" if removed else f"added {added}"
    else:
        return edits
    return f"{nodes}; {edits}" if edits else nodes


class NodePairing:
    """How the graphs of two runs differ, node by node.

    A name means nothing across runs: one `add` more, and all later ones have another number. So nodes are paired by
    what they compute, in order, and the second graph is then compared under the first one's names.
    """

    def __init__(self, first: Snapshot, second: Snapshot) -> None:
        # Module by module, so that a node is not paired with its like in another layer.
        shared = {node.module for node in first.nodes} & {node.module for node in second.nodes}
        ours, theirs = (
            grouped((node.module if is_call(node) and node.module in shared else "", node) for node in graph.nodes)
            for graph in (first, second)
        )
        pairs = [pair for module in ours for pair in _alike(ours[module], theirs.get(module, []))]
        self.partners = {new.name: old.name for old, new in pairs}  # from the second graph's names to the first's
        aliases = {name: self.partners.get(name, f"{name}′second") for name in second.by_name}
        self._originals = {alias: second.by_name[name] for name, alias in aliases.items()}
        # The target of an input or a weight is one more name, such as `arg3_1`.
        targets = {new.name: old.target for old, new in pairs}
        nodes = (renamed(node, aliases)._replace(target=targets.get(node.name, node.target)) for node in second.nodes)
        self._step = Step("", "", "", first, Snapshot(tuple(nodes)))

    @cached_property
    def touched(self) -> tuple[set[str], set[str], dict[str, str]]:
        """The nodes of the first graph alone, those of the second alone, and the pairs that differ."""
        only_first, only_second, edited = touched(self._step.before, self._step.after)
        real = {alias: self._originals[alias].name for alias in only_second | edited}
        return only_first, {real[alias] for alias in only_second}, {alias: real[alias] for alias in edited}

    @cached_property
    def changes(self) -> list[Change]:
        """The places that differ, with each node under its own name. "Before" is the first graph."""
        return [Change(each.title, tuple(map(self._with_own_names, each.sites))) for each in changes(self._step)]

    def _with_own_names(self, site: Site) -> Site:
        def own(nodes: Iterable[Node]) -> tuple[Node, ...]:
            return tuple(self._originals[node.name] for node in nodes)

        edits = tuple((old, self._originals[new.name]) for old, new in site.edits)
        return replace(site, after=own(site.after), added=own(site.added), edits=edits, stand_ins=own(site.stand_ins))


def _likeness(node: Node) -> Hashable:
    if node.op == "placeholder":
        return node.op, node.model_name, node.type
    return node.op, node.target if is_call(node) else node.model_name or node.target, node.type


def _alike(ours: list[Node], theirs: list[Node]) -> Iterable[tuple[Node, Node]]:
    left, right = list(map(_likeness, ours)), list(map(_likeness, theirs))
    if left == right:
        return zip(ours, theirs, strict=True)
    blocks = difflib.SequenceMatcher(None, left, right, autojunk=False).get_matching_blocks()
    return [(ours[a + offset], theirs[b + offset]) for a, b, size in blocks for offset in range(size)]


def moved(before: Snapshot, after: Snapshot) -> set[str]:
    """The fewest nodes whose moving leads from one order to the other."""
    old, new = list(before.by_name), list(after.by_name)
    return (set(old) & set(new)) - {old[place] for place, _ in _in_common(old, new)}


def _in_common(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The most lines that both have in the same order, each as its two places.

    difflib is quadratic where many lines changed. Each line names its node, so no two are equal, and the lines in
    common are the longest rising run of their positions, which patience sorting finds.
    """
    position = {line: index for index, line in enumerate(new)}
    ends: list[tuple[int, int]] = []  # the last pair of the best run of each length
    previous: dict[tuple[int, int], tuple[int, int]] = {}
    for pair in ((index, position[line]) for index, line in enumerate(old) if line in position):
        length = bisect.bisect_left(ends, pair[1], key=lambda end: end[1])
        if length:
            previous[pair] = ends[length - 1]
        ends[length : length + 1] = [pair]
    run = ends[-1:]
    while run and run[-1] in previous:
        run.append(previous[run[-1]])
    return run[::-1]


def code_diff(before: Snapshot, after: Snapshot, context: int = 2) -> list[str]:
    """The lines of a unified diff, without its file header."""
    old, new = ([node.line for node in snapshot.nodes] for snapshot in (before, after))
    lines: list[str] = []
    for (last_a, last_b), (a, b) in itertools.pairwise([(-1, -1), *_in_common(old, new), (len(old), len(new))]):
        lines += [f"-{line}" for line in old[last_a + 1 : a]] + [f"+{line}" for line in new[last_b + 1 : b]]
        lines += [f" {line}" for line in old[a : a + 1]]
    near = {index + d for index, line in enumerate(lines) if line[0] != " " for d in range(-context, context + 1)}
    diff, a, b = [], 0, 0
    for is_shown, group in itertools.groupby(range(len(lines)), near.__contains__):
        hunk = [lines[index] for index in group]
        a_end, b_end = a + sum(line[0] != "+" for line in hunk), b + sum(line[0] != "-" for line in hunk)
        diff += [f"@@ -{_line_range(a, a_end)} +{_line_range(b, b_end)} @@", *hunk] if is_shown else []
        a, b = a_end, b_end
    return diff


def _line_range(start: int, end: int) -> str:
    """A unified diff counts from 1, and names the line before an empty range."""
    return f"{start + 1 if end > start else start},{end - start}"
