"""The `fxlab` command, for scripts that are not notebooks. Only `record` and `.pt2` files import torch."""

from fxlab.cli.commands import main

__all__ = ["main"]
