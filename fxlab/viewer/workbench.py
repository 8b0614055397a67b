"""The Jupyter widget. The browser sets `view` and sends actions; the kernel answers with `outline` and `scene`."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import anywidget
import traitlets

from fxlab.errors import FxlabError, brief
from fxlab.trace.trace import Trace
from fxlab.viewer.assets import script, styles
from fxlab.viewer.controls import LabControls
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.still import trace_svg

_SECONDS_BETWEEN_UPDATES = 0.15


class Stopped(KeyboardInterrupt):
    """The user pressed Stop. Like an interrupt, no `except Exception` on the way swallows it."""


class Workbench(anywidget.AnyWidget):
    _esm = script() + "\nexport default { render };"
    _css = styles()

    outline = traitlets.Dict().tag(sync=True)
    view = traitlets.Unicode().tag(sync=True)
    scene = traitlets.Dict().tag(sync=True)
    status = traitlets.Dict().tag(sync=True)

    def __init__(self, trace: Trace, controls: LabControls | None = None) -> None:
        super().__init__()
        self._controls, self._scenes = controls, Scenes(trace)
        self._worker: threading.Thread | None = None
        self._stop, self._last_update = threading.Event(), 0.0
        self._generated: dict[str, str] = {}
        with self._showing_errors():
            self._show(self._scenes.first_view())
        self.observe(self._on_view, "view")
        self.on_msg(lambda _, message, __: self.act(**message))
        if controls:
            controls.listen(self._on_lab_changed)

    def bundle(self, text: str) -> dict[str, Any]:
        """The widget, and a picture for readers without a kernel."""
        model = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
        bundle: dict[str, Any] = {"text/plain": text, "application/vnd.jupyter.widget-view+json": model}
        with self._showing_errors():
            bundle["image/svg+xml"] = trace_svg(self._scenes.trace, text.strip("<>"))
        return bundle

    @contextlib.contextmanager
    def _showing_errors(self) -> Iterator[None]:
        """Jupyter would send an error in a callback to a log that nobody has open."""
        try:
            yield
        except KeyboardInterrupt:
            self.status = {"notice": "Stopped."}
        except Exception as error:
            self.status = {"error": str(error) if isinstance(error, FxlabError) else brief(error)}

    def _show(self, view: str, scene: dict[str, Any] | None = None) -> None:
        if view == "generated":
            scene = {"view": view, "code": self._generated}
        scene = scene or self._scenes.render(view)[0]
        controls = self._controls
        lab = controls and {"target": controls.target, "targets": controls.targets, "device": controls.device}
        with self.hold_sync():
            self.outline, self.scene, self.view = self._scenes.outline | {"lab": lab}, scene, view

    def _on_view(self, _: Any) -> None:
        if self.scene.get("view") != self.view:
            self.scene = {"view": self.view, "waiting": True}
            with self._showing_errors():
                self._show(self.view)
            if self.scene.get("waiting"):
                self.scene = {"view": self.view, "message": "This view could not be drawn."}

    def _on_lab_changed(self) -> None:
        """Follow the lab, and go to where a switch had its effect."""
        assert self._controls is not None
        with self._showing_errors():
            before, self._scenes = self._scenes, Scenes(self._controls.trace)
            was_on = {row["name"]: row["on"] for row in before.outline["patterns"]}
            flipped = [row for row in self._scenes.outline["patterns"] if row["on"] != was_on.get(row["name"])]
            if self.view.startswith(("change", "toggled")) and flipped:
                if flipped[0]["on"] and flipped[0]["view"]:
                    return self._show(flipped[0]["view"])
                if not flipped[0]["on"] and (scene := self._scenes.switched_off(flipped[0]["name"], before)):
                    return self._show(scene["view"], scene)
            self._show(self._same_view(before))

    def _same_view(self, before: Scenes) -> str:
        kind, *parts = self.view.split("/", 2)
        if kind in ("timing", "why"):
            return self.view
        if kind == "generated" or not parts:
            return "generated" if self._worker else self._scenes.first_view()
        old = before.steps[int(parts[0])]
        same = [
            i
            for i, s in enumerate(self._scenes.steps)
            if (s.graph, s.stage, s.name) == (old.graph, old.stage, old.name)
        ]
        newly_partitioned = any(row["partitioned"] for row in self._scenes.outline["steps"]) != any(
            row["partitioned"] for row in before.outline["steps"]
        )
        if not same or newly_partitioned:
            return self._scenes.first_view()
        index = min(same, key=lambda i: abs(i - int(parts[0])))
        return f"change/{index}/0" if kind == "toggled" else "/".join([kind, str(index), *parts[1:]])

    def act(self, action: str, **details: Any) -> None:
        """Carry out what the user asked for in the browser."""
        if action == "stop":
            self._stop.set()
            self.status = self.status | {"busy": "Stopping after the current step"} if self._worker else {}
        elif action == "dismiss":
            self.status = {}
        elif self._controls and not self._worker:
            work = self._work(self._controls, action, details)
            if action in ("switch", "target") and not self._controls.recompiles:
                self.status = {}
                with self._showing_errors():
                    work()
            else:
                self._stop.clear()
                self.status = {"busy": "Compiling" if action == "switch" else "Starting"}
                self._worker = threading.Thread(target=self._in_background, args=(work,), daemon=True)
                self._worker.start()

    def _work(self, controls: LabControls, action: str, details: dict[str, Any]) -> Callable[[], Any]:
        def generate() -> None:
            self._generated = controls.generated_code()
            self._show("generated")

        def switch() -> None:
            controls.switch(details["kind"], {details["name"]: details["on"]})

        actions: dict[str, Callable[[], Any]] = {
            "switch": switch,
            "target": lambda: controls.choose_target(details["name"]),
            "benchmark": lambda: controls.measure("benchmark", details.get("against", ())),
            "ablate": lambda: controls.measure("ablate"),
            "verify": lambda: controls.measure("verify"),
            "profile": lambda: controls.measure("profile"),
            "generate": generate,
        }
        return actions[action]

    def _in_background(self, work: Callable[[], Any]) -> None:
        """In a thread, so that the kernel still hears Stop."""
        assert self._controls is not None
        try:
            with self._showing_errors(), self._controls.reporting(self._report):
                work()
        finally:
            self._worker = None
            self.status = {key: value for key, value in self.status.items() if key != "busy"}

    def _report(self, message: str) -> None:
        if self._stop.is_set():
            raise Stopped
        # Each update takes some of the CPU that is being timed.
        same_work = message.partition(",")[0] == self.status.get("busy", "").partition(",")[0]
        if not same_work or time.monotonic() - self._last_update > _SECONDS_BETWEEN_UPDATES:
            self.status, self._last_update = {"busy": message}, time.monotonic()
