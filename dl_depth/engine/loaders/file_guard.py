"""Keeps a model's code from overwriting or deleting the user's files.

An import that tries is stopped, since it is a script at work. A build or a forward pass writes to a temporary file
instead, and reads that back, so it is stopped only where no such file will do.
"""

import atexit
import builtins
import functools
import importlib
import io
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.engine.operators import torch_private
from dl_depth.support.errors import DlDepthError
from dl_depth.support.interpreter import replaced
from dl_depth.support.ownership import is_users_file

# Where libraries keep downloads and compiled code, if not in ~/.cache.
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_MODULES_CACHE", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)  # fmt: skip
# A compiler would read the old file, and not the temporary one.
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".h")

_MOST_NAMED = 2  # of the files that were kept from being overwritten

# The files that models made in this process's earlier commands, and when each was last changed.
_made_earlier: dict[Path, int] = {}


class RunsAsScript(SystemExit):
    """Ends code that has begun to do a script's work. Its text says what that is."""


class FileGuard:
    """Guards the user's files for one command. The files that the model's code itself has made are not guarded.

    Its wrappers are in place while `installed` lasts, and act only within `importing` and `running`.
    """

    # Wrappers ask here, since a module that imports one by name keeps it for later commands.
    active: ClassVar["FileGuard | None"] = None

    def __init__(self) -> None:
        self.notes: list[str] = []  # for the report
        self._began = time.time()
        # The first call deletes a file while it holds a lock, so it must not come from within a wrapper.
        self._temporary_folder = Path(tempfile.gettempdir()).resolve()
        self._other_threads = set(threading.enumerate()) - {threading.current_thread()}  # a Python caller's own
        self._is_importing = False
        self._read_as_text: set[Path] = set()
        self._made: set[Path] = set()
        self._precious: set[Path] = set()  # which stay so, even if they are appended to
        self._substitutes: dict[Path, Path] = {}  # the temporary file that stands for each precious one

    @contextmanager
    def installed(self) -> Iterator["FileGuard"]:
        """Wraps the functions that write and delete files, and at its end removes the temporary files."""
        with ExitStack() as stack:
            stack.callback(self._finish)
            for owner, name, wrap in _wrapped_functions():
                stack.enter_context(replaced(owner, name, wrap(getattr(owner, name))))
            yield self

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Raises `RunsAsScript` before a user's file is destroyed. Settings that were read may be written back."""
        with replaced(FileGuard, "active", self), replaced(self, "_is_importing", True):
            yield

    @contextmanager
    def running(self, what: str, file: Path | None) -> Iterator[None]:
        """Diverts writes from the user's files, and raises an error before one is deleted.

        `what` is the subject of the message, and `file` is the model's.
        """
        try:
            with replaced(FileGuard, "active", self), _guarding_opencv():
                yield
        except RunsAsScript as stop:
            line = SourceFinder(file).of_error(stop)
            place = f" at {line}" if line else ""
            raise DlDepthError(
                f"{what} {stop}{place}, so it was stopped. Move that code out of the model, or give it a new path."
            ) from stop

    def path_to_read(self, name: Any) -> Any:
        """Returns the temporary file that stands for this one, or else the name as it is."""
        if not self._substitutes:
            return name
        return self._substitutes.get(_real_path(name), name)

    def path_to_write(self, name: Any) -> Any:
        """Returns where new contents for this file go: to a temporary file, if the old ones are precious."""
        path = _real_path(name)
        if not self._claim(path):
            return name
        if path.suffix in _SOURCE_SUFFIXES or (
            self._is_importing and (path.suffix == ".py" or path not in self._read_as_text)
        ):
            raise RunsAsScript(f"would overwrite or delete {name}")
        if path not in self._substitutes:
            self._substitutes[path] = Path(tempfile.mkdtemp(prefix="dldepth-"), Path(name).name)
            if len(self._substitutes) <= _MOST_NAMED:
                self.notes.append(f"The model's code would overwrite {name}. It wrote to a temporary file instead.")
            elif len(self._substitutes) == _MOST_NAMED + 1:
                self.notes.append("Further files were kept in the same way.")
        return self._substitutes[path]

    def path_to_import(self, name: Any) -> Any:
        """Returns the name of a module's file. Raises if a write to it was diverted: Python would read the old one."""
        if self._substitutes and _real_path(name) in self._substitutes:
            raise RunsAsScript(f"would overwrite {name} and import it")
        return name

    def path_to_remove(self, name: Any) -> Any:
        """Returns what to delete or move in place of this file or folder. Raises if it holds anything precious."""
        path = _real_path(name)
        if path in self._substitutes:
            return self._substitutes[path]
        if Path(name).is_symlink():  # its target stays
            return name
        if any(map(self._is_precious, path.rglob("*") if path.is_dir() else [path])):
            raise RunsAsScript(f"would overwrite or delete {name}")
        return name

    def path_to_open(self, name: Any, mode: str) -> Any:
        """Returns the file to open in this mode, and notes what the mode shows of it."""
        if "w" in mode:
            return self.path_to_write(name)
        if "r" not in mode or "+" in mode:
            self._claim(_real_path(name))
        if self._is_importing and "r" in mode and "b" not in mode:
            self._read_as_text.add(_real_path(name))
        return self.path_to_read(name)

    def _claim(self, file: Path) -> bool:
        """Notes whose a file is, before a write changes its time. Returns whether it is precious."""
        is_precious = self._is_precious(file)
        if is_precious:
            self._precious.add(file)
        else:
            self._made.add(file)
        return is_precious

    def _is_precious(self, file: Path) -> bool:
        """Returns whether this is a file of the user's that has contents from before the command."""
        if file in self._precious:
            return True
        if file in self._made or not file.is_file() or not is_users_file(str(file)) or _is_cached(file):
            return False
        status = file.stat()
        if not status.st_size or _made_earlier.get(file) == status.st_mtime_ns:
            return False
        began = self._began
        if file.parent == self._temporary_folder:
            began -= 1  # a file's time lags the clock, which matters for those that libraries make and remove at once
        return not began <= status.st_mtime <= time.time() + 1

    def _finish(self) -> None:
        """Removes the temporary files, and remembers the files that the model made as they now are."""
        for substitute in self._substitutes.values():
            shutil.rmtree(substitute.parent, ignore_errors=True)
        for file in self._made:
            with suppress(OSError):
                _made_earlier[file] = file.stat().st_mtime_ns


