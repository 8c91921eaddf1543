"""Follows each axis of the inputs through a trace, and notes where its positions first affect each other.

Where an operator's rule is unknown, its result's axes are unlabelled, so nothing is suspected of them.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dl_depth.engine.graph.settings import (
    Adaptive,
    Convolution,
    Flip,
    Join,
    Mix,
    Pad,
    Permute,
    Reduce,
    Roll,
    Select,
    Slice,
    Sliding,
    Split,
)
from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.graph.trace import NORMAL_DRAWS, REARRANGING, UNIFORM_DRAWS, Kind, Node, Trace, Value
from dl_depth.features.mistakes.labels import (
    BATCH,
    FEATURES,
    Axes,
    axis_of,
    broadcast,
    each_label,
    has_torn_batch,
    labels_of,
    reshaped,
    resized,
    unlabelled,
)
from dl_depth.features.mistakes.triangles import is_causal_mask, shows_the_future

_RUNNING = ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")  # each position reads only earlier ones
_MATRIX_PRODUCTS = ("matmul", "bmm", "mm", "mv", "addmm", "baddbmm")
_WRITING_ALONG_AN_AXIS = ("index_add", "index_copy", "index_reduce", "scatter")
_DRAWS = (*UNIFORM_DRAWS, *NORMAL_DRAWS, "randint", "randint_like", "random", "randperm")
_LOSING_TRACK = ("alias", "as_strided", "diagonal", "unfold")


class State(NamedTuple):
    """What is known of one value."""

    axes: Axes
    # These two give, by label, the first node at which a position read others, and at which it read later ones.
    mixed: Mapping[int, int] = {}
    leaked: Mapping[int, int] = {}
    ahead: Mapping[int, tuple[int, int]] = {}  # by label: how far windows reach ahead, and the node that made it so
    is_masked: bool = False  # it is attention's scores or weights, behind a causal mask


class AxisFlow:
    """The `states` of a trace's values, and what was seen of each label on the way."""

    def __init__(self, trace: Trace, weak_masks: frozenset[int] = frozenset()) -> None:
        self.trace = trace
        self.weak_masks = weak_masks  # the nodes whose masks rule nothing out
        self.states = [State(unlabelled(value.shape)) for value in trace.values]
        self.input_axes: dict[int, tuple[int, int]] = {}  # by label, an input's position and its axis
        self.causal: dict[int, int] = {}  # by label, its first causal mask, or else the first causal node
        # These are sets of labels.
        self.weighted = 0  # a weight has a row for each position, which fixes their number
        self.told_apart = 0  # a constant or a weight differs from one position to the next
        self.resampled = 0
        self.of_graph = 0  # positions are joined by an input, as a graph's nodes are by its adjacency
        self.encoded = 0  # attention went both ways along it before anything causal did
        self.reversed = 0  # causal layers run both ways along it, on purpose
        self.read_as_features: dict[int, bool] = {}  # by each node that needs features: whether it got positions
        self._met_causal: set[int] = set()  # the encoded labels along which something causal has run since
        self._noise: set[int] = set()  # values from random draws alone, which tell no position from another
        self._label_inputs()
        for index, node in enumerate(trace.nodes):
            if any(trace.values[value].varies for value in node.outputs):
                self._index = index
                self._follow(node)
            elif node.op in _DRAWS or not self._noise.isdisjoint(node.operands):
                self._noise.update(node.outputs)

    def is_torchs_attention(self, node: Node) -> bool:
        """Whether the node belongs to torch's own attention layer, and not to another class of that name."""
        return (node.call, node.source) in self._attention_lines

    @cached_property
    def _attention_lines(self) -> set[tuple[int, str | None]]:
        """The calls of torch's attention layer, with their lines. All of its work is put down to the caller's line."""
        trace = self.trace
        inside = [node for node in trace.nodes if trace.module_types.get(trace.module_of(node)) == "MultiheadAttention"]
        weighing = {(node.call, node.source) for node in inside if node.kind is Kind.ATTENTION or node.op == "softmax"}
        return weighing & {(node.call, node.source) for node in inside if isinstance(node.settings, Permute)}

    def _label_inputs(self) -> None:
        shapes = [self.trace.values[value].shape for value in self.trace.inputs]
        for position, (value, shape) in enumerate(zip(self.trace.inputs, shapes, strict=True)):
            axes = []
            for axis, size in enumerate(shape):
                if axis == 0 and shape[:1] == shapes[0][:1]:
                    label = BATCH
                else:
                    label = BATCH << (len(self.input_axes) + 1)
                    self.input_axes[label] = position, axis
                axes.append(axis_of(label, size))
            self.states[value] = State(tuple(axes))

    def _follow(self, node: Node) -> None:
        """Sets the states of a node's results."""
        operands = [self.states[value] for value in node.operands]
        self._state = _merged(operands)
        for number, value in enumerate(node.outputs):
            shape = self.trace.values[value].shape
            axes = self._axes_after(node, [state.axes for state in operands], shape, number) if operands else None
            if axes is None or len(axes) != len(shape) or 0 in shape:
                axes = unlabelled(shape)
            state = self._state._replace(axes=resized(axes, shape))
            if _is_computed_index(self.trace.values[value]):  # such as the number of tokens that each expert gets
                state = State(state.axes)
            self.states[value] = state

    def _mix(self, labels: int, *, is_causal: bool = False) -> None:
        """Notes that the present node lets the positions with these labels read each other.

        Picking by indices that follow from an input does not count. Experts sort the tokens of all samples and put them
        back, and `x[arange(batch), last]` takes each sample's own.
        """
        if any(self.trace.values[value].varies for value in self.trace.nodes[self._index].selectors):
            return
        state = self._state
        here = dict.fromkeys(each_label(labels & ~FEATURES), self._index)
        leaked = state.leaked if is_causal else {**here, **state.leaked}
        self._state = state._replace(mixed={**here, **state.mixed}, leaked=leaked)

    def _mix_along(self, node: Node, axes: Axes, places: tuple[int, ...]) -> None:
        """Notes that the present node works along the axes at these places. Along masked keys, it stays causal."""
        is_causal = node.op in _RUNNING or (self._state.is_masked and places == (len(axes) - 1,))
        self._mix(labels_of(*(axes[place] for place in places if place < len(axes))), is_causal=is_causal)

    def _shift(self, labels: int, by: int) -> None:
        """Notes that each position with these labels now reads `by` more positions ahead."""
        ahead = dict(self._state.ahead)
        for label in each_label(labels & ~FEATURES):
            reach, cause = ahead.get(label, (0, self._index))
            ahead[label] = reach + by, cause if reach > 0 else self._index
        self._state = self._state._replace(ahead=ahead)

    def _note_causal(self, labels: int) -> None:
        """Notes that the present node is causal along these labels, unless it is a decoder's, beside an encoder."""
        for label in each_label(labels & ~FEATURES):
            if label & self.encoded:
                is_first = label not in self._met_causal
                self._met_causal.add(label)
                if not is_first or label not in self._state.leaked:
                    continue
                self.encoded &= ~label  # it goes on with what attention has mixed, so that was no encoder
            earlier = self.causal.get(label)
            if earlier is None or (self._index in self.trace.masks and earlier not in self.trace.masks):
                self.causal[label] = self._index

    def _note_features(self, labels: int) -> None:
        """Notes that the present node takes an axis with these labels for features."""
        self.read_as_features[self._index] = labels > (FEATURES | BATCH) and not labels & FEATURES

    def _axes_after(self, node: Node, operands: list[Axes], shape: Shape, number: int) -> Axes | None:
        """Returns the axes of the node's result with this number, at any sizes, or None if they are not known."""
        first = operands[0]
        settings = node.settings
        if node.kind is Kind.PRODUCT:
            if node.op in ("matmul", "mv") and len(node.inputs) == 2:
                return self._after_matmul(node, first, operands[1], shape)
            return self._after_product(node, operands, shape)
        if node.kind is Kind.ATTENTION:
            return self._after_attention(node, operands)
        if node.kind is Kind.RECURRENT:
            return self._after_recurrence(node, first, shape, number)
        if node.kind is Kind.NORM:
            self._mix(labels_of(*_normalised_axes(node, first)))
            if len(dict(node.options).get("normalized_shape", ())) == 1 and len(operands) > 1:  # it has weights
                self._note_features(labels_of(first[-1]))
            return first
        if node.op == "embedding":
            return (*operands[len(node.inputs)], axis_of(FEATURES, shape[-1])) if node.selectors else None
        if isinstance(settings, Convolution | Sliding | Adaptive):
            return self._after_window(node, settings, first, shape)
        if isinstance(settings, Reduce):
            self._mix_along(node, first, settings.axes)
            kept = tuple(axis for place, axis in enumerate(first) if place not in settings.axes)
            return first if len(shape) == len(first) else kept
        if isinstance(settings, Mix) and len(settings.axes) == len(first) > 2 and not settings.is_fourier:
            return None  # it may read anywhere, as a sampled grid does, which shows no mixing
        if isinstance(settings, Mix | Roll):
            self._mix_along(node, first, settings.axes)
            if node.op.startswith(_WRITING_ALONG_AN_AXIS):
                return _after_writing(first, operands[len(node.inputs) - 1], settings.axes, shape)
            return first
        if isinstance(settings, Join):
            parts = [axes for axes in operands if len(axes) == len(shape) - settings.is_new_axis]
            if settings.is_new_axis:
                parts = [(*axes[: settings.axis], (), *axes[settings.axis :]) for axes in parts]
            return broadcast([resized(axes, shape) for axes in parts], shape)
        if node.kind in REARRANGING or isinstance(settings, Flip | Pad):
            return self._after_moving(node, first, shape)
        if node.kind is Kind.RESIZE:
            self.resampled |= labels_of(*first[2:])
            return first
        if node.op == "repeat" or (node.kind is Kind.GATHER and node.op in ("index_select", "gather")):
            return first
        if settings is None and node.kind not in (Kind.GATHER, Kind.UNKNOWN):
            return self._after_elementwise(node, operands, shape)
        return None

    def _after_moving(self, node: Node, axes: Axes, shape: Shape) -> Axes | None:
        """Returns the axes after a view, a copy, a flip or padding."""
        settings = node.settings
        before = self.trace.values[node.operands[0]].shape
        if isinstance(settings, Flip):
            self._mix(labels_of(*(axes[axis] for axis in settings.axes)))
        if isinstance(settings, Permute | Flip):
            return tuple(axes[axis] for axis in settings.order)
        if isinstance(settings, Select):
            return axes[: settings.axis] + axes[settings.axis + 1 :]
        if isinstance(settings, Pad):
            for axis, padding in zip(reversed(axes), reversed(settings.before), strict=False):
                if padding:
                    self._shift(labels_of(axis), -padding)
            return axes
        if isinstance(settings, Slice) and settings.start:
            self._shift(labels_of(axes[settings.axis]), settings.start)
        if isinstance(settings, Slice | Split) or before == shape:
            return axes
        if node.op in _LOSING_TRACK or 0 in shape:
            return None
        if np.prod(before) == np.prod(shape):
            return reshaped(axes, shape)
        return broadcast([axes], shape)

    def _after_elementwise(self, node: Node, operands: list[Axes], shape: Shape) -> Axes | None:
        shapes = [self.trace.values[value].shape for value in node.operands]
        if not all(_broadcasts(operand, shape) for operand in shapes):
            return None
        axes = broadcast(operands, shape)
        # A causal mask marks no position if there is a sequence for each position of another axis, which may be time.
        is_mask = self._index in self.trace.masks and labels_of(*axes[:-2]) > FEATURES
        for value, operand in zip(node.operands, shapes, strict=True):
            is_constant = not self.trace.values[value].varies and value not in self._noise
            if node.kind in (Kind.SUM, Kind.MULTIPLY) and is_constant and not is_mask:
                sizes = zip(reversed(axes), reversed(operand), strict=False)
                self.told_apart |= labels_of(*(axis for axis, size in sizes if size > 1))
        if node.kind is Kind.SUM and _adds_features_to_positions(operands):
            self.read_as_features[self._index] = True
        self._note_mask(axes, shape)
        return axes

    def _note_mask(self, axes: Axes, shape: Shape) -> None:
        """Notes a causal mask on the present node's result, if it applies one."""
        if len(shape) > 1 and is_causal_mask(self.trace.masks.get(self._index), shape[-1]):
            hides_nothing = self._index in self.weak_masks and not self._state.is_masked
            self._note_causal(labels_of(axes[-1]) & labels_of(axes[-2]))
            self._state = self._state._replace(is_masked=True)
            if hides_nothing or shows_the_future(self.trace.masks.get(self._index), shape[-1]):
                self._mix(labels_of(axes[-1]))

    def _after_matmul(self, node: Node, left: Axes, right: Axes, shape: Shape) -> Axes | None:
        """Returns the axes after a product in which a vector stands for a matrix of one column, or of one row."""
        if len(right) == 1 and len(left) > 1:
            axes = self._after_product(node, [left, (*right, ())], (*shape, 1))
            return axes[:-1] if axes else None
        if len(left) == 1 and len(right) > 1:
            axes = self._after_product(node, [((), *left), right], (*shape[:-1], 1, shape[-1]))
            return (*axes[:-2], axes[-1]) if axes else None
        return self._after_product(node, [left, right], shape)

    def _after_product(self, node: Node, operands: list[Axes], shape: Shape) -> Axes | None:
        is_masked = self._state.is_masked
        self._state = self._state._replace(is_masked=False)
        if len(node.inputs) != 2 or not shape:
            return None
        left, right = operands[:2]
        factors = [self.trace.values[value] for value in node.inputs]
        if node.op == "linear" and len(right) == 2:
            right = right[::-1]
        elif node.op not in _MATRIX_PRODUCTS or len(left) < 2 or len(right) < 2:
            return None
        summed = labels_of(*left[-1:], right[-2])
        is_attention = bool(summed & labels_of(*left[-2:-1])) and all(factor.varies for factor in factors)
        if is_attention and not is_masked:
            self._note_encoding(summed)
        self._mix(summed, is_causal=is_masked)
        rows, columns = left[-2:-1], right[-1]
        if not factors[1].varies:
            columns = axis_of(FEATURES if factors[1].learned else 0, shape[-1])
        elif not factors[0].varies and rows:
            rows = (axis_of(FEATURES if factors[0].learned else 0, shape[-2]),)
        if not all(factor.varies for factor in factors):
            is_accident = any(map(has_torn_batch, (left, right)))  # which does not show that axis 0 is no batch
            self.weighted |= summed & ~BATCH if is_accident else summed
            self._note_features(summed)
        elif not all(factor.products_before for factor in factors):
            self.of_graph |= summed
        axes = (*broadcast([left[:-2], right[:-2]], shape[:-2]), *rows, columns)
        self._note_mask(axes, shape)  # which baddbmm adds
        return axes

    def _note_encoding(self, labels: int) -> None:
        self.encoded |= sum(label for label in each_label(labels) if label not in self.causal)

    def _after_attention(self, node: Node, operands: list[Axes]) -> Axes | None:
        if len(node.inputs) < 3 or min(map(len, operands[:3])) < 2:
            return None
        query, key, value = operands[:3]
        keys = self.trace.values[node.inputs[1]].shape[-2]
        mask = self.trace.masks.get(self._index)
        has_causal_flag = bool(dict(node.options).get("is_causal"))
        is_causal = has_causal_flag or is_causal_mask(mask, keys)
        hides_nothing = self._index in self.weak_masks and not has_causal_flag
        own = labels_of(query[-2]) & labels_of(key[-2])
        if is_causal:
            self._note_causal(own)
        else:
            self._note_encoding(own)
        self._mix(labels_of(key[-2]), is_causal=is_causal and not hides_nothing and not shows_the_future(mask, keys))
        return (*query[:-1], value[-1])

    def _after_recurrence(self, node: Node, axes: Axes, shape: Shape, number: int) -> Axes | None:
        if not isinstance(node.settings, Mix) or len(axes) != 3 or len(shape) != 3:
            return None
        time = node.settings.axes[0]
        features = axis_of(FEATURES, shape[-1])
        self.weighted |= labels_of(axes[-1])
        first_state = self.trace.values[node.inputs[1]]  # which is half as wide as a result of both directions
        goes_one_way = self.trace.values[node.outputs[0]].shape[-1:] == first_state.shape[-1:]
        self._mix(labels_of(axes[time]), is_causal=goes_one_way)
        if number:  # a last state
            return (), axes[1 - time], features
        return (*axes[:2], features)

    def _after_window(
        self, node: Node, settings: Convolution | Sliding | Adaptive, axes: Axes, shape: Shape
    ) -> Axes | None:
        """Returns the axes after a convolution or a pool."""
        rank = len(settings.output_size if isinstance(settings, Adaptive) else settings.kernel_size)
        if len(axes) != len(shape) or len(axes) <= rank:
            return None
        for place, axis in enumerate(axes[-rank:]):
            labels = labels_of(axis)
            if isinstance(settings, Adaptive):
                if shape[place - rank] != self.trace.values[node.inputs[0]].shape[place - rank]:
                    self._mix(labels)
                continue
            kernel = settings.kernel_size[place]
            if settings.stride[place] > 1 or getattr(settings, "transposed", False):
                self.resampled |= labels
            if kernel > 1:
                self._mix(labels, is_causal=True)  # `ahead` says whether it is
            self._shift(labels, (kernel - 1) * settings.dilation[place] - settings.padding[place])
            if rank == 1 and kernel > 1 and isinstance(settings, Convolution):
                self._note_causal_padding(node, settings, labels)
        if not isinstance(settings, Convolution):
            return axes
        channels = labels_of(axes[-rank - 1])
        if settings.groups == 1:
            self.weighted |= channels
            self._note_features(channels)
        made = axis_of(0 if settings.groups > 1 and channels != FEATURES else FEATURES, shape[-rank - 1])
        return (*axes[: -rank - 1], made, *axes[-rank:])

    def _note_causal_padding(self, node: Node, settings: Convolution, labels: int) -> None:
        """Notes that a convolution along one axis is causal, if it is padded so as to reach only back."""
        padding = settings.padding[0]
        producer = self.trace.values[node.inputs[0]].producer
        if producer is not None and isinstance(pad := self.trace.nodes[producer].settings, Pad) and pad.before:
            padding += pad.before[-1]
        elif (settings.kernel_size[0], settings.dilation[0], padding) == (2, 1, 1):
            return  # a kernel of 2 gets this padding in any model, since none would centre it
        is_padded = padding >= (settings.kernel_size[0] - 1) * settings.dilation[0]
        for label in each_label(labels & ~FEATURES):
            if not is_padded and self._state.ahead[label][0] > 0:
                continue
            leak = self._state.leaked.get(label)
            if leak is not None and isinstance(self.trace.nodes[leak].settings, Flip):
                self.reversed |= label
            self._note_causal(label)


