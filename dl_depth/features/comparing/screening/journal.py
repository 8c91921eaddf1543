"""The file of rows, to which each is added as it finishes, and from which a stopped run resumes."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dl_depth.features.comparing.screening.dependencies import Fingerprints
from dl_depth.features.comparing.screening.digest import differing_part
from dl_depth.features.comparing.screening.result import Row
from dl_depth.support.arguments import as_json
from dl_depth.support.errors import DlDepthError
from dl_depth.support.files import write_bytes
from dl_depth.support.reads import Read

_OPENING = b'{"index": 0, "args": '  # of every row, but for its number


class CannotResume(DlDepthError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"Cannot resume {path}: {cause}. Choose another name, or add --force to start again.")


def line_of(row: Row) -> str:
    """Returns a row as one line of JSON."""
    return json.dumps(row | {"args": {name: as_json(value) for name, value in row["args"].items()}}) + "\n"


class Journal:
    """Reads the rows of an earlier run, and appends new ones.

    It opens its file anew for each row, since an editor or `sed -i` may put another in its place at any time.
    """

    def __init__(self, path: Path, digest: str, blank: Row, count: int) -> None:
        """Each row has the keys of `blank`, and is of one of `count` candidates."""
        self.path = path
        self._digest = digest
        self._keys = blank.keys()
        self._count = count
        self._file = Read("file", str(path))
        self._stamp = self._file.stamp()  # after our latest read or write
        self._was_edited = self._starts_again = False

    def earlier(self) -> Iterator[tuple[Row, Fingerprints | None]]:
        """Yields each row, and what it had read if it says. A last line that a kill cut short is dropped."""
        with self.path.open("a+b") as file:
            self._stamp = self._file.stamp()
            self._was_edited = False
            file.seek(0)
            for number, line in enumerate(file, 1):
                if _is_row_cut_short(line):
                    file.truncate(file.tell() - len(line))
                elif line.strip():
                    yield self._parse(line, number)

    def _parse(self, line: bytes, number: int) -> tuple[Row, Fingerprints | None]:
        cause = f"its line {number} is no row that dldepth wrote"
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            row: Row = dict(json.loads(line))
            digest = row.pop("digest")
            reads = dict(row.pop("reads")) if "reads" in row else None
            if digest != self._digest:
                cause = f"there is a change in {differing_part(digest, self._digest)} since it was begun"
            elif row.keys() >= self._keys and row["index"] in range(self._count):
                return row, reads
        raise CannotResume(self.path, cause)

    def start_again(self) -> None:
        """Gives up what the file holds, though only once there is a row to take its place."""
        self._starts_again = True

    def add(self, row: Row, reads: Fingerprints) -> None:
        line = line_of(row | {"digest": self._digest, "reads": reads}).encode()
        if self._starts_again:
            write_bytes(self.path, line)
            self._starts_again = False
        else:
            self._append(line)
        self._stamp = self._file.stamp()

    def _append(self, line: bytes) -> None:
        self._was_edited = self.was_edited()
        with self.path.open("a+b") as file:
            if size := file.tell():
                file.seek(size - 1)
                if file.read(1) != b"\n":  # an editor has dropped it
                    line = b"\n" + line
            file.write(line)
            file.flush()
            # It may also have been saved while this line was added.
            status, same_file = self.path.stat(), os.fstat(file.fileno())
            self._was_edited |= not os.path.samestat(status, same_file) or status.st_size != size + len(line)

    def was_edited(self) -> bool:
        """Returns whether something else has written the file since its rows were last read."""
        return self._was_edited or self._file.stamp() != self._stamp


def _is_row_cut_short(line: bytes) -> bool:
    """Returns whether a line has no end, and begins as a row does."""
    return not line.endswith(b"\n") and _OPENING.startswith(re.sub(rb"\d+", b"0", line)[: len(_OPENING)])


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other commands from writing this file of rows, by whatever name they know it."""
    target = path.resolve()
    lock = target.with_name(f".{target.name}.lock")  # which still holds after the file is replaced
    target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock, timeout=2))
            stack.callback(_remove_if_possible, lock)
            file = stack.enter_context(target.open("ab"))
            if sys.platform != "win32":
                import fcntl

                # A hard link has a lock file of its own.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (Timeout, BlockingIOError) as error:
            raise DlDepthError(f"Another command is writing {path}. Wait for it, or choose another name.") from error
        yield


def _remove_if_possible(file: Path) -> None:
    with suppress(OSError):  # Windows cannot, while it is open
        file.unlink()
