"""The layer table: the graph without its views and bookkeeping, one row for each thing a reader would name."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from dl_depth.engine.figures.depth.paths import PathCount
from dl_depth.engine.figures.depth.shortcuts import find_projections, trace_ancestry
from dl_depth.engine.figures.depth.topology import Topology, layer_kind
from dl_depth.engine.figures.memory import live_bytes
from dl_depth.engine.figures.receptive_field.fields import ReceptiveField, ReceptiveFields
from dl_depth.engine.figures.traits import NO_TRAITS, Output, TraitFinder, Traits
from dl_depth.engine.graph.settings import Adaptive, Convolution, Product, Sliding
from dl_depth.engine.graph.trace import REARRANGING, Kind, Node, Trace
from dl_depth.support.records import grouped

_ALWAYS_LISTED = (Kind.UNKNOWN, Kind.CONVOLUTION, Kind.PRODUCT)
_GEOMETRIES = (Convolution, Product, Sliding, Adaptive)
WEIGHT_KINDS = ("convolution", "linear", "recurrent", "lookup")
Ties = dict[str, tuple[str, int]]  # by layer: an earlier one whose parameters it reads, and how many of them


class Layer(msgspec.Struct):
    """One call of a leaf module, one functional operator, or one module's parameters that no layer reads."""

    name: str  # unique
    module: str
    type: str
    kind: str
    op: str = ""  # torch's name for its first operator
    params: int = 0  # those that it is the first to read
    macs: int = 0
    input_shape: list[int] | None = None
    output_shape: list[int] | None = None
    inputs: list[str] = []  # the layers, or model inputs, whose paths it receives
    length: int | None = None  # what it adds to a path: 1, 0 for a projection shortcut, null without weights
    fused_with: str | None = None
    settings: dict[str, Any] = {}
    depth: int | None = None  # weight layers on the longest path up to and including it
    receptive_field: ReceptiveField | None = None
    weight_bytes: int = 0
    output_bytes: int = 0  # none for a layer that works in place
    live_bytes: int = 0  # of all the tensors that exist while it runs
    source: str | None = None
    traits: Traits | None = None
    trainable_params: int | None = None  # None in a report that was stored without them

    def _replace(self, **changes: Any) -> "Layer":
        return msgspec.structs.replace(self, **changes)

    @property
    def is_function(self) -> bool:
        return self.name.startswith(f"{self.module}:")

    @property
    def holder(self) -> str:
        """The module whose forward calls it, as far as its path tells."""
        return self.module if self.is_function else self.module.rpartition(".")[0]

    @property
    def label(self) -> str:
        """Its name, without the colon that starts a function's in the model's own forward."""
        return self.name if self.module else self.name.removeprefix(":")


def input_name(number: int) -> str:
    return f"<input {number}>"


def layers_behind(layers: Sequence[Layer], ends: Iterable[str]) -> set[str]:
    """These names, and those of the layers and inputs whose paths lead to them."""
    found = set(ends)
    for layer in reversed(layers):
        found.update(layer.inputs if layer.name in found else ())
    return found


