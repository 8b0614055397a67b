"""Pictures that stand alone: for a notebook read without a kernel, and for files."""

import textwrap
from collections.abc import Sequence
from html import escape
from importlib import resources
from re import sub

from fxlab.trace.diff import changes, rewrite_changes
from fxlab.trace.explanation import Explanation
from fxlab.trace.records import Snapshot, Step
from fxlab.trace.trace import Trace
from fxlab.viewer.folding import Folding
from fxlab.viewer.picture import Picture
from fxlab.viewer.sites import change_pictures, miss_pictures, saving
from fxlab.viewer.svg import draw

_LINE, _GAP, _CHARACTER = 17, 28, 6.6


def graph_css() -> str:
    return (resources.files("fxlab.viewer") / "graph.css").read_text(encoding="utf-8")


def _still(lines: Sequence[str], panes: dict[str, Picture]) -> str:
    drawings = draw(list(panes.values()))
    width = max(sum(drawing.width + _GAP for drawing in drawings), 700 if lines else 0)
    wrapped = [
        part for line in lines for part in textwrap.wrap(line, int(width / _CHARACTER), subsequent_indent="    ")
    ]
    parts = [_text(line, 10, _LINE * (row + 1), bold=row == 0) for row, line in enumerate(wrapped)]
    top, left = _LINE * (len(wrapped) + 2 * any(panes)), 0
    for title, drawing in zip(panes, drawings, strict=True):
        parts += [_text(title, left + 10, top - 4, bold=True)] * bool(title)
        parts.append(f'<g transform="translate({left} {top})">{drawing.body}</g>')
        left += drawing.width + _GAP
    height = top + max((drawing.height for drawing in drawings), default=8)
    style = sub(r"var\(--[\w-]+, (#\w+)\)", r"\1", sub(r"/\*.*?\*/\n", "", graph_css()))
    # Inlined in a page, these rules must not reach the live viewer's pictures.
    style = sub(r"(^|, |\n)\.fx-", r"\1.fx-still .fx-", style)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="fx-still" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}"><style>{style}</style><rect width="100%" height="100%" fill="#fff"/>'
        f"{''.join(parts)}</svg>"
    )


def _text(text: str, x: int, y: int, bold: bool) -> str:
    font = f"font: {'bold ' * bold}12px Helvetica, Arial, sans-serif; white-space: pre"
    printable = "".join(filter(str.isprintable, text))
    return f'<text x="{x}" y="{y}" fill="#1f2328" style="{font}">{escape(printable)}</text>'


def overview_svg(snapshot: Snapshot) -> str:
    folding = Folding(snapshot)
    pages = folding.pages("")
    return _still([f"Page 1 of {pages}"] * (pages > 1), {"": folding.picture()})


def explanation_svg(explanation: Explanation) -> str:
    left, right = miss_pictures(explanation.misses[0])
    return _still(str(explanation).splitlines(), {"the pattern": left, "the nearest site": right})


def most_telling(steps: Sequence[Step]) -> int | None:
    """The index of the step to open on: a failure, the largest rewrite, or else the largest change by a pass."""

    def interest(index: int) -> tuple[int, ...]:
        step = steps[index]
        partitions = any(node.partition for node in step.after.nodes) and step.changed
        largest = max((change.weight for change in rewrite_changes(step)), default=0)
        size = abs(len(step.after.nodes) - len(step.before.nodes))
        return bool(step.error), partitions, largest, step.changed, step.name != "aot_autograd", size

    return max(range(len(steps)), key=interest, default=None)


def trace_svg(trace: Trace, heading: str) -> str:
    index = most_telling(trace.steps)
    if index is None:
        return _still([heading, "Nothing was compiled, and no pass ran."], {})
    step = trace.steps[index]
    lines = [heading, *[f"{step.name} failed: {step.error}"] * bool(step.error)]
    found = changes(step)
    if not found or any(node.partition for node in step.after.nodes):
        title = f"{step.graph} after {step.name}" if step.changed else step.graph
        return _still(lines, {title: Folding(step.after).picture()})
    facts = (step.name, f"{found[0].title} ×{len(found[0].sites)}", found[0].module, saving(found[0].sites[0]))
    before, after = change_pictures(found[0].sites[0])
    return _still([*lines, " · ".join(filter(None, facts))], {"before": before, "after": after})
