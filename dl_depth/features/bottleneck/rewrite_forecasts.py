"""Forecasts the time of a layer and of its replacement. This file needs no torch."""

import math
from collections.abc import Iterator, Sequence

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.traffic import Cost, precision
from dl_depth.engine.graph.card import Hardware
from dl_depth.engine.graph.settings import Convolution, Settings
from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.graph.trace import Kind
from dl_depth.features.bottleneck.convolutions import Conv
from dl_depth.features.bottleneck.result import RewriteTime
from dl_depth.features.bottleneck.rewrites import Rewrite, designs_for, shapes_through
from dl_depth.features.hardware.forecast import launch_ms, milliseconds_of
from dl_depth.features.hardware.kernels import Operation, Tensor


def forecast_rewrite(
    rewrite: Rewrite, calls: Sequence[Layer], dtype: str, hardware: Hardware, *, waits_for_host: bool
) -> RewriteTime:
    """`calls` are all the calls of the layer and its repeats. If the pass waits for the host, only launches count."""
    time_of = launch_ms if waits_for_host else milliseconds_of
    before, after = (
        round(sum(time_of(it, hardware) for call in calls for it in _operations(rewrite, call, dtype, is_after)), 5)
        for is_after in (False, True)
    )
    return RewriteTime(rewrite.module, rewrite.kind, rewrite.macs_saved, before, after, rewrite.name)


def _operations(rewrite: Rewrite, call: Layer, dtype: str, is_after: bool) -> Iterator[Operation]:
    def operation(kind: Kind, macs: int, settings: Settings, *shapes: Shape) -> Operation:
        *inputs, result = tensors = [Tensor(shape, dtype) for shape in shapes]
        cost = Cost(macs, round(sum(it.nbytes for it in tensors)), precision(dtype, by_cudnn=kind is Kind.CONVOLUTION))
        return Operation(kind.value, kind, cost, settings, tuple(inputs), (), (result,))

    data = tuple(call.input_shape or ())
    if rewrite.kind == "global_pool":
        outputs, rows = call.settings["out_features"], data[:-1]
        width = rewrite.weights // outputs if is_after else data[-1]
        if is_after:
            yield operation(Kind.REDUCE, 0, None, data, (*rows, width))
        macs = math.prod(rows) * width * outputs
        yield operation(Kind.PRODUCT, macs, None, (*rows, width), (outputs, width), (*rows, outputs))
        return
    convs: list[Conv] = designs_for(call)[rewrite.kind if is_after else "direct"]
    for conv, result in zip(convs, shapes_through(convs, call), strict=True):
        settings = Convolution(*conv[:3], (), (), (), conv.groups, call.settings["bias"], False)
        weight = (conv.out_channels, conv.in_channels // conv.groups, *conv.kernel)
        yield operation(
            Kind.CONVOLUTION, conv.weights * math.prod(result) // conv.out_channels, settings, data, weight, result
        )
        data = result
