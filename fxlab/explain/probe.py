"""A probe: asking torch's own matcher about one entry at one node of a copy, and noting how far it gets.

Where a guard or a handler says no, a line tracer finds the condition that decided, and the values that it looked at.
"""

import ast
import builtins
import contextlib
import copy
import functools
import linecache
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import fx

from fxlab.errors import brief
from fxlab.explain.phrases import dtype_name
from fxlab.graph._torch import graphs, hooks, inductor, matcher
from fxlab.graph.builder import fake_result
from fxlab.graph.edit import Edit
from fxlab.graph.history import GraphState
from fxlab.graph.names import Refusal, info_of, name_of, verdict_of
from fxlab.graph.nodes import module_of
from fxlab.trace.collector import collector_paused
from fxlab.trace.paths import relative_path

# Where the matcher can drop a site, in its own order, and last that it did not.
MatcherStage = Literal["skipped", "structure", "barrier", "retrace", "guard", "handler", "matched"]
_MOST_VALUES = 4


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Hide work on copies from every recorder, and from the caller's autocast and fake mode."""
    with (
        hooks.unobserved(),
        graphs.without_autocast(),
        collector_paused(),  # what a search makes stays in use until its end
        graphs.unset_fake_temporarily(),
        graphs.quiet_fake_errors(),
    ):
        yield


@dataclass
class Probe:
    """How far the matcher got."""

    stage: MatcherStage = "skipped"
    detail: str = ""  # the matcher's message, an error, or the line that decided
    function: str = ""
    raised: bool = False
    nodes: list[fx.Node] = field(default_factory=list)
    retraced: matcher.PatternExpr | None = None
    refusal: Refusal | None = None


def probe_at(
    entry: matcher.PatternEntry, root: fx.Node, is_edited: bool, *, obey_guard: bool, handler_on: GraphState | None
) -> Probe:
    """The handler runs only if `handler_on` gives the state that the copy was made from."""
    probe, watched = Probe(), copy.copy(entry)
    parts = matcher.replacement_parts(entry)
    extra_check = parts.get("extra_check", entry.extra_check)
    guard = info_of(entry).users_guard or extra_check

    def match_at_root(node: fx.Node) -> Any:
        if node is not root:
            return matcher.FailedMatch("another node")
        match = entry.pattern.match(node)
        if isinstance(match, matcher.Match):
            probe.stage, probe.nodes = "barrier", list(match.nodes)
        else:
            probe.stage, probe.detail = "structure", matcher.failure_text(match)
        return match

    def ask_guard(match: matcher.Match) -> Any:
        probe.stage, probe.function = "guard", name_of(guard)
        if not obey_guard:
            return True
        verdict, probe.raised, probe.detail = _decision_of(guard, lambda: bool(extra_check(match)))
        probe.refusal = None if probe.raised else verdict_of(match).refusal
        return bool(verdict)

    def trace(function: object, *args: object, **kwargs: object) -> Any:
        if function is parts["replace_fn"] and probe.stage == "guard":
            return fx.GraphModule({}, fx.Graph())  # the pattern has matched by now
        try:
            return parts["trace_fn"](function, *args, **kwargs)
        except Exception as error:
            probe.raised, probe.detail = True, brief(error)
            raise RuntimeError from error

    def check_replacement(match: matcher.Match) -> Any:
        probe.stage = "retrace"
        for node in sorted(match.nodes) if is_edited else ():
            # From torch 2.15 on, the second match compares each node's shape and dtype, which an edit may change.
            with contextlib.suppress(Exception):  # the matcher then says what is wrong
                node.meta["val"] = fake_result(node.target, node.args, node.kwargs, graphs.fake_mode_of(node.graph))
        keep_retraced = functools.partial(setattr, probe, "retraced")
        check = matcher.check_with(entry, keep_retraced, extra_check=ask_guard, trace_fn=trace)
        try:
            return check(match)
        except Exception as error:
            probe.raised, probe.detail = True, brief(error)
            return False

    def apply(match: matcher.Match, graph: fx.Graph, node: fx.Node) -> None:
        probe.stage = "matched"
        handler = getattr(entry, "handler", None)
        if handler_on is None or handler is None:
            return
        edit, probe.function = Edit(handler_on, match.nodes), name_of(handler)
        with edit.watching(graph):
            _, probe.raised, probe.detail = _decision_of(handler, lambda: entry.apply(match, graph, node))
        if probe.raised or not edit.rewrite("", ""):
            probe.stage = "handler"

    pattern = types.SimpleNamespace(op=root.op, fns=[matcher.extract_target(root)], match=match_at_root)
    vars(watched).update(pattern=pattern, extra_check=check_replacement if parts else ask_guard, apply=apply)
    matcher.forget_mutation_regions(root.graph)
    try:
        matcher.pass_of([watched]).apply(root.graph)
    except Exception as error:  # the matcher itself, on a form that it cannot normalise
        probe.stage, probe.detail = "structure", brief(error)
    return probe


