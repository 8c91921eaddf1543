"""Signs that a layer which gets the wrong width is right, and that the cause lies before it.

A layer that is built again for whatever arrives always runs, so its run speaks for nothing.
"""

from torch import nn

from dl_depth.engine.graph.faults import Failure, Fix, Width
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.graph.trace import REARRANGING, Kind, Node, Trace
from dl_depth.features.mistakes.discarding import Fates, find_discarded
from dl_depth.features.shapes.alternatives import has_no_width_of_its_own
from dl_depth.features.shapes.earlier_causes import name_of
from dl_depth.features.shapes.explaining.channels import find_channels
from dl_depth.features.shapes.explaining.refits import with_size
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.explaining.size_edits import only_changes_sizes
from dl_depth.features.shapes.trial_runs import TrialRun
from dl_depth.support.errors import listed


def doubt_of_new_width(before: TrialRun, failure: Failure, fix: Fix, after: TrialRun, model: nn.Module) -> Fix | None:
    """Returns advice in place of a fix that changes a width, if the code before the failing layer is as suspect."""
    width = next((fault.width for fault in failure.explanations if fault.width), None)
    if width is None or not only_changes_sizes(fix):
        return None
    site, mended = before.finder.site, after.trace
    got = site.shape(width.operand)[width.axis]
    cause = _skipped_layer(site, failure, width, mended, model)
    if not cause and fix.edits[0].module == failure.module and not has_no_width_of_its_own(fix):
        cause = (
            _missing_pool(site, width)
            or _sum_for_a_join(site._replace(module=failure.module), width)
            or _tensor_at_hand(before, failure, width)
            or _discarded_result(failure, mended)
        )
    return Fix(f"{cause} If not, make the layer take {got}.") if cause else None


def _weight_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(held.shape) for name, held in model.named_parameters() if not nn.parameter.is_lazy(held)}


def _skipped_layer(site: Site, failure: Failure, width: Width, mended: Trace, model: nn.Module) -> str | None:
    """Names a weight beside the failing layer that is never used, and would give the width or part that it lacks."""
    if mended.failure:
        return None
    got = site.shape(width.operand)[width.axis]
    block = failure.module[: failure.module.rfind(".") + 1]
    used = {mended.values[value].parameter for node in mended.nodes for value in node.operands}
    shapes = _weight_shapes(model)
    for number, weight in enumerate(mended.parameters):
        shape = shapes.get(weight.name, ())
        if number in used or not weight.name.startswith(block) or len(shape) < 2:
            continue
        if shape[:2] == (width.expected, got):
            effect = f"turn {got} into {width.expected}"
        elif shape[0] == width.expected - got:
            effect = f"give the {shape[0]} that are lacking"
        else:
            continue
        return f"{weight.name} is never used, and would {effect}. So a call of it is probably missing."
    return None


def _missing_pool(site: Site, width: Width) -> str | None:
    """Names the positions that were flattened into the operand, if the layer expects just the channels."""
    shaper = site.shaper(width.operand)
    if shaper is None or shaper[1].kind not in REARRANGING:
        return None
    unflattened = shaper[2]
    shape, channels = site.shape(width.operand), find_channels(site, unflattened)
    if channels is None or channels.width != width.expected or len(site.shape(unflattened)) <= len(shape):
        return None
    positions, rest = divmod(shape[width.axis], width.expected)
    if rest or width.expected not in site.shape(unflattened)[1:]:
        return None
    return (
        f"The {shape[width.axis]} are {width.expected} channels at {positions} positions, and the layer expects just "
        f"the channels. So a global pool of the {show_shape(site.shape(unflattened))} may be meant."
    )


def _sum_for_a_join(site: Site, width: Width) -> str | None:
    """Names the sum that feeds the layer, if that expects the widths of all its terms together."""
    shape = site.shape(width.operand)
    for _, node, operand in site.behind(width.operand):
        if node.kind is Kind.SUM and (terms := _count_terms(site, node)) > 1:
            if terms * shape[width.axis] != width.expected or _ends_a_residual_block(site, node):
                return None
            return (
                f"The layer expects as much as the {terms} terms of {name_of(node)} have together. "
                f"So a torch.cat along axis {width.axis} may be meant there."
            )
        keeps_width = site.shape(operand)[width.axis : width.axis + 1] == (shape[width.axis],)
        if site.is_weight_layer(node) or node.kind is Kind.NORM or not keeps_width:
            break
    return None


