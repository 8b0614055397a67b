"""Inductor's scheduler, which turns the last FX graph into kernels."""

from torch import fx

from fxlab.explain.kernels import schedule_of
from fxlab.graph._torch.inductor import graph_caches_bypassed
from fxlab.graph._torch.scheduler.origins import tag_with_own_names
from fxlab.graph._torch.scheduler.watch import ScheduleFacts, watch_scheduler
from fxlab.graph._torch.watching import Watch
from fxlab.recording.recorder import Recorder
from fxlab.trace.kernels import Schedule
from fxlab.trace.records import Snapshot


def start(recorder: Recorder, watch: Watch) -> None:
    def note(facts: ScheduleFacts) -> None:
        if facts.is_whole_graph or recorder.graphs.known(facts.gm):
            history = recorder.meet(facts.gm, "post-grad").history
            history.schedule = schedule_of(facts, history.label, history.state.snapshot)

    watch_scheduler(watch, note)


def collect_schedules(watch: Watch, gm: fx.GraphModule, label: str, snapshot: Snapshot, found: list[Schedule]) -> None:
    """As `start`, without a recorder, for a target that is about to hand `gm` to Inductor."""
    name_of = tag_with_own_names(gm)

    def note(facts: ScheduleFacts) -> None:
        if facts.is_whole_graph:
            found.append(schedule_of(facts, label, snapshot, name_of))

    watch.blocks.enter_context(graph_caches_bypassed(watch.thread))
    watch_scheduler(watch, note)
