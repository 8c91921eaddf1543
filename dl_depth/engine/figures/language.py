"""A language model's tokens, and its key-value cache or recurrent state."""

import math
from collections.abc import Iterable

from dl_depth.engine.figures.traffic import itemsize
from dl_depth.engine.graph.shapes import is_tokens
from dl_depth.engine.graph.trace import Trace

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems")


def cache_bytes(trace: Trace, keyed: Iterable[tuple[str | None, int]]) -> int:
    """Of the outputs with these keys."""
    return float_bytes(trace, (value for key, value in keyed if str(key).partition(".")[0] in CACHE_NAMES))


def float_bytes(trace: Trace, values: Iterable[int]) -> int:
    """Integers in a cache only count its positions."""
    held = (trace.values[value] for value in values)
    return round(sum(math.prod(value.shape) * itemsize(value.dtype) for value in held if "float" in value.dtype))


def count_tokens(trace: Trace) -> int | None:
    """The elements of the first input, if that is a batch of sequences whose items are looked up in a learned table."""
    if not trace.input_specs or not is_tokens(first := trace.input_specs[0]):
        return None
    lookups = (node for node in trace.nodes if node.op == "embedding" and trace.values[node.inputs[0]].is_weight)
    is_looked_up = any(trace.values[value].lineage.origins & 1 for node in lookups for value in node.selectors)
    return math.prod(first.shape) if is_looked_up else None
