"""The places at which a step changed a graph, each small enough to draw.

Nodes are paired by name, except across a step that traced the graph anew: there only `Node.origins` pairs them.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from fxlab.trace.records import Node, Rewrite, Snapshot, Step, by_name, grouped

_MOST_NODES_PER_SITE = 24
_WORD = re.compile(r"[\w′]+(?![\w′=])")  # not a keyword's name


@dataclass(frozen=True)
class Site:
    """One place that changed. `before` and `after` hold the changed nodes and their neighbours."""

    before: tuple[Node, ...]
    after: tuple[Node, ...]
    removed: tuple[Node, ...]
    added: tuple[Node, ...]
    edits: tuple[tuple[Node, Node], ...] = ()  # a node that kept its name, as it was and as it is
    stand_ins: tuple[Node, ...] = ()  # nodes from elsewhere, which the users of the removed ones now read
    rewrite: Rewrite | None = None
    retraced: bool = False

    @property
    def pattern(self) -> str:
        return self.rewrite.pattern if self.rewrite else ""

    @property
    def changed_nodes(self) -> list[Node]:
        """As they were, or the new ones where nothing was."""
        return [*self.removed, *(old for old, _ in self.edits)] or list(self.added)

    @property
    def module(self) -> str:
        """The innermost module that holds the site."""
        matched = [node for node in self.before if self.rewrite and node.name in self.rewrite.matched]
        paths = [node.module.split(".") for node in matched or self.changed_nodes if is_call(node)]
        shared = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
        return ".".join(names[0] for names in shared)


def is_call(node: Node) -> bool:
    return node.op.startswith("call")


def literals(node: Node) -> str:
    """The arguments with `_` for each node: `mul(x, 2)` has `_, 2`."""
    inputs = set(node.inputs)
    return _WORD.sub(lambda word: "_" if word[0] in inputs else word[0], node.args)


def renamed(node: Node, names: Mapping[str, str]) -> Node:
    """The node as it would be in a graph whose nodes had these other names."""
    own = {name: names.get(name, name) for name in node.inputs}
    args = _WORD.sub(lambda word: own.get(word[0], word[0]), node.args)
    return node._replace(name=names[node.name], args=args, inputs=tuple(own.values()))


def numbered(nodes: Sequence[Node]) -> list[Node]:
    """Each named by its place, since Dynamo names a node after the variable that it is assigned to."""
    names = {node.name: f"v{place}" for place, node in enumerate(nodes)}
    return [renamed(node, names) for node in nodes]


def is_other_op(old: Node, new: Node) -> bool:
    """Whether the op or its literals differ, and not only the nodes that it reads."""
    return old.target != new.target or (old.args != new.args and literals(old) != literals(new))


def is_edited(name: str, before: Mapping[str, Node], after: Mapping[str, Node]) -> bool:
    """Whether a node that both graphs have was changed. To read what replaced an input is no change of its own."""
    old, new = before[name], after[name]
    if old.computes_as(new):
        return False
    if is_other_op(old, new) or old.partition != new.partition:
        return True
    return all(other in before and other in after for other in set(old.inputs) ^ set(new.inputs))


def touched(before: Snapshot, after: Snapshot) -> tuple[set[str], set[str], set[str]]:
    """The names of the nodes that were removed, added and edited."""
    old, new = before.by_name, after.by_name
    edited = {name for name, node in old.items() if new.get(name, node) is not node and is_edited(name, old, new)}
    return old.keys() - new.keys(), new.keys() - old.keys(), edited


def _replacements(before: Sequence[Node], after: Mapping[str, Node]) -> dict[str, str]:
    """For each removed node whose users tell: the node that is read in its place."""
    replaced: dict[str, str] = {}
    for old in reversed(before):
        lost = [name for name in old.inputs if name not in after]
        # Where a whole chain gave way to an equal one, its last link tells about the one before.
        new = after.get(replaced.get(old.name, old.name)) if lost else None
        if new is None or (new.name != old.name and new.target != old.target):
            continue
        was, now = _arguments(old), _arguments(new)
        if len(was) == len(now):
            replaced |= {first: second for first, second in zip(was, now, strict=True) if first in lost}
        elif len(lost) == 1 and len(gained := set(new.inputs) - set(old.inputs)) == 1:
            replaced[lost[0]] = gained.pop()
    return replaced


def _arguments(node: Node) -> list[str]:
    """The nodes that it reads, in order and with repeats, unless the text of the arguments was cut short."""
    inputs = set(node.inputs)
    named = [word for word in _WORD.findall(node.args) if word in inputs]
    return named if set(named) == inputs else list(node.inputs)


def rewrite_sites(step: Step) -> list[Site]:
    """The step's rewrites in the order of the graph. The matcher goes backwards, and people do not."""
    position = _positions(step.before) if step.rewrites else {}

    def end(rewrite: Rewrite) -> int:
        return max((position.get(name, -1) for name in rewrite.matched), default=-1)

    latest_first = reversed(step.rewrites)
    return [_site_of(rewrite) for rewrite in sorted(latest_first, key=end)]


def _site_of(rewrite: Rewrite) -> Site:
    old, new = by_name(rewrite.before), by_name(rewrite.after)
    edits = tuple((node, new[name]) for name, node in old.items() if name in new and is_edited(name, old, new))
    stand_ins = [name for name in _replacements(rewrite.before, new).values() if name in old and name in new]
    kept = tuple(new[name] for name in dict.fromkeys(stand_ins))
    return Site(rewrite.before, rewrite.after, rewrite.removed, rewrite.added, edits, kept, rewrite)


