"""Where the axes of the input lie in a tensor, and how they move when it is cut, reshaped, mixed or merged.

An *axis* belongs to an input, and a *dimension* to a tensor. After a split into patches one axis lies in several
dimensions, and after flattening several axes lie in one. So a position along an axis is written as a mixed-radix
number, each of whose *digits* lies in one dimension. An axis that can be followed no further counts as *mixed*.

Most functions here take the field of an operand, and return the field of the result.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from fractions import Fraction
from typing import Concatenate, NamedTuple, ParamSpec

from dl_depth.engine.figures.receptive_field import windows
from dl_depth.engine.figures.receptive_field.windows import Window
from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.graph.trace import Mask

Origin = tuple[int, int]  # an input, and one of its axes
Move = Callable[[Window], Window]  # what an operator does to the window along one dimension
Step = Callable[[int, int], Fraction]  # how much further apart positions lie, from their numbers before and after
_Rest = ParamSpec("_Rest")

BORDER = 0.25  # a smaller share of a map is a border, which decides no window


class Digit(NamedTuple):
    """Part of an axis inside one dimension: `index // inner % extent` along `dim`."""

    dim: int
    inner: int
    extent: int


class InputAxis(NamedTuple):
    """One axis of an input, as it lies in some later tensor, with the pixels that its positions see there."""

    origin: Origin
    digits: tuple[Digit, ...]  # coarsest first
    window: Window = Window()
    is_spatial: bool = False  # something has slid along it
    filled: range | None = None  # the positions that are not padding, if some are
    is_step: bool = False  # one position that was cut out of many, as in a loop over time
    lead: int = 0  # the foreign tokens, such as a class token, that precede it in a dimension that it shares
    home: tuple[Shape, int] | None = None  # for a spent axis, the shape and the dimension that a reshape took it from

    @property
    def extent(self) -> int:
        """How many positions it has."""
        return math.prod(digit.extent for digit in self.digits)

    @property
    def unpadded(self) -> range:
        """The positions that are not padding."""
        return self.filled or range(self.extent)

    def lies_in(self, dims: Collection[int]) -> bool:
        """Returns whether any part of it lies in one of these dimensions."""
        return any(digit.dim in dims for digit in self.digits)


class Field(NamedTuple):
    """What the positions of one tensor see."""

    axes: tuple[InputAxis, ...] = ()
    is_global: bool = False  # whichever axes turn out to be spatial
    mixed: frozenset[Origin] = frozenset()  # axes along which a position may have seen any other
    pooled: frozenset[Origin] = frozenset()  # axes reduced to a statistic, which may yet prove to be a norm's
    is_inverse: bool = False  # that statistic has been negated or inverted, as a norm does
    # Axes that left a dimension of `aside_size`, as in the hidden layer of a token mixer. They return with that size.
    aside: tuple[InputAxis, ...] = ()
    aside_size: int = 0
    # Axes that windows narrowed to one position before their dimension went. Only their windows are left.
    spent: tuple[InputAxis, ...] = ()


def origins(axes: Iterable[InputAxis]) -> frozenset[Origin]:
    return frozenset(axis.origin for axis in axes)


def of_input(number: int, shape: Shape) -> Field:
    """Returns the field of an input, in which each position sees itself. Its first axis is taken for the batch."""
    return Field(tuple(InputAxis((number, dim), (Digit(dim, 1, shape[dim]),)) for dim in range(1, len(shape))))


def keeping(field: Field, axes: Iterable[InputAxis | None]) -> Field:
    """Returns the field with these axes in place of its own. Those that are missing count as mixed."""
    kept = tuple(axis for axis in axes if axis)
    if len(kept) == len(field.axes):
        return field._replace(axes=kept)
    return field._replace(axes=kept, mixed=field.mixed | (origins(field.axes) - origins(kept)))


def lost(field: Field) -> Field:
    """Returns the field once none of its axes can be followed any further."""
    return keeping(field, ())


def without(field: Field, dims: Collection[int]) -> Field:
    """Returns the field once positions along these dimensions can no longer be told apart."""
    return keeping(field, (_outside(axis, dims) for axis in field.axes))


def _spend(field: Field, dims: Collection[int], shape: Shape | None = None) -> Field:
    """Returns the field with the axes spent that lie in `dims`, and that windows have narrowed to one position.

    Given the `shape` that they lie in, they can return to it.
    """
    narrowed = (axis for axis in field.axes if axis.is_spatial and axis.extent == 1 and not axis.is_step)
    gone = [axis for axis in narrowed if axis.lies_in(dims)]
    if not gone:
        return field
    spent = list(field.spent)
    for axis in gone:
        home = (shape, axis.digits[0].dim) if shape else None
        spent.append(InputAxis(axis.origin, (), axis.window, is_spatial=True, home=home))
    return field._replace(axes=tuple(axis for axis in field.axes if axis not in gone), spent=tuple(spent))


def _returned(field: Field, shape: Shape) -> Field:
    """Returns the field with the spent axes followed again that were reshaped out of this very shape."""
    axes, spent = list(field.axes), []
    for axis in field.spent:
        if axis.home and axis.home[0] == shape:
            axes.append(axis._replace(digits=(Digit(axis.home[1], 1, 1),), home=None))
        else:
            spent.append(axis)
    if len(spent) == len(field.spent):
        return field
    return field._replace(axes=tuple(sorted(axes, key=lambda axis: axis.origin)), spent=tuple(spent))


def settled(field: Field) -> Field:
    """Returns the field once it is plain that its statistics are not a norm's, so that their axes count as mixed."""
    if not field.pooled:
        return field
    return field._replace(mixed=field.mixed | (field.pooled - origins(field.axes)), pooled=frozenset())


