"""Inductor's config as a value, and the hooks in it through which Inductor runs a user's passes."""

import contextvars
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from torch import fx
from torch._inductor import config, custom_graph_pass
from torch.utils._pytree import tree_leaves

JOINT_HOOK = "joint_custom_post_pass"
EARLY_HOOK, POST_GRAD_HOOK = "post_grad_custom_pre_pass", "post_grad_custom_post_pass"
GRAPH_HOOKS = ("pre_grad_custom_pass", "joint_custom_pre_pass", JOINT_HOOK, EARLY_HOOK, POST_GRAD_HOOK)

_ENTRIES = {
    name: entry
    for name, entry in config._config.items()  # type: ignore[attr-defined]
    # Recording itself switches the caches off, and reading a deprecated setting would warn.
    if not (entry.alias or "cache" in name or getattr(entry, "deprecated", False))
}


def changed_values() -> dict[str, object]:
    values = ((name, getattr(config, name)) for name, entry in _ENTRIES.items() if not entry.hide)
    return {name: value for name, value in values if value is not None and value != _ENTRIES[name].default}


def undoing_changes() -> dict[str, object]:
    return {name: _ENTRIES[name].default for name in changed_values()}


def changed_settings() -> dict[str, str]:
    """The settings that differ from Inductor's defaults now."""
    return {name: _text(value) for name, value in changed_values().items()}


def _text(value: object) -> str:
    if isinstance(value, bool | int | float | str):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_text(item)}" for key, item in value.items()) + "}"
    return str(getattr(value, "__name__", type(value).__name__))  # a repr may hold an address


@dataclass(frozen=True)
class InductorConfig:
    """The settings that differ from Inductor's defaults. Two passes of one name count as different."""

    key: tuple[object, ...] = ()
    values: Mapping[str, object] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, values: Mapping[str, object]) -> "InductorConfig":
        passes = (id(leaf) for leaf in tree_leaves(dict(values)) if callable(leaf))
        return cls((_text(dict(sorted(values.items()))), *passes), values)

    def applied(self) -> AbstractContextManager[object]:
        return config.patch(dict(self.values))


class ConfigWatch:
    """Follows Inductor's config from now on. What a `with config.patch(...)` block sets now outlasts that block."""

    def __init__(self) -> None:
        self._values = changed_values()
        # torch keeps its config in context variables, so another thread sees none of it.
        self._is_home = contextvars.ContextVar("fxlab_sees_config", default=False)
        self._is_home.set(True)
        # Each open block has a stack of what undoes it. In torch 2.13 that is a dict of the earlier values.
        variables = contextvars.copy_context().items()
        self._blocks = {v: undos for v, undos in variables if re.match(rf"{config.__name__}\.\w*ConfigPatch", v.name)}
        undos = [undo for stack in self._blocks.values() for undo in reversed(stack)]
        if hasattr(config.patch({}), "_prior") and all(isinstance(undo, dict) for undo in undos):
            self._before_patch = {name: value for undo in undos for name, value in undo.items()}
        else:  # other versions do not tell, so any setting may be a block's
            self._before_patch = undoing_changes()
        self._patched = {name: getattr(config, name) for name in self._before_patch if name in _ENTRIES}

    def now(self) -> InductorConfig:
        if self._is_home.get():
            self._values = changed_values()
            if not self._blocks or any(len(variable.get()) < len(undos) for variable, undos in self._blocks.items()):
                self._values |= {k: v for k, v in self._patched.items() if getattr(config, k) == self._before_patch[k]}
        return InductorConfig.of(self._values)


def earlier_hooks(hook: str) -> list[str]:
    """Those that see a graph of ATen ops before Inductor's passes of that stage have changed it, nearest first."""
    return {POST_GRAD_HOOK: [EARLY_HOOK, JOINT_HOOK], EARLY_HOOK: [JOINT_HOOK]}.get(hook, [])


def after_hooks(passes: Mapping[str, Callable[[fx.Graph], object]]) -> AbstractContextManager[object]:
    """Have Inductor run each pass in the hook that it is keyed by, after what the user has there."""

    def chained(own: Callable[[fx.Graph], object] | None, added: Callable[[fx.Graph], object]) -> object:
        if as_list := getattr(custom_graph_pass, "get_custom_graph_passes", None):
            return [*as_list(own), added]
        return lambda graph: [each(graph) for each in (own, added) if each]  # torch 2.11 takes no list

    return config.patch({hook: chained(getattr(config, hook), added) for hook, added in passes.items()})
