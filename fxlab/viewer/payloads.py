"""What the kernel and the browser send each other. The outline and each tab's content are typed in their own files.

`make lint` checks the JavaScript against these types.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Literal, NewType, Required, TypedDict, get_args

from fxlab.errors import UsageError
from fxlab.trace.records import SwitchKind

View = Literal["change", "whole", "kernels", "code", "generated", "backend", "why", "timing", "summary"]
Pick = tuple[int, str]  # a node to select: the index of its pane (-1 for the last), and its name
AddressJson = NewType("AddressJson", dict[str, str | int])  # an `Address` without the fields that have their default


@dataclass(frozen=True)
class Address:
    """The name of a view. The offline page keeps it in the URL's hash."""

    view: View
    step: str = ""  # the id of a `Row`
    number: int = 0  # of the step's change, or of the pattern's miss
    site: int = 0
    scope: str = ""  # the module that is open
    page: int = 0
    shading: str = ""  # by default the most urgent one that the graph has
    pattern: str = ""  # the one to explain, or that of the change: a switch can give the change another number

    def to_json(self) -> AddressJson:
        return AddressJson({name: value for name, value in vars(self).items() if value})

    def link(self, text: str, picks: Iterable[Pick] = ()) -> Link:
        return Link(text=text, address=self.to_json(), picks=list(picks))

    @classmethod
    def from_json(cls, data: AddressJson) -> Address:
        types = {field.name: int if field.default == 0 else str for field in fields(cls)}
        fits = all(name in types and isinstance(value, types[name]) for name, value in data.items())
        if not fits or data.get("view") not in get_args(View):
            raise UsageError(f"There is no view at {data}. Choose a step on the left.")
        return cls(**data)  # type: ignore[arg-type]  # which were checked above


class Request(TypedDict, total=False):
    action: Required[
        Literal["show", "index", "stop", "dismiss", "ping", "switch", "target", "generate", "reproducer"]
        | Literal["repair", "make_pattern", "force_fusion", "opened", "closed", "unloaded"]
        | Literal["benchmark", "ablate", "verify", "profile", "kernels"]
    ]
    id: int  # rises with each request, and comes back in `shown` or `done`
    view: str  # which of the places that show the widget
    address: AddressJson
    kind: SwitchKind
    name: str
    on: bool
    against: list[str]
    baseline: str
    nodes: list[str]
    kernels: list[str]


class Link(TypedDict):
    text: str
    address: AddressJson
    picks: list[Pick]  # the first gets its details shown


class NodeDetails(TypedDict):
    call: str
    facts: str
    source: str
    source_text: str
    story: list[Link]


class Pane(TypedDict):
    title: str  # empty for the graph as the chosen step leaves it
    body: str  # SVG
    width: int
    height: int
    boxes: list[tuple[str, ...]]  # the nodes of each box in `body`
    opens: list[str | None]  # the scope that each box opens
    nodes: dict[str, NodeDetails]


class Written(TypedDict):
    """A pattern that the workbench wrote. The user has no other hold on it than its code."""

    name: str
    code: str


class Scene(TypedDict):
    address: AddressJson
    content: Mapping[str, object]
    message: str  # why there is nothing to see
    panes: list[Pane]
    pairs: list[tuple[str, str]] | None  # which nodes of two panes belong together, where their names do not say


class LabRow(TypedDict):
    target: str
    targets: tuple[str, ...]  # those to choose from, and none where the lab explores another backend
    takes_patterns: bool
    device: str


class Status(TypedDict, total=False):
    busy: str
    stoppable: bool
    error: str
    notice: str


def file_and_line(source: str) -> str:
    """Empty for code that fxlab wrote, which is in no file."""
    return "" if source.startswith("<written") else source.rpartition("/")[2]
