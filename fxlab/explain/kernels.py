"""The `Schedule` of a graph: its kernels and why they are apart, in the terms of the model."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from torch import fx

from fxlab.graph._torch import config
from fxlab.trace.cost import format_bytes
from fxlab.trace.kernels import Boundary, Meeting, Schedule, ScheduledKernel, with_advice
from fxlab.trace.paths import without_paths
from fxlab.trace.records import Node, Snapshot, with_inputs_named

if TYPE_CHECKING:  # other targets use this file too, and must not depend on Inductor's scheduler
    from fxlab.graph._torch.scheduler.obstacles import Obstacle
    from fxlab.graph._torch.scheduler.watch import KernelFacts, ScheduleFacts

_ASSIGNMENT = re.compile(r"([A-Za-z_][\w.]*) *[-+*/]?= ")
_MOST_OPS_IN_A_TITLE = 3
# Ops that say least about a kernel come last in the choice for its title.
_COPIES, _SOURCES = ("clone", "cast"), ("iota", "full", "scalar_tensor")
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow", "eq", "ne", "abs", "where", "logical_not", "any")
_SHORT_NAMES = {"convert_element_type": "cast", "_to_copy": "cast"}


def op_name(node: Node) -> str:
    return _SHORT_NAMES.get(node.label, node.label.removeprefix("fxlab."))


def working_nodes(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.kind in ("compute", "collective")]


def _last_op(kernel: Sequence[Node]) -> Node | None:
    return next(reversed(working_nodes(kernel)), None)


def title_of(nodes: Sequence[Node]) -> str:
    """A kernel's most telling ops, such as "abs+amax". One with only views is a "copy" into another layout."""
    names = list(dict.fromkeys(map(op_name, working_nodes(nodes))))
    names = [name for name in names if name not in _COPIES] or names
    telling = sorted(names, key=lambda name: (name in _SOURCES, name in _ARITHMETIC))[:_MOST_OPS_IN_A_TITLE]
    title = "+".join(name for name in names if name in telling)
    return f"{title}+…" if len(names) > len(telling) else title or "copy"


def library_code(function: str, node: Node, snapshot: Snapshot) -> str:
    inputs = (snapshot.by_name[name] for name in node.inputs if name in snapshot.by_name)
    return f"{function or node.target}({with_inputs_named(node.args, inputs)})"


class Terms:
    """Names the ops and values of one graph as the model's author knows them."""

    def __init__(self, snapshot: Snapshot, label: str) -> None:
        self._snapshot, self._is_backward = snapshot, " backward" in label
        self.value = functools.cache(self._value)

    def op(self, node: Node | None) -> str:
        if node is None:
            return "a copy"
        return f"`{op_name(node)}` ({node.where})" if node.where else f"`{op_name(node)}`"

    def _value(self, name: str) -> str:
        node = self._producer(name)
        if node is None:
            return "a tensor"
        if node.kind in ("input", "constant"):
            if node.name.startswith("tangents_"):
                return "the incoming gradient"
            saved = f"the saved `{node.model_name or node.name}`"
            return saved if self._is_backward else f"`{node.model_name or node.label}`"
        place = f" ({node.where})" if node.where else ""
        assigned = None if self._is_backward else _ASSIGNMENT.match(node.source_text)
        if assigned and not self._line_goes_on(node):
            return f"`{assigned[1]}`{place}"
        return f"the `{op_name(node)}` in `{assigned[1]}`{place}" if assigned else f"the result of {self.op(node)}"

    def _producer(self, name: str) -> Node | None:
        """The node of this name, or the one behind it if it is a view."""
        node = self._snapshot.by_name.get(name)
        while node and node.kind == "view" and node.inputs:
            node = self._snapshot.by_name.get(node.inputs[0])
        return node

    def _line_goes_on(self, node: Node) -> bool:
        """Whether more is computed from this node on its own line, so that the line's variable is another value."""
        line = node.stack[-1:]
        users = (user for user in self._snapshot.users.get(node.name, ()) if set(line) <= set(user.stack))
        return any(user.kind != "view" or self._line_goes_on(user) for user in users)

    def reader(self, kernel: Sequence[Node], value: str, spread: bool = False) -> Node | None:
        """The op of a kernel that uses a value. With `spread`, not one that only finishes it, as a mean's `div`."""
        origin = self._producer(value)
        reached, readers = {origin}, []
        for node in working_nodes(kernel):
            if any(self._producer(name) in reached for name in node.inputs):
                reached.add(node)
                readers.append(node)
        readers = [node for node in readers if op_name(node) not in _COPIES] or readers
        spreading = (node for node in readers if spread and origin and origin.shape not in (None, node.shape))
        return next(spreading, readers[0] if readers else _last_op(kernel))

    def writer(self, kernel: Sequence[Node], value: str) -> Node | None:
        origin = self._producer(value)
        return origin if origin in kernel else _last_op(kernel)


