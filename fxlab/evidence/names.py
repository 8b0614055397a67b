"""The names of anyone's patterns, and the selectors that pick patterns and passes out."""

import fnmatch
import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass

from fxlab._torch.matcher import function_behind
from fxlab.trace.paths import relative_path

_SAYS_NOTHING = frozenset({"fn", "_", "pattern", "handler", "<lambda>"})
_SEARCH_NAMES = frozenset({"pattern", "_pattern", "<lambda>"})


@dataclass(frozen=True)
class Identity:
    """`name` holds no line number, so it compares across versions. Each of `aliases` selects the pattern too."""

    name: str
    source: str = ""
    doc: str = ""
    aliases: frozenset[str] = frozenset()

    @property
    def is_torchs(self) -> bool:
        return self.source.startswith("torch/")

    @property
    def is_users(self) -> bool:
        return not self.source.startswith(("torch/", "fxlab/patterns/"))


def source_of(function: object) -> str:
    code = getattr(function_behind(function), "__code__", None)
    return f"{relative_path(code.co_filename)}:{code.co_firstlineno}" if code else ""


def name_of(function: object) -> str:
    function = function_behind(function)
    return str(getattr(function, "__name__", type(function).__name__))


def _enclosing_name(function: object) -> str:
    """The class whose method defines a function, or else the function that does."""
    scopes = str(getattr(function, "__qualname__", "")).split(".<locals>.")
    classes = [scope.rpartition(".")[0].rpartition(".")[2] for scope in reversed(scopes[-2:])]
    around = [scope.rpartition(".")[2] for scope in reversed(scopes[:-1])]
    return next((name for name in (*classes, *around) if name and not name.startswith("<")), "")


def identity_of_function(function: object, name: str | None = None) -> Identity:
    function = function_behind(function)
    bare = name_of(function)
    module = getattr(function, "__module__", None) or ""
    qualified = getattr(function, "__qualname__", bare).replace(".<locals>", "")
    if name is None and module.startswith("torch."):
        # About a hundred of Inductor's handlers are called `fn`; the function around them tells them apart.
        name = qualified if bare in _SAYS_NOTHING else bare
    elif name is None:
        name = (bare in _SEARCH_NAMES and _enclosing_name(function)) or bare
    places = ("", f"{module}.", f"{module.rpartition('.')[2]}.")
    aliases = frozenset(place + form for place in places for form in (bare, qualified, name))
    return Identity(name, source_of(function), inspect.cleandoc(function.__doc__ or ""), aliases)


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
        if wanted_stage in ("", stage.replace("_", "-")) and (
            wanted in names or (is_glob(wanted) and any(fnmatch.fnmatchcase(name, wanted) for name in names))
        ):
            return True
    return False


def is_glob(selector: str) -> bool:
    return any(character in selector for character in "*?[")
