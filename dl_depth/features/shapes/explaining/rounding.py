"""Explains two maps that differ because one was rounded on its way down and up again, as in a U-Net on an odd input."""

from collections.abc import Sequence

from dl_depth.engine.graph.faults import Fix
from dl_depth.engine.graph.settings import Convolution, Sliding
from dl_depth.features.shapes.explaining.site import Site


def undo_rounding(site: Site, operands: Sequence[int]) -> Fix | None:
    """Returns the fix that resizes the one of two maps that was rounded, or None if neither was."""
    first, second = operands
    if len(site.shape(first)) != len(site.shape(second)):
        return None
    for value, other in ((second, first), (first, second)):
        if site.is_map(value) and _was_rounded(site, value, other):
            edit = site.operand_edit(value, "F.interpolate(x, size=other.shape[2:])")
            advice = "A stride does not divide the map's size. Resize the upsampled map to the one that it meets."
            return Fix(advice, edits=(edit,), changes_result=True, undoes_rounding=True)
    return None


def _was_rounded(site: Site, value: int, other: int) -> bool:
    """Whether the value was downsampled with a remainder and then upsampled, and misses `other` by only that."""
    sizes, wanted = site.shape(value)[2:], site.shape(other)[2:]
    gaps = [abs(size - target) for size, target in zip(sizes, wanted, strict=True)]
    if not any(gaps):
        return False
    was_upsampled = False
    for _, node, operand in site.path_since_fork(value, [value, other]):
        before, after = site.shape(operand)[2:], site.result_shape(node)[2:]
        if len(before) != len(sizes) or len(after) != len(sizes):
            continue
        if any(new > old and new >= 2 * old - 1 for old, new in zip(before, after, strict=True)):
            was_upsampled = True
        elif was_upsampled and before == wanted:
            strides = _strides(node.settings, before, after)
            axes = zip(gaps, before, strides, strict=True)
            if all(gap == 0 or (gap < stride and size % stride) for gap, size, stride in axes):
                return True
    return False


def _strides(settings: object, before: Sequence[int], after: Sequence[int]) -> Sequence[int]:
    """Returns the factor by which a node downsamples each axis of a map."""
    if isinstance(settings, Convolution | Sliding) and len(settings.stride) == len(before):
        return settings.stride
    return [max(round(old / max(new, 1)), 1) for old, new in zip(before, after, strict=True)]
