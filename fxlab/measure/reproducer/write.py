"""From a failed verification to a reproducer that has been run, in the best form in which it shows the fault."""

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab.check.changes import Change
from fxlab.check.judge import copies_of
from fxlab.check.pair import Disagreement
from fxlab.check.sandbox import sandbox_for
from fxlab.compiler.protocol import GraphCall
from fxlab.errors import FxlabWarning, PathError, RunError, UsageError
from fxlab.files import PathLike, as_path
from fxlab.graph._torch import config, dynamo, graphs, hooks, inductor
from fxlab.graph.fused_ops import inline_references, reference_of
from fxlab.graph.history import GraphState
from fxlab.graph.source import Body, NotWritable, Script
from fxlab.measure.base import Setup
from fxlab.measure.culprit import Fault
from fxlab.measure.reproducer import script
from fxlab.measure.reproducer.reduce import Failure, Parts, Search
from fxlab.measure.rerun import Reference
from fxlab.progress import report, showing_progress


def write_reproducer(
    setup: Setup, calls: Sequence[GraphCall], fault: Fault | None, summary: str, path: PathLike, seconds: float
) -> Path:
    path = as_path(path)
    if not setup.is_alone:
        remedy = "Explore a part without collectives."
        raise UsageError(f"A reproducer runs in one process, and this model needs several ranks. {remedy}")
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise UsageError(f"seconds is the time budget, and must be a positive number, not {seconds!r}.")
    if not path.parent.is_dir() or path.is_dir():
        raise PathError(f"Cannot write {path}. Name a file in a folder that exists.")
    script.REPRODUCER.require_replaceable(path)  # before the search, which takes long
    if fault and fault.at_site:
        return script.REPRODUCER.write(path, _text_of_site(*fault.at_site, summary).encode())
    with hooks.unobserved(), showing_progress(), sandbox_for(setup.workload) as sandbox:
        deadline = time.monotonic() + seconds
        for call in [fault.call] if fault else calls:
            captured = Reference(call.captured, call.inputs, sandbox, setup)
            parts = Parts(captured, setup.settings.freezes or bool(inductor.setting("freezing")))
            if failure := Search(setup, parts, fault).smallest(deadline):
                break
        else:
            raise RunError(
                "The fault does not show on inputs that are made from a seed, in a part of the model that returns all "
                "its values. It may need the real values, several graphs together, control flow, or an op whose result "
                "nothing reads. Report the smallest submodule that still fails."
            )
        report("Running the reproducer")
        with sandbox.seeded():
            return script.REPRODUCER.write(path, _text_that_fails(setup, failure, summary).encode())


def _text_of_site(change: Change, found: Disagreement, summary: str) -> str:
    """One site as it was and as it has become, on values like those that told the two apart."""
    finding, make = found.finding, script.recipe_from_pool if found.trial.edges else script.recipe
    with contextlib.suppress(NotWritable):
        inputs, texts = _inputs_of({node.name: value for node, value in found.inputs.items()}, make)
        reads = {node: texts[node.name] for node in found.inputs}
        new_reads = {node: reads[old] for node, old in change.counterparts.items() if old in reads}
        before = Body(change.old.nodes, change.old.outputs[:1], reads)
        after = Body(change.new.nodes, change.new.outputs[:1], new_reads)
        program = script.program_of({"before": before, "after": after}, inputs, {})
        summary = f"{summary} The functions are the site before and after, and must agree."
        case = script.Reproducer(program, summary, expected="before", found="after", error=finding.max_abs_error)
        text = replace(case, raises=finding.raised, grad=finding.value.startswith("the gradient")).text()
        if script.fails_alone(text):
            return text
    raise RunError(f"The site does not fail as a script on its own. Report it with this finding: {found}.")


def _text_that_fails(setup: Setup, failure: Failure, summary: str) -> str:
    size = f"{failure.op_count} op{'s' * (failure.op_count > 1)}"
    case = replace(failure.script, summary=f"{summary} This is the model cut down to {size}, with random inputs.")
    for form in _standalone_forms(setup, case, failure.fault):
        if script.fails_alone(text := form.text()):
            return text
    off = f", without {', '.join(setup.off)}" if setup.off else ""
    to_fill_in = f"backend = ...  {script.FILL_IN} the backend, {setup.compiler.name}{off}, set up as it was."
    text, backend = _compiling(setup, case, [to_fill_in]).text(), setup.compiler.as_backend(setup.settings)
    try:
        script.run_here(text, {"backend": backend})
    except AssertionError:
        problem = "The script fails only with things that are set up in this process."
        warnings.warn(f"{problem} Complete its lines marked '{script.FILL_IN}'.", FxlabWarning, stacklevel=4)
        return text
    raise RunError("The reduced program fails in a lab, but not as a script. Report the model with the lab's settings.")


