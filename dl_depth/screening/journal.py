"""The file of rows, to which each is added as it finishes, and from which a run resumes."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from dl_depth.results.screening import Row
from dl_depth.screening.digests import PARTS
from dl_depth.support.arguments import as_json
from dl_depth.support.errors import DlDepthError

_OPENING = b'{"index": 0, "args": '


def line_of(row: Row) -> str:
    return json.dumps(row | {"args": {name: as_json(value) for name, value in row["args"].items()}}) + "\n"


class Journal:
    def __init__(self, path: Path, file: BinaryIO, digest: str) -> None:
        self._path, self._file, self._digest = path, file, digest

    def earlier(self) -> Iterator[Row]:
        """A last line that a kill cut short is dropped."""
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _OPENING.startswith(re.sub(rb"\d+", b"0", line)[: len(_OPENING)]):
                self._file.truncate(self._file.tell() - len(line))
            elif line.strip():
                yield self._row(line, number)

    def _row(self, line: bytes, number: int) -> Row:
        cause = f"its line {number} is no row that dldepth wrote"
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            row: Row = dict(json.loads(line))
            if (digest := row.pop("digest")) == self._digest:
                return row
            parts = zip(PARTS, digest.split("-"), self._digest.split("-"), strict=True)
            cause = next(f"{part} changed since it was begun" for part, was, now in parts if was != now)
        raise DlDepthError(f"Cannot resume {self._path}: {cause}. Choose another name, or add --force to start again.")

    def add(self, row: Row) -> None:
        self._file.write(line_of(row | {"digest": self._digest}).encode())
        self._file.flush()


@contextmanager
def journal_at(path: Path, digest: str, *, force: bool) -> Iterator[Journal]:
    """With `force`, a file that cannot be resumed is emptied."""
    lock = path.with_name(f".{path.name}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=2), path.open("a+b") as file:
            journal = Journal(path, file, digest)
            try:
                deque(journal.earlier() if force else (), maxlen=0)
            except DlDepthError:
                file.truncate(0)
            yield journal
        lock.unlink(missing_ok=True)
    except Timeout as error:
        raise DlDepthError(f"Another command is writing {path}. Wait for it, or choose another name.") from error
