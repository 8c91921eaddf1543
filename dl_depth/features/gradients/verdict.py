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


class Reading(NamedTuple):
    depth: int
    log: float  # base 10
    layer: Layer


def judge(readings: list[Reading]) -> tuple[str, str]:
    """The verdict and its reason. There is a reading for each layer that gets a gradient."""
    readings = sorted(readings, key=lambda reading: reading[:2])
    if not readings or readings[0].depth != 1:
        return "blocked", "no gradient reaches the first layer"
    stacks = []
    # A CNN changes its width and resolution by stage, so no like layers span it, and its norms are taken as they are.
    if 2 * sum(reading.layer.kind == "convolution" for reading in readings) < len(readings):
        readings = sorted(map(_without_width, readings), key=lambda reading: reading[:2])
        stacks = _stacks(readings)
    alike = [reading for reading in readings if reading.layer.kind != "lookup"]  # a look-up is like no other layer
    ratio = statistics.median(map(_trend, stacks)) if stacks else first_to_last(alike)
    median = statistics.median(reading.log for reading in readings)
    if ratio > RATIO_LIMIT or median > MEDIAN_LIMIT:
        return "exploding", "the early layers get far too much gradient"
    if ratio < -RATIO_LIMIT or median < -MEDIAN_LIMIT:
        return "vanishing", "the early layers get too little gradient to learn"
    for stack in stacks:
        low, high = (pick(stack, key=lambda reading: reading.log) for pick in (min, max))
        if high.log - low.log > SPREAD_LIMIT:
            factor = f"1e{high.log - low.log:.0f}"
            if high.log - median > median - low.log:
                return "exploding", f"{high.layer.label} gets {factor} times the gradient of {low.layer.label}"
            return "vanishing", f"{low.layer.label} gets 1/{factor} of the gradient of {high.layer.label}"
    return "healthy", "the gradient neither vanishes nor explodes"


def _without_width(reading: Reading) -> Reading:
    """A weight's gradient is an outer product with the layer's input, whose norm grows with the root of the fan-in."""
    return reading._replace(log=reading.log - math.log10(_fan_in(reading.layer)) / 2)


def _fan_in(layer: Layer) -> int:
    settings = layer.settings
    if "in_channels" in settings:
        return max(settings["in_channels"] // settings["groups"] * math.prod(settings["kernel_size"]), 1)
    if layer.kind == "recurrent" and layer.output_shape:
        return max(layer.output_shape[-1], 1)
    return max(settings.get("in_features", 1), 1)


def _stacks(readings: list[Reading]) -> list[list[Reading]]:
    """The sets of like layers that span half of the depth: those with one shape and one place in repeated blocks."""
    roles: defaultdict[tuple[str, str], dict[int, Reading]] = defaultdict(dict)
    for reading in readings:
        place = re.sub(r"\d+", "", reading.layer.module)
        roles[place, str(reading.layer.settings)][reading.depth] = reading
    half = readings[-1].depth / 2
    return [list(role.values()) for role in roles.values() if max(role) - min(role) >= half and len(role) > 2]


def _trend(stack: list[Reading]) -> float:
    """From first to last along the Theil-Sen line, which one odd layer cannot tilt."""
    points = stack[:: math.ceil(len(stack) / _MOST_POINTS)]
    slope = statistics.median((a.log - b.log) / (b.depth - a.depth) for a, b in combinations(points, 2))
    return slope * (stack[-1].depth - stack[0].depth)


def first_to_last(readings: list[Reading]) -> float:
    """Of layers at one depth, the one with the most gradient speaks for all."""
    by_depth = dict(sorted(reading[:2] for reading in readings))
    return by_depth[min(by_depth)] - by_depth[max(by_depth)] if by_depth else 0.0
