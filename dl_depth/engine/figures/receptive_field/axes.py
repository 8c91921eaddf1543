"""Where the axes of the input lie in a tensor, and how they move when it is cut, reshaped, mixed or merged.

An axis belongs to an input, and a dimension to a tensor. After a split into patches one axis lies in several
dimensions, and after flattening several axes lie in one. An axis that can be followed no further counts as mixed.
"""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from dl_depth.engine.figures.receptive_field import windows
from dl_depth.engine.figures.receptive_field.windows import Window
from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.graph.trace import Mask

Origin = tuple[int, int]  # an input, and one of its axes

BORDER = 0.25  # a smaller share of a map is a border, which decides no window


class Digit(NamedTuple):
    """Part of an axis inside one dimension: `index // inner % extent` along `dim`."""

    dim: int
    inner: int
    extent: int


class Axis(NamedTuple):
    origin: Origin
    digits: tuple[Digit, ...]  # coarsest first
    window: Window = Window()
    is_spatial: bool = False  # something has slid along it
    filled: range | None = None  # the positions that are not padding, if some are
    is_step: bool = False  # one position that was cut out of many, as in a loop over time
    lead: int = 0  # the foreign tokens, such as a class token, that precede it in a dimension that it shares

    @property
    def extent(self) -> int:
        return math.prod(digit.extent for digit in self.digits)

    def lies_in(self, dims: Collection[int]) -> bool:
        return any(digit.dim in dims for digit in self.digits)


class Field(NamedTuple):
    """What the positions of one tensor see."""

    axes: tuple[Axis, ...] = ()
    is_global: bool = False  # whichever axes turn out to be spatial
    mixed: frozenset[Origin] = frozenset()  # axes along which a position may have seen any other
    pooled: frozenset[Origin] = frozenset()  # axes reduced to a statistic, which may yet prove to be a norm's
    is_inverse: bool = False  # that statistic has been negated or inverted, as a norm does
    # Axes that left a dimension of `aside_size`, as in the hidden layer of a token mixer. They return with that size.
    aside: tuple[Axis, ...] = ()
    aside_size: int = 0


def origins(axes: Iterable[Axis]) -> frozenset[Origin]:
    return frozenset(axis.origin for axis in axes)


def of_input(number: int, shape: Shape) -> Field:
    return Field(tuple(Axis((number, dim), (Digit(dim, 1, shape[dim]),)) for dim in range(1, len(shape))))


def keeping(field: Field, axes: Iterable[Axis | None]) -> Field:
    """The field with these axes in place of its own. Those that are missing count as mixed."""
    kept = tuple(axis for axis in axes if axis)
    if len(kept) == len(field.axes):
        return field._replace(axes=kept)
    return field._replace(axes=kept, mixed=field.mixed | (origins(field.axes) - origins(kept)))


def _patch(axis: Axis, count: int) -> int:
    """How many positions share their first `count` digits."""
    return math.prod(digit.extent for digit in axis.digits[count:])


def _coarsened(axis: Axis, count: int) -> Axis | None:
    """With only its first `count` digits. Each position stands for a patch, and sees all that the patch did."""
    if count == len(axis.digits):
        return axis
    window = windows.sliding(axis.window, _patch(axis, count), _patch(axis, count))
    return Axis(axis.origin, axis.digits[:count], window, axis.is_spatial) if count else None


def _outside(axis: Axis, dims: Collection[int]) -> Axis | None:
    """Once positions along `dims` can no longer be told apart. An axis that was split into patches keeps those."""
    return _coarsened(axis, next((at for at, digit in enumerate(axis.digits) if digit.dim in dims), len(axis.digits)))


def _over_patches(axis: Axis, coarse: Axis) -> Axis:
    """Each position of `axis` sees what its patch does in `coarse`."""
    return axis._replace(window=windows.repeated(coarse.window, _patch(axis, len(coarse.digits))), filled=None)


def without(field: Field, dims: Collection[int]) -> Field:
    return keeping(field, (_outside(axis, dims) for axis in field.axes))


def settled(field: Field) -> Field:
    """Once it is plain that the field's statistics are not those of a norm."""
    if not field.pooled:
        return field
    return field._replace(mixed=field.mixed | (field.pooled - origins(field.axes)), pooled=frozenset())


def _digits_in(field: Field, dim: int) -> list[Digit]:
    return [digit for axis in field.axes for digit in axis.digits if digit.dim == dim]


def is_map(axes: Sequence[Axis], shape: Shape) -> bool:
    """Whether these axes are apart from the channels: as a grid, in windows, or as tokens with a few others."""
    digits = [digit for axis in axes for digit in axis.digits]
    for dim in {digit.dim for digit in digits} - {0}:  # the batch may share the first
        if shape[dim] >= 2 * math.prod(digit.extent for digit in digits if digit.dim == dim):
            return False
    return True


