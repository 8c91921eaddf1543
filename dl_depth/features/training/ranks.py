"""Shares training runs, or candidates, among the processes that torchrun starts. Alone, a process is the one rank."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from dl_depth.engine.capture.devices import parse_device
from dl_depth.support.errors import DlDepthError
from dl_depth.support.interpreter import replaced

T = TypeVar("T")
_PATIENCE = timedelta(days=30)  # a rank with short runs waits for the longest
_REMEDY = "Start the command with torchrun, or unset RANK to run it alone."


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1
    local: int = 0
    group: "dist.ProcessGroup | None" = None

    def device(self, name: str | None) -> torch.device:
        name = name or ("cuda" if torch.cuda.is_available() else "cpu")
        return parse_device(f"cuda:{self.local}" if self.size > 1 and name.strip().lower() == "cuda" else name)

    def share_of(self, jobs: Iterable[T]) -> Iterator[T]:
        """They are dealt out like cards."""
        return itertools.islice(jobs, self.rank, None, self.size)

    def gather(self, own: list[T]) -> list[T]:
        """What every rank has, once all have got here."""
        if self.size == 1:
            return own
        parts: list[list[T]] = [[] for _ in range(self.size)]
        try:
            dist.all_gather_object(parts, own, self.group)
            # gloo's thread needs the GIL to free those tensors, and torch 2.6 holds it while it ends a group.
            dist.barrier(self.group)
        except RuntimeError as error:
            raise DlDepthError(f"Rank {self.rank} has lost touch with another, whose message says why.") from error
        return [item for part in parts for item in part]

    @contextmanager
    def first_on_each_machine(self) -> Iterator[None]:
        """For downloads and new folders."""
        if self.local:
            self.gather([])
        yield
        if not self.local:
            self.gather([])


@contextmanager
def joined() -> Iterator[Ranks]:
    """Yields this process's place among the ranks. A process group that the caller has made is used, and left open."""
    if _number("WORLD_SIZE", 1) == 1 or "RANK" not in os.environ:
        yield Ranks()
        return
    with ExitStack() as stack:
        if not dist.is_initialized():
            _join_default_group()
            stack.callback(_leave_default_group)
        # A model's file may make the group when it is imported, and torch refuses a second one.
        stack.enter_context(replaced(dist, "init_process_group", lambda *args, **kwargs: None))
        # Modules that torch imports later keep the default group alive, and a thread of a live group that still
        # holds a tensor aborts the process at exit. A group of our own ends when we let go of it.
        group = cast("dist.ProcessGroup", dist.new_group(timeout=_PATIENCE, backend="gloo"))  # of every rank
        yield Ranks(dist.get_rank(), dist.get_world_size(), _number("LOCAL_RANK", 0), group)


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not text.lstrip("-").isdigit():
        raise DlDepthError(f"The variable {variable} is {text!r}, and no whole number. {_REMEDY}")
    return int(text or default)


def _join_default_group() -> None:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise DlDepthError(
            f"RANK and WORLD_SIZE say that this is one of several ranks, but {missing[0]} is not set. {_REMEDY}"
        )
    if _number("RANK", -1) not in range(_number("WORLD_SIZE", 1)):
        raise DlDepthError(f"RANK must be a number from 0 to one less than WORLD_SIZE. {_REMEDY}")
    try:
        dist.init_process_group("gloo")
    except (RuntimeError, ValueError) as error:
        raise DlDepthError(f"Cannot join the other ranks ({str(error).splitlines()[0]}). {_REMEDY}") from error


def _leave_default_group() -> None:
    if dist.is_initialized():  # a model's file may have ended it
        dist.destroy_process_group()
