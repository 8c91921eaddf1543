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
from dl_depth.features.bottleneck.result import LayerTime, layer_time, slowest_first
from dl_depth.features.hardware.latency import TimedPass, in_turns, summary
from dl_depth.features.hardware.measured import Latency

# A quick pass is repeated within a round, since the first finds cold caches.
_ROUND_MS = 30
_MOST_REPEATS = 10
# The names under which a module's call and a whole pass appear in the profiler's events.
_MODULE = "dldepth module "
_PASS = "dldepth pass"


class _LayerKey(NamedTuple):
    """What one time is of: a leaf module, or one function in another module's forward."""

    module: str
    op: str = ""  # empty for all that a leaf module does


def time_layers(run: TimedPass, trace: Trace) -> tuple[Latency, list[LayerTime]]:
    """Returns the latency of the undisturbed pass, and the median time of each layer, slowest first."""
    timer = _LayerTimer(run, trace)
    repeats = min(int(_ROUND_MS / run()) + 1, _MOST_REPEATS)
    turns: list[Callable[[], list[Any]]] = [
        lambda: [run() for _ in range(repeats)],
        lambda: timer.time_passes(repeats),
    ]
    if run.device.type == "cuda":
        # On a GPU the profiler stays attached once it has run, and slows each launch. So it must come last there.
        plain_rounds, watched_rounds = (in_turns([turn], 0.75)[0] for turn in turns)
    else:
        plain_rounds, watched_rounds = in_turns(turns, 1.5)
    pass_times = list(itertools.chain(*plain_rounds))
    watched_passes = list(itertools.chain(*watched_rounds))
    keys = dict.fromkeys(key for times in watched_passes for key in times)
    medians = {key: statistics.median(times.get(key, 0.0) for times in watched_passes) for key in keys}
    return summary(pass_times, run.device), _ranked_rows(medians, trace)


def _ranked_rows(times: dict[_LayerKey, float], trace: Trace) -> list[LayerTime]:
    """Returns a row, with its name, type and MACs, for each layer that has any time or MACs."""
    macs = _macs_by_layer(times, trace)
    rows = []
    for key, ms in times.items():
        if ms or macs[key]:
            name = ":".join(filter(None, key))
            kind = key.op or trace.module_types.get(key.module, "")
            rows.append(layer_time(key.module, name, kind, ms, macs[key]))
    return slowest_first(rows)


def _macs_by_layer(times: dict[_LayerKey, float], trace: Trace) -> Counter[_LayerKey]:
    """Assigns the MACs of the trace's operators to the layers that were timed.

    An unwatched pass may run one fused operator for several of the graph's, as torch's attention modules do.
    Their MACs go to the slowest operator that the graph lacks, in the nearest module that has one.
    """
    recorded = [(_LayerKey(trace.calls[node.call].module, node.called), node) for node in trace.nodes]
    unrecorded = times.keys() - {key for key, _ in recorded}
    fused = {key.module: key for key in sorted(unrecorded, key=times.__getitem__)}
    macs: Counter[_LayerKey] = Counter()
    for key, node in recorded:
        if not node.macs:
            continue
        if key not in times:
            key = next((fused[module] for module in ancestors(key.module) if module in fused), key)
        macs[key] += node.macs
    return macs


class _LayerTimer:
    """Runs passes, and measures the milliseconds of each layer in each."""

    def __init__(self, run: TimedPass, trace: Trace) -> None:
        self._paths = {id(module): torch_private.public_path(path) for path, module in run.module.named_modules()}
        self._leaves = {call.module for call in trace.calls if call.is_leaf and call.module}
        self._on_gpu = run.device.type == "cuda"
        self._run = run

    def time_passes(self, count: int) -> list[dict[_LayerKey, float]]:
        """Returns the times of the layers in each of `count` passes."""
        if self._on_gpu:
            return self._profile_passes(count)
        # The profiler's own work would double the time of a small layer, so it only tells functions apart.
        clocked = [self._clock_leaves() for _ in range(count)]
        return [functions | leaves for leaves, functions in zip(clocked, self._profile_passes(count), strict=True)]

    def _clock_leaves(self) -> dict[_LayerKey, float]:
        """Times the leaf modules in one pass by the clock, with their Python and whatever they run outside torch."""
        found: dict[_LayerKey, float] = defaultdict(float)
        starts: list[float] = []

        def leave(path: str) -> None:
            seconds = time.perf_counter() - starts.pop()
            if not starts:
                found[_LayerKey(path)] += 1000 * seconds

        leaves = {key: path for key, path in self._paths.items() if path in self._leaves}
        with _module_hooks(leaves, lambda _: starts.append(time.perf_counter()), leave):
            self._run()
        return found

    def _profile_passes(self, count: int) -> list[dict[_LayerKey, float]]:
        """Times every layer in `count` passes with torch's profiler."""
        marks: list[record_function] = []
        marking = _module_hooks(
            self._paths,
            lambda path: marks.append(record_function(_MODULE + path).__enter__()),
            lambda _: marks.pop().__exit__(None, None, None),
        )
        recording = profile(use_kineto=True, use_device="cuda" if self._on_gpu else None)
        with torch_private.quiet_profiler(), recording, marking:
            for _ in range(count):
                self._run(lambda: record_function(_PASS))
        marked = (event for event in recording.function_events if event.name == _PASS)
        return [self._times_within(event) for event in marked if event.device_type == torch.autograd.DeviceType.CPU]

    def _times_within(self, pass_event: Any) -> dict[_LayerKey, float]:
        """Adds up the profiler's events under one pass, by leaf module or by operator outside the leaves."""
        found: dict[_LayerKey, float] = defaultdict(float)
        pending = [(event, "") for event in pass_event.cpu_children]
        while pending:
            event, module = pending.pop()
            is_module = event.name.startswith(_MODULE)
            if is_module:
                module = event.name.removeprefix(_MODULE)
            if module in self._leaves or (not is_module and "::" in event.name):
                microseconds = event.device_time_total if self._on_gpu else event.cpu_time_total
                found[_LayerKey(module, "" if is_module else short_name(event.name))] += microseconds / 1000
            else:
                pending += [(child, module) for child in event.cpu_children]
        return found


@contextmanager
def _module_hooks(paths: dict[int, str], enter: Callable[[str], None], leave: Callable[[str], None]) -> Iterator[None]:
    """Calls `enter` and `leave` with a module's path around each of its calls. `paths` is by the module's id.

    It uses torch's global hooks, since a hook of its own takes a transformer layer off its fused path.
    """

    def hook(action: Callable[[str], None]) -> Callable[..., None]:
        def on_call(module: torch.nn.Module, *_: Any) -> None:
            if id(module) in paths:
                action(paths[id(module)])

        return on_call

    with register_module_forward_pre_hook(hook(enter)), register_module_forward_hook(hook(leave), always_call=True):
        yield
