"""A language model's tokens, and its key-value cache or recurrent state."""

import math
from collections.abc import Iterable

from dl_depth.engine.figures.traffic import itemsize
from dl_depth.engine.graph.shapes import is_tokens
from dl_depth.engine.graph.trace import Trace

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems")
_FIRST_INPUT = 1  # its bit among a value's origins


def cache_bytes(trace: Trace, keyed: Iterable[tuple[str | None, int]]) -> int:
    """Returns the size of the cache among these values, each of which comes with its key in the model's output."""
    return float_bytes(trace, (value for key, value in keyed if str(key).partition(".")[0] in CACHE_NAMES))


def float_bytes(trace: Trace, values: Iterable[int]) -> int:
    """Returns the size of those of these values that hold floats. Integers in a cache only count its positions."""
    held = (trace.values[value] for value in values)
    return round(sum(math.prod(value.shape) * itemsize(value.dtype) for value in held if "float" in value.dtype))


def count_tokens(trace: Trace) -> int | None:
    """Returns the number of tokens in the batch, or None if the model reads none.

    It reads tokens if its first input is a batch of sequences whose items are looked up in a learned table.
    """
    if not trace.input_specs or not is_tokens(trace.input_specs[0]):
        return None
    lookups = (node for node in trace.nodes if node.op == "embedding" and trace.values[node.inputs[0]].is_weight)
    indices = (trace.values[value] for node in lookups for value in node.selectors)
    if any(value.lineage.origins & _FIRST_INPUT for value in indices):
        return math.prod(trace.input_specs[0].shape)
    return None
