"""Receptive fields, following each axis of the input through the graph.

This is abstract interpretation: the trace is run once more, with a `Field` in place of each tensor. `rules.py` has what
each operator does to fields, `axes.py` the steps that those rules are made of, and `windows.py` their arithmetic.
"""

import itertools
import math

from dl_depth.engine.figures.masks import masked_products
from dl_depth.engine.figures.receptive_field import axes, rules
from dl_depth.engine.figures.receptive_field.axes import Field, InputAxis, Origin
from dl_depth.engine.figures.receptive_field.rules import OperandField, Slider
from dl_depth.engine.figures.receptive_field.writes import field_after_write
from dl_depth.engine.graph.settings import Mix, Reduce, Select
from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.graph.trace import Kind, Mask, Node, Trace, Value
from dl_depth.support.records import Record

_ELEMENTWISE = (Kind.SUM, Kind.MULTIPLY, Kind.ACTIVATION, Kind.NORM, Kind.VIEW, Kind.COPY, Kind.OTHER)
_NOTHING = Field()


class ReceptiveField(Record, frozen=True):
    """One entry per spatial axis of the input, in pixels. Null where nothing slides over the input."""

    size: list[int] | None = None
    stride: list[int | float] | None = None
    global_context: bool = False
    exceeds_input: bool = False


def _by_area(field: ReceptiveField) -> tuple[object, ...]:
    """Returns a key that ranks fields by area. Its other parts settle ties, so that the order of lines never does."""
    size = field.size or []
    return math.prod(size), size, field.stride or [], field.global_context, field.exceeds_input


def _by_extent(spatial: list[InputAxis]) -> tuple[int, int, int]:
    """Returns a key that ranks the spatial axes of one input against another's: by their number, and then by area."""
    return sum(axis.is_spatial for axis in spatial), len(spatial), math.prod(axis.window.size for axis in spatial)


