"""The cost of one convolution, and of the stacks that can stand in for it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dl_depth.engine.graph.shapes import Shape


class Conv(NamedTuple):
    in_channels: int
    out_channels: int
    kernel: Shape
    groups: int = 1
    geometry: Mapping[str, Any] = {}  # the stride, padding and dilation, unless they are torch's defaults

    @property
    def weights(self) -> int:
        return self.in_channels // self.groups * self.out_channels * math.prod(self.kernel)

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.kernel))}{' depthwise' if self.groups > 1 else ''} to {self.out_channels}"


def reduced(conv: Conv, width: int) -> list[Conv]:
    return [Conv(conv.in_channels, width, (1,) * len(conv.kernel)), conv._replace(in_channels=width)]


def separable(conv: Conv) -> list[Conv]:
    depthwise = Conv(conv.in_channels, conv.in_channels, conv.kernel, conv.in_channels, conv.geometry)
    return [depthwise, Conv(conv.in_channels, conv.out_channels, (1,) * len(conv.kernel))]


def stacked(conv: Conv) -> list[Conv]:
    """3x3s with the same receptive field; an even kernel ends with a 2x2.

    If the convolution keeps the map's size, so does each of them. Otherwise the first takes all the padding.
    """
    threes, twos = divmod(conv.kernel[0] - 1, 2)
    axes, padded = len(conv.kernel), conv.geometry.get("padding") == [threes] * len(conv.kernel)
    each = {"padding": [1] * axes} if padded else {}
    first, *others = [
        Conv(conv.out_channels, conv.out_channels, (k,) * axes, 1, each) for k in [3] * threes + [2] * twos
    ]
    return [first._replace(in_channels=conv.in_channels, geometry=each or conv.geometry), *others]


def parameter_count(convs: Sequence[Conv], bias: bool) -> int:
    return sum(conv.weights + conv.out_channels * bias for conv in convs)