def _standalone_forms(setup: Setup, case: script.Reproducer, fault: Fault | None) -> Iterator[script.Reproducer]:
    """The ways to show a fault, best first. A script that uses the backend itself passes once the fault is fixed."""
    backend = setup.compiler.as_backend(replace(setup.settings, off=frozenset()))  # a script can name only that
    with contextlib.suppress(NotWritable):
        binding = [f"backend = {backend!r}"] if isinstance(backend, str) else [_import_of(backend, "backend")]
        yield _compiling(setup, case, [*_inductor_settings(), *binding])
    with contextlib.suppress(NotWritable):
        if fault and fault.reference and not fault.step.retraced and fault.step.changed:
            yield _before_and_after(case, fault, fault.reference)


def _inputs_of(
    values: Mapping[str, object], make: Callable[[torch.Tensor], str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The recipe for each tensor, and how a function reads each value: a tensor by name, any other as a literal."""
    inputs = {name: make(value) for name, value in values.items() if isinstance(value, torch.Tensor)}
    return inputs, {name: name if name in inputs else Script().expression(value) for name, value in values.items()}


def _compiling(setup: Setup, case: script.Reproducer, lines: list[str]) -> script.Reproducer:
    dynamic = "" if setup.compiler.dynamic is False else f", dynamic={setup.compiler.dynamic}"
    return replace(case, setup=lines, found=f"torch.compile(model, backend=backend{dynamic})")


def _inductor_settings() -> Iterator[str]:
    for name, text in config.changed_settings().items():
        value, variable = inductor.setting(name), name.replace(".", "_")
        is_plain = not any(map(callable, graphs.pytree.tree_leaves(value)))
        if not is_plain:
            yield _import_of(value, variable)
        yield f"torch._inductor.config.{name} = {text if is_plain else variable}"


def _import_of(value: object, name: str) -> str:
    """An object such as `aot_autograd(...)` has no name of its own, but some module may have one for it."""
    own = sys.modules.get(getattr(value, "__module__", None) or "")
    for module_name, module in sorted(sys.modules.items(), key=lambda item: item[1] is not own):
        for attribute, candidate in list(getattr(module, "__dict__", {}).items()):
            if candidate is value and not module_name.startswith("__"):
                return f"from {module_name} import {attribute}" + f" as {name}" * (name != attribute)
    raise NotWritable(f"no module holds the {name}")


def _before_and_after(case: script.Reproducer, fault: Fault, reference: Reference) -> script.Reproducer:
    """The graph on both sides of the step at fault, which needs nothing but torch."""
    inputs, texts = _inputs_of(reference.inputs, script.recipe)

    def body_of(state: GraphState) -> Body:
        gm = state.module()
        names = [node.name for node in gm.graph.find_nodes(op="placeholder")]
        if not texts.keys() >= set(names):
            raise NotWritable("a pass has renamed the graph's inputs")
        if any(reference_of(node.target) for node in gm.graph.nodes):  # fused ops, as the ATen ops that they stand for
            inline_references(gm.graph)
            with torch.no_grad(), graphs.without_autocast():
                gm = make_fx(fx.GraphModule(gm, gm.graph))(*copies_of([reference.inputs[name] for name in names]))
        body = Body.of(gm.graph)
        return body._replace(reads=dict(zip(body.reads, map(texts.__getitem__, names), strict=True)))

    before, after = map(body_of, fault.states)
    return replace(
        case,
        program=script.program_of({"before": before, "after": after}, inputs, {}),
        summary=f"{case.summary} The functions are the graph before and after {fault.step.name}, and must agree. "
        "To try the compiler itself, compile `before` with it.",
        expected="before",
        found="after",
        raises=case.raises or fault.raises,
        grad=False,
        autocast=case.autocast if dynamo.is_at_torch_level(reference.state.module().graph) else (),
    )
