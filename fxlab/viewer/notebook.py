"""The workbench as a cell's output: the live widget, and a picture that outlasts the kernel."""

import base64
from collections.abc import Callable
from html import escape

from fxlab.trace.compare import Comparison
from fxlab.trace.trace import Trace
from fxlab.viewer.comparison_bench import ComparisonBench
from fxlab.viewer.controls import LabControls
from fxlab.viewer.still import comparison_svg, trace_svg
from fxlab.viewer.widget import SceneWidget
from fxlab.viewer.workbench import Workbench

Bundle = dict[str, object]

# JupyterLab always prefers a widget to the pictures in the same output, even one that it can no longer find. So the
# picture is an output of its own, which a live widget hides. These rules hide the dead widget's error line, and keep
# the picture back while a live one loads.
_SAVED_STYLE = (
    ".jp-OutputArea-child:has(+ .jp-OutputArea-child .fx-saved) > .jp-OutputArea-output:not(:has(*)) {display: none}"
    ".fx-saved {overflow: hidden; animation: fx-saved-wait 2s step-end}"
    "@keyframes fx-saved-wait {from {height: 0}}"
)
_SAVED_NOTE = "This picture was saved when the cell ran. Run this cell again for the live workbench."


def image_html(svg: str, description: str) -> str:
    """An untrusted notebook shows no SVG output, but it does show HTML with an image."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return f'<img src="{source}" alt="{escape(description)}" style="max-width: 100%">'


class CellOutput:
    def __init__(self, widget: SceneWidget, text: str, heading: str, picture: Callable[[], str]) -> None:
        self._widget, self._heading, self._svg = widget, heading, ""  # it stays empty if it cannot be drawn
        data, self._metadata = widget._repr_mimebundle_() or ({}, {})  # in Colab, that names the widget manager
        self._data: Bundle = data | {"text/plain": text}
        with widget.showing_errors():
            self._svg = picture()

    def bundle(self) -> Bundle | tuple[Bundle, Bundle]:
        """For `_repr_mimebundle_`, which front ends other than IPython's call."""
        data = self._data | {"image/svg+xml": self._svg} if self._svg else self._data
        return (data, self._metadata) if self._metadata else data

    def display(self) -> None:
        """For `_ipython_display_`."""
        from IPython.display import display

        name = self._widget.saved_picture = f"fx-saved-{self._widget.model_id}"
        display(self._data, metadata=self._metadata, raw=True)
        if self._svg:
            picture = f"{image_html(self._svg, self._heading)}<p>{_SAVED_NOTE}</p>"
            html = f'<div class="fx-saved {name}"><style>{_SAVED_STYLE}</style>{picture}</div>'
            display({"text/html": html, "image/svg+xml": self._svg}, raw=True)


def trace_output(trace: Trace, controls: LabControls | None, text: str) -> CellOutput:
    widget, heading = Workbench(trace, controls), text.strip("<>")
    return CellOutput(widget, text, heading, lambda: trace_svg(widget.timeline, heading))


def comparison_output(comparison: Comparison) -> CellOutput:
    widget, heading = ComparisonBench(comparison), " → ".join(comparison.names)
    return CellOutput(widget, repr(comparison), heading, lambda: comparison_svg(widget.scenes, heading))
