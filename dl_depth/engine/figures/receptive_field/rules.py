"""What each kind of operator does to the fields of its operands."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from dl_depth.engine.figures.receptive_field import axes, windows
from dl_depth.engine.figures.receptive_field.axes import Field, Move
from dl_depth.engine.graph import settings as ops
from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.graph.trace import REARRANGING, Kind, Mask, Node

# A norm subtracts its statistics or divides by them, where squeeze-and-excite makes a gate of them. These are the
# operand that each such operator negates or inverts, and the other functions that a norm's statistics go through.
_INVERTED_OPERAND = {"sub": 1, "div": 1, "rsub": 0, "neg": 0, "reciprocal": 0, "rsqrt": 0, "pow": 0}
_NORM_ACTIVATIONS = {*_INVERTED_OPERAND, "sqrt", "abs", "clamp", "clamp_min", "maximum"}

# The settings of operators that slide a window over the last dimensions.
Slider = ops.Convolution | ops.Sliding | ops.Adaptive | ops.Resize | ops.Unshuffle


class OperandField(NamedTuple):
    """What the rules know of one operand."""

    field: Field | None  # None unless an input reaches it
    shape: Shape


def fields_after(
    node: Node, operands: Sequence[OperandField], results: Sequence[Shape], mask: Mask | None
) -> list[Field]:
    """Returns the field of each result, for a node with at least one operand that an input reaches."""
    field, shape = operands[0]
    settings = node.settings
    if field and isinstance(settings, ops.Split):
        sizes = [result[settings.axis] for result in results]
        pieces = zip(sizes, itertools.accumulate(sizes, initial=0), strict=False)
        return [axes.sliced(field, settings.axis, shape[settings.axis], size, start) for size, start in pieces]
    if field and isinstance(settings, ops.Select):
        dim = settings.axis
        other_dims = _dims_except(shape, {dim})
        indices = range(settings.start, settings.start + len(results))
        return [axes.renumbered(axes.selected(field, dim, shape[dim], index), other_dims) for index in indices]
    return [_field_after(node, operands, result, mask) for result in results]


def _field_after(node: Node, operands: Sequence[OperandField], result: Shape, mask: Mask | None) -> Field:
    """Returns the field of one result, by the rule for the node's kind."""
    kind = node.kind
    settings = node.settings
    reached = [(field, shape) for field, shape in operands if field and math.prod(shape)]
    if not reached:
        return Field()
    if kind is Kind.UNKNOWN or (kind is Kind.PRODUCT and settings is None):
        return _after_unknown(reached, result)
    if kind is Kind.ATTENTION:
        return _after_attention(kind, operands, result, mask)
    if kind is Kind.PRODUCT:
        if len(reached) == 2 and all(len(shape) > 1 for _, shape in reached):  # two matrices of data
            return _after_attention(kind, operands, result, mask)
        return axes.merged(list(_fields_of_factors(operands, result)))
    if isinstance(settings, ops.Join):
        return _after_join(settings, operands, result)
    if settings is None or isinstance(settings, ops.Equals | ops.GroupNorm):
        field, shape = reached[0]
        if kind in REARRANGING and math.prod(shape) == math.prod(result) and shape != result:
            return axes.reshaped(field, shape, result)
        return axes.merged(list(_fields_of_elementwise_operands(node, operands, result)))
    return _after_settings(node, operands, result)


def _dims_except(shape: Shape, dims: set[int]) -> list[int]:
    return [dim for dim in range(len(shape)) if dim not in dims]


def _fields_of_elementwise_operands(node: Node, operands: Sequence[OperandField], result: Shape) -> Iterator[Field]:
    """Yields each operand's field, broadcast to the result, and notes whether a statistic is used as a norm's is."""
    for position, (field, shape) in enumerate(operands):
        if field is None:
            continue
        if node.kind is Kind.ACTIVATION and node.op not in _NORM_ACTIVATIONS:
            field = axes.settled(field)
        elif field.pooled and _INVERTED_OPERAND.get(node.op) == position:
            field = field._replace(is_inverse=True)
        yield axes.broadcast(field, shape, result)