def applied(entries: Iterable[tuple[str, matcher.PatternEntry]], graph: fx.Graph) -> list[tuple[str, list[str]]]:
    """Apply named entries as one pass. For each rewrite, give the entry's name, and the matched nodes and root."""
    rewrites, copies = [], []

    def noting(name: str, apply: Callable[..., None], match: matcher.Match, graph: fx.Graph, root: fx.Node) -> None:
        rewrites.append((name, [node.name for node in (*match.nodes, root)]))
        apply(match, graph, root)

    for name, entry in entries:
        copies.append(copy.copy(entry))
        vars(copies[-1])["apply"] = functools.partial(noting, name, entry.apply)
    with inductor.pass_environment(graphs.fake_mode_of(graph)):
        matcher.pass_of(copies).apply(module_of(graph))
    return rewrites


@dataclass
class _TracedCall:
    code: types.CodeType
    lines: list[int] = field(default_factory=list)
    calls: list[tuple[int, "_TracedCall"]] = field(default_factory=list)  # each with the number of lines run before it
    names: dict[str, Any] = field(default_factory=dict)


def _decision_of(function: Callable[..., object], call: Callable[[], object]) -> tuple[object, bool, str]:
    """Make a call under a line tracer. Returns its result, whether it raised, and why `function` said no inside it.

    That reads like: at file.py:12, `a == b` with a = 1, b = 2.
    """
    written = matcher.function_behind(function)
    code = getattr(written, "__code__", None) or getattr(type(written).__call__, "__code__", None)
    calls: dict[types.FrameType, _TracedCall] = {}

    def on_event(frame: types.FrameType, event: str, _: object) -> Any:
        if event == "line":
            calls[frame].lines.append(frame.f_lineno)
        elif event == "return":
            calls[frame].names = {**frame.f_globals, **frame.f_locals}
        return on_event

    def on_call(frame: types.FrameType, *_: object) -> Any:
        caller = calls.get(frame.f_back) if frame.f_back else None
        if not calls and frame.f_code is code:
            calls[frame] = _TracedCall(frame.f_code)
        elif caller and frame.f_code.co_filename == caller.code.co_filename and frame.f_code.co_name[0] != "<":
            calls[frame] = _TracedCall(frame.f_code)
            caller.calls.append((len(caller.lines), calls[frame]))
        return on_event if frame in calls else None

    previous, result, problem = sys.gettrace(), None, ""
    sys.settrace(on_call)
    try:
        result = call()
    except Exception as error:
        problem = f"{brief(error)}, "
    finally:
        sys.settrace(previous)
    outermost = next(iter(calls.values()), None)
    account = _account(outermost, bool(problem)) if outermost and outermost.lines and not result else ""
    return result, bool(problem), problem + account


def _account(call: _TracedCall, raised: bool) -> str:
    line, expression, span = _deciding(call, raised)
    place = f"at {relative_path(call.code.co_filename).rpartition('/')[2]}:{line}"
    if expression is None:
        return f"{place}, `{linecache.getline(call.code.co_filename, line).strip() or '?'}`"
    expression = _deciding_operand(expression, call.names)
    text = f"{place}, `{ast.unparse(expression)[:160]}`"
    called = {ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(expression) if isinstance(node, ast.Call)}
    helpers = [inner for count, inner in call.calls if call.lines[count - 1] in span and inner.code.co_name in called]
    if values := dict(_values(expression, call.names)):
        text += " with " + ", ".join(f"{name} = {value}" for name, value in list(values.items())[:_MOST_VALUES])
    if helpers and helpers[-1].lines and not isinstance(expression, ast.Compare):
        text += f"; {helpers[-1].code.co_name} decided {_account(helpers[-1], raised)}"
    return text


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []


