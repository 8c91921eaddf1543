"""Finds the values in a config that may be why a layer has refused its size: `"64"`, `64.0`, or none at all."""

import re
from collections.abc import Mapping
from typing import Any

from dl_depth.support.arguments import parse_value
from dl_depth.support.errors import listed


def explain_odd_values(error: BaseException, values: Mapping[str, Any]) -> str | None:
    """Returns the error with the values that have the type it complains of and look like a slip, or None.

    >>> explain_odd_values(TypeError("got str"), {"a.width": "64", "a.act": "gelu", "a.scale": 2.0})
    "TypeError: got str. The config has a.width='64'. A size must be a whole number, without quotes or a point."
    """
    if not isinstance(error, TypeError):
        return None
    complaint = str(error).partition("\n")[0]
    words = re.findall(r"\w+", complaint)
    names_no_type = "received an invalid combination" in complaint  # as older releases of torch say of a size
    odd = [
        f"{name}={value!r}"
        for name, value in values.items()
        if (type(value).__name__ in words or (names_no_type and isinstance(value, str))) and _is_odd(value)
    ]
    if not odd:
        return None
    return (
        f"TypeError: {complaint.rstrip('.')}. The config has {listed(odd, most=5)}. "
        "A size must be a whole number, without quotes or a point."
    )


def _is_odd(value: Any) -> bool:
    if isinstance(value, str):
        return isinstance(parse_value(value), int | float) or value == "VALUE" or "${" in value
    return value is None or (isinstance(value, float) and value.is_integer() and value > 1)