def _after_writing(target: Axes, source: Axes, places: tuple[int, ...], shape: Shape) -> Axes:
    """Returns the axes after a source is written into a target along these places. Its other axes stay as they are."""
    kept = tuple(() if place in places else axis for place, axis in enumerate(source))
    return broadcast([target, kept], shape)


def _is_computed_index(value: Value) -> bool:
    return value.lineage.chosen_by >= 0 and "int" in value.dtype


def _merged(operands: list[State]) -> State:
    """Returns what a result inherits from these operands. Of two causes, the earlier stands."""
    if len(operands) == 1:
        return operands[0]
    ahead: dict[int, tuple[int, int]] = {}
    for state in operands:
        for label in each_label(labels_of(*state.axes) & ~FEATURES):
            reach = state.ahead.get(label, (0, 0))
            ahead[label] = max(reach, ahead.get(label, reach))
    mixed = _earliest(state.mixed for state in operands)
    leaked = _earliest(state.leaked for state in operands)
    return State((), mixed, leaked, ahead, any(state.is_masked for state in operands))


def _earliest(causes: Iterable[Mapping[int, int]]) -> dict[int, int]:
    found: dict[int, int] = {}
    for by_label in causes:
        for label, node in by_label.items():
            found[label] = min(node, found.get(label, node))
    return found


def _adds_features_to_positions(operands: list[Axes]) -> bool:
    """Returns whether some axis holds only features in one operand, and only positions in another."""
    for aligned in zip(*map(reversed, operands), strict=False):
        labels = [labels_of(axis) for axis in aligned]
        if FEATURES in labels and any(held > (FEATURES | BATCH) and not held & FEATURES for held in labels):
            return True
    return False


def _broadcasts(operand: Shape, result: Shape) -> bool:
    sizes = zip(reversed(operand), reversed(result), strict=False)
    return len(operand) <= len(result) and all(size in (1, full) for size, full in sizes)


def _normalised_axes(node: Node, axes: Axes) -> Axes:
    """Returns the axes over which a norm takes its statistics. One that uses running statistics has none."""
    options = dict(node.options)
    if "normalized_shape" in options:
        return axes[-len(options["normalized_shape"]) :]
    if options.get("training"):
        return axes[:1] + axes[2:]
    if options.get("use_input_stats"):
        return axes[2:]
    return axes[1:] if "num_groups" in options else ()
