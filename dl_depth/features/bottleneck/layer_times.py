"""Times each layer, in turns with passes that nothing watches."""

import itertools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd.profiler import profile, record_function
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from dl_depth.engine.graph.module_paths import ancestors
from dl_depth.engine.graph.trace import Trace
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.registry import short_name
from dl_depth.features.bottleneck.result import LayerTime, layer_time
from dl_depth.features.hardware.latency import TimedPass, in_turns, summary
from dl_depth.features.hardware.measured import Latency

_ROUND_MS, _MOST_REPEATS = 30, 10  # a quick pass is repeated within a round, since the first finds cold caches
_MODULE, _PASS = "dldepth module ", "dldepth pass"


class Row(NamedTuple):
    module: str
    op: str = ""  # empty for all that a leaf module does


def time_layers(run: TimedPass, trace: Trace) -> tuple[Latency, list[LayerTime]]:
    """The undisturbed pass, and its layers, slowest first."""
    watcher, repeats = _Watcher(run, trace), min(int(_ROUND_MS / run()) + 1, _MOST_REPEATS)
    turns: list[Callable[[], list[Any]]] = [lambda: [run() for _ in range(repeats)], lambda: watcher.passes(repeats)]
    # On a GPU the profiler stays attached once it has run, and slows each launch. So it must come last there.
    results = [in_turns([turn], 0.75)[0] for turn in turns] if run.device.type == "cuda" else in_turns(turns, 1.5)
    times, passes = (list(itertools.chain(*rounds)) for rounds in results)
    rows = dict.fromkeys(row for timed in passes for row in timed)
    medians = {row: statistics.median(timed.get(row, 0.0) for timed in passes) for row in rows}
    return summary(times, run.device), _described(medians, trace)


def _described(times: dict[Row, float], trace: Trace) -> list[LayerTime]:
    macs = _macs_by_row(times, trace)
    rows = [
        layer_time(
            row.module, ":".join(filter(None, row)), row.op or trace.module_types.get(row.module, ""), ms, macs[row]
        )
        for row, ms in times.items()
        if ms or macs[row]
    ]
    return sorted(rows, key=lambda row: -row.ms)


def _macs_by_row(times: dict[Row, float], trace: Trace) -> Counter[Row]:
    """An unwatched pass may run one fused operator for several of the graph's, as torch's attention modules do.

    Their MACs go to the slowest operator that the graph lacks, in the nearest module that has one.
    """
    recorded = [(Row(trace.calls[node.call].module, node.called), node) for node in trace.nodes]
    unknown = times.keys() - {row for row, _ in recorded}
    fused = {row.module: row for row in sorted(unknown, key=times.__getitem__)}
    macs: Counter[Row] = Counter()
    for row, node in recorded:
        if node.macs:
            nearest = (fused[module] for module in ancestors(row.module) if module in fused)
            macs[row if row in times else next(nearest, row)] += node.macs
    return macs


class _Watcher:
    """Runs passes, and gives the milliseconds of each row in each."""

    def __init__(self, run: TimedPass, trace: Trace) -> None:
        self._paths = {id(module): torch_private.public_path(path) for path, module in run.module.named_modules()}
        self._leaves = {call.module for call in trace.calls if call.is_leaf and call.module}
        self._on_gpu = run.device.type == "cuda"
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
            self._run()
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
