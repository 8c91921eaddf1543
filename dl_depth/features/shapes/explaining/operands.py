"""Explains tensors that cannot be added, joined or combined element by element."""

import math
from collections.abc import Sequence

from dl_depth.engine.graph.faults import Edit, Fault, Fix
from dl_depth.engine.graph.settings import Convolution, Product, Slice, Sliding
from dl_depth.engine.graph.shapes import Shape, broadcast, show_shape
from dl_depth.features.shapes.explaining import fixes
from dl_depth.features.shapes.explaining.channels import find_channels
from dl_depth.features.shapes.explaining.rounding import undo_rounding
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.explaining.size_edits import SizeEdit
from dl_depth.features.shapes.explaining.widths import refit_producer


def wrong_sum(site: Site, terms: Sequence[int], complaint: str) -> list[Fault]:
    """Explains two terms whose shapes differ. `complaint` ends the message, as in "cannot be added"."""
    terms = site.shortcut_first(terms)
    shortcut, branch = terms
    shortcut_shape, branch_shape = site.shape(shortcut), site.shape(branch)
    if not site.values[branch].carries:
        table = "learned table or bias" if site.values[branch].learned else "constant"
        fix = Fix(f"Size the {table} for {show_shape(shortcut_shape)}, or use the input that it was made for.")
        message = f"The terms {show_shape(shortcut_shape)} and {show_shape(branch_shape)} {complaint}."
        return _faults(site, terms, message, [_cut_to_the_batch(site, branch, shortcut) or fix])

    message = f"The shortcut ({show_shape(shortcut_shape)}) and the branch ({show_shape(branch_shape)}) {complaint}."
    if shortcut_shape[:2] == branch_shape[:2] and (resizing := undo_rounding(site, terms)):
        return _faults(site, terms, message, [resizing])
    fitting = fixes.fit_shortcut(
        shortcut_shape,
        branch_shape,
        channels_last=site.is_channels_last(branch),
        is_strided=not _is_resized_without_strides(site, branch, terms),
    )
    if fitting.changes_result and not _are_maps(site, terms):
        fitting = Fix(f"Make the branch {show_shape(shortcut_shape)}, where it gets its size.")
    other_widths = _other_width(site, branch, shortcut_shape) + _other_width(site, shortcut, branch_shape)
    arguments = fitting.arguments or {}
    if arguments.get("out_channels") == 1 or arguments.get("out_features") == 1:
        # Projecting the shortcut to the branch's one channel would run, and throw the others away.
        options = [*other_widths[:1], Fix("Have the branch give the shortcut's channels.")]
    elif other_widths and _has_a_layer_of_its_own(site, shortcut, terms):  # so it needs no second one
        options = [*_other_projection(site, shortcut, branch), *other_widths]
        if site.values[shortcut].products_before == site.values[branch].products_before:
            message = f"The terms {show_shape(shortcut_shape)} and {show_shape(branch_shape)} {complaint}."
    else:
        edited = shortcut if fitting.layer or len(shortcut_shape) < len(branch_shape) else branch
        options = [*_other_projection(site, shortcut, branch), _applied_to(site, edited, fitting), *other_widths]
    return _faults(site, terms, message, options)


def _has_a_layer_of_its_own(site: Site, term: int, terms: Sequence[int]) -> bool:
    return any(site.is_weight_layer(node) for _, node, _ in site.path_since_fork(term, terms))


def _cut_to_the_batch(site: Site, table: int, other: int) -> Fix | None:
    """Returns advice if a table was sliced to the size of the batch on an axis where `other` has another size."""
    shape, wanted = site.shape(table), site.shape(other)
    batch = site.batch_behind(other)
    while (producer := site.values[table].producer) is not None and site.nodes[producer].inputs:
        node = site.nodes[producer]
        table = node.inputs[0]
        if len(site.shape(table)) != len(shape) or len(shape) > len(wanted):
            break
        if isinstance(node.settings, Slice):
            axis = node.settings.axis % len(shape)
            length = wanted[axis - len(shape)]
            if shape[axis] == batch and batch not in (length, site.shape(table)[axis]):
                return Fix(
                    f"The table is cut to {batch} on axis {axis}, which is the batch size, but meets {length} there. "
                    "Check which size the slice uses."
                )
    return None


def _are_maps(site: Site, operands: Sequence[int]) -> bool:
    """Whether the axes after the second are spatial, so that they may be cropped, padded or resized."""
    return any(map(site.is_map, operands))


