"""Withholds a fix that moves axes at the failure, where an earlier line has already read them wrongly.

Such a fix runs, and leaves the real mistake in place.
"""

import itertools
import operator

from dl_depth.engine.graph.faults import Failure, Fix
from dl_depth.engine.graph.settings import Mix, Reduce
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.graph.trace import MULTIPLYING, Kind, Node
from dl_depth.features.shapes.explaining.site import Site


def with_earlier_cause(site: Site, failure: Failure) -> Failure:
    """Returns the failure with only the advice on an earlier cause, or else with what each move of axes assumes."""
    if failure.kind != "mismatch":
        return failure
    faults = []
    for fault in failure.explanations:
        if not fault.fix.moves_axes or not fault.operands:
            faults.append(fault)
            continue
        operand = fault.operands[0]
        step = _step_along_an_axis(site, operand)
        advice = _advice_on_final_states(site, operand) or _advice_on_blending(site, operand)
        if step and not advice:
            advice = _advice_on_idle_softmax(site, step)
        if advice:
            return failure._replace(explanations=(fault._replace(fix=Fix(advice), is_guess=True),))
        if step and not fault.fix.assumes:
            assumption = f"{name_of(step)} works along the right axis. If not, move the axes before it"
            fault = fault._replace(fix=fault.fix._replace(assumes=assumption))
        faults.append(fault)
    return failure._replace(explanations=tuple(faults))


def name_of(node: Node) -> str:
    """Returns what a sentence calls an operator, as in "the softmax at net.py:7"."""
    name = f"the {(node.called or node.op).strip('_')}"
    return f"{name} at {node.source}" if node.source else name


def _step_along_an_axis(site: Site, value: int) -> Node | None:
    """Returns the latest softmax, reduction or the like behind a value, if no product has come since."""
    for _, node, _ in site.behind(value):
        if node.kind in MULTIPLYING or node.kind is Kind.GATHER:
            break
        if isinstance(node.settings, Mix | Reduce):
            return node
    return None


def _advice_on_idle_softmax(site: Site, node: Node) -> str | None:
    """Returns advice if the node is a softmax over one element."""
    if "softmax" not in node.op or not isinstance(node.settings, Mix):
        return None
    if any(site.result_shape(node)[axis] > 1 for axis in node.settings.axes):
        return None
    return f"Before this, {name_of(node)} is over one element, so it always gives the same. Move the axes before it."


def _advice_on_blending(site: Site, value: int) -> str | None:
    """Returns advice if a value has its shape from a reshape that neither splits nor merges its axes in order.

    Other sizes in that reshape would cure the failure too, with another result.
    """
    shaper = site.shaper(value)
    if shaper is None or not site.is_reshape(shaper[1]):
        return None
    _, node, operand = shaper
    before, after = site.shape(operand), site.result_shape(node)
    ends = [itertools.accumulate(shape, operator.mul) for shape in (before, after)]
    if 0 in after or not any(old % new and new % old for old, new in itertools.product(*ends)):
        return None
    return (
        f"Before this, {name_of(node)} reads {show_shape(before)} as {show_shape(after)}, which blends its axes. "
        "Its sizes are probably in the wrong order, or it stands for a permute."
    )


def _advice_on_final_states(site: Site, value: int) -> str | None:
    """Returns advice if a value still has a row for the final state of each layer and direction of a recurrence."""
    leading = site.shape(value)[:2]
    if len(site.shape(value)) != 3 or leading[0] == 1:
        return None
    for _, node, operand in site.behind(value):
        if node.kind is Kind.RECURRENT:
            if value == node.outputs[0] or site.shape(value)[:2] != leading:
                return None
            return (
                f"Axis 0 holds the {leading[0]} final states of {site.calls[node.call].module or 'a recurrent layer'}, "
                "one for each layer and direction. Take the last layer's: h[-1], or h[-2] and h[-1] for two directions."
            )
        if site.shape(value)[:2] != leading:
            break
        value = operand
    return None
