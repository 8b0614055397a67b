"""A graph that no pass has run on, as a trace of one step."""

from torch import fx
from torch.export import ExportedProgram

from fxlab.recording.recorder import Recorder
from fxlab.recording.selection import LabSwitches
from fxlab.recording.traces import trace_of
from fxlab.trace.trace import Trace


def trace_of_graph(graph: fx.GraphModule | ExportedProgram, title: str) -> Trace:
    recorder = Recorder(LabSwitches())
    if isinstance(graph, ExportedProgram):
        recorder.meet(graph.graph_module, "export")
    else:
        recorder.meet(graph, "fx")
    return trace_of(recorder.finish(), title)
