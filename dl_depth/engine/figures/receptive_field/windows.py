"""Along one axis, the input pixels that each position of a feature map sees.

Resizing and transposed convolutions make neighbouring positions see different widths, so a window is a
repeating pattern of spans rather than one size and stride. The pattern goes on past the borders of the map.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from dl_depth.engine.graph.settings import Resize

_LONGEST_PATTERN = 2048

Span = tuple[int, int] | None  # the first and last pixel; None in the gaps that a transposed convolution leaves


class Window(NamedTuple):
    spans: tuple[Span, ...] = ((0, 0),)
    stride: Fraction = Fraction(1)  # negative in a flipped map

    @property
    def size(self) -> int:
        return max((span[1] - span[0] + 1 for span in self.spans if span), default=0)

    def at(self, position: int) -> Span:
        repeats, phase = divmod(position, len(self.spans))
        shift = repeats * len(self.spans) * self.stride.numerator // self.stride.denominator
        span = self.spans[phase]
        return span and (span[0] + shift, span[1] + shift)


def _hull(spans: Iterable[Span]) -> Span:
    seen = [span for span in spans if span]
    return (min(seen)[0], max(last for _, last in seen)) if seen else None


def _through(window: Window, step: Fraction, reads: Callable[[int], Sequence[int]], cycle: int = 1) -> Window:
    """After an operator that advances `step` positions per output, and reads the positions `reads(output)`.

    `cycle` is the number of outputs after which its reads repeat, if `step` does not imply that.
    """
    phases, stride = len(window.spans), window.stride * step
    period = min(math.lcm((step / phases).denominator, stride.denominator, cycle), _LONGEST_PATTERN)
    # Only the first and the last read of each phase can lie at an end of the span.
    ends = ({*taps[:phases], *taps[-phases:]} for taps in map(reads, range(period)))
    return Window(tuple(_hull(map(window.at, taps)) for taps in ends), stride)


@functools.lru_cache(4096)
def sliding(window: Window, kernel: int, stride: int = 1, padding: int = 0, dilation: int = 1) -> Window:
    def reads(out: int) -> range:
        first = out * stride - padding
        return range(first, first + kernel * dilation, dilation)

    return _through(window, Fraction(stride), reads)


def shifted(window: Window, start: int, step: int = 1) -> Window:
    """The window of `x[start::step]`. A negative start pads, and a negative step flips."""
    return sliding(window, 1, step, -start)


def transposed(window: Window, kernel: int, stride: int, padding: int, dilation: int) -> Window:
    def reads(out: int) -> list[int]:
        places = range(out + padding, out + padding - kernel * dilation, -dilation)
        return [place // stride for place in places if place % stride == 0]

    return _through(window, Fraction(1, stride), reads)


def adaptive(window: Window, before: int, after: int) -> Window:
    def reads(out: int) -> range:
        return range(out * before // after, -(-(out + 1) * before // after))

    return _through(window, Fraction(before, after), reads)


@functools.lru_cache(4096)
def repeated(window: Window, times: int) -> Window:
    return _through(window, Fraction(1, times), lambda out: [out // times])


@functools.lru_cache(4)  # every layer has the same mask
def band_of(allowed: bytes, grid: tuple[int, int, int]) -> list[tuple[int, int]] | None:
    """How far back and ahead queries read along the middle axis of a grid of tokens, as a pattern that repeats.

    It is taken from the inside, where no border cuts it short. None if a query reads from one end to the other.
    """
    import numpy as np

    bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=math.prod(grid) ** 2).reshape(grid * 2)
    rows = enumerate(map(np.flatnonzero, np.asarray(bits.any((0, 2, 3, 5)))))
    offsets = [(int(keys[0]) - at, int(keys[-1]) - at) if len(keys) else (0, 0) for at, keys in rows]
    widest = max(last - first for first, last in offsets)
    usual = Counter(own for own in offsets if own[1] - own[0] == widest).most_common(1)[0][0]
    start, again, *_ = (at for at, own in enumerate(offsets * 2) if own == usual)
    pattern = [offsets[(start + (at - start) % (again - start)) % len(offsets)] for at in range(again - start)]
    return pattern if widest + 1 < len(offsets) else None


def banded(window: Window, band: Sequence[tuple[int, int]]) -> Window:
    def reads(out: int) -> range:
        first, last = band[out % len(band)]
        return range(out + first, out + last + 1)

    return _through(window, Fraction(1), reads, cycle=len(band))


def resized(window: Window, before: int, after: int, how: Resize) -> Window:
    """Interpolation reads the positions whose weight is not zero, around the point where an output falls."""
    step, half = Fraction(before, after), Fraction(1, 2)
    is_filtered = how.antialias and step > 1
    reach = how.taps * half * (step if is_filtered else 1)

    def reads(out: int) -> Sequence[int]:
        if how.alignment == "corners":
            point = Fraction(out * (before - 1), max(after - 1, 1))
        else:
            point = (out + half) * step - half if how.alignment == "centres" else out * step - half
        if how.taps == 1 or (point.denominator == 1 and not is_filtered):
            return [math.floor(point + half)]
        return range(math.floor(point - reach) + 1, math.ceil(point + reach))

    return _through(window, step, reads, cycle=after if how.alignment == "corners" else 1)


def restrided(window: Window, step: Fraction) -> Window:
    """Spreads the positions `step` times as far apart. Each sees as many pixels as before, so this can be undone."""
    stride, spans = window.stride * step, []
    for at in range(min(math.lcm(len(window.spans), stride.denominator), _LONGEST_PATTERN)):
        span, shift = window.at(at), math.floor(at * stride) - math.floor(at * window.stride)
        spans.append(span and (span[0] + shift, span[1] + shift))
    return Window(tuple(spans), stride)


def in_phases(window: Window, count: int, move: Callable[[Window], Window]) -> Window:
    """Applies `move` to each of `x[0::count]`, `x[1::count]` and so on, and interleaves the results again."""
    if count == 1:
        return move(window)
    parts = [move(shifted(window, phase, count)) for phase in range(count)]
    period = min(count * math.lcm(*(len(part.spans) for part in parts)), _LONGEST_PATTERN)
    return Window(tuple(parts[at % count].at(at // count) for at in range(period)), parts[0].stride / count)


@functools.lru_cache(4096)
def joined(first: Window, second: Window, extent: int) -> Window | None:
    """Where two maps of `extent` positions meet, each position sees what both did. None if that is no window."""
    period = math.lcm(len(first.spans), len(second.spans))
    if first.stride * second.stride < 0:
        return None
    if first.stride != second.stride:  # as when a map is resized to fit an odd size
        period = extent
        drift = abs(first.stride - second.stride) * extent
        if extent > _LONGEST_PATTERN and drift > max(first.size, second.size):
            return None
    positions = range(min(period, _LONGEST_PATTERN))
    return Window(tuple(_hull((first.at(at), second.at(at))) for at in positions), first.stride)
