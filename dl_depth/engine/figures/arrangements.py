"""Which elements of a tensor a chain of views picks, and in what order, however the chain is spelled."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from dl_depth.engine.graph.settings import Permute, Select, Settings, Slice, Split
from dl_depth.engine.graph.shapes import Shape

Axis = tuple[int, int]  # a size and a stride


def _merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The fewest axes that visit the same positions in the same order."""
    merged: list[Axis] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    return tuple(merged)


def _dense(shape: Shape) -> tuple[Axis, ...]:
    axes, stride = [], 1
    for size in reversed(shape):
        axes.append((size, stride))
        stride *= size
    return tuple(reversed(axes))


class Arrangement(NamedTuple):
    """Strides over the elements of a source, taken in row-major order whatever its layout in memory.

    >>> swapped = Arrangement.of((2, 3, 4)).after(Permute((0, 2, 1)), (2, 4, 3))
    >>> swapped.key, swapped.after(Permute((0, 2, 1)), (2, 3, 4)).after(None, (24,)).key
    (((0, ((2, 12), (4, 1), (3, 4))),), ())
    """

    elements: int  # of the source
    axes: tuple[Axis, ...]
    offset: int = 0
    earlier: tuple[object, ...] = ()  # arrangements that no strides could carry through a reshape

    @staticmethod
    def of(shape: Shape, earlier: tuple[object, ...] = ()) -> "Arrangement":
        return Arrangement(math.prod(shape), _dense(shape), 0, earlier)

    @property
    def key(self) -> tuple[object, ...]:
        """Empty if it is all of the source, in order."""
        merged = _merged(self.axes)
        is_whole = merged == ((self.elements, 1),) or self.elements <= 1
        return self.earlier if is_whole else (*self.earlier, (self.offset, merged))

    def after(self, settings: Settings, shape: Shape, position: int = 0) -> "Arrangement | None":
        """For a view with these settings and this shape, or None if it is no strided view.

        Of several results, `position` is where this one starts along their axis.
        """
        axes = list(self.axes)
        if settings is None:
            return (
                self._reshaped(shape) if math.prod(shape) == math.prod(size for size, _ in axes) else self.over(shape)
            )
        if isinstance(settings, Permute):
            return self._replace(axes=tuple(axes[axis] for axis in settings.order)) if axes else self
        if not isinstance(settings, Slice | Select | Split) or not axes:
            return None
        axis, stride = settings.axis, axes[settings.axis][1]
        start = position if isinstance(settings, Split) else position + settings.start
        step = settings.step if isinstance(settings, Slice) else 1
        axes[axis : axis + 1] = [] if isinstance(settings, Select) else [(shape[axis], stride * step)]
        return Arrangement(self.elements, tuple(axes), self.offset + start * stride, self.earlier)

    def over(self, shape: Shape) -> "Arrangement | None":
        """Broadcast to this shape, if it can be."""
        own = ((1, 0),) * (len(shape) - len(self.axes)) + self.axes
        if len(own) != len(shape) or any(size not in (1, full) for (size, _), full in zip(own, shape, strict=True)):
            return None
        axes = ((full, stride if size == full else 0) for (size, stride), full in zip(own, shape, strict=True))
        return self._replace(axes=tuple(axes))

    def reduced(self, over: Iterable[int]) -> tuple[object, ...]:
        """A key for combining these axes, along which the order does not matter."""
        kept = [axis for number, axis in enumerate(self.axes) if number not in over]
        combined = sorted((axis for number, axis in enumerate(self.axes) if number in over), key=lambda axis: -axis[1])
        return (*self.earlier, self.offset, _merged(kept), _merged(combined))

    def _reshaped(self, shape: Shape) -> "Arrangement":
        left, axes = list(_merged(self.axes)), []
        for size in reversed(shape):
            if size == 1:
                axes.append((1, 0))
            elif size and left and left[-1][0] % size == 0:
                count, stride = left.pop()
                axes.append((size, stride))
                left += [(count // size, stride * size)] if count != size else []
            else:
                return Arrangement.of(shape, self.key)
        return self._replace(axes=tuple(reversed(axes)))