# Moving dimensions


def renumbered(field: Field, order: Sequence[int | None]) -> Field:
    """`order` gives the old dimension behind each new one."""
    places = {old: new for new, old in enumerate(order)}
    field = without(field, {digit.dim for axis in field.axes for digit in axis.digits} - places.keys())
    digits = (tuple(Digit(places[dim], inner, extent) for dim, inner, extent in axis.digits) for axis in field.axes)
    return field._replace(axes=tuple(axis._replace(digits=next(digits)) for axis in field.axes))


def with_new_dim(field: Field, dim: int, result: Shape) -> Field:
    return restored(renumbered(field, [*range(dim), None, *range(dim, len(result) - 1)]), dim, result[dim])


def broadcast(field: Field, shape: Shape, result: Shape) -> Field:
    """Keeps the axes whose dimensions are as they were, counting from the last."""
    if shape == result:
        return field
    sizes = enumerate(result, len(shape) - len(result))
    return renumbered(field, [dim if dim >= 0 and shape[dim] == size else None for dim, size in sizes])


def reshaped(field: Field, shape: Shape, result: Shape) -> Field:
    # An axis of one position has no place to follow, and nothing along it is mixed when it goes.
    field = field._replace(axes=tuple(axis for axis in field.axes if axis.extent > 1))
    return keeping(field, (_reshaped_axis(axis, shape, result) for axis in field.axes))


def _reshaped_axis(axis: Axis, shape: Shape, result: Shape) -> Axis | None:
    digits: list[Digit] = []
    for dim, inner, extent in axis.digits:
        for digit in _located(inner * math.prod(shape[dim + 1 :]), extent, result):
            if digits and digits[-1].dim == digit.dim and digits[-1].inner == digit.inner * digit.extent:
                digit = digit._replace(extent=digits.pop().extent * digit.extent)
            digits.append(digit)
    placed = axis._replace(digits=tuple(digits))
    return placed if placed.extent == axis.extent else None


