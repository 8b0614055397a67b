"""Two traces side by side: which patterns fire differently, and how the graphs that run differ."""

import contextlib
import difflib
import operator
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from fxlab.errors import UnknownNameError
from fxlab.trace.diff import code_diff
from fxlab.trace.explanation import Explanation
from fxlab.trace.records import Snapshot, Step
from fxlab.trace.sites import numbered
from fxlab.trace.tables import Table
from fxlab.trace.trace import ShownAsWorkbench, Trace

Pair = tuple[Step | None, Step | None]  # a step of each run, or None for a run without it
_MOST_SWITCHES = 3  # in a side's name


class Lines(str):
    """Text that shows as its lines when it ends a cell, and not as one escaped string."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(ShownAsWorkbench):
    """How two traces differ. `fxlab.compare` makes one.

    The tables have the columns `first`, `second` and `change`, and only the rows that differ. When they are
    displayed, the first two columns are headed by `names`.

    Attributes:
        patterns: How often each pattern rewrote a graph.
        ops: How often each op occurs in the graphs that run.
        diff: A unified diff of the graphs that run, or an empty string.
        names: What tells the two sides apart: their files, titles, switches or versions.
        traces: The two traces.
    """

    patterns: pd.DataFrame
    ops: pd.DataFrame
    diff: str
    names: tuple[str, str]
    traces: tuple[Trace, Trace]

    @cached_property
    def parting(self) -> Pair | None:
        """Each side's step at which the two part. A side that has no such step has None."""
        for label in self.traces[0].final_graphs() | self.traces[1].final_graphs():
            ours, theirs = ([step for step in trace.steps if step.graph == label] for trace in self.traces)
            if not ours or not theirs or not _same_code(ours[0].before, theirs[0].before):
                return next(iter(ours), None), next(iter(theirs), None)
            for a, b in aligned(ours, theirs):
                if not _same_code(a.after, b.after) if a and b else any(step.changed for step in (a, b) if step):
                    return a, b
        return None

    @property
    def first(self) -> Step | None:
        """The first step at which the two part, or None. It is the second trace's, unless only the first has it."""
        return self.parting and (self.parting[1] or self.parting[0])

    @property
    def lost(self) -> list[str]:
        """The patterns that rewrote less in the second trace."""
        return [str(name) for name in self.patterns.index[self.patterns.change < 0]]

    @cached_property
    def settings(self) -> pd.DataFrame:
        """The switches, Inductor settings and versions that differ, by name, with `kind`, `first` and `second`."""
        ours, theirs = map(_configuration, self.traces)
        absent = {"pattern": "absent", "pass": "absent", "setting": "default", "version": "unknown"}
        sides = (ours, theirs)
        rows = [(name, kind, *(side.get((kind, name), absent[kind]) for side in sides)) for kind, name in ours | theirs]
        # Inductor registers hundreds of patterns as it meets a need, and their absence is no news.
        rows = [row for row in rows if row[2] != row[3] and (row[1] not in ("pattern", "pass") or "off" in row[2:])]
        table = Table(rows, columns=["name", "kind", "first", "second"]).set_index("name")
        return table.with_headings({"first": self.names[0], "second": self.names[1]})

    @cached_property
    def kernels(self) -> pd.DataFrame:
        """How often each kind of kernel runs. It is empty unless both traces hold their kernels."""
        counts = [Counter(k.title for s in trace.schedules for k in s.kernels) for trace in self.traces]
        first, second = counts if all(counts) else (Counter[str](), Counter[str]())
        return _differing("kernel", first, second, self.names)

    @property
    def kernels_text(self) -> str:
        """The number of kernels on each side, if both are known."""
        counts = [sum(len(schedule.kernels) for schedule in trace.schedules) for trace in self.traces]
        return "{} → {} kernels".format(*counts) if all(counts) else ""

    @cached_property
    def explanations(self) -> dict[str, Explanation]:
        """For each pattern that rewrote less in one trace, why it missed there. A saved trace may not hold that."""
        explained = {}
        for name, change in self.patterns.change.items():
            with contextlib.suppress(UnknownNameError):
                explained[str(name)] = self.traces[int(change < 0)].explain(str(name))
        return explained

    @property
    def same(self) -> bool:
        """Whether the same patterns fire as often, and the graphs that run are equal."""
        return self.patterns.empty and not self.diff

    def __repr__(self) -> str:
        parts = [self.parting_text, *self._results_text()]
        if not self.kernels.empty:
            parts.append(f"{self.kernels_text}:\n{self._text(self.kernels)}")
        if not self.settings.empty:
            parts.append(f"Settings that differ:\n{self.settings.to_string(header=['kind', *self.names])}")
        for name, change in self.patterns.change.items():
            side = self.names[int(change < 0)]
            unknown = "That trace holds no explanation of it: it lacks the pattern, or was saved without one."
            parts.append(f"{name} rewrote less in {side}. {self.explanations.get(str(name), unknown)}")
        return "\n\n".join(filter(None, parts))

    @property
    def parting_text(self) -> str:
        """Where the two part, as a sentence. It is empty if they do not."""
        if self.first is None:
            return ""
        ours, theirs = self.parting or (None, None)
        if ours and theirs and not _same_code(ours.before, theirs.before):
            return f"The two differ from the start of {self.first.graph}, before any pass."
        only = "" if ours and theirs else f", which only {self.names[ours is None]} has"
        inside = f" (inside {self.first.within[-1]})" if self.first.within else ""
        return f"The two part at {self.first.name}{inside}, in {self.first.graph}{only}."

    def _results_text(self) -> list[str]:
        if self.same:
            return ["The same patterns fire, and the final graphs are the same."]
        patterns = "The same patterns fire." if self.patterns.empty else f"Rewrites:\n{self._text(self.patterns)}"
        if not self.ops.empty:
            return [patterns, f"Ops in the final graphs:\n{self._text(self.ops)}"]
        graphs = "have the same ops, with other arguments, types or order: see .diff" if self.diff else "are the same"
        return [patterns, f"The final graphs {graphs}."]

    def _text(self, table: pd.DataFrame) -> str:
        return table.to_string(header=[*self.names, "change"])


