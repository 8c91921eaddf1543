"""Finds in a trace the attention whose scores serve nothing but its own result. This file needs no torch."""

import math
from typing import NamedTuple

from dl_depth.engine.graph.trace import MULTIPLYING, REARRANGING, Kind, Node, Trace
from dl_depth.features.speedups.dataflow import Dataflow
from dl_depth.features.speedups.result import Withheld
from dl_depth.support.records import grouped

FUSED_KIND, FUSED_TITLE = "fused_attention", "Fuse attention"
_PRODUCTS = ("matmul", "bmm", "baddbmm", "mm")
_MOST_STEPS = 12  # between a softmax and a product of the same attention
_ON_SCORES = ("mul", "div", "add", "sub", "masked_fill", "where")


class Site(NamedTuple):
    """A line whose product of queries and keys can be fused in every one of its calls."""

    source: str
    modules: list[str]
    may_be_causal: bool  # each call has masks of constants only, which rule out as many pairs as a causal one


class _Attention(NamedTuple):
    product: int  # the node that makes the scores
    is_fusable: bool
    may_be_causal: bool


def fusable_sites(flow: Dataflow) -> list[Site]:
    """Returns the lines at which attention could be fused. An edit changes every call, so one that cannot bars it."""
    trace = flow.trace
    sites = []
    for source, calls in grouped(_attentions(flow), lambda call: trace.nodes[call.product].source).items():
        if source and all(call.is_fusable for call in calls):
            modules = flow.modules_of(call.product for call in calls)
            sites.append(Site(source, modules, all(call.may_be_causal for call in calls)))
    return sites


def withheld_attention(source: str, reason: str) -> Withheld:
    return Withheld(FUSED_KIND, FUSED_TITLE, source, reason)


def unfusable_attention(flow: Dataflow, sites: list[Site]) -> list[Withheld]:
    """Returns each line with attention that is no site, and why."""
    trace = flow.trace
    reasons: dict[str, str] = {}
    for index, node in enumerate(trace.nodes):
        if node.op != "softmax" or len(trace.values[node.outputs[0]].shape) < 3:
            continue
        before, after = _way_to_product(flow, index, onward=False), _way_to_product(flow, index, onward=True)
        source = before[-1].source if before and after else None
        if source and all(source != site.source for site in sites):
            odd = [step.op for step in before[:-1] + after[:-1] if not _keeps_scores(trace, step, node.outputs[0])]
            needed = "its weights are returned, stored or used again"
            reasons.setdefault(source, f"the fused call has no `{odd[0]}` step" if odd else needed)
    return [withheld_attention(source, reason) for source, reason in reasons.items()]


def _way_to_product(flow: Dataflow, softmax: int, *, onward: bool) -> list[Node]:
    """Returns the shortest way from a softmax to a product over tensors of its size, or nothing if there is none."""
    trace = flow.trace
    size = math.prod(trace.values[trace.nodes[softmax].outputs[0]].shape)
    ways, seen = [[trace.nodes[softmax]]], {softmax}
    for way in ways:
        if way[-1].op in _PRODUCTS:
            return way[1:]
        if way[-1].kind in MULTIPLYING or len(way) > _MOST_STEPS:
            continue
        for value in way[-1].outputs if onward else way[-1].operands:
            if math.prod(trace.values[value].shape) == size:
                for index in flow.readers[value] if onward else [trace.values[value].producer]:
                    if index is not None and index not in seen:
                        seen.add(index)
                        ways.append([*way, trace.nodes[index]])
    return []


def lines_that_need_scores(trace: Trace) -> set[str | None]:
    """Returns the lines of the attention whose scores or weights serve something else too."""
    return {trace.nodes[call.product].source for call in _attentions(Dataflow(trace)) if not call.is_fusable}


def _attentions(flow: Dataflow) -> list[_Attention]:
    """Returns each product of two activations whose result goes through a softmax, element by element."""
    trace = flow.trace
    if not any("softmax" in node.op for node in trace.nodes):
        return []
    needed = flow.needed_nodes()
    found = []
    for index, node in enumerate(trace.nodes):
        if node.op in _PRODUCTS and index in needed and (attention := _followed(flow, index, needed)):
            found.append(attention)
    return found


def _followed(flow: Dataflow, product: int, needed: set[int]) -> _Attention | None:
    """Follows a product's result to the next product. It returns None unless a softmax lies on the way."""
    trace = flow.trace
    value = trace.nodes[product].outputs[0]
    has_softmax = False
    is_fusable = True
    masks = []
    while True:
        readers = [index for index in flow.readers[value] if index in needed]
        if not has_softmax:
            readers = [index for index in readers if not _is_subtracted_maximum(flow, index, value)]
        is_fusable &= len(readers) == 1 and not flow.escapes(value)
        onward = [index for index in readers if _keeps_scores(trace, trace.nodes[index], value)]
        if not onward:
            break
        node = trace.nodes[onward[0]]
        has_softmax |= node.op == "softmax"
        others = [trace.values[other] for other in node.operands if other != value]
        if any(len(other.shape) > 1 and other.shape[-1] > 1 for other in others):
            is_constant = not any(other.varies or other.learned for other in others)
            masks.append(is_constant and _has_causal_share(trace, onward[0]))
        value = node.outputs[0]
    if not has_softmax:
        return None
    ends_in_product = bool(readers) and trace.nodes[readers[0]].op in _PRODUCTS
    return _Attention(product, is_fusable and ends_in_product, masks == [True])


def _is_subtracted_maximum(flow: Dataflow, index: int, scores: int) -> bool:
    """Returns whether a node finds the scores' maximum, only for it to be subtracted from them."""
    node = flow.trace.nodes[index]
    if node.op not in ("amax", "max") or any(flow.readers[indices] for indices in node.outputs[1:]):
        return False
    while len(readers := flow.readers[node.outputs[0]]) == 1 and not flow.escapes(node.outputs[0]):
        node = flow.trace.nodes[readers[0]]
        if node.op != "detach":
            return node.op == "sub" and node.inputs[0] == scores
    return False


def _keeps_scores(trace: Trace, node: Node, value: int) -> bool:
    """Returns whether a node gives one result for each score that it reads."""
    is_known = node.kind in REARRANGING or node.op in (*_ON_SCORES, "softmax") or node.called == "dropout"
    if not is_known or len(node.outputs) != 1 or node.kind is Kind.PRODUCT:
        return False
    return math.prod(trace.values[node.outputs[0]].shape) == math.prod(trace.values[value].shape)


def _has_causal_share(trace: Trace, index: int) -> bool:
    queries, keys = trace.values[trace.nodes[index].outputs[0]].shape[-2:]
    mask = trace.masks.get(index)
    return mask is not None and queries == keys and math.isclose(mask.share, (keys - 1) / (2 * keys))
