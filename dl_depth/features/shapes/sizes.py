"""Other input sizes: those that the user asks for, and a search for those that a model takes."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum, auto

from dl_depth.engine.graph.shapes import Input, Shape, shape_words, show_shape, sizes_from
from dl_depth.support.errors import DlDepthError
from dl_depth.support.records import Record
from dl_depth.support.search import smallest_step

MAX_SIZES = 512
_LARGEST_GUESS = 1024
_LARGEST_STEP = 128
_USUAL_SIZES = (224, 256)
_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64)


class Outcome(Enum):
    """What came of running the model at one size."""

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
        """Returns the nearest valid size on either side, or twice the same where there is only one.

        >>> ValidSizes(16, 16).around(250), ValidSizes(32, 1, 35).around(28)
        ((240, 256), (32, 32))
        """
        size = max(min(size, self.maximum or size), self.minimum)
        return size - (size - self.minimum) % self.step, size + (self.minimum - size) % self.step


def search_axes(
    attempt: Callable[[Shape, Shape], Outcome], shape: Shape, strides: Collection[int], hints: Collection[int]
) -> ValidSizes | None:
    """Returns the sizes that the model takes along some axes of this failing shape, or None if it finds none.

    `attempt` runs the model with some axes at some sizes. Height and width go together first, and then each axis alone.
    """
    together = size_axes(shape)
    first_axis = 2 if len(shape) > 3 else 1  # past the batch, and an image's channels
    alone = [(axis,) for axis in reversed(range(first_axis, len(shape)))]
    if not alone:
        return None
    for axes in dict.fromkeys([together, *alone]):
        if found := _search_along(attempt, axes, [shape[axis] for axis in axes], strides, hints):
            return found
    if len(together) == 2:  # the model may be made for one oblong, and have named its sides
        for sizes in itertools.permutations([*hints, *shape[-2:]], 2):
            if attempt(together, sizes) is Outcome.FITS:
                height = sizes[0]
                return ValidSizes(height, 1, height, nearest=[list(sizes)], confirmed=[height], axes=list(together))
    return None


def _search_along(
    attempt: Callable[[Shape, Shape], Outcome],
    axes: Shape,
    sides: list[int],
    strides: Collection[int],
    hints: Collection[int],
) -> ValidSizes | None:
    """Returns the sizes that these axes can all have at once, with those nearest to their present `sides`."""
    for side in dict.fromkeys(sides):  # one side of an oblong may be a size that fits
        found = search(lambda size: attempt(axes, (size,) * len(axes)), side, strides, hints)
        if found is None:
            continue
        below_and_above = dict.fromkeys(zip(*map(found.around, sides), strict=True))
        nearest = [list(sizes) for sizes in below_and_above if attempt(axes, sizes) is Outcome.FITS]
        if nearest and found.maximum != 1:  # at a size of 1, anything broadcasts
            return found._replace(nearest=nearest, axes=list(axes))
    return None


def search(
    attempt: Callable[[int], Outcome], size: int, strides: Collection[int], hints: Collection[int]
) -> ValidSizes | None:
    """Returns the sizes that fit, starting from one that fails, or None if it finds none.

    It guesses until one size fits, and then finds the step from that to others, and their two ends. `strides` are
    those of the model's maps, and `hints` are sizes that it may have been made for.
    """
    fitting: set[int] = set()

    @functools.cache
    def outcome(size: int) -> Outcome:
        result = attempt(size) if size > 0 else Outcome.TOO_SMALL
        if result is Outcome.FITS:
            fitting.add(size)
        return result

    def fits(size: int) -> bool:
        return outcome(size) is Outcome.FITS

    if fits(size):
        return None  # it runs, so these trials cannot see what is wrong
    widest = max(strides, default=1)
    likely_steps = sorted({*strides, *(step for step in _POWERS_OF_TWO if step <= max(2 * widest, 8))})
    found = next(filter(fits, _guesses(outcome, size, likely_steps, hints)), None)
    if found is None:
        return None

    def goes_on(step: int) -> bool:
        return all(map(fits, _sizes_to_confirm(found, step, widest)))

    def repeats(step: int) -> bool:
        # If the given size is larger, the one that was found may be near the top of the range, so it looks down too.
        return goes_on(step) or (size > found and goes_on(-step))

    step = smallest_step(found, repeats, most=_LARGEST_STEP, others=likely_steps)
    if step is None:  # a layer is sized for one map, which only a few neighbouring sizes give
        lowest = _last_fitting(fits, found, -1, 2 * widest) if fits(found - 1) else found
        highest = _last_fitting(fits, found, 1, 2 * widest) if fits(found + 1) else found
        return ValidSizes(lowest, 1, highest, confirmed=sorted(fitting))

    steps_to_given = max(math.ceil((size - found) / step), 0)
    maximum = None
    if not (goes_on(step) and fits(found + steps_to_given * step)):
        maximum = _last_fitting(fits, found, step, steps_to_given)
    minimum = _last_fitting(fits, found, -step, math.ceil(found / step))
    return ValidSizes(minimum, step, maximum, confirmed=sorted(fitting))


def _guesses(outcome: Callable[[int], Outcome], size: int, steps: list[int], hints: Collection[int]) -> Iterator[int]:
    """Yields sizes that may fit, the likeliest first. While the failures tell which way to go, it bisects."""
    too_small = 0
    too_large = None
    limit = max(4 * size, _LARGEST_GUESS)
    while outcome(size) in (Outcome.TOO_SMALL, Outcome.TOO_LARGE):
        if outcome(size) is Outcome.TOO_SMALL:
            too_small = size
        else:
            too_large = size
        if too_large == too_small + 1 or (too_large is None and 2 * too_small > limit):
            return
        size = 2 * too_small if too_large is None else (too_small + too_large) // 2
        yield size
    yield from tuple(hints)  # a copy, since each trial may add to them
    yield from ((size // step + 1) * step for step in reversed(steps))
    yield from _USUAL_SIZES
    yield (size // steps[-1] + 1) * steps[-1] + 1  # as networks that align their corners want
    for gap in range(1, 17):  # without padding, the sizes have some other remainder
        yield size + gap
        yield size - gap
    yield from (size >> halvings for halvings in range(1, 6))  # a stored table may be too short


def _sizes_to_confirm(size: int, step: int, widest: int) -> Iterator[int]:
    """Yields sizes that all fit if every `step` does: a far one, the next, and ones that round in other ways."""
    count = max(widest // abs(step), 2)
    return (size + step * times for times in (2 * count + 1, 1, 2, count // 2, count - 1))


def _last_fitting(fits: Callable[[int], bool], size: int, step: int, beyond: int) -> int:
    """Returns the last size that fits, by bisection from one that does, in fewer than `beyond` steps."""
    good = 0
    while beyond - good > 1:
        middle = (good + beyond) // 2
        if fits(size + middle * step):
            good = middle
        else:
            beyond = middle
    return size + good * step


def parse_sizes(text: str) -> list[Shape]:
    """Returns the sizes that --sizes lists.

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
    """Returns the axes that one size stands for: height and width, a cube's depth too, or a shorter shape's last."""
    if len(shape) == 5 and shape[-3] == shape[-1]:
        count = 3
    elif len(shape) > 3:
        count = 2
    else:
        count = 1
    return _last_axes(shape, count)


