"""The frozen records that a trace is made of. They hold no tensor data, and compare by value."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

# Steps that are no pass, and so have no switch.
BETWEEN_PASSES = "(between passes)"
CAPTURE = "capture"
LOWERING = "aot_autograd"

BEFORE_AUTOGRAD = "before autograd"  # the stage of fxlab's passes on a forward graph that is still to be differentiated

NodeKind = Literal["compute", "input", "constant", "output", "view", "scalar", "assert", "collective"]
SwitchKind = Literal["pattern", "pass"]
_Timing = Literal["benchmark", "sweep", "ablate", "profile", "savings", "kernels", "forced_fusion", "own_kernel"]
MeasurementKind = Literal[_Timing, "verify", "node_errors"]
Cell = bool | int | float | str | None
Record = Mapping[str, Cell]  # a row of a measurement
Key = TypeVar("Key")
Value = TypeVar("Value")


class Node(NamedTuple):
    """One FX node, as text and numbers.

    Attributes:
        name: Its name, which is unique in its graph.
        op: FX's kind of node, such as "call_function" or "placeholder".
        target: What it calls, such as "aten.add.Tensor".
        args: Its arguments, as text.
        inputs: The names of the nodes that it reads.
        kind: "compute", "view", "input", "constant", "output", "scalar", "assert" or "collective".
        shape: That of its result, or None if that is no tensor. A symbolic size is a string.
        dtype: That of its result, such as "float32".
        module: The path of the module that made it, as in `named_modules()`.
        source: The file and line that made it.
        source_text: The text of that line.
        stack: The calls that led to that line, outermost first.
        note: A remark for the reader, such as which attention kernel it runs.
    """

    name: str
    op: str
    target: str
    args: str = ""
    inputs: tuple[str, ...] = ()
    shape: tuple[int | str, ...] | None = None
    dtype: str = ""
    module: str = ""
    source: str = ""
    source_text: str = ""
    kind: NodeKind = "compute"
    nbytes: int = 0
    partition: str = ""
    note: str = ""
    model_name: str = ""  # of an input or a weight, as the model's author knows it
    group: str = ""  # a collective's process group
    transfer: str = ""  # what a collective moves, in words
    results: tuple[str, ...] = ()  # the types of a tuple's items
    origins: tuple[str, ...] = ()  # the nodes that this one was traced from, in the graph before the last retrace
    stack: tuple[str, ...] = ()  # the user's frames, outermost first, each as `file:line in function`
    content: str = ""  # what the submodule, subgraph or constant is, for which the target is only a name

    @property
    def label(self) -> str:
        """The op without its usual namespace and overload: `aten.add.Tensor` reads `add`."""
        if self.op in ("placeholder", "get_attr"):
            parts = (self.model_name or self.name).split(".")
            return ".".join(parts[-3 if parts[-2:][0].isdigit() else -2 :])  # a bare index names nothing
        return short_target(self.target)

    @property
    def type(self) -> str:
        return f"({', '.join(self.results)})" if self.results else type_text(self.shape, self.dtype)

    @property
    def where(self) -> str:
        module = f"module {self.module}" if self.module[:1].isdigit() else self.module
        return ", ".join(part for part in (module, self.source.rpartition("/")[2]) if part)

    @property
    def callers(self) -> tuple[str, ...]:
        """The `file:line` of each call that led to `source`, innermost first."""
        return tuple(frame.rpartition(" in ")[0].rpartition("/")[2] for frame in reversed(self.stack[:-1]))

    @property
    def line(self) -> str:
        """The node as one line of pseudo-Python."""
        if self.op == "output":
            return f"return {self.args}"
        left = f"{self.name}: {self.type}" if self.type else self.name
        if self.op == "placeholder":
            return f"{left} = input({self.model_name})"
        if self.op == "get_attr":
            return f"{left} = self.{self.target}"
        return f"{left} = {self.target}({self.args})"

    def computes_as(self, other: Node) -> bool:
        return self is other or (self.target, self.args, self.partition) == (other.target, other.args, other.partition)


def engine_of(partition: str) -> str:
    """Partitions are named `<engine>_<number>`. This is empty for those left in torch, and for no partition."""
    return "" if partition.startswith("torch") else partition.rpartition("_")[0]


def by_name(nodes: Iterable[Node]) -> dict[str, Node]:
    return {node.name: node for node in nodes}


def grouped(pairs: Iterable[tuple[Key, Value]]) -> dict[Key, list[Value]]:
    """The values of each key, in the order in which they came."""
    groups: dict[Key, list[Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def type_text(shape: tuple[int | str, ...] | None, dtype: str) -> str:
    """A tensor's type in short, such as `f32[2,8]`."""
    if shape is None:
        return dtype
    return f"{dtype.replace('float', 'f').replace('int', 'i')}[{','.join(map(str, shape))}]"


