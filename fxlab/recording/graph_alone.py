"""A graph that no pass has run on, as a trace of one step."""

from torch import fx
from torch.export import ExportedProgram

from fxlab.recording.recorder import Recorder
from fxlab.recording.selection import LabSwitches
from fxlab.recording.traces import trace_of
from fxlab.trace.trace import Trace


def trace_of_graph(graph: fx.GraphModule | ExportedProgram, title: str) -> Trace:
    is_exported = isinstance(graph, ExportedProgram)
    recorder = Recorder(LabSwitches())
    recorder.meet(
        graph.graph_module if isinstance(graph, ExportedProgram) else graph, "export" if is_exported else "fx"
    )
    return trace_of(recorder.finish(), title)
