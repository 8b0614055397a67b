"""What a step changed, cut into sites small enough to draw, with identical sites grouped."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from fxlab.trace.cost import predicted
from fxlab.trace.records import Node, Rewrite, Snapshot, Step

_MOST_NODES_PER_SITE = 24


@dataclass(frozen=True)
class Change:
    """Sites that changed in the same way."""

    title: str
    sites: tuple[Rewrite, ...]

    @property
    def weight(self) -> int:
        """How telling the change is: the memory that it spares one site, or else the nodes that it touches."""
        before, after = predicted(self.sites[0])
        return abs(before.nbytes - after.nbytes) + len(self.sites[0].removed + self.sites[0].added)

    @property
    def module(self) -> str:
        """The innermost module that holds the first site."""
        site = self.sites[0]
        touched = [node for node in site.before + site.after if node.name in site.matched] or site.added
        paths = [node.module.split(".") for node in touched if node.op.startswith("call")]
        return ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def changes(step: Step) -> list[Change]:
    """A step's rewrites, then whatever else it changed."""
    explained = {node.name for rewrite in step.rewrites for node in rewrite.before + rewrite.after}
    return rewrite_changes(step) + (_grouped(_other_sites(step.before, step.after, explained)) if step.changed else [])


def rewrite_changes(step: Step) -> list[Change]:
    position = {node.name: index for index, node in enumerate(step.before.nodes)} if step.rewrites else {}
    rewrites = reversed(step.rewrites)  # the matcher goes from the last node to the first, and people do not
    return _grouped(sorted(rewrites, key=lambda r: max(position.get(n, -1) for n in (*r.matched, ""))))


def _grouped(sites: Iterable[Rewrite]) -> list[Change]:
    groups: dict[object, list[Rewrite]] = {}
    for site in sites:
        groups.setdefault((site.pattern, _essence(site.removed), _essence(site.added)), []).append(site)
    found = [Change(alike[0].pattern or _title(alike[0]), tuple(alike)) for alike in groups.values()]
    return sorted(found, key=lambda change: -change.weight)


def _essence(nodes: Iterable[Node]) -> tuple[str, ...]:
    nodes = list(nodes)
    kernels = [node for node in nodes if node.kind != "view"]
    return tuple(sorted(node.target if node.op.startswith("call") else node.op for node in kernels or nodes))


def _title(site: Rewrite) -> str:
    def names(nodes: Iterable[Node]) -> str:
        labels = Counter(node.label if node.op.startswith("call") else node.kind for node in nodes)
        return ", ".join(label for label, _ in labels.most_common(2))

    removed, added = names(site.removed), names(site.added)
    if removed and added:
        return f"{removed} → {added}"
    return f"removed {removed}" if removed else f"added {added}" if added else "edited"


def touched(before: Snapshot, after: Snapshot) -> tuple[set[str], set[str]]:
    """The names that only `before` has or that compute otherwise in `after`, and the reverse."""
    old, new = before.by_name, after.by_name
    removed, added = old.keys() - new.keys(), new.keys() - old.keys()
    edited = {name for name in old.keys() & new.keys() if not old[name].computes_as(new[name])}
    return removed | edited, added | edited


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


def _other_sites(before: Snapshot, after: Snapshot, explained: set[str]) -> Iterator[Rewrite]:
    gone, come = touched(before, after)
    structural = before.by_name.keys() ^ after.by_name.keys()
    core = set()
    for name in (gone | come) - explained:
        old, new = before.by_name.get(name), after.by_name.get(name)
        # A node that merely reads a replaced value is context, not a change of its own.
        if not (old and new and old.target == new.target and structural & {*old.inputs, *new.inputs}):
            core.add(name)
    for names in _clusters(core, before, after):
        around = set(names)
        for snapshot in (before, after):
            for name in names & snapshot.by_name.keys():
                around.update(n for n in snapshot.by_name[name].inputs if n not in structural)
                around.update(user.name for user in snapshot.users.get(name, ())[:4] if user.name not in structural)
        ordered = sorted(around)
        sides = [tuple(s.by_name[name] for name in ordered if name in s.by_name) for s in (before, after)]
        yield Rewrite("", "", sides[0], sides[1], tuple(sorted(names)))


def _clusters(core: set[str], before: Snapshot, after: Snapshot) -> Iterator[set[str]]:
    """Connected pieces of `core`. What a source line lost and what it gained count as connected."""
    by_line: dict[tuple[str, str], list[str]] = {}
    nodes = [node for node in before.nodes + after.nodes if node.name in core]
    for node in nodes:
        if node.source:
            by_line.setdefault((node.module, node.source), []).append(node.name)
    left = set(core)
    for start in nodes:
        if start.name not in left:
            continue
        cluster, queue = set[str](), [start.name]
        for name in queue:
            if name not in left or len(cluster) == _MOST_NODES_PER_SITE:
                continue
            left.remove(name)
            cluster.add(name)
            for snapshot in (before, after):
                if found := snapshot.by_name.get(name):
                    queue += by_line.get((found.module, found.source), ())[: 2 * _MOST_NODES_PER_SITE]
                    beside = [*snapshot.users.get(name, ()), *map(snapshot.by_name.get, found.inputs)]
                    queue += [n.name for n in beside if n and (n.module == found.module or not n.op.startswith("call"))]
        yield cluster


def code_diff(before: Snapshot, after: Snapshot, context: int = 2) -> list[str]:
    """The lines of a unified diff, without its file header."""
    lines = difflib.unified_diff(before.code.splitlines(), after.code.splitlines(), n=context, lineterm="")
    return list(lines)[2:]