def with_inputs_named(text: str, nodes: Iterable[Node]) -> str:
    """`text` with each input among `nodes`, such as `arg3_1`, as the model's author knows it."""
    labels = {node.name: node.label for node in nodes if node.kind == "input"}
    return re.sub(r"[\w′]+", lambda word: labels.get(word[0], word[0]), text)


def unseen_remark(unseen: tuple[str, ...]) -> str:
    return f"Not all was seen: {'; '.join(unseen)}" if unseen else ""


def short_target(target: str) -> str:
    parts = target.split(".")
    if parts[0] in ("aten", "prims", "_c10d_functional") and len(parts) > 1:
        return parts[1]
    if parts[0] in ("operator", "torch", "Tensor", "higher_order"):
        return parts[-1]
    return target.removesuffix(".default")


@dataclass(frozen=True, repr=False)
class Snapshot:
    """A graph at one moment.

    Attributes:
        nodes: Its nodes in order, each with its name, target, arguments, type, module and source line.
    """

    nodes: tuple[Node, ...]

    @cached_property
    def by_name(self) -> dict[str, Node]:
        """Each node under its name."""
        return by_name(self.nodes)

    @cached_property
    def users(self) -> dict[str, list[Node]]:
        """For each node's name, the nodes that read it."""
        return grouped((name, node) for node in self.nodes for name in node.inputs)

    @property
    def code(self) -> str:
        """The graph as pseudo-Python, a line for each node."""
        return "".join(f"{node.line}\n" for node in self.nodes)

    def op_counts(self) -> Counter[str]:
        """Count how often each target, such as "aten.add.Tensor", is called."""
        return Counter(node.target for node in self.nodes if node.op.startswith("call"))

    def to_svg(self) -> str:
        """Draw the overview of the graph, folded by module, as SVG text. It raises if Graphviz fails."""
        from fxlab.viewer.still import overview_svg

        return overview_svg(self)

    _repr_svg_ = to_svg

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self.nodes)} nodes>"


@dataclass(frozen=True, repr=False)
class Rewrite:
    """One application of a pattern that changed the graph, with the nodes around it before and after.

    Attributes:
        pattern: The pattern's name.
        source: The file and line that define the pattern.
        round: Which of the matcher's sweeps over the graph made it, counting from 1.
        removed: The nodes that it removed.
        added: The nodes that it added.
        warning: Why it looks wrong, if it does.
    """

    pattern: str
    source: str
    before: tuple[Node, ...]
    after: tuple[Node, ...]
    matched: tuple[str, ...] = ()
    round: int = 1
    warning: str = ""

    @property
    def removed(self) -> tuple[Node, ...]:
        kept = {node.name for node in self.after}
        return tuple(node for node in self.before if node.name not in kept)

    @property
    def added(self) -> tuple[Node, ...]:
        old = {node.name for node in self.before}
        return tuple(node for node in self.after if node.name not in old)

    def __repr__(self) -> str:
        return f"<Rewrite by {self.pattern} ({self.source}): -{len(self.removed)} +{len(self.added)} nodes>"


