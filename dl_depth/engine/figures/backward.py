"""What a model's own code does to its gradients. Every other derivative follows from the forward pass."""

from collections.abc import Iterator, Sequence

from dl_depth.engine.figures.spelling import respelled
from dl_depth.engine.figures.traits import shown
from dl_depth.engine.graph.trace import REARRANGING, Phase, Trace
from dl_depth.support.records import Record


class GradientRule(Record, frozen=True):
    after: list[str]  # the nearest weight layers that the gradient comes back from; none if it is the loss's
    does: str


def custom_operators(trace: Trace, nodes: Sequence[int]) -> Iterator[tuple[int, str]]:
    """Each node's result, and the node in words. Those that feed no gradient, as in logging, are left out."""
    needed = trace.reaching() if nodes else set()
    for node in (respelled(trace, trace.nodes[index]) for index in nodes):
        if node.kind not in REARRANGING and not needed.isdisjoint(node.outputs):
            op, options = ("mul", (("other", -1),)) if node.op == "neg" else (node.op, node.options)
            yield node.outputs[0], " ".join([op, *(shown(item) for _, item in options)])


def gradient_rules(trace: Trace) -> list[GradientRule]:
    arrives_from: dict[int, frozenset[str]] = {}
    for node in trace.nodes if trace.custom_backward else ():
        if node.phase is Phase.BACKWARD:
            earlier = frozenset[str]().union(*(arrives_from.get(value, ()) for value in node.operands))
            nearest = frozenset([trace.calls[node.call].module]) if node.macs else earlier
            arrives_from.update(dict.fromkeys(node.outputs, nearest))
    return [GradientRule(sorted(arrives_from.get(value, ())), does) for value, does in trace.custom_backward]
