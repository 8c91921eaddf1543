"""Learns what a model's code depends on, by noting what it reads while it runs.

`--watch` waits for one of those things to change, and a screen checks that none has.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

from dl_depth.support.interpreter import replaced
from dl_depth.support.ownership import is_ours, is_users_file

Stamp = tuple[Any, ...]  # quick to take, and different after any change; empty for what is missing

# Packages of the standard library that read on behalf of whoever calls them.
_HELPERS = frozenset(
    ("os", "posixpath", "genericpath", "pathlib", "glob", "pkgutil", "collections", "_collections_abc")
)
_EVENTS = frozenset(("open", "os.listdir", "os.scandir", "os.rename", "os.mkdir"))  # the audit events that we take


class Read(NamedTuple):
    """One thing that was read: a file's contents, a folder's listing, whether a path exists, or a variable."""

    kind: Literal["file", "folder", "path", "variable"]
    name: str  # an absolute path, or the name of an environment variable

    def stamp(self) -> Stamp:
        """Returns a value that changes when a read would get another answer. A variable's never changes."""
        with suppress(OSError, ValueError):
            if self.kind == "file":
                status = Path(self.name).stat()
                return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
            if self.kind == "folder":
                names = (entry.name for entry in Path(self.name).iterdir())
                return (tuple(sorted(name for name in names if not _is_scratch(name))),)
            if self.kind == "path":
                Path(self.name).stat()
                return (True,)
        return ()


def _is_scratch(name: str) -> bool:
    """Returns whether Python or an editor made this entry of a folder."""
    return name.startswith(".") or name.endswith("~") or name == "__pycache__"


class Written(set[str]):
    """The files that a run wrote and the folders that it made, with links resolved."""

    def holds(self, read: Read) -> bool:
        """Returns whether the run itself wrote this, made a folder that holds it, or added to this listing."""
        if read.kind == "variable" or not self:
            return False
        path = Path(os.path.realpath(read.name))
        if read.kind == "folder" and any(Path(name).parent == path for name in self):
            return True
        return any(str(place) in self for place in (path, *path.parents))


