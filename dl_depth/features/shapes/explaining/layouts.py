"""Explains a layer that would get its width if its input were rearranged."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dl_depth.engine.graph.faults import Edit, Fault, Fix
from dl_depth.engine.graph.settings import Adaptive
from dl_depth.engine.graph.shapes import Shape, show_shape
from dl_depth.engine.graph.trace import MULTIPLYING
from dl_depth.features.shapes.explaining import fixes
from dl_depth.features.shapes.explaining.site import Site


class Refit(NamedTuple):
    """A layer of torch.nn, built for another width."""

    layer: str
    arguments: dict[str, Any]
    params: int = 0
    macs: int = 0

    def fix(self, site: Site, advice: str) -> Fix:
        code = fixes.layer_code(self.layer, self.arguments)
        if subclass := site.layers.get(site.module):
            code = subclass + code.removeprefix(f"nn.{self.layer}")
        edit = Edit("replace", site.module, code) if site.module in site.layers else site.call_edit(code)
        return Fix(advice, self.layer, self.arguments, self.params, self.macs, edits=(edit,))


class Reader(NamedTuple):
    """A layer that expects a certain width on one axis of its operand."""

    operand: int
    axis: int
    expected: int
    refits: Callable[[Shape], list[Refit]]  # the likeliest first
    unit: str = "channels"
    keeps_shape: bool = False  # as a norm does, so that what follows it expects the layout from before it
    takes_vectors: bool = False
    shown: Shape | None = None  # what the layer was given, if it padded that itself

    def fault(self, site: Site, fed: Shape, fix: Fix, **more: Any) -> Fault:
        got = self.shown or site.shape(self.operand)
        message = f"The layer expects {self.expected} input {self.unit}, but gets {got[self.axis]} ({show_shape(got)})."
        return site.fault([self.operand], [got, fed], message, fix, **more)


def flattened(site: Site, reader: Reader) -> list[Fault]:
    """For a linear layer on a map. Sized for the last axis it would run, but along the image's width."""
    shape = site.shape(reader.operand)
    is_last_norm = reader.keeps_shape and reader.axis == len(shape) - 1
    if not (reader.takes_vectors or is_last_norm) or len(shape) < 3:
        return []
    vectors, wanted = (shape[0], math.prod(shape[1:])), (shape[0], reader.expected)
    flatten = Edit("before", site.module, "nn.Flatten()")
    fix = Fix("Flatten its input first.", "Flatten", edits=(flatten,))
    if vectors == wanted:
        return [reader.fault(site, wanted, fix)]
    if is_last_norm or not site.is_map(reader.operand):
        return []
    refit = reader.refits(vectors)[0].fix(site, f"That gives it {vectors[1]} features.")
    faults = [reader.fault(site, wanted, fix.then(refit))]
    if shape[1] != reader.expected or len(shape) > 5:
        return faults
    pool = Edit("before", site.module, f"nn.Sequential(nn.AdaptiveAvgPool{len(shape) - 2}d(1), nn.Flatten())")
    advice = "It fits the channels, so pool the map and flatten it first."
    pooled = reader.fault(site, wanted, Fix(advice, edits=(pool,)))
    # On a signal, a linear layer more often works on each step.
    return [pooled, *permuted(site, reader)] if len(shape) > 3 else [*permuted(site, reader), pooled]


def pooled_across(site: Site, reader: Reader) -> list[Fault]:
    """For a layer after a global pool that averaged the channels, because they were on the last axis."""
    shape = site.shape(reader.operand)
    for index, node, operand in site.behind(reader.operand):
        before = site.shape(operand)
        if node.kind in MULTIPLYING or math.prod(site.shape(node.outputs[0])) != math.prod(shape):
            break
        is_last = before[-1:] == (reader.expected,) and site.is_channels_last(operand)
        if isinstance(node.settings, Adaptive) and is_last and (pool := site.at(index)).module in site.layers:
            edit = Edit("before", pool.module, f"x.permute{fixes.channels_moved(len(before), to_last=False)}")
            fed = (*shape[: reader.axis], reader.expected, *shape[reader.axis + 1 :])
            advice = f"{pool.name} averages over the channels, since they are on the last axis. Move them to axis 1."
            return [reader.fault(site, fed, Fix(advice, edits=(edit,)))]
    return []


def permuted(site: Site, reader: Reader) -> list[Fault]:
    """For a layer that reads its channels from the wrong end. The permute may need its inverse after the layer."""
    shape = site.shape(reader.operand)
    wants_last = reader.axis == len(shape) - 1
    if len(shape) < 3 or reader.axis not in (1, len(shape) - 1) or shape[1 if wants_last else -1] != reader.expected:
        return []
    order, inverse = (fixes.channels_moved(len(shape), to_last=last) for last in (wants_last, not wants_last))
    fed = tuple(shape[axis] for axis in order)
    before, after = Edit("before", site.module, f"x.permute{order}"), Edit("after", site.module, f"x.permute{inverse}")
    advice = f"It reads its {reader.unit} from {'the last axis' if wants_last else 'axis 1'}. Move them there first"
    if [edit.code for edit in site.edits].count(after.code) > [edit.code for edit in site.edits].count(before.code):
        back = Fix(f"Move them back before {site.name}.", edits=(before,))
        return [reader.fault(site, fed, back, completes=True)]
    one_way = Fix(f"{advice}.", edits=(before,))
    both = Fix(f"{advice}, and back after it.", edits=(before, after))
    # A convolution or norm that follows a permute is more often the victim of that permute than in need of two.
    is_paired = reader.keeps_shape and not (site.is_input(reader.operand) or _follows_permute(site, reader.operand))
    return [reader.fault(site, fed, fix) for fix in ((both, one_way) if is_paired else (one_way, both))]


def _follows_permute(site: Site, value: int) -> bool:
    shaper = site.shaper(value)
    return bool(shaper and shaper[1].op in ("permute", "transpose"))


def is_misplaced(site: Site, reader: Reader) -> bool:
    """Whether the layer before left its channels at the other end, so that a match there is no coincidence."""
    is_last = site.is_channels_last(reader.operand)
    return site.is_input(reader.operand) or is_last != (reader.axis == len(site.shape(reader.operand)) - 1)
