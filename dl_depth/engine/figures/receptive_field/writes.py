"""The field of a tensor after a write into part of it, as in `out[:, 1:] = x`.

A trace has only the part's shape, strides and offset. So the whole's memory is taken as a grid, and the part as a box
in that grid. Each dimension of the grid is known by its stride.
"""

import itertools
import math

from dl_depth.engine.figures.receptive_field import axes
from dl_depth.engine.figures.receptive_field.axes import Field
from dl_depth.engine.graph.trace import Value


def field_after_write(old: Field, new: Field, whole: Value, part: Value, offset: int) -> Field:
    """Returns the field of `whole` once `part`, which starts `offset` elements in, holds data with the field `new`."""
    whole_dims = _dims_by_stride(whole, Field())
    part_dims = _dims_by_stride(part, new)
    grid = _common_grid(whole, whole_dims, part, part_dims)
    if grid is None:
        return axes.merged([old, axes.lost(new)])
    box = {stride: part.shape[part_dims[stride]] if stride in part_dims else 1 for stride in grid}

    # Pad the box out to the grid, and then give the grid the whole's shape.
    new = axes.renumbered(new, [part_dims.get(stride) for stride in grid])
    for dim, (stride, size) in enumerate(grid.items()):
        if stride in part_dims:
            start = offset // stride % size
            new = axes.sliced(new, dim, box[stride], size, -start)
        else:
            new = axes.restored(new, dim, size)
    order = [whole_dims[stride] for stride in sorted(whole_dims, reverse=True)]
    new = axes.reshaped(new, tuple(grid.values()), tuple(whole.shape[dim] for dim in order))
    new = axes.renumbered(new, [order.index(dim) if dim in order else None for dim in range(len(whole.shape))])

    # The old contents are gone if the part spans every other dimension, but for narrow borders.
    cut = [stride for stride in grid if box[stride] < grid[stride]]
    wide = (stride for stride in cut if len(cut) == 1 or 1 - box[stride] / grid[stride] < axes.BORDER)
    dims = [whole_dims[stride] for stride in wide if stride in part_dims and stride in whole_dims]
    if len(dims) == len(cut) and all(any(axis.lies_in({dim}) for axis in new.axes) for dim in dims):
        for dim in dims:
            old = axes.overwritten(old, new, dim)
    return axes.merged([old, new])


def _dims_by_stride(value: Value, field: Field) -> dict[int, int]:
    """Returns by its stride each dimension that has several positions, or the one position of a slice of an axis."""
    strides = value.strides or [math.prod(value.shape[dim + 1 :]) for dim in range(len(value.shape))]
    with_axes = [digit.dim for axis in field.axes for digit in axis.digits]
    with_several = [dim for dim, size in enumerate(value.shape) if size > 1]
    return {strides[dim]: dim for dim in with_axes + with_several}


def _common_grid(
    whole: Value, whole_dims: dict[int, int], part: Value, part_dims: dict[int, int]
) -> dict[int, int] | None:
    """Returns the size of each dimension of the grid, by its stride from the largest, or None if no grid fits both."""
    strides = {math.prod(whole.shape), *part_dims, 1}
    for stride in whole_dims:
        is_spanned_by_part = any(step < stride < step * part.shape[dim] for step, dim in part_dims.items())
        if not is_spanned_by_part:
            strides.add(stride)
    if 0 in strides:
        return None
    grid = {}
    for outer, inner in itertools.pairwise(sorted(strides, reverse=True)):
        if outer % inner:
            return None
        grid[inner] = outer // inner
    return grid