def _after_unknown(reached: Sequence[tuple[Field, Shape]], result: Shape) -> Field:
    """Returns the field after an unknown operator, which has global context.

    We assume only that the dimensions stay in their order, if they stay as many.
    """
    fields = (_mixed_along(field, shape, result, range(len(shape)), _likely_step) for field, shape in reached)
    return axes.merged([*fields, Field(is_global=True)])


def _likely_step(before: int, after: int) -> Fraction:
    """Returns how far an unknown operator spreads positions. Near a whole factor, the rest is a crop or a pad.

    >>> [str(_likely_step(32, after)) for after in (30, 15, 65, 48)]
    ['1', '2', '1/2', '2/3']
    """
    step = Fraction(before, after)
    whole = Fraction(round(step)) if step >= 1 else Fraction(1, round(1 / step))
    return whole if abs(step / whole - 1) < axes.BORDER else step


def _after_attention(kind: Kind, operands: Sequence[OperandField], result: Shape, mask: Mask | None) -> Field:
    """Returns the field after attention, or after a product of two activations, whose first is taken for the queries.

    A query sees all the keys in its window, or that a mask leaves it. If that is all, it only has global context.
    """
    (query_field, query_shape), *others = [(axes.settled(field or Field()), shape) for field, shape in operands]
    queries = axes.broadcast(axes.without(query_field, {len(query_shape) - 1}), (*query_shape[:-1], 1), result)
    along_rows = axes.origins(axis for axis in queries.axes if axis.lies_in({len(result) - 2}))
    attended = []  # the keys, and then any values
    for field, shape in others:
        tokens = len(shape) - 2
        channels = len(shape) - 1
        if kind is Kind.ATTENTION:  # in a product, these may be the positions of attention over channels
            field = axes.without(field, {channels})
        elif any(axis.origin in along_rows and axis.lies_in({channels}) for axis in field.axes):
            field = axes.renumbered(field, [*range(tokens), channels, tokens])  # keys come transposed
            field = axes.without(field, {channels})
            shape = (*shape[:-2], shape[-1], shape[-2])
        elif not along_rows and _has_keys_in_rows(field, shape):
            field = axes.renumbered(field, [*range(tokens), channels, tokens])
        if mask and mask.size == shape[tokens] == result[-2]:
            field = axes.under_mask(field, tokens, mask)
        else:
            field = axes.without(field, {tokens})
        attended.append(axes.broadcast(field, shape, result))
    keys = attended[0]
    windowed = axes.origins(axis for axis in keys.axes if axis.is_spatial or axis.origin not in keys.mixed)
    return axes.merged([queries, *attended, Field(is_global=windowed.isdisjoint(axes.origins(queries.axes)))])


def _has_keys_in_rows(field: Field, shape: Shape) -> bool:
    """Returns whether a second factor is the scores of `values @ (keys.T @ queries)`, whose columns are the queries.

    They were followed along their rows, since a first factor is taken for the queries. Both are the same positions.
    """
    in_rows = axes.origins(axis for axis in field.axes if axis.is_spatial and axis.lies_in({len(shape) - 2}))
    has_free_columns = not any(axis.lies_in({len(shape) - 1}) for axis in field.axes)
    return shape[-2] == shape[-1] and has_free_columns and bool(in_rows) and in_rows <= field.mixed


def summed_dim(position: int, shape: Shape) -> int:
    """Returns the dimension that a matrix product sums over, in its factor at this position."""
    if position and len(shape) > 1:
        return len(shape) - 2
    return len(shape) - 1


def _fields_of_factors(operands: Sequence[OperandField], result: Shape) -> Iterator[Field]:
    """Yields what each factor brings to a product with a weight or a fixed matrix."""
    for position, (field, shape) in enumerate(operands):
        if field is None:
            continue
        dim = summed_dim(position if len(operands) == 2 else 0, shape)
        field = axes.patched(axes.settled(field), {dim})
        if len(result) < len(shape):  # the other factor is a vector
            yield axes.renumbered(field, _dims_except(shape, {dim}))
        elif shape:
            after = result[dim - len(shape)]
            field = axes.mixed(field, dim, shape[dim], after)
            yield axes.broadcast(field, (*shape[:dim], after, *shape[dim + 1 :]), result)
        else:
            yield field


