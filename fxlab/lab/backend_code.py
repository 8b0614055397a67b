"""The lines of Python that make a lab's `torch.compile` backend in a script that has no lab."""

import dataclasses
import re
import textwrap
from collections.abc import Sequence

import torch

from fxlab.compiler.protocol import Compiler
from fxlab.compiler.settings import Settings
from fxlab.graph._torch import graphs
from fxlab.graph.names import name_of
from fxlab.graph.source import Script, bracketed, fresh_name
from fxlab.patterns.fusion import Rule
from fxlab.patterns.library import LIBRARY
from fxlab.patterns.passes.base import Pass
from fxlab.patterns.passes.pipeline import Pipeline
from fxlab.targets.base import Target
from fxlab.targets.choice import NAMES, resolve_target

_WIDTH = 76


def backend_code(compiler: Compiler, settings: Settings, grad: bool) -> str:
    if compiler.targets:
        return _own_code(settings, compiler.dynamic, grad)
    return _other_code(compiler.name, isinstance(compiler.as_backend(settings), str), settings, compiler.dynamic, grad)


def _own_code(settings: Settings, dynamic: bool | None, grad: bool) -> str:
    script = _BackendScript()
    passes = {item.name for item in settings.passes}
    off = sorted(settings.names_off("pass") & passes - {"freeze"})
    arguments = {}
    if settings.rules == LIBRARY and not settings.names_off("pattern") & passes:
        off += sorted(settings.names_off("pattern"))
    else:
        rules = [rule for rule in settings.rules if rule.name not in settings.names_off("pattern")]
        arguments["patterns"] = _listed(list(dict.fromkeys(map(script.pattern, rules))))
    arguments |= {
        "pipeline": script.pipeline(list(settings.pipeline)),
        "target": script.target(settings.target),
        "disable": _listed(list(map(repr, off))) if off else "",
        "freeze": "True" if settings.freezes else "",
        "cuda_graphs": "True" if settings.cuda_graphs else "",
        "decompositions": script.decompositions(settings),
    }
    call = _call("backend = fxlab.backend", [f"{name}={value}" for name, value in arguments.items() if value])
    return script.text(f"{call}\n{_use(dynamic, grad)}")


def _other_code(name: str, is_registered: bool, settings: Settings, dynamic: bool | None, grad: bool) -> str:
    script = _BackendScript()
    if not (settings.off or settings.rules):
        backend = repr(name) if is_registered else script.left_to_user(name, "the backend that this lab explores")
        return script.text(f"backend = {backend}\n{_use(dynamic, grad)}")
    script.left_to_user("lab", "this lab")
    off = "".join(f"# The {kind} {name!r} is off.\n" for kind, name in sorted(settings.off))
    off += "".join(f"# The pattern {name!r} is added. Its `code` runs without the lab.\n" for name in settings.added)
    return script.text(f"{off}backend = lab.backend()\n{_use(dynamic, grad)}")


def _use(dynamic: bool | None, grad: bool) -> str:
    call = "compiled(*args, **kwargs)"
    sizes = "" if dynamic is None else f", dynamic={dynamic}"
    run = call if grad else f"with torch.no_grad():\n    {call}"
    return f"compiled = torch.compile(model, backend=backend{sizes})\n{run}\n"


def _listed(items: Sequence[str], brackets: str = "[]") -> str:
    return bracketed(brackets[0], items, brackets[1], _WIDTH - len("    patterns=,"))


def _call(function: str, arguments: Sequence[str]) -> str:
    return bracketed(f"{function}(", arguments, ")", _WIDTH)


class _BackendScript(Script):
    """Each method gives the source for one argument of `fxlab.backend`, or "" where that has its default."""

    def __init__(self) -> None:
        super().__init__(["model", "args", "kwargs", "backend", "compiled", "default", "pipeline"])

    def pattern(self, rule: Rule) -> str:
        if rule in LIBRARY:
            return repr(rule.name)
        if not rule.code:
            return self.left_to_user(rule.name, f"a PatternMatcherPass with only your pattern {rule.name!r}")
        # In a function, as two patterns may have helpers of one name.
        name = fresh_name(f"{rule.name}_pattern", self.taken)
        body = re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m)^import (torch|fxlab)\n", "", rule.code).strip())
        self.definitions.append(f"def {name}():\n{textwrap.indent(body, '    ')}\n    return pattern\n")
        return f"{name}()"

    def pipeline(self, passes: list[Pass]) -> str:
        default = Pipeline.default()
        stock = {(item.name, item.run) for item in default}
        kept = [item.name for item in passes if (item.name, item.run) in stock]
        if kept == list(default.names) and len(kept) == len(passes):
            return ""
        if kept == [name for name in default.names if name in kept]:
            dropped = [repr(name) for name in default.names if name not in kept]
            lines = [_call("pipeline = default.without", dropped) if dropped else "pipeline = default"]
        else:
            lines = [f"pipeline = fxlab.Pipeline({_listed([f'default[{name!r}]' for name in kept])})"]
        for index, item in enumerate(passes):
            if item.name in kept:
                continue
            twin = next((other.name for other in default if other.run is item.run), None)
            value = f"default[{twin!r}]" if twin else self.left_to_user(item.name, f"the pass {item.name!r}")
            if index == 0:  # there may be no pass yet to insert it before
                named = f"default.insert_before({default.names[0]!r}, {value}, name={item.name!r})[{item.name!r}]"
                lines.append(f"pipeline = fxlab.Pipeline([{value if value == item.name else named}, *pipeline])")
            else:
                arguments = [repr(passes[index - 1].name), value, f"name={item.name!r}"]
                lines.append(_call("pipeline = pipeline.insert_after", arguments))
        self.definitions.append("\n".join(["default = fxlab.Pipeline.default()", *lines, ""]))
        return "pipeline"

    def target(self, target: Target) -> str:
        if target.name in NAMES and target == resolve_target(target.name):
            return "" if target.name == "aten" else repr(target.name)
        from fxlab.targets.engines.settings import Lowering

        if isinstance(target, Lowering) and isinstance(target.engine, str):
            plain = Lowering(target.engine)
            values = {field.name: getattr(target, field.name) for field in dataclasses.fields(target)}
            changed = {name: value for name, value in values.items() if value != getattr(plain, name)}
            if "keep_in_torch" in changed:
                changed["keep_in_torch"] = sorted(changed["keep_in_torch"])
            if all(isinstance(value, str | int | float | list | torch.dtype) for value in changed.values()):
                options = [f"{name}={value!r}" for name, value in changed.items()]
                return _call("fxlab.Lowering", [repr(target.engine), *options])
        return self.left_to_user("target", f"the target for {target.name}")

    def decompositions(self, settings: Settings) -> str:
        items = []
        for op, function in settings.decompositions.items():
            is_torchs = graphs.get_decompositions([op]).get(op) is function
            value = "None" if is_torchs else self.left_to_user(name_of(function), f"the decomposition of {op}")
            items.append(f"torch.ops.{op}: {value}")
        return _listed(items, "{}") if items else ""
