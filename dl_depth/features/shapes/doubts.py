"""Reasons why a fix that runs may be wrong. Such a fix is withheld, and the finding names the likely causes in words.

That sizes agree afterwards shows only that the symptom is gone.
"""

from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from dl_depth.engine.graph.faults import Failure, Fault, Fix
from dl_depth.engine.graph.settings import Mix, Permute
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.graph.trace import MULTIPLYING, REARRANGING, Kind, Node
from dl_depth.features.mistakes.flow import AxisFlow
from dl_depth.features.mistakes.mixing import suspect_mixed_samples
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.mistakes.scrambling import find_scrambling
from dl_depth.features.shapes.earlier_causes import name_of
from dl_depth.features.shapes.explaining.channels import find_channels
from dl_depth.features.shapes.explaining.site import PathStep, Site
from dl_depth.features.shapes.trial_runs import TrialRun
from dl_depth.features.shapes.upstream import doubt_of_new_width
from dl_depth.support.errors import listed

_WHAT_GOES_WRONG = {"scrambled": "axes are scrambled", "samples_mix": "samples mix"}


def doubt_of(before: TrialRun, failure: Failure, fix: Fix, after: TrialRun, model: nn.Module) -> Fix | None:
    """Returns the advice that takes the place of a fix, if the run with that fix speaks against it."""
    site = after.finder.site._replace(edits=fix.edits)
    if fix.changes_result and not fix.undoes_rounding and (advice := _resizes_channels(before.finder.site, failure)):
        return Fix(advice)
    if fix.moves_axes and (advice := _comes_after_a_softmax(site)):
        return Fix(advice, suspects_axes=True)
    if fix.moves_axes and all(edit.call for edit in fix.edits) and (advice := _turns_the_trunk(site)):
        return Fix(advice, suspects_axes=True)
    if doubt := doubt_of_new_width(before, failure, fix, after, model):
        return doubt
    mistake = _mistake_in(after)
    if mistake and _bears_on(site, mistake, failure, fix):
        return Fix(f"An edit here would make it run, but {_describe(mistake)}", suspects_axes=True)
    return None


def warn_of_mistake(run: TrialRun) -> str | None:
    """Returns a warning if the trace of a mended model shows that axes are scrambled, or that samples mix."""
    mistake = _mistake_in(run)
    return f"It then runs, but {_describe(mistake)}" if mistake else None


# A mistake that runs, in the mended model


def _mistake_in(run: TrialRun) -> Mistake | None:
    with suppress(Exception):  # a rule that meets what it cannot take must not cost the finding
        flow = AxisFlow(run.trace)
        if scrambled := next(find_scrambling(flow, run.trace.reaching()), None):
            return scrambled
        if mixing := suspect_mixed_samples(flow, has_one_sample=False):
            return mixing.mistake
    return None


def _bears_on(site: Site, mistake: Mistake, failure: Failure, fix: Fix) -> bool:
    """Whether a fix may have caused a mistake, or hides it. A layer's width or a cast has no part in an earlier one."""
    if fix.moves_axes:
        return True
    places = (site.at(index) for index in range(len(site.nodes)))
    place = next(place for place in places if (place.module, place.source) == (mistake.module, mistake.source))
    if failure.function in ("view", "reshape"):
        return place.node <= failure.node or place.is_edited
    return place.is_edited and mistake.kind == "scrambled"


def _describe(mistake: Mistake) -> str:
    place = mistake.module or "the model"
    if mistake.source:
        place += f" ({mistake.source})"
    return f"{_WHAT_GOES_WRONG[mistake.kind]} in {place}, which may be the real cause. {mistake.fix}"


# Edits that make no sense


def _resizes_channels(site: Site, failure: Failure) -> str | None:
    """Returns advice if two operands differ on an axis that holds the channels of a layer."""
    operands = failure.explanations[0].operands
    shapes = [site.shape(operand) for operand in operands]
    if len(shapes) != 2 or len(shapes[0]) != len(shapes[1]):
        return None
    differing = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if sizes[0] != sizes[1]]
    for operand in operands:
        channels = find_channels(site, operand)
        if channels and not channels.loss and [channels.axis] == differing:
            return (
                f"Axis {channels.axis} holds channels, which cropping or padding would not match up. "
                "So a layer that makes the widths agree is missing, or one has the wrong width."
            )
    return None


def _turns_the_trunk(site: Site) -> str | None:
    """Returns advice if an edit moves the axes of a tensor to suit a gate or a branch that was computed from it."""
    for index, node in enumerate(site.nodes):
        if node.kind not in (Kind.SUM, Kind.MULTIPLY) or len(node.inputs) != 2 or not site.at(index).is_edited:
            continue
        for moved, other in (node.inputs, node.inputs[::-1]):
            step = next(site.behind(moved), None)
            if step is None or not isinstance(step[1].settings, Permute) or not site.at(step[0]).is_edited:
                continue
            trunk = step[2]
            branch = site.path_since_fork(other, [trunk])
            if any(operand == trunk for _, _, operand in branch):
                return _advice_on_branch(site, trunk, other, branch)
    return None


