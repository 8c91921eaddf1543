"""Everything that `--latency` adds to `bottleneck`."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from dl_depth.engine.capture.forward import forward_trace
from dl_depth.engine.capture.open_model import OpenModel
from dl_depth.engine.figures.layers import Layer
from dl_depth.features.bottleneck.convolutions import Conv
from dl_depth.features.bottleneck.layer_times import time_layers
from dl_depth.features.bottleneck.ranking import find_bottlenecks, shown_rewrites
from dl_depth.features.bottleneck.result import Bottlenecks, RewriteTime, added_up
from dl_depth.features.bottleneck.rewrites import Rewrite, designs_for
from dl_depth.features.hardware.latency import WARM_UP_RUNS, TimedPass, in_turns, milliseconds_of
from dl_depth.features.profile.report import Report
from dl_depth.support.records import grouped

Part = Callable[[torch.Tensor], torch.Tensor]
Make = Callable[..., torch.Tensor]  # gives a tensor with these sizes


def timed_bottlenecks(model: OpenModel, report: Report, top: int, threads: int | None) -> Bottlenecks:
    trace, run = forward_trace(model), TimedPass(model, threads)
    latency, layers = time_layers(run, trace)
    found = find_bottlenecks(report, top)
    members = grouped(layers, lambda layer: report.blocks.holding(layer.module))
    blocks = (added_up(own, path, path, report.modules[path].type) for path, own in members.items() if path)
    return found._replace(
        latency=latency,
        by_time=layers,
        blocks_by_time=sorted(blocks, key=lambda block: -block.ms),
        overhead_ms=round(latency.median_ms - sum(layer.ms for layer in layers), 5),
        timed_rewrites=[
            _time_rewrite(rewrite, calls, getattr(torch, dtype), run.device)
            for rewrite, calls, dtype in shown_rewrites(found, report, trace)
        ],
    )


def _time_rewrite(rewrite: Rewrite, calls: Sequence[Layer], dtype: torch.dtype, device: torch.device) -> RewriteTime:
    """Times a layer and its replacement in turns, each alone on inputs like those of these calls."""

    def make(*sizes: int) -> torch.Tensor:
        return torch.full(sizes, 0.01, dtype=dtype, device=device)

    inputs = [make(*call.input_shape or ()) for call in calls]

    def run(design: list[Part]) -> None:
        for data in inputs:
            for apply in design:
                data = apply(data)

    designs = before_and_after(rewrite, calls[0], make)
    runs = [functools.partial(milliseconds_of, functools.partial(run, design), device) for design in designs]
    before, after = (round(statistics.median(times[WARM_UP_RUNS - 1 :]), 5) for times in in_turns(runs, 1 / 8))
    return RewriteTime(rewrite.module, rewrite.kind, rewrite.macs_saved, before, after, rewrite.name)


def before_and_after(rewrite: Rewrite, layer: Layer, make: Make) -> tuple[list[Part], list[Part]]:
    def part(function: Callable[..., Any], *weight: int, **options: Any) -> Part:
        bias = make(weight[0]) if layer.settings["bias"] else None
        return functools.partial(function, weight=make(*weight), bias=bias, **options)

    def convolution(conv: Conv) -> Part:
        function, width = (F.conv1d, F.conv2d, F.conv3d)[len(conv.kernel) - 1], conv.in_channels // conv.groups
        return part(function, conv.out_channels, width, *conv.kernel, groups=conv.groups, **conv.geometry)

    if rewrite.kind != "global_pool":
        designs = designs_for(layer)
        return list(map(convolution, designs["direct"])), list(map(convolution, designs[rewrite.kind]))
    width, outputs = layer.settings["in_features"], layer.settings["out_features"]
    channels = rewrite.weights // outputs
    pooled = [lambda data: data.unflatten(-1, (channels, -1)).mean(-1), part(F.linear, outputs, channels)]
    return [part(F.linear, outputs, width)], pooled
