"""Follows a wrong shape back to the operator that made it: one that changed the batch, an axis or a map's size."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dl_depth.engine.graph.faults import Failure, Fault, Fix
from dl_depth.engine.graph.settings import Convolution, Join, Mix, Reduce, Select, Sliding
from dl_depth.engine.graph.shapes import Shape, broadcast, show_shape
from dl_depth.engine.graph.trace import Kind, Node, Trace
from dl_depth.features.shapes.explaining import causal, refits, regrouping, reshapes
from dl_depth.features.shapes.explaining.lost_channels import (
    are_rows_of_lost_channels,
    explain_rows_of_positions,
    with_lost_channels,
)
from dl_depth.features.shapes.explaining.refits import Refit, with_size
from dl_depth.features.shapes.explaining.site import Site


class _EarlierCause(NamedTuple):
    """An operator that ran, but may be why a later one failed."""

    site: Site
    message: str  # what it does to a shape
    fix: Fix

    def explain(self, symptom: Fault, kind: str) -> Fault:
        """Returns the explanation that blames this operator for the symptom of a failure of this kind."""
        where = f"at {symptom.source}" if symptom.source else f"in {symptom.module or 'the model'}"
        verb = "fails" if kind == "mismatch" else "shows"
        message = f"{self.message} That {verb} {where}: {symptom.message}"
        return symptom._replace(module=self.site.module, source=self.site.source, message=message, fix=self.fix)


class _WindowUse(NamedTuple):
    """A convolution or pool that ran."""

    site: Site
    window: Convolution | Sliding
    shape: Shape  # of its operand


def with_earlier_causes(site: Site, failure: Failure) -> Failure:
    """Returns the failure with further explanations, whose causes lie before it.

    A cause that needs no new weights goes before the explanations at the failure itself. Lost channels and causal
    padding also rule out those that would run and do harm.
    """
    symptom = failure.explanations[0]
    if failure.kind == "batch":
        return failure
    if failure.kind == "mismatch":
        for rule in (with_lost_channels, causal.with_causal_fix):
            if explained := rule(site, failure):
                return explained
    if symptom.completes:
        return failure
    likelier: list[Fault] = []
    less_likely: list[Fault] = []
    for value in symptom.operands:
        shape = site.shape(value)
        likelier += _explain_lost_batch(site, value)[:-1]
        for wanted in symptom.shapes[:2]:
            if wanted == shape:
                continue
            likelier += [cause.explain(symptom, failure.kind) for cause in _wrong_axes(site, value, wanted)]
            maps_differ = len(shape) == len(wanted) and shape[2:] != wanted[2:]
            if len(symptom.operands) == 2 and maps_differ:
                windows = _windows_since_fork(site, value, symptom.operands)
                likelier += [cause.explain(symptom, failure.kind) for cause in _off_centre(windows)]
                less_likely += [cause.explain(symptom, failure.kind) for cause in _strided(windows)]
    return failure._replace(explanations=(*likelier, *failure.explanations, *less_likely))


# The batch


def changed_batch(site: Site, trace: Trace) -> Failure | None:
    """Returns a failure if the model runs, but its first output has another number of samples than its input."""
    output = next((value for value in trace.outputs if site.shape(value)), None)
    if output is None:
        return None
    lost = _find_lost_batch(site, output)
    if lost is None:
        return None
    index, operand = lost
    node = site.nodes[index]
    is_single_sample = site.shape(operand)[0] == 1
    if is_single_sample and (len(site.result_shape(node)) == 1 or node.op == "squeeze"):
        return None  # it only loses the batch's axis
    if any(failure.node >= index for failure in trace.failures):
        return None
    cause = site.at(index)
    failure = cause.failure(_explain_lost_batch(site, output), kind="batch")
    return failure._replace(may_be_meant=_could_be_meant(cause, node, operand))


def _could_be_meant(site: Site, node: Node, operand: int) -> bool:
    """Whether people change the number of samples in this way on purpose."""
    if _meant_after_recurrence(site, node, operand) or node.op == "squeeze":
        return False
    if not site.is_reshape(node):
        return True
    if are_rows_of_lost_channels(site, operand, site.result_shape(node)):
        return False
    return regrouping.could_be_meant(site, operand)


def _find_lost_batch(site: Site, value: int) -> tuple[int, int] | None:
    """Returns the index and the operand of the node that last changed the value's first axis, if by accident."""
    path = list(site.behind(value))
    if not path:
        return None
    _, _, model_input = path[-1]
    if len(site.shape(model_input)) < 2:
        return None
    batch = site.shape(model_input)[:1]

    after = site.shape(value)
    for index, node, operand in path:
        before = site.shape(operand)
        if before[:1] != after[:1] and not (len(before) == 1 and node.op == "linear"):
            if before[:1] == batch and after and _is_accidental(site, node, operand, after):
                return index, operand
            if _meant_after_recurrence(site, node, operand):
                return index, operand
            return None
        after = before
    return None


