"""Memory on one of several GPUs, as `fully_shard` would leave it. This file needs no torch.

Each numbered block, such as `layers.3`, is a unit, and the rest of the model is the root unit. A unit's
weights are gathered while it runs, and the root's for the whole of both passes. Its gradients are whole until its
backward pass ends, and are then copied into a buffer to be reduced.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dl_depth.engine.figures.blocks import Blocks
from dl_depth.engine.figures.memory import live_bytes
from dl_depth.engine.graph.trace import Allocation
from dl_depth.features.train_step.result import Moment, StepSettings

_ROOT = ""


class Weight(NamedTuple):
    name: str
    nbytes: int
    rows: int
    dtype: str
    gradient_bytes: int | None  # None if it gets no gradient
    gradient: Allocation | None
    elements: int


def shard_of(weight: Weight, shards: int) -> Weight:
    """Its rows are dealt out, and padded so that each GPU has as many."""
    if shards == 1:
        return weight
    rows = max(weight.rows, 1)
    nbytes, elements = (whole // rows * -(-rows // shards) for whole in (weight.nbytes, weight.elements))
    return weight._replace(nbytes=nbytes, elements=elements, gradient_bytes=weight.gradient and nbytes)


def is_padded(weights: Sequence[Weight], shards: int) -> bool:
    """Whether padding adds a quarter or more to the weights."""
    return shards * sum(shard_of(it, shards).nbytes for it in weights) >= 1.25 * sum(it.nbytes for it in weights)


def sharded(
    moments: list[Moment], weights: Sequence[Weight], kept: Sequence[Weight], settings: StepSettings, blocks: Blocks
) -> list[Moment]:
    """`weights` are as the passes have them, and `kept` are the shards, which mixed precision leaves in their dtype.

    Gathered weights and the buffers of collectives count as temporaries.
    """
    unit_of, shards = functools.cache(blocks.unit_of), settings.shards
    whole, gradients, shares = Counter[str](), Counter[str](), Counter[str]()
    for weight, own in zip(weights, kept, strict=True):
        shard = shard_of(weight, shards)
        shares[unit_of(weight.name)] += own.gradient_bytes or 0
        whole[unit_of(weight.name)] += shard.nbytes * shards
        gradients[unit_of(weight.name)] += (shard.gradient_bytes or 0) * shards
    of_root = {weight.gradient for weight in weights if weight.gradient and unit_of(weight.name) == _ROOT}
    root_gradients = live_bytes(of_root, moments[-1].operator + 1)
    root = whole.pop(_ROOT, 0)
    found: list[Moment] = []
    finished = 0  # the bytes of the shards of gradients that have been reduced

    def add(moment: Moment, unreduced: int, buffers: int) -> None:
        held = shares.total() if settings.accumulate > 1 else finished
        found.append(moment._replace(gradients=unreduced + held, temporaries=moment.temporaries + buffers))

    def runs(phase: str) -> list[tuple[str, list[Moment]]]:
        own = (moment for moment in moments if moment.phase == phase)
        units = itertools.groupby(own, lambda each: unit_of(each.module) if whole[unit_of(each.module)] else _ROOT)
        return [(unit, list(run)) for unit, run in units]

    gathered = root  # the buffer of the latest all-gather, which is kept until the next has been copied out
    for unit, run in runs("forward"):
        if unit:
            add(run[0], 0, root + gathered + 2 * whole[unit])
            gathered = whole[unit]
        for moment in run:
            add(moment, 0, root + gathered + whole[unit])

    backward = runs("backward")
    order = list(dict.fromkeys(unit for unit, _ in backward if unit))
    prefetched = dict(zip([_ROOT, *order], [*(whole[unit] for unit in order), 0], strict=True))
    last_runs = dict(backward)
    latest, reduced, reducing = _ROOT, 0, 0
    for unit, run in backward:
        latest = unit or latest
        for moment in run:
            own_gradients = max(moment.gradients - reduced, root_gradients[moment.operator])
            add(moment, own_gradients, root + whole[unit] + prefetched[latest] + reducing)
        if unit and run is last_runs[unit]:
            reduced, reducing = reduced + gradients[unit], gradients[unit]
            add(run[-1], root_gradients[run[-1].operator] + reducing, root + prefetched[latest] + reducing)
            finished += shares[unit]
    ending = moments[-1]._replace(phase="backward")
    add(ending, gradients[_ROOT], gradients[_ROOT])
    finished = shares.total()
    add(moments[-1], 0, 0)
    return found
