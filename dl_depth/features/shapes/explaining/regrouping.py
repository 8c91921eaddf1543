"""Tells how a reshape regroups the samples of a batch, and so whether it could be meant."""

import itertools
import math
import operator

from dl_depth.engine.graph.shapes import Shape
from dl_depth.engine.graph.trace import Kind
from dl_depth.features.shapes.explaining.site import Site


def splits_batch_axis(before: Shape, after: Shape) -> bool:
    """Whether a reshape only arranges the samples along several axes, as frames are arranged into clips.

    >>> splits_batch_axis((8, 5), (2, 4, 5)), splits_batch_axis((8, 5), (2, 20))
    (True, False)
    """
    leading_sizes = list(itertools.accumulate(after[:-1], operator.mul))
    return before[0] > 1 and before[0] in leading_sizes


def could_be_meant(site: Site, operand: int) -> bool:
    """Whether people write on purpose what the reshape at `site` does to the number of samples.

    They pack several samples into one, and they make a row of each channel, frame or prediction. They do not let a row
    straddle samples, or make one image of the features of several.
    """
    node = site.nodes[site.node]
    before, after = site.shape(operand), site.result_shape(node)
    samples, rows = before[0], after[0]
    if samples % rows and rows % samples:
        return False
    if rows < samples:
        makes_images = len(before) == 2 and len(after) > 3
        return not makes_images
    return not _is_stale_flatten(site, operand)


def _is_stale_flatten(site: Site, operand: int) -> bool:
    """Whether a map is cut into rows for a linear layer, as by a `view` that was written for a smaller map.

    A row that is one channel is no such case. Nor is one that is several channels of the input, which may be a frame.
    """
    before, after = site.shape(operand), site.result_shape(site.nodes[site.node])
    if len(after) != 2 or not site.is_map(operand):
        return False
    channels, remainder = divmod(after[1], math.prod(before[2:]))
    if not remainder and (channels == 1 or site.is_input(operand)):
        return False
    rows = set(site.nodes[site.node].outputs)
    for node in site.nodes[site.node + 1 :]:
        if not rows.isdisjoint(node.inputs):
            if node.kind is Kind.PRODUCT:
                return True
            rows.update(value for value in node.outputs if site.shape(value) == after)
    return False


def packs_samples(site: Site, batch: int) -> bool:
    """Whether some reshape in the pass makes fewer rows of the batch, so that not every batch size can run."""
    for node in site.nodes:
        if not site.is_reshape(node) or not node.inputs or not site.values[node.inputs[0]].varies:
            continue
        before, after = site.shape(node.inputs[0]), site.result_shape(node)
        if before[:1] == (batch,) and after and 0 < after[0] < batch and batch % after[0] == 0:
            return True
    return False