def _is_resized_without_strides(site: Site, branch: int, terms: Sequence[int]) -> bool:
    """Whether the branch changed its size through crops and windows at stride 1 alone, so that it lost its borders."""
    rank = len(site.shape(branch))
    resizing = []
    for _, node, operand in site.path_since_fork(branch, terms):
        before, after = site.shape(operand), site.result_shape(node)
        keeps_rank = len(before) == len(after) == rank  # the steps inside an einsum have other ranks
        if keeps_rank and before[2:] != after[2:]:
            resizing.append(node.settings)
    if not resizing:
        return False
    return all(map(_has_unit_stride, resizing))


def _has_unit_stride(settings: object) -> bool:
    if isinstance(settings, Slice):
        return settings.step == 1
    return isinstance(settings, Convolution | Sliding) and max(settings.stride) == 1


def _other_projection(site: Site, shortcut: int, branch: int) -> list[Fix]:
    """Returns the fix that replaces the shortcut's projection, if it has one already."""
    layers = [
        (index, node, operand)
        for index, node, operand in site.path_since_fork(shortcut, [shortcut, branch])
        if isinstance(node.settings, Convolution | Product)
    ]
    if len(layers) != 1 or site.values[shortcut].products_before == site.values[branch].products_before:
        return []
    index, node, operand = layers[0]
    cause = site.at(index)
    is_linear = isinstance(node.settings, Product)
    fix = fixes.fit_shortcut(site.shape(operand), site.shape(branch), channels_last=is_linear)
    if not fix.only_projects or site.result_shape(node) != site.shape(shortcut) or not site.is_layer(cause.module):
        return []
    advice = f"Replace the projection {cause.name}."
    if site.shape(shortcut)[2:] > site.shape(branch)[2:] and fix.layer != "Linear":
        advice += " In a feature pyramid, upsample the branch instead."
    return [fix._replace(advice=advice, edits=(Edit("replace", cause.module, fix.code or ""),))]


def _other_width(site: Site, value: int, other: Shape) -> list[Fix]:
    """Returns the fix that resizes the layer behind a value, if that differs from `other` along one axis alone."""
    shape = site.shape(value)
    shared_axes = range(-min(len(shape), len(other)), 0)
    differing = [axis for axis in shared_axes if other[axis] not in (1, shape[axis])]
    if any(shape[axis] != 1 for axis in differing):  # a gate is spread over its axes of 1
        differing = [axis for axis in differing if shape[axis] != 1]
    if len(differing) != 1:
        return []
    axis = differing[0]
    producer = refit_producer(site, value, len(shape) + axis, other[axis])
    if producer is None:
        return []
    _, fix = producer
    return [fix]


def wrong_join(site: Site, parts: Sequence[int], axis: int) -> list[Fault]:
    """Explains a concatenation by its first part that does not fit beside the shortcut."""
    shortcut, *branches = site.shortcut_first(parts)
    reference = site.shape(shortcut)
    for branch in branches:
        shape = site.shape(branch)
        target = (*reference[:axis], shape[axis], *reference[axis + 1 :])
        if shape != target:
            message = f"{show_shape(reference)} and {show_shape(shape)} cannot be joined along axis {axis}."
            if uneven := _uneven_split(site, shortcut, branch):
                return _faults(site, [shortcut, branch], message, [uneven], joined_axis=axis)
            options = [_join_fix(site, shortcut, branch, axis, target)]
            channel_axes = {found.axis for part in parts if (found := find_channels(site, part))}
            if axis != 1 or axis not in channel_axes:
                options += _other_width(site, branch, target)
            differing = [dim for dim, size in enumerate(shape) if size != reference[dim]]
            if axis != 0 and len(differing) == 1 and channel_axes == set(differing):
                edit = site.call_edit(f"torch.cat(parts, dim={differing[0]})")
                advice = f"They differ only in their channels, on axis {differing[0]}, so join them there."
                options.insert(0, Fix(advice, edits=(edit,)))
            return _faults(site, [shortcut, branch], message, options, joined_axis=axis)
    return []


def _uneven_split(site: Site, first: int, second: int) -> Fix | None:
    """Returns advice if two parts differ only as one split has left them. Joining them there would just undo it."""
    earlier = {index for index, _, _ in site.behind(first)}
    for index, node, whole in site.behind(second):
        if index not in earlier:
            continue
        if not node.op.startswith("split"):
            return None
        full, last = site.shape(node.outputs[0]), site.shape(node.outputs[-1])
        axis = next((axis for axis, size in enumerate(full) if size != last[axis]), None)
        if axis is None or {site.shape(first), site.shape(second)} != {full, last}:
            return None
        return Fix(
            f"A split cuts {site.shape(whole)[axis]} into parts of {full[axis]}, which leaves {last[axis]} for the "
            "last. Choose a size that the number of parts, such as heads, divides."
        )
    return None


