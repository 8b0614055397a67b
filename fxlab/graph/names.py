"""How patterns and passes are known: their names, selecting them by name, and what fxlab notes on a matcher's entry.

An entry is one variant of a pattern, with its guard and its handler. Entries are unhashable, and get copied into
other people's passes, so the record travels on the entry itself. Only this file knows where.
"""

import contextlib
import fnmatch
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from fxlab.graph._torch.matcher import Match, PatternEntry, function_behind, replacement_parts, unwrapped
from fxlab.trace.explanation import Cause
from fxlab.trace.paths import relative_path
from fxlab.trace.records import Switch

_SAYS_NOTHING = frozenset({"fn", "_", "pattern", "handler", "<lambda>"})
_SEARCH_NAMES = frozenset({"pattern", "_pattern", "<lambda>"})
_RUN_METHODS = frozenset({"__call__", "apply", "call", "forward", "run", "transform"})
_SLOT = "fxlab"


@dataclass(frozen=True)
class Identity:
    """How a pattern or a pass is known. `name` holds no line number, so it compares across versions."""

    name: str
    source: str = ""
    doc: str = ""
    aliases: frozenset[str] = frozenset()  # each of these selects it too

    def switch(self, on: bool) -> Switch:
        return Switch("pattern", self.name, on, self.source, self.doc)

    @property
    def is_torchs(self) -> bool:
        return self.source.startswith("torch/")

    @property
    def is_users(self) -> bool:
        return not self.source.startswith(("torch/", "fxlab/patterns/"))


def source_of(function: object) -> str:
    code = getattr(function_behind(function), "__code__", None)
    return f"{relative_path(code.co_filename)}:{code.co_firstlineno}" if code else ""


def signature_of(function: Callable[..., object]) -> inspect.Signature | None:
    """None for a function that is written in C and does not say."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def name_of(function: object) -> str:
    function = function_behind(function)
    return str(getattr(function, "__name__", type(function).__name__))


def _enclosing_name(function: object) -> str:
    """The class whose method defines a function, or else the function that does."""
    scopes = str(getattr(function, "__qualname__", "")).split(".<locals>.")
    classes = [scope.rpartition(".")[0].rpartition(".")[2] for scope in reversed(scopes[-2:])]
    around = [scope.rpartition(".")[2] for scope in reversed(scopes[:-1])]
    return next((name for name in (*classes, *around) if name and not name.startswith("<")), "")


def _objects_behind(function: object) -> Iterator[object]:
    """What a method is bound to, or what a closure holds: the `self` of the method that made it is among these."""
    function = unwrapped(function)
    if inspect.ismethod(function):
        yield function.__self__
    elif inspect.isfunction(function):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name in ("self", "cls"):
                with contextlib.suppress(ValueError):  # an empty cell
                    yield cell.cell_contents


def _class_of(owner: object) -> type:
    return owner if isinstance(owner, type) else type(owner)


def _subclass_name(base: str, functions: Iterable[object]) -> str:
    """Several fusions may inherit one method from `base`. Its `self` tells them apart."""
    classes = (_class_of(owner) for function in functions for owner in _objects_behind(function))
    return next((cls.__name__ for cls in classes if base in (parent.__name__ for parent in cls.__mro__)), base)


def identity_of_function(given: object, name: str | None = None, siblings: Iterable[object] = ()) -> Identity:
    """`siblings`, such as a search function's replacement and guard, may reveal the subclass that made it."""
    function = function_behind(given)
    bare, around = name_of(function), ""
    module = getattr(function, "__module__", None) or ""
    qualified = getattr(function, "__qualname__", bare).replace(".<locals>", "")
    if name is None and module.startswith("torch."):
        # About a hundred of Inductor's handlers are called `fn`; the function around them tells them apart.
        name = qualified if bare in _SAYS_NOTHING else bare
    elif name is None and bare in _SEARCH_NAMES and (around := _enclosing_name(function)):
        name = _subclass_name(around, (given, *siblings))
    name = name or bare
    places = ("", f"{module}.", f"{module.rpartition('.')[2]}.")
    aliases = frozenset(place + form for place in places for form in (bare, qualified, name, around or name))
    return Identity(name, source_of(function), inspect.cleandoc(function.__doc__ or ""), aliases)


