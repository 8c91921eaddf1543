"""Stops the import of a file that turns out to be a script, before it trains or destroys anything.

A script without `if __name__ == "__main__":` does all its work when it is imported, and would replace its checkpoints.
"""

import argparse
import atexit
import builtins
import functools
import importlib
import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dl_depth.engine.operators import torch_private
from dl_depth.support.interpreter import replaced
from dl_depth.support.ownership import is_users_file

# Each function that destroys a file, with the position and the name of the argument that says which.
_DESTROYING = [
    (os, "rename", 1, "dst"),
    (os, "replace", 1, "dst"),
    (os, "remove", 0, "path"),
    (os, "unlink", 0, "path"),
    # Python 3.10's Path holds its own references to those.
    (Path, "rename", 1, "target"),
    (Path, "replace", 1, "target"),
    (Path, "unlink", 0, "self"),
    (shutil, "rmtree", 0, "path"),
    (torch, "save", 1, "f"),
    (torch.export, "save", 1, "f"),
    (torch_private.SCRIPT_MODULE, "save", 1, "filename"),
]
_written_by_imports: set[Path] = set()  # which the next import of the same file may write again


class RunsAsScript(SystemExit):
    """Ends the import of a file that has begun to do a script's work. Its text says what that is."""


@contextmanager
def stopping_scripts(target: str) -> Iterator[None]:
    """Ends an import as soon as it parses the command line, takes a training step, or would destroy a user's file."""
    parse, register, files = argparse.ArgumentParser.parse_args, atexit.register, _FileGuard()

    def parse_given_args(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
        if args is None:
            raise RunsAsScript("parses command-line arguments")
        return parse(parser, args, namespace)

    def refuse_step(*_: Any) -> None:
        raise RunsAsScript("trains")

    def register_for_libraries(handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Leaves out the script's own exit handlers, which may save a model that was never trained."""
        if files.is_on and is_users_file(sys._getframe(1).f_code.co_filename):
            return handler
        return register(handler, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(replaced(atexit, "register", register_for_libraries))
        stack.enter_context(replaced(argparse.ArgumentParser, "parse_args", parse_given_args))
        stack.enter_context(replaced(sys, "argv", [target]))
        stack.enter_context(register_optimizer_step_pre_hook(refuse_step))
        for owner, name, position, keyword in _destroying_functions():
            stack.enter_context(replaced(owner, name, files.guarded(getattr(owner, name), position, keyword)))
        for owner in (builtins, io, Path):
            stack.enter_context(replaced(owner, "open", files.guarded_open(owner.open)))
        # A module that imports one of these by name keeps it after the import.
        stack.enter_context(replaced(files, "is_on", True))
        yield


@functools.cache
def _destroying_functions() -> list[tuple[Any, str, int, str]]:
    with suppress(ImportError):
        return [*_DESTROYING, (importlib.import_module("safetensors.torch"), "save_file", 1, "filename")]
    return _DESTROYING


class _FileGuard:
    """Lets one import destroy only what imports have made, and write back the settings that it has read."""

    def __init__(self) -> None:
        self.is_on = False
        self._began = time.time()
        self._temporary_folder = Path(tempfile.gettempdir()).resolve()
        self._read_as_text: set[str] = set()

    def guarded(self, destroy: Callable[..., Any], position: int, keyword: str) -> Callable[..., Any]:
        @functools.wraps(destroy)
        def check_and_destroy(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is None:  # or the name is in a folder that `rmtree` was allowed to remove
                self._check(args[position] if position < len(args) else kwargs.get(keyword))
            return destroy(*args, **kwargs)

        return check_and_destroy

    def guarded_open(self, open_file: Callable[..., Any]) -> Callable[..., Any]:
        def check_and_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if self.is_on and "r" in mode and "b" not in mode:
                self._read_as_text.add(str(file))
            elif "w" in mode and not kwargs.get("opener"):  # which may open another file than it is given
                self._check(file)
            return open_file(file, mode, *args, **kwargs)

        return check_and_open

    def _check(self, name: Any) -> None:
        if not self.is_on or not isinstance(name, str | os.PathLike) or str(name) in self._read_as_text:
            return
        path = Path(os.path.realpath(name))
        if any(map(self._is_precious, path.rglob("*") if path.is_dir() else [path])):
            raise RunsAsScript(f"would overwrite or delete {name}")
        _written_by_imports.add(path)

    def _is_precious(self, file: Path) -> bool:
        """Returns whether this is a file of the user's that has contents from before the import."""
        if file in _written_by_imports or not file.is_file():
            return False
        if not is_users_file(str(file)) or "__pycache__" in file.parts:
            return False
        status = file.stat()
        # A file's time lags the clock, which matters for those that libraries make and remove at once.
        is_temporary = file.parent == self._temporary_folder and status.st_mtime > self._began - 1
        return status.st_size > 0 and status.st_mtime < self._began and not is_temporary
