"""`Pattern.code`: a pattern's functions, and all that they refer to, as one script to paste."""

import ast
import copy
import inspect
import linecache
import logging
import re
import sys
import types
from collections.abc import Mapping, Sequence

import torch

from fxlab._torch.matcher import function_behind
from fxlab._torch.shapes import size_hint
from fxlab.patterns.generated import GeneratedKernel
from fxlab.patterns.writing import Function, fresh_name, function_text, graph_of_function, known_expression

_log = logging.getLogger(__name__)

_LINE_WIDTH = 100
_PRELUDE = {"F": "import torch.nn.functional as F", "aten": "aten = torch.ops.aten"}


class NotWritable(Exception):
    """A value has no source text."""


def script_of(
    name: str,
    variants: Sequence[Function],
    replace: Function,
    examples: Sequence[object],
    guard: Function | None,
    scalars: Mapping[str, float],
    usage: Sequence[str],
) -> str:
    """`usage` has the lines that register the pattern, which become a comment."""
    parameters = list(inspect.signature(variants[0]).parameters)
    script = _Script(parameters)
    searches = [script.function(variant, "search", parameters) for variant in variants]
    arguments = [
        searches[0] if len(searches) == 1 else f"[{', '.join(searches)}]",
        script.function(replace, "replace", parameters),
        script.example(list(examples)),
        f"name={name!r}",
    ]
    if guard:
        arguments.append(f"guard={script.function(guard, 'guard', None)}")
    if scalars:
        arguments.append(f"scalars={dict(scalars)!r}")
    call = f"pattern = fxlab.Pattern({', '.join(arguments)})"
    if len(call) > _LINE_WIDTH:
        call = "pattern = fxlab.Pattern(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"
    comment = "".join(f"# {line}\n" for line in ("To use it in a PatternMatcherPass of your own:", *usage))
    return script.text(f"{call}\n{comment}")


