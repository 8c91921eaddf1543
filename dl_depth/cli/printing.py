"""The one way that commands put out a result, a message or their progress."""

import os
import re
import shutil
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from dl_depth.cli.options import Format
from dl_depth.cli.overwriting import check_writable, is_replaceable, refusal, unused_name_beside, with_checksum
from dl_depth.output.document import Detail, Screen, printable
from dl_depth.output.rendering import document_of, render
from dl_depth.output.result import Result
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.files import is_stream, write_bytes
from dl_depth.support.progress import Progress, silent
from dl_depth.support.reads import Reads

DIAGRAMS = ("mermaid", "dot")
_ONLY_FROM = dict.fromkeys(DIAGRAMS, "profile") | {"jsonl": "compare --candidates"}
_FILE_OR_MODULE = re.compile(r"^\s*(.+?):(?![/\\])")
_SUFFIXES = {
    ".txt": "table", ".json": "json", ".csv": "csv", ".md": "markdown", ".tex": "latex", ".html": "html",
    ".htm": "html", ".mmd": "mermaid", ".dot": "dot", ".gv": "dot", ".log": "table", "": "table",
    ".jsonl": "jsonl",
}  # fmt: skip


@dataclass
class Printer:
    """Checks where a result is to go before the work starts, and puts it there after."""

    format: str
    output: Path | None = None
    plot: Path | None = None
    force: bool = False
    before_showing: Callable[[Result, Detail | None], None] | None = None
    reads: Reads = field(default_factory=Reads)  # of the work, none of which its result may replace

    def __post_init__(self) -> None:
        self.output = None if str(self.output) == "-" else self.output
        if self.force and not (self.output or self.plot):
            raise DlDepthError("--force replaces the file of -o or --plot. Name one, or leave it out.")
        if self.output is None and sys.stdout is None:
            raise DlDepthError("Standard output is closed. Open it, or write the result to a file with -o.")
        if self.plot:
            from dl_depth.output.formats.plots import check_plot_file

            check_plot_file(self.plot)
            if self.output and self.output.resolve() == self.plot.resolve():
                raise DlDepthError("-o and --plot name the same file. Give each its own.")
        if self.output:
            check_writable(self.output, may_replace=self.force or self.format == "jsonl")  # which is resumed
        if self.plot:
            check_writable(self.plot, may_replace=self.force)

    def protect(self, *arguments: Any) -> None:
        """Refuses to write to a file that an argument of the command names, even with --force."""
        texts = [str(it) for argument in arguments for it in (argument if isinstance(argument, list) else [argument])]
        texts += [text.partition("=")[2] for text in texts]  # without a label
        names = {it for text in texts for it in (text, re.split("[(@]", text)[0], *_FILE_OR_MODULE.findall(text))}
        names |= {f"{name.replace('.', '/')}.py" for name in names}
        self.protect_files(name for name in names if os.path.isfile(os.path.expanduser(name)))  # noqa: PTH111, PTH113 (they never raise)

    def protect_files(self, files: Iterable[str | Path], why: str = "this command reads") -> None:
        """Refuses to write to any of these files, even with --force, and even if it is yet to be made."""
        for file in files:
            for path in (self.output, self.plot):
                if path and _is_same(path, Path(file).expanduser()):
                    raise refusal(path, why, "Choose another name.")

    @contextmanager
    def protecting_what_is_read(self) -> Iterator[None]:
        """Notes the files that the work opens, such as a model's config, so that the result replaces none."""
        if self.format != "jsonl" and any(path and path.is_file() for path in (self.output, self.plot)):
            with self.reads.recording():
                yield
        else:
            yield

    def show(self, result: Result, detail: Detail | None = None) -> None:
        if self.before_showing:
            self.before_showing(result, detail)
        screen = screen_of(sys.stdout) if self.format == "table" and not self.output else None
        self.write(render(result, self.format, detail, screen))
        if self.plot:
            from dl_depth.output.formats.plots import draw_plot

            image = draw_plot(document_of(result, Detail()).charts, self.plot)
            self._save(self.plot, image, self.plot.suffix.lower()[1:])

    def _save(self, path: Path, result: bytes, format: str) -> None:
        if is_stream(path):
            write_bytes(path, result)
            return
        with self.reads.paused():
            self.protect_files(read.name for read in self.reads.stamps if read.kind == "file")
            target = path if self.force or is_replaceable(path) else unused_name_beside(path)
            write_bytes(target, with_checksum(result, format))
        if target != path:
            raise DlDepthError(f"{path} was edited while this command ran, so it is kept. The result is in {target}.")

    def tell_hidden(self, messages: Iterable[str]) -> None:
        """Why a command failed, when its result went to a file or a program."""
        if self.output or self.format != "table":
            for message in messages:
                tell(message)

    def write(self, text: str) -> None:
        if self.output:
            self._save(self.output, text.encode(), self.format)
            return
        if self.format != "table" and not sys.stdout.isatty() and hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(encoding="utf-8")  # a file, whatever the terminal can show
        try:
            sys.stdout.write(_inert(text, is_json=self.format.startswith("json")))
            sys.stdout.flush()
        except OSError as error:
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python flushes again at exit
            if not isinstance(error, BrokenPipeError):
                raise DlDepthError(f"Cannot write the result: {error.strerror}.") from error


