"""`lab.patterns` and `lab.passes`: a lab's switches as a mapping."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from html import escape
from typing import Any

from fxlab.errors import NoSuchAttributeError, UsageError, WrongTypeError, unknown_name
from fxlab.graph.names import selects
from fxlab.trace.records import Switch, SwitchKind


@dataclass(eq=False, repr=False)
class Switches(MutableMapping[str, bool]):
    """A lab's patterns or passes: assign True or False to a name, or to a glob."""

    _kind: SwitchKind
    _read: Callable[[], Iterable[Switch]]
    _write: Callable[[SwitchKind, Mapping[str, bool]], None]

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise NoSuchAttributeError(f"A switch is an item, not an attribute. Write [{name!r}] = {value!r}.")
        super().__setattr__(name, value)

    def _switches(self) -> list[Switch]:
        return [switch for switch in self._read() if switch.kind == self._kind]

    def _states(self) -> dict[str, bool]:
        return {switch.name: switch.on for switch in self._switches()}

    def __getitem__(self, name: str) -> bool:
        states = self._states()
        if name not in states:
            raise unknown_name(self._kind, name, states)
        return states[name]

    def __setitem__(self, name: str, on: bool) -> None:
        self.update({name: on})

    def update(self, other: Any = (), /, **more: bool) -> None:
        """Set several switches from a dict or keywords, and run the passes once. If that fails, none has changed."""
        try:
            wanted = dict(other, **more)
        except (TypeError, ValueError):
            raise WrongTypeError(f"update takes a dict from names to True or False, not {other!r}.") from None
        known, changes = self._states(), dict[str, bool]()
        for selector, on in wanted.items():
            if on not in (True, False):
                raise WrongTypeError(f"A switch is True or False, not {on!r}.")
            names = [name for name in known if selects(str(selector), {name}, "")]
            if not names:
                raise unknown_name(self._kind, selector, known)
            changes |= dict.fromkeys(names, bool(on))
        self._write(self._kind, changes)

    def __delitem__(self, name: str) -> None:
        raise UsageError(f"A switch cannot be deleted. Set {name!r} to False.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._states())

    def __len__(self) -> int:
        return len(self._states())

    def __repr__(self) -> str:
        return "\n".join(f"{'on ' if on else 'OFF'}  {name}" for name, on in self._states().items()) or "(no switches)"

    def _repr_html_(self) -> str:
        rows = "".join(map(_row_html, self._switches()))
        return f"<table>{rows}</table>" if rows else "<p>No switches.</p>"

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)


def _row_html(switch: Switch) -> str:
    summary = " ".join(switch.doc.partition("\n\n")[0].split()).partition(". ")[0] or switch.source
    summary = re.sub("`(.*?)`", r"<code>\1</code>", escape(summary))
    cells = ("on" if switch.on else "<b>off</b>", f"<code>{escape(switch.name)}</code>", summary)
    return "<tr>" + "".join(f'<td style="text-align: left">{cell}</td>' for cell in cells) + "</tr>"
