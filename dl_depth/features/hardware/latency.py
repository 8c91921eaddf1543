"""Times forward passes, with nothing watching them."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch

from dl_depth.engine.capture import devices, isolation
from dl_depth.engine.capture.forward import forward_trace
from dl_depth.engine.capture.open_model import OpenModel, bytes_to_run
from dl_depth.features.hardware.measured import Latency

T = TypeVar("T")
SECONDS = 2.0  # for each model
WARM_UP_RUNS = 3
_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 1000


def in_turns(runs: Sequence[Callable[[], T]], share: float = 1) -> list[tuple[T, ...]]:
    """Calls the functions in turn, for this share of the usual time, and returns the results of each.

    By taking turns, all meet the same heat and load.
    """
    rounds: list[list[T]] = []
    deadline = time.perf_counter() + share * SECONDS
    while len(rounds) < _FEWEST_ROUNDS or (time.perf_counter() < deadline and len(rounds) < _MOST_ROUNDS):
        rounds.append([run() for run in runs])
    return list(zip(*rounds, strict=True))


def milliseconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Runs the work, waits for the device, and returns the time that it took."""
    devices.synchronize(device)
    start = time.perf_counter()
    work()
    devices.synchronize(device)
    return (time.perf_counter() - start) * 1000


class TimedPass:
    """A warm model with real weights, which outlasts its `OpenModel`. A call runs it, and gives the milliseconds."""

    def __init__(self, model: OpenModel, threads: int | None, others: Sequence["TimedPass"] = ()) -> None:
        """`others` are the passes that are held already, whose memory this one must leave room for."""
        self._model = model
        self.device = model.device or devices.CPU
        self.needed = bytes_to_run(forward_trace(model))
        purpose = f"--latency holds all the models at once, so {model.name}" if others else "--latency"
        needed = self.needed + sum(other.needed for other in others)
        self.module, self._arguments = model.ready_to_run(self.device, purpose, needed=needed)
        if threads:  # after the build, which may set its own
            torch.set_num_threads(threads)
        for _ in range(WARM_UP_RUNS):
            with self._watching(), torch.set_grad_enabled(model.needs_gradients):
                model.forward(self.module, self._arguments.to(self.device))

    def _watching(self) -> AbstractContextManager[None]:
        """Returns a context that sends a model that names a GPU to the chosen device.

        Watching for a GPU's name slows every operator, so other models run without it.
        """
        return self._model.running_on(self.device) if self._model.names_a_gpu else nullcontext()

    def __call__(self, marked: Callable[[], AbstractContextManager[object]] = nullcontext) -> float:
        """Runs one pass inside the context that `marked` makes, and returns its milliseconds."""
        model = self._model
        forward = model.entry_point(self.module)

        def work() -> None:
            with self._model.autocast(), marked():
                forward(*args, **kwargs)

        with model.within_memory(model.name), self._watching(), torch.set_grad_enabled(model.needs_gradients):
            args, kwargs = self._arguments.to(self.device)  # afresh, since a model may write into its input
            return milliseconds_of(work, self.device)


def latencies(passes: Sequence[TimedPass], threads: int | None) -> list[Latency]:
    """Times the passes in turns, and returns the latency of each."""
    with isolation.sandbox(passes[0].device):
        if threads:  # closing a model restores the number that it was opened with
            torch.set_num_threads(threads)
        return [summary(times, passes[0].device) for times in in_turns(passes, len(passes))]


def summary(times: Sequence[float], device: torch.device) -> Latency:
    """Returns the median and the spread of these milliseconds."""
    low, median, high = (round(value, 4) for value in statistics.quantiles(times, method="inclusive"))
    return Latency(
        device=str(device), runs=len(times), median_ms=median, quartiles_ms=[low, high], min_ms=round(min(times), 4),
        threads=torch.get_num_threads(),
    )  # fmt: skip
