"""The layer table: the graph without its views and bookkeeping, one row for each thing a reader would name."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from dl_depth.engine.figures.depth.paths import PathCount
from dl_depth.engine.figures.depth.shortcuts import find_projections, trace_ancestry
from dl_depth.engine.figures.depth.topology import Topology, layer_kind
from dl_depth.engine.figures.memory import live_bytes
from dl_depth.engine.figures.receptive_field.fields import ReceptiveField, ReceptiveFields
from dl_depth.engine.figures.spelling import respelled
from dl_depth.engine.figures.traits import NO_TRAITS, Output, TraitFinder, Traits
from dl_depth.engine.graph.settings import Adaptive, Convolution, Product, Sliding
from dl_depth.engine.graph.trace import REARRANGING, Kind, Node, Trace
from dl_depth.support.records import grouped

_ALWAYS_LISTED = (Kind.UNKNOWN, Kind.CONVOLUTION, Kind.PRODUCT)
_GEOMETRIES = (Convolution, Product, Sliding, Adaptive)
# Of layers without weights. Such a convolution has a fixed kernel.
_NAMES_OF_KINDS = {kind: kind.value for kind in Kind} | {Kind.CONVOLUTION: "filter"}
WEIGHT_KINDS = ("convolution", "linear", "recurrent", "lookup")
Ties = dict[str, tuple[str, int]]  # by layer: an earlier one whose parameters it reads, and how many of them


class Layer(msgspec.Struct):
    """One call of a leaf module, one functional operator, or one module's parameters that no layer reads."""

    name: str  # unique: `module`, or `module:operator` for a function, with `#2` and so on for later calls
    module: str
    type: str  # the module's class, or the function's name
    kind: str
    op: str = ""  # torch's name for its first operator
    params: int = 0  # those that it is the first to read
    macs: int = 0
    input_shape: list[int] | None = None
    output_shape: list[int] | None = None
    inputs: list[str] = []  # the layers, or model inputs, whose paths it receives
    length: int | None = None  # what it adds to a path: 1, 0 for a projection shortcut, null without weights
    fused_with: str | None = None  # the earlier layer with which it counts as one on a path
    settings: dict[str, Any] = {}
    depth: int | None = None  # weight layers on the longest path up to and including it
    receptive_field: ReceptiveField | None = None
    weight_bytes: int = 0
    output_bytes: int = 0  # none for a layer that works in place
    live_bytes: int = 0  # of all the tensors that exist while it runs
    source: str | None = None
    traits: Traits | None = None
    trainable_params: int | None = None  # None in a report that was stored without them
    parts: list[str] = []  # its operators in their usual spellings, if it has several

    def _replace(self, **changes: Any) -> "Layer":
        return msgspec.structs.replace(self, **changes)

    @property
    def is_function(self) -> bool:
        """Whether it is an operator in a module's forward, and not a whole module."""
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
    """Returns the name that stands for one of the model's inputs among a layer's `inputs`."""
    return f"<input {number}>"


def layers_behind(layers: Sequence[Layer], ends: Iterable[str]) -> set[str]:
    """Returns these names, and those of the layers and inputs whose paths lead to them."""
    found = set(ends)
    for layer in reversed(layers):
        if layer.name in found:
            found.update(layer.inputs)
    return found


class _ParameterUse(NamedTuple):
    by_row: dict[int, list[int]]  # the parameters that each row is the first to read
    used: set[int]  # all that the pass reads, in a row or not


