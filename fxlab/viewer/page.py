"""A trace as one HTML file, with every scene worked out in advance."""

import base64
import gzip
import json
from collections.abc import Mapping
from html import escape
from typing import TypedDict

from fxlab.trace.collector import collector_paused
from fxlab.trace.trace import Trace
from fxlab.viewer.assets import script, styles
from fxlab.viewer.outline import Outline, SearchEntry, search_index
from fxlab.viewer.payloads import AddressJson, Scene
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.timeline import Timeline


class PageData(TypedDict):
    outline: Outline
    first: AddressJson
    scenes: list[Scene]
    index: list[SearchEntry]


def page_data(trace: Trace) -> PageData:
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


def _with_shared_parts(data: PageData) -> dict[str, object]:
    """Scenes share drawings, details of nodes and lists of sites. Each goes into `parts` once, and leaves its index."""
    parts: dict[int, tuple[int, object]] = {}

    def index(part: object) -> int:
        return parts.setdefault(id(part), (len(parts), part))[0]

    def indices(named: Mapping[str, object]) -> dict[str, int]:
        return {name: index(part) for name, part in named.items()}

    scenes = []
    for scene in data["scenes"]:
        panes = [{**pane, "body": index(pane["body"]), "nodes": indices(pane["nodes"])} for pane in scene["panes"]]
        scenes.append({**scene, "content": indices(scene["content"]), "panes": panes})
    return {**data, "scenes": scenes, "parts": [part for _, part in parts.values()]}