def _join_fix(site: Site, shortcut: int, branch: int, axis: int, target: Shape) -> Fix:
    """Returns the fix for a branch that would need the shape `target` to be joined to the shortcut."""
    shape = site.shape(branch)
    differing = [dim for dim, size in enumerate(shape) if size != site.shape(shortcut)[dim]]
    if axis == 0 and len(differing) == 1:
        edit = site.call_edit(f"torch.cat(parts, dim={differing[0]})")
        return Fix(f"They differ only along axis {differing[0]}, so join them there.", edits=(edit,))
    if shape[0] != target[0]:
        smaller = min(shortcut, branch, key=lambda part: site.shape(part)[0])
        code = f"x.expand(len(other){', -1' * (len(shape) - 1)})"
        return _applied_to(site, smaller, Fix("Expand one part over the batch.", code=code))
    if axis == 1 and (resizing := undo_rounding(site, [shortcut, branch])):
        return resizing
    if axis == 1 and site.is_map(branch):
        code = "F.interpolate(branch, size=other.shape[2:])"
        return _applied_to(
            site, branch, Fix("Resize the branch, or check its strides.", code=code, changes_result=True)
        )
    is_close = all(2 * abs(size - wanted) < max(size, wanted) for size, wanted in zip(shape, target, strict=True))
    if is_close and shape[1] == target[1] and site.is_map(branch):
        return _applied_to(site, branch, fixes.pad_branch(shape, target))
    advice = f"Make the branch {show_shape(target)}: parts may differ only along axis {axis}."
    if len(differing) == 1:
        advice += f" Or the axis is wrong: they can be joined along axis {differing[0]} as they are."
    return Fix(advice)


def wrong_terms(site: Site, operands: Sequence[int]) -> list[Fault]:
    """Explains an operator, other than a sum, whose operands do not broadcast."""
    main = max(operands, key=lambda value: (site.values[value].carries, math.prod(site.shape(value))))
    other = next((value for value in operands if broadcast(site.shape(value), site.shape(main)) is None), None)
    if other is None:
        return []
    options = []
    if resizing := undo_rounding(site, [main, other]):
        options.append(resizing)
    for value, wanted in ((main, site.shape(other)), (other, site.shape(main))):
        options += _permute_after_producer(site, value, wanted)
        options += _other_width(site, value, wanted)
    main_text, other_text = show_shape(site.shape(main)), show_shape(site.shape(other))
    options.append(Fix(f"Make the {other_text} operand fit {main_text}: each axis must be equal, or 1."))
    message = f"{main_text} and {other_text} cannot be combined element by element."
    return _faults(site, [main, other], message, options)


def _permute_after_producer(site: Site, value: int, other: Shape) -> list[Fix]:
    """Returns the fix that moves the channels of what a layer gives, if that then broadcasts with `other`."""
    shape = site.shape(value)
    shaper = site.shaper(value)
    if len(shape) <= 2 or shaper is None:
        return []
    index, _, _ = shaper
    cause = site.at(index)
    order = fixes.channel_permutation(len(shape), to_last=site.is_map(value))
    if not site.is_layer(cause.module) or not broadcast(fixes.permuted_shape(shape, order), other):
        return []
    edit = Edit("after", cause.module, f"x.permute{order}")
    return [Fix(f"Move the channels of what {cause.name} gives.", edits=(edit,), moves_axes=True)]


def _applied_to(site: Site, value: int, fix: Fix) -> Fix:
    """Returns the fix with an edit that applies its code to one operand, so that it can be run."""
    if not fix.code:
        return fix
    edit = site.operand_edit(value, fix.code)
    if fix.layer:
        edit = edit._replace(action="shortcut")
    if fix.layer == "Linear":
        edit = SizeEdit(*edit)
    return fix._replace(edits=(edit,))


def _faults(
    site: Site, operands: Sequence[int], message: str, options: list[Fix], joined_axis: int | None = None
) -> list[Fault]:
    """Returns one explanation for each fix of two operands, all with the same message."""
    first, second = map(site.shape, operands)
    # Another size of input may cure a table that does not fit, or a map that was rounded on its way.
    has_table = not all(site.values[operand].varies for operand in operands)
    depends_on_size = has_table or _could_be_rounding(first, second, joined_axis)
    return [site.fault(operands, [first, second], message, fix, depends_on_size=depends_on_size) for fix in options]


def _could_be_rounding(first: Shape, second: Shape, joined_axis: int | None) -> bool:
    """Whether two shapes differ only in the sizes of their maps, and by less than a factor of two."""
    if len(first) != len(second):
        return False
    for axis, sizes in enumerate(zip(first, second, strict=True)):
        if axis == joined_axis or min(sizes) == max(sizes):
            continue
        if axis <= 1 or 2 * min(sizes) <= max(sizes):
            return False
    return True
