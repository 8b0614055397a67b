"""`lab.partitions()`: the marks on a trace's last graphs, as a table."""

from collections import Counter

from fxlab.errors import UsageError
from fxlab.trace.diff import listed
from fxlab.trace.records import Node, engine_of, grouped
from fxlab.trace.tables import Table
from fxlab.trace.trace import Trace

_COLUMNS = ("name", "engine", "nodes", "reason", "ops", "graph")


def partition_table(trace: Trace) -> Table:
    steps = [step for step in trace.steps if step.name == "partition"]
    if not steps:
        raise UsageError("This target makes no partitions. Set lab.target to 'onnxruntime', 'tensorrt' or a Lowering.")
    if all(step.skipped for step in steps):
        raise UsageError("The partition pass is off, so there are no partitions. Set lab.passes['partition'] = True.")
    nodes = ((label, node) for label, graph in trace.final_graphs().items() for node in graph.nodes)
    parts = grouped(((label, node.partition), node) for label, node in nodes if node.partition)
    return Table([_row(label, name, nodes) for (label, name), nodes in parts.items()], columns=_COLUMNS)


def _row(graph: str, name: str, nodes: list[Node]) -> tuple[object, ...]:
    ops = [node for node in nodes if node.target != "operator.getitem" and node.kind != "scalar"] or nodes
    counts = ", ".join(f"{op} ×{n}" if n > 1 else op for op, n in Counter(op.label for op in ops).most_common())
    if engine_of(name):
        return name, engine_of(name), len(nodes), "", counts, graph
    by_reason = grouped(dict.fromkeys((node.note, node.label) for node in ops))
    reason = "; ".join(f"{why} ({listed(labels, most=4)})" for why, labels in by_reason.items())
    return name, "torch", len(nodes), reason, counts, graph
