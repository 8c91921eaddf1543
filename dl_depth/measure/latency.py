"""Times the forward pass, with nothing watching it."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from dl_depth.capture import devices, isolation
from dl_depth.capture.execution import ready_to_run, run_forward
from dl_depth.capture.subject import Subject
from dl_depth.graph.nodes import Graph
from dl_depth.results.report import Latency

_WARM_UP_RUNS = 3
_FEWEST_RUNS, _MOST_RUNS = 5, 1000
_SECONDS = 2.0


def measure_latency(subject: Subject, graph: Graph, device: torch.device | None, threads: int | None = None) -> Latency:
    device = device or torch.device("cpu")
    with isolation.global_state_restored(device):
        return in_turns([timed_pass(subject, graph, device, threads)], device)[0]


def milliseconds_of(work: Callable[[], object], device: torch.device) -> float:
    devices.synchronize(device)
    start = time.perf_counter()
    work()
    devices.synchronize(device)
    return (time.perf_counter() - start) * 1000


def timed_pass(subject: Subject, graph: Graph, device: torch.device, threads: int | None = None) -> Callable[[], float]:
    """Builds the model and warms it up. The result runs it once, and gives the milliseconds."""
    model, arguments = ready_to_run(subject, graph, device, "--latency")
    forward = subject.entry_point(model)
    if threads:  # after the build, which may set its own
        torch.set_num_threads(threads)

    def watching() -> AbstractContextManager[None]:
        """Watching for a GPU's name would slow every operator, so it is done only for a model that names one."""
        return subject.running_on(device) if subject.names_a_gpu else nullcontext()

    def run() -> float:
        with watching(), torch.set_grad_enabled(subject.needs_gradients):
            args, kwargs = arguments.to(device)  # afresh, since a model may write into its input
            return milliseconds_of(lambda: forward(*args, **kwargs), device)

    with watching(), torch.set_grad_enabled(subject.needs_gradients):
        for _ in range(_WARM_UP_RUNS):
            run_forward(subject, model, arguments.to(device))
    return run


def in_turns(passes: Sequence[Callable[[], float]], device: torch.device, threads: int | None = None) -> list[Latency]:
    """The passes take turns, so that all meet the same heat and the same load on the machine."""
    if threads:  # closing a model restores the number that it was opened with
        torch.set_num_threads(threads)
    rounds: list[list[float]] = []
    spent = 0.0
    while len(rounds) < _FEWEST_RUNS or (spent < _SECONDS * 1000 * len(passes) and len(rounds) < _MOST_RUNS):
        rounds.append([run() for run in passes])
        spent += sum(rounds[-1])
    return [summary(times, device) for times in zip(*rounds, strict=True)]


def summary(times: Sequence[float], device: torch.device) -> Latency:
    low, median, high = (round(value, 4) for value in statistics.quantiles(times, method="inclusive"))
    return Latency(
        device=str(device), runs=len(times), median_ms=median, quartiles_ms=[low, high], min_ms=round(min(times), 4),
        threads=torch.get_num_threads(),
    )  # fmt: skip
