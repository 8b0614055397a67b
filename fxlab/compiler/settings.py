"""One configuration of fxlab's pipeline, checked once and never changed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from fxlab.errors import UsageError, WrongTypeError, unknown_name
from fxlab.graph._torch import config, matcher
from fxlab.patterns.from_nodes import WrittenPattern
from fxlab.patterns.fusion import Rule
from fxlab.patterns.library import LIBRARY
from fxlab.patterns.passes.base import Pass
from fxlab.patterns.passes.clean_up import clean_up
from fxlab.patterns.passes.pipeline import Pipeline
from fxlab.patterns.tracing import Decompositions, DecompositionsArgument, decomposition_table
from fxlab.patterns.user import Pattern, resolve
from fxlab.targets.base import Target
from fxlab.targets.choice import resolve_target
from fxlab.trace.records import Switch, SwitchKind

OnePattern = str | Pattern | matcher.PatternMatcherPass | Rule
Patterns = OnePattern | Iterable[OnePattern]

_EVENTS = ("before_pass", "after_pass", "pass_failed")


@dataclass(frozen=True, eq=False)
class Settings:
    rules: tuple[Rule, ...]
    pipeline: Pipeline
    target: Target
    decompositions: Decompositions
    off: frozenset[tuple[SwitchKind, str]] = frozenset()
    cuda_graphs: bool = False
    observers: tuple[object, ...] = ()
    inductor: config.InductorConfig = field(default_factory=config.InductorConfig)
    in_hooks: bool = False  # whether Inductor's hooks run the rules, and not fxlab's pipeline

    @classmethod
    def of(
        cls,
        patterns: Patterns | None = None,
        pipeline: Pipeline | None = None,
        target: str | Target = "aten",
        freeze: bool = False,
        cuda_graphs: bool = False,
        decompositions: DecompositionsArgument = None,
        observers: Iterable[object] = (),
    ) -> Settings:
        require_flags(freeze=freeze, cuda_graphs=cuda_graphs)
        pipeline = Pipeline.default() if pipeline is None else pipeline
        if not isinstance(pipeline, Pipeline):
            raise WrongTypeError(f"pipeline is a {type(pipeline).__name__}. Pass a Pipeline: Pipeline([my_pass]).")
        if freeze and "freeze" not in pipeline.names:
            raise UsageError("freeze=True needs the freeze pass, which this pipeline lacks. Put it back.")
        observers = tuple(observers) if isinstance(observers, Iterable) else (observers,)
        for observer in observers:
            if not any(hasattr(observer, event) for event in _EVENTS):
                raise WrongTypeError(f"An observer needs one of {', '.join(_EVENTS)}; {observer!r} has none.")
        if cuda_graphs and not torch.cuda.is_available():
            raise UsageError("cuda_graphs=True needs a CUDA GPU, and torch sees none. Leave cuda_graphs out.")
        off = frozenset[tuple[SwitchKind, str]](() if freeze else [("pass", "freeze")])
        table = decomposition_table(decompositions)
        return cls((), pipeline, resolve_target(target), table, off, cuda_graphs, observers).adding(resolve(patterns))

    def adding(self, patterns: Iterable[Rule | Pattern], first: bool = False) -> Settings:
        """With these patterns, switched on. One that the user has given a name in use takes that one's place."""
        new = {rule.name: rule for rule in map(self._rule_of, patterns)}
        off = self.off - {("pattern", name) for name in new}
        first = first and not self.in_hooks  # there the order is that in which their code would be pasted
        kept = [new.pop(rule.name, rule) for rule in self.rules]
        return replace(self, rules=(*new.values(), *kept) if first else (*kept, *new.values()), off=off)

    def _rule_of(self, pattern: Rule | Pattern) -> Rule:
        if isinstance(pattern, WrittenPattern):
            pattern = pattern.apart_from(self.rules)
        if isinstance(pattern, Pattern):
            return pattern.rule(None if self.in_hooks else self.decompositions, clean_up)
        if self.in_hooks and pattern in LIBRARY:
            remedy = "Explore with target='inductor', or see Backend.inductor_pass"
            raise UsageError(f"{pattern.name} looks for ops that Inductor has split before its hooks run. {remedy}.")
        if not self.in_hooks and any(isinstance(entry, matcher.LoweringPatternEntry) for entry in pattern.entries):
            raise UsageError(f"{pattern.name} lowers to Inductor's IR. Explore it with backend='inductor'.")
        return pattern

    def switched(self, kind: SwitchKind, name: str, on: bool) -> Settings:
        return replace(self, off=self.off - {(kind, name)} if on else self.off | {(kind, name)})

    def without(self, names: object) -> Settings:
        """With these passes or patterns off. A name that both have means the pass."""
        settings, kinds = self, {switch.name: switch.kind for switch in reversed(self.switches)}
        for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
            if not isinstance(name, str) or name not in kinds:
                raise unknown_name("pass or pattern", name, kinds)
            settings = settings.switched(kinds[name], name, False)
        return settings

    @cached_property
    def for_another_compiler(self) -> Settings:
        """The same rewrites, without a target's own passes, and with memory left for that compiler to plan."""
        return replace(self, target=resolve_target("aten"), cuda_graphs=False).switched("pass", "reinplace", False)

    @cached_property
    def as_captured(self) -> Settings:
        """With no pass at all, and run op by op."""
        return Settings((), Pipeline(), resolve_target("aten"), self.decompositions)

    def names_off(self, kind: SwitchKind) -> frozenset[str]:
        return frozenset(name for its_kind, name in self.off if its_kind == kind)

    @cached_property
    def passes(self) -> tuple[Pass, ...]:
        return tuple(self.target.adapt(self.pipeline))

    def runs(self, name: str) -> bool:
        found = next((item for item in self.passes if item.name == name), None)
        return bool(found and ("pass", name) not in self.off and (not found.needs or self.runs(found.needs)))

    @cached_property
    def before_autograd(self) -> Settings:
        """With only the passes that keep a graph differentiable."""
        pipeline = Pipeline(item for item in self.pipeline if item.before_autograd)
        return replace(self, pipeline=pipeline, target=resolve_target("aten"), cuda_graphs=False)

    @cached_property
    def freezes(self) -> bool:
        return self.runs("freeze")

    @cached_property
    def switches(self) -> tuple[Switch, ...]:
        passes = [Switch("pass", p.name, ("pass", p.name) not in self.off, p.source, p.doc) for p in self.passes]
        patterns = [rule.identity.switch(("pattern", rule.name) not in self.off) for rule in self.rules]
        return (*passes, *patterns)

    @property
    def added(self) -> tuple[str, ...]:
        """The user's own patterns that are on."""
        return tuple(rule.name for rule in self.rules if rule not in LIBRARY and ("pattern", rule.name) not in self.off)

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal for settings that give the same program."""
        return (self.rules, self.pipeline, self.off, self.build_key)

    @cached_property
    def build_key(self) -> tuple[object, ...]:
        """Equal for settings that build the same program from the same graph."""
        return (self.target, self.cuda_graphs, self.follows_inductor and self.inductor)

    @property
    def follows_inductor(self) -> bool:
        return self.in_hooks or self.target.name == "inductor"


def require_flags(**flags: object) -> None:
    for name, value in flags.items():
        if value not in (True, False):
            raise WrongTypeError(f"{name} is True or False, not {value!r}.")
