"""How long jobs say where they are."""

from collections.abc import Callable

# Called with what is being done, how much is done, and how much there is.
Progress = Callable[[str, float, float], None]


def silent(label: str, done: float, total: float) -> None:
    pass
