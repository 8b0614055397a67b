"""What a child process has found so far: a line of JSON for each fact, so that one that is killed leaves the rest."""

import json
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, kind: str, **facts: object) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"kind": kind, **facts}) + "\n")

    def entries(self, kind: str) -> list[dict[str, Any]]:
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]
