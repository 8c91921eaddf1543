"""Explains a layer that was fed the wrong width: the wrong number of channels or features."""

from collections.abc import Callable

from dl_depth.engine.graph.faults import Fault, Fix
from dl_depth.engine.graph.settings import Convolution, Join, Permute, Product
from dl_depth.engine.graph.shapes import Shape, show_shape
from dl_depth.engine.graph.trace import REARRANGING, Kind, Node
from dl_depth.features.shapes.explaining import layouts, refits
from dl_depth.features.shapes.explaining.layouts import WidthMismatch
from dl_depth.features.shapes.explaining.refits import Refit, with_size
from dl_depth.features.shapes.explaining.site import Site

_KEEP_THE_WIDTH = (Kind.ACTIVATION, Kind.POOL, Kind.RESIZE, Kind.REDUCE, Kind.OTHER, *REARRANGING)


def wrong_width(site: Site, mismatch: WidthMismatch) -> list[Fault]:
    """Explains a mismatch by the layout of the operand, by this layer's width, or by that of the layer before."""
    for rule in (_after_edited_reshape, layouts.missing_flatten, layouts.pooled_channels):
        if faults := rule(site, mismatch):
            return faults
    other_widths = _this_layer_is_wrong(site, mismatch) + _earlier_layer_is_wrong(site, mismatch)
    permutes = layouts.missing_permute(site, mismatch)
    if advice := layouts.positions_for_channels(site, mismatch):
        # The layer that is built for the positions never goes into a fix.
        return [*permutes, advice]
    if layouts.are_channels_misplaced(site, mismatch):
        return permutes + other_widths
    return other_widths + permutes


def wrong_norm_width(site: Site, value: int, axis: int, expected: int, refit: Callable[[Shape], Refit]) -> list[Fault]:
    """Explains a norm, or another layer that has weights for each channel and keeps its operand's shape."""
    if site.shape(value)[axis] == expected:
        return []
    return wrong_width(site, WidthMismatch(value, axis, expected, lambda shape: [refit(shape)], keeps_shape=True))


def _after_edited_reshape(site: Site, mismatch: WidthMismatch) -> list[Fault]:
    """Explains a layer behind a reshape that is being mended. Both were sized wrongly, so it is the same mistake."""
    shape = site.shape(mismatch.operand)
    shaper = site.shaper(mismatch.operand)
    if shaper is None or len(shape) != 2:
        return []
    index, node, unflattened = shaper
    if not site.is_reshape(node) or not site.at(index).is_edited:
        return []
    fix = mismatch.refits(shape)[0].fix(site, f"Then make {site.name} take {shape[-1]} features.")
    fix = fix._replace(assumes=layouts.flattening_assumption(site, unflattened))
    wanted = with_size(shape, -1, mismatch.expected)
    return [mismatch.fault(site, wanted, fix, completes=True, depends_on_size=True)]


def _this_layer_is_wrong(site: Site, mismatch: WidthMismatch) -> list[Fault]:
    shape = site.shape(mismatch.operand)
    got = shape[mismatch.axis]
    expected = f"{mismatch.expected} {mismatch.unit}"
    depends_on_size = False
    if _is_flattened_map(site, mismatch.operand):
        advice = f"Make it take the {got} features that the flattened map has."
        depends_on_size = site.grows_with_input(mismatch.operand)
    elif site.is_input(mismatch.operand):
        advice = f"Make it take {got} {mismatch.unit}."
    else:
        advice = f"Either have {expected} reach it, or make it take {got}."
    wanted = with_size(shape, mismatch.axis, mismatch.expected)
    options = mismatch.refits(shape)
    fixes = [refit.fix(site, advice) for refit in options]
    for refit in options:
        if refit.layer == "Linear" and refit.arguments["out_features"] == got:
            swapped = refits.linear(shape, mismatch.expected, bias=refit.arguments.get("bias", True))
            fixes.append(swapped.fix(site, "Its two widths are swapped."))
    return [mismatch.fault(site, wanted, fix, depends_on_size=depends_on_size) for fix in fixes]


def _earlier_layer_is_wrong(site: Site, mismatch: WidthMismatch) -> list[Fault]:
    earlier = refit_producer(site, mismatch.operand, mismatch.axis, mismatch.expected)
    if earlier is None:
        return []
    cause, fix = earlier
    shape = site.shape(mismatch.operand)
    got = f"{shape[mismatch.axis]} {mismatch.unit} ({show_shape(shape)})"
    message = f"It gives {got}, but {site.name} expects {mismatch.expected}."
    wanted = with_size(shape, mismatch.axis, mismatch.expected)
    return [cause.fault([mismatch.operand], [shape, wanted], message, fix)]


def _is_flattened_map(site: Site, value: int) -> bool:
    shaper = site.shaper(value)
    if shaper is None:
        return False
    _, node, operand = shaper
    return node.kind in REARRANGING and len(site.shape(value)) == 2 and len(site.shape(operand)) > 2


def refit_producer(site: Site, value: int, axis: int, width: int) -> tuple[Site, Fix] | None:
    """Returns the layer that set the size of a value's axis, and the fix that makes that size `width`.

    Returns None if another layer on the way, such as a norm, agrees with the present size.
    """
    size = site.shape(value)[axis]
    for index, node, operand in site.behind(value):
        cause = site.at(index)
        shape = site.shape(operand)
        if refit := _with_output_width(cause, node, shape, axis, width):
            advice = f"Make {cause.name} give {width}, which is what the layers after it expect."
            return cause, refit.fix(cause, advice)
        if node.settings == Join(axis, is_new_axis=False):
            part = max(node.inputs)  # its newest part, since others have read the older ones
            part_width = site.shape(part)[axis] + width - size
            if part_width <= 0:
                return None
            return refit_producer(site, part, axis, part_width)

        if (node.op == "glu" or node.called == "chunk") and shape[axis] > size and shape[axis] % size == 0:
            width *= shape[axis] // size  # the layer before it gives each of several equal parts
            size = shape[axis]
            continue
        if node.kind is Kind.MULTIPLY and _are_sized_together(site, node.inputs):
            continue
        if isinstance(node.settings, Permute):
            axis = node.settings.order[axis]
        if site.is_reshape(node) and shape[-1:] == (size,) and axis == len(site.result_shape(node)) - 1:
            axis = len(shape) - 1
        if node.kind not in _KEEP_THE_WIDTH or node.op == "prelu" or shape[axis : axis + 1] != (size,):
            return None
    return None


def _are_sized_together(site: Site, values: tuple[int, ...]) -> bool:
    """Whether one node gave all these values their shape, as a `chunk` does the halves of a gate.

    Noise that is drawn like a tensor follows its shape.
    """
    shapers = [site.shaper(value) for value in values if not _is_drawn_alike(site, value)]
    return None not in shapers and len({shaper[0] for shaper in shapers if shaper}) == 1


def _is_drawn_alike(site: Site, value: int) -> bool:
    producer = site.values[value].producer
    return producer is not None and site.nodes[producer].op.endswith("_like")


def _with_output_width(site: Site, node: Node, shape: Shape, axis: int, width: int) -> Refit | None:
    """Returns the node's layer built to give `width` on this axis, if it is a layer that sets that size."""
    if not site.is_layer(site.module):
        return None
    settings = node.settings
    if isinstance(settings, Convolution) and axis == 1 and settings.groups == 1:
        return refits.convolution(settings._replace(out_channels=width), shape)
    if isinstance(settings, Product) and axis == len(shape) - 1 and site.calls[node.call].is_leaf:
        return refits.linear(shape, width, bias=settings.bias)
    return None
