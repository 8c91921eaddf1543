"""Sets of layers as the bits of an integer: a residual stream holds thousands, and unions must stay cheap."""

from collections.abc import Iterable, Iterator


def members(bits: int) -> Iterator[int]:
    """Yields the position of each bit that is set, lowest first."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def union(sets: Iterable[int]) -> int:
    """Returns the union of these sets. Where it can, it returns one of them, so that no large integer is copied."""
    result = 0
    for bits in sets:
        if not result:
            result = bits
        elif bits and bits is not result:
            result |= bits
    return result


def is_subset(part: int, whole: int) -> bool:
    return part & whole == part