def _ends_a_residual_block(site: Site, node: Node) -> bool:
    """Whether a sum adds a branch to its own input, in a block that the failing layer is no part of."""
    block = site.calls[node.call].module
    if not block or site.module.startswith(f"{block}."):
        return False
    first, *others = site.shortcut_first(node.inputs)
    return any(earlier == first for other in others for _, _, earlier in site.behind(other))


def _count_terms(site: Site, last: Node) -> int:
    """Returns how many activations a sum adds up on its line, as 3 for `a + b + c`."""
    terms = set(last.inputs)
    for node in reversed(site.nodes):
        if node.kind is Kind.SUM and node.source == last.source and terms.intersection(node.outputs):
            terms = terms.difference(node.outputs).union(node.inputs)
    return sum(site.values[term].varies for term in terms)


def _tensor_at_hand(run: TrialRun, failure: Failure, width: Width) -> str | None:
    """Names a tensor of just the wanted shape that is still held, and that the operand was not computed from."""
    site, trace = run.finder.site, run.trace
    wanted = with_size(site.shape(width.operand), width.axis, width.expected)
    behind = trace._replace(outputs=(width.operand,)).reaching()
    # A shortcut that waits for this layer's branch is held for that.
    waiting = {value for node in trace.nodes[failure.node :] if node.kind is Kind.SUM for value in node.inputs}
    for index in reversed(range(min(failure.node, len(trace.nodes)))):
        for number in set(trace.nodes[index].outputs) - behind - waiting:
            value = trace.values[number]
            if value.shape != wanted or not value.varies or not value.learned or value.allocation is None:
                continue
            died = trace.allocations[value.allocation].died
            if died is None or died >= failure.node:
                return (
                    f"A {show_shape(wanted)} from {run.finder.name_producer(number)} is at hand, and would fit. "
                    "So the layer may be given the wrong tensor."
                )
    return None


def _discarded_result(failure: Failure, mended: Trace) -> str | None:
    """Names a result from before the failing layer that the mended model never uses."""
    if mended.failure:
        return None
    earlier = {(mended.module_of(node), node.source) for node in mended.nodes[: failure.node]}
    for mistake in find_discarded(mended, mended.reaching(), Fates(set(), set(), set(), {})):
        if (mistake.module, mistake.source) in earlier:
            place = mistake.source or mistake.module
            return f"With a new width, nothing would read the result at {place}. So that may be meant to reach it."
    return None


def advice_on_shared_width(site: Site, failure: Failure, fix: Fix, after: TrialRun, model: nn.Module) -> Fix | None:
    """Returns advice in place of a fix that fits a layer to an input, if the model then still gives the old width."""
    width = next((fault.width for fault in failure.explanations if fault.width), None)
    if width is None or not only_changes_sizes(fix) or has_no_width_of_its_own(fix):
        return None
    if not site.is_input(width.operand) or after.trace.failure:
        return None
    mended, got = after.finder.site, site.shape(width.operand)[width.axis]
    rank = len(site.shape(width.operand))
    outputs = (find_channels(mended, value) for value in after.trace.outputs if len(mended.shape(value)) == rank)
    heads = [mended.at(found.layer).module for found in outputs if found and found.width == width.expected]
    if not set(heads) - {failure.module}:
        return None
    shapes = _weight_shapes(model)
    owners = (name.rpartition(".")[0] for name, shape in shapes.items() if width.expected in shape[:2])
    others = [owner for owner in dict.fromkeys([*heads, *owners]) if owner and owner != failure.module]
    advice = (
        f"The {width.expected} is also a width of {listed(others, most=8)}, so the model would take {got} and still "
        f"give {width.expected}. If one number sets them all, change that. If not, make only this layer take {got}."
    )
    return Fix(advice, assumes=fix.assumes)
