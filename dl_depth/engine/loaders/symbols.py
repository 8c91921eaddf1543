"""Symbols in the shapes of inputs, such as the S of `1x3xSxS`."""

import re
from collections.abc import Mapping
from typing import Any


def with_symbol(inputs: Any, key: str, value: Any) -> Any:
    """Returns the inputs with `value` in place of the symbol `key`, wherever that is a size in a shape.

    >>> with_symbol(["1x3xSxS", "S=2,S:int64"], "S", 8)
    ['1x3x8x8', 'S=2,8:int64']
    """
    if isinstance(inputs, str):
        return re.sub(rf"(?<![^xX×,=\s(\[]){re.escape(key)}(?![^xX×,:\s)\]])", lambda _: str(value), inputs)
    if isinstance(inputs, Mapping):
        return {name: with_symbol(item, key, value) for name, item in inputs.items()}
    if type(inputs) in (list, tuple):
        return type(inputs)(with_symbol(item, key, value) for item in inputs)
    return inputs


def has_symbol(inputs: Any, key: str) -> bool:
    """Whether `key` is a size in the shape of any input."""
    return any(with_symbol(text, key, 0) != text for text in _texts(inputs))


def symbols_in(inputs: Any) -> list[str]:
    """Returns the symbols in the shapes of these inputs, each once and in order.

    >>> symbols_in(["ids=1xL:int64", "(L, 3, side)", "scalar"])
    ['L', 'side']
    """
    symbols = []
    for text in _texts(inputs):
        shape = text.rpartition("=")[2].partition(":")[0]  # without the name and the dtype
        sizes = re.split(r"[xX×,\s()\[\]]+", shape)
        if len(sizes) > 1:
            symbols += [size for size in sizes if size.isidentifier()]
    return list(dict.fromkeys(symbols))


def _texts(inputs: Any) -> list[str]:
    """Returns the inputs that are given as strings."""
    if isinstance(inputs, Mapping):
        inputs = list(inputs.values())
    elif type(inputs) not in (list, tuple):
        inputs = [inputs]
    return [item for item in inputs if isinstance(item, str)]
