"""How a lab's switches and timings show as a cell's last line."""

from collections.abc import Sequence
from html import escape

from fxlab.trace.records import Switch

# Columns of `lab.timings` that are named below the table, so that a row fits on one line.
TIMING_DETAILS = ("max_abs_error", "compile_s", "peak_mb", "ops", "in_engine", "device", "note")


def switches_text(switches: Sequence[Switch]) -> str:
    return "\n".join(f"{'on ' if switch.on else 'OFF'}  {switch.name}" for switch in switches) or "(no switches)"


def switches_html(switches: Sequence[Switch]) -> str:
    def row(switch: Switch) -> str:
        summary = " ".join(switch.doc.partition("\n\n")[0].split()).partition(". ")[0] or switch.source
        cells = ("on" if switch.on else "<b>off</b>", f"<code>{escape(switch.name)}</code>", _with_code(summary))
        return "".join(f'<td style="text-align: left">{cell}</td>' for cell in cells)

    rows = "".join(f"<tr>{row(switch)}</tr>" for switch in switches)
    return f"<table>{rows}</table>" if switches else "<p>No switches.</p>"


def _with_code(text: str) -> str:
    parts = escape(text).split("`")
    return "".join(f"<code>{part}</code>" if index % 2 else part for index, part in enumerate(parts))
