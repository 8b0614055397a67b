"""The Jupyter widget. The browser sends requests, and the kernel answers by setting traits."""

import contextlib
import contextvars
import gc
import sys
import threading
from collections.abc import Callable, Iterator

import anywidget
import ipywidgets
import traitlets

from fxlab.errors import FxlabError, UsageError, brief, log
from fxlab.progress import reporting_to, throttled
from fxlab.trace.compare import Comparison
from fxlab.trace.explanation import Miss
from fxlab.trace.trace import Trace
from fxlab.viewer.assets import script, styles
from fxlab.viewer.comparing import ComparedScenes
from fxlab.viewer.outline import SearchEntry, search_index
from fxlab.viewer.payloads import Address, LabRow, Request, Scene, Status, Written
from fxlab.viewer.scenes import Scenes
from fxlab.viewer.timeline import Timeline

_FIRST_REPORTS = {"switch": "Running the passes", "repair": "Writing a repair", "make_pattern": "Making a pattern"}


class Workbench(anywidget.AnyWidget):
    """Shows a trace or a comparison. A lab's, in `fxlab.lab.workbench`, also switches and measures."""

    _esm = script("widget.js") + "\nexport default { render: entry.render };"
    _css = styles()

    outline = traitlets.Dict().tag(sync=True)
    scene = traitlets.Dict().tag(sync=True)
    status = traitlets.Dict().tag(sync=True)
    index: traitlets.List[SearchEntry] = traitlets.List().tag(sync=True)  # empty until the first search
    shown = traitlets.Int().tag(sync=True)
    done = traitlets.Int().tag(sync=True)
    saved_picture = traitlets.Unicode().tag(sync=True)  # the class of the output that the live widget hides
    quick_actions: tuple[str, ...] = ()  # those that need no thread and no progress bar

    def __init__(self, subject: Trace | Comparison, lab: LabRow | None = None) -> None:
        # marimo ends a widget by closing its channel, and tells neither the widget nor ipywidgets.
        for old in list(ipywidgets.widgets.widget._instances.values()):
            if isinstance(old, Workbench) and getattr(old.comm, "_closed", False):
                old.release()
        super().__init__()
        self.jobs = _Jobs()
        self._drawing = threading.RLock()  # a job's thread draws too
        self.views: set[str] = set()
        self.on_last_view: Callable[[], None] = lambda: None  # when the user has removed it
        self.on_msg(lambda _widget, request, _buffers: self.handle(request))
        self.scenes = Scenes(Timeline(subject)) if isinstance(subject, Trace) else ComparedScenes(subject)
        with self.showing_errors():
            self._publish(outline=self.scenes.outline(lab))
            self.show(self.scenes.first_address())

    @property
    def timeline(self) -> Timeline:
        return self.scenes.timeline

    @property
    def address(self) -> Address:
        return Address.from_json(self.scene["address"]) if self.scene else Address("timing")

    def release(self) -> None:
        """ipywidgets holds each widget, and all that it shows, until it is closed."""
        self.jobs.stopping = True
        self.layout.close()
        self.close()
        collection = threading.Timer(0.2, gc.collect)  # a lab has cycles, and this call still holds it
        collection.daemon = True
        collection.start()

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
            log.debug("The workbench shows an error", exc_info=True)
            self._publish(status=Status(error=str(error) if isinstance(error, FxlabError) else brief(error)))

    def show(self, address: Address) -> None:
        with self._drawing:
            # This stays if drawing fails, so that no earlier picture passes for the one that was asked for.
            message = "This view could not be drawn."
            scene = Scene(address=address.to_json(), content={}, message=message, panes=[], pairs=None)
            try:
                (scene,) = self.scenes.render(address)
            finally:
                # An error or a notice is about the scene that it came with.
                self._publish(scene=scene, status=self.status if "busy" in self.status else Status())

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
        elif action == "dismiss":
            self._publish(status=Status())
        elif action == "stop":
            with self._drawing:
                self.jobs.stopping = True
                if "busy" in self.status:
                    self._publish(status=Status(busy="Stopping after the current step"))
        elif action == "opened":
            self.views.add(request["view"])
        elif action in ("closed", "unloaded"):  # a page that is unloaded may come back
            self.views.discard(request["view"])
            if action == "closed" and not self.views:
                self.on_last_view()
        elif action != "ping":
            slow = action not in self.quick_actions
            self.jobs.submit(lambda: self._run(request, slow), slow)

    def _run(self, request: Request, slow: bool) -> None:
        try:
            with self.showing_errors(), reporting_to(throttled(self._report) if slow else None):
                if slow:
                    self._report(_FIRST_REPORTS.get(request["action"], "Starting"))
                elif not self.jobs.stopping:
                    self._publish(status=Status())
                self._carry_out(request)
        finally:
            with self._drawing:
                status = Status() if "busy" in self.status else self.status
                self._publish(status=status, done=request.get("id", 0))

    def _carry_out(self, request: Request) -> None:
        """A trace alone can only write a repair."""
        address = Address.from_json(request["address"])
        pattern = self._miss(address).repair()
        self.timeline.outputs.repairs[address] = Written(name=pattern.name, code=pattern.code)
        self.show(self.address)

    def _miss(self, address: Address) -> Miss:
        misses = self.timeline.trace.explain(address.pattern or None).misses
        if address.number >= len(misses):
            raise UsageError("That miss is gone, as a switch has changed since. Ask for the pattern again.")
        return misses[address.number]

    def _report(self, message: str) -> None:
        if self.jobs.stopping:
            raise KeyboardInterrupt  # which no `except Exception` on the way swallows
        self._publish(status=Status(busy=message, stoppable=_threads_reach_the_page()))


def _threads_reach_the_page() -> bool:
    """Colab shows a widget's updates only while the kernel handles a request (googlecolab/colabtools#3373)."""
    return "google.colab.output" not in sys.modules


class _Jobs:
    """Runs jobs in order, so that no click is lost. A slow one gets a thread, so that the kernel still hears Stop."""

    def __init__(self) -> None:
        self.last = threading.Thread()
        self.stopping = False  # holds for the running job, and for those that wait behind it

    def submit(self, job: Callable[[], None], slow: bool) -> None:
        earlier = self.last if self.last.is_alive() else None
        if earlier is None:
            self.stopping = False
            if not (slow and _threads_reach_the_page()):
                return job()

        def run_in_turn() -> None:
            if earlier:
                earlier.join()
            job()

        # ipykernel keeps the request that output belongs to in a context variable.
        self.last = threading.Thread(target=contextvars.copy_context().run, args=(run_in_turn,), daemon=True)
        self.last.start()
