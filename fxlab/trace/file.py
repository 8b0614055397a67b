"""The trace file: a header line, then gzip-compressed JSON. See docs/trace-format.md."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fxlab.errors import MissingFileError, PathError, TraceFileError, brief
from fxlab.plumbing.files import PathLike, as_path, write_atomically
from fxlab.trace.codec import RecordDecoder, RecordEncoder
from fxlab.trace.migrations import FORMAT, migrate
from fxlab.trace.records import Node

MAX_BYTES = 128 * 2**20  # of JSON; an 80-layer model takes about a tenth of this
# Roughly what Python spends on the JSON value that each of these characters begins.
_BYTES_PER_CHARACTER = {b"[": 64, b"{": 200, b'"': 28, b",": 36}
_MEMORY_ALWAYS_ALLOWED, _MEMORY_PER_FILE_BYTE = 256 * 2**20, 4000  # real traces need under a tenth of the latter


def write(path: PathLike, parts: Mapping[str, object]) -> Path:
    encoder = RecordEncoder()
    body = {name: encoder.encode(part) for name, part in parts.items()}
    tables = {"snapshots": encoder.snapshots, "node_fields": Node._fields, "nodes": list(encoder.nodes)}
    text = json.dumps(body | tables, separators=(",", ":"))
    if len(text) > MAX_BYTES:
        raise TraceFileError(f"This trace is over the limit of {MAX_BYTES >> 20} MiB. Record fewer compiles at a time.")
    return write_atomically(path, b"fxtrace %d\n" % FORMAT + gzip.compress(text.encode(), compresslevel=6, mtime=0))


def read(path: PathLike, types: Mapping[str, object]) -> dict[str, Any]:
    """The parts that `types` names, each checked against its type."""
    path = as_path(path)
    version, text = _unpack(path)
    try:
        body = migrate(json.loads(text), version)
        decoder = RecordDecoder(body["node_fields"], body["nodes"], body["snapshots"])
        return {name: decoder.decode(kind, body[name]) for name, kind in types.items()}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise TraceFileError(f"{path} is truncated or damaged ({brief(error)}). Save it again.") from None


def is_trace(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8) == b"fxtrace "


def _unpack(path: Path) -> tuple[int, bytes]:
    try:
        with path.open("rb") as file:
            version = _version(path, file.readline(32))
            packed = file.read(MAX_BYTES)
        text = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise MissingFileError(f"{path} does not exist. Check the path.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TraceFileError(f"{path} is truncated or damaged ({error}). Copy it again, in binary mode.") from None
    except OSError as error:
        raise PathError(f"Cannot read {path}: {error.strerror}. Name a trace file.") from None
    if len(text) > MAX_BYTES:
        raise TraceFileError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 20} MiB. Record a smaller run.")
    memory = sum(cost * text.count(character) for character, cost in _BYTES_PER_CHARACTER.items())
    if memory > max(_MEMORY_ALWAYS_ALLOWED, _MEMORY_PER_FILE_BYTE * len(packed)):
        raise TraceFileError(f"{path} is damaged: no trace of its size holds so many values. Save it again.")
    return version, text


def _version(path: Path, line: bytes) -> int:
    header = re.fullmatch(rb"fxtrace ([1-9]\d*)\r?\n", line)
    if header is None:
        raise TraceFileError(f"{path} is not an fxlab trace. Make one with trace.save() or `fxlab record`.")
    if (version := int(header[1])) > FORMAT:
        raise TraceFileError(
            f"{path} has format {version}, newer than this fxlab reads (up to {FORMAT}). Upgrade fxlab."
        )
    return version
