"""Why a pattern did not match, as plain data that prints well."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from fxlab.errors import UsageError
from fxlab.trace.records import Node

NOT_TRIED = "Not tried: "  # before advice that no trial bears out
_SCREEN_LINES = 14
_REPAIRER, _MAY_REPAIR = "_repairer", "_may_repair"

# These strings are in saved traces, so none may change. A new one gets a row in docs/misses.md, and is found by the
# file of `fxlab/explain/` that is named above its group.
# The site's structure differs: wording.py, from what aligner.py found.
_InOps = Literal["different_op", "extra_node", "missing_node", "operand_order", "constant", "arguments"]
_InWiring = Literal["extra_user", "repeated_input", "graph_break"]
# Tracing makes other ops of the same source, or drops one from the pattern: edits.py.
_InTracing = Literal["input_layout", "decompositions", "pattern_lost_op"]
# The structure agrees, and the matcher stops at a later stage: diagnose.py.
_InMatcher = Literal["mutation", "unsupported_dtype", "retrace", "extra_check", "declined"]
# The reason lies outside the site: circumstances.py, and no_site.py where there is none.
_Outside = Literal["consumed", "earlier_pass", "wrong_level", "not_run", "absent"]
Cause = Literal[_InOps, _InWiring, _InTracing, _InMatcher, _Outside]


@dataclass(frozen=True)
class Difference:
    """One way in which a site differs from the pattern.

    Attributes:
        cause: The kind of difference, such as "extra_user".
        text: What differs.
        advice: What to do about it, if anything is known.
        node: The name of the graph's node at which it lies.
        pattern_node: The name of the node in `Miss.pattern_nodes` at which it lies, if any.
        where: The module and the source line of `node`.
    """

    cause: Cause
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

    Attributes:
        pattern: The pattern's name.
        cause: The cause of the first difference.
        differences: Every way in which the site differs, each with its own source line and advice.
        node: The name of the site's last node. It is empty if the pattern missed without coming near any site.
        sites: How many places miss in this way.
        verified: Whether torch's matcher accepted a copy of the graph with the differences removed.
        proof: What was tried on the copy, or why nothing could be.
        where: The module and the source line of `node`.
        graph: The label of the graph.
        step: The step in which the pattern was tried.
        pattern_nodes: The variant of the pattern that came nearest, for drawing.
        site_nodes: The site and what it reads, for drawing.
        links: Pairs of a pattern node and the graph node that agrees with it.
        keeps_values: Whether the site, with the differences removed, computes what it does now. False means that the
            pattern is not for this site, whatever `verified` says. None means that it could not be tried.
        caller: Where other misses have the same `where`, the source line of the call that tells this one apart.
        repairable: Whether `repair` was tried, and gave a pattern. It is tried where no other edit is good.
        wrong_replacement: Whether the pattern's replacement gives other results here than its search function.
    """

    pattern: str
    cause: Cause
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
    links: tuple[tuple[str, str], ...] = ()
    keeps_values: bool | None = None
    caller: str = ""
    repairable: bool = False
    wrong_replacement: bool = False

    @property
    def headline(self) -> str:
        """The pattern and the place, in one line."""
        if not self.node:
            return f"{self.pattern} did not match [{self.cause}]"
        others = f"; {self.sites} sites miss in this way" if self.sites > 1 else ""
        label = next((node.label for node in self.site_nodes if node.name == self.node), self.node)
        caller = f", called from {self.caller}" if self.caller else ""
        return f"{self.pattern} missed at {self.where or label}{caller}{others}"

    @property
    def verdict(self) -> str:
        """What the trials came to: "Verified", "Repairable", "Not verified", or "Not a fix" if results would change.

        It is "Partly verified" if the matcher matched, and the values could not be compared.
        """
        if self.repairable:
            return "Repairable"
        if self.keeps_values is False or self.wrong_replacement:
            return "Not a fix"
        return "Not verified" if not self.verified else "Verified" if self.keeps_values else "Partly verified"

    def repair(self) -> Any:
        """Make a pattern that covers this site, with the replacement of the pattern that missed, adapted as needed.

        It is proven before it is returned: torch's matcher applies it to the recorded graph, and at each site that
        it rewrites there, the replacement gives the site's results on sample values.

        Returns:
            An `fxlab.Pattern`, named after this one with `_repaired`, and a number if that is taken. Pass it to
            `lab.add`, call its `register`, or paste its `code`. Its `note` says what it costs.

        Raises:
            FxlabError: If no such pattern keeps the results, if the cause is none that a pattern can remove, or if
                this miss was loaded from a file. The message says which.

        Example:
            >>> mine = fxlab.Pattern(lambda x: (x / 4).sigmoid(), lambda x: 1 / (1 + (x / -4).exp()), [torch.ones(2)])
            >>> lab = fxlab.explore(lambda x: (x * 0.25).sigmoid(), torch.randn(8), patterns=[mine.renamed("soft")])
            >>> lab.add(lab.explain("soft").misses[0].repair())
            >>> lab.trace.rewrite_counts()
            Counter({'soft_repaired': 1})
        """
        if repairer := vars(self).get(_REPAIRER):
            return repairer()
        if not self.node:
            raise UsageError(f"{self.pattern} has no site to repair: {self.differences[0].text}.")
        raise UsageError(
            "This miss was loaded or copied, and has no graph to prove a repair on. "
            "Record the model again, and call repair() on a miss of that trace."
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in (_REPAIRER, _MAY_REPAIR)}

    def __str__(self) -> str:
        lines, given = [f"{self.headline}:"], {""}
        # With many differences, each keeps to one line, so that the miss fits a screen.
        gap = "\n    " if 2 * len(self.differences) + 3 <= _SCREEN_LINES else ". "
        for difference in self.differences:
            where = f" ({difference.where})" if difference.where not in ("", self.where) else ""
            advice = f"{gap}{difference.advice}" if difference.advice not in given else ""
            lines.append(f"  - {difference.cause}: {difference.text}{where}{advice}")
            given.add(difference.advice)
        if self.proof:
            lines.append(f"  {self.verdict}: {self.proof}")
        return "\n".join(lines)

    __repr__ = __str__


