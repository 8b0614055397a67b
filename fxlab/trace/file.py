"""The trace file: a header line, then gzip-compressed JSON. See docs/trace-format.md."""

import dataclasses
import functools
import gzip
import io
import json
import os
import re
import types
import typing
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fxlab.errors import MissingFileError, PathError, TraceFileError, UsageError, brief
from fxlab.files import TRACE, PathLike, as_path
from fxlab.trace.collector import collector_paused
from fxlab.trace.records import Node, Snapshot, Step

MAX_BYTES = 128 * 2**20  # of JSON; an 80-layer model takes about a tenth of this
# Roughly what Python spends on the JSON value that each of these characters begins.
_BYTES_PER_CHARACTER = {b"[": 120, b"{": 400, b'"': 28, b",": 44, b":": 40}
_MEMORY_VARIABLE, _MEMORY_MB = "FXLAB_TRACE_MEMORY_MB", 800
Body = dict[str, Any]  # the JSON object
_hints = functools.cache(typing.get_type_hints)


def write(path: PathLike, parts: Mapping[str, object]) -> Path:
    text = json.dumps(_encoded(parts), separators=(",", ":"))
    if len(text) > MAX_BYTES:
        raise TraceFileError(f"This trace is over the limit of {MAX_BYTES >> 20} MiB. Record fewer compiles at a time.")
    return TRACE.write(path, b"fxtrace %d\n" % FORMAT + gzip.compress(text.encode(), compresslevel=6, mtime=0))


def read(path: PathLike, kinds: Mapping[str, object]) -> Body:
    """The parts that `kinds` names, each checked against its type."""
    path = as_path(path)
    version, text = _unpack(path)
    try:
        with collector_paused():
            body = _migrated(json.loads(text), version)
            if len(body["snapshots"]) > 2 * len(body["steps"]):
                raise ValueError("it has graphs that belong to no step")
            decoder = _Decoder(body["node_fields"], body["nodes"], body["snapshots"])
            parts = {name: decoder.decode(kind, body[name]) for name, kind in kinds.items()}
        _require_whole(decoder.snapshots, parts["steps"], body)
        return parts
    except MemoryError:
        raise TraceFileError(f"{path} does not fit in this process's memory. Free some, or save it again.") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise TraceFileError(f"{path} is truncated or damaged ({brief(error)}). Save it again.") from None


def _is_odd(graph: Snapshot) -> bool:
    names = [node.name for node in graph.nodes]
    return not names or len(set(names)) < len(names) or any(node.name in node.inputs for node in graph.nodes)


def _require_whole(graphs: list[Snapshot], steps: Sequence[Step], body: Mapping[str, object]) -> None:
    """A faulty pass can leave any graph behind, so the file lists those that were saved as odd ones."""
    listed, failed = body.get("odd_snapshots"), {id(step.after) for step in steps if step.error}
    vouched = set(listed) if isinstance(listed, list) else {i for i, graph in enumerate(graphs) if id(graph) in failed}
    for graph in (graph for index, graph in enumerate(graphs) if index not in vouched):
        if not graph.nodes:
            raise ValueError("a graph has no nodes")
        if len(set(map(id, graph.nodes))) < len(graph.nodes):
            raise ValueError("a graph holds a node twice")
        for node in graph.nodes:
            # Earlier releases wrote no list. There, a node that did read itself also names itself in its arguments.
            if node.name in node.inputs and (listed is not None or node.name not in re.findall(r"\w+", node.args)):
                raise ValueError(f"the node {node.name[:40]} reads itself")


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
    # An emoji makes Python store each character of its string in four bytes.
    memory = len(text) * (6 if b"\\ud" in text or b"\\uD" in text or not text.isascii() else 3)
    memory += sum(cost * text.count(character) for character, cost in _BYTES_PER_CHARACTER.items())
    allowed = os.environ.get(_MEMORY_VARIABLE, str(_MEMORY_MB))
    if not allowed.isdecimal():
        raise UsageError(f"{_MEMORY_VARIABLE} is {allowed!r}. Set it to a number of megabytes.")
    if memory >> 20 > int(allowed):
        raise TraceFileError(
            f"{path} is damaged, or very large: opening it may take {memory >> 20} MB. If you trust it, set "
            f"{_MEMORY_VARIABLE} to that or more."
        )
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


