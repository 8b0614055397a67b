"""What a step changed, as a list of changes: sites that changed in the same way are one entry."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fxlab.trace.cost import Cost, cost_of
from fxlab.trace.records import Node, Snapshot, Step
from fxlab.trace.sites import Site, is_call, is_other_op, literals, other_sites, rewrite_sites

_MOST_LABELS = 6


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
    before, after = ({node.name: node for node in side} for side in (site.before, site.after))
    return cost_of(old, after | before), cost_of(new, before | after)


def changes(step: Step) -> list[Change]:
    """A step's rewrites, then whatever else it changed."""
    rewrites = rewrite_changes(step)
    return rewrites + other_changes(step, rewrites)


def rewrite_changes(step: Step) -> list[Change]:
    return _grouped(rewrite_sites(step))


def other_changes(step: Step, rewrites: Iterable[Change]) -> list[Change]:
    return _grouped(other_sites(step, (site for change in rewrites for site in change.sites)))


def _grouped(sites: Iterable[Site]) -> list[Change]:
    groups: dict[object, list[Site]] = {}
    for site in sites:
        edits = frozenset(_edit_in_words(old, new) for old, new in site.edits)
        groups.setdefault((site.pattern, _essence(site.removed), _essence(site.added), edits), []).append(site)
    found = [Change(alike[0].pattern or _title(alike[0]), tuple(alike)) for alike in groups.values()]
    return sorted(found, key=lambda change: -change.weight)


def _essence(nodes: Sequence[Node]) -> tuple[str, ...]:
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
    first, second = (old.label, new.label) if old.label != new.label else (old.target, new.target)
    if old.target == new.target:
        first = second = old.label
    if literals(old) != literals(new):
        return f"{first}({literals(old)}) → {second}({literals(new)})"
    return f"{first} → {second}"


def _listed(words: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(words))
    return ", ".join(distinct if len(distinct) <= _MOST_LABELS else [*distinct[:_MOST_LABELS], "…"])


def _title(site: Site) -> str:
    removed, added = _listed(map(_label, site.removed)), _listed(map(_label, site.added))
    edits = _listed(_edit_in_words(old, new) for old, new in site.edits)
    if removed and added:
        nodes = f"{removed} → {added}"
    elif site.retraced:
        nodes = f"{removed}: no successor known" if removed else f"{added}: no origin known"
    elif removed or added:
        nodes = f"removed {removed}" if removed else f"added {added}"
    else:
        return edits
    return f"{nodes}; {edits}" if edits else nodes


def moved(before: Snapshot, after: Snapshot) -> set[str]:
    """Nodes that now come before one that they used to follow."""
    position = {node.name: index for index, node in enumerate(before.nodes)}
    names, lowest = set(), len(position)
    for node in reversed(after.nodes):
        index = position.get(node.name, lowest)
        if index > lowest:
            names.add(node.name)
        lowest = min(lowest, index)
    return names


def code_diff(before: Snapshot, after: Snapshot, context: int = 2) -> list[str]:
    """The lines of a unified diff, without its file header."""
    lines = difflib.unified_diff(before.code.splitlines(), after.code.splitlines(), n=context, lineterm="")
    return list(lines)[2:]
