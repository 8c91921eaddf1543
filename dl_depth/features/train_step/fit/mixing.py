"""Whether the samples of a batch meet in a training step, so that smaller batches would give other gradients.

Accumulating is exact for a loss that is a sum or a mean of one term for each sample. Two recordings at different
batch sizes show which axes hold the samples, and the dataflow shows what is done along those.
"""

from collections import Counter
from collections.abc import Iterator

from dl_depth.engine.graph.settings import Flip, Mix, Roll
from dl_depth.engine.graph.trace import REARRANGING, Flow, Kind, Node, Phase, Trace
from dl_depth.features.train_step.steps import Steps, second_batch
from dl_depth.support.errors import DlDepthError

_FORWARD = (Phase.FORWARD, Phase.LOSS)
_MOVING = (*REARRANGING, Kind.GATHER, Kind.CONCAT)
_ADDING = ("add", "sub", "rsub", "neg", "sum", "mean", "nansum", "nanmean", "where")
_NOT_ADDITIVE = (
    "max", "min", "amax", "amin", "median", "logsumexp", "std", "var", "var_mean", "std_mean", "prod", "norm", "dist",
    "linalg_vector_norm",
)  # fmt: skip


def uses_batch_statistics(trace: Trace, phase: Phase) -> bool:
    """Returns whether a batch norm runs in training mode in this phase."""
    for node in trace.nodes:
        is_training = node.phase is phase and "batch_norm" in node.op and dict(node.options).get("training")
        if is_training and trace.values[node.inputs[0]].shape[0] > 1:  # instance norm runs as that of one sample
            return True
    return False


def where_samples_meet(steps: Steps) -> str | None:
    """Returns the first operator by which one sample's gradient depends on another, with its place, or else None.

    Batch norm is not counted, since training with a smaller batch for it is common. It gets a caveat instead.
    """
    batch = steps.first.batch or 1
    if batch == 1:
        return None
    try:
        other = steps.recording(steps.iteration, second_batch(batch))
    except DlDepthError:
        return None
    trace = steps.first.trace
    node = _first_meeting(trace, _batch_axes(trace, other.trace)) or _first_shift(trace, other.trace)
    if node is None:
        return None
    place = node.source or trace.calls[node.call].module
    return f"{node.op.strip('_')} at {place}" if place else node.op.strip("_")


def _first_meeting(trace: Trace, batch_axes: dict[int, set[int]]) -> Node | None:
    """Returns the first node behind the loss that pairs samples, reorders them, or bends a total over them."""
    behind_the_loss = trace._replace(outputs=trace.outputs[:1]).reaching()
    totals: set[int] = set()  # values that sum over the batch, or are linear in such sums
    for node in trace.nodes:
        if node.phase not in _FORWARD or behind_the_loss.isdisjoint(node.outputs):
            continue
        result_axes = batch_axes.get(node.outputs[0])
        if not totals.isdisjoint(node.inputs):
            if result_axes or not _is_linear(trace, node, totals):
                return node
            totals.update(node.outputs)
            continue
        samples = [value for value in node.inputs if batch_axes.get(value) and _is_activation(trace, value)]
        if samples and _is_distance_between_samples(trace, node, batch_axes):
            return node
        if not samples or result_axes is None:
            continue
        if len(result_axes) > max(len(batch_axes[value]) for value in samples) and node.kind not in _MOVING:
            return node  # it has a result for each pair of samples
        if _runs_along(node, batch_axes.get(node.inputs[0], set())):
            return node
        if not result_axes and node.kind not in _MOVING:
            if node.op in _NOT_ADDITIVE:
                return node
            totals.update(node.outputs[:1])  # the second result of `nll_loss` only counts the labels
    return None


def _is_distance_between_samples(trace: Trace, node: Node, batch_axes: dict[int, set[int]]) -> bool:
    """Returns whether the node is `cdist` or `pdist` over the batch. Their kernels change with its size."""
    if not any(name in node.op for name in ("cdist", "pdist", "euclidean_dist")):
        return False
    return all(len(trace.values[value].shape) - 2 in batch_axes.get(value, ()) for value in node.inputs)


def _first_shift(trace: Trace, other: Trace) -> Node | None:
    """Returns the first slice that drops the same few samples at both batch sizes, as `x[1:]` does for negatives."""
    places = {value: place for place, value in _values_by_place(trace)}
    other_shapes = {place: other.values[value].shape for place, value in _values_by_place(other)}
    behind_the_loss = trace._replace(outputs=trace.outputs[:1]).reaching()
    for node in trace.nodes:
        if node.op != "slice" or node.phase not in _FORWARD or behind_the_loss.isdisjoint(node.outputs):
            continue
        whole, part = node.inputs[0], node.outputs[0]
        shapes = [trace.values[value].shape for value in (whole, part)]
        shapes += [other_shapes.get(places.get(value), ()) for value in (whole, part)]
        for size, kept, other_size, other_kept in zip(*shapes, strict=False):
            if size != other_size and size - kept == other_size - other_kept > 0 and _is_activation(trace, whole):
                return node
    return None


def _is_activation(trace: Trace, value: int) -> bool:
    """Returns whether the value is computed from inputs and weights, unlike a mask or a count of labels."""
    lineage = trace.values[value].lineage
    return lineage.flow is Flow.DATA and lineage.learned


def _runs_along(node: Node, axes: set[int]) -> bool:
    """Returns whether the node mixes or shifts along one of these axes of its first input.

    Moving rows by indices does not count: it is how tokens are sorted by expert, and put back.
    """
    if node.selectors or not isinstance(node.settings, Mix | Roll | Flip):
        return False
    return not axes.isdisjoint(node.settings.axes)


def _is_linear(trace: Trace, node: Node, totals: set[int]) -> bool:
    """Returns whether the node only moves, adds or scales the totals among its inputs."""
    if node.kind in _MOVING or node.op in _ADDING:
        return True
    scales = (trace.values[value].lineage for value in node.inputs if value not in totals)
    if any(scale.chosen_by >= 0 and scale.flow is not Flow.DATA for scale in scales):
        return False  # it counts the model's choices in the whole batch, as a loss that balances experts does
    if node.op == "div":
        return totals.isdisjoint(node.inputs[1:])
    is_product = node.op == "mul" or node.kind is Kind.PRODUCT
    return is_product and sum(value in totals for value in node.inputs) == 1


def _batch_axes(trace: Trace, other: Trace) -> dict[int, set[int]]:
    """Returns, for each value of `trace` that `other` has too, the axes whose size changes with the batch."""
    other_shapes = {place: other.values[value].shape for place, value in _values_by_place(other)}
    axes = {}
    for place, value in _values_by_place(trace):
        shape, other_shape = trace.values[value].shape, other_shapes.get(place)
        if other_shape is not None and len(other_shape) == len(shape):
            axes[value] = {axis for axis, size in enumerate(shape) if size != other_shape[axis]}
    return axes


def _values_by_place(trace: Trace) -> Iterator[tuple[object, int]]:
    """Yields each result of the forward pass and the loss, under a key that holds even if a loop runs more often."""
    seen: Counter[object] = Counter()
    for node in trace.nodes:
        if node.phase not in _FORWARD:
            continue
        place = trace.calls[node.call].module, node.source, node.op
        seen[place] += 1
        for position, value in enumerate(node.outputs):
            yield (place, seen[place], position), value
