"""Memory over a training step, as a function of its trace. This file needs no torch."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from dl_depth.engine.figures.blocks import Blocks
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.memory import live_bytes
from dl_depth.engine.graph.module_paths import ancestors, is_within
from dl_depth.engine.graph.trace import Allocation, Kind, Parameter, Phase, Trace
from dl_depth.features.hardware.needs import Needs, as_held, needs_within, workspace_of
from dl_depth.features.train_step import recipes, sharding
from dl_depth.features.train_step.result import OPTIMIZERS, Moment, Optimizer, StepMemory, StepSettings
from dl_depth.features.train_step.sharding import Weight
from dl_depth.support.records import grouped

_KINDS = ("gradients", "inputs", "saved", "temporaries")
_PASSES = {Phase.LOSS: Phase.FORWARD, Phase.RECOMPUTED: Phase.BACKWARD}
_STRETCHES = 160
_FEWEST_IN_8_BITS, _BLOCK = 4096, 256  # elements, as in bitsandbytes


class Resident(NamedTuple):
    """What one GPU holds for the weights, whatever the batch."""

    shards: list[Weight]
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int


def resident_of(trace: Trace, settings: StepSettings) -> Resident:
    shards = [sharding.shard_of(weight, settings.shards) for weight in weights_of(trace)]
    trained, optimizer = [weight for weight in shards if weight.gradient], OPTIMIZERS[settings.optimizer]
    gradient_bytes = sum(weight.gradient_bytes or 0 for weight in trained)
    state = sum(map(_bytes_in_8_bits, trained)) if optimizer.is_8bit else gradient_bytes
    return Resident(shards, sum(weight.nbytes for weight in shards), gradient_bytes, optimizer.states * state)


def _bytes_in_8_bits(weight: Weight) -> int:
    """A byte for each element, and a float32 scale for each block. A small tensor stays in float32."""
    count = weight.elements
    return 4 * count if count < _FEWEST_IN_8_BITS else count + 4 * math.ceil(count / _BLOCK)


def weights_of(trace: Trace) -> list[Weight]:
    """Returns each parameter's size and gradient. Under an adapter a weight stays quantized; a trained one cannot."""
    # By name, since a parameter is another value once the pass has assigned to its `.data`.
    gradients, found = dict(zip(trace.output_keys[1:], trace.outputs[1:], strict=True)), {}
    for value in trace.values:
        if value.parameter is not None:
            own = trace.parameters[value.parameter]
            nbytes = round(own.elements * (own.element_bytes + own.unpacking_bytes * own.trainable))
            home = trace.values[gradients[own.name]].allocation if own.name in gradients else None
            gradient = None if home is None else trace.allocations[home]
            gradient_bytes = gradient and min(gradient.nbytes, nbytes or gradient.nbytes)
            rows = (*value.shape, 1)[0]
            found[value.parameter] = Weight(own.name, nbytes, rows, value.dtype, gradient_bytes, gradient, own.elements)
    return list(found.values())


def whole_gradient_bytes(trace: Trace, settings: StepSettings) -> int | None:
    """Returns the size of the undivided gradients if shards accumulate them, and otherwise None.

    Each GPU holds those too in a loop that calls `set_requires_gradient_sync(False)` for all batches but the last.
    """
    if settings.shards == 1 or settings.accumulate == 1:
        return None
    return sum(weight.gradient_bytes or 0 for weight in weights_of(trace))


