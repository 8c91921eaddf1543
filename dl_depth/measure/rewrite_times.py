"""Times a layer and its replacement in turns, each alone on an input of the layer's shape."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from dl_depth.analysis.layers import Layer
from dl_depth.analysis.reduction import Conv, reduced, separable, stacked
from dl_depth.analysis.rewrites import REDUCTION, Rewrite
from dl_depth.measure.latency import milliseconds_of
from dl_depth.results.timing import RewriteTime

_WARM_UP_ROUNDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2, 5, 200
_SECONDS = 0.25
Step = Callable[[torch.Tensor], torch.Tensor]
Make = Callable[..., torch.Tensor]  # gives a tensor with these sizes


def time_rewrite(rewrite: Rewrite, calls: Sequence[Layer], dtype: torch.dtype, device: torch.device) -> RewriteTime:
    """`calls` are all the calls of the layer."""

    def make(*sizes: int) -> torch.Tensor:
        return torch.full(sizes, 0.01, dtype=dtype, device=device)

    inputs = [make(*call.input_shape or ()) for call in calls]

    def run(steps: list[Step]) -> None:
        for data in inputs:
            for step in steps:
                data = step(data)

    designs = before_and_after(rewrite, calls[0], make)
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < _WARM_UP_ROUNDS + _FEWEST_ROUNDS or (
        time.perf_counter() < deadline and len(rounds) < _MOST_ROUNDS
    ):
        rounds.append([milliseconds_of(functools.partial(run, steps), device) for steps in designs])
    before, after = (round(statistics.median(times), 5) for times in zip(*rounds[_WARM_UP_ROUNDS:], strict=True))
    return RewriteTime(rewrite.module, rewrite.kind, rewrite.macs_saved, before, after)


def before_and_after(rewrite: Rewrite, layer: Layer, make: Make) -> tuple[list[Step], list[Step]]:
    return _pooled(rewrite, layer, make) if rewrite.kind == "global_pool" else _convolutions(rewrite, layer, make)


def _pooled(rewrite: Rewrite, layer: Layer, make: Make) -> tuple[list[Step], list[Step]]:
    width, outputs = layer.settings["in_features"], layer.settings["out_features"]
    channels = width - rewrite.params_saved // outputs

    def linear(features: int) -> Step:
        bias = make(outputs) if layer.settings["bias"] else None
        return functools.partial(F.linear, weight=make(outputs, features), bias=bias)

    return [linear(width)], [lambda data: data.unflatten(-1, (channels, -1)).mean(-1), linear(channels)]


def _convolutions(rewrite: Rewrite, layer: Layer, make: Make) -> tuple[list[Step], list[Step]]:
    settings = layer.settings
    conv = Conv(settings["in_channels"], settings["out_channels"], tuple(settings["kernel_size"]))
    geometry = {name: settings[name] for name in ("stride", "padding", "dilation")}

    def step(part: Conv, **options: object) -> Step:
        weight = make(part.out_channels, part.in_channels // part.groups, *part.kernel)
        bias = make(part.out_channels) if settings["bias"] else None
        function = (F.conv1d, F.conv2d, F.conv3d)[len(part.kernel) - 1]
        return functools.partial(function, weight=weight, bias=bias, groups=part.groups, **options)  # type: ignore[arg-type]

    if rewrite.kind == "reduction":
        narrowing, wide = reduced(conv, conv.in_channels // REDUCTION)
        after = [step(narrowing), step(wide, **geometry)]
    elif rewrite.kind == "separable":
        depthwise, pointwise = separable(conv)
        after = [step(depthwise, **geometry), step(pointwise)]
    elif settings["padding"] == [conv.kernel[0] // 2] * len(conv.kernel):
        after = [step(part, padding=1) for part in stacked(conv)]
    else:
        first, *others = stacked(conv)
        after = [step(first, **geometry), *map(step, others)]
    return [step(conv, **geometry)], after