def _real_path(name: Any) -> Path:
    return Path(os.path.realpath(name))


def _is_cached(file: Path) -> bool:
    """Returns whether a file lies in a library's cache. A folder that holds the working directory is none."""
    if "__pycache__" in file.parts:
        return True
    folders = [os.environ.get(variable) for variable in _CACHE_VARIABLES]
    folders += [os.path.expanduser("~/.cache"), torch.hub.get_dir()]  # noqa: PTH111 (it never raises)
    caches = [_real_path(folder) for folder in folders if folder]
    return any(file.is_relative_to(cache) and not Path.cwd().is_relative_to(cache) for cache in caches)


def _guard_for(name: Any) -> FileGuard | None:
    """Returns the guard that judges this use of a file, or None if the use is not the model's, or is not by name."""
    guard = FileGuard.active
    if guard is None or not isinstance(name, str | os.PathLike) or threading.current_thread() in guard._other_threads:
        return None
    return guard


# The wrappers


def _wrap_path_argument(
    choose: Callable[[FileGuard, Any], Any], position: int, keyword: str
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that lets the guard `choose` the file that one argument of a function names."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            name = args[position] if position < len(args) else kwargs.get(keyword)
            guard = _guard_for(name)
            if guard is None:
                return function(*args, **kwargs)
            if kwargs.get("dir_fd") is not None:  # as within `rmtree`; only Linux tells which folder that is
                choose(guard, _real_path(f"/proc/self/fd/{kwargs['dir_fd']}") / str(name))
                return function(*args, **kwargs)
            chosen = choose(guard, name)
            if isinstance(name, str):
                chosen = str(chosen)
            if position < len(args):
                return function(*args[:position], chosen, *args[position + 1 :], **kwargs)
            return function(*args, **{**kwargs, keyword: chosen})

        return guarded

    return wrap


def _wrap_open(open_file: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        guard = _guard_for(file)
        if guard and not kwargs.get("opener"):  # which may open another file than it is given
            file = guard.path_to_open(file, mode)
        return open_file(file, mode, *args, **kwargs)

    return guarded


def _wrap_rename(rename: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a rename, which removes one file and overwrites another."""

    @functools.wraps(rename)
    def guarded(src: Any, *args: Any, **kwargs: Any) -> Any:
        destination = args[0] if args else kwargs.get("dst", kwargs.get("target"))
        guard = _guard_for(src)
        if guard and isinstance(destination, str | os.PathLike):
            chosen = guard.path_to_remove(src), guard.path_to_write(destination)
            if chosen != (src, destination):
                shutil.move(*chosen)  # a temporary file may lie on another file system
                return Path(destination)
        return rename(src, *args, **kwargs)

    return guarded


def _wrap_exit_handlers(register: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves out the user's own exit handlers, which may save a model that was never trained."""

    def register_for_libraries(handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_code.co_filename
        if _guard_for(caller) and is_users_file(caller):
            return handler
        return register(handler, *args, **kwargs)

    return register_for_libraries


@functools.cache
def _wrapped_functions() -> list[tuple[Any, str, Callable[..., Any]]]:
    """Returns the owner and the name of each function to wrap, with its decorator."""
    reads = functools.partial(_wrap_path_argument, FileGuard.path_to_read)
    writes = functools.partial(_wrap_path_argument, FileGuard.path_to_write)
    removes = functools.partial(_wrap_path_argument, FileGuard.path_to_remove)
    functions: list[tuple[Any, str, Callable[..., Any]]] = [
        (atexit, "register", _wrap_exit_handlers),
        (builtins, "open", _wrap_open),
        (SourceFileLoader, "path_stats", _wrap_path_argument(FileGuard.path_to_import, 1, "path")),
        (io, "open", _wrap_open),
        (os, "rename", _wrap_rename),
        (os, "replace", _wrap_rename),
        (os, "remove", removes(0, "path")),
        (os, "unlink", removes(0, "path")),
        (shutil, "rmtree", removes(0, "path")),
        # Python 3.10's Path holds its own references to those.
        (Path, "open", _wrap_open),
        (Path, "rename", _wrap_rename),
        (Path, "replace", _wrap_rename),
        (Path, "unlink", removes(0, "self")),
        # And NumPy holds one to `open`, for text.
        (np, "savetxt", writes(0, "fname")),
        (np, "loadtxt", reads(0, "fname")),
        # These open their files in compiled code.
        (torch, "save", writes(1, "f")),
        (torch, "load", reads(0, "f")),
        (torch.export, "save", writes(1, "f")),
        (torch.export, "load", reads(0, "f")),
        (torch_private.SCRIPT_MODULE, "save", writes(1, "f")),
        (torch.jit, "load", reads(0, "f")),
    ]
    with suppress(ImportError):
        safetensors = importlib.import_module("safetensors.torch")
        functions.append((safetensors, "save_file", writes(1, "filename")))
        functions.append((safetensors, "load_file", reads(0, "filename")))
    return functions


def _guarding_opencv() -> ExitStack:
    """Returns a context in which `cv2.imwrite` is guarded too, if the model has imported that slow library."""
    stack = ExitStack()
    opencv = sys.modules.get("cv2")
    if opencv and hasattr(opencv, "imwrite"):
        wrap = _wrap_path_argument(FileGuard.path_to_write, 0, "filename")
        stack.enter_context(replaced(opencv, "imwrite", wrap(opencv.imwrite)))
    return stack
