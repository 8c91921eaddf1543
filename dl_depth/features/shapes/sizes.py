"""Other input sizes: those that the user asks for, and a search for those that a model takes."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum, auto

from dl_depth.engine.graph.shapes import Input, Shape, shape_words, show_shape, sizes_from
from dl_depth.support.errors import DlDepthError
from dl_depth.support.records import Record

MAX_SIZES = 512
_LARGEST_GUESS = 1024
_LARGEST_STEP = 128
_USUAL_SIZES = (224, 256)
_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64)


class Outcome(Enum):
    FITS = auto()
    TOO_SMALL = auto()
    TOO_LARGE = auto()
    FAILS = auto()  # and the failure does not tell which way to go


class ValidSizes(Record, frozen=True):
    """`minimum`, and every `step` from there up to `maximum`, if there is one. Those in `confirmed` were run."""

    minimum: int
    step: int
    maximum: int | None = None
    nearest: list[list[int]] = []  # to the input's, for each of its resized axes
    confirmed: list[int] = []
    axes: list[int] = []  # of the first input

    def around(self, size: int) -> tuple[int, int]:
        """The nearest on either side, or twice the same where there is only one.

        >>> ValidSizes(16, 16).around(250), ValidSizes(32, 1, 35).around(28)
        ((240, 256), (32, 32))
        """
        size = max(min(size, self.maximum or size), self.minimum)
        return size - (size - self.minimum) % self.step, size + (self.minimum - size) % self.step


def search_axes(
    attempt: Callable[[Shape, Shape], Outcome], shape: Shape, strides: Collection[int], hints: Collection[int]
) -> ValidSizes | None:
    """`attempt` takes axes and their sizes. Height and width go together first, and then each axis alone."""
    together = size_axes(shape)
    alone = [(axis,) for axis in reversed(range(2 if len(shape) > 3 else 1, len(shape)))]
    for axes in dict.fromkeys([together, *alone] if alone else []):
        sides = [shape[axis] for axis in axes]
        for side in dict.fromkeys(sides):  # one side of an oblong may be a size that fits
            if found := search(lambda size, axes=axes: attempt(axes, (size,) * len(axes)), side, strides, hints):  # type: ignore[misc]
                around = dict.fromkeys(zip(*map(found.around, sides), strict=True))
                nearest = [list(sizes) for sizes in around if attempt(axes, sizes) is Outcome.FITS]
                if nearest and found.maximum != 1:  # at a size of 1, anything broadcasts
                    return found._replace(nearest=nearest, axes=list(axes))
    # The model is made for one oblong, and has named its sides.
    oblongs = itertools.permutations([*hints, *shape[-2:]], 2) if len(together) == 2 else ()
    for sizes in (sizes for sizes in list(oblongs) if attempt(together, sizes) is Outcome.FITS):
        return ValidSizes(sizes[0], 1, sizes[0], [list(sizes)], [sizes[0]], list(together))
    return None


def search(
    attempt: Callable[[int], Outcome], size: int, strides: Collection[int], hints: Collection[int]
) -> ValidSizes | None:
    """`size` fails. `strides` are those of the model's maps, and `hints` are sizes that it may have been made for."""
    fitting: set[int] = set()

    @functools.cache
    def outcome(size: int) -> Outcome:
        found = attempt(size) if size > 0 else Outcome.TOO_SMALL
        fitting.update([size] if found is Outcome.FITS else [])
        return found

    def fits(size: int) -> bool:
        return outcome(size) is Outcome.FITS

    if fits(size):
        return None  # it runs, so these trials cannot see what is wrong
    widest = max(strides, default=1)
    steps = sorted({*strides, *(step for step in _POWERS_OF_TWO if step <= max(2 * widest, 8))})
    found = next(filter(fits, _guesses(outcome, size, steps, hints)), None)
    if found is None:
        return None
    divisors = (step for step in range(1, min(found, _LARGEST_STEP) + 1) if found % step == 0)
    for step in sorted({*steps, *divisors}):
        goes_on = all(map(fits, _further(found, step, widest)))
        if goes_on or (size > found and all(map(fits, _further(found, -step, widest)))):
            above = max(-(-(size - found) // step), 0)
            maximum = None if goes_on and fits(found + above * step) else _edge(fits, found, step, above)
            return ValidSizes(_edge(fits, found, -step, -(-found // step)), step, maximum, confirmed=sorted(fitting))
    # A layer is sized for one map, which only a few neighbouring sizes give.
    minimum, maximum = (_edge(fits, found, way, 2 * widest) if fits(found + way) else found for way in (-1, 1))
    return ValidSizes(minimum, 1, maximum, confirmed=sorted(fitting))


def _guesses(outcome: Callable[[int], Outcome], size: int, steps: list[int], hints: Collection[int]) -> Iterator[int]:
    low, high = (size, None) if outcome(size) is Outcome.TOO_SMALL else (0, size)
    limit = max(4 * size, _LARGEST_GUESS)
    while outcome(size) in (Outcome.TOO_SMALL, Outcome.TOO_LARGE):
        low, high = (size, high) if outcome(size) is Outcome.TOO_SMALL else (low, size)
        if high == low + 1 or (high is None and 2 * low > limit):
            return
        size = 2 * low if high is None else (low + high) // 2
        yield size
    yield from tuple(hints)
    yield from ((size // step + 1) * step for step in reversed(steps))
    yield from _USUAL_SIZES
    yield (size // steps[-1] + 1) * steps[-1] + 1  # as networks that align their corners want
    yield from (
        size + way * gap for gap in range(1, 17) for way in (1, -1)
    )  # without padding, the sizes have some other remainder
    yield from (size >> halvings for halvings in range(1, 6))  # a stored table may be too short


def _further(size: int, step: int, widest: int) -> Iterator[int]:
    """Sizes that all fit if every `step` does: a far one, the next, and ones that round in other ways."""
    count = max(widest // abs(step), 2)
    return (size + step * times for times in (2 * count + 1, 1, 2, count // 2, count - 1))


def _edge(fits: Callable[[int], bool], size: int, step: int, beyond: int) -> int:
    """The last size that fits, going from one that does in fewer than `beyond` steps."""
    good = 0
    while beyond - good > 1:
        middle = (good + beyond) // 2
        good, beyond = (middle, beyond) if fits(size + middle * step) else (good, middle)
    return size + good * step


def parse_sizes(text: str) -> list[Shape]:
    """
    >>> parse_sizes("32, 48x64, 7-9")
    [(32,), (48, 64), (7,), (8,), (9,)]
    """
    sizes: list[Shape] = []
    for word in re.split(r"[,\s]+", text.strip(", ")):
        if span := re.fullmatch(r"([0-9]+)-([0-9]+)", word):
            first, last = (sizes_from([end], text)[0] for end in span.groups())
            sizes += [(size,) for size in range(first, min(last, first + MAX_SIZES) + 1)]
        else:
            sizes.append(sizes_from(shape_words(word), text))
    if not 0 < len(sizes) <= MAX_SIZES:
        raise DlDepthError(f"--sizes takes from 1 to {MAX_SIZES} sizes, as in 224,225,256 or 224-256.")
    return sizes


def size_axes(shape: Shape) -> Shape:
    """The axes that a size stands for: height and width, a cube's depth too, or the last axis of a shorter shape."""
    count = 3 if len(shape) == 5 and shape[-3] == shape[-1] else 2 if len(shape) > 3 else 1
    return tuple(range(len(shape) - count, len(shape)))


def resized(inputs: Sequence[Input], size: Shape, axes: Shape = ()) -> list[Input]:
    """Sets these axes of the first input, by default the last ones. Another input follows it where it is as large."""
    first = inputs[0].shape
    axes = axes or (size_axes(first) if len(size) == 1 else tuple(range(len(first) - len(size), len(first))))
    if axes[0] < 1:
        raise DlDepthError(f"The size {show_shape(size)} has too many axes for the input {show_shape(first)}.")
    sizes = dict(zip(axes, itertools.cycle(size)))

    def changed(shape: Shape) -> Shape:
        if len(axes) == 1 and shape != first and len(first) < 4:  # a mask has the length of a sequence anywhere
            has_batch = shape[:1] == first[:1] != first[axes[0] :][:1]
            return tuple(size[0] if it == first[axes[0]] and at >= has_batch else it for at, it in enumerate(shape))
        shift = len(first) - len(shape)
        follows = all(axis >= shift and shape[axis - shift] == first[axis] for axis in axes)
        return tuple(sizes.get(axis + shift, it) for axis, it in enumerate(shape)) if follows else shape

    return [item._replace(shape=changed(item.shape)) for item in inputs]