def _encoded(parts: Mapping[str, object]) -> Body:
    """Records to JSON values. Nodes and snapshots are stored once each, and referred to by their index."""
    nodes: dict[Node, int] = {}
    snapshots: list[list[int]] = []
    index_by_id: dict[int, int] = {}
    odd = []

    def encode(value: object) -> object:
        if isinstance(value, Node):
            return nodes.setdefault(value, len(nodes))
        if isinstance(value, Snapshot):
            if id(value) not in index_by_id:
                index_by_id[id(value)] = len(snapshots)
                if _is_odd(value):
                    odd.append(len(snapshots))
                snapshots.append([nodes.setdefault(node, len(nodes)) for node in value.nodes])
            return index_by_id[id(value)]
        if dataclasses.is_dataclass(value):
            return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return [encode(item) for item in value] if isinstance(value, tuple | list) else value

    body = {name: encode(part) for name, part in parts.items()}
    return body | {"snapshots": snapshots, "odd_snapshots": odd, "node_fields": Node._fields, "nodes": list(nodes)}


class _Decoder:
    """JSON values to records, by their annotations. What has another form raises ValueError or TypeError."""

    def __init__(self, node_fields: object, nodes: object, snapshots: object) -> None:
        names = _list(node_fields)
        kinds = types.GenericAlias(tuple, tuple(_hints(Node)[name] for name in names))
        self._nodes = [Node(**dict(zip(names, self.decode(kinds, row), strict=True))) for row in _list(nodes)]
        self.snapshots = [self._snapshot(_list(row)) for row in _list(snapshots)]

    def _snapshot(self, row: list[int]) -> Snapshot:
        if row and (set(map(type, row)) != {int} or min(row) < 0 or max(row) >= len(self._nodes)):
            raise ValueError("a reference to a Node is out of range")
        return Snapshot(tuple(map(self._nodes.__getitem__, row)))

    def decode(self, kind: object, value: object) -> Any:
        if type(value) is kind or (kind is float and type(value) is int):
            return value
        if kind is Node or kind is Snapshot:
            table = self._nodes if kind is Node else self.snapshots
            if type(value) is not int or not 0 <= value < len(table):
                raise ValueError(f"a reference to a {kind.__name__} is out of range")
            return table[value]
        origin, options = typing.get_origin(kind), typing.get_args(kind)
        if origin is typing.Literal:
            return self.decode(str, value)
        if isinstance(kind, types.UnionType):
            return value if type(value) in options else self.decode(options[0], value)
        if origin is list or (origin is tuple and options[-1] is Ellipsis):
            return origin(self.decode(options[0], item) for item in _list(value))
        if origin is tuple:
            return tuple(self.decode(option, item) for option, item in zip(options, _list(value), strict=True))
        if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
            hints = _hints(kind)
            return kind(**{name: self.decode(hints.get(name), item) for name, item in value.items()})
        raise ValueError(f"found {type(value).__name__} in place of {getattr(kind, '__name__', 'nothing')}")


def _list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"found {type(value).__name__} in place of a list")
    return value


_NODE_FIELDS_1 = (
    *("name", "op", "target", "args", "inputs", "shape", "dtype", "module"),
    *("source", "source_text", "kind", "nbytes", "partition", "note"),
)
_NO_PASSES_1 = ("capture", "aot_autograd", "(between passes)")
_NODE_FIELDS_2 = (*_NODE_FIELDS_1, "model_name", "group", "transfer")


def _from_format_1(body: Body) -> Body:
    nodes = [_split_note(dict(zip(_NODE_FIELDS_1, row, strict=True))) for row in body["nodes"]]
    steps = [
        step | {"retraced": step["name"] == "aot_autograd", "switchable": step["name"] not in _NO_PASSES_1}
        for step in body["steps"]
    ]
    labels = dict.fromkeys(step["graph"] for step in steps)
    wholes = {label: re.sub(r" (forward|backward)( #\d+)?$", "", label) for label in labels}
    return body | {
        "node_fields": list(_NODE_FIELDS_2),
        "nodes": [[node.get(field, "") for field in _NODE_FIELDS_2] for node in nodes],
        "steps": steps,
        "graphs": [{"label": label, "part_of": "" if whole == label else whole} for label, whole in wholes.items()],
        "settings": [],
        "schedules": [],
        "note": "",
    }


def _split_note(node: Body) -> Body:
    """In format 1, `note` also held an input's name and what a collective moves."""
    if node["kind"] in ("input", "constant"):
        return node | {"model_name": node["note"], "note": ""}
    if node["kind"] == "collective" and (
        found := re.fullmatch(r"(group ([^ ,]+)[^;]*)(?:; (.*))?", node["note"], re.S)
    ):
        return node | {"transfer": found[1], "group": found[2], "note": found[3] or ""}
    return node


def _from_format_2(body: Body) -> Body:
    return body | {"unseen": []}


_MIGRATIONS = (_from_format_1, _from_format_2)
FORMAT = len(_MIGRATIONS) + 1


def _migrated(body: Body, version: int) -> Body:
    """The JSON of an older file in today's format, brought up one version at a time."""
    for migration in _MIGRATIONS[version - 1 :]:
        body = migration(body)
    for switch in body["switches"]:
        switch.pop("function_name", None)  # which files of formats 2 and 3 may hold, and nothing reads
    return body