def _last_axes(shape: Shape, count: int) -> Shape:
    return tuple(range(len(shape) - count, len(shape)))


def resized(inputs: Sequence[Input], size: Shape, axes: Shape = ()) -> list[Input]:
    """Returns the inputs with these axes of the first, by default its last ones, set to `size`.

    Another input follows the first where it is as large.
    """
    first = inputs[0].shape
    if not axes:
        axes = size_axes(first) if len(size) == 1 else _last_axes(first, len(size))
    if axes[0] < 1:
        raise DlDepthError(f"The size {show_shape(size)} has too many axes for the input {show_shape(first)}.")
    new_sizes = dict(zip(axes, itertools.cycle(size)))
    is_sequence = len(axes) == 1 and len(first) < 4

    def with_new_length(shape: Shape) -> Shape:
        """A mask has the length of a sequence along any axis but that of the batch."""
        length = first[axes[0]]
        has_batch = shape[:1] == first[:1] and first[0] != length
        start = 1 if has_batch else 0
        return shape[:start] + tuple(size[0] if side == length else side for side in shape[start:])

    def changed(shape: Shape) -> Shape:
        if is_sequence and shape != first:
            return with_new_length(shape)
        shift = len(first) - len(shape)  # the shapes are aligned at their ends
        if not all(axis >= shift and shape[axis - shift] == first[axis] for axis in axes):
            return shape
        return tuple(new_sizes.get(axis + shift, side) for axis, side in enumerate(shape))

    return [item._replace(shape=changed(item.shape)) for item in inputs]
