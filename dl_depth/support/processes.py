"""What the helper processes of a screen and of --watch have in common."""

import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import wait


def can_fork() -> bool:
    """Returns whether a fork is safe here. On macOS, system libraries start threads that a fork would break."""
    return sys.platform == "linux"


def when_parent_ends(action: Callable[[], object]) -> None:
    """Calls `action` in a thread as soon as the parent process is gone, however it ended."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_and_act() -> None:
        wait([parent.sentinel])
        action()

    threading.Thread(target=wait_and_act, daemon=True).start()


def describe_exit(code: int) -> str:
    """Returns how a process with this exit code ended, as the rest of a sentence.

    >>> describe_exit(1)
    'exited with code 1'
    """
    if code < 0:
        return f"was killed ({signal.strsignal(-code)})"
    return f"exited with code {code}"