def _after_join(join: ops.Join, operands: Sequence[OperandField], result: Shape) -> Field:
    """Returns the field after `stack` or `cat`."""
    dim = join.axis
    if join.is_new_axis:
        distinct = {id(field): field for field, _ in operands if field}
        return axes.with_new_dim(axes.merged(list(distinct.values())), dim, result)
    pieces = [(field or Field(), shape) for field, shape in operands if math.prod(shape)]
    if any((*shape[:dim], result[dim], *shape[dim + 1 :]) != result for _, shape in pieces):
        return _after_unknown(pieces, result)  # a block-diagonal matrix, or operands that do not fit
    return axes.concatenated([(field, shape[dim]) for field, shape in pieces], dim)


def _after_settings(node: Node, operands: Sequence[OperandField], result: Shape) -> Field:
    """Returns the field after an operator whose settings say what it does with its first operand."""
    settings = node.settings
    first_field, first_shape = operands[0]
    fields = []
    if first_field:
        fields.append(_apply_settings(first_field, first_shape, result, node))
    for field, shape in operands[1:]:
        if field is None:
            continue
        if isinstance(settings, ops.Mix) and shape == result[-len(shape) :]:
            fields.append(_apply_settings(axes.broadcast(field, shape, result), result, result, node))
        else:  # a computed kernel, offsets or a sampling grid
            fields.append(axes.lost(axes.settled(field))._replace(aside=()))
    if node.kind is Kind.RECURRENT or (isinstance(settings, ops.Mix) and settings.is_fourier):
        fields.append(Field(is_global=True))
    return axes.merged(fields)


def _apply_settings(field: Field, shape: Shape, result: Shape, node: Node) -> Field:
    """Returns the field of one operand, once the node has done with its dimensions what the settings say."""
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
                field = axes.sliced(field, dim, shape[dim], shape[dim], start=shape[dim] - 1, step=-1)
            return axes.renumbered(field, order)
        case ops.Repeat(dim, times) if times:
            return axes.moved(field, dim, shape[dim], result[dim], functools.partial(windows.repeated, times=times))
        case ops.Unfold(dim, size, step) if shape:
            move = functools.partial(windows.sliding, kernel=size, stride=step)
            return axes.slid(field, dim, shape[dim], result[dim], move)
        case ops.Reduce(dims):
            return _after_reduction(field, shape, result, dims)
        case ops.Mix(dims, _) if node.kind is Kind.REDUCE:  # part of a softmax, and so no norm's statistic
            return axes.settled(_after_reduction(field, shape, result, dims))
        case ops.Mix(dims, _) if node.kind is not Kind.RECURRENT or shape[:-1] == result[:-1]:
            return _mixed_along(field, shape, result, dims)
        case ops.Fold(sliding):
            grid = (*shape[:-1], *map(ops.window_count, result[-len(sliding.stride) :], *sliding))
            field = axes.reshaped(field, shape, grid)
            return _after_sliding(field, grid, result, sliding, node.kind, is_transposed=True)
        case ops.Sliding() as sliding if len(result) < len(shape):  # `unfold` flattens its grid of windows
            grid = (*result[:-1], *map(ops.window_count, shape[-len(sliding.stride) :], *sliding))
            field = _after_sliding(field, shape, grid, sliding, node.kind, is_transposed=False)
            return axes.reshaped(field, grid, result)
        case settings if isinstance(settings, Slider) and len(shape) == len(result):
            is_transposed = isinstance(settings, ops.Convolution) and settings.transposed
            return _after_sliding(field, shape, result, settings, node.kind, is_transposed)
    return axes.lost(field)


def _after_reduction(field: Field, shape: Shape, result: Shape, dims: Sequence[int]) -> Field:
    """Returns the field after a reduction over `dims`, which the result may keep or drop."""
    field = axes.reduced(field, dims)
    if len(shape) == len(result):
        return field
    return axes.renumbered(field, _dims_except(shape, set(dims)))