class LayerTable:
    """Groups the nodes of a trace into layers.

    The constructor only names the rows and wires them together, which is all that depth needs. Their other fields, a
    far larger job, are filled in when `layers` is first read.
    """

    def __init__(self, topology: Topology, *, traits: bool = True) -> None:
        """Without `traits`, the rows get none, which spares a third of the work on a long trace."""
        self.topology = topology
        self._wants_traits = traits
        self.ancestry = trace_ancestry(topology)
        self.projections = find_projections(topology, self.ancestry)
        self.row_of: dict[int, int] = {}  # by node, for those that are part of a row
        self.ties: Ties = {}  # filled with `layers`

        self._trace = trace = topology.trace
        self._rows: list[Layer] = []
        self._nodes_of_row: list[list[int]] = []
        self._name_counts: dict[str, int] = {}
        self._shape_list = functools.cache(list[int])  # rows share their shapes
        self._calls_with_layers = {trace.nodes[index].call for index in topology.vertex_of}
        self._feeders: list[tuple[str, ...]] = [()] * len(trace.values)  # the last rows or inputs before each value
        self._merged: dict[int, Sequence[int]] = {}  # values that join others without a row, as writes into a buffer do
        for number, value in enumerate(trace.inputs):
            self._feeders[value] = (input_name(number),)
        for index, node in enumerate(trace.nodes):
            self._place(index, node)

        self.names = [layer.name for layer in self._rows]
        self.outputs = list(self._feeders_of(topology.ends))  # the names of the layers at which paths end
        self.paths = PathCount(self._rows, self.outputs)

    @functools.cached_property
    def layers(self) -> list[Layer]:
        """The rows with all their fields, and then rows for the parameters that none of them reads."""
        live = live_bytes(self._trace.allocations, len(self._trace.nodes))
        depths = self.paths.longest_to_each()
        for row, (layer, nodes, depth) in enumerate(zip(self._rows, self._nodes_of_row, depths, strict=True)):
            layer.live_bytes = live[nodes[0]] if len(nodes) == 1 else max(live[nodes[0] : nodes[-1] + 1])
            layer.depth = depth
            self._describe(row, layer)
        return self._rows + self._rows_for_idle_parameters()

    @functools.cached_property
    def fields(self) -> ReceptiveFields:
        """The receptive field of every value."""
        return ReceptiveFields(self._trace)

    @property
    def used(self) -> set[int]:
        """The indices of the parameters that the pass reads."""
        return self._parameter_use.used

    def returned(self, finder: TraitFinder | None = None) -> list[Output]:
        """Returns the model's outputs in the order of their keys, which for a dict is not that of its filling."""
        if finder is None:
            finder = self._trait_finder
        positions = {name: position for position, name in enumerate(self.outputs)}
        found = []
        for key, value in zip(self._trace.output_keys, self._trace.outputs, strict=False):
            layers = [positions[name] for name in self._feeders_of([value]) if name in positions]
            found.append(finder.of_output(key, value, layers))
        return sorted(found, key=lambda output: (len(output.key), output.key))

    def add_values(self) -> list[Output]:
        """Adds to each layer's traits the constants and the weights that it reads. Returns the outputs with theirs."""
        finder = TraitFinder(self._trace, self.row_of, by_value=True)
        for row, (layer, nodes) in enumerate(zip(self.layers, self._nodes_of_row, strict=False)):
            plain = layer.traits or NO_TRAITS
            found = finder.by_value(row, [self._trace.nodes[index] for index in nodes])
            reads_only_its_module = not layer.is_function and all(
                name.rpartition(".")[0] == layer.module for name in found.weights
            )
            traits = plain._replace(
                by_value=_digest_if_different(found, plain),
                constants=found.constants,
                weights=[] if reads_only_its_module else found.weights,
            )
            layer.traits = None if traits == NO_TRAITS else traits
        return [
            plain._replace(by_value=_digest_if_different(found, plain), constants=found.constants)
            for plain, found in zip(self.returned(), self.returned(finder), strict=True)
        ]

    # Making rows, and wiring them together

    def _place(self, index: int, node: Node) -> None:
        """Puts the node in a row if it belongs in one, and notes what feeds its results."""
        carriers = self.topology.carriers(node)
        frontier = self.topology.frontier
        only_moves = node.kind in REARRANGING and not node.macs
        if len(carriers) == 1 and carriers[0] not in self._merged:
            feeders = self._feeders[carriers[0]]
        elif only_moves and carriers:
            self._merged.update((value, carriers) for value in node.outputs if frontier[value])
            return
        else:
            feeders = self._feeders_of(carriers)
        if not only_moves and self._add_to_rows(index, node, feeders):
            self.row_of[index] = len(self._rows) - 1
            feeders = (self._rows[-1].name,)
        for value in node.outputs:
            if frontier[value]:
                self._feeders[value] = feeders

    def _feeders_of(self, values: Sequence[int]) -> tuple[str, ...]:
        """Returns the names of the last rows, or the inputs, whose paths reach these values."""
        if len(values) == 2 and values[0] not in self._merged and values[1] not in self._merged:
            both = self._feeders[values[0]] + self._feeders[values[1]]
            return both if len(both) == 2 and both[0] != both[1] else tuple(dict.fromkeys(both))
        names: dict[str, None] = {}
        pending = list(reversed(values))  # depth first, from the left
        seen = set()
        while pending:
            value = pending.pop()
            if value not in seen:
                seen.add(value)
                names.update(dict.fromkeys(self._feeders[value]))
                pending += reversed(self._merged.get(value, ()))
        return tuple(names)

    def _add_to_rows(self, index: int, node: Node, feeders: tuple[str, ...]) -> bool:
        """Adds the node to the last row or to a new one. Returns False if it only helps to compute a constant."""
        if node.call and self._continues_last_row(index, node, feeders):  # the first call is the whole model's
            self._nodes_of_row[-1].append(index)
            return True
        is_always_listed = node.macs or node.kind in _ALWAYS_LISTED or node.op == "embedding"
        if not is_always_listed and not (node.outputs and self._trace.values[node.outputs[0]].lineage.origins):
            return False
        self._nodes_of_row.append([index])
        self._rows.append(self._new_row(index, node, list(feeders)))
        return True

    def _continues_last_row(self, index: int, node: Node, feeders: tuple[str, ...]) -> bool:
        """Returns whether this node is one more step of the leaf module in the last row.

        A leaf module written as several cheap operators, such as an RMS norm, is still one layer.
        """
        if not self._rows or node.macs or index in self.topology.vertex_of:
            return False
        call = self._trace.calls[node.call]
        if not call.is_leaf:
            return False
        last = self._trace.nodes[self._nodes_of_row[-1][-1]]
        if last.call != node.call or node.kind is Kind.UNKNOWN or not call.module:
            return False
        if self._rows[-1].name not in feeders or not node.outputs:
            return False
        frontier = self.topology.frontier
        return frontier[node.outputs[0]] == frontier[last.outputs[0]]

    def _new_row(self, index: int, node: Node, inputs: list[str]) -> Layer:
        """Returns a row that starts with this node, with its name and its place on the paths."""
        topology = self.topology
        module = self._trace.module_of(node)
        if module and self._is_whole_module(node, module):
            name = module
            type_name = self._trace.module_types[module]
        else:
            name = f"{module}:{node.op}"
            type_name = node.op
        count = self._name_counts[name] = self._name_counts.get(name, 0) + 1
        if count > 1:
            name = f"{name}#{count}"
        layer = Layer(name, module, type_name, kind="", inputs=inputs)

        vertex = topology.vertex_of.get(index)
        if vertex is None or not inputs:
            return layer
        leader = topology.leader(vertex)
        if leader in topology.feed:
            layer.length = 0 if leader in self.projections else 1
            if leader != vertex:
                layer.fused_with = self._rows[self.row_of[topology.node_of[leader]]].name
        return layer

    def _is_whole_module(self, node: Node, module: str) -> bool:
        """Returns whether a row that starts with this node is named after the module, and not after a function."""
        call = self._trace.calls[node.call]
        if module != call.module:
            return True  # it owns the weight, but was never called itself
        if not call.is_leaf:
            return False
        is_preamble = node.call in self._calls_with_layers and not layer_kind(self._trace.values, node)  # say, padding
        return not is_preamble

    # Filling in the other fields

    @functools.cached_property
    def _trait_finder(self) -> TraitFinder:
        return TraitFinder(self._trace, self.row_of)

    def _describe(self, row: int, layer: Layer) -> None:
        """Fills in a row's operator, parameters, shapes and traits."""
        trace = self._trace
        values = trace.values
        indices = self._nodes_of_row[row]
        first = trace.nodes[indices[0]]
        nodes = [first] if len(indices) == 1 else [trace.nodes[index] for index in indices]
        layer.kind = _kind_of(trace, nodes)
        layer.op = first.op
        layer.macs = first.macs
        layer.source = first.source
        if first.settings:
            layer.settings = _geometry(first)

        layer.trainable_params = 0
        frozen_tensors = 0
        if parameters := self._parameter_use.by_row.get(row):
            frozen_tensors = self._add_parameters(layer, parameters)

        if carriers := self.topology.carriers(first):
            layer.input_shape = self._shape_list(values[carriers[0]].shape)
        if results := nodes[-1].outputs:
            output = values[results[0]]
            layer.output_shape = self._shape_list(output.shape)
            layer.receptive_field = self.fields.of(results[0])
            allocation = output.allocation
            for value in first.inputs:
                if values[value].allocation == allocation:
                    break  # it works in place
            else:
                layer.output_bytes = 0 if allocation is None else trace.allocations[allocation].nbytes
        if self._wants_traits:
            layer.traits = self._trait_finder.of_row(row, nodes, frozen_tensors)
            if len(nodes) > 1:
                layer.parts = [respelled(trace, node).op for node in nodes if node.kind not in REARRANGING]

    @functools.cached_property
    def _parameter_use(self) -> _ParameterUse:
        """Gives each parameter to the first row that reads it, or reads anything computed from it alone."""
        trace = self._trace
        # For each value that no row has made, the parameters that it is made of.
        made_of: dict[int, tuple[int, ...]] = {
            number: (value.parameter,) for number, value in enumerate(trace.values) if value.parameter is not None
        }
        first_reader: dict[int, int] = {}  # by parameter
        used: set[int] = set()
        has_parameters = made_of.keys()
        for index, node in enumerate(trace.nodes):
            if has_parameters.isdisjoint(node.inputs + node.selectors + node.extras):
                continue
            read = tuple(dict.fromkeys(parameter for value in node.operands for parameter in made_of.get(value, ())))
            if node.kind not in REARRANGING:
                used.update(read)
            if index in self.row_of:
                row = self.row_of[index]
                shared = [parameter for parameter in read if first_reader.setdefault(parameter, row) != row]
                if shared:
                    self._note_tie(self._rows[row], shared, first_reader)
            elif read:
                made_of.update(dict.fromkeys(node.outputs, read))
        used.update(parameter for value in trace.outputs for parameter in made_of.get(value, ()))
        return _ParameterUse(grouped(first_reader, first_reader.__getitem__), used)

    def _note_tie(self, layer: Layer, shared: list[int], first_reader: dict[int, int]) -> None:
        """Notes that a layer reads parameters of an earlier one, unless it is the same module called again."""
        sizes = {parameter: self._trace.parameters[parameter].elements for parameter in shared}
        earlier = self._rows[first_reader[max(sizes, key=sizes.__getitem__)]]
        if earlier.module != layer.module or layer.is_function:
            self.ties[layer.name] = earlier.name, sum(sizes.values())

    def _add_parameters(self, layer: Layer, indices: Iterable[int]) -> int:
        """Gives the layer these parameters, and returns how many of them are frozen."""
        parameters = [self._trace.parameters[index] for index in indices]
        layer.params = sum(parameter.elements for parameter in parameters)
        layer.trainable_params = sum(parameter.elements for parameter in parameters if parameter.trainable)
        layer.weight_bytes = round(sum(parameter.elements * parameter.element_bytes for parameter in parameters))
        return sum(not parameter.trainable for parameter in parameters)

    def _rows_for_idle_parameters(self) -> list[Layer]:
        """Returns rows for the parameters that no row reads, so that the table adds up."""
        trace = self._trace
        placed = {parameter for read in self._parameter_use.by_row.values() for parameter in read}
        idle = (index for index, parameter in enumerate(trace.parameters) if index not in placed and parameter.elements)

        def module_and_kind(index: int) -> tuple[str, str]:
            return trace.parameters[index].owner, "parameters" if index in self.used else "unused"

        rows = []
        for (module, kind), indices in grouped(idle, module_and_kind).items():
            layer = Layer(f"{module}:{kind}", module, trace.module_types.get(module, ""), kind)
            self._add_parameters(layer, indices)
            rows.append(layer)
        return rows


