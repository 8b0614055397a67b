"""Why a pattern did not match, as plain data that prints well."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fxlab.trace import display
from fxlab.trace.records import Node

_SCREEN_LINES = 14


@dataclass(frozen=True)
class Difference:
    """One way in which a site differs from the pattern."""

    cause: str
    text: str
    advice: str = ""
    node: str = ""
    pattern_node: str = ""
    where: str = ""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class Miss:
    """A place where a pattern nearly matched, standing for `sites` places that miss in the same way.

    `verified` is true only if torch's matcher accepted a copy of the graph with the differences removed.
    """

    pattern: str
    cause: str
    differences: tuple[Difference, ...]
    node: str = ""
    sites: int = 1
    verified: bool = False
    proof: str = ""
    where: str = ""
    graph: str = ""
    step: str = ""
    pattern_nodes: tuple[Node, ...] = ()
    site_nodes: tuple[Node, ...] = ()
    links: tuple[tuple[str, str], ...] = ()  # a pattern node and the graph node that agrees with it

    @property
    def headline(self) -> str:
        if not self.node:
            return f"{self.pattern} did not match [{self.cause}]"
        others = f"; {self.sites} sites miss in this way" if self.sites > 1 else ""
        where = f" ({self.where})" if self.where else ""
        return f"{self.pattern} missed at {self.node}{where}{others}"

    def __str__(self) -> str:
        lines = [f"{self.headline}:"]
        for difference in self.differences:
            where = f" ({difference.where})" if difference.where not in ("", self.where) else ""
            lines.append(f"  - {difference.cause}: {difference.text}{where}")
        if advice := dict.fromkeys(d.advice for d in self.differences if d.advice):
            lines.append(f"  To fix: {' '.join(advice)}")
        if self.proof:
            lines.append(f"  {'Verified' if self.verified else 'Not verified'}: {self.proof}")
        return "\n".join(lines)

    __repr__ = __str__


@dataclass(frozen=True, repr=False)
class Explanation:
    """The misses of a pattern, or of a family of patterns, nearest first."""

    pattern: str
    misses: tuple[Miss, ...] = ()
    rewrote: int = 0
    warnings: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        subject = self.pattern or "The patterns"
        if not self.rewrote:
            return "" if self.misses else f"{subject} came near no site."
        sites = f"{self.rewrote} site{'s' if self.rewrote > 1 else ''}"
        return f"{subject} rewrote {sites}{'' if self.misses else ', and came near no other'}."

    def __str__(self) -> str:
        lines = [self.summary] if self.summary else []
        lines += [f"Warning: {warning}" for warning in self.warnings[:3]]
        for shown, miss in enumerate(self.misses):
            text = str(miss).splitlines()
            if shown and len(lines) + len(text) >= _SCREEN_LINES:
                lines.append(f"({len(self.misses) - shown} more in .misses)")
                break
            lines += text
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        if not self.misses or not self.misses[0].site_nodes:
            return {"text/plain": str(self)}
        return {"text/plain": str(self), "image/svg+xml": display.explanation_svg(self)}
