"""How long jobs say where they are, and wait their turn."""

import threading
from collections.abc import Callable

# What running a model changes is global, such as the working folder, so threads take turns.
ONE_AT_A_TIME = threading.RLock()
# Called with what is being done, how much is done, and how much there is.
Progress = Callable[[str, float, float], None]


def silent(label: str, done: float, total: float) -> None:
    """Takes a report of progress, and shows nothing."""