def is_map(axes: Sequence[InputAxis], shape: Shape) -> bool:
    """Returns whether these axes are apart from the channels: as a grid, in windows, or as tokens with a few others."""
    digits = [digit for axis in axes for digit in axis.digits]
    for dim in {digit.dim for digit in digits} - {0}:  # the batch may share the first
        if shape[dim] >= 2 * math.prod(digit.extent for digit in digits if digit.dim == dim):
            return False
    return True


def _digits_in(field: Field, dim: int) -> list[Digit]:
    return [digit for axis in field.axes for digit in axis.digits if digit.dim == dim]


def _as_spatial(axis: InputAxis) -> InputAxis:
    """Returns the axis as a spatial one. If its window had no spans, each position starts by seeing one pixel."""
    window = axis.window if axis.window.spans else Window(stride=axis.window.stride)
    return axis._replace(window=window, is_spatial=True)


def _with_axis(field: Field, axis: InputAxis) -> Field:
    """Returns the field with this axis in place of the one of the same origin."""
    return field._replace(axes=tuple(axis if other.origin == axis.origin else other for other in field.axes))


# Patches: the positions of an axis that share their first digits


def _patch_size(axis: InputAxis, count: int) -> int:
    """Returns how many positions share their first `count` digits."""
    return math.prod(digit.extent for digit in axis.digits[count:])


def _coarsened(axis: InputAxis, count: int) -> InputAxis | None:
    """Returns the axis with only its first `count` digits, or None if that leaves none.

    Each position then stands for a patch, and sees all that the patch did.
    """
    if count == len(axis.digits):
        return axis
    if not count:
        return None
    size = _patch_size(axis, count)
    return InputAxis(axis.origin, axis.digits[:count], windows.sliding(axis.window, size, size), axis.is_spatial)


def _outside(axis: InputAxis, dims: Collection[int]) -> InputAxis | None:
    """Returns what is left of an axis once positions along `dims` can no longer be told apart.

    An axis that was split into patches keeps those.
    """
    for count, digit in enumerate(axis.digits):
        if digit.dim in dims:
            return _coarsened(axis, count)
    return axis


