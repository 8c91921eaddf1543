"""Projection shortcuts (rule 6 of docs/depth.md), and the ancestry of values that the rule rests on."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dl_depth.engine.figures.depth.bitsets import is_subset, union
from dl_depth.engine.figures.depth.topology import Topology
from dl_depth.engine.graph.settings import Convolution, Join, Reduce
from dl_depth.engine.graph.trace import Kind, Node

_NONLINEAR = (Kind.ACTIVATION, Kind.ATTENTION, Kind.RECURRENT)
_PRODUCTS = (Kind.MULTIPLY, Kind.PRODUCT)
_BROADCASTING = (Kind.SUM, Kind.MULTIPLY)
_RETURNED = -1  # in place of a node that reads a value
_SUM = Kind.SUM  # looking up a member of an enum is slow


class Ancestry(NamedTuple):
    """The vertices that a value descends from, by what lies between."""

    any: int = 0
    past_layer: int = 0
    past_nonlinearity: int = 0  # a layer, then a nonlinearity
    past_block: int = 0  # a layer, a nonlinearity, then another layer
    is_activated: bool = False  # a nonlinearity stands between its frontier and it


_NO_ANCESTRY = Ancestry()


def _may_add(node: Node) -> bool:
    return node.kind is _SUM or (type(node.settings) is Join and node.settings.is_new_axis)


def trace_ancestry(topology: Topology) -> list[Ancestry]:
    """For each value that is added or stacked. The others' sets are dropped once read, since each grows with depth."""
    trace = topology.trace
    ancestry = [_NO_ANCESTRY] * len(trace.values)
    if not topology.merging:
        return ancestry  # no two paths ever meet
    for value in trace.inputs:
        ancestry[value] = Ancestry(topology.frontier[value])
    last_read = {value: index for index, node in enumerate(trace.nodes) for value in node.carriers + node.selectors}
    last_read |= {value: -1 for node in trace.nodes if _may_add(node) for value in node.inputs}
    for index, node in enumerate(trace.nodes):
        carriers = _without_statistics(topology, node)
        if not carriers:
            continue
        state = ancestry[carriers[0]]
        for value in carriers[1:]:
            if ancestry[value] != state:
                state = Ancestry._make(map(operator.or_, state, ancestry[value]))
        is_layer = index in topology.vertex_of
        if is_layer:
            own = 1 << topology.leader(topology.vertex_of[index])
            state = state._replace(
                any=state.any | own, past_layer=state.any, past_block=state.past_nonlinearity, is_activated=False
            )
        is_up_to_date = state.is_activated and state.past_nonlinearity is state.past_layer
        if not is_up_to_date and _is_nonlinear(node, carriers[:1] if is_layer else carriers):
            state = state._replace(past_nonlinearity=state.past_layer, is_activated=True)
        for value in node.outputs:
            if topology.frontier[value]:
                ancestry[value] = state
        for value in carriers:
            if last_read.get(value) == index:
                ancestry[value] = _NO_ANCESTRY
    return ancestry


def _is_nonlinear(node: Node, carriers: Sequence[int]) -> bool:
    return node.kind in _NONLINEAR or (len(carriers) > 1 and node.kind in _PRODUCTS)


def _without_statistics(topology: Topology, node: Node) -> Sequence[int]:
    """A tensor's own mean or deviation, broadcast back over it, is a norm spelled out and no activation."""
    carriers = topology.carriers(node)
    if len(carriers) == 2 and node.kind in _BROADCASTING:
        first, second = topology.trace.values[carriers[0]].shape, topology.trace.values[carriers[1]].shape
        if math.prod(first) != math.prod(second) and topology.frontier[carriers[0]] == topology.frontier[carriers[1]]:
            return carriers[:1] if math.prod(first) > math.prod(second) else carriers[1:]
    return carriers


