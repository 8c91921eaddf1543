"""Adjusts CPython while a model runs: its stack of frames, its garbage collector, and attributes of its objects."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

_Result = TypeVar("_Result")
SCRIPT_THREAD = "script"  # the name of the thread in which `run:` runs a script, and leaves it stopped

# Like `id`, a number that no other live object has. `id` raises an audit event, and so is several times slower in a
# process that listens to those, as a screen's does.
identity: Callable[[object], int] = object.__hash__


def with_stack_room(work: Callable[..., _Result], *args: object) -> _Result:
    """Calls `work` with room for some thousands of frames in one block of memory.

    CPython keeps frames in blocks of 16 kB, and unmaps a block as soon as it is empty. A loop whose calls cross the
    end of one makes two system calls and a page fault for each, which can double the time of a pass.
    """
    return work(*args)


# A frame of this many words gets a block of twice the size, and leaves the other half to those that follow it.
with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=2**16)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the garbage collector off while the context lasts, and then puts it back as it was."""
    resume = gc.enable if gc.isenabled() else gc.disable
    try:
        gc.disable()
        yield
    finally:
        resume()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an attribute another value while the context lasts."""
    original = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, original)


def release_free_memory() -> None:
    """Asks the C library to give its free pages back to the system.

    glibc keeps the pages that it touched between skipped tensors, which adds gigabytes over hundreds of models.
    """
    import ctypes

    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
