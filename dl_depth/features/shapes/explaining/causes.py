"""Follows a wrong shape back to the operator that made it: one that changed the batch, an axis or a map's size."""

import math
from collections.abc import Iterator

from dl_depth.engine.graph.faults import Failure, Fault, Fix
from dl_depth.engine.graph.settings import Convolution, Join, Mix, Reduce, Select, Sliding
from dl_depth.engine.graph.shapes import Shape, broadcast, show_shape
from dl_depth.engine.graph.trace import Kind, Node, Trace
from dl_depth.features.shapes.explaining import refits, reshapes
from dl_depth.features.shapes.explaining.layouts import Refit
from dl_depth.features.shapes.explaining.refits import with_size
from dl_depth.features.shapes.explaining.site import Site


def with_causes(site: Site, failure: Failure) -> Failure:
    """A cause that needs no new weights goes before the readings at the failure itself."""
    symptom = failure.readings[0]
    if failure.kind == "batch" or symptom.completes:
        return failure
    first, last = [], []
    for value in symptom.operands:
        first += _batch_readings(site, value)[:-1]
        for wanted in (shape for shape in symptom.shapes[:2] if shape != site.shape(value)):
            first += [_blamed(symptom, *found) for found in _other_axes(site, value, wanted)]
            if len(symptom.operands) == 2 and _differ_in_size(site.shape(value), wanted):
                windows = list(_own_windows(site, value, symptom.operands))
                first += [_blamed(symptom, *found) for found in _centred(site, windows)]
                last += [_blamed(symptom, *found) for found in _unstrided(site, windows)]
    return failure._replace(readings=(*first, *failure.readings, *last))


def _blamed(symptom: Fault, cause: Site, what: str, fix: Fix) -> Fault:
    where = f"at {symptom.source}" if symptom.source else f"in {symptom.module or 'the model'}"
    message = f"{what} That fails {where}: {symptom.message}"
    return symptom._replace(module=cause.module, source=cause.source, message=message, fix=fix)


def changed_batch(site: Site, trace: Trace) -> Iterator[Failure]:
    """The model runs, but its first output has another number of samples than its input."""
    output = next((value for value in trace.outputs if site.shape(value)), None)
    if output is not None and (lost := _lost_batch(site, output)):
        index, operand = lost
        before, after = site.shape(operand), site.shape(site.nodes[index].outputs[0])
        is_unbatched = before[0] == 1 and (len(after) == 1 or site.nodes[index].op == "squeeze")
        if not is_unbatched and all(failure.node < index for failure in trace.failures):
            yield site.at(index).failure(_batch_readings(site, output), kind="batch")


def _lost_batch(site: Site, value: int) -> tuple[int, int] | None:
    """The node that changed the size of the first axis by accident, if that has lasted, and its operand."""
    path, found = list(site.behind(value))[::-1], None
    if not path or len(start := site.shape(path[0][2])) < 2:
        return None
    for (index, node, operand), result in zip(path, [*(step[2] for step in path[1:]), value], strict=True):
        before, after = site.shape(operand), site.shape(result)
        if before[:1] != after[:1] and not (len(before) == 1 and node.op == "linear"):
            is_lost = before[:1] == start[:1] and after and _is_accidental(site, node, operand, after)
            found = (index, operand) if is_lost or _after_recurrence(site, node, operand) else None
    return found


def _is_accidental(site: Site, node: Node, operand: int, after: Shape) -> bool:
    before = site.shape(operand)
    if node.settings == Join(0, is_new_axis=False):  # two inputs, or two views of one, are joined on purpose
        parts = {(site.shape(part), site.values[part].lineage.origins) for part in node.inputs}
        return len(parts) == 1 and site.values[operand].learned
    if node.called_as == "squeeze.":
        return True
    if not site.is_reshape(node) or 0 in before:
        return False
    only_squeezes = [size for size in before if size > 1] == [size for size in after if size > 1]
    # Tokens, pixels, windows and frames move into the batch whole, and so do parts of their features.
    has_positions = len(before) > 2 and not (len(before) == 4 and site.is_map(operand))
    return not only_squeezes and not (has_positions and len(after) > 1 and before[-1] % after[-1] == 0)


def _after_recurrence(site: Site, node: Node, operand: int) -> str | None:
    """What is meant where a sample is taken for the last step, or the states of all layers for a batch."""
    producer, before, after = site.values[operand].producer, site.shape(operand), site.shape(node.outputs[0])
    if (
        producer is None
        or (layer := site.nodes[producer]).kind is not Kind.RECURRENT
        or len(before) < 3
        or before[0] < 2
    ):
        return None
    if operand != layer.outputs[0]:
        return "x[-1]" if site.is_reshape(node) and after[0] == before[0] * before[1] else None
    is_batch_first = isinstance(layer.settings, Mix) and layer.settings.axes[0] == 1
    return "x[:, -1]" if is_batch_first and node.settings == Select(0, before[0] - 1) else None


