"""Suspects that samples affect each other, or that a position of a causal model depends on later ones."""

from typing import NamedTuple

from dl_depth.engine.graph.settings import Join, Mix, Reduce, Select
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.graph.trace import REARRANGING, Kind, Node
from dl_depth.features.mistakes.flow import AxisFlow
from dl_depth.features.mistakes.labels import BATCH, FEATURES, Axis, has_torn_batch, labels_of, size_of
from dl_depth.features.mistakes.result import Mistake, mistake_at
from dl_depth.features.mistakes.triangles import is_weak_fill, shows_the_future

_SORTS = ("sort", "argsort")


class OutputAxis(NamedTuple):
    """Where an output has the positions of an input's axis. They may be merged with others, as in (B * T, V)."""

    axis: int
    size: int  # the number of positions
    step: int = 1  # along that axis, from one position to the next


class Dependence(NamedTuple):
    """A mistake that stands if changing one position along an input's axis moves an output's other positions."""

    mistake: Mistake
    position: int  # of the input
    axis: int
    changed: int  # the position along that axis
    outputs: dict[int, OutputAxis]  # by the position of each output that has that axis, where it has it
    is_suspected: bool = True  # the trace shows it; otherwise only a run could
    lengths: int | None = None  # the position of an input by which the model sorts its samples


def _outputs_along(flow: AxisFlow, label: int, size: int) -> dict[int, OutputAxis]:
    """Returns where each output has this label, if it is on just one axis, whole. Scores of all pairs have two."""
    found = {}
    for position, value in enumerate(flow.trace.outputs):
        axes = flow.states[value].axes
        places = [place for place, axis in enumerate(axes) if labels_of(axis) & label]
        if len(places) == 1 and (step := _step_along(axes[places[0]], label, size)):
            found[position] = OutputAxis(places[0], size, step)
    return found


def _step_along(axis: Axis, label: int, size: int) -> int | None:
    """Returns how far apart the positions with this label are on an axis, or None unless it holds each of them."""
    if size_of(axis) == size:
        return 1
    places = [place for place, factor in enumerate(axis) if factor.labels & label]
    if len(places) != 1 or axis[places[0]].size != size:
        return None
    return size_of(axis[places[0] + 1 :])


def suspect_mixed_samples(flow: AxisFlow, *, has_one_sample: bool) -> Dependence | None:
    """Returns where an output's samples first read each other, unless the first axis is no batch.

    `has_one_sample` says that the user gave that axis a size of 1. Nobody means attention over one position.
    """
    node = _first_to_mix_samples(flow)
    if node is None:
        return None
    trace = flow.trace
    shape = trace.input_specs[0].shape
    is_lone_sequence = has_one_sample and shape[1] > 1 and len(trace.inputs) == 1
    attends_to_one_position = is_lone_sequence and flow.is_torchs_attention(node)
    if _is_time_first(flow) and not attends_to_one_position:
        return None
    evidence = f"{node.called or node.op} works across the batch, so each sample's output depends on the others."
    mistake = mistake_at(trace, node, "samples_mix", evidence, _fix_for_samples(flow, node))
    if node.kind is Kind.PRODUCT and (step := _tearing_step(flow, node)):
        evidence = f"After this {step.called or step.op}, rows hold parts of several samples."
        mistake = mistake_at(trace, step, "samples_mix", evidence, _fix_for_samples(flow, step))
    middle = (shape[0] - 1) // 2  # which a recurrence over the batch passes on, whichever way it goes
    return Dependence(mistake, 0, 0, middle, _outputs_along(flow, BATCH, shape[0]))


def _tearing_step(flow: AxisFlow, node: Node) -> Node | None:
    """Returns the reshape right before a node that tears the batch apart, or the cat that lengthened it for that."""
    for value in node.inputs:
        reshape = _maker_of(flow, value)
        if reshape is None or reshape.kind not in REARRANGING or reshape.settings or not reshape.inputs:
            continue
        if has_torn_batch(flow.states[value].axes) and not has_torn_batch(flow.states[reshape.inputs[0]].axes):
            earlier = _maker_of(flow, reshape.inputs[0])
            return earlier if earlier and _lengthens_batch(flow, earlier) else reshape
    return None


def _maker_of(flow: AxisFlow, value: int) -> Node | None:
    index = flow.trace.values[value].producer
    return None if index is None else flow.trace.nodes[index]


