"""The Jupyter widget. The browser sends requests, and the kernel answers by setting traits."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, Required, TypedDict

import anywidget
import traitlets

from fxlab.errors import FxlabError, brief
from fxlab.trace.records import SwitchKind
from fxlab.trace.trace import Trace
from fxlab.viewer.address import Address, AddressJson
from fxlab.viewer.assets import script, styles
from fxlab.viewer.controls import LabControls, Measure
from fxlab.viewer.following import follow
from fxlab.viewer.jobs import Jobs, Stopped, threads_reach_the_page
from fxlab.viewer.outline import outline
from fxlab.viewer.payloads import LabRow, Scene, SearchEntry, Status
from fxlab.viewer.progress import Throttle
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.search import search_index
from fxlab.viewer.timeline import LabOutputs, Timeline

_log = logging.getLogger(__name__)


class Request(TypedDict, total=False):
    action: Required[
        Literal["show", "index", "stop", "dismiss", "ping", "switch", "target", "generate", "reproducer"] | Measure
    ]
    id: int  # rises with each request, and comes back in `shown` or `done`
    address: AddressJson
    kind: SwitchKind
    name: str
    on: bool
    against: list[str]


class Workbench(anywidget.AnyWidget):
    _esm = script("widget.js") + "\nexport default { render: entry.render };"
    _css = styles()

    outline = traitlets.Dict().tag(sync=True)
    scene = traitlets.Dict().tag(sync=True)
    status = traitlets.Dict().tag(sync=True)
    index: traitlets.List[SearchEntry] = traitlets.List().tag(sync=True)  # empty until the first search
    shown = traitlets.Int().tag(sync=True)
    done = traitlets.Int().tag(sync=True)
    saved_picture = traitlets.Unicode().tag(sync=True)  # the class of the output that the live widget hides

    def __init__(self, trace: Trace, controls: LabControls | None = None) -> None:
        super().__init__()
        self._controls, self._lab = controls, _lab_row(controls)
        self._scenes = Scenes(Timeline(trace))
        self._drawing = threading.RLock()  # a job's thread draws too
        self._throttle = Throttle()
        self.jobs = Jobs()
        with self.showing_errors():
            self._publish(outline=outline(self.timeline, self._lab))
            self.show(self._scenes.first_address())
        self.on_msg(lambda _widget, request, _buffers: self.handle(request))
        if controls:
            controls.listen(self._on_lab_changed)

    @property
    def timeline(self) -> Timeline:
        return self._scenes.timeline

    @property
    def address(self) -> Address:
        return Address.from_json(self.scene["address"]) if self.scene else Address("timing")

    def _publish(self, **traits: object) -> None:
        """In one message, so that the browser never draws half of a change."""
        with self._drawing, self.hold_sync():
            for name, value in traits.items():
                setattr(self, name, value)

    @contextlib.contextmanager
    def showing_errors(self) -> Iterator[None]:
        """Jupyter would send an error in a callback to a log that nobody has open."""
        try:
            yield
        except KeyboardInterrupt:
            self._publish(status=Status(notice="Stopped."))
        except Exception as error:
            _log.debug("The workbench shows an error", exc_info=True)
            self._publish(status=Status(error=str(error) if isinstance(error, FxlabError) else brief(error)))

    def show(self, address: Address) -> None:
        self._present(address, lambda: self._scenes.render(address)[0])

    def _present(self, address: Address, make: Callable[[], Scene]) -> None:
        with self._drawing:
            # This stays if drawing fails, so that no earlier picture passes for the one that was asked for.
            message = "This view could not be drawn."
            scene = Scene(address=address.to_json(), content={}, message=message, panes=[], pairs=None)
            try:
                scene = make()
            finally:
                self._publish(scene=scene)

    def _on_lab_changed(self) -> None:
        assert self._controls is not None
        trace, lab = self._controls.trace, _lab_row(self._controls)
        with self.showing_errors(), self._drawing, self.hold_sync():
            before, address = self.timeline, self.address
            is_same_program = (trace.steps, trace.switches, lab) == (
                before.trace.steps,
                before.trace.switches,
                self._lab,
            )
            self._lab = lab
            self._scenes = Scenes(Timeline(trace, before.outputs if is_same_program else LabOutputs()))
            self._publish(outline=outline(self.timeline, lab), index=[])
            self._present(address, lambda: follow(address, before, self._scenes))

    def handle(self, request: Request) -> None:
        """Carry out what the user asked for in the browser."""
        action = request["action"]
        if action == "show":
            with self._drawing, self.hold_sync():
                with self.showing_errors():
                    self.show(Address.from_json(request["address"]))
                self._publish(shown=request.get("id", 0))
        elif action == "index":
            with self.showing_errors(), self._drawing:
                self._publish(index=search_index(self.timeline))
        elif action == "stop":
            with self._drawing:
                if self.jobs.stop() and "busy" in self.status:
                    self._publish(status=Status(busy="Stopping after the current step"))
        elif action == "dismiss":
            self._publish(status=Status())
        elif action != "ping" and (controls := self._controls):
            slow = controls.recompiles or action not in ("switch", "target")
            self.jobs.submit(lambda: self._run(controls, request, slow), slow)

    def _run(self, controls: LabControls, request: Request, slow: bool) -> None:
        try:
            with self.showing_errors():
                if slow:
                    self._throttle = Throttle()
                    self._report("Compiling" if request["action"] == "switch" else "Starting")
                elif not self.jobs.stopping:
                    self._publish(status=Status())
                with controls.reporting(self._report) if slow else contextlib.nullcontext():
                    self._carry_out(controls, request)
        finally:
            with self._drawing:
                status = Status() if "busy" in self.status else self.status
                self._publish(status=status, done=request.get("id", 0))

    def _carry_out(self, controls: LabControls, request: Request) -> None:
        action = request["action"]
        if action == "switch":
            controls.switch(request["kind"], {request["name"]: request["on"]})
        elif action == "target":
            controls.choose_target(request["name"])
        elif action == "generate":
            code = controls.generated_code()
            self.timeline.outputs.code = code
            self._redraw("generated")
        elif action == "reproducer":
            path = controls.write_reproducer(_free_path())
            self.timeline.outputs.reproducer = (str(path), path.read_text(encoding="utf-8"))
            self._redraw("timing")
        elif action in ("benchmark", "ablate", "verify", "profile"):
            controls.measure(action, request.get("against", []))

    def _redraw(self, view: str) -> None:
        if self.address.view == view:
            self.show(self.address)

    def _report(self, message: str) -> None:
        if self.jobs.stopping:
            raise Stopped
        if self._throttle.allows(message):
            self._publish(status=Status(busy=message, stoppable=threads_reach_the_page()))


def _lab_row(controls: LabControls | None) -> LabRow | None:
    return LabRow(target=controls.target, targets=controls.targets, device=controls.device) if controls else None


def _free_path() -> Path:
    names = itertools.chain(["repro.py"], (f"repro_{number}.py" for number in itertools.count(2)))
    return next(path for path in map(Path, names) if not path.exists() and not path.is_symlink())
