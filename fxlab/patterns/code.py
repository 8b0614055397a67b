"""`Pattern.code`: a pattern's functions, and all that they refer to, as one script to paste."""

import __future__

import ast
import copy
import functools
import inspect
import linecache
import re
import sys
import textwrap
import types
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fxlab.errors import attempt
from fxlab.graph import source
from fxlab.graph._torch import config, matcher, shapes
from fxlab.graph.source import Function, NotWritable, Script, fresh_name
from fxlab.patterns.generated import GeneratedKernel

PASSES_ON = "passes_on_to"  # a function's attribute: one that gets all its arguments, and so may be written as a trace
_LINE_WIDTH = 100
_PLAIN_IMPORTS = (
    "import functools",
    "from torch._inductor.fx_passes.post_grad import view_to_reshape",
    "from torch._inductor.pattern_matcher import fwd_only, register_replacement",
    "from torch._subclasses import FakeTensorMode",
)
_PLAIN_TRACE = """\
def trace(reshapes, function, args, **options):
    gm = fwd_only(function, args, {}**options)
    if reshapes:  # as Inductor has done before its post-grad hooks
        view_to_reshape(gm)
    return gm
"""
_PLAIN_GUARD = """\
def is_exact(match):
    # The matcher alone takes 2 for 2.0 and a number for a tensor, and ignores keywords that the pattern lacks.
    calls = [(ours, node) for ours, node in match.ctx.pattern_to_node.items() if hasattr(ours, 'kwargs')]
    numbers = [(a, b) for ours, node in calls for a, b in zip(ours.args, node.args) if type(a) in (bool, int, float)]
    return (
        all(node.kwargs.keys() <= ours.kwargs.keys() for ours, node in calls)
        and all(repr(a) == repr(b) for a, b in numbers if a == b)
        and [isinstance(match.kwargs.get(name), torch.fx.Node) for name in {}] == {}{}
    )
"""
_PLAIN_OP = """\
if not hasattr(torch.ops.fused, {name!r}):
{kernel}    schema = {schema!r}
    op = torch.library.custom_op('fused::{name}', lambda *args: kernel(*args), mutates_args=(), schema=schema)
    op.register_fake({function})
"""
_GENERATED = """\
    # Inductor generates this kernel. Your hooks are off, or the pattern would match inside its own op.
    hooks = dict.fromkeys({hooks})
    kernel = torch.compile({function}, options={{**hooks, 'emulate_precision_casts': True}})
"""


class Parts(NamedTuple):
    """What a `Pattern` is made of."""

    variants: Sequence[Function]
    replace: Function
    examples: Sequence[object]
    guard: Function | None
    scalars: Mapping[str, float]
    unfused: Function | None

    @property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.variants[0]).parameters)

    @property
    def outside_fxlab(self) -> "Parts":
        """For a graph that has none of fxlab's ops."""
        replace = self.replace
        if self.unfused and isinstance(replace, GeneratedKernel) and replace.function is self.variants[0]:
            replace = GeneratedKernel(self.unfused, replace.kernel)
        return self._replace(variants=[self.unfused], replace=replace, unfused=None) if self.unfused else self


def script_of(name: str, parts: Parts) -> str:
    script = _PatternScript(parts)
    searches = [script.function(variant, "search") for variant in parts.variants]
    search = searches[0] if len(searches) == 1 else f"[{', '.join(searches)}]"
    replacement, examples = script.function(parts.replace, "replace"), script.example(list(parts.examples))
    arguments = [search, replacement, examples, f"name={name!r}"]
    if parts.guard:
        arguments.append(f"guard={script.function(parts.guard, 'guard')}")
    if parts.scalars:
        arguments.append(f"scalars={script.scalars()}")
    if parts.unfused:
        arguments.append(f"unfused={script.function(parts.unfused, 'search')}")
    return script.text(source.bracketed("pattern = fxlab.Pattern(", arguments, ")", _LINE_WIDTH) + "\n")