def _lengthens_batch(flow: AxisFlow, node: Node) -> bool:
    """Whether a node joins parts along the batch's axis into more rows than there are samples."""
    if not isinstance(node.settings, Join) or node.settings.is_new_axis:
        return False
    axis = flow.states[node.outputs[0]].axes[node.settings.axis]
    return labels_of(axis) == BATCH and size_of(axis) > flow.trace.input_specs[0].shape[0]


def suspect_unseen_mixing(flow: AxisFlow) -> Dependence | None:
    """Returns a dependence for a real run to decide, where the trace shows none and the first axis is a batch.

    A graph's nodes and the tokens that experts take are picked by computed indices, and are meant to meet.
    Samples that are sorted by their lengths are not.
    """
    trace = flow.trace
    shape = trace.input_specs[0].shape if trace.input_specs else ()
    if len(shape) < 2 or shape[0] < 2:
        return None
    lengths = _sorted_lengths(flow)
    picks = [node for node in trace.nodes if _picks_by_computed_indices(flow, node)]
    if lengths is None and (picks or (flow.weighted | flow.told_apart | flow.of_graph) & BATCH):
        return None
    outputs = _outputs_along(flow, BATCH, shape[0])
    for position, value in enumerate(trace.outputs):
        sizes = trace.values[value].shape
        may_be_time_first = len(sizes) > 2 and sizes[1] == shape[1] and not labels_of(flow.states[value].axes[1])
        if may_be_time_first and lengths is None:  # there is a length for each sample
            return None
        if sizes[:1] == shape[:1] and shape[0] not in sizes[1:]:
            outputs.setdefault(position, OutputAxis(0, shape[0]))
    if lengths is not None:  # later outputs, such as a latent's mean, are often left sorted for a loss that sums them
        outputs = {position: axis for position, axis in outputs.items() if position == 0}
    live = trace.reaching()
    nodes = [node for node in trace.nodes if node.inputs and not live.isdisjoint(node.outputs)]
    causes = [node for node in nodes if _may_mix_samples(flow, node, shape[0])]
    only_reshapes = bool(causes) and all(cause.kind in REARRANGING for cause in causes)  # not how steps meet
    if not outputs or (lengths is None and _is_time_first(flow) and not only_reshapes):
        return None
    if lengths is not None:
        causes = [node for node in nodes if _moves_batch_by_reshape(flow, node, shape[0])] or [
            cause for cause in causes if cause.op not in _SORTS and cause not in picks
        ]
    evidence = "Each sample's output depends on the others."
    if causes or picks:
        node = (causes or picks)[0]
        evidence += f" The likeliest cause is this {node.called or node.op}."
        fix = _fix_for_samples(flow, node) if causes else "Check that the sort is undone once, by order.argsort()."
        mistake = mistake_at(trace, node, "samples_mix", evidence, fix)
    elif any("quant" in node.op or node.op.endswith("_dynamic") for node in nodes):
        return None  # its samples share a scale, by which each is rounded
    else:
        mistake = Mistake("samples_mix", "", None, evidence, "Look for a step that works along axis 0, or reorders it.")
    return Dependence(mistake, 0, 0, (shape[0] - 1) // 2, outputs, is_suspected=False, lengths=lengths)


def _sorted_lengths(flow: AxisFlow) -> int | None:
    """Returns the position of an input with a whole number for each sample, which a recurrent model sorts."""
    trace = flow.trace
    sorted_values = tuple(value for node in trace.nodes if node.op in _SORTS for value in node.inputs)
    batch = trace.input_specs[0].shape[:1]
    if not sorted_values or not any(node.kind is Kind.RECURRENT for node in trace.nodes):
        return None
    behind = trace._replace(outputs=sorted_values).reaching()
    for position, number in enumerate(trace.inputs):
        value = trace.values[number]
        if number in behind and value.shape == batch and "int" in value.dtype:
            return position
    return None


def _moves_batch_by_reshape(flow: AxisFlow, node: Node, batch: int) -> bool:
    """Whether, going by sizes alone, a reshape puts the batch first where it was second, or the reverse."""
    if node.kind not in REARRANGING or node.settings or not node.op.endswith(("view", "reshape")):
        return False
    shapes = (flow.trace.values[value].shape for value in (node.inputs[0], node.outputs[0]))
    before, after = ([size for size in shape if size > 1] for shape in shapes)
    return any(one[:1] == other[1:2] == [batch] != other[:1] for one, other in ((before, after), (after, before)))


def _picks_by_computed_indices(flow: AxisFlow, node: Node) -> bool:
    """Whether indices that follow from an input pick among values that do so too, and not from a stored table."""
    values = flow.trace.values
    return any(values[value].varies for value in node.selectors) and any(values[value].varies for value in node.inputs)


def _may_mix_samples(flow: AxisFlow, node: Node, batch: int) -> bool:
    """Whether a node works along an unknown axis as long as the batch, lengthens the batch, or blends it away."""
    if not flow.trace.values[node.inputs[0]].varies:
        return False
    before = flow.states[node.inputs[0]].axes
    if isinstance(node.settings, Mix | Reduce):
        along = [before[place] for place in node.settings.axes if place < len(before)]
        return any(size_of(axis) == batch and labels_of(axis) in (0, BATCH) for axis in along)
    after = flow.states[node.outputs[0]].axes
    if isinstance(node.settings, Join):
        return _lengthens_batch(flow, node)
    if node.kind not in REARRANGING or node.settings or not labels_of(*before) & BATCH:
        return False
    is_displaced = bool(after) and size_of(after[0]) == batch and labels_of(after[0]) != BATCH
    return is_displaced or not labels_of(*after) & BATCH


def find_one_sample_taken(flow: AxisFlow) -> Mistake | None:
    """Returns where a step of a sequence was meant and one sample is taken, as by `x[:, -1]` on time-first data."""
    trace = flow.trace
    if any(labels_of(*flow.states[value].axes) & BATCH for value in trace.outputs):
        return None
    picks = [
        node
        for node in trace.nodes
        if isinstance(node.settings, Select)
        and node.inputs
        and labels_of(flow.states[node.inputs[0]].axes[node.settings.axis]) == BATCH
    ]
    if len(picks) != 1 or len(picks[0].outputs) != 1:  # a loop takes each in turn
        return None
    node = picks[0]
    state = flow.states[node.inputs[0]]
    steps = labels_of(state.axes[0])
    is_kept = any(labels_of(*flow.states[value].axes) & steps for value in trace.outputs)
    if steps <= FEATURES | BATCH or steps not in state.mixed or BATCH in state.mixed or not is_kept:
        return None
    shape = show_shape(trace.values[node.inputs[0]].shape)
    evidence = f"{shape} has its steps on axis 0 and the batch after them, so this index keeps just one sample."
    return mistake_at(trace, node, "samples_mix", evidence, "Index axis 0 to take a step of each sample.")


def takes_time_first(flow: AxisFlow) -> bool:
    """Whether a recurrent or attention layer reads the first input's axis 0 as time, and its axis 1 as the batch."""
    first = min((state.mixed[BATCH] for state in flow.states if BATCH in state.mixed), default=None)
    if first is None or len(flow.trace.input_specs[0].shape) < 2:
        return False
    return _has_batch_first_option(flow, flow.trace.nodes[first]) and _is_time_first(flow)


def note_time_first(flow: AxisFlow) -> str | None:
    """Returns a note if a layer is right for time-first inputs, and would mix the samples of batch-first ones."""
    node = _first_to_mix_samples(flow)
    if node is None or not _has_batch_first_option(flow, node) or not _is_time_first(flow):
        return None
    if flow.trace.input_specs[0].shape[1] == 1:  # which is hardly a length
        return None
    return (
        f"{flow.trace.module_of(node) or 'The model'} takes axis 0 of the input for time, and axis 1 for the batch. "
        "If your inputs have the batch first, their samples mix: build it with batch_first=True."
    )


def _first_to_mix_samples(flow: AxisFlow) -> Node | None:
    """Returns the first node that works along the first input's axis 0, if an output keeps that axis unmarked."""
    trace = flow.trace
    shape = trace.input_specs[0].shape if trace.input_specs else ()
    if len(shape) < 2 or (flow.weighted | flow.told_apart | flow.of_graph) & BATCH:
        return None
    outputs = _outputs_along(flow, BATCH, shape[0])
    causes = [flow.states[trace.outputs[position]].mixed.get(BATCH) for position in outputs]
    first = min((index for index in causes if index is not None), default=None)
    return None if first is None else trace.nodes[first]


def _has_batch_first_option(flow: AxisFlow, node: Node) -> bool:
    return node.kind is Kind.RECURRENT or flow.is_torchs_attention(node)


def _is_time_first(flow: AxisFlow) -> bool:
    """Whether the first input's second axis can be the batch: an output keeps it, and nothing mixes or marks it."""
    trace = flow.trace
    shape = trace.input_specs[0].shape
    if shape[1] == 1:  # which leaves no trace
        is_sequence = len(shape) == 3 or "int" in str(trace.input_specs[0].dtype)
        return is_sequence and not any(node.kind is Kind.CONVOLUTION for node in trace.nodes)
    label = next(label for label, place in flow.input_axes.items() if place == (0, 1))
    if (flow.weighted | flow.told_apart) & label:
        return False
    outputs = _outputs_along(flow, label, shape[1])
    return any(label not in flow.states[trace.outputs[position]].mixed for position in outputs)


def _fix_for_sequence_layer(flow: AxisFlow, node: Node) -> str:
    """Returns the advice for a recurrent or attention layer. `batch_first` is named only where it would help."""
    first = node
    if node.kind is not Kind.RECURRENT:
        first = next(earlier for earlier in flow.trace.nodes if earlier.call == node.call)
    axes = flow.states[first.inputs[0]].axes if first.inputs else ()
    if len(axes) == 2:
        return "This layer takes a matrix for one sequence. Give it three axes: the batch, the steps and the features."
    if len(axes) == 3 and labels_of(axes[1]) == BATCH:
        return "This layer gets the batch on axis 1, so build it with batch_first=False."
    if len(axes) == 3 and labels_of(axes[1]) & BATCH:
        return "This layer gets the batch among its steps. Keep the batch on an axis of its own."
    return "If your inputs have the batch first, build this layer with batch_first=True."


def _fix_for_samples(flow: AxisFlow, node: Node) -> str:
    if _has_batch_first_option(flow, node):
        return _fix_for_sequence_layer(flow, node)
    if isinstance(node.settings, Join):
        return "Join the parts along an axis of features or positions, and not along that of the batch."
    if node.kind in REARRANGING:
        return "Move the batch to its new place with permute or transpose first. A reshape keeps the order of axes."
    if dict(node.options).get("training"):
        return "Keep running statistics, and pass training=self.training."
    state = flow.states[node.outputs[0]]
    if node.op == "softmax" and state.is_masked and labels_of(*state.axes[-1:]) == BATCH:
        return "Its causal mask lies along the batch, so this attention takes time first. Move the batch to axis 1."
    if node.kind in (Kind.ATTENTION, Kind.PRODUCT):
        return "Put the batch before the last two axes of the operands."
    return "Give it the axes of features or positions, and leave out that of the batch."


def suspect_future(flow: AxisFlow) -> list[Dependence]:
    """Returns a dependence to rule out for each axis along which the model has a causal mask or causal padding."""
    trace = flow.trace
    found = []
    for label, causal in flow.causal.items():
        position, axis = flow.input_axes.get(label, (0, 0))
        length = trace.input_specs[position].shape[axis]
        outputs = _outputs_along(flow, label, length)
        if not outputs or (flow.resampled | flow.reversed) & label:
            continue
        causes = []
        for state in (flow.states[trace.outputs[output]] for output in outputs):
            reach, window = state.ahead.get(label, (0, 0))
            if reach > 0:
                causes.append(window)
            if label in state.leaked:
                causes.append(state.leaked[label])
        cause = min(causes, default=causal)
        node = trace.nodes[cause]
        if cause in flow.weak_masks and is_weak_fill(node):
            evidence = f"This mask sets scores to {dict(node.options)['value']:g}, which the softmax does not rule out."
            fix = 'Fill them with float("-inf").'
        elif cause in flow.weak_masks:
            evidence = "This mask is a float, so its ones and zeros are added to the scores, and hide nothing."
            fix = 'Give it float("-inf") at the later positions and 0 elsewhere.'
        elif causes and not shows_the_future(trace.masks.get(cause), length):
            evidence = f"{node.called or node.op} reads later positions, though the model is causal elsewhere."
            fix = _fix_for_future(node)
        else:
            evidence = "Later positions get past this mask or padding."
            fix = "Check that it hides every later position, before the softmax, and that nothing else mixes positions."
        mistake = mistake_at(trace, node, "sees_future", evidence, fix)
        found.append(Dependence(mistake, position, axis, length - 1, outputs, is_suspected=bool(causes)))
    return found


def _fix_for_future(node: Node) -> str:
    if node.kind in (Kind.CONVOLUTION, Kind.POOL):
        return "Pad only on the left, by (kernel_size - 1) * dilation."
    if node.kind is Kind.ATTENTION or node.op in ("softmax", "matmul", "bmm"):
        return "Mask the scores here too, and take the softmax over the keys, after the mask."
    if node.kind is Kind.RECURRENT:
        return "Build it with bidirectional=False, and the layer after it for half the width."
    return "Compute each position from itself and the earlier ones alone."
