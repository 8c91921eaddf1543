"""The bytes that each operator of a pass reads and writes, if none is fused with another."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from dl_depth.engine.graph.trace import Kind, Node, Trace

_UNWRITTEN = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
_INSERTING = ("index_copy", "index_put", "scatter", "slice_scatter", "roll", "repeat", "repeat_interleave")


class Cost(NamedTuple):
    """What one operator asks of a device."""

    macs: int
    bytes_moved: int
    precision: str = "float32"  # of its products


def precision(dtype: str, *, by_cudnn: bool = False) -> str:
    """A data sheet's name for the arithmetic. By default PyTorch lets cuDNN, and nothing else, use TF32.

    >>> precision("quint8"), precision("complex64"), precision("float32", by_cudnn=True)
    ('int8', 'float32', 'tf32')
    """
    if dtype == "float32" and by_cudnn:
        return "tf32"
    if dtype.startswith("float8"):
        return "float8"
    if dtype.endswith("int8"):
        return "int8"
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def itemsize(dtype: str) -> float:
    """
    >>> itemsize("bfloat16"), itemsize("float8_e4m3fn"), itemsize("bool")
    (2.0, 1.0, 1)
    """
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]), 8) / 8 if bits else 1


def costs_of(trace: Trace, cache: Collection[int] = ()) -> list[Cost]:
    """One for each node. `cache` are the inputs that decoding a token reads once, however its code copies them."""
    traffic = _Traffic(trace, cache)
    return [traffic.cost(node) for node in trace.nodes]


class _Traffic:
    """Must be given the nodes in order."""

    def __init__(self, trace: Trace, cache: Collection[int]) -> None:
        self._trace = trace
        self._cache = set(cache)
        self._element_bytes: dict[int, float] = {}  # of views, which are stored as their source is
        self._most: dict[int, float] = {}  # an expanded view holds no more bytes than its source

    def cost(self, node: Node) -> Cost:
        if node.kind is Kind.VIEW:
            self._follow_view(node)
            return Cost(0, 0)
        if node.op in _UNWRITTEN:
            return Cost(0, 0)
        if self._extends_cache(node):
            return Cost(0, round(self._follow_cache(node)))
        read = sum(self._read(node, value) for value in set(node.operands))
        written = sum(map(self._bytes, node.outputs))
        if not node.macs or not node.inputs:
            return Cost(node.macs, round(read + written))
        dtype = self._trace.values[node.inputs[0]].dtype
        by_cudnn = node.kind in (Kind.CONVOLUTION, Kind.RECURRENT) or node.op == "convolution_backward"
        return Cost(round(node.macs * (1 - node.skipped)), round(read + written), precision(dtype, by_cudnn=by_cudnn))

    def _follow_view(self, node: Node) -> None:
        if not node.inputs:
            return
        source, values = node.inputs[0], self._trace.values
        for value in node.outputs:
            self._most[value] = max(map(self._bytes, node.inputs))
            if values[value].dtype == values[source].dtype:
                self._element_bytes[value] = self._per_element(source)
        if source in self._cache:
            self._cache.update(node.outputs)

    def _extends_cache(self, node: Node) -> bool:
        only_moves = node.kind in (Kind.COPY, Kind.CONCAT) or node.op in _INSERTING
        return only_moves and not self._cache.isdisjoint(node.inputs)

    def _follow_cache(self, node: Node) -> float:
        """Only the new entries move: each is read, and written into the cache."""
        new = sum(self._bytes(value) for value in node.inputs if value not in self._cache)
        self._most.update(dict.fromkeys(node.outputs, sum(map(self._bytes, node.inputs))))
        self._cache.update(node.outputs)
        return 2 * new

    def _read(self, node: Node, value: int) -> float:
        whole, shape = self._bytes(value), self._trace.values[value].shape
        if not shape or value not in node.inputs:
            return whole
        if node.kind is Kind.GATHER and value == node.inputs[0]:
            return min(whole, self._looked_up(node) * self._per_element(value))
        if node.kind is Kind.PRODUCT and node.macs:
            # Each element that is read is multiplied, so this leaves out the experts that no token reaches.
            return min(whole, node.macs * self._per_element(value))
        return whole

    def _looked_up(self, node: Node) -> int:
        values = self._trace.values
        if "embedding_bag" in node.op and node.selectors:  # its result is the sum of the rows
            return math.prod(values[node.selectors[0]].shape) * values[node.inputs[0]].shape[-1]
        return math.prod(values[node.outputs[0]].shape)

    def _per_element(self, number: int) -> float:
        value = self._trace.values[number]
        if value.parameter is not None:
            return self._trace.parameters[value.parameter].element_bytes
        return self._element_bytes.get(number) or itemsize(value.dtype)

    def _bytes(self, number: int) -> float:
        trace, value = self._trace, self._trace.values[number]
        if value.parameter is not None and not value.dtype:  # packed, in an object that has no shape
            return trace.parameters[value.parameter].elements * self._per_element(number)
        dense = math.prod(value.shape) * self._per_element(number)
        stored = dense if value.allocation is None else trace.allocations[value.allocation].nbytes  # less, if sparse
        return min(dense, stored, self._most.get(number, dense))
