"""The result of the 1x1 reduction calculator."""

import math

from dl_depth.engine.graph.shapes import Shape
from dl_depth.features.bottleneck.convolutions import Conv, parameter_count, reduced, separable, stacked
from dl_depth.output.result import Result
from dl_depth.support.errors import DlDepthError
from dl_depth.support.records import Record

_LARGEST = 2**31


class Design(Record, frozen=True):
    name: str
    layers: list[str]
    params: int
    macs: int | None
    depth: int
    receptive_field: int
    reduction: float  # the direct convolution's parameters over these
    width: int | None = None


class ReductionTable(Result, frozen=True, kw_only=True):
    in_channels: int
    out_channels: int
    kernel: int
    bias: bool
    size: list[int] | None
    direct: Design
    bottleneck: Design | None
    reduction: float | None
    break_even: float  # the width at which a reduction has as many parameters as the direct convolution
    sweep: list[Design]
    alternatives: list[Design]

    view = "dl_depth.features.bottleneck.calculator_view"


def reduction_table(
    in_channels: int,
    out_channels: int,
    kernel: int = 3,
    reduce: int | None = None,
    size: Shape | None = None,
    bias: bool = False,
) -> ReductionTable:
    """A convolution beside its 1x1 reduction and other stand-ins, all at stride 1 and padded to keep their size."""
    given = {"in-channels": in_channels, "out-channels": out_channels, "kernel": kernel, "reduce": reduce}
    for name, value in given.items():
        largest = 1024 if name == "kernel" else _LARGEST
        if value is not None and not 0 < value <= largest:
            raise DlDepthError(f"--{name} must be a whole number from 1 to {largest:,}, not {value}.")
    if size is not None and len(size) not in (1, 2):
        raise DlDepthError("--size is the height and width of the feature map, as in 28 or 28x28.")
    grid = size and (size * 2)[:2]
    direct = Conv(in_channels, out_channels, (kernel, kernel))
    direct_params = parameter_count([direct], bias)

    def design(name: str, convs: list[Conv], width: int | None = None) -> Design:
        params = parameter_count(convs, bias)
        macs = sum(conv.weights for conv in convs) * math.prod(grid) if grid else None
        field = 1 + sum(conv.kernel[0] - 1 for conv in convs)
        return Design(name, list(map(str, convs)), params, macs, len(convs), field, direct_params / params, width)

    def with_reduction(width: int) -> Design:
        return design(f"1x1 reduction to {width}", reduced(direct, width), width)

    break_even = direct.weights / (in_channels + kernel**2 * out_channels + bias)
    widths = {2**power for power in range(32) if break_even / 64 <= 2**power < break_even}
    widths.add(max(math.ceil(break_even) - 1, 1))
    middle = reduce or max(out_channels // 4, 1)
    resnet = [Conv(in_channels, middle, (1, 1)), Conv(middle, middle, (3, 3)), Conv(middle, out_channels, (1, 1))]
    alternatives = [design("Stacked 3x3s", stacked(direct))] if kernel > 3 else []
    alternatives += [design("ResNet 1-3-1", resnet, middle), design("Depthwise-separable", separable(direct))]
    bottleneck = with_reduction(reduce) if reduce else None
    return ReductionTable(
        in_channels=in_channels,
        out_channels=out_channels,
        kernel=kernel,
        bias=bias,
        size=list(grid) if grid else None,
        direct=design("Direct", [direct]),
        bottleneck=bottleneck,
        reduction=bottleneck.convolutions if bottleneck else None,
        break_even=break_even,
        sweep=[] if reduce else [with_reduction(width) for width in sorted(widths)],
        alternatives=alternatives,
    )
