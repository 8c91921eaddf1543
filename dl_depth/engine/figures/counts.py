"""The metrics that need no row of the layer table, by their names. Each is worked out when it is first asked for."""

from functools import cached_property

from dl_depth.engine.figures import memory
from dl_depth.engine.figures.depth.topology import Topology
from dl_depth.engine.figures.experts import find_routing
from dl_depth.engine.figures.layers import LayerTable
from dl_depth.engine.graph.trace import MULTIPLYING, Kind, Node, Trace

# Weights add nothing to what these are fed. The others must be fed zeros alone, since a learned query is data.
_WITH_WEIGHTS = frozenset((*MULTIPLYING, Kind.MULTIPLY, Kind.NORM, Kind.ACTIVATION))
_MAY_MAKE_DATA = frozenset((Kind.OTHER, Kind.GATHER, Kind.UNKNOWN))


class Counts:
    def __init__(self, trace: Trace) -> None:
        self.routing = find_routing(trace)
        self.trace = self.routing.trace

    @cached_property
    def table(self) -> LayerTable:
        return LayerTable(Topology(self.trace))

    @cached_property
    def _live(self) -> tuple[int, int] | tuple[None, None]:
        """Unknown for a pass that stopped early, or that returns no tensor."""
        return _find_live(self.trace) if self.trace.outputs else (None, None)

    params = property(lambda self: sum(parameter.elements for parameter in self.trace.parameters))
    trainable_params = property(lambda self: sum(it.elements for it in self.trace.parameters if it.trainable))
    active_params = property(lambda self: self.routing.active_parameters)
    macs = cached_property(lambda self: self.trace.macs)
    flops = property(lambda self: 2 * self.macs)
    live_macs = property(lambda self: self._live[0])
    live_params = property(lambda self: self._live[1])
    nominal_depth = property(lambda self: self.table.paths.nominal)
    effective_depth = property(lambda self: self.table.paths.effective)
    shortest_depth = property(lambda self: self.table.paths.shortest)
    activation_memory = property(lambda self: memory.peak_bytes(self.trace))


def _find_live(trace: Trace) -> tuple[int, int]:
    """The MACs and parameters that reach an output or steer the pass, and are fed by more than constant zeros."""
    starved, needed, macs = set(trace.zeros), {*trace.outputs, *trace.read}, 0
    for node in trace.nodes if starved else ():
        if _is_starved(trace, node, starved):
            starved.update(node.outputs)
    for node in reversed(trace.nodes):
        if not needed.isdisjoint(node.outputs) and starved.isdisjoint(node.outputs):
            needed.update(node.operands)
            macs += node.macs
    read = {trace.values[value].parameter for value in needed}
    return macs, sum(own.elements for index, own in enumerate(trace.parameters) if index in read)


def _is_starved(trace: Trace, node: Node, starved: set[int]) -> bool:
    if starved.isdisjoint(node.inputs) or node.kind in _MAY_MAKE_DATA:
        return False
    others = [trace.values[value] for value in node.operands if value not in starved]
    if node.kind in _WITH_WEIGHTS:
        is_data = node.inputs[0] in starved or node.kind in (Kind.MULTIPLY, Kind.PRODUCT)
        return is_data and not any(value.varies for value in others)
    return not others and not (node.kind is Kind.SUM and any(number for _, number in node.options))