def _lines_of(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _deciding(call: _TracedCall, raised: bool) -> tuple[int, ast.expr | None, range]:
    nodes, last = _parsed("".join(linecache.getlines(call.code.co_filename))), call.lines[-1]
    candidates: list[ast.expr] = []
    if call.code.co_name == "<lambda>":
        candidates = [node.body for node in nodes if isinstance(node, ast.Lambda) and last in _lines_of(node)]
        compiled = set(call.code.co_positions())  # a line can hold several lambdas
        candidates.sort(key=lambda b: (b.lineno, b.end_lineno, b.col_offset, b.end_col_offset) not in compiled)
    elif not raised:
        returned = [n.value for n in nodes if isinstance(n, ast.Return) and n.value and last in _lines_of(n)]
        # A constant, or the graph handed back as it is, says less than the condition that led there.
        candidates = [value for value in returned if not isinstance(value, ast.Constant)]
        tests = [node.test for node in nodes if isinstance(node, ast.If | ast.While)]
        candidates += [test for line in reversed(call.lines) for test in tests if line in _lines_of(test)]
    if not candidates:
        return last, None, range(last, last + 1)
    chosen = candidates[0]
    if isinstance(chosen, ast.Name):  # `ok = ...` and then `return ok`
        assigned = [n for n in nodes if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == chosen.id]
        chosen = next((n.value for line in reversed(call.lines) for n in assigned if line in _lines_of(n)), chosen)
    return chosen.lineno, chosen, _lines_of(chosen)


def _evaluate(expression: ast.expr, names: dict[str, Any]) -> Any:
    """The guard has run again already, so its calls may be made once more."""
    return eval(compile(ast.fix_missing_locations(ast.Expression(expression)), "<guard>", "eval"), dict(names))


def _deciding_operand(expression: ast.expr, names: dict[str, Any]) -> ast.expr:
    """Of `a and b`, `a or b`, `all(…)` or `any(…)`, the part at which Python stopped. `names` gains its variables."""
    with contextlib.suppress(Exception):
        match expression:
            case ast.BoolOp(op, operands):
                stop = next(each for each in operands if bool(_evaluate(each, names)) == isinstance(op, ast.Or))
                return _deciding_operand(stop, names)
            case ast.Call(ast.Name("all" | "any" as function), [ast.GeneratorExp(test, [loop])]):
                variables = [part.id for part in ast.walk(loop.target) if isinstance(part, ast.Name)]
                items = ast.GeneratorExp(
                    ast.List([test, *(ast.Name(v, ast.Load()) for v in variables)], ast.Load()), [loop]
                )
                values = next(rest for passed, *rest in _evaluate(items, names) if bool(passed) == (function == "any"))
                names |= zip(variables, values, strict=True)
                return _deciding_operand(test, names)
    return expression


def _values(expression: ast.AST, names: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Both sides of a comparison, and the names and calls in it."""
    for side in [expression.left, *expression.comparators] if isinstance(expression, ast.Compare) else ():
        with contextlib.suppress(Exception):
            if (shown := _shown(_evaluate(side, names))) != ast.unparse(side):
                yield ast.unparse(side), shown
    compound = ast.Compare | ast.BoolOp | ast.UnaryOp | ast.BinOp | ast.Tuple | ast.List | ast.GeneratorExp
    if isinstance(expression, ast.expr) and not isinstance(expression, compound | ast.Constant):
        text = ast.unparse(expression)
        with contextlib.suppress(Exception):
            value = _evaluate(expression, names)
            opaque = callable(value) or isinstance(value, matcher.Match | types.ModuleType) or hasattr(builtins, text)
            is_verdict = isinstance(value, bool) and isinstance(expression, ast.Call)
            if not is_verdict and not (callable(value) and isinstance(expression, ast.Attribute)):
                if not opaque and _shown(value) != text:
                    yield text, _shown(value)
                return
    for child in ast.iter_child_nodes(expression):
        yield from _values(child, names)


def _shown(value: object) -> str:
    if isinstance(value, fx.Node):
        return f"{value.name}: {_shown(graphs.value_of(value))}"
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return str(tuple(value)) if isinstance(value, torch.Size) else repr(value)[:80]
