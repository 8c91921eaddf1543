"""The key-value cache or recurrent state that a pass returns."""

import math

from dl_depth.analysis.traffic import itemsize
from dl_depth.graph.nodes import Graph

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems")


def cache_bytes(graph: Graph) -> int | None:
    """Integers in a cache only count its positions."""
    keyed = zip(graph.output_keys, graph.outputs, strict=False)
    held = (graph.values[value] for key, value in keyed if key.partition(".")[0] in CACHE_NAMES)
    sizes = (math.prod(value.shape) * itemsize(value.dtype) for value in held if "float" in value.dtype)
    return round(sum(sizes)) or None
