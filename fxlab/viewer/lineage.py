"""Following a node across passes: what it came from, and what it became."""

from collections.abc import Iterable, Sequence
from typing import Any

from fxlab.trace.diff import rewrite_changes
from fxlab.trace.records import Node, Step


class Lineage:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._changed = [index for index, step in enumerate(steps) if step.changed]
        # By graph and node name: the step, the change within it, its pattern, and the nodes on the other side.
        self._made: dict[tuple[str, str], tuple[int, int, str, Sequence[Node]]] = {}
        self._replaced: dict[tuple[str, str], tuple[int, int, str, Sequence[Node]]] = {}
        for index in self._changed:
            for number, change in enumerate(rewrite_changes(steps[index])):
                for site in change.sites:
                    removed, added, graph = site.removed, site.added, steps[index].graph
                    self._made |= {(graph, node.name): (index, number, site.pattern, removed) for node in added}
                    self._replaced |= {(graph, node.name): (index, number, site.pattern, added) for node in removed}

    def of(self, graph: str, node: Node) -> list[dict[str, Any]]:
        """Each event has its text, the view that shows it, and the nodes to select there."""
        events = []
        for table, wording, side in (
            (self._made, "made by {} from {}", 1),
            (self._replaced, "replaced by {} with {}", 0),
        ):
            if found := table.get((graph, node.name)):
                index, number, pattern, others = found
                text = wording.format(pattern, _names(others))
                events.append({"text": text, "view": f"change/{index}/{number}", "nodes": [n.name for n in others]})
                continue
            for index in self._changed:
                step = self._steps[index]
                has, lacks = (step.after, step.before) if side else (step.before, step.after)
                if step.graph == graph and node.name not in lacks.by_name and (same := has.by_name.get(node.name)):
                    if same.source == node.source:
                        verb = "added" if side else "removed"
                        events.append({"text": f"{verb} by {step.name}", "view": f"change/{index}/0", "nodes": []})
                    break
        return events


def _names(nodes: Iterable[Node]) -> str:
    nodes = list(nodes)
    names = [node.name for node in nodes if node.kind != "view"] or [node.name for node in nodes] or ["nothing"]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