def _over_patches(axis: InputAxis, coarse: InputAxis) -> InputAxis:
    """Returns the axis with each position seeing what its patch does in `coarse`."""
    return axis._replace(window=windows.repeated(coarse.window, _patch_size(axis, len(coarse.digits))), filled=None)


def _refined(axis: InputAxis) -> InputAxis:
    """Returns the axis with whatever lies between neighbouring positions as finer positions, as in a pixel shuffle."""
    dim, inner, extent = axis.digits[-1]
    digits = (*axis.digits[:-1], Digit(dim, 1, inner * extent))
    return axis._replace(digits=digits, window=windows.repeated(axis.window, inner), filled=None)


# Moving dimensions


def renumbered(field: Field, order: Sequence[int | None]) -> Field:
    """Returns the field with its dimensions in a new order, which gives the old one, or None, behind each new one."""
    new_dims = {old: new for new, old in enumerate(order)}
    field = without(field, {digit.dim for axis in field.axes for digit in axis.digits} - new_dims.keys())
    axes = []
    for axis in field.axes:
        digits = tuple(Digit(new_dims[dim], inner, extent) for dim, inner, extent in axis.digits)
        axes.append(axis._replace(digits=digits))
    return field._replace(axes=tuple(axes))


def with_new_dim(field: Field, dim: int, result: Shape) -> Field:
    """Returns the field after a dimension is inserted at `dim`, as by `stack`."""
    return restored(renumbered(field, [*range(dim), None, *range(dim, len(result) - 1)]), dim, result[dim])


def broadcast(field: Field, shape: Shape, result: Shape) -> Field:
    """Returns the field after broadcasting, which keeps the axes whose dimensions are as they were."""
    if shape == result:
        return field
    sizes = enumerate(result, len(shape) - len(result))  # by the old dimension, counting from the last
    return renumbered(field, [dim if dim >= 0 and shape[dim] == size else None for dim, size in sizes])


def reshaped(field: Field, shape: Shape, result: Shape) -> Field:
    """Returns the field after the same elements, in row-major order, are given another shape."""
    # An axis of one position has no place to follow, and nothing along it is mixed when it goes.
    field = _spend(field, range(len(shape)), shape)
    field = field._replace(axes=tuple(axis for axis in field.axes if axis.extent > 1))
    return _returned(keeping(field, (_reshaped_axis(axis, shape, result) for axis in field.axes)), result)


def _reshaped_axis(axis: InputAxis, shape: Shape, result: Shape) -> InputAxis | None:
    """Returns the axis with its digits in the new shape, or None if one of them fits nowhere."""
    digits: list[Digit] = []
    for dim, inner, extent in axis.digits:
        for digit in _located(inner * math.prod(shape[dim + 1 :]), extent, result):
            continues_last = digits and digits[-1].dim == digit.dim and digits[-1].inner == digit.inner * digit.extent
            if continues_last:
                digit = digit._replace(extent=digits.pop().extent * digit.extent)
            digits.append(digit)
    placed = axis._replace(digits=tuple(digits))
    return placed if placed.extent == axis.extent else None


