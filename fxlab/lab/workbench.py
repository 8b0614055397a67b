"""The workbench of a lab: it sets switches and measures, and follows the lab as that changes."""

import itertools
import weakref
from pathlib import Path

from fxlab.errors import UsageError
from fxlab.lab.backend_code import backend_code
from fxlab.lab.cells import between_cells
from fxlab.lab.lab import Lab
from fxlab.patterns.user import Pattern
from fxlab.viewer.payloads import Address, LabRow, Request, Written
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.timeline import LabOutputs, Timeline
from fxlab.viewer.workbench import Workbench


class LabWorkbench(Workbench):
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        super().__init__(lab.trace, self._describe())
        self.quick_actions = () if lab._compiler.toggle_runs_model else ("switch", "target")
        self.timeline.backend_code = lambda: backend_code(lab._compiler, lab._settings, lab._workload.grad)
        lab._listeners.append(weakref.WeakMethod(self._on_lab_changed))

    def _describe(self) -> LabRow:
        lab = self._lab
        targets, device = tuple(lab._compiler.targets), str(lab._workload.device())
        takes_patterns = bool(targets) or any(step.stage == "post-grad" for step in lab._trace.steps)
        return LabRow(target=lab.target, targets=targets, device=device, takes_patterns=takes_patterns)

    def _on_lab_changed(self) -> None:
        trace, lab = self._lab._trace, self._describe()
        with self.showing_errors(), self._drawing, self.hold_sync():
            before = self.timeline
            was = before.trace.steps, before.trace.switches, self.outline.get("lab")
            outputs = before.outputs if (trace.steps, trace.switches, lab) == was else LabOutputs()
            fired = {(row.key, change.title): row for row in before.rows.values() for change in row.rewrites}
            self.scenes = Scenes(Timeline(trace, outputs, before.backend_code, before.added, before.earlier | fired))
            self._publish(outline=self.scenes.outline(lab), index=[])
            self.show(self.scenes.follow(self.address, before))

    def _carry_out(self, request: Request) -> None:
        lab, action = self._lab, request["action"]
        if action == "switch":  # by exact name: `lab.patterns` would read a name with brackets as a glob
            lab._switch(request["kind"], {request["name"]: request["on"]})
        elif action == "target":
            lab.target = request["name"]
        elif action == "benchmark":
            against, baseline = request.get("against", ()), request.get("baseline", "eager")
            between_cells(lambda: lab.benchmark(against=against, baseline=baseline))
        elif action == "force_fusion":
            between_cells(lambda: lab.force_fusion(*request["kernels"]))
        elif action in ("ablate", "verify", "profile", "kernels"):
            between_cells(getattr(lab, action))
            if action == "kernels" and self.address.view == "kernels":
                self.show(Address("kernels"))  # which is the slowest
        elif action == "generate":
            code = between_cells(lab.generated_code)  # first, as it may replace the timeline
            self.timeline.outputs.code = code
            self.show(self.address)
        elif action == "reproducer":
            path = between_cells(lambda: lab.verify().reproducer(_free_path()))
            self.timeline.outputs.reproducer = (str(path), path.read_text(encoding="utf-8"))
            self.show(self.address)
        elif action == "make_pattern":
            row = self.timeline.row(Address.from_json(request["address"]))
            if retrace := self.timeline.retrace_after(row):
                raise UsageError(
                    f"These nodes cannot be a pattern: {retrace.name} traces the graph anew, and their names then mean "
                    "other nodes. Select them in a later step."
                )
            self._add(lab.pattern_from(request["nodes"], graph=row.step.graph))
        elif self._describe()["takes_patterns"]:
            self._add(self._miss(Address.from_json(request["address"])).repair())
        else:
            super()._carry_out(request)

    def _add(self, pattern: Pattern) -> None:
        self._report("Adding the pattern")
        self._lab.add(pattern)
        name, written = pattern.name, Written(name=pattern.name, code=pattern.code)
        rewrites = (rewrite for step in self._lab._trace.steps for rewrite in step.rewrites)
        self.timeline.added.update({(r.pattern, r.source): written for r in rewrites if r.pattern == name})
        self.show(next(iter(self.timeline.rewrites.get(name, ())), Address("why", pattern=name)))


def _free_path() -> Path:
    names = itertools.chain(["repro.py"], (f"repro_{number}.py" for number in itertools.count(2)))
    return next(path for path in map(Path, names) if not path.exists() and not path.is_symlink())
