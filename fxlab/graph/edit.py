"""Making the `Rewrite` record of one edit: by watching a pattern's handler, or from the graphs before and after."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import fx

from fxlab.graph._torch.graphs import is_erased, watching_edits
from fxlab.graph.history import GraphState
from fxlab.graph.nodes import module_of
from fxlab.trace.records import Node, Rewrite, Snapshot

_MOST_USERS_KEPT = 6


class Edit:
    """What one handler does to a graph, at a cost that depends on the edit and not on the graph."""

    def __init__(self, state: GraphState, matched: list[fx.Node]) -> None:
        self._state, self._matched = state, matched
        self._before: dict[fx.Node, Node] = {}
        self._created: dict[fx.Node, None] = {}
        for node in matched:
            self._remember(node)
            # FX has no hook for arguments that are assigned, so note the neighbours in advance.
            for user in node.users:
                self._remember(user, with_inputs=False)

    def _remember(self, node: fx.Node, with_inputs: bool = True) -> None:
        for near in (*node.all_input_nodes, node) if with_inputs else (node,):
            if near not in self._before and near not in self._created:
                self._before[near] = self._state.record_of(near)

    @contextlib.contextmanager
    def watching(self, graph: fx.Graph) -> Iterator[None]:
        """Run the handler in this block."""
        errors: list[Exception] = []

        def about_to_change(node: fx.Node) -> None:
            try:
                self._remember(node)
            except Exception as error:  # raised here, it would stop the handler half way
                errors.append(error)

        with watching_edits(module_of(graph), self._created.setdefault, about_to_change):
            yield
        if errors:
            raise errors[0]

    def rewrite(self, pattern: str, source: str, round_: int = 1) -> Rewrite | None:
        """The changed nodes with their neighbours, or None if the handler changed nothing."""
        added = [node for node in self._created if not is_erased(node)]
        after = {node: self._state.record_of(node) for node in self._before if not is_erased(node)}
        edited = [node for node, record in after.items() if not record.computes_as(self._before[node])]
        if not added and not edited and len(after) == len(self._before):
            return None
        for node in added:
            self._remember(node)
        removed = {node for node in self._before if is_erased(node)}
        read = {name for node in (*removed, *self._matched) for name in self._before[node].inputs}
        read |= {used.name for node in added for used in node.all_input_nodes}
        shown = {*removed, *self._matched, *edited[:_MOST_USERS_KEPT]}
        before = {node: record for node, record in self._before.items() if node in shown or record.name in read}
        kept = [after.get(node, record) for node, record in before.items() if node not in removed]
        made, matched = map(self._state.describer, added), tuple(node.name for node in self._matched)
        return Rewrite(pattern, source, tuple(before.values()), (*kept, *made), matched, round_)


def rewrite_between(before: Snapshot, after: Snapshot, matched: Sequence[str], added: Sequence[str]) -> Rewrite:
    """One of several edits that lie between two graphs, with its neighbours on both sides. It has no pattern yet."""
    old = [before.by_name[name] for name in matched if name in before.by_name]
    new = [after.by_name[name] for name in added if name in after.by_name]
    users = [user.name for node in old for user in before.users.get(node.name, ())[:_MOST_USERS_KEPT]]
    near = dict.fromkeys([*(name for node in (*old, *new) for name in node.inputs), *users])
    near = {name: None for name in near if name not in matched and name not in added}

    def neighbours(side: Snapshot, other: Snapshot) -> list[Node]:
        """A neighbour that another edit removed or added is no part of this one, so it stands on both sides."""
        return [record for name in near if (record := side.by_name.get(name) or other.by_name.get(name))]

    return Rewrite("", "", (*neighbours(before, after), *old), (*neighbours(after, before), *new), tuple(matched))