def find_projections(topology: Topology, ancestry: list[Ancestry]) -> set[int]:
    """The layers, as vertices, that have length 0."""
    if not topology.merging:
        return set()
    trace, sums = topology.trace, _Sums(topology, ancestry)
    fused = {topology.leader(vertex) for vertex in topology.node_of if topology.leader(vertex) != vertex}
    found = set()
    for vertex, feed in topology.feed.items():
        node = trace.nodes[topology.node_of[vertex]]
        is_one_by_one = isinstance(node.settings, Convolution) and set(node.settings.kernel_size) == {1}
        if vertex not in fused and (node.kind is Kind.PRODUCT or is_one_by_one):
            index = sums.entered_by(node.outputs[0])
            if index is not None and sums.has_term_past_block(index, feed) and not sums.is_activated_for(node):
                found.add(vertex)
    return found


class _Sums:
    """Follows a layer's output into a chain of additions."""

    def __init__(self, topology: Topology, ancestry: list[Ancestry]) -> None:
        self._topology, self._ancestry, self._nodes = topology, ancestry, topology.trace.nodes
        # For each value, the nodes through which its paths go on to an output.
        self._readers: dict[int, list[int]] = defaultdict(list, {value: [_RETURNED] for value in topology.ends})
        # For each addition, the next one in its chain, and what lies a block behind any term from there on.
        self._next: dict[int, int] = {}
        self._past_block: dict[int, int] = {}
        readers = self._readers
        for index in reversed(range(len(self._nodes))):
            node = self._nodes[index]
            if readers.keys().isdisjoint(node.outputs):
                continue
            carriers = topology.carriers(node)
            for value in carriers if len(carriers) == 1 else dict.fromkeys(carriers):
                readers[value].append(index)
            if _may_add(node) and self._adds(node):
                following = readers[node.outputs[0]]
                behind = [ancestry[value].past_block for value in carriers]
                if len(following) == 1 and following[0] in self._past_block:
                    self._next[index] = following[0]
                    behind.append(self._past_block[following[0]])
                self._past_block[index] = union(behind)

    def _adds(self, node: Node) -> bool:
        """An addition, or `stack(terms)` that is only ever summed over its new axis."""
        if not isinstance(node.settings, Join):
            return True
        summed = ("sum", Reduce((node.settings.axis,)))
        following = self._readers[node.outputs[0]]
        return all(
            reader != _RETURNED and (self._nodes[reader].op, self._nodes[reader].settings) == summed
            for reader in following
        )

    def entered_by(self, start: int) -> int | None:
        """The addition that this value enters, if that is all it feeds and it gets there unactivated."""
        region, pending, exits = {start}, [start], set()
        while pending:
            value = pending.pop()
            for index in self._readers.get(value, ()):
                if index == _RETURNED or index in self._topology.vertex_of:
                    return None
                if index in self._topology.merging:
                    if index not in self._past_block or self._ancestry[value].is_activated:
                        return None
                    exits.add(index)
                else:
                    pending += [output for output in self._nodes[index].outputs if output not in region]
                    region.update(self._nodes[index].outputs)
        return exits.pop() if len(exits) == 1 else None

    def is_activated_for(self, layer: Node) -> bool:
        """Whether an activation feeds this layer alone. One that another branch reads too is in neither's term."""
        topology, value = self._topology, self._topology.carriers(layer)[0]
        while len(self._readers[value]) == 1:
            index = topology.trace.values[value].producer
            if index is None or index in topology.vertex_of or index in topology.merging:
                break
            carriers = _without_statistics(topology, self._nodes[index])
            if _is_nonlinear(self._nodes[index], carriers):
                return True
            value = carriers[0]
        return False

    def has_term_past_block(self, first: int, feed: int) -> bool:
        """Whether a term of the chain from this addition on has crossed two layers since it left all of `feed`."""
        index: int | None = first
        while index is not None and is_subset(feed, self._past_block[index]):
            terms = self._topology.carriers(self._nodes[index])
            if any(is_subset(feed, self._ancestry[term].past_block) for term in terms):
                return True
            index = self._next.get(index)
        return False