def _located(step: int, extent: int, shape: Shape) -> list[Digit]:
    """Returns the digits in `shape` of `extent` positions that lie `step` elements apart in row-major order.

    There are none if the positions straddle the end of a dimension.
    """
    digits: list[Digit] = []
    dim_step = 1
    for dim in reversed(range(len(shape))):
        span = dim_step * shape[dim]
        if extent > 1 and step < span:
            part = min(extent, span // step)  # the positions that fit in this dimension
            if step % dim_step or (extent > part and (span % step or extent % part)):
                return []
            digits.insert(0, Digit(dim, step // dim_step, part))
            step *= part
            extent //= part
        dim_step = span
    return digits


# Moving positions along one dimension, from `before` of them to `after`


def _input_by_input(
    step: Callable[Concatenate[Field, int, _Rest], Field],
) -> Callable[Concatenate[Field, int, _Rest], Field]:
    """Makes a step along a dimension take the axes of one input at a time.

    Once a map has met a mask or another input, an axis of each lies in the same dimension, and each has its own window.
    """

    @functools.wraps(step)
    def step_for_each_input(field: Field, dim: int, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> Field:
        inputs = {axis.origin[0] for axis in field.axes if axis.lies_in({dim})}
        if len(inputs) < 2:
            return step(field, dim, *args, **kwargs)
        for number in sorted(inputs, reverse=True):  # only the last can leave axes aside, so that is the first input
            own = tuple(axis for axis in field.axes if axis.origin[0] == number)
            others = tuple(axis for axis in field.axes if axis.origin[0] != number)
            field = step(field._replace(axes=own), dim, *args, **kwargs)
            field = field._replace(axes=field.axes + others)
        return field

    return step_for_each_input


def _sole_axis(field: Field, dim: int, size: int) -> InputAxis | None:
    """Returns the axis that has this dimension to itself, if one does."""
    digits = _digits_in(field, dim)
    if len(digits) != 1:
        return None
    digit = digits[0]
    if digit.inner * digit.extent != size:
        return None
    axis = next(axis for axis in field.axes if digit in axis.digits)
    if digit.inner == 1:
        return axis
    return _refined(axis) if digit == axis.digits[-1] else None


def _moved_axis(axis: InputAxis, dim: int, after: int, move: Move) -> InputAxis | None:
    """Returns the axis after a move of its digit in `dim`, or None if its patches then no longer tile it."""
    index = [digit.dim for digit in axis.digits].index(dim)
    coarser = axis.digits[:index]
    finer = axis.digits[index + 1 :]
    window = windows.in_phases(axis.window, _patch_size(axis, index + 1), move)
    if not after or (coarser and window.stride * after != axis.window.stride * axis.digits[index].extent):
        return None
    digits = (*coarser, Digit(dim, 1, after), *finer)
    if after == 1 and len(digits) > 1:
        digits = (*coarser, *finer)  # a digit of one position says nothing
    return InputAxis(axis.origin, digits, window, axis.is_spatial)


@_input_by_input
def moved(field: Field, dim: int, before: int, after: int, move: Move) -> Field:
    """Returns the field after an operator that changes the window along `dim` as `move` does."""
    owner = _sole_axis(field, dim, before)
    if owner and (axis := _moved_axis(owner, dim, after, move)):
        return _with_axis(field, axis)
    if not _digits_in(field, dim) or (before == after and move(Window()) == Window()):
        return field
    return mixed(field, dim, before, after)


@_input_by_input
def slid(field: Field, dim: int, before: int, after: int, move: Move) -> Field:
    """Returns the field after an operator with a window of its own, which makes the axis a spatial one."""
    if owner := _sole_axis(field, dim, before):
        field = _with_axis(field, _as_spatial(owner))
    return moved(field, dim, before, after, move)


@_input_by_input
def sliced(field: Field, dim: int, before: int, after: int, start: int, step: int = 1) -> Field:
    """Returns the field of `x[start::step]`, cut or padded to `after` positions.

    `start` is negative for padding in front.
    """
    if (start, step, after) == (0, 1, before) or not _digits_in(field, dim):
        return field
    owner = _sole_axis(field, dim, before)
    if owner is None:
        return _sliced_in_shared_dim(field, dim, after, start, step)
    if after == 1 and owner.digits[0].dim != dim:
        step = before  # one position of each patch

    cut = _moved_axis(owner, dim, after, lambda window: windows.shifted(window, start, step))
    if cut is None:
        cut = _outside(owner, {dim})
        if cut and len(cut.window.spans) > 1:
            cut = None  # these patches drift across the pixels, as when relative positions are skewed into place
    elif len(owner.digits) == 1:
        filled = _positions_in_slice(owner.filled or range(before), after, start, step)
        if not filled and after >= BORDER * before:
            return without(field, {dim})  # it holds only padding, or a piece that was taken for a border
        cut = cut._replace(filled=filled if 0 < len(filled) < after else None, is_step=after == 1)
    return keeping(field, (cut if axis.origin == owner.origin else axis for axis in field.axes))


def _positions_in_slice(positions: range, after: int, start: int, step: int) -> range:
    """Returns where these positions of `x` come to lie among the `after` positions of `x[start::step]`."""
    first, last = sorted(Fraction(end - start, step) for end in (positions[0], positions[-1]))
    return range(max(math.ceil(first), 0), min(math.floor(last) + 1, after))


def _sliced_in_shared_dim(field: Field, dim: int, after: int, start: int, step: int) -> Field:
    """Returns the field after a slice along a dimension that no axis has to itself.

    Tokens or channels may come and go, as long as the axes stay whole.
    """
    block = max(digit.inner * digit.extent for digit in _digits_in(field, dim))
    axes: list[InputAxis | None] = []
    for axis in field.axes:
        if axis.lies_in({dim}):
            axis = axis._replace(lead=(axis.lead - start) % block)
        stays_whole = step == 1 and axis.lead + block <= after
        axes.append(axis if stays_whole else _outside(axis, {dim}))
    return keeping(field, axes)


def rolled(field: Field, dim: int, size: int, shift: int) -> Field:
    """Returns the field after a roll, which is a shift the short way round. Positions that wrap around are ignored."""
    shift = round(math.remainder(shift, size)) if size else 0
    return moved(field, dim, size, size, lambda window: windows.shifted(window, -shift))


def selected(field: Field, dim: int, size: int, index: int) -> Field:
    """Returns the field of `x[index]`, before the dimension goes."""
    field = _spend(field, {dim})
    if all(len(axis.digits) == 1 for axis in field.axes if axis.lies_in({dim})):
        return _set_aside(field, dim, size)
    return sliced(field, dim, size, 1, index)


def _set_aside(field: Field, dim: int, size: int) -> Field:
    """Returns the field with the axes that lie wholly in `dim` put aside, until `restored` brings them back."""
    gone = tuple(axis for axis in field.axes if all(digit.dim == dim for digit in axis.digits))
    if not gone:
        return field
    return field._replace(axes=tuple(axis for axis in field.axes if axis not in gone), aside=gone, aside_size=size)


def restored(field: Field, dim: int, size: int) -> Field:
    """Brings back the axes that were set aside, if `dim` is free and has their size. Anything may have mixed them."""
    if not field.aside or field.aside_size != size or _digits_in(field, dim):
        return field
    back = tuple(axis._replace(digits=tuple(digit._replace(dim=dim) for digit in axis.digits)) for axis in field.aside)
    return field._replace(axes=field.axes + back, mixed=field.mixed | origins(back), aside=(), aside_size=0)


@_input_by_input
def mixed(field: Field, dim: int, before: int, after: int, step: Step = Fraction) -> Field:
    """Returns the field after an operator by which any position along `dim` may read any other.

    That widens a window only within patches. An axis whose coarsest digit lies in `dim` counts as mixed.
    """

    def within_patches(axis: InputAxis) -> InputAxis:
        if not axis.lies_in({dim}):
            return axis
        coarse = _outside(axis, {dim})
        if coarse is None:
            return axis
        return _over_patches(axis, coarse) if before == after else coarse

    field = field._replace(axes=tuple(map(within_patches, field.axes)))
    touched = origins(axis for axis in field.axes if axis.digits[0].dim == dim)
    if not touched:
        return restored(field, dim, after)
    if before > 1:
        field = field._replace(mixed=field.mixed | touched)
    if before == after:
        return field
    owner = _sole_axis(field, dim, before)
    is_flattened = owner and owner.is_spatial and owner not in field.axes  # channels lie between its positions
    if owner and len(owner.digits) == 1 and after > 1 and not is_flattened:
        window = owner.window
        if not owner.is_spatial and window.size == 1:
            window = window._replace(spans=())
        window = windows.restrided(window, step(before, after))
        return _with_axis(field, InputAxis(owner.origin, (Digit(dim, 1, after),), window, owner.is_spatial))
    return without(_set_aside(field, dim, before), {dim})


def under_mask(field: Field, dim: int, mask: Mask) -> Field:
    """Returns the field after each position along `dim` has read those that the mask allows it."""

    def within_reach(axis: InputAxis) -> InputAxis | None:
        digit = axis.digits[0]
        block = digit.inner * digit.extent
        if digit.dim != dim or len(axis.digits) > 1 or axis.lead or mask.size % block:
            return _outside(axis, {dim})
        band = windows.band_of(mask.allowed, (mask.size // block, digit.extent, digit.inner))
        if not band:
            return None
        return axis._replace(window=windows.banded(axis.window, band), filled=None)

    return keeping(field, map(within_reach, field.axes))


def patched(field: Field, dims: Collection[int]) -> Field:
    """Returns the field with patches as windows, where `dims` hold their pixels and are about to be combined.

    The pieces of an axis that was mixed before anything slid along it are heads or groups of features, and no patches.
    """
    axes = []
    for axis in field.axes:
        coarse = _outside(axis, dims)
        if coarse and coarse != axis and all(digit.dim in dims for digit in axis.digits[len(coarse.digits) :]):
            is_features = axis.origin in field.mixed and not axis.is_spatial
            axis = coarse if is_features else _outside(_as_spatial(axis), dims) or axis
        axes.append(axis)
    return field._replace(axes=tuple(axes))


def reduced(field: Field, dims: Collection[int]) -> Field:
    """Returns the field after a sum, a mean or the like over `dims`, before they go."""
    field = _spend(field, dims)
    touched = origins(axis for axis in field.axes if axis.lies_in(dims) and axis.extent > 1)
    axes = tuple(axis for axis in patched(field, dims).axes if not axis.lies_in(dims))
    return field._replace(axes=axes, pooled=field.pooled | touched, is_inverse=field.is_inverse and not touched)


# Merging


def merged(fields: Sequence[Field]) -> Field:
    """Returns the field of a tensor whose positions each read the same position of these."""
    if len(fields) == 1:
        return fields[0]
    unpooled = frozenset[Origin]().union(*(origins(field.axes) - field.pooled for field in fields))
    mixing: set[Origin] = set()
    for field in fields:
        mixing |= field.mixed | (origins(field.aside) & unpooled)
        if not field.is_inverse:  # a statistic that meets its map again gives it context, unless it normalises it
            mixing |= (field.pooled & unpooled) - origins(field.axes)

    by_origin = _axes_by_origin(fields)
    axes = []
    for origin, parts in by_origin.items():
        axis, *others = sorted(parts, key=lambda part: -len(part.unpadded))
        for other in others:
            if both := _joined(axis, other):
                axis = both
            else:
                mixing.add(origin)
                axis = max(axis, other, key=lambda part: (part.extent, part.is_spatial, part.window.size))
                axis = axis._replace(filled=None)
        axes.append(axis)

    pooled = frozenset[Origin]().union(*(field.pooled for field in fields)) - unpooled
    holder = next((field for field in fields if field.aside and origins(field.aside).isdisjoint(by_origin)), Field())
    return Field(
        axes=tuple(axes),
        is_global=any(field.is_global for field in fields),
        mixed=frozenset(mixing),
        pooled=pooled,
        is_inverse=bool(pooled) and all(field.is_inverse for field in fields if field.pooled),
        aside=holder.aside,
        aside_size=holder.aside_size,
        spent=_widest_spent(fields, by_origin),
    )


def _widest_spent(fields: Sequence[Field], followed: Collection[Origin]) -> tuple[InputAxis, ...]:
    """Returns the widest of each spent axis of these fields, unless another of them still follows that axis."""
    spent = [axis for field in fields for axis in field.spent if axis.origin not in followed]
    spent.sort(key=lambda axis: (axis.origin, axis.window.size, axis.window.stride))
    return tuple({axis.origin: axis for axis in spent}.values())


def _axes_by_origin(fields: Sequence[Field]) -> dict[Origin, list[InputAxis]]:
    """Groups the axes of these fields. A norm's statistic is left out where it lies otherwise than its map."""
    by_origin: dict[Origin, list[InputAxis]] = {}
    # Maps go before statistics, so that a map decides where each axis lies.
    for field in sorted(fields, key=lambda field: len(field.pooled)):
        for axis in field.axes:
            earlier = by_origin.setdefault(axis.origin, [])
            is_of_a_norm = field.is_inverse and axis.origin in field.pooled
            if not (is_of_a_norm and earlier and earlier[0].digits != axis.digits):
                earlier.append(axis)
    return by_origin


def _joined(main: InputAxis, other: InputAxis) -> InputAxis | None:
    """Returns one axis from two operands, of which `main` fills more positions, or None if they do not line up."""
    if main == other:
        return main
    if main.digits != other.digits:
        main, other = _aligned(main, other)
    if (main.digits, main.lead) != (other.digits, other.lead):
        return None

    larger = main.unpadded
    smaller = other.unpadded
    is_beside = larger.stop <= smaller.start or smaller.stop <= larger.start or len(smaller) < BORDER * len(larger)
    # Pieces of other strides that lie side by side make no window, which would take a look at each position to find.
    is_hopeless = is_beside and main.window.stride != other.window.stride
    window = None if is_hopeless else windows.joined(main.window, other.window, main.extent)
    is_wider = window is None or window.size > max(main.window.size, other.window.size)
    if is_wider and main.is_step:
        return None  # a recurrence
    if is_wider and is_beside:
        # No position sees both. The smaller piece is a border, as when a roll is spelled with slices.
        is_border = len(smaller) < len(larger) and other.window.size <= main.window.size
        return main if is_border else None
    if window is None:
        return None
    filled = range(min(larger.start, smaller.start), max(larger.stop, smaller.stop))
    is_spatial = main.is_spatial or other.is_spatial
    return main._replace(window=window, is_spatial=is_spatial, filled=filled if len(filled) < main.extent else None)


def _aligned(main: InputAxis, other: InputAxis) -> tuple[InputAxis, InputAxis]:
    """Tries to give two axes the same digits. Within the patches that they share, any position may meet any other."""
    shared = 0
    for main_digit, other_digit in zip(main.digits, other.digits, strict=False):
        if main_digit != other_digit:
            break
        shared += 1
    if coarse := _coarsened(other, shared):
        return main, _over_patches(main, coarse)
    return _refined(main), _refined(other)


def concatenated(pieces: Sequence[tuple[Field, int]], dim: int) -> Field:
    """Returns the field of pieces that lie end to end along `dim`. Each is a field, and its size along `dim`."""
    total = sum(size for _, size in pieces)
    padded = []
    start = 0
    for field, size in pieces:
        padded.append(sliced(field, dim, size, total, -start))
        start += size
    result = merged(list(dict.fromkeys(padded)))
    layouts = {(axis.origin, axis.digits) for field in padded for axis in field.axes if axis.lies_in({dim})}
    if len(layouts) > len({origin for origin, _ in layouts}):
        return without(result, {dim})  # flattened maps of several sizes are no longer one map
    return restored(result, dim, total)


def overwritten(field: Field, new: Field, dim: int) -> Field:
    """Returns what is left of `field` when `new` replaces the positions along `dim` that it fills."""
    for axis in field.axes:
        for other in new.axes:
            if other.filled and (axis.origin, axis.digits) == (other.origin, other.digits) and axis.lies_in({dim}):
                old = axis.unpadded
                in_front = range(old.start, min(old.stop, other.filled.start))
                behind = range(max(old.start, other.filled.stop), old.stop)
                if remaining := max(in_front, behind, key=len):
                    field = _with_axis(field, axis._replace(filled=remaining))
                else:
                    field = field._replace(axes=tuple(kept for kept in field.axes if kept is not axis))
    return field
