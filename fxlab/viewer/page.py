"""A trace as one HTML file, with every scene worked out in advance."""

import base64
import gzip
import json
from html import escape

from fxlab.trace.trace import Trace
from fxlab.viewer.assets import script, static, styles
from fxlab.viewer.scenes import Scenes


def page(trace: Trace) -> str:
    scenes = Scenes(trace, live=False)
    rendered = {scene["view"]: scene for scene in scenes.render(*scenes.every_view())}
    data = {"outline": scenes.outline, "view": scenes.first_view(), "scenes": rendered}
    # Compressed for size. As base64, no text of the graph can end the script either.
    packed = base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)).decode()
    versions = " · ".join(f"{name} {version}" for name, version in trace.versions)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; \
script-src 'unsafe-inline'">
<title>{escape(trace.title or "Trace")} · fxlab</title><style>{styles()}</style></head>
<body class="fx-page"><div id="viewer"></div><footer>{escape(versions)}</footer>
<script type="module">{script()}
{static("offline.js")}
await showOffline("{packed}", document.getElementById("viewer"));
</script></body></html>
"""
