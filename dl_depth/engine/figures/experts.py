"""Mixtures of experts, found from the dataflow: what one token uses of them, and what is computed only to be masked.

A *router* is a linear layer of whose outputs a top-k picks some. Its *family* is all that is computed from its scores
alone: weights, indices and masks. Experts are *routed* if the indices pick their rows or their weights, and *masked*
if they all run and a mask from the family multiplies their inputs or results.

Nodes, values and parameters are given by their indices in the trace.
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

_Pattern = tuple[str, str, int]  # what stands before and after one number in a parameter's path, and its size


class Routing(NamedTuple):
    """What a model's mixtures of experts change in its counts."""

    trace: Trace  # in which masked experts cost as routed ones
    masked_macs: int  # those that were computed only to be masked
    active_parameters: int  # those that one token uses


class _Router(NamedTuple):
    node: int
    experts: int
    chosen: int  # how many of them each token goes to


def find_routing(trace: Trace) -> Routing:
    """Finds the mixtures of experts in a trace, and returns what they change. Without any, the trace stays as it is."""
    total_parameters = sum(parameter.elements for parameter in trace.parameters)
    choices = [index for index, node in enumerate(trace.nodes) if node.op in _CHOOSING]
    if not choices:
        return Routing(trace, 0, total_parameters)

    flow = _TraceWalker(trace)
    # Of two choices among one router's scores, the first routes.
    routers = {router.node: router for router in map(flow.router_of, reversed(choices)) if router}
    nodes = list(trace.nodes)
    router_of_parameter: dict[int, _Router] = {}
    for router in routers.values():
        mixture = _Mixture(flow, router)
        masked = mixture.masked_nodes()
        for index in masked:
            nodes[index] = nodes[index]._replace(macs=trace.nodes[index].macs * router.chosen // router.experts)
        parameters = flow.parameters_of(flow.weights_read(masked)) or mixture.routed_parameters()
        router_of_parameter |= dict.fromkeys(parameters, router)

    idle_parameters = sum(
        trace.parameters[index].elements * Fraction(router.experts - router.chosen, router.experts)
        for index, router in router_of_parameter.items()
    )
    masked_macs = trace.macs - sum(node.macs for node in nodes)
    if masked_macs:
        trace = trace._replace(nodes=tuple(nodes))
    return Routing(trace, masked_macs, total_parameters - int(idle_parameters))


class _TraceWalker:
    """A trace with the readers of each value, so that it can be walked both ways."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.readers: defaultdict[int, list[int]] = defaultdict(list)
        for index, node in enumerate(trace.nodes):
            for value in node.operands:
                self.readers[value].append(index)

    def size(self, value: int) -> int:
        """Returns the number of elements in a value."""
        return math.prod(self.trace.values[value].shape)

    def varying(self, values: Iterable[int]) -> list[int]:
        """Returns those of these values that depend on an input."""
        return [value for value in values if self.trace.values[value].varies]

    def router_of(self, choice: int) -> _Router | None:
        """Returns the router among whose scores this top-k or maximum chooses, if that is what it does."""
        node = self.trace.nodes[choice]
        scores = node.inputs[0]
        shape = self.trace.values[scores].shape
        if not shape or (isinstance(node.settings, Mix) and tuple(node.settings.axes) != (len(shape) - 1,)):
            return None  # it does not choose along the last axis
        product = self._product_behind(scores)
        if product is None:
            return None
        experts = shape[-1]
        settings = self.trace.nodes[product].settings
        if not isinstance(settings, Product) or settings.out_features != experts:
            return None
        chosen = self.size(node.outputs[0]) * experts // max(self.size(scores), 1)
        if self.weights_read([product]) and 0 < chosen < experts:
            return _Router(product, experts, chosen)
        return None

    def _product_behind(self, value: int) -> int | None:
        """Returns the nearest multiplying node behind a value, going back by the first operand that varies."""
        while (producer := self.trace.values[value].producer) is not None:
            node = self.trace.nodes[producer]
            if node.kind in MULTIPLYING:
                return producer
            earlier = self.varying(node.inputs)
            if not earlier:
                break
            value = earlier[0]
        return None

    def parameter_behind(self, value: int) -> int | None:
        """Returns the parameter's value, if this one is a rearranged or picked part of it, perhaps plus an adapter."""
        values = self.trace.values
        while values[value].parameter is None:
            producer = values[value].producer
            if producer is None:
                return None
            node = self.trace.nodes[producer]
            if not node.inputs:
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
        for term in terms:
            if values[term].parameter is not None and values[term].shape == values[node.outputs[0]].shape:
                return term
        return None

    def weights_read(self, nodes: Iterable[int]) -> set[int]:
        """Returns the values of the parameters that these nodes read, in whole or in part."""
        operands = (value for index in nodes for value in self.trace.nodes[index].operands)
        return {weight for weight in map(self.parameter_behind, operands) if weight is not None}

    def parameters_of(self, weights: Iterable[int]) -> set[int]:
        """Returns the parameters that these values are."""
        return {index for value in weights if (index := self.trace.values[value].parameter) is not None}

    def counterparts(self, parameter: int, count: int) -> list[int]:
        """Returns this parameter in each module of the innermost list that has `count` of them."""
        for pattern in reversed(self._patterns_of(parameter)):
            if len(self._parameters_by_pattern[pattern]) == count:
                return self._parameters_by_pattern[pattern]
        return []

    @cached_property
    def _parameters_by_pattern(self) -> dict[_Pattern, list[int]]:
        """The groups of parameters that have one size, and whose paths differ in one number."""
        found = defaultdict(list)
        for index in range(len(self.trace.parameters)):
            for pattern in self._patterns_of(index):
                found[pattern].append(index)
        return found

    def _patterns_of(self, index: int) -> list[_Pattern]:
        """Returns a pattern for each number in this parameter's path, from the outermost."""
        name = self.trace.parameters[index].name
        size = self.trace.parameters[index].elements
        return [(name[: number.start()], name[number.end() :], size) for number in re.finditer(r"\d+", name)]

    def forward_slice(
        self, start: Iterable[int], admits: Callable[[Node, set[int]], bool]
    ) -> tuple[list[int], set[int]]:
        """Returns the nodes that follow from these values as far as `admits` allows, and all their values.

        `admits` is asked about each node in the order they ran, with the values that have been reached before it.
        """
        reached = set(start)
        found = []
        pending = sorted({index for value in reached for index in self.readers[value]})  # a heap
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

    def computed_only_for(self, value: int, reader: int) -> list[int]:
        """Returns the nodes whose results serve only to compute this operand of this node."""
        values = self.trace.values
        last = values[value].producer
        if last is None:
            return []
        inside = {reader}
        pending = [-last]  # a heap of negated indices, so that a node is judged after all its readers
        while pending:
            index = -heapq.heappop(pending)
            node = self.trace.nodes[index]
            if index not in inside and all(inside.issuperset(self.readers[output]) for output in node.outputs):
                inside.add(index)
                for operand in self.varying(node.operands):
                    if (producer := values[operand].producer) is not None:
                        heapq.heappush(pending, -producer)
        return sorted(inside - {reader})


class _Mixture:
    """The experts of one router."""

    def __init__(self, flow: _TraceWalker, router: _Router) -> None:
        self._flow = flow
        self._router = router
        self._nodes = flow.trace.nodes
        family_nodes, self._family = flow.forward_slice(self._nodes[router.node].outputs, self._is_of_scores_alone)
        self._choices: set[int] = set()  # the values of the family that depend on the top-k
        self._masks: set[int] = set()  # those of them that are masks
        for index in family_nodes:
            self._note_choices(index)
        # The nodes outside the family that read a choice.
        self._users = sorted({index for value in self._choices for index in flow.readers[value]} - set(family_nodes))

    def _is_of_scores_alone(self, node: Node, reached: set[int]) -> bool:
        """Returns whether this node belongs to the family, given the values that do so far."""
        if node.kind in MULTIPLYING:
            return False  # it uses the scores
        if node.kind is Kind.GATHER and node.inputs:
            table = self._flow.parameter_behind(node.inputs[0])
            if table is not None and len(self._flow.trace.values[table].shape) > 1:
                return False  # it picks an expert's weights by them
        return reached.issuperset(self._flow.varying(node.operands))

    def _note_choices(self, index: int) -> None:
        """Notes which results of a node of the family depend on the top-k, and whether they are masks."""
        node = self._nodes[index]
        if node.op in _CHOOSING and self._flow.router_of(index):
            self._choices.update(node.outputs if node.op == "topk" else node.outputs[-1:])
        elif not self._choices.isdisjoint(node.operands):
            self._choices.update(node.outputs)
            is_mask = node.op in _MAKING_MASKS or not self._masks.isdisjoint(node.operands)
            if is_mask and node.kind is not Kind.GATHER and node.op != "nonzero":
                self._masks.update(node.outputs)

    def masked_nodes(self) -> list[int]:
        """Returns the nodes of experts that all run, only to be masked."""
        found = {index for user in self._users for index in self._nodes_masked_by(user)}
        if not any(self._nodes[index].macs for index in found):
            return []
        return sorted(found)

    def _nodes_masked_by(self, index: int) -> list[int]:
        """Returns the experts' nodes before or after this one, if it multiplies their data by a mask."""
        flow = self._flow
        node = self._nodes[index]
        if node.kind not in (Kind.MULTIPLY, Kind.PRODUCT):
            return []
        masks = [value for value in node.inputs if value in self._masks]
        data = [value for value in flow.varying(node.inputs) if value not in self._family]
        if len(masks) != 1 or len(data) != 1:
            return []
        before = flow.computed_only_for(data[0], index)
        if any(not self._choices.isdisjoint(self._nodes[earlier].operands) for earlier in before):
            return []  # the router picked some of that data, so the experts are routed

        tokens = flow.size(self._nodes[self._router.node].outputs[0]) // self._router.experts
        is_for_one_expert = flow.size(masks[0]) == tokens
        if is_for_one_expert or any(map(self._joins_all, before)) or any(map(self._runs_all, before)):
            return before  # it masks their results
        if node.kind is Kind.MULTIPLY and flow.size(masks[0]) == tokens * self._router.experts:
            after = self._downstream(node)
            if any(map(self._runs_all, after)):
                return after  # it masks their inputs
        return []

    def _joins_all(self, index: int) -> bool:
        """Returns whether this node stacks or concatenates one tensor for each expert."""
        node = self._nodes[index]
        return isinstance(node.settings, Join) and len(node.inputs) == self._router.experts

    def _runs_all(self, index: int) -> bool:
        """Returns whether this node is a product with the whole stack of experts' weights."""
        flow = self._flow
        node = self._nodes[index]
        if node.kind is not Kind.PRODUCT or flow.varying(node.extras):
            return False
        for value in node.inputs:
            weight = flow.parameter_behind(value)
            if weight is not None and self._is_stack(weight) and flow.size(value) >= flow.size(weight):
                return True
        return False

    def _is_stack(self, value: int) -> bool:
        """Returns whether this value holds one matrix for each expert."""
        shape = self._flow.trace.values[value].shape
        return len(shape) == 3 and shape[0] == self._router.experts

    def _downstream(self, entry: Node) -> list[int]:
        """Returns the nodes that follow from the entry's results, until the experts' outputs are brought together."""
        flow = self._flow

        def is_inside_expert(node: Node, reached: set[int]) -> bool:
            is_reduction = node.kind is Kind.REDUCE and node.op != "mean"  # a mean is part of a norm
            if is_reduction or node.op in _COMBINING:
                return False
            return all(value in reached or value in self._family for value in flow.varying(node.operands))

        nodes, _ = flow.forward_slice(entry.outputs, is_inside_expert)
        return nodes

    def routed_parameters(self) -> set[int]:
        """Returns the parameters of all the routed experts, of which only some may have run."""
        flow = self._flow
        experts = self._router.experts
        weights: set[int] = set()
        for index in self._users:
            entry = self._nodes[index]
            if entry.kind is Kind.GATHER and flow.parameter_behind(entry.outputs[0]) is not None:
                weights |= flow.weights_read([index])
            elif entry.kind in (Kind.GATHER, Kind.PRODUCT):
                weights |= flow.weights_read([index, *self._downstream(entry)])
        if any(map(self._is_stack, weights)):
            return flow.parameters_of(value for value in weights if flow.trace.values[value].shape[:1] == (experts,))
        return {other for parameter in flow.parameters_of(weights) for other in flow.counterparts(parameter, experts)}
