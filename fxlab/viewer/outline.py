"""The viewer's header and its lists of passes and patterns, as JSON values."""

from collections.abc import Sequence
from typing import Any

from fxlab.trace.diff import rewrite_changes
from fxlab.trace.records import Step
from fxlab.trace.trace import Trace


def outline(trace: Trace, steps: Sequence[Step]) -> dict[str, Any]:
    """`steps` are the trace's, with one in front of each graph for the graph as it was captured."""
    first = {step.graph: step.before for step in reversed(steps)}
    sizes = [sum(len(graph.nodes) for graph in side.values()) for side in (first, trace.final_graphs())]
    return {
        "title": trace.title or "Trace",
        "sizes": f"{sizes[0]} → {sizes[1]} nodes",
        "headline": _headline(trace),
        "steps": _steps(trace, steps),
        "patterns": _patterns(trace, steps),
    }


def _steps(trace: Trace, steps: Sequence[Step]) -> list[dict[str, Any]]:
    switches = {switch.name: switch for switch in trace.switches if switch.kind == "pass"}
    rows, shown_by = [], dict[int, int]()
    for index, step in enumerate(steps):
        switch, growth = switches.get(step.name), len(step.after.nodes) - len(step.before.nodes)
        is_first = index == 0 or steps[index - 1].graph != step.graph
        delta = f"{growth:+}".replace("-", "−") if growth else "~" * step.changed
        rows.append(
            {
                "name": step.name,
                "graph": step.graph,
                "stage": step.stage,
                "on": switch.on if switch else None,
                "doc": switch.doc if switch else "",
                "figure": "failed" if step.error else str(len(step.after.nodes)) if is_first else delta,
                "notable": bool(is_first or step.changed or step.error or (switch and not switch.on)),
                "changed": step.changed,
                "partitioned": _is_partitioned(step),
                # Steps that leave the same graph as it is share their pictures.
                "like": index if step.changed else shown_by.setdefault(id(step.after), index),
                "summary": _summary(step),
                "error": step.error,
            }
        )
    return rows


def _is_partitioned(step: Step) -> bool:
    return any(node.partition for node in step.after.nodes)


def _summary(step: Step) -> str:
    if step.skipped:
        return "did not run"
    parts = [f"{step.seconds * 1000:.1f} ms"] if step.seconds else []
    if len(step.rounds) > 1:
        parts.append(f"rewrites per round: {', '.join(map(str, step.rounds))}")
    return " · ".join(parts)


def _patterns(trace: Trace, steps: Sequence[Step]) -> list[dict[str, Any]]:
    rewrote, views = trace.rewrite_counts(), dict[str, str]()
    for index, step in enumerate(steps):
        for number, change in enumerate(rewrite_changes(step)):
            views.setdefault(change.title, f"change/{index}/{number}")
    # Unless they rewrote, Inductor's hundreds are folded away, and so are those for collectives where there are none.
    distributed = any(node.kind == "collective" for graph in trace.final_graphs().values() for node in graph.nodes)
    folded = ("torch/",) if distributed else ("torch/", "fxlab/patterns/collectives/")
    return [
        {
            "name": switch.name,
            "on": switch.on,
            "doc": "\n\n".join(filter(None, (switch.doc, switch.source))),
            "count": rewrote[switch.name],
            "view": views.get(switch.name),
            "notable": bool(rewrote[switch.name] or not switch.on or not switch.source.startswith(folded)),
        }
        for switch in trace.switches
        if switch.kind == "pattern"
    ]


def _headline(trace: Trace) -> dict[str, Any] | None:
    runs = [measurement for measurement in trace.measurements if measurement.kind == "benchmark"]
    latest = next((run for run in reversed(runs) if not run.stale), runs[-1] if runs else None)
    row = next((row for row in latest.records() if row.get("variant") == "fxlab"), None) if latest else None
    if latest is None or row is None:
        return None
    flag = " · wrong outputs" if not row["correct"] else " · stale" * latest.stale
    return {"text": f"{row['speedup']:.2f}× eager{flag}", "stale": latest.stale, "wrong": not row["correct"]}
