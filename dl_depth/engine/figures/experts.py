"""Mixtures of experts, found from the dataflow: what one token uses of them, and what is computed only to be masked.

A *router* is a linear layer of whose outputs a top-k picks some. Its *family* is all that is computed from its scores
alone: weights, indices and masks. Experts are *routed* if the indices pick their rows or their weights, and *masked*
if they all run and a mask from the family multiplies their inputs or results.
"""

import heapq
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from dl_depth.engine.graph.settings import Join, Mix, Product
from dl_depth.engine.graph.trace import MULTIPLYING, REARRANGING, Kind, Node, Trace

_CHOOSING = ("topk", "argmax", "max")
_MAKING_MASKS = ("scatter", "scatter_add", "index_put", "one_hot", "eq", "ne", "ge", "gt", "le", "lt")
_COMBINING = ("index_add", "index_put", "scatter", "scatter_add", "scatter_reduce")


class Routing(NamedTuple):
    trace: Trace  # in which masked experts cost as routed ones
    masked_macs: int
    active_parameters: int


class _Router(NamedTuple):
    node: int
    experts: int
    chosen: int


def find_routing(trace: Trace) -> Routing:
    total = sum(parameter.elements for parameter in trace.parameters)
    choices = [index for index, node in enumerate(trace.nodes) if node.op in _CHOOSING]
    if not choices:
        return Routing(trace, 0, total)
    flow, nodes = _Dataflow(trace), list(trace.nodes)
    experts: dict[int, _Router] = {}  # each parameter of an expert, with its router
    # Of two choices among one router's scores, the first routes.
    routers = {router.node: router for router in map(flow.router_of, reversed(choices)) if router}
    for router in routers.values():
        mixture = _Mixture(flow, router)
        masked = mixture.masked()
        for index in masked:
            nodes[index] = nodes[index]._replace(macs=trace.nodes[index].macs * router.chosen // router.experts)
        experts |= dict.fromkeys(flow.parameters_of(flow.weights_read(masked)) or mixture.routed(), router)
    saved = trace.macs - sum(node.macs for node in nodes)
    unrouted = sum(
        trace.parameters[index].elements * Fraction(router.experts - router.chosen, router.experts)
        for index, router in experts.items()
    )
    return Routing(trace._replace(nodes=tuple(nodes)) if saved else trace, saved, total - int(unrouted))


class _Dataflow:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.readers: defaultdict[int, list[int]] = defaultdict(list)
        for index, node in enumerate(trace.nodes):
            for value in node.operands:
                self.readers[value].append(index)

    def size(self, value: int) -> int:
        return math.prod(self.trace.values[value].shape)

    def varying(self, values: Iterable[int]) -> list[int]:
        return [value for value in values if self.trace.values[value].varies]

    def router_of(self, choice: int) -> _Router | None:
        values, nodes = self.trace.values, self.trace.nodes
        node = nodes[choice]
        scores = value = node.inputs[0]
        shape = values[scores].shape
        if not shape or (isinstance(node.settings, Mix) and tuple(node.settings.axes) != (len(shape) - 1,)):
            return None
        while (producer := values[value].producer) is not None:
            source = nodes[producer]
            if source.kind in MULTIPLYING:
                is_router = isinstance(source.settings, Product) and source.settings.out_features == shape[-1]
                chosen = self.size(node.outputs[0]) * shape[-1] // max(self.size(scores), 1)
                if is_router and self.weights_read([producer]) and 0 < chosen < shape[-1]:
                    return _Router(producer, shape[-1], chosen)
                break
            if not (earlier := self.varying(source.inputs)):
                break
            value = earlier[0]
        return None

    def parameter_behind(self, value: int) -> int | None:
        """Returns the parameter's value, if this one is a rearranged or picked part of it, perhaps plus an adapter."""
        values, nodes = self.trace.values, self.trace.nodes
        while values[value].parameter is None:
            producer = values[value].producer
            node = None if producer is None else nodes[producer]
            if node is None or not node.inputs:
                return None
            if node.kind in (*REARRANGING, Kind.GATHER):
                value = node.inputs[0]
            elif (adapted := self._adapted_weight(node)) is not None:
                value = adapted
            else:
                return None
        return value

    def _adapted_weight(self, node: Node) -> int | None:
        """Returns the parameter's value to which this node adds a change that no input affects, as LoRA does."""
        values = self.trace.values
        if node.kind not in (Kind.SUM, Kind.PRODUCT) or self.varying(node.operands):
            return None
        terms = node.inputs if node.kind is Kind.SUM else node.extras
        shape = values[node.outputs[0]].shape
        return next(
            (term for term in terms if values[term].parameter is not None and values[term].shape == shape), None
        )

    def weights_read(self, indices: Iterable[int]) -> set[int]:
        operands = (value for index in indices for value in self.trace.nodes[index].operands)
        return {found for found in map(self.parameter_behind, operands) if found is not None}

    def parameters_of(self, weights: Iterable[int]) -> set[int]:
        return {index for value in weights if (index := self.trace.values[value].parameter) is not None}

    @cached_property
    def _numbered(self) -> dict[tuple[str, str, int], list[int]]:
        """The parameters of one size whose paths differ in one number, by what stands around that."""
        found = defaultdict(list)
        for index in range(len(self.trace.parameters)):
            for key in self._around_numbers(index):
                found[key].append(index)
        return found

    def _around_numbers(self, index: int) -> list[tuple[str, str, int]]:
        name, size = self.trace.parameters[index][:2]
        return [(name[: number.start()], name[number.end() :], size) for number in re.finditer(r"\d+", name)]

    def counterparts(self, index: int, count: int) -> list[int]:
        """This parameter in each module of the innermost list that has `count` of them."""
        lists = (self._numbered[key] for key in reversed(self._around_numbers(index)))
        return next((found for found in lists if len(found) == count), [])

    def spread(self, start: Iterable[int], admits: Callable[[Node, set[int]], bool]) -> tuple[list[int], set[int]]:
        """The nodes that follow from these values as far as `admits` allows, and all their values."""
        reached, found = set(start), []
        pending = sorted({index for value in reached for index in self.readers[value]})
        seen = set(pending)
        while pending:
            index = heapq.heappop(pending)
            node = self.trace.nodes[index]
            if admits(node, reached):
                found.append(index)
                reached.update(node.outputs)
                for reader in {reader for value in node.outputs for reader in self.readers[value]} - seen:
                    seen.add(reader)
                    heapq.heappush(pending, reader)
        return found, reached

    def only_for(self, value: int, reader: int) -> list[int]:
        """The nodes whose results serve only to compute this operand of this node."""
        values, nodes = self.trace.values, self.trace.nodes
        inside, pending = {reader}, [-first] if (first := values[value].producer) is not None else []
        while pending:
            index = -heapq.heappop(pending)
            if index not in inside and all(inside.issuperset(self.readers[out]) for out in nodes[index].outputs):
                inside.add(index)
                for operand in self.varying(nodes[index].operands):
                    if (producer := values[operand].producer) is not None:
                        heapq.heappush(pending, -producer)
        return sorted(inside - {reader})


class _Mixture:
    def __init__(self, flow: _Dataflow, router: _Router) -> None:
        self._flow, self._router, self._nodes = flow, router, flow.trace.nodes
        members, self._family = flow.spread(self._nodes[router.node].outputs, self._is_of_scores_alone)
        self._chosen = set[int]()  # what depends on the top-k
        self._masks: set[int] = set()
        for index in members:
            node = self._nodes[index]
            if node.op in _CHOOSING and flow.router_of(index):
                self._chosen.update(node.outputs if node.op == "topk" else node.outputs[-1:])
            elif not self._chosen.isdisjoint(node.operands):
                self._chosen.update(node.outputs)
                is_mask = node.op in _MAKING_MASKS or not self._masks.isdisjoint(node.operands)
                if is_mask and node.kind is not Kind.GATHER and node.op != "nonzero":
                    self._masks.update(node.outputs)
        self._users = sorted({index for value in self._chosen for index in flow.readers[value]} - set(members))

    def _is_of_scores_alone(self, node: Node, reached: set[int]) -> bool:
        table = self._flow.parameter_behind(node.inputs[0]) if node.kind is Kind.GATHER and node.inputs else None
        if node.kind in MULTIPLYING or (table is not None and len(self._flow.trace.values[table].shape) > 1):
            return False  # it uses the scores, or picks an expert's weights by them
        return reached.issuperset(self._flow.varying(node.operands))

    def masked(self) -> list[int]:
        """The nodes of experts that all run. None of their data may be picked by the router."""
        flow, found = self._flow, set()
        tokens = flow.size(self._nodes[self._router.node].outputs[0]) // self._router.experts
        for index in self._users:
            node = self._nodes[index]
            masks = [value for value in node.inputs if value in self._masks]
            data = [value for value in flow.varying(node.inputs) if value not in self._family]
            if node.kind not in (Kind.MULTIPLY, Kind.PRODUCT) or len(masks) != 1 or len(data) != 1:
                continue
            before = flow.only_for(data[0], index)
            if any(not self._chosen.isdisjoint(self._nodes[earlier].operands) for earlier in before):
                continue
            is_one_expert = flow.size(masks[0]) == tokens
            if is_one_expert or any(map(self._joins_all, before)) or any(map(self._runs_all, before)):
                found.update(before)
            elif node.kind is Kind.MULTIPLY and flow.size(masks[0]) == tokens * self._router.experts:
                after = self._downstream(node)
                if any(map(self._runs_all, after)):
                    found.update(after)
        return sorted(found) if any(self._nodes[index].macs for index in found) else []

    def _joins_all(self, index: int) -> bool:
        node = self._nodes[index]
        return isinstance(node.settings, Join) and len(node.inputs) == self._router.experts

    def _runs_all(self, index: int) -> bool:
        """Whether this is a product with the whole stack of experts' weights."""
        flow, node = self._flow, self._nodes[index]
        if node.kind is not Kind.PRODUCT or flow.varying(node.extras):
            return False
        weights = ((value, whole) for value in node.inputs if (whole := flow.parameter_behind(value)) is not None)
        return any(self._is_stack(whole) and flow.size(value) >= flow.size(whole) for value, whole in weights)

    def _is_stack(self, value: int) -> bool:
        shape = self._flow.trace.values[value].shape
        return len(shape) == 3 and shape[0] == self._router.experts

    def _downstream(self, entry: Node) -> list[int]:
        """What is computed from the entry's results, until the experts' outputs are brought together."""
        flow = self._flow

        def admits(node: Node, reached: set[int]) -> bool:
            is_closed = all(value in reached or value in self._family for value in flow.varying(node.operands))
            is_norm = node.op == "mean"
            return is_closed and node.op not in _COMBINING and (node.kind is not Kind.REDUCE or is_norm)

        return flow.spread(entry.outputs, admits)[0]

    def routed(self) -> set[int]:
        """The parameters of all the experts, of which only some may have run."""
        flow, values, count = self._flow, self._flow.trace.values, self._router.experts
        weights: set[int] = set()
        for index in self._users:
            entry = self._nodes[index]
            if entry.kind is Kind.GATHER and flow.parameter_behind(entry.outputs[0]) is not None:
                weights |= flow.weights_read([index])
            elif entry.kind in (Kind.GATHER, Kind.PRODUCT):
                weights |= flow.weights_read([index, *self._downstream(entry)])
        if any(map(self._is_stack, weights)):
            return flow.parameters_of(value for value in weights if values[value].shape[:1] == (count,))
        return {other for index in flow.parameters_of(weights) for other in flow.counterparts(index, count)}