def other_sites(step: Step, rewrites: Iterable[Site]) -> Iterator[Site]:
    """What the step changed apart from `rewrites`."""
    if not step.changed:
        return
    finder = _SiteFinder(step.before, step.after)
    if step.retraced:
        yield from finder.sites_by_origin()
        return
    removed, added, edited = touched(step.before, step.after)
    names = removed | added | edited
    for site in rewrites:
        names -= {node.name for node in site.removed + site.added}
        names -= {n.name for _, n in site.edits if n.name in edited and not is_other_op(n, step.after.by_name[n.name])}
    if names:
        yield from finder.sites_by_name(names)


def _positions(snapshot: Snapshot) -> dict[str, int]:
    return {node.name: index for index, node in enumerate(snapshot.nodes)}


class _SiteFinder:
    """Cuts what a step changed into sites. Side 0 is the graph before the step, and side 1 the graph after it."""

    def __init__(self, before: Snapshot, after: Snapshot) -> None:
        self._sides = before, after
        self._old, self._new = before.by_name, after.by_name
        self._positions = _positions(before), _positions(after)

    def _nodes(self, side: int, names: Collection[str]) -> tuple[Node, ...]:
        position = self._positions[side]
        indices = sorted(position[name] for name in names if name in position)
        return tuple(self._sides[side].nodes[index] for index in indices)

    def _neighbours(self, side: int, names: Iterable[str]) -> set[str]:
        graph, around = self._sides[side], set[str]()
        for name in names:
            if node := graph.by_name.get(name):
                around.update(node.inputs, (user.name for user in graph.users.get(name, ())))
        return around

    def sites_by_origin(self) -> Iterator[Site]:
        """A site for each op and what it was traced into. Nodes that cannot be paired stand alone."""
        calls = filter(is_call, self._new.values())
        made = grouped((tuple(name for name in node.origins if name in self._old), node.name) for node in calls)
        unknown = made.pop((), [])
        if not made:
            return
        claimed = {name for origins in made for name in origins}
        unclaimed = [node.name for node in filter(is_call, self._old.values()) if node.name not in claimed]
        for origins, names in made.items():
            yield self._retraced(origins, names)
        yield from (self._retraced([name], []) for name in unclaimed)
        yield from (self._retraced([], [name]) for name in unknown)

    def _retraced(self, old: Sequence[str], new: Sequence[str]) -> Site:
        before = self._nodes(0, {*old, *self._neighbours(0, old)})
        after = self._nodes(1, {*new, *self._neighbours(1, new)})
        return Site(before, after, self._nodes(0, old), self._nodes(1, new), retraced=True)

    @cached_property
    def _replaced(self) -> dict[str, str]:
        return _replacements(self._sides[0].nodes, self._new)

    @cached_property
    def _replaced_downstream(self) -> dict[str, str]:
        """For a removed node, the nearest node that it led to and that has a replacement."""
        ends = {name: name for name in self._replaced}
        for node in reversed(self._sides[0].nodes):
            for used in node.inputs if node.name in ends else ():
                if used not in self._new:
                    ends.setdefault(used, ends[node.name])
        return ends

    def sites_by_name(self, names: set[str]) -> Iterator[Site]:
        kept = [(self._old[name], self._new[name]) for name in names if name in self._old and name in self._new]
        edited_in_place = {old.name for old, new in kept if old.inputs == new.inputs and is_other_op(old, new)}
        yield from (self._site({node.name}) for node in self._nodes(0, edited_in_place))
        yield from map(self._site, self._clusters(names - edited_in_place))

    def _site(self, names: set[str]) -> Site:
        replaced = self._replaced
        stand_ins = {replaced[name] for name in names if name in replaced} - names
        around = names | self._neighbours(0, names) | self._neighbours(1, names)
        if not stand_ins and self._new.keys().isdisjoint(names):  # the middle of something larger that was replaced
            ends = {self._replaced_downstream[name] for name in names if name in self._replaced_downstream}
            stand_ins = {replaced[end] for end in ends}
            around |= stand_ins | {user.name for end in ends for user in self._sides[0].users.get(end, ())}
        # A user that another site replaced is still a user, under its new name.
        successors = {replaced[name] for name in around if name in replaced}
        old, new = self._nodes(0, names), self._nodes(1, names)
        return Site(
            before=self._nodes(0, around),
            after=self._nodes(1, around | successors),
            removed=tuple(node for node in old if node.name not in self._new),
            added=tuple(node for node in new if node.name not in self._old),
            edits=tuple((node, self._new[node.name]) for node in old if node.name in self._new),
            stand_ins=self._nodes(1, stand_ins),
        )

    def _clusters(self, names: set[str]) -> Iterator[set[str]]:
        """Connected pieces. A node and its replacement are connected, and so are the nodes of one source line."""
        nodes = self._nodes(0, names) + self._nodes(1, names)
        by_line = grouped(((node.module, node.source), node.name) for node in nodes if node.source)
        left = set(names)
        for start in nodes:
            cluster, queue = set[str](), [start.name]
            for name in queue:
                if name not in left or len(cluster) >= _MOST_NODES_PER_SITE:
                    continue
                joining = {name, self._replaced.get(name, name)} & left
                left -= joining
                cluster |= joining
                for joined in sorted(joining):
                    queue += self._connected(joined, by_line)
            if cluster:
                yield cluster

    def _connected(self, name: str, by_line: Mapping[tuple[str, str], list[str]]) -> Iterator[str]:
        for graph in self._sides:
            if node := graph.by_name.get(name):
                yield from by_line.get((node.module, node.source), [])[: 2 * _MOST_NODES_PER_SITE]
                inputs = [graph.by_name[used] for used in node.inputs if used in graph.by_name]
                for other in (*graph.users.get(name, ()), *inputs):
                    if other.module == node.module or not is_call(other):
                        yield other.name
