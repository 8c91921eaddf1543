"""Runs a command again whenever something that it read is saved."""

import difflib
import os
import signal
import sys
import time
from contextlib import closing
from itertools import zip_longest
from pathlib import Path
from typing import Any

import typer
import watchfiles

from dl_depth.cli.printing import Printer, tell
from dl_depth.cli.watch.libraries import Libraries
from dl_depth.cli.watch.run import RunProcess, Watched, WatchedCommand, changed_since, files_of
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.reads import Read

_MOST_LINES = 12
_QUIET_MS = 20  # after which a save is taken to be whole
_QUIET_MS_IF_EMPTY = 1000  # a save first empties its file, or takes it away
_MOST_WAIT_MS = 3000  # for a file that is written without a pause


def watch(name: str, printer: Printer, given: dict[str, Any]) -> None:
    """Answers the command of this name at each save, until a signal ends it."""
    if given.get("update") or given.get("init"):
        raise DlDepthError("--watch would make each save the baseline. Run --update or --init alone, and then watch.")
    if os.name != "posix":
        raise DlDepthError("--watch needs Linux, macOS or WSL. Leave it out.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    command = WatchedCommand(name, printer, given)
    libraries = Libraries()
    # A library may start CUDA, which a fork then cannot use.
    keeps_libraries = "cuda" not in str(given.get("device")).lower()
    watched: Watched = {}
    variables = None  # that the model set in its first run
    last_answer = ""
    while True:
        run = RunProcess(command, libraries)
        is_first = not watched
        try:
            if not is_first:
                watched = _wait_for_save(watched)
            finished = run.answer(watched)
        finally:
            run.end()
        if is_first and not files_of(watched):
            raise typer.Exit(2)  # no save could mend it
        if finished is None:
            continue
        if finished.answer and variables not in (None, finished.libraries.variables):
            _start_again()
        if variables is None:
            variables = finished.libraries.variables
        if keeps_libraries:
            libraries.add(finished.libraries)
        if finished.answer and last_answer:
            tell(f"\n{_describe_changes(last_answer, finished.answer)}")
        last_answer = finished.answer or last_answer


def _start_again() -> None:
    """Replaces this process with a new one of the same command, in which no library is loaded yet."""
    tell("The model sets other environment variables now. Starting again.")
    os.dup2(sys.stdout.fileno(), 1)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _wait_for_save(watched: Watched) -> Watched:
    """Waits until something is saved, even if that was during the run. Returns the stamps after it."""
    tell(f"\nWatching {_list_file_names(files_of(watched)) or 'for a save'}. Ctrl-C ends it.")
    if not changed_since(watched):
        # Folders are watched, since many editors save by renaming.
        paths = [Path(read.name) for read in watched]
        folders = {folder for path in paths for folder in (path.parent, path.resolve().parent)}
        folders |= {Path(read.name) for read in watched if read.kind == "folder"}
        events = watchfiles.watch(
            *filter(Path.is_dir, folders), watch_filter=None, recursive=False, step=_QUIET_MS // 2,
            debounce=10 * _QUIET_MS, rust_timeout=500, yield_on_timeout=True, ignore_permission_denied=True,
        )  # fmt: skip
        with closing(events):
            for _ in events:
                if changed_since(watched):
                    break
    stamps = _stamps_once_whole(watched)
    saved = [read for read in watched if stamps[read] != watched[read]]
    tell(f"\n[{time.strftime('%X')}] {_list_file_names(saved) or 'A file'} changed.\n")
    return stamps


def _stamps_once_whole(watched: Watched) -> Watched:
    """Returns the stamps as soon as no save seems to be half done."""
    stamps: Watched = {}
    began = last_change = time.monotonic()
    while True:
        earlier = stamps
        stamps = {read: read.stamp() for read in watched}
        now = time.monotonic()
        if stamps != earlier:
            last_change = now
        is_empty = any(_is_empty(read) for read in watched if stamps[read] != watched[read])
        quiet_ms = _QUIET_MS_IF_EMPTY if is_empty else _QUIET_MS
        if 1000 * (now - last_change) >= quiet_ms or 1000 * (now - began) >= _MOST_WAIT_MS:
            return stamps
        time.sleep(_QUIET_MS / 2000)


def _is_empty(read: Read) -> bool:
    """Returns whether a file has no bytes, or is gone."""
    try:
        return Path(read.name).stat().st_size == 0
    except OSError:
        return read.kind == "file"


def _list_file_names(reads: list[Read]) -> str:
    return listed(dict.fromkeys(Path(read.name).name for read in reads), most=3)


def _describe_changes(before: str, after: str) -> str:
    """Returns the first lines in which two answers differ. Each view leads with its answer, so those say most."""
    lines = _differing_lines(_lines_with_words(before), _lines_with_words(after))
    if not lines:
        return "The same as the last answer."
    shown = ["What changed:", *lines[:_MOST_LINES]]
    if len(lines) > _MOST_LINES:
        shown.append(f"  and {len(lines) - _MOST_LINES} more")
    return "\n".join(shown)


def _lines_with_words(text: str) -> list[str]:
    return [line for line in text.splitlines() if any(map(str.isalnum, line))]


def _differing_lines(old: list[str], new: list[str]) -> list[str]:
    """Returns the lines that differ in more than their spacing, marked - and +, each old one before its new one."""
    old_words = [tuple(line.split()) for line in old]
    new_words = [tuple(line.split()) for line in new]
    lines = []
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old_words, new_words).get_opcodes():
        if kind == "equal":
            continue
        for old_line, new_line in zip_longest(old[start:end], new[new_start:new_end]):
            if old_line:
                lines.append(f"- {old_line}")
            if new_line:
                lines.append(f"+ {new_line}")
    return lines
