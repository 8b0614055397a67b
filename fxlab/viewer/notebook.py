"""The workbench as a cell's output: the live widget, and a picture that outlasts the kernel."""

import base64
from html import escape

from fxlab.trace.trace import Trace
from fxlab.viewer.controls import LabControls
from fxlab.viewer.still import trace_svg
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


def _outputs(trace: Trace, controls: LabControls | None, text: str) -> tuple[Workbench, Bundle, Bundle, str]:
    """The widget, its data and metadata, and the picture, which is empty if it cannot be drawn."""
    widget, svg = Workbench(trace, controls), ""
    data, metadata = widget._repr_mimebundle_() or ({}, {})  # in Colab, the metadata names the widget manager
    with widget.showing_errors():
        svg = trace_svg(widget.timeline, text.strip("<>"))
    return widget, data | {"text/plain": text}, metadata, svg


def bundle(trace: Trace, controls: LabControls | None, text: str) -> Bundle | tuple[Bundle, Bundle]:
    """For `_repr_mimebundle_`, which front ends other than IPython's call."""
    _, data, metadata, svg = _outputs(trace, controls, text)
    if svg:
        data["image/svg+xml"] = svg
    return (data, metadata) if metadata else data


def display_in_cell(trace: Trace, controls: LabControls | None, text: str) -> None:
    """For `_ipython_display_`."""
    from IPython.display import display

    widget, data, metadata, svg = _outputs(trace, controls, text)
    widget.saved_picture = f"fx-saved-{widget.model_id}"
    display(data, metadata=metadata, raw=True)
    if svg:
        picture = f"{image_html(svg, text.strip('<>'))}<p>{_SAVED_NOTE}</p>"
        html = f'<div class="fx-saved {widget.saved_picture}"><style>{_SAVED_STYLE}</style>{picture}</div>'
        display({"text/html": html, "image/svg+xml": svg}, raw=True)
