"""Which scene to show once a lab's trace has changed."""

from dataclasses import replace

from fxlab.viewer.address import Address
from fxlab.viewer.payloads import Scene
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.tabs.graph import switched_off
from fxlab.viewer.timeline import Timeline


def follow(address: Address, before: Timeline, scenes: Scenes) -> Scene:
    """From a change, go to where a pattern's switch had its effect. Otherwise stay as near as can be."""
    now = scenes.timeline
    was_on = {switch.name: switch.on for switch in before.trace.switches if switch.kind == "pattern"}
    flipped = [s for s in now.trace.switches if s.kind == "pattern" and s.on != was_on.get(s.name)]
    for switch in flipped if address.view in ("change", "toggled") else []:
        if switch.on and (fired := now.first_rewrites.get(switch.name)):
            return scenes.render(fired)[0]
        if not switch.on and (draft := switched_off(switch.name, before, now)):
            return scenes.finish(draft)[0]
    return scenes.render(_same_place(address, before, now) or scenes.first_address())[0]


def _same_place(address: Address, before: Timeline, now: Timeline) -> Address | None:
    if address.step not in before.rows:
        return None if address.step else address
    if _is_partitioned(before) != _is_partitioned(now):
        return None
    key = before.rows[address.step].key
    return next((replace(address, step=row.id) for row in now.rows.values() if row.key == key), None)


def _is_partitioned(timeline: Timeline) -> bool:
    return any(rows[-1].is_partitioned for rows in timeline.graphs.values())
