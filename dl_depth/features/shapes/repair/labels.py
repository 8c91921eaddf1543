"""Finds labels past the last class of a loss.

They are checked before the loss runs: on a GPU such a label ends the process, and a skipped loss would not notice it.
"""

from collections.abc import Callable

import torch.nn.functional as F

from dl_depth.engine.capture.skipping.runners import RealRunner
from dl_depth.engine.graph.faults import Fault, Fix
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators import torch_private
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.explaining.widths import refit_producer
from dl_depth.features.shapes.repair.editing import PendingCall


def check_labels(get_site: Callable[[], Site], runner: RealRunner, call: PendingCall, values: list[int]) -> list[Fault]:
    """Explains a call of a classification loss whose largest label has no score. Any other call has no faults."""
    if call.func not in (F.cross_entropy, F.nll_loss):
        return []
    scores, target = call.tensors[:2]
    with torch_private.outside_the_pass():
        has_one_label_each = scores.dim() > 1 and target.shape == (len(scores), *scores.shape[2:])
        if not has_one_label_each or target.is_floating_point() or not runner.try_to_compute([target]):
            return []
        labels = target[target != call.kwargs["ignore_index"]]
        largest = int(labels.max()) if len(labels) else 0
        classes = scores.shape[1]
    if largest < classes:
        return []

    site = get_site()
    scores_value, target_value = operands = values[:2]
    needed = _classes_needed(site, target_value, largest)
    message = f"A label is {largest}, but the scores ({show_shape(scores.shape)}) have {classes} classes, from 0."
    shapes = [site.shape(operand) for operand in operands]
    advice_only = site.fault(operands, shapes, message, Fix(f"Give it {needed} classes."))
    producer = refit_producer(site, scores_value, 1, needed)
    if producer is None:
        return [advice_only]
    head, fix = producer
    advice = f"Make {head.name} give {needed} classes. If labels start at 1, or this one is padding, mend them."
    return [advice_only._replace(fix=fix._replace(advice=advice)), advice_only]


def _classes_needed(site: Site, target: int, largest_label: int) -> int:
    """Returns how many classes the labels need. Tokens that are also the labels may be any row of their table."""
    origins = site.values[target].lineage.origins
    lookups = [node for node in site.nodes if node.kind is Kind.GATHER and node.op == "embedding"]
    table_rows = [
        site.shape(lookup.inputs[0])[0]
        for lookup in lookups
        if site.values[lookup.selectors[0]].lineage.origins & origins
    ]
    return min((rows for rows in table_rows if rows > largest_label), default=largest_label + 1)
