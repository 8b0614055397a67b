"""How each pattern changes what training saves for the backward pass."""

from fxlab.compiler.settings import Settings
from fxlab.errors import UsageError
from fxlab.measure.bench import Bench
from fxlab.trace.activations import activations_of, saved_bytes
from fxlab.trace.tables import Table


def saved_bytes_by_pattern(bench: Bench) -> Table:
    trace = bench.compiler.trace(bench.settings)
    if not any(graph.part_of for graph in trace.graphs):
        raise UsageError("This lab has no backward graph, so nothing is saved. Explore the model with grad=True.")

    def total(settings: Settings) -> int:
        trace = bench.compiler.trace(settings)
        return saved_bytes(activations_of(trace.steps, trace.graphs))

    now, rows = total(bench.settings), []
    for name, count in trace.rewrite_counts().items():
        bench.progress(f"Differentiating without {name}")
        without = total(bench.settings.switched("pattern", name, False))
        rows.append((name, count, now, without, without - now))
    table = Table(rows, columns=["pattern", "rewrites", "bytes_on", "bytes_off", "bytes_freed"])
    return table.sort_values("bytes_freed", ascending=False, kind="stable").set_index("pattern")