@dataclass(frozen=True, repr=False)
class Step:
    """One pass over one graph, or a change that was made outside any pass.

    A pass with other passes inside it is cut into pieces, so that each step's `after` is the next one's `before`.

    Attributes:
        graph: The graph's label, such as "graph 0 forward".
        stage: The part of the compiler, such as "post-grad".
        name: The pass's name.
        before: The graph that the step was given.
        after: The graph that it left.
        rewrites: What its patterns changed.
        seconds: How long it took.
        matched: For each pattern that was tried, how often its handler ran.
        rounds: The number of rewrites in each sweep of the matcher.
        skipped: Whether it was switched off.
        error: What went wrong, if it raised or left the graph broken.
        retraced: Whether the graph was traced anew. Names then mean nothing across the step, and `origins` do.
        within: The passes that it ran inside, outermost first.
        switchable: False for what is no pass, or cannot be left out.
    """

    graph: str
    stage: str
    name: str
    before: Snapshot
    after: Snapshot
    rewrites: tuple[Rewrite, ...] = ()
    seconds: float = 0.0
    matched: tuple[tuple[str, int], ...] = ()
    rounds: tuple[int, ...] = ()
    skipped: bool = False
    error: str = ""
    retraced: bool = False
    within: tuple[str, ...] = ()
    switchable: bool = True

    @cached_property
    def changed(self) -> bool:
        """Whether `after` differs from `before`."""
        return self.before is not self.after and self.before != self.after

    def __repr__(self) -> str:
        sizes = f"{len(self.before.nodes)} → {len(self.after.nodes)} nodes" if self.changed else "unchanged"
        return f"<Step {self.graph} · {self.stage} · {self.name}: {'off' if self.skipped else self.error or sizes}>"


@dataclass(frozen=True)
class GraphInfo:
    """Where one of a trace's graphs came from. What is not known is empty."""

    label: str
    function: str = ""
    source: str = ""  # file:line at which the graph begins
    graph_break: str = ""  # why Dynamo ended the graph before the function's end
    break_source: str = ""  # file:line of that break
    recompile: str = ""  # why Dynamo captured this function again
    part_of: str = ""  # the graph that this forward graph, backward graph or backend's piece was cut from


@dataclass(frozen=True)
class Switch:
    """A pattern or a pass, and whether it was on."""

    kind: SwitchKind
    name: str
    on: bool = True
    source: str = ""
    doc: str = field(default="", repr=False)


@dataclass(frozen=True)
class Measurement:
    """A table of figures, with the configuration that produced it."""

    kind: MeasurementKind
    device: str
    target: str
    off: tuple[str, ...]
    columns: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]
    notes: tuple[str, ...] = ()
    stale: bool = False
    place: tuple[str, ...] = ()  # of a fault: the graph, the step, then the nodes
    added: tuple[str, ...] = ()  # the user's own patterns that were on
    baseline: str = "eager"  # the variant whose speed a benchmark's ratios refer to

    def records(self) -> list[dict[str, Cell]]:
        return [dict(zip(self.columns, row, strict=False)) for row in self.rows]

    @property
    def switches(self) -> str:
        """The switches and added patterns that it was made with."""
        off = f"off: {', '.join(self.off)}" if self.off else "all switches on"
        return f"{off} · added: {', '.join(self.added)}" if self.added else off

    @property
    def setup(self) -> str:
        return f"{self.target} on {self.device} · {self.switches}"

    @property
    def own_row(self) -> Record | None:
        """A benchmark's row for the lab itself, whatever its backend is called: it comes first after eager's."""
        return next((row for row in self.records() if row.get("variant") != "eager"), None)


def current(measurements: Iterable[Measurement], kind: MeasurementKind) -> Measurement | None:
    """The measurement of this kind, if it was made with the present switches."""
    return next((each for each in measurements if each.kind == kind and not each.stale), None)


def number(row: Record, column: str, missing: float = math.nan) -> float:
    value = row.get(column)
    return float(value) if isinstance(value, int | float) else missing


def interval(row: Record) -> str:
    return f"{number(row, 'speedup'):.2f}× ({number(row, 'speedup_low'):.2f}–{number(row, 'speedup_high'):.2f})"


def benchmark_to_show(measurements: Sequence[Measurement]) -> Measurement | None:
    """The latest of the present switches, or else the latest."""
    runs = [measurement for measurement in measurements if measurement.kind == "benchmark"]
    return max(reversed(runs), key=lambda run: not run.stale, default=None)
