"""A training step: its figures, and what the peak is made of."""

import itertools

from dl_depth.features.train_step.result import OPTIMIZERS, Moment, StepSettings, TrainStep
from dl_depth.output.document import Bar, Block, Cell, Chart, Facts, Number, Series, Table, Text, size
from dl_depth.support.errors import listed
from dl_depth.support.units import macs_unit, prefix_for, show_bytes, show_count, show_percent, show_share

_LOSSES = {"own": "the model's own loss", "cross-entropy": "cross-entropy", "mean-square": "mean-square loss"}
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "optimizer": "the optimizer's step"}
_PARTS = {
    "weights": "Weights and buffers",
    "optimizer": "Optimizer state",
    "gradients": "Gradients",
    "inputs": "Inputs",
    "saved": "Saved activations",
    "temporaries": "Temporaries",
}
_LEFT_OUT = "These are tensors alone. --fit CARD adds the allocator's slack, kernels' workspace and the CUDA context."


def describe(settings: StepSettings) -> str:
    parts = [OPTIMIZERS[settings.optimizer].label]
    parts += [f"{settings.amp} {'autocast' if settings.shards == 1 else 'mixed precision'}"] if settings.amp else []
    parts += [f"sharded over {settings.shards:,} GPUs"] if settings.shards > 1 else []
    parts += [f"{settings.accumulate:,} batches a step"] if settings.accumulate > 1 else []
    parts += ["chunked loss"] if settings.chunked_loss else []
    return ", ".join(parts)


def step_blocks(step: TrainStep) -> list[Block]:
    loss = listed(_LOSSES[kind] for kind in step.loss.split(" + "))
    heading = Text(f"Training step: {describe(step.settings)}, {loss}", "heading")
    footnote = [] if step.fit or step.roofline else [Text(_LEFT_OUT, "faint")]
    return [heading, _facts(step), _peak_table(step), *footnote, memory_chart(step)]


def _macs(count: int) -> str:
    return f"{show_count(count).partition(' ')[0]} {macs_unit(count)}"


def _facts(step: TrainStep) -> Facts:
    macs, memory = step.macs, step.memory
    passes = {"forward": macs.forward, "backward": macs.backward, "recomputed": macs.recomputed}
    cost = f"{_macs(macs.total)}: " + ", ".join(f"{show_count(n)} {name}" for name, n in passes.items() if n)
    cost = cost.removesuffix(": ")
    rows: list[tuple[str, str | Text]] = [("Compute", Text(f"at least {cost}", "warning") if macs.uncounted else cost)]
    if macs.per_sample is not None and not step.fit:
        per_token = "" if macs.per_token is None else f", or {_macs(macs.per_token)} per token"
        rows.append(("Per sample", _macs(macs.per_sample) + per_token))
    if step.batch_axis:
        rows.append(("Batch", f"{step.batch:,}, along axis {step.batch_axis}, since the model mixes along axis 0"))
    if step.checkpointed:
        rows.append(("Checkpointed", listed(step.checkpointed, most=2)))
    peak = show_bytes(memory.peak_bytes) + (" per GPU (an estimate)" if step.settings.shards > 1 else "")
    place = f", at {memory.at_peak.module}" if memory.at_peak.module else ""
    rows.append(("Peak memory", f"{peak}, in {_PHASES[memory.at_peak.phase]}{place}"))
    if measured := step.measured:
        change = show_percent(memory.peak_bytes, measured.peak_bytes)
        rows.append(("Measured peak", f"{show_bytes(measured.peak_bytes)} on {measured.device} ({change})"))
    return Facts(rows)


def peak_parts(step: TrainStep) -> str:
    """In one line, without those under 1%."""
    peak = step.memory.at_peak
    sizes = sorted(((getattr(peak, part), part) for part in _PARTS), reverse=True)
    return ", ".join(f"{show_bytes(nbytes)} {part}" for nbytes, part in sizes if 100 * nbytes >= peak.total)


def _peak_table(step: TrainStep) -> Table:
    peak, timeline = step.memory.at_peak, step.memory.timeline
    most = {part: max(getattr(moment, part) for moment in (peak, *timeline)) for part in _PARTS}
    rows: list[list[Cell]] = []
    for part, label in _PARTS.items():
        own = getattr(peak, part)
        share = Number(show_share(own, peak.total), own)
        rows.append([label, size(own), share, Bar(own / max(peak.total, 1)), size(most[part])])
    return Table(["Memory", "At the peak", "Share", "", "At most"], rows, ["Total", size(peak.total), "", "", ""])


def memory_chart(step: TrainStep) -> Chart:
    timeline = step.memory.timeline
    prefix, scale = prefix_for(step.memory.peak_bytes)

    def position(moment: Moment) -> float:
        return 100 * moment.operator / max(timeline[-1].operator, 1)

    # Each area reaches from zero to the top of its part, and is drawn over the one above it.
    tops = zip(
        *(itertools.accumulate(getattr(each, part) / scale for part in _PARTS) for each in timeline), strict=True
    )
    curves = ([*zip(map(position, timeline), top, strict=True)] for top in tops)
    series = [Series(name, next(curves), "area", index) for index, name in enumerate(_PARTS.values())][::-1]
    starts = {moment.phase: position(moment) for moment in reversed(timeline)}
    caption = f"Backward starts at {starts.get('backward', 0):.0f}%, and the optimizer at {starts['optimizer']:.0f}%."
    unit = f"{prefix}B".replace("KB", "kB")
    return Chart("Memory over a training step", "Operators run, %", unit, series, caption=caption)
