"""How many tokens a pass reads."""

import math

from dl_depth.graph.nodes import Graph
from dl_depth.graph.shapes import is_tokens


def count_tokens(graph: Graph) -> int | None:
    """The elements of the first input, if that is a batch of sequences whose items are looked up in a learned table."""
    if not graph.input_specs or not is_tokens(first := graph.input_specs[0]):
        return None
    lookups = (node for node in graph.nodes if node.op == "embedding" and graph.values[node.inputs[0]].is_weight)
    is_looked_up = any(graph.values[value].lineage.origins & 1 for node in lookups for value in node.selectors)
    return math.prod(first.shape) if is_looked_up else None
