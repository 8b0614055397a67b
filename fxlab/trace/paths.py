"""File paths as a trace holds them: relative, so that they say nothing about the machine."""

import functools
import itertools
import os
import re
from pathlib import Path


def relative_path(file: str) -> str:
    try:
        folder = os.getcwd()
    except OSError:  # it was deleted
        folder = os.sep
    return _relative_to(file, folder, os.path.expanduser("~"))


@functools.lru_cache(maxsize=4096)
def _relative_to(file: str, folder: str, home: str) -> str:
    path = Path(file)
    if path.parent.name.startswith("ipykernel_"):
        return "<cell>"
    if not path.is_absolute():
        return path.name if ".." in path.parts else path.as_posix()
    if installed := re.search(r"(?:site|dist)-packages/(.+)", path.as_posix()):
        return installed[1]
    for base in (Path(__file__).parents[2], Path(folder)):
        # From a folder above the home folder, a relative path would still name the user.
        if path.is_relative_to(base) and base not in Path(home).parents and base != base.parent:
            return path.relative_to(base).as_posix()
    # A package that is installed from a checkout, or with `pip --target`, keeps its own folders.
    packages = list(itertools.takewhile(lambda parent: _is_package(parent, home), path.parents))
    return path.relative_to(packages[-1].parent).as_posix() if packages else path.name


def _is_package(folder: Path, home: str) -> bool:
    return not Path(home).is_relative_to(folder) and os.path.isfile(folder / "__init__.py")


def without_paths(text: str) -> str:
    """Free text, such as an error message, with its absolute paths made relative."""
    if "/" not in text and "\\" not in text:
        return text
    home = os.path.expanduser("~")
    text = text.replace(home + os.sep, "~" + os.sep) if len(home) > 1 else text
    return re.sub(r"(?<![\w~<])/(?:[\w.\-]+/)+[\w.\-]+", lambda found: relative_path(found[0]), text)