def _advice_on_branch(site: Site, trunk: int, other: int, branch: list[PathStep]) -> str:
    """Returns the advice on a branch that does not fit its trunk. It names the steps that lay its axes out."""
    advice = (
        f"Moving the axes of the {show_shape(site.shape(trunk))} would run, but the result would come out turned. "
        f"The {show_shape(site.shape(other))} is computed from it, so sizes or axes are probably swapped on the way."
    )
    steps = (node for _, node, _ in branch if node.kind in REARRANGING)
    if names := dict.fromkeys(map(name_of, steps)):
        advice += f" Check {listed(names, most=3)}."
    return advice


def _comes_after_a_softmax(site: Site) -> str | None:
    """Returns advice if an edited product sums a softmax's weights along another axis than that of the softmax."""
    for index, node in enumerate(site.nodes):
        if node.op not in ("matmul", "bmm", "mm") or not site.at(index).is_edited:
            continue
        for operand, summed in zip(node.inputs, (-1, -2), strict=False):
            if softmax := _softmax_across(site, operand, len(site.shape(operand)) + summed):
                return (
                    f"A transpose here would run, but {name_of(softmax)} would not be along the axis that is summed. "
                    "So the axes are probably swapped before it, or the two factors are."
                )
    return None


def _softmax_across(site: Site, value: int, axis: int) -> Node | None:
    """Returns the softmax that made a value, unless it ran along this axis of that value."""
    for _, node, operand in site.behind(value):
        if isinstance(node.settings, Permute):
            axis = node.settings.order[axis]
        elif node.kind is Kind.ACTIVATION and isinstance(node.settings, Mix):
            return None if axis in node.settings.axes else node
        elif node.kind in MULTIPLYING or site.shape(operand) != site.result_shape(node):
            break
    return None


# Edits that only pass the failure on, and edits with a rival


def reaches(run: TrialRun, fix: Fix, failure: Failure) -> bool:
    """Whether what a fix gives meets this later failure before any other layer with weights has taken it."""
    site = run.finder.site._replace(edits=fix.edits)
    for operand in _operands_of(site, failure):
        for index, node, _ in site.behind(operand):
            if site.at(index).is_edited:
                return True
            if site.is_weight_layer(node):
                break
    return False


def _operands_of(site: Site, failure: Failure) -> list[int]:
    """Returns the tensors of the call that failed. An explanation names only those that it would edit."""
    calls = (values for _, call, values in site.functions if call[:3] == failure.place)
    return [*failure.explanations[0].operands, *next(calls, [])]


def advice_on_a_moved_failure(site: Site, failure: Failure, later: Failure) -> Fix:
    """Returns the advice on a failure whose fix only leads to a later one. It names what last shaped the operands."""
    where = later.source if later.source and later.source != failure.source else "the next operator"
    advice = f"An edit here only moves the failure to {where}, so the cause may lie earlier."
    steps = (_last_to_shape(site, operand) for operand in _operands_of(site, failure))
    if names := dict.fromkeys(name_of(node) for node in steps if node):
        advice += f" Check {listed(names, most=3)}."
    return Fix(advice)


def _last_to_shape(site: Site, value: int) -> Node | None:
    return next((node for _, node, operand in site.behind(value) if site.shape(operand) != site.shape(value)), None)


def advice_on_outvoted_term(site: Site, fault: Fault, fix: Fix) -> Fix | None:
    """Returns advice if one of two operands is resized, and with it the later layers that agreed with its width."""
    if len(fault.operands) != 2 or any(edit.action != "replace" for edit in fix.edits):
        return None
    first, second = (show_shape(site.shape(operand)) for operand in fault.operands)
    return Fix(
        f"Another width for {fix.edits[0].module} would need later layers changed too, so the other side may be "
        f"the wrong one. Check where the {first} and the {second} get their sizes."
    )


def rivals_of(site: Site, failure: Failure, chosen: Fault) -> Iterator[Fault]:
    """Yields the guesses that move the axes of another operand than the chosen fix may.

    A shortcut sets the layout for its branch, and a matrix that has the batch first does so for one that has not.
    """
    if not chosen.fix.moves_axes:
        return
    for fault in failure.explanations:
        if not fault.is_guess or not fault.fix.moves_axes:
            continue
        moved = fault.operands[0]
        others = [operand for operand in chosen.operands if operand != moved]
        if not others or any(earlier == moved for _, _, earlier in site.behind(others[0])):
            continue
        if site.has_batch_first(others[0]) or not site.has_batch_first(moved):
            yield fault


def advice_on_rivals(site: Site, first: Fault, second: Fault) -> Fix:
    """Returns the advice on two operands, if the model runs whichever has its axes moved."""
    shapes = [show_shape(site.shape(operand)) for operand in dict.fromkeys((*first.operands, *second.operands))]
    return Fix(
        f"The axes of one operand are in the wrong order. It runs with either the {shapes[0]} or the {shapes[1]} "
        "moved, with different results, and the shapes do not show which is meant.",
        suspects_axes=True,
    )
