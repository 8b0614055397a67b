"""The viewer's script and styles. A widget takes one module, so the files are joined here, with no build step."""

import functools
import re
from importlib import resources

from fxlab.viewer.still import graph_css

_MODULES = ("dom", "views", "panes", "sidebar", "graph_tab", "other_tabs", "app")


def static(name: str) -> str:
    return (resources.files("fxlab.viewer") / "static" / name).read_text(encoding="utf-8")


@functools.cache
def script() -> str:
    """Defines `render({model, el})`."""
    return "\n".join(
        re.sub(r"^import .*\n|^export ", "", static(f"{name}.js"), flags=re.MULTILINE) for name in _MODULES
    )


@functools.cache
def styles() -> str:
    return graph_css() + static("workbench.css")
