"""What a model's own code does to its gradients. Every other derivative follows from the forward pass."""

from collections.abc import Iterator, Sequence

from dl_depth.engine.figures.spelling import respelled, show_option
from dl_depth.engine.graph.trace import REARRANGING, Node, Phase, Trace
from dl_depth.support.records import Record


class GradientRule(Record, frozen=True):
    """One operator that the model's own code applies to a gradient, as in gradient reversal."""

    after: list[str]  # the nearest weight layers that the gradient comes back from; none if it is the loss's
    does: str  # the operator and its options, in words


def custom_operators(trace: Trace, nodes: Sequence[int]) -> Iterator[tuple[int, str]]:
    """Yields the result of each of these nodes, with the node in words.

    Views and copies are left out, and so are nodes that feed no gradient, as in logging.
    """
    if not nodes:
        return
    needed = trace.reaching()
    for index in nodes:
        node = respelled(trace, trace.nodes[index])
        if node.kind not in REARRANGING and not needed.isdisjoint(node.outputs):
            yield node.outputs[0], _in_words(node)


def _in_words(node: Node) -> str:
    if node.op == "neg":
        return "mul -1"
    return " ".join([node.op, *(show_option(value) for _, value in node.options)])


def gradient_rules(trace: Trace) -> list[GradientRule]:
    """Returns each change that the model's own code makes to a gradient, with the layers that it comes back from."""
    if not trace.custom_backward:
        return []
    arrives_from: dict[int, frozenset[str]] = {}
    for node in trace.nodes:
        if node.phase is not Phase.BACKWARD:
            continue
        if node.macs:
            nearest = frozenset([trace.calls[node.call].module])
        else:
            nearest = frozenset[str]().union(*(arrives_from.get(value, ()) for value in node.operands))
        arrives_from.update(dict.fromkeys(node.outputs, nearest))
    return [GradientRule(sorted(arrives_from.get(value, ())), does) for value, does in trace.custom_backward]
