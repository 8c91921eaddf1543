"""Explains a layer that was fed the wrong width. Each function gives every reading, the likeliest first."""

from collections.abc import Callable

from dl_depth.engine.graph.faults import Fault, Fix
from dl_depth.engine.graph.settings import Convolution, Join, Permute, Product
from dl_depth.engine.graph.shapes import Shape, show_shape
from dl_depth.engine.graph.trace import REARRANGING, Kind
from dl_depth.features.shapes.explaining import layouts, refits
from dl_depth.features.shapes.explaining.layouts import Reader, Refit
from dl_depth.features.shapes.explaining.refits import with_size
from dl_depth.features.shapes.explaining.site import Site

_KEEP_THE_WIDTH = (Kind.ACTIVATION, Kind.POOL, Kind.RESIZE, Kind.REDUCE, Kind.OTHER, *REARRANGING)


def wrong_width(site: Site, reader: Reader) -> list[Fault]:
    if faults := _after_reshape(site, reader) or layouts.flattened(site, reader) or layouts.pooled_across(site, reader):
        return faults
    shape = site.shape(reader.operand)
    wanted, got = with_size(shape, reader.axis, reader.expected), shape[reader.axis]
    earlier = widened(site, reader.operand, reader.axis, reader.expected)
    width = f"{reader.expected} {reader.unit}"
    if _flattened_map(site, reader.operand):
        advice = f"Make it take the {got} features that the flattened map has."
    elif site.is_input(reader.operand):
        advice = f"Either use an input with {width}, or make it take {got}."
    else:
        advice = f"Either have {width} reach it, or make it take {got}."
    depends_on_size = _flattened_map(site, reader.operand) and site.grows_with_input(reader.operand)
    faults = [
        reader.fault(site, wanted, refit.fix(site, advice), depends_on_size=depends_on_size)
        for refit in reader.refits(shape)
    ]
    if earlier:
        cause, fix = earlier
        message = f"It gives {got} {reader.unit} ({show_shape(shape)}), but {site.name} expects {reader.expected}."
        faults.append(cause.fault([reader.operand], [shape, wanted], message, fix))
    moved = layouts.permuted(site, reader)
    return moved + faults if layouts.is_misplaced(site, reader) else faults + moved


def _flattened_map(site: Site, value: int) -> bool:
    shaper = site.shaper(value)
    return bool(shaper and shaper[1].kind in REARRANGING and len(site.shape(shaper[2])) > len(site.shape(value)) == 2)


def _after_reshape(site: Site, reader: Reader) -> list[Fault]:
    """The reshape before the layer was sized wrongly too, so this is the same mistake."""
    shape, shaper = site.shape(reader.operand), site.shaper(reader.operand)
    if not shaper or not site.is_reshape(shaper[1]) or len(shape) != 2 or not site.at(shaper[0]).is_edited:
        return []
    fix = reader.refits(shape)[0].fix(site, f"Then make {site.name} take {shape[-1]} features.")
    return [reader.fault(site, with_size(shape, -1, reader.expected), fix, completes=True, depends_on_size=True)]


def same_shape(site: Site, value: int, axis: int, expected: int, refit: Callable[[Shape], Refit]) -> list[Fault]:
    """For a layer with weights for each channel, whose result has its operand's shape."""
    reader = Reader(value, axis, expected, lambda fed: [refit(fed)], keeps_shape=True)
    return [] if site.shape(value)[axis] == expected else wrong_width(site, reader)


def widened(site: Site, value: int, axis: int, width: int) -> tuple[Site, Fix] | None:
    """The layer that set the size of this axis, built to give `width`, unless another layer agrees with that size."""
    size = site.shape(value)[axis]
    for index, node, operand in site.behind(value):
        cause, shape, settings = site.at(index), site.shape(operand), node.settings
        is_own = cause.module in site.layers
        if isinstance(settings, Convolution) and is_own and axis == 1 and settings.groups == 1:
            refit = refits.convolution(settings._replace(out_channels=width), shape)
        elif isinstance(settings, Product) and is_own and axis == len(shape) - 1 and site.calls[node.call].is_leaf:
            refit = refits.linear(shape, width, bias=settings.bias)
        elif settings == Join(axis, is_new_axis=False):  # its newest part, since others have read the older ones
            part = max(node.inputs)
            return widened(site, part, axis, own) if (own := site.shape(part)[axis] + width - size) > 0 else None
        else:
            axis = settings.order[axis] if isinstance(settings, Permute) else axis
            if site.is_reshape(node) and shape[-1:] == (size,) and axis == len(site.shape(node.outputs[0])) - 1:
                axis = len(shape) - 1
            if node.kind not in _KEEP_THE_WIDTH or node.op == "prelu" or shape[axis : axis + 1] != (size,):
                return None
            continue
        return cause, refit.fix(cause, f"Make {cause.name} give {width}, which is what the layers after it expect.")
    return None