class LayerTable:
    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self._trace = trace = topology.trace
        self.ancestry = trace_ancestry(topology)
        self.projections = find_projections(topology, self.ancestry)
        self._listed = functools.cache(list[int])  # rows share their shapes
        self._rows: list[Layer] = []
        self._groups: list[list[int]] = []  # the nodes of each row
        self._taken: dict[str, int] = {}
        self._names_behind: list[tuple[str, ...]] = [()] * len(trace.values)  # whose paths reach each value
        for number, value in enumerate(trace.inputs):
            self._names_behind[value] = (input_name(number),)
        self._merged: dict[int, Sequence[int]] = {}  # values that join others without a row, as writes into a buffer do
        self.row_of: dict[int, int] = {}
        self.ties: Ties = {}  # filled with `layers`
        self._calls_with_layers = {trace.nodes[index].call for index in topology.vertex_of}
        for index, node in enumerate(trace.nodes):
            self._place(index, node)
        self.names = [layer.name for layer in self._rows]
        self.outputs = list(self._behind(topology.ends))
        self.paths = PathCount(self._rows, self.outputs)

    @functools.cached_property
    def fields(self) -> ReceptiveFields:
        return ReceptiveFields(self._trace)

    @functools.cached_property
    def _traits(self) -> TraitFinder:
        return TraitFinder(self._trace, self.row_of)

    @functools.cached_property
    def layers(self) -> list[Layer]:
        """Depth needs only their wiring, which is a small part of this work."""
        live = live_bytes(self._trace.allocations, len(self._trace.nodes))
        for row, (layer, group) in enumerate(zip(self._rows, self._groups, strict=True)):
            layer.live_bytes, layer.depth = max(live[group[0] : group[-1] + 1]), self.paths.longest_to(layer.name)
            self._describe(row, layer)
        return self._rows + self._idle_parameters()

    @property
    def used(self) -> set[int]:
        """The parameters that the pass reads."""
        return self._first_readers[1]

    def add_values(self) -> list[Output]:
        """Adds to each layer's traits the constants and the weights that it reads. Gives the outputs likewise."""
        finder = TraitFinder(self._trace, self.row_of, by_value=True)
        for row, (layer, group) in enumerate(zip(self.layers, self._groups, strict=False)):
            plain = layer.traits or NO_TRAITS
            found = finder.by_value(row, [self._trace.nodes[index] for index in group])
            are_own = not layer.is_function and all(name.rpartition(".")[0] == layer.module for name in found.weights)
            digest, weights = None if found.digest == plain.digest else found.digest, [] if are_own else found.weights
            traits = plain._replace(by_value=digest, constants=found.constants, weights=weights)
            layer.traits = None if traits == NO_TRAITS else traits
        return [
            plain._replace(by_value=None if found.digest == plain.digest else found.digest, constants=found.constants)
            for plain, found in zip(self.returned(), self.returned(finder), strict=True)
        ]

    def returned(self, finder: TraitFinder | None = None) -> list[Output]:
        """In the order of their keys, which for a dict is not the order in which it was filled."""
        describe = (finder or self._traits).of_output
        places = {name: place for place, name in enumerate(self.outputs)}
        found = [
            describe(key, value, [places[name] for name in self._behind([value]) if name in places])
            for key, value in zip(self._trace.output_keys, self._trace.outputs, strict=False)
        ]
        return sorted(found, key=lambda output: (len(output.key), output.key))

    def _behind(self, values: Sequence[int]) -> tuple[str, ...]:
        if len(values) == 1 and values[0] not in self._merged:
            return self._names_behind[values[0]]
        names: dict[str, None] = {}
        pending, seen = list(reversed(values)), set()
        while pending:
            value = pending.pop()
            if value not in seen:
                seen.add(value)
                names.update(dict.fromkeys(self._names_behind[value]))
                pending += reversed(self._merged.get(value, ()))
        return tuple(names)

    def _place(self, index: int, node: Node) -> None:
        carriers, frontier = self.topology.carriers(node), self.topology.frontier
        only_moves = node.kind in REARRANGING and not node.macs
        if only_moves and (len(carriers) > 1 or (carriers and carriers[0] in self._merged)):
            self._merged.update((value, carriers) for value in node.outputs if frontier[value])
            return
        behind = self._behind(carriers)
        if not only_moves and self._gets_a_row(index, node, behind):
            self.row_of[index], behind = len(self._rows) - 1, (self._rows[-1].name,)
        for value in node.outputs:
            if frontier[value]:
                self._names_behind[value] = behind

    def _gets_a_row(self, index: int, node: Node, behind: tuple[str, ...]) -> bool:
        """Adds the node to the last row or to a new one, unless it only helps to compute a constant."""
        if self._continues_last_row(index, node, behind):
            self._groups[-1].append(index)
            return True
        is_listed = node.macs or node.kind in _ALWAYS_LISTED or node.op == "embedding"
        if not is_listed and not (node.outputs and self._trace.values[node.outputs[0]].varies):
            return False
        self._groups.append([index])
        self._rows.append(self._wired(index, node, list(behind)))
        return True

    def _continues_last_row(self, index: int, node: Node, behind: tuple[str, ...]) -> bool:
        """A leaf module written as several cheap operators, such as an RMS norm, is still one layer."""
        trace, frontier = self._trace, self.topology.frontier
        if not self._groups or node.macs or index in self.topology.vertex_of or not trace.calls[node.call].is_leaf:
            return False
        last = trace.nodes[self._groups[-1][-1]]
        if last.call != node.call or node.kind is Kind.UNKNOWN or not trace.calls[node.call].module:
            return False
        is_fed_by_it = self._rows[-1].name in behind
        return is_fed_by_it and bool(node.outputs) and frontier[node.outputs[0]] == frontier[last.outputs[0]]

    def _wired(self, index: int, node: Node, inputs: list[str]) -> Layer:
        topology, module = self.topology, self._trace.module_of(node)
        is_whole = self._is_whole_module(node, module)
        name, kind = (module, self._trace.module_types[module]) if is_whole else (f"{module}:{node.op}", node.op)
        count = self._taken[name] = self._taken.get(name, 0) + 1
        layer = Layer(name if count == 1 else f"{name}#{count}", module, kind, "", inputs=inputs)
        vertex = topology.vertex_of.get(index)
        if vertex is not None and (leader := topology.leader(vertex)) in topology.feed and inputs:
            layer.length = int(leader not in self.projections)
            layer.fused_with = self._rows[self.row_of[topology.node_of[leader]]].name if leader != vertex else None
        return layer

    def _is_whole_module(self, node: Node, module: str) -> bool:
        if not module:
            return False
        call = self._trace.calls[node.call]
        if module != call.module or not call.is_leaf:
            return module != call.module
        is_preamble = node.call in self._calls_with_layers and not layer_kind(self._trace.values, node)  # say, padding
        return not is_preamble

    @functools.cached_property
    def _first_readers(self) -> tuple[dict[int, list[int]], set[int]]:
        """Each parameter goes to the first row that reads it, or anything computed from it alone."""
        trace = self._trace
        pending: dict[int, tuple[int, ...]]
        pending = {n: (value.parameter,) for n, value in enumerate(trace.values) if value.parameter is not None}
        owner: dict[int, int] = {}
        used: set[int] = set()
        for index, node in enumerate(trace.nodes):
            if pending.keys().isdisjoint(node.operands):
                continue
            read = tuple(dict.fromkeys(p for value in node.operands for p in pending.get(value, ())))
            if node.kind not in REARRANGING:
                used.update(read)
            if index in self.row_of:
                layer = self._rows[row := self.row_of[index]]
                if taken := {p: trace.parameters[p].elements for p in read if owner.setdefault(p, row) != row}:
                    first = self._rows[owner[max(taken, key=taken.__getitem__)]]
                    if first.module != layer.module or layer.is_function:  # and not just called again
                        self.ties[layer.name] = first.name, sum(taken.values())
            elif read:
                pending.update(dict.fromkeys(node.outputs, read))
        used.update(parameter for value in trace.outputs for parameter in pending.get(value, ()))
        return grouped(owner, owner.__getitem__), used

    def _add_weights(self, layer: Layer, indices: Iterable[int]) -> int:
        """Gives the layer these parameters, and returns how many of them are frozen."""
        parameters = [self._trace.parameters[index] for index in indices]
        layer.params = sum(it.elements for it in parameters)
        layer.trainable_params = sum(it.elements for it in parameters if it.trainable)
        layer.weight_bytes = round(sum(it.elements * it.element_bytes for it in parameters))
        return sum(not it.trainable for it in parameters)

    def _describe(self, row: int, layer: Layer) -> None:
        trace, topology, group = self._trace, self.topology, self._groups[row]
        values, node = trace.values, trace.nodes[group[0]]
        nodes = [node] if len(group) == 1 else [trace.nodes[index] for index in group]
        layer.kind, layer.op, layer.macs, layer.source = _kind_of(trace, nodes), node.op, node.macs, node.source
        layer.trainable_params = frozen = 0
        if node.settings:
            layer.settings = _geometry(node)
        if parameters := self._first_readers[0].get(row):
            frozen = self._add_weights(layer, parameters)
        if read := topology.carriers(node):
            layer.input_shape = self._listed(values[read[0]].shape)
        if results := nodes[-1].outputs:
            output = values[results[0]]
            layer.output_shape, layer.receptive_field = self._listed(output.shape), self.fields.of(results[0])
            if output.allocation is not None and output.allocation not in [values[it].allocation for it in node.inputs]:
                layer.output_bytes = trace.allocations[output.allocation].nbytes
        layer.traits = self._traits.of_row(row, nodes, frozen)

    def _idle_parameters(self) -> list[Layer]:
        """Rows for the parameters that no row reads, so that the table adds up."""
        trace = self._trace
        placed = {parameter for read in self._first_readers[0].values() for parameter in read}
        left = (index for index, parameter in enumerate(trace.parameters) if index not in placed and parameter.elements)
        idle = grouped(left, lambda at: (trace.parameters[at].owner, "parameters" if at in self.used else "unused"))
        rows = []
        for (module, kind), indices in idle.items():
            rows.append(Layer(f"{module}:{kind}", module, trace.module_types.get(module, ""), kind))
            self._add_weights(rows[-1], indices)
        return rows


def _kind_of(trace: Trace, nodes: list[Node]) -> str:
    first = nodes[0]
    if kind := layer_kind(trace.values, first):
        return kind
    if len(nodes) > 1 and not first.macs and first.inputs and first.kind not in (Kind.UNKNOWN, Kind.POOL, Kind.RESIZE):
        kinds = {node.kind for node in nodes}
        keeps_shape = trace.values[first.inputs[0]].shape == trace.values[nodes[-1].outputs[0]].shape
        if keeps_shape and kinds & {Kind.REDUCE, Kind.NORM}:
            return "norm"  # spelled out
        if keeps_shape and Kind.ACTIVATION in kinds:
            return "activation"
    return "filter" if first.kind is Kind.CONVOLUTION else first.kind.value


def _geometry(node: Node) -> dict[str, Any]:
    settings = node.settings
    if not isinstance(settings, _GEOMETRIES) or node.kind is Kind.OTHER:
        return {}
    named = zip(settings._fields, settings, strict=True)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in named if value != ()}
