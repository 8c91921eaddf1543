"""What each kind of MODEL provides."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import nn

from dl_depth.shapes import Input


class Source(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    default_inputs: Callable[[nn.Module], list[Input]] | None = None
    borrowed: bool = False
    file: Path | None = None
