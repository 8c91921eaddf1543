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
from dl_depth.features.bottleneck.rewrites import Rewrite, designs_for, output_shapes
from dl_depth.features.hardware.forecast import launch_ms, milliseconds_of
from dl_depth.features.hardware.kernels import Operation, Tensor


def forecast_rewrite(
    rewrite: Rewrite, calls: Sequence[Layer], dtype: str, hardware: Hardware, *, waits_for_host: bool
) -> RewriteTime:
    """Returns the forecast time of a layer before and after a rewrite.

    `calls` are all the calls of the layer and its repeats. If the pass waits for the host, only launches count.
    """
    time_of = launch_ms if waits_for_host else milliseconds_of

    def total_ms(*, is_after: bool) -> float:
        operations = (operation for call in calls for operation in _operations(rewrite, call, dtype, is_after))
        return round(sum(time_of(operation, hardware) for operation in operations), 5)

    before = total_ms(is_after=False)
    after = total_ms(is_after=True)
    return RewriteTime(rewrite.module, rewrite.kind, rewrite.macs_saved, before, after, rewrite.name)


def _operations(rewrite: Rewrite, call: Layer, dtype: str, is_after: bool) -> Iterator[Operation]:
    """Yields the operations of one call of the layer, or with `is_after` of its replacement."""
    data = tuple(call.input_shape or ())
    if rewrite.kind != "global_pool":
        yield from _convolutions(designs_for(call)[rewrite.kind if is_after else "direct"], call, dtype)
        return
    out_features = call.settings["out_features"]
    if is_after:
        pooled = (*data[:-1], rewrite.weights // out_features)
        yield _operation(Kind.REDUCE, 0, None, dtype, [data], pooled)
        data = pooled
    weight = (out_features, data[-1])
    macs = math.prod(data) * out_features
    yield _operation(Kind.PRODUCT, macs, None, dtype, [data, weight], (*data[:-1], out_features))


def _convolutions(convs: list[Conv], call: Layer, dtype: str) -> Iterator[Operation]:
    """Yields the operations of these convolutions in a row, on the input of this call."""
    data = tuple(call.input_shape or ())
    has_bias = call.settings["bias"]
    for conv, result in zip(convs, output_shapes(convs, call), strict=True):
        settings = Convolution(
            conv.in_channels, conv.out_channels, conv.kernel, (), (), (), conv.groups, has_bias, False
        )
        yield _operation(Kind.CONVOLUTION, conv.macs_for(result), settings, dtype, [data, conv.weight_shape], result)
        data = result


def _operation(
    kind: Kind, macs: int, settings: Settings, dtype: str, input_shapes: list[Shape], output_shape: Shape
) -> Operation:
    """Describes an operation that reads each input once and writes its output once."""
    inputs = tuple(Tensor(shape, dtype) for shape in input_shapes)
    output = Tensor(output_shape, dtype)
    bytes_moved = round(sum(tensor.nbytes for tensor in (*inputs, output)))
    cost = Cost(macs, bytes_moved, precision(dtype, by_cudnn=kind is Kind.CONVOLUTION))
    return Operation(kind.value, kind, cost, settings, inputs, (), (output,))
