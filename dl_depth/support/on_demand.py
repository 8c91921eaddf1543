"""A field of a dataclass that is costly to work out and seldom read."""

from typing import Any


class OnDemand:
    """The field is None by default. Given a function, it holds that function's result from the first read on.

    >>> from dataclasses import dataclass
    >>> @dataclass
    ... class Row:
    ...     total: int | None = OnDemand()
    >>> Row(), Row(lambda: 1 + 2), Row(lambda: 3) == Row(3)
    (Row(total=None), Row(total=3), True)
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name  # its own, since validating a stored file fills `__dict__` directly

    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        value = None if instance is None else vars(instance)[self._name]
        if callable(value):
            value = vars(instance)[self._name] = value()
        return value