def plain_script_of(name: str, parts: Parts, keeps_no_ops: bool) -> tuple[str, dict[str, object]]:
    """A script that needs only torch, and the values of the names that it leaves to the user.

    All its functions are inside one method, so that several such scripts can be pasted into one file.
    """
    script, names = _PlainScript(parts), parts.parameters
    searches = [script.function(variant, "search") for variant in parts.variants]
    replace = f"lambda {', '.join(names)}: {script.function(parts.replace, 'replace')}({', '.join(names)})"
    own = f"\n        and {script.function(parts.guard, 'guard')}(match)" if parts.guard else ""
    script.imports += _PLAIN_IMPORTS
    kinds = [each not in parts.scalars for each in names]
    options = ["extra_check=is_exact", "pattern_name=self.name", "skip_duplicates=True"]
    options += [f"scalar_workaround={script.scalars()}"] * bool(parts.scalars)
    calls = [
        source.bracketed("register_replacement(", [search, replace, "examples", "tracer", "my_pass", *options], ")", 88)
        for search in searches
    ]
    block = f"examples = {script.example(list(parts.examples))}\n"
    block += "for tracer in (functools.partial(trace, True), functools.partial(trace, False)):\n"
    block += textwrap.indent("\n".join(calls), "    ")
    body = [
        *script.definitions,
        _PLAIN_TRACE.format("run_functional_passes=False, " * keeps_no_ops),
        _PLAIN_GUARD.format(names, kinds, own),
        f"with FakeTensorMode():\n{textwrap.indent(block, '    ')}\n",
    ]
    title = fresh_name(re.sub(r"[\W_]+", "", name.title()) + "Pattern", script.taken)
    method = textwrap.indent("\n".join(body), " " * 8)
    script.definitions = [f"class {title}:\n    name = {name!r}\n\n    def register(self, my_pass):\n{method}"]
    return script.text(f"pattern = {title}()\n"), script.given


class _PatternScript(Script):
    """It is pasted into another project, so it imports only installed packages and copies the user's own functions."""

    def __init__(self, parts: Parts) -> None:
        super().__init__([*parts.parameters, "pattern"])
        self.parts = parts
        self.given: dict[str, object] = {}  # the functions that have no source text

    def can_import(self, module: types.ModuleType) -> bool:
        is_ours = module.__name__.partition(".")[0] in (*sys.stdlib_module_names, "torch", "fxlab")
        return is_ours or "-packages" in (getattr(module, "__file__", "") or "")

    def express(self, value: object, role: str = "helper") -> str:
        if isinstance(value, GeneratedKernel):
            return self.kernel(value, self.function(value.function, "search", value))
        try:
            return super().express(value)
        except NotWritable:
            if not inspect.isfunction(value) or matcher.function_behind(value) is not value:
                raise
        if value not in self.names:
            self.names[value] = fresh_name(value.__name__ if value.__name__.isidentifier() else role, self.taken)
            definition = self._definition(value, self.names[value])  # first, as it adds those that it needs
            self.definitions.append(definition)
        return self.names[value]

    def kernel(self, op: GeneratedKernel, function: str) -> str:
        own = f", {self.function(op.kernel, 'kernel', op)}" if op.kernel else ""
        return f"fxlab.Pattern.kernel({function}{own})"

    def scalars(self) -> str:
        return f"{{{', '.join(f'{name!r}: {self.example(value)}' for name, value in self.parts.scalars.items())}}}"

    def example(self, value: object) -> str:
        """Only a tensor's type matters to a pattern, and not its values."""
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.example, value))}]"
        if not isinstance(value, torch.Tensor):
            try:
                return self.expression(value)
            except NotWritable:
                return self.left_to_user(f"the_{type(value).__name__}", "an example input")
        shape, strides = ([shapes.size_hint(size) for size in part] for part in (value.shape, value.stride()))
        options = [f"dtype={value.dtype}"] if value.dtype != torch.get_default_dtype() else []
        if not value.is_cpu:
            options.append(f"device='{value.device}'")
        if value.is_contiguous():
            return f"torch.empty({', '.join([*(map(str, shape) if shape else ['()']), *options])})"
        return f"torch.empty_strided({', '.join([str(shape), str(strides), *options])})"

    def function(self, function: Function, role: str, inside: GeneratedKernel | None = None) -> str:
        """The name for one of the pattern's functions: from its source, else from a trace, else left to the user."""
        parameters = list(inspect.signature(inside).parameters) if inside else self.parts.parameters
        before = list(self.imports), list(self.definitions), dict(self.names)
        try:
            if role != "search" or inspect.isfunction(function):  # a search function must name its parameters
                return source.known_expression(function) or self.express(function, role)
        except (NotWritable, SyntaxError, ValueError):  # its file is no plain Python, or its closure is not filled yet
            self.imports, self.definitions, self.names = before
        own = getattr(function, "__name__", "")
        name = fresh_name(own if own.isidentifier() else role, self.taken)
        with attempt(f"reading or tracing a pattern's {role} function"):
            if role != "guard":
                graph = source.graph_of_function(function, parameters)
                self.definitions.append(source.graph_text(name, graph, self.express))
                return name
        self.taken.remove(name)
        self.given[name := self.left_to_user(name, "its source cannot be read")] = function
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
        local |= {part.name for part in parts if isinstance(part, ast.FunctionDef) and part is not found}
        self.taken |= local
        outside = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        wrapped = vars(function).get(PASSES_ON, function.__code__)
        for part in parts:
            if isinstance(part, ast.arg):
                part.annotation = None
        found.args.defaults = [ast.Name(self.expression(value)) for value in function.__defaults__ or ()]
        keywords = function.__kwdefaults__ or {}
        given = [part.arg for part in found.args.kwonlyargs]
        found.args.kw_defaults = [ast.Name(self.expression(keywords[k])) if k in keywords else None for k in given]
        for part in (part for statement in body for part in ast.walk(statement)):
            if isinstance(part, ast.Name) and part.id not in local and part.id in outside:
                value = outside[part.id]
                text = self.function(value, "replace") if value is wrapped else self.expression(value)
                part.id = f"({text})" if text.startswith("-") else text
        lines = [line for statement in body for line in ast.unparse(statement).splitlines()]
        return f"def {name}({ast.unparse(found.args)}):\n" + "".join(f"    {line}\n" for line in lines)


