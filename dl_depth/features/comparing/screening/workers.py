"""Runs candidates in other processes. One that kills its process is a failure, and the rest go on."""

import gc
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pickle import PicklingError
from typing import Any, NamedTuple, TypeVar

from dl_depth.features.comparing.screening.job import Job
from dl_depth.features.comparing.screening.result import Row
from dl_depth.support.errors import DlDepthError
from dl_depth.support.interpreter import with_stack_room
from dl_depth.support.processes import can_fork, describe_exit, when_parent_ends

T = TypeVar("T")
Task = tuple[int, Mapping[str, Any]]  # a candidate's index, and its values
_AHEAD = 4  # candidates that a process is given, so that it works on while its rows wait


class NoResult(NamedTuple):
    """Why a process gave no result for a candidate."""

    message: str


class Workers:
    """Up to `count` processes, each started when there is work for it, and ended by `close`."""

    def __init__(self, job: Job, count: int) -> None:
        self._job = job
        self._count = count
        self._workers: list[_Worker] = []

    def close(self) -> None:
        while self._workers:
            self._workers.pop().end()

    def results(self, work: Callable[..., T], tasks: Iterable[Task]) -> Iterator[tuple[Task, T | NoResult]]:
        """Yields each task with `work(job, index, candidate)`, in the order in which they finish."""
        pending = iter(tasks)
        orphans: deque[Task] = deque()  # that were waiting in a process when it died
        while True:
            self._hand_out(work, orphans, pending)
            busy = {worker.connection: worker for worker in self._workers if worker.tasks}
            if not busy:
                return
            for connection in wait(busy):
                worker = busy[connection]
                task = worker.tasks.popleft()
                try:
                    result = worker.connection.recv()
                    worker.is_fresh = False
                except (EOFError, OSError):
                    self._workers.remove(worker)
                    orphans.extend(worker.tasks)
                    worker.process.join(1)
                    result = NoResult(f"The process that ran it {worker.end()}.")
                    if not worker.is_fresh:  # an earlier candidate may be to blame
                        self._start().give(work, task)
                        continue
                yield task, result

    def _hand_out(self, work: Callable[..., Any], orphans: deque[Task], pending: Iterator[Task]) -> None:
        """Gives the processes tasks, the orphans first, until they have enough ahead of them or none is left."""
        while sum(len(worker.tasks) for worker in self._workers) < _AHEAD * self._count:
            task = orphans.popleft() if orphans else next(pending, None)
            if task is None:
                return
            self._least_busy().give(work, task)

    def _least_busy(self) -> "_Worker":
        if len(self._workers) < self._count and all(worker.tasks for worker in self._workers):
            return self._start()
        return min(self._workers, key=lambda worker: len(worker.tasks))

    def _start(self) -> "_Worker":
        self._workers.append(_Worker(self._job))
        return self._workers[-1]


def rows_from_workers(job: Job, tasks: Iterable[Task], count: int) -> Generator[Row, None, None]:
    """Yields each task's row, in the order in which they finish."""
    workers = Workers(job, count)
    try:
        for task, result in workers.results(Job.profile, tasks):
            yield job.blank_row(*task, result.message) if isinstance(result, NoResult) else result
    finally:
        workers.close()


class _Worker:
    """One process, and the tasks that it has been given and has not answered."""

    def __init__(self, job: Job) -> None:
        # A fork starts with torch imported, but can use neither CUDA nor more than one thread.
        forks = can_fork() and job.device is None and not job.plan.latency
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs), daemon=True)
        with _sending():
            self.process.start()
        theirs.close()
        self.tasks: deque[Task] = deque()
        self.is_fresh = True  # it has answered nothing yet

    def give(self, work: Callable[..., Any], task: Task) -> None:
        self.tasks.append(task)
        with _sending(), suppress(OSError):  # its death shows when it is next read
            self.connection.send((work, task))

    def end(self) -> str:
        """Kills the process if it still runs, and returns how it ended."""
        self.process.kill()
        self.process.join()
        self.connection.close()
        return describe_exit(self.process.exitcode)


@contextmanager
def _sending() -> Iterator[None]:
    """Turns a failure to pickle into an error that says what to do."""
    try:
        yield
    except (PicklingError, AttributeError, TypeError) as error:
        raise DlDepthError(
            f"Other processes cannot be given this: {error}. Use one job, or names for such values."
        ) from error


def _serve(job: Job, connection: Connection) -> None:
    """Does the work that comes over the connection, until the parent ends this process."""
    import torch

    when_parent_ends(lambda: os._exit(0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdout = sys.stderr = sys.__stderr__  # a progress bar may have taken these
    if not job.plan.latency:
        torch.set_num_threads(1)
        # More would slow the other jobs, and would hang a fork of a process that has used OpenMP.
        vars(torch)["set_num_threads"] = lambda count: None
    gc.freeze()
    gc.set_threshold(20_000)
    with suppress(EOFError, OSError):
        while True:
            work, task = connection.recv()
            try:
                result = with_stack_room(work, job, *task)
            except DlDepthError as error:
                result = NoResult(str(error))
            connection.send(result)
