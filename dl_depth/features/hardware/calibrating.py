"""Times a fixed set of kernels on this machine, and fits the speed of each kind."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import nn

from dl_depth.engine.capture import devices, isolation
from dl_depth.engine.capture.forward import forward_trace
from dl_depth.engine.capture.request import ModelRequest
from dl_depth.engine.figures.traffic import costs_of
from dl_depth.engine.graph.card import ANY_DTYPE, Hardware
from dl_depth.engine.graph.shapes import Input, Shape, dtype_name
from dl_depth.engine.loaders.loading import open_model
from dl_depth.engine.operators import torch_private
from dl_depth.features.hardware.calibrations import KINDS, CalibrationFile
from dl_depth.features.hardware.fitting import Measurement, Term, TimingModel
from dl_depth.features.hardware.kernels import Kernel, kernels_of, operation_of
from dl_depth.features.hardware.latency import milliseconds_of
from dl_depth.features.hardware.probes import Probe, probes
from dl_depth.features.hardware.speeds import constants
from dl_depth.support.progress import Progress
from dl_depth.support.units import counted

SECONDS = 45.0
_FEWEST_ROUNDS = 3
_HEAD_START = 10**6  # cycles that a GPU idles while the host launches the kernels of a probe


def calibrate_device(name: str, device: torch.device, threads: int | None, progress: Progress) -> CalibrationFile:
    """Times the probes on the device, in float32 and on a GPU in float16 too, and returns the fitted speeds."""
    on_gpu = device.type == "cuda"
    facts: dict[str, Any] = {"memory": f"{devices.total_memory(device) / 1e9:.1f}GB"}
    with isolation.sandbox(device), torch.no_grad():
        torch.set_num_threads(threads or torch.get_num_threads())
        if on_gpu:
            card = torch.cuda.get_device_properties(device)
            measured_on = card.name
            facts["sms"] = card.multi_processor_count
            facts["capability"] = card.major + card.minor / 10
            facts["launch_us"] = _time_launches(device)
            torch.backends.cudnn.benchmark = True
            dtypes = [torch.float16, torch.float32]
            batch = max(2 ** int(math.log2(card.multi_processor_count)) // 2, 1)  # enough to fill it
        else:
            measured_on = counted(torch.get_num_threads(), "CPU thread")
            dtypes = [torch.float32]
            batch = 1
        # Which kernels run depends only on these two facts, and not on the speeds.
        hardware = Hardware(name, {ANY_DTYPE: 1}, 1, 1, capability=facts.get("capability"), sms=facts.get("sms"))
        for done, dtype in enumerate(dtypes):

            def report(share: float, done: int = done, dtype: torch.dtype = dtype) -> None:
                progress(f"{name} in {dtype_name(dtype)}", done + share, len(dtypes))

            calls = [(probe.to(dtype), (batch, *probe.data)) for probe in probes()]
            kernels = [_kernels_of_probe(probe, shape, dtype, hardware) for probe, shape in calls]
            seconds = _time_probes(calls, dtype, device, SECONDS / len(dtypes), report)
            # A GPU's launches are hidden behind its work, so they cannot be told from these times.
            overhead = 1e-6 * constants()["kernel_us"] if on_gpu else min(seconds)
            facts[dtype_name(dtype)] = _fit_speeds(kernels, seconds, overhead)
            facts["kernel_us"] = round(1e6 * overhead, 1)
    return CalibrationFile(name=name, measured_with=f"{measured_on}, torch {torch.__version__}", **facts)


def _time_launches(device: torch.device) -> float:
    """Returns the microseconds that the host takes to launch a kernel, by running a layer too small to count."""
    layer = nn.Linear(8, 8, device=device)
    data = torch.ones(8, 8, device=device)
    count = 1000
    times = [milliseconds_of(lambda: [layer(data) for _ in range(count)], device) for _ in range(5)]
    return round(1000 * statistics.median(times) / count, 1)


def _kernels_of_probe(probe: Probe, shape: Shape, dtype: torch.dtype, hardware: Hardware) -> list[Kernel]:
    """Returns the kernels that a forecast would count for the probe."""
    with open_model(ModelRequest(probe, [str(Input(shape, dtype_name(dtype)))])) as model:
        trace = forward_trace(model)
    operations = (operation_of(trace, *pair) for pair in zip(trace.nodes, costs_of(trace), strict=True))
    return [kernel for operation in operations for kernel in kernels_of(operation, hardware)]


def _time_call(module: nn.Module, data: torch.Tensor) -> float:
    """Returns the seconds of one call.

    A GPU is timed by its own clock, which leaves out the launches and the wait. Those would be most of the time.
    """
    if data.is_cpu:
        return milliseconds_of(lambda: module(data), data.device) / 1000
    with torch.cuda.device(data.device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch_private.keep_gpu_busy(_HEAD_START)
        start.record()
        module(data)
        end.record()
        end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _time_probes(
    calls: Sequence[tuple[Probe, Shape]],
    dtype: torch.dtype,
    device: torch.device,
    seconds: float,
    report: Callable[[float], None],
) -> list[float]:
    """Runs the probes for about this many seconds, and returns the median time of each.

    They take turns, as in a network: each finds its input in the cache, and its weights and code pushed out.
    """
    source = torch.rand(max(math.prod(shape) for _, shape in calls), dtype=dtype, device=device)
    calls = [(probe.to(device), shape) for probe, shape in calls]
    rounds: list[list[float]] = []
    start = time.perf_counter()
    while len(rounds) <= _FEWEST_ROUNDS or time.perf_counter() - start < seconds:
        rounds.append([])
        for probe, shape in calls:
            rounds[-1].append(_time_call(probe, source[: math.prod(shape)].view(shape).clone()))
            report(min((time.perf_counter() - start) / (seconds or 1), 1))
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]  # the first chooses algorithms


def _fit_speeds(kernels: Sequence[list[Kernel]], seconds: Sequence[float], overhead: float) -> dict[str, Any]:
    """Returns the two speeds of each kind, in billions a second, from the kernels and the time of each probe.

    `overhead` is the seconds that a kernel takes beyond its work.
    """
    measurements = []
    timed: list[tuple[Kernel, float]] = []
    for probe_kernels, taken in zip(kernels, seconds, strict=True):
        terms = [
            Term(kernel.work, kernel.nbytes, ((kernel.kind, "work"), None), ((kernel.kind, "bytes"), None))
            for kernel in probe_kernels
        ]
        measurements.append(Measurement(taken, terms, overhead * sum(kernel.launches for kernel in probe_kernels)))
        timed += [(kernel, taken) for kernel in probe_kernels]

    # Each speed starts from the best that its kind has shown, and holds to that only where the times say nothing.
    priors: dict[Hashable, tuple[float, float]] = {None: (1, 100)}  # a term's second constant, which stays 1
    for kind in KINDS:
        # In float32, a GPU runs only the variants of `depthwise`.
        of_kind = [(kernel, taken) for kernel, taken in timed if kernel.kind.startswith(kind)]
        priors[kind, "work"] = min(taken / kernel.work for kernel, taken in of_kind if kernel.work), 0.05
        priors[kind, "bytes"] = min(taken / kernel.nbytes for kernel, taken in of_kind if kernel.nbytes), 0.05
    fitted = TimingModel(measurements, priors).solve([1] * len(measurements))
    return {kind: {part: float(f"{1e-9 / fitted[kind, part]:.3g}") for part in ("work", "bytes")} for kind in KINDS}
