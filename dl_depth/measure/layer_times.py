"""Times each layer, in turns with passes that nothing watches."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.profiler import profile, record_function
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from dl_depth.capture.execution import ready_to_run, run_forward
from dl_depth.capture.subject import Subject
from dl_depth.graph.module_paths import ancestors
from dl_depth.graph.nodes import Graph
from dl_depth.measure.latency import milliseconds_of, summary
from dl_depth.operators import torch_private
from dl_depth.operators.registry import short_name
from dl_depth.results.report import Latency
from dl_depth.results.timing import LayerTime, layer_time

_WARM_UP_RUNS = 3
_FEWEST_ROUNDS, _SECONDS = 5, 3.0
_ROUND_MS, _MOST_REPEATS = 30, 10  # a quick pass is repeated within a round, since the first finds cold caches
_MODULE, _PASS = "dldepth module ", "dldepth pass"
Run = Callable[[Callable[[], Any]], float]  # runs one pass, inside the context that it is given a maker of


class Row(NamedTuple):
    module: str
    op: str = ""  # empty for all that a leaf module does


def time_layers(
    subject: Subject, graph: Graph, device: torch.device, threads: int | None
) -> tuple[Latency, list[LayerTime]]:
    """The undisturbed pass, and its layers, slowest first. The caller restores torch's global state."""
    model, arguments = ready_to_run(subject, graph, device, "--latency")
    forward = subject.entry_point(model)
    if threads:
        torch.set_num_threads(threads)

    def run(marked: Callable[[], Any] = nullcontext) -> float:
        args, kwargs = arguments.to(device)  # afresh, since a model may write into its input

        def work() -> None:
            with marked():
                forward(*args, **kwargs)

        return milliseconds_of(work, device)

    watcher = _Watcher(model, graph, device, run)
    times: list[float] = []
    passes: list[dict[Row, float]] = []
    watching = subject.running_on(device) if subject.names_a_gpu else nullcontext()
    with watching, torch.set_grad_enabled(subject.needs_gradients):
        for _ in range(_WARM_UP_RUNS - 1):
            run_forward(subject, model, arguments.to(device))
        repeats = min(int(_ROUND_MS / run()) + 1, _MOST_REPEATS)
        deadline = time.perf_counter() + _SECONDS
        while len(times) < _FEWEST_ROUNDS * repeats or time.perf_counter() < deadline:
            times += [run() for _ in range(repeats)]
            passes += watcher.passes(repeats)
    rows = dict.fromkeys(row for timed in passes for row in timed)
    medians = {row: statistics.median(timed.get(row, 0.0) for timed in passes) for row in rows}
    return summary(times, device), _described(medians, graph)


def _described(times: dict[Row, float], graph: Graph) -> list[LayerTime]:
    macs = _macs_by_row(times, graph)
    rows = [
        layer_time(
            row.module,
            f"{row.module}:{row.op}".strip(":"),
            row.op or graph.module_types.get(row.module, ""),
            ms,
            macs[row],
        )
        for row, ms in times.items()
        if ms or macs[row]
    ]
    return sorted(rows, key=lambda row: -row.ms)


def _macs_by_row(times: dict[Row, float], graph: Graph) -> Counter[Row]:
    """An unwatched pass may run one fused operator for several of the graph's, as torch's attention modules do.

    Their MACs go to the slowest operator that the graph lacks, in the nearest module that has one.
    """
    recorded = [(Row(graph.calls[node.call].module, node.called_as.partition(".")[0]), node) for node in graph.nodes]
    unknown = times.keys() - {row for row, _ in recorded}
    fused = {row.module: row for row in sorted(unknown, key=times.__getitem__)}
    macs: Counter[Row] = Counter()
    for row, node in recorded:
        if node.cost.macs:
            nearest = (fused[module] for module in ancestors(row.module) if module in fused)
            macs[row if row in times else next(nearest, row)] += node.cost.macs
    return macs


class _Watcher:
    """Runs passes, and gives the milliseconds of each row in each."""

    def __init__(self, model: nn.Module, graph: Graph, device: torch.device, run: Run) -> None:
        self._paths = {id(module): torch_private.public_path(path) for path, module in model.named_modules()}
        self._leaves = {call.module for call in graph.calls if call.is_leaf and call.module}
        self._on_gpu = device.type == "cuda"
        self._run = run

    def passes(self, count: int) -> list[dict[Row, float]]:
        if self._on_gpu:
            return self._profiled(count)
        # The profiler's own work would double the time of a small layer, so it only tells functions apart.
        clocked = [self._clocked() for _ in range(count)]
        return [functions | leaves for leaves, functions in zip(clocked, self._profiled(count), strict=True)]

    def _clocked(self) -> dict[Row, float]:
        """Leaf modules, with their Python and whatever they run outside torch."""
        found: dict[Row, float] = defaultdict(float)
        starts: list[float] = []

        def leave(path: str) -> None:
            seconds = time.perf_counter() - starts.pop()
            if not starts:
                found[Row(path)] += 1000 * seconds

        leaves = {key: path for key, path in self._paths.items() if path in self._leaves}
        with _following(leaves, lambda _: starts.append(time.perf_counter()), leave):
            self._run(nullcontext)
        return found

    def _profiled(self, count: int) -> list[dict[Row, float]]:
        marks: list[record_function] = []
        marking = _following(
            self._paths,
            lambda path: marks.append(record_function(_MODULE + path).__enter__()),
            lambda _: marks.pop().__exit__(None, None, None),
        )
        recording = profile(use_kineto=True, use_device="cuda" if self._on_gpu else None)
        with torch_private.quiet_profiler(), recording, marking:
            for _ in range(count):
                self._run(lambda: record_function(_PASS))
        marked = (event for event in recording.function_events if event.name == _PASS)
        return [self._rows(event) for event in marked if event.device_type == torch.autograd.DeviceType.CPU]

    def _rows(self, whole: Any) -> dict[Row, float]:
        found: dict[Row, float] = defaultdict(float)
        pending = [(event, "") for event in whole.cpu_children]
        while pending:
            event, module = pending.pop()
            is_module = event.name.startswith(_MODULE)
            module = event.name.removeprefix(_MODULE) if is_module else module
            if module in self._leaves or (not is_module and "::" in event.name):
                microseconds = event.device_time_total if self._on_gpu else event.cpu_time_total
                found[Row(module, "" if is_module else short_name(event.name))] += microseconds / 1000
            else:
                pending += [(child, module) for child in event.cpu_children]
        return found


@contextmanager
def _following(paths: dict[int, str], enter: Callable[[str], None], leave: Callable[[str], None]) -> Iterator[None]:
    """Through torch's global hooks, since a hook of its own takes a transformer layer off its fused path."""

    def hook(action: Callable[[str], None]) -> Callable[..., None]:
        return lambda module, *_: action(paths[id(module)]) if id(module) in paths else None

    with register_module_forward_pre_hook(hook(enter)), register_module_forward_hook(hook(leave), always_call=True):
        yield
