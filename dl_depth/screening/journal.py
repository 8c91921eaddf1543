"""The file of rows, to which each is added as it finishes, and from which a run resumes."""

import ast
import hashlib
import json
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

import dl_depth
from dl_depth.passes.profiling import opened
from dl_depth.plans.plan import Plan
from dl_depth.results.screening import Row
from dl_depth.screening.candidates import CandidateFile
from dl_depth.screening.job import Job
from dl_depth.support.errors import DlDepthError

_OPENING = b'{"index": '
_PARTS = ("The model's code has", "The settings have", "The candidates have")  # of a digest


def line_of(row: Row) -> str:
    return json.dumps(row, default=str) + "\n"


def users_files(plan: Plan) -> set[Path]:
    """The user's modules that loading the model imports, and a spec or config that it names."""
    from dl_depth.capture.sources import is_own

    before, named = set(sys.modules), Path(str(plan.model).removeprefix("hf:")).expanduser()
    with opened(plan):
        new = (name for name in set(sys.modules) - before if name.partition(".")[0] not in sys.stdlib_module_names)
        files = [getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in new]
    own = (Path(file) for file in files if file and is_own(file) and not file.startswith(sys.base_prefix + "/lib"))
    return {file for file in (*own, named, *named.glob("*config.json")) if file.is_file()}


def digest_of(job: Job, files: set[Path], candidates: CandidateFile) -> str:
    """One part for each of `_PARTS`. Comments and layout are no part of code."""
    code = sorted(
        ast.unparse(ast.parse(it.read_bytes())).encode() if it.suffix == ".py" else it.read_bytes() for it in files
    )
    options = {name: value for name, value in job.options.items() if value is not None}
    settings = dl_depth.__version__, job.model, job.inputs, job.args, options, job.plan.card, sorted(job.metrics)
    parts = [hashlib.sha256(repr(part).encode()) for part in (code, (settings, sorted(map(str, job.filters))), ())]
    for candidate in candidates:
        parts[-1].update(repr(candidate).encode())
    return "-".join(part.hexdigest()[:8] for part in parts)


class Journal:
    def __init__(self, path: Path, file: BinaryIO, digest: str) -> None:
        self._path, self._file, self._digest = path, file, digest

    def earlier(self) -> Iterator[Row]:
        """A last line that a kill cut short is dropped."""
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and line.startswith(_OPENING[: len(line)]):
                self._file.truncate(self._file.tell() - len(line))
            elif line.strip():
                yield self._row(line, number)

    def _row(self, line: bytes, number: int) -> Row:
        cause = f"its line {number} is no row that dldepth wrote"
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            row: Row = dict(json.loads(line))
            if (digest := row.pop("digest")) == self._digest:
                return row
            parts = zip(_PARTS, digest.split("-"), self._digest.split("-"), strict=True)
            cause = next(f"{part.lower()} changed since it was begun" for part, was, now in parts if was != now)
        raise DlDepthError(f"Cannot resume {self._path}: {cause}. Choose another name, or add --force to start again.")

    def add(self, row: Row) -> None:
        self._file.write(line_of(row | {"digest": self._digest}).encode())
        self._file.flush()


@contextmanager
def journal_at(path: Path, digest: str, *, force: bool) -> Iterator[Journal]:
    """With `force`, a file that cannot be resumed is emptied."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=2), path.open("a+b") as file:
            journal = Journal(path, file, digest)
            try:
                deque(journal.earlier() if force else (), maxlen=0)
            except DlDepthError:
                file.truncate(0)
            yield journal
    except Timeout as error:
        raise DlDepthError(f"Another command is writing {path}. Wait for it, or choose another name.") from error
