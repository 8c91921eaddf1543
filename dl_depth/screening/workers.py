"""Rows from other processes. A candidate that kills its process is a row with an error, and the rest go on."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pickle import PicklingError
from typing import Any

from dl_depth.results.screening import Row
from dl_depth.screening.job import Job
from dl_depth.support.errors import DlDepthError
from dl_depth.support.interpreter import with_stack_room

Task = tuple[int, Mapping[str, Any]]
_AHEAD = 4  # candidates that a process is given, so that it works on while its rows wait


class _Worker:
    def __init__(self, job: Job) -> None:
        # A fork starts with torch imported, but can use neither CUDA nor more than one thread.
        forks = sys.platform == "linux" and job.device is None and not job.plan.latency
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs), daemon=True)
        with _sending():
            self.process.start()
        theirs.close()
        self.tasks: deque[Task] = deque()
        self.is_fresh = True

    def give(self, task: Task) -> None:
        self.tasks.append(task)
        with _sending(), suppress(OSError):  # its death shows when it is next read
            self.connection.send(task)

    def end(self) -> str:
        self.process.kill()
        self.process.join()
        self.connection.close()
        code = self.process.exitcode
        return f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


@contextmanager
def _sending() -> Iterator[None]:
    try:
        yield
    except (PicklingError, AttributeError, TypeError) as error:
        raise DlDepthError(
            f"Other processes cannot be given this: {error}. Use one job, or names for such values."
        ) from error


def _end_with_the_parent() -> None:
    wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
    os._exit(0)


def _serve(job: Job, connection: Connection) -> None:
    import torch

    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdout = sys.stderr = sys.__stderr__  # a progress bar may have taken these
    if not job.plan.latency:
        torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(20_000)
    with suppress(EOFError, OSError):
        while True:
            connection.send(with_stack_room(job.row, *connection.recv()))


def rows_from_workers(job: Job, tasks: Iterable[Task], count: int) -> Generator[Row, None, None]:
    """In the order in which they finish."""
    workers: list[_Worker] = []
    pending, again = iter(tasks), deque[Task]()
    try:
        while True:
            while sum(len(it.tasks) for it in workers) < _AHEAD * count:
                if (task := again.popleft() if again else next(pending, None)) is None:
                    break
                workers += [_Worker(job)] if len(workers) < count else []
                min(workers, key=lambda it: len(it.tasks)).give(task)
            if not (busy := {it.connection: it for it in workers if it.tasks}):
                return
            for worker in map(busy.__getitem__, wait(busy)):
                task = worker.tasks.popleft()
                try:
                    row, worker.is_fresh = worker.connection.recv(), False
                except (EOFError, OSError):
                    workers.remove(worker)
                    again.extend(worker.tasks)
                    worker.process.join(1)
                    row = job.blank(*task, f"The process that ran it {worker.end()}.")
                    if not worker.is_fresh:  # an earlier candidate may be to blame
                        workers.append(_Worker(job))
                        workers[-1].give(task)
                        continue
                yield row
    finally:
        for worker in workers:
            worker.end()
