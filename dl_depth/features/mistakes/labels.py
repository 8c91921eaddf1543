"""Labels for what an axis holds: the batch, the positions along an axis of an input, or a layer's features."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from dl_depth.engine.graph.shapes import Shape

# Each label is one bit, and an input's other axes take the bits above these.
FEATURES = 1
BATCH = 2


class Factor(NamedTuple):
    """A part of an axis. Heads that are merged into the batch make an axis of two."""

    labels: int  # 0 if it is not known what it holds
    size: int


Axis = tuple[Factor, ...]  # the outermost first; an axis of size 1 has none
Axes = tuple[Axis, ...]


def axis_of(labels: int, size: int) -> Axis:
    return () if size == 1 else (Factor(labels, size),)


@functools.lru_cache(maxsize=1024)
def unlabelled(shape: Shape) -> Axes:
    return tuple(axis_of(0, size) for size in shape)


def labels_of(*axes: Axis) -> int:
    """Returns all the labels on these axes."""
    labels = 0
    for axis in axes:
        for factor in axis:
            labels |= factor.labels
    return labels


def size_of(axis: Axis) -> int:
    return math.prod(factor.size for factor in axis)


def has_torn_batch(axes: Axes) -> bool:
    """Whether a reshape has spread the batch over several axes, or merged it with a fragment of others."""
    holding = [axis for axis in axes if labels_of(axis) & BATCH]
    return len(holding) > 1 or any(not factor.labels for axis in holding for factor in axis)


@functools.cache
def each_label(labels: int) -> tuple[int, ...]:
    """Returns the labels one by one.

    >>> each_label(0b1010)
    (2, 8)
    """
    return tuple(1 << bit for bit in range(labels.bit_length()) if labels >> bit & 1)


@functools.lru_cache(maxsize=1024)
def resized(axes: Axes, shape: Shape) -> Axes:
    """Returns the axes at the sizes of a result of the same rank. One that held several things is no longer known."""
    found = []
    for axis, size in zip(axes, shape, strict=True):
        if size_of(axis) == size:
            found.append(axis)
        else:
            kinds = {factor.labels for factor in axis}
            found.append(axis_of(kinds.pop() if len(kinds) == 1 else 0, size))
    return tuple(found)


@functools.lru_cache(maxsize=1024)
def reshaped(axes: Axes, shape: Shape) -> Axes:
    """Returns the axes after a reshape, which splits and merges factors in their order.

    >>> reshaped(((Factor(BATCH, 3),), (Factor(FEATURES, 8),)), (6, 4))
    ((Factor(labels=2, size=3), Factor(labels=1, size=2)), (Factor(labels=1, size=4),))
    """
    pending = [factor for axis in reversed(axes) for factor in reversed(axis)]
    found = []
    for size in shape:
        factors = []
        while size > 1 and pending:
            factor = pending.pop()
            if size % factor.size == 0:
                factors.append(factor)
                size //= factor.size
            elif factor.size % size == 0:
                labels = factor.labels if factor.labels.bit_count() == 1 else 0
                factors.append(Factor(labels, size))
                pending.append(Factor(labels, factor.size // size))
                size = 1
            elif pending:  # the boundary falls inside no factor, so two are blended
                inner = pending.pop()
                pending.append(Factor(factor.labels if factor.labels == inner.labels else 0, factor.size * inner.size))
        found.append(tuple(factors))
    return tuple(found)


def broadcast(operands: Sequence[Axes], shape: Shape) -> Axes:
    """Returns the axes of an element-wise result: on each, what the operands of that size hold there."""
    found = []
    for place in range(-len(shape), 0):
        size = shape[place]
        known = [axes[place] for axes in operands if len(axes) >= -place and size_of(axes[place]) == size]
        known = [axis for axis in known if labels_of(axis)]
        if not known:
            found.append(axis_of(0, size))
        else:
            found.append(max(known, key=lambda axis: (labels_of(axis) != FEATURES, len(axis))))
    return tuple(found)
