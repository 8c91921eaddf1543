"""Which line of the user's code is running."""

import inspect
import itertools
import os
import sys
import traceback
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from torch import nn

from dl_depth.support.ownership import INSTALLED, OUR_FOLDER, TORCH_FOLDER

_NOT_THE_USERS = (TORCH_FOLDER, OUR_FOLDER, "<")


def is_users(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is None or not code.co_filename.startswith(_NOT_THE_USERS[:2])


class SourceFinder:
    """Names files so that a report is the same on every machine: never by an absolute path of its own making."""

    def __init__(self, model_file: Path | None = None) -> None:
        self._folder = (model_file or Path("model.py")).parent
        self._names: dict[str, str] = {}  # by file; empty for one that is not the user's
        # By the id of a function's code and an instruction. Each holds the code, so that the id stays its own.
        self._places: dict[tuple[int, int], tuple[str, CodeType]] = {}
        self._libraries: set[str] | None = None
        self.outermost: FrameType | None = None

    def follow(self, model: nn.Module) -> None:
        """Of installed packages, only those that define this model's blocks count as its code. einops does not."""
        kinds = {type(model), *(type(module) for module in model.modules() if module._modules)}
        libraries = {base.__module__.partition(".")[0] for kind in kinds for base in kind.__mro__}
        if libraries != self._libraries:
            self._libraries, self._names, self._places = libraries, {}, {}

    def current(self, skipping: int = 2) -> str | None:
        """`skipping` is how many frames are surely not the user's. Each frame that is looked at costs time."""
        frame: FrameType | None = sys._getframe(skipping)
        while frame is not None and frame is not self.outermost:
            code = frame.f_code
            name = self._names.get(code.co_filename)
            if name or (name is None and (name := self._name(frame))):
                key = id(code), frame.f_lasti  # finding the line takes a search
                return (self._places.get(key) or self._places.setdefault(key, (f"{name}:{frame.f_lineno}", code)))[0]
            frame = frame.f_back
        return None

    def is_importing(self) -> bool:
        """Whether the forward pass is in the middle of importing a module."""
        frames = itertools.takewhile(
            lambda frame: frame is not self.outermost, (frame for frame, _ in traceback.walk_stack(None))
        )
        return any(frame.f_code.co_filename == "<frozen importlib._bootstrap>" for frame in frames)

    def of_error(self, error: BaseException) -> str | None:
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if name := self._name(frame):
                return f"{name}:{line}"
        return None

    def _name(self, frame: FrameType) -> str:
        file = Path(frame.f_code.co_filename)
        installed = next((part for part in INSTALLED if part in file.parts), None)
        is_standard = file.is_relative_to(Path(os.__file__).parent) and not installed
        if is_standard or frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            name = ""
        elif installed:
            parts = file.parts[file.parts.index(installed) + 1 :]
            name = "/".join(parts) if parts[0].removesuffix(".py") in (self._libraries or [parts[0]]) else ""
        elif file.absolute().anchor != self._folder.absolute().anchor:
            name = file.name
        else:
            relative = self._folder / os.path.relpath(file, self._folder.resolve())
            name = Path(os.path.normpath(relative)).as_posix()
        self._names[frame.f_code.co_filename] = name
        return name
