"""Explains a `view` or `reshape` to a shape that does not suit its operand."""

import math

from dl_depth.engine.graph.faults import Fault, Fix
from dl_depth.engine.graph.settings import Product
from dl_depth.engine.graph.shapes import Shape, show_shape
from dl_depth.features.shapes.explaining import refits
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.explaining.widths import widened
from dl_depth.support.errors import listed


def wrong_reshape(site: Site, operand: int, target: Shape) -> list[Fault]:
    shape = site.shape(operand)
    if not shape or not math.prod(shape) or target.count(-1) > 1 or 0 in target or min(target) < -1:
        return []
    if _filled(target, math.prod(shape)):
        return []  # it is not contiguous
    message = f"{show_shape(shape)} has {math.prod(shape):,} elements, which do not make the shape ({_words(target)})."
    heads = _heads(site, operand, target)
    faults = heads + _wider_layer(site, operand, target) if heads else other_sizes(site, operand, target, message)
    # Heads that did not split the width are not joined again either, nor do they split a second tensor.
    completes = any(edit.module == site.module and "unflatten" in edit.code for edit in site.edits)
    return [fault._replace(completes=completes) for fault in faults]


def other_sizes(site: Site, operand: int, target: Shape, message: str) -> list[Fault]:
    """The readings in which the layer before, or the target, has a wrong size."""
    shapes, depends_on_size = [site.shape(operand), target], site.grows_with_input(operand)
    fixes = _other_targets(site, operand, target)
    own = [site.fault([operand], shapes, message, fix, depends_on_size=depends_on_size) for fix in fixes]
    return _wider_layer(site, operand, target) + own


def _words(target: tuple[int | str, ...]) -> str:
    return ", ".join(map(str, target))


def _filled(target: Shape, elements: int) -> Shape | None:
    """The target with its -1 worked out, if it holds this many elements."""
    known = abs(math.prod(target))
    fits = elements % known == 0 if -1 in target else elements == known
    return tuple(elements // known if size == -1 else size for size in target) if fits else None


def _heads(site: Site, operand: int, target: Shape) -> list[Fault]:
    """The last axis is split into heads, perhaps after a count of 2 or 3 for query, key and value."""
    shape = site.shape(operand)
    kept = len(shape) - 1
    if kept < 2 or len(target) - kept not in (2, 3) or not _keeps_leading_axes(shape, target) or site.is_map(operand):
        return []
    *parts, heads, each = target[kept:]
    width, rest = divmod(shape[-1], math.prod(parts))
    if rest or width < 1 or (len(parts) == 1 and parts[0] > 3):
        return []
    asked = heads if heads > 0 else max(width // each, 1)
    counts = refits.nearest_divisors(width, asked)
    if width % asked or heads < 0:
        split = f"{heads} heads" if heads > 0 else f"heads of {each}"
        advice = f"Use a number of heads that divides {width}, such as {listed(map(str, sorted(counts[:2])), 'or')}."
    else:
        split, advice = f"{heads} heads of {each}", f"Give each head {width // heads} features."
    sizes = (*parts, counts[0], width // counts[0])
    fix = Fix(advice, edits=(site.call_edit(f"x.unflatten(-1, {sizes})"),))
    message = f"{width} features ({show_shape(shape)}) do not split into {split}."
    return [site.fault([operand], [shape, target], message, fix)]


def _wider_layer(site: Site, operand: int, target: Shape) -> list[Fault]:
    """A layer must give as many features as the map, the heads or the anchors that are made from them."""
    shape, shaper = site.shape(operand), site.shaper(operand)
    if len(target) > len(shape) == 4 and (target[0], *target[-2:]) == (shape[0], *shape[2:]) and -1 not in target:
        found = widened(site, operand, 1, width := math.prod(target[1:-2]))  # a map's channels are split
        message = (
            f"It gives {shape[1]} channels, but they are reshaped to {show_shape(target[1:-2])}, which is {width}."
        )
        return [found[0].fault([operand], [shape, target], message, found[1])] if found else []
    if not shaper or not 1 < len(shape) < len(target) or not _keeps_leading_axes(shape, target):
        return []
    (index, node, before), parts = shaper, target[len(shape) - 1 :]
    if not isinstance(node.settings, Product) or site.at(index).module not in site.layers:
        return []
    # Query, key and value are each as wide as what they are made from, unless the reshape says otherwise.
    is_open = -1 in parts
    width = node.settings.in_features * (parts[0] if len(parts) == 3 else 1) if is_open else math.prod(parts)
    if width < 1 or not (sizes := _filled(parts, width)):
        return []
    cause, result = site.at(index), (*shape[:-1], *sizes)
    fix = refits.linear(site.shape(before), width, bias=node.settings.bias).fix(
        cause, f"Make {cause.name} give {width}."
    )
    message = f"It gives {shape[-1]} features, but they are reshaped to {show_shape(sizes)}, which takes {width}."
    return [cause.fault([operand], [shape, result], message, fix)]


def _keeps_leading_axes(shape: Shape, target: Shape) -> bool:
    return all(size in (own, -1) for size, own in zip(target, shape[:-1], strict=False))


def _other_targets(site: Site, operand: int, target: Shape) -> list[Fix]:
    shape = site.shape(operand)
    sample = math.prod(shape[1:])
    if len(target) <= 2 <= len(shape):
        edit = site.edit("nn.Flatten()", "x.flatten(1)")
        flatten = Fix("Flatten from axis 1, whatever the size.", edits=(edit,))
        if len(shape) == 2 or 1 in (len(target), shape[-1]) or site.is_map(operand) or target[0] != -1:
            return [flatten]
        edit = site.call_edit("x.flatten(0, -2)")
        rows = Fix("Keep the last axis, whatever its size.", edits=(edit,))
        return [rows, flatten] if target[1] ** 2 < sample * shape[-1] else [flatten, rows]

    rest, found = target[1:], []  # each reading's advice, its sizes, and how they are written
    if rest and (sizes := _filled(rest, sample)):
        found.append(("Take the batch size from the tensor.", sizes, rest))
    if len(rest) > 1 and rest[-1] == rest[-2] and -1 not in rest and not found:
        side = math.isqrt(sample // math.prod(rest[:-2]))
        if math.prod(sizes := (*rest[:-2], side, side)) == sample:
            found.append((f"The map is {side}x{side} here.", sizes, sizes))
    for axis in range(len(rest)):
        written = refits.with_size(rest, axis, -1)
        if written.count(-1) == 1 and (sizes := _filled(written, sample)):
            found.append((f"Let axis {axis + 1} follow the tensor: it is {sizes[axis]} here.", sizes, written))
    found.sort(key=lambda it: -sum(size in shape[1:] for size in it[1]))  # it most often keeps some axes as they are
    return [Fix(advice, edits=(site.call_edit(f"x.reshape(len(x), {_words(it)})"),)) for advice, _, it in found]
