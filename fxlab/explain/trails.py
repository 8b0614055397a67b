"""Where to look for a pattern: the graphs that it was tried on, those across graph breaks, and those at its level."""

from collections.abc import Iterator

from fxlab._torch import matcher
from fxlab.evidence.history import History, Sweep
from fxlab.evidence.names import selects
from fxlab.explain import circumstances, ops
from fxlab.explain.joined import MOST_JOINED, JoinedScene
from fxlab.explain.scene import Scene
from fxlab.explain.search import Spelling, Trail
from fxlab.graph.state import GraphState
from fxlab.trace.explanation import Miss

Scenes = dict[object, Scene]
_SPLIT_IN_TRACING = {"linear", "matmul", "einsum", "layer_norm", "batch_norm", "rms_norm", "dropout"}


class Trails:
    """For the patterns that `name` selects, or all that were on. The graph copies that it needs go in `scenes`."""

    def __init__(self, histories: list[History], name: str | None, scenes: Scenes) -> None:
        self._name, self._scenes = name, scenes
        self.notes: list[Miss] = []  # misses that are known without a site
        for scene in scenes.values():
            scene.forget_alignments()
        spellings: dict[int, Spelling] = {}
        self.tried: list[tuple[Spelling, History, Sweep]] = []
        for history in histories:
            for sweep in history.sweeps:
                for identity, entry in sweep.entries:
                    wanted = selects(name, identity.aliases, sweep.stage) if name else id(entry) not in sweep.off
                    if wanted:
                        self.tried.append((spellings.setdefault(id(entry), Spelling(identity, entry)), history, sweep))
        self.names = {spelling.identity.name for spelling in spellings.values()}

    def scene(self, history: History, state: GraphState) -> Scene:
        return self._scenes.setdefault((history.label, id(state)), Scene(history.label, state))

    def __iter__(self) -> Iterator[Trail]:
        seen = set()
        previous: dict[tuple[Spelling, object], list[Scene]] = {}
        for spelling, history, sweep in self.tried:
            scene = self.scene(history, sweep.state)
            if (spelling, scene) in seen or not spelling.ops or (spelling.needs_gradients and not has_gradients(sweep)):
                continue
            seen.add((spelling, scene))
            if spelling.level and scene.level and spelling.level != scene.level:
                if self._name or not spelling.identity.is_torchs:
                    yield from self._at_other_level(Trail(spelling, scene, history, sweep))
                continue
            if not self._name and len(spelling.ops) < 2 and spelling.identity.is_torchs:
                continue  # Inductor's one-op handlers look at every view and decline: no one counts that a miss
            yield Trail(spelling, scene, history, sweep)
            call = sweep.state.describer.origin.call
            parts = previous.setdefault((spelling, call), [])
            if call and "backward" not in scene.label and all(part.label != scene.label for part in parts):
                parts.append(scene)
                if joined := self._joined(parts[-MOST_JOINED:], spelling):
                    yield Trail(spelling, joined, history, sweep)

    def _joined(self, parts: list[Scene], spelling: Spelling) -> Scene | None:
        if not any(spelling.share_in(part) for part in parts[:-1]) or not spelling.share_in(parts[-1]):
            return None
        return self._scenes.setdefault(tuple(parts), JoinedScene(parts))

    def _at_other_level(self, trail: Trail) -> Iterator[Trail]:
        """The same computation at the pattern's level, where there is a way to get it."""
        spelling = trail.spelling
        if spelling.level == "aten":
            scenes = trail.scene.lowered
        else:
            earlier = (self.scene(trail.history, moment.state) for moment in trail.history.moments)
            scenes = [scene for scene in earlier if scene.level == "torch"][-1:]
        for scene in scenes:
            yield Trail(spelling, scene, trail.history, trail.sweep, "wrong_level")
        if not scenes and _may_be_there(spelling, trail.scene):
            proof = "no trial is possible, as the trace has no graph at the pattern's level."
            reason = circumstances.wrong_level(spelling)
            self.notes.append(Miss(spelling.identity.name, "wrong_level", (reason,), proof=proof))


def has_gradients(sweep: Sweep) -> bool:
    return "tangents_1" in sweep.state.snapshot.by_name


def _may_be_there(spelling: Spelling, scene: Scene) -> bool:
    """For a graph at the other level, where a large op of one side is several small ones of the other."""
    if (share := spelling.share_in(scene)) > 0.5:
        return True
    large = _SPLIT_IN_TRACING | set(map(ops.stem, matcher.select_decomp_table()))
    if spelling.level == "aten":
        return share > 0 and bool(scene.stems & large)
    return {ops.stem(op.target) for op in spelling.ops} <= scene.stems | large