def _located(step: int, extent: int, shape: Shape) -> list[Digit]:
    """Where positions `step` elements apart in row-major order lie in `shape`; nothing if they straddle it."""
    digits: list[Digit] = []
    dim_step = 1
    for dim in reversed(range(len(shape))):
        span = dim_step * shape[dim]
        if extent > 1 and step < span:
            part = min(extent, span // step)
            if step % dim_step or (extent > part and (span % step or extent % part)):
                return []
            digits.insert(0, Digit(dim, step // dim_step, part))
            step, extent = step * part, extent // part
        dim_step = span
    return digits


# Moving positions along one dimension, from `before` of them to `after`


def _owner(field: Field, dim: int, size: int) -> Axis | None:
    """The axis that has this dimension to itself."""
    digits = _digits_in(field, dim)
    if len(digits) != 1 or digits[0].inner * digits[0].extent != size:
        return None
    axis = next(axis for axis in field.axes if digits[0] in axis.digits)
    if digits[0].inner == 1:
        return axis
    return _spread(axis) if digits[0] == axis.digits[-1] else None


def _spread(axis: Axis) -> Axis:
    """Takes whatever lies between neighbouring positions for finer positions, as a pixel shuffle does."""
    dim, inner, extent = axis.digits[-1]
    digits = (*axis.digits[:-1], Digit(dim, 1, inner * extent))
    return axis._replace(digits=digits, window=windows.repeated(axis.window, inner), filled=None)


def _replaced(field: Field, axis: Axis) -> Field:
    return field._replace(axes=tuple(axis if other.origin == axis.origin else other for other in field.axes))


def _moved_axis(axis: Axis, dim: int, after: int, move: Callable[[Window], Window]) -> Axis | None:
    index = [digit.dim for digit in axis.digits].index(dim)
    coarser, finer = axis.digits[:index], axis.digits[index + 1 :]
    window = windows.in_phases(axis.window, math.prod(digit.extent for digit in finer), move)
    if not after or (coarser and window.stride * after != axis.window.stride * axis.digits[index].extent):
        return None  # the patches that it was split into no longer tile the axis
    own = () if after == 1 and (coarser or finer) else (Digit(dim, 1, after),)
    return Axis(axis.origin, (*coarser, *own, *finer), window, axis.is_spatial)


def moved(field: Field, dim: int, before: int, after: int, move: Callable[[Window], Window]) -> Field:
    """After an operator that changes the window along `dim` as `move` does."""
    owner = _owner(field, dim, before)
    if owner and (axis := _moved_axis(owner, dim, after, move)):
        return _replaced(field, axis)
    if not _digits_in(field, dim) or (before == after and move(Window()) == Window()):
        return field
    return mixed(field, dim, before, after)


def slid(field: Field, dim: int, before: int, after: int, move: Callable[[Window], Window]) -> Field:
    """The same for an operator with a window of its own, which makes the axis a spatial one."""
    if owner := _owner(field, dim, before):
        field = _replaced(field, owner._replace(is_spatial=True))
    return moved(field, dim, before, after, move)


def sliced(field: Field, dim: int, before: int, after: int, start: int, step: int = 1) -> Field:
    """The field of `x[start::step]`, cut or padded to `after` positions. `start` is negative for padding in front."""
    if (start, step, after) == (0, 1, before) or not (digits := _digits_in(field, dim)):
        return field
    owner = _owner(field, dim, before)
    if owner is None:  # tokens or channels may come and go, as long as the axes stay whole
        block = max(digit.inner * digit.extent for digit in digits)
        axes = (axis._replace(lead=(axis.lead - start) % block) if axis.lies_in({dim}) else axis for axis in field.axes)
        return keeping(field, (it if step == 1 and it.lead + block <= after else _outside(it, {dim}) for it in axes))
    if after == 1 and owner.digits[0].dim != dim:
        step = before  # one position of each patch
    cut = _moved_axis(owner, dim, after, lambda window: windows.shifted(window, start, step))
    if cut and len(owner.digits) == 1:
        was = owner.filled or range(before)
        first, last = sorted(Fraction(end - start, step) for end in (was[0], was[-1]))
        filled = range(max(math.ceil(first), 0), min(math.floor(last) + 1, after))
        if not filled and after >= BORDER * before:
            return without(field, {dim})  # it holds only padding, or a piece that was taken for a border
        cut = cut._replace(filled=filled if 0 < len(filled) < after else None, is_step=after == 1)
    if cut is None and (cut := _outside(owner, {dim})) and len(cut.window.spans) > 1:
        cut = None  # these patches drift across the pixels, as when relative positions are skewed into place
    return keeping(field, (cut if axis.origin == owner.origin else axis for axis in field.axes))


def rolled(field: Field, dim: int, size: int, shift: int) -> Field:
    """A roll is a shift the short way round. The positions that wrap around are ignored."""
    shift = round(math.remainder(shift, size)) if size else 0
    return moved(field, dim, size, size, lambda window: windows.shifted(window, -shift))


def selected(field: Field, dim: int, size: int, index: int) -> Field:
    """The field of `x[index]`, before the dimension goes."""
    if all(len(axis.digits) == 1 for axis in field.axes if axis.lies_in({dim})):
        return _set_aside(field, dim, size)
    return sliced(field, dim, size, 1, index)


def _set_aside(field: Field, dim: int, size: int) -> Field:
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


def mixed(field: Field, dim: int, before: int, after: int) -> Field:
    """After an operator by which any position along `dim` may read any other. It widens windows only within patches."""

    def within_patches(axis: Axis) -> Axis:
        if not axis.lies_in({dim}) or (coarse := _outside(axis, {dim})) is None:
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
    owner = _owner(field, dim, before)
    if owner and len(owner.digits) == 1 and after > 1:
        window = windows.restrided(owner.window, Fraction(before, after))
        return _replaced(field, Axis(owner.origin, (Digit(dim, 1, after),), window, owner.is_spatial))
    return without(_set_aside(field, dim, before), {dim})


def under_mask(field: Field, dim: int, mask: Mask) -> Field:
    """After each position along `dim` has read those that the mask allows it."""

    def within_reach(axis: Axis) -> Axis | None:
        (own, inner, extent), *finer = axis.digits
        if own != dim or finer or axis.lead or mask.size % (inner * extent):
            return _outside(axis, {dim})
        band = windows.band_of(mask.allowed, (mask.size // inner // extent, extent, inner))
        return axis._replace(window=windows.banded(axis.window, band), filled=None) if band else None

    return keeping(field, map(within_reach, field.axes))


def patched(field: Field, dims: Collection[int]) -> Field:
    """Where `dims` hold the pixels of each patch and are about to be combined, the patch becomes a window."""
    axes = []
    for axis in field.axes:
        coarse = _outside(axis, dims)
        is_patch = coarse and coarse != axis and all(it.dim in dims for it in axis.digits[len(coarse.digits) :])
        axes.append(coarse._replace(is_spatial=True) if coarse and is_patch else axis)
    return field._replace(axes=tuple(axes))


def reduced(field: Field, dims: Collection[int]) -> Field:
    """After a sum, a mean or the like over `dims`, before they go."""
    touched = origins(axis for axis in field.axes if axis.lies_in(dims) and axis.extent > 1)
    axes = tuple(axis for axis in patched(field, dims).axes if not axis.lies_in(dims))
    return field._replace(axes=axes, pooled=field.pooled | touched, is_inverse=field.is_inverse and not touched)


# Merging


def merged(fields: Sequence[Field]) -> Field:
    """The field of a tensor whose positions each read the same position of these."""
    if len(fields) == 1:
        return fields[0]
    whole = frozenset[Origin]().union(*(origins(field.axes) - field.pooled for field in fields))
    mixing: set[Origin] = set()
    by_origin: dict[Origin, list[Axis]] = {}
    # Maps go before statistics, so that a map decides where each axis lies.
    for field in sorted(fields, key=lambda field: len(field.pooled)):
        mixing |= field.mixed | (origins(field.aside) & whole)
        if not field.is_inverse:
            mixing |= (field.pooled & whole) - origins(field.axes)
        for axis in field.axes:
            others = by_origin.setdefault(axis.origin, [])
            if not (field.is_inverse and axis.origin in field.pooled and others and others[0].digits != axis.digits):
                others.append(axis)
    axes = []
    for origin, parts in by_origin.items():
        axis, *others = sorted(parts, key=lambda part: -len(part.filled or range(part.extent)))
        for other in others:
            if both := _joined(axis, other):
                axis = both
            else:
                mixing.add(origin)
                axis = max(axis, other, key=lambda part: (part.extent, part.is_spatial, part.window.size))
                axis = axis._replace(filled=None)
        axes.append(axis)
    pooled = frozenset[Origin]().union(*(field.pooled for field in fields)) - whole
    holder = next((field for field in fields if field.aside and origins(field.aside).isdisjoint(by_origin)), Field())
    return Field(
        axes=tuple(axes),
        is_global=any(field.is_global for field in fields),
        mixed=frozenset(mixing),
        pooled=pooled,
        is_inverse=bool(pooled) and all(field.is_inverse for field in fields if field.pooled),
        aside=holder.aside,
        aside_size=holder.aside_size,
    )


def _joined(main: Axis, other: Axis) -> Axis | None:
    """One axis from two operands, of which `main` fills more positions. None if they do not line up."""
    if main == other:
        return main
    if main.digits != other.digits:  # within the patches that they share, any position may meet any other
        shared = len(list(itertools.takewhile(bool, map(operator.eq, main.digits, other.digits))))
        coarse = _coarsened(other, shared)
        main, other = (main, _over_patches(main, coarse)) if coarse else (_spread(main), _spread(other))
    if (main.digits, main.lead) != (other.digits, other.lead):
        return None
    most, rest = main.filled or range(main.extent), other.filled or range(other.extent)
    is_beside = most.stop <= rest.start or rest.stop <= most.start or len(rest) < BORDER * len(most)
    # Pieces of other strides that lie side by side make no window, which would take a look at each position to find.
    is_hopeless = is_beside and main.window.stride != other.window.stride
    window = None if is_hopeless else windows.joined(main.window, other.window, main.extent)
    is_wider = window is None or window.size > max(main.window.size, other.window.size)
    if is_wider and main.is_step:
        return None  # a recurrence
    if is_wider and is_beside:
        # No position sees both. The smaller piece is a border, as when a roll is spelled with slices.
        return main if len(rest) < len(most) and other.window.size <= main.window.size else None
    if window is None:
        return None
    filled = range(min(most.start, rest.start), max(most.stop, rest.stop))
    is_spatial = main.is_spatial or other.is_spatial
    return main._replace(window=window, is_spatial=is_spatial, filled=filled if len(filled) < main.extent else None)


def concatenated(pieces: Sequence[tuple[Field, int]], dim: int) -> Field:
    """Each piece is a field, and its size along `dim`."""
    total, start, placed = sum(size for _, size in pieces), 0, []
    for field, size in pieces:
        placed.append(sliced(field, dim, size, total, -start))
        start += size
    result = merged(list(dict.fromkeys(placed)))
    layouts = {(axis.origin, axis.digits) for field in placed for axis in field.axes if axis.lies_in({dim})}
    if len(layouts) > len(dict(layouts)):
        return without(result, {dim})  # flattened maps of several sizes are no longer one map
    return restored(result, dim, total)


def overwritten(field: Field, new: Field, dim: int) -> Field:
    """What is left of `field` when `new` replaces the positions along `dim` that it fills."""
    for axis in field.axes:
        for other in new.axes:
            if other.filled and (axis.origin, axis.digits) == (other.origin, other.digits) and axis.lies_in({dim}):
                was, cut = axis.filled or range(axis.extent), other.filled
                sides = range(was.start, min(was.stop, cut.start)), range(max(was.start, cut.stop), was.stop)
                if left := max(sides, key=len):
                    return _replaced(field, axis._replace(filled=left))
                return field._replace(axes=tuple(kept for kept in field.axes if kept is not axis))
    return field