class ReceptiveFields:
    """The receptive field of each value of a trace, and of the whole model.

    Equal fields are interned as one object, so that the caches can go by identity.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._fields: list[Field | None] = [None] * len(trace.values)  # None for a value that no input reaches
        self._interned: dict[Field, Field] = {}
        self._in_one_piece: set[int] = set()  # the ids of the fields whose axes each lie in one dimension
        self._known_results: dict[object, list[Field]] = {}
        self._known_figures: dict[int, ReceptiveField] = {}  # by the field's id
        self._first_layouts: dict[int, Value] = {}  # for the result of a write, the tensor as it was first laid out
        # The axes that hold positions: something slides along them, or shares its weights along them. Mixing along
        # any other axis, such as the channels, gives no global context.
        self._positional: set[Origin] = set()
        self._channels: set[Origin] = set()  # axes that a 1x1 window slid along, before they proved to be channels
        self._read_as_channels: set[Origin] = set()  # by some convolution, while another branch may slide along them
        self._under_kernels: set[Origin] = set()  # axes that a window of more than one position slides along
        self._beside_kernels: set[Origin] = set()  # cut into patches, then read as channels along another axis
        self._propagate()
        self._channels |= (self._read_as_channels | self._beside_kernels) - self._under_kernels
        self._positional -= self._beside_kernels - self._under_kernels

    def of(self, value: int) -> ReceptiveField:
        """Returns the receptive field of the value with this index."""
        field = self._fields[value] or _NOTHING
        figure = self._known_figures.get(id(field))
        if figure is None:
            figure = self._known_figures[id(field)] = self._figure(field)
        return figure

    def of_model(self) -> ReceptiveField:
        """Returns the widest field among the last feature maps of the outputs, before global pooling or flattening.

        Only the maps with the most spatial axes count, since one with fewer has been pooled along the others.
        """
        trace = self._trace
        axis_counts = self._axis_counts(trace.reaching(as_data=True))
        most_axes = max(axis_counts.values(), default=(0, 0))
        _, spatial_axes = most_axes
        if not spatial_axes:
            return ReceptiveField(global_context=any(self.of(value).global_context for value in trace.outputs))
        maps = {value for value, counts in axis_counts.items() if counts == most_axes}
        endings = self._back_from_outputs(until=maps)
        widest = max(map(self.of, endings & maps), key=_by_area)
        if any(self._is_lost_map(value, spatial_axes) for value in endings - maps):
            return widest._replace(global_context=True)
        return widest

    # From fields to figures

    def _figure(self, field: Field) -> ReceptiveField:
        """Returns a field as it is reported: in pixels, and only along the spatial axes."""
        inputs = self._trace.input_specs
        mixed = self._positional & axes.settled(field).mixed
        # An axis of one position, as that of a speaker's embedding, has nothing to mix.
        is_global = field.is_global or any(inputs[number].shape[dim] > 1 for number, dim in mixed)
        spatial = self._spatial_axes(field)
        if not spatial:
            return ReceptiveField(global_context=is_global)
        input_number, _ = spatial[0].origin
        input_shape = inputs[input_number].shape
        strides = [abs(axis.window.stride) for axis in spatial]
        return ReceptiveField(
            size=[axis.window.size for axis in spatial],
            stride=[int(stride) if stride.denominator == 1 else round(float(stride), 4) for stride in strides],
            global_context=is_global,
            exceeds_input=all(axis.window.size > input_shape[axis.origin[1]] for axis in spatial),
        )

    def _spatial_axes(self, field: Field) -> list[InputAxis]:
        """Returns the axes that a window has slid along or a shift has widened, of the input that is seen widest."""
        positional = [axis for axis in field.axes if axis.is_spatial or axis.origin in self._positional]
        positional = [axis for axis in positional if axis.origin not in self._channels]
        spatial = [axis for axis in positional if axis.is_spatial or axis.window.size > 1]
        if spatial and not any(axis.is_spatial for axis in spatial):
            spatial = positional  # with shifts alone, an axis that has had none yet is as spatial as the others
        with_maps = {axis.origin[0] for axis in spatial}  # an input whose axes are all spent has been flattened
        spatial += [axis for axis in field.spent if axis.origin[0] in with_maps and axis.origin not in self._channels]
        spatial.sort(key=lambda axis: axis.origin)
        by_input = itertools.groupby(spatial, key=lambda axis: axis.origin[0])
        return max((list(of_input) for _, of_input in by_input), key=_by_extent, default=[])

    def _axis_counts(self, values: set[int]) -> dict[int, tuple[int, int]]:
        """Returns `_count_map_axes` of each value, worked out once for each distinct field and shape."""
        by_layout: dict[tuple[int, Shape], tuple[int, int]] = {}
        counts = {}
        for value in values:
            layout = id(self._fields[value]), self._trace.values[value].shape
            if layout not in by_layout:
                by_layout[layout] = self._count_map_axes(value)
            counts[value] = by_layout[layout]
        return counts

    def _count_map_axes(self, value: int) -> tuple[int, int]:
        """Counts the axes that a window has slid along, and all the spatial ones. Both are 0 unless this is a map."""
        spatial = self._spatial_axes(self._fields[value] or _NOTHING)
        if not axes.is_map(spatial, self._trace.values[value].shape):
            return 0, 0
        return sum(axis.is_spatial for axis in spatial), len(spatial)

    def _back_from_outputs(self, until: set[int]) -> set[int]:
        """Returns the values met on the way back from the outputs, up to the first of `until` on each route."""
        met = set(self._trace.outputs)
        for node in reversed(self._trace.nodes):
            if any(value in met and value not in until for value in node.outputs):
                met.update(node.inputs)
        return met

    def _is_lost_map(self, number: int, count: int) -> bool:
        """Returns whether a value looks like a map with `count` spatial axes, although we could not follow as many."""
        value = self._trace.values[number]
        if value.producer is None or len(value.shape) < count + 2 or min(value.shape[-count:]) < 2:
            return False
        if not value.carries:
            return False
        if self._trace.nodes[value.producer].kind is Kind.CONVOLUTION:
            return True
        return number in self._trace.outputs and self.of(number).global_context

    # From the inputs to the fields

    def _propagate(self) -> None:
        """Works out the field of every value that an input reaches, in one sweep over the nodes."""
        trace = self._trace
        fields = self._fields
        values = trace.values
        for number, value in enumerate(trace.inputs):
            fields[value] = self._intern(axes.of_input(number, values[value].shape))
        masks = {trace.nodes[index].outputs: mask for index, mask in masked_products(trace).items() if mask.size}
        for node in trace.nodes:
            if field := self._unchanged_field(node):
                fields[node.outputs[0]] = field
                continue
            results = None
            for position, output in enumerate(node.outputs):
                if values[output].lineage.flow:
                    if results is None:
                        results = self._fields_after(node, masks.get(node.outputs))
                    fields[output] = results[position]

    def _intern(self, field: Field) -> Field:
        """Returns the one object that stands for all fields equal to this."""
        field = self._interned.setdefault(field, field)
        if all(len(axis.digits) == 1 for axis in field.axes):
            self._in_one_piece.add(id(field))
        return field

    def _unchanged_field(self, node: Node) -> Field | None:
        """Returns the operands' field in the commonest case: an element-wise node whose operands share one."""
        if node.settings is not None or node.selectors or len(node.outputs) != 1 or node.kind not in _ELEMENTWISE:
            return None
        values = self._trace.values
        result = values[node.outputs[0]]
        shared = None
        for value in node.inputs:
            if field := self._fields[value]:
                if (shared and field is not shared) or field.pooled or values[value].shape != result.shape:
                    return None
                shared = field
        return shared if result.lineage.flow else None

    def _fields_after(self, node: Node, mask: Mask | None) -> list[Field]:
        """Returns the field of each of the node's results. The rules are asked once for all nodes that are alike."""
        values = self._trace.values
        fields = self._fields
        if node.op == "write":
            return [self._field_after_write(node)]
        if not any(map(fields.__getitem__, node.inputs)):
            return [self._field_after_lookup(node, values[output].shape) for output in node.outputs]

        node = self._with_implied_settings(node)
        settings: object = node.settings
        if isinstance(settings, Select) and id(fields[node.inputs[0]]) in self._in_one_piece:
            settings = settings.axis  # the index makes no difference, so the steps of a loop share one entry
        facts = [node.op, node.kind, settings, len(node.inputs), mask.allowed if mask else None]
        for value in node.inputs + node.outputs:
            facts += id(fields[value]), values[value].shape
        key = tuple(facts)
        found = self._known_results.get(key)
        if found is None:
            operands = [OperandField(fields[value], values[value].shape) for value in node.inputs]
            results = [values[output].shape for output in node.outputs]
            found = [self._intern(field) for field in rules.fields_after(node, operands, results, mask)]
            self._known_results[key] = found
            self._note_positional_axes(node, operands)
        return found

    def _with_implied_settings(self, node: Node) -> Node:
        """Returns the node with `Mix` as its settings, if it mixes positions in a way that its own do not describe."""
        values = self._trace.values
        if node.settings is None and node.selectors and any(values[index].dtype != "bool" for index in node.selectors):
            if len(node.inputs) > 1 and self._fields[node.inputs[1]]:  # data is put where indices say
                return node._replace(settings=Mix(tuple(range(len(values[node.inputs[0]].shape)))))
        elif isinstance(node.settings, Reduce):
            producer = values[node.inputs[0]].producer
            if node.op == "logsumexp" or (producer is not None and self._trace.nodes[producer].op == "exp"):
                return node._replace(settings=Mix(node.settings.axes))  # a softmax, spelled out
        return node

    def _field_after_write(self, node: Node) -> Field:
        """Returns the field of a whole tensor after a write into part of it."""
        values = self._trace.values
        whole, part = node.inputs
        layout = self._first_layouts.pop(whole, values[whole])
        self._first_layouts[node.outputs[0]] = layout
        old = self._fields[whole] or _NOTHING
        new = self._fields[part]
        if new is None:
            return old
        return self._intern(field_after_write(old, new, layout, values[part], node.write_offset))

    def _field_after_lookup(self, node: Node, result: Shape) -> Field:
        """Returns the field after a look-up in a table, or a choice between constants, which is that of its indices."""
        for selector in node.selectors:
            field = self._fields[selector]
            if field is None:
                continue
            shape = self._trace.values[selector].shape
            if node.kind is not Kind.GATHER:
                return self._intern(axes.broadcast(field, shape, result))
            self._positional |= axes.origins(field.axes) - field.mixed
            if shape in (result, result[:-1]):
                return field
            return self._intern(axes.lost(field))
        return _NOTHING

    def _note_positional_axes(self, node: Node, operands: list[OperandField]) -> None:
        """Notes the axes along which this node slides a window, or shares its weights."""
        for position, (field, shape) in enumerate(operands):
            if field is None:
                continue
            if isinstance(node.settings, Slider) and position == 0:
                dims = rules.slid_dims(node.settings, shape)
                for dim in dims:
                    under_window = axes.origins(axis for axis in field.axes if axis.lies_in({dim}))
                    if not rules.is_pointwise(node.settings, dim - dims.start):
                        self._under_kernels |= under_window
                    if under_window:
                        self._positional |= under_window
                    elif shape[dim] != 1:  # it slides along one of the axes that were lost in mixing
                        self._positional |= field.mixed
                channels = dims.start - 1
                if node.kind is Kind.CONVOLUTION:
                    read = [axis for axis in field.axes if rules.are_input_channels(axis, channels)]
                    self._channels |= axes.origins(axis for axis in read if axis.is_spatial)
                    self._read_as_channels |= axes.origins(axis for axis in read if axis.window.size == 1)
                    if any(axis.lies_in(dims) and axis.origin in self._under_kernels for axis in field.axes):
                        whole = (axis for axis in field.axes if {digit.dim for digit in axis.digits} == {channels})
                        self._beside_kernels |= axes.origins(axis for axis in whole if axis.is_spatial)
            else:
                channels = rules.summed_dim(position, shape)
            is_queries = node.kind is Kind.ATTENTION and position == 0
            if is_queries or node.kind in (Kind.CONVOLUTION, Kind.PRODUCT):
                beside_channels = (axis for axis in field.axes if any(digit.dim != channels for digit in axis.digits))
                self._positional |= axes.origins(beside_channels) - field.mixed