def set_repairer(miss: Miss, repairer: Callable[[], object], *, may_succeed: bool) -> None:
    """Give a live miss what `repair` calls. It is no field, so the miss compares, saves and pickles as plain data."""
    vars(miss).update({_REPAIRER: repairer, _MAY_REPAIR: may_succeed})


def may_repair(miss: Miss) -> bool:
    """False if `repair` is sure to refuse. Only running it tells whether a sound repair exists."""
    return bool(vars(miss).get(_MAY_REPAIR))


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns: why a pattern, or a family of patterns, did not match.

    Attributes:
        pattern: The name that was asked about, or "" for all patterns.
        misses: The places where it nearly matched, nearest first.
        rewrote: How many sites it did rewrite.
        warnings: Rewrites that may be wrong, as the matcher ignored a keyword or a literal, or the pattern lost a call.
        found: How many sites it found in a search that rewrites nothing, such as a `SubgraphMatcher`'s.
        note: What there is to say where no pattern was tried, such as that fxlab cannot see into a pass.

    Example:
        >>> def model(x, y):
        ...     gate = torch.nn.functional.silu(x)
        ...     return gate * y, gate.mean()
        >>> explanation = fxlab.explore(model, (torch.ones(4), torch.ones(4))).explain("silu_mul")
        >>> explanation.misses[0].cause
        'extra_user'
    """

    pattern: str
    misses: tuple[Miss, ...] = ()
    rewrote: int = 0
    warnings: tuple[str, ...] = ()
    found: int = 0
    note: str = ""

    @property
    def summary(self) -> str:
        """How often the pattern rewrote, in one line. It is empty if there are only misses to tell of."""
        subject, count = self.pattern or "The patterns", self.rewrote or self.found
        sites = f"{count} site{'s' if count > 1 else ''}"
        if self.note:
            return self.note
        if self.rewrote:
            return f"{subject} rewrote {sites}{'' if self.misses else ', and came near no other'}."
        if self.found:
            return f"{subject} found {sites}."
        if self.misses:
            return ""
        return f"{self.pattern} came near no site." if self.pattern else "No pattern came close to matching."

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

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        if not self.misses or not self.misses[0].site_nodes:
            return {"text/plain": str(self)}
        from fxlab.viewer.still import explanation_svg

        return {"text/plain": str(self), "image/svg+xml": explanation_svg(self)}