class _PlainScript(_PatternScript):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.taken |= {"self", "my_pass", "trace", "tracer", "is_exact", "examples", "hooks", "kernel", "schema", "op"}

    def can_import(self, module: types.ModuleType) -> bool:
        return not module.__name__.startswith("fxlab") and super().can_import(module)

    def kernel(self, op: GeneratedKernel, function: str) -> str:
        kinds = (
            f"{'Scalar' if name in self.parts.scalars else 'Tensor'} {name}" for name in op.__signature__.parameters
        )
        kernel = _GENERATED.format(hooks=list(config.GRAPH_HOOKS), function=function)
        kernel = f"    kernel = {self.function(op.kernel, 'own_kernel', op)}\n" if op.kernel else kernel
        schema = f"({', '.join(kinds)}) -> {op.returns}"
        self.definitions.append(_PLAIN_OP.format(name=op.name, kernel=kernel, schema=schema, function=function))
        return f"torch.ops.fused.{op.name}.default"


def _syntax_of(function: types.FunctionType) -> ast.FunctionDef | ast.Lambda:
    """A definition in the function's file that compiles to the function's own code. The file may have been edited."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    for compiled, syntax in _definitions(text, code.co_flags & __future__.annotations.compiler_flag):
        if compiled.co_name == code.co_name and _meaning(compiled) == _meaning(code):
            return syntax
    raise NotWritable("its source is gone, or has changed")


@functools.lru_cache(maxsize=8)
def _definitions(text: str, flags: int) -> list[tuple[types.CodeType, ast.FunctionDef | ast.Lambda]]:
    """Each function of a file, compiled with the file and, as in a notebook, with its statement alone."""
    found: list[tuple[types.CodeType, ast.FunctionDef | ast.Lambda]] = []
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):  # Python has shown them once
        tree = ast.parse(text)
        # Each function gets a line of its own, by which its code is known: one line can hold several lambdas.
        parts = [part for part in ast.walk(tree) if isinstance(part, ast.FunctionDef | ast.Lambda)]
        by_line = dict(enumerate(parts, start=text.count("\n") + 2))
        for line, part in by_line.items():
            part.lineno = part.end_lineno = line
            part.col_offset = part.end_col_offset = 0
        modules = [tree, *(ast.Module([statement], []) for statement in tree.body)]
        codes = [compile(module, "<source>", "exec", flags, dont_inherit=True) for module in modules]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        found += [(code, by_line[code.co_firstlineno])] if code.co_firstlineno in by_line else []
    return found


def _meaning(code: types.CodeType) -> tuple[object, ...]:
    """All of it but its place. Constants are compared as text, since 2 == 2.0."""
    constants = [_meaning(value) if isinstance(value, types.CodeType) else repr(value) for value in code.co_consts]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_argcount, code.co_kwonlyargcount
    return code.co_code, code.co_exceptiontable, constants, names
