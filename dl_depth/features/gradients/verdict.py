"""Whether the gradient vanishes or explodes, judged on like layers and on a scale that width does not move."""

import math
import re
import statistics
from collections import defaultdict
from itertools import combinations
from typing import NamedTuple

from dl_depth.engine.figures.layers import Layer

# As powers of ten.
RATIO_LIMIT = 2  # from the first layer to the last
SPREAD_LIMIT = 4  # between any two like layers
MEDIAN_LIMIT = 6
_MOST_POINTS = 64  # for a trend, which compares every pair


class NormReading(NamedTuple):
    """The norm of one layer's gradient."""

    depth: int
    log: float  # base 10
    layer: Layer


def judge(readings: list[NormReading]) -> tuple[str, str]:
    """Returns the verdict and its reason, given a reading for each layer that gets a gradient."""
    readings = sorted(readings, key=_depth_then_norm)
    if not readings or readings[0].depth != 1:
        return "blocked", "no gradient reaches the first layer"

    # A CNN changes its width and resolution by stage, so no like layers span it, and its norms are taken as they are.
    is_cnn = 2 * sum(reading.layer.kind == "convolution" for reading in readings) >= len(readings)
    stacks = []
    if not is_cnn:
        readings = sorted(map(_without_width, readings), key=_depth_then_norm)
        stacks = _stacks_of_like_layers(readings)
    if stacks:
        ratio = statistics.median(map(_theil_sen_ratio, stacks))
    else:  # a look-up is like no other layer
        ratio = first_to_last([reading for reading in readings if reading.layer.kind != "lookup"])

    median = statistics.median(reading.log for reading in readings)
    if ratio > RATIO_LIMIT or median > MEDIAN_LIMIT:
        return "exploding", "the early layers get far too much gradient"
    if ratio < -RATIO_LIMIT or median < -MEDIAN_LIMIT:
        return "vanishing", "the early layers get too little gradient to learn"
    for stack in stacks:
        low = min(stack, key=lambda reading: reading.log)
        high = max(stack, key=lambda reading: reading.log)
        if high.log - low.log > SPREAD_LIMIT:
            factor = f"1e{high.log - low.log:.0f}"
            if high.log - median > median - low.log:
                return "exploding", f"{high.layer.label} gets {factor} times the gradient of {low.layer.label}"
            return "vanishing", f"{low.layer.label} gets 1/{factor} of the gradient of {high.layer.label}"
    return "healthy", "the gradient neither vanishes nor explodes"


def _depth_then_norm(reading: NormReading) -> tuple[int, float]:
    return reading.depth, reading.log


def _without_width(reading: NormReading) -> NormReading:
    """Returns the reading with its norm divided by the square root of the layer's fan-in.

    A weight's gradient is an outer product with the layer's input, whose norm grows with the root of the fan-in.
    """
    return reading._replace(log=reading.log - math.log10(_fan_in(reading.layer)) / 2)


def _fan_in(layer: Layer) -> int:
    settings = layer.settings
    if "in_channels" in settings:
        return max(settings["in_channels"] // settings["groups"] * math.prod(settings["kernel_size"]), 1)
    if layer.kind == "recurrent" and layer.output_shape:
        return max(layer.output_shape[-1], 1)
    return max(settings.get("in_features", 1), 1)


def _stacks_of_like_layers(readings: list[NormReading]) -> list[list[NormReading]]:
    """Returns the sets of three or more like layers that span half of the depth.

    Like layers have one shape, and one place in repeated blocks.
    """
    roles: defaultdict[tuple[str, str], dict[int, NormReading]] = defaultdict(dict)
    for reading in readings:
        place = re.sub(r"\d+", "", reading.layer.module)
        roles[place, str(reading.layer.settings)][reading.depth] = reading
    half = readings[-1].depth / 2
    return [list(role.values()) for role in roles.values() if max(role) - min(role) >= half and len(role) > 2]


def _theil_sen_ratio(stack: list[NormReading]) -> float:
    """Returns log10 of the first norm over the last, along the Theil-Sen line, which one odd layer cannot tilt."""
    points = stack[:: math.ceil(len(stack) / _MOST_POINTS)]
    slope = statistics.median((a.log - b.log) / (b.depth - a.depth) for a, b in combinations(points, 2))
    return slope * (stack[-1].depth - stack[0].depth)


def first_to_last(readings: list[NormReading]) -> float:
    """Returns log10 of the first layer's norm over the last's. Of layers at one depth, the largest norm counts."""
    if not readings:
        return 0.0
    largest_at = dict(sorted(map(_depth_then_norm, readings)))
    return largest_at[min(largest_at)] - largest_at[max(largest_at)]
