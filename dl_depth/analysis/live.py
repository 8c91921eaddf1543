"""The work that counts: it reaches an output or steers the pass, and is fed by more than constant zeros."""

from typing import NamedTuple

from dl_depth.graph.trace import MULTIPLYING, Kind, Node, Trace

# Weights add nothing to what these are fed. The others must be fed zeros alone, since a learned query is data.
_WITH_WEIGHTS = frozenset((*MULTIPLYING, Kind.MULTIPLY, Kind.NORM, Kind.ACTIVATION))
_MAY_MAKE_DATA = frozenset((Kind.OTHER, Kind.GATHER, Kind.UNKNOWN))


class Live(NamedTuple):
    macs: int
    params: int


def find_live(trace: Trace) -> Live:
    starved, needed, macs = set(trace.zeros), {*trace.outputs, *trace.read}, 0
    for node in trace.nodes if starved else ():
        if _is_starved(trace, node, starved):
            starved.update(node.outputs)
    for node in reversed(trace.nodes):
        if not needed.isdisjoint(node.outputs) and starved.isdisjoint(node.outputs):
            needed.update(node.operands)
            macs += node.macs
    read = {trace.values[value].parameter for value in needed}
    return Live(macs, sum(own.elements for index, own in enumerate(trace.parameters) if index in read))


def _is_starved(trace: Trace, node: Node, starved: set[int]) -> bool:
    if starved.isdisjoint(node.inputs) or node.kind in _MAY_MAKE_DATA:
        return False
    others = [trace.values[value] for value in node.operands if value not in starved]
    if node.kind in _WITH_WEIGHTS:
        is_data = node.inputs[0] in starved or node.kind in (Kind.MULTIPLY, Kind.PRODUCT)
        return is_data and not any(value.varies for value in others)
    return not others and not (node.kind is Kind.SUM and any(number for _, number in node.options))