def _batch_readings(site: Site, value: int) -> list[Fault]:
    """The last is only advice."""
    if not (lost := _lost_batch(site, value)):
        return []
    cause, operand = site.at(lost[0]), lost[1]
    node = site.nodes[cause.node]
    before, after = site.shape(operand), site.shape(node.outputs[0])
    message = (
        f"Its {node.called} turns {show_shape(before)} into {show_shape(after)}, which is another number of samples."
    )
    fixes = [fix for _, fix in _other_joins(cause, node)]
    if code := _after_recurrence(site, node, operand):
        fixes = [Fix("Take the last one of each sample.", edits=(cause.call_edit(code),))]
    elif node.op == "squeeze":
        axes = tuple(axis for axis, size in enumerate(before) if size == 1 and axis)
        fixes = [Fix("Name the axes, or a batch of 1 goes too.", edits=(cause.call_edit(f"x.squeeze({axes})"),))]
    found = [cause.fault([operand], [before, after], message, fix) for fix in fixes]
    if not fixes and site.is_reshape(node):
        found = reshapes.other_sizes(cause, operand, (-1, *after[1:]), message)
    found.append(cause.fault([operand], [before, after], message, Fix("Keep the first axis for the batch.")))
    return [
        it._replace(module=cause.module, source=cause.source, shapes=(before, after), message=message) for it in found
    ]


def _other_axes(site: Site, value: int, wanted: Shape) -> Iterator[tuple[Site, str, Fix]]:
    """A concatenation or reduction that would give the wanted shape along another axis."""
    got, shaper = site.shape(value), site.shaper(value)
    if not shaper or (shaper[1].settings == Join(1, is_new_axis=False) and site.is_map(value)):  # as maps are joined
        return
    cause, node, before = site.at(shaper[0]), shaper[1], site.shape(shaper[2])
    what = f"Its {node.called} turns {show_shape(before)} into {show_shape(got)}."
    wrong = [axis for axis, sizes in enumerate(zip(got, wanted, strict=False)) if sizes[0] != sizes[1]]
    for shape, fix in (*_other_joins(cause, node), *_other_reductions(cause, node, before)):
        if len(shape) != len(wanted):
            continue
        if (
            all(shape[at] == wanted[at] for at in wrong)
            if len(got) == len(wanted)
            else broadcast(shape, wanted) == wanted
        ):
            yield cause, what, fix


def _other_joins(site: Site, node: Node) -> Iterator[tuple[Shape, Fix]]:
    parts = list(map(site.shape, node.inputs))
    for axis in range(1, len(parts[0])) if isinstance(node.settings, Join) else ():
        if len({with_size(part, axis, 0) for part in parts}) == 1:
            fix = Fix(f"Join the parts along axis {axis}.", edits=(site.call_edit(f"torch.cat(parts, dim={axis})"),))
            yield with_size(parts[0], axis, sum(part[axis] for part in parts)), fix


def _other_reductions(site: Site, node: Node, before: Shape) -> Iterator[tuple[Shape, Fix]]:
    if isinstance(node.settings, Reduce) and node.op in ("mean", "sum", "amax", "amin", "std", "var"):
        axes = node.settings.axes
        edit = site.call_edit(f"x.{node.op}({axes if len(axes) > 1 else axes[0]}, keepdim=True)")
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(before))
        yield kept, Fix("Keep the axes that it reduces.", edits=(edit,))
        for axis in range(1, len(before)) if len(axes) == 1 else ():
            fix = Fix(f"Reduce along axis {axis}.", edits=(site.call_edit(f"x.{node.op}({axis})"),))
            yield before[:axis] + before[axis + 1 :], fix


def _differ_in_size(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and first[2:] != second[2:]


_Window = tuple[Site, Convolution | Sliding, Shape]  # with its operand's shape


def _own_windows(site: Site, value: int, operands: tuple[int, ...]) -> Iterator[_Window]:
    """The convolutions and pools on this operand's way, since it parted from the other's."""
    for index, node, operand in site.own_way(value, operands):
        if isinstance(node.settings, Convolution | Sliding) and node.kind is not Kind.OTHER:
            yield site.at(index), node.settings, site.shape(operand)


def _centred(site: Site, windows: list[_Window]) -> Iterator[tuple[Site, str, Fix]]:
    """Those that change the size by more than their stride does are one reading."""
    found = []
    for cause, window, shape in reversed(windows):
        is_tiling = window.kernel_size == window.stride and not any(window.padding)
        sizes, centred = shape[-len(window.stride) :], refits.centred(window)
        if not is_tiling and site.shape(site.nodes[cause.node].outputs[0])[-len(sizes) :] != refits.slid(
            sizes, centred
        ):
            found.append(
                _rebuilt(cause, centred, shape, "Centre the window, so that only its stride changes the size.")
            )
    if found:
        cause, what, fix = found[0]
        yield cause, what, fix._replace(edits=tuple(edit for *_, each in found for edit in each.edits))


def _unstrided(site: Site, windows: list[_Window]) -> Iterator[tuple[Site, str, Fix]]:
    for cause, window, shape in windows:
        if math.prod(window.stride) > 1:
            plain = refits.centred(window._replace(stride=(1,) * len(window.stride)))
            yield _rebuilt(cause, plain, shape, "Give it a stride of 1.")


def _rebuilt(cause: Site, window: Convolution | Sliding, shape: Shape, advice: str) -> tuple[Site, str, Fix]:
    node, axes = cause.nodes[cause.node], len(window.stride)
    if isinstance(window, Convolution):
        refit = refits.convolution(window, shape)
    else:
        arguments = {name: sizes for name, sizes in window._asdict().items() if name != "dilation" or max(sizes) > 1}
        refit = Refit(f"{'Max' if 'max' in node.op else 'Avg'}Pool{axes}d", arguments)
    before, after = (show_shape(it[-axes:]) for it in (shape, cause.shape(node.outputs[0])))
    return cause, f"It turns a map of {before} into {after}.", refit.fix(cause, advice)
