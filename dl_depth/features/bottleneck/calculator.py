"""The 1x1 reduction calculator, which sets one convolution beside the stacks that could replace it."""

import math

from dl_depth.engine.graph.shapes import Shape
from dl_depth.features.bottleneck.convolutions import Conv, parameter_count, reduced, separable, stacked
from dl_depth.output.result import Result
from dl_depth.support.errors import DlDepthError
from dl_depth.support.records import Record

_MOST_CHANNELS = 2**31
_LARGEST_KERNEL = 1024


class Design(Record, frozen=True):
    """The cost of one or more convolutions in a row that map the given channels to each other."""

    name: str
    layers: list[str]
    params: int
    macs: int | None  # None without the size of the map
    depth: int
    receptive_field: int
    reduction: float  # the direct convolution's parameters over these
    width: int | None = None  # the channels in its middle, if it narrows there


class ReductionTable(Result, frozen=True, kw_only=True):
    """The calculator's result. It has `bottleneck` if a width was given, and otherwise a `sweep` of widths."""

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
    """Prices a convolution, its 1x1 reduction and other stand-ins, all at stride 1 and padded to keep their size."""
    _check_range("--in-channels", in_channels, _MOST_CHANNELS)
    _check_range("--out-channels", out_channels, _MOST_CHANNELS)
    _check_range("--kernel", kernel, _LARGEST_KERNEL)
    _check_range("--reduce", reduce, _MOST_CHANNELS)
    if size is not None and len(size) not in (1, 2):
        raise DlDepthError("--size is the height and width of the feature map, as in 28 or 28x28.")
    grid = [size[0], size[-1]] if size else None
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
    middle = reduce or max(out_channels // 4, 1)
    resnet = [Conv(in_channels, middle, (1, 1)), Conv(middle, middle, (3, 3)), Conv(middle, out_channels, (1, 1))]
    alternatives = []
    if kernel > 3:
        alternatives.append(design("Stacked 3x3s", stacked(direct)))
    alternatives.append(design("ResNet 1-3-1", resnet, middle))
    alternatives.append(design("Depthwise-separable", separable(direct)))
    bottleneck = with_reduction(reduce) if reduce else None
    return ReductionTable(
        in_channels=in_channels,
        out_channels=out_channels,
        kernel=kernel,
        bias=bias,
        size=grid,
        direct=design("Direct", [direct]),
        bottleneck=bottleneck,
        reduction=bottleneck.reduction if bottleneck else None,
        break_even=break_even,
        sweep=[] if reduce else [with_reduction(width) for width in _widths_to_sweep(break_even)],
        alternatives=alternatives,
    )


def _check_range(option: str, value: int | None, largest: int) -> None:
    if value is not None and not 0 < value <= largest:
        raise DlDepthError(f"{option} must be a whole number from 1 to {largest:,}, not {value}.")


def _widths_to_sweep(break_even: float) -> list[int]:
    """Returns the last six powers of two below the break-even, and the widest reduction that still saves."""
    widths = {2**power for power in range(32) if break_even / 64 <= 2**power < break_even}
    widths.add(max(math.ceil(break_even) - 1, 1))
    return sorted(widths)
