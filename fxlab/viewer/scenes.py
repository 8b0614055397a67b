"""What the viewer shows for each view, as JSON values. The widget and the HTML file get theirs from here.

A view is a path: `change/STEP/NUMBER`, `whole/STEP/PAGE/SCOPE`, `code/STEP`, `index/STEP`, `why/MISS/PATTERN`
or `timing`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fxlab.errors import FxlabError, UsageError
from fxlab.trace.diff import Change, changes, code_diff, moved, rewrite_changes, touched
from fxlab.trace.records import Node, Rewrite, Snapshot, Step
from fxlab.trace.trace import Trace
from fxlab.viewer.cards import cards
from fxlab.viewer.folding import Folding
from fxlab.viewer.lineage import Lineage
from fxlab.viewer.outline import outline
from fxlab.viewer.picture import Picture
from fxlab.viewer.sites import change_pictures, miss_pictures, saving, unfused
from fxlab.viewer.still import most_telling
from fxlab.viewer.svg import draw

Json = dict[str, Any]
Pane = tuple[str, Picture, Mapping[str, Node]]  # its title, its picture, and the nodes by name
_MOST_CODE_LINES = 4000
_MOST_CHANGES = 60


@dataclass
class _Scene:
    """A scene whose pictures are not laid out yet, so that many can share one run of Graphviz."""

    data: Json
    graph: str = ""
    panes: list[Pane] = field(default_factory=list)


class Scenes:
    def __init__(self, trace: Trace, live: bool = True) -> None:
        self.trace, self._live = trace, live
        self.steps: list[Step] = []
        for step in trace.steps:
            if (not self.steps or self.steps[-1].graph != step.graph) and step.name != "capture":
                self.steps.append(Step(step.graph, step.stage, "capture", step.before, step.before))
            self.steps.append(step)
        self._changes: dict[int, list[Change]] = {}
        self._foldings: dict[int, Folding] = {}

    @cached_property
    def outline(self) -> Json:
        return outline(self.trace, self.steps)

    @cached_property
    def _lineage(self) -> Lineage:
        return Lineage(self.steps)

    def first_view(self) -> str:
        index = most_telling(self.steps)
        if index is None:
            return "timing"
        row = self.outline["steps"][index]
        return f"change/{index}/0" if row["changed"] and not row["partitioned"] else f"whole/{index}/0/"

    def render(self, *views: str) -> list[Json]:
        return self._finish([self._scene(view) for view in views])

    def _scene(self, view: str) -> _Scene:
        kind, *parts = view.split("/", 2 if view.startswith("why/") else 3)
        try:
            if kind == "timing":
                scene = _Scene({"cards": cards(self.trace.measurements), "fault": self._fault_view()})
            elif kind == "why":
                scene = self._why(int(parts[0]), parts[1])
            else:
                index = range(len(self.steps))[int(parts[0])]
                builders: dict[str, Any] = {"change": self._change, "whole": self._whole, "code": self._code}
                scene = (self._index if kind == "index" else builders[kind])(index, *parts[1:])
        except FxlabError as error:
            scene = _Scene({"message": str(error)})
        except (IndexError, KeyError) as error:
            raise UsageError(f"This trace has no view {view!r}.") from error
        scene.data["view"] = view
        return scene

    def _finish(self, scenes: list[_Scene]) -> list[Json]:
        drawings = iter(draw([picture for scene in scenes for _, picture, _ in scene.panes]))
        for scene in scenes:
            scene.data["panes"] = [
                {"title": title, **next(drawings)._asdict(), "nodes": self._details(scene.graph, picture, nodes)}
                for title, picture, nodes in scene.panes
            ]
        return [scene.data for scene in scenes]

    def _details(self, graph: str, picture: Picture, nodes: Mapping[str, Node]) -> Json:
        """Sent with the picture, so that selecting a node needs no kernel."""
        fields = (
            "target",
            "args",
            "type",
            "module",
            "source",
            "source_text",
            "partition",
            "note",
            "model_name",
            "transfer",
        )
        return {
            name: {key: getattr(nodes[name], key) for key in fields} | {"story": self._lineage.of(graph, nodes[name])}
            for box in picture.boxes
            for name in box.nodes
        }

    def changes(self, index: int) -> list[Change]:
        if index not in self._changes:
            self._changes[index] = changes(self.steps[index])
        return self._changes[index]

    def _folding(self, snapshot: Snapshot) -> Folding:
        if id(snapshot) not in self._foldings:
            self._foldings[id(snapshot)] = Folding(snapshot)
        return self._foldings[id(snapshot)]

    def _change(self, index: int, number: str, node: str = "") -> _Scene:
        step, found = self.steps[index], self.changes(index)
        if not step.changed:  # a switch has emptied the step that was on show
            scene = self._whole(index, "0", "")
            scene.data["caption"] = f"{step.name} changed nothing"
            return scene
        if not found:
            count = len(moved(step.before, step.after))
            reordered = f"{step.name} only moved {count} nodes: see the whole graph, or the Code tab."
            return _Scene({"message": reordered if count else f"{step.name} changed only the nodes' metadata."})
        chosen = min(int(number), len(found) - 1)
        site = next((site for site in found[chosen].sites if node in site.matched), found[chosen].sites[0])
        listed = [found[n] if n != chosen else Change(found[n].title, (site,)) for n in range(len(found))]
        titles = [
            " · ".join(filter(None, (change.title, change.module.removeprefix("model."), f"×{len(whole.sites)}")))
            for change, whole in zip(listed[:_MOST_CHANGES], found, strict=False)
        ]
        more = f"The Code tab has {len(found) - _MOST_CHANGES} more changes." * (len(found) > _MOST_CHANGES)
        caption = " · ".join(filter(None, (saving(site), site.source.rpartition("/")[2], more)))
        doc = next((s.doc for s in self.trace.switches if s.kind == "pattern" and s.name == site.pattern), "")
        data = {"changes": titles, "number": chosen, "caption": caption, "doc": doc}
        return _Scene(data, step.graph, _site_panes(site, "before", "after"))

    def switched_off(self, pattern: str, before: "Scenes") -> Json | None:
        """The place where a pattern had fired: as it was with the pattern, and as it is now."""
        for old in before.steps:
            change = next((change for change in rewrite_changes(old) if change.title == pattern), None)
            index = next((i for i, s in enumerate(self.steps) if (s.graph, s.name) == (old.graph, old.name)), None)
            if change is None or index is None:
                continue
            site, step = change.sites[0], self.steps[index]
            here = unfused(site, step)
            caption = " · ".join(filter(None, (change.module, f"{pattern} is off")))
            fused = (f"with {pattern}", change_pictures(site)[1], _by_name(site.after))
            panes: list[Pane] = [fused, ("now, without it", here, step.after.by_name)]
            return self._finish([_Scene({"view": f"toggled/{index}", "caption": caption}, old.graph, panes)])[0]
        return None

    def _whole(self, index: int, page: str, scope: str) -> _Scene:
        step = self.steps[index]
        heat = self._heat(step)
        compared = step.changed and not heat and not self.outline["steps"][index]["partitioned"]
        sides = {"before": step.before, "after": step.after} if compared else {"": step.after}
        scene = _Scene({"scope": scope, "page": int(page), "pages": 1, "caption": ""}, step.graph)
        for title, snapshot in sides.items():
            folding, is_last = self._folding(snapshot), snapshot is step.after
            roles = _roles(step, is_last) if len(sides) == 2 else {}
            picture = folding.picture(scope, int(page), roles, heat)
            scene.panes.append((title or f"{step.graph} after {step.name}", picture, snapshot.by_name))
            scene.data["pages"] = max(scene.data["pages"], folding.pages(scope))
        scene.data["caption"] = "orange: share of the profiled time" if heat else ""
        return scene

    def _heat(self, step: Step) -> dict[str, float]:
        profile = next((m for m in self.trace.measurements if m.kind == "profile" and not m.stale), None)
        if profile is None or "node" not in profile.columns or step.after is not self.trace.final_graphs()[step.graph]:
            return {}
        return {str(row["node"]): float(row["share"] or 0) for row in profile.records() if row["graph"] == step.graph}

    def _code(self, index: int) -> _Scene:
        step = self.steps[index]
        diff = code_diff(step.before, step.after) if step.changed else []
        lines = diff or [f" {node.line}" for node in step.after.nodes]
        rest = [f"@@ {len(lines) - _MOST_CODE_LINES} more lines: trace.dump(folder) writes them all"]
        return _Scene({"lines": lines[:_MOST_CODE_LINES] + rest * (len(lines) > _MOST_CODE_LINES)})

    def _index(self, index: int) -> _Scene:
        """What search needs: each node's name, op and module, the view's page and scope, and the node to select."""
        step, rows = self.steps[index], dict[str, list[str]]()
        for snapshot in (step.after, step.before) if step.changed else (step.after,):
            alike: dict[tuple[str, str], list[str]] = {}
            for node, scope, page, first in self._folding(snapshot).places():
                own = alike.setdefault((scope, node.target), [])
                own.append(node.name)
                # A page has pictures only of the first of identical layers.
                shown = scope if self._live else first
                twin = alike.get((shown, node.target), own)[: len(own)][-1]
                rows.setdefault(node.name, [node.name, node.target, node.module, f"{page}/{shown}", twin])
        return _Scene({"rows": list(rows.values())})

    def _why(self, number: int, pattern: str) -> _Scene:
        explanation = self.trace.explain(pattern or None)
        misses = explanation.misses
        data: Json = {"pattern": pattern, "summary": explanation.summary, "warnings": explanation.warnings}
        data |= {"misses": [miss.headline for miss in misses], "number": min(number, len(misses) - 1)}
        if not misses:
            return _Scene(data)
        miss = misses[data["number"]]
        data |= {"differences": [vars(difference) for difference in miss.differences], "links": miss.links}
        data |= {"verified": miss.verified, "proof": miss.proof}
        if not miss.site_nodes:
            return _Scene(data)
        sides = zip(
            ("the pattern", "the nearest site"), miss_pictures(miss), (miss.pattern_nodes, miss.site_nodes), strict=True
        )
        return _Scene(data, miss.graph, [(title, picture, _by_name(nodes)) for title, picture, nodes in sides])

    def _fault_view(self) -> str | None:
        place = next((m.place for m in self.trace.measurements if m.place and not m.stale), ())
        for index, step in enumerate(self.steps):
            if (step.graph, step.name) == place[:2]:
                for number, change in enumerate(rewrite_changes(step)):
                    if any(site.matched == place[2:] for site in change.sites):
                        return f"change/{index}/{number}/{place[-1]}"
                return f"change/{index}/0"
        return None

    def every_view(self) -> Iterator[str]:
        """All that clicks can lead to."""
        yield from filter(None, ("timing", self._fault_view()))
        for index, row in enumerate(self.outline["steps"]):
            if row["like"] != index:
                continue
            step = self.steps[index]
            yield from (f"code/{index}", f"index/{index}")
            count = min(max(len(self.changes(index)), step.changed), _MOST_CHANGES)
            yield from (f"change/{index}/{n}" for n in range(count))
            foldings = [self._folding(snapshot) for snapshot in (step.before, step.after)]
            for scope in dict.fromkeys(scope for folding in foldings for scope in folding.scopes()):
                yield from (f"whole/{index}/{page}/{scope}" for page in range(max(f.pages(scope) for f in foldings)))
        for explanation in self.trace.explanations:
            yield from (f"why/{n}/{explanation.pattern}" for n in range(max(len(explanation.misses), 1)))


def _by_name(nodes: Iterable[Node]) -> dict[str, Node]:
    return {node.name: node for node in nodes}


def _site_panes(site: Rewrite, left: str, right: str) -> list[Pane]:
    before, after = change_pictures(site)
    return [(left, before, _by_name(site.before)), (right, after, _by_name(site.after))]


def _roles(step: Step, after: bool) -> dict[str, str]:
    gone, come = touched(step.before, step.after)
    if not gone and not come:
        return dict.fromkeys(moved(step.before, step.after), "moved")
    old, new = step.before.by_name, step.after.by_name
    retargeted = {name: "edited" for name in gone & come if old[name].target != new[name].target}
    return retargeted | (dict.fromkeys(come - gone, "added") if after else dict.fromkeys(gone - come, "removed"))
