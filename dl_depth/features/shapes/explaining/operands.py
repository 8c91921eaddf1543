"""Explains tensors that cannot be added, joined or combined element by element."""

import math
from collections.abc import Sequence

from dl_depth.engine.graph.faults import Edit, Fault, Fix
from dl_depth.engine.graph.settings import Convolution, Product, Sliding
from dl_depth.engine.graph.shapes import Shape, broadcast, show_shape
from dl_depth.features.shapes.explaining import fixes
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.explaining.widths import widened


def _faults(
    site: Site, operands: Sequence[int], message: str, found: list[Fix], along: int | None = None
) -> list[Fault]:
    """Another size of input may cure a table that does not fit, or a map that was rounded on its way."""
    first, second = shapes = list(map(site.shape, operands))[:2]
    pairs = [(axis, sizes) for axis, sizes in enumerate(zip(first, second, strict=False)) if axis != along]
    is_slip = all(min(sizes) == max(sizes) or (axis > 1 and 2 * min(sizes) > max(sizes)) for axis, sizes in pairs)
    depends_on_size = (is_slip and len(first) == len(second)) or not all(site.values[it].varies for it in operands)
    return [site.fault(operands[:2], shapes, message, fix, depends_on_size=depends_on_size) for fix in found]


def _on(site: Site, value: int, fix: Fix) -> Fix:
    edit = site.operand_edit(value, fix.code or "")._replace(action="shortcut" if fix.layer else "operand")
    return fix._replace(edits=(edit,)) if fix.code else fix


def wrong_sum(site: Site, terms: Sequence[int], what: str) -> list[Fault]:
    shortcut, branch = terms = site.by_depth(terms)
    first, second = map(site.shape, terms)
    if not site.values[branch].carries:
        table = "learned table or bias" if site.values[branch].learned else "constant"
        fix = Fix(f"Size the {table} for {show_shape(first)}, or use the input that it was made for.")
        return _faults(site, terms, f"The terms {show_shape(first)} and {show_shape(second)} {what}.", [fix])
    # A branch that has shrunk through windows at stride 1 alone lacks padding.
    resizing = [it for _, it, x in site.own_way(branch, terms) if site.shape(x)[2:] != site.shape(it.outputs[0])[2:]]
    slides = all(isinstance(it.settings, Convolution | Sliding) and max(it.settings.stride) == 1 for it in resizing)
    fix = fixes.fit(first, second, channels_last=site.is_channels_last(branch), is_strided=not (resizing and slides))
    found = [
        *_other_projection(site, terms),
        _on(site, shortcut if fix.layer or len(first) < len(second) else branch, fix),
    ]
    widths = _other_width(site, branch, first) + _other_width(site, shortcut, second)
    # Projecting the shortcut to the branch's one channel would run, and throw the others away.
    is_narrow = 1 in ((fix.arguments or {}).get("out_channels"), (fix.arguments or {}).get("out_features"))
    found = [*widths[:1], Fix("Have the branch give the shortcut's channels.")] if is_narrow else found + widths
    return _faults(
        site, terms, f"The shortcut ({show_shape(first)}) and the branch ({show_shape(second)}) {what}.", found
    )


def _other_projection(site: Site, terms: list[int]) -> list[Fix]:
    """Where the shortcut has a projection already, the fix is to change it."""
    layers = [step for step in site.own_way(terms[0], terms) if isinstance(step[1].settings, Convolution | Product)]
    if len(layers) != 1 or site.values[terms[0]].products_before == site.values[terms[1]].products_before:
        return []
    (index, node, operand), (shortcut, branch) = layers[0], map(site.shape, terms)
    fix, cause = (
        fixes.fit(site.shape(operand), branch, channels_last=isinstance(node.settings, Product)),
        site.at(index),
    )
    if not fix.only_projects or site.shape(node.outputs[0]) != shortcut or cause.module not in site.layers:
        return []
    advice = f"Replace the projection {cause.name}."
    if shortcut[2:] > branch[2:] and fix.layer != "Linear":
        advice += " In a feature pyramid, upsample the branch instead."
    return [fix._replace(advice=advice, edits=(Edit("replace", cause.module, fix.code or ""),))]


def _other_width(site: Site, value: int, other: Shape) -> list[Fix]:
    """The layer behind an operand that differs from the other along one axis alone."""
    shape = site.shape(value)
    axes = [axis for axis in range(-min(len(shape), len(other)), 0) if other[axis] not in (1, shape[axis])]
    axes = [axis for axis in axes if shape[axis] != 1] or axes  # a gate is spread over the others
    found = widened(site, value, len(shape) + axes[0], other[axes[0]]) if len(axes) == 1 else None
    return [found[1]] if found else []


def wrong_join(site: Site, parts: Sequence[int], axis: int) -> list[Fault]:
    """For the first part that does not fit beside the shortcut."""
    shortcut, *others = site.by_depth(parts)
    reference = site.shape(shortcut)
    for part in others:
        shape = site.shape(part)
        target = (*reference[:axis], shape[axis], *reference[axis + 1 :])
        if shape == target:
            continue
        differing = [dim for dim, size in enumerate(shape) if size != reference[dim]]
        edited = part
        fix = Fix(f"Make the branch {show_shape(target)}: parts may differ only along axis {axis}.")
        if axis == 0 and len(differing) == 1:
            edit = site.call_edit(f"torch.cat(parts, dim={differing[0]})")
            fix = Fix(f"They differ only along axis {differing[0]}, so join them there.", edits=(edit,))
        elif shape[0] != target[0]:
            edited = min(shortcut, part, key=lambda it: site.shape(it)[0])
            fix = Fix("Expand one part over the batch.", code=f"x.expand(len(other){', -1' * (len(shape) - 1)})")
        elif axis == 1 and site.is_map(part):
            fix = Fix("Resize the branch, or check its strides.", code="F.interpolate(branch, size=other.shape[2:])")
        elif all(2 * abs(size - wanted) < max(size, wanted) for size, wanted in zip(shape, target, strict=True)):
            fix = fixes.padding(shape, target)
        message = f"{show_shape(reference)} and {show_shape(shape)} cannot be joined along axis {axis}."
        return _faults(site, [shortcut, part], message, [_on(site, edited, fix)], axis)
    return []


def wrong_terms(site: Site, operands: Sequence[int]) -> list[Fault]:
    """For any operator that broadcasts, other than a sum."""
    main = max(operands, key=lambda value: (site.values[value].carries, math.prod(site.shape(value))))
    other = next((value for value in operands if broadcast(site.shape(value), site.shape(main)) is None), None)
    if other is None:
        return []
    found, (first, second) = [], (show_shape(site.shape(value)) for value in (main, other))
    for value, wanted in ((main, site.shape(other)), (other, site.shape(main))):
        shape, shaper = site.shape(value), site.shaper(value)
        if len(shape) > 2 and shaper and (cause := site.at(shaper[0])).module in site.layers:
            order = fixes.channels_moved(len(shape), to_last=site.is_map(value))
            if broadcast(tuple(shape[axis] for axis in order), wanted):
                edit = Edit("after", cause.module, f"x.permute{order}")
                found.append(Fix(f"Move the channels of what {cause.name} gives.", edits=(edit,)))
        found += _other_width(site, value, wanted)
    found.append(Fix(f"Make the {second} operand fit {first}: each axis must be equal, or 1."))
    return _faults(site, [main, other], f"{first} and {second} cannot be combined element by element.", found)