def schedule_of(
    facts: ScheduleFacts, label: str, snapshot: Snapshot, name_of: Callable[[fx.Node], str] | None = None
) -> Schedule:
    """If Inductor traced the graph anew, `name_of` gives the node of `snapshot` that each of its own came from."""
    name = name_of or (lambda node: node.name)
    members = [_known(map(name, kernel.nodes), snapshot) for kernel in facts.kernels]
    if name_of:
        members = _with_absorbed(members, snapshot)
    terms = Terms(snapshot, label)
    placed = {node.name for nodes in members for node in nodes}
    kernels = tuple(_kernel(kernel, nodes, snapshot) for kernel, nodes in zip(facts.kernels, members, strict=True))
    boundaries, adviser = [], _Adviser(terms, snapshot, name)
    for pair, obstacle in facts.pairs:
        node = facts.lowered.node_of(obstacle.buffer or pair.main_value)
        boundaries.append(_boundary(pair, obstacle, name(node) if node else "", facts.kernels, members, terms))
        if obstacle.way_out and node:
            sides = facts.kernels[pair.first].nodes, facts.kernels[pair.second].nodes
            with_advice(boundaries[-1], functools.partial(adviser.advice, obstacle, *sides, node))
    optimised_away = tuple(node.name for node in working_nodes(snapshot.nodes) if node.name not in placed)
    return Schedule(label, "inductor", kernels, tuple(boundaries), optimised_away, facts.digest, facts.serial)


def _known(names: Iterable[str], snapshot: Snapshot) -> list[Node]:
    nodes = (snapshot.by_name.get(name) for name in dict.fromkeys(names))
    return [node for node in nodes if node and node.op.startswith("call")]


def _with_absorbed(members: list[list[Node]], snapshot: Snapshot) -> list[list[Node]]:
    """Add to each kernel the nodes that Inductor's passes merged into one of its nodes, which keeps the last's name."""
    placed = {node.name for nodes in members for node in nodes}
    order = {node.name: place for place, node in enumerate(snapshot.nodes)}
    completed = []
    for nodes in members:
        found, seen = list(nodes), set[str]()
        for node in found:
            unplaced = [name for name in node.inputs if name not in placed and name not in seen]
            seen.update(unplaced)
            found += _known(unplaced, snapshot)
        kept = [*nodes, *working_nodes(found[len(nodes) :])]
        completed.append(sorted(kept, key=lambda node: order[node.name]))
    return completed


def _kernel(facts: KernelFacts, nodes: Sequence[Node], snapshot: Snapshot) -> ScheduledKernel:
    title, code = title_of(nodes), without_paths(facts.code)
    if facts.kind == "library":
        title = op_name(nodes[-1]) if nodes and not working_nodes(nodes) else title
        code = code or (library_code(facts.function, nodes[-1], snapshot) if nodes else facts.function)
    return ScheduledKernel(
        f"copy for {title}" if facts.is_copy else title,
        facts.kind,
        tuple(node.name for node in nodes),
        sum(facts.reads.values()),
        sum(facts.writes.values()),
        facts.loops,
        sys.intern(code),  # identical layers then share one text, in memory and on a page
        facts.function,
        facts.operations,
    )


def _boundary(
    pair: Meeting, obstacle: Obstacle, value: str, kernels: list[KernelFacts], members: list[list[Node]], terms: Terms
) -> Boundary:
    def op(index: int, node: Node | None) -> str:
        return f"the copy for {terms.op(node)}" if kernels[index].is_copy else terms.op(node)

    one, other, between = kernels[pair.first], kernels[pair.second], obstacle.between
    earlier = terms.writer if pair.passed else terms.reader
    ends = earlier(members[pair.first], value), terms.reader(members[pair.second], value, "reducing" in one.loops)
    first, second, tensor = op(pair.first, ends[0]), op(pair.second, ends[1]), terms.value(value)
    if pair.passed:
        meeting = f"{second} reads {tensor}"
    elif first == second:
        meeting = f"two kernels each compute a part or a copy of {first} from {tensor}"
    else:
        meeting = f"{first} and {second} both read {tensor}"
    reason = obstacle.sentence.format(
        meeting=meeting,
        value=tensor,
        first=first,
        second=second,
        size=format_bytes(pair.nbytes),
        first_loops=one.loops,
        second_loops=other.loops,
        first_device=one.device,
        second_device=other.device,
        figure=obstacle.figure,
        between="" if between is None else op(between, _last_op(members[between])),
        library=_library_clause([node for k, node in zip((one, other), ends, strict=True) if k.kind == "library"]),
    )
    reason, passes = reason[0].upper() + reason[1:], bool(pair.passed)
    return Boundary(pair.first, pair.second, pair.nbytes, obstacle.cause, reason, value, passes, obstacle.can_force)


class _Adviser:
    """Words the way out that works. Trials take a compile each, so they wait until someone reads a reason."""

    def __init__(self, terms: Terms, snapshot: Snapshot, name: Callable[[fx.Node], str]) -> None:
        self._terms, self._snapshot, self._name = terms, snapshot, name
        self._settings, self._known = config.changed_values(), dict[object, tuple[int, str]]()

    def advice(self, obstacle: Obstacle, first: list[fx.Node], second: list[fx.Node], value: fx.Node) -> str:
        from fxlab.explain.ways_out import Trial

        if not (found := Trial(obstacle, first, second, value, self._settings).first_that_works(self._known)):
            return ""
        way, gain = found
        name = self._name(way.node or value)
        op, writer = (self._snapshot.by_name.get(each) for each in (name, self._name(value)))
        if obstacle.way_out == "blocks" and op and writer and op.where == writer.where:
            return ""  # both lie inside one call, such as a group norm, which the user cannot rewrite
        return f"{way.advice.format(op=self._terms.op(op), value=self._terms.value(name))} {gain}"


def _library_clause(called: Sequence[Node | None]) -> str:
    if len(called) == 1 and called[0]:
        return f"`{op_name(called[0])}` is a library call, which Inductor cannot add work to"
    return f"{'both are library calls' if len(called) == 2 else 'one is a library call'}, which Inductor cannot join"
