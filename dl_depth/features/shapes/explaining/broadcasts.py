"""Tells a broadcast that is an accident from one that is meant."""

import math
from collections.abc import Iterator

from dl_depth.engine.graph.faults import Failure, Fix
from dl_depth.engine.graph.settings import Convolution, Permute, Product, Sliding
from dl_depth.engine.graph.shapes import broadcast, show_shape
from dl_depth.engine.graph.trace import Kind
from dl_depth.features.shapes.explaining.site import Site


def shrank_by_accident(site: Site, value: int, axis: int) -> bool:
    """Whether a layer made this axis (counted from the end) 1. Pooling, indexing and reshapes do that on purpose."""
    while (producer := site.values[value].producer) is not None:
        node, rank = site.nodes[producer], len(site.shape(value))
        if not node.carriers:
            return False
        if isinstance(node.settings, Permute):
            axis = rank - node.settings.order[-axis]
        value = site.by_depth(node.carriers)[-1]
        if len(site.shape(value)) != rank:
            return False
        if (size := site.shape(value)[-axis]) != 1:
            kernel = node.settings.kernel_size if isinstance(node.settings, Sliding) and node.kind is Kind.POOL else ()
            is_weighted = any(site.values[operand].is_weight for operand in node.inputs)
            is_layer = is_weighted and isinstance(node.settings, Convolution | Product)
            return is_layer or (axis <= len(kernel) and kernel[-axis] < size)
    return True


def outer_broadcasts(site: Site) -> Iterator[Failure]:
    """Two tensors with the same sizes, one of which has a stray axis of 1: 8x1 against 8 gives 8x8."""
    for index, node in enumerate(site.nodes):
        if len(node.inputs) != 2:
            continue
        is_loss = "loss" in node.called_as or node.called_as.startswith("kl_div")
        if not is_loss and node.kind not in (Kind.SUM, Kind.MULTIPLY):
            continue
        plain, stray = sorted((_unexpanded(site, it) for it in node.inputs), key=lambda it: len(site.shape(it)))
        fewer, more = site.shape(plain), site.shape(stray)
        if len(more) != len(fewer) + 1 or not (site.values[plain].varies and site.values[stray].varies):
            continue
        axis = next((axis for axis in range(len(more)) if (*fewer[:axis], 1, *fewer[axis:]) == more), None)
        result = broadcast(fewer, more)
        if axis is None or result is None or math.prod(result) == math.prod(more):
            continue
        if is_loss or (
            shrank_by_accident(site, stray, len(more) - axis) and not _is_pairwise(site, index, plain, stray)
        ):
            here, shapes = site.at(index), [show_shape(shape) for shape in (more, fewer, result)]
            message = f"{node.called} broadcasts {shapes[0]} against {shapes[1]} to {shapes[2]}, "
            message += "so each sample meets every other."
            edit = here.operand_edit(stray, f"x.squeeze({axis})")
            fix = Fix(f"Squeeze the stray axis out of the {shapes[0]} operand.", edits=(edit,))
            yield here.failure([here.fault([stray, plain], [more, fewer], message, fix)], kind="broadcast")


def _is_pairwise(site: Site, index: int, plain: int, stray: int) -> bool:
    """A tensor meets itself, or the pairs go on to weigh something, as attention's scores do."""
    pairs = set(site.nodes[index].outputs)
    shape = site.shape(site.nodes[index].outputs[0])
    for node in site.nodes[index + 1 :]:
        if not pairs.isdisjoint(node.inputs):
            if node.kind is Kind.PRODUCT:
                return True
            pairs.update(value for value in node.outputs if site.shape(value) == shape)
    return site.values[plain].allocation == site.values[stray].allocation


def _unexpanded(site: Site, value: int) -> int:
    """A loss broadcasts its operands before it runs."""
    producer = site.values[value].producer
    is_expanded = producer is not None and site.nodes[producer].called_as.startswith("broadcast_tensors")
    return site.nodes[producer].inputs[0] if producer is not None and is_expanded else value
