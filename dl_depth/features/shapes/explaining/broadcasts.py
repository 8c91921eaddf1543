"""Tells a broadcast that is an accident from one that is meant."""

import math
from collections.abc import Iterator

from dl_depth.engine.graph.faults import Failure, Fix
from dl_depth.engine.graph.settings import Convolution, Permute, Product, Sliding
from dl_depth.engine.graph.shapes import Shape, broadcast, show_shape
from dl_depth.engine.graph.trace import Kind, Node
from dl_depth.features.shapes.explaining.site import Site


def shrank_by_accident(site: Site, value: int, axis: int) -> bool:
    """Whether a layer made this axis 1. Global pooling, indexing and reshapes do that on purpose.

    The axis is counted from the end, where the last is 1. An axis that is 1 in the input counts as an accident too.
    """
    while (producer := site.values[value].producer) is not None:
        node = site.nodes[producer]
        rank = len(site.shape(value))
        if not node.carriers:
            return False
        if isinstance(node.settings, Permute):
            axis = rank - node.settings.order[-axis]
        value = site.shortcut_first(node.carriers)[-1]
        if len(site.shape(value)) != rank:
            return False
        size = site.shape(value)[-axis]
        if size != 1:
            return _is_weight_layer(site, node) or _pools_part_of_axis(node, axis, size)
    return True


def _is_weight_layer(site: Site, node: Node) -> bool:
    has_weights = any(site.values[operand].is_weight for operand in node.inputs)
    return has_weights and isinstance(node.settings, Convolution | Product)


def _pools_part_of_axis(node: Node, axis: int, size: int) -> bool:
    """Whether the node is a pool whose window is smaller than this axis, counted from the end."""
    if node.kind is not Kind.POOL or not isinstance(node.settings, Sliding):
        return False
    kernel_size = node.settings.kernel_size
    return axis <= len(kernel_size) and kernel_size[-axis] < size


def outer_broadcasts(site: Site) -> Iterator[Failure]:
    """Yields each loss, sum or product in which a stray axis of 1 makes every sample meet every other.

    For example, 8x1 against 8 gives 8x8.
    """
    for index, node in enumerate(site.nodes):
        if len(node.inputs) != 2:
            continue
        is_loss = "loss" in node.called_as or node.called_as.startswith("kl_div")
        if not is_loss and node.kind not in (Kind.SUM, Kind.MULTIPLY):
            continue
        plain = _before_expansion(site, node.inputs[0])
        stray = _before_expansion(site, node.inputs[1])
        if len(site.shape(plain)) > len(site.shape(stray)):
            plain, stray = stray, plain
        axis = _stray_axis(site.shape(plain), site.shape(stray))
        if axis is None or not (site.values[plain].varies and site.values[stray].varies):
            continue
        if not is_loss:
            axis_from_end = len(site.shape(stray)) - axis
            if not shrank_by_accident(site, stray, axis_from_end) or _is_pairwise(site, index, plain, stray):
                continue
        failure = _stray_axis_failure(site.at(index), plain, stray, axis)
        yield failure._replace(may_be_meant=not is_loss and not _is_written_out_loss(site, index, plain, stray))


def _is_written_out_loss(site: Site, index: int, plain: int, stray: int) -> bool:
    """Whether a prediction meets a target, and all their pairs end in one number, as in `(out - y).square().mean()`."""
    if not (site.is_input(plain) or site.is_input(stray)):
        return False
    pairs = set(site.nodes[index].outputs)
    shape = site.result_shape(site.nodes[index])
    for node in site.nodes[index + 1 :]:
        if pairs.isdisjoint(node.operands) or not node.outputs:
            continue
        if site.result_shape(node) != shape:
            return math.prod(site.result_shape(node)) == 1
        if any(site.values[value].varies and value not in pairs for value in node.operands):
            return False  # the pairs are weighed or masked, as in a ranking loss
        pairs.update(node.outputs)
    return False


def _stray_axis(fewer: Shape, more: Shape) -> int | None:
    """Returns the axis of 1 that is all that `more` adds to `fewer`, if it makes their broadcast larger than both.

    >>> _stray_axis((8,), (8, 1)), _stray_axis((8,), (1, 8))
    (1, None)
    """
    if len(more) != len(fewer) + 1:
        return None
    result = broadcast(fewer, more)
    if result is None or math.prod(result) == math.prod(more):
        return None
    for axis in range(len(more)):
        if (*fewer[:axis], 1, *fewer[axis:]) == more:
            return axis
    return None


def _stray_axis_failure(site: Site, plain: int, stray: int, axis: int) -> Failure:
    fewer, more = site.shape(plain), site.shape(stray)
    result = broadcast(fewer, more)
    assert result is not None
    message = (
        f"{site.nodes[site.node].called} broadcasts {show_shape(more)} against {show_shape(fewer)} "
        f"to {show_shape(result)}, so each sample meets every other."
    )
    edit = site.operand_edit(stray, f"x.squeeze({axis})")
    fix = Fix(f"Squeeze the stray axis out of the {show_shape(more)} operand.", edits=(edit,))
    return site.failure([site.fault([stray, plain], [more, fewer], message, fix)], kind="broadcast")


def _is_pairwise(site: Site, index: int, plain: int, stray: int) -> bool:
    """Whether all pairs are meant: a tensor meets itself, or the pairs weigh something, as attention's scores do."""
    pairs = set(site.nodes[index].outputs)
    shape = site.result_shape(site.nodes[index])
    for node in site.nodes[index + 1 :]:
        if not pairs.isdisjoint(node.inputs):
            if node.kind is Kind.PRODUCT:
                return True
            pairs.update(value for value in node.outputs if site.shape(value) == shape)
    return site.values[plain].allocation == site.values[stray].allocation


def _before_expansion(site: Site, value: int) -> int:
    """Returns the operand as the user gave it, since a loss broadcasts its operands before it runs."""
    producer = site.values[value].producer
    if producer is not None and site.nodes[producer].called_as.startswith("broadcast_tensors"):
        return site.nodes[producer].inputs[0]
    return value
