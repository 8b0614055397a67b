"""The trace file: a header line, then gzip-compressed JSON. See docs/trace-format.md."""

import gzip
import json
import os
import re
import uuid
import zlib
from pathlib import Path

from fxlab.errors import MissingFileError, PathError, TraceFileError, brief
from fxlab.trace.codec import Decoder, Encoder
from fxlab.trace.explanation import Explanation
from fxlab.trace.records import Measurement, Step, Switch
from fxlab.trace.trace import Trace

FORMAT = 1
MAX_BYTES = 128 * 2**20  # of JSON; an 80-layer model takes about a tenth of this

_PARTS = {
    "title": str,
    "versions": tuple[tuple[str, str], ...],
    "steps": tuple[Step, ...],
    "switches": tuple[Switch, ...],
    "measurements": tuple[Measurement, ...],
    "explanations": tuple[Explanation, ...],
}


def write_atomically(path: str | os.PathLike[str], data: bytes) -> Path:
    path = Path(path).expanduser()
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex}.tmp"
    try:
        try:
            partial.write_bytes(data)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise PathError(f"Cannot write {path}: {error.strerror}. Name a file in a folder that you can write.") from None
    return path


def save(trace: Trace, path: str | os.PathLike[str]) -> Path:
    encoder = Encoder()
    body = {name: encoder.encode(getattr(trace, name)) for name in _PARTS}
    text = json.dumps({**body, "snapshots": encoder.snapshots, "nodes": list(encoder.nodes)}, separators=(",", ":"))
    if len(text) > MAX_BYTES:
        raise TraceFileError(f"This trace is over the limit of {MAX_BYTES >> 20} MiB. Record fewer compiles at a time.")
    return write_atomically(path, b"fxtrace %d\n" % FORMAT + gzip.compress(text.encode(), compresslevel=6, mtime=0))


def load(path: str | os.PathLike[str]) -> Trace:
    """Open a file that `Trace.save` wrote. This needs neither the model nor torch."""
    path = Path(path).expanduser()
    damaged = f"{path} is truncated or damaged"
    try:
        with path.open("rb") as file:
            _check_header(path, file.readline(32))
            text = gzip.GzipFile(fileobj=file).read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise MissingFileError(f"{path} does not exist. Check the path.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TraceFileError(f"{damaged} ({error}). Copy it again, in binary mode.") from None
    except OSError as error:
        raise PathError(f"Cannot read {path}: {error.strerror}. Name a trace file.") from None
    if len(text) > MAX_BYTES:
        raise TraceFileError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 20} MiB. Record a smaller run.")
    try:
        body = json.loads(text)
        decoder = Decoder(body["nodes"], body["snapshots"])
        return Trace(**{name: decoder.decode(kind, body[name]) for name, kind in _PARTS.items()})
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise TraceFileError(f"{damaged} ({brief(error)}). Save it again.") from None


def _check_header(path: Path, line: bytes) -> None:
    header = re.fullmatch(rb"fxtrace ([1-9]\d*)\r?\n", line)
    if header is None:
        raise TraceFileError(f"{path} is not an fxlab trace. Make one with trace.save() or `fxlab record`.")
    if int(header[1]) > FORMAT:
        raise TraceFileError(
            f"{path} has format {int(header[1])}, newer than this fxlab reads (up to {FORMAT}). Upgrade fxlab."
        )
