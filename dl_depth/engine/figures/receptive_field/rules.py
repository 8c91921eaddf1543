"""What each kind of operator does to the fields of its operands."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dl_depth.engine.figures.receptive_field import axes, windows
from dl_depth.engine.figures.receptive_field.axes import Field
from dl_depth.engine.graph import settings as ops
from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.graph.trace import REARRANGING, Kind, Mask, Node, Value

# A norm subtracts its statistics or divides by them, where squeeze-and-excite makes a gate of them. These are the
# operand that each such operator negates or inverts, and the other functions that a norm's statistics go through.
_INVERTED_OPERAND = {"sub": 1, "div": 1, "rsub": 0, "neg": 0, "reciprocal": 0, "rsqrt": 0, "pow": 0}
_NORM_ACTIVATIONS = {*_INVERTED_OPERAND, "sqrt", "abs", "clamp", "clamp_min", "maximum"}

Slider = ops.Convolution | ops.Sliding | ops.Adaptive | ops.Resize | ops.Unshuffle


class Operand(NamedTuple):
    field: Field | None  # None unless an input reaches it
    shape: Shape


def fields_after(node: Node, operands: Sequence[Operand], results: Sequence[Shape], mask: Mask | None) -> list[Field]:
    """The field of each result, for a node with at least one operand that an input reaches."""
    (first, shape), settings = operands[0], node.settings
    if first and isinstance(settings, ops.Split):
        sizes = [result[settings.axis] for result in results]
        starts = zip(sizes, itertools.accumulate(sizes, initial=0), strict=False)
        return [axes.sliced(first, settings.axis, shape[settings.axis], size, start) for size, start in starts]
    if first and isinstance(settings, ops.Select):
        dim, others = settings.axis, _dims_except(shape, {settings.axis})
        indices = range(settings.start, settings.start + len(results))
        return [axes.renumbered(axes.selected(first, dim, shape[dim], index), others) for index in indices]
    return [_field_after(node, operands, result, mask) for result in results]


def _field_after(node: Node, operands: Sequence[Operand], result: Shape, mask: Mask | None) -> Field:
    kind, settings = node.kind, node.settings
    reached = [(field, shape) for field, shape in operands if field and math.prod(shape)]
    if not reached:
        return Field()
    if kind is Kind.UNKNOWN or (kind is Kind.PRODUCT and settings is None):
        return _opaque(reached, result)
    if kind is Kind.ATTENTION or (kind is Kind.PRODUCT and [len(shape) > 1 for _, shape in reached] == [True, True]):
        return _attended(kind, operands, result, mask)
    if kind is Kind.PRODUCT:
        return axes.merged(list(_products(operands, result)))
    if isinstance(settings, ops.Join):
        return _joined(settings, operands, result)
    if settings is None or isinstance(settings, ops.Equals | ops.GroupNorm):
        if kind in REARRANGING and math.prod(reached[0][1]) == math.prod(result) and reached[0][1] != result:
            return axes.reshaped(*reached[0], result)
        return axes.merged(list(_elementwise(node, operands, result)))

    (first, shape), *others = operands
    fields = [_moved(first, shape, result, node)] if first else []
    for field, size in others:
        if field and isinstance(settings, ops.Mix) and size == result[-len(size) :]:
            fields.append(_moved(axes.broadcast(field, size, result), result, result, node))
        elif field:  # a computed kernel, offsets or a sampling grid
            fields.append(axes.keeping(axes.settled(field), ())._replace(aside=()))
    is_global = kind is Kind.RECURRENT or (isinstance(settings, ops.Mix) and settings.is_fourier)
    return axes.merged([*fields, Field(is_global=True)] if is_global else fields)


def _dims_except(shape: Shape, dims: set[int]) -> list[int]:
    return [dim for dim in range(len(shape)) if dim not in dims]


def _elementwise(node: Node, operands: Sequence[Operand], result: Shape) -> Iterator[Field]:
    for position, (field, shape) in enumerate(operands):
        if field is None:
            continue
        if node.kind is Kind.ACTIVATION and node.op not in _NORM_ACTIVATIONS:
            field = axes.settled(field)
        elif field.pooled and _INVERTED_OPERAND.get(node.op) == position:
            field = field._replace(is_inverse=True)
        yield axes.broadcast(field, shape, result)


def _opaque(reached: Sequence[tuple[Field, Shape]], result: Shape) -> Field:
    """Of an unknown operator we assume only that the dimensions stay in their order, if they stay as many."""
    fields = (_mixed(field, shape, result, range(len(shape))) for field, shape in reached)
    return axes.merged([*fields, Field(is_global=True)])


def _attended(kind: Kind, operands: Sequence[Operand], result: Shape, mask: Mask | None) -> Field:
    """A query sees all the keys in its window, or that a mask leaves it. If that is all, it only has global context."""
    (left, shape), *others = ((axes.settled(field or Field()), shape) for field, shape in operands)
    queries = axes.broadcast(axes.without(left, {len(shape) - 1}), (*shape[:-1], 1), result)
    rows = axes.origins(axis for axis in queries.axes if axis.lies_in({len(result) - 2}))
    keys = []
    for field, size in others:
        tokens, channels = len(size) - 2, len(size) - 1
        if kind is Kind.PRODUCT and any(axis.origin in rows and axis.lies_in({channels}) for axis in field.axes):
            field = axes.renumbered(field, [*range(tokens), channels, tokens])  # keys come transposed
            field, size = axes.without(field, {channels}), (*size[:-2], size[-1], size[-2])
        elif kind is Kind.ATTENTION:  # in a product, these may be the positions of attention over channels
            field = axes.without(field, {channels})
        if mask and mask.size == size[tokens] == result[-2]:
            field = axes.under_mask(field, tokens, mask)
        else:
            field = axes.without(field, {tokens})
        keys.append(axes.broadcast(field, size, result))
    shared = axes.origins(axis for axis in keys[0].axes if axis.is_spatial or axis.origin not in keys[0].mixed)
    return axes.merged([queries, *keys, Field(is_global=shared.isdisjoint(axes.origins(queries.axes)))])


def summed_dim(position: int, shape: Shape) -> int:
    """The dimension of a factor that a matrix product sums over."""
    return len(shape) - 2 if position and len(shape) > 1 else len(shape) - 1


def _products(operands: Sequence[Operand], result: Shape) -> Iterator[Field]:
    """Each factor of a product with a weight or a fixed matrix."""
    for position, (field, shape) in enumerate(operands):
        if field is None:
            continue
        dim = summed_dim(position if len(operands) == 2 else 0, shape)
        field = axes.patched(axes.settled(field), {dim})
        if len(result) < len(shape):
            yield axes.renumbered(field, _dims_except(shape, {dim}))
        elif shape:
            after = result[dim - len(shape)]
            field = axes.mixed(field, dim, shape[dim], after)
            yield axes.broadcast(field, (*shape[:dim], after, *shape[dim + 1 :]), result)
        else:
            yield field


def _joined(join: ops.Join, operands: Sequence[Operand], result: Shape) -> Field:
    dim = join.axis
    if join.is_new_axis:
        distinct = {id(field): field for field, _ in operands if field}
        return axes.with_new_dim(axes.merged(list(distinct.values())), dim, result)
    pieces = [(field or Field(), shape) for field, shape in operands if math.prod(shape)]
    if any((*shape[:dim], result[dim], *shape[dim + 1 :]) != result for _, shape in pieces):
        return _opaque(pieces, result)  # a block-diagonal matrix, or operands that do not fit
    return axes.concatenated([(field, shape[dim]) for field, shape in pieces], dim)


def _moved(field: Field, shape: Shape, result: Shape, node: Node) -> Field:
    """After an operator whose settings say what it does with the dimensions of this operand."""
    match node.settings:
        case ops.Permute(order):
            return axes.renumbered(field, order)
        case ops.NewAxis(dim):
            return axes.with_new_dim(field, dim, result)
        case ops.Slice(dim, start, step):
            return axes.sliced(field, dim, shape[dim], result[dim], start, step)
        case ops.Pad(amounts, _):
            for dim, amount in enumerate(amounts, len(shape) - len(amounts)):
                field = axes.sliced(field, dim, shape[dim], result[dim], -amount)
            return field
        case ops.Roll(dims, shifts):
            for dim, shift in zip(dims, shifts, strict=False):
                field = axes.rolled(field, dim, shape[dim], shift)
            return field
        case ops.Flip(dims, order):
            for dim in dims:
                field = axes.sliced(field, dim, shape[dim], shape[dim], shape[dim] - 1, -1)
            return axes.renumbered(field, order)
        case ops.Repeat(dim, times) if times:
            return axes.moved(field, dim, shape[dim], result[dim], functools.partial(windows.repeated, times=times))
        case ops.Unfold(dim, size, step) if shape:
            move = functools.partial(windows.sliding, kernel=size, stride=step)
            return axes.slid(field, dim, shape[dim], result[dim], move)
        case ops.Reduce(dims):
            field = axes.reduced(field, dims)
            return field if len(shape) == len(result) else axes.renumbered(field, _dims_except(shape, set(dims)))
        case ops.Mix(dims, _) if node.kind is Kind.REDUCE:
            return axes.settled(_moved(field, shape, result, node._replace(settings=ops.Reduce(dims))))
        case ops.Mix(dims, _) if node.kind is not Kind.RECURRENT or shape[:-1] == result[:-1]:
            return _mixed(field, shape, result, dims)
        case ops.Fold(sliding):
            grid = (*shape[:-1], *map(ops.window_count, result[-len(sliding.stride) :], *sliding))
            return _slid(axes.reshaped(field, shape, grid), grid, result, sliding, node.kind, is_transposed=True)
        case ops.Sliding() as sliding if len(result) < len(shape):  # `unfold` flattens its grid of windows
            grid = (*result[:-1], *map(ops.window_count, shape[-len(sliding.stride) :], *sliding))
            return axes.reshaped(_slid(field, shape, grid, sliding, node.kind, False), grid, result)
        case settings if isinstance(settings, Slider) and len(shape) == len(result):
            is_transposed = isinstance(settings, ops.Convolution) and settings.transposed
            return _slid(field, shape, result, settings, node.kind, is_transposed)
    return axes.keeping(field, ())


def _mixed(field: Field, shape: Shape, result: Shape, dims: Sequence[int]) -> Field:
    field = axes.settled(field)
    is_new_batch = shape[:1] != result[:1] and shape[1:] != result[1:]  # as when regions are cut out of a map
    if len(shape) != len(result) or is_new_batch:
        return axes.keeping(field, ())
    for dim, (before, after) in enumerate(zip(shape, result, strict=True)):
        if dim in dims or before != after:
            field = axes.mixed(field, dim, before, after)
    return field


def slid_dims(settings: Slider, shape: Shape) -> range:
    if isinstance(settings, ops.Resize | ops.Unshuffle):
        count = settings.rank
    else:
        count = len(settings.output_size if isinstance(settings, ops.Adaptive) else settings.kernel_size)
    return range(len(shape) - count, len(shape))


def _slid(field: Field, shape: Shape, result: Shape, settings: Slider, kind: Kind, is_transposed: bool) -> Field:
    dims = slid_dims(settings, shape)
    if isinstance(settings, ops.Convolution):
        field = axes.settled(field)
    if (channels := dims.start - 1) >= 0:
        is_mixing = isinstance(settings, ops.Convolution) and settings.groups < settings.in_channels
        if is_mixing or shape[channels] != result[channels]:
            field = _across_channels(field, channels, shape[channels], result[channels])
    if kind is Kind.POOL:
        is_whole = isinstance(settings, ops.Adaptive) or all(result[dim] == 1 for dim in dims)
        field = axes.reduced(field, {dim for dim in dims if is_whole and result[dim] == 1 < shape[dim]})
    for index, dim in enumerate(dims):
        before, after = shape[dim], result[dim]
        if isinstance(settings, ops.Resize):
            move = functools.partial(windows.resized, before=before, after=after, how=settings)
        elif isinstance(settings, ops.Adaptive | ops.Unshuffle):
            move = functools.partial(windows.adaptive, before=before, after=after)
        else:
            slide = windows.transposed if is_transposed else windows.sliding
            steps = {name: getattr(settings, name)[index] for name in ("stride", "padding", "dilation")}
            move = functools.partial(slide, kernel=settings.kernel_size[index], **steps)
        field = axes.slid(field, dim, before, after, move)
    return field


def _across_channels(field: Field, dim: int, before: int, after: int) -> Field:
    """The input's own channels end at the first convolution. A spatial axis in their place is mixed."""
    field = axes.patched(field, {dim})
    field = field._replace(axes=tuple(axis for axis in field.axes if axis.is_spatial or not axis.lies_in({dim})))
    return axes.mixed(field, dim, before, after)