def _is_same(path: Path, other: Path) -> bool:
    with suppress(OSError, ValueError, RuntimeError):
        return path.resolve() == other.resolve() or path.samefile(other)
    return False


def format_for(format: Format | None, as_json: bool, output: Path | None, command: str = "") -> str:
    if as_json and format not in (None, Format("json")):
        raise DlDepthError("--json and --format ask for different formats. Keep one.")
    chosen = "json" if as_json else format.value if format else _SUFFIXES.get(output.suffix.lower() if output else "")
    if chosen is None:
        suffixes = listed(list(_SUFFIXES)[:6], "or")
        raise DlDepthError(f"No format has the suffix of {output}. Use {suffixes}, or --format.")
    if (writer := _ONLY_FROM.get(chosen)) and writer.split()[0] != command:
        raise DlDepthError(f"Only `dldepth {writer}` writes {chosen}. Choose another format.")
    return chosen


def keep_stdout_for_results() -> None:
    """Lets only `sys.stdout` reach the real standard output. Extensions and child processes get standard error."""
    if sys.stdout is not None and sys.stderr is not None:
        results = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
        os.dup2(2, 1)
        sys.stdout = results


def screen_of(stream: TextIO) -> Screen:
    wants_colour = (stream.isatty() and os.environ.get("TERM") != "dumb") or bool(os.environ.get("FORCE_COLOR"))
    width = shutil.get_terminal_size().columns
    with suppress(OSError, ValueError):
        width = width if "COLUMNS" in os.environ else os.get_terminal_size(stream.fileno()).columns or width
    if not stream.isatty() and "COLUMNS" not in os.environ:
        width = 80
    is_unicode = "utf" in (stream.encoding or "").lower()
    return Screen(max(width, 60), wants_colour and not os.environ.get("NO_COLOR"), is_unicode)


def _inert(text: str, *, is_json: bool = False) -> str:
    """GitHub's runner obeys `::command::` at the start of a line, and `##[command]` anywhere."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return text
    text = re.sub(r"(?m)^((?:\s|\x1b\[[0-9;]*m)*)::", r"\1\\::", text)
    return text.replace("##[", "#\\u0023[" if is_json else "## [")


def tell(message: str) -> None:
    """A message for the user, on standard error. A terminal gets it wrapped, and a log in whole lines."""
    with suppress(OSError, AttributeError):  # standard error may be closed
        lines = list(map(printable, message.split("\n")))
        if sys.stderr.isatty():
            lines = [textwrap.fill(line, screen_of(sys.stderr).width, break_on_hyphens=False) for line in lines]
        sys.stderr.write(_inert("\n".join(lines)) + "\n")
        sys.stderr.flush()


def tell_error(error: Exception, arguments: list[str] | None = None) -> None:
    if "--debug" in (arguments or sys.argv):
        traceback.print_exception(error)
    if isinstance(error, DlDepthError):
        tell(f"Error: {error}")
    elif isinstance(error, OSError) and error.strerror:
        tell(f"Error: {error.strerror}{f': {error.filename}' if error.filename else ''}.")
    else:
        cause = f"{type(error).__name__}: {error}"
        tell(f"Error: dldepth itself failed ({cause}). Please report it, with the output of --debug.")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """On a terminal only. Messages told meanwhile scroll above the bar."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield silent
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda label, done, total: bar.update(task, description=printable(label), completed=done, total=total)