class Timeline:
    """What a GPU holds while each operator of a step runs."""

    def __init__(
        self,
        trace: Trace,
        settings: StepSettings,
        blocks: Blocks,
        capability: float | None = None,
        masters: Sequence[Parameter] = (),
    ) -> None:
        """`masters` are the parameters before FSDP's mixed precision cast them."""
        trace = recipes.with_packed_weights(as_held(trace, capability))
        self.trace = trace = recipes.with_chunked_loss(trace) if settings.chunked_loss else trace
        self.cards, self._kinds = settings.shards, _by_kind(trace)
        kept = as_held(trace._replace(parameters=tuple(masters) or trace.parameters), capability)
        self.resident = resident = resident_of(kept, settings)
        if settings.accumulate > 1 and settings.shards == 1:
            self._kinds["temporaries"] += _until_added(trace)
            self._kinds["gradients"] = [Allocation(resident.gradient_bytes, -1)]
        live = [live_bytes(self._kinds[kind], len(trace.nodes)) for kind in _KINDS]
        moments = [
            Moment(index, _PASSES.get(node.phase, node.phase).value, trace.calls[node.call].module,
                   resident.weight_bytes + trace.buffer_bytes, resident.optimizer_bytes, *parts)
            for index, (node, *parts) in enumerate(zip(trace.nodes, *live, strict=True))
            if node.kind is not Kind.VIEW
        ]  # fmt: skip
        if settings.shards > 1:
            moments = sharding.sharded(moments, weights_of(trace), resident.shards, settings, blocks)
        update = _update_bytes(OPTIMIZERS[settings.optimizer], resident.shards)
        self.moments = [*moments[:-1], moments[-1]._replace(temporaries=moments[-1].temporaries + update)]
        self.peak = max(self.moments, key=attrgetter("total"))
        self.largest = max((it.nbytes for kind in _KINDS[2:] for it in self._kinds[kind]), default=0)

    def needs(self, memory: int) -> Needs:
        nodes, peak = self.trace.nodes, self.peak
        with_workspace = max(it.total + workspace_of(self.trace, nodes[it.operator]) for it in self.moments)
        return needs_within(memory, peak.total, peak.weights, with_workspace - peak.total, self.cards, self.largest)

    def peaks_by_place(self) -> dict[tuple[str, str, str], int]:
        """By phase, module and operator."""
        places = grouped(self.moments, lambda it: (it.phase, it.module, self.trace.nodes[it.operator].op))
        return {place: max(moment.total for moment in own) for place, own in places.items()}

    def summary(self, layers: Sequence[Layer]) -> StepMemory:
        """`layers` are those of eval mode."""
        saved: dict[Phase, Counter[int]] = defaultdict(Counter)
        for nbytes, born, _ in self._kinds["saved"]:
            saved[self.trace.nodes[born].phase][born] += nbytes
        by_layer, last = _saved_by_layer(self.trace, saved[Phase.FORWARD], layers), self.moments[-1]
        return StepMemory(
            weight_bytes=self.resident.weight_bytes,
            gradient_bytes=self.resident.gradient_bytes,
            optimizer_bytes=self.resident.optimizer_bytes,
            saved_bytes=saved[Phase.FORWARD].total() + saved[Phase.LOSS].total(),
            peak_bytes=self.peak.total,
            at_peak=self.peak,
            # The optimizer's few operators get a twentieth of the step, so that a chart shows them.
            timeline=_outline([*self.moments, last._replace(operator=last.operator + last.operator // 20 + 1)]),
            saved_by_layer=dict(+by_layer),
            saved_by_loss=saved[Phase.LOSS].total(),
            saved_in_training_only=saved[Phase.FORWARD].total() - by_layer.total(),
        )


def _until_added(trace: Trace) -> list[Allocation]:
    """When gradients accumulate, each new one is added to the old as soon as it is whole."""
    homes = [value.allocation for value in trace.values]
    last = {homes[value]: index for index, node in enumerate(trace.nodes) for value in node.outputs}
    own = {home for _, value in trace.gradients if (home := homes[value]) is not None}
    return [trace.allocations[home]._replace(died=last[home]) for home in own]


def _by_kind(trace: Trace) -> dict[str, list[Allocation]]:
    """A tensor is saved if no derivative made it, and it still exists when the next derivative runs."""
    derivatives = [index for index, node in enumerate(trace.nodes) if node.phase in (Phase.BACKWARD, Phase.OPTIMIZER)]
    named = {trace.values[value].allocation: "inputs" for value in trace.inputs}
    named |= {trace.values[value].allocation: "gradients" for _, value in trace.gradients}
    kinds = defaultdict(list)
    for index, allocation in enumerate(trace.allocations):
        _, born, died = allocation
        following = derivatives[bisect.bisect_left(derivatives, born)]
        is_saved = 0 <= born < following and (died is None or died >= following)
        kinds[named.get(index, "saved" if is_saved else "temporaries")].append(allocation)
    return kinds


def _update_bytes(optimizer: Optimizer, weights: Sequence[Weight]) -> int:
    """AdamW makes its denominators for one dtype at once, and frees them only when it has made the next dtype's."""
    by_dtype: Counter[str] = Counter()
    for weight in weights:
        if weight.gradient_bytes is not None:
            by_dtype[weight.dtype] += weight.nbytes
    return max(map(sum, itertools.pairwise([0, *by_dtype.values()])), default=0) if optimizer.has_denominators else 0


def _outline(moments: list[Moment]) -> list[Moment]:
    """The first and last moments, the highest of each stretch, and that at which each part is largest."""
    length = moments[-1].operator // _STRETCHES + 1
    stretches = itertools.groupby(moments[1:-1], lambda moment: (moment.phase, moment.operator // length))
    kept = [moments[0], *(max(own, key=attrgetter("total")) for _, own in stretches), moments[-1]]
    kept += [max(moments, key=attrgetter(part)) for part in ("gradients", "saved", "temporaries")]
    return sorted(dict.fromkeys(kept), key=attrgetter("operator"))


def _saved_by_layer(trace: Trace, by_node: Counter[int], layers: Sequence[Layer]) -> Counter[str]:
    """The layers are those of eval mode, so this walks through them beside the step.

    A tensor goes to the next layer of the module that made it. Where eval mode has no such layer, as for dropout, it
    goes to the latest one, unless it is from a part of the model that runs only in training.
    """
    ran = [layer for layer in layers if layer.output_shape is not None]
    places = grouped(range(len(ran)), lambda index: ran[index].module)
    first_within = {holder: index for index in reversed(range(len(ran))) for holder in ancestors(ran[index].module)}
    parents = {holder for module in places for holder in ancestors(module)[1:]}
    owners = {parameter.owner for parameter in trace.parameters}
    found: Counter[str] = Counter()
    latest, previous = 0, None
    for index, node in enumerate(trace.nodes if ran else ()):
        if node.phase is not Phase.FORWARD or node.kind is Kind.VIEW:
            continue
        module = trace.calls[node.call].module.partition(".parametrizations.")[0]  # part of the layer that they serve
        if module != previous and module in places:
            own = places[module]
            following = bisect.bisect_left(own, latest)
            is_next = following < len(own) and (module not in parents or own[following] <= latest + 1)
            if is_next:
                latest = own[following]
            elif module not in parents:
                latest = own[-1]
        if module in parents and not is_within(ran[latest].module, module):
            latest = first_within[module]
        previous = module
        if module in first_within or (module not in owners and module.rpartition(".")[0] in first_within):
            found[ran[latest].name] += by_node[index]
    return found
