"""Projection shortcuts (rule 6 of docs/depth.md), and the ancestry of values that the rule rests on.

A projection shortcut is a 1x1 convolution or linear layer that is alone in its term of a sum, while another term has
crossed a *block*: two layers with a nonlinearity between them. Vertices and frontiers are those of `topology.py`.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dl_depth.engine.figures.depth.bitsets import is_subset, union
from dl_depth.engine.figures.depth.topology import Topology
from dl_depth.engine.graph.settings import Convolution, Join, Reduce
from dl_depth.engine.graph.trace import Kind, Node, Trace

_NONLINEAR = (Kind.ACTIVATION, Kind.ATTENTION, Kind.RECURRENT)
_PRODUCTS = (Kind.MULTIPLY, Kind.PRODUCT)
_BROADCASTING = (Kind.SUM, Kind.MULTIPLY)
_RETURNED = -1  # in place of a node that reads a value
_KEPT = -1  # in place of the last node that reads a value
_SUM = Kind.SUM  # looking up a member of an enum is slow


class Ancestry(NamedTuple):
    """The vertices that a value descends from, as bitsets, by what lies between."""

    any: int = 0
    past_layer: int = 0
    past_nonlinearity: int = 0  # a layer, then a nonlinearity
    past_block: int = 0  # a layer, a nonlinearity, then another layer
    is_activated: bool = False  # a nonlinearity stands between its frontier and it


_NO_ANCESTRY = Ancestry()


def trace_ancestry(topology: Topology) -> list[Ancestry]:
    """Returns the ancestry of each value that is added or stacked, by a forward dataflow analysis.

    That of any other value is dropped once it has been read, since each grows with the depth.
    """
    trace = topology.trace
    ancestry = [_NO_ANCESTRY] * len(trace.values)
    if not topology.merging:
        return ancestry  # no two paths ever meet
    for value in trace.inputs:
        ancestry[value] = Ancestry(topology.frontier[value])
    last_read = {value: index for index, node in enumerate(trace.nodes) for value in node.carriers + node.selectors}
    last_read |= {value: _KEPT for node in trace.nodes if _may_add(trace, node) for value in node.inputs}

    for index, node in enumerate(trace.nodes):
        carriers = _carriers_without_statistics(topology, node)
        if not carriers:
            continue
        state = ancestry[carriers[0]]
        for value in carriers[1:]:
            if ancestry[value] != state:
                state = Ancestry._make(map(operator.or_, state, ancestry[value]))

        is_layer = index in topology.vertex_of
        if is_layer:  # every ancestor moves one step further back
            state = Ancestry(
                any=state.any | 1 << topology.leader(topology.vertex_of[index]),
                past_layer=state.any,
                past_nonlinearity=state.past_nonlinearity,
                past_block=state.past_nonlinearity,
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


def _may_add(trace: Trace, node: Node) -> bool:
    """Returns whether this is an addition, or a stack that may be summed later, even one spelled with `cat`."""
    if type(node.settings) is not Join:
        return node.kind is _SUM
    return trace.values[node.outputs[0]].shape[node.settings.axis] == len(node.inputs) or node.settings.is_new_axis


def _is_nonlinear(node: Node, carriers: Sequence[int]) -> bool:
    """Returns whether the node is nonlinear in its carriers, as an activation is, or a product of two of them."""
    return node.kind in _NONLINEAR or (len(carriers) > 1 and node.kind in _PRODUCTS)


def _carriers_without_statistics(topology: Topology, node: Node) -> Sequence[int]:
    """Returns the node's carriers, less one that is only a statistic of the other.

    A tensor's own mean or deviation, broadcast back over it, is a norm spelled out and no activation.
    """
    carriers = topology.carriers(node)
    if len(carriers) != 2 or node.kind not in _BROADCASTING:
        return carriers
    first, second = carriers
    if topology.frontier[first] != topology.frontier[second]:
        return carriers
    first_size = math.prod(topology.trace.values[first].shape)
    second_size = math.prod(topology.trace.values[second].shape)
    if first_size == second_size:
        return carriers
    return carriers[:1] if first_size > second_size else carriers[1:]


def find_projections(topology: Topology, ancestry: list[Ancestry]) -> set[int]:
    """Returns the vertices of the projection shortcuts, which have length 0."""
    if not topology.merging:
        return set()
    sums = _Sums(topology, ancestry)
    fused = {topology.leader(vertex) for vertex in topology.node_of if topology.leader(vertex) != vertex}
    found = set()
    for vertex, feed in topology.feed.items():
        node = topology.trace.nodes[topology.node_of[vertex]]
        is_one_by_one = isinstance(node.settings, Convolution) and set(node.settings.kernel_size) == {1}
        if vertex in fused or not (node.kind is Kind.PRODUCT or is_one_by_one):
            continue
        addition = sums.addition_entered_by(node.outputs[0])
        if addition is not None and sums.has_term_past_block(addition, feed) and not sums.has_own_activation(node):
            found.add(vertex)
    return found


class _Sums:
    """The chains of additions in a trace, such as `a + b + c`, and the ways into them. Additions are node indices."""

    def __init__(self, topology: Topology, ancestry: list[Ancestry]) -> None:
        self._topology = topology
        self._ancestry = ancestry
        self._nodes = topology.trace.nodes
        # For each value, the nodes through which its paths go on to an output.
        self._readers: dict[int, list[int]] = defaultdict(list, {value: [_RETURNED] for value in topology.ends})
        # For each addition, the next one in its chain, and what lies a block behind any term from there on.
        self._next_addition: dict[int, int] = {}
        self._past_block: dict[int, int] = {}
        self._sweep_backward()

    def _sweep_backward(self) -> None:
        """Finds the readers of each value, and links the additions into chains."""
        readers = self._readers
        for index in reversed(range(len(self._nodes))):
            node = self._nodes[index]
            if readers.keys().isdisjoint(node.outputs):
                continue
            carriers = self._topology.carriers(node)
            distinct_carriers = carriers if len(carriers) == 1 else dict.fromkeys(carriers)
            for value in distinct_carriers:
                readers[value].append(index)
            if _may_add(self._topology.trace, node) and self._really_adds(node):
                following = readers[node.outputs[0]]
                behind = [self._ancestry[value].past_block for value in carriers]
                if len(following) == 1 and following[0] in self._past_block:
                    self._next_addition[index] = following[0]
                    behind.append(self._past_block[following[0]])
                self._past_block[index] = union(behind)

    def _really_adds(self, node: Node) -> bool:
        """Returns whether this is an addition, or a stack that is only ever summed or averaged over its terms."""
        if not isinstance(node.settings, Join):
            return True
        summed = [(op, Reduce((node.settings.axis,))) for op in ("sum", "mean")]
        return all(
            reader != _RETURNED and (self._nodes[reader].op, self._nodes[reader].settings) in summed
            for reader in self._readers[node.outputs[0]]
        )

    def addition_entered_by(self, start: int) -> int | None:
        """Returns the addition that this value enters, if that is all it feeds and it gets there unactivated."""
        seen = {start}
        pending = [start]
        additions = set()
        while pending:
            value = pending.pop()
            for index in self._readers.get(value, ()):
                if index == _RETURNED or index in self._topology.vertex_of:
                    return None
                if index in self._topology.merging:
                    is_addition = index in self._past_block
                    if not is_addition or self._ancestry[value].is_activated:
                        return None
                    additions.add(index)
                else:
                    pending += [output for output in self._nodes[index].outputs if output not in seen]
                    seen.update(self._nodes[index].outputs)
        return additions.pop() if len(additions) == 1 else None

    def has_own_activation(self, layer: Node) -> bool:
        """Returns whether an activation feeds this layer alone.

        One that another branch reads too is in neither's term.
        """
        topology = self._topology
        value = topology.carriers(layer)[0]
        while len(self._readers[value]) == 1:
            index = topology.trace.values[value].producer
            if index is None or index in topology.vertex_of or index in topology.merging:
                break
            carriers = _carriers_without_statistics(topology, self._nodes[index])
            if _is_nonlinear(self._nodes[index], carriers):
                return True
            value = carriers[0]
        return False

    def has_term_past_block(self, addition: int, feed: int) -> bool:
        """Returns whether a term of the chain, from this addition on, has crossed a block since all of `feed`."""
        index: int | None = addition
        while index is not None and is_subset(feed, self._past_block[index]):
            terms = self._topology.carriers(self._nodes[index])
            if any(is_subset(feed, self._ancestry[term].past_block) for term in terms):
                return True
            index = self._next_addition.get(index)
        return False