def _digest_if_different(by_value: Traits | Output, plain: Traits | Output) -> str | None:
    return None if by_value.digest == plain.digest else by_value.digest


def _kind_of(trace: Trace, nodes: list[Node]) -> str:
    """Returns the kind of the layer that these nodes make up. It recognises norms and activations in several steps."""
    first = nodes[0]
    if kind := layer_kind(trace.values, first):
        return kind
    if len(nodes) > 1 and not first.macs and first.inputs and first.kind not in (Kind.UNKNOWN, Kind.POOL, Kind.RESIZE):
        kinds = {node.kind for node in nodes}
        keeps_shape = trace.values[first.inputs[0]].shape == trace.values[nodes[-1].outputs[0]].shape
        if keeps_shape and kinds & {Kind.REDUCE, Kind.NORM}:
            return "norm"
        if keeps_shape and Kind.ACTIVATION in kinds:
            return "activation"
    return _NAMES_OF_KINDS[first.kind]


def _geometry(node: Node) -> dict[str, Any]:
    """Returns the sizes of a convolution, a product or a pool, as JSON holds them. Other nodes have none."""
    settings = node.settings
    if not isinstance(settings, _GEOMETRIES) or node.kind is Kind.OTHER:
        return {}
    named = zip(settings._fields, settings, strict=True)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in named if value != ()}
