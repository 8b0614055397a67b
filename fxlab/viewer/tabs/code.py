"""The Code tab: a step as a diff, the code that a lab generates, and the lines that make its backend."""

from collections.abc import Iterator
from typing import TypedDict

from fxlab.trace.diff import code_diff
from fxlab.trace.records import Node
from fxlab.viewer.address import Address
from fxlab.viewer.tabs.base import SceneDraft, Tab
from fxlab.viewer.timeline import Timeline

_MOST_LINES = 4000


class CodeContent(TypedDict):
    lines: list[str]  # each starts as in a unified diff
    is_diff: bool


class GeneratedContent(TypedDict):
    code: dict[str, str] | None  # None until it is generated for the present switches


class BackendContent(TypedDict):
    code: str


def _line(node: Node, with_origins: bool) -> str:
    return f" {node.line}  # from {', '.join(node.origins)}" if with_origins and node.origins else f" {node.line}"


def _code(timeline: Timeline, address: Address) -> SceneDraft:
    step = timeline.row(address).step
    # A diff across a new trace would pair lines that only share a name.
    diff = code_diff(step.before, step.after) if step.changed and not step.retraced else []
    lines = diff or [_line(node, step.retraced) for node in step.after.nodes]
    return SceneDraft(address, CodeContent(lines=shortened(lines), is_diff=bool(diff)))


def shortened(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"@@ {rest} more lines: trace.dump(folder) writes them all"] if rest > 0 else lines


def _generated(timeline: Timeline, address: Address) -> SceneDraft:
    return SceneDraft(address, GeneratedContent(code=timeline.outputs.code))


def _backend(timeline: Timeline, address: Address) -> SceneDraft:
    if timeline.backend_code is None:
        return SceneDraft(address, message="Only a live lab has a backend.")
    return SceneDraft(address, BackendContent(code=timeline.backend_code()))


def _addresses(timeline: Timeline) -> Iterator[Address]:
    return (Address("code", row.id) for row in timeline.distinct_rows())


TAB = Tab({"code": _code, "generated": _generated, "backend": _backend}, _addresses)
