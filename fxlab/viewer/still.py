"""Pictures that stand alone: for a notebook read without a kernel, and for files."""

import textwrap
from collections.abc import Sequence
from html import escape
from re import sub

from fxlab.trace.explanation import Explanation
from fxlab.trace.kernels import count_text
from fxlab.trace.records import Snapshot
from fxlab.viewer.assets import asset
from fxlab.viewer.comparing import NO_PARTING, ComparedScenes
from fxlab.viewer.drawing import draw
from fxlab.viewer.folding import Folding
from fxlab.viewer.picture import Picture
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.site_pictures import miss_pictures

_LINE, _GAP, _CHARACTER = 17, 28, 6.6
_MOST_LINES = 6  # of settings, and of patterns


def _still(lines: Sequence[str], panes: dict[str, Picture]) -> str:
    drawings = draw(list(panes.values()))
    width = max(sum(drawing.width + _GAP for drawing in drawings), 700 if lines else 0)
    wrapper = textwrap.TextWrapper(int(width / _CHARACTER), subsequent_indent="    ")
    wrapped = [part for line in lines for part in wrapper.wrap(line)]
    parts = [_text(line, 10, _LINE * (row + 1), bold=row == 0) for row, line in enumerate(wrapped)]
    top, left = _LINE * (len(wrapped) + 2 if any(panes) else len(wrapped)), 0
    for title, drawing in zip(panes, drawings, strict=True):
        if title:
            parts.append(_text(title, left + 10, top - 4, bold=True))
        parts.append(f'<g transform="translate({left} {top})">{drawing.body}</g>')
        left += drawing.width + _GAP
    height = top + max((drawing.height for drawing in drawings), default=8)
    style = sub(r"var\(--[\w-]+, (#\w+)\)", r"\1", sub(r"/\*.*?\*/\n", "", asset("graph.css")))
    # Inlined in a page, these rules must not reach the live viewer's pictures.
    style = sub(r"(^|, |\n)\.fx-", r"\1.fx-still .fx-", style)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="fx-still" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}"><style>{style}</style><rect width="100%" height="100%" fill="#fff"/>'
        f"{''.join(parts)}</svg>"
    )


def _text(text: str, x: int, y: int, bold: bool) -> str:
    font = f"font: {'bold' if bold else 'normal'} 12px Helvetica, Arial, sans-serif; white-space: pre"
    printable = "".join(filter(str.isprintable, text))
    return f'<text x="{x}" y="{y}" fill="#1f2328" style="{font}">{escape(printable)}</text>'


def overview_svg(snapshot: Snapshot) -> str:
    folding = Folding(snapshot)
    pages = folding.pages("")
    return _still([f"Page 1 of {pages}"] if pages > 1 else [], {"": folding.picture()})


def explanation_svg(explanation: Explanation) -> str:
    left, right = miss_pictures(explanation.misses[0])
    return _still(str(explanation).splitlines(), {"the pattern": left, "the nearest site": right})


def opening_svg(scenes: Scenes, heading: str) -> str:
    """What the workbench opens on."""
    timeline = scenes.timeline
    draft = scenes.draft(scenes.first_address())
    if isinstance(scenes, ComparedScenes):
        lines, untitled = _differences(scenes), ""
    elif not timeline.rows:
        lines, untitled = ["Nothing was compiled, and no pass ran."], ""
    elif draft.address.view == "kernels":
        lines, untitled = [count_text(timeline.trace.schedules)], f"{draft.content['graph']} {draft.address.scope}"
    else:
        row = timeline.row(draft.address)
        step, first = row.step, row.changes[:1] if "changes" in draft.content else []
        change = [text for each in first for text in (f"{each.title} ×{len(each.sites)}", each.sites[0].module)]
        caption = " · ".join(filter(None, (step.name, *change, str(draft.content.get("caption", "")))))
        lines, untitled = [step.error and f"{step.name} failed: {step.error}", caption], step.graph
    return _still([heading, *lines, draft.message], {pane.title or untitled: pane.picture for pane in draft.panes})


def _differences(scenes: ComparedScenes) -> list[str]:
    """The settings and the rewrites that differ."""
    comparison = scenes.comparison
    compared = scenes.outline()["compared"]
    assert compared is not None
    settings = [f"{name}: {first} → {second}" for name, first, second in compared["settings"]]
    rewrites = []
    for name, first, second in compared["rewrites"]:
        why = comparison.explanations.get(name)
        reason = "" if why is None else why.misses[0].headline if why.misses else why.summary
        rewrites.append(" · ".join(filter(None, (f"{name}: ×{first} → ×{second}", reason))))
    return [comparison.parting_text or NO_PARTING, *_first_few(settings, "settings"), *_first_few(rewrites, "patterns")]


def _first_few(lines: list[str], noun: str) -> list[str]:
    rest = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"… and {rest} more {noun}"] if rest > 1 else lines
