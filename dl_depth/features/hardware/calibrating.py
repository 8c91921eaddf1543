"""Times a fixed set of kernels on this machine, and fits the speed of each kind."""

import math
import statistics
import time
from collections.abc import Hashable, Sequence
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
from dl_depth.features.hardware.fitting import Measurement, Problem, Term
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
    on_gpu = device.type == "cuda"
    facts: dict[str, Any] = {"memory": f"{devices.total_memory(device) / 1e9:.1f}GB"}
    with isolation.sandbox(device), torch.no_grad():
        torch.set_num_threads(threads or torch.get_num_threads())
        where = counted(torch.get_num_threads(), "CPU thread")
        if on_gpu:
            card = torch.cuda.get_device_properties(device)
            where = card.name
            facts |= {"sms": card.multi_processor_count, "capability": card.major + card.minor / 10}
            facts["launch_us"], torch.backends.cudnn.benchmark = _launch_us(device), True
        shell = Hardware(name, {ANY_DTYPE: 1}, 1, 1, capability=facts.get("capability"), sms=facts.get("sms"))
        dtypes = [torch.float16] * on_gpu + [torch.float32]
        batch = 2 ** int(math.log2(shell.sms)) // 2 or 1 if shell.sms else 1  # enough to fill a GPU
        for done, dtype in enumerate(dtypes):

            def report(share: float, done: int = done, dtype: torch.dtype = dtype) -> None:
                progress(f"{name} in {dtype_name(dtype)}", done + share, len(dtypes))

            calls = [(probe.to(dtype), (batch, *probe.data)) for probe in probes()]
            kernels = [_kernels(call, shape, dtype, shell) for call, shape in calls]
            seconds = _timed(calls, dtype, device, SECONDS / len(dtypes), report)
            facts[dtype_name(dtype)], facts["kernel_us"] = _fitted(kernels, seconds, on_gpu)
    return CalibrationFile(name=name, measured_with=f"{where}, torch {torch.__version__}", **facts)


def _launch_us(device: torch.device) -> float:
    layer, data, count = nn.Linear(8, 8, device=device), torch.ones(8, 8, device=device), 1000
    times = [milliseconds_of(lambda: [layer(data) for _ in range(count)], device) for _ in range(5)]
    return round(1000 * statistics.median(times) / count, 1)


def _kernels(call: Probe, shape: Shape, dtype: torch.dtype, shell: Hardware) -> list[Kernel]:
    """As a forecast would have them."""
    with open_model(ModelRequest(call, [str(Input(shape, dtype_name(dtype)))])) as model:
        trace = forward_trace(model)
    operations = (operation_of(trace, *pair) for pair in zip(trace.nodes, costs_of(trace), strict=True))
    return [kernel for operation in operations for kernel in kernels_of(operation, shell)]


def _seconds(module: nn.Module, data: torch.Tensor) -> float:
    """A GPU's own clock leaves out the launches and the wait, which would be most of the time."""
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


def _timed(
    calls: Sequence[tuple[Probe, Shape]], dtype: torch.dtype, device: torch.device, seconds: float, report: Any
) -> list[float]:
    """In turns, as in a network: each finds its input in the cache, and its weights and code pushed out."""
    source = torch.rand(max(math.prod(shape) for _, shape in calls), dtype=dtype, device=device)
    modules, rounds, start = [call.to(device) for call, _ in calls], list[list[float]](), time.perf_counter()
    while len(rounds) <= _FEWEST_ROUNDS or time.perf_counter() - start < seconds:
        rounds.append([])
        for module, (_, shape) in zip(modules, calls, strict=True):
            rounds[-1].append(_seconds(module, source[: math.prod(shape)].view(shape).clone()))
            report(min((time.perf_counter() - start) / (seconds or 1), 1))
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]  # the first chooses algorithms


def _fitted(kernels: Sequence[list[Kernel]], seconds: Sequence[float], on_gpu: bool) -> tuple[dict[str, Any], float]:
    """The speed of each kind, and the microseconds that a kernel takes beyond its work.

    A GPU's launches are hidden behind its work, so they cannot be told from these times.
    """
    launch = 1e-6 * constants()["kernel_us"] if on_gpu else min(seconds)
    measurements = []
    for own, time_taken in zip(kernels, seconds, strict=True):
        terms = [Term(it.work, it.nbytes, ((it.kind, "work"), None), ((it.kind, "bytes"), None)) for it in own]
        measurements.append(Measurement(time_taken, terms, launch * sum(it.launches for it in own)))
    # Each speed starts from the best that its kind has shown, and holds to that only where the times say nothing.
    priors: dict[Hashable, tuple[float, float]] = {None: (1, 100)}
    timed = [(kernel, taken) for own, taken in zip(kernels, seconds, strict=True) for kernel in own]
    for kind in KINDS:
        # In float32, a GPU runs only the variants of `depthwise`.
        shown = [(kernel, taken) for kernel, taken in timed if kernel.kind.startswith(kind)]
        priors[kind, "work"] = min(taken / it.work for it, taken in shown if it.work), 0.05
        priors[kind, "bytes"] = min(taken / it.nbytes for it, taken in shown if it.nbytes), 0.05
    found = Problem(measurements, priors).solve([1] * len(measurements))
    speeds = {kind: {part: float(f"{1e-9 / found[kind, part]:.3g}") for part in ("work", "bytes")} for kind in KINDS}
    return speeds, round(1e6 * launch, 1)
