"""Holds all the rows of a screen to one version of each file and variable that the model reads."""

import ast
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dl_depth.features.comparing.screening.job import Job
from dl_depth.features.comparing.screening.result import Row
from dl_depth.support.reads import Read, Reads, Stamp
from dl_depth.support.references import split_reference

Fingerprints = dict[str, str]  # by what was read, as in "file ops/conv.py" or "variable WIDTH"
_MOST_TRIES = 3  # of a candidate during which a file is saved
_UNSETTLED = "unsettled"  # the fingerprint of a file that changed during every try
# These say only where a process stands among those that share the work.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "OMP_NUM_THREADS")


class TrackedRow(NamedTuple):
    """A row, with what its candidate read."""

    row: Row
    reads: Fingerprints
    rewritten: tuple[str, ...] = ()  # what it read and then wrote, such as a cache


def tracked_row(job: Job, index: int, candidate: Mapping[str, Any]) -> TrackedRow:
    """Profiles a candidate, and notes what it reads. If one of those files is saved meanwhile, it starts again."""
    for _ in range(_MOST_TRIES):
        reads = Reads()
        # An editor may take the file away for a moment, and then nothing would open it.
        if (file := split_reference(str(job.plan.model))[0]).endswith(".py"):
            reads.note("file", Path(file).expanduser())
        with reads.recording():
            row = job.profile(index, candidate)
        fingerprints = {}
        rewritten = []
        for read, stamp in reads.stamps.items():
            if reads.written.holds(read):
                rewritten.append(_label(read))
            elif read.kind != "variable" or not read.name.startswith(_LAUNCHER_VARIABLES):
                fingerprint = _fingerprint(read, stamp)
                fingerprints[_label(read)] = fingerprint if read.stamp() == stamp else _UNSETTLED
        if _UNSETTLED not in fingerprints.values():
            break
    return TrackedRow(row, fingerprints, tuple(rewritten))


def with_given_variables(tracked: TrackedRow) -> TrackedRow:
    """Returns the row with each variable as this process has it. In a worker, the model's code may have set some."""
    variables = [label for label in tracked.reads if label.startswith("variable ")]
    return tracked._replace(reads=tracked.reads | _fingerprints_now(variables))


def _fingerprints_now(labels: Iterable[str]) -> Fingerprints:
    reads = {label: _read_from(label) for label in labels}
    return {label: _fingerprint(read, read.stamp()) for label, read in reads.items()}


class Dependencies:
    """The version of each thing that the rows so far have read."""

    def __init__(self, code: dict[Path, bytes], protect: Callable[[list[str]], None]) -> None:
        """`code` is what the digest covers. `protect` is given the files that are read, so that none is written."""
        self._in_digest = {_label(Read("file", str(file))): _hash(text) for file, text in code.items()}
        self._known = dict(self._in_digest)
        self._rewritten: set[str] = set()
        self._protect = protect
        protect(list(map(str, code)))

    def first_changed(self, reads: Fingerprints) -> str | None:
        """Returns the first of these reads that differs from an earlier row's, or if none had it, from how it is now.

        Folders are left to `lists_a_changed_folder`, since most new files mean nothing to a model.
        """
        return next((label for label in self._changed(reads) if not label.startswith("folder ")), None)

    def lists_a_changed_folder(self, reads: Fingerprints) -> bool:
        return any(label.startswith("folder ") for label in self._changed(reads))

    def _changed(self, reads: Fingerprints) -> list[str]:
        if new := [label for label in reads if label not in self._known]:
            self._protect([read.name for read in map(_read_from, new) if read.kind == "file"])
            self._known |= _fingerprints_now(new)
        return [label for label in reads if reads[label] != self._known[label] and label not in self._rewritten]

    def code_as_it_is(self) -> Fingerprints:
        """Returns the fingerprints of the digest's files now, for a candidate that died before it could say."""
        return _fingerprints_now(self._in_digest)

    def to_store(self, tracked: TrackedRow) -> Fingerprints:
        """Returns what a row has read beyond the digest, less the files that the model keeps for itself."""
        self._rewritten.update(tracked.rewritten)
        return {
            label: fingerprint
            for label, fingerprint in tracked.reads.items()
            if label not in self._in_digest and label not in self._rewritten
        }


def _label(read: Read) -> str:
    """Returns a name that still holds when the working folder is moved, or is on another machine."""
    if read.kind != "variable" and Path(read.name).is_relative_to(Path.cwd()):
        return f"{read.kind} {Path(read.name).relative_to(Path.cwd()).as_posix()}"
    return f"{read.kind} {read.name}"


def _read_from(label: str) -> Read:
    """Returns the read that `_label` gave this name."""
    kind: Any
    kind, _, name = label.partition(" ")
    return Read(kind, name if kind == "variable" else str(Path(name).absolute()))


def _fingerprint(read: Read, stamp: Stamp) -> str:
    """Returns a hash of what the read gives, which is the same on any machine."""
    if read.kind == "variable":
        return _hash(repr(os.environ.get(read.name)).encode())[:4]  # too short to give a secret away
    if not stamp:
        return "missing"
    if read.kind == "file":
        return _file_hash(read.name, stamp)
    return _hash(repr(stamp).encode())


@functools.lru_cache(4096)
def _file_hash(name: str, stamp: Stamp) -> str:
    """Hashes a file once for each stamp. The comments and layout of Python code are left out."""
    digest = hashlib.sha256()
    with suppress(OSError), Path(name).open("rb") as file:
        if name.endswith(".py"):
            with suppress(SyntaxError, ValueError):
                return _hash(ast.unparse(ast.parse(file.read())).encode())
            file.seek(0)
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:8]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]