class _Script:
    def __init__(self, parameters: Sequence[str]) -> None:
        self._taken = {*parameters, "pattern", "torch", "fxlab", *_PRELUDE}
        self._imports: list[str] = []
        self._definitions: list[str] = []
        self._missing: list[str] = []
        self._names: dict[object, str] = {}

    def text(self, ending: str) -> str:
        body = "\n\n".join([*self._definitions, ending])
        used = {alias: line for alias, line in _PRELUDE.items() if re.search(rf"(?<![\w.]){alias}\.", body)}
        head = ["import torch", *filter(None, [used.get("F")]), *dict.fromkeys(self._imports), "import fxlab"]
        if "aten" in used:
            head += ["", used["aten"]]
        if self._missing:
            head += ["", f"# This needs your own {' and '.join(self._missing)}, whose source cannot be read."]
        return "\n".join(head) + f"\n\n\n{body}"

    def example(self, value: object) -> str:
        """Only a tensor's type matters to a pattern, and not its values."""
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.example, value))}]"
        if not isinstance(value, torch.Tensor):
            return self.expression(value)
        shape, strides = ([size_hint(size) for size in part] for part in (value.shape, value.stride()))
        options = [f"dtype={value.dtype}"] if value.dtype != torch.get_default_dtype() else []
        if not value.is_cpu:
            options.append(f"device='{value.device}'")
        if value.is_contiguous():
            return f"torch.empty({', '.join([*(map(str, shape) if shape else ['()']), *options])})"
        return f"torch.empty_strided({', '.join([str(shape), str(strides), *options])})"

    def function(self, function: Function, role: str, parameters: list[str] | None) -> str:
        """The name for one of the pattern's functions: from its source, else from a trace, else left to the user."""
        before = list(self._imports), list(self._definitions), dict(self._names)
        try:
            if role != "search" or inspect.isfunction(function):  # a search function must name its parameters
                return self.expression(function, role)
        except NotWritable:
            self._imports, self._definitions, self._names = before
        own = getattr(function, "__name__", "")
        name = fresh_name(own if own.isidentifier() else role, self._taken)
        try:
            if parameters is None:
                raise NotWritable("a guard cannot be traced")
            self._definitions.append(function_text(name, graph_of_function(function, parameters), self.expression))
        except Exception:
            _log.debug("The %s function of a pattern can be neither read nor traced", role, exc_info=True)
            self._missing.append(name)
        return name

    def expression(self, value: object, role: str = "helper") -> str:
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if isinstance(value, GeneratedKernel):
            parameters = list(inspect.signature(value).parameters)
            return f"fxlab.Pattern.kernel({self.function(value.function, 'search', parameters)})"
        if known := known_expression(value):
            return known
        if type(value) in (list, tuple) and isinstance(value, list | tuple):
            items = ", ".join(map(self.expression, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
        module, name = sys.modules.get(getattr(value, "__module__", None) or ""), getattr(value, "__name__", "")
        if module and _is_installed(module) and getattr(module, name, None) is value:
            self._imports.append(f"from {module.__name__} import {name}")
            self._taken.add(name)
            return str(name)
        if not inspect.isfunction(value) or function_behind(value) is not value:
            raise NotWritable(f"a {type(value).__name__} has no source")
        if value not in self._names:
            self._names[value] = fresh_name(name if name.isidentifier() else role, self._taken)
            self._definitions.append(self._definition(value, self._names[value]))
        return self._names[value]

    def _module(self, module: types.ModuleType) -> str:
        name = module.__name__
        if name == "torch.ops" or name.startswith("torch.ops."):
            return "aten" if name == "torch.ops.aten" else name
        if module is torch.nn.functional:
            return "F"
        if not _is_installed(module):
            raise NotWritable(f"{name} is not installed")
        if name not in ("torch", "fxlab"):
            self._imports.append(f"import {name}")
        return name

    def _definition(self, function: types.FunctionType, name: str) -> str:
        """The function's own source, with each name from outside it replaced by that value's expression."""
        found = copy.deepcopy(_syntax_of(function))
        body = found.body if isinstance(found.body, list) else [ast.Return(found.body)]
        parts = list(ast.walk(found))
        is_decorated = isinstance(found, ast.FunctionDef) and found.decorator_list
        if is_decorated or found.args.vararg or any(isinstance(part, ast.Global | ast.Nonlocal) for part in parts):
            raise NotWritable("its source does not say all that it does")
        local = {part.arg for part in parts if isinstance(part, ast.arg)}
        local |= {part.id for part in parts if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load)}
        self._taken |= local
        outside = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        for part in parts:
            if isinstance(part, ast.arg):
                part.annotation = None
        found.args.defaults = [ast.Name(self.expression(value)) for value in function.__defaults__ or ()]
        for part in (part for statement in body for part in ast.walk(statement)):
            if isinstance(part, ast.Name) and part.id not in local and part.id in outside:
                text = self.expression(outside[part.id])
                part.id = f"({text})" if text.startswith("-") else text
        lines = [line for statement in body for line in ast.unparse(statement).splitlines()]
        return f"def {name}({ast.unparse(found.args)}):\n" + "".join(f"    {line}\n" for line in lines)


def _is_installed(module: types.ModuleType) -> bool:
    """Whether another process can import it too."""
    top = module.__name__.partition(".")[0]
    return top in (*sys.stdlib_module_names, "torch", "fxlab") or "-packages" in (getattr(module, "__file__", "") or "")


def _syntax_of(function: types.FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    try:
        parts = list(ast.walk(ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))))
    except SyntaxError as error:
        raise NotWritable("its file is no plain Python") from error
    positions = set(code.co_positions())
    for part in parts:
        if isinstance(part, ast.FunctionDef) and (part.name, part.lineno) == (code.co_name, code.co_firstlineno):
            return part
        if isinstance(part, ast.Lambda) and (code.co_name, part.lineno) == ("<lambda>", code.co_firstlineno):
            body = part.body  # a line can hold several lambdas
            if (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset) in positions:
                return part
    raise NotWritable("its source is gone")
