"""Everything that `--train-step` adds to a report."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.figures.blocks import Blocks
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.figures.traffic import Cost, costs_of
from dl_depth.engine.graph.card import Hardware
from dl_depth.engine.graph.shapes import is_tokens
from dl_depth.engine.graph.trace import Node, Phase, Trace
from dl_depth.features.hardware.forecast import Forecast
from dl_depth.features.hardware.roofline import Roofline, estimates_of
from dl_depth.features.train_step.fit.mixing import where_samples_meet
from dl_depth.features.train_step.fit.remedies import find_remedies
from dl_depth.features.train_step.fit.search import largest_batch
from dl_depth.features.train_step.masters import needs_with_masters, trained_dtype
from dl_depth.features.train_step.memory import weights_of, whole_gradient_bytes
from dl_depth.features.train_step.recording import Recording
from dl_depth.features.train_step.result import OPTIMIZERS, BatchFit, StepMacs, StepSettings, TrainStep
from dl_depth.features.train_step.sharding import is_padded
from dl_depth.features.train_step.steps import Steps
from dl_depth.features.train_step.turn import Turn
from dl_depth.support.records import grouped


def estimate_step(
    model: OpenModel, settings: StepSettings, layers: list[Layer], blocks: Blocks, found: BatchFit | None = None
) -> TrainStep:
    """`layers` and `blocks` are those of the pass in eval mode. `found` is the largest value of a symbol."""
    turn = Turn(model, settings)
    step = model.run(
        lambda build: _estimate(turn, build, layers, blocks, found), f"A training step of {model.name}", CPU
    )
    if model.device is None:
        return step
    from dl_depth.features.train_step.real_step import measure_step

    return step._replace(measured=measure_step(turn, model.device, step.memory.peak_bytes))


def _estimate(turn: Turn, build: Build, layers: list[Layer], blocks: Blocks, fit: BatchFit | None) -> TrainStep:
    steps, settings = Steps(turn, build, blocks), turn.settings
    step, timeline = steps.first, steps.first_timeline
    trace = step.trace
    turn.model.keep_trace("train_step", trace)
    tokens = next((math.prod(item.shape) for item in trace.input_specs[:1] if is_tokens(item)), None) or None
    largest = None
    if settings.fit_bytes is not None:
        if not fit:
            fit = largest_batch(steps)
            largest, fit = fit.value, fit._replace(value=None)  # which is a symbol's
        given = timeline.needs(settings.fit_bytes)
        fit = fit._replace(given=given, given_with_masters=needs_with_masters(steps, given))
        if not given.fits:
            meeting = where_samples_meet(steps)
            fit = fit._replace(remedies=find_remedies(steps, may_accumulate=not meeting), samples_meet_at=meeting)
    card = turn.model.card
    roofline, forecast = _estimates(steps, card, tokens) if card else (None, None)
    pairs = list(zip(trace.parameters, timeline.resident.shards, strict=True))
    return TrainStep(
        settings=settings,
        loss=step.loss_kind,
        batch=step.batch,
        tokens=tokens,
        macs=_macs_of(trace, step.batch, tokens, settings.accumulate),
        memory=timeline.summary(layers),
        checkpointed=step.checkpointed,
        without_gradient=[own.name for own, weight in pairs if own.trainable and not weight.gradient],
        differs_on_cpu=step.differs_on_cpu,
        has_recurrent_layers=bool(step.recurrent),
        largest_batch=largest,
        fit=fit,
        roofline=roofline,
        forecast=forecast,
        trains_quantized=any(own.trainable and own.unpacking_bytes for own in trace.parameters),
        has_padded_shards=settings.shards > 1 and is_padded(weights_of(trace), settings.shards),
        batch_axis=turn.axis,
        unfused_attention=step.unfused_attention,
        weight_dtype=trained_dtype(steps),
        card_needs_with_masters=needs_with_masters(steps, roofline.needs) if roofline and roofline.needs else None,
        whole_gradient_bytes=whole_gradient_bytes(trace, settings),
    )


def _estimates(steps: Steps, card: Hardware, tokens: int | None) -> tuple[Roofline, Forecast]:
    turn, step, timeline = steps.turn, steps.first, steps.first_timeline
    trace = step.trace._replace(parameters=timeline.trace.parameters, nodes=tuple(_with_fused_loops(step)))
    trained = sum(weight.nbytes for weight in timeline.resident.shards if weight.gradient)
    costs = [*costs_of(trace)[:-1], Cost(0, OPTIMIZERS[turn.settings.optimizer].passes * trained)]
    needs, batches = timeline.needs(card.memory_bytes), turn.settings.accumulate
    roofline, forecast = estimates_of(trace, card, costs=costs, needs=needs, tokens=tokens, batches=batches)
    samples = batches * step.batch if step.batch and steps.has_batch else None
    return roofline, forecast._replace(amp=turn.settings.amp).of_samples(samples)


def _with_fused_loops(step: Recording) -> Iterator[Node]:
    """In each phase, a recurrent layer is one operator with all the MACs of its loop."""
    layers, loops = grouped(step.recurrent, lambda node: node.call), Counter[tuple[int, Phase]]()
    for node in step.trace.nodes[:-1]:
        if node.call in layers and node.phase is not Phase.LOSS:
            loops[node.call, node.phase] += node.macs
        else:
            yield node
    for (call, phase), macs in (+loops).items():
        ends = list(accumulate(layer.macs for layer in layers[call]))
        for layer, start, end in zip(layers[call], [0, *ends], ends, strict=False):
            yield layer._replace(macs=end * macs // ends[-1] - start * macs // ends[-1], phase=phase)
    yield step.trace.nodes[-1]


def _macs_of(trace: Trace, batch: int | None, tokens: int | None, batches: int) -> StepMacs:
    macs: Counter[Phase] = Counter()
    for node in trace.nodes:
        macs[node.phase] += batches * node.macs
    total, forward = macs.total(), macs[Phase.FORWARD] + macs[Phase.LOSS]
    per_sample, per_token = (total // (batches * count) if count else None for count in (batch, tokens))
    return StepMacs(
        forward, macs[Phase.BACKWARD], macs[Phase.RECOMPUTED], total, per_sample, per_token, trace.uncounted
    )
