"""Explains a layer that would get its width if its input were flattened, pooled or permuted.

The trial search in `repair/variations.py` also flattens and permutes, but only an operand of a call that the user
wrote. These rules put a step before a layer, and can add what it then needs: the inverse permute, or another width.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dl_depth.engine.graph.faults import Edit, Fault, Fix, Width
from dl_depth.engine.graph.module_paths import ancestors
from dl_depth.engine.graph.settings import Adaptive
from dl_depth.engine.graph.shapes import Shape, show_shape
from dl_depth.engine.graph.trace import MULTIPLYING, Kind
from dl_depth.features.shapes.explaining.channels import find_channels
from dl_depth.features.shapes.explaining.fixes import channel_permutation, permuted_shape
from dl_depth.features.shapes.explaining.refits import Refit, with_size
from dl_depth.features.shapes.explaining.site import Site


class WidthMismatch(NamedTuple):
    """A layer that expects one width on an axis of its operand, and gets another."""

    operand: int
    axis: int
    expected: int
    refits: Callable[[Shape], list[Refit]]  # the layer built again for a shape, the likeliest way first
    unit: str = "channels"
    keeps_shape: bool = False  # as a norm does, so that what follows it expects the layout from before it
    takes_vectors: bool = False
    shown: Shape | None = None  # what the layer was given, if it padded that itself

    def is_on_last_axis(self, site: Site) -> bool:
        return self.axis == len(site.shape(self.operand)) - 1

    def fault(self, site: Site, wanted: Shape, fix: Fix, **flags: Any) -> Fault:
        """Returns the explanation that the layer should get the shape `wanted`."""
        got = self.shown or site.shape(self.operand)
        message = f"The layer expects {self.expected} input {self.unit}, but gets {got[self.axis]} ({show_shape(got)})."
        width = Width(self.operand, self.axis % len(got), self.expected)
        return site.fault([self.operand], [got, wanted], message, fix, width=width, **flags)


def flatten_fix(site: Site) -> Fix:
    """Returns the fix that flattens the input of the layer at `site`."""
    return Fix("Flatten its input first.", "Flatten", edits=(Edit("before", site.module, "nn.Flatten()"),))


def flattening_assumption(site: Site, value: int) -> str:
    """Returns what a layer assumes that is sized for this value, flattened."""
    return f"each sample is always {show_shape(site.shape(value)[1:])} before it is flattened"


def missing_flatten(site: Site, mismatch: WidthMismatch) -> list[Fault]:
    """Explains a layer that takes vectors, but gets a map.

    A linear layer that was sized for the last axis would run, but along the image's width.
    """
    shape = site.shape(mismatch.operand)
    is_last_axis_norm = mismatch.keeps_shape and mismatch.is_on_last_axis(site)
    if len(shape) < 3 or not (mismatch.takes_vectors or is_last_axis_norm):
        return []
    flattened = (shape[0], math.prod(shape[1:]))
    wanted = (shape[0], mismatch.expected)
    if flattened == wanted:
        return [mismatch.fault(site, wanted, flatten_fix(site))]
    if is_last_axis_norm or not site.is_map(mismatch.operand):
        return []
    if len(shape) == 3 and mismatch.expected % shape[1]:  # it fits this signal flattened at no length
        return []
    if shape[1] != mismatch.expected or len(shape) > 5:
        refit = mismatch.refits(flattened)[0].fix(site, f"That gives it {flattened[1]} features.")
        refit = refit._replace(assumes=flattening_assumption(site, mismatch.operand))
        return [mismatch.fault(site, wanted, flatten_fix(site).then(refit))]

    # The layer fits the map's channels, so either a pool or a permute is missing.
    pool = Edit("before", site.module, f"nn.Sequential(nn.AdaptiveAvgPool{len(shape) - 2}d(1), nn.Flatten())")
    advice = "It fits the channels, so pool the map and flatten it first."
    pooled = mismatch.fault(site, wanted, Fix(advice, edits=(pool,)))
    if len(shape) == 3:  # on a signal, a linear layer more often works on each step
        return [*missing_permute(site, mismatch), pooled]
    return [pooled, *missing_permute(site, mismatch)]


def pooled_channels(site: Site, mismatch: WidthMismatch) -> list[Fault]:
    """Explains a layer after a global pool that ran over the channels, because they were on the last axis."""
    shape = site.shape(mismatch.operand)
    for index, node, operand in site.behind(mismatch.operand):
        if node.kind in MULTIPLYING or math.prod(site.result_shape(node)) != math.prod(shape):
            break
        before = site.shape(operand)
        is_pool = isinstance(node.settings, Adaptive) or node.kind is Kind.POOL
        if not is_pool or before[-1:] != (mismatch.expected,):
            continue
        pool = site.at(index)
        if site.is_channels_last(operand) and site.is_layer(pool.module):
            edit = Edit("before", pool.module, f"x.permute{channel_permutation(len(before), to_last=False)}")
            advice = f"{pool.name} pools over the channels, since they are on the last axis. Move them to axis 1."
            wanted = with_size(shape, mismatch.axis, mismatch.expected)
            return [mismatch.fault(site, wanted, Fix(advice, edits=(edit,), moves_axes=True))]
    return []


def missing_permute(site: Site, mismatch: WidthMismatch) -> list[Fault]:
    """Explains a layer that reads its channels from the wrong end. The permute may need its inverse after it."""
    shape = site.shape(mismatch.operand)
    wants_last = mismatch.is_on_last_axis(site)
    if len(shape) < 3 or not (wants_last or mismatch.axis == 1):
        return []
    other_end = 1 if wants_last else -1
    if shape[other_end] != mismatch.expected:
        return []

    order = channel_permutation(len(shape), to_last=wants_last)
    inverse = channel_permutation(len(shape), to_last=not wants_last)
    wanted = permuted_shape(shape, order)
    before = Edit("before", site.module, f"x.permute{order}")
    after = Edit("after", site.module, f"x.permute{inverse}")

    def explain(advice: str, *edits: Edit, completes: bool = False) -> Fault:
        return mismatch.fault(site, wanted, Fix(advice, edits=edits, moves_axes=True), completes=completes)

    applied = [edit.code for edit in site.edits]
    if applied.count(after.code) > applied.count(before.code):  # an earlier edit moved the channels away
        return [explain(f"Move them back before {site.name}.", before, completes=True)]

    where = "the last axis" if wants_last else "axis 1"
    advice = f"It reads its {mismatch.unit} from {where}. Move them there first"
    one_way = explain(f"{advice}.", before)
    both_ways = explain(f"{advice}, and back after it.", before, after)
    # A block's shortcut and later layers need the same layout as its first layer.
    whole_blocks = []
    for block in _blocks_entered(site, mismatch.operand):
        edits = before._replace(module=block), after._replace(module=block)
        whole_blocks += [
            explain(f"{advice}, for all of {block}.", edits[0]),
            explain(f"{advice}, for all of {block}, and back after it.", *edits),
        ]
    # A convolution or norm that follows a permute is more often the victim of that permute than in need of two.
    if mismatch.keeps_shape and not site.is_input(mismatch.operand) and not _follows_permute(site, mismatch.operand):
        return [both_ways, one_way, *whole_blocks]
    return [one_way, *whole_blocks, both_ways]


def _blocks_entered(site: Site, value: int) -> list[str]:
    """Returns the modules around this layer that got the value in its present layout, the outermost first."""
    shaper = site.shaper(value)
    made_in = ancestors(site.at(shaper[0]).module) if shaper else []
    called = {call.module for call in site.calls}
    around = [path for path in ancestors(site.module) if path and path != site.module]
    return sorted((path for path in around if path in called and path not in made_in), key=len)


def positions_for_channels(site: Site, mismatch: WidthMismatch) -> Fault | None:
    """Returns an explanation without an edit if the layer gets positions on the axis that it was sized for.

    A layer may mix positions on purpose. That is taken to be so if a permute put them there, and the channels would
    not fit it either.
    """
    shape = site.shape(mismatch.operand)
    channels = find_channels(site, mismatch.operand)
    if channels and channels.axis not in (None, mismatch.axis) and not channels.loss:
        axis = channels.axis
        assert axis is not None
        if channels.were_moved and shape[axis] != mismatch.expected:
            return None
        origin = f"The {shape[axis]} channels of {site.at(channels.layer).name} are on axis {axis}"
    elif site.is_input(mismatch.operand) and len(shape) == 3 and mismatch.expected in shape[1:]:
        origin = f"The input has {mismatch.expected} on axis {shape.index(mismatch.expected, 1)}"
    else:
        return None
    advice = f"{origin}, but it reads axis {mismatch.axis}. "
    if channels and channels.axis == 0:
        advice += "An index, a reduction or a transpose before it has taken the batch off axis 0."
    else:
        advice += (
            "Either move them there and make the widths agree or, "
            f"if it is meant to mix the {shape[mismatch.axis]} positions, size it for those."
        )
    return mismatch.fault(site, with_size(shape, mismatch.axis, mismatch.expected), Fix(advice), is_guess=True)


def _follows_permute(site: Site, value: int) -> bool:
    shaper = site.shaper(value)
    if shaper is None:
        return False
    _, node, _ = shaper
    return node.op in ("permute", "transpose")


def are_channels_misplaced(site: Site, mismatch: WidthMismatch) -> bool:
    """Whether the layer before left its channels at the other end, so that a match there is no coincidence."""
    if site.is_input(mismatch.operand):
        return True
    return site.is_channels_last(mismatch.operand) != mismatch.is_on_last_axis(site)
