"""profile() and bottleneck()."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from dl_depth.api.steps import step_settings
from dl_depth.gate.limits import needs_decoding, needs_gradients, needs_step, parse_bytes, parse_limit, violations
from dl_depth.gradient_flow.options import with_gradients
from dl_depth.loaders.hardware import parse_hardware
from dl_depth.loaders.request import Request
from dl_depth.measure.profiling import examine
from dl_depth.measure.threads import check_threads
from dl_depth.results.bottlenecks import Bottlenecks, find_bottlenecks
from dl_depth.results.metrics import architecture_of
from dl_depth.results.report import Report
from dl_depth.support.arguments import one_or_many
from dl_depth.support.errors import DlDepthError

if TYPE_CHECKING:
    import torch
    from torch import nn

    from dl_depth.loaders.inputs import Inputs

Model: TypeAlias = "str | Path | nn.Module | Callable[..., nn.Module] | Report"
Dtype: TypeAlias = "str | torch.dtype | None"
Args: TypeAlias = Mapping[str, Any] | None


def profile(
    model: Model,
    inputs: "Inputs" = None,
    args: Args = None,
    device: str | None = None,
    *,
    inputs_from: str | None = None,
    latency: bool = False,
    threads: int | None = None,
    hardware: str | None = None,
    verify: bool = False,
    decode: bool = False,
    fail_on: Sequence[str] = (),
    dtype: Dtype = None,
    train_step: bool = False,
    optimizer: str | None = None,
    amp: Dtype = None,
    checkpoint: str | Sequence[str] = (),
    shards: int | None = None,
    fit: int | str | None = None,
) -> Report:
    """Parameters, MACs, depth, receptive field and memory of one forward pass in eval mode.

    `train_step`, or any keyword after it, adds the cost of a training step.
    With `decode`, `fit` gives the longest context.
    A module that is passed in comes back as it was. Raises DlDepthError if the model cannot be evaluated.
    """
    check_threads(threads, latency)
    target = None if hardware is None else parse_hardware(hardware)
    limits = list(map(parse_limit, one_or_many(fail_on)))
    context_budget = parse_bytes(str(fit), "--fit") if decode and fit is not None else None
    batch_budget = fit if train_step or not decode else None
    step = step_settings(train_step or needs_step(limits), optimizer, amp, checkpoint, shards, batch_budget)
    decode = decode or needs_decoding(limits)
    request = Request(model, inputs, args, device, inputs_from, dtype, step, decode, context_budget)
    report = examine(request, latency=latency, threads=threads, hardware=target, verify=verify).unbroken()
    report = with_gradients(report, request) if needs_gradients(limits) else report
    return replace(report, violations=violations(limits, architecture_of(report))) if limits else report


def bottleneck(
    model: Model,
    inputs: "Inputs" = None,
    args: Args = None,
    device: str | None = None,
    *,
    inputs_from: str | None = None,
    top: int = 5,
    latency: bool = False,
    threads: int | None = None,
    hardware: str | None = None,
    decode: bool = False,
    dtype: Dtype = None,
    train_step: bool = False,
    optimizer: str | None = None,
    amp: Dtype = None,
    checkpoint: str | Sequence[str] = (),
) -> Bottlenecks:
    """Layers and blocks ranked by cost, rewrites for the `top` ones, and the longest runs without a shortcut."""
    step = step_settings(train_step, optimizer, amp, checkpoint, None)
    check_threads(threads, latency)
    request = Request(model, inputs, args, device, inputs_from, dtype, step)
    if latency and request.is_saved:
        raise DlDepthError("A saved report cannot be timed. Pass the model itself, or leave out --latency.")
    if decode and (latency or step or request.is_saved):
        raise DlDepthError(
            "--decode ranks the layers of one more token. It takes no --latency, training step or saved report."
        )
    target = None if hardware is None else parse_hardware(hardware)
    report = examine(request, hardware=None if decode else target).unbroken()
    if decode:
        from dl_depth.measure.decoding import step_report

        return replace(find_bottlenecks(step_report(request, report, target), top), is_decoding=True)
    if not latency:
        return find_bottlenecks(report, top)
    from dl_depth.measure.timed_bottlenecks import timed_bottlenecks

    return timed_bottlenecks(report, request, top, threads)
