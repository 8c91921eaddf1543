"""The base of traces and results, and sorting them into groups."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

_Self = TypeVar("_Self", bound="Record")
T = TypeVar("T")
Key = TypeVar("Key")


class Record(msgspec.Struct, frozen=True):
    """Like a named tuple, but quicker to make and to read, and written to JSON and read from it by its annotations."""

    def _replace(self: _Self, **changes: Any) -> _Self:
        return msgspec.structs.replace(self, **changes)

    def _asdict(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)


def grouped(items: Iterable[T], key: Callable[[T], Key]) -> defaultdict[Key, list[T]]:
    """Returns the items in groups by their key, in the order in which each key first appears."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
