"""Writes payloads.d.ts: the TypedDicts that the kernel and the browser exchange, as TypeScript, for `make lint`."""

import json
import types
import typing
from collections.abc import Mapping
from pathlib import Path

from fxlab.viewer import folding, outline, payloads
from fxlab.viewer.tabs import code, graph, kernels, timing, why

PLAIN = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null", object: "unknown"}


def typescript(kind):
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return " | ".join(map(json.dumps, args))
    if origin in (types.UnionType, typing.Union):
        return " | ".join(map(typescript, args))
    if origin in (dict, Mapping):
        return f"Record<string, {typescript(args[1])}>"
    if origin is list or (origin is tuple and args[-1] is ...):
        return f"({typescript(args[0])})[]"
    if origin is tuple:
        return f"[{', '.join(map(typescript, args))}]"
    return kind.__name__ if typing.is_typeddict(kind) or kind is payloads.AddressJson else PLAIN[kind]


def interface(name, kind, mark):
    fields = (f"{field}{mark}: {typescript(hint)}" for field, hint in typing.get_type_hints(kind).items())
    return f"interface {name} {{ {'; '.join(fields)} }}"


def declarations():
    yield f"type View = {typescript(payloads.View)};"
    yield f"type SearchEntry = {typescript(outline.SearchEntry)};"
    yield interface("AddressJson", payloads.Address, "?")
    for module in (payloads, outline, folding, code, graph, kernels, timing, why):
        for kind in vars(module).values():
            if typing.is_typeddict(kind) and kind.__module__ == module.__name__:
                yield interface(kind.__name__, kind, "" if kind.__total__ else "?")


if __name__ == "__main__":
    Path(__file__).with_name("payloads.d.ts").write_text("\n".join(["declare namespace py {", *declarations(), "}\n"]))