class Reads:
    """What was read and written while `recording` lasted. Installed libraries and the system's files are left out.

    A file counts whoever opens it. Other reads count if the user's code asks, or with `for_dldepth_too` if ours does.
    `report` is given each new path that is read, with its stamp, and each one that is written.
    """

    def __init__(
        self, report: Callable[[tuple[Read, Stamp] | str], None] | None = None, *, for_dldepth_too: bool = False
    ) -> None:
        self.stamps: dict[Read, Stamp] = {}  # as each was before it was first read
        self.written = Written()
        self._report = report
        self._for_dldepth_too = for_dldepth_too
        self._is_paused = False

    @contextmanager
    def recording(self) -> Iterator["Reads"]:
        """Notes reads and writes while the context lasts.

        Python's audit events tell of files and listings. Tests for existence, variables and mapped files raise none, so
        their functions are wrapped. Failed imports are heard as the last of `sys.meta_path`.
        """
        _install_audit_hook()
        with ExitStack() as stack:
            for owner, names in ((os.path, ("exists", "isfile", "isdir")), (Path, ("exists", "is_file", "is_dir"))):
                for name in names:
                    stack.enter_context(replaced(owner, name, self._noting_path(getattr(owner, name))))
            environment = type(os.environ)
            stack.enter_context(replaced(environment, "__getitem__", self._noting_variable(environment.__getitem__)))
            if torch := sys.modules.get("torch"):  # safetensors opens its files in Rust, and then has torch map them
                mapping = self._noting_mapped_file(torch.UntypedStorage.from_file)
                stack.enter_context(replaced(torch.UntypedStorage, "from_file", staticmethod(mapping)))
            sys.meta_path.append(self)
            stack.callback(sys.meta_path.remove, self)
            _recordings.append(self)
            stack.callback(_recordings.remove, self)
            yield self

    def paused(self) -> AbstractContextManager[None]:
        """Returns a context in which no read is noted."""
        return replaced(self, "_is_paused", True)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Notes where a module could yet be saved. As Python's last finder, it is asked only for missing ones."""
        if self._is_asked_by_user(sys._getframe(1), passing=("importlib", "_frozen_importlib")):
            for folder in sys.path if path is None else path:
                package = Path(folder, name.rpartition(".")[2])
                self.note("path", package)
                self.note("path", f"{package}.py")

    def hear(self, event: str, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
        """Notes the read or the write behind one of Python's audit events."""
        path = arguments[1] if event == "os.rename" else arguments[0]  # a rename writes its destination
        if isinstance(path, int):  # a descriptor of what is open already
            return
        if event in ("os.listdir", "os.scandir"):
            if self._is_asked_by_user(caller):
                self.note("folder", path or ".")
        elif event == "open":
            self._hear_open(Path(os.fsdecode(path)), flags=arguments[2])
        elif event == "os.mkdir":
            if not os.access(path, os.F_OK):
                self._note_write(path)
        else:
            self._note_write(path)

    def _hear_open(self, file: Path, flags: int) -> None:
        """Notes a read if the file's old contents can be seen, and a write if they can be changed."""
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self.note("file", _source_of(file))
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._note_write(file)

    def _note_write(self, path: Any) -> None:
        name = os.path.realpath(os.fsdecode(path))
        if name not in self.written:
            self.written.add(name)
            if self._report:
                self._report(name)

    def _noting_path(self, ask: Callable[..., bool]) -> Callable[..., bool]:
        """Wraps a test such as `os.path.exists`, so that it notes the path."""

        @wraps(ask)
        def note_and_ask(path: Any, *args: Any, **kwargs: Any) -> bool:
            if isinstance(path, str | os.PathLike) and self._is_asked_by_user(sys._getframe(1)):
                self.note("path", path)
            return ask(path, *args, **kwargs)

        return note_and_ask

    def _noting_mapped_file(self, map_file: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that maps a file into memory, so that it notes the file."""

        def note_and_map(filename: Any, *args: Any, **kwargs: Any) -> Any:
            self.note("file", filename)
            return map_file(filename, *args, **kwargs)

        return note_and_map

    def _noting_variable(self, look_up: Callable[..., str]) -> Callable[..., str]:
        """Wraps the look-up of an environment variable, so that it notes the name."""

        def note_and_look_up(environment: Any, name: Any) -> str:
            if isinstance(name, str) and self._is_asked_by_user(sys._getframe(1)):
                self.stamps.setdefault(Read("variable", name), ())
            return look_up(environment, name)

        return note_and_look_up

    def _is_asked_by_user(self, frame: FrameType | None, passing: tuple[str, ...] = ()) -> bool:
        """Returns whether a read from this frame counts: it is the user's, or ours with `for_dldepth_too`."""
        file = _calling_file(frame, passing)
        return is_users_file(file) or (self._for_dldepth_too and is_ours(file))

    def note(self, kind: Any, path: Any) -> None:
        """Notes a read of this path, if it is the first, and the path is the user's."""
        read = Read(kind, os.path.abspath(os.fsdecode(path)))  # noqa: PTH100 (it drops `..`, and keeps links)
        if self._is_paused or read in self.stamps or not is_users_file(read.name):
            return
        with self.paused():  # taking a stamp is a read too
            if self.written.holds(read) or (kind == "file" and Path(read.name).is_dir()):
                return
            self.stamps[read] = read.stamp()
            if self._report:
                self._report((read, self.stamps[read]))


_recordings: list[Reads] = []  # those that are going on
_has_audit_hook = False


def is_called_by_user(frame: FrameType | None, passing: tuple[str, ...] = ()) -> bool:
    """Returns whether the user's code made this call, directly or through the standard library's helpers."""
    return is_users_file(_calling_file(frame, passing))


def _calling_file(frame: FrameType | None, passing: tuple[str, ...]) -> str:
    """Returns the file of the nearest frame that is not in a helper, nor in one of the `passing` packages."""
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _HELPERS and package not in passing and frame.f_code.co_filename != __file__:
            return frame.f_code.co_filename
        frame = frame.f_back
    return "<no caller>"


def _install_audit_hook() -> None:
    """Adds our audit hook, the first time only. Python cannot remove such a hook, so one serves every recording."""
    global _has_audit_hook
    if not _has_audit_hook:
        sys.addaudithook(_audit)
        _has_audit_hook = True


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Passes an audit event on to each recording."""
    if event in _EVENTS:  # each id() is an event, so this must be quick
        for reads in _recordings:
            reads.hear(event, arguments, sys._getframe().f_back)


def _source_of(file: Path) -> Path:
    """Returns the source of a .pyc, or any other file itself. Raises if the .pyc may be stale.

    Python takes a .pyc for fresh after a save within the same second, unless it cannot be opened.
    """
    try:
        source = Path(importlib.util.source_from_cache(str(file)))
    except ValueError:
        return file
    if is_users_file(str(source)) and source.stat().st_mtime_ns >= file.stat().st_mtime_ns:
        raise FileNotFoundError(file)
    return source
