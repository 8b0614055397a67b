"""The workbench as a cell's output: the live widget, and a picture that outlasts the kernel."""

import base64
from html import escape

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from fxlab.trace.compare import Comparison
from fxlab.viewer.still import opening_svg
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


class _Cleanup:
    """Frees what a cell of IPython's showed, once the user has removed it, as by running the cell again."""

    def __init__(self, widget: Workbench, shell: InteractiveShell, cell: str | None) -> None:
        self._widget, self._shell, self._cell, self._number = widget, shell, cell, shell.displayhook.prompt_count
        self._shell.events.register("pre_run_cell", self._before_cell)
        widget.on_last_view = self._release

    def _before_cell(self, info: object) -> None:
        """An output that was never drawn, as outside the window, has no view that could close."""
        if self._cell and getattr(info, "cell_id", None) == self._cell and not self._widget.views:
            self._release()

    def _release(self) -> None:
        shell = self._shell
        try:
            shell.events.unregister("pre_run_cell", self._before_cell)
        except ValueError:  # the cell and the browser, which has a thread of its own, have both asked
            return
        self._widget.release()
        # IPython keeps each cell's last value too.
        if hasattr(value := shell.user_ns["_oh"].get(self._number), "_ipython_display_"):
            del shell.user_ns["_oh"][self._number]
            for names in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
                names |= {name: None for name in ("_", "__", "___", f"_{self._number}") if names.get(name) is value}
        if (last := shell.last_execution_result) and last.result is value:
            last.result = None


class CellOutput:
    def __init__(self, subject: object, widget: Workbench) -> None:
        text = repr(subject)
        heading = widget.timeline.trace.title if isinstance(subject, Comparison) else text.strip("<>")
        self._widget, self._heading, self._svg = widget, heading, ""  # it stays empty if it cannot be drawn
        data, self._metadata = widget._repr_mimebundle_() or ({}, {})  # in Colab, that names the widget manager
        self._data: Bundle = data | {"text/plain": text}
        with widget.showing_errors():
            self._svg = opening_svg(widget.scenes, heading)

    def bundle(self) -> Bundle | tuple[Bundle, Bundle]:
        """For `_repr_mimebundle_`, which front ends other than IPython's call."""
        data = self._data | {"image/svg+xml": self._svg} if self._svg else self._data
        return (data, self._metadata) if self._metadata else data

    def display(self) -> None:
        """For `_ipython_display_`."""
        name = self._widget.saved_picture = f"fx-saved-{self._widget.model_id}"
        if (shell := get_ipython()) and (request := getattr(shell, "parent_header", None)):  # only in a kernel
            _Cleanup(self._widget, shell, request.get("metadata", {}).get("cellId"))
        display(self._data, metadata=self._metadata, raw=True)
        if self._svg:
            picture = f"{image_html(self._svg, self._heading)}<p>{_SAVED_NOTE}</p>"
            html = f'<div class="fx-saved {name}"><style>{_SAVED_STYLE}</style>{picture}</div>'
            display({"text/html": html, "image/svg+xml": self._svg}, raw=True)
