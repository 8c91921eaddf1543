"""Symbols in the shapes of inputs, such as the S of `1x3xSxS`."""

import re
from collections.abc import Mapping
from typing import Any


def with_symbol(inputs: Any, key: str, value: Any) -> Any:
    """
    >>> with_symbol(["1x3xSxS", "S=2,S:int64"], "S", 8)
    ['1x3x8x8', 'S=2,8:int64']
    """
    if isinstance(inputs, str):
        return re.sub(rf"(?<![^xX×,=\s(\[]){re.escape(key)}(?![^xX×,:\s)\]])", lambda _: str(value), inputs)
    if isinstance(inputs, Mapping):
        return {name: with_symbol(item, key, value) for name, item in inputs.items()}
    return type(inputs)(with_symbol(item, key, value) for item in inputs) if type(inputs) in (list, tuple) else inputs


def has_symbol(inputs: Any, key: str) -> bool:
    return any(with_symbol(text, key, 0) != text for text in _texts(inputs))


def symbols_in(inputs: Any) -> list[str]:
    """
    >>> symbols_in(["ids=1xL:int64", "(L, 3, side)", "scalar"])
    ['L', 'side']
    """
    shapes = (re.split(r"[xX×,\s()\[\]]+", text.rpartition("=")[2].partition(":")[0]) for text in _texts(inputs))
    return list({word: None for words in shapes if len(words) > 1 for word in words if word.isidentifier()})


def _texts(inputs: Any) -> list[str]:
    items = inputs.values() if isinstance(inputs, Mapping) else inputs if type(inputs) in (list, tuple) else [inputs]
    return [item for item in items if isinstance(item, str)]
