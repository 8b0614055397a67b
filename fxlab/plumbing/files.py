"""Paths as users type them, and writing a file so that a failure leaves the old one."""

import os
import shutil
import uuid
from pathlib import Path

from fxlab.errors import PathError, WrongTypeError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise WrongTypeError(f"The path is a {type(path).__name__}. Pass a string or a Path.")
    if "\0" in str(path):
        raise PathError(f"The path {str(path)!r} has a null character. Name a file without one.")
    return Path(os.path.expanduser(path))  # which, unlike Path's, leaves a name such as ~draft as it is


def write_atomically(path: PathLike, data: bytes) -> Path:
    """An existing file keeps its permissions, and a link stays a link to it."""
    path = as_path(path)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise PathError(f"Cannot write {path}: {error.strerror}. Name a file in a folder that you can write.") from None
    return path


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.write(data)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
