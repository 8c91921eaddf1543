"""Receptive fields, following each axis of the input through the graph."""

import math

from dl_depth.engine.figures.masks import masked_products
from dl_depth.engine.figures.receptive_field import axes, rules
from dl_depth.engine.figures.receptive_field.axes import Axis, Field, Origin
from dl_depth.engine.figures.receptive_field.rules import Operand, Slider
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


def _width(field: ReceptiveField) -> tuple[object, ...]:
    """Returns a key that ranks fields by area. Its other parts settle ties, so that the order of lines never does."""
    size = field.size or []
    return math.prod(size), size, field.stride or [], field.global_context, field.exceeds_input


class ReceptiveFields:
    """Equal fields are one object, so that the caches can go by identity."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._fields: list[Field | None] = [None] * len(trace.values)
        self._distinct: dict[Field, Field] = {}
        self._in_one_piece: set[int] = set()  # the fields whose axes each lie in one dimension
        self._results: dict[object, list[Field]] = {}
        self._figures: dict[int, ReceptiveField] = {}
        # The axes that hold positions: something slides along them, or shares its weights along them. Mixing along
        # any other axis, such as the channels, gives no global context.
        self._positional: set[Origin] = set()
        for number, value in enumerate(trace.inputs):
            self._fields[value] = self._shared(axes.of_input(number, trace.values[value].shape))
        self._wholes: dict[int, Value] = {}  # for the result of a write, the tensor as it was first laid out
        masks = {trace.nodes[at].outputs: mask for at, mask in masked_products(trace).items() if mask.size}
        fields, values = self._fields, trace.values
        for node in trace.nodes:
            if field := self._unchanged(node):
                fields[node.outputs[0]] = field
                continue
            after = None
            for position, output in enumerate(node.outputs):
                if values[output].lineage.flow:
                    after = after or self._after(node, masks.get(node.outputs))
                    fields[output] = after[position]

    def of(self, value: int) -> ReceptiveField:
        field = self._fields[value] or _NOTHING
        figure = self._figures.get(id(field))
        if figure is None:
            figure = self._figures[id(field)] = self._figure(field)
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
        widest = max(map(self.of, endings & maps), key=_width)
        if any(self._is_lost_map(value, spatial_axes) for value in endings - maps):
            return widest._replace(global_context=True)
        return widest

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

    def _back_from_outputs(self, until: set[int]) -> set[int]:
        """Returns the values met on the way back from the outputs, up to the first of `until` on each route."""
        met = set(self._trace.outputs)
        for node in reversed(self._trace.nodes):
            if any(value in met and value not in until for value in node.outputs):
                met.update(node.inputs)
        return met

    def _is_lost_map(self, number: int, count: int) -> bool:
        """Whether a value without `count` axes that we could follow looks like a map of that many all the same."""
        value = self._trace.values[number]
        if value.producer is None or len(value.shape) < count + 2 or min(value.shape[-count:]) < 2:
            return False
        is_convolved = self._trace.nodes[value.producer].kind is Kind.CONVOLUTION
        return value.carries and (is_convolved or (number in self._trace.outputs and self.of(number).global_context))

    def _count_map_axes(self, value: int) -> tuple[int, int]:
        """The axes that a window has slid along, and all the spatial ones. Zeros unless the value is a map."""
        spatial = self._spatial_axes(self._fields[value] or _NOTHING)
        if not axes.is_map(spatial, self._trace.values[value].shape):
            return 0, 0
        return sum(axis.is_spatial for axis in spatial), len(spatial)

    def _spatial_axes(self, field: Field) -> list[Axis]:
        """Those that a window has slid along or a shift has widened, all of one input."""
        positional = [axis for axis in field.axes if axis.is_spatial or axis.origin in self._positional]
        spatial = [axis for axis in positional if axis.is_spatial or axis.window.size > 1]
        if spatial and not any(axis.is_spatial for axis in spatial):
            spatial = positional
        spatial.sort(key=lambda axis: axis.origin)
        return [axis for axis in spatial if axis.origin[0] == spatial[0].origin[0]]

    def _figure(self, field: Field) -> ReceptiveField:
        is_global = field.is_global or not self._positional.isdisjoint(axes.settled(field).mixed)
        spatial = self._spatial_axes(field)
        if not spatial:
            return ReceptiveField(global_context=is_global)
        image = self._trace.input_specs[spatial[0].origin[0]].shape
        strides = [abs(axis.window.stride) for axis in spatial]
        return ReceptiveField(
            size=[axis.window.size for axis in spatial],
            stride=[int(stride) if stride.denominator == 1 else round(float(stride), 4) for stride in strides],
            global_context=is_global,
            exceeds_input=all(axis.window.size > image[axis.origin[1]] for axis in spatial),
        )

    def _shared(self, field: Field) -> Field:
        field = self._distinct.setdefault(field, field)
        if all(len(axis.digits) == 1 for axis in field.axes):
            self._in_one_piece.add(id(field))
        return field

    def _unchanged(self, node: Node) -> Field | None:
        """The operands' field, in the commonest case: an element-wise node whose operands share one."""
        if node.settings is not None or node.selectors or len(node.outputs) != 1 or node.kind not in _ELEMENTWISE:
            return None
        values, shared = self._trace.values, None
        result = values[node.outputs[0]]
        for value in node.inputs:
            if field := self._fields[value]:
                if (shared and field is not shared) or field.pooled or values[value].shape != result.shape:
                    return None
                shared = field
        return shared if result.lineage.flow else None

    def _after(self, node: Node, mask: Mask | None) -> list[Field]:
        values, fields = self._trace.values, self._fields
        if node.op == "write":
            return [self._after_write(node)]
        if not any(map(fields.__getitem__, node.inputs)):
            return [self._looked_up(node, values[output].shape) for output in node.outputs]
        node = self._with_implied_settings(node)
        settings: object = node.settings
        if isinstance(settings, Select) and id(fields[node.inputs[0]]) in self._in_one_piece:
            settings = settings.axis  # the index makes no difference, so the steps of a loop share one entry
        facts = [node.op, node.kind, settings, len(node.inputs), mask and mask.allowed]
        for value in node.inputs + node.outputs:
            facts += id(fields[value]), values[value].shape
        found = self._results.get(key := tuple(facts))
        if found is None:
            operands = [Operand(fields[value], values[value].shape) for value in node.inputs]
            results = [values[output].shape for output in node.outputs]
            found = self._results[key] = list(map(self._shared, rules.fields_after(node, operands, results, mask)))
            self._note_positions(node, operands)
        return found

    def _with_implied_settings(self, node: Node) -> Node:
        """Two ways to mix positions that no operator's own settings describe."""
        values, nodes = self._trace.values, self._trace.nodes
        if node.settings is None and node.selectors and any(values[index].dtype != "bool" for index in node.selectors):
            if len(node.inputs) > 1 and self._fields[node.inputs[1]]:  # data is put where indices say
                return node._replace(settings=Mix(tuple(range(len(values[node.inputs[0]].shape)))))
        elif isinstance(node.settings, Reduce):
            producer = values[node.inputs[0]].producer
            if node.op == "logsumexp" or (producer is not None and nodes[producer].op == "exp"):
                return node._replace(settings=Mix(node.settings.axes))  # a softmax, spelled out
        return node

    def _after_write(self, node: Node) -> Field:
        values, (whole, part) = self._trace.values, node.inputs
        layout = self._wholes[node.outputs[0]] = self._wholes.pop(whole, values[whole])
        old, new = self._fields[whole] or _NOTHING, self._fields[part]
        return self._shared(rules.field_after_write(old, new, layout, values[part], node.write_offset)) if new else old

    def _looked_up(self, node: Node, result: Shape) -> Field:
        """A look-up in a table, or a choice between constants, keeps the axes of its indices."""
        for index in node.selectors:
            if field := self._fields[index]:
                shape = self._trace.values[index].shape
                if node.kind is not Kind.GATHER:
                    return self._shared(axes.broadcast(field, shape, result))
                self._positional |= axes.origins(field.axes) - field.mixed
                return field if shape in (result, result[:-1]) else self._shared(axes.keeping(field, ()))
        return _NOTHING

    def _note_positions(self, node: Node, operands: list[Operand]) -> None:
        for position, (field, shape) in enumerate(operands):
            if field is None:
                continue
            if isinstance(node.settings, Slider) and position == 0:
                dims = rules.slid_dims(node.settings, shape)
                for dim in dims:
                    under = axes.origins(axis for axis in field.axes if axis.lies_in({dim}))
                    # With no axis under the window, it slides along one of those that were lost in mixing.
                    self._positional |= under if under or shape[dim] == 1 else field.mixed
                channels = dims.start - 1
            else:
                channels = rules.summed_dim(position, shape)
            if node.kind in (Kind.CONVOLUTION, Kind.PRODUCT) or (node.kind is Kind.ATTENTION and not position):
                apart = (axis for axis in field.axes if any(digit.dim != channels for digit in axis.digits))
                self._positional |= axes.origins(apart) - field.mixed
