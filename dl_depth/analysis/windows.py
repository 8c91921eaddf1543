"""Along one axis, the input pixels that each position of a feature map sees.

Resizing and transposed convolutions make neighbouring positions see different widths, so a window is a
repeating pattern of spans rather than one size and stride.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

_LONGEST_PATTERN = 2048

Span = tuple[int, int]  # the first and last pixel


class Window(NamedTuple):
    spans: tuple[Span, ...] = ((0, 0),)
    stride: Fraction = Fraction(1)

    @property
    def size(self) -> int:
        return max(last - first for first, last in self.spans) + 1

    def at(self, position: int) -> Span:
        repeats, phase = divmod(position, len(self.spans))
        shift = repeats * len(self.spans) * self.stride.numerator // self.stride.denominator
        return self.spans[phase][0] + shift, self.spans[phase][1] + shift


def _through(window: Window, step: Fraction, reads: Callable[[int], Span]) -> Window:
    """After an operator that advances `step` positions per output, and reads the positions `reads(output)`."""
    period = min((step / len(window.spans)).denominator, _LONGEST_PATTERN)
    spans = ((window.at(first)[0], window.at(last)[1]) for first, last in map(reads, range(period)))
    return Window(tuple(spans), window.stride * step)


@functools.lru_cache(4096)
def sliding(window: Window, kernel: int, stride: int = 1, padding: int = 0, dilation: int = 1) -> Window:
    reach = (kernel - 1) * dilation
    return _through(window, Fraction(stride), lambda out: (out * stride - padding, out * stride - padding + reach))


def transposed(window: Window, kernel: int, stride: int, padding: int, dilation: int) -> Window:
    def reads(out: int) -> Span:
        taps = [
            (out + padding - tap * dilation) // stride
            for tap in range(kernel)
            if (out + padding - tap * dilation) % stride == 0
        ]
        return (min(taps), max(taps)) if taps else (out // stride, out // stride)

    return _through(window, Fraction(1, stride), reads)


def adaptive(window: Window, before: int, after: int) -> Window:
    return _through(
        window, Fraction(before, after), lambda out: (out * before // after, -(-(out + 1) * before // after) - 1)
    )


@functools.lru_cache(256)
def resized(window: Window, before: int, after: int, taps: int = 1) -> Window:
    """Nearest-neighbour resizing reads one position, linear two and cubic four."""

    def reads(out: int) -> Span:
        if taps == 1:
            return out * before // after, out * before // after
        left, between = divmod((2 * out + 1) * before - after, 2 * after)
        return (left - taps // 2 + 1, left + taps // 2) if between else (left, left)

    return _through(window, Fraction(before, after), reads)


@functools.lru_cache(4096)
def joined(first: Window, second: Window) -> Window:
    """Where two maps meet, each position sees what both did."""
    period = math.lcm(len(first.spans), len(second.spans))
    if first.stride != second.stride or period > _LONGEST_PATTERN:
        return max(first, second, key=lambda window: window.size)
    pairs = ((first.at(position), second.at(position)) for position in range(period))
    return Window(tuple((min(one[0], other[0]), max(one[1], other[1])) for one, other in pairs), first.stride)
