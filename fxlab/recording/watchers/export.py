"""`torch.export`: the capture and its passes, `run_decompositions`, and `module()`."""

import functools
import pkgutil

from torch import fx
from torch.export import ExportedProgram

from fxlab.graph._torch import hooks, passes
from fxlab.graph._torch.watching import Inner, Watch
from fxlab.recording.calls import run_as_step, unchanged
from fxlab.recording.recorder import Recorder

STAGE = "export"


def start(recorder: Recorder, watch: Watch) -> None:
    def finish_export(inner: Inner, *, gm: fx.GraphModule, **options: object) -> object:
        if recorder.innermost() or _exports_a_pattern():
            with hooks.unobserved():
                return inner(gm=gm, **options)
        with recorder.step(gm, "export", stage=STAGE, switchable=False):
            pass  # the capture is over, and this is its result
        return inner(gm=gm, **options)

    def export_pass(name: str, inner: Inner, /, *args: object, **kwargs: object) -> object:
        skip = (lambda _: args) if name in passes.OPTIONAL_EXPORT_PASSES else None
        return run_as_step(recorder, pkgutil.resolve_name(name), inner, args, kwargs, skip, STAGE)

    def retrace(method: object, inner: Inner, program: ExportedProgram, /, *args: object, **kwargs: object) -> object:
        hidden = hooks.unobserved()(inner)  # the graphs on the way are torch's own business
        skip = unchanged if method is ExportedProgram.run_decompositions else None
        # A program that was not exported here may be somebody's pattern. Decomposing one is a step all the same.
        if not recorder.graphs.known(program.graph_module) and (skip is None or recorder.innermost()):
            return hidden(program, *args, **kwargs)
        return run_as_step(recorder, method, hidden, (program, *args), kwargs, skip, STAGE)

    watch.hook(passes.FINISH_EXPORT, finish_export)
    for name in (*passes.NEEDED_EXPORT_PASSES, *passes.OPTIONAL_EXPORT_PASSES):
        watch.hook(name, functools.partial(export_pass, name))
    for method in (ExportedProgram.run_decompositions, ExportedProgram.module):
        watch.hook(method, functools.partial(retrace, method))


def _exports_a_pattern() -> bool:
    """Quantisers get their patterns by exporting small examples, in library functions that say so."""
    return any("pattern" in frame.f_code.co_name and "-packages" in frame.f_code.co_filename for frame in hooks.stack())
