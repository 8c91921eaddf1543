"""What a script prints, and what it would read from the keyboard."""

import re
import time
from collections.abc import Callable
from typing import Any, NoReturn, TextIO

_MOST_KEPT = 4000  # characters
_LINES_SHOWN = 6
_LONGEST_LINE = 300
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Transcript:
    """A stream that passes all on, and remembers the end of it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._end = ""
        self.last_written = time.monotonic()

    def write(self, text: str) -> int:
        count = self._stream.write(text)
        self._end = (self._end + text)[-_MOST_KEPT:]
        self.last_written = time.monotonic()
        return count

    def close(self) -> None:
        """Does nothing, since the stream is not the script's."""

    def end_line(self) -> None:
        """Ends the line that the script was stopped in, such as a progress bar's."""
        if self._end and not self._end.endswith("\n"):
            self._stream.write("\n")

    def last_lines(self) -> list[str]:
        """Returns the last lines, each as a terminal would have left it."""
        lines = [line.rstrip().rpartition("\r")[2] for line in _ESCAPES.sub("", self._end).split("\n")]
        return [line[:_LONGEST_LINE] for line in lines if line.strip()][-_LINES_SHOWN:]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class NoKeyboard:
    """Stands for standard input. Any read calls `stop`."""

    encoding = "utf-8"
    closed = False

    def __init__(self, stop: Callable[[], NoReturn]) -> None:
        self._stop = stop
        self.buffer = self

    def read(self, *_: Any) -> NoReturn:
        self._stop()

    readline = readlines = __iter__ = read

    def isatty(self) -> bool:
        return False

    def fileno(self) -> NoReturn:
        raise OSError("standard input is not given to the script")

    def close(self) -> None:
        """Does nothing. A forked process calls it."""
