"""Sets of layers as the bits of an integer: a residual stream holds thousands, and unions must stay cheap."""

from collections.abc import Iterable, Iterator


def members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def union(sets: Iterable[int]) -> int:
    result = 0
    for bits in sets:
        if bits:
            result = result | bits if result and bits is not result else bits  # shares the object where it can
    return result


def is_subset(part: int, whole: int) -> bool:
    return part & whole == part