def _is_accidental(site: Site, node: Node, operand: int, after: Shape) -> bool:
    """Whether a node that changes the number of samples is unlikely to mean to."""
    before = site.shape(operand)
    if node.settings == Join(0, is_new_axis=False):  # two inputs, or two views of one, are joined on purpose
        parts = {(site.shape(part), site.values[part].lineage.origins) for part in node.inputs}
        return len(parts) == 1 and site.values[operand].learned
    if node.called_as == "squeeze.":
        return True
    if not site.is_reshape(node) or 0 in before:
        return False
    if are_rows_of_lost_channels(site, operand, after):
        return True
    only_squeezes = [size for size in before if size > 1] == [size for size in after if size > 1]
    if only_squeezes or regrouping.splits_batch_axis(before, after):
        return False
    # Tokens, pixels, windows and frames move into the batch whole, and so do parts of their features.
    has_positions = len(before) > 2 and not (len(before) == 4 and site.is_map(operand))
    moves_positions = has_positions and len(after) > 1 and before[-1] % after[-1] == 0
    return not moves_positions


def _meant_after_recurrence(site: Site, node: Node, operand: int) -> str | None:
    """Returns the code that was meant, if the node misreads the result of a recurrent layer.

    It may take the last sample for the last step, or the states of all layers for a batch.
    """
    producer = site.values[operand].producer
    if producer is None:
        return None
    layer = site.nodes[producer]
    before = site.shape(operand)
    if layer.kind is not Kind.RECURRENT or len(before) < 3 or before[0] < 2:
        return None
    is_state = operand != layer.outputs[0]
    if is_state:
        merges_layers = site.is_reshape(node) and site.result_shape(node)[0] == before[0] * before[1]
        return "x[-1]" if merges_layers else None
    is_batch_first = isinstance(layer.settings, Mix) and layer.settings.axes[0] == 1
    takes_last_sample = is_batch_first and node.settings == Select(0, before[0] - 1)
    return "x[:, -1]" if takes_last_sample else None


def _explain_lost_batch(site: Site, value: int) -> list[Fault]:
    """Explains how a value came to have another number of samples. The last explanation has advice, but no edit."""
    lost = _find_lost_batch(site, value)
    if lost is None:
        return []
    index, operand = lost
    cause = site.at(index)
    node = site.nodes[index]
    before, after = site.shape(operand), site.result_shape(node)
    message = (
        f"Its {node.called} turns {show_shape(before)} into {show_shape(after)}, which is another number of samples."
    )
    advice_only = cause.fault([operand], [before, after], message, Fix("Keep the first axis for the batch."))
    if site.is_reshape(node) and (earlier := explain_rows_of_positions(site, operand, after, advice_only)):
        return earlier
    faults = [advice_only._replace(fix=fix) for fix in _batch_keeping_fixes(cause, node, operand)]
    if not faults and site.is_reshape(node):
        faults = [
            fault._replace(module=cause.module, source=cause.source, shapes=(before, after), message=message)
            for fault in reshapes.wrong_sizes(cause, operand, (-1, *after[1:]), message)
        ]
    return [*faults, advice_only]


def _batch_keeping_fixes(site: Site, node: Node, operand: int) -> list[Fix]:
    """Returns fixes for the use of a recurrent layer's result, a squeeze or a concatenation that lost the batch."""
    if code := _meant_after_recurrence(site, node, operand):
        return [Fix("Take the last one of each sample.", edits=(site.call_edit(code),))]
    if node.op == "squeeze":
        axes = tuple(axis for axis, size in enumerate(site.shape(operand)) if size == 1 and axis > 0)
        return [Fix("Name the axes, or a batch of 1 goes too.", edits=(site.call_edit(f"x.squeeze({axes})"),))]
    return [fix for _, fix in _other_joins(site, node)]


# The axis of a concatenation or a reduction


def _wrong_axes(site: Site, value: int, wanted: Shape) -> Iterator[_EarlierCause]:
    """Yields each way in which the value's concatenation or reduction would give `wanted` along another axis."""
    shaper = site.shaper(value)
    if shaper is None:
        return
    index, node, operand = shaper
    for part, wanted_part in _reduced_parts(site, node, wanted):
        yield from _wrong_axes(site, part, wanted_part)
    if node.settings == Join(1, is_new_axis=False) and site.is_map(value):  # that is how maps are joined
        return
    cause = site.at(index)
    before, got = site.shape(operand), site.shape(value)
    message = f"Its {node.called} turns {show_shape(before)} into {show_shape(got)}."
    for shape, fix in (*_other_joins(cause, node), *_other_reductions(cause, node, before)):
        if _would_fit(shape, got, wanted):
            yield _EarlierCause(cause, message, fix)