def compare_traces(first: Trace, second: Trace, paths: tuple[str, str] = ("", "")) -> Comparison:
    """`paths` are those of the sides that came from files. In training, the joint graph does not count."""
    candidates = zip(_descriptions(paths[0], first, second), _descriptions(paths[1], second, first), strict=True)
    names = next((pair for pair in candidates if all(pair) and pair[0] != pair[1]), ("first", "second"))
    graphs = first.running_graphs(), second.running_graphs()
    lines = []
    for label in graphs[0] | graphs[1]:
        a, b = (side.get(label, Snapshot(())) for side in graphs)
        # A constant that a pass has folded shows only at the start.
        starts = (next((step.before for step in side.steps if step.graph == label), a) for side in (first, second))
        if diff := ([] if _same_code(a, b) else code_diff(a, b) + _contents(a, b)) or _contents(*starts):
            lines += [f"--- {names[0]}, {label}", f"+++ {names[1]}, {label}", *diff]
    first_ops, second_ops = (sum((graph.op_counts() for graph in side.values()), Counter[str]()) for side in graphs)
    patterns = _differing("pattern", first.rewrite_counts(), second.rewrite_counts(), names)
    ops = _differing("op", first_ops, second_ops, names)
    return Comparison(patterns=patterns, ops=ops, diff=Lines("\n".join(lines)), names=names, traces=(first, second))


def aligned(ours: list[Step], theirs: list[Step]) -> Iterator[Pair]:
    """Steps of the same name side by side, and each of the others alone."""
    our_names, their_names = ([(step.stage, step.name) for step in steps] for steps in (ours, theirs))
    for tag, a, a_end, b, b_end in difflib.SequenceMatcher(None, our_names, their_names, autojunk=False).get_opcodes():
        if tag == "equal":
            yield from zip(ours[a:a_end], theirs[b:b_end], strict=True)
        else:
            yield from ((step, None) for step in ours[a:a_end])
            yield from ((None, step) for step in theirs[b:b_end])


def _same_code(a: Snapshot, b: Snapshot) -> bool:
    codes = ([node.line for node in numbered(side.nodes)] for side in (a, b))
    return a is b or ((a.code == b.code or operator.eq(*codes)) and not _contents(a, b))


def _contents(a: Snapshot, b: Snapshot) -> list[str]:
    """Lines of a diff, for what has one name and another content. A trace of an earlier release knows no contents."""
    ours, theirs = ({node.target: node.content for node in side.nodes if node.content} for side in (a, b))
    differing = (name for name in ours if theirs.get(name, ours[name]) != ours[name])
    return [line for name in differing for line in (f"-self.{name} is {ours[name]}", f"+self.{name} is {theirs[name]}")]


def _configuration(trace: Trace) -> dict[tuple[str, str], str]:
    return {
        **{(switch.kind, switch.name): "on" if switch.on else "off" for switch in trace.switches},
        **{("setting", name): value for name, value in trace.settings},
        **{("version", name): value for name, value in trace.versions},
    }


def _descriptions(path: str, trace: Trace, other: Trace) -> list[str]:
    """Ways to name one side, the best first. Those that say nothing are empty."""
    versions = ", ".join(" ".join(version) for version in trace.versions if version not in other.versions)
    return [os.path.basename(path), path, trace.title, _own_switches(trace, other), versions]


def _own_switches(trace: Trace, other: Trace) -> str:
    own, others = ({switch.name: switch.on for switch in side.switches} for side in (trace, other))
    differing = sorted(name for name in own | others if own.get(name, False) != others.get(name, False))
    if len(differing) > _MOST_SWITCHES:
        return ""
    return ", ".join(f"{name} {'on' if own[name] else 'off'}" if name in own else f"no {name}" for name in differing)


def _differing(index: str, first: Counter[str], second: Counter[str], names: tuple[str, str]) -> pd.DataFrame:
    differing = [name for name in sorted(first | second) if first[name] != second[name]]
    rows = [(name, first[name], second[name], second[name] - first[name]) for name in differing]
    table = Table(rows, columns=[index, "first", "second", "change"]).set_index(index)
    return table.with_headings({"first": names[0], "second": names[1]})
