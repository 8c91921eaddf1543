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
    """This process's place among those that share the work, and its means to talk to them."""

    rank: int = 0
    size: int = 1  # how many there are
    local_rank: int = 0  # among those on this machine
    group: "dist.ProcessGroup | None" = None

    def device(self, name: str | None) -> torch.device:
        """Returns the device of this name, by default a GPU if there is one. Of "cuda", each rank gets its own."""
        if not name:
            name = "cuda" if torch.cuda.is_available() else "cpu"
        if self.size > 1 and name.strip().lower() == "cuda":
            name = f"cuda:{self.local_rank}"
        return parse_device(name)

    def share_of(self, jobs: Iterable[T]) -> Iterator[T]:
        """Returns this rank's jobs. They are dealt out like cards."""
        return itertools.islice(jobs, self.rank, None, self.size)

    def gather(self, items: list[T]) -> list[T]:
        """Waits until all ranks have got here, and returns the items of them all, in the order of the ranks."""
        if self.size == 1:
            return items
        parts: list[list[T]] = [[] for _ in range(self.size)]
        try:
            dist.all_gather_object(parts, items, self.group)
            # gloo's thread needs the GIL to free those tensors, and torch 2.6 holds it while it ends a group.
            dist.barrier(self.group)
        except RuntimeError as error:
            raise DlDepthError(f"Rank {self.rank} has lost touch with another, whose message says why.") from error
        return [item for part in parts for item in part]

    @contextmanager
    def first_on_each_machine(self) -> Iterator[None]:
        """Lets one rank of each machine finish the block before the others begin it, as a download needs."""
        if self.local_rank:
            self.gather([])
        yield
        if not self.local_rank:
            self.gather([])


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Yields this process's place among the ranks. A process group that the caller has made is used, and left open."""
    if _whole_number_in("WORLD_SIZE", 1) == 1 or "RANK" not in os.environ:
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
        yield Ranks(dist.get_rank(), dist.get_world_size(), _whole_number_in("LOCAL_RANK", 0), group)


def _whole_number_in(variable: str, default: int) -> int:
    """Returns the value of an environment variable, or `default` if it is unset or empty."""
    text = os.environ.get(variable, "").strip()
    if text and not text.lstrip("-").isdigit():
        raise DlDepthError(f"The variable {variable} is {text!r}, and no whole number. {_REMEDY}")
    return int(text or default)


def _join_default_group() -> None:
    """Makes torch's default process group from torchrun's variables, or says which of them is wrong."""
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise DlDepthError(
            f"RANK and WORLD_SIZE say that this is one of several ranks, but {missing[0]} is not set. {_REMEDY}"
        )
    if _whole_number_in("RANK", -1) not in range(_whole_number_in("WORLD_SIZE", 1)):
        raise DlDepthError(f"RANK must be a number from 0 to one less than WORLD_SIZE. {_REMEDY}")
    try:
        dist.init_process_group("gloo")
    except (RuntimeError, ValueError) as error:
        raise DlDepthError(f"Cannot join the other ranks ({str(error).splitlines()[0]}). {_REMEDY}") from error


def _leave_default_group() -> None:
    if dist.is_initialized():  # a model's file may have ended it
        dist.destroy_process_group()
