"""Finds a command by its name."""

import importlib
from typing import Any


def command_named(name: str) -> Any:
    """Returns a command's function, which has the same name as its file."""
    return getattr(importlib.import_module(f"dl_depth.cli.{name}"), name)