def _steps(value: Value, field: Field) -> dict[int, int]:
    """Maps the stride of each dimension that has several positions, or the one of a slice, to that dimension."""
    strides = value.strides or [math.prod(value.shape[dim + 1 :]) for dim in range(len(value.shape))]
    single = [digit.dim for axis in field.axes for digit in axis.digits]
    return {strides[dim]: dim for dim in (*single, *(dim for dim, size in enumerate(value.shape) if size > 1))}


def field_after_write(old: Field, new: Field, whole: Value, part: Value, offset: int) -> Field:
    """As in `out[:, 1:] = x`. The whole's memory is taken as a grid, and the part as a box in it from `offset` on."""
    in_whole, in_part = _steps(whole, Field()), _steps(part, new)
    apart = (step for step in in_whole if not any(own < step < own * part.shape[dim] for own, dim in in_part.items()))
    edges = sorted({math.prod(whole.shape), *in_part, *apart, 1}, reverse=True)
    if 0 in edges or any(outer % inner for outer, inner in itertools.pairwise(edges)):
        return axes.merged([old, axes.keeping(new, ())])
    grid = {inner: outer // inner for outer, inner in itertools.pairwise(edges)}
    box = {step: part.shape[in_part[step]] if step in in_part else 1 for step in grid}
    new = axes.renumbered(new, [in_part.get(step) for step in grid])
    for dim, (step, size) in enumerate(grid.items()):
        start = offset // step % size
        new = axes.sliced(new, dim, box[step], size, -start) if step in in_part else axes.restored(new, dim, size)
    order = [in_whole[step] for step in sorted(in_whole, reverse=True)]
    new = axes.reshaped(new, tuple(grid.values()), tuple(whole.shape[dim] for dim in order))
    new = axes.renumbered(new, [order.index(dim) if dim in order else None for dim in range(len(whole.shape))])
    # The old contents are gone if the part spans every other dimension, but for narrow borders.
    cut = [step for step in grid if box[step] < grid[step]]
    wide = (step for step in cut if len(cut) == 1 or 1 - box[step] / grid[step] < axes.BORDER)
    dims = [in_whole[step] for step in wide if step in in_part and step in in_whole]
    if len(dims) == len(cut) and all(any(axis.lies_in({dim}) for axis in new.axes) for dim in dims):
        old = functools.reduce(lambda field, dim: axes.overwritten(field, new, dim), dims, old)
    return axes.merged([old, new])
