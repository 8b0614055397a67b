"""From a recorder's histories to a `Trace`."""

import platform

import torch
from torch import fx
from torch.export import ExportedProgram

from fxlab.graph.describe import checksum
from fxlab.graph.history import History
from fxlab.graph.nodes import CONTENT
from fxlab.recording.recorder import Recorder
from fxlab.trace.explanation import Explanation
from fxlab.trace.paths import without_paths
from fxlab.trace.records import GraphInfo, Switch
from fxlab.trace.trace import Trace, TrySwitch
from fxlab.trace.version import VERSION


class _Explanations:
    """What a live trace has explained so far. Most are never asked, so only a question imports the explainer."""

    def __init__(self, histories: list[History], idle: set[str]) -> None:
        self._evidence = (histories, idle, dict[str | None, Explanation]())
        self.try_switch: TrySwitch | None = None  # a lab sets it

    def explain(self, name: str | None) -> Explanation:
        from fxlab.explain.explainer import Explainer

        return Explainer(*self._evidence, self.try_switch).explain(name)

    def worth_saving(self) -> list[Explanation]:
        from fxlab.explain.explainer import Explainer

        return Explainer(*self._evidence, self.try_switch).worth_saving()


def trace_of(histories: list[History], title: str = "", switches: tuple[Switch, ...] | None = None) -> Trace:
    switches = switches_seen(histories) if switches is None else switches
    return Trace(
        title,
        versions=(("fxlab", VERSION), ("torch", str(torch.__version__)), ("python", platform.python_version())),
        steps=[step for history in histories for step in history.steps],
        switches=switches,
        graphs=tuple(_info(history, histories[:place]) for place, history in enumerate(histories)),
        settings=tuple(sorted({name: value for h in histories for name, value in h.settings.items()}.items())),
        schedules=tuple(history.schedule for history in histories if history.schedule),
        unseen=tuple(dict.fromkeys(text for history in histories for text in history.unseen)),
        _explainer=_Explanations(histories, idle={switch.name for switch in switches if switch.kind == "pattern"}),
    )


def trace_of_graph(graph: fx.GraphModule | ExportedProgram, title: str) -> Trace:
    """A graph that no pass has run on, as a trace of one step."""
    recorder = Recorder()
    if isinstance(graph, ExportedProgram):
        constants = graph.graph_signature.inputs_to_lifted_tensor_constants
        for node in (node for node in graph.graph.find_nodes(op="placeholder") if node.name in constants):
            node.meta[CONTENT] = checksum(graph.constants[constants[node.name]])
        recorder.meet(graph.graph_module, "export")
    else:
        recorder.meet(graph, "fx")
    return trace_of(recorder.finish(), title)


def switches_seen(histories: list[History]) -> tuple[Switch, ...]:
    """A switch for each pass and pattern that was met. One that was off anywhere counts as off."""
    switches: dict[tuple[str, str], Switch] = {}
    for history in histories:
        passes = [Switch("pass", step.name, not step.skipped) for step in history.steps if step.switchable]
        patterns = [identity.switch(id(entry) not in s.off) for s in history.sweeps for identity, entry in s.entries]
        for switch in (*passes, *patterns):
            if not switch.on or (switch.kind, switch.name) not in switches:
                switches[switch.kind, switch.name] = switch
    return tuple(switches.values())


def _info(history: History, earlier: list[History]) -> GraphInfo:
    """Functions behind one decorator fail each other's guards, and the first compile of each is no recompile."""
    origin = history.state.describer.origin
    others = (each for each in earlier if each.label.split()[:2] != history.label.split()[:2])
    is_again = any(each.state.describer.origin.source == origin.source for each in others)
    why = {"graph_break": without_paths(origin.graph_break), "recompile": without_paths(origin.recompile) * is_again}
    where = {"function": origin.function_name, "source": origin.source, "break_source": origin.break_source}
    return GraphInfo(history.label, part_of=history.part_of, **where, **why)