def _reduced_parts(site: Site, node: Node, wanted: Shape) -> Iterator[tuple[int, Shape]]:
    """Yields each part of a concatenation that a reduction gave, and the shape by which it would make up `wanted`."""
    joined = site.result_shape(node)
    if not isinstance(node.settings, Join) or node.settings.is_new_axis or len(wanted) != len(joined):
        return
    axis = node.settings.axis
    for part in node.inputs:
        shape, shaper = site.shape(part), site.shaper(part)
        if wanted[axis] != joined[axis] and shaper and isinstance(shaper[1].settings, Reduce):
            yield part, with_size(shape, axis, shape[axis] + wanted[axis] - joined[axis])


def _would_fit(shape: Shape, got: Shape, wanted: Shape) -> bool:
    """Whether `shape` agrees with `wanted` wherever `got` does not."""
    if len(shape) != len(wanted):
        return False
    if len(got) != len(wanted):
        return broadcast(shape, wanted) == wanted
    return all(shape[axis] == size for axis, size in enumerate(wanted) if got[axis] != size)


def _other_joins(site: Site, node: Node) -> Iterator[tuple[Shape, Fix]]:
    """Yields the result and the fix for each axis, but the batch's, along which the node's parts can be joined."""
    if not isinstance(node.settings, Join):
        return
    parts = [site.shape(part) for part in node.inputs]
    for axis in range(1, len(parts[0])):
        agree_elsewhere = len({with_size(part, axis, 0) for part in parts}) == 1
        if agree_elsewhere:
            fix = Fix(f"Join the parts along axis {axis}.", edits=(site.call_edit(f"torch.cat(parts, dim={axis})"),))
            yield with_size(parts[0], axis, sum(part[axis] for part in parts)), fix


def _other_reductions(site: Site, node: Node, before: Shape) -> Iterator[tuple[Shape, Fix]]:
    """Yields the result and the fix for the node's reduction with `keepdim`, and along each other axis."""
    if not isinstance(node.settings, Reduce) or node.op not in ("mean", "sum", "amax", "amin", "std", "var"):
        return
    axes = node.settings.axes
    written_axes = axes if len(axes) > 1 else axes[0]
    edit = site.call_edit(f"x.{node.op}({written_axes}, keepdim=True)")
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(before))
    yield kept, Fix("Keep the axes that it reduces.", edits=(edit,))
    if len(axes) == 1:
        for axis in range(1, len(before)):
            fix = Fix(f"Reduce along axis {axis}.", edits=(site.call_edit(f"x.{node.op}({axis})"),))
            yield before[:axis] + before[axis + 1 :], fix


# The size of a map


def _windows_since_fork(site: Site, value: int, operands: tuple[int, ...]) -> list[_WindowUse]:
    """Returns the convolutions and pools behind one operand since it parted from the other, the latest first."""
    return [
        _WindowUse(site.at(index), node.settings, site.shape(operand))
        for index, node, operand in site.path_since_fork(value, operands)
        if isinstance(node.settings, Convolution | Sliding) and node.kind is not Kind.OTHER
    ]


def _off_centre(uses: list[_WindowUse]) -> list[_EarlierCause]:
    """Returns one cause for all the windows that change the size by more than their stride does, if any do."""
    causes = []
    for use in reversed(uses):
        site, window, shape = use
        is_tiling = window.kernel_size == window.stride and not any(window.padding)
        if is_tiling or causal.is_padded_causally(window):
            continue
        centred = refits.centred(window)
        sizes = shape[-len(window.stride) :]
        if site.result_shape(site.nodes[site.node])[-len(sizes) :] != refits.output_sizes(sizes, centred):
            causes.append(_with_window(use, centred, "Centre the window, so that only its stride changes the size."))
    if not causes:
        return []
    earliest = causes[0]
    edits = tuple(edit for cause in causes for edit in cause.fix.edits)
    return [earliest._replace(fix=earliest.fix._replace(edits=edits))]


def _strided(uses: list[_WindowUse]) -> Iterator[_EarlierCause]:
    """Yields each window with a stride, as one that should have none."""
    for use in uses:
        if math.prod(use.window.stride) > 1:
            unstrided = use.window._replace(stride=(1,) * len(use.window.stride))
            yield _with_window(use, refits.centred(unstrided), "Give it a stride of 1.")


def _with_window(use: _WindowUse, window: Convolution | Sliding, advice: str) -> _EarlierCause:
    """Returns a convolution or pool as a cause, whose fix builds it again with another window."""
    node = use.site.nodes[use.site.node]
    axes = len(window.stride)
    if isinstance(window, Convolution):
        refit = refits.convolution(window, use.shape)
    else:
        arguments = {name: sizes for name, sizes in window._asdict().items() if name != "dilation" or max(sizes) > 1}
        kind = "Max" if "max" in node.op else "Avg"
        refit = Refit(f"{kind}Pool{axes}d", arguments)
    before = show_shape(use.shape[-axes:])
    after = show_shape(use.site.result_shape(node)[-axes:])
    return _EarlierCause(use.site, f"It turns a map of {before} into {after}.", refit.fix(use.site, advice))
