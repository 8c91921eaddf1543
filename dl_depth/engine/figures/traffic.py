"""The bytes that each operator of a pass reads and writes, if none is fused with another."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from dl_depth.engine.graph.trace import Kind, Node, Trace

_ONLY_ALLOCATING = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
_INSERTING = ("index_copy", "index_put", "scatter", "slice_scatter", "roll", "repeat", "repeat_interleave")
_REAL_PARTS = {"complex64": "float32", "complex128": "float64"}


class Cost(NamedTuple):
    """What one operator asks of a device."""

    macs: int
    bytes_moved: int
    precision: str = "float32"  # of its products


def precision(dtype: str, *, by_cudnn: bool = False) -> str:
    """Returns a data sheet's name for arithmetic in this dtype.

    By default PyTorch lets cuDNN, and nothing else, use TF32.

    >>> precision("quint8"), precision("complex64"), precision("float32", by_cudnn=True)
    ('int8', 'float32', 'tf32')
    """
    if dtype == "float32" and by_cudnn:
        return "tf32"
    if dtype.startswith("float8"):
        return "float8"
    if dtype.endswith("int8"):
        return "int8"
    return _REAL_PARTS.get(dtype, dtype)


def itemsize(dtype: str) -> float:
    """Returns the bytes of one element, from the number of bits in the dtype's name.

    >>> itemsize("bfloat16"), itemsize("float8_e4m3fn"), itemsize("bool")
    (2.0, 1.0, 1)
    """
    bits = re.search(r"\d+", dtype)
    if not bits:
        return 1
    return max(int(bits[0]), 8) / 8


def costs_of(trace: Trace, cache: Collection[int] = ()) -> list[Cost]:
    """Returns the cost of each node.

    `cache` are the inputs that decoding a token reads once, however its code copies them.
    """
    traffic = _Traffic(trace, cache)
    return [traffic.cost(node) for node in trace.nodes]


class _Traffic:
    """Prices nodes one at a time. It must be given them in order, since it follows views and the cache."""

    def __init__(self, trace: Trace, cache: Collection[int]) -> None:
        self._trace = trace
        self._cache = set(cache)  # grows by the cache's views and extensions
        self._view_element_bytes: dict[int, float] = {}  # views are stored as their source is
        self._byte_limits: dict[int, float] = {}  # an expanded view holds no more bytes than its source

    def cost(self, node: Node) -> Cost:
        if node.kind is Kind.VIEW:
            self._follow_view(node)
            return Cost(0, 0)
        if node.op in _ONLY_ALLOCATING:
            return Cost(0, 0)
        if self._extends_cache(node):
            return Cost(0, round(self._extend_cache(node)))
        read = sum(self._bytes_read(node, value) for value in set(node.operands))
        written = sum(map(self._bytes_of, node.outputs))
        if not node.macs or not node.inputs:
            return Cost(node.macs, round(read + written))
        dtype = self._trace.values[node.inputs[0]].dtype
        by_cudnn = node.kind in (Kind.CONVOLUTION, Kind.RECURRENT) or node.op == "convolution_backward"
        return Cost(round(node.macs * (1 - node.skipped)), round(read + written), precision(dtype, by_cudnn=by_cudnn))

    def _follow_view(self, node: Node) -> None:
        """Notes what a view shares with its source: its storage, and whether it belongs to the cache."""
        if not node.inputs:
            return
        values = self._trace.values
        source = node.inputs[0]
        for value in node.outputs:
            self._byte_limits[value] = max(map(self._bytes_of, node.inputs))
            if values[value].dtype == values[source].dtype:
                self._view_element_bytes[value] = self._bytes_per_element(source)
        if source in self._cache:
            self._cache.update(node.outputs)

    def _extends_cache(self, node: Node) -> bool:
        only_moves = node.kind in (Kind.COPY, Kind.CONCAT) or node.op in _INSERTING
        return only_moves and not self._cache.isdisjoint(node.inputs)

    def _extend_cache(self, node: Node) -> float:
        """Takes the node's results into the cache, and returns the bytes that this moves.

        Only the new entries move: each is read, and written into the cache.
        """
        new_bytes = sum(self._bytes_of(value) for value in node.inputs if value not in self._cache)
        self._byte_limits.update(dict.fromkeys(node.outputs, sum(map(self._bytes_of, node.inputs))))
        self._cache.update(node.outputs)
        return 2 * new_bytes

    def _bytes_read(self, node: Node, value: int) -> float:
        """Returns how much of this operand the node reads."""
        whole = self._bytes_of(value)
        if not self._trace.values[value].shape or value not in node.inputs:
            return whole
        if node.kind is Kind.GATHER and value == node.inputs[0]:
            return min(whole, self._elements_looked_up(node) * self._bytes_per_element(value))
        if node.kind is Kind.PRODUCT and node.macs:
            # Each element that is read is multiplied, so this leaves out the experts that no token reaches.
            return min(whole, node.macs * self._bytes_per_element(value))
        return whole

    def _elements_looked_up(self, node: Node) -> int:
        values = self._trace.values
        if "embedding_bag" in node.op and node.selectors:  # its result is the sum of the rows
            return math.prod(values[node.selectors[0]].shape) * values[node.inputs[0]].shape[-1]
        return math.prod(values[node.outputs[0]].shape)

    def _bytes_per_element(self, number: int) -> float:
        value = self._trace.values[number]
        if value.parameter is not None:
            return self._trace.parameters[value.parameter].element_bytes
        return self._view_element_bytes.get(number) or itemsize(value.dtype)

    def _bytes_of(self, number: int) -> float:
        """Returns the size of a value as it is stored."""
        trace = self._trace
        value = trace.values[number]
        if value.parameter is not None and not value.dtype:  # packed, in an object that has no shape
            return trace.parameters[value.parameter].elements * self._bytes_per_element(number)
        dense = math.prod(value.shape) * self._bytes_per_element(number)
        stored = dense if value.allocation is None else trace.allocations[value.allocation].nbytes  # less, if sparse
        return min(dense, stored, self._byte_limits.get(number, dense))