def identity_of_pass(a_pass: object) -> Identity:
    """A method also answers to its object's class, and takes that name if its own is one such as `run`."""
    method = unwrapped(a_pass)
    if not inspect.ismethod(method):
        return identity_of_function(a_pass)
    owner, bare = _class_of(method.__self__).__name__, name_of(method)
    identity = identity_of_function(method, owner if bare in _RUN_METHODS else None)
    return replace(identity, aliases=identity.aliases | {owner, f"{owner}.{bare}"})


@functools.lru_cache(maxsize=256)
def _readings(selector: str) -> list[tuple[str, str]]:
    """The ways to read a selector as a stage and a name."""
    readings = [("", selector)]
    for separator in ":/.":
        stage, found, name = selector.partition(separator)
        if found:
            readings.append((stage.replace("_", "-").removesuffix("-passes").removesuffix("-graph"), name))
    return readings


def selects(selector: str, names: Iterable[str], stage: str) -> bool:
    """Whether `selector` (a name or a glob, perhaps after `stage:`) picks out something with one of these names."""
    for wanted_stage, wanted in _readings(selector):
        is_glob = any(character in wanted for character in "*?[")
        is_named = wanted in names or (is_glob and any(fnmatch.fnmatchcase(name, wanted) for name in names))
        if is_named and wanted_stage in ("", stage.replace("_", "-")):
            return True
    return False


@dataclass(frozen=True)
class EntryInfo:
    """The defaults describe an entry that somebody else made."""

    identity: Identity | None = None
    checks_keywords: bool = False  # its guard refuses keywords that the pattern lacks
    is_anchor: bool = False  # it only finds a place for the guard to look from, so a near match means nothing
    essential: Collection[object] = ()  # a place with none of these ops is no near miss
    users_guard: Callable[..., object] | None = None  # the function that the entry's guard wraps
    copy_of: PatternEntry | None = None  # set on the copies through which a recorder watches


class Refusal(NamedTuple):
    """A guard's own account of why it said no. With an empty `text`, the place is no site of the pattern at all."""

    cause: Cause
    text: str
    advice: str = ""
    node: str = ""


class Verdict(NamedTuple):
    """A guard may return only True or False. This is the rest: why not, or the edit for the handler to make."""

    refusal: Refusal | None = None
    edit: Callable[[], None] | None = None


def info_of(entry: PatternEntry) -> EntryInfo:
    return vars(entry).get(_SLOT) or EntryInfo()


def set_info(entry: PatternEntry, info: EntryInfo) -> None:
    vars(entry)[_SLOT] = info


def verdict_of(match: Match) -> Verdict:
    return vars(match).get(_SLOT) or Verdict()


def set_verdict(match: Match, verdict: Verdict) -> None:
    vars(match)[_SLOT] = verdict


def original(entry: PatternEntry) -> PatternEntry:
    """The entry that a recorder's copy stands for, or else the entry itself."""
    return info_of(entry).copy_of or entry


def identify(entry: PatternEntry) -> Identity:
    entry = original(entry)
    if identity := info_of(entry).identity:
        return identity
    parts = replacement_parts(entry)
    if not parts:
        return identity_of_function(getattr(entry, "handler", type(entry)))
    given = getattr(entry, "pattern_name", None)
    # Inductor names each dtype and mode of a precompiled pattern apart, and only in some versions.
    name = None if parts.get("search_fn_pattern") else given
    siblings = parts.get("replace_fn"), parts.get("extra_check")
    identity = identity_of_function(parts["search_fn"], name, siblings)
    return replace(identity, aliases=identity.aliases | {given or identity.name})
