"""The address of a view. The browser sends it as JSON, and the offline page keeps it in the URL's hash."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal, TypedDict, cast, get_args

from fxlab.errors import UsageError

View = Literal["change", "whole", "toggled", "kernels", "code", "generated", "backend", "why", "timing", "summary"]
NO_SHADING = "none"


class AddressJson(TypedDict, total=False):
    """An `Address` without the fields that have their default."""

    view: View
    step: str
    number: int
    site: int
    scope: str
    page: int
    shading: str
    pattern: str


@dataclass(frozen=True)
class Address:
    view: View
    step: str = ""  # the id of a `Row`
    number: int = 0  # of the step's change, or of the pattern's miss
    site: int = 0
    scope: str = ""  # the module that is open
    page: int = 0
    shading: str = ""  # by default the most urgent one that the graph has
    pattern: str = ""

    def to_json(self) -> AddressJson:
        return cast(AddressJson, {name: value for name, value in vars(self).items() if value})

    @classmethod
    def from_json(cls, data: AddressJson) -> Address:
        given: Mapping[str, object] = data
        types = {field.name: int if field.default == 0 else str for field in fields(cls)}
        fits = all(name in types and isinstance(value, types[name]) for name, value in given.items())
        if not fits or given.get("view") not in get_args(View):
            raise UsageError(f"There is no view at {data}. Choose a step on the left.")
        return cls(**data)
