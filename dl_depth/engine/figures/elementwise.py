"""Element-wise operations: the work that MACs leave out."""

import math
from collections import Counter
from collections.abc import Iterator

from dl_depth.engine.graph.settings import Mix, Resize
from dl_depth.engine.graph.shapes import broadcast
from dl_depth.engine.graph.trace import Kind, Node, Trace
from dl_depth.support.records import Record

_KINDS = {
    Kind.NORM: "norm", Kind.ACTIVATION: "activation", Kind.POOL: "pool", Kind.REDUCE: "reduction",
    Kind.SUM: "arithmetic", Kind.MULTIPLY: "arithmetic",
}  # fmt: skip
_BY_NAME = {
    **dict.fromkeys(("pow", "sqrt", "rsqrt", "reciprocal"), "arithmetic"),  # as `x * x` and `1 / x` are
    **dict.fromkeys(("torchvision::roi_align", "torchvision::ps_roi_align"), "interpolation"),
    **dict.fromkeys(("torchvision::roi_pool", "torchvision::ps_roi_pool"), "pool"),
}
_NEAREST = ("interpolation_mode", 1)
# For each element of a cell's new state: its activations, and the sums and products that its gates take part in.
_CELLS = {"lstm": (5, 4), "gru": (3, 5), "rnn": (1, 0)}


class Elementwise(Record, frozen=True):
    total: int
    by_kind: dict[str, int]  # largest first


def count_elementwise(trace: Trace) -> Elementwise:
    """One for each element of an operator's largest operand or result, in whichever module it runs."""
    counts: Counter[str] = Counter()
    for node in trace.nodes:
        for kind, count in _operations(trace, node):
            counts[kind] += count
    return Elementwise(counts.total(), dict((+counts).most_common()))


def _operations(trace: Trace, node: Node) -> Iterator[tuple[str, int]]:
    if not node.inputs or not node.outputs or node.kind is Kind.VIEW:
        return
    result, shapes = trace.values[node.outputs[0]], [trace.values[value].shape for value in node.inputs]
    if result.dtype.startswith(("int", "uint", "bool")):
        return  # indices and masks
    if node.kind is Kind.ATTENTION:
        yield "softmax", node.macs // max(shapes[0][-1] + shapes[2][-1], 1)  # each score takes part in both products
    elif node.kind is Kind.RECURRENT:
        each = next(counts for cell, counts in _CELLS.items() if cell in node.op)
        yield from zip(("activation", "arithmetic"), (count * math.prod(result.shape) for count in each), strict=True)
    elif kind := _kind_of(node, keeps_shape=node.kind is Kind.OTHER and broadcast(*shapes) == result.shape):
        yield kind, max(map(math.prod, (result.shape, *shapes)))


def _kind_of(node: Node, *, keeps_shape: bool) -> str | None:
    """None for a product, and for an operator that only moves or chooses elements."""
    if node.kind is Kind.ACTIVATION and isinstance(node.settings, Mix):
        return "softmax"
    is_sampled = "grid_sampler" in node.op and _NEAREST not in node.options
    if is_sampled or (isinstance(node.settings, Resize) and node.settings.taps > 1):
        return "interpolation"
    is_pointwise = keeps_shape and node.settings is None and not node.selectors
    other = "arithmetic" if is_pointwise or node.op.startswith("cum") else None
    return _BY_NAME.get(node.op) or _KINDS.get(node.kind, other)
