"""The cost of one convolution, and of the stacks that can stand in for it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dl_depth.engine.graph.shapes import Shape


class Conv(NamedTuple):
    """The settings of a convolution that decide its cost."""

    in_channels: int
    out_channels: int
    kernel: Shape
    groups: int = 1
    geometry: Mapping[str, Any] = {}  # the stride, padding and dilation, unless they are torch's defaults

    @property
    def weight_shape(self) -> Shape:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel)

    @property
    def weights(self) -> int:
        """The number of its weights, without biases."""
        return math.prod(self.weight_shape)

    def macs_for(self, output_shape: Shape) -> int:
        """Returns the MACs that it takes to compute an output of this shape."""
        return self.weights * math.prod(output_shape) // self.out_channels

    def __str__(self) -> str:
        kernel = "x".join(map(str, self.kernel))
        if self.groups > 1:
            return f"{kernel} depthwise to {self.out_channels}"
        return f"{kernel} to {self.out_channels}"


def reduced(conv: Conv, width: int) -> list[Conv]:
    """Returns a 1x1 convolution to `width` channels, and then the same kernel on those."""
    pointwise = Conv(conv.in_channels, width, (1,) * len(conv.kernel))
    return [pointwise, conv._replace(in_channels=width)]


def separable(conv: Conv) -> list[Conv]:
    """Returns a depthwise convolution with the same kernel, and then a 1x1."""
    depthwise = Conv(conv.in_channels, conv.in_channels, conv.kernel, conv.in_channels, conv.geometry)
    pointwise = Conv(conv.in_channels, conv.out_channels, (1,) * len(conv.kernel))
    return [depthwise, pointwise]


def stacked(conv: Conv) -> list[Conv]:
    """Returns 3x3s with the same receptive field. An even kernel ends with a 2x2.

    If the convolution keeps the map's size, so does each of them. Otherwise the first takes all the padding.
    """
    threes, twos = divmod(conv.kernel[0] - 1, 2)
    axes = len(conv.kernel)
    keeps_size = conv.geometry.get("padding") == [threes] * axes
    geometry = {"padding": [1] * axes} if keeps_size else {}
    widths = [3] * threes + [2] * twos
    first, *others = [Conv(conv.out_channels, conv.out_channels, (width,) * axes, 1, geometry) for width in widths]
    return [first._replace(in_channels=conv.in_channels, geometry=geometry or conv.geometry), *others]


def parameter_count(convs: Sequence[Conv], bias: bool) -> int:
    return sum(conv.weights for conv in convs) + bias_count(convs, bias)


def bias_count(convs: Sequence[Conv], bias: bool) -> int:
    return sum(conv.out_channels for conv in convs) if bias else 0