def _mixed_along(field: Field, shape: Shape, result: Shape, dims: Sequence[int], step: axes.Step = Fraction) -> Field:
    """Returns the field after mixing along `dims`, and along any other dimension that changes its size."""
    field = axes.settled(field)
    is_new_batch = shape[:1] != result[:1] and shape[1:] != result[1:]  # as when regions are cut out of a map
    if len(shape) != len(result) or is_new_batch:
        return axes.lost(field)
    for dim, (before, after) in enumerate(zip(shape, result, strict=True)):
        if dim in dims or before != after:
            field = axes.mixed(field, dim, before, after, step)
    return field


def slid_dims(settings: Slider, shape: Shape) -> range:
    """Returns the dimensions of an operand along which the window slides."""
    if isinstance(settings, ops.Resize | ops.Unshuffle):
        count = settings.rank
    elif isinstance(settings, ops.Adaptive):
        count = len(settings.output_size)
    else:
        count = len(settings.kernel_size)
    return range(len(shape) - count, len(shape))


def is_pointwise(settings: Slider, index: int) -> bool:
    """Returns whether a convolution's window holds one position, along the one of its dimensions with this index."""
    return isinstance(settings, ops.Convolution) and settings.kernel_size[index] == 1


def _after_sliding(
    field: Field, shape: Shape, result: Shape, settings: Slider, kind: Kind, is_transposed: bool
) -> Field:
    """Returns the field after a convolution, a pool, or another operator that slides a window."""
    dims = slid_dims(settings, shape)
    if isinstance(settings, ops.Convolution):
        field = axes.settled(field)
    channels = dims.start - 1
    if channels >= 0:
        mixes_channels = isinstance(settings, ops.Convolution) and settings.groups < settings.in_channels
        if mixes_channels or shape[channels] != result[channels]:
            field = _across_channels(field, channels, shape[channels], result[channels])
    if kind is Kind.POOL:
        is_global = isinstance(settings, ops.Adaptive) or all(result[dim] == 1 for dim in dims)
        field = axes.reduced(field, {dim for dim in dims if is_global and result[dim] == 1 < shape[dim]})
    for index, dim in enumerate(dims):
        move = _move_of(settings, index, shape[dim], result[dim], is_transposed)
        field = axes.slid(field, dim, shape[dim], result[dim], move)
    return field


def _move_of(settings: Slider, index: int, before: int, after: int, is_transposed: bool) -> Move:
    """Returns what a sliding operator does to the window, along the one of its dimensions that has this index."""
    if isinstance(settings, ops.Resize):
        return functools.partial(windows.resized, before=before, after=after, how=settings)
    if isinstance(settings, ops.Adaptive | ops.Unshuffle):
        return functools.partial(windows.adaptive, before=before, after=after)
    return functools.partial(
        windows.transposed if is_transposed else windows.sliding,
        kernel=settings.kernel_size[index],
        stride=settings.stride[index],
        padding=settings.padding[index],
        dilation=settings.dilation[index],
    )


def _across_channels(field: Field, dim: int, before: int, after: int) -> Field:
    """Returns the field after the channels, which lie in `dim`, are combined.

    The input's own channels end at the first convolution. A spatial axis in their place is mixed.
    """
    field = axes.patched(field, {dim})
    field = field._replace(axes=tuple(axis for axis in field.axes if not are_input_channels(axis, dim)))
    return axes.mixed(field, dim, before, after)


def are_input_channels(axis: axes.InputAxis, dim: int) -> bool:
    """Returns whether an axis that a convolution finds in `dim`, where it reads channels, is no spatial one.

    An input's axis 1 is none if it was only cut into groups, as for a flow's 1x1 convolution.
    """
    if not axis.is_spatial:
        return axis.lies_in({dim})
    is_only_grouped = axis.origin[1] == 1 and axis.window.size <= abs(axis.window.stride)
    return is_only_grouped and all(digit.dim == dim for digit in axis.digits)
