"""A trace as one HTML file, with every scene worked out in advance."""

import base64
import gzip
import json
from collections import Counter
from html import escape

from fxlab.trace.collector import collector_paused
from fxlab.trace.trace import Trace
from fxlab.viewer.assets import script, styles
from fxlab.viewer.outline import search_index
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.timeline import Timeline

_LONG_TEXT = 200


def page_data(trace: Trace) -> dict[str, object]:
    scenes = Scenes(Timeline(trace))
    outline, first, every = scenes.outline(), scenes.first_address().to_json(), scenes.render(*scenes.every_address())
    return {"outline": outline, "first": first, "scenes": every, "index": search_index(scenes.timeline)}


def page(trace: Trace) -> str:
    with collector_paused():  # all that is made stays in use until the end
        text = json.dumps(_with_shared_parts(page_data(trace)), separators=(",", ":"))
    # Compressed for size. As base64, no text of the graph can end the script either.
    packed = base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
    versions = " · ".join(f"{name} {version}" for name, version in trace.versions)
    return f"""<!doctype html>
<html lang="en" class="fx-page"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; \
script-src 'unsafe-inline'">
<title>{escape(trace.title or "Trace")} · fxlab</title><style>{styles()}</style></head>
<body><div id="viewer"></div><footer>{escape(versions)}</footer>
<script type="module">{script("page.js")}
await entry.showPage("{packed}", document.getElementById("viewer"));
</script></body></html>
"""


def _with_shared_parts(data: object) -> tuple[object, list[object]]:
    """`data`, with `{"$": index}` for each object or long text that it holds more than once, and the list of those.

    Identical layers share their drawings, and the scenes of a node share its details.
    """
    uses, stack = Counter[int](), [data]
    while stack:
        value = stack.pop()
        if isinstance(value, dict | list) or (isinstance(value, str) and len(value) > _LONG_TEXT):
            uses[id(value)] += 1
            if uses[id(value)] == 1 and not isinstance(value, str):
                stack += value.values() if isinstance(value, dict) else value
    parts: list[object] = []
    references: dict[int, object] = {}

    def pack(value: object) -> object:
        if id(value) not in uses:
            return value
        if id(value) in references:
            return references[id(value)]
        packed = value
        if isinstance(value, dict):
            packed = {key: pack(item) for key, item in value.items()}
        elif isinstance(value, list):
            packed = [pack(item) for item in value]
        if uses[id(value)] == 1:
            return packed
        parts.append(packed)
        return references.setdefault(id(value), {"$": len(parts) - 1})

    return pack(data), parts
